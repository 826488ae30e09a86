"""A branch or loop body with invalid operands compiles, and fails only in a run that executes it."""

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import DeviceError, ModelError
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime

CONSTANTS = {
    "nine": [9], "seven": [7], "zero": [0], "five": np.int64(5),
    "w": generate_normal(5, 4), "table": generate_normal(3, 300, 4),
    "two": np.int64(2), "no_trips": np.int64(0),
}  # fmt: skip
# Each computes `bad` from the [3,4] tensor x. onnxruntime accepts them, because the model declares x as [?,?].
INVALID_NODES = {
    "top_k": "bad, indices = TopK(x, nine)",
    "reshape": "t = Tanh(x) bad = Reshape(t, seven)",
    "matmul": "bad = MatMul(x, w)",
    "shape_index": "s = Shape(x) d = Gather(s, five) f = Cast<to=1>(d) bad = Mul(x, f)",
    "constant_index": "g = Gather(table, five) r = ReduceSum(g) bad = Add(x, r)",
}
VALID_BRANCH = "valid () => (float[?,?] good) { good = Relu(x) }"
BRANCH = "If(c) <then_branch = invalid () => (float[] bad) { NODES }, else_branch = " + VALID_BRANCH + ">"
LOOP_BODY = "body (int64 i, bool go, float[?,?] v) => (bool more, float[] next"
# `c` and `n` decide whether NODES is executed.
STRUCTURES = {
    "then": f"y = {BRANCH}",
    "else": "not_c = Not(c) y = If(not_c) <else_branch = invalid () => (float[] bad) { NODES }, then_branch = "
    + f"{VALID_BRANCH}>",
    "loop": f'y = Loop(n, "", x) <body = {LOOP_BODY}) {{ more = Identity(go) NODES next = Neg(bad) }}>',
    "loop_condition": f"y = Loop(two, c, x) <body = {LOOP_BODY}) {{ more = Identity(go) NODES next = Neg(bad) }}>",
    "loop_rows": f"""u, rows = Loop(n, "", x) <body = {LOOP_BODY}, float row) {{
        more = Identity(go) NODES next = Neg(v) row = ReduceSum<keepdims=0>(bad) }}>
        total = ReduceSum<keepdims=0>(rows) y = Add(u, total)""",
    "if_in_loop": f'y = Loop(two, "", x) <body = {LOOP_BODY}) {{ more = Identity(go) b = {BRANCH} next = Add(v, b) }}>',
    "loop_in_if": f"""y = If(c) <else_branch = {VALID_BRANCH}, then_branch = outer () => (float[] z) {{
        z = Loop(two, "", x) <body = {LOOP_BODY}) {{ more = Identity(go) NODES next = Neg(bad) }}> }}>""",
    "if_before_invalid_node": f"""y = If(c) <else_branch = {VALID_BRANCH}, then_branch = outer () => (float[] bad) {{
        k = Greater(n, two)
        z = If(k) <then_branch = a () => (float[] p) {{ p = Neg(x) }},
            else_branch = b () => (float[] q) {{ q = Abs(x) }}>
        {{AFTER}} }}>""",
    "if_in_scan": f"""y = Scan(x, table) <num_scan_inputs=1, body = body (float[?,?] v, float[300,4] item)
        => (float[?,?] next) {{ b = {BRANCH} next = Add(v, b) }}>""",
}
SHAPE_OPTIONS = {
    "static": {"input_shape": "x:3,4"},
    "dynamic": {"input_shape": "x:-1,4"},
    "gears": {"input_shape": "x:-1,4", "dynamic_batch_size": "2,3"},
}


def build_model(structure, nodes):
    text = structure.replace("NODES", nodes).replace("{AFTER}", nodes.replace("(x", "(z"))
    return parse_model(f"g (bool c, int64 n, float[?,?] x) => (float[] y) {{ {text} }}", **CONSTANTS)


def create_feeds(is_executed):
    return {"c": np.array(is_executed), "n": np.array(int(is_executed)), "x": generate_normal(3, 4)}


