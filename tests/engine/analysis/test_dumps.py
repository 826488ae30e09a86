"""Tensor dumps configured by `acl.json`, and exception dumps."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support.accuracy_models import build_faulty_model, build_named_model
from tests.support.models import generate_normal, run_onnxruntime, save_model


@pytest.fixture
def run_dump(stagescope, tmp_path):
    def run_command(entry=None, model="residual_cnn", *arguments, **settings):
        config = {"dump": {"dump_path": str(tmp_path / "out"), "dump_list": [entry or {}], **settings}}
        (tmp_path / "acl.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
        result = stagescope("run", model, "--acl_json", tmp_path / "acl.json", *arguments)
        return result.err if result.status == 2 else pd.read_csv(tmp_path / "out/index.csv")

    return run_command


@pytest.fixture
def overflow_model_arguments(tmp_path):
    np.savez(tmp_path / "x.npz", x=generate_normal(16, 64))
    return save_model(build_faulty_model("overflow"), tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz"


def test_dump_selects_layer_inside_fused_kernel(run_dump, overflow_model_arguments, tmp_path):
    index = run_dump({"layer": ["big"]}, *overflow_model_arguments, dump_mode="all")
    model = build_faulty_model("overflow")
    model.graph.output.add(name="big")
    (file,) = index[index.node == "big"].file
    np.testing.assert_allclose(
        np.load(tmp_path / "out" / file), run_onnxruntime(model, {"x": generate_normal(16, 64)})["big"], atol=2
    )
    assert set(index.side) == {"input", "output"}
    assert index.node.nunique() == 2


def test_statistics_dump_applies_range_and_blacklist(run_dump, overflow_model_arguments, tmp_path):
    entry = {"opname_range": [{"begin": "a", "end": "u"}], "optype_blacklist": [{"name": "TransData"}]}
    index = run_dump(entry, *overflow_model_arguments, dump_data="stats")
    assert [index.node.iloc[0][0], index.node.iloc[-1][0]] == ["a", "u"]
    assert "TransData" not in set(index.type)
    assert (index["min"] <= index["max"]).all()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["index.csv"]


def test_watcher_dump_records_overwrites(run_dump, tmp_path):
    index = run_dump({"watcher_nodes": ["trans_Cast_0"]})
    values = [np.load(tmp_path / "out" / file).tobytes() for file in index.file]
    assert index.node[0] == "trans_Cast_0_To_trans_Cast_0"
    assert values[0] == values[1] != values[-1]


def test_debug_dump_selects_overflowing_kernel(run_dump, overflow_model_arguments):
    index = run_dump({}, *overflow_model_arguments, dump_debug="on")
    (name,) = set(index.node)
    assert "square" in name or "Mul" in name


def test_unselected_step_is_not_dumped(run_dump):
    assert run_dump(dump_step="1|5-7").empty


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ({"layer": ["nowhere"]}, {}, "nowhere"),
        ({"layer": "conv"}, {}, "layer must be a list"),
        ({"layers": []}, {}, "Did you mean layer"),
        ({}, {"dump_mode": "both"}, "dump_mode cannot be"),
        ({}, {"dump_step": "1,2"}, "0|5|10-20"),
        ({}, {"dump_list": 3}, "must look like"),
    ],
)
def test_invalid_dump_config_is_rejected(entry, settings, message, run_dump):
    assert message in run_dump(entry, **settings)


def test_failed_task_dumps_its_inputs(stagescope, tmp_path):
    model = build_named_model("g (int64[3] ids) => (float[3,64] rows) { rows = Gather(w, ids) }")
    np.savez(tmp_path / "x.npz", ids=[1, 99, 2])
    result = stagescope(
        "run", save_model(model, tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz", "--dump", tmp_path / "d"
    )
    assert result.status == 2
    assert "rows failed: index 99" in result.err
    exception_info = json.loads((tmp_path / "d/exception.json").read_text())
    assert (exception_info["source_nodes"], len(exception_info["arguments"])) == (["rows"], 3)
    assert np.load(next((tmp_path / "d").glob("*exception*input1.npy"))).tolist() == [1, 99, 2]


def test_each_step_uses_different_inputs(run_dump, tmp_path):
    index = run_dump({"layer": ["trans_Cast_0"]}, "residual_cnn", "--steps", 5, dump_step="1|3-7")
    assert list(index.step) == [1, 3, 4]
    assert len({np.load(tmp_path / "out" / file).tobytes() for file in index.file}) == 3


def test_dump_supports_data_dependent_shape(run_dump, tmp_path):
    model = build_named_model("g (float[6] x) => (int64[1,?] y) { r = Relu(x) y = NonZero(r) }")
    np.savez(tmp_path / "x.npz", x=np.float32([1, -1, 2, 0, 3, -4]))
    index = run_dump(
        {"layer": ["y"]}, save_model(model, tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz", dump_mode="all"
    )
    assert [np.load(tmp_path / "out" / file).tolist() for file in index.file] == [[1, 0, 2, 0, 3, 0], [[0, 2, 4]]]
