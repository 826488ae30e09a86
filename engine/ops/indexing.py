"""Ops that gather, scatter or select elements by run-time indices."""

from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT64, INT64, UNKNOWN, UNKNOWN_RANK, Array, Shape
from engine.ops.registry import get_attr, op, register_alias
from engine.ops.shapes import build_dtype_rule, infer_same_shape, normalize_axis, replace_axis_size

_INDEXING_FIELDS: dict[str, Any] = {"exact_inputs": (1,), "formats": "breaks", "passes": 2}
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def infer_gather_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    axis = normalize_axis(axis, len(x))
    return (*x[:axis], *indices, *x[axis + 1 :])


@op("Gather", "move", infer_gather_shape, ge="GatherV2", **_INDEXING_FIELDS)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.asarray(np.take(x, indices, axis))


def _build_element_indices(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


@op("GatherElements", "move", lambda x, indices, *, axis: indices, **_INDEXING_FIELDS)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.asarray(x[_build_element_indices(indices, axis)])


def _infer_gather_nd_shape(x: Shape, indices: Shape, *, batch_dims: int) -> Shape:
    if batch_dims + indices[-1] > len(x):
        raise ValueError(f"the indices address {indices[-1]} axes; expected at most {len(x) - batch_dims}")
    return UNKNOWN_RANK if indices[-1] == UNKNOWN else (*indices[:-1], *x[batch_dims + indices[-1] :])


@op("GatherND", "move", _infer_gather_nd_shape, ge="GatherNd", **_INDEXING_FIELDS)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))])


def _scatter_updates(x: Array, positions: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = x.copy()
    if reduction == "none":
        result[positions] = updates
    elif reduction == "mean":
        sums = x.astype(FLOAT64 if x.dtype.kind == "f" else object)
        counts = np.ones(x.shape, INT64)
        np.add.at(sums, positions, updates.astype(sums.dtype))
        np.add.at(counts, positions, 1)
        return np.asarray(sums / counts if x.dtype.kind == "f" else sums // counts, x.dtype)
    else:
        _REDUCTIONS[reduction].at(result, positions, updates)
    return result


def _find_unsupported_reduction(node: Node) -> str | None:
    return (
        None
        if get_attr(node, "reduction") in ("none", "mean", *_REDUCTIONS)
        else f"reduction {get_attr(node, 'reduction')}"
    )


@op(
    "ScatterND",
    "other",
    infer_same_shape,
    in_place=True,
    ge="ScatterNdUpdate",
    unsupported=_find_unsupported_reduction,
    **_INDEXING_FIELDS,
)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter_updates(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@op(
    "ScatterElements",
    "other",
    infer_same_shape,
    in_place=True,
    unsupported=_find_unsupported_reduction,
    **_INDEXING_FIELDS,
)
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return _scatter_updates(x, _build_element_indices(indices, axis), updates, reduction)


register_alias("Scatter", "ScatterElements")

_SELECTION_FIELDS: dict[str, Any] = {"shape_from_data": True, "formats": "breaks", "passes": 3}


@op("NonZero", "other", lambda x: (max(len(x), 1), UNKNOWN), dtype=build_dtype_rule(INT64), **_SELECTION_FIELDS)
def non_zero(x: Array) -> Array:
    return np.array(np.nonzero(np.atleast_1d(x)), INT64)


def _infer_compress_shape(x: Shape, condition: Shape, *, axis: int | None) -> Shape:
    return (UNKNOWN,) if axis is None else replace_axis_size(x, axis, UNKNOWN)


@op("Compress", "other", _infer_compress_shape, exact_inputs=(1,), **_SELECTION_FIELDS)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)
