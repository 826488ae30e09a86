"""The union of both graphs of a comparison, with a diff status for each node and edge."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from engine.analysis.diff.comparison import Comparison
from engine.ir.graph import CONST, Graph, Node, NodeId
from workbench.jobs.view_state import DiffMode

DiffStatus = Literal["", "added", "removed", "changed"]
CONTROL_OUTPUT_INDEX = -1


class Edge(NamedTuple):
    source: NodeId
    output_index: int  # CONTROL_OUTPUT_INDEX for a control edge
    target: NodeId


class UnionGraph:
    """The nodes and edges to draw. Constants that have a consumer are omitted: they are drawn inside it."""

    def __init__(self, comparison: Comparison, mode: DiffMode) -> None:
        self._comparison = comparison
        graphs = [comparison.after.graph]
        if mode is not DiffMode.RESULT and comparison.diff.removed:
            graphs.insert(0, comparison.before.graph)
        self.nodes = _merge_nodes(graphs)
        self.statuses = self._compute_node_statuses()
        self.edges = self._compute_edge_statuses(mode)

    def find_drawn_node_id(self, node_id: NodeId) -> NodeId | None:
        """Return the id of the node whose box shows `node_id`: itself, or the first consumer of a constant."""
        if node_id in self.nodes:
            return node_id
        for graph in (self._comparison.after.graph, self._comparison.before.graph):
            for node in graph:
                if node.id in self.nodes and node_id in node.get_predecessors():
                    return node.id
        return None

    def restrict_to_neighborhood(self, center_id: NodeId, hop_count: int) -> None:
        """Keep only the nodes at most `hop_count` edges upstream or downstream of `center_id`."""
        import networkx as nx

        graph = nx.DiGraph((edge.source, edge.target) for edge in self.edges)
        graph.add_node(center_id)
        downstream = nx.single_source_shortest_path_length(graph, center_id, hop_count)
        upstream = nx.single_source_shortest_path_length(graph.reverse(copy=False), center_id, hop_count)
        kept_ids = {*downstream, *upstream}
        self.nodes = {node_id: node for node_id, node in self.nodes.items() if node_id in kept_ids}
        self.edges = {edge: status for edge, status in self.edges.items() if {edge.source, edge.target} <= kept_ids}

    def _compute_node_statuses(self) -> dict[NodeId, DiffStatus]:
        diff = self._comparison.diff
        statuses: dict[NodeId, DiffStatus] = {
            **dict.fromkeys(diff.changed, "changed"),
            **dict.fromkeys(diff.removed, "removed"),
            **dict.fromkeys(diff.added, "added"),
        }
        if not statuses:
            return statuses
        # A constant has no box, so a difference in it is shown on its consumers.
        for node in self._comparison.after.graph:
            if node.id in statuses:
                continue
            if any(port and port.node not in self.nodes and port.node in statuses for port in node.inputs):
                statuses[node.id] = "changed"
        return statuses

    def _compute_edge_statuses(self, mode: DiffMode) -> dict[Edge, DiffStatus]:
        before, after = self._comparison.before.graph, self._comparison.after.graph
        statuses: dict[Edge, DiffStatus] = dict.fromkeys(self._iter_edges(after), "")
        if before is after:
            return statuses
        before_edges = dict.fromkeys(self._iter_edges(before))
        for edge in statuses.keys() - before_edges.keys():
            statuses[edge] = "added"
        if mode is DiffMode.RESULT:
            return statuses
        # An overlay omits a removed edge if nodes were only inserted on it.
        diff = self._comparison.diff
        rewired_ids: set[NodeId] = set()
        if mode is DiffMode.OVERLAY:
            rewired_ids = {edge.target for edge in statuses if edge.source in diff.added}
        for edge in before_edges:
            if edge not in statuses and (edge.target not in rewired_ids or edge.source in diff.removed):
                statuses[edge] = "removed"
        return statuses

    def _iter_edges(self, graph: Graph) -> Iterator[Edge]:
        nodes = self.nodes
        for node in graph:
            if node.id not in nodes:
                continue
            for port in node.inputs:
                if port and port.node in nodes:
                    yield Edge(port.node, port.output, node.id)
            for source_id in node.control_inputs:
                if source_id in nodes:
                    yield Edge(source_id, CONTROL_OUTPUT_INDEX, node.id)


def _merge_nodes(graphs: Sequence[Graph]) -> dict[NodeId, Node]:
    """Return the nodes of `graphs` except consumed constants, sorted by their relative position in their graph."""
    consumed_ids = {port.node for graph in graphs for node in graph for port in node.inputs if port}
    positions = {node.id: (index / len(graph), node) for graph in graphs for index, node in enumerate(graph)}
    ordered = sorted(positions.values(), key=itemgetter(0))
    return {node.id: node for _, node in ordered if node.op != CONST or node.id not in consumed_ids}
