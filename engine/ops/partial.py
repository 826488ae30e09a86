"""Partial evaluation: what can be inferred when shapes, or the values that determine them, are partly known."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import BOOL, INT32, INT64, UNKNOWN, UNKNOWN_RANK, Array, Shape, TensorDesc, count_elements
from engine.ops.evaluate import call_kernel
from engine.ops.registry import OPS, get_attr
from engine.ops.shapes import MAX_SHAPE_TENSOR_ELEMENTS, broadcast_shapes, normalize_axes, replace_axis_size

_MOVEMENT_OPS = {"Gather", "Concat", "Slice", "Unsqueeze", "Squeeze", "Reshape", "Identity"}
_ELEMENTWISE_OPS = {"Cast", "Add", "Sub", "Mul"}


class PartialValue(NamedTuple):
    """An integer tensor such as the shape [?, ?, 768]. It keeps its dtype, because float64 cannot hold every int64."""

    elements: Array  # arbitrary where `known_mask` is false
    known_mask: Array

    @staticmethod
    def from_constant(value: Array) -> PartialValue:
        return PartialValue(value, np.ones(value.shape, BOOL))

    @property
    def is_constant(self) -> bool:
        return bool(self.known_mask.all())


Values = Sequence[PartialValue | None]


def infer_partial_value(node: Node, descs: Sequence[TensorDesc | None], values: Values) -> PartialValue | None:
    """Evaluate `node` on `values`, in which None is an input with no known element. Return None if unsupported."""
    definition = OPS[node.op]
    result = node.outputs[0]
    if not _is_small_integer_tensor(result):
        return None
    if node.op == "Shape" and descs[0]:
        sizes = np.array(descs[0].origin_shape[get_attr(node, "start") : get_attr(node, "end")], INT64)
        return PartialValue(sizes, sizes >= 0)
    if node.op not in _MOVEMENT_OPS and node.op not in _ELEMENTWISE_OPS:
        return None
    operands: list[Array | None] = []
    masks: list[Array | None] = []  # with the parameters unchanged, so that a movement kernel can run on it
    for slot, (desc, value) in enumerate(zip(descs, values, strict=True)):
        if desc is None:
            operand = mask = None
        elif definition.is_parameter(slot):
            if value is None or not value.is_constant:
                return None
            operand = mask = value.elements
        elif _is_small_integer_tensor(desc):
            operand, mask = value or (np.zeros(desc.origin_shape, desc.dtype), np.zeros(desc.origin_shape, BOOL))
        else:
            return None
        operands.append(operand)
        masks.append(mask)
    with np.errstate(over="ignore"):
        elements = call_kernel(node, operands)[0].astype(result.dtype)
    if node.op in _MOVEMENT_OPS:
        return PartialValue(elements, call_kernel(node, masks)[0])
    operand_masks = np.broadcast_arrays(*(mask for mask in masks if mask is not None))
    return PartialValue(elements, np.asarray(np.all(operand_masks, axis=0)))


def _is_small_integer_tensor(desc: TensorDesc) -> bool:
    return desc.dtype in (INT32, INT64) and 0 <= count_elements(desc.origin_shape) <= MAX_SHAPE_TENSOR_ELEMENTS


def infer_partial_shape(node: Node, shapes: Sequence[Shape | None], values: Values) -> Shape:
    """Infer the output shape of `node` when the input values that determine it are only partly known."""
    x = shapes[0] or ()
    rule = _RULES.get("Reduce" if node.op.startswith("Reduce") else node.op)
    if rule is None or (x == UNKNOWN_RANK and node.op not in ("Reshape", "ConstantOfShape", "Range")):
        return UNKNOWN_RANK

    def get_sizes(slot: int) -> Shape | None:
        """Return the sizes that input `slot` holds, or None if even their number is unknown."""
        shape, value = (shapes[slot], values[slot]) if slot < len(shapes) else (None, None)
        if value is not None:
            return tuple(np.where(value.known_mask, value.elements, UNKNOWN).reshape(-1).tolist())
        return None if shape is None or count_elements(shape) < 0 else (UNKNOWN,) * count_elements(shape)

    output_shape = rule(node, x, get_sizes, values)
    return UNKNOWN_RANK if output_shape is None else output_shape


_SizeGetter = Callable[[int], Shape | None]


def _infer_reshape_shape(node: Node, x: Shape, get_sizes: _SizeGetter, _: Values) -> Shape | None:
    target = get_sizes(1)
    if target is None:
        return None
    return tuple(size if size > 0 else UNKNOWN for size in target)


def _infer_slice_shape(node: Node, x: Shape, get_sizes: _SizeGetter, values: Values) -> Shape:
    if len(node.inputs) > 3 and node.inputs[3]:
        sliced_axes = (
            normalize_axes(values[3].elements, len(x)) if values[3] and values[3].is_constant else range(len(x))
        )
    else:
        sliced_axes = range(len(get_sizes(1) or x))
    return tuple(UNKNOWN if axis in sliced_axes else size for axis, size in enumerate(x))


def _infer_resize_shape(node: Node, x: Shape, get_sizes: _SizeGetter, _: Values) -> Shape:
    target = get_sizes(3)
    uses_sizes_directly = "axes" not in node.attrs and get_attr(node, "keep_aspect_ratio_policy") == "stretch"
    return target if target and uses_sizes_directly and len(target) == len(x) else (UNKNOWN,) * len(x)


def _infer_unsqueeze_shape(node: Node, x: Shape, get_sizes: _SizeGetter, _: Values) -> Shape | None:
    axes = get_sizes(1)
    return (UNKNOWN,) * (len(x) + len(axes)) if axes else None


def _infer_squeeze_shape(node: Node, x: Shape, get_sizes: _SizeGetter, _: Values) -> Shape | None:
    axes = get_sizes(1)
    return (UNKNOWN,) * (len(x) - len(axes)) if axes else None


def _infer_reduce_shape(node: Node, x: Shape, get_sizes: _SizeGetter, values: Values) -> Shape | None:
    if get_attr(node, "keepdims"):
        return _infer_rank_only(node, x)
    return _infer_squeeze_shape(node, x, get_sizes, values)


def _infer_rank_only(node: Node, x: Shape, *_: object) -> Shape:
    return (UNKNOWN,) * len(x)


def _infer_unknown_axis(node: Node, x: Shape, *_: object) -> Shape:
    return replace_axis_size(x, get_attr(node, "axis"), UNKNOWN)


_RULES: dict[str, Callable[[Node, Shape, _SizeGetter, Values], Shape | None]] = {
    "Reshape": _infer_reshape_shape,
    "Expand": lambda node, x, sizes, _: None if sizes(1) is None else broadcast_shapes(x, sizes(1)),
    "ConstantOfShape": lambda node, x, sizes, _: sizes(0),
    "Range": lambda *_: (UNKNOWN,),
    "Slice": _infer_slice_shape,
    "Resize": _infer_resize_shape,
    "Upsample": _infer_rank_only,
    "Unsqueeze": _infer_unsqueeze_shape,
    "Squeeze": _infer_squeeze_shape,
    "Reduce": _infer_reduce_shape,
    "Pad": _infer_rank_only,
    "Tile": _infer_rank_only,
    "Split": _infer_unknown_axis,
    "TopK": _infer_unknown_axis,
}
