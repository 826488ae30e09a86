"""Render the truncated lists of nodes and events that the inspector's sections share."""

from collections.abc import Sequence
from typing import Any

from dash import html

from engine.ir.events import Event
from engine.ir.graph import Node
from workbench.pages.components import Content, render_route_button
from workbench.presenters.graph.node_labels import shorten_node_paths
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_CHIPS = 12
_MAX_REASONS = 5


def render_omitted_count(item_count: int, limit: int) -> list[Content]:
    """Return a paragraph that counts the items beyond `limit`, or an empty list if there are none."""
    return [html.P(f"and {item_count - limit:,} more")] if item_count > limit else []


def render_event_reasons(events: Sequence[Event], limit: int = _MAX_REASONS, *, is_brief: bool = True) -> list[Content]:
    """Render the reason and the rule of each event. With `is_brief`, a long reason is complete only in its tooltip."""
    items = []
    for event in events[:limit]:
        reason = html.P(shorten_node_paths(event.reason) if is_brief else event.reason, title=event.reason)
        items.append(html.Div([reason, html.Small(event.rule)], className=f"reason {event.kind}"))
    return [*items, *render_omitted_count(len(events), limit)]


def render_node_chips(context: GraphViewContext, nodes: Sequence[Node], **route: str) -> Content:
    """Render a button with the type of each node. It selects the node, and applies `route` to the URL."""
    children = [
        render_route_button(
            context.comparison.get_display_type(node), "chip", node.name, node=str(node.id), reveal=True, **route
        )
        for node in nodes[:_MAX_CHIPS]
    ]
    if len(nodes) > _MAX_CHIPS:
        children.append(html.Span(f"+{len(nodes) - _MAX_CHIPS:,}"))
    return html.Div(children, className="chips")


def render_node_links(nodes: Sequence[Node], limit: int, **route: Any) -> list[Content]:
    """Render a link with the name of each node. It selects the node, and applies `route` to the URL."""
    links = [
        render_route_button(shorten_node_paths(node.name), title=node.name, node=str(node.id), **route)
        for node in nodes[:limit]
    ]
    if len(nodes) > limit:
        links.append(html.Span(f"and {len(nodes) - limit:,} more"))
    return links
