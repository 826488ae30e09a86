"""The scene that the canvas draws: positioned boxes with text and colors, and the routed edges between them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.compiler.lowering.host_ops import INIT
from engine.errors import format_count
from engine.ir.graph import DATA, NET_OUTPUT, Graph, Node, NodeId
from workbench.jobs.view_state import DiffMode
from workbench.presenters.graph.colors import (
    ColorScheme,
    NodeStyle,
    build_color_schemes,
    get_unsupported_style,
    select_scheme_name,
)
from workbench.presenters.graph.folding import Layer
from workbench.presenters.graph.layout.nested import Box, Link, compute_layout
from workbench.presenters.graph.node_labels import build_node_appearance, format_edge_label
from workbench.presenters.graph.union import CONTROL_OUTPUT_INDEX, DiffStatus, UnionGraph
from workbench.presenters.graph.view_context import GraphViewContext

# The canvas script positions its text for these sizes.
_NODE_WIDTH_PX = 184
_WIDE_NODE_WIDTH_PX = 244
_NODE_HEIGHT_PX = 42
_ROW_HEIGHT_PX = 17
_LAYER_HEIGHT_PX = 54
_MAX_NARROW_TITLE_LENGTH = 20
_MAX_LABEL_OFFSET_PX = 100


@dataclass(eq=False, slots=True)
class _Item:
    """A node or a layer in the scene."""

    box: Box
    fields: dict[str, Any]  # the JSON fields, except geometry
    index: int
    member_ids: list[NodeId] = field(default_factory=list)  # the nodes in a layer


type _BundleKey = tuple[_Item, _Item, bool]  # source, target, is_control
type _Ports = set[tuple[NodeId, int]]  # producer id, output index


def get_scene_json(context: GraphViewContext) -> str:
    """Return the scene of `context` as JSON, which is cached in its job."""
    scheme_name = select_scheme_name(context)
    # This may wait for a compilation, which is not allowed while the job computes a cache entry.
    schemes = build_color_schemes(context, scheme_name)
    run_counts = None
    if scheme_name in ("error", "time"):
        run_counts = (context.job.run_count, context.before_side.job.run_count)

    def build_json() -> str:
        scene = build_scene(context, scheme_name, *schemes)
        return json.dumps(scene, separators=(",", ":"), check_circular=False)

    cache_key = ("scene", context.cache_key, scheme_name, run_counts, context.state.scene_key)
    return context.job.get_or_compute(cache_key, build_json)


def build_scene(
    context: GraphViewContext, scheme_name: str, before_scheme: ColorScheme, after_scheme: ColorScheme
) -> dict[str, Any]:
    state = context.state
    union = UnionGraph(context.visible_comparison, state.mode)
    center_node = context.resolve_node(state.center_node_id)
    if center_node:
        center_id = union.find_drawn_node_id(context.get_visible_node_id(center_node.id))
        if center_id is not None:
            union.restrict_to_neighborhood(center_id, state.hop_count)
    builder = _SceneBuilder(context, union, before_scheme, after_scheme)
    is_side_by_side = state.mode is DiffMode.SIDE_BY_SIDE
    note = after_scheme.note
    if is_side_by_side:
        legend = _count_legend_entries(builder.before_styles, builder.after_styles)
        if before_scheme.note != note:
            note = f"Left: {before_scheme.note}. Right: {note}."
    else:
        legend = _count_legend_entries(builder.before_styles | builder.after_styles)
    edges = builder.lay_out_edges()
    return {
        "stage": context.full_comparison.after.name,
        "titles": context.titles,
        "sides": is_side_by_side,
        "width": round(builder.root.width),
        "height": round(builder.root.height),
        "items": [_serialize_item(item) for item in builder.items],
        "edges": edges,
        "colouring": scheme_name,
        "legend": legend,
        "note": note,
        "counts": Counter(union.statuses[node_id] for node_id in union.nodes if node_id in union.statuses),
        "trail": [
            {"inside": f"{owner.id}:{name}", "label": f"{owner.name} · {name}"} for owner, name in context.subgraph_path
        ],
        "around": center_node.name if center_node else None,
    }


class _SceneBuilder:
    """Creates an item for each visible node and layer of a `UnionGraph`. `lay_out_edges` then positions them."""

    def __init__(
        self, context: GraphViewContext, union: UnionGraph, before_scheme: ColorScheme, after_scheme: ColorScheme
    ) -> None:
        self._comparison = context.visible_comparison
        self._union = union
        self._before_scheme = before_scheme
        self._after_scheme = after_scheme
        self._is_same_model = context.before_side.job.source["model"] == context.job.source["model"]
        self._is_side_by_side = context.state.mode is DiffMode.SIDE_BY_SIDE
        self._items_by_node: dict[NodeId, _Item] = {}  # a node's item, or that of the closed layer that hides it
        self.root = Box(None)
        self.items: list[_Item] = []
        self.after_styles = _compute_styles(self._comparison.after.graph, union.nodes, after_scheme)
        before_ids = union.nodes if self._is_side_by_side else union.nodes.keys() - self.after_styles.keys()
        self.before_styles = _compute_styles(self._comparison.before.graph, before_ids, before_scheme)
        if context.state.is_flat:
            for node in union.nodes.values():
                self._items_by_node[node.id] = self._add_node(node, None)
        else:
            self._add_folded_nodes(context)

    def lay_out_edges(self) -> list[dict[str, Any]]:
        """Label each item with its output tensors, compute the layout, and return the edges as JSON data."""
        bundles = self._bundle_and_label_edges()
        links = [
            Link(source.box, target.box, (source, is_control, status == "removed"))
            for (source, target, is_control), status in bundles.items()
        ]
        # Nodes that run at load time have consumers everywhere. Routing their edges would obscure the data flow.
        init_items = {
            self._items_by_node[node.id] for node in self._union.nodes.values() if node.attrs.get("phase") == INIT
        }
        if init_items:
            for (source, target, _), link in zip(bundles, links, strict=True):
                if source in init_items and target not in init_items:
                    link.points = None
        compute_layout(self.root, links)
        edges = []
        for ((source, target, is_control), status), link in zip(bundles.items(), links, strict=True):
            edge: dict[str, Any] = {"from": source.index, "to": target.index}
            if link.points:
                edge["points"] = link.points
            if status:
                edge["status"] = status
            if is_control:
                edge["control"] = True
            edges.append(edge)
        return edges

    def _add_folded_nodes(self, context: GraphViewContext) -> None:
        layer_items: dict[Layer, _Item] = {}
        for node in self._union.nodes.values():
            parent: _Item | None = None
            for layer in context.layers.get_enclosing_layers(node.scope):
                if layer not in layer_items:
                    is_toggled = layer.key in context.state.toggled_layer_keys
                    layer_items[layer] = self._add_layer(layer, parent, is_open=layer.starts_open != is_toggled)
                parent = layer_items[layer]
                parent.member_ids.append(node.id)
                if parent.fields["kind"] == "closed":
                    self._items_by_node[node.id] = parent
                    break
            else:
                self._items_by_node[node.id] = self._add_node(node, parent)
        for layer, item in layer_items.items():
            item.fields.update(self._summarize_layer(layer, item.member_ids))

    def _add_item(self, parent: _Item | None, width: float, height: float, fields: dict[str, Any]) -> _Item:
        parent_box = parent.box if parent else self.root
        fields["parent"] = parent.fields["key"] if parent else None
        item = _Item(parent_box.add_child(width, height), fields, len(self.items))
        self.items.append(item)
        return item

    def _add_layer(self, layer: Layer, parent: _Item | None, *, is_open: bool) -> _Item:
        kind = "open" if is_open else "closed"
        fields = {"key": layer.key, "kind": kind, "title": layer.label, "startsOpen": layer.starts_open}
        return self._add_item(parent, _WIDE_NODE_WIDTH_PX, _LAYER_HEIGHT_PX, fields)

    def _add_node(self, node: Node, parent: _Item | None) -> _Item:
        comparison = self._comparison
        before_graph = comparison.before.graph
        statuses = self._union.statuses
        status = statuses.get(node.id, "")
        if status == "removed":
            graph, style = before_graph, self.before_styles[node.id]
        else:
            graph, style = comparison.after.graph, self.after_styles[node.id]
        appearance = before_appearance = build_node_appearance(comparison, graph, node, style, statuses)
        if self._is_side_by_side and (before_node := before_graph.nodes.get(node.id)):
            before_style = self.before_styles[node.id]
            before_appearance = build_node_appearance(comparison, before_graph, before_node, before_style, statuses)
        fields = {
            "key": str(node.id),
            "kind": "io" if node.op in (DATA, NET_OUTPUT) else "op",
            "status": status,
            "bodies": list(node.subgraphs),
            "was": before_appearance if before_appearance != appearance else None,
            **appearance,
        }
        row_count = max(len(appearance["rows"]), len(before_appearance["rows"]))
        title_length = max(len(appearance["title"]), len(before_appearance["title"]))
        width = _WIDE_NODE_WIDTH_PX if title_length > _MAX_NARROW_TITLE_LENGTH else _NODE_WIDTH_PX
        return self._add_item(parent, width, _NODE_HEIGHT_PX + _ROW_HEIGHT_PX * row_count, fields)

    def _summarize_layer(self, layer: Layer, member_ids: list[NodeId]) -> dict[str, Any]:
        statuses = self._union.statuses
        repeat_suffix = f" · ×{layer.repeat_count} alike" if layer.repeat_count > 1 else ""
        summary = _summarize_members(member_ids, self.after_styles, self._after_scheme)
        summary["name"] += repeat_suffix
        if self._is_side_by_side:
            before_summary = _summarize_members(member_ids, self.before_styles, self._before_scheme)
            if self._is_same_model:  # repeats are counted in the right-hand model
                before_summary["name"] += repeat_suffix
            summary["was"] = {**before_summary, "title": layer.label}
        summary["counts"] = Counter(statuses[node_id] for node_id in member_ids if node_id in statuses)
        return summary

    def _bundle_and_label_edges(self) -> dict[_BundleKey, DiffStatus]:
        """Merge parallel edges between items, and label each source item. A bundle of mixed statuses has none."""
        bundles: dict[_BundleKey, DiffStatus] = {}
        before_ports: defaultdict[_Item, _Ports] = defaultdict(set)
        after_ports: defaultdict[_Item, _Ports] = defaultdict(set)
        items_by_node = self._items_by_node
        for (producer_id, output_index, consumer_id), status in self._union.edges.items():
            source, target = items_by_node[producer_id], items_by_node[consumer_id]
            if source is target:
                continue
            is_control = output_index == CONTROL_OUTPUT_INDEX
            key = source, target, is_control
            if bundles.setdefault(key, status) != status:
                bundles[key] = ""
            if is_control:
                continue
            if status != "removed":
                after_ports[source].add((producer_id, output_index))
            if status == "removed" or (self._is_side_by_side and not status):
                before_ports[source].add((producer_id, output_index))
        for item, ports in after_ports.items():
            item.fields["label"] = _format_ports(self._comparison.after.graph, ports)
        before_label_key = "wasLabel" if self._is_side_by_side else "label"
        for item, ports in before_ports.items():
            item.fields.setdefault(before_label_key, _format_ports(self._comparison.before.graph, ports))
        return bundles


def _compute_styles(graph: Graph, node_ids: Iterable[NodeId], scheme: ColorScheme) -> dict[NodeId, NodeStyle]:
    nodes = (graph.nodes[node_id] for node_id in node_ids if node_id in graph.nodes)
    return {node.id: get_unsupported_style(node) or scheme.get_style(node) for node in nodes}


def _count_legend_entries(*styles_by_side: Mapping[NodeId, NodeStyle]) -> list[list[object]]:
    """Return the legend entries. Each is a color, its text, and its node count on each side."""
    side_counts = [
        Counter((style.color, style.legend) for style in styles.values() if style.legend) for styles in styles_by_side
    ]
    return [[*key, *(counts[key] for counts in side_counts)] for key in sorted(set().union(*side_counts))]


def _summarize_members(
    member_ids: list[NodeId], styles: Mapping[NodeId, NodeStyle], scheme: ColorScheme
) -> dict[str, Any]:
    """Return the op count, color mix and badge of those `member_ids` that are in `styles`, which covers one side."""
    member_styles = [styles[node_id] for node_id in member_ids if node_id in styles]
    values = {style.value_key: style.value for style in member_styles if style.value is not None}
    return {
        "name": format_count(len(member_styles), "op"),
        "mix": sorted(Counter(style.color for style in member_styles).items()),
        "badge": scheme.format_total(list(values.values())) if scheme.format_total and values else "",
    }


def _format_ports(graph: Graph, ports: _Ports) -> str:
    return format_edge_label([graph.nodes[producer_id].outputs[output_index] for producer_id, output_index in ports])


def _serialize_item(item: _Item) -> dict[str, Any]:
    """Return the JSON fields and geometry of `item`. Empty fields are omitted to keep the scene small."""
    box = item.box
    fields = {key: value for key, value in item.fields.items() if value}
    # An edge label is drawn below the tallest box of the row, unless that is very tall, as an open layer is.
    label_offset = round(box.bottom_gap)
    if label_offset and box.bottom_gap <= _MAX_LABEL_OFFSET_PX:
        fields["drop"] = label_offset
    return {**fields, "x": round(box.x), "y": round(box.y), "w": round(box.width), "h": round(box.height)}
