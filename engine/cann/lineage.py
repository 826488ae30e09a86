"""Inferring the changes between two graph dumps, from node names and the original op names that GE records."""

from collections.abc import Iterator, Mapping

from engine.errors import format_list
from engine.io.cann.graphs import get_original_op_names
from engine.ir.diff import FieldChange, iter_field_changes
from engine.ir.events import Event
from engine.ir.graph import CONST, Node, NodeId
from engine.ir.history import Stage
from engine.ops.registry import get_ge_type

# The first of these words that occurs in a changed field names the change.
_TOPICS = {
    "format": "Format", "dtype": "Dtype", "shape": "Shape", "stream": "Stream", "offsets": "Memory",
    "workspaces": "Memory", "engine": "Engine", "op": "Op type",
}  # fmt: skip

_Links = tuple[tuple[NodeId, NodeId], ...]


def infer_events(before: Stage, after: Stage) -> Iterator[Event]:
    unclaimed = {node.id: node for node in before.all_nodes.values() if node.id not in after.all_nodes}
    removed_by_name = {name: node for node in unclaimed.values() for name in (*get_original_op_names(node), node.name)}
    consumers = {
        port.node: (node, slot) for node in after.all_nodes.values() for slot, port in enumerate(node.inputs) if port
    }
    for node in after.all_nodes.values():
        old_node = before.all_nodes.get(node.id)
        if old_node is node:
            continue
        candidates = (removed_by_name[name] for name in get_original_op_names(node) if name in removed_by_name)
        merged_nodes = list({candidate.id: candidate for candidate in candidates if candidate.id in unclaimed}.values())
        if node.op == CONST and not old_node and node.id in consumers and not merged_nodes:
            merged_nodes = _find_folded_nodes(before, unclaimed, *consumers[node.id], removed_by_name)
        for merged_node in merged_nodes:
            del unclaimed[merged_node.id]

        if merged_nodes:
            yield _build_merge_event(node, merged_nodes, is_new=not old_node)
        elif not old_node:
            yield _build_addition_event(node, consumers[node.id][0] if node.id in consumers else None)
        elif changes := list(iter_field_changes(old_node, node)):
            yield _build_change_event(node, changes)
        elif (old_node.inputs, old_node.control_inputs) != (node.inputs, node.control_inputs):
            yield _build_event("Rewired", f"{node.name} has other inputs.", [node.id])
    for node in unclaimed.values():
        yield _build_event(
            f"Removed {get_ge_type(node)}",
            f"{node.name} was removed, and no node records it as a source.",
            [node.id],
        )


def _find_folded_nodes(
    before: Stage, unclaimed: Mapping[NodeId, Node], consumer: Node, slot: int, removed_by_name: Mapping[str, Node]
) -> list[Node]:
    """Return the removed nodes that fed input `slot` of `consumer`, which a new constant feeds. Constants are first."""
    old_consumer = before.all_nodes.get(consumer.id) or removed_by_name.get(
        next(iter(get_original_op_names(consumer)), "")
    )
    if not old_consumer or slot >= len(old_consumer.inputs):
        return []
    port = old_consumer.inputs[slot]
    pending = [port.node] if port else []
    folded: dict[NodeId, Node] = {}
    while pending:
        node = unclaimed.get(pending.pop())
        if node and node.id not in folded:
            folded[node.id] = node
            pending += node.get_predecessors()
    return sorted(folded.values(), key=lambda node: node.op != CONST)


def _build_event(rule: str, reason: str, node_ids: list[NodeId], merged: _Links = (), spawned: _Links = ()) -> Event:
    return Event("rewrite", rule, f"Inferred: {reason}", tuple(node_ids), merged=merged, derived=spawned)


def _get_pass_name(node: Node) -> str:
    names = node.attrs.get("pass_name_ub") or node.attrs.get("pass_name") or ""
    return str(names[-1] if isinstance(names, tuple) else names)


def _build_merge_event(node: Node, merged_nodes: list[Node], *, is_new: bool) -> Event:
    if node.op == CONST:
        default_rule = "Constant folding"
    elif len(merged_nodes) > 1:
        default_rule = "Fusion"
    else:
        default_rule = "Replacement"
    return _build_event(
        _get_pass_name(node) or default_rule,
        f"{node.name} does the work of {format_list([merged.name for merged in merged_nodes], 4)}.",
        [node.id, *(merged.id for merged in merged_nodes)],
        merged=tuple((merged.id, node.id) for merged in merged_nodes),
        spawned=((node.id, merged_nodes[0].id),) if is_new else (),
    )


def _build_addition_event(node: Node, consumer: Node | None) -> Event:
    cause_id = consumer.id if consumer else next(iter(node.get_predecessors()), None)
    reason = f"{node.name} is new, and feeds {consumer.name}." if consumer else f"{node.name} is new."
    spawned = () if cause_id is None else ((node.id, cause_id),)
    return _build_event(_get_pass_name(node) or f"Added {get_ge_type(node)}", reason, [node.id], spawned=spawned)


def _build_change_event(node: Node, changes: list[FieldChange]) -> Event:
    words = {word for change in changes for word in change.field.split()}
    topic = next((topic for word, topic in _TOPICS.items() if word in words), "Attribute")
    changes.sort(key=lambda change: _TOPICS.get(change.field.rpartition(" ")[2]) != topic)
    details = "; ".join(f"{name} {old[:40]} → {new[:40]}" for name, old, new in changes[:2])
    ending = "; …" if len(changes) > 2 else "."
    return _build_event(f"{topic} changes", f"in {node.name}, {details}{ending}", [node.id])
