"""Integer arithmetic that numpy lacks, or computes in float64, which is exact only up to 2**53."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT64, Array, DType

_MAX_FLOAT_OPERAND = 1 << 32  # leaves 20 bits of a float64 for the fraction
_RELATIVE_ERROR = 2.0**-48  # of a short weighted sum in float64


def divide_toward_zero(dividend: Array, divisor: Array) -> Array:
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def raise_integer_power(base: Array, exponent: Array) -> Array:
    """`base ** exponent` in the dtype of `base`, truncated toward zero. It wraps on overflow, as Mul does."""
    if exponent.dtype.kind == "f":
        is_integer = (exponent == np.trunc(exponent)) & (np.abs(exponent) < 2.0**63)
        exact = raise_integer_power(base, np.where(is_integer, exponent, 0).astype(np.int64))
        return np.where(is_integer, exact, np.power(base, exponent, dtype=FLOAT64).astype(base.dtype))
    # uint64 holds the product modulo 2**64 for either sign. A negative exponent keeps its parity in it.
    powers = np.power(base.astype(np.uint64), exponent.astype(np.uint64)).astype(base.dtype)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)


def get_max_magnitude(values: Array) -> int:
    return max(-int(values.min(initial=0)), int(values.max(initial=0)))


def widen_integers(values: Array) -> Array:
    """Convert integers for a weighted sum: to float64 if they are small enough, otherwise to Python's integers."""
    return values.astype(FLOAT64 if get_max_magnitude(values) <= _MAX_FLOAT_OPERAND else object)


def saturate_integers(values: Array, dtype: DType) -> Array:
    """Clip whole numbers to the range of `dtype`. If that has 64 bits, large `values` must be Python's integers."""
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.atleast_1d(values), limits.min, limits.max)).astype(dtype).reshape(np.shape(values))


def reduce_saturating(reduce: Callable[..., Any], x: Array, **arguments: Any) -> Array:
    """Apply a reduction that only adds and multiplies. An overflow saturates, as in onnxruntime."""
    wrapped = np.asarray(reduce(x.astype(np.uint64 if x.dtype.kind == "u" else np.int64), **arguments))
    estimate = reduce(x.astype(FLOAT64), **arguments)
    has_wrapped = np.abs(estimate - wrapped) > 2.0**63  # wrapping changes a value by a multiple of 2**64
    limits = np.iinfo(x.dtype)
    limit = np.where(estimate < 0, x.dtype.type(limits.min), x.dtype.type(limits.max))
    return np.where(has_wrapped, limit, saturate_integers(wrapped, x.dtype))


def _sum_powers(x: Array, exponent: int, **arguments: Any) -> Array:
    """Return the exact sums of `x ** exponent`, as Python integers."""
    fits_int64 = get_max_magnitude(x) ** exponent * x.size < 1 << 63
    return np.asarray(np.sum(x.astype(np.int64 if fits_int64 else object) ** exponent, **arguments)).astype(object)


def compute_integer_mean(x: Array, **arguments: Any) -> Array:
    """Return the mean, rounded toward zero."""
    totals = _sum_powers(x, 1, **arguments)
    count = max(x.size // max(totals.size, 1), 1)
    return np.asarray(np.frompyfunc(lambda total: int(Fraction(total, count)), 1, 1)(totals), x.dtype)


def compute_integer_norm(x: Array, **arguments: Any) -> Array:
    """Return the L2 norm, rounded down and saturated."""
    return saturate_integers(
        np.asarray(np.frompyfunc(math.isqrt, 1, 1)(_sum_powers(x, 2, **arguments)), object), x.dtype
    )


def compute_integer_log_sum_exp(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    """Return the log-sum-exp, truncated and saturated. Only differences from the maximum pass through float64."""
    maximum = x.max(axis=axis, keepdims=True, initial=np.iinfo(x.dtype).min)
    differences = (maximum.astype(np.uint64) - x.astype(np.uint64)).astype(FLOAT64)
    excess = np.log(np.maximum(np.exp(-differences).sum(axis=axis, keepdims=True), 1))
    increments = np.where(maximum + excess < 0, np.ceil(excess), np.floor(excess)).astype(np.int64)
    result = saturate_integers(np.asarray(maximum.astype(object) + increments.astype(object), object), x.dtype)
    return result if keepdims else result.squeeze(axis)


def narrow_to_integers(values: Array, dtype: DType, *, round_to_nearest: bool) -> Array:
    """Truncate a weighted sum of `widen_integers` values, or round it half away from zero, and saturate it."""
    magnitudes = np.abs(values)
    if values.dtype == object:
        bias: Fraction | float = Fraction(1, 2) if round_to_nearest else Fraction(0)
    else:
        # A result that is an exact integer or tie may have been computed slightly too small.
        bias = (0.5 if round_to_nearest else 0) + _RELATIVE_ERROR * magnitudes.max(initial=1)
    rounded = np.floor(magnitudes + bias)
    return saturate_integers(np.where(values < 0, -rounded, rounded), dtype)
