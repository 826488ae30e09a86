"""Pooling."""

import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import INT64, Array, Shape, count_elements
from engine.ops.registry import GeTypeChoice, SourceNodeSpec, op
from engine.ops.shapes import replace_axis_size
from engine.ops.windows import WINDOW_ATTRIBUTES, Window


def _infer_pool_shape(x: Shape, *, kernel_shape: Shape, **geometry: Any) -> Shape:
    return (*x[:2], *Window.from_attributes(x[2:], kernel_shape, is_pool=True, **geometry).output)


def _infer_global_pool_shape(x: Shape, **_: object) -> Shape:
    return (*x[:2], *(1,) * (len(x) - 2))


def _count_window_passes(node: Node) -> float:
    """Return the vector passes per element of the larger tensor, which is normally the input."""
    x, y = node.get_input_desc(0).origin_shape, node.outputs[0].origin_shape
    kernel = node.attrs["kernel_shape"]
    if len(x) == len(kernel) + 2:
        kernel = [min(extent, size) if size > 0 else extent for extent, size in zip(kernel, x[2:], strict=True)]
    return count_elements((*kernel, *y)) / max(count_elements(x), count_elements(y), 1)


_POOL_FIELDS: dict[str, Any] = {
    "formats": "nchw",
    "passes": _count_window_passes,
    "ge_attrs": {"kernel_shape": "ksize"},
    "other_attrs": (*WINDOW_ATTRIBUTES, "ceil_mode"),
}


def _slice_axis(x: Array, axis: int, indices: slice) -> Array:
    """Return a view of `x` at `indices` on the spatial `axis`."""
    return x[*(slice(None),) * (2 + axis), indices]


def _reduce_windows(x: Array, window: Window, combine: np.ufunc, identity: float) -> Array:
    """Reduce one axis at a time and skip the padding, so that a window larger than `x` costs no more than `x`."""
    for axis, size in enumerate(x.shape[2:]):
        y = np.full(replace_axis_size(x.shape, 2 + axis, window.output[axis]), identity, x.dtype)
        for overlap in window.find_overlaps(axis, size):
            target = _slice_axis(y, axis, overlap.output_slice)
            combine(target, _slice_axis(x, axis, overlap.input_slice), out=target)
        x = y
    return x


def _count_window_elements(x: Array, window: Window, *, include_pads: bool) -> Array:
    counts = np.ones((), x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        counts = np.multiply.outer(counts, window.count_elements(axis, size, include_pads).astype(x.dtype))
    return counts


def _find_max_indices(x: Array, window: Window, lowest: float, storage_order: int) -> Array:
    """Return the flat index of each window's maximum. Reducing the last axis first breaks ties in row-major order."""
    pixels = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order="F" if storage_order else "C")
    indices = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *(1,) * pixels.ndim) * pixels.size + pixels
    for axis in reversed(range(pixels.ndim)):
        shape = replace_axis_size(x.shape, 2 + axis, window.output[axis])
        maxima, max_indices = np.full(shape, lowest, x.dtype), np.full(shape, -1)
        for overlap in window.find_overlaps(axis, x.shape[2 + axis]):
            best, best_indices = (_slice_axis(array, axis, overlap.output_slice) for array in (maxima, max_indices))
            values, value_indices = (_slice_axis(array, axis, overlap.input_slice) for array in (x, indices))
            is_better = (values > best) | (best_indices < 0) | (np.isnan(values) & ~np.isnan(best))
            np.copyto(best, values, where=is_better)
            np.copyto(best_indices, value_indices, where=is_better)
        x, indices = maxima, max_indices
    return indices


def _adapt_max_pool(spec: SourceNodeSpec) -> None:
    if spec.output_count > 1:
        spec.attrs["with_indices"] = 1


@op(
    "MaxPool",
    "pool",
    lambda x, **geometry: [_infer_pool_shape(x, **geometry)] * 2,
    dtype=lambda x, **_: [x, INT64],
    ge=GeTypeChoice(("MaxPoolV3", "MaxPoolWithArgmaxV2"), lambda node: len(node.outputs) > 1),
    adapter=_adapt_max_pool,
    **_POOL_FIELDS,
)
def max_pool(
    x: Array, *, kernel_shape: Shape, storage_order: int = 0, with_indices: int = 0, **geometry: Any
) -> list[Array]:
    window = Window.from_attributes(x.shape[2:], kernel_shape, is_pool=True, **geometry)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    y = _reduce_windows(x, window, np.maximum, lowest)
    if x.dtype.kind == "f" and (any(window.before) or any(window.after)) and y.min(initial=0) == lowest:
        # A dilated window may read only padding. onnxruntime then gives the lowest finite value.
        y = np.where(_count_window_elements(x, window, include_pads=False) == 0, np.finfo(x.dtype).min, y)
    return [y, _find_max_indices(x, window, lowest, storage_order)] if with_indices else [y]


@op("AveragePool", "pool", _infer_pool_shape, ge="AvgPoolV2", **_POOL_FIELDS)
def average_pool(x: Array, *, kernel_shape: Shape, count_include_pad: int = 0, **geometry: Any) -> Array:
    window = Window.from_attributes(x.shape[2:], kernel_shape, is_pool=True, **geometry)
    counts = _count_window_elements(x, window, include_pads=bool(count_include_pad))
    return np.asarray(_reduce_windows(x, window, np.add, 0) / np.maximum(counts, 1))


@op("LpPool", "pool", _infer_pool_shape, **_POOL_FIELDS)
def lp_pool(x: Array, *, kernel_shape: Shape, p: int = 2, **geometry: Any) -> Array:
    window = Window.from_attributes(x.shape[2:], kernel_shape, is_pool=True, **geometry)
    return np.asarray(_reduce_windows(np.abs(x) ** p, window, np.add, 0) ** (1 / p))


@op("GlobalAveragePool", "pool", _infer_global_pool_shape, formats="nchw")
def global_average_pool(x: Array) -> Array:
    return np.asarray(x.mean(axis=tuple(range(2, x.ndim)), keepdims=True))


@op("GlobalMaxPool", "pool", _infer_global_pool_shape, formats="nchw")
def global_max_pool(x: Array) -> Array:
    return np.asarray(x.max(axis=tuple(range(2, x.ndim)), keepdims=True))


@op("GlobalLpPool", "pool", _infer_global_pool_shape, formats="nchw", passes=4)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return np.asarray((np.abs(x) ** p).sum(axis=tuple(range(2, x.ndim)), keepdims=True) ** (1 / p))
