"""Comparing graphs that share no history."""

import copy
import random

import numpy as np
import onnx
import pytest

from engine.examples import EXAMPLES
from tests.support.models import generate_normal, generate_random_model, parse_model, save_model


@pytest.fixture
def run_diff(stagescope, tmp_path):
    def run_command(a, b, *arguments):
        paths = [save_model(model, tmp_path / name) for model, name in ((a, "a.onnx"), (b, "b.onnx"))]
        return stagescope("diff", *paths, *arguments, "--json").json

    return run_command


def get_changed_names(report):
    return {
        kind: [node["name"] for node in report[kind]]
        for kind in ("added", "removed", "changed", "rewired")
        if report[kind]
    }


def randomize_names(model, seed):
    """Return a copy of `model` with random node and initializer names."""
    model = copy.deepcopy(model)
    numbers = random.Random(seed).sample(range(500), 500)
    tensors = {tensor.name: f"val_{numbers.pop()}" for tensor in model.graph.initializer}
    for node in model.graph.node:
        node.name = f"{node.op_type}_{numbers.pop()}"
        node.input[:] = [tensors.get(name, name) for name in node.input]
    for tensor in model.graph.initializer:
        tensor.name = tensors[tensor.name]
    return model


@pytest.mark.parametrize("seed", range(25))
def test_renamed_model_is_matched_by_structure(run_diff, seed):
    model = generate_random_model(seed)[0]
    a = randomize_names(model, 1)
    b = randomize_names(model, 2)
    assert run_diff(a, b)["identical"]
    index = random.Random(seed).randrange(len(b.graph.node))
    consumer = b.graph.node[index]
    b.graph.node.insert(index, onnx.helper.make_node("Abs", [consumer.input[0]], ["extra"], "extra"))
    b.graph.node[index + 1].input[0] = "extra"
    assert get_changed_names(run_diff(a, b)) == {"added": ["extra"], "rewired": [b.graph.node[index + 1].name]}


def test_names_identify_removed_node_among_equal_nodes(run_diff):
    a = parse_model("g (float[2] x) => (float[2] y) { r_1 = Relu(x) r_2 = Relu(r_1) r_3 = Relu(r_2) y = Neg(r_3) }")
    b = parse_model("g (float[2] x) => (float[2] y) { r_1 = Relu(x) r_3 = Relu(r_1) y = Neg(r_3) }")
    assert get_changed_names(run_diff(a, b))["removed"] == ["r_2"]


def test_diff_detects_attribute_weight_operand_and_shape_changes(run_diff):
    text = "g (float[{},4] x) => (float[?,4] y) {{ s = Softmax<axis={}>(x) p = MatMul(s, w) y = Sub({}) }}"
    w = generate_normal(4, 4)
    report = run_diff(
        parse_model(text.format("n", 0, "p, x"), w=w),
        parse_model(text.format(2, 1, "x, p"), w=w + np.eye(4, dtype="f")),
    )
    fields = {node["name"]: list(node["fields"][0].values()) for node in report["changed"] + report["rewired"]}
    assert fields["x"] == ["dims", "[n, ]", "unset"]
    assert fields["s"] == ["axis", "0", "1"]
    assert fields["w"][2].startswith("4 differ")
    assert fields["y"] == ["input 0", "p", "x"]


def test_branch_difference_marks_parent_node_changed(run_diff):
    text = """g (bool c, float[2] x) => (float[2] y) {{ y = If(c) <
        then_branch = t () => (float[2] a) {{ a = {}(x) }}, else_branch = e () => (float[2] b) {{ b = Neg(x) }}> }}"""
    assert run_diff(parse_model(text.format("Relu")), parse_model(text.format("Relu")))["identical"]
    assert (
        run_diff(parse_model(text.format("Relu")), parse_model(text.format("Abs")))["changed"][0]["fields"][0]["field"]
        == "then_branch"
    )


def test_diff_reports_chip_differences(run_diff):
    model = EXAMPLES["residual_cnn"].build()
    assert run_diff(model, model, "--soc_version=Ascend910B4")["identical"]
    report = run_diff(model, model, "--b", "soc_version=Ascend910B4", "--stage", "trans_node_merging")
    assert {node["type"] for node in report["removed"]} == {"TransData"}
    assert "/head/Gemm" in get_changed_names(report)["changed"]


def test_stage_diff_lists_applied_rules(stagescope):
    result = stagescope("diff", "residual_cnn", "residual_cnn", "--a", "stage=prepare", "--b", "stage=graph_fusion")
    assert "ConvBatchnormFusionPass (8)" in result.out
    assert "folds into the filter and bias of /stem/Conv" in result.out
