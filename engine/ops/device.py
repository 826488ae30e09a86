"""Ops that only the compiler creates."""

from functools import partial
from typing import Any

import numpy as np

from engine.errors import DeviceError
from engine.ir.tensor import Array, Shape
from engine.ops.norm import layer_norm, reshape_per_channel
from engine.ops.registry import GeTypeChoice, op
from engine.ops.shapes import are_sizes_compatible, infer_same_shape, normalize_axis, sum_sizes

CAST = "Cast"
TRANS_DATA = "TransData"
REFORMAT = "ReFormat"
TENSOR_MOVE = "TensorMove"
PRECOMPILED = "Precompiled"
ASSERT = "Assert"
compiler_op = partial(op, source="compiler")


@compiler_op(TRANS_DATA, "move", infer_same_shape, passes=4)
def trans_data(x: Array, *, src_format: str, dst_format: str) -> Array:
    """Return `x` unchanged. The emulator loads it in `src_format` and stores it in `dst_format`."""
    return x


@compiler_op("MapIndex", "other", lambda x, table: (), exact_inputs=(0, 1), formats="breaks")
def map_index(x: Array, table: Array) -> Array:
    """Return the index of the gear `x` in `table`, which is the concatenation of all gears."""
    return np.asarray(table.reshape(-1, x.size).tolist().index(x.tolist()))


@compiler_op("TensorArrayWrite", "other", infer_same_shape, exact_inputs=(1,), formats="breaks")
def write_row(rows: Array, index: Array, row: Array) -> Array:
    """Store one iteration's result, for a loop with a known trip count."""
    result = rows.copy()
    result[index.item()] = row
    return result


def _infer_append_shape(rows: Shape, row: Shape) -> Shape:
    if rows[0] > 0 and (len(rows) != len(row) + 1 or not all(map(are_sizes_compatible, rows[1:], row, strict=True))):
        raise ValueError("the results that a loop collects must all have one shape")
    return (sum_sizes([rows[0], 1]), *row)


@compiler_op("TensorArrayAppend", "other", _infer_append_shape, formats="breaks")
def append_row(rows: Array, row: Array) -> Array:
    return np.concatenate([rows, row[None]]) if len(rows) else row[None]


def _infer_stack_shape(rows: Shape, *, axis: int, **_: object) -> Shape:
    position = normalize_axis(axis, len(rows))
    return (*rows[1 : position + 1], rows[0], *rows[position + 1 :])


@compiler_op("TensorArrayStack", "move", _infer_stack_shape, formats="breaks")
def stack_rows(rows: Array, *, axis: int = 0, reverse: int = 0) -> Array:
    return np.moveaxis(rows[::-1] if reverse else rows, 0, axis)


@compiler_op(ASSERT, "other", infer_same_shape, describe=lambda node, *_: node.outputs, folds=False, formats="breaks")
def raise_assertion(condition: Array, *, message: str) -> Array:
    """Replace a subgraph that cannot execute: `condition` is always false, and the outputs are never written."""
    raise DeviceError(message)


_REFORMAT_TYPES = ("UnsqueezeV2", "SqueezeV2", "ReFormat")


@compiler_op(
    REFORMAT,
    "view",
    infer_same_shape,
    ge=GeTypeChoice(_REFORMAT_TYPES, lambda node: _REFORMAT_TYPES.index(node.attrs["kind"])),
)
def reformat(x: Array, *, kind: str) -> Array:
    """Reinterpret the bytes of `x` with the rank or format that TransData expects."""
    return x


@compiler_op(TENSOR_MOVE, "move", infer_same_shape)
def tensor_move(x: Array) -> Array:
    return x


@compiler_op("BNInferenceD", "elementwise", infer_same_shape, exact_inputs=(1, 2, 3), formats="nchw", passes=2)
def bn_inference(x: Array, mean: Array, factor: Array, shift: Array) -> Array:
    return np.asarray(
        (x - reshape_per_channel(mean, x.ndim)) * reshape_per_channel(factor, x.ndim)
        + reshape_per_channel(shift, x.ndim)
    )


@compiler_op("AddLayerNorm", "norm", lambda a, *_, **__: [a, a], passes=9)
def add_layer_norm(a: Array, b: Array, scale: Array, bias: Array | None = None, **attrs: Any) -> list[Array]:
    """Return the layer normalization of `a + b`, and the sum."""
    summed = a + b
    return [layer_norm(summed, scale, bias, **attrs)[0], summed]
