"""The happens-before order of kernels, which determines the lifetimes of memory blocks."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from engine.compiler.schedule.memory.planners import BlockRequest
from engine.compiler.schedule.plan import Plan, Sync
from engine.ir.graph import NodeId

Clock = tuple[int, ...]  # for each stream, the latest position that has finished, or -1


class KernelOrder:
    """The partial order that streams and events impose on one graph's kernels. Positions index `plan.kernels`."""

    def __init__(self, plan: Plan) -> None:
        self._positions = {node.id: position for position, node in enumerate(plan.kernels)}
        self._senders: defaultdict[NodeId, list[int]] = defaultdict(list)
        for sync in plan.syncs:
            self._senders[sync.receiver].append(self._positions[sync.sender])
        index_by_stream = {stream: index for index, stream in enumerate(dict.fromkeys(plan.streams.values()))}
        self._stream_indices = [index_by_stream[plan.streams[node.id]] for node in plan.kernels]
        self._stream_positions: list[list[int]] = [[] for _ in index_by_stream]
        self._start_clocks: list[Clock] = []
        self._end_clocks: list[Clock] = []
        self._stream_predecessors: list[list[int]] = []  # the previous position on the same stream, if any
        for position, (node, stream_index) in enumerate(zip(plan.kernels, self._stream_indices, strict=True)):
            predecessors = self._stream_positions[stream_index][-1:]
            clock = self._join_clocks([*predecessors, *self._senders.get(node.id, ())])
            self._stream_predecessors.append(predecessors)
            self._start_clocks.append(clock)
            self._end_clocks.append((*clock[:stream_index], position, *clock[stream_index + 1 :]))
            self._stream_positions[stream_index].append(position)

    def _join_clocks(self, positions: Sequence[int]) -> Clock:
        """Return the clock after all kernels at `positions` have finished."""
        if not positions:
            return (-1,) * len(self._stream_positions)
        if len(positions) == 1:
            return self._end_clocks[positions[0]]
        return tuple(map(max, zip(*(self._end_clocks[position] for position in positions), strict=True)))

    def _find_last_concurrent(self, position: int, stream_index: int) -> int:
        """Return the last position on `stream_index` that may start before the kernel at `position` has finished."""
        kernel_stream = self._stream_indices[position]
        candidates = self._stream_positions[stream_index]
        count = bisect.bisect_left(candidates, position, key=lambda later: self._start_clocks[later][kernel_stream])
        return candidates[count - 1] if count else -1

    @cached_property
    def last_concurrent_positions(self) -> list[int]:
        """For each kernel, the last position that may run before it has finished. Later ones may overwrite its data."""
        stream_count = len(self._stream_positions)
        if stream_count == 1:
            return self._stream_positions[0]
        return [
            max(self._find_last_concurrent(position, stream_index) for stream_index in range(stream_count))
            for position in range(len(self._stream_indices))
        ]

    def _find_release_position(self, accesses: Sequence[int]) -> int:
        """Return the last position, on the stream of `accesses[0]`, that may run before all `accesses` finish."""
        stream_index = self._stream_indices[accesses[0]]
        return max(
            position
            if self._stream_indices[position] == stream_index
            else self._find_last_concurrent(position, stream_index)
            for position in accesses
        )

    def build_request(
        self, size_bytes: int, accesses: Sequence[int], writers: Sequence[int], *, is_unpooled: bool = False
    ) -> BlockRequest:
        """Build the request for a block used at positions `accesses`. If `is_unpooled`, it joins no free list."""
        if len(self._stream_positions) == 1:
            return BlockRequest(size_bytes, accesses[0], accesses[-1], None if is_unpooled else 0, accesses[-1])
        is_unpooled = is_unpooled or len({self._stream_indices[writer] for writer in writers}) > 1
        return BlockRequest(
            size_bytes,
            accesses[0],
            max(self.last_concurrent_positions[position] for position in accesses),
            None if is_unpooled else self._stream_indices[accesses[0]],
            self._find_release_position(accesses),
            tuple(map(min, zip(*(self._start_clocks[writer] for writer in writers), strict=True))),
            self._join_clocks(accesses),
        )

    def is_implied(self, sync: Sync) -> bool:
        """Return whether the streams and the other events already order the two kernels of `sync`."""
        sender = self._positions[sync.sender]
        predecessors = [position for position in self._senders[sync.receiver] if position != sender]
        if sync.receiver in self._positions:
            predecessors += self._stream_predecessors[self._positions[sync.receiver]]
        return self._join_clocks(predecessors)[self._stream_indices[sender]] >= sender
