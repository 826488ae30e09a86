"""Replacing a group of nodes with one node whose body subgraph contains them."""

from dataclasses import replace

from engine.ir.editor import Editor
from engine.ir.graph import DATA, NET_OUTPUT, Graph, Node, Port


def collapse_nodes(
    editor: Editor, members: list[Node], op: str, name: str, engine: str, rule: str, reason: str
) -> Node:
    """Replace `members` with a new group node, and return that node."""
    group = build_group_node(editor, members, op, name, engine)
    return replace_with_group_node(editor, group, members, rule, reason)


def build_group_node(editor: Editor, members: list[Node], op: str, name: str, engine: str) -> Node:
    """Return a node whose body contains `members`, without changing the graph.

    `members` must be in topological order, and no path may leave the group and re-enter it.
    """
    member_ids = {node.id for node in members}
    inputs = dict.fromkeys(port for node in members for port in node.inputs if port and port.node not in member_ids)
    data_nodes: dict[Port | None, Node] = {
        port: Node(editor.allocate_id(), editor[port.node].name, DATA, (), (editor.get_desc(port),), {"index": index})
        for index, port in enumerate(inputs)
    }

    def get_body_port(port: Port | None) -> Port | None:
        return data_nodes[port].get_port() if port in data_nodes else port

    member_ports = (node.get_port(output) for node in members for output in range(len(node.outputs)))
    outputs = [port for port in member_ports if any(node_id not in member_ids for node_id, _ in editor.get_uses(port))]
    body_nodes = [replace(node, inputs=tuple(map(get_body_port, node.inputs))) for node in members]
    output_names = tuple(editor[port.node].name for port in outputs)
    output_node = Node(editor.allocate_id(), "output", NET_OUTPUT, tuple(outputs), attrs={"names": output_names})
    return Node(
        editor.allocate_id(),
        name,
        op,
        inputs=tuple(inputs),
        outputs=tuple(map(editor.get_desc, outputs)),
        attrs={},
        scope=members[0].scope,
        input_descs=tuple(map(editor.get_desc, inputs)),
        engine=engine,
        subgraphs={"body": Graph.from_nodes(name, [*data_nodes.values(), *body_nodes, output_node])},
    )


def replace_with_group_node(editor: Editor, group: Node, members: list[Node], rule: str, reason: str) -> Node:
    """Replace `members` with `group`, which `build_group_node` built from them."""
    outputs = group.subgraphs["body"].output.inputs
    replacements = {port: group.get_port(index) for index, port in enumerate(outputs) if port}
    with editor.rewrite(rule, reason) as rewrite:
        rewrite.insert_node(group, origin=members[0])
        rewrite.replace(reversed(members), replacements, replacement_id=group.id)
    return group
