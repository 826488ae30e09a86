"""One emulated device: its buffers and their addresses, and what its models share."""

import itertools
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from engine.errors import InputError
from engine.ir.tensor import Array, TensorDesc, format_shape, get_bit_width
from engine.ops.numerics import convert_dtype, from_bytes, pack_bits
from engine.target.storage_formats import copy_rows, pack, unpack

POISON = 0xFF  # NaN in every float type
OFFSET_BITS = 40  # of an address; the rest number its buffer


def store_tensor(raw: Array, desc: TensorDesc, value: Array) -> None:
    """`value` is in origin layout, and already has the tensor's dtype."""
    if get_bit_width(value.dtype) < 8:
        raw[:] = pack_bits(pack(value, desc))
    elif value.size:
        copy_rows(from_bytes(raw, desc.dtype, desc.storage_shape), pack(value, desc))


class Buffer:
    """Bytes on a device. One that was made for a tensor can be read and written as that."""

    def __init__(self, device: Device, address: int, data: Array, desc: TensorDesc | None) -> None:
        self.device, self.address, self.data, self.desc = device, address, data, desc

    def read(self) -> Array:
        desc = self._require_desc()
        return unpack(from_bytes(self.data[: desc.storage_bytes], desc.dtype, desc.storage_shape), desc).copy()

    def write(self, value: ArrayLike) -> None:
        desc, array = self._require_desc(), np.asarray(value)
        if array.shape != desc.origin_shape:
            raise InputError(
                f"The buffer holds {format_shape(desc.origin_shape)}, and not {format_shape(array.shape)}."
            )
        store_tensor(self.data[: desc.storage_bytes], desc, convert_dtype(array, desc.dtype))

    def poison(self) -> None:
        self.data.fill(POISON)

    def _require_desc(self) -> TensorDesc:
        if self.desc is None:
            raise InputError("This buffer has no shape or dtype. Use `model.buffer(name)` to allocate a tensor buffer.")
        return self.desc


class Variable:
    """A device variable with one buffer per format. A write to one buffer makes the others stale."""

    def __init__(self, first: Buffer) -> None:
        assert first.desc
        self._buffers, self._latest, self._current = {first.desc: first}, first, {first.desc}

    @property
    def desc(self) -> TensorDesc:
        """The descriptor of the buffer that was written last."""
        assert self._latest.desc
        return self._latest.desc

    def read(self) -> Array:
        return convert_dtype(self._latest.read(), self.desc.origin_dtype)

    def write(self, value: ArrayLike, desc: TensorDesc | None = None) -> None:
        """Store `value` as `desc`. The default is the origin dtype and layout, which loses no precision."""
        latest_desc = self.desc
        desc = desc or latest_desc.with_origin_layout().with_dtype(latest_desc.origin_dtype)
        buffer, _ = self.get_buffer(desc, is_written=True)
        buffer.write(value)

    def get_buffer(self, desc: TensorDesc, *, is_written: bool = False) -> tuple[Buffer, bool]:
        """Return the buffer in the format `desc`, and whether the value had to be converted."""
        buffer = self._buffers.get(desc) or self._buffers.setdefault(desc, self._latest.device.buffer(desc))
        if is_stale := desc not in self._current and not is_written:
            buffer.write(self._latest.read())
        if is_written:
            self._latest, self._current = buffer, {desc}
        else:
            self._current.add(desc)
        return buffer, is_stale


class Device:
    """The models that are loaded on one share its units, its variables and its external weights."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.variables: dict[str, Variable] = {}
        self._weights = weakref.WeakValueDictionary[object, Buffer]()
        self._buffer_ids = itertools.count(1)

    def malloc(self, size: int) -> Buffer:
        return self.wrap_array(np.zeros(size, np.uint8))

    def buffer(self, desc: TensorDesc) -> Buffer:
        return self.wrap_array(np.zeros(desc.storage_bytes, np.uint8), desc)

    def wrap_array(self, data: Array, desc: TensorDesc | None = None) -> Buffer:
        return Buffer(self, next(self._buffer_ids) << OFFSET_BITS, data, desc)

    def get_or_create_variable(self, name: str, desc: TensorDesc) -> Variable:
        """Return the variable `name`, and create it zero-filled if it does not exist."""
        variable = self.variables.get(name) or self.variables.setdefault(name, Variable(self.buffer(desc)))
        dtype, shape = variable.desc.origin_dtype, variable.desc.origin_shape
        if (dtype, shape) != (desc.origin_dtype, desc.origin_shape):
            raise InputError(f"The device has a variable {name} already, of {dtype} {format_shape(shape)}.")
        return variable

    def get_or_load_weight(self, key: object, desc: TensorDesc, value: Callable[[], Array]) -> tuple[Buffer, bool]:
        """Return the buffer of the external weight `key`, and whether another model had already loaded it."""
        if buffer := self._weights.get(key):
            return buffer, True
        buffer = self._weights[key] = self.buffer(desc)
        buffer.write(value())
        return buffer, False
