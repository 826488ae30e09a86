"""Memory planners. Each returns offsets at which no two blocks that may be live at the same time overlap."""

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.compiler.schedule.memory.sizes import ALIGNMENT

_MAX_PARENTS = 128  # bounds the search when thousands of tensors are live at once
_MAX_OVERLAPPING_PAIRS = 4_000_000  # above this many pairs of overlapping lifetimes, omnimalloc takes over a second
_MAX_VECTOR_CLOCK_BLOCKS = 2000  # packing by vector clocks is quadratic in the block count


class BlockRequest(NamedTuple):
    """The size and lifetime of a block. Lifetimes are kernel positions, inclusive."""

    size_bytes: int
    first_position: int
    last_position: int  # the last position at which any stream may still use it
    stream: int | None = None  # the stream whose free list it uses
    release_position: int = 0  # the last position at which `stream` may still use it
    start_clock: tuple[int, ...] = ()  # with several streams: the vector clock before it is written
    end_clock: tuple[int, ...] = ()  # with several streams: the vector clock after its last read


@dataclass(eq=False)
class _Block:
    size: int
    request_indices: list[int] = field(default_factory=list)
    live_mask: int = 0  # one bit for each position at which it, or a block that contains it, is live
    nested_bytes: int = 0  # the total size of the blocks nested in it
    parent: _Block | None = None
    offset: int = 0  # relative to `parent` until all blocks are placed


def compute_total_bytes(requests: Sequence[BlockRequest], offsets: Sequence[int]) -> int:
    """Return the bytes of memory that `requests` need at `offsets`."""
    return max((offset + request.size_bytes for request, offset in zip(requests, offsets, strict=True)), default=0)


def find_peak_usage(requests: Sequence[BlockRequest]) -> tuple[int, int]:
    """Return `(peak_bytes, position)` for the largest total of live blocks, a lower bound for every plan."""
    changes = sorted(
        change
        for request in requests
        for change in ((request.first_position, request.size_bytes), (request.last_position + 1, -request.size_bytes))
    )
    totals = zip(itertools.accumulate(size for _, size in changes), (position for position, _ in changes), strict=True)
    return max(totals, key=lambda pair: pair[0], default=(0, 0))


def plan_without_reuse(requests: Sequence[BlockRequest]) -> list[int]:
    return list(itertools.accumulate((request.size_bytes for request in requests), initial=0))[:-1]


def plan_like_ge(requests: Sequence[BlockRequest], *, is_memory_priority: bool = False) -> list[int]:
    """Return the smallest of GE's plans: binary-block, max-block, and four size bucketings if `is_memory_priority`."""

    def build_size_class(ratio: int) -> Callable[[int], int]:
        return lambda size: int(math.log(size, ratio))

    size_classes: list[Callable[[int], int]] = [int]
    if is_memory_priority:
        size_classes += map(build_size_class, (2, 4, 8, 16))
    candidates = [_assign_offsets(_pool_blocks(requests, lambda _: 0), len(requests), nest=False)]
    for size_class in size_classes:
        candidates.append(_assign_offsets(_pool_blocks(requests, size_class), len(requests), nest=True))
    return min(reversed(candidates), key=lambda offsets: compute_total_bytes(requests, offsets))


def plan_like_early_ge(requests: Sequence[BlockRequest]) -> list[int]:
    """Plan as GE did until 2021.

    It reused the block that was freed first, pooled sizes by powers of two, and nested a block only in one whose uses
    all came before or after its own.
    """
    pooled_blocks = _pool_blocks(requests, int.bit_length, reuse_oldest=True)
    for block in pooled_blocks:
        # Set every bit between the lowest and the highest set bit.
        block.live_mask = (1 << block.live_mask.bit_length()) - (block.live_mask & -block.live_mask)
    candidates = [
        _assign_offsets(_pool_blocks(requests, lambda _: 0, reuse_oldest=True), len(requests), nest=False),
        _assign_offsets(pooled_blocks, len(requests), nest=True),
    ]
    return min(candidates, key=lambda offsets: compute_total_bytes(requests, offsets))


