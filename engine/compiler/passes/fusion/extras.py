"""Fusions that GE lacks. They are off by default, and show what exporting the model with the fused op would gain."""

import math
from functools import partial
from typing import Any

import numpy as np

from engine.compiler.passes.fusion.transformer import build_sibling_name, get_normalized_shape, match_affine_ops
from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import (
    Match,
    Pat,
    Refusal,
    const,
    describe_external_use,
    get_other_input,
    get_sole_consumer,
    rule,
)
from engine.ir.graph import Node, Port
from engine.ir.tensor import FLOATS, UNKNOWN_RANK, count_elements, is_static
from engine.ops.norm import get_softmax_axes
from engine.ops.registry import get_attr
from engine.target.op_store import get_op_store

_extra_rule = partial(rule, source="extra", required_flag="extra_rules", priority=3000)


def _require_scalars(match: Match, **values: float) -> None:
    for name, value in values.items():
        if name not in match.ports:
            continue
        tolerance = 1e-5 if match.desc(name).dtype.itemsize > 2 else 4e-3
        if not math.isclose(match.require_scalar(name), value, rel_tol=tolerance):
            raise Refusal(f"the {name} is {match.require_scalar(name):g}, and not {value:g}")


def _build_rms_pattern(square: Pat) -> Pat:
    return Pat("Sqrt", "sqrt", Pat("Add", "guard", Pat("ReduceMean", "mean", square), "epsilon"))


_RMS_PATTERNS = [
    _build_rms_pattern(Pat("Pow", "square", "x", "exponent")),
    _build_rms_pattern(Pat("Mul", "square", "x", "x")),
]


@_extra_rule(
    "RmsNormFusion",
    "An RMS norm built from primitive ops becomes one op, which squares in float32.",
    *(Pat("Div", "unit", "x", root) for root in _RMS_PATTERNS),
    *(Pat("Mul", "unit", "x", Pat("Reciprocal", "inverse", root)) for root in _RMS_PATTERNS),
    *(Pat("Mul", "unit", "x", Pat("Div", "inverse", const("numerator"), root)) for root in _RMS_PATTERNS),
    priority=4400,  # after LayerNormONNXFusionPass, whose pattern ends like this one
)
def fuse_rms_norm(match: Match) -> None:
    x, normalized = match.desc("x"), match["unit"]
    if x.origin_shape == UNKNOWN_RANK or x.dtype not in FLOATS:
        raise Refusal("its input is not a float tensor of known rank")
    _require_scalars(match, exponent=2, numerator=1)
    normalized_shape = get_normalized_shape(match, match["mean"])
    last, scale = match_affine_ops(match, normalized, normalized_shape, ("Mul",))
    attrs: dict[str, Any] = {"axis": -len(normalized_shape), "epsilon": match.require_scalar("epsilon")}
    new = New(
        "RMSNormalization",
        "x",
        *scale or [np.ones(normalized_shape, x.dtype)],
        name=build_sibling_name(normalized, "RmsNorm"),
        **attrs,
    )
    match.replace(new, f"These {len(match.nodes) + len(scale)} nodes compute an RMS norm, which one kernel does.", last)


def _build_gelu_patterns(gate: Pat) -> list[Pat]:
    """Return the patterns for x * (1 + gate) * 0.5, in any order."""
    shifted_gate, half = Pat("Add", "shifted_gate", gate, const("offset")), const("factor")
    return [
        Pat("Mul", "y", Pat("Mul", "inner", shifted_gate, "x"), half),
        Pat("Mul", "y", Pat("Mul", "inner", half, "x"), shifted_gate),
        Pat("Mul", "y", Pat("Mul", "inner", shifted_gate, half), "x"),
    ]


def _build_tanh_pattern(cube: Pat) -> Pat:
    polynomial = Pat("Add", "polynomial", Pat("Mul", "term", cube, const("coefficient")), "x")
    return Pat("Tanh", "tanh", Pat("Mul", "scaled", polynomial, const("slope")))


@_extra_rule(
    "GeluFusion",
    "A GELU built from primitive ops, with erf or tanh, becomes one op.",
    *_build_gelu_patterns(Pat("Erf", "erf", Pat("Div", "scaled", "x", const("divisor")))),
    *_build_gelu_patterns(Pat("Erf", "erf", Pat("Mul", "scaled", const("multiplier"), "x"))),
    *_build_gelu_patterns(_build_tanh_pattern(Pat("Pow", "cube", "x", const("exponent")))),
    *_build_gelu_patterns(_build_tanh_pattern(Pat("Mul", "cube", Pat("Mul", "square", "x", "x"), "x"))),
)
def fuse_gelu(match: Match) -> None:
    _require_scalars(match, offset=1, factor=0.5, divisor=2**0.5, multiplier=0.5**0.5)
    _require_scalars(match, exponent=3, coefficient=0.044715, slope=(2 / math.pi) ** 0.5)
    new = New(
        "Gelu",
        "x",
        name=build_sibling_name(match["y"], "Gelu"),
        approximate="tanh" if "tanh" in match.ports else "none",
    )
    match.replace(new, f"These {len(match.nodes)} nodes compute a GELU.")


