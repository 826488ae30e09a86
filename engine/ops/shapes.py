"""Shape arithmetic shared by the shape rules. Every function accepts UNKNOWN sizes."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from engine.ir.tensor import UNKNOWN, Array, DType, Shape, format_shape

MAX_SHAPE_TENSOR_ELEMENTS = 64  # a tensor up to this size may be a shape, or a part of one
Ints = Array | Sequence[int]  # an input in newer opsets, an attribute in older ones


def to_int_tuple(values: Ints | int) -> tuple[int, ...]:
    return tuple(np.asarray(values, np.int64).reshape(-1).tolist())


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Ints, rank: int) -> tuple[int, ...]:
    return tuple(normalize_axis(axis, rank) for axis in to_int_tuple(axes))


def replace_axis_size(shape: Shape, axis: int, size: int) -> Shape:
    axis = normalize_axis(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def are_sizes_compatible(a: int, b: int) -> bool:
    return a == b or UNKNOWN in (a, b)


def sum_sizes(sizes: Iterable[int]) -> int:
    size_list = list(sizes)
    return UNKNOWN if UNKNOWN in size_list else sum(size_list)


def infer_same_shape(x: Shape, *_: object, **__: object) -> Shape:
    """Return the shape of the first input. This is the shape rule of ops that preserve it."""
    return x


def broadcast_shapes(*shapes: Shape | None, **_: object) -> Shape:
    present_shapes = [shape for shape in shapes if shape is not None]
    result = []
    for column in zip_longest(*(reversed(shape) for shape in present_shapes), fillvalue=1):
        sizes = set(column) - {1, UNKNOWN}
        if len(sizes) > 1:
            raise ValueError(f"cannot broadcast {' with '.join(map(format_shape, present_shapes))}")
        result.append(sizes.pop() if sizes else min(column))
    return tuple(reversed(result))


def build_dtype_rule(*dtypes: DType) -> Any:
    """Return a dtype rule that gives `dtypes` for any inputs."""
    return lambda *_, **__: list(dtypes)
