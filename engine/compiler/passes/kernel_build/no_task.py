"""Removing the kernel of a Concat or Split whose parts can be stored inside the whole tensor."""

import math
from collections.abc import Callable

from engine.compiler.passes.fusion.sibling_convolutions import is_channel_axis_op
from engine.compiler.passes.kernel_build.kernels import get_view_source, reaches_output
from engine.compiler.rewrite.patterns import Refusal
from engine.compiler.rewrite.rules import GRAPH_FUSION_SECTION, UB_FUSION_SECTION, Rule
from engine.ir.editor import Editor
from engine.ir.graph import Node, Port
from engine.ir.marks import NO_TASK, TILING
from engine.ir.tensor import NC1HWC0, TensorDesc, get_bit_width
from engine.ops.registry import get_attr, get_ge_type
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, GE_LOCAL
from engine.target.storage_formats import get_storage_axes

_ALIGNMENT_BYTES = 32


def _count_segments(node: Node, whole: TensorDesc, parts: list[TensorDesc], *, may_stride: bool) -> int:
    """Return the number of contiguous segments of each of `parts` in `whole`, or raise Refusal."""
    axis = get_attr(node, "axis") % len(whole.origin_shape)
    segment_count = math.prod(whole.storage_shape[: get_storage_axes(whole, axis)[0]])
    if segment_count > 1 and not may_stride:
        raise Refusal("the stored dimensions before its axis are not all 1")
    sizes = [part.storage_bytes for part in parts]
    if (
        not all(sizes)
        or get_bit_width(whole.dtype) < 8
        or any(size % (_ALIGNMENT_BYTES * segment_count) for size in sizes)
    ):
        raise Refusal(f"the sizes of its parts are not multiples of {_ALIGNMENT_BYTES} bytes")
    if sum(sizes) != whole.storage_bytes:
        raise Refusal("its parts are padded along its axis")
    return segment_count


def _require_plain_producer(editor: Editor, port: Port) -> None:
    producer = editor[port.node]
    if producer.engine != AI_CORE:
        raise Refusal(f"{producer.name} is not written by an AI Core kernel of its own")
    if TILING in producer.marks and producer.marks[TILING].is_atomic:
        raise Refusal(f"{producer.name} accumulates into its result")
    for node_id, _ in editor.get_uses(port):
        consumer = editor[node_id]
        if NO_TASK in consumer.marks and consumer.op == "Concat":
            raise Refusal(f"{producer.name} already writes into {consumer.name}")


def _is_conv(node: Node) -> bool:
    return get_ge_type(node).startswith("Conv")


def _check_concat(editor: Editor, node: Node, *, may_stride: bool = False) -> int:
    ports = list(filter(None, node.inputs))
    segment_count = _count_segments(node, node.outputs[0], list(map(editor.get_desc, ports)), may_stride=may_stride)
    if len(set(ports)) < len(ports):
        raise Refusal("it takes one tensor twice")
    for port in ports:
        _require_plain_producer(editor, port)
        if reaches_output(editor, port):
            raise Refusal(f"the result of {editor[port.node].name} is an output of its graph")
        if segment_count > 1 and len(editor.get_uses(port)) > 1:
            raise Refusal(
                f"the result of {editor[port.node].name} has a second consumer, which cannot read it in strides"
            )
    return segment_count


def _check_split(editor: Editor, node: Node, *, may_stride: bool = False) -> int:
    segment_count = _count_segments(node, node.get_input_desc(0), list(node.outputs), may_stride=may_stride)
    _require_plain_producer(editor, get_view_source(editor, node.get_input(0)))
    if unsupported := next((consumer for consumer in editor.get_consumers(node) if consumer.engine != AI_CORE), None):
        raise Refusal(f"{unsupported.name}, which reads it, is not an AI Core kernel")
    return segment_count


def _check_strided_concat(editor: Editor, node: Node) -> int:
    is_candidate = node.outputs[0].storage_format == NC1HWC0 and is_channel_axis_op(node)
    return (
        _check_concat(editor, node, may_stride=True)
        if is_candidate and all(_is_conv(editor[node_id]) for node_id in node.get_predecessors())
        else 0
    )


def _check_strided_split(editor: Editor, node: Node) -> int:
    is_candidate = node.outputs[0].storage_format == NC1HWC0 and is_channel_axis_op(node)
    return (
        _check_split(editor, node, may_stride=True)
        if is_candidate and all(map(_is_conv, editor.get_consumers(node)))
        else 0
    )


def _build_rule(name: str, summary: str, op: str, check_node: Callable[[Editor, Node], int], section: str) -> Rule:
    def run_rule(editor: Editor, _: Options) -> None:
        nodes = [node for node in editor.iter_nodes_by_op(op) if node.engine == AI_CORE]
        is_dynamic = bool(nodes) and editor.root.snapshot.is_dynamic
        for node in (editor[stale_node.id] for stale_node in nodes):
            try:
                if is_dynamic and check_node in (_check_concat, _check_split):
                    raise Refusal("in a dynamic graph the host allocates each tensor alone")
                if is_dynamic or not (segment_count := check_node(editor, node)):
                    continue
            except Refusal as refusal:
                editor.refuse(name, [node.id], f"{node.name} keeps its kernel: {refusal}.")
                continue
            access = "Its producers write directly into" if op == "Concat" else "Its consumers read directly from"
            strides = f", in {segment_count} strides" if segment_count > 1 else ""
            reason = f"{access} the whole tensor{strides}, so {node.name} needs no task."
            with editor.rewrite(name, reason) as rewrite:
                marks = {key: value for key, value in node.marks.items() if key != TILING}
                rewrite.update(node, engine=GE_LOCAL, marks={**marks, NO_TASK: segment_count})

    return Rule(name, summary, run_rule, section=section)


_STRIDED_CONCAT = _build_rule(
    "ConvConcatFusionPass",
    "Convolutions write their channels into a Concat's result.",
    "Concat",
    _check_strided_concat,
    GRAPH_FUSION_SECTION,
)
_CONCAT = _build_rule(
    "ConcatNotaskPass", "Producers write one after another into a Concat's result.", "Concat", _check_concat, ""
)
_STRIDED_SPLIT = _build_rule(
    "SplitConvFusionPass",
    "Convolutions read their channels from a Split's input.",
    "Split",
    _check_strided_split,
    GRAPH_FUSION_SECTION,
)
_SPLIT = _build_rule(
    "FusionVirtualOpSetSwitch", "The parts of a Split are views of its input.", "Split", _check_split, UB_FUSION_SECTION
)
# Concats come first: the input of a Split may not be stored inside another tensor.
NO_TASK_RULES = (_STRIDED_CONCAT, _CONCAT, _STRIDED_SPLIT, _SPLIT)
