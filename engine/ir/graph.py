"""Immutable nodes and graphs. Snapshots share the nodes that did not change between them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from engine.errors import ModelError
from engine.ir.marks import ACLNN, HOST_TILING
from engine.ir.tensor import TensorDesc, is_static
from engine.ir.weight import Weight

NodeId = int

DATA = "Data"
CONST = "Const"
NET_OUTPUT = "NetOutput"
FUSED = "FusedKernel"
IF, LOOP, SCAN = "If", "Loop", "Scan"  # ONNX ops; Loop and Scan are converted to While
CASE, WHILE = "Case", "While"
CALL = "PartitionedCall"  # a static part of a dynamic graph
GEAR_SUFFIX = "_ascend_mbatch_batch_"  # appended, with the gear index, to the name of each per-gear node copy


class Port(NamedTuple):
    """One output of a node, which identifies a tensor."""

    node: NodeId
    output: int


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An op with its incoming edges. Nodes compare by identity."""

    id: NodeId  # unique in a History, subgraphs included; names are only labels
    name: str
    op: str
    inputs: tuple[Port | None, ...] = ()  # None for an omitted optional input
    outputs: tuple[TensorDesc, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    scope: tuple[str, ...] = ()  # the layers that contain it, outermost first
    input_descs: tuple[TensorDesc | None, ...] = ()  # what the kernel expects for each input, once selected
    engine: str = ""
    control_inputs: tuple[NodeId, ...] = ()  # the sources of its control edges
    subgraphs: Mapping[str, Graph] = field(default_factory=dict)
    marks: Mapping[str, Any] = field(default_factory=dict)  # annotations for later stages; see marks.py

    def get_port(self, output: int = 0) -> Port:
        return Port(self.id, output)

    def get_input(self, slot: int) -> Port:
        port = self.inputs[slot]
        assert port is not None, f"{self.name} has no input {slot}"
        return port

    def get_input_desc(self, slot: int) -> TensorDesc:
        desc = self.input_descs[slot]
        assert desc is not None, f"{self.name} has no input {slot}"
        return desc

    def with_inputs_and_scope(self, inputs: tuple[Port | None, ...], scope: tuple[str, ...]) -> Node:
        """Return a copy with `inputs` and `scope`. This is several times faster than `dataclasses.replace`."""
        unchanged_fields = self.input_descs, self.engine, self.control_inputs, self.subgraphs, self.marks
        return Node(self.id, self.name, self.op, inputs, self.outputs, self.attrs, scope, *unchanged_fields)

    def get_predecessors(self) -> list[NodeId]:
        """Return the sources of the data edges, then those of the control edges. Ids may repeat."""
        return [port.node for port in self.inputs if port] + list(self.control_inputs)

    @property
    def weight(self) -> Weight | None:
        return self.attrs["value"] if self.op == CONST else None

    @property
    def bodies(self) -> Mapping[str, Graph]:
        """The subgraphs that are compiled as graphs. A Data node in one has the `index` of this node's input."""
        return {} if self.op == FUSED else self.subgraphs

    @property
    def members(self) -> list[Node]:
        """The ops inside a fused kernel in order, or the node itself if it is not fused."""
        if self.op != FUSED:
            return [self]
        return [node for node in self.subgraphs["body"] if node.op not in (DATA, NET_OUTPUT)]


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """Nodes in topological order. Data nodes have an `index` attribute, and NetOutput has `names`."""

    name: str
    nodes: Mapping[NodeId, Node]

    @staticmethod
    def from_nodes(name: str, nodes: Iterable[Node]) -> Graph:
        return Graph(name, sort_nodes({node.id: node for node in nodes}))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __len__(self) -> int:
        return len(self.nodes)

    def get_desc(self, port: Port) -> TensorDesc:
        return self.nodes[port.node].outputs[port.output]

    @property
    def inputs(self) -> list[Node]:
        return sorted((node for node in self if node.op == DATA), key=lambda node: node.attrs["index"])

    @property
    def output(self) -> Node:
        return next(node for node in reversed(list(self)) if node.op == NET_OUTPUT)

    @property
    def is_dynamic(self) -> bool:
        """Whether the host must drive execution, because of a dynamic shape, an aclnn call or a host tiling."""
        return any(
            ACLNN in node.marks
            or HOST_TILING in node.marks
            or not all(is_static(desc.origin_shape) for desc in node.outputs)
            for node in self.iter_all_nodes()
        )

    def iter_graphs(self) -> Iterator[Graph]:
        """Yield this graph, then its bodies recursively."""
        yield self
        for node in self:
            for body in node.bodies.values():
                yield from body.iter_graphs()

    def iter_all_nodes(self) -> Iterator[Node]:
        """Yield every node, including the nodes of subgraphs."""
        for node in self:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.iter_all_nodes()


def remap_node_ids(graph: Graph, map_id: Callable[[NodeId], NodeId], suffix: str = "") -> Graph:
    """Return a copy of `graph` and its subgraphs, with ids mapped by `map_id` and `suffix` appended to node names."""
    nodes = [
        replace(
            node,
            id=map_id(node.id),
            name=node.name + suffix,
            inputs=tuple(port and Port(map_id(port.node), port.output) for port in node.inputs),
            control_inputs=tuple(map(map_id, node.control_inputs)),
            subgraphs={name: remap_node_ids(body, map_id, suffix) for name, body in node.subgraphs.items()},
        )
        for node in graph
    ]
    return Graph(graph.name, {node.id: node for node in nodes})


def sort_nodes(nodes: Mapping[NodeId, Node], order: Iterable[NodeId] | None = None) -> dict[NodeId, Node]:
    """Sort topologically. Keep `order` where the edges allow, and put any other node just before its first consumer.

    `graphlib` sorts breadth-first and networkx's priority sort delays consumers instead of advancing producers.
    Neither gives this depth-first order, which determines the task order and the memory plan.
    """
    sorted_nodes: dict[NodeId, Node] = {}
    root_ids = nodes if order is None else order
    for root_id in root_ids:
        if root_id in sorted_nodes:
            continue
        stack = {root_id: iter(nodes[root_id].get_predecessors())}  # a dict, for constant-time cycle detection
        while stack:
            node_id = next(reversed(stack))
            for source_id in stack[node_id]:
                if source_id in stack:
                    raise ModelError(f"The graph has a cycle through {nodes[source_id].name}.")
                if source_id not in sorted_nodes:
                    stack[source_id] = iter(nodes[source_id].get_predecessors())
                    break
            else:
                sorted_nodes[node_id] = nodes[node_id]
                stack.popitem()
    return sorted_nodes
