"""Outputs that alias another output, an input or a constant are correct, and are returned as copies."""

import itertools

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model

CONSTANTS = {"w": generate_normal(4, 4, seed=1), "flat": [-1], "zero": [0], "two": np.int64(2)}
LOOP_INPUTS = "body (int64 i, bool go, float[] u, float[] v)"
# The outputs, and the nodes that compute them from x and the condition c.
CASES = {
    "repeated": ("a, a", "a = Relu(x)"),
    "repeated_before_another": ("a, a, b, a, d", "a = Relu(x) b = MatMul(x, w) d = Neg(b)"),
    "input": ("x, a, x", "a = Neg(x)"),
    "initializer": ("w, a, w", "a = MatMul(x, w)"),
    "identity": ("a, b, d, e", "a = Tanh(x) b = Identity(a) d = Identity(x) e = Identity(w)"),
    "views": ("a, b, d, e", "a = Tanh(x) b = Reshape(a, flat) d = Unsqueeze(b, zero) e = Reshape(x, flat)"),
    "common_subexpression": ("a, b, d", "a = MatMul(x, w) b = MatMul(x, w) d = Relu(b)"),
    "folded": ("a, b, d", "a = Neg(w) b = Neg(w) d = Relu(x)"),
    "cancelled": ("a, b", "a = Relu(x) t = Transpose(a) b = Transpose(t)"),
    "consumed_in_place": ("a, b, e", "a = MatMul(x, w) b = Relu(a) d = Reshape(a, flat) e = Sigmoid(d)"),
    "concat_parts": ("a, b, d, e", "a = Relu(x) b = Neg(x) d = Concat<axis=0>(a, b) e = Concat<axis=0>(a, a)"),
    "split_parts": ("d, a, b, a", "t = Relu(x) d = Concat<axis=0>(t, x) a, b = Split<axis=0>(d)"),
    "branch_outputs": (
        "a, b, d, t",
        """t = Tanh(x) a, b, d = If(c) <
        then_branch = g () => (float[] p, float[] q, float[] r) { p = MatMul(t, w) q = Identity(p) r = Identity(t) },
        else_branch = h () => (float[] p, float[] q, float[] r) { p = Identity(x) q = Neg(x) r = Neg(x) }>""",
    ),
    "repeated_branch_output": (
        "a, b, d",
        """a, b, d = If(c) <
        then_branch = g () => (float[] p, float[] p, float[] r) { p = Tanh(x) r = Neg(p) },
        else_branch = h () => (float[] p, float[] q, float[] q) { p = Abs(x) q = Neg(x) }>""",
    ),
    "loop_outputs": (
        "a, b, d, e",
        f"""a, b, d, e = Loop(two, "", x, x) <body = {LOOP_INPUTS}
        => (bool m, float[] p, float[] q, float[] r, float[] s) {{
            m = Identity(go) p = Add(u, v) q = Identity(p) r = Identity(u) s = Identity(p) }}>""",
    ),
    "loop_passes_inputs_through": (
        "a, b, t",
        f"""t = Tanh(x) a, b = Loop(two, c, t, x) <body = {LOOP_INPUTS} => (bool m, float[] p, float[] q) {{
            m = Identity(go) p = Identity(t) q = Identity(u) }}>""",
    ),
}
MODES = {
    "static": {},
    "in_place": {"enable_inplace": True, "input_reuse_mem_indexes": "0", "output_reuse_mem_indexes": "0"},
    "no_output_copies": {"optimization_switch": {"MemConflictProc": False}, "enable_inplace": True},
    "gears": {"input_shape": "x:-1,4", "dynamic_batch_size": "4,6"},
    "dynamic": {"input_shape": "x:-1,4"},
    "static_parts": {"input_shape": "x:-1,4", "static_model_ops_lower_limit": 1},
}


def build_model(case):
    outputs, nodes = CASES[case]
    declared = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    return parse_model(f"g (float[n,4] x, bool c) => ({declared}) {{ {nodes} }}", **CONSTANTS)


