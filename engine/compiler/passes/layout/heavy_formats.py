"""Spreading each heavy op's format to its neighbours, so that they need no conversion between them."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.compiler.passes.precision.modes import get_node_override
from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Node, NodeId
from engine.ir.marks import STORAGE_AXES
from engine.ir.tensor import FILTER_FORMATS, FLOAT32, TensorDesc, format_shape
from engine.ops.int8 import DEQUANT, QUANT
from engine.ops.registry import get_ge_type, get_op_kind
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, AI_CPU, DSA, ENGINE_LABELS, HCCL, HOST
from engine.target.format_patterns import get_static_reduction_axes
from engine.target.op_store import FormatAssignment, OpStore, get_dtype_selector, get_op_store
from engine.target.storage_formats import get_storage_axes

_RULE = "HeavyFormatPropagation"


class _Edge(NamedTuple):
    source: Node  # already heavy
    desc: TensorDesc
    neighbor: NodeId
    is_forward: bool
    port: int  # the neighbour's input slot, or going backward its output


@pass_rule(_RULE, "A heavy op's format spreads to the neighbours that can work in it.")
def propagate_heavy_formats(editor: Editor, options: Options) -> None:
    store = get_op_store(options.chip)
    origins = [node for node in editor if _is_heavy(store, node)]
    if options.oo_level == "O1" and not any(editor.iter_nodes_by_op(QUANT, DEQUANT)):
        if origins:
            editor.refuse(_RULE, [origins[0].id], "At oo_level O1 formats spread only in a graph with a quant op.")
        return
    fixed_ids = {node.id for node in origins} | {
        node.id for node in editor if get_node_override(node, options.pinned_formats)
    }
    refused: set[tuple[NodeId, str]] = set()
    for origin in origins:
        pending = list(_iter_heavy_edges(editor, origin))
        while pending:
            edge = pending.pop()
            node, storage_format = editor[edge.neighbor], edge.desc.storage_format
            if node.id in fixed_ids or node.op in (DATA, CONST, NET_OUTPUT):
                continue
            if updated := _propagate_across_edge(editor, store, edge, origin):
                fixed_ids.add(node.id)
                pending += _iter_heavy_edges(editor, updated)
            elif (node.id, storage_format) not in refused:
                refused.add((node.id, storage_format))
                reason = f"{storage_format} stops here: {explain_plain_format(store, node, storage_format)}."
                editor.refuse(_RULE, [node.id], reason)


def _is_heavy(store: OpStore, node: Node) -> bool:
    entry = store.find_entry(node)
    return entry.is_heavy if entry else node.op == DATA and node.outputs[0].is_blocked


def explain_plain_format(store: OpStore, node: Node, storage_format: str) -> str:
    """Return the reason why `node` does not use the heavy format `storage_format`."""
    if node.op in (DATA, NET_OUTPUT):
        return f"a graph's {'inputs' if node.op == DATA else 'outputs'} are plain"
    if node.op == CONST:
        return f"the file stores {node.name} in a plain format"
    if get_op_kind(node) == "view":
        return f"{node.name} reshapes, which only works on plain bytes"
    if node.bodies:
        return f"the bodies of {node.name} take and give plain tensors"
    if node.engine in (AI_CPU, HOST, HCCL, DSA):
        return f"{node.name} runs on the {ENGINE_LABELS[node.engine]}, which supports only plain tensors"
    entry = store.find_entry(node)
    if entry and entry.pattern:
        shapes = " and ".join(format_shape(desc.origin_shape) for desc in node.input_descs[:3] if desc)
        return f"{get_ge_type(node)} {node.name} does not use {storage_format} for {shapes}"
    return f"{get_ge_type(node)} {node.name} has no kernel for {storage_format}"


def _iter_heavy_edges(editor: Editor, node: Node) -> Iterator[_Edge]:
    for port, desc in zip(node.inputs, node.input_descs, strict=True):
        if port and desc and desc.is_blocked and desc.storage_format not in FILTER_FORMATS:
            yield _Edge(node, desc, port.node, False, port.output)
    for output, desc in enumerate(node.outputs):
        if desc.is_blocked:
            yield from (
                _Edge(node, desc, consumer, True, slot) for consumer, slot in editor.get_uses(node.get_port(output))
            )


def _propagate_across_edge(editor: Editor, store: OpStore, edge: _Edge, origin: Node) -> Node | None:
    node, storage_format = editor[edge.neighbor], edge.desc.storage_format
    entry = store.find_entry(node)
    if entry is None or node.engine != AI_CORE:
        return None
    dtype = get_dtype_selector(node).dtype
    # A float32 cube op needs C0 = 8, which propagates only through float32 nodes.
    c0 = 8 if edge.desc.storage_shape[-1] == 8 and dtype == FLOAT32 else 0
    candidates = []
    for candidate in entry.iter_format_assignments(node, storage_format, c0):
        desc = (candidate.input_descs if edge.is_forward else candidate.outputs)[edge.port]
        if desc and desc.storage_format == storage_format:
            candidates.append(candidate)
    if not candidates:
        return None
    assignment = max(candidates, key=lambda candidate: _score_assignment(candidate, storage_format))
    if assignment == (node.input_descs, node.outputs):
        return node
    verb = "writes" if edge.is_forward else "reads"
    origin_note = "" if edge.source.id == origin.id else f", following {origin.name}"
    reason = (
        f"{edge.source.name} {verb} {storage_format}{origin_note}. "
        f"{get_ge_type(node)} can too, which saves a conversion."
    )
    with editor.rewrite(_RULE, reason) as rewrite:
        return rewrite.update(node, input_descs=assignment.input_descs, outputs=assignment.outputs)


def _score_assignment(assignment: FormatAssignment, storage_format: str) -> int:
    score = 0
    for desc in (*assignment.input_descs, *assignment.outputs):
        if desc and desc.storage_format == storage_format:
            score += 2000
        elif desc:
            score += 200 if desc.is_blocked else 100
    return score


def update_axes(editor: Editor, _: Options) -> None:
    for node in editor:
        if get_op_kind(node) == "reduce" and (x := node.get_input_desc(0)).is_blocked:
            axes = get_static_reduction_axes(node) or ()
            stored = tuple(sorted(stored_axis for axis in axes for stored_axis in get_storage_axes(x, axis)))
            reason = (
                f"{node.name} reads {x.storage_format}, in which its axes {list(axes)} are stored as {list(stored)}."
            )
            with editor.rewrite("OpAxisUpdate", reason) as rewrite:
                rewrite.set_mark(node, STORAGE_AXES, stored)
