"""Opening an ONNX file without reading its weights."""

import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from engine.errors import MissingWeightsError, ModelError
from engine.io.mapped_files import FileVersion, build_changed_error, get_file_version
from engine.ir.tensor import UNDEFINED, Array, DType, Shape, count_bytes, get_bit_width
from engine.ir.weight import Weight
from engine.ops.numerics import from_bytes

# Field numbers from onnx.proto.
_GRAPH_FIELD = 7
_INITIALIZER_FIELD = 5
_RAW_DATA_FIELD = 9
_IR_VERSION_TAG = 0x08  # the first byte of a model file
# Protobuf's wire types, which are the low three bits of a tag.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5

_MIN_MAPPED_BYTES = 1 << 16


class ByteRange(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True)
class OnnxFile:
    """An ONNX model whose initializers' raw data stays in the file at `path` until it is needed."""

    proto: onnx.ModelProto
    path: Path | None = None
    data_ranges: dict[str, ByteRange] = field(default_factory=dict)  # of the raw data, by initializer name
    _get_cached_version: Callable[[Path], FileVersion | None] = field(
        default_factory=lambda: cache(_get_regular_file_version)
    )

    def create_weight(self, tensor: onnx.TensorProto, *, is_initializer: bool = False) -> Weight:
        """Return a lazy weight for `tensor`. `is_initializer` is True for an initializer of the root graph."""
        dtype, shape = get_numpy_dtype(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"Weight {tensor.name} has a negative size.")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._create_external_weight(tensor, dtype, shape)
        if self.path and is_initializer and tensor.name in self.data_ranges:
            return _create_file_weight(
                self.path, self._get_cached_version(self.path), self.data_ranges[tensor.name], tensor.name, dtype, shape
            )
        return Weight(dtype, shape, lambda: _load_inline_tensor(tensor))

    def _create_external_weight(self, tensor: onnx.TensorProto, dtype: DType, shape: Shape) -> Weight:
        fields = {entry.key: decode_string(entry.value) for entry in tensor.external_data}
        location = fields.get("location", "")
        if self.path is None:
            raise ModelError(f"The model keeps its weights in {location}. Pass its path, or load it with its weights.")
        if not _is_allowed_location(self.path, location):
            raise ModelError(f"Weight {tensor.name} points to {location}, outside the model's directory.")
        fields = {"offset": "0", "length": str(count_bytes(dtype, shape))} | fields
        for key in ("offset", "length"):
            if not fields[key].isdecimal():
                raise ModelError(f"Weight {tensor.name} has the {key} {fields[key]!r}, which is not a number.")
        path = self.path.parent / location
        offset = int(fields["offset"])
        data_range = ByteRange(offset, offset + int(fields["length"]))
        return _create_file_weight(path, self._get_cached_version(path), data_range, tensor.name, dtype, shape)

    def list_external_files(self) -> set[Path]:
        """Return every file that a tensor names, in subgraphs, functions and attributes too, used or not."""
        if self.path is None:
            return set()
        entries = (entry for tensor in _iter_tensors(self.proto) for entry in tensor.external_data)
        return {
            self.path.parent / name
            for name in {decode_string(entry.value) for entry in entries if entry.key == "location"}
        }

    def create_dense_weight(self, sparse: onnx.SparseTensorProto) -> Weight:
        def scatter_values(values: Array, indices: Array) -> Array:
            result = np.zeros(sparse.dims, values.dtype)
            try:
                result[np.unravel_index(indices, result.shape) if indices.ndim == 1 else tuple(indices.T)] = values
            except (IndexError, ValueError) as error:
                raise ModelError(f"Weight {sparse.values.name} is damaged: {error}.") from error
            return result

        values = self.create_weight(sparse.values)
        return Weight(values.dtype, tuple(sparse.dims), scatter_values, values, self.create_weight(sparse.indices))


def _is_allowed_location(model_path: Path, location: str) -> bool:
    """Return whether the external data file `location` is inside the directory of `model_path`.

    Model caches symlink every file of a directory into one other directory, so a link may also lead to the directory
    that `model_path` itself links to.
    """
    directory = model_path.parent.resolve()
    if "\0" in location or not Path(os.path.normpath(directory / location)).is_relative_to(directory):
        return False
    target = Path(os.path.realpath(model_path.parent / location))
    return target.is_relative_to(directory) or target.is_relative_to(model_path.resolve().parent)


def _iter_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iter_tensors(child)


def decode_string(value: str | bytes) -> str:
    """Return a protobuf string field as str. protobuf returns bytes for a field that is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def get_numpy_dtype(onnx_type: int) -> DType:
    """Return the dtype for ONNX's type code `onnx_type`, or UNDEFINED for an unknown code."""
    is_known = onnx_type in onnx.helper.get_all_tensor_dtypes()
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_type)) if is_known else UNDEFINED


