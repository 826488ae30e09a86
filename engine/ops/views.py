"""Ops that reshape a tensor without a copy, and ops that read or build a shape."""

import math
from typing import Any

import numpy as np

from engine.ir.tensor import (
    FLOAT32,
    INT64,
    UNKNOWN,
    UNKNOWN_RANK,
    Array,
    DType,
    Shape,
    count_elements,
    format_shape,
    is_static,
)
from engine.ir.weight import Weight
from engine.ops.registry import op
from engine.ops.shapes import Ints, build_dtype_rule, infer_same_shape, normalize_axes, to_int_tuple


@op("Identity", "view", infer_same_shape)
def identity(x: Array) -> Array:
    return x


def _infer_reshape_shape(x: Shape, shape: Ints, *, allowzero: int = 0) -> Shape:
    sizes = [x[axis] if size == 0 and not allowzero else size for axis, size in enumerate(to_int_tuple(shape))]
    if not is_static(x):
        return tuple(sizes)
    count = math.prod(x)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    if math.prod(sizes) != count or not is_static(tuple(sizes)):
        raise ValueError(f"{count} elements cannot be reshaped to {list(to_int_tuple(shape))}")
    return tuple(sizes)


@op("Reshape", "view", _infer_reshape_shape, by_value=(1,), formats="breaks")
def reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    return x.reshape(_infer_reshape_shape(x.shape, shape, allowzero=allowzero))


def _infer_flatten_shape(x: Shape, *, axis: int) -> Shape:
    if abs(axis) > len(x):
        raise ValueError(f"axis {axis} is out of range for rank {len(x)}")
    return count_elements(x[:axis]), count_elements(x[axis:])


@op("Flatten", "view", _infer_flatten_shape, formats="breaks")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(_infer_flatten_shape(x.shape, axis=axis))


def _infer_squeeze_shape(x: Shape, axes: Ints | None = None) -> Shape:
    squeezed_axes = () if axes is None else normalize_axes(axes, len(x))
    if not squeezed_axes and not is_static(x):
        return UNKNOWN_RANK
    if any(x[axis] not in (1, UNKNOWN) for axis in squeezed_axes):
        raise ValueError(f"axes {list(squeezed_axes)} of {format_shape(x)} are not all 1")
    if squeezed_axes:
        return tuple(size for axis, size in enumerate(x) if axis not in squeezed_axes)
    return tuple(size for size in x if size != 1)


@op("Squeeze", "view", _infer_squeeze_shape, by_value=(1,), formats="breaks")
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.reshape(_infer_squeeze_shape(x.shape, axes))


def _infer_unsqueeze_shape(x: Shape, axes: Ints) -> Shape:
    sizes = list(x)
    for axis in sorted(normalize_axes(axes, len(x) + len(to_int_tuple(axes)))):
        sizes.insert(axis, 1)
    return tuple(sizes)


@op("Unsqueeze", "view", _infer_unsqueeze_shape, by_value=(1,), formats="breaks")
def unsqueeze(x: Array, axes: Ints) -> Array:
    return x.reshape(_infer_unsqueeze_shape(x.shape, axes))


_SHAPE_QUERY_FIELDS: dict[str, Any] = {"dtype": build_dtype_rule(INT64), "reads_data": False, "formats": "breaks"}


@op("Shape", "move", lambda x, *, start, end: (len(x[start:end]),), **_SHAPE_QUERY_FIELDS)
def get_shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


@op("Size", "move", lambda x: (), **_SHAPE_QUERY_FIELDS)
def get_size(x: Array) -> Array:
    return np.array(x.size, INT64)


def _infer_fill_shape(shape: Ints, **_: object) -> Shape:
    if not is_static(to_int_tuple(shape)):
        raise ValueError(f"{list(to_int_tuple(shape))} is not a shape")
    return to_int_tuple(shape)


def _infer_fill_dtype(_: DType, *, value: Weight | None) -> DType:
    return value.dtype if value else FLOAT32


@op("ConstantOfShape", "other", _infer_fill_shape, ge="Fill", dtype=_infer_fill_dtype, by_value=(0,), formats="breaks")
def constant_of_shape(shape: Ints, *, value: Weight | None = None) -> Array:
    return np.broadcast_to(value.load().reshape(()) if value else np.float32(0), to_int_tuple(shape))


def _infer_range_shape(start: Array, limit: Array, delta: Array, **_: object) -> Shape:
    if delta.item() == 0:
        raise ValueError("delta is 0; expected a non-zero step")
    if all(value.dtype.kind in "iu" for value in (start, limit, delta)):
        return (max(0, -((start.item() - limit.item()) // delta.item())),)
    return (max(0, math.ceil((limit.item() - start.item()) / delta.item())),)


@op("Range", "other", _infer_range_shape, by_value=(0, 1, 2), formats="breaks")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    return np.asarray(start.item() + np.arange(_infer_range_shape(start, limit, delta)[0]) * delta.item())
