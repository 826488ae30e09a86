"""Integers stay exact when they are evaluated together with the unknown sizes of a dynamic shape."""

import numpy as np
import pytest

import engine
from tests.support.models import generate_normal, parse_model, run_onnxruntime

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
LARGE_VALUES = [INT64_MAX, INT64_MIN, 2**53 + 1, -(2**53) - 1, 2**62 + 3, 2**31 + 5]


def compile_and_compare(nodes, output_type, **constants):
    """`mixed` is [batch, 8, *values]. Return the op types that are left after folding."""
    text = f"g (float[n,8] x) => ({output_type} y) {{ s = Shape(x) mixed = Concat<axis=0>(s, values) {nodes} }}"
    model = parse_model(text, zero=[0], one=[1], two=[2], three=[3], **constants)
    compilation = engine.compile(model, input_shape="x:-1,8")
    for batch in (1, 3):
        feeds = {"x": generate_normal(batch, 8)}
        np.testing.assert_array_equal(
            compilation.load().check(feeds)["y"], run_onnxruntime(model, feeds)["y"], strict=True
        )
    return {node.op for node in compilation.history["prepare"].graph} - {"Data", "Const", "NetOutput"}


@pytest.mark.parametrize("value", LARGE_VALUES)
@pytest.mark.parametrize(
    ("nodes", "output_type"),
    [
        ("y = Gather(mixed, two)", "int64[1]"),
        ("u = Unsqueeze(mixed, zero) q = Squeeze(u, zero) y = Slice(q, one, three)", "int64[2]"),
        ("t = Add(mixed, one) y = Gather(t, two)", "int64[1]"),
        ("t = Sub(mixed, three) y = Gather(t, two)", "int64[1]"),
        ("t = Mul(mixed, three) y = Gather(t, two)", "int64[1]"),
        ("t = Cast<to=6>(mixed) y = Gather(t, two)", "int32[1]"),
        ("t = Cast<to=6>(mixed) w = Cast<to=7>(t) y = Gather(w, two)", "int64[1]"),
    ],
)
def test_known_elements_fold_to_exact_constants(nodes, output_type, value):
    assert compile_and_compare(nodes, output_type, values=[value]) == set()


def test_unknown_elements_stay_unknown_through_broadcasting():
    nodes = "n = Gather(mixed, zero) t = Sub(mixed, n) y = Gather(t, two)"
    assert "Sub" in compile_and_compare(nodes, "int64[1]", values=[INT64_MAX])


@pytest.mark.parametrize(
    "limits", [(2, INT64_MAX, 1), (INT64_MIN, 5, 2), (INT64_MAX, INT64_MIN, -1), (1, 2**53 + 1, 3), (-1, INT64_MIN, -2)]
)
@pytest.mark.parametrize("axis", ["zero", "one"])
def test_slice_takes_extreme_limits_that_pass_through_a_dynamic_shape(axis, limits):
    nodes = f"a = Gather(mixed, two) b = Gather(mixed, three) c = Gather(mixed, four) y = Slice(x, a, b, {axis}, c)"
    model = parse_model(
        f"g (float[n,8] x) => (float[?,?] y) {{ s = Shape(x) mixed = Concat<axis=0>(s, values) {nodes} }}",
        values=list(limits), zero=[0], one=[1], two=[2], three=[3], four=[4],
    )  # fmt: skip
    feeds = {"x": np.arange(48, dtype=np.float32).reshape(6, 8)}
    outputs = engine.compile(model, input_shape="x:-1,8").load().check(feeds)
    np.testing.assert_array_equal(outputs["y"], run_onnxruntime(model, feeds)["y"], strict=True)


@pytest.mark.parametrize("start", [2**53 + 1, INT64_MAX - 9, INT64_MIN])
def test_range_counts_exactly_from_a_large_start(start):
    nodes = "a = Gather(mixed, start) n = Gather(mixed, batch) b = Add(a, n) y = Range(a, b, step)"
    text = f"g (float[n,8] x) => (int64[?] y) {{ s = Shape(x) mixed = Concat<axis=0>(s, values) {nodes} }}"
    model = parse_model(text, values=[start], start=np.int64(2), batch=np.int64(0), step=np.int64(1))
    for shape in ("x:-1,8", "x:3,8"):
        outputs = engine.compile(model, input_shape=shape).load().check({"x": generate_normal(3, 8)})
        assert outputs["y"].tolist() == [start, start + 1, start + 2]
