"""Render the values of a tensor in the inspector: a histogram, statistics, and the elements."""

import itertools

import numpy as np
from dash import dcc, html

from engine.analysis.accuracy.statistics import Statistics
from engine.ir.tensor import Array
from workbench.pages.components import ACCENT_COLOR, GRID_COLOR, TEXT_COLOR, Content, render_definition_list

_HISTOGRAM_LAYOUT = {
    "margin": {"l": 36, "r": 6, "t": 4, "b": 20},
    "bargap": 0.08,
    "paper_bgcolor": "transparent",
    "plot_bgcolor": "transparent",
    "font": {"color": TEXT_COLOR, "size": 10},
    "xaxis": {"zeroline": False, "exponentformat": "e"},
    "yaxis": {"gridcolor": GRID_COLOR, "zeroline": False, "nticks": 4, "fixedrange": True},
}


def render_tensor_elements(value: Array) -> Content:
    text = np.array2string(value, max_line_width=44, precision=4, threshold=256, edgeitems=2, separator=", ")
    return html.Pre(text, className="numbers")


def render_tensor_statistics(statistics: Statistics, *extra_entries: tuple[str, Content]) -> list[Content]:
    entries = [
        ("range", f"{statistics.minimum:.5g} to {statistics.maximum:.5g}"),
        ("mean", f"{statistics.mean:.5g}"),
        ("deviation", f"{statistics.deviation:.5g}"),
        ("zeros", f"{statistics.zeros:,} of {statistics.elements:,}"),
    ]
    if statistics.non_finite:
        entries.append(("NaN or inf", f"{statistics.non_finite:,}"))
    return [_render_histogram(statistics), render_definition_list([*entries, *extra_entries])]


def _render_histogram(statistics: Statistics) -> Content:
    if statistics.elements <= 1 or not statistics.counts:
        return None
    bars = {
        "type": "bar",
        "x": [low / 2 + high / 2 for low, high in itertools.pairwise(statistics.edges)],  # low + high may overflow
        "y": statistics.counts,
        "marker": {"color": ACCENT_COLOR},
        "hovertemplate": "%{y:,} near %{x:.3g}<extra></extra>",
    }
    figure = {"data": [bars], "layout": _HISTOGRAM_LAYOUT}
    return dcc.Graph(figure=figure, config={"displayModeBar": False}, style={"height": 130}, className="histogram")
