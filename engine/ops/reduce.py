"""Reductions, ArgMax, ArgMin, TopK and CumSum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from engine.ir.tensor import BOOL, FLOAT64, INT64, Array, DType, Shape
from engine.ops.integers import (
    compute_integer_log_sum_exp,
    compute_integer_mean,
    compute_integer_norm,
    reduce_saturating,
)
from engine.ops.registry import op
from engine.ops.shapes import (
    Ints,
    build_dtype_rule,
    infer_same_shape,
    normalize_axes,
    normalize_axis,
    replace_axis_size,
    to_int_tuple,
)


def get_reduced_axes(rank: int, axes: Ints | None, noop_with_empty_axes: int = 0) -> tuple[int, ...]:
    """Return the axes to reduce. Empty `axes` means all of them, unless `noop_with_empty_axes` is set."""
    explicit_axes = () if axes is None else normalize_axes(axes, rank)
    if explicit_axes or noop_with_empty_axes:
        return explicit_axes
    return tuple(range(rank))


def _infer_reduce_shape(x: Shape, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Shape:
    reduced = get_reduced_axes(len(x), axes, noop_with_empty_axes)
    if keepdims:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in reduced)


def _register_reduction(
    name: str,
    ge: str,
    function: Callable[..., Any],
    passes: float = 1,
    *,
    integer_function: Callable[..., Any] | None = None,
) -> None:
    @op(name, "reduce", _infer_reduce_shape, ge=ge, ge_attrs={"keepdims": "keep_dims"}, by_value=(1,), passes=passes)
    def kernel(x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        reduce = integer_function if integer_function and x.dtype.kind in "iu" else function
        return reduce(x, axis=get_reduced_axes(x.ndim, axes, noop_with_empty_axes), keepdims=bool(keepdims))


def _register_saturating_reduction(name: str, ge: str, function: Callable[..., Any], passes: float = 1) -> None:
    _register_reduction(name, ge, function, passes, integer_function=partial(reduce_saturating, function))


def _get_limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _compute_mean(x: Array, *, axis: tuple[int, ...], keepdims: Any) -> Any:
    total = x.sum(axis=axis, keepdims=keepdims)
    return total / max(x.size // max(total.size, 1), 1)


def _compute_log_sum_exp(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Any:
    maximum = x.max(axis=axis, keepdims=True, initial=_get_limits(x.dtype)[0])
    maximum = np.where(np.isfinite(maximum), maximum, 0)
    result = np.log(np.exp(x - maximum).sum(axis=axis, keepdims=True)) + maximum
    return result if keepdims else result.squeeze(axis)


_register_saturating_reduction("ReduceSum", "ReduceSumD", np.sum)
_register_reduction("ReduceMean", "ReduceMeanD", _compute_mean, integer_function=compute_integer_mean)
_register_saturating_reduction("ReduceProd", "ReduceProdD", np.prod)
_register_reduction(
    "ReduceMax", "ReduceMaxD", lambda x, **options: np.max(x, initial=_get_limits(x.dtype)[0], **options)
)
_register_reduction(
    "ReduceMin", "ReduceMinD", lambda x, **options: np.min(x, initial=_get_limits(x.dtype)[1], **options)
)
_register_saturating_reduction("ReduceL1", "LpNorm", lambda x, **options: np.sum(np.abs(x), **options), 2)
_register_reduction(
    "ReduceL2",
    "LpNorm",
    lambda x, **options: np.sqrt(np.sum(x * x, **options)),
    2,
    integer_function=compute_integer_norm,
)
_register_saturating_reduction("ReduceSumSquare", "SquareSumV1", lambda x, **options: np.sum(x * x, **options), 2)
_register_reduction(
    "ReduceLogSum",
    "ReduceLogSum",
    lambda x, **options: np.log(np.sum(x, **options)),
    integer_function=lambda x, **options: np.log(np.sum(x, dtype=FLOAT64, **options)),
)
_register_reduction(
    "ReduceLogSumExp", "ReduceLogSumExp", _compute_log_sum_exp, 5, integer_function=compute_integer_log_sum_exp
)


def _infer_arg_reduction_shape(x: Shape, *, axis: int, keepdims: int, **_: object) -> Shape:
    return _infer_reduce_shape(x, (axis,), keepdims=keepdims)


def _register_arg_reduction(name: str, ge: str, function: Callable[..., Any]) -> None:
    @op(name, "other", _infer_arg_reduction_shape, ge=ge, dtype=build_dtype_rule(INT64), formats="breaks", passes=3)
    def kernel(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis=axis, keepdims=bool(keepdims))
        return function(x, axis=axis, keepdims=bool(keepdims))


_register_arg_reduction("ArgMax", "ArgMaxV2", np.argmax)
_register_arg_reduction("ArgMin", "ArgMin", np.argmin)


def _infer_top_k_shapes(x: Shape, k: Ints, *, axis: int, **_: object) -> list[Shape]:
    (count,) = to_int_tuple(k)
    if count < 0 or 0 <= x[normalize_axis(axis, len(x))] < count:
        raise ValueError(f"k is {count}; expected 0 to {x[axis]}, the size of axis {axis}")
    return [replace_axis_size(x, axis, count)] * 2


@op("TopK", "other", _infer_top_k_shapes, ge="TopKV2", by_value=(1,), dtype=lambda x, *_, **__: [x, INT64], passes=12)
def top_k(x: Array, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    """Ties go to the lower index."""
    if largest:
        order = np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, range(to_int_tuple(k)[0]), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@op("CumSum", "other", infer_same_shape, ge="Cumsum", exact_inputs=(1,), passes=4)
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    (sum_axis,) = to_int_tuple(axis)
    x = np.moveaxis(x, sum_axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
    return np.moveaxis(np.cumsum(x, 0)[:: -1 if reverse else 1], 0, sum_axis)
