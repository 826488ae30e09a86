"""The heavy storage formats: their shapes, and the conversion of values to and from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.ir.tensor import (
    C1HWNCOC0,
    FILTER_FORMATS,
    FRACTAL_NZ,
    FRACTAL_Z,
    FRACTAL_Z_3D,
    NC1HWC0,
    NDC1HWC0,
    UNKNOWN,
    Array,
    DType,
    Shape,
    TensorDesc,
    get_bit_width,
    is_static,
)

CUBE = 16  # the side of the cube unit's tile
_ORIGIN_RANKS = {NC1HWC0: (3, 4), NDC1HWC0: (5,), FRACTAL_Z: (2, 4), FRACTAL_Z_3D: (5,), C1HWNCOC0: (4,)}
_TILE_ROW_DTYPE = np.dtype("V32")


def get_default_c0(dtype: DType) -> int:
    if dtype.itemsize > 1:
        return 16
    return 64 if get_bit_width(dtype) == 4 else 32


def can_block(desc: TensorDesc, storage_format: str) -> bool:
    shape = desc.origin_shape
    if desc.dtype.itemsize > 4 or desc.dtype.kind == "b" or 0 in shape:
        return False
    if storage_format in FILTER_FORMATS and not is_static(shape):
        return False
    if storage_format == FRACTAL_NZ:
        return len(shape) >= 2
    return len(shape) in _ORIGIN_RANKS[storage_format] and (storage_format != C1HWNCOC0 or shape[1] == 1)


def to_blocked_desc(desc: TensorDesc, storage_format: str, c0: int = 0, groups: int = 1) -> TensorDesc:
    """Return `desc` in the heavy `storage_format`. A `c0` of 0 selects the default for its dtype."""
    c0 = c0 or get_default_c0(desc.dtype)
    if storage_format == FRACTAL_NZ:
        *batch, m, k = desc.origin_shape
        return desc.with_layout(FRACTAL_NZ, (*batch, _count_blocks(k, c0), _count_blocks(m, CUBE), CUBE, c0))
    n, c, d, h, w = _to_ncdhw(desc.origin_shape)
    if storage_format == C1HWNCOC0:
        return desc.with_layout(C1HWNCOC0, (_count_blocks(n, c0), h, w, 1, c0, c0))
    if storage_format == NDC1HWC0:
        return desc.with_layout(storage_format, (n, d, _count_blocks(c, c0), h, w, c0))
    if storage_format not in FILTER_FORMATS:
        return desc.with_layout(storage_format, (n, _count_blocks(c, c0), h, w, c0))
    groups_per_set = _count_merged_groups(n, c, c0, groups)
    depth = _count_blocks(groups, groups_per_set) * d * _count_blocks(groups_per_set * c, c0) * h * w
    return desc.with_layout(
        storage_format, (depth, _count_blocks(groups_per_set * n // groups, CUBE), CUBE, c0), groups
    )


def get_storage_axes(desc: TensorDesc, axis: int) -> tuple[int, ...]:
    """Return the storage axes of the origin `axis` of an image or a matrix. A blocked axis has two."""
    rank = len(desc.origin_shape)
    if desc.storage_format == FRACTAL_NZ:
        return {rank - 1: (rank - 2, rank + 1), rank - 2: (rank - 1, rank)}.get(axis, (axis,))
    if desc.storage_format == NDC1HWC0:
        return {1: (2, 5), 2: (1,)}.get(axis, (axis,))
    return (1, 4) if desc.is_blocked and axis == 1 else (axis,)


def resize_desc(desc: TensorDesc, shape: Shape) -> TensorDesc:
    """Return `desc` with the run-time `shape` of a dynamic tensor, and the same dtype and formats."""
    if shape == desc.origin_shape:
        return desc
    plain = TensorDesc(desc.dtype, desc.origin_dtype, shape, desc.origin_format, shape, desc.origin_format)
    return (
        to_blocked_desc(plain, desc.storage_format, desc.storage_shape[-1], desc.groups) if desc.is_blocked else plain
    )


def copy_rows(target: Array, source: Array) -> None:
    """Copy `source` to `target`. A tile's row is copied as one 32-byte element, which is three times as fast."""
    is_tiled = source.ndim > 3 and source.shape[-1] * source.itemsize == _TILE_ROW_DTYPE.itemsize
    if is_tiled and source.dtype == target.dtype and source.strides[-1] == target.strides[-1] == source.itemsize:
        target, source = target.view(_TILE_ROW_DTYPE), source.view(_TILE_ROW_DTYPE)
    np.copyto(target, source, casting="no")


