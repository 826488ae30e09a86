"""Trace a node through the stages: its events, the nodes merged into it, and the nodes derived from it."""

from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from engine.ir.events import Event
from engine.ir.graph import CONST, Node, NodeId
from engine.ir.history import History


class LineageEntry(NamedTuple):
    stage: int
    node: Node
    events: list[Event]
    origin: Node | None  # in the stage that creates it
    absorbed: list[Node]  # many to one
    spawned: list[Node]  # one to many
    replacement: Node | None  # the node that replaces it in this stage


def trace_lineage(history: History, node_id: NodeId) -> Iterator[LineageEntry]:
    """Yield an entry for each stage from the node's creation to its removal. A fused op shares its kernel's events."""
    stage_indexes = history.find_stage_indices(node_id)
    if not stage_indexes:
        return
    for index in range(stage_indexes[0], min(stage_indexes[-1] + 2, len(history))):
        stage, earlier = history[index], history[max(index - 1, 0)]
        nodes = ChainMap(stage.all_nodes, earlier.all_nodes)
        ids = dict.fromkeys([node_id, stage.get_kernel_id(node_id)])
        event_indexes = sorted(
            {event_index for related_id in ids for event_index in stage.events_by_node.get(related_id, ())}
        )
        node = nodes[node_id]
        absorbed = [
            nodes[old]
            for old, replacement_id in stage.replacement_ids.items()
            if replacement_id == node_id and old in nodes
        ]
        spawned = [nodes[new] for new, parent_id in stage.origin_ids.items() if parent_id == node_id and new in nodes]
        replacement_id = history.find_counterpart(node_id, index) if node_id in stage.replacement_ids else None
        origin_id = history.find_counterpart(node_id, index - 1) if node_id in stage.origin_ids else None
        yield LineageEntry(
            index,
            node,
            [stage.events[event_index] for event_index in event_indexes],
            None if origin_id is None else nodes[origin_id],
            [other for other in absorbed if other.op != CONST or node.op == CONST],
            [other for other in spawned if other.op != CONST and other.id not in ids],
            None if replacement_id is None else nodes[stage.get_kernel_id(replacement_id)],
        )
