"""Exporting the physical streams as DOT, like GE's ToStreamGraph: a column per stream and an arrow per event."""

import html
import itertools
from collections import Counter, defaultdict

from engine.compiler.schedule.plan import Plan
from engine.compiler.schedule.summary import iter_submodels
from engine.errors import escape_unprintable
from engine.ir.graph import Graph, Node


def format_stream_graph(graph: Graph, plan: Plan) -> str:
    """Return DOT text with one digraph for each submodel."""
    return "".join(_format_digraph(subgraph, subplan) for subgraph, subplan in iter_submodels(graph, plan))


def _format_label(*rows: str) -> str:
    """Return an HTML-like Graphviz label: a table of the non-empty `rows`."""
    texts = (html.escape(escape_unprintable(row)).replace("\\", "&#92;") for row in rows if row)
    cells = "".join(f"<tr><td>{text}</td></tr>" for text in texts)
    return f'<<table border="0" cellborder="1" cellspacing="0">{cells}</table>>'


def _format_digraph(graph: Graph, plan: Plan) -> str:
    import graphviz

    dot = graphviz.Digraph(
        graphviz.escape(escape_unprintable(graph.name)),
        graph_attr={"rankdir": "LR"},
        node_attr={"shape": "plaintext"},
        edge_attr={"style": "dashed", "arrowhead": "none"},
    )
    plans = [plan] if plan.is_dynamic else list(plan.iter_plans())
    streams = {node_id: stream for subplan in plans for node_id, stream in subplan.streams.items()}
    body_plans = {key: body for subplan in plans for key, body in subplan.bodies.items()}
    user_labels = {stream: label for subplan in plans for stream, label in subplan.user_labels.items()}
    node_indices = {node.id: index for index, node in enumerate(graph.iter_all_nodes())}
    nodes_by_stream: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.iter_all_nodes():
        if node.id in streams:
            for stream in {streams[node.id], plan.attached_streams.get(node.id, streams[node.id])}:
                nodes_by_stream[stream].append(node)
    # An event that a body's output node waits for is drawn to the node that owns the body.
    owner_ids = {body.output.id: node.id for node in graph.iter_all_nodes() for body in node.bodies.values()}
    syncs = [
        (sync.event, sync.sender, owner_ids.get(sync.receiver, sync.receiver))
        for subplan in plans
        for sync in subplan.syncs
    ]
    sync_counts = Counter(streams[node_id] for _, *endpoint_ids in syncs for node_id in endpoint_ids)

    def format_node_name(stream: int, node_id: int) -> str:
        return f"S{stream}N{node_indices[node_id]}"

    def format_active_streams(stream: int, node: Node) -> str:
        body_streams = {index for name in node.bodies for index in body_plans[node.id, name].streams.values()}
        active_streams = sorted(body_streams - {stream})
        if plan.is_dynamic or not active_streams:
            return ""
        return f"(active streams:{' '.join(map(str, active_streams))})"

    for stream, nodes in sorted(nodes_by_stream.items()):
        header_name, end_name = f"Stream{stream}", f"End{stream}"
        node_names = [format_node_name(stream, node.id) for node in nodes]
        count_text = f"{len(nodes) + sync_counts[stream]}({len(nodes)}+{sync_counts[stream]})nodes"
        label_text = f"Label:{user_labels[stream]}" if stream in user_labels else ""
        with dot.subgraph(graph_attr={"rank": "same"}) as column:
            column.node(header_name, _format_label(header_name, count_text, label_text))
            for node, node_name in zip(nodes, node_names, strict=True):
                label = _format_label(node.name, f"(id:{node_indices[node.id]})", format_active_streams(stream, node))
                column.node(node_name, label)
            column.node(end_name, shape="point")
            for tail, head in itertools.pairwise([header_name, *node_names, end_name]):
                column.edge(tail, head, style="solid", penwidth="2")
    for event, sender_id, receiver_id in syncs:
        tail = format_node_name(streams[sender_id], sender_id)
        head = format_node_name(streams[receiver_id], receiver_id)
        dot.edge(tail, head, f"{plan.signal.title()}{event}", arrowhead="normal")
    return str(dot.source)
