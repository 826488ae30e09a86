"""Recurrent, random and borrowed ops, functions, sequences and narrow types, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.errors import UnsupportedError
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import CHIPS, ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime


@pytest.mark.parametrize(
    ("op", "direction", "extra"),
    [
        (op, direction, extra)
        for op, extras in {
            "RNN": ["clip=0.5"],
            "GRU": ["linear_before_reset=1", "clip=0.5"],
            "LSTM": ["clip=0.5", "input_forget=1"],
        }.items()
        for direction, extra in itertools.product(["forward", "reverse", "bidirectional"], ["layout=0", *extras])
    ],
)
def test_recurrent_ops_with_lengths_and_first_states(op, direction, extra):
    direction_count = 2 if direction == "bidirectional" else 1
    gate_size = {"RNN": 5, "GRU": 15, "LSTM": 20}[op]
    shapes = {"w": (gate_size, 4), "r": (gate_size, 5), "b": (2 * gate_size,), "h": (3, 5), "c": (3, 5), "p": (15,)}
    weights = {
        name: generate_normal(direction_count, *shape, seed=seed) / 2
        for seed, (name, shape) in enumerate(shapes.items())
    }
    lstm_inputs = ", c, p" if op == "LSTM" else ""
    call = f'{op}<hidden_size=5, direction="{direction}", {extra}>(x, w, r, b, n, h{lstm_inputs})'
    model = parse_model(f"g (float[?,3,4] x, int32[3] n) => (float[] y, float[] z) {{ y, z = {call} }}", **weights)
    feeds = {"x": generate_normal(6, 3, 4), "n": np.int32([6, 2, 0])}
    for shape in ("x:6,3,4", "x:-1,3,4"):
        assert (
            compute_max_error(
                engine.compile(model, input_shape=shape).load().check(feeds), run_onnxruntime(model, feeds)
            )
            < 1e-5
        )


def test_reference_op_with_data_dependent_shape():
    model = parse_model("g (float[n] x) => (float[?] y) { r = Round(x) y = Unique(r) }")
    for count in (3, 30):
        history = assert_matches(model, {"x": generate_normal(count)}, input_shape="x:-1").history
    assert any("through onnx.reference" in event.reason for event in history["implementation_judge"].events)


def test_box_suppression_on_many_boxes():
    text = """g (float[2,n,4] boxes, float[2,3,n] scores) => (int64[?,3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    model = parse_model(text, most=[40], overlap=np.float32([0.1]), least=np.float32([-1]))
    assert_matches(
        model, {"boxes": generate_normal(2, 300, 4), "scores": generate_normal(2, 3, 300)}, input_shape="boxes:2,-1,4"
    )


def assert_matches(model, feeds, limit=1e-5, **options):
    compilation = engine.compile(model, **{**ORIGIN, **options})
    expected = run_onnxruntime(model, feeds)
    assert compute_max_error(compilation.load().check(feeds), expected) < limit
    assert run_with_verdict(compilation, feeds).relative_error < limit
    assert_events_explain_every_stage(compilation.history)
    return compilation


def test_local_functions_are_inlined_with_their_scopes_and_defaults():
    text = """g (float[2,3] x) => (float[2,3] y) { h = acme.Block<slope=0.3>(x) y = acme.Block(h) }
        <domain: "acme", opset_import: ["" : 17, "acme": 1]> Block <slope: float = 0.7> (a) => (b)
        { [act] c = acme.Leaky<k: float = @slope>(a) [sum] b = Add(a, c) }
        <domain: "acme", opset_import: ["" : 17]> Leaky <k> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }"""
    model = parse_model(text)
    graph = assert_matches(model, {"x": generate_normal(2, 3)}).imported_graph
    assert [(node.name, node.scope) for node in graph if node.inputs][:-1] == [
        ("h/act/LeakyRelu", ("h", "act")), ("h/sum", ("h",)), ("y/act/LeakyRelu", ("y", "act")), ("y/sum", ("y",)),
    ]  # fmt: skip
    assert len(model.functions) == 2


def test_recursive_function_is_refused():
    text = """g (float[2] x) => (float[2] y) { y = acme.F(x) }
        <domain: "acme", opset_import: ["acme" : 1]> F (a) => (b) { b = acme.F(a) }"""
    with pytest.raises(engine.StagescopeError, match="Function F calls itself"):
        engine.compile(parse_model(text))


@pytest.mark.parametrize("shape", ["x:2,3,4,5", "x:-1,3,-1,5"])
def test_function_op_expands_to_ai_core_ops(shape):
    model = parse_model("g (float[n,3,h,5] x) => (float[] y) { y = MeanVarianceNormalization(x) }")
    compilation = assert_matches(model, {"x": generate_normal(2, 3, 4, 5)}, input_shape=shape)
    parts = [node for node in compilation.history["implementation_judge"].graph if node.inputs and node.outputs]
    assert {(node.scope, node.engine) for node in parts} == {(("y",), "AIcoreEngine")}
    assert {compilation.history.find_source_node(node.id).op for node in parts} == {"MeanVarianceNormalization"}


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (11, "Hardmax<axis=1>(x)"),
        (7, "Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (9, 'Upsample<mode="linear">(x, twice)'),
        (10, "Resize(x, twice)"),
        (18, "GroupNormalization<num_groups=2>(x, pair, pair)"),
        (7, "BatchNormalization<spatial=0>(x, each, each, each, each)"),
        (16, 'GridSample<mode="bicubic", padding_mode="reflection">(x, grid)'),
        (20, 'GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, grid)'),
        (20, 'GridSample<padding_mode="reflection", align_corners=1>(x, grid)'),
        (10, "RoiAlign<output_height=2, output_width=3>(x, boxes, images)"),
        (16, 'RoiAlign<mode="max", sampling_ratio=2, output_height=2>(x, boxes, images)'),
        (18, 'Resize<mode="linear", antialias=1>(x, "", half)'),
        (18, 'Resize<mode="cubic", antialias=1, exclude_outside=1>(x, "", half)'),
    ],
)
def test_legacy_and_rare_op_forms(opset, call):
    weights = {
        "twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.6, 0.4]), "pair": generate_normal(2),
        "each": generate_normal(4, 6, 7) ** 2, "grid": generate_normal(2, 5, 5, 2) * 2,
        "boxes": np.float32([[0, 0, 6, 5], [1.2, 2.5, 1.4, 9], [-3, -2, 4, 4]]), "images": np.int64([0, 1, 1]),
    }  # fmt: skip
    used = {name: value for name, value in weights.items() if name in call}
    model = parse_model(f"g (float[2,4,6,7] x) => (float[] y) {{ y = {call} }}", opset, **used)
    assert_matches(model, {"x": generate_normal(2, 4, 6, 7)})


def test_max_pool_gives_indices_that_max_unpool_takes():
    window = "kernel_shape=[2,2], strides=[2,2]"
    text = f"""g (float[2,3,4,6] x) => (float[] y, int64[] i) {{
        p, i = MaxPool<{window}>(x) y = MaxUnpool<{window}>(p, i) }}"""
    assert_matches(parse_model(text), {"x": generate_normal(2, 3, 4, 6)})


SEQUENCES = {
    "known": """s = SplitToSequence<axis=1, keepdims=0>(x) a = SequenceAt(s, last) t = SequenceInsert(s, a, zero)
        u = SequenceErase(t, one) y = ConcatFromSequence<axis=0, new_axis=1>(u) n = SequenceLength(u)""",
    "chunks": "s = SplitToSequence(x, two) y = SequenceAt(s, last) n = SequenceLength(s)",
    "grown": """e = SequenceEmpty() n = Size(x)
        s = Loop(two, "", e) <body = b (int64 i, bool go, seq(float[]) old) => (bool on, seq(float[]) new) {
            on = Identity(go) f = Cast<to=1>(i) v = Add(x, f) new = SequenceInsert(old, v) }>
        c = ConcatFromSequence<axis=1>(s) y = Relu(c)""",
}


@pytest.mark.parametrize("shape", ["x:5,3", "x:-1,-1"])
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences_inside_a_model(name, shape):
    numbers = {key: np.int64(value) for key, value in {"last": -1, "zero": 0, "one": 1, "two": 2}.items()}
    model = parse_model(f"g (float[?,?] x) => (float[] y, int64 n) {{ {SEQUENCES[name]} }}", **numbers)
    compilation = assert_matches(model, {"x": generate_normal(5, 3)}, input_shape=shape)
    assert compilation.plan.is_dynamic == ("-1" in shape or name == "grown")
    assert_matches(model, {"x": generate_normal(5, 3)}, 1e-3, input_shape=shape, precision_mode="force_fp16")


def test_random_ops_are_not_folded_or_merged():
    text = """g (float[200,50] x) => (float[] a, float[] b, float[] c, int32[] d) {
        a = RandomNormalLike<mean=3.0, scale=2.0>(x) b = RandomNormalLike<mean=3.0, scale=2.0>(x)
        c = RandomUniform<shape=[10000], low=-1.0>() d = Multinomial<sample_size=10000>(odds) }"""
    compilation = engine.compile(parse_model(text, odds=np.log(np.float32([[1, 3]]))))
    run = run_with_verdict(compilation)
    a, b, c, d = run.outputs.values()
    assert compilation.summary()["kernel_num"] == 4 and not run.deviates
    statistics = [a.mean(), a.std(), np.corrcoef(a.ravel(), b.ravel())[0, 1], c.min(), c.max(), d.mean()]
    assert statistics == pytest.approx([3, 2, 0, -1, 1, 0.75], abs=0.06)


def test_random_op_in_loop_is_refused():
    text = """g (int64 n, float[2] x) => (float[2] y) { y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] a) =>
        (bool on, float[2] c) { on = Identity(go) r = RandomNormalLike(a) c = Add(a, r) }> }"""
    with pytest.raises(UnsupportedError, match="RandomNormalLike inside a loop"):
        engine.compile(parse_model(text)).load()


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("int4", 1040), ("uint2", 520), ("float8_e4m3fn", 2080)])
def test_narrow_weights_stay_packed(tmp_path, dtype, size, is_external):
    w = np.clip(generate_normal(65, 32) * 2, 0, 3).astype(dtype)
    text = """g (float[3,65] x, float[5,32] s) => (float[3,32] y) {
        d = DequantizeLinear<axis=0, block_size=16>(w, s) y = MatMul(x, d) }"""
    model, feeds = parse_model(text, 25, w=w), {"x": generate_normal(3, 65), "s": generate_normal(5, 32)}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    compilation = engine.compile(tmp_path / "m.onnx", **ORIGIN)
    expected = feeds["x"] @ (w.astype(np.float32) * np.repeat(feeds["s"], 16, 0)[:65])
    assert compute_max_error(compilation.load().check(feeds), {"y": expected}) < 1e-6
    assert [buffer.size_bytes for buffer in compilation.plan.buffers.values() if buffer.space == "weight"] == [size]


def test_sparse_initializer_is_constant():
    model = parse_model("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.int64([1, 5])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    assert_matches(model, {"x": generate_normal(2, 3)})


@pytest.mark.parametrize("chip", CHIPS)
def test_first_nan_node_is_reported(chip):
    model = parse_model(
        "g (float[4] x) => (float[4] y) { tiny = Mul(x, x) ratio = Div(tiny, tiny) y = Softmax(ratio) }"
    )
    run = run_with_verdict(engine.compile(model, soc_version=chip), {"x": np.float32([1, 2, 1e-5, 3])})
    assert run.deviates and run.report()["overflows"] == ["ratio"]
    assert "1 value became NaN" in run.report()["verdict"]
