"""Device memory: arenas of bytes, read and written as a task's operands describe them."""

from collections.abc import Mapping

import numpy as np

from engine.compiler.schedule.plan import MemorySpace, Operand
from engine.emulator.memory.argument_table import ArgumentTable
from engine.emulator.memory.buffers import Buffer, store_tensor
from engine.errors import DeviceError
from engine.ir.tensor import Array
from engine.ir.weight import Weight
from engine.limits import require_memory
from engine.ops.numerics import from_bytes, widen_float
from engine.target.storage_formats import unpack


class Memory:
    def __init__(self, sizes: Mapping[MemorySpace, int]) -> None:
        self.arenas = {space: np.zeros(size, np.uint8) for space, size in sizes.items()}
        # No task writes a weight, so each is decoded from its bytes only once.
        self._decoded: dict[tuple[Operand, bool], Array] = {}
        self.lazy_tables: dict[int, Weight] = {}  # by offset: weights whose rows are loaded when they are looked up
        self.shared_weights: dict[int, Buffer] = {}  # by offset: weights that the device holds for all its models
        self.arguments: ArgumentTable | None = None  # of a static model, whose tensors may be in the caller's buffers

    def _locate(self, operand: Operand) -> tuple[Array, int]:
        if operand.space == "weight":
            buffer = self.shared_weights.get(operand.base_offset)
            return (
                (buffer.data, operand.offset - operand.base_offset)
                if buffer
                else (self.arenas["weight"], operand.offset)
            )
        return self.arguments.locate(operand) if self.arguments else (self.arenas[operand.space], operand.offset)

    def reserve(self, space: MemorySpace, size: int) -> None:
        """Grow an arena to at least this size, keeping its bytes."""
        if size > len(arena := self.arenas.get(space, np.zeros(0, np.uint8))):
            require_memory(3 * size, "This run")  # the arena, and a kernel's own copies
            self.arenas[space] = np.zeros(max(size, 2 * len(arena)), np.uint8)
            self.arenas[space][: len(arena)] = arena

    def get_bytes(self, operand: Operand) -> Array:
        """Return a view of the bytes of `operand`. A strided part has one row per contiguous run."""
        _, rows, pitch = operand.tensor_slice or (0, 1, 0)
        (arena, start), size = self._locate(operand), operand.desc.storage_bytes // rows
        if operand.offset < 0 or (end := start + (rows - 1) * pitch + size) > len(arena):
            raise DeviceError(f"{operand.desc} at offset {operand.offset:,} lies outside {operand.space} memory.")
        return arena[start:end] if rows == 1 else np.ndarray((rows, size), np.uint8, arena, start, (pitch, 1))

    def get_storage_view(self, operand: Operand) -> Array:
        return from_bytes(self.get_bytes(operand), operand.desc.dtype, operand.desc.storage_shape)

    def read(self, operand: Operand, *, wide: bool = False) -> Array:
        """Return the value in origin layout, with `wide` in at least float32. It may be a view of the arena."""
        is_weight = operand.space == "weight"
        if is_weight and (value := self._decoded.get((operand, wide))) is not None:
            return value
        value = unpack(self.get_storage_view(operand), operand.desc)
        value = widen_float(value) if wide else value
        if is_weight:
            self._decoded[operand, wide] = value
        return value

    def page_in(self, table: Operand, rows: Array) -> None:
        if table.space == "weight" and (weight := self.lazy_tables.get(table.offset)):
            valid = np.unique(rows[(rows >= -weight.shape[0]) & (rows < weight.shape[0])])
            self.get_storage_view(table)[valid] = weight.load_rows(valid)

    def write(self, operand: Operand, value: Array) -> None:
        """Store `value`, which must already have the dtype of `operand`."""
        store_tensor(self.get_bytes(operand), operand.desc, value)
