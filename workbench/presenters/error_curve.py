"""Build the Accuracy page's rows and its chart, which has a bar for each tensor on a logarithmic scale."""

import math
from collections.abc import Iterator
from typing import Any

from engine.analysis.accuracy.diagnosis import build_tensor_rows
from engine.analysis.verdict import Run
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from workbench.presenters.rows import Row

_MIN_EXPONENT, _MAX_EXPONENT = -7, 1  # the y axis, in powers of ten


def build_error_rows(run: Run) -> list[Row]:
    rows = []
    for row, tensor in zip(build_tensor_rows(run), run.accuracy.tensors, strict=True):
        node_id = run.compilation.history.find_counterpart(tensor.node.id, FINAL_STAGE_INDEX)
        rows.append({**row, "node": "" if node_id is None else str(node_id)})
    return rows


def build_error_chart(run: Run) -> dict[str, Any]:
    rows = build_error_rows(run)
    boxes: list[dict[str, Any]] = []
    marker = None
    for index, row in enumerate(rows):
        boxes += _iter_bar_segments(row, index)
        if row["remark"] == "culprit":
            marker = {"at": index, "label": f"first culprit: {row['name']}"}
    exponents = range(_MIN_EXPONENT, _MAX_EXPONENT + 1)
    return {
        "unit": "tensor",
        "width": len(rows) or 1,
        "height": _MAX_EXPONENT - _MIN_EXPONENT,
        "levels": [(exponent - _MIN_EXPONENT, f"{10.0**exponent:g}") for exponent in exponents],
        "boxes": boxes,
        "arrows": [],
        "marker": marker,
        "limit": {"at": _compute_bar_height(run.tolerance), "label": "tolerance"},
    }


def _iter_bar_segments(row: Row, index: int) -> Iterator[dict[str, Any]]:
    """Yield a box for the error that the node adds, and one above it up to the total error. Skip empty boxes."""
    total_error, added_error = row["relative_error"], row["added_error"]
    box = {
        "node": row["node"],
        "x": (index, index + 1),
        "title": row["type"],
        "name": row["name"],
        "detail": f"error {total_error:.2g}: inherited {row['inherited_error']:.2g}, added {added_error:.2g}",
    }
    added_height, total_height = _compute_bar_height(added_error), _compute_bar_height(total_error)
    if added_height > 0:
        if row["remark"] == "harmless":
            yield {**box, "y": (0, added_height), "colour": "muted", "legend": "Harmless saturation"}
        else:
            yield {**box, "y": (0, added_height), "colour": "orange", "legend": "Added by the node"}
    if total_height > added_height:
        yield {**box, "y": (added_height, total_height), "colour": "blue", "legend": "Inherited"}


def _compute_bar_height(error: float) -> float:
    return min(math.log10(max(error, 10.0**_MIN_EXPONENT)), _MAX_EXPONENT) - _MIN_EXPONENT
