"""`stagescope inspect`: summarize a file or a directory that CANN wrote."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.analysis.performance.measured_advice import find_measured_advice
from engine.cann import open_files
from engine.cann.fidelity import compare_with_ge
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.emulator.timing.trace import format_duration
from engine.errors import format_count, format_list
from engine.io.cann.discovery import KIND_LABELS
from engine.ir.tensor import format_shape
from workbench.cli.arguments import Flags
from workbench.cli.artifacts import load_artifact
from workbench.cli.exit_status import ExitStatus
from workbench.cli.fidelity_table import format_fidelity
from workbench.cli.output import format_omitted_rows, format_table, print_report

_MAX_ROWS = 20
_MAX_LISTED_NAMES = 12
_MAX_LISTED_HAZARDS = 5
PLANNERS = {
    "real": "GE's own",
    "ge": "ge",
    "ge_today": "ge with today's rules",
    "tight": "tight",
    "lower_bound": "lower bound",
}


def run_command(args: Namespace, flags: Flags) -> int:
    files = open_files(args.path, args.part, flags)
    recompilation = files.create_compilation() if args.recompile else None
    artifact = load_artifact(files)
    report = artifact.report()
    lines = [f"{files.part.label}: {KIND_LABELS[files.part.kind]}", *artifact.notes.get_texts(), ""]
    if artifact.plan_info:
        lines += _format_stages(report["stages"])
        lines.append("")
        lines += format_table(list(_iter_graph_summary_rows(report, artifact.plan_info.unchecked_reason)))
    elif artifact.trace:
        report["advice"] = [suggestion.text for suggestion in find_measured_advice(artifact.trace)]
        lines += _iter_profile_lines(report)
    elif artifact.tensor_dump:
        lines += _format_tensors(report["tensors"])
    else:
        lines += _format_rules(report["rules"])
    if recompilation:
        report["fidelity"] = compare_with_ge(load_artifact(recompilation), artifact)
        lines += ["", *format_fidelity(report["fidelity"])]
    if other_labels := [part.label for part in files.parts if part is not files.part]:
        lines += ["", f"Other parts, which --part selects: {format_list(other_labels, _MAX_LISTED_NAMES)}."]
    print_report(report, lines, as_json=args.json)
    return ExitStatus.SUCCESS


def _format_first_rows(
    headings: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()
) -> list[str]:
    return [*format_table([headings, *rows[:_MAX_ROWS]], right_aligned), *format_omitted_rows(len(rows), _MAX_ROWS)]


def _format_stages(stages: list[dict[str, Any]]) -> list[str]:
    rows = [("stage", "nodes", "changes", "")]
    for stage in stages:
        note = f"and {format_count(len(stage['also']), 'identical dump')}" if stage["also"] else ""
        rows.append((stage["name"], f"{stage['nodes']:,}", f"{stage['changes']:,}", note))
    return format_table(rows, right_aligned=(1, 2))


def _iter_graph_summary_rows(report: Mapping[str, Any], unchecked_reason: str) -> Iterator[tuple[str, str]]:
    yield "ops", format_list([f"{name} {count}" for name, count in report["op_types"].items()], _MAX_LISTED_NAMES)
    yield "edges", f"{report['data_edges']:,} data, {report['control_edges']:,} control"
    yield "streams", ", ".join(map(str, report["streams"]))
    for key in ("tasks", "memory_size", "weight_size", "soc_version", "atc_version", "atc_cmdline"):
        if report.get(key):
            yield key, str(report[key])
    for planner, size_bytes in report.get("memory", {}).items():
        yield f"memory, {PLANNERS[planner]}", format_bytes(size_bytes)
    if report["hazards"]:
        for hazard in report["hazards"][:_MAX_LISTED_HAZARDS]:
            yield "hazards", hazard["text"]
    elif unchecked_reason:
        yield "hazards", f"not checked, since {unchecked_reason}"
    else:
        yield "hazards", "none"


def _iter_profile_lines(report: Mapping[str, Any]) -> Iterator[str]:
    total_us = report["total_us"]
    yield f"Total time of {format_count(report['rows'], 'task')}: {format_duration(total_us)}, {report['times']}."
    yield ""
    rows = [
        (row["type"], f"{row['runs']:,}", format_duration(row["total_us"]), f"{row['total_us'] / (total_us or 1):.1%}")
        for row in report["op_types"]
    ]
    yield from _format_first_rows(("type", "runs", "time", "share"), rows, right_aligned=(1, 2, 3))
    yield ""
    if utilizations := [f"{pipe} {ratio:.0%}" for pipe, ratio in report["pipes"].items() if ratio]:
        yield f"Pipe utilization: {', '.join(utilizations)}."
    yield from (f"- {text}" for text in report["advice"])


def _format_tensors(tensors: list[dict[str, Any]]) -> list[str]:
    rows = [
        (row["node"], f"{row['side']} {row['slot']}", row["dtype"], row["format"], format_shape(row["shape"]))
        for row in tensors
    ]
    return _format_first_rows(("op", "side", "dtype", "format", "shape"), rows)


def _format_rules(rules: list[dict[str, Any]]) -> list[str]:
    if not rules:
        return ["No rule matched."]
    rows = [(rule["name"], f"{rule['matched']:,}", f"{rule['applied']:,}") for rule in rules]
    return _format_first_rows(("rule", "matched", "applied"), rows, right_aligned=(1, 2))
