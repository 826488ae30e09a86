"""Format patterns of op store entries: which inputs of a node take a heavy format together with its outputs."""

import math
from collections.abc import Callable

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT16, FRACTAL_NZ, ND, UNKNOWN_RANK, TensorDesc, count_elements, is_static
from engine.ops.norm import get_softmax_axes
from engine.ops.reduce import get_reduced_axes
from engine.ops.registry import get_attr, get_op_kind
from engine.target.storage_formats import CUBE, can_block, get_storage_axes, to_blocked_desc

# Takes (node, storage format, C0). Returns the input slots in that format, or None if the shapes do not allow it.
FormatPattern = Callable[[Node, str, int], list[int] | None]


def get_static_reduction_axes(node: Node) -> tuple[int, ...] | None:
    """Return the reduced axes, or None if they are an input or the rank is unknown."""
    if len(node.inputs) > 1 or node.get_input_desc(0).origin_shape == UNKNOWN_RANK:
        return None
    return get_reduced_axes(
        len(node.get_input_desc(0).origin_shape), node.attrs.get("axes"), get_attr(node, "noop_with_empty_axes")
    )


def reduces_blocked_axis(node: Node, stored: TensorDesc) -> bool:
    """Return whether `node` reduces an axis that `stored` splits into blocks. Its output is then not blocked."""
    if get_op_kind(node) != "reduce":
        return False
    return any(len(get_storage_axes(stored, axis)) > 1 for axis in get_static_reduction_axes(node) or ())


def _match_broadcast(node: Node, storage_format: str, c0: int) -> list[int] | None:
    """Broadcasting must not cross a blocked axis. Scalars stay ND, and so does a row vector with FRACTAL_NZ."""
    output_shape = node.outputs[0].origin_shape
    slots = []
    for slot, desc in enumerate(node.input_descs):
        if desc is None:
            continue
        shape = desc.origin_shape
        if count_elements(shape) == 1 and shape != output_shape:
            continue
        if storage_format == FRACTAL_NZ:
            is_row_vector = count_elements(shape) == shape[-1] == output_shape[-1] and shape != output_shape
            if is_row_vector and output_shape[-1] % c0 == 0:
                continue
            if shape[-2:] != output_shape[-2:]:
                return None
        elif len(shape) < len(output_shape) - 1 or shape[1 - len(output_shape)] != output_shape[1]:
            return None
        slots.append(slot)
    return slots


def _match_first_input(node: Node, storage_format: str, c0: int) -> list[int] | None:
    return [0]


def _match_reduce(node: Node, storage_format: str, c0: int) -> list[int] | None:
    """Padding must not enter the result, so a blocked axis is reduced only if it has no padding."""
    desc = node.get_input_desc(0)
    if not get_static_reduction_axes(node) or not can_block(desc, storage_format):
        return None
    if storage_format != FRACTAL_NZ and desc.origin_format == ND:
        return None
    stored = to_blocked_desc(desc, storage_format, c0)
    if not reduces_blocked_axis(node, stored):
        return [0] if get_attr(node, "keepdims") else None
    is_unpadded = is_static(desc.origin_shape) and math.prod(stored.storage_shape) == math.prod(desc.origin_shape)
    return [0] if is_unpadded else None


def _match_image(node: Node, storage_format: str, c0: int) -> list[int] | None:
    return [0] if storage_format != FRACTAL_NZ else None


def _match_softmax(node: Node, storage_format: str, c0: int) -> list[int] | None:
    desc = node.get_input_desc(0)
    rank = len(desc.origin_shape)
    axes = get_softmax_axes(rank, get_attr(node, "axis"), get_attr(node, "flatten"))
    supported_axis = rank - 1 if storage_format == FRACTAL_NZ else 1
    return [0] if desc.dtype == FLOAT16 and axes == (supported_axis,) else None


def _match_layer_norm(node: Node, storage_format: str, c0: int) -> list[int] | None:
    shape = node.get_input_desc(0).origin_shape
    is_aligned = not any(size % CUBE for size in shape[-2:])
    is_last_axis = node.attrs.get("axis", -1) in (-1, len(shape) - 1)
    if storage_format != FRACTAL_NZ or not is_aligned or not is_last_axis or "::" in node.op:
        return None
    if node.op == "AddLayerNorm":
        return [0, 1]
    return [0] if len(node.outputs) == 1 else None


def _match_channels(node: Node, storage_format: str, c0: int) -> list[int] | None:
    """Concat and Split move whole channel blocks, so a boundary along C must be a multiple of `c0`."""
    if storage_format == FRACTAL_NZ:
        return None
    slots = list(range(len(node.inputs))) if node.op == "Concat" else [0]
    descs = [*(node.get_input_desc(slot) for slot in slots), *node.outputs]
    is_along_channels = get_attr(node, "axis") in (1, 1 - len(descs[0].origin_shape))
    return None if is_along_channels and any(desc.origin_shape[1] % c0 for desc in descs) else slots


# The keys are the values of `pattern` in op store files and chip files.
PATTERNS: dict[str, FormatPattern] = {
    "broadcast": _match_broadcast,
    "first": _match_first_input,
    "reduce": _match_reduce,
    "image": _match_image,
    "softmax": _match_softmax,
    "layer_norm": _match_layer_norm,
    "channels": _match_channels,
}
