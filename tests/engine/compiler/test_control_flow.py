"""If, Loop and Scan against onnxruntime, as jumps in a task list and in an execute graph."""

import threading

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import CancelledError
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import (
    CHIPS,
    ORIGIN,
    compute_max_error,
    generate_control_flow_model,
    generate_normal,
    parse_model,
    run_onnxruntime,
)

WEIGHTS = {
    "w": generate_normal(4, 4, seed=1) / 2,
    "k": generate_normal(4, 4, 3, 3) / 6,
    "zero": np.float32(0),
    "three": np.int64(3),
}
NESTED = """g (int64 n, bool c, float[3,4] x) => (float[3,4] y) {
    y = Loop(n, "", x) <body = outer (int64 i, bool go, float[3,4] v) => (bool more, float[3,4] next) {
        more = Identity(go)
        next = If(c) <
            then_branch = t () => (float[3,4] a) {
                a = Loop(i, "", v) <body = inner (int64 j, bool on, float[3,4] u) => (bool again, float[3,4] r) {
                    again = Identity(on) p = MatMul(u, w) q = Add(p, x) r = Tanh(q) }> },
            else_branch = e () => (float[3,4] b) { b = Sub(v, x) }> }> }"""
LOOP_WITH_SWAPPED_STATE = """g (int64 n, float[3,4] x) => (float[3,4] y, float[3,4] z) {
    other = Neg(x)
    y, z = Loop(n, "", x, other) <body = b (int64 i, bool go, float[3,4] a, float[3,4] b)
        => (bool m, float[3,4] p, float[3,4] q) {
        m = Identity(go) p = Identity(b) q = Identity(a) }> }"""
LOOP_WITH_SCAN_OUTPUT = """g (int64 n, bool c, float[3,4] x) => (float[3,4] y, float[?,3,4] all) {
    y, all = Loop(TRIPS, CONDITION, x) <body = b (int64 i, bool go, float[3,4] v)
        => (bool m, float[3,4] r, float[3,4] row) {
        m = Identity(go) r = MatMul(v, w) row = Relu(r) }> }"""
LOOP_WITH_GROWING_STATE = """g (int64 n, float[3,4] x) => (float[?,4] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[?,4] v) => (bool m, float[?,4] r) {
        m = Less(i, three) p = MatMul(v, w) r = Concat<axis=0>(v, p) }> }"""
UNEQUAL_BRANCH_SHAPES = """g (bool c, float[3,4] x) => (float[?,?] y) { u = If(c) <
    then_branch = t () => (float[3,4] a) { a = MatMul(x, w) },
    else_branch = e () => (float[4,3] b) { b = Transpose(x) }> y = Relu(u) }"""
TWO_STREAMS = """g (int64 n, bool c, float[3,4] x) => (float[3,4] y) {
    y = Loop(n, c, x) <body = b (int64 i, bool go, float[3,4] v) => (bool m, float[3,4] r) {
        m = Identity(go) t = Tanh(v) wide = Cast<to=11>(t) s = Sin(wide) back = Cast<to=1>(s)
        p = MatMul(t, w) e = Softmax(p) r = Add(back, e) }> }"""
SCAN = """g (float[3,4] x) => (float[3] y, float[3,4] all) {
    start = ReduceSum<keepdims=0>(x, one)
    y, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
        scan_output_directions=[1], body = b (float[3] sum, float[3] item) => (float[3] next, float[3] row) {
        t = Tanh(sum) next = Add(t, item) row = Mul(next, item) }> }"""
MODELS = {
    "nested": NESTED,
    "swapping": LOOP_WITH_SWAPPED_STATE,
    "growing": LOOP_WITH_GROWING_STATE,
    "uneven": UNEQUAL_BRANCH_SHAPES,
    "two streams": TWO_STREAMS,
    "scanning": SCAN,
    "collecting": LOOP_WITH_SCAN_OUTPUT.replace("TRIPS, CONDITION", "n, c"),
    "collecting three": LOOP_WITH_SCAN_OUTPUT.replace("TRIPS, CONDITION", 'three, ""'),
}
DYNAMIC_MODELS = {"growing", "uneven", "collecting"}


def build_feeds(model, trip_count, condition):
    values = {"n": np.array(trip_count), "c": np.array(condition), "x": generate_normal(3, 4)}
    return {info.name: values[info.name] for info in model.graph.input}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", MODELS)
