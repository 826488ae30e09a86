"""Ops that sample an image at computed coordinates, and NonMaxSuppression."""

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT64, INT64, UNKNOWN, Array, Shape
from engine.ops.integers import narrow_to_integers, widen_integers
from engine.ops.registry import SourceNodeSpec, op
from engine.ops.resize import compute_cubic_weights
from engine.ops.shapes import build_dtype_rule


def _adapt_grid_sample(spec: SourceNodeSpec) -> None:
    spec.attrs["mode"] = spec.attrs.get("mode", "linear").removeprefix("bi")


def _infer_grid_sample_shape(x: Shape, grid: Shape, **_: object) -> Shape:
    if len(x) != len(grid) or grid[-1] not in (len(x) - 2, UNKNOWN):
        raise ValueError(f"the grid needs the image's rank, and {len(x) - 2} coordinates for each point")
    return (*x[:2], *grid[1:-1])


def _reflect_positions(positions: Array, low: float, high: float) -> Array:
    span = high - low
    return np.asarray(high - np.abs((positions - low) % (2 * span) - span)) if span > 0 else np.zeros_like(positions)


def _compute_grid_taps(
    positions: Array, size: int, mode: str, padding: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """Return, for one axis, the indices that each point reads and their weights."""
    low, high = (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)
    positions = (positions + 1) / 2 * (size - 1) if align_corners else ((positions + 1) * size - 1) / 2
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        index = np.rint(positions) if mode == "nearest" else np.floor(positions) + offset
        distance = np.abs(positions - index)
        if mode == "nearest":
            weight = np.ones_like(positions)
        elif mode == "linear":
            weight = 1 - distance
        else:
            weight = compute_cubic_weights(distance, -0.75)
        if padding == "zeros":
            weight = np.where((index >= 0) & (index < size), weight, 0)
        elif padding == "reflection":
            index = _reflect_positions(index, low, high)
        taps.append((np.clip(np.nan_to_num(index), 0, size - 1).astype(int), weight))
    return taps


@op(
    "GridSample",
    "other",
    _infer_grid_sample_shape,
    exact_inputs=(1,),
    formats="breaks",
    passes=16,
    adapter=_adapt_grid_sample,
)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    is_integer = x.dtype.kind in "iu"
    grid = grid.astype(FLOAT64) if is_integer else grid  # float32 weights would not sum to 1 closely enough to truncate
    coordinates = zip(np.moveaxis(grid, -1, 0)[::-1], x.shape[2:], strict=True)
    axes = [_compute_grid_taps(positions, size, mode, padding_mode, align_corners) for positions, size in coordinates]
    batch = np.arange(len(x)).reshape(-1, *(1,) * len(axes))
    pixels = np.moveaxis(widen_integers(x) if is_integer else x, 1, -1)
    if pixels.dtype == object:
        axes = [[(index, np.frompyfunc(Fraction, 1, 1)(weight)) for index, weight in taps] for taps in axes]
    corners = (zip(*corner, strict=True) for corner in itertools.product(*axes))
    y: Any = sum(pixels[batch, *indices] * np.prod(weights, axis=0)[..., None] for indices, weights in corners)
    y = np.moveaxis(np.asarray(y), -1, 1)
    return narrow_to_integers(y, x.dtype, round_to_nearest=False) if is_integer else y


def _adapt_roi_align(spec: SourceNodeSpec) -> None:
    if spec.opset < 16:
        spec.attrs["coordinate_transformation_mode"] = "output_half_pixel"


def _infer_roi_align_shape(
    x: Shape, rois: Shape, batch: Shape, *, output_height: int, output_width: int, **_: object
) -> Shape:
    return rois[0], x[1], output_height, output_width


def _compute_roi_taps(start: Any, length: Any, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """Return the indices and weights on one axis, as [bin, sample in the bin, neighbor]."""
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    bin_indices = np.arange(bins, dtype=start.dtype)[:, None]
    sample_offsets = np.arange(count, dtype=start.dtype) + 0.5
    positions = start + bin_indices * (length / bins) + sample_offsets * (length / bins) / max(count, 1)
    is_inside = (positions >= -1) & (positions <= size)
    positions = np.clip(positions, 0, size - 1)
    below = np.floor(positions)
    indices = np.stack([below, np.minimum(below + 1, size - 1)], -1).astype(int)
    return indices, np.stack([1 - (positions - below), positions - below], -1) * is_inside[..., None]


@op(
    "RoiAlign",
    "other",
    _infer_roi_align_shape,
    ge="ROIAlign",
    exact_inputs=(1, 2),
    formats="breaks",
    passes=16,
    adapter=_adapt_roi_align,
)
def roi_align(
    x: Array,
    rois: Array,
    batch: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    y = np.zeros((len(rois), output_height, output_width, x.shape[1]), x.dtype)
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    for result, image, box in zip(y, batch, rois * spatial_scale - 0.5 * is_half_pixel, strict=True):
        width, height = box[2:] - box[:2] if is_half_pixel else np.maximum(box[2:] - box[:2], 1)
        rows, row_weights = _compute_roi_taps(box[1], height, output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _compute_roi_taps(box[0], width, output_width, sampling_ratio, x.shape[3])
        if rows.size and columns.size:
            weights = np.multiply.outer(row_weights, column_weights)[..., None]
            terms = pixels[image, rows[..., None, None, None], columns] * weights
            sample_axes = (1, 2, 4, 5)
            if mode == "avg":
                result[...] = terms.sum(sample_axes) / (rows.shape[1] * columns.shape[1])
            else:
                result[...] = terms.max(sample_axes)
    return np.moveaxis(y, -1, 1)


def get_box_corners(boxes: Array, center_point_box: int) -> tuple[Array, Array]:
    """Return the lowest and the highest corner of each box."""
    first, second = boxes[..., :2], boxes[..., 2:]
    corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    return np.minimum(*corners), np.maximum(*corners)


def get_box_overlaps(low: Array, high: Array, other_low: Array, other_high: Array) -> Array:
    """Return the intersection over union of one box with each of the other boxes."""
    intersection = np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0).prod(-1)
    return np.asarray(intersection / ((high - low).prod(-1) + (other_high - other_low).prod(-1) - intersection))


@op(
    "NonMaxSuppression",
    "other",
    lambda *_, **__: (UNKNOWN, 3),
    ge="NonMaxSuppressionV6",
    dtype=build_dtype_rule(INT64),
    shape_from_data=True,
    formats="breaks",
    passes=32,
)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    low, high = get_box_corners(boxes, center_point_box)
    limit = 0 if max_boxes is None else max_boxes.item()
    selected = []
    for image, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, label], kind="stable")
        if score_threshold is not None:
            order = order[scores[image, label, order] > score_threshold.item()]
        for _ in range(limit):
            if not order.size:
                break
            best, order = order[0], order[1:]
            selected.append((image, label, best))
            ratios = get_box_overlaps(low[image, best], high[image, best], low[image, order], high[image, order])
            order = order[~(ratios > (0 if iou_threshold is None else iou_threshold.item()))]
    return np.array(selected, INT64).reshape(-1, 3)
