"""Unknown ops, and ops that plugins declare."""

import numpy as np
import pytest

import engine
from engine.errors import UnsupportedError
from engine.ops.registry import OPS
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.paths import ROOT
from tests.support.unknown_op_models import DESCRIBED, WEIGHTS

PLUGIN_PATH = ROOT / "examples/custom_ops.py"


@pytest.fixture(autouse=True)
def unregister_plugin_ops():
    yield
    for name in [name for name, definition in OPS.items() if definition.source == "user"]:
        del OPS[name]


@pytest.mark.parametrize("shape", ["x:32,16", "x:-1,16"])
def test_unknown_op_with_shapes_compiles_but_does_not_load(shape):
    compilation = engine.compile(parse_model(DESCRIBED, **WEIGHTS), input_shape=shape)
    report = compilation.report()
    assert [(entry["op"], entry["nodes"]) for entry in report["unsupported"]] == [
        ("acme::Blend", ["b"]), ("Pad with mode mirror", ["y"]),
    ]  # fmt: skip
    assert "--plugin" in report["unsupported"][0]["next_step"]
    assert report["summary"]["is_static"] == ("-1" not in shape)
    assert [node.outputs[0].origin_shape for node in compilation.graph if node.name == "b"] == [(int(shape[2:4]), 16)]
    assert_events_explain_every_stage(compilation.history)
    with pytest.raises(UnsupportedError, match=r"acme::Blend \(b\).*Pad with mode mirror \(y\)"):
        compilation.load()


def test_declared_shapes_are_ignored_for_other_input_shapes():
    model = parse_model(DESCRIBED.replace("[n,", "[4,"), **WEIGHTS)
    assert not engine.compile(model).plan.is_dynamic
    assert engine.compile(model, input_shape="x:8,16").plan.is_dynamic


def test_unknown_op_without_shapes_stops_after_graph_fusion(stagescope, tmp_path):
    path = save_model(parse_model(DESCRIBED.replace("<float[n,16] b>", ""), **WEIGHTS), tmp_path / "m.onnx")
    result = stagescope("compile", path, "--json")
    assert [stage["name"] for stage in result.json["stages"]] == ["import", "prepare", "quant_fusion", "graph_fusion"]
    assert (result.status, len(result.json["unsupported"]), result.err.count("\n")) == (2, 2, 1)


def test_unreachable_unknown_op_is_ignored():
    text = """g (float[2] x) => (float[2] y) { dead = acme.A(x) y = If(yes) <
        then_branch = t () => (float[2] a) { a = Relu(x) }, else_branch = e () => (float[2] b) { b = acme.B(x) }> }"""
    assert engine.compile(parse_model(text, yes=True)).load().run({"x": [-1, 2]})["y"].tolist() == [0, 2]


def test_unknown_op_with_body_and_sequence_output_is_reported():
    text = """g (float[2] x) => (seq(float[2]) y) { s = SequenceConstruct(x, x)
        y = SequenceMap(s) <body = b (float[2] a) => (float[2] c) { c = Relu(a) }> }"""
    with pytest.raises(UnsupportedError, match=r"SequenceMap \(y\).*y as an output, which is not a tensor"):
        engine.compile(parse_model(text))


@pytest.mark.parametrize("options", [[], ["--input_shape=x:-1,16"], ["--precision_mode_v2=origin"]])
def test_plugin_op_matches_onnxruntime(stagescope, tmp_path, options):
    graph_prefix = "g (float[n,16] x) => (float[] y, int64 n) { a = MatMul(x, w) "
    custom_model = parse_model(
        graph_prefix + "b = acme.Blend<alpha=0.25>(a, x) c = Relu(b) y, n = acme.Positives(c) }", w=WEIGHTS["w"]
    )
    reference_body = """p = Mul(a, one) q = Mul(x, three) b = Add(p, q) m = Greater(b, zero) f = Reshape(m, flat)
        y = Compress(b, f) n = Size(y) }"""
    constants = dict(zip(("one", "three", "zero"), np.float32([0.25, 0.75, 0]), strict=True))
    np.savez(tmp_path / "x.npz", x=generate_normal(3, 16))
    file_arguments = ["--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"]
    assert (
        stagescope(
            "run", save_model(custom_model, tmp_path / "m.onnx"), "--plugin", PLUGIN_PATH, *file_arguments, *options
        ).status
        == 0
    )
    expected = run_onnxruntime(
        parse_model(graph_prefix + reference_body, w=WEIGHTS["w"], flat=[-1], **constants),
        {"x": generate_normal(3, 16)},
    )
    assert compute_max_error(dict(np.load(tmp_path / "y.npz")), expected) < 2e-3


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("def f(:", "SyntaxError"),
        ("import nothing_like_it", "ops.py, line 2: ModuleNotFoundError"),
        ("@custom_op('acme::F')\ndef f(x):\n    return x[9]", "ops.py, line 4: IndexError"),
        ("@custom_op('acme::F')\ndef f(x):\n    pass", "f returns nothing"),
        ("@custom_op('acme::F')\ndef f(x, other):\n    return x", "missing a required argument: 'other'"),
        ("@custom_op('acme::F', shape=lambda x: (3,))\ndef f(x):\n    return x", "gives [2], but float32 ND [3]"),
        ("@custom_op('Relu')\ndef f(x):\n    return x", "has Relu already"),
        ("@custom_op\ndef f(x):\n    return x", "needs the name of the op"),
    ],
)
def test_faulty_plugin_reports_one_error(stagescope, tmp_path, code, expected_message):
    (tmp_path / "ops.py").write_text(f"from engine.plugin import custom_op\n{code}\n")
    path = save_model(parse_model("g (float[2] x) => (float[2] y) { y = acme.F(x) }"), tmp_path / "m.onnx")
    result = stagescope("run", path, "--plugin", tmp_path / "ops.py")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert expected_message in result.err


def test_kernel_cannot_mutate_shared_input():
    engine.plugin.custom_op("acme::Clear")(lambda x: np.multiply(x, 0, out=x))
    model = parse_model("g (float[2] x) => (float[2] y) { a = acme.Clear(x) y = Add(a, x) }")
    assert engine.compile(model, **ORIGIN).load().check({"x": [1, 2]})["y"].tolist() == [1, 2]
