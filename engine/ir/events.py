"""The events that record the rewrites, decisions and refusals of a pass, each with its reason."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from engine.ir.graph import Graph, Node, NodeId, Port

BodyKey = tuple[NodeId, str] | None  # the owner id and name of a body; None is the root graph


class NodeReplacement(NamedTuple):
    """A node was added (no `before`), removed (no `after`) or changed."""

    before: Node | None
    after: Node | None


class Rewire(NamedTuple):
    """Input `slot` of `node` now reads `new`, which holds the same value as `old` did."""

    node: NodeId
    slot: int
    old: Port
    new: Port


@dataclass(frozen=True, slots=True)
class Event:
    """A rewrite edits the graph, a decision leaves it unchanged, and a refusal is a rejected match."""

    kind: Literal["rewrite", "decision", "refusal"]
    rule: str
    reason: str
    nodes: tuple[NodeId, ...]  # the affected nodes, most important first
    steps: tuple[NodeReplacement | Rewire, ...] = ()
    merged: tuple[tuple[NodeId, NodeId], ...] = ()  # (removed node, its replacement)
    derived: tuple[tuple[NodeId, NodeId], ...] = ()  # (new node, the origin that it is derived from)
    body_key: BodyKey = None
    is_copy: bool = False  # each derived node computes the same values as its origin


def replay_events(nodes: Mapping[NodeId, Node], events: Iterable[Event]) -> dict[NodeId, Node]:
    """Apply `events` to `nodes` and return the resulting nodes in unspecified order."""
    graphs: dict[BodyKey, dict[NodeId, Node]] = {None: dict(nodes)}
    owners: dict[NodeId, Node] = {}

    def register_owners(node: Node) -> None:
        if node.bodies:
            owners[node.id] = node
            for body in node.bodies.values():
                for body_node in body:
                    register_owners(body_node)

    for node in nodes.values():
        register_owners(node)
    for event in events:
        if event.body_key and event.body_key not in graphs:
            owner_id, body_name = event.body_key
            graphs[event.body_key] = dict(owners[owner_id].subgraphs[body_name].nodes)
        graph_nodes = graphs[event.body_key]
        for step in event.steps:
            if isinstance(step, Rewire):
                node = graph_nodes[step.node]
                inputs = (*node.inputs[: step.slot], step.new, *node.inputs[step.slot + 1 :])
                graph_nodes[node.id] = replace(node, inputs=inputs)
            elif step.after:
                graph_nodes[step.after.id] = step.after
                register_owners(step.after)
            elif step.before:
                del graph_nodes[step.before.id]

    def rebuild_bodies(node: Node) -> Node:
        if not node.bodies:
            return node
        bodies = {}
        for name, body in node.bodies.items():
            body_nodes = list(map(rebuild_bodies, graphs.get((node.id, name), body.nodes).values()))
            bodies[name] = body if body_nodes == list(body) else Graph.from_nodes(body.name, body_nodes)
        return node if bodies == node.bodies else replace(node, subgraphs=bodies)

    return {node.id: rebuild_bodies(node) for node in graphs[None].values()}
