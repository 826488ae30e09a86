"""No command overwrites an input, or writes two outputs to one path."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
from tests.support.models import generate_normal, parse_model

SINGLE_OP = {
    "op": "Sqrt",
    "input_desc": [{"format": "ND", "shape": [64], "type": "float16"}],
    "output_desc": [{"format": "ND", "shape": [64], "type": "float16"}],
}
OVERWRITING_COMMANDS = [
    "run m.onnx --outputs m.onnx",
    "run m.onnx --outputs m.data",
    "run m.onnx --outputs symlink",
    "run m.onnx --profile hardlink",
    "run branches.onnx --outputs branches.data",
    "run m.onnx --inputs inputs --outputs inputs/x.npy",
    "run m.onnx --inputs x=inputs/x.npy --profile inputs/../inputs/x.npy",
    "run m.onnx --inputs inputs/0.x.crop.png --aipp_steps inputs",
    "run m.onnx --acl_json acl.json --profile acl.json",
    "run m.onnx --plugin plugin.py --outputs plugin.py",
    "run saved --outputs saved.stagescope",
    "run saved --outputs weight/m_weight_combined",
    "run saved.stagescope --profile weight/saved_meta.json",
    "run m.onnx --precompiled node=saved --outputs saved.stagescope",
    "run --singleop ops.json --plugin plugin.py --profile plugin.py",
    "run --singleop ops.json --profile ops.json",
    "compile m.onnx --output new --stream_graph m.data",
    "compile m.onnx --keep_dtype keep.cfg --stream_graph keep.cfg",
    "compile saved --soc_version Ascend910B4 --output saved",
    "compile saved --precision_mode must_keep_origin_dtype --output new",
    "accuracy m.onnx --fix m.data",
    "execute residual_cnn m.onnx --outputs m.data",
    "calibrate profile.csv --output profile.csv",
    "calibrate profile.csv --plugin plugin.py --output plugin.py",
]
COLLIDING_COMMANDS = [
    "run m.onnx --outputs new --profile ./new",
    "run m.onnx --outputs new --profile dangling",
    "run m.onnx --outputs new --profile new/trace.json",
    "run m.onnx --outputs new --dump new",
    "run m.onnx --dump new --profile new/index.csv",
    "run m.onnx --acl_json acl.json --profile dump/index.csv",
    "run residual_cnn --outputs m.data --profile hardlink",
    "run m.onnx --build_mode tuning --tuning_bank new --profile new",
    "compile m.onnx --output new --stream_graph new.stagescope",
    "compile m.onnx --output new --external_weight 1 --stream_graph weight/new_meta.json",
    "compile m.onnx --export_compile_stat 1 --stream_graph fusion_result.json",
    "accuracy m.onnx --cut new --fix new/culprit.onnx",
    "execute m.onnx --outputs new --profile new",
]


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse_model("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=generate_normal(64, 64))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    branches = parse_model("""g (bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] t) { t = Constant<value = float[2] {1, 2}>() },
        else_branch = b () => (float[2] e) { e = Constant<value = float[2] {3, 4}>() }> }""")
    tensor = branches.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2]), "t"))
    external_options = {"location": "branches.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(branches, "branches.onnx", save_as_external_data=True, **external_options)
    engine.compile("m.onnx", external_weight=2, output="saved")
    Path("symlink").symlink_to("m.data")
    Path("dangling").symlink_to("new")
    Path("hardlink").hardlink_to("m.data")
    Path("inputs").mkdir()
    np.save("inputs/x.npy", generate_normal(2, 64))
    Path("acl.json").write_text(json.dumps({"dump": {"dump_path": "dump", "dump_list": []}}))
    Path("ops.json").write_text(json.dumps([SINGLE_OP]))
    Path("keep.cfg").write_text("OpType::MatMul\n")
    for name in ("plugin.py", "profile.csv", "inputs/0.x.crop.png"):
        Path(name).write_text("# content\n")


def read_directory_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("command", [*OVERWRITING_COMMANDS, *COLLIDING_COMMANDS])
def test_command_is_rejected_before_it_writes(command, stagescope):
    expected_tree = read_directory_tree()
    result = stagescope(*command.split())
    expected_message = "would overwrite" if command in OVERWRITING_COMMANDS else "would write to the same path"
    assert expected_message in result.err
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert read_directory_tree() == expected_tree


def test_file_of_another_rank_is_not_overwritten(stagescope):
    for rank in range(4):
        if example := engine.examples.EXAMPLES.get(f"parallel_mlp_rank{rank}"):
            onnx.save(example.build(), f"rank{rank}.onnx")
    expected_tree = read_directory_tree()
    assert "would overwrite" in stagescope("execute", "rank0.onnx", "--outputs", "rank1.onnx").err
    assert read_directory_tree() == expected_tree


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx --inputs inputs --profile inputs/trace.json --outputs y.npz",
        "run m.onnx --build_mode tuning --tuning_bank bank.json",
        "compile m.onnx --output new --external_weight 2",
        "compile branchy_net --output branchy_net",
    ],
)
def test_command_can_replace_its_previous_outputs(command, stagescope):
    Path("inputs/0.x.crop.png").unlink()
    assert [stagescope(*command.split()).status for _ in range(2)] == [0, 0]


def test_outputs_can_share_the_dump_directory(stagescope):
    assert stagescope("run", "m.onnx", "--dump", "dump", "--outputs", "dump/y.npz").status == 0
    assert list(np.load("dump/y.npz")) == ["y"]


def test_directory_as_output_is_rejected_before_the_run(stagescope):
    assert "Is a directory" in stagescope("run", "m.onnx", "--outputs", "y.npz", "--profile", "inputs").err
    assert not Path("y.npz").exists()


def test_fix_keeps_an_existing_file_if_the_model_matches(stagescope):
    shutil.copy("keep.cfg", "expected.cfg")
    result = stagescope("accuracy", "m.onnx", "--fix", "keep.cfg", "--json")
    assert (result.status, result.json["written"]) == (0, [])
    assert Path("keep.cfg").read_text() == Path("expected.cfg").read_text()
    assert stagescope("accuracy", "m.onnx", "--fix", "new.cfg").status == 0
    assert stagescope("run", "m.onnx", "--keep_dtype", "new.cfg").status == 0


def test_failing_single_op_prints_its_verdict(stagescope):
    tensor = {"format": "ND", "shape": [64, 64], "type": "float"}  # computed in float16 by default
    Path("ops.json").write_text(json.dumps([{"op": "MatMul", "input_desc": [tensor] * 2, "output_desc": [tensor]}]))
    assert stagescope("run", "--singleop", "ops.json").status == 0
    result = stagescope("run", "--singleop", "ops.json", "--tolerance", "1e-12")
    assert result.status == 3
    assert "deviate" in result.out
