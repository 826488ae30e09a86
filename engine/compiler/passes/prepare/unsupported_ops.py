"""Marking unsupported ops as opaque nodes, which are still drawn and, where their shapes are known, planned."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.errors import ModelError, UnsupportedError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, IF, NET_OUTPUT, WHILE, Graph, Node
from engine.ir.tensor import UNDEFINED, DType, get_dtype_name, is_number
from engine.ir.weight import Weight
from engine.limits import MAX_LOOP_DEPTH
from engine.ops.control import CONTROL_FLOW, find_body_mismatch
from engine.ops.registry import OPS, UNSUPPORTED
from engine.options.compile_options import Options

_PLUGIN_ADVICE = "Declare it in a Python file, and name that with --plugin."
_ONNXRUNTIME_ADVICE = (
    "Export the model without onnxruntime's optimiser, or declare the op in a file named with --plugin."
)
_REMOVAL_ADVICE = "Export the model without it, or remove it with onnx.utils.extract_model."


class UnsupportedOp(NamedTuple):
    """An unsupported op or op variant, the nodes that use it, and advice for the user."""

    feature: str
    nodes: list[Node]
    advice: str


def require_numeric_inputs(editor: Editor, _: Options) -> None:
    for node in editor.snapshot.inputs:
        dtype = node.outputs[0].dtype
        if not is_number(dtype):
            raise UnsupportedError(
                f"Input {node.name} holds {_format_type(dtype)}, which is not supported. {_REMOVAL_ADVICE}"
            )


def mark_unsupported(editor: Editor, _: Options) -> None:
    for node in editor:
        if feature := _find_unsupported_feature(node):
            _mark_opaque(editor, node, feature)


def mark_random_loops(editor: Editor, _: Options) -> None:
    """Mark random ops inside loops as unsupported: they would return the same numbers in every iteration."""
    for loop in editor:
        if loop.op != WHILE:
            continue
        for name in loop.bodies:
            for body in editor.get_body_editor(loop, name).iter_editors():
                for node in body:
                    if node.op in OPS and OPS[node.op].is_random:
                        _mark_opaque(body, node, f"{node.op} inside a loop")


def _mark_opaque(editor: Editor, node: Node, feature: str) -> None:
    # The domain prefix keeps later passes from treating the node as the built-in op.
    op = f"ai.onnx::{node.op}" if node.op in (*OPS, *CONTROL_FLOW, CONST) else node.op
    reason = f"stagescope does not support {feature}, so {node.name} keeps the shapes that the file declares."
    with editor.rewrite("UnsupportedOp", reason) as rewrite:
        rewrite.update(node, op=op, attrs={**node.attrs, UNSUPPORTED: feature}, subgraphs={})


def find_unsupported_ops(graph: Graph) -> list[UnsupportedOp]:
    """Group the nodes of `graph` that `mark_unsupported` has marked by their unsupported feature."""
    by_feature: dict[str, UnsupportedOp] = {}
    for node in graph.iter_all_nodes():
        if UNSUPPORTED in node.attrs:
            feature = node.attrs[UNSUPPORTED]
            by_feature.setdefault(feature, UnsupportedOp(feature, [], _get_advice(node, feature))).nodes.append(node)
    return list(by_feature.values())


def _get_advice(node: Node, feature: str) -> str:
    if feature != node.op:
        return _REMOVAL_ADVICE  # a variant of a built-in op, which a plugin cannot replace
    return _ONNXRUNTIME_ADVICE if feature.startswith("com.microsoft") else _PLUGIN_ADVICE


def build_unsupported_error(unsupported_ops: Sequence[UnsupportedOp]) -> UnsupportedError:
    """Return an error that lists `unsupported_ops`, grouped by advice."""
    features_by_advice: defaultdict[str, list[str]] = defaultdict(list)
    for feature, nodes, advice in unsupported_ops:
        features_by_advice[advice].append(f"{feature} ({format_list([node.name for node in nodes], 2)})")
    groups = (f"{'; '.join(features)}. {advice}" for advice, features in features_by_advice.items())
    details = " It also does not support ".join(groups)
    return UnsupportedError(f"The model cannot run, because stagescope does not support {details}")


def require_dtypes(editor: Editor, _: Options) -> None:
    """Raise if an opaque node has an output of unknown dtype, because the judges need every dtype."""
    unsupported_ops = find_unsupported_ops(editor.snapshot)
    opaque_nodes = (node for unsupported_op in unsupported_ops for node in unsupported_op.nodes)
    if not all(is_number(desc.dtype) for node in opaque_nodes for desc in node.outputs):
        raise build_unsupported_error(unsupported_ops)


def _format_type(dtype: DType) -> str:
    if dtype == UNDEFINED:
        return "a sequence or a map"
    return "strings" if dtype.kind == "O" else get_dtype_name(dtype)


def _find_unsupported_feature(node: Node) -> str | None:
    """Describe the op, dtype or attribute of `node` that is not supported, or return None."""
    if node.op in (DATA, NET_OUTPUT):
        return None
    if node.op in CONTROL_FLOW:
        return find_body_mismatch(node)
    if node.op != CONST and node.op not in OPS:
        return node.op or "an op without a type"
    for value in node.attrs.values():
        dtype = value.dtype if isinstance(value, (Weight, np.ndarray, np.generic)) else value
        if isinstance(dtype, np.dtype) and not is_number(dtype):
            return f"{node.op} of {_format_type(dtype)}"
    if node.op == CONST:
        return None
    op = OPS[node.op]
    if unknown_names := [name for name in (*node.attrs, *node.subgraphs) if not op.accepts_attribute(name)]:
        return f"{node.op} with {format_list(unknown_names)}"
    try:
        op.signature.bind(*node.inputs, **node.attrs)
    except TypeError as error:
        return f"{node.op} in this form: {error}"
    variant = op.unsupported and op.unsupported(node)
    return f"{node.op} with {variant}" if variant else None


def _compute_loop_depth(graph: Graph) -> int:
    depth = 0
    for node in graph:
        for body in node.subgraphs.values():
            body_depth = _compute_loop_depth(body)
            depth = max(depth, body_depth if node.op == IF else body_depth + 1)
    return depth


def require_shallow_loops(editor: Editor, _: Options) -> None:
    depth = _compute_loop_depth(editor.snapshot)
    if depth > MAX_LOOP_DEPTH:
        raise ModelError(f"The model's loops nest {depth} deep, and the limit is {MAX_LOOP_DEPTH}.")
