"""The emulator runs on raw memory: a fault in the plan changes the outputs, and the checker reports it."""

from dataclasses import replace

import numpy as np
import pytest

import engine
from engine.errors import DeviceError, InputError
from engine.examples import EXAMPLES
from engine.ir.tensor import FLOAT16, FRACTAL_NZ, FRACTAL_Z, NC1HWC0, NCHW, TensorDesc
from engine.target.storage_formats import pack, to_blocked_desc, unpack
from tests.support.models import compute_max_error, generate_normal, parse_model, run_onnxruntime

FEEDS = {"image": generate_normal(1, 3, 48, 48)}


@pytest.fixture
def compilation():
    return engine.compile("branchy_net")


def compute_output_error(compilation):
    return compute_max_error(compilation.load().run(FEEDS), run_onnxruntime(EXAMPLES["branchy_net"].build(), FEEDS))


def mutate_pool_input(compilation, mutate):
    """Apply `mutate` to the input of the MaxPool kernel, which is NC1HWC0 with two channel blocks."""
    tasks = compilation.plan.tasks
    index = next(index for index, task in enumerate(tasks) if task.node.op == "MaxPool" and task.kind == "kernel")
    tasks[index] = replace(tasks[index], reads=(mutate(tasks[index].reads[0]),))


def test_unmodified_plan_matches_onnxruntime(compilation):
    assert compute_output_error(compilation) < 0.002
    np.testing.assert_equal(compilation.load().check(FEEDS), compilation.load().run(FEEDS))


def test_wrong_offset_changes_output_and_fails_check(compilation):
    mutate_pool_input(compilation, lambda operand: operand._replace(offset=operand.offset + 16))
    assert not compute_output_error(compilation) < 0.02
    with pytest.raises(DeviceError, match=r"MaxPool expects the result of .* at feature offset"):
        compilation.load().check(FEEDS)


def test_wrong_layout_changes_output_and_fails_check(compilation):
    mutate_pool_input(compilation, lambda operand: operand._replace(desc=operand.desc.with_origin_layout()))
    assert not compute_output_error(compilation) < 0.02
    with pytest.raises(DeviceError, match=r"as float16 NCHW .* but it was written as float16 NC1HWC0"):
        compilation.load().check(FEEDS)


@pytest.mark.parametrize("event", range(4))
def test_dropped_event_changes_output_and_fails_check(compilation, event):
    compilation.plan.tasks[:] = [task for task in compilation.plan.tasks if task.event != event]
    assert not compute_output_error(compilation.variant(drop_events=event)) < 0.02
    with pytest.raises(DeviceError, match="expects the result of"):
        compilation.load().check(FEEDS)


def test_wait_without_record_raises_device_error(compilation):
    compilation.plan.tasks[:] = [task for task in compilation.plan.tasks if task.kind != "event_record"]
    with pytest.raises(DeviceError, match="never recorded"):
        compilation.load().run(FEEDS)


@pytest.mark.parametrize(
    ("storage_format", "shape", "stored_shape", "get_storage_index"),
    [
        (NC1HWC0, (2, 19, 3, 2), (2, 2, 3, 2, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
        (
            FRACTAL_Z,
            (18, 19, 3, 2),
            (12, 2, 16, 16),
            lambda n, c, h, w: (c // 16 * 6 + h * 2 + w, n // 16, n % 16, c % 16),
        ),
        (FRACTAL_NZ, (2, 17, 35), (2, 3, 2, 16, 16), lambda b, m, k: (b, k // 16, m // 16, m % 16, k % 16)),
        (FRACTAL_Z, (19, 35), (2, 3, 16, 16), lambda k, n: (k // 16, n // 16, n % 16, k % 16)),
        ("NDC1HWC0", (2, 19, 4, 3, 2), (2, 4, 2, 3, 2, 16), lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)),
        (
            "FRACTAL_Z_3D",
            (18, 19, 4, 3, 2),
            (48, 2, 16, 16),
            lambda n, c, d, h, w: (((d * 2 + c // 16) * 3 + h) * 2 + w, n // 16, n % 16, c % 16),
        ),
        ("C1HWNCoC0", (19, 1, 3, 2), (2, 3, 2, 1, 16, 16), lambda c, n, h, w: (c // 16, h, w, n, c % 16, c % 16)),
    ],
)
def test_heavy_format_layouts_match_ge(storage_format, shape, stored_shape, get_storage_index):
    value = generate_normal(*shape).astype(FLOAT16)
    desc = to_blocked_desc(TensorDesc.from_origin(FLOAT16, shape, NCHW), storage_format)
    expected = np.zeros(stored_shape, FLOAT16)
    expected[get_storage_index(*np.indices(shape))] = value
    np.testing.assert_array_equal(pack(value, desc), expected, strict=True)
    np.testing.assert_array_equal(unpack(expected, desc), value)


def test_depthwise_filter_is_stored_on_tile_diagonal():
    value = generate_normal(32, 1, 3, 3).astype(FLOAT16)
    n, _, h, w = np.indices(value.shape)
    expected = np.zeros((18, 1, 16, 16), FLOAT16)
    expected[(n // 16 * 3 + h) * 3 + w, 0, n % 16, n % 16] = value
    desc = to_blocked_desc(TensorDesc.from_origin(FLOAT16, value.shape, NCHW), FRACTAL_Z, groups=32)
    np.testing.assert_array_equal(pack(value, desc), expected, strict=True)


@pytest.mark.parametrize(("chip", "expected"), [("Ascend310P3", 65504), ("Ascend910B4", np.inf)])
def test_float16_overflow_depends_on_chip(chip, expected):
    model = engine.compile(parse_model("g (float[2] x) => (float[2] y) { y = Mul(x, x) }"), soc_version=chip).load()
    assert model.run({"x": np.float32([3, 300])})["y"].tolist() == [9, expected]


def test_outputs_are_not_overwritten_by_next_run(compilation):
    model = compilation.load()
    first = model.run(FEEDS)["logits"]
    snapshot = first.copy()
    assert not np.array_equal(model.run({"image": -FEEDS["image"]})["logits"], snapshot)
    np.testing.assert_array_equal(first, snapshot)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"img": 0}, "image missing; img unknown"),
        ({"image": generate_normal(2, 3, 48, 48)}, r"compiled for \[1,3,48,48\]"),
    ],
)
def test_mismatched_inputs_are_rejected(compilation, feeds, message):
    with pytest.raises(InputError, match=message):
        compilation.load().run(feeds)
