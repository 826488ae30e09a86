"""Finding the culprit, the cause and a fix, for each kind of fault."""

from functools import partial

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.accuracy.distance import compute_distance
from engine.analysis.verdict import run_with_verdict
from engine.compiler.rule_registry import RULES
from tests.support.accuracy_models import (
    FAULTS,
    HEAD,
    TAIL,
    WRONG_RULE,
    build_faulty_model,
    build_ill_conditioned_model,
    build_named_model,
    build_twice_scaled_model,
)
from tests.support.models import CHIPS, ORIGIN, compute_max_error, generate_normal, run_onnxruntime, save_model


@pytest.fixture
def run_accuracy(stagescope, tmp_path):
    def run_command(model, *arguments, x=None):
        np.savez(tmp_path / "x.npz", x=generate_normal(16, 64) if x is None else x)
        return stagescope(
            "accuracy", save_model(model, tmp_path / "m.onnx"), "--inputs", tmp_path / "x.npz", *arguments
        )

    return run_command


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kind", FAULTS)
def test_culprit_is_identified_and_fixed(kind, chip, run_accuracy, tmp_path):
    model = build_faulty_model(kind)
    (_, culprits, max_kept_count) = FAULTS[kind]
    feeds = {"x": generate_normal(16, 64)}
    result = run_accuracy(
        model, "--soc_version", chip, "--fix", tmp_path / "keep.cfg", "--cut", tmp_path / "cut", "--json"
    )
    report = result.json
    assert (result.status, report["cause"]) == (0, "precision")
    assert report["first_bad_node"] in culprits
    assert report["fixed_relative_error"] < 0.01 < report["relative_error"]
    assert (tmp_path / "keep.cfg").read_text().split() == report["kept"]
    assert len(report["kept"]) <= max_kept_count
    fixed = engine.compile(model, soc_version=chip, keep_dtype=tmp_path / "keep.cfg")
    assert compute_max_error(fixed.load().check(feeds), run_onnxruntime(model, feeds)) < 0.01
    submodel = onnx.load(tmp_path / "cut/culprit.onnx")
    submodel_feeds = dict(np.load(tmp_path / "cut/culprit.inputs.npz"))
    onnx.checker.check_model(submodel, full_check=True)
    assert [node.name for node in submodel.graph.node] == [report["first_bad_node"]]
    if kind != "cancellation":
        assert (
            compute_max_error(
                engine.compile(submodel, soc_version=chip).load().run(submodel_feeds),
                run_onnxruntime(submodel, submodel_feeds),
            )
            > 0.01
        )


def test_inherited_and_added_errors_are_separated(run_accuracy):
    result = run_accuracy(build_faulty_model("overflow"), "--json")
    nodes = {node["name"]: node for node in result.json["nodes"]}
    assert result.status == 3
    assert nodes["square"]["inherited_error"] < 0.01 < 0.1 < nodes["square"]["added_error"]
    assert nodes["root"]["added_error"] < 0.001 < 0.1 < nodes["root"]["inherited_error"]
    assert nodes["square"]["overflows"] > 0 == nodes["big"]["overflows"]
    assert "The first culprit is square (Mul)" in run_accuracy(build_faulty_model("overflow")).out


def test_tensor_metrics_match_onnxruntime():
    model = build_faulty_model("cancellation")
    feeds = {"x": generate_normal(16, 64)}
    dumped_values = {}

    def record_value(node, _, value):
        dumped_values[node.name] = value.astype(float)

    run = run_with_verdict(
        engine.compile(model), feeds, compare_tensors=True, dump=record_value, dump_inside=record_value
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("up", "t"))
    assert "up" not in {node.name for node in run.compilation.graph}, "it is inside a fused kernel"
    for name in ("up", "t"):
        (distance,) = (tensor.total for tensor in run.accuracy.tensors if tensor.node.name == name)
        actual = dumped_values[name]
        expected = run_onnxruntime(model, feeds)[name]
        norm = np.linalg.norm
        expected_metrics = (
            norm(actual - expected) / norm(expected),
            np.vdot(actual, expected) / norm(actual) / norm(expected),
            abs(actual - expected).max(),
        )
        np.testing.assert_allclose(distance[:3], expected_metrics, rtol=1e-3)


def test_distance_edge_cases():
    compute_float16_distance = partial(compute_distance, is_float16=True)
    assert compute_float16_distance(np.float16([np.nan, 1]), np.float32([1, 1]))[:1] == (np.inf,)
    assert compute_float16_distance(np.float16([np.nan, 1]), np.float32([1, 1])).non_finite == 1
    assert compute_float16_distance(np.float16([0, 0]), np.float32([0, 0]))[:4] == (0, 1, 0, 0)
    assert compute_float16_distance(np.float16([]), np.float32([]))[:2] == (0, 1)
    assert (
        compute_float16_distance(np.array([True, False]), np.array([True, True]), is_float16=False).max_absolute_error
        == 1
    )
    assert compute_float16_distance(np.float16([-65504, 1]), np.float32([-3e38, 1])) == (0, 1, 0, 0, 0, 1, 1, False)


