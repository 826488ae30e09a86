"""Error metrics between a device tensor and the source model's tensor."""

import math
from typing import NamedTuple

import numpy as np

from engine.analysis.accuracy.statistics import compute_relative_error, compute_residual
from engine.ir.tensor import FLOAT32, Array
from engine.ops.numerics import FLOAT16_MAX, widen_float

_UNDERFLOW_RMS = 2e-6  # float16 represents values of this magnitude with an error of 1%
_MIN_RMS_FRACTION = 1e-3  # below this fraction of the root mean square, an element's relative error is meaningless
_MAX_NORM = 1e150  # the cosine squares the norms in float64


class Distance(NamedTuple):
    relative_error: float
    cosine: float
    max_absolute_error: float
    max_relative_error: float
    non_finite: int = 0
    overflows: int = 0  # expected elements outside the float16 range, if the device uses float16
    masked: int = 0  # the negative ones among those, as in an attention mask
    underflows: bool = False


def compute_tensor_error(actual: Array, expected: Array) -> float:
    """Return the relative error of an intermediate tensor, which may be reshaped and may contain masked values."""
    return compute_relative_error(actual.ravel(), expected.ravel(), ignore_masked=True)


def compute_distance(actual: Array, expected: Array, *, is_float16: bool) -> Distance:
    """Return all metrics of `actual` against `expected`, ignoring shapes and masked values."""
    metrics = Distance(math.inf, 0.0, math.inf, math.inf)
    residual = compute_residual(actual, expected, ignore_masked=True)
    if residual and residual.expected_norm + residual.difference_norm < _MAX_NORM:
        values, difference, expected_norm, difference_norm = residual
        dot_product = float(difference @ values)
        rms = expected_norm / math.sqrt(values.size or 1)
        actual_norm = math.sqrt(max(expected_norm**2 + 2 * dot_product + difference_norm**2, 0))
        if expected_norm * actual_norm:
            cosine = min((expected_norm**2 + dot_product) / (expected_norm * actual_norm), 1.0)
        else:
            cosine = float(not difference_norm)
        max_absolute_error = float(np.abs(difference, out=difference).max(initial=0))
        scale = np.abs(values)
        difference /= np.clip(scale, _MIN_RMS_FRACTION * rms or 1, math.inf, out=scale)
        metrics = Distance(
            residual.relative_error,
            cosine,
            max_absolute_error,
            float(difference.max(initial=0)),
            underflows=is_float16 and 0 < rms < _UNDERFLOW_RMS,
        )
        if values.dtype == FLOAT32:  # a float32 residual implies finite values within the float16 range
            return metrics
    metrics = metrics._replace(non_finite=int(np.count_nonzero(~np.isfinite(actual))))
    if not is_float16:
        return metrics
    positive_count = int(np.count_nonzero(widen_float(expected) > FLOAT16_MAX))
    negative_count = int(np.count_nonzero(widen_float(expected) < -FLOAT16_MAX))
    return metrics._replace(overflows=positive_count + negative_count, masked=negative_count)
