"""Pools and convolutions with any geometry, including windows, pads and dilations far larger than the image."""

import tracemalloc

import numpy as np
import pytest

from engine import StagescopeError
from tests.support.models import ORIGIN, ORT_REFUSALS, generate_normal, run_onnxruntime
from tests.support.op_models import build_model, run_model

MAX_PEAK_BYTES = 64 << 20


def format_attributes(attributes):
    return ", ".join(f"{name}={np.asarray(value).tolist()}" for name, value in attributes.items())


def assert_matches_in_bounded_memory(model, feeds, expected):
    for options, tolerance in ((ORIGIN, 1e-5), ({}, 2e-2)):
        tracemalloc.start()
        try:
            outputs = run_model(model, feeds, **options)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak_bytes < MAX_PEAK_BYTES
        np.testing.assert_allclose(outputs["y"], expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_random_pools_match_onnxruntime(op_type):
    rng, compared_count = np.random.default_rng(0), 0
    for _ in range(60):
        rank = int(rng.integers(1, 4))
        kernel = rng.choice([1, 2, 3, 9], rank)
        attributes = {
            "kernel_shape": kernel, "strides": rng.choice([1, 2, 3, 10], rank), "ceil_mode": rng.integers(2),
            "pads": rng.integers(0, np.tile(kernel, 2)), "dilations": rng.choice([1, 1, 2, 7], rank),
        }  # fmt: skip
        if op_type != "LpPool":
            attributes["storage_order" if op_type == "MaxPool" else "count_include_pad"] = rng.integers(2)
        x = rng.integers(-3, 4, (2, 2, *rng.integers(2, 8, rank))).astype(np.float32)  # many ties
        output_names = ("y", "indices") if op_type == "MaxPool" else ("y",)
        expression = f"{op_type}<{format_attributes(attributes)}>(x)"
        model, feeds = build_model(expression, {"x": x}, 22, output_names=output_names)
        try:
            expected = run_onnxruntime(model, feeds)
        except ORT_REFUSALS:
            with pytest.raises(StagescopeError, match="does not fit"):
                run_model(model, feeds, **ORIGIN)
            continue
        actual = run_model(model, feeds, **ORIGIN)
        np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5, strict=True, err_msg=expression)
        if op_type == "MaxPool":
            has_maximum = expected["y"] > -4  # a window of only padding has no index
            np.testing.assert_array_equal(actual["indices"][has_maximum], expected["indices"][has_maximum], expression)
        compared_count += 1
    assert compared_count > 30


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1",
        "kernel_shape=[1280, 1280], strides=[1280, 1280]",
        'kernel_shape=[1001, 1001], auto_pad="SAME_UPPER", strides=[4, 4]',
        "kernel_shape=[1000, 1000], strides=[999, 999], pads=[995, 995, 999, 999]",
        "kernel_shape=[2, 2], dilations=[100000, 100000], strides=[200000, 200000], ceil_mode=1",
    ],
)
def test_pool_memory_does_not_grow_with_the_window(op_type, attributes):
    model, feeds = build_model(f"{op_type}<{attributes}>(x)", {"x": generate_normal(1, 32, 7, 7)}, 22)
    assert_matches_in_bounded_memory(model, feeds, run_onnxruntime(model, feeds)["y"])


def test_pool_time_does_not_grow_with_the_window():
    size, x = 10**9, generate_normal(1, 2, 5)
    attributes = {"kernel_shape": [size], "strides": [size], "pads": [size - 2, size - 1]}
    model, feeds = build_model(f"MaxPool<{format_attributes(attributes)}>(x)", {"x": x})
    assert_matches_in_bounded_memory(model, feeds, np.stack([x[..., :2].max(-1), x[..., 2:].max(-1)], -1))


def test_lrn_window_may_exceed_the_channels():
    model, feeds = build_model("LRN<size=100001, alpha=5000.0>(x)", {"x": generate_normal(1, 3, 32, 32)})
    squares = np.square(feeds["x"]).sum(1, keepdims=True)
    assert_matches_in_bounded_memory(model, feeds, feeds["x"] / (1 + 5000 / 100001 * squares) ** 0.75)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_random_convolutions_match_onnxruntime(op_type):
    rng, compared_count = np.random.default_rng(0), 0
    for seed in range(60):
        rank, group = int(rng.integers(1, 4)), int(rng.integers(1, 3))
        attributes = {
            "strides": rng.choice([1, 2, 5], rank), "dilations": rng.choice([1, 2, 4], rank),
            "pads": rng.choice([0, 1, 6], 2 * rank), "group": group,
        }  # fmt: skip
        x, w = (
            generate_normal(2, 4, *rng.integers(1, 8, rank), seed=seed),
            generate_normal(4, 4 // group, *rng.choice([1, 2, 5], rank)),
        )
        expression = f"{op_type}<{format_attributes(attributes)}>(x, w, bias)"
        model, feeds = build_model(expression, {"x": x, "w": w, "bias": generate_normal(4)}, 22, ["w", "bias"])
        try:
            expected = run_onnxruntime(model, feeds)["y"]
        except ORT_REFUSALS:
            continue  # the output size is not positive
        actual = run_model(model, feeds, soc_version="Ascend910B4", **ORIGIN)["y"]
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True, err_msg=expression)
        compared_count += 1
    assert compared_count > 25


@pytest.mark.parametrize(
    ("expression", "kernel_size"),
    [
        ("Conv<dilations=[5000, 5000], pads=[5000, 5000, 5000, 5000]>(x, w)", 3),
        ("Conv<strides=[5000, 5000], pads=[5000, 5000, 5000, 5000]>(x, w)", 3),
        ("Conv<pads=[100, 100, 100, 100]>(x, w)", 201),
        ("ConvTranspose<dilations=[5000, 5000], pads=[5000, 5000, 5000, 5000]>(x, w)", 3),
        ("ConvTranspose<strides=[2000, 2000], pads=[6000, 6000, 6000, 6000]>(x, w)", 3),
    ],
)
def test_convolution_memory_does_not_grow_with_the_padding(expression, kernel_size):
    inputs = {"x": generate_normal(1, 1, 7, 7), "w": generate_normal(1, 1, kernel_size, kernel_size)}
    model, feeds = build_model(expression, inputs, 22, ["w"])
    assert_matches_in_bounded_memory(model, feeds, run_onnxruntime(model, feeds)["y"])