def pack(value: Array, desc: TensorDesc) -> Array:
    """Convert `value` from the origin shape to the zero-padded storage shape. The result may be a strided view."""
    if not desc.is_blocked:
        return value
    c0 = desc.storage_shape[-1]
    if desc.storage_format == FRACTAL_NZ:
        *batch, k1, m1, _, _ = desc.storage_shape
        tiles = _pad_with_zeros(value, (*batch, m1 * CUBE, k1 * c0)).reshape(*batch, m1, CUBE, k1, c0)
        return tiles.transpose(*range(len(batch)), -2, -4, -3, -1)
    n, c, d, h, w = _to_ncdhw(desc.origin_shape)
    if desc.storage_format == C1HWNCOC0:
        stored = np.zeros(desc.storage_shape, value.dtype)
        block, lane = np.divmod(np.arange(n), c0)
        stored[block, :, :, 0, lane, lane] = value[:, 0]
        return stored
    value = (value.T if value.ndim == 2 else value).reshape(n, c, d, h, w)
    if desc.storage_format not in FILTER_FORMATS:
        c1 = desc.storage_shape[-4]
        tiles = _pad_with_zeros(value, (n, c1 * c0, d, h, w)).reshape(n, c1, c0, d, h, w)
        return tiles.transpose(0, 3, 1, 4, 5, 2).reshape(desc.storage_shape)
    set_count, row_count, c1, groups_per_set = _compute_filter_blocks(desc)
    dense = np.zeros((set_count, row_count, c1 * c0, d, h, w), value.dtype)
    dense[_build_filter_index(n, c, desc.groups, groups_per_set)] = value
    return (
        dense.reshape(set_count, row_count, c1, c0, d, h, w).transpose(0, 4, 2, 5, 6, 1, 3).reshape(desc.storage_shape)
    )


def unpack(stored: Array, desc: TensorDesc) -> Array:
    """Convert `stored` from the storage shape to the origin shape: the inverse of `pack`."""
    if not desc.is_blocked or not stored.size:
        return stored.reshape(desc.origin_shape)
    c0 = desc.storage_shape[-1]
    if desc.storage_format == FRACTAL_NZ:
        *batch, k1, m1, _, _ = desc.storage_shape
        m, k = desc.origin_shape[-2:]
        plain = np.empty((*batch, m1, CUBE, k1, c0), stored.dtype)
        copy_rows(plain, stored.transpose(*range(len(batch)), -3, -2, -4, -1))
        return plain.reshape(*batch, m1 * CUBE, k1 * c0)[..., :m, :k]
    n, c, d, h, w = _to_ncdhw(desc.origin_shape)
    if desc.storage_format == C1HWNCOC0:
        block, lane = np.divmod(np.arange(n), c0)
        return stored[block, :, :, 0, lane, lane][:, None]
    if desc.storage_format not in FILTER_FORMATS:
        tiles = stored.reshape(n, d, -1, h, w, c0).transpose(0, 2, 5, 1, 3, 4)
        return tiles.reshape(n, -1, d, h, w)[:, :c].reshape(desc.origin_shape)
    set_count, row_count, c1, groups_per_set = _compute_filter_blocks(desc)
    tiles = stored.reshape(set_count, d, c1, h, w, row_count, c0).transpose(0, 5, 2, 6, 1, 3, 4)
    value = np.asarray(
        tiles.reshape(set_count, row_count, c1 * c0, d, h, w)[_build_filter_index(n, c, desc.groups, groups_per_set)]
    )
    return value.reshape(n, c).T if len(desc.origin_shape) == 2 else value.reshape(desc.origin_shape)


