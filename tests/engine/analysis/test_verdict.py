"""The verdict identifies the deviating part of an output at any magnitude, without false positives."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.analysis.accuracy.output_error import compare_output
from engine.analysis.accuracy.reference import Reference
from engine.analysis.verdict import run_with_verdict
from tests.support.models import ORIGIN, generate_normal, parse_model, run_onnxruntime, save_model

DETECTOR = """g (float[1,4,400] raw, float[1,6,400] logits) => (float[1,10,400] y) {
    boxes = Mul(raw, size)  scores = Sigmoid(logits)  y = Concat<axis=1>(boxes, scores) }"""


def compare_with_source(model, feeds, outputs):
    source = engine.compile(model, **ORIGIN).history[0].graph
    reference = Reference(source, [feeds[node.name] for node in source.inputs], lambda: None)
    return reference.compare(dict(enumerate(outputs)), {}, 0.01)


def build_detector(logit_offset):
    feeds = {
        "raw": abs(generate_normal(1, 4, 400)),
        "logits": generate_normal(1, 6, 400, seed=1) + np.float32(logit_offset),
    }
    return parse_model(DETECTOR, size=np.float32(320)), feeds


@pytest.fixture
def run_model(stagescope, tmp_path):
    def run(model, feeds, *arguments, command="run"):
        np.savez(tmp_path / "x.npz", **feeds)
        return stagescope(command, save_model(model, tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz", *arguments)

    return run


@pytest.mark.parametrize(("logit_offset", "factor"), [(0, 0), (0, 0.97), (-6, 0), (-6, 1.2), (-12, 0)])
def test_wrong_scores_are_reported_when_boxes_match(logit_offset, factor):
    model, feeds = build_detector(logit_offset)
    y = run_onnxruntime(model, feeds)["y"]
    y[:, 4:] *= factor
    (output,) = compare_with_source(model, feeds, [y]).outputs
    assert output.parts[0].error < 0.01 < output.error
    assert output.worst_part.name == "y[:, 4:10, :] (from scores)"


@pytest.mark.parametrize("logit_offset", [0, -6, -12, -25])
def test_correct_detector_matches_in_float16(logit_offset):
    model, feeds = build_detector(logit_offset)
    run = run_with_verdict(engine.compile(model), feeds)
    expected = run_onnxruntime(model, feeds)["y"]
    assert not run.deviates
    assert run.relative_error == pytest.approx(
        np.linalg.norm(run.outputs["y"] - expected) / np.linalg.norm(expected), 1e-2
    )


@pytest.mark.skipif("STAGESCOPE_DETECTORS" not in os.environ, reason="STAGESCOPE_DETECTORS is not set")
def test_trained_detector_deviates_only_with_zeroed_scores():
    compilation = engine.compile(Path(os.environ["STAGESCOPE_DETECTORS"]) / "yolov5_pruned_310/model.onnx")
    run = run_with_verdict(compilation)
    assert not run.deviates
    reference = Reference(compilation.history[0].graph, list(run.feeds.values()), lambda: None)
    for columns, name in ((slice(4, None), "4:25]"), (4, "4]")):
        detections = run.outputs["859"].copy()
        detections[..., columns] = 0
        (output,) = reference.compare({0: detections}, {}, 0.01).outputs
        assert output.parts[0].error < 0.01 < output.error
        assert f"{name} (from Sigmoid" in output.worst_part.name


def test_output_parts_are_tracked_through_layout_ops():
    model = parse_model(
        """g (float[5,2,40] a, float[5,1,40] b) => (float[42,15] y) { xy = Abs(a)  visible = Tanh(b)
            joined = Concat<axis=1>(xy, visible)  flat = Reshape(joined, shape)  rows = Transpose(flat)
            y = Pad(rows, pads, fill) }""",
        shape=[15, 40], pads=[0, 0, 2, 0], fill=np.float32(-1),
    )  # fmt: skip
    feeds = {"a": generate_normal(5, 2, 40), "b": generate_normal(5, 1, 40)}
    names = {
        part.name for part in compare_with_source(model, feeds, [run_onnxruntime(model, feeds)["y"]]).outputs[0].parts
    }
    assert {"y[0:40, 2:15:3] (from visible)", "y[40:42, :] (from padding)"} < names


@pytest.mark.parametrize("seed", range(20))
def test_small_magnitude_slice_is_detected_by_scale(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(5, 12, 3))
    axis = int(rng.integers(3))
    expected = rng.uniform(0.5, 1, shape).astype(np.float32) * 10.0 ** rng.integers(2, 5)
    index = (slice(None),) * axis + (slice(1, 3),)
    expected[index] = rng.uniform(0.1, 1, expected[index].shape) * 10.0 ** -rng.integers(3)
    actual = expected.astype(np.float16).astype(np.float32)
    assert compare_output("y", actual, expected).error < 0.001
    actual[index] *= 0.5
    part = compare_output("y", actual, expected).worst_part
    assert part.error > 0.05
    assert part.name == f"y[{', '.join('1:3' if other == axis else ':' for other in range(3))}]"


def test_mask_values_do_not_hide_errors():
    expected = np.where(generate_normal(8, 50, seed=1) > 0, np.float32(-1e9), generate_normal(8, 50))
    assert compare_output("y", np.where(expected < -1e8, expected, -expected), expected).error > 1
    assert compare_output("y", expected * np.float32(1.001), expected).error < 0.002


@pytest.mark.parametrize("seed", range(10))
def test_rounding_in_dead_or_canceling_channels_is_tolerated(seed):
    x = generate_normal(64, 200, seed=seed) + 2 * generate_normal(64, 1, seed=seed + 1)
    noisy = x + 1e-3 * generate_normal(64, 200, seed=seed + 2)
    for activate in (lambda v: np.maximum(v, 0), lambda v: v / (1 + np.exp(-3 * v)), lambda v: np.exp(v)):
        assert compare_output("y", activate(noisy), activate(x)).error < 0.01
    x[3] = 1e-8 * generate_normal(200)
    noisy[3] = 1e-3 * generate_normal(200, seed=1)
    assert compare_output("y", noisy, x).error < 0.01


@pytest.mark.parametrize("shape", [(2, 10), (8, 10), (32, 10), (4, 1000), (32, 1000)])
@pytest.mark.parametrize("variation", [0, 0.002, 0.05, 1])
def test_near_zero_logit_is_tolerated(shape, variation):
    rng = np.random.default_rng(0)
    for _ in range(150):
        expected, noise = (rng.normal(size=shape[1]) + variation * rng.normal(size=shape) for _ in range(2))
        assert compare_output("y", np.float32(expected + 2e-3 * noise), np.float32(expected)).error < 0.01


def test_score_column_is_compared_separately():
    expected = np.float32([[310.3, 220.1, 405.7, 480.2, 0.91], [120.6, 95.2, 210.9, 333.3, 0.84]])
    actual = expected.astype(np.float16).astype(np.float32)
    assert compare_output("y", actual, expected).error < 0.001
    actual[:, 4] = 0
    assert compare_output("y", actual, expected).worst_part.name == "y[:, 4]"


@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_token_id_error_is_mismatch_fraction(dtype, run_model):
    cast = "Cast<to=7>(next)" if dtype == "int64" else "Cast<to=1>(whole)"
    model = parse_model(
        f"""g (int64[500] ids) => ({dtype}[500] y) {{
            real = Cast<to=1>(ids)  next = Add(real, one)  whole = Cast<to=7>(next)  y = {cast} }}""",
        one=np.float32(1),
    )
    feeds = {"ids": np.random.default_rng(0).integers(0, 30000, 500)}
    mismatch_fraction = np.mean(engine.compile(model).load().run(feeds)["y"] != run_onnxruntime(model, feeds)["y"])
    result = run_model(model, feeds, "--json")
    assert mismatch_fraction > 0.7
    assert (result.status, result.json["relative_error"]) == (3, mismatch_fraction)
    assert f"Output y differs in {round(mismatch_fraction * 500)} of 500 elements" in result.json["verdict"]
    assert run_model(model, feeds, "--precision_mode=must_keep_origin_dtype").status == 0


def test_large_integers_and_booleans_are_compared_exactly():
    large = np.full(10, 2**62)
    assert compare_output("y", large + (np.arange(10) < 3), large).error == 0.3
    assert compare_output("y", np.arange(200) < 99, np.arange(200) < 100).error == 0.005
    assert compare_output("y", np.zeros(10000, bool), np.arange(10000) < 50).error > 0.01, "a sparse mask is lost"


def test_bytes_rounded_from_floats_may_differ_by_one(run_model):
    model = parse_model(
        "g (float[4000] x) => (uint8[4000] y) { s = Sigmoid(x)  m = Mul(s, top)  y = Cast<to=2>(m) }",
        top=np.float32(255),
    )
    feeds = {"x": generate_normal(4000)}
    expected = run_onnxruntime(model, feeds)["y"]
    assert np.mean(engine.compile(model).load().run(feeds)["y"] != expected) > 0.01
    assert run_model(model, feeds).status == 0
    expected[:400] -= 2
    assert compare_with_source(model, feeds, [expected]).error == pytest.approx(0.1)


@pytest.mark.parametrize("command", ["run", "accuracy", "execute"])
@pytest.mark.parametrize("flag", ["--soc_version=Ascend310P3", "--precision_mode=must_keep_origin_dtype"])
def test_nan_input_is_reported_and_fails_verdict(command, flag, run_model):
    model = parse_model("g (float[4,8] x) => (float[4,8] y) { y = Softmax(x) }")
    x = generate_normal(4, 8)
    x[:, 0] = np.nan
    result = run_model(model, {"x": x}, flag, "--json", command=command)
    assert result.status == 3
    assert "Input x has NaN in 4 of 32 values." in result.json["verdict"]
    assert "overflow" not in result.json["verdict"]
    assert result.json.get("first_bad_node") is None


def test_source_model_nan_is_attributed_to_node(run_model):
    model = parse_model("g (float[9] x) => (float[9] y) { a = Abs(x)  b = Neg(a)  root = Sqrt(b)  y = Tanh(root) }")
    result = run_model(model, {"x": generate_normal(9)}, "--soc_version=Ascend910B4", "--json", command="accuracy")
    assert (result.status, result.json["cause"]) == (3, "source")
    assert "first gives NaN in root (Sqrt)" in result.json["verdict"]


@pytest.mark.parametrize(("x", "status"), [([0, 1, 2], 0), ([0, 0, 0], 3)])
def test_matching_infinities_are_reported(x, status, run_model):
    model = parse_model("g (float[3] x) => (float[3] y) { y = Log(x) }")
    result = run_model(model, {"x": np.float32(x)}, "--precision_mode=must_keep_origin_dtype")
    assert result.status == status
    assert ("has 1 infinite value" if status == 0 else "is entirely infinite") in result.out


@pytest.mark.parametrize(("actual", "expected"), [(np.nan, 1), (np.inf, 1), (1, np.inf), (np.inf, -np.inf)])
def test_single_non_finite_mismatch_deviates(actual, expected):
    assert compare_output("y", np.float32([actual, 1]), np.float32([expected, 1])).worst_part.metric == "non_finite"


def test_accuracy_fixes_fault_in_small_magnitude_part(run_model, tmp_path):
    model = parse_model(
        """g (float[1,4,50] boxes, float[1,2,50] logits) => (float[1,6,50] y) {
            power = Exp(logits)  total = ReduceSum(power, axis)  scores = Div(power, total)
            y = Concat<axis=1>(boxes, scores) }""",
        axis=[1],
    )
    feeds = {"boxes": 400 * abs(generate_normal(1, 4, 50)), "logits": generate_normal(1, 2, 50) + 14}
    assert "Output y[:, 4:6, :] (from scores)" in run_model(model, feeds, command="execute").out
    result = run_model(model, feeds, "--fix", tmp_path / "keep.cfg", "--json", command="accuracy")
    assert (result.status, result.json["passed"], result.json["first_bad_node"]) == (0, False, "power")
    fixed = engine.compile(model, keep_dtype=tmp_path / "keep.cfg").load().run(feeds)["y"]
    np.testing.assert_allclose(fixed[:, 4:], run_onnxruntime(model, feeds)["y"][:, 4:], rtol=0.02)


def test_execute_applies_tolerance(stagescope):
    assert stagescope("execute", "residual_cnn", "--requests=2", "--tolerance=1e-6").status == 3


@pytest.mark.parametrize("flags", [[], ["--input_shape=x:-1"]])
def test_profile_includes_tasks_beyond_slot_limit(flags, run_model, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.emulator.session.MAX_SLOTS", 20)
    model = parse_model(
        """g (float[n] x) => (float[n] y) { y = Loop(count, "", x) <body = b (int64 i, bool go, float[n] v)
            => (bool more, float[n] r) { more = Identity(go)  [step] r = Softmax(v) }> }""",
        count=np.int64(50),
    )
    assert run_model(model, {"x": generate_normal(4)}, *flags, "--profile", tmp_path / "trace.json").status == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "kernel" and event["name"] == "step" for event in events) == 50
