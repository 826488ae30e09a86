"""Resize and Upsample in every mode, against the specification in rational arithmetic and against onnxruntime."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from engine import StagescopeError
from engine.ops.resize import resize
from tests.support.models import ORIGIN, generate_normal, run_onnxruntime
from tests.support.op_models import build_model, iter_pipeline_outputs, run_model

HALF = Fraction(1, 2)
TRANSFORMS = [
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
ROUNDINGS = {
    "round_prefer_floor": lambda coordinate: math.ceil(coordinate - HALF),
    "round_prefer_ceil": lambda coordinate: math.floor(coordinate + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
ROI = (Fraction(-1, 4), Fraction(1))
EXTRAPOLATION_VALUE = 9


def compute_coordinate(transform, index, scale, input_size, output_size):
    half_pixel = (index + HALF) / scale - HALF
    fraction = Fraction(index, output_size - 1) if output_size > 1 else HALF
    return {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": HALF * input_size * (1 - output_size / (scale * input_size)) + half_pixel,
        "pytorch_half_pixel": half_pixel if output_size > 1 else 0,
        "align_corners": fraction * (input_size - 1) if output_size > 1 else 0,
        "asymmetric": index / scale,
        "tf_half_pixel_for_nn": half_pixel + HALF,
        "tf_crop_and_resize": (ROI[0] + fraction * (ROI[1] - ROI[0])) * (input_size - 1),
    }[transform]


def compute_weight(mode, distance, a=Fraction(-3, 4)):
    if mode == "linear":
        return max(1 - distance, 0)
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4) if distance < 2 else 0


def resize_exactly(values, scale, transform, mode, nearest_mode=None, antialias=0, exclude_outside=0):
    """One axis of Python's numbers."""
    size, output_size, results = len(values), math.floor(scale * len(values)), []
    filter_scale = min(scale, 1) if antialias else 1
    for index in range(output_size):
        center = Fraction(compute_coordinate(transform, index, scale, size, output_size))
        if transform == "tf_crop_and_resize" and not 0 <= center <= size - 1:
            results.append(EXTRAPOLATION_VALUE)
            continue
        if mode == "nearest":
            weights = {ROUNDINGS[nearest_mode](center): Fraction(1)}
        else:
            taps = range(
                math.floor(center - 2 / Fraction(filter_scale)), math.ceil(center + 2 / Fraction(filter_scale))
            )
            taps = [tap for tap in taps if 0 <= tap < size or not exclude_outside]
            weights = {tap: compute_weight(mode, abs(tap - center) * filter_scale) for tap in taps}
        total = sum(values[min(max(tap, 0), size - 1)] * weight for tap, weight in weights.items())
        results.append(total / sum(weights.values()))
    return results


def iter_targets(size_pairs):
    """Yield `(input_size, scale, arguments)` for `sizes`, and for `scales` that float32 holds exactly."""
    for input_size, output_size in size_pairs:
        if input_size != output_size:
            yield input_size, Fraction(output_size, input_size), {"sizes": np.array([output_size])}
    for input_size, scale in itertools.product((5, 14), (0.375, 0.75, 1.25, 1.5, 2.5, 3.0)):
        yield input_size, Fraction(scale), {"scales": np.float32([scale])}


def run_kernel(x, transform, **arguments):
    arguments.update(coordinate_transformation_mode=transform, extrapolation_value=EXTRAPOLATION_VALUE)
    return resize(x, np.float32(ROI), **arguments)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nearest_is_exact_at_ties(transform):
    size_pairs = itertools.product((1, 2, 6, 14, 26, 30, 100), (1, 3, 9, 11, 15, 23, 35))
    for (size, scale, arguments), nearest_mode in itertools.product(iter_targets(size_pairs), ROUNDINGS):
        x = 2**62 + np.arange(size)
        expected = resize_exactly(x.tolist(), scale, transform, "nearest", nearest_mode)
        actual = run_kernel(x, transform, nearest_mode=nearest_mode, **arguments)
        assert actual.tolist() == expected, (size, scale, nearest_mode)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_interpolation_is_exact(transform, mode):
    targets = iter_targets([(1, 3), (7, 1), (7, 3), (6, 11)])
    for (size, scale, arguments), antialias, exclude_outside in itertools.product(targets, (0, 1), (0, 1)):
        if transform == "tf_half_pixel_for_nn" and exclude_outside:
            continue  # its last coordinates are outside the input, where no weight remains
        attributes = {"mode": mode, "antialias": antialias, "exclude_outside": exclude_outside}
        x = np.random.default_rng(size).standard_normal(size)
        expected = resize_exactly(list(map(Fraction, x)), scale, transform, **attributes)
        np.testing.assert_allclose(
            run_kernel(x, transform, **attributes, **arguments), np.float64(expected), atol=1e-12
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 0), ("cubic", 1)])
def test_integer_interpolation_rounds_and_saturates(dtype, mode, antialias):
    limits = np.iinfo(dtype)
    values = [limits.min] * 4 + [limits.max] * 4 + [limits.max - 3, 1, 2, 100, 100, 100, 100]
    for size in (11, 23):
        exact = resize_exactly(values, Fraction(size, len(values)), "half_pixel", mode, antialias=antialias)
        bias = 0 if mode == "linear" and not antialias else HALF
        rounded = [int(value + bias if value > 0 else value - bias) for value in exact]
        expected = np.array([min(max(value, limits.min), limits.max) for value in rounded], dtype)
        expression = f'Resize<mode="{mode}", antialias={antialias}>(x, "", "", sizes)'
        for label, outputs in iter_pipeline_outputs(expression, {"x": np.array(values, dtype), "sizes": [size]}):
            np.testing.assert_array_equal(outputs["y"], expected, strict=True, err_msg=label)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize("attributes", ['mode="linear"', 'mode="linear", antialias=1', 'mode="cubic", antialias=1'])
