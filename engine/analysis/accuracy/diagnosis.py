"""Find why a run deviates: its precision, or one rewrite rule, which is found by bisection."""

import bisect
from functools import cache
from typing import Any, NamedTuple

from engine.analysis.verdict import ProgressCallback, Run, clamp_for_json, run_with_verdict
from engine.compiler.compilation import Compilation
from engine.compiler.rule_registry import RULES
from engine.ir.events import Event
from engine.ir.tensor import get_dtype_name
from engine.options.flags import KEEP_ORIGIN_DTYPE


class Rewrite(NamedTuple):
    stage: str
    event_index: int  # the event's index in its stage
    rule: str
    reason: str

    def to_json(self) -> dict[str, Any]:
        return {"stage": self.stage, "change": self.event_index, "rule": self.rule, "reason": self.reason}


class Diagnosis(NamedTuple):
    cause: str  # "none", "plan", "source", "inputs", "chaos", "precision", "rule" or "unknown"
    text: str = ""
    rewrite: Rewrite | None = None


def rerun_compilation(
    run: Run, compilation: Compilation, report: ProgressCallback, label: str, **run_options: Any
) -> Run:
    """Finish `compilation` and run it with the inputs and tolerance of `run`."""
    for _ in compilation.iter_stages():
        report(label, 0.0)
    return run_with_verdict(
        compilation, run.feeds, tolerance=run.tolerance, report=lambda _, done: report(label, done), **run_options
    )


def diagnose_run(run: Run, report: ProgressCallback = lambda *_: None) -> Diagnosis:
    """Return the cause of the deviation of `run`, which must have compared every tensor."""
    if not run.deviates:
        return Diagnosis("none")
    if run.comparison.is_unverifiable and not run.compilation.plan.hazards:
        return Diagnosis("source")
    if run.accuracy.input_mismatch:
        return Diagnosis("inputs")
    if run.device and not run.accuracy.noise_error:
        return Diagnosis("unknown", "If the emulator deviates too, `accuracy` without the dump finds the cause.")
    if run.compilation.plan.hazards or run.accuracy.noise_error:
        return Diagnosis("plan" if run.compilation.plan.hazards else "chaos")
    unpinned = dict.fromkeys(("pin_dtype", "customize_dtypes", "modify_mixlist", "drop_events", "move_blocks"), "")
    origin_dtype_run = rerun_compilation(
        run,
        run.compilation.with_changes({"precision_mode": KEEP_ORIGIN_DTYPE, **unpinned}),
        report,
        "Trying the origin precision",
    )
    if not origin_dtype_run.deviates:
        error = origin_dtype_run.relative_error
        return Diagnosis(
            "precision",
            f"Cause: precision. With precision_mode={KEEP_ORIGIN_DTYPE} the error is {error:.2g}.",
        )
    base = origin_dtype_run.compilation
    events = (event for stage in base.history for event in stage.events if event.kind == "rewrite")
    rules = list(dict.fromkeys(event.rule for event in events if event.rule in RULES))

    def enable_first_rules(count: int) -> Compilation:
        return base.with_changes({"optimization_switch": dict.fromkeys(rules[count:], False)} if rules[count:] else {})

    @cache
    def deviates_with_rules(count: int) -> bool:
        return rerun_compilation(
            run, enable_first_rules(count), report, f"Trying the first {count} of {len(rules)} rules"
        ).deviates

    count = bisect.bisect_left(range(len(rules)), True, key=deviates_with_rules)
    if not count:
        text = "The outputs also deviate in origin precision with every rule off. Check the input and output dtypes."
        return Diagnosis("unknown", text)
    failing_run = rerun_compilation(
        run, enable_first_rules(count), report, f"Trying {rules[count - 1]}", compare_tensors=True
    )
    rewrite = _find_rewrite(rules[count - 1], failing_run, run.compilation)
    text = f'Cause: the rule {rewrite.rule}, in {rewrite.stage}. Its reason was: "{rewrite.reason}"'
    return Diagnosis("rule", f"{text} Switch it off with optimization_switch={rewrite.rule}:off.", rewrite)


def _find_rewrite(rule: str, failing_run: Run, user_compilation: Compilation) -> Rewrite:
    """Return the rewrite by `rule` that touched the culprit, preferring its index in `user_compilation`."""
    culprit = failing_run.accuracy.culprit

    def touches_culprit(event: Event, compilation: Compilation, stage: int) -> bool:
        successor_id = culprit and compilation.history.find_counterpart(culprit.tensor.node.id, stage)
        return successor_id in (
            *event.nodes,
            *(node_id for pair in (*event.merged, *event.derived) for node_id in pair),
        )

    candidates = [
        (not touches_culprit(event, candidate, index), Rewrite(stage.name, event_index, rule, event.reason))
        for candidate in (user_compilation, failing_run.compilation)
        for index, stage in enumerate(candidate.history)
        for event_index, event in enumerate(stage.events)
        if (event.rule, event.kind) == (rule, "rewrite")
    ]
    return min(candidates, key=lambda pair: pair[0])[1]


def build_tensor_rows(run: Run) -> list[dict[str, Any]]:
    """Return a JSON row for each compared tensor. An overflow that does not affect the outputs is harmless."""
    rows = []
    culprit = run.accuracy.culprit
    outputs_unaffected = not run.deviates or culprit is not None
    for tensor in run.accuracy.tensors:
        total = tensor.total
        if culprit is not None and tensor is culprit.tensor:
            remark = "culprit"
            outputs_unaffected = False
        elif total.overflows:
            remark = "harmless" if outputs_unaffected or total.overflows == total.masked else "overflow"
        else:
            remark = "underflow" if total.underflows else ""
        errors = {
            "relative_error": total.relative_error,
            "inherited_error": tensor.inherited_error,
            "added_error": tensor.added_error,
            "max_absolute_error": total.max_absolute_error,
            "max_relative_error": total.max_relative_error,
        }
        if tensor.port in run.accuracy.from_emulation:
            errors["from_emulation"] = run.accuracy.from_emulation[tensor.port]
        rows.append(
            {
                "name": tensor.node.name,
                "output": tensor.output,
                "type": tensor.node.op,
                "dtype": get_dtype_name(tensor.dtype),
                **{key: clamp_for_json(value) for key, value in errors.items()},
                "cosine": total.cosine,
                "non_finite": total.non_finite,
                "overflows": total.overflows,
                "remark": remark,
            }
        )
    return rows


def build_accuracy_report(run: Run, diagnosis: Diagnosis) -> dict[str, Any]:
    culprit = run.accuracy.culprit
    return {
        **run.report(),
        "first_bad_node": culprit and culprit.tensor.node.name,
        "cause": diagnosis.cause,
        "diagnosis": diagnosis.text,
        "rewrite": diagnosis.rewrite and diagnosis.rewrite.to_json(),
        "nodes": build_tensor_rows(run),
    }
