"""Fourier transforms. A last axis of 2 holds real and imaginary parts, and one of 1 a real signal."""

from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT64, UNKNOWN, Array, Shape
from engine.ops.registry import SourceNodeSpec, op
from engine.ops.shapes import Ints, normalize_axis, replace_axis_size, to_int_tuple


def _to_signal(x: Array) -> Array:
    """Convert `x` to a real or complex float64 signal.

    In float32, weak bins cancel to exactly zero, and a model that takes their phase then divides 0 by 0.
    """
    x = x.astype(FLOAT64)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _compute_spectrum(signal: Array, length: int, axis: int, onesided: int) -> Array:
    y = (np.fft.rfft if onesided else np.fft.fft)(signal, length, axis)
    return np.stack([y.real, y.imag], -1)


def _count_bins(length: int, onesided: int) -> int:
    return length // 2 + 1 if onesided and length != UNKNOWN else length


def _adapt_dft(spec: SourceNodeSpec) -> None:
    if spec.opset < 20:
        spec.attrs.setdefault("axis", 1)


def _get_dft_extent(x: Shape, length: Ints | None, axis: Any, is_real: int) -> tuple[int, int]:
    """Return the transformed axis and the length of the signal."""
    signal_axis = normalize_axis(-2 if axis is None else to_int_tuple(axis)[0], len(x))
    if length is not None:
        return signal_axis, to_int_tuple(length)[0]
    return signal_axis, 2 * (x[signal_axis] - 1) if is_real and x[signal_axis] != UNKNOWN else x[signal_axis]


def _infer_dft_shape(x: Shape, length: Ints | None = None, axis: Any = None, *, inverse: int, onesided: int) -> Shape:
    signal_axis, size = _get_dft_extent(x, length, axis, inverse and onesided)
    bin_count = size if inverse else _count_bins(size, onesided)
    component_count = 1 if inverse and onesided else 2
    return (*replace_axis_size(x, signal_axis, bin_count)[:-1], component_count)


@op("DFT", "other", _infer_dft_shape, by_value=(1, 2), formats="breaks", passes=32, adapter=_adapt_dft)
def dft(x: Array, length: Ints | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0) -> Array:
    signal_axis, size = _get_dft_extent(x.shape, length, axis, inverse and onesided)
    if not inverse:
        return _compute_spectrum(_to_signal(x), size, signal_axis, onesided)
    if onesided:
        return np.fft.irfft(_to_signal(x), size, signal_axis)[..., None]
    y = np.fft.ifft(_to_signal(x), size, signal_axis)
    return np.stack([y.real, y.imag], -1)


def _get_frame_length(x: Shape, window: Shape | None, length: Ints | None) -> int:
    if length is not None:
        return to_int_tuple(length)[0]
    return window[0] if window else x[1]


def _infer_stft_shape(
    x: Shape, step: Ints, window: Shape | None = None, length: Ints | None = None, *, onesided: int
) -> Shape:
    size = _get_frame_length(x, window, length)
    if size > x[1] >= 0:
        raise ValueError(f"a frame of {size} does not fit in {x[1]} samples")
    frames = UNKNOWN if UNKNOWN in (size, x[1]) else (x[1] - size) // to_int_tuple(step)[0] + 1
    return x[0], frames, _count_bins(size, onesided), 2


@op("STFT", "other", _infer_stft_shape, by_value=(1, 3), formats="breaks", passes=32)
def stft(x: Array, step: Ints, window: Array | None = None, length: Ints | None = None, *, onesided: int = 1) -> Array:
    size = _get_frame_length(x.shape, None if window is None else window.shape, length)
    frames = np.lib.stride_tricks.sliding_window_view(_to_signal(np.atleast_3d(x)), size, 1)[
        :, :: to_int_tuple(step)[0]
    ]
    return _compute_spectrum(frames if window is None else frames * window, size, -1, onesided)
