"""onnxruntime's quantized ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, UINT8, UNKNOWN_RANK, Array, Shape, TensorDesc, count_elements
from engine.ops import movement, pool  # noqa: F401 (they declare the float ops that are wrapped here)
from engine.ops.indexing import infer_gather_shape
from engine.ops.linalg import count_matmul_work, infer_gemm_shape, infer_matmul_shape, matmul
from engine.ops.microsoft.attention import (
    PROJECTED_FIELDS,
    attend_projected,
    build_unsupported_check,
    infer_projected_shapes,
)
from engine.ops.microsoft.layers import (
    MS_PREFIX,
    embed_layer_norm,
    infer_embedding_shapes,
    to_channels_first,
    to_channels_last,
)
from engine.ops.numerics import from_bytes
from engine.ops.quant import broadcast_along_axis, dequantize, dynamic_quantize, matmul_integer, quantize, requantize
from engine.ops.recurrent import RECURRENT_FIELDS, infer_recurrent_shapes, run_lstm
from engine.ops.registry import OPS, MatrixWork, SourceNodeSpec, get_attr, op, register_alias
from engine.ops.shapes import infer_same_shape, replace_axis_size

_PACKED_DTYPES = {2: np.dtype(ml_dtypes.uint2), 4: np.dtype(ml_dtypes.uint4), 8: UINT8}

register_alias(f"{MS_PREFIX}QuantizeLinear", "QuantizeLinear")
register_alias(f"{MS_PREFIX}DequantizeLinear", "DequantizeLinear")


def _register_qlinear(
    name: str, get_slots: Callable[[int], tuple[range, int]], unquantized_count: int = 0, **fields: Any
) -> None:
    """Register `QLinear<name>`: dequantize the inputs, apply the float op `name`, and quantize the result.

    `get_slots` maps the input count to the slots of the quantized inputs, each followed by its scale and zero point,
    and to the slot of the output scale. The first `unquantized_count` inputs are passed unchanged.
    """
    float_op = OPS[name]

    def infer_shape(*shapes: Any, **attrs: Any) -> Shape:
        operand_shapes = [*shapes[:unquantized_count], *(shapes[slot] for slot in get_slots(len(shapes))[0])]
        if attrs.pop("channels_last"):
            return to_channels_last(infer_shape(to_channels_first(shapes[0]), *shapes[1:], channels_last=0, **attrs))
        return float_op.shape(*operand_shapes, **{**float_op.defaults, **attrs})  # type: ignore[return-value]

    def kernel(*inputs: Any, channels_last: int = 0, **attrs: Any) -> Array:
        slots, output_scale_slot = get_slots(len(inputs))
        operands = [dequantize(*inputs[slot : slot + 3]) for slot in slots]
        if channels_last:
            operands = [np.moveaxis(x, -1, 1) for x in operands]
        y = float_op.kernel(*inputs[:unquantized_count], *operands, **attrs)
        y = quantize(y, *inputs[output_scale_slot : output_scale_slot + 2], output_dtype=inputs[slots[0]].dtype)
        return np.moveaxis(y, 1, -1) if channels_last else y

    op(
        f"{MS_PREFIX}QLinear{name}",
        "other",
        infer_shape,
        dtype=lambda *dtypes, **_: dtypes[get_slots(len(dtypes))[0][0]],
        passes=6,
        formats="breaks",
        other_attrs=(*float_op.signature.parameters, *(float_op.other_attrs or ())),
        **fields,
    )(kernel)


def _adapt_softmax(spec: SourceNodeSpec) -> None:
    spec.attrs["flatten"] = int(spec.attrs.pop("opset", 13) < 13)


for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    _register_qlinear(_name, lambda _: (range(1), 3))
for _name in ("Add", "Mul"):
    _register_qlinear(_name, lambda _: (range(0, 6, 3), 6))
_register_qlinear("Softmax", lambda _: (range(1), 3), adapter=_adapt_softmax)
_register_qlinear("Where", lambda _: (range(1, 7, 3), 7), unquantized_count=1)
_register_qlinear("Concat", lambda count: (range(2, count, 3), 0))

_MATMUL_FIELDS: dict[str, Any] = {"formats": "breaks", "matrix_work": count_matmul_work}


@op(f"{MS_PREFIX}MatMulIntegerToFloat", "cube", infer_matmul_shape, typed=2, **_MATMUL_FIELDS)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32) * (a_scale * b_scale)
    return np.asarray(y if bias is None else y + bias)


@op(f"{MS_PREFIX}DynamicQuantizeMatMul", "cube", infer_matmul_shape, **_MATMUL_FIELDS)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    quantized, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero, b_zero, bias)


def _count_qgemm_work(node: Node) -> MatrixWork:
    m, n = node.outputs[0].origin_shape
    return MatrixWork(1, m, math.prod(node.get_input_desc(3).origin_shape) // max(n, 1), n)


@op(
    f"{MS_PREFIX}QGemm",
    "cube",
    lambda a, _s, _z, b, *_, **attrs: infer_gemm_shape(a, b, **attrs),
    formats="breaks",
    dtype=lambda *types, **_: types[8] if len(types) > 8 else FLOAT32,
    matrix_work=_count_qgemm_work,
)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Any = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero) + (0 if c is None else c)
    scale = alpha * a_scale * b_scale
    return np.asarray(sums * scale) if y_zero is None else requantize(sums, scale / y_scale, y_zero)


@op(
    f"{MS_PREFIX}QAttention",
    "cube",
    lambda x, w, *rest, **attrs: infer_projected_shapes(x, w, (*rest, *[None] * 7)[6], **attrs),
    typed=2,
    **PROJECTED_FIELDS,
)
def quantized_attention(
    x: Array,
    w: Array,
    b: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Array]:
    qkv = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, b)
    return attend_projected(qkv, mask, past, None, num_heads=num_heads, **attrs)


@op(
    f"{MS_PREFIX}QEmbedLayerNormalization",
    "norm",
    infer_embedding_shapes,
    typed=8,
    formats="breaks",
    dtype=lambda ids, *_, **__: [FLOAT32, ids],
)
def quantized_embedding(ids: Array, segments: Array | None, *rest: Any, epsilon: float = 1e-12) -> list[Array]:
    """`rest` holds five tables and a mask, then the scale of each table, then the zero point of each."""
    tables: list[Any] = [None if rest[i] is None else dequantize(rest[i], rest[6 + i], rest[11 + i]) for i in range(5)]
    word_table, position_table, segment_table, scale, shift = tables
    return embed_layer_norm(
        ids, segments, word_table, position_table, segment_table, scale, shift, rest[5], epsilon=epsilon
    )


@op(
    f"{MS_PREFIX}DynamicQuantizeLSTM",
    "other",
    lambda x, w, r, *_, **attrs: infer_recurrent_shapes(x, w, (r[0], r[2], r[1]), **attrs),
    **{**RECURRENT_FIELDS, "other_attrs": (*RECURRENT_FIELDS["other_attrs"], "input_forget")},
)
def quantized_lstm(x: Array, w: Array, r: Array, *rest: Any, direction: str = "forward", **attrs: Any) -> list[Array]:
    *states, w_scale, w_zero, r_scale, r_zero = rest
    return run_lstm(
        lambda index, operand: dynamic_quantize_matmul(operand, w[index], w_scale[index], w_zero[index]),
        lambda index, operand: dynamic_quantize_matmul(operand, r[index], r_scale[index], r_zero[index]),
        r.shape[1],
        direction,
        0,
        attrs.pop("input_forget", 0),
        x,
        *states,
        **attrs,
    )


def _unpack_integers(packed: Array, bits: int) -> Array:
    """Unpack the integers of `bits` bits from the bytes on the last axis of `packed`."""
    shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    return from_bytes(np.ascontiguousarray(packed).reshape(-1), _PACKED_DTYPES[bits], shape).view(UINT8)


def _count_n_bits_work(node: Node) -> MatrixWork:
    return MatrixWork(1, math.prod(node.get_input_desc(0).origin_shape[:-1]), node.attrs["K"], node.attrs["N"])


def _find_unsupported_packing(node: Node) -> str | None:
    bits = node.attrs.get("bits", 4)
    return build_unsupported_check("weight_prepacked", g_idx=4)(node) if bits in _PACKED_DTYPES else f"{bits} bits"


@op(
    f"{MS_PREFIX}MatMulNBits",
    "cube",
    lambda a, *_, K, N, **__: infer_matmul_shape(a, (K, N)),
    ge="WeightQuantBatchMatmulV2",
    formats="breaks",
    unsupported=_find_unsupported_packing,
    matrix_work=_count_n_bits_work,
)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: object = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` permits a less precise product but does not require one, so it is ignored."""
    w = _unpack_integers(b.reshape(N, -1), bits).reshape(N, -1, block_size).astype(a.dtype)
    if zeros is not None:
        zeros = (
            _unpack_integers(zeros.reshape(N, -1), bits)[:, : w.shape[1]]
            if zeros.dtype == UINT8
            else zeros.reshape(N, -1)
        )
    w -= 1 << bits - 1 if zeros is None else zeros[..., None]
    w *= scales.reshape(N, -1, 1)
    return matmul(a, w.reshape(N, -1)[:, :K].T, bias)


