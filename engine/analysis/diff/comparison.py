"""Compare two graphs, and list the events that explain their difference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from engine.analysis.accuracy.statistics import compute_relative_error
from engine.analysis.diff.matching import match_nodes
from engine.analysis.history.inferred_types import find_inferred_types
from engine.artifact import Artifact
from engine.errors import format_count
from engine.ir.diff import Diff, FieldChange, diff_graphs, iter_field_changes
from engine.ir.events import Event, replay_events
from engine.ir.graph import Graph, Node, NodeId, Port, remap_node_ids
from engine.ir.history import Stage
from engine.ir.weight import Weight
from engine.ops.registry import GE_PREFIX, format_ge_types, needs_rank_for_type


@dataclass(frozen=True, eq=False)
class Comparison:
    """A node that is on both sides has one id. Where two files are compared, the ids of `after` hold."""

    before: Stage
    after: Stage
    events: tuple[Event, ...] = ()
    weight_changes: Mapping[NodeId, list[FieldChange]] = field(default_factory=dict)  # changes in weight values
    ge_names: bool = True
    # For each side, the GE types of the nodes whose shapes are not inferred yet.
    before_types: Mapping[NodeId, str] = field(default_factory=dict)
    after_types: Mapping[NodeId, str] = field(default_factory=dict)
    before_ids: Mapping[NodeId, NodeId] | None = None  # if `before` is renumbered, each node's original id

    @cached_property
    def diff(self) -> Diff:
        graph_diff = diff_graphs(self.before.graph, self.after.graph)
        changed = graph_diff.changed | (self.weight_changes.keys() & self.after.graph.nodes.keys())
        return replace(graph_diff, changed=changed, rewired=graph_diff.rewired - changed)

    def get_node(self, node_id: NodeId) -> Node | None:
        """Return the node as the diff shows it. One that moved into a fused kernel counts as removed."""
        node_maps = self.after.graph.nodes, self.before.graph.nodes, self.after.all_nodes, self.before.all_nodes
        return next((nodes[node_id] for nodes in node_maps if node_id in nodes), None)

    def get_display_type(self, node: Node) -> str:
        return self.get_ge_type(node) if self.ge_names else node.op.removeprefix(GE_PREFIX)

    def get_ge_type(self, node: Node) -> str:
        if not needs_rank_for_type(node):
            return format_ge_types(node)
        types = self.after_types if self.after.all_nodes.get(node.id) is node else self.before_types
        return types.get(node.id) or format_ge_types(node)

    def get_field_changes(self, node_id: NodeId) -> list[FieldChange]:
        """Return the changed fields and inputs of a node that is on both sides."""
        old, new = self.before.all_nodes.get(node_id), self.after.all_nodes.get(node_id)
        if not old or not new or old is new:
            return []
        changes = [*iter_field_changes(old, new), *self.weight_changes.get(node_id, ())]
        if self.before.parents.get(node_id) == self.after.parents.get(node_id):
            for slot, (old_port, new_port) in enumerate(zip(old.inputs, new.inputs, strict=False)):
                if old_port != new_port:
                    changes.append(
                        FieldChange(
                            f"input {slot}", _format_port(self.before, old_port), _format_port(self.after, new_port)
                        )
                    )
        return changes

    def select_event(self, index: int) -> Comparison:
        """Compare the graphs immediately before and after event `index`."""
        name = self.after.graph.name
        earlier = replay_events(self.before.graph.nodes, self.events[:index])
        graphs = (
            Graph.from_nodes(name, nodes.values()) for nodes in (earlier, replay_events(earlier, [self.events[index]]))
        )
        before, after = (Stage(self.after.name, graph) for graph in graphs)
        return replace(self, before=before, after=after, events=(self.events[index],), after_types=self.before_types)

    def select_subgraph(self, owner: NodeId, name: str) -> Comparison:
        """Compare the subgraph `name` of `owner`. If only one side has it, it is compared with itself."""
        nodes = (side.all_nodes.get(owner) for side in (self.before, self.after))
        bodies = [Stage(name, node.subgraphs[name]) for node in nodes if node and name in node.subgraphs]
        return replace(self, before=bodies[0], after=bodies[-1])

    def report(self) -> dict[str, Any]:
        def format_fields(node_id: NodeId) -> list[dict[str, str]]:
            return [
                {"field": name, "before": before, "after": after}
                for name, before, after in self.get_field_changes(node_id)
            ]

        def build_entries(ids: set[NodeId], side: Stage) -> list[dict[str, Any]]:
            return [
                {"name": node.name, "type": self.get_display_type(node), "fields": format_fields(node.id)}
                for node in side.graph
                if node.id in ids
            ]

        graph_diff = self.diff
        return {
            "identical": not (graph_diff.added or graph_diff.removed or graph_diff.changed or graph_diff.rewired),
            "matched": len(self.after.graph) - len(graph_diff.added),
            "added": build_entries(graph_diff.added, self.after),
            "removed": build_entries(graph_diff.removed, self.before),
            "changed": build_entries(graph_diff.changed, self.after),
            "rewired": build_entries(graph_diff.rewired, self.after),
            "changes": [{"kind": event.kind, "rule": event.rule, "reason": event.reason} for event in self.events],
        }


def compare_stages(a: Artifact, a_stage: int, b: Artifact, b_stage: int) -> Comparison:
    """Compare two stages: by their events if they are in order in one compilation, or else by matching nodes."""
    a_types, b_types = find_inferred_types(a.history, a_stage), find_inferred_types(b.history, b_stage)
    ge_names = a_stage > 0 or b_stage > 0
    if a is b and a_stage <= b_stage:
        events = tuple(event for stage in a.history.stages[a_stage + 1 : b_stage + 1] for event in stage.events)
        return Comparison(a.history[a_stage], a.history[b_stage], events, {}, ge_names, a_types, b_types)
    after = b.history[b_stage]
    pairs = match_nodes(a.history[a_stage].graph, after.graph)
    # Nodes without a counterpart get negative ids, which no compilation uses.
    new_ids = {old: pairs.get(old, -1 - old) for old in a.history[a_stage].all_nodes}
    before = Stage(after.name, remap_node_ids(a.history[a_stage].graph, new_ids.__getitem__))
    before_types = {new_ids[old]: name for old, name in a_types.items() if old in new_ids}
    before_ids = {new: old for old, new in new_ids.items()}
    weight_changes: dict[NodeId, list[FieldChange]] = {}
    comparison = Comparison(before, after, (), weight_changes, ge_names, before_types, b_types, before_ids)
    may_differ_in_weights = not (a.executable and b.executable and a.executable.source == b.executable.source)
    # Owners come last, so that they include the weight changes in their subgraphs.
    for node in reversed(after.all_nodes.values()):
        if old := before.all_nodes.get(node.id):
            values = _iter_weight_changes(old, node) if may_differ_in_weights else ()
            if changes := [*values, *_iter_subgraph_weight_changes(weight_changes, node)]:
                weight_changes[node.id] = changes
    return replace(comparison, events=tuple(_iter_diff_events(comparison)))


def _format_port(stage: Stage, port: Port | None) -> str:
    if port is None:
        return "none"
    name = stage.all_nodes[port.node].name
    return f"{name}:{port.output}" if port.output else name


def _iter_weight_changes(old: Node, new: Node) -> Iterator[FieldChange]:
    for key, new_weight in new.attrs.items():
        old_weight = old.attrs.get(key)
        if not (isinstance(old_weight, Weight) and isinstance(new_weight, Weight)):
            continue
        if (
            (old_weight.dtype, old_weight.shape) != (new_weight.dtype, new_weight.shape)
            or old_weight.missing_file
            or new_weight.missing_file
        ):
            continue
        old_value, new_value = old_weight.load(), new_weight.load()
        is_text = old_value.dtype.kind == "O"
        if np.array_equal(old_value, new_value) or (not is_text and old_value.tobytes() == new_value.tobytes()):
            continue
        if old_value.size <= 8:
            yield FieldChange(f"{key} data", str(old_value.tolist()), str(new_value.tolist()))
        else:
            distance = "" if is_text else f", by a relative L2 of {compute_relative_error(new_value, old_value):.2g}"
            yield FieldChange(
                f"{key} data",
                f"{old_value.size:,} values",
                f"{np.count_nonzero(old_value != new_value):,} differ{distance}",
            )


def _iter_subgraph_weight_changes(hidden: Mapping[NodeId, list[FieldChange]], node: Node) -> Iterator[FieldChange]:
    for name, body in node.subgraphs.items():
        if count := sum(inner.id in hidden for inner in body):
            yield FieldChange(f"{name} data", format_count(len(body), "node"), f"{count} with other values")


def _iter_diff_events(comparison: Comparison) -> Iterator[Event]:
    graph_diff = comparison.diff
    for rule, ids, side, ordinal in (
        ("Removed", graph_diff.removed, comparison.before, "first"),
        ("Added", graph_diff.added, comparison.after, "second"),
    ):
        for node in (node for node in side.graph if node.id in ids):
            reason = f"{node.name} ({comparison.get_display_type(node)}) is only in the {ordinal} graph."
            yield Event("decision", rule, reason, (node.id,))
    for rule, ids in (("Changed", graph_diff.changed), ("Rewired", graph_diff.rewired)):
        for node in (node for node in comparison.after.graph if node.id in ids):
            fields = "; ".join(
                f"{name}: {old_text} → {new_text}" for name, old_text, new_text in comparison.get_field_changes(node.id)
            )
            yield Event("decision", rule, f"{node.name}: {fields or 'its control edges differ'}.", (node.id,))
