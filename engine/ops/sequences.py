"""Sequence ops, for sequences whose length the compiler cannot determine. Such a sequence is one flat tensor.

That tensor holds the item count, the rank and sizes of each item, and then their elements. Each header number is
encoded as 32 elements that are 0 or 1, which every dtype can represent.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT32, INT64, UNKNOWN, UNKNOWN_RANK, Array, DType
from engine.ops.registry import op
from engine.ops.shapes import build_dtype_rule

_BIT_VALUES = 1 << np.arange(32)


def _encode_sequence(items: Sequence[Array], dtype: DType) -> Array:
    numbers = np.array([len(items), *(number for item in items for number in (item.ndim, *item.shape))])
    return np.concatenate([(numbers[:, None] & _BIT_VALUES > 0).astype(dtype), *items], axis=None)


def _decode_sequence(sequence: Array) -> list[Array]:
    starts = itertools.count(0, len(_BIT_VALUES))
    numbers = (int(_BIT_VALUES[sequence[start : start + len(_BIT_VALUES)] != 0].sum()) for start in starts)
    shapes = [tuple(itertools.islice(numbers, next(numbers))) for _ in range(next(numbers))]
    ends = itertools.accumulate(map(math.prod, shapes), initial=next(starts))
    return [
        sequence[start:end].reshape(shape) for (start, end), shape in zip(itertools.pairwise(ends), shapes, strict=True)
    ]


def compute_part_sizes(size: int, split: Array | None) -> list[int]:
    """Return the sizes of the parts into which SplitToSequence divides an axis of `size`."""
    if split is not None and split.ndim:
        return list(split.tolist())
    step = 1 if split is None else split.item()
    return [min(step, size - start) for start in range(0, size, step)]


_COMMON_FIELDS: dict[str, Any] = {"formats": "breaks", "folds": False, "shape_from_data": True}
_SEQUENCE_OUTPUT_FIELDS: dict[str, Any] = {"shape": lambda *_, **__: (UNKNOWN,), **_COMMON_FIELDS}
_TENSOR_OUTPUT_FIELDS: dict[str, Any] = {"shape": lambda *_, **__: UNKNOWN_RANK, **_COMMON_FIELDS}


@op("SequenceEmpty", "move", dtype=lambda *, dtype: dtype, dtype_attrs=("dtype",), **_SEQUENCE_OUTPUT_FIELDS)
def sequence_empty(*, dtype: DType = FLOAT32) -> Array:
    return _encode_sequence([], dtype)


@op("SequenceConstruct", "move", **_SEQUENCE_OUTPUT_FIELDS)
def sequence_construct(*items: Array) -> Array:
    return _encode_sequence(items, items[0].dtype)


@op("SequenceInsert", "move", **_SEQUENCE_OUTPUT_FIELDS)
def sequence_insert(sequence: Array, item: Array, position: Array | None = None) -> Array:
    items = _decode_sequence(sequence)
    items.insert(len(items) if position is None else position.item(), item)
    return _encode_sequence(items, sequence.dtype)


@op("SequenceErase", "move", **_SEQUENCE_OUTPUT_FIELDS)
def sequence_erase(sequence: Array, position: Array | None = None) -> Array:
    items = _decode_sequence(sequence)
    del items[-1 if position is None else position.item()]
    return _encode_sequence(items, sequence.dtype)


@op("SplitToSequence", "move", **_SEQUENCE_OUTPUT_FIELDS)
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Array:
    parts = np.split(x, np.cumsum(compute_part_sizes(x.shape[axis], split), dtype=int), axis)[:-1]
    return _encode_sequence(parts if keepdims or split is not None else [part.squeeze(axis) for part in parts], x.dtype)


@op("SequenceAt", "move", **_TENSOR_OUTPUT_FIELDS)
def sequence_at(sequence: Array, position: Array) -> Array:
    return _decode_sequence(sequence)[int(position.item())]


@op("SequenceLength", "move", lambda sequence: (), dtype=build_dtype_rule(INT64), formats="breaks")
def sequence_length(sequence: Array) -> Array:
    return np.array(len(_decode_sequence(sequence)))


@op("ConcatFromSequence", "move", **_TENSOR_OUTPUT_FIELDS)
def concat_from_sequence(sequence: Array, *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(_decode_sequence(sequence), axis) if new_axis else np.concatenate(_decode_sequence(sequence), axis)
