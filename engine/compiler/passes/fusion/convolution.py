"""Graph fusions that fold a convolution's neighbours into it."""

import numpy as np

from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import Match, Pat, Refusal, const, rule
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, FLOAT64, FLOATS, UNKNOWN_RANK, Array, format_shape
from engine.ir.weight import Weight
from engine.ops.movement import get_pad_widths
from engine.ops.numerics import convert_dtype, widen_float
from engine.ops.registry import get_attr

_MAX_PAD = 255
_CONV = Pat("Conv", "conv", "x")
_SCALED = Pat("Mul", "mul", _CONV, const("factor"))


def _fold_affine(match: Match, factor: Weight | None, shift: Weight | None, reason: str) -> None:
    """Fold a per-channel `factor` and `shift`: (conv(x, w) + b) * f + s = conv(x, w * f) + (b * f + s)."""
    conv = match["conv"]
    last = match.nodes[0]
    dtype = conv.outputs[0].dtype
    bias = match.get_optional_constant(conv, 2, "bias")
    filter_weight = match.require_constant(conv, 1, "filter") if factor else None
    terms = {name: weight for name, weight in (("b", bias), ("f", factor), ("s", shift)) if weight}

    def scale_filter(filter_values: Array, scales: Array) -> Array:
        wide = widen_float(filter_values)
        return convert_dtype(wide * scales.astype(wide.dtype).reshape(-1, *(1,) * (wide.ndim - 1)), dtype)

    def compute_bias(*values: Array) -> Array:
        operands = {name: value.astype(FLOAT64) for name, value in zip(terms, values, strict=True)}
        return np.asarray(operands.get("b", 0.0) * operands.get("f", 1.0) + operands.get("s", 0.0), dtype)

    with match.editor.rewrite(match.rule, reason) as rewrite:
        inputs = list(conv.inputs[:2])
        if filter_weight and factor:
            scaled = Weight(dtype, filter_weight.shape, scale_filter, filter_weight, factor).deduplicate("scale")
            inputs[1] = rewrite.add_constant(
                f"{conv.name}_filter", scaled, match.editor.get_desc(conv.get_input(1)), origin=conv
            )
        if bias_template := shift or bias:
            shifted = Weight(dtype, bias_template.shape, compute_bias, *terms.values()).deduplicate(("shift", *terms))
            inputs.append(rewrite.add_constant(f"{conv.name}_bias", shifted, origin=conv))
        rewrite.update(conv, inputs=tuple(inputs))
        rewrite.replace(match.nodes[:-1], {last.get_port(): conv.get_port()}, replacement_id=conv.id)


def _require_per_channel(match: Match, name: str) -> Weight:
    weight = match.editor.get_weight(match.ports[name])
    output_shape = match["conv"].outputs[0].origin_shape
    assert weight is not None
    shape = (1,) * (len(output_shape) - len(weight.shape)) + weight.shape
    if (
        output_shape == UNKNOWN_RANK
        or output_shape[1] < 0
        or shape not in ((1,) * len(output_shape), (1, output_shape[1], *(1,) * (len(output_shape) - 2)))
    ):
        raise Refusal(f"{match[name].name} is {format_shape(weight.shape)}, which is not one value for each channel")
    return Weight(
        weight.dtype, output_shape[1:2], lambda x: np.broadcast_to(x.reshape(-1), output_shape[1:2]), weight
    ).deduplicate("channels")


@rule(
    "AABiasaddConvFusion",
    "A constant added to each channel becomes the convolution's bias.",
    Pat("Add", "add", _CONV, const("shift")),
    priority=4030,
    is_essential=True,
)
def fuse_conv_bias(match: Match) -> None:
    reason = f"{match['add'].name} adds a constant to each channel, so it becomes the bias of {match['conv'].name}."
    _fold_affine(match, None, _require_per_channel(match, "shift"), reason)


@rule(
    "ConvScaleFusionPass",
    "A constant scale and shift fold into the convolution before them.",
    Pat("Add", "add", _SCALED, const("shift")),
    priority=4070,
)
def fuse_conv_scale(match: Match) -> None:
    reason = (
        f"{match['mul'].name} and {match['add'].name} scale and shift each channel, so they fold "
        f"into {match['conv'].name}."
    )
    _fold_affine(match, _require_per_channel(match, "factor"), _require_per_channel(match, "shift"), reason)


@rule("AConv2dMulFusion", "A constant factor folds into the convolution before it.", _SCALED)
def fuse_conv_mul(match: Match) -> None:
    reason = (
        f"{match['mul'].name} scales each channel by a constant, so it folds into the filter of {match['conv'].name}."
    )
    _fold_affine(match, _require_per_channel(match, "factor"), None, reason)