def _infer_gather_outputs(node: Node, inputs: Sequence[TensorDesc], get_value: object) -> tuple[TensorDesc]:
    x, indices, scales, *_ = inputs
    shape = x.origin_shape
    if x.dtype == UINT8:
        shape = replace_axis_size(shape, -1, count_elements([shape[-1], 8 // get_attr(node, "bits")]))
    shape = infer_gather_shape(shape, indices.origin_shape, axis=get_attr(node, "gather_axis"))
    return (
        TensorDesc.from_origin(scales.origin_dtype, UNKNOWN_RANK if indices.origin_shape == UNKNOWN_RANK else shape),
    )


@op(
    f"{MS_PREFIX}GatherBlockQuantized",
    "move",
    infer_same_shape,
    describe=_infer_gather_outputs,
    formats="breaks",
    unsupported=_find_unsupported_packing,
)
def gather_blocks(
    x: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """A uint8 `x` holds packed integers, whose default zero point is the middle of their range."""
    default_zero = 1 << bits - 1 if x.dtype == UINT8 else 0
    if default_zero:
        x = _unpack_integers(x, bits)
        if zeros is not None:
            zeros = _unpack_integers(zeros, bits)[..., : scales.shape[-1]]
    zeros = np.full(scales.shape, default_zero) if zeros is None else zeros
    rows = indices.reshape(-1)
    axis = gather_axis % x.ndim
    blocks = rows % x.shape[axis] // block_size if axis == quantize_axis % x.ndim else rows
    y = np.take(x, rows, axis).astype(FLOAT32)
    zeros, scales = (np.take(values, blocks, axis, mode="wrap").astype(FLOAT32) for values in (zeros, scales))
    if blocks is rows:
        zeros, scales = (broadcast_along_axis(values, y, quantize_axis, block_size) for values in (zeros, scales))
    return np.reshape((y - zeros) * scales, infer_gather_shape(x.shape, indices.shape, axis=axis))
