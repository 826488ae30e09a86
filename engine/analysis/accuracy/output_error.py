"""The error of one output: that of its worst part, so that large values cannot hide wrong small ones.

An output is split by the nodes that compute its elements, and each such part again wherever its magnitudes fall into
separate groups. Floats are compared by relative L2 error, and integers by their share of unequal elements.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from engine.analysis.accuracy.output_parts import OutputParts, Producer, ValueKind
from engine.analysis.accuracy.statistics import compute_relative_error
from engine.errors import format_count, format_list
from engine.ir.tensor import FLOAT64, Array, format_shape, is_float, is_integer, is_number
from engine.ops.numerics import widen_float

_AXIS_SCALE_GAP = 10  # ratio of root mean squares that separates two groups of indices along an axis
_ELEMENT_EXPONENT_GAP = 7  # unused binary exponents that separate two groups of elements
_MIN_SAMPLE_SIZE = 16  # fewer elements can be near zero by chance, so their magnitude is not their scale
_ROUNDING_NOISE = 1e-5  # a root mean square below this is cancellation noise, or too small for float16
_MAX_ALLOWANCE = 10
_MAX_NOISE_RATIO = 6  # of one absolute rounding error to the root mean square of all

Selection = tuple[Array | None, ...]  # for each axis, the indices of a part, or None for all of them


@dataclass(frozen=True)
class PartError:
    name: str
    error: float  # what is compared with the tolerance
    metric: Literal["relative_l2", "unequal_share", "shape", "non_finite"]
    description: str


@dataclass(frozen=True)
class OutputError:
    name: str
    parts: tuple[PartError, ...]  # the first is the whole output
    nan_count: int = 0  # of the source model's values
    infinity_count: int = 0
    is_unverifiable: bool = False  # the source model's own value has NaN, or is entirely infinite

    def get_reported_error(self, tolerance: float) -> float:
        """Return the error of the whole output, or that of its worst part if that is beyond `tolerance`."""
        return self.error if self.error > tolerance else self.parts[0].error

    @property
    def worst_part(self) -> PartError:
        return max(self.parts, key=lambda part: part.error)

    @property
    def error(self) -> float:
        return self.worst_part.error


def get_exponential_allowance(magnitude: float) -> float:
    """Return the factor by which the tolerance widens for a probability of `magnitude`.

    A small probability p is about exp(logit), so a relative error e in the logit becomes one of e * |ln p| in p.
    """
    return min(max(1.0, -math.log(magnitude)), _MAX_ALLOWANCE) if magnitude > 0 else _MAX_ALLOWANCE


def compare_output(name: str, actual: Array, expected: Array, parts: OutputParts | None = None) -> OutputError:
    """Compare the device's value of output `name` with the source model's. Without `parts` it has one producer."""
    if actual.shape != expected.shape and (actual.size or expected.size):
        text = f"has shape {format_shape(actual.shape)}, but the source model gives {format_shape(expected.shape)}"
        return OutputError(name, (PartError(name, math.inf, "shape", text),))
    if not expected.size:
        return OutputError(name, (PartError(name, 0.0, "relative_l2", "is empty"),))
    parts = parts or OutputParts(None, {0: Producer("", "float" if is_float(expected.dtype) else "integer")})
    if is_float(expected.dtype) and is_integer(actual.dtype):  # an integer output_type drops the fractions
        with np.errstate(all="ignore"):
            expected = np.where(np.isfinite(expected), np.trunc(expected), expected)
        parts = OutputParts(None, {0: Producer("", "quantized")})
    nan_count = infinity_count = 0
    if is_float(expected.dtype) or is_float(actual.dtype):
        actual, expected = widen_float(actual), widen_float(expected)
        if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
            is_finite, nan_count = np.isfinite(expected), int(np.count_nonzero(np.isnan(expected)))
            infinity_count = expected.size - int(np.count_nonzero(is_finite)) - nan_count
            if text := _describe_non_finite(actual, expected, nan_count, infinity_count):
                whole = PartError(name, math.inf, "non_finite", text)
                is_unverifiable = bool(nan_count) or infinity_count == expected.size
                return OutputError(name, (whole,), nan_count, infinity_count, is_unverifiable)
            actual, expected = np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
    with np.errstate(all="ignore"):
        return OutputError(name, tuple(_compare_parts(name, actual, expected, parts)), nan_count, infinity_count)


def _describe_non_finite(actual: Array, expected: Array, nan_count: int, infinity_count: int) -> str:
    """Return why the non-finite values prevent a match, or "" if they are only infinities that both sides share."""
    total = format_count(expected.size, "value")
    if nan_count:
        return f"has NaN in {nan_count:,} of {total} in the source model itself, so it cannot be verified"
    if infinity_count == expected.size:
        return "is entirely infinite in the source model itself, so it cannot be verified"
    if count := np.count_nonzero(~np.isfinite(actual) & (actual != expected)):
        return f"has NaN or infinity in {count:,} of {total} where the source model does not"
    if count := np.count_nonzero(np.isinf(expected) & (actual != expected)):
        return f"is finite in {count:,} of {total} where the source model is infinite"
    return ""


def _compare_parts(name: str, actual: Array, expected: Array, parts: OutputParts) -> Iterator[PartError]:
    kinds: set[ValueKind] = {producer.kind for producer in parts.producers.values()}
    whole_kind: ValueKind = "float" if is_float(expected.dtype) else "integer"
    if len(kinds) == 1:
        whole_kind = kinds.pop()
    yield from _compare_values(name, actual, expected, whole_kind)
    whole: Selection = (None,) * expected.ndim
    whole_rms = _get_rms(expected) if whole_kind == "float" else 0.0
    if parts.labels is None or len(parts.producers) == 1:
        if whole_kind == "float":
            yield from _compare_scale_groups(name, "", whole, actual, expected, whole_rms)
        return
    for label, producer in parts.producers.items():
        mask, suffix = parts.labels == label, f" (from {producer.name})"
        selection = _find_selection(mask)
        index = mask if selection is None else _get_index(selection, expected.shape)
        part_name = _format_selection(name, selection or whole) + suffix
        actual_part, expected_part = actual[index], expected[index]
        if producer.kind != "float" or not is_float(expected.dtype):
            yield from _compare_values(part_name, actual_part, expected_part, producer.kind)
            continue
        yield _compare_float_part(part_name, actual_part, expected_part, whole_rms, is_inferred=False)
        if selection is not None:
            yield from _compare_scale_groups(name, suffix, selection, actual_part, expected_part, whole_rms)


def _compare_values(name: str, actual: Array, expected: Array, kind: ValueKind) -> Iterator[PartError]:
    if kind == "quantized" or (kind == "float" and is_float(expected.dtype)):
        error = compute_relative_error(actual, expected)
        yield PartError(name, error, "relative_l2", f"has a relative L2 error of {error:.2g}")
        if kind == "float":
            return
    if kind == "quantized":
        is_unequal, verb = np.abs(actual.astype(FLOAT64) - expected.astype(FLOAT64)) > 1, "differs by more than 1"
    else:
        is_unequal, verb = np.asarray(actual != expected), "differs"
    count = int(np.count_nonzero(is_unequal))
    text = f"{verb} in {count:,} of {format_count(expected.size, 'element')} ({count / expected.size:.2%})"
    yield PartError(name, count / expected.size, "unequal_share", text)
    if count and (is_number(expected.dtype) or expected.dtype == bool):
        # In a sparse mask, the zeros would hide the loss of everything else.
        nonzero_count = int(np.count_nonzero(actual.astype(bool) | expected.astype(bool)))
        if nonzero_count * _MAX_ALLOWANCE < expected.size:
            text = f"{verb} in {count:,} of its {format_count(nonzero_count, 'non-zero element')}"
            yield PartError(name, count / nonzero_count / _MAX_ALLOWANCE, "unequal_share", text)


def _is_probability(value: Array) -> bool:
    return bool(value.min() >= 0 and value.max() <= 1)


def _get_rms(value: Array) -> float:
    return float(np.linalg.norm(value.astype(FLOAT64).ravel())) / math.sqrt(value.size)


def _compare_float_part(name: str, actual: Array, expected: Array, whole_rms: float, *, is_inferred: bool) -> PartError:
    """Compare a part at its own scale. That scale is widened where it is uncertain, but never past the output's.

    A part `is_inferred` if only its magnitude sets it apart. It may then be a tail of an exponential, or pure noise.
    """
    expected = expected.astype(FLOAT64)
    rms, difference = _get_rms(expected), _get_rms(actual - expected)
    scale = rms
    if not rms or (is_inferred and rms < _ROUNDING_NOISE):
        scale = min(1.0, whole_rms) or 1.0
    elif np.count_nonzero(expected) < _MIN_SAMPLE_SIZE:
        scale = _MAX_ALLOWANCE * rms
    elif is_inferred or _is_probability(expected):
        scale = rms * get_exponential_allowance(_get_rms(np.square(expected)) / rms)  # weighted as the L2 norm is
    if _is_probability(expected):
        scale = max(scale, _ROUNDING_NOISE)
    scale = max(rms, min(scale, whole_rms or 1.0))
    error = difference / scale
    if not rms:
        return PartError(name, error, "relative_l2", f"should be zero, but has a root mean square of {difference:.2g}")
    text = f"has a relative L2 error of {difference / rms:.2g}"
    if scale > 1.05 * rms:
        text += f", which counts as {error:.2g} for values this small"
    return PartError(name, error, "relative_l2", text)


def _compare_scale_groups(
    name: str, suffix: str, selection: Selection, actual: Array, expected: Array, whole_rms: float
) -> Iterator[PartError]:
    """Compare the groups of similar magnitude in the part at `selection`. The largest already decides its error."""
    for group in _iter_scale_groups(selection, expected):
        actual_group, expected_group = actual[group.key], expected[group.key]
        if group.sample_count < _MIN_SAMPLE_SIZE:
            # The group may be small by chance. It then has the same absolute rounding error as the other values.
            other_differences = np.array(actual, FLOAT64) - expected
            group_difference = _get_rms(other_differences[group.key])
            other_differences[group.key] = 0
            if group_difference <= _MAX_NOISE_RATIO * _get_rms(other_differences):
                continue
        group_name = _format_selection(name, group.selection) + suffix + group.condition
        yield _compare_float_part(group_name, actual_group, expected_group, whole_rms, is_inferred=True)


class _ScaleGroup(NamedTuple):
    key: tuple[slice | Array, ...] | Array  # indexes the part
    selection: Selection  # in the whole output
    condition: str
    sample_count: int  # how many of its values are independent evidence of its scale


def _iter_scale_groups(selection: Selection, expected: Array) -> Iterator[_ScaleGroup]:
    squares = np.square(expected, dtype=FLOAT64)
    for axis, size in enumerate(expected.shape):
        if size == 1 or expected.size == size:
            continue
        other_axes = tuple(other for other in range(expected.ndim) if other != axis)
        mean_squares = squares.mean(other_axes)
        for indices in _split_at_gaps(np.sqrt(mean_squares))[:-1]:
            index = tuple(indices if other == axis else slice(None) for other in range(expected.ndim))
            values = expected[index]
            if 2 * np.count_nonzero(values) < values.size and values.any():
                continue  # it is small because it is sparse, as after a Relu, and has no scale of its own
            # If each index has nearly one value, as in a batch of similar samples, it is only one sample.
            is_varied = expected.var(other_axes, FLOAT64).sum() * _AXIS_SCALE_GAP**2 > mean_squares.sum()
            outer = selection[axis]
            group = (*selection[:axis], indices if outer is None else outer[indices], *selection[axis + 1 :])
            yield _ScaleGroup(index, group, "", values.size if is_varied else len(indices))
    if limit := _find_outlier_limit(expected):
        mask = np.abs(expected) < limit
        distinct_count = len(np.unique(np.round(expected[mask] / limit, 2)))
        yield _ScaleGroup(mask, selection, f" where |value| < {limit:.3g}", distinct_count)


def _split_at_gaps(norms: Array) -> list[Array]:
    """Return groups of indices, from the smallest `norms` to the largest."""
    order = np.argsort(norms)
    gaps = np.flatnonzero(norms[order[1:]] > _AXIS_SCALE_GAP * norms[order[:-1]]) + 1
    return [np.sort(group) for group in np.split(order, gaps)]


def _find_outlier_limit(expected: Array) -> float:
    """Return a magnitude that separates huge values, such as those of a mask, from the rest; 0 if there is none."""
    exponents = np.frexp(expected[expected != 0])[1]
    if not exponents.size:
        return 0.0
    counts = np.bincount(exponents - (lowest := int(exponents.min())))
    used = np.flatnonzero(counts)
    gaps = used[:-1][np.diff(used) > _ELEMENT_EXPONENT_GAP]
    populated = [gap for gap in gaps if 2.0 ** (gap + lowest) > _ROUNDING_NOISE and counts[: gap + 1].sum() > 1]
    return 2.0 ** int(populated[-1] + lowest) if populated else 0.0


def _find_selection(mask: Array) -> Selection | None:
    """Return the indices along each axis whose product is `mask`, or None if it is no such product."""
    axes = range(mask.ndim)
    indices = [np.flatnonzero(mask.any(tuple(other for other in axes if other != axis))) for axis in axes]
    if math.prod(map(len, indices)) != np.count_nonzero(mask):
        return None
    return tuple(None if len(used) == size else used for used, size in zip(indices, mask.shape, strict=True))


def _get_index(selection: Selection, shape: Sequence[int]) -> tuple[Array, ...]:
    return np.ix_(*(np.arange(size) if used is None else used for used, size in zip(selection, shape, strict=True)))


def _format_selection(name: str, selection: Selection) -> str:
    if all(indices is None for indices in selection):
        return name
    return f"{name}[{', '.join(map(_format_indices, selection))}]"


def _format_indices(indices: Array | None) -> str:
    if indices is None:
        return ":"
    if len(indices) == 1:
        return str(indices[0])
    steps = np.unique(np.diff(indices))
    if len(steps) > 1:
        return f"({format_list([str(index) for index in indices], 4)})"
    return f"{indices[0]}:{indices[-1] + 1}" + (f":{steps[0]}" if steps[0] > 1 else "")
