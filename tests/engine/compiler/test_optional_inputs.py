"""An input with an initializer is optional: a fed value is used, and otherwise the default is."""

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import InputError
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model

MODEL = parse_model(
    """g (float[4] gain, float[n,4] x, float[4,4] w, int64[2] target, float[1] unused) => (float[?,?] y) {
    scale = Abs(gain) product = MatMul(x, w) scaled = Mul(product, scale) y = Reshape(scaled, target) }""",
    gain=generate_normal(4, seed=1), w=generate_normal(4, 4, seed=2), target=[-1, 2], unused=generate_normal(1),
)  # fmt: skip
REQUIRED_FEEDS = {"x": generate_normal(2, 4)}
OVERRIDES = {
    "gain": generate_normal(4, seed=3),
    "w": generate_normal(4, 4, seed=4),
    "target": np.array([1, -1]),
    "unused": generate_normal(1),
}


def test_optional_inputs_are_constant_folded():
    prepared = engine.compile(MODEL).history["prepare"].graph
    assert [node.name for node in prepared.inputs] == ["x"]
    assert "Abs" not in {node.op for node in prepared}


@pytest.mark.parametrize(
    "options",
    [
        {"input_shape": "x:2,4;gain:4;unused:1"},
        {"input_shape": "x:-1,4;gain:4;unused:1"},
        {"input_shape": "x:-1,4;gain:4;unused:1", "dynamic_batch_size": "2,3"},
    ],
)
def test_input_named_in_input_shape_stays_optional(options, tmp_path):
    compilation = engine.compile(MODEL, **options, **ORIGIN)
    for loaded in (compilation.load(), engine.compile(compilation.save(tmp_path / "model")).load()):
        for feeds in (
            REQUIRED_FEEDS,
            {**REQUIRED_FEEDS, "gain": OVERRIDES["gain"], "unused": OVERRIDES["unused"]},
            REQUIRED_FEEDS,
        ):
            assert compute_max_error(loaded.check(feeds), run_onnxruntime(MODEL, feeds)) < 1e-6
    np.testing.assert_array_equal(run_with_verdict(compilation).feeds["gain"], generate_normal(4, seed=1))


def test_onnx_backend_accepts_optional_inputs_by_name():
    prepared = engine.onnx_backend.prepare(MODEL)
    for feeds in (REQUIRED_FEEDS, {**REQUIRED_FEEDS, **OVERRIDES}, REQUIRED_FEEDS):
        assert compute_max_error({"y": prepared.run(feeds)[0]}, run_onnxruntime(MODEL, feeds)) < 1e-6


def test_stream_request_rejects_folded_input_with_hint():
    request = engine.runtime.submit(
        engine.compile(MODEL, input_shape="x:2,4").load(), {**REQUIRED_FEEDS, "gain": OVERRIDES["gain"]}
    )
    with pytest.raises(InputError, match=r'Input gain was compiled as a constant .* input_shape="gain:4"'):
        engine.runtime.synchronize([request])


@pytest.mark.parametrize("shape", ["x:2,4", "x:-1,4"])
def test_fed_value_overrides_folded_default(shape, tmp_path):
    compilation = engine.compile(MODEL, input_shape=shape, **ORIGIN)
    for source in (compilation, engine.compile(compilation.save(tmp_path / "model"))):
        loaded = source.load()
        for names in (["gain"], [], ["w"], ["target"], list(OVERRIDES)):
            feeds = REQUIRED_FEEDS | {name: OVERRIDES[name] for name in names}
            expected = run_onnxruntime(MODEL, feeds)
            assert compute_max_error(loaded.run(feeds), expected) < 1e-6
            assert compute_max_error(loaded.check(feeds), expected) < 1e-6
            run = run_with_verdict(source, feeds, compare_tensors=True)
            assert compute_max_error(run.outputs, expected) < 1e-6
            assert not run.deviates


def test_fed_value_with_wrong_shape_is_rejected():
    with pytest.raises(InputError, match=r"Input gain is \[3\], but the model was compiled for \[4\]"):
        engine.compile(MODEL, input_shape="x:2,4").load().run({**REQUIRED_FEEDS, "gain": generate_normal(3)})


@pytest.mark.parametrize("command", ["run", "execute"])
@pytest.mark.parametrize("names", [[], ["gain"], ["gain", "w"]])
def test_commands_read_optional_inputs_from_files(stagescope, tmp_path, command, names):
    feeds = REQUIRED_FEEDS | {name: OVERRIDES[name] for name in names}
    np.savez(tmp_path / "inputs.npz", **feeds)
    compiled_path = engine.compile(MODEL, input_shape="x:2,4").save(tmp_path / "model")
    for path in (save_model(MODEL, tmp_path / "model.onnx"), compiled_path):
        result = stagescope(command, path, "--inputs", tmp_path / "inputs.npz", "--outputs", tmp_path / "y.npz")
        assert result.status == 0, result.err
        assert compute_max_error(dict(np.load(tmp_path / "y.npz")), run_onnxruntime(MODEL, feeds)) < 0.002