@_extra_rule(
    "SwishFusion",
    "x times the sigmoid of x becomes one op.",
    Pat("Mul", "y", Pat("Sigmoid", "gate", "x"), "x"),
    Pat("Mul", "y", Pat("Sigmoid", "gate", Pat("Mul", "scaled", const("factor"), "x")), "x"),
)
def fuse_swish(match: Match) -> None:
    alpha = match.require_scalar("factor") if "factor" in match.ports else 1.0
    match.replace(New("Swish", "x", alpha=alpha), f"{match['gate'].name} and {match['y'].name} compute a Swish.")


_SOFTMAX = Pat("Softmax", "softmax", "scores")


@_extra_rule(
    "AttentionFusion",
    "Scores, mask, softmax and mixing become one flash-attention kernel.",
    Pat("MatMul", "mix", _SOFTMAX, "v"),
    Pat("MatMul", "mix", Pat("Where", "guard", Pat("IsNaN", "test", _SOFTMAX), const("filler"), _SOFTMAX), "v"),
)
def fuse_attention(match: Match) -> None:
    editor, softmax, scores = match.editor, match["softmax"], match.desc("scores").origin_shape
    if "PromptFlashAttention" not in get_op_store(match.options.chip).entries:
        raise Refusal(f"{match.options.chip.name} has no PromptFlashAttention")
    if (
        len(scores) != 4
        or not is_static(scores)
        or get_softmax_axes(4, get_attr(softmax, "axis"), get_attr(softmax, "flatten")) != (3,)
    ):
        raise Refusal(f"{softmax.name} is not over the last axis of static [batch, head, query, key] scores")
    _require_scalars(match, filler=0)
    product, mask, scale = _match_score_product(match)
    (queries, q_scale), (keys, k_scale) = (
        _strip_scale(match, product.get_input(0)),
        _strip_scale(match, product.get_input(1)),
    )
    shapes = [editor.get_desc(port).origin_shape for port in (queries, keys, match.ports["v"])]
    if (
        any(len(shape) != 4 or shape[:2] != scores[:2] for shape in shapes)
        or len(product.inputs + match["mix"].inputs) > 4
    ):
        raise Refusal("queries, keys and values do not have the same batch and heads")
    if mask and editor.get_desc(mask).origin_shape[-1:] != scores[-1:]:
        raise Refusal("the mask does not have a value for each key")
    scale = scale * q_scale * k_scale
    if not scale:
        raise Refusal("the scores are scaled by zero")
    inputs = [queries, _transpose_last_axes(match, keys), "v"]
    if mask:
        inputs.append(mask)
    new = New("Attention", *inputs, name=build_sibling_name(softmax, "Attention"), scale=scale)
    match.replace(
        new,
        f"One kernel replaces the nodes from {product.name} to {match['mix'].name}, and the scores never reach memory.",
    )


def _strip_scale(match: Match, port: Port) -> tuple[Port, float]:
    """Return (source, factor) if `port` is a tensor scaled by a constant, and otherwise (`port`, 1.0)."""
    node = match.editor[port.node]
    for slot in {"Mul": (0, 1), "Div": (1,)}.get(node.op, ()):
        weight, source = match.editor.get_weight(node.inputs[slot]), node.get_input(1 - slot)
        is_scalar = weight and count_elements(weight.shape) == 1 and match.editor.get_desc(source) == node.outputs[0]
        if weight and is_scalar and (value := float(weight.load().item())):
            return source, value if node.op == "Mul" else 1 / value
    return port, 1.0


def _match_score_product(match: Match) -> tuple[Node, Port | None, float]:
    """Return the MatMul that computes the scores, the mask that is added to it, and its scale."""
    editor, scores_node = match.editor, match["scores"]
    candidates = [port for port in scores_node.inputs if port] if scores_node.op == "Add" else [match.ports["scores"]]
    for port in candidates:
        source, scale = _strip_scale(match, port)
        product = editor[source.node]
        if product.op == "MatMul" and product.outputs[0].origin_shape == scores_node.outputs[0].origin_shape:
            chain = {node.id: node for node in (product, editor[port.node], scores_node, match["softmax"])}
            for node in list(chain.values())[:-1]:
                if not get_sole_consumer(editor, node, "Mul", "Div", "Add", "Softmax") or describe_external_use(
                    editor, node, chain
                ):
                    raise Refusal(f"the scores of {node.name} are needed elsewhere too")
            return product, get_other_input(scores_node, port) if scores_node.op == "Add" else None, scale
    raise Refusal(f"the input of {match['softmax'].name} is not a scaled matrix product with at most one mask")


def _transpose_last_axes(match: Match, port: Port) -> Port | New:
    """Return `port` with its last two axes swapped, cancelling the model's own Transpose if there is one."""
    node, shape = match.editor[port.node], match.editor.get_desc(port).origin_shape
    if node.op == "Transpose" and (perm := get_attr(node, "perm")):
        order = (*perm[:2], perm[3], perm[2])
        return (
            node.get_input(0)
            if order == (0, 1, 2, 3)
            else New("Transpose", node.get_input(0), name=node.name, perm=order)
        )
    # torch's exporter folds the batch into the heads to transpose.
    inner = match.editor[node.get_input(0).node] if node.op == "Reshape" else node
    is_swap = node.op == "Reshape" and inner.op == "Transpose" and get_attr(inner, "perm") == (0, 2, 1)
    if is_swap and inner.outputs[0].origin_shape[1:] == shape[2:]:
        return New("Reshape", inner.get_input(0), np.array([*shape[:2], shape[3], shape[2]]), name=node.name)
    return New("Transpose", port, perm=(0, 1, 3, 2))