def test_control_flow_matches_onnxruntime_including_zero_trips(name, chip):
    model = parse_model(MODELS[name], one=[1], **WEIGHTS)
    origin_precision = engine.compile(model, soc_version=chip, **ORIGIN)
    default_precision = engine.compile(model, soc_version=chip)
    dynamic = engine.compile(model, soc_version=chip, input_shape="x:1~9,4", **ORIGIN)
    assert origin_precision.plan.is_dynamic == (name in DYNAMIC_MODELS)
    loaded_models = origin_precision.load(), dynamic.load()
    for trip_count, condition in ((0, True), (1, True), (5, True), (2, False), (3, True)):
        feeds = build_feeds(model, trip_count, condition)
        expected = run_onnxruntime(model, feeds)
        for loaded in loaded_models:
            assert compute_max_error(loaded.check(feeds), expected) < 1e-5
        run = run_with_verdict(default_precision, feeds, compare_tensors=True)
        assert run.relative_error == pytest.approx(compute_max_error(run.outputs, expected), abs=1e-5)
        assert run.relative_error < 0.01
    for compilation in (default_precision, dynamic):
        assert_events_explain_every_stage(compilation.history)


@pytest.mark.parametrize("seed", range(40))
def test_random_nested_control_flow_matches_onnxruntime(seed):
    model = generate_control_flow_model(seed)
    min_static_op_count = [1, 4, -1][seed % 3]
    for shape in ("x:3,4", "x:-1,4"):
        compilation = engine.compile(
            model, input_shape=shape, static_model_ops_lower_limit=min_static_op_count, **ORIGIN
        )
        assert_events_explain_every_stage(compilation.history)
        loaded = compilation.load()
        for n, c, d in ((0, True, False), (3, False, True), (1, True, True)):
            feeds = {"n": np.array(n), "c": np.array(c), "d": np.array(d), "x": generate_normal(3, 4)}
            assert compute_max_error(loaded.check(feeds), run_onnxruntime(model, feeds)) < 1e-3


def test_while_lowers_to_labels_and_activates_second_stream():
    model = parse_model(TWO_STREAMS, **WEIGHTS)
    compilation = engine.compile(model)
    control_kinds = [task["kind"] for task in compilation.report()["tasks"] if "labels" in task or "streams" in task]
    assert control_kinds == ["label_set", "stream_switch", "label_set", "stream_active", "label_goto", "label_set"]
    slots = compilation.load().execute(build_feeds(model, 4, True)).trace.slots
    assert [slot.task.stream for slot in slots if slot.task.node.op == "Sin" and slot.task.kind == "kernel"] == [1] * 4
    compilation.plan.tasks[:] = [task for task in compilation.plan.tasks if task.kind != "label_goto"]
    feeds = build_feeds(model, 4, True)
    assert compute_max_error(compilation.load().run(feeds), run_onnxruntime(model, feeds)) > 0.05


def test_passes_rewrite_bodies_with_captured_weights():
    text = """g (bool c, float[1,4,5,5] x) => (float[1,4,5,5] y) { y = If(c) <
        then_branch = t () => (float[1,4,5,5] a) {
            p = Conv<pads=[1,1,1,1]>(x, k) q = BatchNormalization(p, s, s, s, s) a = Relu(q) },
        else_branch = e () => (float[1,4,5,5] b) { b = Identity(x) }> }"""
    model = parse_model(text, k=WEIGHTS["k"], s=1 + abs(generate_normal(4)))
    compilation = engine.compile(model)
    kernels = [[member.op for member in task.node.members] for task in compilation.plan.tasks if task.kind == "kernel"]
    assert kernels == [["Cast"], ["TransData"], ["Conv", "Relu"], ["TransData"], ["Cast"]]
    for condition in (True, False):
        feeds = {"c": np.array(condition), "x": generate_normal(1, 4, 5, 5)}
        assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(model, feeds)) < 0.002


def test_statically_dead_branch_is_not_compiled():
    text = """g (float[3,4] x) => (float[3,4] y) { n = Size(x) c = Less(n, three) y = If(c) <
        then_branch = t () => (float[4] a) { a = Squeeze(x, first) },
        else_branch = e () => (float[3,4] b) { b = Neg(x) }> }"""
    compilation = engine.compile(parse_model(text, first=[0], **WEIGHTS), **ORIGIN)
    assert [node.op for node in compilation.plan.kernels] == ["Neg"]


@pytest.mark.parametrize("shape", ["x:3,4", "x:-1,4"])
def test_model_runs_again_after_infinite_loop_is_canceled(shape):
    model = parse_model(TWO_STREAMS.replace("Loop(n,", 'Loop("",'), **WEIGHTS)
    cancel_event = threading.Event()
    loaded = engine.compile(model, input_shape=shape).load()
    threading.Timer(0.2, cancel_event.set).start()
    with pytest.raises(CancelledError):
        loaded.run(build_feeds(model, 0, True), cancel_event)
    np.testing.assert_array_equal(loaded.run(build_feeds(model, 0, False))["y"], generate_normal(3, 4))
