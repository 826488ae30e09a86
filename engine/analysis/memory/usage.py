"""Break down the use of feature memory, and explain the offset of a block."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from engine.compiler.schedule.plan import Buffer
from engine.emulator.timing.trace import Trace
from engine.errors import format_list
from engine.ir.graph import Port
from engine.ir.tensor import TensorDesc, count_bytes


class MemoryBreakdown(NamedTuple):
    """Byte counts at peak usage. Their sum is the feature memory size."""

    values: int
    padding: int
    alignment: int
    fragmentation: int


def compute_live_bytes(trace: Trace) -> list[int]:
    """Return the allocated bytes during each kernel."""
    changes = [0] * (len(trace.kernels) + 2)
    for buffer in trace.buffers:
        changes[buffer.first_position] += buffer.size_bytes
        changes[buffer.last_position + 1] -= buffer.size_bytes
    return list(itertools.accumulate(changes[:-2]))


def get_unpadded_bytes(desc: TensorDesc) -> int:
    """Return the size of `desc` without format padding."""
    return count_bytes(desc.dtype, desc.origin_shape)


def compute_memory_breakdown(trace: Trace, descs: Mapping[Port, TensorDesc]) -> MemoryBreakdown:
    """Break down the peak usage. A block that is not in `descs` is a workspace, and counts as values."""
    live = compute_live_bytes(trace)
    peak = max(live, default=0)
    values = stored = 0
    peak_index = live.index(peak) if live else 0
    for buffer in trace.buffers:
        if not buffer.first_position <= peak_index <= buffer.last_position:
            continue
        desc = descs.get(buffer.tensor)
        values += get_unpadded_bytes(desc) if desc else buffer.size_bytes
        stored += desc.storage_bytes if desc else buffer.size_bytes
    return MemoryBreakdown(values, stored - values, peak - stored, max(trace.feature_bytes - peak, 0))


def find_aliasing_blocks(trace: Trace, block: Buffer) -> list[Buffer]:
    """Return the other blocks whose address range overlaps that of `block`."""
    start, end = block.offset, block.offset + block.size_bytes
    return [
        other
        for other in trace.buffers
        if other is not block and other.offset < end and start < other.offset + other.size_bytes
    ]


def find_interfering_blocks(trace: Trace, block: Buffer) -> list[Buffer]:
    """Return the other blocks whose lifetime overlaps that of `block`."""
    return [
        other
        for other in trace.buffers
        if other is not block
        and other.first_position <= block.last_position
        and block.first_position <= other.last_position
    ]


def explain_no_reuse(trace: Trace, block: Buffer, streams: Mapping[Port, int]) -> str:
    """Explain why `block`, the first at its addresses, reused no freed block."""
    freed = list(
        {
            (other.offset, other.size_bytes): other
            for other in trace.buffers
            if other.last_position < block.first_position
        }.values()
    )
    if not freed:
        return "No block had been freed when this one was written."
    occupied_ranges = np.array(
        sorted(
            [
                (-1, -1),
                *((other.offset, other.offset + other.size_bytes) for other in find_interfering_blocks(trace, block)),
            ]
        )
    )
    starts, sizes = np.array([(other.offset, other.size_bytes) for other in freed]).T
    is_occupied = (
        np.maximum.accumulate(occupied_ranges[:, 1])[np.searchsorted(occupied_ranges[:, 0], starts + sizes) - 1]
        > starts
    )
    is_on_other_stream = np.array([streams.get(other.tensor) != streams.get(block.tensor) for other in freed])
    causes = {
        "too small": sizes < block.size_bytes,
        "reused by another block during its lifetime": is_occupied,
        "freed on another stream, which may still be running": is_on_other_stream,
        "large enough, but excluded by the planner's rules": np.full(len(freed), fill_value=True),
    }
    counts = np.bincount(np.argmax(list(causes.values()), axis=0))
    parts = [
        f"{count:,} {'is' if count == 1 else 'are'} {cause}"
        for cause, count in zip(causes, counts, strict=False)
        if count
    ]
    return f"Of the blocks freed before it was written, {format_list(parts)}."