@pytest.mark.parametrize("sizes", [(16, 16), (9, 31), (37, 41)])
def test_integer_images_match_onnxruntime(dtype, attributes, sizes):
    x = (np.random.default_rng(0).integers(0, 2, (1, 3, 24, 24)) * 255).astype(dtype)
    model, feeds = build_model(f'Resize<{attributes}>(x, "", "", s)', {"x": x, "s": [1, 3, *sizes]}, 19, ["s"])
    # onnxruntime's weights are float32 or fixed-point, so it may round an exact integer or tie the other way.
    np.testing.assert_allclose(
        run_model(model, feeds)["y"].astype(int), run_onnxruntime(model, feeds)["y"].astype(int), atol=1
    )


@pytest.mark.parametrize("nearest_mode", ROUNDINGS)
@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_nearest_with_inexact_scales_matches_onnxruntime(transform, nearest_mode):
    attributes = f'coordinate_transformation_mode="{transform}", nearest_mode="{nearest_mode}"'
    for scale in (0.6, 0.7, 1.2, 1 / 3, 2 / 3, 1.1, 1.3, 4 / 3, 1.7):
        inputs = {"x": np.arange(33, dtype=np.float32), "scales": np.float32([scale])}
        expected = run_onnxruntime(*build_model(f'Resize<{attributes}>(x, "", scales)', inputs))["y"]
        actual = resize(**inputs, coordinate_transformation_mode=transform, nearest_mode=nearest_mode)
        np.testing.assert_array_equal(actual, expected, err_msg=str(scale))


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("transform", sorted(set(TRANSFORMS) - {"tf_half_pixel_for_nn"}))
@pytest.mark.parametrize(
    "attributes", ['mode="nearest"', 'mode="linear", antialias=1', 'mode="cubic", exclude_outside=1']
)
def test_float_images_match_onnxruntime(policy, transform, attributes):
    attributes += f', axes=[3, 2], keep_aspect_ratio_policy="{policy}", coordinate_transformation_mode="{transform}"'
    inputs = {"x": generate_normal(1, 2, 8, 16), "roi": np.float32([0.25, 0, 1, 0.75]), "sizes": [7, 13]}
    model, feeds = build_model(f'Resize<{attributes}>(x, roi, "", sizes)', inputs, 19, ["roi", "sizes"])
    np.testing.assert_allclose(run_model(model, feeds, **ORIGIN)["y"], run_onnxruntime(model, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op_type", "opset", "scale"), [("Upsample", 9, 1.7), ("Resize", 10, 0.6), ("Resize", 10, 2.5)]
)
def test_old_opsets_match_onnxruntime(mode, op_type, opset, scale):
    inputs = {"x": generate_normal(1, 2, 10, 33), "scales": np.float32([1, 1, scale, scale])}
    model, feeds = build_model(f'{op_type}<mode="{mode}">(x, scales)', inputs, opset, ["scales"])
    np.testing.assert_allclose(run_model(model, feeds, **ORIGIN)["y"], run_onnxruntime(model, feeds)["y"], atol=2e-5)


def test_aspect_ratio_rounds_an_exact_tie_up():
    for height, width, size in itertools.product(range(2, 60, 4), (3, 7, 13, 15), range(1, 30, 2)):
        y = resize(np.zeros((height, width)), sizes=np.array([size, 1000]), keep_aspect_ratio_policy="not_larger")
        assert y.shape == (size, math.floor(Fraction(width * size, height) + HALF))


@pytest.mark.parametrize(
    ("scales", "message"), [([1, 0], "finite positive"), ([1, np.nan], "finite positive"), ([2], "has 1 elements")]
)
def test_invalid_scales_are_named(scales, message):
    model, feeds = build_model('Resize(x, "", s)', {"x": generate_normal(2, 2), "s": np.float32(scales)}, 19, ["s"])
    with pytest.raises(StagescopeError, match=f"scales .*{message}"):
        run_model(model, feeds)
