"""The Resize and Upsample ops, computed one axis at a time."""

import math
from collections.abc import Container
from fractions import Fraction
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, UNKNOWN, Array, Shape
from engine.ops.integers import narrow_to_integers, saturate_integers, widen_integers
from engine.ops.registry import GeTypeChoice, SourceNodeSpec, get_attr, op, register_alias
from engine.ops.resize_coordinates import CROP_MODE, ROUNDINGS, TRANSFORMS, Coordinates
from engine.ops.shapes import normalize_axes, to_int_tuple

_MODES = {"nearest": "ResizeNearestNeighborV2", "linear": "ResizeBilinearV2", "cubic": "ResizeBicubic"}
_GE_TYPES = GeTypeChoice(
    tuple(_MODES.values()), lambda node: {"nearest": 0, "linear": 1}.get(get_attr(node, "mode"), 2)
)


def _compute_targets(
    x: Shape, scales: Any, sizes: Array | None, axes: Shape | None, policy: str
) -> dict[int, tuple[Fraction, int]]:
    """Return the scale and the output size of each resized axis."""
    resized_axes = range(len(x)) if axes is None else normalize_axes(axes, len(x))
    name, values = ("sizes", sizes) if sizes is not None and sizes.size else ("scales", scales)
    if values is None or not np.size(values):
        raise ValueError("it has neither scales nor sizes")
    if np.size(values) != len(resized_axes):
        raise ValueError(f"{name} has {np.size(values)} elements; expected {len(resized_axes)}, one for each axis")
    if name == "scales":
        factors = np.asarray(values, FLOAT32).reshape(-1)
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise ValueError(f"scales is {factors.tolist()}; expected finite positive values")
        # The product is rounded to float32 as in ONNX's shape inference, so 10 elements at a scale of 0.7 give 7.
        return {
            axis: (Fraction(float(factor)), UNKNOWN if x[axis] == UNKNOWN else int(np.float32(x[axis]) * factor))
            for axis, factor in zip(resized_axes, factors, strict=True)
        }
    if min(to_int_tuple(values)) < 0:
        raise ValueError(f"sizes is {list(to_int_tuple(values))}; expected non-negative values")
    pairs = zip(resized_axes, to_int_tuple(values), strict=True)
    targets = {axis: (Fraction(size, x[axis]) if x[axis] > 0 else Fraction(1), size) for axis, size in pairs}
    if policy == "stretch":
        return targets
    scale = (min if policy == "not_larger" else max)(ratio for ratio, _ in targets.values())
    is_dynamic = any(x[axis] == UNKNOWN for axis in targets)
    return {axis: (scale, UNKNOWN if is_dynamic else int(scale * x[axis] + Fraction(1, 2))) for axis in targets}


def _infer_resize_shape(
    x: Shape,
    roi: object = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    axes: Shape | None,
    keep_aspect_ratio_policy: str,
    **_: object,
) -> Shape:
    targets = _compute_targets(x, scales, sizes, axes, keep_aspect_ratio_policy)
    return tuple(targets[axis][1] if axis in targets else size for axis, size in enumerate(x))


def _adapt_resize(spec: SourceNodeSpec) -> None:
    if spec.opset < 11:
        spec.inputs.insert(1, "")
        spec.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="opset10")


def _find_unsupported_variant(node: Node) -> str | None:
    supported_values: dict[str, Container[object]] = {
        "mode": _MODES,
        "coordinate_transformation_mode": (*TRANSFORMS, CROP_MODE),
        "nearest_mode": (*ROUNDINGS, "opset10"),
        "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    }
    for name, values in supported_values.items():
        if get_attr(node, name) not in values:
            return f"{name}={get_attr(node, name)}"
    return None


def compute_cubic_weights(distance: Array, a: float | Fraction) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance * a - 4 * a) * (distance < 2)
    return np.asarray(np.where(distance <= 1, near, far))


