"""Build the tensor viewer's JSON: load the tensor that a URL names, and encode one plane of it as a heat map."""

import base64
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.analysis.accuracy.statistics import Statistics, compute_statistics
from engine.errors import OptionError
from engine.io.tensors.files import DumpDirectory
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT64, Array, TensorDesc, format_shape, get_dtype_name, is_number
from engine.ops.numerics import widen_float
from engine.target.storage_formats import pack, resize_desc
from workbench.jobs.job import Job
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_ROWS, _MAX_COLUMNS = 128, 384
_AXIS_INDEX_PATTERN = re.compile(r"(-?\d{1,18})?\s*(:)?\s*(-?\d{1,18})?")

type _AxisIndex = int | range


class ViewedTensor(NamedTuple):
    """A tensor in the tensor viewer."""

    name: str
    desc: TensorDesc
    value: Array  # in the origin format
    read_stored: Callable[[], Array] | None = None  # returns the bytes that a device dumped, in the storage format

    def get_value_in_format(self, query: Mapping[str, str]) -> Array:
        """Return the value in the storage format if `query` has `stored`, and else in the origin format."""
        if not query.get("stored"):
            return self.value
        if self.read_stored:
            return self.read_stored()
        return pack(self.value, resize_desc(self.desc, self.value.shape))


def load_tensor_by_key(job: Job, key: str) -> ViewedTensor:
    """Load "dump:N", an entry of the open dump, or "stop:N", an operand of the task at which the debugger stopped."""
    kind, _, index_text = key.partition(":")
    index = int(index_text) if re.fullmatch(r"\d{1,9}", index_text) else -1
    dump = job.tensor_dump
    if kind == "dump" and dump and 0 <= index < len(dump.rows):
        entry = dump.rows[index]
        if not entry.file:
            raise OptionError("This dump kept only statistics.")
        name = f"{entry.name}, {entry.columns['side']} {entry.columns['slot']}"
        read_stored = None if isinstance(dump, DumpDirectory) else dump.tensors[index].read_stored
        return ViewedTensor(name, entry.desc, dump.load_value(index), read_stored)
    stop = job.debugger.stop if job.debugger else None
    if kind == "stop" and stop and 0 <= index < len(stop.values):
        label, operand, value = stop.values[index]
        return ViewedTensor(f"{stop.task.node.name}, {label}", operand.desc, value)
    raise OptionError("That tensor is no longer available. Select another tensor.")


def load_selected_tensor(context: GraphViewContext) -> ViewedTensor:
    """Load the weight or an output of the selected node. A run keeps only statistics, so it is repeated."""
    job, node = context.job, context.selected_node
    if node and node.weight:
        value = node.weight.load()
        desc = node.outputs[0] if context.artifact.executable else TensorDesc.from_origin(value.dtype, value.shape)
        return ViewedTensor(node.name, desc, value)
    if not job.run:
        raise OptionError("Run the model first.")
    output_index = context.get_int_parameter("output") or 0
    producer = context.find_dumped_node(node) if node else None
    if not node or not producer or producer.get_port(output_index) not in job.tensor_statistics:
        raise OptionError("That node has no stored or dumped values.")
    port = producer.get_port(output_index)

    def capture_value(executed_node: Node, index: int, value: Array) -> None:
        if executed_node.get_port(index) == port:
            job.last_viewed_tensor = port, value.copy()

    if not job.last_viewed_tensor or job.last_viewed_tensor[0] != port:
        job.run.compilation.load().execute(job.run.feeds, capture_value, member_dump=capture_value)
    assert job.last_viewed_tensor
    return ViewedTensor(node.name, producer.outputs[output_index], job.last_viewed_tensor[1])


