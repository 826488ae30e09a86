"""Files that a released version wrote still open and have their effect, and the stored formats keep their keys.

STAGESCOPE_SAVED names a directory of released files. The tests of the formats need no such directory.
"""

import csv
import dataclasses
import json
import os
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
from engine.io.saved_schema import RECORD_SCHEMAS, RecordSchema

SAVED_MODEL_NAMES = (
    "branchy_net", "camera_cnn", "candidate_filter", "fusion_gallery", "geared_cnn", "quantised_cnn", "refining_loop",
    "residual_cnn", "transformer_block", "upsampler", "vector_mix",
)  # fmt: skip
# The limit on the relative L2 error. A model that is not listed must be exact.
RELATIVE_TOLERANCES = {
    # BLAS sums in an order that depends on its thread count, which changes some float16 roundings (up to 2.6e-4).
    **dict.fromkeys(("camera_cnn", "fusion_gallery", "geared_cnn", "residual_cnn", "transformer_block"), 1e-3),
    "upsampler": 1e-3,  # likewise, and later kernel fixes add 7e-8
    "vector_mix": 1e-4,  # later kernel fixes give 8e-6
}
SAVED_MODEL_SUFFIXES = (".stagescope", ".inputs.npz", ".expected.npz")
OTHER_FILE_NAMES = (
    "calibration.json", "tuning_bank.json", "trace.json", "my_chip.toml", "keep_dtype.cfg", "custom_ops.py",
    "custom_rules.py",
)  # fmt: skip
VERSION_1_FIELDS = {
    "Saved": "flags files sample_shapes notes plugin_ops stages plan",
    "Stage": "name graph events seconds checkpoint",
    "Graph": "name nodes",
    "Node": "id name op inputs outputs attrs scope wants engine after subgraphs marks",
    "Port": "node output",
    "TensorDesc": "dtype origin_dtype origin_shape origin_format storage_shape storage_format groups",
    "Event": "kind rule reason nodes steps merged spawned place is_copy",
    "Swap": "before after",
    "Rewire": "node slot old new",
    "Plan": (
        "is_dynamic bodies kernels streams logical user_labels custom_streams signal syncs attached cleared_first "
        "traffic cache_tasks unlaunched buffers sizes scratch overwrites lower_bound fixed_bytes fixed_ranges "
        "const_bytes external shortfall hazards tasks inputs outputs"
    ),
    "Buffer": "tensor space offset size first last",
    "Operand": "space offset desc tensor part",
    "Part": "start rows pitch",
    "Sync": "event sender receiver why is_redundant",
    "Task": ("stream kind node event reads writes targets copy action traffic workspace overwrites is_launched"),
    "Traffic": "weights others cached prefetched",
    "Tiling": "unit tile tiles block_dim cycles is_atomic extra_cores",
    "Hazard": "kind text tasks",
    "ExternalWeight": "tensor path size offset sha256",
}


@pytest.fixture
def released_directory():
    if not os.environ.get("STAGESCOPE_SAVED"):
        pytest.skip("STAGESCOPE_SAVED does not name a directory of released files")
    return Path(os.environ["STAGESCOPE_SAVED"])


def read_index(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("compilation.json"))


def expand_records(index, wire_name):
    """Return each `wire_name` record of `index` as a dict, with the items of a container in place of its reference."""
    records = []
    for kind, *items in index["objects"]:
        if kind == wire_name:
            values = [index["objects"][item[0]][1:] if isinstance(item, list) else item for item in items]
            records.append(dict(zip(index["fields"][kind], values, strict=True)))
    return records


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run_in_subprocess(*arguments):
    """Run a command with `--json` in its own process, because a plugin's declarations are global."""
    script = "import sys; from workbench.cli.main import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(engine.__file__).parents[1], check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_modelled_us(compilation):
    return compilation.report()["summary"]["modelled_us"]