def _interpolate_axis(
    x: Array,
    axis: int,
    coordinates: Coordinates,
    mode: str,
    cubic_coeff_a: float,
    filter_scale: Fraction,
    exclude_outside: int,
) -> Array:
    """A `filter_scale` below 1 widens the filter, against aliasing. An `x` of Python's numbers gets exact weights."""
    is_exact = x.dtype == object
    number_type: Any = Fraction if is_exact else float
    centers = coordinates.to_fractions() if is_exact else coordinates.to_floats()
    radius = math.ceil((1 if mode == "linear" else 2) / filter_scale)
    indices = np.floor(centers).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(centers - indices) * number_type(filter_scale)
    weights = (
        np.maximum(1 - distances, 0)
        if mode == "linear"
        else compute_cubic_weights(distances, number_type(cubic_coeff_a))
    )
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < x.shape[axis]))
    if exclude_outside or filter_scale < 1:
        totals = weights.sum(axis=0)
        weights = weights / np.where(totals == 0, number_type(1), totals)  # 0 if every index is outside the input
    weights = weights.astype(x.dtype).reshape(*indices.shape, *(1,) * (x.ndim - 1 - axis))
    terms = (np.take(x, index, axis, mode="clip") * weight for index, weight in zip(indices, weights, strict=True))
    return np.asarray(sum(terms))


def _fill_outside(y: Array, input_shape: Shape, coordinates: dict[int, Coordinates], value: float) -> Array:
    """Write `value` wherever a coordinate is outside the input."""
    is_outside = np.zeros((), bool)
    for axis, axis_coordinates in coordinates.items():
        centers = axis_coordinates.to_floats().astype(FLOAT32).reshape(-1, *(1,) * (y.ndim - 1 - axis))
        is_outside = is_outside | (centers < 0) | (centers > input_shape[axis] - 1)
    fill = saturate_integers(np.array(int(value), object), y.dtype) if y.dtype.kind in "iu" else y.dtype.type(value)
    return np.where(is_outside, fill, y)


@op(
    "Resize",
    "other",
    _infer_resize_shape,
    ge=_GE_TYPES,
    by_value=(2, 3),
    exact_inputs=(1,),
    formats="nchw",
    passes=4,
    adapter=_adapt_resize,
    unsupported=_find_unsupported_variant,
)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Shape | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    targets = _compute_targets(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    if any(size == 0 for _, size in targets.values()):
        return np.zeros([targets[axis][1] if axis in targets else size for axis, size in enumerate(x.shape)], x.dtype)
    transform = coordinate_transformation_mode
    is_crop = transform == CROP_MODE
    coordinates = {}
    for index, (axis, (scale, size)) in enumerate(targets.items()):
        if is_crop:
            start, end = (0, 1) if roi is None or not roi.size else roi[index :: len(targets)].tolist()
            if (start, end, size) != (0, 1, x.shape[axis]):
                coordinates[axis] = Coordinates.from_roi(start, end, x.shape[axis], size)
        elif scale != 1 or size != x.shape[axis]:
            coordinates[axis] = Coordinates.from_transform(transform, scale, x.shape[axis], size)

    y = x
    if mode == "nearest":
        has_float_parameters = is_crop or ((sizes is None or not sizes.size) and transform != "align_corners")
        for axis, axis_coordinates in coordinates.items():
            opset10_mode = "ceil" if targets[axis][0] < 1 else "floor"
            rounding = opset10_mode if nearest_mode == "opset10" else nearest_mode
            indices = axis_coordinates.find_nearest_indices(rounding, transform, has_float_parameters)
            y = np.take(y, indices, axis, mode="clip")
    else:
        # ONNX does not say how integers round, so this follows onnxruntime. Plain linear interpolation truncates.
        # Antialiasing rounds and saturates after each axis, last axis first, as Pillow does too.
        is_integer = x.dtype.kind in "iu"
        y = widen_integers(x) if is_integer else x
        for axis in sorted(coordinates, reverse=True):
            filter_scale = min(targets[axis][0], Fraction(1)) if antialias else Fraction(1)
            y = _interpolate_axis(y, axis, coordinates[axis], mode, cubic_coeff_a, filter_scale, exclude_outside)
            if is_integer and antialias:
                y = narrow_to_integers(y, x.dtype, round_to_nearest=True).astype(y.dtype)
        if is_integer:
            y = narrow_to_integers(y, x.dtype, round_to_nearest=mode == "cubic")
    return _fill_outside(y, x.shape, coordinates, extrapolation_value) if is_crop else y


def _adapt_upsample(spec: SourceNodeSpec) -> None:
    spec.opset = 9
    _adapt_resize(spec)
    spec.attrs["mode"] = spec.attrs.get("mode", "nearest").removeprefix("bi")


register_alias("Upsample", "Resize", adapter=_adapt_upsample)