def compute_storage_offsets(index: Sequence[Array], desc: TensorDesc) -> Array:
    """Return the storage offsets, in elements, of `index`, which has an array for each origin axis."""
    shape = desc.storage_shape
    c0 = shape[-1]
    if desc.storage_format == FRACTAL_NZ:
        *batch, m, k = index
        index = (*batch, k // c0, m // CUBE, m % CUBE, k % c0)
    elif desc.is_blocked:
        out_channels, in_channels, *spatial = _to_ncdhw(desc.origin_shape)
        n, c, d, h, w = _to_ncdhw(index, 0)
        if desc.storage_format == C1HWNCOC0:
            index = (n // c0, h, w, c, n % c0, n % c0)
        elif desc.storage_format == NDC1HWC0:
            index = (n, d, c // c0, h, w, c % c0)
        elif desc.storage_format not in FILTER_FORMATS:
            index = (n, c // c0, h, w, c % c0)
        else:
            set_count, row_count, c1, groups_per_set = _compute_filter_blocks(desc)
            group_size = out_channels // desc.groups
            column = n // group_size % groups_per_set * in_channels + c
            index = (
                n // group_size // groups_per_set,
                d,
                column // c0,
                h,
                w,
                n % (group_size * groups_per_set),
                column % c0,
            )
            shape = (set_count, spatial[0], c1, *spatial[1:], row_count, c0)
    return np.asarray(np.ravel_multi_index(tuple(index), shape))


def compute_origin_indexes(offsets: Array, desc: TensorDesc) -> Array:
    """Return the origin indexes at storage `offsets`, with a row for each origin axis. Padding gives -1."""
    index: Sequence[Array] = np.unravel_index(offsets, desc.storage_shape)
    c0 = desc.storage_shape[-1]
    rank = len(desc.origin_shape)
    zero = np.zeros_like(offsets)
    if desc.storage_format == FRACTAL_NZ:
        *batch, k1, m1, m0, k0 = index
        index = (*batch, m1 * CUBE + m0, k1 * c0 + k0)
    elif desc.is_blocked:
        out_channels, in_channels, *spatial = _to_ncdhw(desc.origin_shape)
        if desc.storage_format == C1HWNCOC0:
            n, c, d, h, w = index[0] * c0 + index[-1], zero, zero, index[1], index[2]
        elif desc.storage_format not in FILTER_FORMATS:
            n, c, d, h, w = index[0], index[-4] * c0 + index[-1], index[1], index[-3], index[-2]
        else:
            set_count, row_count, c1, groups_per_set = _compute_filter_blocks(desc)
            group_size = out_channels // desc.groups
            set_index, d, block, h, w, row, lane = np.unravel_index(
                offsets, (set_count, spatial[0], c1, *spatial[1:], row_count, c0)
            )
            n, c = set_index * groups_per_set * group_size + row, (block * c0 + lane) % in_channels
        index = {2: (c, n), 3: (c, h, w), 4: (n, c, h, w), 5: (n, c, d, h, w)}[rank]
    # Padding decodes to an element that does not exist, or to one that is stored at another offset.
    clamped = [np.minimum(axis_index, size - 1) for axis_index, size in zip(index, desc.origin_shape, strict=True)]
    return np.where(compute_storage_offsets(clamped, desc) == offsets, clamped, -1)


def _count_blocks(size: int, block_size: int) -> int:
    return size if size == UNKNOWN else -(-size // block_size)


def _to_ncdhw(shape: Sequence[Any], fill: int = 1) -> tuple[Any, ...]:
    """Expand `shape` to five axes with `fill`. A [C, H, W] operand has no batch, and [K, N] is a 1×1 filter."""
    if len(shape) == 2:
        return (shape[1], shape[0], fill, fill, fill)
    return tuple(shape) if len(shape) == 5 else (*(fill,) * (4 - len(shape)), *shape[:-2], fill, *shape[-2:])


def _pad_with_zeros(value: Array, shape: Shape) -> Array:
    if value.shape == shape:
        return value
    padded = np.zeros(shape, value.dtype)
    padded[tuple(map(slice, value.shape))] = value
    return padded


def _count_merged_groups(n: int, c: int, c0: int, groups: int) -> int:
    """Return the number of groups that share a block-diagonal filter, so that it fills whole tiles."""
    return min(groups, math.lcm(c0 // math.gcd(c, c0), CUBE // math.gcd(n // groups, CUBE)))


def _compute_filter_blocks(desc: TensorDesc) -> tuple[int, int, int, int]:
    """Return the number of merged group sets, the rows and the C1 of each set, and the groups per set."""
    n, c, *_ = _to_ncdhw(desc.origin_shape)
    c0 = desc.storage_shape[-1]
    groups_per_set = _count_merged_groups(n, c, c0, desc.groups)
    return (
        _count_blocks(desc.groups, groups_per_set),
        desc.storage_shape[1] * CUBE,
        _count_blocks(groups_per_set * c, c0),
        groups_per_set,
    )


def _build_filter_index(n: int, c: int, groups: int, groups_per_set: int) -> tuple[Array | slice | int, ...]:
    if groups == 1:
        return 0, slice(n), slice(c)
    group, index_in_group = np.divmod(np.arange(n)[:, None], n // groups)
    return (
        group // groups_per_set,
        group % groups_per_set * (n // groups) + index_in_group,
        group % groups_per_set * c + np.arange(c),
    )
