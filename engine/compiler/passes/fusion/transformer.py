"""Graph fusions for the layers of a transformer."""

from typing import Any

import numpy as np

from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import (
    Match,
    Pat,
    Refusal,
    describe_external_use,
    get_other_input,
    get_sole_consumer,
    rule,
)
from engine.ir.graph import Node
from engine.ir.tensor import FLOATS, UNKNOWN_RANK, Shape, format_shape, is_static
from engine.ops.reduce import get_reduced_axes
from engine.ops.registry import get_attr


@rule(
    "MatMulBiasAddFusionPass",
    "A vector added to each row becomes the matrix product's bias.",
    Pat("Add", "add", Pat("MatMul", "matmul", "a", "b"), "bias"),
    priority=5120,
)
def fuse_matmul_bias(match: Match) -> None:
    add, matmul, bias = match["add"], match["matmul"], match.editor.get_desc(match.ports["bias"]).origin_shape
    result = matmul.outputs[0].origin_shape
    if not is_static(bias) or result == UNKNOWN_RANK:
        raise Refusal(f"the shapes at {add.name} are known only at run time")
    if len(matmul.inputs) > 2:
        raise Refusal(f"{matmul.name} already has a bias")
    if (
        len(match.editor.get_desc(match.ports["b"]).origin_shape) < 2
        or bias != result[-1:]
        or match.ports["bias"] == matmul.get_port()
    ):
        raise Refusal(f"{add.name} adds {format_shape(bias)}, which is not one value for each column")
    reason = f"{add.name} adds one value to each column, which {matmul.name} can do as it accumulates."
    with match.editor.rewrite(match.rule, reason) as rewrite:
        rewrite.update(matmul, inputs=(*matmul.inputs, match.ports["bias"]), outputs=add.outputs)
        rewrite.replace([add], {add.get_port(): matmul.get_port()}, replacement_id=matmul.id)


def _build_layer_norm_pattern(square: Pat) -> Pat:
    deviation = Pat("Sqrt", "sqrt", Pat("Add", "guard", Pat("ReduceMean", "variance", square), "epsilon"))
    return Pat("Div", "unit", _CENTERED, deviation)


_CENTERED = Pat("Sub", "centered", "x", Pat("ReduceMean", "mean", "x"))


@rule(
    "LayerNormONNXFusionPass",
    "A layer norm built from primitive ops becomes one op.",
    _build_layer_norm_pattern(Pat("Pow", "square", _CENTERED, "exponent")),
    _build_layer_norm_pattern(Pat("Mul", "square", _CENTERED, _CENTERED)),
    priority=4336,
)
def fuse_layer_norm(match: Match) -> None:
    """(x - mean) / sqrt(mean((x - mean)^2) + eps), with the scale and shift that follow it, if they do."""
    normalized, x = match["unit"], match.editor.get_desc(match.ports["x"])
    if x.origin_shape == UNKNOWN_RANK:
        raise Refusal("the rank of its input is known only at run time")
    if x.dtype not in FLOATS or normalized.outputs[0].origin_shape != x.origin_shape:
        raise Refusal(f"{normalized.name} is not a float tensor of its input's shape")
    normalized_shape = get_normalized_shape(match, match["mean"], match["variance"])
    if "exponent" in match.ports and match.require_scalar("exponent") != 2:
        raise Refusal(f"{match['square'].name} is not a square")
    last, parameters = match_affine_ops(match, normalized, normalized_shape, ("Mul", "Add"))
    count = len(match.nodes) + len(parameters)
    reason = f"These {count} nodes compute a layer norm. One kernel replaces them, and keeps the variance in float32."
    inputs = parameters or [np.ones(normalized_shape, x.dtype)]
    name = build_sibling_name(normalized, "LayerNorm")
    new = New(
        "LayerNormalization",
        "x",
        *inputs,
        name=name,
        axis=-len(normalized_shape),
        epsilon=match.require_scalar("epsilon"),
    )
    match.replace(new, reason, last)


@rule(
    "AddLayerNormFusionPass",
    "A residual Add and the layer norm after it become one op.",
    Pat("LayerNormalization", "norm", Pat("Add", "add", "a", "b", shared=True)),
    priority=4338,
)
def fuse_add_layer_norm(match: Match) -> None:
    editor = match.editor
    norm, add = match["norm"], match["add"]
    shapes = {match.desc(name).origin_shape for name in ("a", "b", "add", "norm")}
    if len(shapes) > 1 or not is_static(add.outputs[0].origin_shape):
        raise Refusal(f"the operands of {add.name} are not of one static shape")
    if get_attr(norm, "axis") not in (-1, len(add.outputs[0].origin_shape) - 1) or len(norm.outputs) > 1:
        raise Refusal(f"{norm.name} does more than normalise the last axis")
    if not all(editor.get_weight(port) for port in norm.inputs[1:] if port):
        raise Refusal(f"the scale or shift of {norm.name} is not a constant")
    is_shared = bool(describe_external_use(editor, add, {norm.id}))
    reason = f"{norm.name} can add the two operands of {add.name} as it reads them"
    outputs = norm.outputs
    if is_shared:
        reason += ", and also output the sum"
        outputs += add.outputs
    with editor.rewrite(match.rule, f"{reason}.") as rewrite:
        fused = rewrite.update(
            norm,
            op="AddLayerNorm",
            inputs=(*add.inputs, *norm.inputs[1:]),
            outputs=outputs,
            attrs={"epsilon": get_attr(norm, "epsilon")},
        )
        rewrite.replace([add], {add.get_port(): fused.get_port(1)} if is_shared else {}, replacement_id=fused.id)


def build_sibling_name(node: Node, label: str) -> str:
    return f"{node.name.rpartition('/')[0]}/{label}" if "/" in node.name else f"{node.name}_{label}"


def get_normalized_shape(match: Match, *means: Node) -> Shape:
    """Return the trailing dimensions of `x` that all `means` reduce, or raise Refusal."""
    x = match.desc("x").origin_shape
    axes, *others = (_get_reduced_axes(match, mean) for mean in means)
    if not axes or any(other_axes != axes for other_axes in others) or axes != list(range(axes[0], len(x))):
        raise Refusal("the statistics are not all taken over the last axes")
    if not is_static(x[axes[0] :]):
        raise Refusal("the size of the normalised axes is known only at run time")
    return x[axes[0] :]


def _get_reduced_axes(match: Match, mean: Node) -> list[int]:
    if not get_attr(mean, "keepdims"):
        raise Refusal(f"{mean.name} drops the axes that it reduces")
    axes = match.require_constant(mean, 1, "axes").load() if len(mean.inputs) > 1 else mean.attrs.get("axes")
    return sorted(get_reduced_axes(len(mean.outputs[0].origin_shape), axes, get_attr(mean, "noop_with_empty_axes")))


def match_affine_ops(match: Match, last: Node, normalized_shape: Shape, ops: tuple[str, ...]) -> tuple[Node, list[Any]]:
    """Match a prefix of `ops` after `last`, each with a constant of `normalized_shape`.

    Return `(last_node, constants)`.
    """
    parameters = []
    for op in ops:
        consumer = get_sole_consumer(match.editor, last, op)
        weight = consumer and match.editor.get_weight(get_other_input(consumer, last.get_port()))
        if not consumer or not weight or weight.shape != normalized_shape:
            break
        parameters.append(get_other_input(consumer, last.get_port()))
        last = consumer
    return last, parameters
