"""Checking mode: a shadow of memory that knows which tensor each byte holds, and in what form."""

from collections import Counter

import numpy as np

from engine.compiler.schedule.memory.sizes import GRANULE_BYTES
from engine.compiler.schedule.plan import Operand, Plan, Task
from engine.emulator.memory.arenas import Memory
from engine.emulator.memory.buffers import POISON
from engine.errors import DeviceError
from engine.ir.graph import Graph, Port
from engine.ir.tensor import Array, TensorDesc

_UNWRITTEN = -1


class MemoryChecker:
    def __init__(self, graph: Graph, plan: Plan, memory: Memory) -> None:
        self._nodes, self._memory = {node.id: node for node in graph.iter_all_nodes()}, memory
        self._shadow = {
            space: np.full(len(arena) // GRANULE_BYTES + 1, _UNWRITTEN, np.int32)
            for space, arena in memory.arenas.items()
        }
        self._written: list[Operand] = []
        self._remaining_reads = Counter(operand.tensor for task in plan.tasks for operand in task.reads if operand)
        self._partitioned_tensors = {
            operand.tensor
            for task in plan.tasks
            for operand in (*task.reads, *task.writes)
            if operand and operand.tensor_slice
        }
        # With jumps, the list does not say which read is the last.
        self._should_poison = not plan.bodies
        memory.arenas["feature"].fill(POISON)
        weights = {buffer.tensor: buffer for buffer in plan.buffers.values() if buffer.space == "weight"}
        for tensor, buffer in weights.items():
            self.record_write(Operand("weight", buffer.offset, self._nodes[tensor.node].outputs[0], tensor))

    def record_write(self, operand: Operand) -> None:
        self._set_writer(operand, len(self._written))
        self._written.append(operand)

    def verify_read(self, reader: str, operand: Operand) -> None:
        expected = (
            f"{reader} expects {self._describe_tensor(operand.tensor)} at {operand.space} offset {operand.offset:,}"
        )
        for write_index in np.unique(np.concatenate(self._get_granules(operand))):
            if write_index == _UNWRITTEN:
                raise DeviceError(f"{expected}, but no live tensor has been written there.")
            written = self._written[write_index]
            if (written.tensor, written.base_offset) != (operand.tensor, operand.base_offset):
                raise DeviceError(
                    f"{expected}, but finds bytes of {self._describe_tensor(written.tensor)} "
                    f"from offset {written.offset:,}."
                )
            is_partitioned = operand.tensor in self._partitioned_tensors
            if is_partitioned:
                is_compatible = written.desc.dtype == operand.desc.dtype
            else:
                is_compatible = _get_storage_key(written.desc) == _get_storage_key(operand.desc)
            if not is_compatible:
                raise DeviceError(f"{expected} as {operand.desc}, but it was written as {written.desc}.")

    def finish_task(self, task: Task) -> None:
        """Verify that the inputs of `task` are still intact, and poison those that have no further reader."""
        live_inputs = [operand for operand in task.reads if operand and operand.tensor != task.overwritten_tensor]
        for operand in live_inputs:
            self.verify_read(task.node.name, operand)
        for operand in live_inputs:
            self._remaining_reads[operand.tensor] -= 1
            if self._should_poison and operand.space == "feature" and not self._remaining_reads[operand.tensor]:
                self._memory.get_bytes(operand).fill(POISON)
                self._set_writer(operand, _UNWRITTEN)

    def _set_writer(self, operand: Operand, write_index: int) -> None:
        for granules in self._get_granules(operand):
            granules[:] = write_index

    def _get_granules(self, operand: Operand) -> list[Array]:
        return [
            self._shadow[operand.space][start // GRANULE_BYTES : -(-(start + size) // GRANULE_BYTES)]
            for start, size in operand.get_byte_ranges()
        ]

    def _describe_tensor(self, tensor: Port) -> str:
        return f"the result of {self._nodes[tensor.node].name}"


def _get_storage_key(desc: TensorDesc) -> object:
    """Return what a read and a write must agree on. An unblocked tensor may be viewed with any shape."""
    return desc.dtype, desc.layout if desc.is_blocked else desc.storage_bytes
