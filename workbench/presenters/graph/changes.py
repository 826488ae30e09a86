"""The list of a comparison's changes, grouped by rule."""

from collections import defaultdict
from typing import Any, NamedTuple

from engine.analysis.diff.comparison import Comparison
from engine.analysis.diff.weight_coverage import find_uncompared_weights, format_uncompared_weights
from workbench.presenters.graph.node_labels import shorten_node_paths
from workbench.presenters.graph.view_context import GraphViewContext

_WINDOW_RADIUS = 30  # entries listed on each side of the current one
_MAX_CANDIDATE_NODES = 8


class _GroupKey(NamedTuple):
    is_refusal: bool
    rule: str


def build_change_list(context: GraphViewContext) -> dict[str, Any]:
    """Return the change list as JSON data. `next` and `previous` follow list order, or event order in a replay."""
    comparison = context.full_comparison
    events = comparison.events
    current_index = context.change_index
    groups: defaultdict[_GroupKey, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        groups[_GroupKey(event.kind == "refusal", event.rule)].append(index)
    group_keys = sorted(groups, key=lambda key: key.is_refusal)
    if context.state.is_replay_requested and not context.other_job:
        order = list(range(len(events)))
    else:
        order = [index for key in group_keys for index in groups[key]]

    position = -1
    current_entry = None
    if current_index is not None:
        position = order.index(current_index)
        current_entry = _serialize_event(comparison, current_index)
        current_entry["nodes"] = [str(node_id) for node_id in events[current_index].nodes]
    uncompared_weights = find_uncompared_weights(comparison) if context.other_job else []
    return {
        "rules": [_serialize_group(comparison, key, groups[key], current_index) for key in group_keys],
        "not_compared": format_uncompared_weights(uncompared_weights) if uncompared_weights else None,
        "total": len(events),
        "place": position + 1,
        "current": current_entry,
        "next": _serialize_event(comparison, order[(position + 1) % len(order)]) if order else None,
        "previous": _serialize_event(comparison, order[max(position, 0) - 1]) if order else None,
    }


def _serialize_group(
    comparison: Comparison, key: _GroupKey, event_indices: list[int], current_index: int | None
) -> dict[str, Any]:
    """Serialize one rule's events. Only the group that contains `current_index` lists its entries."""
    window = []
    if current_index in event_indices:
        position = event_indices.index(current_index)
        window = event_indices[max(position - _WINDOW_RADIUS, 0) : position + _WINDOW_RADIUS + 1]
    return {
        "rule": key.rule,
        "refusal": key.is_refusal,
        "count": len(event_indices),
        "first": _serialize_event(comparison, event_indices[0]),
        "entries": [_serialize_event(comparison, index) for index in window],
    }


def _serialize_event(comparison: Comparison, event_index: int) -> dict[str, Any]:
    event = comparison.events[event_index]
    # A node that one stage both adds and removes is in neither graph, so a related node represents it.
    candidate_ids = [
        *event.nodes[:_MAX_CANDIDATE_NODES],
        *(replacement_id for _, replacement_id in event.merged),
        *(origin_id for _, origin_id in event.derived),
    ]
    node = next(filter(None, map(comparison.get_node, candidate_ids)), None)
    return {
        "change": event_index,
        "rule": event.rule,
        "kind": event.kind,
        "reason": shorten_node_paths(event.reason),
        "node": str(node.id) if node else None,
        "name": node.name if node else event.reason,
    }
