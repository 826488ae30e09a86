"""Analysis of a plan that GE made: its modelled trace, and its blocks placed again by our memory planners."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engine.cann.blocks import Block
from engine.cann.plan import RecordedPlan
from engine.compiler.schedule.memory import planners
from engine.compiler.schedule.memory.lifetimes import KernelOrder
from engine.compiler.schedule.plan import Buffer
from engine.emulator.timing.scheduler import simulate_tasks
from engine.emulator.timing.task_cost import compute_timing
from engine.emulator.timing.trace import Trace
from engine.errors import DeviceError
from engine.target.chip import Chip


@dataclass(frozen=True)
class PlanAnalysis:
    recorded: RecordedPlan
    chip: Chip
    is_early_release: bool  # whether the plan is from a GE release with the earlier memory reuse rules

    @cached_property
    def trace(self) -> Trace | None:
        plan = self.recorded.plan
        trace = Trace(kernels=plan.kernels, buffers=_list_buffers(self.recorded), feature_bytes=plan.sizes["feature"])
        try:
            trace.slots = simulate_tasks(plan.tasks, compute_timing(plan.tasks, self.chip).durations_us)
        except DeviceError:  # the events deadlock without the jumps, which are not read
            return None
        trace.end_us = max((slot.end_us for slot in trace.slots), default=0.0)
        return trace if plan.kernels else None

    @cached_property
    def _offsets_by_planner(self) -> dict[str, dict[Block, int]]:
        """`ge` uses the rules of the release that made the plan. Blocks that share no memory are placed last."""
        blocks = self.recorded.blocks
        shared_blocks = [block for block in blocks if not block.role]
        exclusive_blocks = sorted((block for block in blocks if block.role), key=lambda block: block.role)
        order = KernelOrder(self.recorded.plan)
        requests = [
            order.build_request(block.size, block.access_indices, block.writer_indices) for block in shared_blocks
        ]
        if self.is_early_release:
            ge_planners = {"ge": planners.plan_like_early_ge, "ge_today": planners.plan_like_ge}
        else:
            ge_planners = {"ge": planners.plan_like_ge}
        offsets_by_planner = {}
        for name, assign_offsets in {**ge_planners, "tight": planners.plan_tightly}.items():
            shared_offsets = assign_offsets(requests)
            shared_end = planners.compute_total_bytes(requests, shared_offsets)
            exclusive_offsets = itertools.accumulate((block.size for block in exclusive_blocks), initial=shared_end)
            offsets = (*shared_offsets, *exclusive_offsets)
            offsets_by_planner[name] = dict(zip((*shared_blocks, *exclusive_blocks), offsets, strict=False))
        return offsets_by_planner

    def compute_planner_traces(self) -> dict[str, Trace]:
        assert self.trace
        traces = {"real": self.trace}
        for name, offsets in self._offsets_by_planner.items():
            buffers = _list_buffers(self.recorded, offsets)
            feature_bytes = max((buffer.offset + buffer.size_bytes for buffer in buffers), default=0)
            traces[name] = replace(self.trace, buffers=buffers, feature_bytes=feature_bytes)
        return traces

    def compute_memory_sizes(self) -> dict[str, int]:
        """Return the feature memory size under each planner, without the model's inputs and outputs."""
        blocks = self.recorded.blocks
        placements = {"real": {block: block.operand.offset for block in blocks}, **self._offsets_by_planner}
        sizes = {name: _compute_extent(blocks, offsets) for name, offsets in placements.items()}
        return {**sizes, "lower_bound": compute_lower_bound(self.recorded)}


def compute_lower_bound(recorded: RecordedPlan) -> int:
    """Return the peak of live bytes, without the model's inputs and outputs."""
    requests = [
        planners.BlockRequest(buffer.size_bytes, buffer.first_position, buffer.last_position)
        for buffer, block in zip(_list_buffers(recorded), recorded.blocks, strict=True)
        if block.role != "io"
    ]
    return planners.find_peak_usage(requests)[0]


def _list_buffers(recorded: RecordedPlan, offsets: Mapping[Block, int] | None = None) -> list[Buffer]:
    """Return a buffer per block. Inputs, outputs and the atomic region are live for the whole run."""
    whole_run = (0, max(len(recorded.plan.kernels) - 1, 0))
    buffers = []
    for block in recorded.blocks:
        offset = offsets[block] if offsets else block.operand.offset
        first, last = whole_run if block.role else (block.access_indices[0], block.access_indices[-1])
        buffers.append(Buffer(block.operand.tensor, "feature", offset, block.size, first, last))
    return buffers


def _compute_extent(blocks: Sequence[Block], offsets: Mapping[Block, int]) -> int:
    """Return the highest end offset, less the input and output blocks below it that share no memory."""
    ranges = [(offsets[block], offsets[block] + block.size) for block in blocks if block.role != "io"]
    top = max((end for _, end in ranges), default=0)
    io_bytes = 0
    for block in blocks:
        offset = offsets[block]
        if block.role != "io" or offset >= top:
            continue
        if not any(start < offset + block.size and offset < end for start, end in ranges):
            io_bytes += block.size
    return top - io_bytes
