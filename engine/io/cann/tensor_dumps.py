"""Reading and writing CANN's tensor dumps: a header length, a header, and the raw inputs and outputs of one task."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from engine.errors import InputError
from engine.io.cann.discovery import File
from engine.io.cann.records import parse_ge_dtype
from engine.io.cann.schema import ENUMS, FORMATS, get_message_classes
from engine.io.output_files import create_private_directory, write_file
from engine.io.tensors.files import DumpDirectory, DumpEntry, sanitize_file_name
from engine.ir.tensor import NCHW, ND, UINT8, UNDEFINED, Array, TensorDesc, count_bytes, get_bit_width
from engine.ops.numerics import from_bytes, pack_bits
from engine.ops.registry import get_ge_type
from engine.target.storage_formats import CUBE, can_block, pack, resize_desc, to_blocked_desc, unpack

_DTYPES = list(map(parse_ge_dtype, ENUMS["DataType"]))
_FORMAT_CODES = {name: code for code, name in FORMATS.items()}
_CHANNELS_FIRST_FORMATS = {"NHWC": "NCHW", "HWCN": "NCHW", "NDHWC": "NCDHW"}  # the axis order that `pack` expects


class DeviceTensor(NamedTuple):
    op_name: str
    op_type: str
    side: str
    slot: int
    desc: TensorDesc
    source: tuple[str, int] | None  # the node name and output index in the source model
    file: File
    offset: int  # the byte offset of its data in `file`

    def read_stored(self) -> Array:
        """Read the tensor in its storage format."""
        raw = np.frombuffer(self.file.read()[self.offset :][: self.desc.storage_bytes], np.uint8)
        return from_bytes(raw, self.desc.dtype, self.desc.storage_shape)

    def read_value(self) -> Array:
        """Read the tensor in its origin format if the header determines that, and otherwise in its storage format."""
        stored = self.read_stored()
        channels_first = _find_channels_first_desc(self.desc)
        if not channels_first:
            return stored
        value = unpack(stored, channels_first)
        if channels_first.origin_format == self.desc.origin_format:
            return value
        return value.transpose([channels_first.origin_format.index(axis) for axis in self.desc.origin_format])


def _find_channels_first_desc(desc: TensorDesc) -> TensorDesc | None:
    """Return `desc` with a channels-first origin, or None if blocking that gives another storage shape."""
    if not desc.is_blocked or not desc.storage_shape or not desc.storage_shape[-1]:
        return None
    origin_format = desc.origin_format
    order = _CHANNELS_FIRST_FORMATS.get(desc.origin_format, "")
    if len(order) == len(desc.origin_shape) > 0 and desc.storage_format != "FRACTAL_NZ":
        desc = replace(
            desc,
            origin_format=order,
            origin_shape=tuple(desc.origin_shape[origin_format.index(axis)] for axis in order),
        )
    if not can_block(desc, desc.storage_format) or desc.origin_shape[0] % desc.groups:
        return None
    return desc if to_blocked_desc(desc, desc.storage_format, desc.storage_shape[-1], desc.groups) == desc else None


def read_tensors(file: File) -> Iterator[DeviceTensor]:
    """Yield the inputs and then the outputs in the dump `file`, without reading their values."""
    data = file.read()
    position = 8 + int.from_bytes(data[:8], "little")
    header_error = InputError(f"{file.name} is not a tensor dump: its description cannot be read.")
    if position > len(data):
        raise header_error
    try:
        header = get_message_classes()["DumpData"].FromString(data[8:position])
    except DecodeError as error:
        raise header_error from error
    type_prefix, _, name_suffix = file.name.partition(".")
    op_name = header.op_name or name_suffix.partition(".")[0] or file.name
    op_type = type_prefix if name_suffix else "unknown"
    for side, tensors in (("input", header.input), ("output", header.output)):
        for slot, tensor in enumerate(tensors):
            if tensor.data:  # the oldest files have the values inside the header
                offset = bytes(data).find(tensor.data)
                size_bytes = len(tensor.data)
            else:
                offset = position
                size_bytes = tensor.size
                position += size_bytes
            # Only an output has the field original_op.
            source_op = tensor.original_op if side == "output" and tensor.original_op.name else None
            desc = _build_desc(tensor, size_bytes, source_op)
            if position > len(data) or desc.storage_bytes > size_bytes:
                raise InputError(f"{file.name} is truncated: it lacks bytes of {side} {slot}, which is {desc}.")
            source = (source_op.name, source_op.output_index) if source_op else None
            yield DeviceTensor(op_name, op_type, side, slot, desc, source, file, offset)


def _build_desc(tensor: Any, size_bytes: int, source_op: Any) -> TensorDesc:
    """Describe `tensor`. With an unsupported dtype or an invalid shape, it is described as `size_bytes` of uint8."""
    dtype = _DTYPES[tensor.data_type] if 0 <= tensor.data_type < len(_DTYPES) else UNDEFINED
    shape = tuple(tensor.shape.dim)
    is_valid_shape = min(shape, default=0) >= 0 and len(shape) <= 2 * CUBE and math.prod(filter(None, shape)) <= 1 << 48
    if dtype == UNDEFINED or not is_valid_shape:
        return TensorDesc.from_origin(UINT8, (size_bytes,))
    format_code = tensor.format & 0xFF
    storage_format = FORMATS.get(format_code, f"format {format_code}")
    groups = max(tensor.sub_format or tensor.format >> 8 & 0xFFFF, 1)
    desc = TensorDesc(dtype, dtype, shape, storage_format, shape, storage_format, groups)
    origin_shape = tuple(tensor.original_shape.dim) or shape
    if not desc.is_blocked or min(origin_shape, default=0) < 0:
        return desc
    # An input does not record its origin format, so the first format that gives its storage shape is used.
    origin_formats = [NCHW if len(origin_shape) == 4 else ND, *_CHANNELS_FIRST_FORMATS]
    if source_op:
        origin_formats.insert(0, FORMATS.get(source_op.format, ND))
    for origin_format in origin_formats:
        candidate = replace(desc, origin_shape=origin_shape, origin_format=origin_format)
        if _find_channels_first_desc(candidate):
            return candidate
    return desc


class CannDumpDirectory(DumpDirectory):
    """A dump directory in CANN's format: a subdirectory for each step, with a file for each task."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._task_count = 0

    def add(self, tensors: Sequence[tuple[DumpEntry, Array | None]]) -> None:
        if not tensors:
            return
        header = get_message_classes()["DumpData"](version="2.0", dump_time=time.time_ns() // 1000)
        payloads = []
        for row, value in tensors:
            if value is None:  # CANN's format cannot hold statistics alone
                super().add(tensors)
                return
            desc = resize_desc(row.desc, value.shape)
            stored = np.ascontiguousarray(pack(value, desc))
            payloads.append((pack_bits(stored) if get_bit_width(desc.dtype) < 8 else stored).tobytes())
            dtype_code = _DTYPES.index(desc.dtype) if desc.dtype in _DTYPES else 0
            entries = header.input if row.columns["side"] == "input" else header.output
            while len(entries) < row.columns["slot"]:
                entries.add()
            entry = entries.add(
                data_type=dtype_code,
                format=_FORMAT_CODES[desc.storage_format],
                shape={"dim": desc.storage_shape},
                size=count_bytes(desc.dtype, desc.storage_shape),
                original_shape={"dim": desc.origin_shape},
                sub_format=desc.groups if desc.groups > 1 else 0,
            )
            if row.source:
                entry.original_op.name, entry.original_op.output_index = row.source
                entry.original_op.data_type = dtype_code
                entry.original_op.format = _FORMAT_CODES[desc.origin_format]
        first_row, _ = tensors[0]
        header.op_name = first_row.name
        self._task_count += 1
        stem = f"{sanitize_file_name(get_ge_type(first_row.node))}.{sanitize_file_name(first_row.name)}"
        file_name = f"{first_row.columns['step']}/{stem}.{self._task_count}.{first_row.stream}.{header.dump_time}"
        header_bytes = header.SerializeToString()
        create_private_directory(self.path)
        write_file(self.path / file_name, b"".join([len(header_bytes).to_bytes(8, "little"), header_bytes, *payloads]))
        self.rows += (replace(row, file=file_name) for row, _ in tensors)
