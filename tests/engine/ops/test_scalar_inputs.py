"""Inputs that exporters write either as a scalar or as a one-element vector, and OneHot's index dtypes."""

import numpy as np
import pytest

from engine import StagescopeError
from tests.support.models import ORIGIN, generate_normal, run_onnxruntime
from tests.support.op_models import build_model, iter_pipeline_outputs, run_model

NUMERIC_DTYPES = ["uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES)
@pytest.mark.parametrize("depth_shape", [(), (1,)])
@pytest.mark.parametrize("axis", [-1, 0])
def test_one_hot_casts_indices_and_depth(dtype, depth_shape, axis):
    indices = np.array([[0, 1.7, 3.2, 4, 100]] if dtype.startswith("u") else [[0, 1.7, -1.2, -4, -5, 4]]).astype(dtype)
    inputs = {"i": indices, "depth": np.full(depth_shape, 4.5).astype(dtype), "values": np.float32([-1, 2])}
    expression = f"OneHot<axis={axis}>(i, depth, values)"
    expected = run_onnxruntime(*build_model(expression, {**inputs, "i": indices.astype(np.int64), "depth": 4}))["y"]
    for label, outputs in iter_pipeline_outputs(expression, inputs):
        np.testing.assert_array_equal(outputs["y"], expected, strict=True, err_msg=label)


@pytest.mark.parametrize(("depth", "message"), [([-3], "depth is -3"), ([3, 4], "at most one element")])
def test_invalid_one_hot_depth_is_named(depth, message):
    model, feeds = build_model("OneHot(i, depth, values)", {"i": [1], "depth": depth, "values": [0, 1]}, 21, ["depth"])
    with pytest.raises(StagescopeError, match=message):
        run_model(model, feeds)


# For each expression, its tensor inputs and its scalar inputs.
CASES = {
    "CumSum(x, axis)": ({"x": generate_normal(2, 3)}, {"axis": 1}),
    "CumProd(x, axis)": ({"x": generate_normal(2, 3)}, {"axis": 1}),
    "Trilu(x, k)": ({"x": generate_normal(3, 3)}, {"k": 1}),
    "Clip(x, low, high)": ({"x": np.float32(3)}, {"low": np.float32(0), "high": np.float32(1)}),
    "Pad(x, pads, value)": ({"x": generate_normal(2), "pads": [1, 1]}, {"value": np.float32(2)}),
    "Range(start, limit, delta)": ({}, {"start": 1, "limit": 9, "delta": 3}),
    "QuantizeLinear(x, scale, zero)": ({"x": np.float32(3)}, {"scale": np.float32(0.5), "zero": np.uint8(3)}),
    "DequantizeLinear(x, scale, zero)": ({"x": np.uint8(7)}, {"scale": np.float32(0.5), "zero": np.uint8(3)}),
    "MatMulInteger(x, x, zero, zero)": ({"x": np.uint8([1, 9])}, {"zero": np.uint8(3)}),
    "HannWindow(size)": ({}, {"size": 5}),
    'STFT(x, step, "", length)': ({"x": generate_normal(1, 8, 1)}, {"step": 2, "length": 4}),
    "MelWeightMatrix(bins, length, rate, low, high)": (
        {}, {"bins": 2, "length": 16, "rate": 8000, "low": np.float32(0), "high": np.float32(4000)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("expression", CASES)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_element_vector_acts_as_a_scalar(expression, shape):
    tensors, scalars = CASES[expression]
    expected = run_onnxruntime(*build_model(expression, tensors | scalars, 26))["y"]
    inputs = tensors | {name: np.reshape(value, shape) for name, value in scalars.items()}
    for constant_names in ((), scalars):
        actual = run_model(*build_model(expression, inputs, 26, constant_names), **ORIGIN)["y"]
        np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)
