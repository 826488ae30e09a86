"""Render the cards of named values on the Summary pages."""

import json
from collections.abc import Sequence

from dash import html

from engine.compiler.schedule.memory.sizes import format_bytes
from workbench.pages.components import Content, render_plain_table

MAX_ROWS = 50


def format_summary_value(key: str, value: object) -> str:
    """Format the JSON `value` of the summary field `key`."""
    match value:
        case bool():
            return "yes" if value else "no"
        case int() if "memory" in key and value >= 1024:
            return f"{format_bytes(value)} · {value:,}"
        case int():
            return f"{value:,}"
        case str():
            return value or "none"
        case _:  # a list or a mapping, shown without quotes and outer brackets
            return json.dumps(value).replace('"', "")[1:-1] or "none"


def render_summary_card(title: str, headings: Sequence[str], rows: Sequence[Sequence[Content]]) -> Content:
    children = [html.Header(html.H2(title)), render_plain_table(headings, rows[:MAX_ROWS])]
    if len(rows) > MAX_ROWS:
        children.append(html.P(f"and {len(rows) - MAX_ROWS:,} more in the JSON", className="note"))
    return html.Div(children, className="outcome card")
