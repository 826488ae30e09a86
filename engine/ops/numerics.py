"""Conversions between dtypes. Kernels compute in float32 and round when they store, as the device does."""

import math
from typing import Any

import ml_dtypes
import numkong
import numpy as np

from engine.ir.tensor import BFLOAT16, FLOAT16, FLOAT32, UINT8, Array, DType, Shape, count_bytes, get_bit_width

FLOAT16_MAX = 65504.0
FLOAT16_OVERFLOW = 65520.0  # the smallest magnitude that rounds to infinity

_FAST_CASTS: dict[tuple[DType, DType], Any] = {(FLOAT16, FLOAT32): "float32", (FLOAT32, FLOAT16): "float16"}


def convert_dtype(value: Array, dtype: DType) -> Array:
    """Return `value.astype(dtype)`, bit for bit. Between float16 and float32 this is several times faster."""
    if value.dtype == dtype:
        return value
    target = _FAST_CASTS.get((value.dtype, dtype))
    if target is None:
        return value.astype(dtype)
    result = np.empty(value.shape, dtype)
    numkong.astype(value if value.flags.c_contiguous and value.flags.aligned else value.copy(), target, out=result)
    return result


def widen_float(value: Array) -> Array:
    """Convert float16 and bfloat16 to float32, and leave other dtypes unchanged."""
    return convert_dtype(value, FLOAT32) if value.dtype in (FLOAT16, BFLOAT16) else value


def fits_float16(value: Array) -> bool:
    """Return whether every element is finite in float16. NaN fails both comparisons."""
    if value.dtype == FLOAT32 and value.flags.c_contiguous and np.vdot(value, value) < FLOAT16_MAX**2:
        return True  # in one pass
    return not value.size or bool(value.max() < FLOAT16_OVERFLOW and value.min() > -FLOAT16_OVERFLOW)


def clamp_to_float16(value: Array) -> Array:
    value = widen_float(value)
    return convert_dtype(
        value if fits_float16(value) else np.asarray(np.clip(value, -FLOAT16_MAX, FLOAT16_MAX)), FLOAT16
    )


def saturate_float(value: Array, dtype: DType) -> Array:
    """Clip `value` to the finite range of the float type `dtype`."""
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.asarray(np.clip(value, -limit, limit))


def _compute_bit_offsets(bits: int) -> tuple[Array, Array]:
    """Return the bit offsets of the elements, and of the bytes, in the shortest little-endian word that both fill."""
    width = math.lcm(bits, 8)
    word = UINT8 if width == 8 else np.dtype(np.uint32)
    return np.arange(0, width, bits, dtype=word), np.arange(0, width, 8, dtype=word)


def _regroup_bits(codes: Array, source_shifts: Array, target_shifts: Array, bits: int) -> Array:
    """Pack `codes` into words at the bit offsets `source_shifts`, and extract `bits` bits at `target_shifts`."""
    rows = np.pad(codes, (0, -len(codes) % len(source_shifts))).reshape(-1, len(source_shifts))
    words = sum(rows[:, lane].astype(source_shifts.dtype) << shift for lane, shift in enumerate(source_shifts))
    fields = [words >> shift & (1 << bits) - 1 for shift in target_shifts]
    return np.stack(fields, -1).astype(UINT8, copy=False).reshape(-1)


def from_bytes(raw: Array, dtype: DType, shape: Shape) -> Array:
    """Interpret `raw` as a tensor. The result is a view unless `dtype` has fewer than 8 bits."""
    if (bits := get_bit_width(dtype)) < 8:
        element_shifts, byte_shifts = _compute_bit_offsets(bits)
        raw = _regroup_bits(raw, byte_shifts, element_shifts, bits)[: math.prod(shape)]
    return raw.view(dtype).reshape(shape)


def pack_bits(value: Array) -> Array:
    """Return the packed bytes of `value`, whose elements have fewer than 8 bits."""
    bits = get_bit_width(value.dtype)
    codes = value.reshape(-1).view(UINT8) & (1 << bits) - 1
    return _regroup_bits(codes, *_compute_bit_offsets(bits), 8)[: count_bytes(value.dtype, value.shape)]