@pytest.mark.parametrize("mode", SHAPE_OPTIONS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_invalid_body_fails_only_when_executed(structure, mode):
    for nodes in INVALID_NODES.values():
        model = build_model(STRUCTURES[structure], nodes)
        compilation = engine.compile(model, **SHAPE_OPTIONS[mode], **ORIGIN)
        assert compilation.plan.is_dynamic == (mode == "dynamic")
        assert_events_explain_every_stage(compilation.history)
        loaded = compilation.load()
        expected = run_onnxruntime(model, create_feeds(False))
        assert compute_max_error(loaded.check(create_feeds(False)), expected) < 1e-6
        with pytest.raises((DeviceError, ModelError), match=r"(TopK|Reshape|MatMul|Gather) node"):
            loaded.run(create_feeds(True))
        assert compute_max_error(loaded.run(create_feeds(False)), expected) < 1e-6


def test_invalid_branch_error_is_preserved_after_save(tmp_path):
    model = build_model(STRUCTURES["then"], INVALID_NODES["top_k"])
    compilation = engine.compile(engine.compile(model, input_shape="x:3,4").save(tmp_path / "model"))
    (note,) = compilation.assumptions
    assert note.startswith("A run fails if it executes the then_branch of y: TopK node")
    assert not run_with_verdict(compilation, create_feeds(False), compare_tensors=True).deviates
    with pytest.raises(DeviceError, match=r"executed the then_branch of y.*TopK node .* inputs \[3,4\], \[1\]"):
        compilation.load().run(create_feeds(True))


@pytest.mark.parametrize("shape", ["x:3,4", "x:-1,4"])
def test_invalid_branch_with_empty_outputs_fails(shape):
    structure = STRUCTURES["then"].replace("Relu(x)", "Slice(x, zero, zero)")
    loaded = engine.compile(build_model(structure, INVALID_NODES["matmul"]), input_shape=shape).load()
    assert loaded.run(create_feeds(False))["y"].shape == (0, 4)
    with pytest.raises(DeviceError, match="then_branch of y"):
        loaded.run(create_feeds(True))


@pytest.mark.parametrize("length", ["0", "-1"])
def test_empty_scan_skips_invalid_body(length):
    text = """g (float[?] x, float[?,4] items) => (float[?] y) { y = Scan(x, items) <num_scan_inputs=1,
        body = body (float[?] v, float[4] item) => (float[?] next) { next = Add(v, item) }> }"""
    loaded = engine.compile(parse_model(text), input_shape=f"x:3;items:{length},4", **ORIGIN).load()
    np.testing.assert_array_equal(
        loaded.check({"x": generate_normal(3), "items": generate_normal(0, 4)})["y"], generate_normal(3)
    )
    if length == "-1":
        with pytest.raises(DeviceError, match=r"loop body of y.*Add node"):
            loaded.run({"x": generate_normal(3), "items": generate_normal(1, 4)})


def test_branch_invalid_for_empty_cache_runs_in_later_iterations():
    text = """g (int64 n, float[?,4] cache, float[1,4] x) => (float[?,4] y) {
        y = Loop(n, "", cache) <body = body (int64 i, bool go, float[?,4] past) => (bool more, float[?,4] next) {
            more = Identity(go) has_past = Greater(i, no_trips)
            row = If(has_past) <else_branch = e () => (float[1,4] first) { first = Relu(x) },
                then_branch = t () => (float[1,4] later) { top, at = TopK<axis=0>(past, one) later = Add(top, x) }>
            next = Concat<axis=0>(past, row) }> }"""
    model = parse_model(text, one=[1], **CONSTANTS)
    feeds = {"n": np.array(3), "cache": generate_normal(0, 4), "x": generate_normal(1, 4)}
    outputs = engine.compile(model, input_shape="cache:0,4", **ORIGIN).load().check(feeds)
    assert compute_max_error(outputs, run_onnxruntime(model, feeds)) < 1e-6


@pytest.mark.parametrize(
    "structure",
    [STRUCTURES["then"].replace("Relu(x)", "MatMul(x, w)"), STRUCTURES["loop"].replace("Loop(n", "Loop(two")],
    ids=["both_branches", "constant_trip_count"],
)
def test_unconditional_invalid_body_is_rejected_at_compile_time(structure):
    with pytest.raises(ModelError, match=r"MatMul node .* cannot take inputs \[3,4\], \[5,4\]"):
        engine.compile(build_model(structure, INVALID_NODES["matmul"]), input_shape="x:3,4")
