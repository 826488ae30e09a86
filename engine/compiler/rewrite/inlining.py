"""Inlining a graph in place of a node: the selected branch of an If, or the body of an ONNX function."""

from functools import cache

from engine.ir.editor import Editor, Rewrite
from engine.ir.graph import DATA, NET_OUTPUT, Graph, Node, Port, remap_node_ids


def inline_branch(editor: Editor, node: Node, branch: str) -> list[Node]:
    """Replace the If `node` with its subgraph `branch`, and return the inlined nodes."""
    reason = f"The condition of {node.name} is constant, so {branch} is inlined and the other branch is removed."
    with editor.rewrite("CondRemovePass", reason) as rewrite:
        return _inline_graph(rewrite, node, node.subgraphs[branch], None)


def inline_function(editor: Editor, node: Node, body: Graph) -> list[Node]:
    """Replace `node` with a copy of its function `body`, and return the inlined nodes."""
    reason = f"ONNX defines {node.op} as a function of other ops, which replace {node.name}."
    with editor.rewrite("FunctionInlinePass", reason) as rewrite:
        scope = (*node.scope, node.name.rpartition("/")[2])
        return _inline_graph(rewrite, node, remap_node_ids(body, cache(lambda _: editor.allocate_id())), scope)


def _inline_graph(rewrite: Rewrite, node: Node, body: Graph, scope: tuple[str, ...] | None) -> list[Node]:
    """Return the inlined nodes in topological order. With a `scope`, they are recorded as new nodes in that scope."""
    arguments: dict[Port | None, Port | None] = {
        data.get_port(): node.inputs[data.attrs["index"]] for data in body.inputs
    }
    origin = node if scope else None
    inlined_nodes = []
    for body_node in body:
        if body_node.op not in (DATA, NET_OUTPUT):
            inputs = tuple(arguments.get(port, port) for port in body_node.inputs)
            inlined_nodes.append(
                rewrite.insert_node(body_node.with_inputs_and_scope(inputs, scope or body_node.scope), origin)
            )
    results = [arguments.get(port, port) or node.get_port() for port in body.output.inputs]
    replacements = {node.get_port(output): results[output] for output in range(len(node.outputs))}
    rewrite.replace([node], replacements, replacement_id=results[0].node)
    return inlined_nodes
