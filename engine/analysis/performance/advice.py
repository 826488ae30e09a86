"""Suggest option changes that reduce the modelled time. Each gain is measured by compiling with the change."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from engine.analysis.verdict import ProgressCallback
from engine.compiler.compilation import Compilation
from engine.emulator.timing.task_cost import compute_task_costs
from engine.emulator.timing.trace import Trace, format_duration
from engine.errors import DeviceError, ModelError, OptionError, format_count
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, Array
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.registry import get_ge_type
from engine.options.flags import FORCE_FP16
from engine.target.chip import AI_CPU

_MIN_GAIN_FRACTION = 0.005
_MIN_TIME_FRACTION = 0.03
Changes = tuple[tuple[str, str], ...]


class Advice(NamedTuple):
    text: str
    changes: Changes = ()
    saved_us: float = 0.0
    node: int | None = None  # the id of a node that the advice concerns

    def to_json(self) -> dict[str, Any]:
        return {"text": self.text, "changes": self.changes, "saved_us": self.saved_us, "node": self.node}


class _Candidate(NamedTuple):
    cause: str
    remedy: str
    changes: Changes
    node: int | None = None  # if set, the cause is reported even if the remedy saves no time


def find_advice(
    compilation: Compilation,
    trace: Trace,
    report: ProgressCallback = lambda *_: None,
    feeds: Mapping[str, Array] | None = None,
) -> list[Advice]:
    """Return advice by descending gain. A dynamic model has no static time, so each change is run on `feeds`."""

    def measure_time_us(variant: Compilation) -> float:
        if variant.trace and (compilation.trace or not feeds):
            return variant.trace.end_us
        return variant.load().execute(feeds).trace.end_us if feeds else math.nan

    candidates = [*_iter_hot_spots(compilation, trace), *_iter_option_candidates(compilation, trace)]
    results = []
    baseline_us = (compilation.trace or trace).end_us
    for index, candidate in enumerate(candidates):
        report(f"Trying {candidate.changes[0][0] if candidate.changes else 'the next idea'}", index / len(candidates))
        saved_us = 0.0
        with suppress(OptionError, ModelError, DeviceError):  # this chip or these options rule it out
            saved_us = (
                baseline_us - measure_time_us(compilation.variant(**dict(candidate.changes)))
                if candidate.changes
                else 0.0
            )
        if saved_us > _MIN_GAIN_FRACTION * baseline_us:
            gain = f"{candidate.remedy} saves {format_duration(saved_us)} ({saved_us / baseline_us:.1%})."
            results.append(Advice(f"{candidate.cause} {gain}", candidate.changes, saved_us, candidate.node))
        elif candidate.node is not None:
            results.append(Advice(candidate.cause, node=candidate.node))
    ranked = sorted(results, key=lambda advice: -advice.saved_us)
    best = {advice.changes[0][0]: advice for advice in reversed(ranked) if advice.changes and advice.node is None}
    return [advice for advice in ranked if advice.node is not None or advice in best.values()]


def _iter_hot_spots(compilation: Compilation, trace: Trace) -> Iterator[_Candidate]:
    """Yield AI CPU and TransData hot spots. A TransData is attributed to its neighbor in the plain format."""
    nodes = compilation.final_stage.all_nodes
    consumers = {port.node: node for node in compilation.graph.iter_all_nodes() for port in node.inputs if port}
    groups: defaultdict[tuple[str, str], list[tuple[Node, float, str]]] = defaultdict(list)
    kernels = [(task.node, end - start) for task, start, end in trace.slots if task.kind == "kernel"]
    for node, duration_us in kernels:
        if node.engine == AI_CPU:
            groups[AI_CPU, get_ge_type(node)].append((node, duration_us, ""))
        elif node.op == TRANS_DATA and node.id in nodes:
            is_packing = node.outputs[0].is_blocked
            neighbor = nodes[node.id]
            while neighbor.op in (TRANS_DATA, CAST):
                neighbor = (
                    nodes[neighbor.get_input(0).node]
                    if is_packing
                    else consumers.get(neighbor.id, compilation.graph.output)
                )
            blocked = (node.outputs[0] if is_packing else node.get_input_desc(0)).storage_format
            groups[TRANS_DATA, get_ge_type(neighbor.members[0])].append((neighbor.members[0], duration_us, blocked))
    total_us = sum(duration_us for _, duration_us in kernels)
    for (kind, op_type), group in groups.items():
        share = sum(duration_us for _, duration_us, _ in group) / total_us
        if share < _MIN_TIME_FRACTION:
            continue
        nodes_text = format_count(len({node.id for node, _, _ in group}), f"{op_type} node")
        first_id = group[0][0].id
        if kind == AI_CPU:
            yield _Candidate(
                f"{share:.0%} of the time is {nodes_text} on the AI CPU, which no AI Core kernel takes.",
                "",
                (),
                first_id,
            )
        else:
            pins = ";".join(dict.fromkeys(f"{node.name}:{blocked}" for node, _, blocked in group))
            cause = f"{share:.0%} of the time is TransData around {nodes_text}."
            yield _Candidate(cause, "Pinning them to the blocked format", (("pin_format", pins),), first_id)


def _iter_option_candidates(compilation: Compilation, trace: Trace) -> Iterator[_Candidate]:
    options = compilation.options
    task_costs = compute_task_costs(trace.slots, options.chip)
    costs = [(task.node, task_costs[task]) for task, _, _ in trace.slots if task.kind == "kernel"]
    total_us = sum(cost.total_us for _, cost in costs) or 1
    launches = (
        f"{sum(cost.launch_us for _, cost in costs) / total_us:.0%} of the time is the overhead of "
        f"{format_count(len(costs), 'kernel')}."
    )
    casts = f"{sum(cost.total_us for node, cost in costs if node.op == CAST) / total_us:.0%} of the time is Cast."
    float32_inputs = ";".join(
        node.name for node in compilation.history["prepare"].graph.inputs if node.outputs[0].dtype == FLOAT32
    )
    candidates = [
        (launches, "Fusing ops that GE does not fuse", "extra_rules", "true"),
        (launches, "Launching small kernels together", "superkernel_plus", "true"),
        ("The tiles are the default ones.", "Tuning", "build_mode", "tuning"),
        (casts, "Passing the inputs in float16", "input_fp16_nodes", float32_inputs),
        (
            f"The precision mode is {options.precision_mode}.",
            "At a cost in accuracy, float16",
            "precision_mode",
            FORCE_FP16,
        ),
        *(
            (
                "Independent branches wait for each other.",
                f"Spreading them with {mode}",
                "multi_stream_parallel_mode",
                mode,
            )
            for mode in ("LoadBalance:4", "MainStream:4", "cv")
        ),
    ]
    for cause, remedy, name, value in candidates:
        if value and options.get_flag_text(name) != value:
            yield _Candidate(cause, remedy, ((name, value),))