def build_tensor_view(tensor: ViewedTensor, query: Mapping[str, str]) -> dict[str, Any]:
    """Return the statistics of `tensor`, and the plane that the `slice` of `query` selects."""
    value, desc = tensor.get_value_in_format(query), tensor.desc
    if not is_number(value.dtype) or not value.size:
        raise OptionError(f"{tensor.name} has no numbers to show.")
    indexes = _parse_slice(query.get("slice", ""), value.shape)
    axis_ranges = [(axis, index) for axis, index in enumerate(indexes) if isinstance(index, range)]
    axis_ranges = [(-1, range(1))] * (2 - len(axis_ranges)) + axis_ranges  # a scalar or a vector becomes one row

    plane = value[tuple(slice(index.start, index.stop) if isinstance(index, range) else index for index in indexes)]
    plane = widen_float(np.asarray(plane)).reshape([len(axis_range) for _, axis_range in axis_ranges])
    if plane.dtype.kind != "f":
        plane = plane.astype(FLOAT64)
    row_step = math.ceil(plane.shape[0] / _MAX_ROWS)
    column_step = math.ceil(plane.shape[1] / _MAX_COLUMNS)
    plane = _downsample_axis(_downsample_axis(plane, column_step, axis=1), row_step, axis=0)
    return {
        "name": tensor.name,
        "tensor": f"{get_dtype_name(desc.dtype)} {format_shape(value.shape)}",
        "formats": [desc.origin_format, desc.storage_format] if desc.is_blocked else [],
        "statistics": _serialize_statistics(compute_statistics(tensor.value)),
        "shape": value.shape,
        "index": [[index.start, index.stop] if isinstance(index, range) else index for index in indexes],
        "sides": [
            {"axis": axis, "start": axis_range.start, "step": step, "cells": cell_count}
            for (axis, axis_range), step, cell_count in zip(
                axis_ranges, (row_step, column_step), plane.shape, strict=True
            )
        ],
        "cells": base64.b64encode(plane.astype("<f8").tobytes()).decode(),
    }


def _parse_slice(text: str, shape: tuple[int, ...]) -> list[_AxisIndex]:
    """Parse a NumPy index. Empty `text` selects all of the last two axes that have more than one element."""
    if not text.strip():
        plane_axes = [axis for axis, size in enumerate(shape) if size > 1][-2:]
        return [range(size) if axis in plane_axes else 0 for axis, size in enumerate(shape)]
    axis_texts = text.strip().lstrip("[").rstrip("]").split(",")
    parsed_indexes = map(_parse_axis_index, axis_texts, shape, strict=False)
    indexes = [index for index in parsed_indexes if index is not None]
    range_count = sum(isinstance(index, range) for index in indexes)
    if not len(indexes) == len(axis_texts) == len(shape) or range_count > 2:
        raise OptionError(
            f"{text} is not a valid slice of {format_shape(shape)}. Expected an index or a range for each axis, "
            "such as 0, 2:6 or :, with at most two ranges."
        )
    return indexes


def _parse_axis_index(text: str, size: int) -> _AxisIndex | None:
    """Return the index or non-empty range that `text` selects in an axis of `size`, or None if it is invalid."""
    match = _AXIS_INDEX_PATTERN.fullmatch(text.strip())
    if not match:
        return None
    start_text, colon, stop_text = match.groups()
    start = int(start_text) if start_text else None
    stop = int(stop_text) if stop_text else None
    if colon:
        return range(size)[start:stop] or None
    if start is not None and stop is None and -size <= start < size:
        return start % size
    return None


def _downsample_axis(plane: Array, step: int, axis: int) -> Array:
    """Reduce each group of `step` values to its NaN or its value of largest magnitude, so that no outlier is hidden."""
    group_starts = np.arange(0, plane.shape[axis], step)
    maximums = np.maximum.reduceat(plane, group_starts, axis)
    minimums = np.minimum.reduceat(plane, group_starts, axis)
    return np.where(maximums >= -minimums, maximums, minimums)


def _serialize_statistics(statistics: Statistics) -> dict[str, Any]:
    return {
        "minimum": _encode_float(statistics.minimum),
        "maximum": _encode_float(statistics.maximum),
        "mean": _encode_float(statistics.mean),
        "deviation": _encode_float(statistics.deviation),
        "zeros": statistics.zeros,
        "non_finite": statistics.non_finite,
        "elements": statistics.elements,
        "counts": statistics.counts,
        "edges": statistics.edges,
    }


def _encode_float(number: float) -> float | str:
    """Replace a non-finite `number`, which JSON cannot represent, with a string."""
    return number if math.isfinite(number) else str(number)
