"""The snapshots of one compilation, and a node's lineage through them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from engine.ir.events import Event, Rewire
from engine.ir.graph import FUSED, Graph, Node, NodeId, Port


@dataclass(frozen=True)
class Stage:
    """The graph after one compiler stage, and the events that produced it."""

    name: str
    graph: Graph
    events: tuple[Event, ...] = ()
    duration_seconds: float = 0.0
    checkpoint: tuple[int, int] = (0, 0)  # the editor's counters at the end of the stage

    @cached_property
    def change_count(self) -> int:
        return sum(event.kind != "refusal" for event in self.events)

    @cached_property
    def node_count(self) -> int:
        """The number of nodes, including those of bodies. A fused kernel counts as one node."""
        return sum(map(len, self.graph.iter_graphs()))

    @cached_property
    def all_nodes(self) -> dict[NodeId, Node]:
        """All nodes by id, including those inside fused kernels and other subgraphs."""
        return {node.id: node for node in self.graph.iter_all_nodes()}

    @cached_property
    def parents(self) -> dict[NodeId, tuple[NodeId, str]]:
        """For each node of a subgraph, the node that owns the subgraph, and the subgraph's name."""
        return {
            child.id: (owner.id, name)
            for owner in self.all_nodes.values()
            for name, subgraph in owner.subgraphs.items()
            for child in subgraph
        }

    @cached_property
    def events_by_node(self) -> dict[NodeId, list[int]]:
        """For each node, the indices of the events that affect it or merge another node into it."""
        event_indices: defaultdict[NodeId, list[int]] = defaultdict(list)
        for index, event in enumerate(self.events):
            replacement_ids = (replacement_id for _, replacement_id in event.merged)
            for node_id in dict.fromkeys([*event.nodes, *replacement_ids]):
                event_indices[node_id].append(index)
        return dict(event_indices)

    @cached_property
    def replacement_ids(self) -> dict[NodeId, NodeId]:
        return dict(pair for event in self.events for pair in event.merged)

    @cached_property
    def origin_ids(self) -> dict[NodeId, NodeId]:
        return dict(pair for event in self.events for pair in event.derived)

    def get_kernel_id(self, node_id: NodeId) -> NodeId:
        """Return the id of the fused kernel that contains `node_id`, or `node_id` if there is none."""
        if node_id not in self.parents:
            return node_id
        owner_id = self.parents[node_id][0]
        return owner_id if self.all_nodes[owner_id].op == FUSED else node_id


class History:
    """The stages of a compilation, accessible by index or by name."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []

    def __getitem__(self, key: int | str) -> Stage:
        return self.stages[key] if isinstance(key, int) else {stage.name: stage for stage in self.stages}[key]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)

    def find_stage_indices(self, node_id: NodeId) -> list[int]:
        """Return the indices of the stages that contain `node_id`."""
        return [index for index, stage in enumerate(self.stages) if node_id in stage.all_nodes]

    def find_counterpart(self, node_id: NodeId, target_index: int) -> NodeId | None:
        """Return the counterpart of `node_id` in stage `target_index`: itself, its replacement or its origin."""
        if node_id in self.stages[target_index].all_nodes:
            return node_id
        stage_indices = self.find_stage_indices(node_id)
        if not stage_indices:
            return None
        current_id: NodeId | None = node_id
        if stage_indices[-1] < target_index:
            for index in range(stage_indices[-1] + 1, target_index + 1):
                stage = self.stages[index]
                current_id = _follow_links(current_id, stage.replacement_ids, self.stages[index - 1], stage)
        else:
            for index in range(stage_indices[0], target_index, -1):
                stage = self.stages[index]
                current_id = _follow_links(current_id, stage.origin_ids, stage, self.stages[index - 1])
        return current_id

    def map_ports_to_source(self, stage_index: int) -> dict[Port, Port]:
        """Map each tensor of stage `stage_index` to the tensor of the imported root graph with the same value."""
        source_ports = {
            port: port for node in self.stages[0].graph for port in map(node.get_port, range(len(node.outputs)))
        }
        events = (event for stage in self.stages[1 : stage_index + 1] for event in stage.events)
        for event in events:
            if event.is_copy:
                for copy_id, original_id in event.derived:
                    output = 0
                    while Port(original_id, output) in source_ports:
                        source_ports[Port(copy_id, output)] = source_ports[Port(original_id, output)]
                        output += 1
                continue
            for step in event.steps:
                if isinstance(step, Rewire) and step.old in source_ports:
                    source_ports[step.new] = source_ports[step.old]
        return source_ports

    def find_source_node(self, node_id: NodeId) -> Node | None:
        """Return the node of the imported model that `node_id` is, or is derived from."""
        source_id = self.find_counterpart(node_id, 0)
        return None if source_id is None else self.stages[0].all_nodes[source_id]


def _follow_links(node_id: NodeId | None, links: dict[NodeId, NodeId], source: Stage, target: Stage) -> NodeId | None:
    """Follow `links` from a node of `source` to a node of the adjacent stage `target`."""
    while node_id is not None and node_id not in target.all_nodes:
        # A subgraph node without a link of its own follows its owner.
        parent = source.parents.get(node_id)
        node_id = links.get(node_id, parent[0] if parent else None)
    return node_id
