"""The inspector's content when no node is selected: an overview of a stage, a layer, or the whole model."""

from collections.abc import Iterable, Sequence

from dash import html

from engine.analysis.diff.op_counts import count_op_types, count_parameters
from engine.errors import format_count
from engine.ir.graph import NET_OUTPUT, Graph, Node, Port
from engine.ir.tensor import format_shape, get_dtype_name
from workbench.pages.components import (
    Content,
    render_command_button,
    render_definition_list,
    render_route_button,
    render_section,
)
from workbench.pages.inspector.lists import render_node_chips, render_omitted_count
from workbench.presenters.graph.folding import Layer
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_PORTS = 12
_MAX_OP_TYPES = 48


def render_stage_overview(context: GraphViewContext) -> list[Content]:
    stage_table, comparison = context.artifact.stage_table, context.comparison
    stage_spec = stage_table.steps[context.stage_index]
    entries = [(stage_table.ge_name_label, stage_spec.ge_name)]
    if context.stage_index or context.other_job:
        entries.append(("compared with", context.titles[0]))
    header = [
        html.Div([html.H2(stage_spec.title)], className="title"),
        html.P(stage_spec.purpose),
        render_definition_list(entries),
    ]
    file_info = context.artifact.file_info
    if file_info and file_info.has_source_graph and context.stage_index == 0:
        header.append(render_route_button("Compile this graph with stagescope", as_source="1", stage="", node=""))
    return [
        html.Header(header),
        *_render_model_sections(context),
        _render_op_type_section(context, comparison.before.graph, comparison.after.graph),
    ]


def render_model_overview(context: GraphViewContext) -> list[Content]:
    header = [
        html.Div([html.H2(context.job.name)], className="title"),
        html.P("Select a kernel to see its tensors, its cost and its lineage. It stays selected on every page."),
    ]
    graph = context.comparison.after.graph
    return [html.Header(header), *_render_model_sections(context), _render_op_type_section(context, graph, graph)]


def render_layer_overview(context: GraphViewContext, layer: Layer) -> list[Content]:
    comparison = context.visible_comparison
    before_nodes = _find_layer_nodes(comparison.before.graph, layer)
    after_nodes = _find_layer_nodes(comparison.after.graph, layer)
    entries = [("parameters", f"{count_parameters(comparison.after.graph, after_nodes):,}")]
    if layer.repeat_count > 1:
        entries.append(
            ("repeats", f"{format_count(layer.repeat_count - 1, 'sibling layer')} had the same ops at import")
        )
    header = [
        html.Div([html.H2(layer.label), html.Span("layer", className="tag")], className="title"),
        html.P("/".join(layer.scope), className="name"),
        render_definition_list(entries),
        html.Div(render_command_button("Expand or collapse", "enter", "link"), className="links"),
    ]
    return [html.Header(header), _render_op_type_section(context, before_nodes, after_nodes)]


def _find_layer_nodes(graph: Graph, layer: Layer) -> list[Node]:
    return [node for node in graph if node.scope[: len(layer.scope)] == layer.scope]


def _render_model_sections(context: GraphViewContext) -> list[Content]:
    """Render the unsupported ops, the notes, the inputs and the outputs of the model."""
    artifact, graph = context.artifact, context.comparison.after.graph
    unsupported_ops = [
        html.Div([html.Strong(feature), render_node_chips(context, nodes), html.P(advice)], className="obstacle")
        for feature, nodes, advice in artifact.unsupported_ops
    ]
    inputs = [(node.name, node.get_port()) for node in graph.inputs]
    outputs = [
        (name, node.get_input(index))
        for node in graph
        if node.op == NET_OUTPUT
        for index, name in enumerate(node.attrs["names"])
    ]
    return [
        render_section("Not supported", *unsupported_ops),
        render_section(artifact.notes.title, *map(html.P, artifact.notes.get_texts())),
        _render_port_section("Inputs", graph, inputs),
        _render_port_section("Outputs", graph, outputs),
    ]


def _render_port_section(title: str, graph: Graph, named_ports: Sequence[tuple[str, Port]]) -> Content:
    if not named_ports:
        return None
    entries = []
    for name, port in named_ports[:_MAX_PORTS]:
        desc = graph.get_desc(port)
        label = f"{get_dtype_name(desc.origin_dtype)} {format_shape(desc.origin_shape)}"
        entries.append((name, render_route_button(label, node=str(port.node), reveal=True)))
    return render_section(title, render_definition_list(entries), *render_omitted_count(len(named_ports), _MAX_PORTS))


def _render_op_type_section(
    context: GraphViewContext, before_nodes: Iterable[Node], after_nodes: Iterable[Node]
) -> Content:
    counts = count_op_types(before_nodes, after_nodes, context.comparison.get_display_type)
    if not counts:
        return None
    rows = []
    for count in counts[:_MAX_OP_TYPES]:
        change_text = f"{count.change:+,}" if count.change else ""
        cells = [
            html.Td(count.type_name, title=count.type_name),
            html.Td(change_text, className="added" if count.change > 0 else "removed"),
            html.Td(f"{count.after_count:,}"),
        ]
        rows.append(html.Tr(cells))
    title = format_count(sum(count.after_count for count in counts), "op")
    return render_section(title, html.Table(html.Tbody(rows), className="op-types"))
