"""Node lookup: by a text query, and from the selection to its box in a scene."""

from typing import Any, NamedTuple

from engine.analysis.diff.comparison import Comparison
from engine.ir.diff import format_attribute_value
from engine.ir.graph import CONST, Node
from engine.ir.tensor import format_shape, get_dtype_name
from engine.ops.registry import get_ge_attrs
from workbench.jobs.view_state import DiffMode
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_RESULTS = 50
_FIELD_NAMES = ("name", "op", "attr", "format", "dtype", "shape")
_ALL_FIELDS_INDEX = len(_FIELD_NAMES)


class _IndexEntry(NamedTuple):
    node: Node
    texts: list[str]  # lowercase; one for each of `_FIELD_NAMES`, then their concatenation


def find_matching_nodes(context: GraphViewContext, query: str) -> dict[str, Any]:
    """Return the nodes that match every term of `query`. `op:conv` searches one field; `conv` searches all."""
    comparison = context.comparison
    matches = context.job.get_or_compute(
        ("search", context.cache_key, context.state.mode), lambda: _build_index(context)
    )
    for term in query.lower().split():
        field_index, substring = _parse_term(term)
        matches = [entry for entry in matches if substring in entry.texts[field_index]]
    normalized_query = query.strip().lower()

    def get_rank(entry: _IndexEntry) -> tuple[bool, bool]:
        """Sort exact matches of the name or the op type first, and constants last."""
        is_exact = normalized_query == entry.texts[0] or normalized_query in entry.texts[1].split()
        return not is_exact, entry.node.op == CONST

    results = [_serialize_result(comparison, entry.node) for entry in sorted(matches, key=get_rank)[:_MAX_RESULTS]]
    return {"total": len(matches), "results": results}


def locate_selection(context: GraphViewContext) -> dict[str, Any]:
    """Return the position of the selection in the scene.

    `keys` lists the boxes that can represent it, best first. `layers` lists the layers that must be open to see it.
    """
    if selected_layer := context.layers.by_key.get(context.state.selection_key):
        layers = context.layers.get_enclosing_layers(selected_layer.scope)
        return {"keys": [layer.key for layer in reversed(layers)], "layers": []}
    if not (node := context.selected_node):
        return {"keys": [], "layers": []}
    comparison = context.visible_comparison
    keys = [str(node.id)]
    layers = ()
    if drawn_node := comparison.get_node(context.get_visible_node_id(node.id)):
        if drawn_node.op == CONST:
            drawn_node = _find_first_consumer(comparison, drawn_node) or drawn_node
        keys.append(str(drawn_node.id))
        if not context.state.is_flat:
            layers = context.layers.get_enclosing_layers(drawn_node.scope)
    subgraph_key = ""
    if owners := context.get_owner_path(node.id):
        owner, subgraph_name = owners[-1]
        subgraph_key = f"{owner.id}:{subgraph_name}"
    return {
        "node": str(node.id),
        "keys": [*keys, *(layer.key for layer in reversed(layers))],
        "layers": [{"key": layer.key, "startsOpen": layer.starts_open} for layer in layers],
        "inside": subgraph_key,
        "isHere": node.id in comparison.after.graph.nodes or node.id in comparison.before.graph.nodes,
    }


def _parse_term(term: str) -> tuple[int, str]:
    """Return the index into `_IndexEntry.texts` that `term` searches, and the substring to find."""
    field_name, separator, substring = term.partition(":")
    if separator and field_name in _FIELD_NAMES:
        return _FIELD_NAMES.index(field_name), substring
    return _ALL_FIELDS_INDEX, term


def _serialize_result(comparison: Comparison, node: Node) -> dict[str, Any]:
    return {
        "node": str(node.id),
        "name": node.name,
        "type": comparison.get_display_type(node),
        "detail": str(node.outputs[0]) if node.outputs and node.outputs[0].is_known else "",
        "removed": node.id not in comparison.after.all_nodes,
    }


def _build_index(context: GraphViewContext) -> list[_IndexEntry]:
    comparison = context.comparison
    nodes = comparison.after.all_nodes
    if context.state.mode is not DiffMode.RESULT:
        nodes = {**comparison.before.all_nodes, **nodes}
    return [_build_index_entry(node, comparison.get_ge_type(node.members[0])) for node in nodes.values()]


def _build_index_entry(node: Node, ge_type: str) -> _IndexEntry:
    attrs = {**node.attrs, **get_ge_attrs(node)}
    fields = [
        node.name,
        f"{node.op} {ge_type}",
        " ".join(f"{key}={format_attribute_value(value).replace(' ', '')}" for key, value in attrs.items()),
        " ".join(desc.storage_format for desc in node.outputs),
        " ".join(get_dtype_name(desc.dtype) for desc in node.outputs),
        " ".join(format_shape(desc.origin_shape) + format_shape(desc.storage_shape) for desc in node.outputs),
    ]
    return _IndexEntry(node, [text.lower() for text in (*fields, " ".join(fields))])


def _find_first_consumer(comparison: Comparison, producer: Node) -> Node | None:
    for graph in (comparison.after.graph, comparison.before.graph):
        for node in graph:
            if producer.id in node.get_predecessors():
                return node
    return None
