"""The allocator of a dynamic run: best fit in one arena, with a record of every block."""

import bisect
from dataclasses import dataclass

from engine.compiler.schedule.memory.sizes import ALIGNMENT, format_bytes, round_up
from engine.compiler.schedule.plan import Buffer
from engine.emulator.memory.arenas import Memory
from engine.emulator.memory.buffers import POISON
from engine.emulator.session import MAX_SLOTS
from engine.emulator.timing.trace import Trace
from engine.errors import DeviceError, format_count, format_list
from engine.ir.graph import Port


@dataclass
class _Block:
    tensor: Port
    name: str
    size: int
    first: int
    reference_count: int = 1


class Allocator:
    def __init__(self, memory: Memory, limit: int) -> None:
        self._memory, self._limit = memory, limit
        self.restart(Trace())

    def restart(self, trace: Trace, *, poison: bool = False) -> None:
        """Start a new run, and discard the blocks that a failed or cancelled run did not free."""
        self._trace, self._poison = trace, poison
        self._live: dict[int, _Block] = {}
        self._gaps: list[tuple[int, int]] = []  # (offset, size), in order
        self._top = 0

    def allocate(self, size: int, tensor: Port, name: str) -> int:
        size = round_up(size, ALIGNMENT) or ALIGNMENT
        if fitting := [gap for gap in self._gaps if gap[1] >= size]:
            offset, gap_size = min(fitting, key=lambda gap: gap[1])
            index = self._gaps.index((offset, gap_size))
            self._gaps[index : index + 1] = [(offset + size, gap_size - size)] if gap_size > size else []
        else:
            offset, self._top = self._top, self._top + size
            if self._top > self._limit:
                raise DeviceError(f"{name} needs {format_bytes(size)}, and the device has no more memory.")
            self._memory.reserve("feature", self._top)
            self._trace.feature_bytes = max(self._trace.feature_bytes, self._top)
        self._live[offset] = _Block(tensor, name, size, len(self._trace.kernels))
        self._trace.counts["allocation"] += 1
        return offset

    def retain_block(self, offset: int) -> None:
        self._live[offset].reference_count += 1

    def free(self, offset: int, name: str) -> None:
        if (block := self._live.get(offset)) is None:
            raise DeviceError(f"{name} frees the block at offset {offset:,} a second time.")
        block.reference_count -= 1
        if block.reference_count:
            return
        del self._live[offset]
        trace = self._trace
        trace.counts["free"] += 1
        if len(trace.kernels) < MAX_SLOTS:
            last = max(len(trace.kernels) - 1, block.first)
            trace.buffers.append(Buffer(block.tensor, "feature", offset, block.size, block.first, last))
        if self._poison:
            self._memory.arenas["feature"][offset : offset + block.size] = POISON
        start, end, index = offset, offset + block.size, bisect.bisect(self._gaps, (offset, 0))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end += self._gaps.pop(index)[1]
        if index and sum(self._gaps[index - 1]) == start:
            start, index = self._gaps.pop(index - 1)[0], index - 1
        if end == self._top:
            self._top = start
        else:
            self._gaps.insert(index, (start, end - start))

    def require_empty(self) -> None:
        if leaked := [block.name for block in self._live.values()]:
            raise DeviceError(
                f"{format_count(len(leaked), 'block')} of device memory leaked: {format_list(leaked, 3)}."
            )
