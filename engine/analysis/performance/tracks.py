"""Quantities that change along a timeline: the feature memory in use, and how busy each unit is."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.compiler.schedule.memory.sizes import get_block_size
from engine.emulator.timing.task_cost import compute_reservation, compute_task_costs
from engine.emulator.timing.trace import Trace
from engine.ir.graph import Port
from engine.ir.tensor import Array
from engine.target.chip import Chip

Span = Sequence[float]  # start_us, end_us, and the amount added in that interval


class Track(NamedTuple):
    """`values[i]` holds from `times_us[i]` to the next."""

    times_us: Array
    values: Array


def _sum_spans(spans: Sequence[Span]) -> Track:
    starts, ends, amounts = np.reshape(spans, (-1, 3)).T
    times, indexes = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    return Track(times, np.bincount(indexes, np.concatenate([amounts, -amounts])).cumsum().round(6))


def build_memory_track(trace: Trace) -> Track:
    """A tensor counts from the start of its writer to the end of its last reader."""
    block_sizes = {buffer.tensor: buffer.size_bytes for buffer in trace.buffers}
    spans = []
    latest: dict[Port, list[float]] = {}
    for task, start, end in trace.slots:
        for operand in task.reads:
            if operand and (span := latest.get(operand.tensor)):
                span[1] = start if operand.tensor == task.overwritten_tensor else max(span[1], end)
        for operand in (*task.writes, task.workspace):
            if not operand or operand.space != "feature":
                continue
            if not (operand.tensor_slice and operand.tensor in latest):
                spans.append(
                    [start, end, block_sizes[operand.tensor] if operand.tensor_slice else get_block_size(operand.desc)]
                )
                latest[operand.tensor] = spans[-1]
    return _sum_spans(spans)


def build_unit_tracks(trace: Trace, chip: Chip) -> dict[str, Track]:
    """Return the core utilization of each unit over time. Launch overhead does not count as busy."""
    costs = compute_task_costs(trace.slots, chip)
    spans = defaultdict(list)
    claims = {task: compute_reservation(task, cost, chip) for task, cost in costs.items()}
    for task, _, end in trace.slots:
        if (claim := claims.get(task)) and (working_us := costs[task].total_us - claim.launch_us) > 0:
            spans[claim.unit].append((end - working_us, end, claim.busy_us / working_us))
    return {unit: _sum_spans(spans[unit]) for unit in sorted(spans)}
