"""The orders in which a graph's nodes can be issued. The order decides which tensors are alive together."""

from collections import deque

from engine.ir.editor import Editor
from engine.ir.graph import NodeId, sort_nodes
from engine.options.compile_options import Options

_MODE_NAMES = (
    "breadth first",
    "depth first",
    "depth first from the outputs",
    "as before, but as late as the outputs allow",
)


def sort_topologically(editor: Editor, options: Options) -> None:
    if not (mode := options.topo_sorting_mode):
        return
    graph = editor.snapshot
    if mode in "01":
        order = _sort_from_inputs(editor, is_depth_first=mode == "1")
    elif mode == "2":
        order = list(sort_nodes(graph.nodes, [graph.output.id]))
    else:
        order = list(sort_nodes(graph.nodes, [node.id for node in graph if node.inputs]))
    order = list(dict.fromkeys([*order, *graph.nodes]))
    if order != list(graph.nodes):
        editor.reorder(order)
        editor.decide(
            "FeTopoSorting", [graph.output.id], f"topo_sorting_mode={mode} issues the nodes {_MODE_NAMES[int(mode)]}."
        )


def _sort_from_inputs(editor: Editor, *, is_depth_first: bool) -> list[NodeId]:
    in_degrees = {node.id: len(set(node.get_predecessors())) for node in editor}
    ready, order = deque(node for node in editor if not in_degrees[node.id]), []
    while ready:
        node = ready.popleft()
        order.append(node.id)
        newly_ready = []
        successors = (*editor.get_consumers(node), *editor.get_control_successors(node))
        for consumer in {successor.id: successor for successor in successors}.values():
            in_degrees[consumer.id] -= 1
            if not in_degrees[consumer.id]:
                newly_ready.append(consumer)
        if is_depth_first:
            ready.extendleft(reversed(newly_ready))
        else:
            ready.extend(newly_ready)
    return order
