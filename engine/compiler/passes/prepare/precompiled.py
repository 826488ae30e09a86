"""Nodes that are replaced by a saved compilation, whose kernels are restored instead of recompiled."""

from collections.abc import Mapping
from dataclasses import replace

from engine.errors import ModelError, OptionError, format_count
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Node, remap_node_ids
from engine.ops.device import PRECOMPILED
from engine.options.compile_options import Options


def insert_precompiled_nodes(graph: Graph, parts: Mapping[str, tuple[Graph, Graph]]) -> Graph:
    """Return `graph` with precompiled nodes. `parts` maps a node name or op type to (source graph, compiled graph)."""
    if not parts:
        return graph
    nodes = dict(graph.nodes)
    for key, (source, compiled) in parts.items():
        matches = [node for node in graph if key in (node.name, node.op) and node.inputs and node.outputs]
        if not matches:
            raise OptionError(f"precompiled names {key}, but the model has no such node or op.")
        input_count = len(source.inputs)
        output_count = len(source.output.inputs)
        for node in matches:
            inputs = node.inputs
            if len(inputs) != input_count:  # the compiled graph may already contain the constants
                inputs = tuple(port for port in inputs if port and not graph.nodes[port.node].weight)
            if len(inputs) != input_count or not all(inputs) or len(node.outputs) > output_count:
                interface = f"{format_count(input_count, 'input')} and {format_count(output_count, 'output')}"
                raise OptionError(f"{source.name} has {interface}, so it cannot replace {node.name}.")
            attrs = {"source": source, "compiled": compiled}
            nodes[node.id] = replace(node, op=PRECOMPILED, inputs=inputs, attrs=attrs, subgraphs={})
    return Graph(graph.name, nodes)


def restore_precompiled(editor: Editor, _: Options) -> None:
    for node in editor.iter_nodes_by_op(PRECOMPILED):
        if editor.snapshot.is_dynamic:
            raise ModelError(f"{node.name} is precompiled, which needs a model whose shapes are all static.")
        _inline_kernels(editor, node)


def _inline_kernels(editor: Editor, node: Node) -> None:
    new_ids = {kernel.id: editor.allocate_id() for kernel in node.attrs["compiled"].iter_all_nodes()}
    graph = remap_node_ids(node.attrs["compiled"], new_ids.__getitem__)
    arguments = {data.get_port(): node.get_input(slot) for slot, data in enumerate(graph.inputs)}
    reason = f"The kernels of {node.name} are restored from its saved compilation."
    with editor.rewrite("PrecompiledSubgraph", reason) as rewrite:
        for kernel in graph:
            if kernel.get_port() in arguments or kernel is graph.output:
                continue
            inputs = tuple(port and arguments.get(port, port) for port in kernel.inputs)
            name = f"{node.name}/{kernel.name}"
            rewrite.insert_node(replace(kernel, name=name, inputs=inputs, scope=(*node.scope, node.name)), node)
        replacements = {}
        for output in range(len(node.outputs)):
            result = graph.output.get_input(output)
            replacements[node.get_port(output)] = arguments.get(result, result)
        rewrite.replace([node], replacements, replacement_id=replacements[node.get_port()].node)