def compute_expected(case, feeds):
    """onnxruntime leaves a repeated body output unwritten, so that case is compared with an equivalent model."""
    if case != "repeated_branch_output":
        return run_onnxruntime(build_model(case), feeds)
    x = feeds["x"]
    values = (np.tanh(x), np.tanh(x), -np.tanh(x)) if feeds["c"] else (abs(x), -x, -x)
    return dict(zip("abd", values, strict=True))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_aliased_outputs_are_correct_and_share_no_memory(case, mode):
    compilation = engine.compile(build_model(case), **{"input_shape": "x:4,4", **MODES[mode]}, **ORIGIN)
    loaded = compilation.load()
    for condition in (True, False, True):
        feeds = {"x": generate_normal(4, 4), "c": np.array(condition)}
        expected = compute_expected(case, feeds)
        assert compute_max_error(loaded.check(feeds), expected) < 1e-6
        outputs = loaded.execute(feeds).outputs
        assert list(outputs) == list(expected)
        assert compute_max_error(outputs, expected) < 1e-6
        for first, second in itertools.product(outputs.values(), [*outputs.values(), *feeds.values()]):
            assert first is second or not np.shares_memory(first, second)
        assert len(set(map(id, outputs.values()))) == len(outputs)
        for value in outputs.values():
            assert not any(np.shares_memory(value, arena) for arena in loaded.memory.arenas.values())
            value.fill(np.nan)  # the next run must not see this
        np.testing.assert_array_equal(feeds["x"], generate_normal(4, 4))


@pytest.mark.parametrize("mode", ["static", "in_place", "no_output_copies"])
@pytest.mark.parametrize("case", CASES)
def test_aliased_outputs_fill_caller_buffers(case, mode):
    loaded = engine.compile(build_model(case), input_shape="x:4,4", **MODES[mode], **ORIGIN).load()
    for condition in (True, False):
        feeds = {"x": generate_normal(4, 4), "c": np.array(condition)}
        expected = compute_expected(case, feeds)
        buffers = {name: loaded.buffer(name) for name in expected}
        loaded.run({name: loaded.buffer(name, value) for name, value in feeds.items()}, outputs=buffers)
        assert compute_max_error({name: buffer.read() for name, buffer in buffers.items()}, expected) < 1e-6


@pytest.mark.parametrize("case", CASES)
def test_aliased_outputs_match_in_default_precision(case):
    feeds = {"x": generate_normal(4, 4), "c": np.array(True)}
    run = run_with_verdict(engine.compile(build_model(case), input_shape="x:4,4"), feeds, compare_tensors=True)
    assert not run.deviates
    assert compute_max_error(run.outputs, compute_expected(case, feeds)) < 0.005


@pytest.mark.parametrize(("out_nodes", "names"), [("b;a;b", ["b", "a"]), ("a:0;b:0;a:0", ["a:0", "b:0"])])
def test_out_nodes_may_repeat_and_alias(out_nodes, names):
    compilation = engine.compile(build_model("identity"), input_shape="x:4,4", out_nodes=out_nodes, **ORIGIN)
    outputs = compilation.load().check({"x": generate_normal(4, 4), "c": np.array(True)})
    assert compute_max_error(outputs, dict.fromkeys(names, np.tanh(generate_normal(4, 4)))) < 1e-6


def test_onnx_backend_returns_separate_array_per_output():
    x = generate_normal(4, 4)
    first, second = engine.onnx_backend.prepare(build_model("repeated")).run([x, np.array(True)])
    np.testing.assert_array_equal([first, second], [np.maximum(x, 0)] * 2)
    assert not np.shares_memory(first, second)


@pytest.mark.parametrize("execution", ["sync", "async", "queue"])
@pytest.mark.parametrize("case", ["repeated_before_another", "input", "branch_outputs"])
def test_execute_command_writes_aliased_outputs(stagescope, tmp_path, case, execution):
    feeds = {"x": generate_normal(4, 4), "c": np.array(True)}
    model_path = save_model(build_model(case), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **feeds)
    result = stagescope(
        "execute", model_path, "--execution", execution, "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"
    )
    assert result.status == 0, result.err
    assert compute_max_error(dict(np.load(tmp_path / "y.npz")), compute_expected(case, feeds)) < 0.005
