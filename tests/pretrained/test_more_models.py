"""Further architectures against onnxruntime. `benchmarks/export_more_models.py` writes them."""

import shutil

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from tests.support.models import CHIPS, ORIGIN, compute_max_error, run_onnxruntime
from tests.support.pretrained_models import compile_for_feeds, compute_all_tensors, load_pretrained


@pytest.mark.parametrize("name", ["detr", "whisper", "wav2vec2", "dinov2", "t5", "mpnet", "piper"])
def test_origin_precision_and_default_verdict(name):
    path, feeds = load_pretrained(f"more/{name}")
    expected = run_onnxruntime(path, feeds)
    for chip in CHIPS:
        assert (
            compute_max_error(compile_for_feeds(path, feeds, soc_version=chip, **ORIGIN).load().run(feeds), expected)
            < 2e-4
        )
    run = run_with_verdict(compile_for_feeds(path, feeds), feeds)
    assert run.relative_error == pytest.approx(compute_max_error(run.outputs, expected), rel=0.01)
    assert bool(run.overflows) == (name == "t5")


def generate_tokens(step, feeds, count):
    tokens = []
    while len(tokens) < count:
        outputs = step(feeds)
        tokens.append(int(outputs["logits"][0, -1].argmax()))
        length = feeds["attention_mask"].shape[1]
        feeds = {
            "input_ids": np.int64([tokens[-1:]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.int64([[length]]),
            **{name.replace("present", "past"): value for name, value in outputs.items() if name != "logits"},
        }
    return tokens


def test_decoder_with_kv_cache_matches_tokens():
    path, feeds = load_pretrained("more/decoder")
    shapes = {name: (1, -1) if x.ndim == 2 else (*x.shape[:2], -1, x.shape[3]) for name, x in feeds.items()}
    tokens = generate_tokens(engine.compile(path, input_shape=shapes, **ORIGIN).load().run, feeds, 20)
    assert tokens == generate_tokens(lambda inputs: run_onnxruntime(path, inputs), feeds, 20)
    assert len(set(tokens)) > 8


def test_kokoro_runs_with_its_data_dependent_shapes():
    """It takes the phase of rounding noise, so onnxruntime's own waveform changes wholly with the last digit of an
    input. So its spectrum is compared, and then the waveform that follows from onnxruntime's spectrum.
    """
    path, feeds = load_pretrained("more/kokoro")
    loaded = engine.compile(path, input_shape="input_ids:1,-1", **ORIGIN).load()
    for speed, count in ((1, 14), (1.4, 9)):
        inputs = {**feeds, "input_ids": feeds["input_ids"][:, :count], "speed": np.float32([speed])}
        (actual,), (expected,) = loaded.run(inputs).values(), run_onnxruntime(path, inputs).values()
        assert actual.shape == expected.shape and np.isfinite(actual).all()
    model, values = compute_all_tensors(path, feeds)
    spectrum = next(node.output[0] for node in model.graph.node if node.op_type == "STFT")
    for node in model.graph.node:
        node.input[:] = ["spectrum" if name == spectrum else name for name in node.input]
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", 1, values[spectrum].shape))
    kept = [info for info in model.graph.output if info.name in (spectrum, "waveform")]
    del model.graph.output[:]
    model.graph.output.extend(kept)
    inputs = {**feeds, "spectrum": values[spectrum]}
    actual = compile_for_feeds(model, inputs, **ORIGIN).load().run(inputs)
    assert compute_max_error(actual, {name: values[name] for name in actual}) < 2e-3


@pytest.mark.parametrize(
    ("name", "kind", "fused"),
    [
        ("minilm", "bert", "Attention"),
        ("bert_base", "bert", "SkipLayerNormalization"),
        ("distilgpt2", "gpt2", "FastGelu"),
        ("vit_base", "vit", "SkipLayerNormalization"),
        ("smollm2", "gpt2", "SkipSimplifiedLayerNormalization"),
    ],
)
def test_transformer_optimizer_output_matches(tmp_path, name, kind, fused):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer", exc_type=ImportError)
    source, feeds = load_pretrained(name)
    optimizer.optimize_model(str(source), kind, opt_level=0).save_model_to_file(str(path := tmp_path / "m.onnx"))
    compilation = compile_for_feeds(path, feeds, **ORIGIN)
    assert any(node.op == f"com.microsoft::{fused}" for node in compilation.imported_graph)
    assert compute_max_error(compilation.load().run(feeds), run_onnxruntime(path, feeds)) < 1e-4
    shutil.rmtree(tmp_path)
