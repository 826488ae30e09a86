"""Graph fusions that turn several convolutions side by side into one."""

from collections.abc import Hashable, Sequence

import numpy as np

from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import Match, Pat, Refusal, describe_external_use, get_sole_consumer, rule
from engine.compiler.rewrite.rules import GRAPH_FUSION_SECTION, pass_rule
from engine.errors import format_list
from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.tensor import TensorDesc, is_static
from engine.ir.weight import Weight
from engine.ops.registry import OPS, get_attr
from engine.ops.shapes import replace_axis_size
from engine.options.compile_options import Options
from engine.target.storage_formats import CUBE

_SAME_INPUT_RULE = "SameInputConv2dPass"


def is_channel_axis_op(node: Node) -> bool:
    return get_attr(node, "axis") in (1, 1 - len(node.outputs[0].origin_shape))


def _get_geometry_key(editor: Editor, conv: Node) -> Hashable:
    attrs = {**OPS["Conv"].defaults, **conv.attrs, "kernel_shape": editor.get_desc(conv.get_input(1)).origin_shape[1:]}
    return tuple(sorted(attrs.items()))


def _has_constants(editor: Editor, conv: Node) -> bool:
    return all(editor.get_weight(port) for port in conv.inputs[1:] if port)


def _concatenate_weights(editor: Editor, convs: Sequence[Node]) -> list[Weight]:
    """Return the concatenated filters of `convs`, followed by the concatenated biases if any has one."""

    def concatenate_parts(parts: list[Weight]) -> Weight:
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Weight(parts[0].dtype, shape, lambda *values: np.concatenate(values), *parts).deduplicate("stack")

    filters = [weight for conv in convs if (weight := editor.get_weight(conv.get_input(1)))]
    biases = [editor.get_weight(conv.inputs[2]) if len(conv.inputs) > 2 else None for conv in convs]
    padded_biases = [
        bias or Weight.from_array(np.zeros(weight.shape[0], weight.dtype))
        for bias, weight in zip(biases, filters, strict=True)
    ]
    return (
        [concatenate_parts(filters), concatenate_parts(padded_biases)] if any(biases) else [concatenate_parts(filters)]
    )


@rule(
    "ASplitConv2dConcatPass",
    "A Split, equal convolutions and a Concat become one grouped convolution.",
    Pat("Concat", "concat", Pat("Conv", "conv", Pat("Split", "split", "x", shared=True))),
    priority=4035,
)
def fuse_split_convs(match: Match) -> None:
    editor = match.editor
    concat, split = match["concat"], match["split"]
    convs = [editor[port.node] for port in concat.inputs if port]
    if [conv.op == "Conv" and conv.get_input(0) for conv in convs] != list(
        map(split.get_port, range(len(split.outputs)))
    ):
        raise Refusal(f"{concat.name} does not join a convolution of each part of {split.name}, in order")
    if not is_channel_axis_op(split) or not is_channel_axis_op(concat):
        raise Refusal(f"{split.name} and {concat.name} do not both work along the channels")
    if len({(_get_geometry_key(editor, conv), editor.get_desc(conv.get_input(1)).origin_shape) for conv in convs}) > 1:
        raise Refusal("the convolutions differ in their filters' shapes, strides or pads")
    for conv in convs:
        if blocker := describe_external_use(editor, conv, {concat.id}):
            raise Refusal(blocker)
        if not _has_constants(editor, conv):
            raise Refusal(f"the filter or bias of {conv.name} is not a constant")
    attrs = {**convs[0].attrs, "group": len(convs) * get_attr(convs[0], "group")}
    reason = (
        f"{len(convs)} convolutions of equal geometry each read one slice of the channels, which is "
        "a grouped convolution."
    )
    match.replace(New("Conv", "x", *_concatenate_weights(editor, convs), name=convs[0].name, **attrs), reason)


@pass_rule(
    _SAME_INPUT_RULE,
    "Convolutions with a Relu each, on one input, become one of each and a Split.",
    section=GRAPH_FUSION_SECTION,
    round="main",
    priority=5015,
)
def fuse_sibling_convs(editor: Editor, _: Options) -> None:
    sibling_groups: dict[Hashable, list[tuple[Node, Node]]] = {}
    for conv in editor.iter_nodes_by_op("Conv"):
        if (
            (relu := get_sole_consumer(editor, conv, "Relu"))
            and get_attr(conv, "group") == 1
            and _has_constants(editor, conv)
        ):
            sibling_groups.setdefault((conv.get_input(0), _get_geometry_key(editor, conv)), []).append((conv, relu))
    for siblings in sibling_groups.values():
        if len(siblings) < 2:
            continue
        convs, relus = ([editor[node.id] for node in side] for side in zip(*siblings, strict=True))
        output_desc = convs[0].outputs[0]
        widths = tuple(editor.get_desc(conv.get_input(1)).origin_shape[0] for conv in convs)
        if (
            len(output_desc.origin_shape) != 4
            or not is_static(output_desc.origin_shape)
            or any(width % CUBE for width in widths)
        ):
            reason = f"Not applied: the Split needs static 2-D results whose channels are multiples of {CUBE}."
            editor.refuse(_SAME_INPUT_RULE, (conv.id for conv in convs), reason)
            continue
        outputs = (
            TensorDesc.from_origin(
                output_desc.dtype,
                replace_axis_size(output_desc.origin_shape, 1, sum(widths)),
                output_desc.origin_format,
            ),
        )
        reason = (
            f"{format_list([conv.name for conv in convs], 3)} have the same input and geometry, so they are merged."
        )
        with editor.rewrite(_SAME_INPUT_RULE, reason) as rewrite:
            first = convs[0]
            name = f"{convs[0].name}_merged"
            weights = (
                rewrite.add_constant(f"{name}_{index}", weight, origin=first)
                for index, weight in enumerate(_concatenate_weights(editor, convs))
            )
            inputs = (first.get_input(0), *weights)
            conv = rewrite.add("Conv", name, origin=first, inputs=inputs, outputs=outputs, attrs=first.attrs)
            relu = rewrite.add("Relu", f"{name}_Relu", origin=relus[0], inputs=(conv.get_port(),), outputs=outputs)
            split = rewrite.add(
                "Split",
                f"{name}_Split",
                origin=relus[0],
                inputs=(relu.get_port(),),
                outputs=tuple(old_relu.outputs[0] for old_relu in relus),
                attrs={"axis": 1, "split": widths},
            )
            rewrite.replace(
                relus,
                {old_relu.get_port(): split.get_port(index) for index, old_relu in enumerate(relus)},
                replacement_id=relu.id,
            )
            rewrite.replace(convs, {}, replacement_id=conv.id)
