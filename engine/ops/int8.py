"""The device's signed quantization ops, and the cube ops that multiply int8 into int32."""

import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, INT8, INT32, UINT8, Array, DType, Shape
from engine.ops.conv import CONV_FIELDS, build_conv_ge_types, infer_conv_shape
from engine.ops.device import compiler_op
from engine.ops.linalg import MATMUL_GE_TYPES, count_matmul_work, infer_matmul_shape
from engine.ops.packing import decode_weight
from engine.ops.quant import broadcast_along_axis, conv_integer, dynamic_quantize, matmul_integer
from engine.ops.registry import MatrixWork
from engine.ops.shapes import build_dtype_rule, infer_same_shape

QUANT, ANTI_QUANT, DEQUANT, REQUANT = "AscendQuant", "AscendAntiQuant", "AscendDequant", "AscendRequant"
INT8_CONV, INT8_MATMUL = "Int8Conv", "Int8MatMul"
FLIP_SIGN = "FlipSign"
SPARSE, COMPRESSED = "weight_sparse_4_2", "weight_unzip"


def _round_to_int8(values: Array, offset: int) -> Array:
    return np.asarray(np.clip(np.rint(values) + offset, -128, 127))


def _get_dtype_attribute(*_: object, dtype: DType, **__: object) -> DType:
    return dtype


@compiler_op(QUANT, "elementwise", infer_same_shape, dtype=build_dtype_rule(INT8), passes=3)
def quant(x: Array, *, step: float, offset: int) -> Array:
    return _round_to_int8(x / np.float32(step), offset)


@compiler_op(ANTI_QUANT, "elementwise", infer_same_shape, dtype=_get_dtype_attribute, typed_by_output=True, passes=3)
def anti_quant(x: Array, *, step: float, offset: int, dtype: DType) -> Array:
    return np.asarray((x.astype(FLOAT32) - np.float32(offset)) * np.float32(step))


@compiler_op(
    DEQUANT,
    "elementwise",
    infer_same_shape,
    dtype=_get_dtype_attribute,
    typed_by_output=True,
    exact_inputs=(1, 2),
    passes=2,
)
def dequant(sums: Array, scale: Array, bias: Array | None = None, *, dtype: DType) -> Array:
    values = sums.astype(FLOAT32) * scale
    return np.asarray(values if bias is None else values + bias)


@compiler_op(REQUANT, "elementwise", infer_same_shape, dtype=build_dtype_rule(INT8), exact_inputs=(1, 2), passes=3)
def requant(sums: Array, scale: Array, bias: Array | None = None, *, step: float, offset: int, relu_flag: int) -> Array:
    values = dequant(sums, scale, bias, dtype=FLOAT32)
    return quant(np.maximum(values, 0) if relu_flag else values, step=step, offset=offset)


def _flip_signedness(dtype: DType) -> DType:
    return INT8 if dtype == UINT8 else UINT8


@compiler_op(FLIP_SIGN, "elementwise", infer_same_shape, ge="BitwiseXor", dtype=_flip_signedness)
def flip_sign(x: Array) -> Array:
    """Convert between uint8 and int8 by shifting the values by 128."""
    return np.asarray(x.view(UINT8) ^ 0x80).view(_flip_signedness(x.dtype))


@compiler_op(
    "DynamicQuantV2",
    "other",
    lambda x: [x, (), ()],
    dtype=build_dtype_rule(INT8, FLOAT32, INT8),
    exact_results=(1,),
    passes=6,
)
def dynamic_quant(x: Array) -> list[Array]:
    quantized, scale, zero = dynamic_quantize(x)
    return [quantized - 128, scale, flip_sign(zero)]


def _infer_int8_conv_shape(x: Shape, w: Shape, *_: object, **geometry: Any) -> Shape:
    return infer_conv_shape(x, w, **geometry)


_CUBE_FIELDS: dict[str, Any] = {"dtype": build_dtype_rule(INT32), "exact_inputs": (2, 3, 4)}


@compiler_op(INT8_CONV, "cube", _infer_int8_conv_shape, ge=build_conv_ge_types(""), **CONV_FIELDS, **_CUBE_FIELDS)
def int8_conv(x: Array, w: Array, offset: Array | None = None, bias: Array | None = None, **geometry: Any) -> Array:
    sums = conv_integer(x, w, offset, **geometry).astype(INT32)
    return sums if bias is None else sums + broadcast_along_axis(bias, sums, 1)


@compiler_op(
    INT8_MATMUL,
    "cube",
    infer_matmul_shape,
    ge=MATMUL_GE_TYPES,
    formats="breaks",
    matrix_work=count_matmul_work,
    **_CUBE_FIELDS,
)
def int8_matmul(x: Array, w: Array, offset: Array | None = None, bias: Array | None = None) -> Array:
    sums = matmul_integer(x, w, offset).astype(INT32)
    return sums if bias is None else sums + bias


def _count_compressed_work(node: Node) -> MatrixWork:
    """Count the work with a compressed weight. The cube unit skips the zeros of a sparse weight."""
    w, y = node.attrs["weight_shape"], node.outputs[0].origin_shape
    if len(w) == 2:
        k, n = w
    else:
        padded_channels = -(-w[1] // 32) * 32
        k, n = padded_channels * math.prod(w[2:]), w[0]
    return MatrixWork(1, math.prod(y) // max(n, 1), k // 2 if node.attrs["alg"] == SPARSE else k, n)


def _register_compressed(name: str, kernel: Any, shape_rule: Any) -> None:
    def infer_shape(x: Shape, *_: object, alg: str, weight_shape: Shape, **geometry: Any) -> Any:
        return shape_rule(x, weight_shape, **geometry)

    @compiler_op(name, "cube", infer_shape, matrix_work=_count_compressed_work, **_CUBE_FIELDS)
    def run_kernel(
        x: Array,
        data: Array,
        offset: Array | None,
        bias: Array | None,
        index: Array,
        *,
        alg: str,
        weight_shape: Shape,
        **geometry: Any,
    ) -> Any:
        return kernel(x, decode_weight(data, index, weight_shape, is_sparse=alg == SPARSE), offset, bias, **geometry)


COMPRESSED_OPS = {INT8_CONV: "Conv2DCompress", INT8_MATMUL: "MatMulV2Compress"}
_register_compressed(COMPRESSED_OPS[INT8_CONV], int8_conv, infer_conv_shape)
_register_compressed(COMPRESSED_OPS[INT8_MATMUL], int8_matmul, infer_matmul_shape)