def _require_statistics(match: Match, norm: Node) -> tuple[Weight, Weight, Weight]:
    """Return the mean, scale / sqrt(variance + eps), and the shift."""
    if get_attr(norm, "training_mode"):
        raise Refusal(f"{norm.name} is in training mode, so it uses the statistics of its input")
    roles = enumerate(("scale", "shift", "mean", "variance"), start=1)
    scale, shift, mean, variance = (match.require_constant(norm, slot, role) for slot, role in roles)
    if any(weight.shape != norm.outputs[0].origin_shape[1:2] for weight in (scale, shift, mean, variance)):
        raise Refusal(f"{norm.name} does not have one value for each channel")
    epsilon = get_attr(norm, "epsilon")
    factor = Weight(
        FLOAT64,
        scale.shape,
        lambda values, variances: values.astype(FLOAT64) / np.sqrt(variances.astype(FLOAT64) + epsilon),
        scale,
        variance,
    )
    return mean, factor.deduplicate(("factor", epsilon)), shift


@rule(
    "ConvBatchnormFusionPass",
    "A batch norm folds into the filter and bias of the convolution before it.",
    Pat("BatchNormalization", "norm", _CONV),
    priority=4060,
)
def fuse_conv_batch_norm(match: Match) -> None:
    conv, norm = match["conv"], match["norm"]
    mean, factor, shift = _require_statistics(match, norm)
    offset = Weight(
        FLOAT64,
        mean.shape,
        lambda means, factors, shifts: shifts.astype(FLOAT64) - means.astype(FLOAT64) * factors,
        mean,
        factor,
        shift,
    )
    reason = (
        f"{norm.name} scales and shifts each channel by constants, so it folds into the filter and bias of {conv.name}."
    )
    _fold_affine(match, factor, offset.deduplicate("offset"), reason)


@rule(
    "BatchNormBnInferFusionPass",
    "A batch norm that was not folded becomes an elementwise op.",
    Pat("BatchNormalization", "norm", "x"),
    priority=5140,
    is_essential=True,
)
def simplify_batch_norm(match: Match) -> None:
    if match.desc("x").dtype not in FLOATS[:3]:
        raise Refusal(f"BNInferenceD has no kernel for {match.desc('x')}")
    values = (
        Weight(FLOAT32, weight.shape, lambda x: x.astype(FLOAT32), weight).deduplicate("cast")
        for weight in _require_statistics(match, match["norm"])
    )
    reason = (
        f"The statistics of {match['norm'].name} are constants, so its square root and division are "
        "computed at compile time."
    )
    match.replace(New("BNInferenceD", "x", *values), reason)


def _load_pad_input(match: Match, pad: Node, slot: int) -> Array | None:
    weight = match.get_optional_constant(pad, slot, "padding")
    return weight.load() if weight else None


@rule(
    "PadConv2dFusionPass",
    "Zero padding moves into the convolution that reads it.",
    Pat("Conv", "conv", Pat("Pad", "pad", "x")),
    priority=4190,
)
def fuse_pad_conv(match: Match) -> None:
    conv, pad = match["conv"], match["pad"]
    if len(conv.outputs[0].origin_shape) != 4:
        raise Refusal(f"{conv.name} is not two-dimensional")
    amounts, value, axes = (_load_pad_input(match, pad, slot) for slot in (1, 2, 3))
    if value is None:
        value = pad.attrs.get("value")
    if get_attr(pad, "mode") != "constant" or np.any(value):
        raise Refusal(f"{pad.name} does not pad with zeros")
    if get_attr(conv, "auto_pad").startswith("SAME"):
        raise Refusal(f"{conv.name} has automatic padding")
    batch, channels, (top, bottom), (left, right) = get_pad_widths(4, pad.attrs.get("pads", amounts), axes)
    if any((*batch, *channels)) or min(top, bottom, left, right) < 0:
        raise Refusal(f"{pad.name} crops, or pads an axis other than height and width")
    conv_pads = (get_attr(conv, "auto_pad") == "NOTSET" and get_attr(conv, "pads")) or (0, 0, 0, 0)
    pads = tuple(conv_pad + extra for conv_pad, extra in zip(conv_pads, (top, left, bottom, right), strict=True))
    height = match.editor.get_desc(conv.get_input(1)).origin_shape[2]
    if max(pads) > _MAX_PAD or max(pads[0], pads[2]) >= height:
        raise Refusal(
            f"Conv2D takes pads up to {_MAX_PAD}, and less than its kernel height of {height} above and below"
        )
    reason = f"{pad.name} only adds zeros around the image, which {conv.name} can do as it reads."
    with match.editor.rewrite(match.rule, reason) as rewrite:
        attrs = {**conv.attrs, "auto_pad": "NOTSET", "pads": pads}
        rewrite.update(conv, inputs=(pad.get_input(0), *conv.inputs[1:]), attrs=attrs)
        rewrite.remove(pad, replacement_id=conv.id)