def open_onnx(path: Path) -> OnnxFile:
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise ModelError(f"{path.name} is empty.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse_model(data, path.absolute())
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from error


def _parse_model(data: mmap.mmap, path: Path) -> OnnxFile:
    """Parse the model in `data`, recording where each initializer's raw data is instead of copying it."""
    model = onnx.ModelProto()
    data_ranges = {}
    try:
        other_fields, graph_ranges = _extract_field(data, ByteRange(0, len(data)), _GRAPH_FIELD)
        model.ParseFromString(other_fields)
        for graph_range in graph_ranges:
            other_fields, initializer_ranges = _extract_field(data, graph_range, _INITIALIZER_FIELD)
            model.graph.MergeFromString(other_fields)
            for initializer_range in initializer_ranges:
                other_fields, raw_data_ranges = _extract_field(data, initializer_range, _RAW_DATA_FIELD)
                tensor = model.graph.initializer.add()
                tensor.ParseFromString(other_fields)
                if raw_data_ranges:
                    data_ranges[tensor.name] = raw_data_ranges[-1]
    except (EOFError, DecodeError) as error:
        if len(data) > 1 and data[0] == _IR_VERSION_TAG and data[1] < 32:
            is_truncated = isinstance(error, EOFError)
            problem = f"is truncated: it ends early, after {len(data):,} bytes" if is_truncated else "is damaged"
            raise ModelError(f"{path.name} {problem}. Copy or export it again.") from error
        graph_ranges = []
    if not graph_ranges and model.ir_version and data[0] == _IR_VERSION_TAG:
        raise ModelError(f"{path.name} is truncated: it ends before its graph. Copy or export it again.")
    if not graph_ranges or not model.graph.output:
        raise ModelError(f"{path.name} is not an ONNX model.")
    if not model.opset_import and model.ir_version >= 3:
        raise ModelError(f"{path.name} is truncated: it ends before naming its opset. Copy or export it again.")
    return OnnxFile(model, path, data_ranges)


def _extract_field(data: mmap.mmap, message: ByteRange, field_number: int) -> tuple[bytes, list[ByteRange]]:
    """Return the bytes of `message` without the field `field_number`, and the ranges of that field's values."""
    other_fields = []
    value_ranges = []
    position = message.start
    field_tag = field_number << 3 | _LENGTH_DELIMITED
    for tag, field_start, value_range in _iter_fields(data, message):
        if tag == field_tag:
            other_fields.append(data[position:field_start])
            value_ranges.append(value_range)
            position = value_range.end
    return b"".join([*other_fields, data[position : message.end]]), value_ranges


def _iter_fields(data: mmap.mmap, message: ByteRange) -> Iterator[tuple[int, int, ByteRange]]:
    """Yield `(tag, field start, value range)` for each field of `message`."""
    position = message.start
    while position < message.end:
        tag, value_start = _read_varint(data, position)
        wire_type = tag & 7
        if tag < 8:  # field numbers start at 1
            raise DecodeError
        if wire_type == _LENGTH_DELIMITED:
            size_bytes, value_start = _read_varint(data, value_start)
            end = value_start + size_bytes
        elif wire_type == _VARINT:
            _, end = _read_varint(data, value_start)
        elif wire_type == _FIXED64:
            end = value_start + 8
        elif wire_type == _FIXED32:
            end = value_start + 4
        else:
            raise DecodeError
        if end > message.end:
            raise EOFError if end > len(data) else DecodeError
        yield tag, position, ByteRange(value_start, end)
        position = end


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    """Return the varint at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise EOFError if position + 10 > len(data) else DecodeError


def _load_inline_tensor(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"Weight {tensor.name} is damaged: {error}.") from error


def _get_regular_file_version(path: Path) -> FileVersion | None:
    return get_file_version(path) if os.path.isfile(path) else None


def _create_file_weight(
    path: Path, version: FileVersion | None, data_range: ByteRange, name: str, dtype: DType, shape: Shape
) -> Weight:
    """Return a lazy weight. A missing or truncated file raises only on loading, so the graph can still be viewed."""
    size_bytes = data_range.end - data_range.start

    def read_bytes() -> Array:
        if version is None:
            raise MissingWeightsError(f"The model's weights are in {path.name}, which is not in the model's directory.")
        if get_file_version(path) != version:
            raise build_changed_error(path)
        if data_range.end > version.size_bytes:
            raise ModelError(f"{path.name} is truncated: weight {name} lies beyond its {version.size_bytes:,} bytes.")
        if size_bytes != count_bytes(dtype, shape):
            raise ModelError(f"Weight {name} has {size_bytes:,} bytes, which do not fill {list(shape)}.")
        if size_bytes < _MIN_MAPPED_BYTES:
            return np.fromfile(path, np.uint8, size_bytes, offset=data_range.start)
        return np.asarray(np.memmap(path, np.uint8, "r", data_range.start, size_bytes))

    def load_value() -> Array:
        return np.require(from_bytes(read_bytes(), dtype, shape), requirements="A")

    is_complete = version and data_range.end <= version.size_bytes and size_bytes == count_bytes(dtype, shape)
    is_zero_copy = get_bit_width(dtype) >= 8 and not data_range.start % dtype.itemsize
    missing_file = "" if version else path.name
    return Weight(
        dtype,
        shape,
        load_value,
        missing_file=missing_file,
        supports_row_access=is_zero_copy,
        map_raw_bytes=read_bytes if is_complete else None,
    )
