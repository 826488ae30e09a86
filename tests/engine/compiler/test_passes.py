"""Rules apply to valid matches, refuse invalid ones with a reason, and preserve the model's outputs."""

import numpy as np
import pytest

import engine
from engine.analysis.history.lineage import trace_lineage
from engine.examples import EXAMPLES
from tests.support.models import CHIPS, ORIGIN, generate_normal, parse_model
from tests.support.rule_assertions import compile_and_verify, join_reasons

CONV_NORM_WEIGHTS = {
    "w": generate_normal(4, 4, 3, 3),
    **{name: 1 + abs(generate_normal(4, seed=seed)) for seed, name in enumerate("sbmv")},
}


def get_ops(compilation, stage):
    return [node.op for node in compilation.history[stage].graph if node.op not in ("Const", "Data", "NetOutput")]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ["residual_cnn", "transformer_block"])
def test_examples_match_onnxruntime(name, chip):
    assert "BatchNormalization" not in get_ops(
        compile_and_verify(EXAMPLES[name].build(), soc_version=chip), "graph_fusion"
    )


def test_prepare_folds_shapes_and_removes_dead_and_duplicate_nodes():
    text = """g (float[2,6] x) => (float[2,6] y) {
        dead = Exp(x) a = Relu(x) b = Relu(x) s = Shape(x) same = Reshape(a, s) y = Add(same, b) }"""
    assert get_ops(compile_and_verify(parse_model(text)), "prepare") == ["Relu", "Add"]


@pytest.mark.parametrize(
    ("second_operand", "expected_ops"), [("x", ["Conv", "Add"]), ("c", ["Conv", "BNInferenceD", "Add"])]
)
def test_batch_norm_folds_unless_conv_has_second_consumer(second_operand, expected_ops):
    text = f"""g (float[1,4,5,5] x) => (float[1,4,5,5] add_7) {{
        c = Conv<pads=[1,1,1,1]>(x, w) n = BatchNormalization(c, s, b, m, v) add_7 = Add(n, {second_operand}) }}"""
    compilation = compile_and_verify(parse_model(text, **CONV_NORM_WEIGHTS))
    assert get_ops(compilation, "graph_fusion") == expected_ops
    assert ("second consumer, add_7" in join_reasons(compilation, "graph_fusion", "refusal")) == (second_operand == "c")


@pytest.mark.parametrize(("fill", "expected_ops"), [(0, ["Conv"]), (1, ["Pad", "Conv"])])
def test_only_zero_padding_folds_into_conv(fill, expected_ops):
    text = "g (float[1,4,5,5] x) => (float[1,4,4,6] y) { p = Pad(x, pads, fill) y = Conv(p, w) }"
    model = parse_model(text, w=CONV_NORM_WEIGHTS["w"], pads=[0, 0, 1, 2, 0, 0, 0, 1], fill=np.float32(fill))
    assert get_ops(compile_and_verify(model), "graph_fusion") == expected_ops


@pytest.mark.parametrize(("bias_shape", "is_folded"), [((4,), True), ((4, 1), False)])
def test_only_per_column_bias_folds_into_matmul(bias_shape, is_folded):
    text = "g (float[4,4] x) => (float[4,4] y) { p = MatMul(x, w) y = Add(p, b) }"
    model = parse_model(text, w=generate_normal(4, 4), b=generate_normal(*bias_shape))
    assert ("Add" not in get_ops(compile_and_verify(model), "graph_fusion")) == is_folded


def test_decomposed_layer_norm_is_fused_with_lineage():
    history = engine.compile("transformer_block", optimization_switch="AddLayerNormFusionPass:off").history
    fused = next(node for node in history["graph_fusion"].graph if node.op == "LayerNormalization")
    first_entry = next(trace_lineage(history, fused.id))
    assert len(first_entry.absorbed) == 9
    assert list(trace_lineage(history, first_entry.absorbed[0].id))[-1].replacement.id == fused.id


def test_trans_data_reason_names_producer_format():
    text = "g (float[1,4,5,5] x) => (float[1,36] y) { conv3 = Conv(x, w) y = Flatten(conv3) }"
    compilation = engine.compile(parse_model(text, w=CONV_NORM_WEIGHTS["w"]))
    assert "TransData inserted because conv3 writes NC1HWC0 and " in join_reasons(compilation, "trans_node_insertion")
    assert compilation.report()["op_types"]["TransData"] == 2


def test_ub_fusion_saves_kernels_and_memory_traffic():
    text = "g (float[64,64] x) => (float[64,64] y) { a = Relu(x) b = Exp(a) y = Mul(a, b) }"
    compilation = compile_and_verify(parse_model(text))
    assert [[member.op for member in node.members] for node in compilation.plan.kernels] == [["Relu", "Exp", "Mul"]]
    assert compilation.plan.sizes["feature"] == 0


def test_explicit_narrowing_cast_is_kept_in_origin_precision():
    model = parse_model("g (float[64] x) => (float[64] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }")
    x = generate_normal(64)
    np.testing.assert_array_equal(engine.compile(model, **ORIGIN).load().run({"x": x})["y"], x.astype(np.float16))


def test_cast_like_preserves_infinite_constant():
    text = "g (float16[2] x) => (float16[2] y) { low = CastLike(c, x) y = Add(x, low) }"
    model = engine.compile(parse_model(text, c=np.float32(-np.inf)), soc_version="Ascend910B4", **ORIGIN).load()
    assert model.run({"x": np.float16([1, 2])})["y"].tolist() == [-np.inf] * 2


def test_negative_pad_may_exceed_input_size():
    model = parse_model("g (float[3] x) => (float[1] y) { y = Pad(x, pads) }", pads=[-4, 2])
    assert engine.compile(model).load().run({"x": np.float32([1, 2, 3])})["y"].tolist() == [0]


def test_symbolic_dimension_propagates_between_inputs():
    compilation = engine.compile("transformer_block", input_shape="input_ids:1,20")
    assert [node.outputs[0].origin_shape for node in compilation.graph.inputs] == [(1, 20), (1, 20)]
    assert compilation.assumptions == []
    assert "sequence = 128" in engine.compile("transformer_block").assumptions[0]
