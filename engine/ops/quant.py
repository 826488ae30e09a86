"""Linear quantization: real = (integer - zero point) * scale."""

from typing import Any

import ml_dtypes
import numpy as np

from engine.ir.tensor import FLOAT32, FLOAT64, INT32, INT64, UINT8, Array, DType, Shape, is_integer
from engine.ops.conv import CONV_FIELDS, conv, infer_conv_shape
from engine.ops.linalg import count_matmul_work, infer_matmul_shape, matmul
from engine.ops.numerics import saturate_float
from engine.ops.registry import op
from engine.ops.shapes import build_dtype_rule, infer_same_shape, normalize_axis


def broadcast_along_axis(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Reshape per-tensor, per-axis or per-block `values` to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        return np.take(values, np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *(1,) * (x.ndim - 1 - axis))


def _infer_quantized_dtype(
    x: DType, scale: DType, zero: DType | None = None, *, output_dtype: DType | None, **_: object
) -> DType:
    if zero is not None:
        return zero
    return UINT8 if output_dtype is None else output_dtype


_LINEAR_FIELDS: dict[str, Any] = {"dtype_attrs": ("output_dtype", "precision"), "passes": 4}


@op("QuantizeLinear", "other", infer_same_shape, dtype=_infer_quantized_dtype, exact_inputs=(1, 2), **_LINEAR_FIELDS)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Array:
    dtype = _infer_quantized_dtype(
        x.dtype, scale.dtype, None if zero is None else zero.dtype, output_dtype=output_dtype
    )
    x, scale = (operand.astype(precision or FLOAT32, copy=False) for operand in (x, scale))
    values = np.asarray(x / broadcast_along_axis(scale, x, axis, block_size), FLOAT32)
    zero_point = 0 if zero is None else broadcast_along_axis(zero.astype(FLOAT32), x, axis, block_size)
    if not is_integer(dtype):
        return saturate_float(values + zero_point, dtype) if saturate else values + zero_point
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(np.clip(np.rint(values) + zero_point, limits.min, limits.max))


def _infer_dequantized_dtype(x: DType, scale: DType, *_: object, output_dtype: DType | None, **__: object) -> DType:
    return output_dtype or scale


@op(
    "DequantizeLinear",
    "other",
    infer_same_shape,
    dtype=_infer_dequantized_dtype,
    typed=1,
    exact_inputs=(0, 2),
    **_LINEAR_FIELDS,
)
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Array:
    values = x.astype(FLOAT32)
    if zero is not None:
        values -= broadcast_along_axis(zero.astype(FLOAT32), x, axis, block_size)
    values *= broadcast_along_axis(scale.astype(FLOAT32), x, axis, block_size)
    return values


@op("DynamicQuantizeLinear", "other", lambda x: [x, (), ()], dtype=build_dtype_rule(UINT8, FLOAT32, UINT8), passes=6)
def dynamic_quantize(x: Array) -> list[Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / np.float32(255) if high != low else 1, FLOAT32)
    zero = np.asarray(np.clip(np.rint(-low / scale), 0, 255), UINT8)
    return [quantize(x, scale, zero), scale, zero]


def _subtract_zero_point(x: Array, zero: Array | None, depth: int) -> Array:
    """Return `x - zero` in a float type that holds any sum of `depth` products exactly.

    numpy has a fast matrix product for floats only.
    """
    wide = x.astype(FLOAT32 if depth * 255 * 255 < 1 << 24 else FLOAT64)
    return wide if zero is None else wide - zero.astype(wide.dtype)


def _wrap_to_int32(sums: Array) -> Array:
    """The accumulator has 32 bits. Only the float64 sums of `_subtract_zero_point` results can exceed them."""
    if sums.dtype == FLOAT64 and max(sums.max(initial=0), -sums.min(initial=0)) >= 1 << 31:
        return sums.astype(INT64).astype(INT32).astype(FLOAT64)
    return sums


def _reshape_per_row(values: Any) -> Any:
    return values[:, None] if values is not None and values.ndim == 1 and values.size > 1 else values


@op(
    "MatMulInteger",
    "cube",
    infer_matmul_shape,
    dtype=build_dtype_rule(INT32),
    formats="breaks",
    matrix_work=count_matmul_work,
)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return _wrap_to_int32(
        matmul(
            _subtract_zero_point(a, _reshape_per_row(a_zero), a.shape[-1]), _subtract_zero_point(b, b_zero, a.shape[-1])
        )
    )


def _infer_conv_integer_shape(x: Shape, w: Shape, *_: object, **geometry: Any) -> Shape:
    return infer_conv_shape(x, w, **geometry)


@op("ConvInteger", "cube", _infer_conv_integer_shape, dtype=build_dtype_rule(INT32), **CONV_FIELDS)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **geometry: Any
) -> Array:
    if w_zero is not None:
        w_zero = broadcast_along_axis(w_zero, w, 0)
    depth = w[0].size
    return _wrap_to_int32(
        conv(_subtract_zero_point(x, x_zero, depth), _subtract_zero_point(w, w_zero, depth), **geometry)
    )


def requantize(sums: Array, scale: Array, y_zero: Array) -> Array:
    """Quantize `sums`. `scale` is the size of one unit of `sums` in quantization steps of the result."""
    return quantize(sums.astype(FLOAT32) * scale.astype(FLOAT32), np.ones((), FLOAT32), y_zero)


@op(
    "QLinearMatMul",
    "cube",
    lambda a, _s, _z, b, *_: infer_matmul_shape(a, b),
    dtype=lambda *dtypes: dtypes[7],
    formats="breaks",
    matrix_work=lambda node: count_matmul_work(node, 3),
)
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    return requantize(matmul_integer(a, b, a_zero, b_zero), _reshape_per_row(a_scale) * b_scale / y_scale, y_zero)


@op(
    "QLinearConv",
    "cube",
    lambda x, _s, _z, w, *_, **geometry: _infer_conv_integer_shape(x, w, **geometry),
    dtype=lambda *dtypes, **_: dtypes[7],
    **CONV_FIELDS,
)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **geometry: Any,
) -> Array:
    sums = conv_integer(x, w, x_zero, w_zero, **geometry)
    if bias is not None:
        sums = sums + broadcast_along_axis(bias, sums, 1)
    return requantize(sums, x_scale * broadcast_along_axis(w_scale, sums, 1) / y_scale, y_zero)