def plan_tightly(requests: Sequence[BlockRequest]) -> list[int]:
    """Return the smallest plan among omnimalloc's packings and GE's."""
    starts = sorted(request.first_position for request in requests)
    pair_count = sum(
        bisect.bisect(starts, request.last_position) - bisect.bisect(starts, request.first_position)
        for request in requests
    )
    pair_count += sum(count**2 // 2 for count in Counter(starts).values())
    if pair_count > _MAX_OVERLAPPING_PAIRS:
        candidates = [_plan_best_fit(requests)]
    else:
        candidates = [
            _plan_with_omnimalloc(requests, lambda request: (request.first_position, request.last_position + 1))
        ]
    has_several_streams = bool(requests and requests[0].start_clock)
    is_small = len(requests) <= _MAX_VECTOR_CLOCK_BLOCKS
    if has_several_streams and is_small:
        candidates.append(_plan_with_omnimalloc(requests, _get_clock_interval))
    if has_several_streams or compute_total_bytes(requests, candidates[0]) > find_peak_usage(requests)[0]:
        candidates.append(plan_like_ge(requests, is_memory_priority=is_small))
    return min(candidates, key=lambda offsets: compute_total_bytes(requests, offsets))


def _get_clock_interval(request: BlockRequest) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(position + 1 for position in request.start_clock), tuple(
        position + 1 for position in request.end_clock
    )


def _plan_with_omnimalloc(
    requests: Sequence[BlockRequest], get_lifetime: Callable[[BlockRequest], tuple[Any, Any]]
) -> list[int]:
    import omnimalloc

    if not requests:
        return []
    allocations = [
        omnimalloc.Allocation(index, request.size_bytes, *get_lifetime(request))
        for index, request in enumerate(requests)
    ]
    offsets = {placed.id: placed.offset or 0 for placed in omnimalloc.allocate(allocations, allocator="omni")}
    return [offsets[index] for index in range(len(requests))]


def _plan_best_fit(requests: Sequence[BlockRequest]) -> list[int]:
    """Allocate by best fit in execution order. With thousands of live blocks, its fragmentation is negligible."""
    offsets = [0] * len(requests)
    top = 0
    holes: list[tuple[int, int]] = []  # (size, start), sorted
    end_by_start: dict[int, int] = {}
    start_by_end: dict[int, int] = {}

    def remove_hole(start: int, end: int) -> None:
        del holes[bisect.bisect_left(holes, (end - start, start))]
        del end_by_start[start], start_by_end[end]

    def release_range(start: int, end: int) -> None:
        nonlocal top
        if start in start_by_end:
            merged_start = start_by_end[start]
            remove_hole(merged_start, start)
            start = merged_start
        if end in end_by_start:
            merged_end = end_by_start[end]
            remove_hole(end, merged_end)
            end = merged_end
        if end == top:
            top = start
        elif start < end:
            bisect.insort(holes, (end - start, start))
            end_by_start[start] = end
            start_by_end[end] = start

    # At each position, releases sort first, then allocations from the longest-lived to the shortest.
    operations: list[tuple[int, bool, int, int]] = []
    for index, request in enumerate(requests):
        operations += (
            (request.last_position + 1, False, 0, index),
            (request.first_position, True, -request.last_position, index),
        )
    for _, is_allocation, _, index in sorted(operations):
        size = requests[index].size_bytes
        if not is_allocation:
            release_range(offsets[index], offsets[index] + size)
            continue
        hole_index = bisect.bisect_left(holes, (size, 0))
        if hole_index < len(holes):
            hole_size, start = holes[hole_index]
            offsets[index] = start
            remove_hole(start, start + hole_size)
            release_range(start + size, start + hole_size)
        else:
            offsets[index] = top
            top += size
    return offsets


def _pool_blocks(
    requests: Sequence[BlockRequest], get_size_class: Callable[[int], int], *, reuse_oldest: bool = False
) -> list[_Block]:
    """Level 1 reuse: each request takes the most recently freed block of its stream and size class."""
    blocks: list[_Block] = []
    free_lists: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    in_use: list[tuple[int, int, tuple[int, int]]] = []  # a heap of (release position, block index, pool)
    for index, request in enumerate(requests):
        while in_use and in_use[0][0] < request.first_position:
            _, block_index, pool = heapq.heappop(in_use)
            free_lists[pool].append(block_index)
        # A request without a stream gets a private pool.
        pool = (-1 - index if request.stream is None else request.stream, get_size_class(request.size_bytes))
        if not free_lists[pool]:
            free_lists[pool].append(len(blocks))
            blocks.append(_Block(0))
        block_index = free_lists[pool].pop(0 if reuse_oldest else -1)
        block = blocks[block_index]
        block.size = max(block.size, request.size_bytes)
        block.request_indices.append(index)
        block.live_mask |= (2 << request.last_position) - (1 << request.first_position)
        heapq.heappush(in_use, (request.release_position, block_index, pool))
    return blocks


def _nest_blocks(blocks: list[_Block]) -> None:
    """Level 2 reuse: nest each of `blocks` (largest first) in a larger block with a disjoint lifetime."""
    parents: list[_Block] = []
    for block in blocks:
        size = block.size
        live_mask = block.live_mask
        # A top-level block grows by up to 512 bytes to fit a nested block.
        slack = ALIGNMENT if size > ALIGNMENT else 0
        for parent in parents:
            free_bytes = parent.size - parent.nested_bytes + (0 if parent.parent else slack)
            if free_bytes >= size and not parent.live_mask & live_mask:
                block.parent = parent
                block.offset = parent.nested_bytes
                block.live_mask |= parent.live_mask
                parent.nested_bytes += size
                if parent.nested_bytes >= parent.size:
                    parents.remove(parent)
                break
        if len(parents) < _MAX_PARENTS:
            parents.append(block)


def _assign_offsets(blocks: list[_Block], request_count: int, *, nest: bool) -> list[int]:
    """Place `blocks` from the largest to the smallest, and return the offset of each request."""
    blocks = sorted(blocks, key=lambda block: -block.size)
    if nest:
        _nest_blocks(blocks)
    offsets = [0] * request_count
    end = 0
    for block in blocks:
        if block.parent:
            block.offset += block.parent.offset
        else:
            block.offset = end
            end += max(block.size, block.nested_bytes)
        for index in block.request_indices:
            offsets[index] = block.offset
    return offsets
