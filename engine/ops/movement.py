"""Data movement ops whose access pattern is known before they run."""

import itertools
import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN, Array, Shape, format_shape
from engine.ops.registry import SourceNodeSpec, get_attr, op
from engine.ops.shapes import (
    Ints,
    are_sizes_compatible,
    broadcast_shapes,
    infer_same_shape,
    normalize_axes,
    normalize_axis,
    replace_axis_size,
    sum_sizes,
    to_int_tuple,
)


def _infer_transpose_shape(x: Shape, *, perm: Shape | None) -> Shape:
    if perm is not None and sorted(perm) != list(range(len(x))):
        raise ValueError(f"{list(perm)} is not a permutation of {len(x)} axes")
    return x[::-1] if perm is None else tuple(x[axis] for axis in perm)


@op("Transpose", "move", _infer_transpose_shape, formats="breaks", passes=4)
def transpose(x: Array, *, perm: Shape | None = None) -> Array:
    return x.transpose(perm)


def _infer_concat_shape(*parts: Shape, axis: int) -> Shape:
    masked_shapes = [replace_axis_size(part, axis, 0) for part in parts]
    if any(
        len(shape) != len(masked_shapes[0]) or not all(map(are_sizes_compatible, shape, masked_shapes[0], strict=True))
        for shape in masked_shapes
    ):
        raise ValueError(f"the inputs differ on an axis other than {axis}")
    return replace_axis_size(
        tuple(map(max, zip(*masked_shapes, strict=True))), axis, sum_sizes(part[axis] for part in parts)
    )


@op("Concat", "move", _infer_concat_shape, ge="ConcatD", ge_attrs={"axis": "concat_dim"})
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _adapt_split(spec: SourceNodeSpec) -> None:
    spec.attrs.setdefault("num_outputs", spec.output_count)


def _compute_split_sizes(size: int, split: Ints | None, count: int) -> tuple[int, ...]:
    if split is not None and len(to_int_tuple(split)):
        if not are_sizes_compatible(sum(to_int_tuple(split)), size):
            raise ValueError(f"the parts {list(to_int_tuple(split))} do not add up to {size}")
        return to_int_tuple(split)
    part = -(-size // count)
    return tuple(UNKNOWN if size == UNKNOWN else max(0, min(part, size - i * part)) for i in range(count))


def _infer_split_shapes(x: Shape, split: Ints | None = None, *, axis: int, num_outputs: int) -> list[Shape]:
    return [
        replace_axis_size(x, axis, size)
        for size in _compute_split_sizes(x[normalize_axis(axis, len(x))], split, num_outputs)
    ]


@op(
    "Split",
    "move",
    _infer_split_shapes,
    ge="SplitVD",
    ge_attrs={"axis": "split_dim"},
    by_value=(1,),
    adapter=_adapt_split,
)
def split_parts(x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    ends = list(itertools.accumulate(_compute_split_sizes(x.shape[axis], split, num_outputs)))
    return np.split(x, ends[:-1], axis)


def _build_slices(x: Shape, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None) -> list[slice]:
    count = len(to_int_tuple(starts))
    result = [slice(None)] * len(x)
    selected_axes = range(count) if axes is None else normalize_axes(axes, len(x))
    strides = (1,) * count if steps is None else to_int_tuple(steps)
    for axis, start, end, step in zip(selected_axes, to_int_tuple(starts), to_int_tuple(ends), strides, strict=True):
        # With a negative step, ONNX clamps a start before the first element; Python returns an empty slice.
        result[axis] = slice(max(start, -x[axis]) if x[axis] > 0 else start, end, step)
    return result


def _infer_slice_shape(
    x: Shape, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Shape:
    slices = _build_slices(x, starts, ends, axes, steps)
    return tuple(
        size if size == UNKNOWN else len(range(size)[axis_slice]) for size, axis_slice in zip(x, slices, strict=True)
    )


@op("Slice", "move", _infer_slice_shape, ge="StridedSliceD", by_value=(1, 2, 3, 4))
def strided_slice(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    return x[tuple(_build_slices(x.shape, starts, ends, axes, steps))]


@op("Expand", "move", lambda x, shape: broadcast_shapes(x, to_int_tuple(shape)), ge="BroadcastTo", by_value=(1,))
def expand(x: Array, shape: Ints) -> Array:
    return np.broadcast_to(x, broadcast_shapes(x.shape, to_int_tuple(shape)))


def _infer_tile_shape(x: Shape, repeats: Ints) -> Shape:
    return tuple(UNKNOWN if size == UNKNOWN else size * n for size, n in zip(x, to_int_tuple(repeats), strict=True))


@op("Tile", "move", _infer_tile_shape, ge="TileD", by_value=(1,))
def tile(x: Array, repeats: Ints) -> Array:
    return np.tile(x, to_int_tuple(repeats))


def get_pad_widths(rank: int, pads: Ints, axes: Ints | None = None) -> list[tuple[int, int]]:
    """Return the `(before, after)` padding of each of `rank` axes."""
    selected_axes = range(rank) if axes is None else normalize_axes(axes, rank)
    amounts = to_int_tuple(pads)
    if len(amounts) != 2 * len(selected_axes):
        raise ValueError(f"{len(selected_axes)} axes need {2 * len(selected_axes)} pads, not {len(amounts)}")
    widths = {axis: (amounts[i], amounts[len(selected_axes) + i]) for i, axis in enumerate(selected_axes)}
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


def _infer_pad_shape(x: Shape, pads: Ints, value: object = None, axes: Ints | None = None, **_: object) -> Shape:
    widths = get_pad_widths(len(x), pads, axes)
    return tuple(size if size == UNKNOWN else max(0, size + sum(width)) for size, width in zip(x, widths, strict=True))


def _find_unsupported_pad_mode(node: Node) -> str | None:
    return (
        None if get_attr(node, "mode") in ("constant", "reflect", "edge", "wrap") else f"mode {get_attr(node, 'mode')}"
    )


@op("Pad", "move", _infer_pad_shape, ge="PadV3", by_value=(1, 3), unsupported=_find_unsupported_pad_mode)
def pad(x: Array, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: Any = "constant") -> Array:
    widths = get_pad_widths(x.ndim, pads, axes)
    crop = tuple(slice(max(0, -before), after if after < 0 else None) for before, after in widths)
    positive_widths = [(max(0, before), max(0, after)) for before, after in widths]
    if mode != "constant":
        return np.asarray(np.pad(x[crop], positive_widths, mode))
    # A negative width may cut through the whole axis and on into the other side's padding.
    return np.pad(
        x, positive_widths, constant_values=0 if value is None or not np.size(value) else np.reshape(value, ())
    )[crop]


@op("Trilu", "move", infer_same_shape, exact_inputs=(1,), passes=2)
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _scale_nchw_shape(x: Shape, channel_factor: float, spatial_factor: float) -> Shape:
    if len(x) != 4:
        raise ValueError("the input must have rank 4")
    sizes = [
        size if size == UNKNOWN else size * factor
        for size, factor in zip(x, (1, channel_factor, spatial_factor, spatial_factor), strict=True)
    ]
    if not all(math.isclose(size, round(size)) for size in sizes):
        raise ValueError(f"{format_shape(x)} does not divide into whole blocks")
    return tuple(map(round, sizes))


@op("DepthToSpace", "move", lambda x, *, blocksize, mode: _scale_nchw_shape(x, blocksize**-2, blocksize), passes=4)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    b = blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth", "move", lambda x, *, blocksize, mode: _scale_nchw_shape(x, blocksize**2, 1 / blocksize), passes=4)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    b = blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)
