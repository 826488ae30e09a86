"""The inspector's sections on a node's history: its changes in the selected stage, and its lineage in all stages."""

from dash import html

from engine.analysis.history.lineage import LineageEntry, trace_lineage
from engine.ir.events import Event, Rewire
from engine.ir.graph import Node
from workbench.pages.components import Content, render_route_button, render_section
from workbench.pages.inspector.lists import render_event_reasons, render_node_chips
from workbench.presenters.graph.node_labels import shorten_node_paths
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_FIELD_CHANGES = 24
_MAX_ENTRY_REASONS = 2


def render_change_sections(context: GraphViewContext, node: Node) -> list[Content]:
    """Render the rules that changed `node` in the selected stage, those that refused to, and its changed fields."""
    events = _find_stage_events(context, node)
    edits = [] if context.other_job else [event for event in events if event.kind != "refusal"]
    refusals = [event for event in events if event.kind == "refusal"]
    return [
        render_section("Why", *render_event_reasons(edits or _find_creation_events(context, node))),
        render_section("Why not", *render_event_reasons(refusals)),
        render_section("What changed", *_render_field_changes(context, node)),
    ]


def _find_stage_events(context: GraphViewContext, node: Node) -> list[Event]:
    """Return the events that name `node` or its parent or, if there are none, those that rewire one of the two."""
    node_ids = {node.id}
    if ancestors := context.get_owner_path(node.id):
        parent, _ = ancestors[-1]
        node_ids.add(parent.id)
    stage_events = context.comparison.events
    if events := [event for event in stage_events if not node_ids.isdisjoint(event.nodes)]:
        return events
    return [
        event
        for event in stage_events
        if any(isinstance(step, Rewire) and step.node in node_ids for step in event.steps)
    ]


def _find_creation_events(context: GraphViewContext, node: Node) -> list[Event]:
    """Return the events of earlier stages that created `node`. Their reasons hold in every later stage."""
    return [
        event
        for stage in context.history.stages[: context.stage_index]
        if node.id in stage.origin_ids
        for event in stage.events
        if node.id in dict(event.derived)
    ]


def _render_field_changes(context: GraphViewContext, node: Node) -> list[Content]:
    children: list[Content] = []
    old_node = context.comparison.before.all_nodes.get(node.id)
    if context.other_job and old_node and old_node.name != node.name:
        children.append(html.P(f"Matched by structure with {old_node.name}."))
    for name, old_text, new_text in context.comparison.get_field_changes(node.id)[:_MAX_FIELD_CHANGES]:
        cells = [
            html.Span(name),
            html.Del(shorten_node_paths(old_text), title=old_text),
            html.Ins(shorten_node_paths(new_text), title=new_text),
        ]
        children.append(html.Div(cells, className="field-change"))
    return children


def render_lineage_section(context: GraphViewContext, node: Node) -> Content:
    entries = [entry for entry in trace_lineage(context.history, node.id) if entry.events or entry.stage == 0]
    if not entries:
        return None
    title = "Lineage" if context.artifact.stage_table.has_recorded_events else "Lineage, inferred"
    return render_section(
        title, html.Ol([_render_lineage_entry(context, entry) for entry in entries], className="life")
    )


def _render_lineage_entry(context: GraphViewContext, entry: LineageEntry) -> Content:
    stage_spec = context.artifact.stage_table.steps[entry.stage]
    children = [render_route_button(stage_spec.title, page="stages", stage=stage_spec.name)]
    if entry.events:
        # The events that name the node come before those of its neighbors.
        events = sorted(entry.events, key=lambda event: entry.node.id not in event.nodes)
        children += render_event_reasons(events, _MAX_ENTRY_REASONS)
    else:
        op_type = entry.node.op if context.artifact.executable else context.comparison.get_display_type(entry.node)
        children.append(html.P(f"{op_type} in the first graph."))

    related_nodes = {
        "Created for": [entry.origin] if entry.origin and not entry.absorbed else [],
        "Replaces": entry.absorbed,
        "Derived nodes": entry.spawned,
        "Replaced by": [entry.replacement] if entry.replacement else [],
    }
    for label, nodes in related_nodes.items():
        if nodes:
            chips = render_node_chips(context, nodes, page="stages", stage=stage_spec.name)
            children.append(html.Div([html.Span(label), chips], className="relatives"))
    return html.Li(children, className="here" if entry.stage == context.stage_index else None)