def test_every_released_file_has_a_test(released_directory):
    saved_names = {name + suffix for name in SAVED_MODEL_NAMES for suffix in SAVED_MODEL_SUFFIXES}
    actual_names = {path.name for path in released_directory.iterdir() if path.name != "__pycache__"}
    assert actual_names == {*saved_names, *OTHER_FILE_NAMES}


@pytest.mark.parametrize("name", SAVED_MODEL_NAMES)
def test_saved_compilation_round_trip_preserves_records(released_directory, name, tmp_path):
    path = released_directory / f"{name}.stagescope"
    released_index = read_index(path)
    compilation = engine.compile(path)

    stages = expand_records(released_index, "Stage")
    assert [stage["name"] for stage in compilation.report()["stages"]] == [stage["name"] for stage in stages]
    for stage in stages:
        stored_events = [released_index["objects"][index] for (index,) in stage["events"]]
        expected = [(rule, reason) for _, _, rule, reason, *_ in stored_events]
        assert [(event.rule, event.reason) for event in compilation.history[stage["name"]].events] == expected

    saved_index = read_index(compilation.save(tmp_path / name))
    assert saved_index["stagescope_compilation"] == 1
    assert saved_index["fields"] == released_index["fields"]
    # A stage that was compiled again would have another duration.
    expected_seconds = [stage["seconds"] for stage in stages]
    assert [stage["seconds"] for stage in expand_records(saved_index, "Stage")] == expected_seconds
    saved_counts = Counter(kind for kind, *_ in saved_index["objects"])
    released_counts = Counter(kind for kind, *_ in released_index["objects"])
    assert saved_counts.keys() == released_counts.keys()
    for wire_name in VERSION_1_FIELDS:
        assert saved_counts[wire_name] == released_counts[wire_name], wire_name


@pytest.mark.parametrize("name", SAVED_MODEL_NAMES)
def test_saved_compilation_computes_the_released_outputs(released_directory, name):
    model = engine.compile(released_directory / f"{name}.stagescope").load()
    with np.load(released_directory / f"{name}.inputs.npz") as inputs:
        outputs = model.run(dict(inputs))
    with np.load(released_directory / f"{name}.expected.npz") as expected:
        assert outputs.keys() == set(expected)
        for output_name, value in outputs.items():
            expected_value = expected[output_name]
            assert (value.dtype, value.shape) == (expected_value.dtype, expected_value.shape)
            error = np.linalg.norm(value.astype(np.float64) - expected_value)
            assert error <= RELATIVE_TOLERANCES.get(name, 0) * np.linalg.norm(expected_value.astype(np.float64))


def test_calibration_changes_the_modelled_time(released_directory):
    baseline = engine.compile("residual_cnn", soc_version="Ascend910B4")
    calibrated = baseline.variant(calibration=released_directory / "calibration.json")
    assert get_modelled_us(calibrated) != get_modelled_us(baseline)


def test_tuning_bank_reduces_the_modelled_time(released_directory):
    baseline = engine.compile("decoder_block", soc_version="Ascend910B4")
    tuned = baseline.variant(tuning_bank=released_directory / "tuning_bank.json")
    assert get_modelled_us(tuned) < get_modelled_us(baseline)


