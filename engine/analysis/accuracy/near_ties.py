"""Whether another result of TopK or NonMaxSuppression differs from the exact one only through near ties."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.analysis.accuracy.output_error import get_exponential_allowance
from engine.errors import format_count
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT64, INT64, Array, is_float
from engine.ops.registry import get_attr
from engine.ops.sampling import get_box_corners, get_box_overlaps

TOP_K, NMS = "TopK", "NonMaxSuppression"
SELECTION_OUTPUTS = {TOP_K: 1, NMS: 0}  # the output that holds the selected indices

_MAX_REPLACED_SHARE = 0.25  # past this it is another selection, however close the scores are
_OVERLAP_ALLOWANCE = 5  # an IoU depends on differences of coordinates, which magnify their rounding errors


class NearTie(NamedTuple):
    node: Node
    row_count: int
    moved_count: int  # rows that both selections have, at different positions
    replaced_count: int  # rows that only one of them has
    error: float  # the largest relative score difference that the other selection ignores

    @property
    def description(self) -> str:
        changes = []
        if self.moved_count:
            changes.append(f"{self.moved_count:,} swap places")
        if self.replaced_count:
            changes.append(f"{self.replaced_count:,} crossed the cut-off")
        return (
            f"Of the {format_count(self.row_count, 'row')} that {self.node.name} ({self.node.op}) selects, "
            + " and ".join(changes)
            + " after a near tie"
        )


def follow_selection(
    node: Node, inputs: Sequence[Array | None], results: list[Array], selected: Array
) -> tuple[list[Array], NearTie] | None:
    """Return the results of `node` with the indices `selected`, or None if ties cannot explain those indices."""
    with np.errstate(all="ignore"):
        follow = _follow_top_k if node.op == TOP_K else _follow_nms
        followed = follow(node, inputs, results, selected.astype(INT64))
    if followed and followed[1].replaced_count <= _MAX_REPLACED_SHARE * followed[1].row_count:
        return followed
    return None


def _get_score_scale(scores: Array, best: Array) -> Array:
    """Return what a score difference is relative to, for each row of `scores`, whose selected scores are `best`.

    The distance from the median ignores a common offset, and the magnitude ignores masked scores.
    """
    distance = np.abs(best - np.median(scores, -1, keepdims=True))
    scale = np.fmin(distance.max(-1, keepdims=True), np.abs(best).max(-1, keepdims=True))
    if scores.min() >= 0 and scores.max() <= 1:
        scale *= get_exponential_allowance(float(scores.max()))
    return np.asarray(scale)


def _follow_top_k(
    node: Node, inputs: Sequence[Array | None], results: list[Array], selected: Array
) -> tuple[list[Array], NearTie] | None:
    operand, axis = np.asarray(inputs[0]), get_attr(node, "axis")
    if selected.shape != results[1].shape or selected.min() < 0 or selected.max() >= operand.shape[axis]:
        return None
    scores, exact, other = (np.moveaxis(array, axis, -1) for array in (operand.astype(FLOAT64), results[1], selected))
    if (np.diff(np.sort(other)) == 0).any():
        return None
    best, chosen = np.take_along_axis(scores, exact, -1), np.take_along_axis(scores, other, -1)
    gaps = np.where(best == chosen, 0, np.abs(best - chosen) / _get_score_scale(scores, best))
    if np.isnan(gaps).any() or (gaps.any() and not is_float(operand.dtype)):
        return None
    is_selected = np.zeros(scores.shape, bool)
    np.put_along_axis(is_selected, exact, True, -1)
    replaced_count = int(np.count_nonzero(~np.take_along_axis(is_selected, other, -1)))
    moved_count = int(np.count_nonzero(exact != other)) - replaced_count
    tie = NearTie(node, other.size, moved_count, replaced_count, float(gaps.max()))
    return [np.take_along_axis(operand, selected, axis), selected], tie


def _follow_nms(
    node: Node, inputs: Sequence[Array | None], results: list[Array], selected: Array
) -> tuple[list[Array], NearTie] | None:
    boxes, scores, max_count, iou_threshold, score_threshold = (*inputs, None, None, None)[:5]
    assert boxes is not None and scores is not None
    exact, other = ([tuple(row) for row in rows.reshape(-1, 3).tolist()] for rows in (results[0], selected))
    groups = [row[:2] for row in other]
    if len(set(other)) < len(other) or groups != sorted(groups) or ((selected < 0) | (selected >= scores.shape)).any():
        return None
    scores = scores.astype(FLOAT64)
    scale = _get_score_scale(scores.ravel(), np.array([scores[row] for row in (*exact, *other)])).item()
    low, high = get_box_corners(boxes.astype(FLOAT64), get_attr(node, "center_point_box"))
    limits = _NmsLimits(
        0 if max_count is None else max_count.item(),
        0.0 if iou_threshold is None else iou_threshold.item(),
        -math.inf if score_threshold is None else score_threshold.item() / scale,
    )
    errors = [
        _get_nms_error(low[image], high[image], scores[image, label] / scale, limits, chosen)
        for image, label in sorted({row[:2] for row in (*exact, *other)})
        if (chosen := [row[2] for row in other if row[:2] == (image, label)])
        != [row[2] for row in exact if row[:2] == (image, label)]
    ]
    shared = set(exact) & set(other)
    moved_count = sum(
        a != b for a, b in zip(filter(shared.__contains__, exact), filter(shared.__contains__, other), strict=True)
    )
    row_count = max(len(exact), len(other))
    error = float(np.max(errors, initial=0.0))
    if math.isnan(error):
        return None
    return [selected], NearTie(node, row_count, moved_count, row_count - len(shared), error)


class _NmsLimits(NamedTuple):
    max_count: int
    iou_threshold: float
    score_threshold: float


def _get_nms_error(low: Array, high: Array, scores: Array, limits: _NmsLimits, chosen: list[int]) -> float:
    """Return how much a score or an IoU must change for NMS to select `chosen`, for one image and class."""
    if len(chosen) > limits.max_count:
        return math.inf
    errors = [*np.diff(scores[chosen]), *(limits.score_threshold - scores[chosen])]
    # A box is omitted if its score is below the threshold, the selection is full, or a chosen box suppresses it.
    omission_errors = scores - limits.score_threshold
    if chosen and len(chosen) == limits.max_count:
        omission_errors = np.minimum(omission_errors, scores - scores[chosen].min())
    for position, index in enumerate(chosen):
        overlaps = np.nan_to_num(get_box_overlaps(low[index], high[index], low, high))
        excess = (overlaps - limits.iou_threshold) / _OVERLAP_ALLOWANCE
        errors += list(excess[chosen[position + 1 :]])
        omission_errors = np.minimum(omission_errors, np.maximum(scores - scores[index], -excess))
    return float(np.max([*errors, np.delete(omission_errors, chosen).max(initial=0.0)]))
