"""Work that exceeds a resource limit is rejected with an error message."""

import numpy as np
import psutil
import pytest

import engine
from engine import limits
from engine.errors import StagescopeError
from tests.support.models import parse_model, save_model

OVERSIZED_MODELS = {
    "constant": ("float[1]", "k = ConstantOfShape(s) y = Add(x, k)"),
    "folded constant": ("float[1]", "k = ConstantOfShape(s) j = Tanh(k) m = ReduceSum(j) y = Add(x, m)"),
    "input": ("float[30000,30000]", "y = Neg(x)"),
    "intermediate tensor": ("float[1]", "k = Expand(x, s) j = Tanh(k) y = ReduceSum(j)"),
    "data-dependent shape": ("int64[2]", "t = Mul(x, s) u = Min(t, s) y = ConstantOfShape(u)"),
}


@pytest.mark.parametrize("case", OVERSIZED_MODELS)
def test_oversized_tensor_is_rejected_before_allocation(case, stagescope, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "get_host_memory_bytes", lambda: 2 << 30)
    input_type, body = OVERSIZED_MODELS[case]
    path = save_model(
        parse_model(f"g ({input_type} x) => (float[?,?] y) {{ {body} }}", s=np.int64([30000, 30000])),
        tmp_path / "m.onnx",
    )
    assert stagescope("compile", path).status == 0
    result = stagescope("run", path)
    assert (result.status, "and this machine has 2.0 GiB" in result.err) == (2, True)


def build_nested_loops(depth):
    body = "y0 = Neg(x)"
    for level in range(1, depth + 1):
        inner = f"g (int64 i{level}, bool c{level}, float[?] a{level}) => (bool d{level}, float[?] y{level - 1})"
        body = f'y{level} = Loop(n, "", x) <body = {inner} {{ d{level} = Identity(c{level}) {body} }}>'
    return parse_model(f"g (float[4] x, int64 n) => (float[?] y{depth}) {{ {body} }}")


def test_loop_nesting_limit():
    with pytest.raises(StagescopeError, match="nest 20 deep, and the limit is 6"):
        engine.compile(build_nested_loops(20))


@pytest.mark.parametrize("shape", ["x:4", "x:1~8"])
def test_loop_iteration_limit(shape, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOOP_ITERATIONS", 10)
    model = engine.compile(build_nested_loops(2), input_shape=shape).load()
    x = np.ones(4, np.float32)
    assert model.run({"x": x, "n": 10})["y2"].tolist() == [-1] * 4
    with pytest.raises(StagescopeError, match="has not ended after 10 iterations"):
        model.run({"x": x, "n": 11})


@pytest.mark.parametrize("arguments", [("--host", "a b"), ("--prefix", "a?b")])
def test_invalid_host_or_prefix_is_rejected(arguments, stagescope):
    assert "cannot be" in stagescope("view", "--no-browser", *arguments).err


@pytest.mark.parametrize("cgroup_limit", ["max", str(1 << 30)])
def test_cgroup_memory_limit_is_applied(cgroup_limit, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{cgroup_limit}\n")
    monkeypatch.setattr(limits, "_CGROUP_LIMIT_PATH", tmp_path / "memory.max")
    expected_bytes = psutil.virtual_memory().total if cgroup_limit == "max" else 1 << 30
    assert limits.get_host_memory_bytes.__wrapped__() == expected_bytes
