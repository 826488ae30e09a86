"""Removing conversions: inverse pairs, and conversions of constants."""

from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT16, FLOATS, Array, get_dtype_name
from engine.ir.weight import Weight
from engine.ops.device import CAST, REFORMAT, TRANS_DATA
from engine.ops.evaluate import evaluate_node
from engine.ops.numerics import clamp_to_float16
from engine.ops.registry import get_attr
from engine.options.compile_options import Options
from engine.options.flags import KEEP_ORIGIN_DTYPE
from engine.target.chip import HOST

_CANCEL_RULE = "TransOpSymmetryEliminationPass"


def remove_reformats(editor: Editor, _: Options) -> None:
    for node in editor.iter_nodes_by_op(REFORMAT):
        with editor.rewrite(
            "ReshapeRemovePass", f"{node.name} only described the shape for TransData, and moves no data."
        ) as rewrite:
            for consumer in editor.get_consumers(node):
                if consumer.op in (CAST, TRANS_DATA, REFORMAT):
                    rewrite.update(consumer, input_descs=(node.outputs[0].with_origin_layout(),))
            rewrite.replace([node], {node.get_port(): node.get_input(0)}, replacement_id=node.get_input(0).node)
            if (source := editor[node.get_input(0).node]).op == TRANS_DATA:
                rewrite.update(source, outputs=(source.outputs[0].with_origin_layout(),))


def _get_permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(get_attr(transpose, "perm") or reversed(range(len(transpose.get_input_desc(0).origin_shape))))


@pass_rule(_CANCEL_RULE, "Two consecutive conversions that are inverses are removed.")
def cancel_inverse_pairs(editor: Editor, options: Options) -> None:
    for second in editor.iter_nodes_by_op(CAST, TRANS_DATA, "Transpose"):
        if (first := editor[second.get_input(0).node]).op != second.op or HOST in (first.engine, second.engine):
            continue
        if second.op == "Transpose":
            order = (
                [_get_permutation(first)[axis] for axis in _get_permutation(second)]
                if len(_get_permutation(first)) == len(_get_permutation(second))
                else []
            )
            if len(order) < 2 or order != sorted(order):
                continue
        start, middle, end = first.get_input_desc(0), first.outputs[0], second.outputs[0]
        if (start.dtype, start.layout) != (end.dtype, end.layout):
            continue
        if second.op == CAST:
            may_round = middle.dtype.itemsize <= start.dtype.itemsize
            if (
                start.dtype not in FLOATS
                or middle.dtype not in FLOATS
                or (may_round and options.precision_mode == KEEP_ORIGIN_DTYPE)
            ):
                reason = f"Not cancelled: converting through {get_dtype_name(middle.dtype)} may change the values."
                editor.refuse(_CANCEL_RULE, [second.id, first.id], reason)
                continue
        with editor.rewrite(_CANCEL_RULE, f"{second.name} undoes {first.name}.") as rewrite:
            rewrite.replace([second], {second.get_port(): first.get_input(0)}, replacement_id=first.get_input(0).node)
            if not editor.is_used(first):
                rewrite.remove(first, replacement_id=first.get_input(0).node)


def fold_conversions(editor: Editor, options: Options) -> None:
    """Fold conversions of constants. The value stays in origin layout; the loader applies the storage format."""
    if not options.oo_constant_folding:
        return
    for node in editor.iter_nodes_by_op(CAST, TRANS_DATA):
        if not (weight := editor.get_weight(node.inputs[0])):
            continue
        source, desc = editor[node.get_input(0).node], node.outputs[0]
        form = get_dtype_name(desc.dtype) if node.op == CAST else desc.storage_format
        reason = f"{source.name} is a constant, so it becomes {form} once, at compile time, and {node.name} is removed."
        with editor.rewrite("ConstantFoldingPass", reason) as rewrite:
            value = _cast_weight(node, weight, options) if node.op == CAST else weight
            port = rewrite.add_constant(source.name, value, desc, origin=source)
            rewrite.replace([node], {node.get_port(): port}, replacement_id=port.node)


def _cast_weight(cast: Node, weight: Weight, options: Options) -> Weight:
    dtype = cast.outputs[0].dtype
    if dtype == FLOAT16 and options.is_weight_clip:
        return Weight(
            dtype, weight.shape, clamp_to_float16, weight, is_clamped=True, supports_row_access=True
        ).deduplicate("clamp")

    def cast_value(value: Array) -> Array:
        return evaluate_node(cast, [value], cast.outputs)[0]

    return Weight(dtype, weight.shape, cast_value, weight, supports_row_access=True).deduplicate("cast")
