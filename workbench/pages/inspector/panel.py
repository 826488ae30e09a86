"""Assemble the inspector, the panel beside every page, from the sections that apply to the selection."""

from collections.abc import Mapping

from dash import html

from engine.ir.graph import Node
from workbench.jobs.job_store import JobStore
from workbench.pages.components import Content, build_data_attributes
from workbench.pages.inspector.dump_panel import render_dump_section
from workbench.pages.inspector.kernel_panel import render_execution_section, render_pin_section
from workbench.pages.inspector.lineage_panel import render_change_sections, render_lineage_section
from workbench.pages.inspector.node_panel import (
    render_attribute_sections,
    render_edge_sections,
    render_node_header,
    render_subgraph_section,
    render_unsupported_section,
    render_weight_section,
)
from workbench.pages.inspector.overview_panel import (
    render_layer_overview,
    render_model_overview,
    render_stage_overview,
)
from workbench.pages.inspector.schedule_panel import render_memory_sections, render_stream_section
from workbench.presenters.graph.view_context import GraphViewContext, build_final_view_context

_DUMP_FIRST_PAGES = ("run", "accuracy")


def render_inspector(workspace: JobStore, page: str, query: Mapping[str, str]) -> Content:
    context = GraphViewContext(workspace, query) if page == "stages" else build_final_view_context(workspace, query)
    selection_key = query.get("node", "")
    if layer := context.layers.by_key.get(selection_key):
        children = render_layer_overview(context, layer)
    elif node := context.selected_node:
        children = _render_node_sections(context, node, page)
    elif page == "stages":
        children = render_stage_overview(context)
    else:
        children = render_model_overview(context)
    return html.Div(children, key=selection_key, **build_data_attributes(stage=context.full_comparison.after.name))


def _render_node_sections(context: GraphViewContext, node: Node, page: str) -> list[Content]:
    return [
        render_node_header(context, node, page),
        render_unsupported_section(context, node),
        *_render_page_sections(context, node, page),
        render_weight_section(context, node),
        render_subgraph_section(context, node),
        render_pin_section(context, node),
        *render_edge_sections(context, node),
        *render_attribute_sections(context, node),
        render_execution_section(context, node),
        None if page in _DUMP_FIRST_PAGES else render_dump_section(context, node),
        render_lineage_section(context, node),
    ]


def _render_page_sections(context: GraphViewContext, node: Node, page: str) -> list[Content]:
    """Render the sections that are most relevant to `page`, which go at the top."""
    if page in _DUMP_FIRST_PAGES:
        return [render_dump_section(context, node)]
    if page == "stages":
        return render_change_sections(context, node)
    if page == "streams":
        return [render_stream_section(context, node)]
    if page == "memory":
        return render_memory_sections(context, node)
    return []