def test_trace_opens_as_a_profile(released_directory, stagescope):
    path = released_directory / "trace.json"
    durations_us = [event["dur"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    summary = stagescope("inspect", path, "--json").json
    assert (summary["kind"], summary["rows"]) == ("profile", len(durations_us))
    assert summary["total_us"] == pytest.approx(sum(durations_us))


def test_chip_file_changes_the_stream_count(released_directory):
    baseline = engine.compile("branchy_net")
    report = baseline.variant(soc_version=released_directory / "my_chip.toml").report()
    assert report["soc_version"] == "my_chip"
    assert (baseline.report()["summary"]["stream_num"], report["summary"]["stream_num"]) == (2, 1)


def test_keep_dtype_file_adds_casts(released_directory):
    baseline = engine.compile("transformer_block")
    variant = baseline.variant(keep_dtype=released_directory / "keep_dtype.cfg")
    assert variant.report()["op_types"]["Cast"] > baseline.report()["op_types"]["Cast"]


def test_op_plugin_runs(released_directory, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "acme": 1]>
        g (float[4] a, float[4] b) => (float[n] values, int64 count) {
            blended = acme.Blend<alpha=0.25>(a, b)
            values, count = acme.Positives(blended)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", a=np.float32([4, -4, 8, 0]), b=np.float32([4, 0, 0, -4]))
    run_in_subprocess(
        "run", tmp_path / "model.onnx", "--plugin", released_directory / "custom_ops.py",
        "--inputs", tmp_path / "inputs.npz", "--outputs", tmp_path / "outputs.npz",
    )  # fmt: skip
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert (outputs["values"].tolist(), outputs["count"].tolist()) == ([4, 2], 2)


def test_rule_plugin_is_applied(released_directory):
    report = run_in_subprocess("compile", "decoder_block", "--plugin", released_directory / "custom_rules.py")
    assert {"name": "FoldScaleIntoMatMul", "matched": 1, "applied": 1, "refused": 0} in report["rules"]


def test_saved_compilation_has_the_version_1_wire_names(tmp_path):
    expected = {wire_name: fields.split() for wire_name, fields in VERSION_1_FIELDS.items()}
    assert {schema.wire_name: list(schema.attribute_names) for schema in RECORD_SCHEMAS} == expected
    index = read_index(engine.compile("refining_loop").save(tmp_path / "model"))
    assert list(index) == ["stagescope_compilation", "fields", "objects"]
    assert (index["stagescope_compilation"], index["fields"]) == (1, expected)


def test_schema_that_lacks_a_field_raises():
    record_class = dataclasses.make_dataclass("Interval", ["start", "end"])
    with pytest.raises(TypeError, match=r"expected the fields of Interval, which are \['start', 'end'\]"):
        RecordSchema("Interval", record_class, {"first": "start"})


def test_dump_index_columns(stagescope, tmp_path):
    assert stagescope("run", "residual_cnn", "--dump", tmp_path / "dump").status == 0
    rows = read_csv(tmp_path / "dump" / "index.csv")
    assert list(rows[0]) == [
        "file", "node", "side", "slot", "type", "dtype", "shape", "storage_format", "min", "max", "mean", "non_finite",
        "step", "source_output", "version",
    ]  # fmt: skip
    assert {row["version"] for row in rows} == {"1"}


def test_trace_keys(stagescope, tmp_path):
    assert stagescope("run", "residual_cnn", "--profile", tmp_path / "trace.json").status == 0
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert list(trace) == ["traceEvents", "otherData"]
    assert trace["otherData"] == {"times": "modelled", "version": 1}
    assert {(event["ph"], " ".join(event), " ".join(event["args"])) for event in trace["traceEvents"]} == {
        ("M", "ph name args pid", "name"),
        ("M", "ph name tid args pid", "name"),
        ("X", "ph name cat tid ts dur args pid", "type engine"),
    }


def test_op_summary_columns(stagescope, tmp_path):
    assert stagescope("run", "residual_cnn", "--profile", tmp_path / "op_summary.csv").status == 0
    rows = read_csv(tmp_path / "op_summary.csv")
    assert list(rows[0]) == [
        "Model Name", "Task ID", "Stream ID", "Op Name", "OP Type", "Task Type", "Task Start Time(us)",
        "Task Duration(us)", "Task Wait Time(us)", "Block Dim", "Input Shapes", "Input Data Types", "Input Formats",
        "Output Shapes", "Output Data Types", "Output Formats", "Times",
    ]  # fmt: skip
    assert {row["Times"] for row in rows} == {"modelled"}
