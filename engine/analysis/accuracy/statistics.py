"""Statistics of a tensor, and the relative L2 error between two tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.ir.tensor import FLOAT32, FLOAT64, Array
from engine.ops.numerics import FLOAT16_MAX, widen_float

_BIN_COUNT = 48
_MAX_SAMPLE_SIZE = 1 << 16
# Between these norms, a float32 sum of squares neither overflows nor loses significant terms to underflow.
_MIN_FLOAT32_NORM = 1e-12
_MAX_FLOAT32_NORM = 1e15


@dataclass(frozen=True)
class Statistics:
    """Statistics of the finite values. The histogram of a large tensor is computed from a strided sample."""

    minimum: float
    maximum: float
    mean: float
    deviation: float
    zeros: int
    non_finite: int
    elements: int
    counts: tuple[float, ...]
    edges: tuple[float, ...]


def compute_statistics(value: Array) -> Statistics:
    flat = widen_float(value).reshape(-1)
    flat = flat if flat.dtype == FLOAT32 else flat.astype(FLOAT64)
    is_finite = np.isfinite(flat)
    finite = flat if is_finite.all() else flat[is_finite]
    if not finite.size:
        return Statistics(0, 0, 0, 0, 0, flat.size, flat.size, (), ())
    low, high = float(finite.min()), float(finite.max())
    if max(-low, high) > 1e15:
        finite = finite.astype(FLOAT64)  # its squares would overflow float32
    sample = finite[:: finite.size // _MAX_SAMPLE_SIZE | 1].astype(FLOAT64)
    margin = 0.0 if high - low > abs(high) * 1e-9 else max(abs(high), 1) / 2
    with np.errstate(all="ignore"):
        edges = np.linspace(low / 2 - margin / 2, high / 2 + margin / 2, _BIN_COUNT + 1) * 2
        counts = np.histogram(sample, edges)[0] * (finite.size / sample.size)
        mean, deviation = float(finite.mean()), float(finite.std())
    zeros = finite.size - np.count_nonzero(finite != 0)
    return Statistics(
        low,
        high,
        mean,
        deviation,
        int(zeros),
        flat.size - finite.size,
        flat.size,
        tuple(counts.round().tolist()),
        tuple(edges.tolist()),
    )


class Residual(NamedTuple):
    """The compared elements of two tensors as flat arrays, with their L2 norms."""

    expected: Array
    difference: Array
    expected_norm: float
    difference_norm: float

    @property
    def relative_error(self) -> float:
        return self.difference_norm / (self.expected_norm or 1)


def compute_relative_error(actual: Array, expected: Array, *, ignore_masked: bool = False) -> float:
    """Return ||actual - expected|| / ||expected||, or infinity if the shapes or the non-finite elements differ.

    `ignore_masked` excludes elements that are at most -65504 in both tensors, as in an attention mask.
    """
    if actual.shape != expected.shape and (actual.size or expected.size):
        return math.inf  # rounding has changed a data-dependent shape
    residual = compute_residual(actual, expected, ignore_masked=ignore_masked)
    return residual.relative_error if residual else math.inf


def compute_residual(actual: Array, expected: Array, *, ignore_masked: bool) -> Residual | None:
    """Subtract the flattened tensors. Return None if their sizes or their non-finite elements differ."""
    if actual.size != expected.size:
        return None
    actual, expected = widen_float(actual).ravel(), widen_float(expected).ravel()
    with np.errstate(all="ignore"):
        if actual.dtype == expected.dtype == FLOAT32:
            # A norm below FLOAT16_MAX proves that no element is masked.
            residual = _compute_float32_residual(actual, expected, FLOAT16_MAX if ignore_masked else _MAX_FLOAT32_NORM)
            if residual:
                return residual
        actual, expected = actual.astype(FLOAT64, copy=False), expected.astype(FLOAT64, copy=False)
        is_excluded = (np.isinf(actual) & (actual == expected)) | (np.isnan(actual) & np.isnan(expected))
        if ignore_masked:
            is_excluded |= np.maximum(actual, expected) <= -FLOAT16_MAX
        if is_excluded.any():
            actual, expected = actual[~is_excluded], expected[~is_excluded]
        difference = actual - expected
        if not np.isfinite(difference).all():
            return None
        return Residual(expected, difference, _compute_norm(expected), _compute_norm(difference))


def _compute_float32_residual(actual: Array, expected: Array, max_expected_norm: float) -> Residual | None:
    """Return the residual in float32, or None if a norm is outside the range in which float32 is accurate."""
    expected_norm = math.sqrt(expected @ expected)
    if not _MIN_FLOAT32_NORM < expected_norm < max_expected_norm:
        return None
    difference = actual - expected
    difference_norm = math.sqrt(difference @ difference)
    if _MIN_FLOAT32_NORM < difference_norm < _MAX_FLOAT32_NORM or not difference.any():
        return Residual(expected, difference, expected_norm, difference_norm)
    return None


def _compute_norm(values: Array) -> float:
    """Return the L2 norm of finite float64 `values`, rescaling them if their squares overflow."""
    norm = math.sqrt(values @ values)
    if math.isfinite(norm):
        return norm
    scale = float(np.abs(values).max())
    return scale * float(np.linalg.norm(values / scale))
