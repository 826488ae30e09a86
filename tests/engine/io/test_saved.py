"""Saved compilations are self-contained and load without recompiling."""

import zipfile

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.examples import EXAMPLES
from engine.io import saved_compilation as saved_format
from tests.support.cli_assertions import assert_refused
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import compute_max_error, generate_normal, run_onnxruntime
from tests.support.paths import DATA_DIRECTORY


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "rank" not in name])
def test_example_round_trip(name, tmp_path, monkeypatch):
    compilation = engine.compile(name, output=tmp_path / "m")
    monkeypatch.setattr(engine.compiler.pass_manager, "_run_step", None)
    restored = engine.compile(tmp_path / "m.stagescope")
    inputs = generate_inputs(compilation.history["prepare"].graph)
    assert restored.report() == compilation.report()
    assert [[event.reason for event in stage.events] for stage in restored.history] == [
        [event.reason for event in stage.events] for stage in compilation.history
    ]
    assert_events_explain_every_stage(restored.history)
    np.testing.assert_equal(restored.load().check(inputs), compilation.load().run(inputs))


def test_saved_compilation_is_self_contained(stagescope, tmp_path):
    model_path = tmp_path / "m.onnx"
    keep_dtype_path = tmp_path / "keep.cfg"
    saved_path = tmp_path / "sent.bin"
    onnx.save(EXAMPLES["residual_cnn"].build(), model_path)
    keep_dtype_path.write_text("/stem/Relu")
    expected_report = stagescope("run", model_path, "--keep_dtype", keep_dtype_path, "--json").json
    expected_variant_report = stagescope(
        "run", model_path, "--keep_dtype", keep_dtype_path, "--soc_version=Ascend910A", "--json"
    ).json
    stagescope("compile", model_path, "--keep_dtype", keep_dtype_path, "--output", tmp_path / "m")
    for path in (model_path, keep_dtype_path):
        path.unlink()
    (tmp_path / "m.stagescope").rename(saved_path)
    assert stagescope("run", saved_path, "--json").json == expected_report
    assert stagescope("run", saved_path, "--soc_version=Ascend910A", "--json").json == expected_variant_report
    assert stagescope("diff", saved_path, "residual_cnn", "--json").json["identical"]


def test_corrupted_file_reports_one_error(stagescope, tmp_path):
    path = engine.compile("residual_cnn").save(tmp_path / "m")
    original_bytes = path.read_bytes()
    rng = np.random.default_rng(0)
    for content in (
        b"",
        original_bytes[:100],
        original_bytes[:-40],
        original_bytes[:-2000] + bytes(500) + original_bytes[-1500:],
    ):
        path.write_bytes(content)
        assert_refused(stagescope("run", path), "m.stagescope is damaged")
    path.write_bytes(original_bytes)
    expected_report = stagescope("run", path, "--json").json
    assert expected_report
    for offset in rng.integers(len(original_bytes), size=12):
        corrupted_bytes = bytearray(original_bytes)
        corrupted_bytes[offset] ^= 0x55
        path.write_bytes(corrupted_bytes)
        result = stagescope("run", path, "--json")
        assert result.json == expected_report or (result.status, result.err.count("\n")) == (2, 1)


def test_unknown_record_type_or_version_is_rejected(stagescope, tmp_path):
    for index_text, expected_message in (
        ('1, "fields": {}, "objects": [["eval", "1"]]', "damaged"),
        ("99", "needs a newer stagescope"),
    ):
        with zipfile.ZipFile(tmp_path / "m.stagescope", "w") as archive:
            archive.writestr("weights.bin", b"")
            archive.writestr("compilation.json", f'{{"stagescope_compilation": {index_text}}}')
        assert_refused(stagescope("compile", tmp_path / "m.stagescope"), expected_message)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    compilation = engine.compile("residual_cnn")
    path = compilation.save(tmp_path / "m")
    original_bytes = path.read_bytes()

    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saved_format.json, "dumps", raise_disk_full)
    with pytest.raises(engine.StagescopeError, match="No space left"):
        compilation.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], original_bytes)


@pytest.mark.parametrize("name", ["refining_loop", "candidate_filter"])
def test_version_1_file_opens(name):
    restored = engine.compile(DATA_DIRECTORY / f"{name}.v1.stagescope")
    inputs = {
        "steps": np.array(3),
        "x": generate_normal(16, 64),
        "candidates": generate_normal(9, 32),
        "query": generate_normal(1, 32),
    }
    inputs = {node.name: inputs[node.name] for node in restored.graph.inputs}
    assert [stage.name for stage in restored.history] == [step.name for step in restored.result.pipeline]
    assert compute_max_error(restored.load().check(inputs), run_onnxruntime(EXAMPLES[name].build(), inputs)) < 0.003


def test_saved_compilation_keeps_later_tuning_results(tmp_path):
    options = {"build_mode": "tuning", "tuning_bank": tmp_path / "bank.json", "aicore_num": 4}
    engine.compile("vector_mix", output=tmp_path / "saved", **options)
    engine.compile("quantised_cnn", **options)
    expected = (tmp_path / "bank.json").read_text()
    engine.compile(tmp_path / "saved.stagescope")
    assert (tmp_path / "bank.json").read_text() == expected
