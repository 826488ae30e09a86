"""Extraction of the static parts of a dynamic graph, which can be planned at compile time."""

from engine.compiler.rewrite.collapse import collapse_nodes
from engine.compiler.schedule.dataflow import is_kernel
from engine.compiler.schedule.streams.partition import partition_kernels
from engine.errors import format_count
from engine.ir.editor import Editor
from engine.ir.graph import CALL, CONST, DATA, NET_OUTPUT, Graph, Node, NodeId
from engine.ir.marks import ACLNN
from engine.ir.tensor import is_static
from engine.options.compile_options import Options
from engine.target.chip import HOST, RUNTIME

_RULE = "DynamicShapePartitioner"
_STATIC = "static"


def split_static_parts(editor: Editor, options: Options) -> None:
    if editor.snapshot.is_dynamic:
        _extract_static_parts(editor, options.static_model_ops_lower_limit)


def _extract_static_parts(editor: Editor, min_kernel_count: int) -> None:
    """Collapse each static partition into a PartitionedCall. A negative `min_kernel_count` disables this."""
    graph = editor.snapshot
    ops = {node.id: node for node in graph if node.op not in (DATA, CONST, NET_OUTPUT)}
    dependencies = {node.id: [source for source in node.get_predecessors() if source in ops] for node in ops.values()}
    positions = {node_id: index for index, node_id in enumerate(ops)}

    def get_partition_key(node_id: NodeId) -> str:
        return _STATIC if min_kernel_count >= 0 and _is_static_node(graph, ops[node_id]) else str(node_id)

    for part in partition_kernels(dependencies, get_partition_key):
        if part.engine != _STATIC:
            continue
        members = [editor[node_id] for node_id in sorted(part.kernels, key=positions.__getitem__)]
        part_graph = Graph("", {node.id: node for node in members})
        kernel_count = sum(is_kernel(node) for subgraph in part_graph.iter_graphs() for node in subgraph)
        if kernel_count >= max(min_kernel_count, 1):
            kernels_text = format_count(kernel_count, "kernel")
            reason = f"These {kernels_text} have static shapes, so they are planned now and run as one model."
            collapse_nodes(editor, members, CALL, f"static_part_{next(editor.name_counter)}", RUNTIME, _RULE, reason)
        elif kernel_count:
            reason = (
                f"Not planned ahead: a static part needs {min_kernel_count} kernels, and this one has {kernel_count}."
            )
            editor.refuse(_RULE, part.kernels, reason)
    for node in editor:
        for name in node.bodies:
            _extract_static_parts(editor.get_body_editor(node, name), min_kernel_count)


def _is_static_node(graph: Graph, node: Node) -> bool:
    if node.engine == HOST or ACLNN in node.marks:
        return False
    descs = (*node.outputs, *(graph.get_desc(port) for port in node.inputs if port))
    has_static_shapes = all(is_static(desc.origin_shape) for desc in descs)
    return has_static_shapes and not any(body.is_dynamic for body in node.bodies.values())
