"""The JSON and text output of `stagescope diff`, for each kind of comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from engine.analysis.diff.comparison import compare_stages
from engine.analysis.diff.counts import compare_rule_counts
from engine.analysis.diff.tensor_dumps import compare_tensor_dumps
from engine.analysis.diff.weight_coverage import find_uncompared_weights, format_uncompared_weights
from engine.analysis.performance.figure_shapes import describe_figure_shapes
from engine.analysis.performance.op_times import build_time_change_rows, compute_paired_times
from engine.analysis.verdict import clamp_for_json
from engine.artifact import Artifact
from engine.cann.fidelity import compare_with_ge
from engine.emulator.timing.trace import format_duration
from engine.errors import InputError, format_count
from workbench.cli.fidelity_table import format_fidelity
from workbench.cli.output import format_omitted_rows, format_table

_MAX_ROWS = 40
_MAX_TIME_ROWS = 20


@dataclass
class DiffReport:
    data: dict[str, Any]  # the object that --json prints
    lines: list[str]

    def add_not_compared(self, messages: list[str]) -> None:
        """Add `messages` to both outputs. `identical` stays true only if everything was compared."""
        self.data.setdefault("not_compared", []).extend(messages)
        if messages:
            self.lines += ["", *messages]
            if "identical" in self.data:
                self.data["identical"] = False


def build_fidelity_diff(a: Artifact, b: Artifact) -> DiffReport:
    """Compare stagescope's compilation with GE's. Either may be `a`."""
    topics = compare_with_ge(a, b) if a.executable else compare_with_ge(b, a)
    return DiffReport({"fidelity": topics}, format_fidelity(topics))


def build_graph_diff(a: Artifact, b: Artifact, paths: tuple[str, str], stage_names: tuple[str, str]) -> DiffReport:
    """Compare one stage of each side, and also the kernel times if both stages are final."""
    a_index = a.get_stage_index(stage_names[0])
    b_index = b.get_stage_index(stage_names[1])
    comparison = compare_stages(a, a_index, b, b_index)
    data = comparison.report()
    uncompared_weights = find_uncompared_weights(comparison)
    data["uncompared_weights"] = uncompared_weights
    heading = f"{paths[0]} ({a.history[a_index].name}) → {paths[1]} ({b.history[b_index].name})"
    diff = DiffReport(data, [heading, *_iter_graph_lines(data)])
    diff.add_not_compared([format_uncompared_weights(uncompared_weights)] if uncompared_weights else [])
    are_final = a_index >= a.stage_table.final_index and b_index >= b.stage_table.final_index
    if are_final and a.trace and b.trace:
        time_diff = build_time_diff(a, b)
        diff.data["times"] = time_diff.data["times"]
        diff.lines += ["", *time_diff.lines]
    return diff


def _iter_graph_lines(data: Mapping[str, Any]) -> Iterator[str]:
    if not data["identical"]:
        outcome = ", ".join(f"{len(data[kind]):,} {kind}" for kind in ("added", "removed", "changed", "rewired"))
    elif data["uncompared_weights"]:
        outcome = "the structure is the same, but the weights may differ"
    else:
        outcome = "no difference"
    yield f"{format_count(data['matched'], 'node')} matched; {outcome}."
    reasons_by_rule = defaultdict[str, list[str]](list)
    for change in data["changes"]:
        reasons_by_rule[change["rule"]].append(change["reason"])
    for rule, reasons in reasons_by_rule.items():
        yield ""
        yield f"{rule} ({len(reasons):,})"
        yield from (f"  {reason}" for reason in reasons[:_MAX_ROWS])
        yield from format_omitted_rows(len(reasons), _MAX_ROWS, indent="  ")


def build_time_diff(a: Artifact, b: Artifact) -> DiffReport:
    if not (a.trace and b.trace):
        raise InputError("A dynamic model has no time until it runs. Compare the file that `run --profile` writes.")
    changes = build_time_change_rows(*compute_paired_times((a, a.trace), (b, b.trace)))
    a_total_us = sum(change["before_us"] for change in changes)
    b_total_us = sum(change["after_us"] for change in changes)
    lines = [
        f"The kernels take {format_duration(a_total_us)} in A ({a.trace.basis}), "
        f"and {format_duration(b_total_us)} in B ({b.trace.basis})."
    ]
    for side_name, artifact in (("A", a), ("B", b)):
        if artifact.executable and (note := describe_figure_shapes(artifact.executable)):
            lines.append(f"{side_name}: {note}")
    nonzero_changes = [change for change in changes if change["change_us"]]
    if nonzero_changes:
        rows = [_format_time_row(change) for change in nonzero_changes[:_MAX_TIME_ROWS]]
        lines += format_table([("op", "A", "B", "change", "kernels"), *rows], right_aligned=(1, 2, 3))
        lines += format_omitted_rows(len(nonzero_changes), _MAX_TIME_ROWS)
    return DiffReport({"identical": not nonzero_changes, "times": changes}, lines)


def _format_time_row(change: Mapping[str, Any]) -> tuple[str, ...]:
    old_kernels = change["before"] or "none"
    new_kernels = change["after"] or "none"
    return (
        change["name"],
        format_duration(change["before_us"]),
        format_duration(change["after_us"]),
        f"{change['change_us']:+,.1f} µs",
        old_kernels if old_kernels == new_kernels else f"{old_kernels} → {new_kernels}",
    )


def build_tensor_diff(a: Artifact, b: Artifact) -> DiffReport:
    assert a.tensor_dump
    assert b.tensor_dump
    comparison = compare_tensor_dumps(a.tensor_dump.tensors, b.tensor_dump.tensors)
    errors = {name: clamp_for_json(error) for name, error in comparison.relative_errors.items()}
    rows = [(name, f"{error:.2g}") for name, error in errors.items() if error]
    lines = [
        f"{format_count(len(errors), 'tensor')} matched, and {len(rows):,} differ. "
        f"{len(comparison.only_a):,} are only in A, and {len(comparison.only_b):,} only in B."
    ]
    if rows:
        lines += format_table([("tensor", "relative error"), *rows[:_MAX_ROWS]], right_aligned=(1,))
    data = {
        "identical": not (rows or comparison.only_a or comparison.only_b),
        "tensors": [{"name": name, "relative_error": error} for name, error in errors.items()],
        "removed": comparison.only_a,
        "added": comparison.only_b,
    }
    return DiffReport(data, lines)


def build_rule_count_diff(a: Artifact, b: Artifact) -> DiffReport:
    differences = compare_rule_counts(a.count_rule_matches(), b.count_rule_matches())
    if not differences:
        return DiffReport({"identical": True, "rules": []}, ["No difference."])
    rules = []
    rows = [("applied", "A", "B")]
    for name, (old, new) in differences.items():
        rules.append({"name": name, "matched": [old.matched, new.matched], "applied": [old.applied, new.applied]})
        rows.append((name, f"{old.applied:,} of {old.matched:,}", f"{new.applied:,} of {new.matched:,}"))
    return DiffReport({"identical": False, "rules": rules}, format_table(rows, right_aligned=(1, 2)))
