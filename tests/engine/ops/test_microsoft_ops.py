"""Each of onnxruntime's own ops, against its CPU kernel or, where it has none, the same work in standard ops."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import engine
from tests.support.models import CHIPS, ORIGIN, build_value_info, compute_max_error, parse_model, run_onnxruntime

RNG = np.random.default_rng(0)
SCALE, ZERO_POINT = np.float32(0.02), np.uint8(120)


def draw_float32(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def draw_uint8(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def draw_int8(*shape):
    """Within 7 bits, since onnxruntime's sums of full ones saturate on some processors."""
    return RNG.integers(-63, 64, shape, np.int8)


def draw_scales(*shape):
    return RNG.uniform(0.002, 0.01, shape).astype(np.float32)


def draw_ids(top, *shape):
    return RNG.integers(0, top, shape, np.int32)


def draw_quantized(*shape):
    return [draw_uint8(*shape), SCALE, ZERO_POINT]


MASK, X, QKV = (
    np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]),
    draw_float32(2, 5, 32),
    [draw_float32(32, 96) / 6, draw_float32(96)],
)
ROTARY = [np.cos(draw_float32(16, 8)), np.sin(draw_float32(16, 8))]
GROUPED = {"num_heads": 4, "kv_num_heads": 2}
STEP = [
    draw_float32(2, 1, 64),
    draw_float32(2, 1, 32),
    draw_float32(2, 1, 32),
    draw_float32(2, 2, 6, 16),
    draw_float32(2, 2, 6, 16),
    np.int32([6, 3]),
    np.int32(7),
]
PROMPT = [
    draw_float32(2, 5, 64),
    draw_float32(2, 5, 32),
    draw_float32(2, 5, 32),
    None,
    None,
    np.int32([4, 4]),
    np.int32(5),
]
TABLES = [draw_float32(20, 16), draw_float32(8, 16), draw_float32(2, 16), draw_float32(16), draw_float32(16)]
# (op, inputs, attributes, outputs)
CASES = [
    ("Gelu", [X], {}, 1),
    ("FastGelu", [X], {}, 1),
    ("FastGelu", [X, draw_float32(32)], {}, 1),
    ("BiasGelu", [X, draw_float32(32)], {}, 1),
    ("QuickGelu", [X], {"alpha": 1.3}, 1),
    (
        "SkipLayerNormalization",
        [X, draw_float32(2, 5, 32), draw_float32(32), draw_float32(32), draw_float32(32)],
        {"epsilon": 1e-5},
        "y,,,sum",
    ),
    ("SkipLayerNormalization", [X, draw_float32(5, 32), draw_float32(32)], {}, 1),
    ("SkipSimplifiedLayerNormalization", [X, draw_float32(2, 5, 32), draw_float32(32)], {"epsilon": 1e-5}, "y,,,sum"),
    ("SimplifiedLayerNormalization", [X, draw_float32(32)], {"axis": -1}, 1),
    ("EmbedLayerNormalization", [draw_ids(20, 2, 5), draw_ids(2, 2, 5), *TABLES, MASK], {}, 3),
    (
        "EmbedLayerNormalization",
        [draw_ids(20, 2, 5), None, *TABLES[:2], None, *TABLES[3:], None, draw_ids(8, 1, 5)],
        {},
        2,
    ),
    ("FusedMatMul", [X, draw_float32(2, 7, 32)], {"transB": 1, "alpha": 0.25}, 1),
    (
        "FusedMatMul",
        [draw_float32(4, 2, 3, 5), draw_float32(4, 2, 3, 6)],
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
        1,
    ),
    (
        "FusedGemm",
        [draw_float32(3, 8), draw_float32(5, 8), draw_float32(5)],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
        1,
    ),
    (
        "FusedConv",
        [draw_float32(1, 3, 6, 6), draw_float32(4, 3, 3, 3), draw_float32(4)],
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
        1,
    ),
    (
        "FusedConv",
        [draw_float32(1, 3, 6, 6), draw_float32(4, 3, 1, 1), draw_float32(4), draw_float32(1, 4, 6, 6)],
        {"activation": "Relu"},
        1,
    ),
    ("Attention", [X, *QKV], {"num_heads": 4, "scale": 0.2}, 1),
    ("Attention", [X, *QKV, MASK], {"num_heads": 4}, 1),
    ("Attention", [X, *QKV, np.int32([3, 5])], {"num_heads": 4}, 1),
    ("Attention", [X, *QKV, np.int32([4, 5, 1, 0])], {"num_heads": 4}, 1),
    (
        "Attention",
        [X, *QKV, draw_ids(2, 2, 5, 5) | np.eye(5, dtype=np.int32), None, draw_float32(1, 4, 5, 5)],
        {"num_heads": 4},
        1,
    ),
    (
        "Attention",
        [X, *QKV, np.ones((2, 8), np.int32), draw_float32(2, 2, 4, 3, 8)],
        {"num_heads": 4, "unidirectional": 1},
        2,
    ),
    ("Attention", [X, *QKV], {"num_heads": 4, "qkv_hidden_sizes": [24, 24, 48]}, 1),
    ("MultiHeadAttention", [X, draw_float32(2, 7, 32), draw_float32(2, 7, 16), draw_float32(80)], {"num_heads": 4}, 1),
    (
        "MultiHeadAttention",
        [X, draw_float32(2, 5, 32), draw_float32(2, 5, 32), None, MASK, draw_float32(2, 1, 5, 5)],
        {"num_heads": 4},
        1,
    ),
    ("MultiHeadAttention", [X, draw_float32(2, 4, 7, 8), draw_float32(2, 4, 7, 8)], {"num_heads": 4}, 1),
    (
        "MultiHeadAttention",
        [X, X * 2, -X, draw_float32(96), None, None, draw_float32(2, 4, 3, 8), draw_float32(2, 4, 3, 8)],
        {"num_heads": 4, "unidirectional": 1},
        3,
    ),
    ("GroupQueryAttention", PROMPT, GROUPED, 3),
    ("GroupQueryAttention", [*PROMPT, *ROTARY], {**GROUPED, "do_rotary": 1, "local_window_size": 2}, 3),
    (
        "GroupQueryAttention",
        [draw_float32(2, 5, 128), None, None, *PROMPT[3:]],
        {**GROUPED, "softcap": 2.0, "smooth_softmax": 1},
        3,
    ),
    ("GroupQueryAttention", [*STEP, *ROTARY], {**GROUPED, "do_rotary": 1, "rotary_interleaved": 1}, 3),
    (
        "GroupQueryAttention",
        [*STEP, *ROTARY, np.int64([[9], [2]]), draw_float32(2, 1, 1, 7), draw_float32(4)],
        {**GROUPED, "do_rotary": 1},
        3,
    ),
    ("RotaryEmbedding", [X, np.int64([3]), *ROTARY], {}, 1),
    (
        "RotaryEmbedding",
        [draw_float32(2, 3, 5, 32), np.int64(draw_ids(16, 2, 5)), *ROTARY],
        {"interleaved": 1, "rotary_embedding_dim": 16, "num_heads": 3},
        1,
    ),
    (
        "MatMulNBits",
        [draw_float32(2, 40), draw_uint8(6, 3, 8), draw_scales(6, 3)],
        {"K": 40, "N": 6, "block_size": 16, "bits": 4},
        1,
    ),
    (
        "MatMulNBits",
        [draw_float32(2, 48), draw_uint8(6, 3, 8), draw_scales(18), draw_uint8(12), None, draw_float32(6)],
        {"K": 48, "N": 6, "block_size": 16},
        1,
    ),
    (
        "MatMulNBits",
        [X, draw_uint8(6, 1, 32), draw_scales(6, 1), draw_uint8(6, 1)],
        {"K": 32, "N": 6, "block_size": 32, "bits": 8},
        1,
    ),
    ("GatherBlockQuantized", [draw_uint8(9, 16), draw_ids(9, 2, 3), draw_scales(9, 2)], {"block_size": 16}, 1),
    (
        "GatherBlockQuantized",
        [draw_uint8(9, 32), draw_ids(9, 4), draw_scales(9, 2), draw_uint8(9, 2)],
        {"block_size": 16, "bits": 8},
        1,
    ),
    (
        "GatherBlockQuantized",
        [(draw_int8(32, 4) // 8).astype(ml_dtypes.int4), draw_ids(32, 5), draw_scales(2, 4)],
        {"block_size": 16, "quantize_axis": 0},
        1,
    ),
    ("DynamicQuantizeMatMul", [X, draw_int8(32, 6), draw_scales(6), np.zeros(6, np.int8), draw_float32(6)], {}, 1),
    (
        "MatMulIntegerToFloat",
        [draw_uint8(5, 32), draw_int8(32, 6), SCALE, draw_scales(6), ZERO_POINT, None, draw_float32(6)],
        {},
        1,
    ),
    (
        "QGemm",
        [
            *draw_quantized(5, 8),
            draw_int8(6, 8),
            draw_scales(6),
            np.zeros(6, np.int8),
            draw_ids(99, 6),
            SCALE,
            ZERO_POINT,
        ],
        {"transB": 1},
        1,
    ),
    ("QGemm", [*draw_quantized(5, 8), draw_int8(8, 6), SCALE, np.int8(0)], {"alpha": 0.5}, 1),
    (
        "QAttention",
        [draw_uint8(2, 5, 32), draw_int8(32, 96), draw_float32(96), SCALE, SCALE / 4, MASK, ZERO_POINT, np.int8(0)],
        {"num_heads": 4},
        1,
    ),
    (
        "QEmbedLayerNormalization",
        [
            draw_ids(20, 2, 5),
            draw_ids(2, 2, 5),
            *(draw_uint8(*t.shape) for t in TABLES),
            MASK,
            *[SCALE] * 5,
            *[ZERO_POINT] * 5,
        ],
        {},
        2,
    ),
    (
        "DynamicQuantizeLSTM",
        [
            draw_float32(3, 1, 8),
            draw_int8(2, 8, 16),
            draw_int8(2, 4, 16),
            draw_float32(2, 32),
            None,
            None,
            None,
            None,
            draw_scales(2),
            np.int8([0, 0]),
            draw_scales(2, 16),
            np.zeros((2, 16), np.int8),
        ],
        {"hidden_size": 4, "direction": "bidirectional"},
        3,
    ),
    *(
        (name, [*draw_quantized(2, 3, 8), *draw_quantized(8), SCALE * 2.1, ZERO_POINT], {}, 1)
        for name in ("QLinearAdd", "QLinearMul")
    ),
    ("QLinearSigmoid", [*draw_quantized(4, 8), SCALE / 4, np.uint8(0)], {}, 1),
    ("QLinearLeakyRelu", [*draw_quantized(4, 8), SCALE, np.uint8(30)], {"alpha": 0.13}, 1),
    ("QLinearSoftmax", [*draw_quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 11}, 1),
    ("QLinearGlobalAveragePool", [*draw_quantized(1, 5, 5, 4), SCALE / 3, ZERO_POINT], {"channels_last": 1}, 1),
    (
        "QLinearAveragePool",
        [*draw_quantized(1, 4, 6, 6), SCALE / 1.3, ZERO_POINT],
        {"kernel_shape": [3, 3], "strides": [2, 2]},
        1,
    ),
    ("QLinearConcat", [SCALE * 1.3, ZERO_POINT, *draw_quantized(2, 3), *draw_quantized(2, 5)], {"axis": 1}, 1),
    ("QLinearWhere", [MASK > 0, *draw_quantized(2, 5), *draw_quantized(5), SCALE * 1.3, ZERO_POINT], {}, 1),
    ("QuantizeLinear", [X, SCALE / 90, np.int16(5)], {}, 1),
    ("DequantizeLinear", draw_quantized(3, 4), {}, 1),
]


def build_single_op_model(op, inputs, attrs, outputs):
    """Return `(model, feeds)`. Input 0 and inputs of rank above 2 are feeds; the others are constants."""
    names = [f"x{slot}" if x is not None else "" for slot, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in arrays.items() if (name == "x0" or x.ndim > 2) and x.dtype.isbuiltin == 1}
    results = outputs.split(",") if isinstance(outputs, str) else [f"y{index}" for index in range(outputs)]
    node = onnx.helper.make_node(
        op, names, results, domain="" if op == "SimplifiedLayerNormalization" else "com.microsoft", **attrs
    )
    graph = onnx.helper.make_graph(
        [node],
        op,
        [build_value_info(*item) for item in feeds.items()],
        [onnx.ValueInfoProto(name=y) for y in results if y],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def assert_matches(model, feeds, expected):
    dynamic = {name: (-1, *x.shape[1:]) for name, x in feeds.items() if x.ndim}
    for chip, options in zip(CHIPS, ({"input_shape": dynamic}, {}), strict=True):
        for precision, limit in ((ORIGIN, 1e-5), ({}, 0.005)):
            actual = engine.compile(model, soc_version=chip, **precision, **options).load().check(feeds)
            is_stepped = any(x.dtype == np.uint8 for x in expected.values())  # a half may round either way
            assert compute_max_error(actual, expected) < (0.004 if is_stepped else limit)


@pytest.mark.parametrize("case", CASES, ids=[f"{index}-{case[0]}" for index, case in enumerate(CASES)])
def test_op_matches_cpu_kernel(case):
    model, feeds = build_single_op_model(*case)
    assert_matches(model, feeds, run_onnxruntime(model, feeds))


TO_FIRST, TO_LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
NORM = f"a = {TO_FIRST}(s) b = GroupNormalization<num_groups=2>(a, x1, x2) c = {TO_LAST}(b)"
DECOMPOSITIONS = [
    ("BiasAdd", [X, draw_float32(32), draw_float32(2, 5, 32)], {}, "y0 = Sum(x0, x1, x2)"),
    (
        "BiasSplitGelu",
        [X, draw_float32(32)],
        {},
        "s = Add(x0, x1) a, b = Split<axis=2, num_outputs=2>(s) g = Gelu(b) y0 = Mul(a, g)",
    ),
    (
        "GemmFastGelu",
        [X, draw_float32(32, 6), draw_float32(6)],
        {},
        'p = MatMul(x0, x1) s = Add(p, x2) y0 = Gelu<approximate="tanh">(s)',
    ),
    (
        "NhwcConv",
        [draw_float32(1, 6, 5, 3), draw_float32(4, 3, 2, 3), draw_float32(4)],
        {"strides": [2, 1]},
        f"a = {TO_FIRST}(x0) w = {TO_FIRST}(x1) c = Conv<strides=[2,1]>(a, w, x2) y0 = {TO_LAST}(c)",
    ),
    (
        "GroupNorm",
        [draw_float32(2, 3, 3, 8), draw_float32(8), draw_float32(8)],
        {"groups": 2, "activation": 1},
        f"s = Identity(x0) {NORM} d = Sigmoid(c) y0 = Mul(c, d)",
    ),
    (
        "SkipGroupNorm",
        [draw_float32(2, 3, 3, 8), draw_float32(8), draw_float32(8), draw_float32(2, 1, 1, 8), draw_float32(8)],
        {"groups": 2, "activation": 0},
        f"s = Sum(x0, x3, x4) {NORM} y0 = Identity(c)",
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "text"), DECOMPOSITIONS, ids=[case[0] for case in DECOMPOSITIONS])
def test_op_matches_decomposition(op, inputs, attrs, text):
    model, feeds = build_single_op_model(op, inputs, attrs, 1)
    decomposed = parse_model(
        f"g () => (float[] y0) {{ {text} }}", 21, **{f"x{slot}": x for slot, x in enumerate(inputs)}
    )
    assert_matches(model, feeds, run_onnxruntime(decomposed, {}))


def test_relative_position_bias_uses_the_buckets_of_t5():
    table = np.arange(8, dtype=np.float32)[:, None]
    attrs = {"max_distance": 16, "is_bidirectional": 1}
    model, feeds = build_single_op_model("RelativePositionBias", [table, np.int64(20), np.int64(20)], attrs, 1)
    (bias,) = engine.compile(model).load().run(feeds)["y0"][0]
    # Distances 0 and 1 are exact, and the next bucket ends at 2 * sqrt(16 / 2).
    assert bias[0].tolist() == [0, 5, *[6] * 4, *[7] * 14]
    assert bias[:, 0].tolist() == [0, 1, *[2] * 4, *[3] * 14]
