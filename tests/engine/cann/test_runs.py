"""Profiles and tensor dumps."""

import numpy as np
import pandas as pd
import pytest

from engine.analysis.performance.op_times import SourceNames
from engine.cann import open_files
from engine.ir.graph import Graph, Node
from tests.support.accuracy_models import build_faulty_model
from tests.support.cann_files import get_cann_path
from tests.support.models import generate_normal, run_onnxruntime, save_model
from tests.support.tensor_dump_files import write_dump_file

MLP_PROFILE_DIRECTORY = "msprof/mlp-2026"


def test_profile_formats_of_one_run_agree():
    parts = open_files(get_cann_path(MLP_PROFILE_DIRECTORY)).parts
    traces = [open_files(get_cann_path(MLP_PROFILE_DIRECTORY), part.label).finish().trace for part in parts]
    first, *others = ([slot[1:] for slot in trace.slots if slot.task.kind == "kernel"] for trace in traces)
    assert (len(first), parts[0].label[:10], traces[0].basis) == (35, "op_summary", "measured")
    assert first[1][0] == pytest.approx(176.3, abs=1e-6)  # float64 lacks this precision at epoch timestamps
    for other in others:
        np.testing.assert_allclose(other, first, atol=0.002)


def test_pipe_ratios_and_advice(stagescope):
    path = get_cann_path("msprof/as-strided/op_summary.csv")
    report = stagescope("inspect", path, "--json").json
    table = pd.read_csv(path)
    assert report["pipes"]["loads"] == pytest.approx(
        np.average(table.aiv_mte2_ratio, weights=table["Task Duration(us)"]), abs=1e-4
    )
    assert "bound by moving data" in report["advice"][1]
    assert (
        "the device is idle" in stagescope("inspect", get_cann_path(MLP_PROFILE_DIRECTORY), "--json").json["advice"][0]
    )


def test_sliced_spreadsheet_csv_is_read(stagescope, tmp_path):
    table = pd.read_csv(get_cann_path("msprof/as-strided/op_summary.csv"))
    directory = tmp_path / "PROF_1" / "mindstudio_profiler_output"
    directory.mkdir(parents=True)
    for index, rows in enumerate((table[:7], table[7:])):
        text = rows.rename(columns=str.lower).to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
        (directory / f"op_summary_slice_{index}_2026.csv").write_text(f"My run\r\n\r\n{text}", encoding="utf-8-sig")
    report = stagescope("inspect", directory.parent, "--json").json
    assert (report["rows"], report["total_us"]) == (20, pytest.approx(258.487))


@pytest.mark.parametrize("file", ["ops.csv", "trace.json"])
def test_profile_round_trip(file, stagescope, tmp_path):
    stagescope("run", "branchy_net", "--profile", tmp_path / file)
    assert stagescope("inspect", tmp_path / file, "--json").json["times"] == "modelled"
    times = stagescope("diff", "branchy_net", tmp_path / file, "--json").json["times"]
    assert len(times) > 20
    assert max(abs(row["change_us"]) for row in times) < 0.01


def test_fused_kernel_names_resolve_to_source_nodes():
    names = SourceNames(
        Graph.from_nodes(
            "g", [Node(index, name, "Relu") for index, name in enumerate(["a/conv1", "a/conv12", "a/relu"])]
        )
    )
    assert names.find_first_node("a/conv12a/relu").name == "a/conv12"
    assert names.find_last_node("a_conv1a_relu").name == "a/relu"
    assert names.find_first_node("a/conv13") is names.find_last_node("my_a/relu") is None


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_nc1hwc0_tensor_is_decoded(order, stagescope, tmp_path):
    image = generate_normal(2, 20, 3, 5).astype(np.float16)
    stored = np.pad(image, [(0, 0), (0, 12), (0, 0), (0, 0)]).reshape(2, 2, 16, 3, 5).transpose(0, 1, 3, 4, 2)
    value = image.transpose(["NCHW".index(axis) for axis in order])
    path = write_dump_file(tmp_path, "r", stored, 3, value.shape, int(order == "NHWC"))
    np.testing.assert_array_equal(open_files(path).finish().tensor_dump.load_value(1), value)
    tensors = stagescope("inspect", path, "--json").json["tensors"]
    assert [(tensor["dtype"], tensor["format"], tensor["shape"]) for tensor in tensors] == [
        ("int32", "ND", [3]),
        ("float16", "NC1HWC0", [2, 2, 3, 5, 16]),
    ]
    path.write_bytes(path.read_bytes()[:-100])
    assert "is truncated" in stagescope("inspect", path).err


@pytest.mark.parametrize("model", ["residual_cnn", "transformer_block"])
def test_cann_and_npy_dumps_are_equal(model, stagescope, tmp_path):
    for dump_format in ("npy", "cann"):
        stagescope("run", model, "--dump", tmp_path / dump_format, "--dump_format", dump_format)
    index = pd.read_csv(tmp_path / "npy/index.csv")
    dumps = open_files(tmp_path / "cann").finish()
    values = {(tensor.op_name, tensor.slot): tensor.read_value() for tensor in dumps.tensor_dump.tensors}
    for row in index.itertuples():
        np.testing.assert_array_equal(values[row.node, row.slot], np.load(tmp_path / "npy" / row.file))
    report = stagescope("accuracy", model, "--device_dump", tmp_path / "cann", "--json").json
    assert 0 < report["relative_error"] < 0.01
    assert {row["from_emulation"] for row in report["nodes"]} == {0}
    assert stagescope("diff", tmp_path / "cann", tmp_path / "cann", "--json").json["identical"]


def test_device_dump_identifies_first_bad_node(stagescope, tmp_path):
    model = build_faulty_model("overflow")
    inputs = {"x": generate_normal(16, 64) / 1000}
    path = save_model(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **inputs)
    for name in ("a", "big"):
        model.graph.output.add(name=name)
    expected = run_onnxruntime(model, inputs)
    directory = tmp_path / "dump"
    directory.mkdir()
    for name, factor in (("a", 1), ("big", -1)):
        write_dump_file(directory, name, (expected[name] * factor).astype(np.float16), 2, expected[name].shape, 2)
    assert "lacks the input x" in stagescope("accuracy", path, "--device_dump", directory).err
    result = stagescope("accuracy", path, "--device_dump", directory, "--inputs", tmp_path / "x.npz", "--json")
    assert (result.status, result.json["first_bad_node"]) == (3, "big")
    assert [round(row["from_emulation"]) for row in result.json["nodes"]] == [0, 2]
    assert "Was it dumped from this model?" in stagescope("accuracy", "residual_cnn", "--device_dump", directory).err
