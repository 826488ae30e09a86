"""Build the JSON that `layout.js` draws: a 2-D slice of a tensor around one element, and the memory that stores it."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.analysis.memory.padding import compute_padding_bytes, list_stored_tensors
from engine.artifact import Artifact
from engine.compiler.schedule.plan import Operand, Plan
from engine.errors import OptionError, format_count
from engine.ir.graph import Node
from engine.ir.tensor import (
    FILTER_FORMATS,
    FRACTAL_NZ,
    FRACTAL_Z,
    NC1HWC0,
    ND,
    UNDEFINED,
    Array,
    TensorDesc,
    format_shape,
    get_bit_width,
)
from engine.options.integers import parse_unsigned
from engine.target.storage_formats import (
    CUBE,
    can_block,
    compute_origin_indexes,
    compute_storage_offsets,
    to_blocked_desc,
)
from workbench.presenters.rows import format_tensor_name

_MAX_ROWS = 32
_MIN_COLUMN_PAGE_SIZE = 48
_MAX_STRIPS = 6
_MAX_ELEMENTS = 1 << 40
_MAX_RANK = 8
_SHAPE_SEPARATORS = r"(?:[\s,;×]|(?<!\b0)x)+"  # the x of "20x40", but not that of "0x10"


class _Slice(NamedTuple):
    row_labels: list[str]
    column_indexes: list[int]
    origin_indexes: list[Array]  # for each axis, the index of each cell


def build_layout_view(artifact: Artifact, node: Node | None, query: Mapping[str, str]) -> dict[str, Any]:
    """Return the view of an output of `node`. `query` may override its shape and format, and selects an element."""
    node, output_index = _select_tensor(artifact, node, query)
    compiled_desc = node.outputs[output_index]
    desc, formats = _resolve_desc(compiled_desc, query)
    is_as_compiled = desc == compiled_desc
    bit_width = get_bit_width(desc.dtype)
    line_length = desc.storage_shape[-1] if desc.is_blocked else CUBE

    storage_index = _resolve_storage_index(desc, query)
    origin_index = compute_origin_indexes(np.array([storage_index]), desc)[:, 0]
    tensor_slice = _build_slice(desc, _find_nearest_element(desc, storage_index, line_length))
    cell_indexes = compute_storage_offsets(tensor_slice.origin_indexes, desc)
    byte_offset = storage_index * bit_width // 8
    return {
        "name": format_tensor_name(node, output_index),
        "tensor": str(desc),
        "dims": ",".join(map(str, desc.origin_shape)),
        "format": desc.storage_format if desc.is_blocked else ND,
        "formats": formats,
        "note": "" if is_as_compiled else f"The compiled model stores it as {compiled_desc}.",
        "bytes": desc.storage_bytes,
        "padding": compute_padding_bytes(desc),
        "bits": bit_width,
        "width": line_length,
        "place": storage_index,
        "element": origin_index.tolist() if origin_index[0] >= 0 else None,
        "stored": list(map(int, np.unravel_index(storage_index, desc.storage_shape))),
        "address": _format_address(artifact.plan, node, output_index, byte_offset) if is_as_compiled else "",
        "rows": tensor_slice.row_labels,
        "columns": tensor_slice.column_indexes,
        "cells": cell_indexes.tolist(),
        "strips": _build_strips(desc, cell_indexes, storage_index, line_length),
    }


def _select_tensor(artifact: Artifact, node: Node | None, query: Mapping[str, str]) -> tuple[Node, int]:
    """Return `(node, output_index)`. If `node` has no output, select the tensor with the most padding."""
    if node and node.outputs and node.outputs[0].dtype != UNDEFINED:
        output_indexes = _parse_integers(query.get("output", ""), "output") or [0]
        return node, min(output_indexes[0], len(node.outputs) - 1)
    tensors = list_stored_tensors(artifact.final_stage)
    tensor = max(tensors, key=lambda tensor: (tensor.padding_bytes, tensor.desc.is_blocked))
    return tensor.node, tensor.output_index


def _parse_integers(text: str, field_name: str, separators: str = r"[\s,;]+") -> list[int]:
    content = text.strip().lstrip("[(").rstrip("])").strip()
    if not content:
        return []
    numbers = []
    for token in re.split(separators, content):
        number = parse_unsigned(token)
        if number is None:
            raise OptionError(f"The {field_name} cannot be {text!r}. Expected non-negative integers and commas.")
        numbers.append(number)
    return numbers


def _resolve_desc(compiled_desc: TensorDesc, query: Mapping[str, str]) -> tuple[TensorDesc, list[str]]:
    """Return the desc that `query` asks for, and the formats that its shape allows. A dynamic dimension is 1."""
    dimensions = _parse_integers(query.get("dims", ""), "shape", _SHAPE_SEPARATORS)
    shape = tuple(dimensions or [abs(size) for size in compiled_desc.origin_shape] or [1])
    if not 0 < math.prod(shape) <= _MAX_ELEMENTS or len(shape) > _MAX_RANK:
        raise OptionError(
            f"The shape {format_shape(shape)} cannot be drawn: it needs 1 to 2⁴⁰ elements, in up to {_MAX_RANK} axes."
        )
    unblocked_desc = TensorDesc.from_origin(compiled_desc.dtype, shape)
    compiled_format = compiled_desc.storage_format if compiled_desc.is_blocked else ND
    candidates = dict.fromkeys([ND, NC1HWC0, FRACTAL_Z, FRACTAL_NZ, compiled_format])
    formats = [name for name in candidates if name == ND or can_block(unblocked_desc, name)]
    selected_format = next(name for name in (query.get("format", ""), compiled_format, ND) if name in formats)
    if selected_format == compiled_format and shape == compiled_desc.origin_shape:
        return compiled_desc, formats
    if selected_format == ND:
        return unblocked_desc, formats
    return to_blocked_desc(unblocked_desc, selected_format), formats


def _resolve_storage_index(desc: TensorDesc, query: Mapping[str, str]) -> int:
    """Return the index in flat storage of the element that the `byte` or `element` of `query` selects."""
    if byte_text := query.get("byte", "").strip():
        byte_offset = parse_unsigned(byte_text)
        if byte_offset is None:
            raise OptionError(f"The byte cannot be {byte_text!r}. Expected one offset, such as 4096 or 0x1000.")
        if byte_offset >= desc.storage_bytes:
            size_text = format_count(desc.storage_bytes, "byte")
            raise OptionError(f"Byte {byte_offset:,} is beyond the tensor, which has {size_text}.")
        return byte_offset * 8 // get_bit_width(desc.dtype)
    shape = desc.origin_shape
    element = _parse_integers(query.get("element", ""), "element") or [0] * len(shape)
    if len(element) != len(shape) or any(index >= size for index, size in zip(element, shape, strict=True)):
        raise OptionError(f"There is no element {element} in the shape {format_shape(shape)}. Indexes start at 0.")
    return int(compute_storage_offsets([np.array(index) for index in element], desc))


def _find_nearest_element(desc: TensorDesc, storage_index: int, line_length: int) -> Array:
    """Return the origin index of the element at `storage_index` or, for padding, of the nearest one before it."""
    first_index = max(storage_index - 4 * CUBE * line_length, 0)
    candidates = compute_origin_indexes(np.arange(first_index, storage_index + 1), desc)[:, ::-1]
    return np.maximum(candidates[:, np.argmax(candidates[0] >= 0)], 0)


def _select_slice_axes(desc: TensorDesc) -> tuple[int, list[int]]:
    """Return `(column_axis, row_axes)`: the blocked axis, and the axes that follow it in memory."""
    rank = len(desc.origin_shape)
    if not desc.is_blocked or desc.storage_format == FRACTAL_NZ:
        return rank - 1, [rank - 2] if rank > 1 else []
    if desc.storage_format in FILTER_FORMATS:
        return (0, [1]) if rank == 2 else (1, [0])
    channel_axis = 1 if rank > 3 else 0
    return channel_axis, [rank - 2, rank - 1]


def _build_slice(desc: TensorDesc, element: Array) -> _Slice:
    """Return the page of rows and columns that contains the origin index `element`."""
    shape = desc.origin_shape
    column_axis, row_axes = _select_slice_axes(desc)
    row_shape = [1, *(shape[axis] for axis in row_axes)]  # the leading 1 allows `row_axes` to be empty
    column_page_size = _MIN_COLUMN_PAGE_SIZE
    if desc.is_blocked:
        column_page_size = max(column_page_size, 2 * desc.storage_shape[-1])
    first_row = int(np.ravel_multi_index((0, *element[row_axes]), row_shape)) // _MAX_ROWS * _MAX_ROWS
    first_column = int(element[column_axis]) // column_page_size * column_page_size
    rows = np.arange(first_row, min(first_row + _MAX_ROWS, math.prod(row_shape)))
    columns = np.arange(first_column, min(first_column + column_page_size, shape[column_axis]))

    indexes = np.tile(element[:, None, None], (1, len(rows), len(columns)))
    indexes[row_axes] = np.array(np.unravel_index(rows, row_shape))[1:, :, None]
    indexes[column_axis] = columns
    row_labels = []
    for row_index in indexes[:, :, 0].T:
        axis_labels = list(map(str, row_index))
        axis_labels[column_axis] = "*"
        row_labels.append(",".join(axis_labels))
    return _Slice(row_labels, columns.tolist(), list(indexes))


def _build_strips(desc: TensorDesc, cell_indexes: Array, selected_index: int, line_length: int) -> list[dict[str, Any]]:
    """Return the page of contiguous storage ranges that contains `selected_index`.

    The ranges cover `cell_indexes` in whole lines, or in whole tiles for a fractal format.
    """
    tile_size = line_length * CUBE if desc.storage_format in (FRACTAL_NZ, *FILTER_FORMATS) else line_length
    tiles = np.unique(np.append(cell_indexes, selected_index) // tile_size)
    contiguous_runs = np.split(tiles, np.flatnonzero(np.diff(tiles) > 1) + 1)
    max_tiles = _MAX_ROWS * line_length // tile_size
    chunks = [run[start : start + max_tiles] for run in contiguous_runs for start in range(0, len(run), max_tiles)]
    selected_chunk = next(index for index, chunk in enumerate(chunks) if selected_index // tile_size in chunk)
    first_chunk = selected_chunk // _MAX_STRIPS * _MAX_STRIPS

    strips = []
    for chunk in chunks[first_chunk : first_chunk + _MAX_STRIPS]:
        start = int(chunk[0]) * tile_size
        end = min(int(chunk[-1] + 1) * tile_size, math.prod(desc.storage_shape))
        origin_indexes = compute_origin_indexes(np.arange(start, end), desc).T.tolist()
        strips.append({"start": start, "elements": [index if index[0] >= 0 else None for index in origin_indexes]})
    return strips


def _format_address(plan: Plan, node: Node, output_index: int, byte_offset: int) -> str:
    """Return the device address of `byte_offset` in an output of `node`, or an empty string if none is planned."""
    operand = _find_output_operand(plan, node, output_index)
    if not operand:
        return ""
    byte_ranges = operand.get_byte_ranges()
    range_index, offset_in_range = divmod(byte_offset, byte_ranges[0][1])
    return f"{operand.space} offset {byte_ranges[range_index][0] + offset_in_range:,}"


def _find_output_operand(plan: Plan, node: Node, output_index: int) -> Operand | None:
    for task in plan.tasks:
        if task.kind == "kernel" and task.node.id == node.id:
            return task.writes[output_index]
    port = node.get_port(output_index)
    buffer = plan.buffers.get(port)
    if buffer and buffer.tensor == port:
        return Operand(buffer.space, buffer.offset, node.outputs[output_index], port)
    return None