@pytest.mark.parametrize("fault", ["t = Identity(b)", FAULTS["overflow"][0]])
def test_mask_is_not_reported_as_culprit(fault, run_accuracy):
    mask = np.triu(np.full((16, 64), -1e9, np.float32), 20)
    text = HEAD.replace("b = Tanh(a)", "masked = Add(a, mask)\n p = Softmax(masked)\n b = Sqrt(p)") + fault + TAIL
    report = run_accuracy(build_named_model(text, mask=mask, k400=np.float32(800)), "--json").json
    assert report["first_bad_node"] == ("square" if "square" in fault else None)
    assert next(node["remark"] for node in report["nodes"] if node["name"] == "masked") == "harmless"


def test_faulty_rule_is_traced_to_rewrite(run_accuracy, tmp_path):
    plugin = tmp_path / "rule.py"
    plugin.write_text(WRONG_RULE)
    try:
        result = run_accuracy(
            build_twice_scaled_model(),
            "--plugin",
            plugin,
            "--fix",
            tmp_path / "k.cfg",
            "--cut",
            tmp_path / "c",
            "--json",
        )
    finally:
        del RULES["FoldScaleWrongly"]
    assert (result.status, result.json["cause"], result.json["first_bad_node"]) == (3, "rule", "second")
    rewrite = result.json["rewrite"]
    assert (rewrite["stage"], rewrite["rule"], rewrite["reason"]) == (
        "graph_fusion",
        "FoldScaleWrongly",
        "second scales the weights.",
    )
    assert not (tmp_path / "k.cfg").exists()
    assert [node.name for node in onnx.load(tmp_path / "c/culprit.onnx").graph.node] == ["c", "second"]


def test_ill_conditioned_model_has_no_precision_fix(run_accuracy, tmp_path):
    result = run_accuracy(build_ill_conditioned_model(), "--fix", tmp_path / "k.cfg")
    assert result.status == 3
    assert "No precision choice will help" in result.out
    assert not (tmp_path / "k.cfg").exists()


@pytest.mark.parametrize("options", [["--input_shape=x:-1,64"], ["--input_shape=x:-1,64", "--dynamic_batch_size=4,16"]])
def test_fix_supports_dynamic_shapes_and_gears(options, run_accuracy, tmp_path):
    model = build_faulty_model("overflow")
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = "n"
    report = run_accuracy(model, *options, "--fix", tmp_path / "k.cfg", "--json").json
    assert (report["first_bad_node"], report["fixed_relative_error"] < 0.01) == ("square", True)


def test_fault_inside_branch_is_attributed_to_if_node(run_accuracy, tmp_path):
    body = FAULTS["overflow"][0].replace("t = Div", "r = Div")
    text = f"""top = ReduceMax<keepdims=0>(b)\n yes = Less(top, k400)
        t = If(yes) <then_branch = one () => (float[16,64] r) {{ {body} }},
                     else_branch = two () => (float[16,64] q) {{ q = Neg(b) }}>"""
    report = run_accuracy(
        build_named_model(HEAD + text + TAIL), "--fix", tmp_path / "k.cfg", "--cut", tmp_path / "c", "--json"
    ).json
    assert (report["first_bad_node"], report["fixed_relative_error"] < 0.01) == ("t", True)
    onnx.checker.check_model(tmp_path / "c/culprit.onnx", full_check=True)


def test_accurate_model_needs_no_fix(stagescope, tmp_path):
    result = stagescope("accuracy", "transformer_block", "--fix", tmp_path / "k.cfg", "--json")
    assert (result.status, result.json["first_bad_node"], result.json["kept"]) == (0, None, [])
    assert engine.compile("transformer_block", keep_dtype=tmp_path / "k.cfg").options.keep_dtype == set()
    run = run_with_verdict(engine.compile("transformer_block", **ORIGIN), compare_tensors=True)
    assert max(tensor.added_error for tensor in run.accuracy.tensors) < 1e-5


def test_fix_extends_keep_dtype_file_without_overwriting(run_accuracy, tmp_path):
    user_config_path = tmp_path / "mine.cfg"
    user_config_path.write_text("# mine\ny\n")
    assert (
        "would overwrite"
        in run_accuracy(build_faulty_model("overflow"), "--keep_dtype", user_config_path, "--fix", user_config_path).err
    )
    assert (
        run_accuracy(
            build_faulty_model("overflow"), "--keep_dtype", user_config_path, "--fix", tmp_path / "new.cfg"
        ).status
        == 0
    )
    assert (tmp_path / "new.cfg").read_text().startswith(user_config_path.read_text())


def test_spilling_to_disk_preserves_comparison(monkeypatch):
    compilation = engine.compile("residual_cnn")
    in_memory = run_with_verdict(compilation, compare_tensors=True).accuracy.tensors
    monkeypatch.setattr("engine.analysis.accuracy.tensor_comparison._IN_MEMORY_BYTES", 20_000)
    assert run_with_verdict(compilation, compare_tensors=True).accuracy.tensors == in_memory != []
