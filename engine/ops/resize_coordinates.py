"""Resize's mapping from output indices to input coordinates, in rational arithmetic so that ties are exact."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from engine.ir.tensor import FLOAT32, FLOAT64, Array

CROP_MODE = "tf_crop_and_resize"
_HALF = Fraction(1, 2)
_TIE_TOLERANCE = 1e-6  # onnxruntime's, for coordinates that derive from float32 inputs

# The input coordinate of an output index, given the scale and the input and output sizes. Each is affine in the index.
TRANSFORMS: dict[str, Callable[[int, Fraction, int, int], Fraction]] = {
    "half_pixel": lambda index, scale, old, new: (index + _HALF) / scale - _HALF,
    "half_pixel_symmetric": lambda index, scale, old, new: (index - _HALF * (new - 1)) / scale + _HALF * (old - 1),
    "pytorch_half_pixel": lambda index, scale, old, new: (index + _HALF) / scale - _HALF if new > 1 else Fraction(0),
    "align_corners": lambda index, scale, old, new: Fraction(index * (old - 1), max(new - 1, 1)),
    "asymmetric": lambda index, scale, old, new: index / scale,
    "tf_half_pixel_for_nn": lambda index, scale, old, new: (index + _HALF) / scale,
}
ROUNDINGS: dict[str, Callable[[Array, float], Array]] = {
    "round_prefer_floor": lambda coordinates, tolerance: np.ceil(coordinates - 0.5 - tolerance),
    "round_prefer_ceil": lambda coordinates, tolerance: np.floor(coordinates + 0.5 + tolerance),
    "floor": lambda coordinates, tolerance: np.floor(coordinates),
    "ceil": lambda coordinates, tolerance: np.ceil(coordinates),
}


@dataclass(frozen=True)
class Coordinates:
    """The input coordinates `start + step * index` of the `count` output indices of one axis."""

    start: Fraction
    step: Fraction
    count: int

    @staticmethod
    def from_transform(mode: str, scale: Fraction, input_size: int, output_size: int) -> Coordinates:
        first, second = (TRANSFORMS[mode](index, scale, input_size, output_size) for index in (0, 1))
        return Coordinates(first, second - first, output_size)

    @staticmethod
    def from_roi(roi_start: float, roi_end: float, input_size: int, output_size: int) -> Coordinates:
        first, last = Fraction(roi_start) * (input_size - 1), Fraction(roi_end) * (input_size - 1)
        if output_size == 1:
            return Coordinates((first + last) / 2, Fraction(1), 1)
        return Coordinates(first, (last - first) / (output_size - 1), output_size)

    def to_fractions(self) -> Array:
        return np.asarray(self.start + self.step * np.arange(self.count, dtype=object))

    def to_floats(self) -> Array:
        """Return the coordinates, each rounded once in an integer division, so that integers and ties stay exact."""
        denominator = self.start.denominator * self.step.denominator
        start, step = int(self.start * denominator), int(self.step * denominator)
        return np.asarray((start + step * np.arange(self.count, dtype=object)) / denominator, FLOAT64)

    def find_nearest_indices(self, nearest_mode: str, transform: str, has_float_parameters: bool) -> Array:
        """`has_float_parameters` says that the coordinates derive from `scales` or `roi`, and not from sizes alone.

        A float32 scale of 0.6 is not 3/5, and 3 / scale is 4.9999998. Such coordinates are only as precise as
        float32, so they are rounded to it where onnxruntime rounds them: before it subtracts the half pixel.
        """
        coordinates, tolerance = self.to_floats(), 0.0
        if has_float_parameters:
            shift = 0.5 if transform in ("half_pixel", "pytorch_half_pixel") else 0.0
            coordinates, tolerance = (coordinates + shift).astype(FLOAT32).astype(FLOAT64) - shift, _TIE_TOLERANCE
        return ROUNDINGS[nearest_mode](coordinates, tolerance).astype(np.intp)
