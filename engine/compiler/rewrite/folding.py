"""Constant folding and identity elimination of a single node."""

from dataclasses import replace

import numpy as np

from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN_RANK, Array, TensorDesc, count_elements, format_shape, is_float8, is_static
from engine.ir.weight import Weight
from engine.limits import MAX_FOLDED_GROWTH
from engine.ops.device import CAST
from engine.ops.evaluate import evaluate_node
from engine.ops.registry import OPS, get_attr

_RULE = "ConstantFoldingPass"
# These ops are identities whenever their output has the shape and dtype of their input.
_IDENTITY_IF_SAME_DESC = {"Identity", CAST, "Reshape", "Flatten", "Squeeze", "Expand", "Tile", "Split"}


def fold_node(editor: Editor, node: Node, weights: list[Weight | None]) -> bool:
    """Replace `node` with constants if possible, and return whether it was replaced.

    `weights` has the constant of each input, or None for an input that is not constant.
    """
    op = OPS[node.op]
    if not op.folds:
        return False
    if not all(is_static(desc.origin_shape) for desc in node.outputs):
        if not op.shape_from_data or not all(
            weight and weight.is_small and not weight.missing_file for weight in weights
        ):
            return False
        results = evaluate_node(node, [weight.load() for weight in weights if weight], node.outputs)
        node = replace(node, outputs=tuple(TensorDesc.from_origin(value.dtype, value.shape) for value in results))
    if not op.reads_data:
        shape = editor.get_desc(node.get_input(0)).origin_shape
        if not is_static(shape):
            return False
        values = [Weight.from_array(evaluate_node(node, [np.broadcast_to(0, shape)], node.outputs)[0])]
        reason = f"{node.name} only reads the shape of its input, which is known: {format_shape(shape)}."
    elif all(0 in desc.origin_shape for desc in node.outputs):
        values = [Weight.from_array(np.zeros(desc.origin_shape, desc.dtype)) for desc in node.outputs]
        reason = f"The result of {node.name} has no elements."
    elif all(weight for port, weight in zip(node.inputs, weights, strict=True) if port):
        output_size = sum(count_elements(desc.origin_shape) for desc in node.outputs)
        input_size = sum(count_elements(weight.shape) for weight in weights if weight)
        if output_size > MAX_FOLDED_GROWTH + input_size:
            editor.refuse(_RULE, [node.id], f"Folding {node.name} would create a constant of {output_size:,} elements.")
            return False
        values = [_build_lazy_result(node, weights, output) for output in range(len(node.outputs))]
        if editor.body_key:
            _validate_values(node, values)
        reason = f"Every input of {node.name} is a constant, so it is computed once, at compile time."
    else:
        return False
    if node.op == "Identity" and weights[0]:
        return False  # bypass_identity handles it, and keeps one copy of the weight
    replace_with_constants(editor, node, values, reason)
    return True


def _validate_values(node: Node, values: list[Weight]) -> None:
    """Evaluate the `values` that are cheap or depend on indices, so that an invalid operand raises at compile time.

    Raising at load instead would also fail the runs that never execute the body that holds `node`.
    """
    for value in values:
        if not value.missing_file and (value.is_cheap or node.op.startswith(("Gather", "Scatter"))):
            value.load()


def replace_with_constants(editor: Editor, node: Node, values: list[Weight], reason: str) -> None:
    """Replace each output of `node` with a constant from `values`."""
    with editor.rewrite(_RULE, reason) as rewrite:
        replacements = {}
        for output, value in enumerate(values):
            desc = TensorDesc.from_origin(value.dtype, value.shape, node.outputs[output].origin_format)
            replacements[node.get_port(output)] = rewrite.add_constant(node.name, value, desc, origin=node)
        rewrite.replace([node], replacements, replacement_id=replacements[node.get_port()].node)


def _build_lazy_result(node: Node, weights: list[Weight | None], output: int) -> Weight:
    """Return a Weight that evaluates output number `output` of `node` when it is loaded."""

    def compute_result(*values: Array) -> Array:
        remaining = iter(values)
        return evaluate_node(node, [next(remaining) if weight else None for weight in weights], node.outputs)[output]

    desc = node.outputs[output]
    result = Weight(desc.dtype, desc.origin_shape, compute_result, *filter(None, weights))
    return result.deduplicate((node.op, output, *map(bool, weights), *node.attrs.items()))


def bypass_identity(editor: Editor, node: Node) -> bool:
    """Remove `node` if it returns its first input unchanged, and return whether it was removed."""
    shape = node.outputs[0].origin_shape
    if node.op == "Transpose":
        is_identity = get_attr(node, "perm") == tuple(range(len(shape))) and shape != UNKNOWN_RANK
    elif node.op in ("Concat", "Sum"):
        is_identity = len(node.inputs) == 1
    elif node.op == "Dropout":
        training_flags = [editor.get_weight(port) for port in node.inputs[2:]]
        is_identity = all(flag and not flag.load().any() for flag in training_flags)
    else:
        is_identity = node.op in _IDENTITY_IF_SAME_DESC and (is_static(shape) or node.op in ("Identity", CAST))
    if not is_identity or node.outputs != (editor.get_desc(node.get_input(0)),):
        return False
    if node.op == CAST and is_float8(node.attrs["to"]):
        return False  # a Cast from float8 to the same dtype still saturates infinities
    with editor.rewrite("IdentityPass", f"{node.name} returns its input unchanged.") as rewrite:
        rewrite.replace([node], {node.get_port(): node.get_input(0)}, replacement_id=node.get_input(0).node)
    return True
