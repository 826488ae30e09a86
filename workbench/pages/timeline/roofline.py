"""Render a roofline as a Plotly figure."""

from collections.abc import Sequence
from html import escape
from typing import Any

from dash import dcc, html

from engine.analysis.performance.roofline import Roof, Roofline, RooflinePoint
from workbench.pages.components import ACCENT_COLOR, GRID_COLOR, TEXT_COLOR, Content

_ORANGE = "#e8833a"
_MIN_OPERATIONS_PER_BYTE, _MAX_OPERATIONS_PER_BYTE = 0.01, 1e4  # the extent of the roof lines
_LOG_AXIS = {"type": "log", "gridcolor": GRID_COLOR, "dtick": 1}
_FIGURE_LAYOUT = {
    "margin": {"l": 64, "r": 16, "t": 8, "b": 54},
    "font": {"color": TEXT_COLOR, "size": 11},
    "paper_bgcolor": "transparent",
    "plot_bgcolor": "transparent",
    "xaxis": {**_LOG_AXIS, "title": {"text": "operations per byte"}},
    "yaxis": {**_LOG_AXIS, "title": {"text": "modelled TOPS"}},
}


def render_roofline(roofline: Roofline) -> Content:
    series = [
        _build_roof_series("Main memory", roofline.main_memory_roof, "solid"),
        _build_roof_series("L2 cache", roofline.l2_roof, "dot"),
    ]
    if cube_points := [point for point in roofline.points if point.uses_cube]:
        series.append(_build_point_series("Cube kernels", cube_points, ACCENT_COLOR))
    if vector_points := [point for point in roofline.points if not point.uses_cube]:
        series.append(_build_point_series("Vector kernels", vector_points, _ORANGE))
    figure = {"data": series, "layout": _FIGURE_LAYOUT}
    graph = dcc.Graph(figure=figure, config={"displayModeBar": False}, style={"height": 300})
    return html.Div([html.H3("Roofline (peak: cube units in float16)"), graph], className="roofline card")


def _build_roof_series(name: str, roof: Roof, line_style: str) -> dict[str, Any]:
    intensities = (_MIN_OPERATIONS_PER_BYTE, roof.ridge_operations_per_byte, _MAX_OPERATIONS_PER_BYTE)
    return {
        "x": intensities,
        "y": [roof.compute_limit_tops(intensity) for intensity in intensities],
        "mode": "lines",
        "name": name,
        "line": {"color": TEXT_COLOR, "dash": line_style, "width": 1.5},
        "hoverinfo": "skip",
    }


def _build_point_series(name: str, points: Sequence[RooflinePoint], color: str) -> dict[str, Any]:
    # Repeated layers have equal coordinates, and get one marker.
    distinct_points = {(point.operations_per_byte, point.tops): point for point in points}.values()
    return {
        "x": [point.operations_per_byte for point in distinct_points],
        "y": [point.tops for point in distinct_points],
        "text": [escape(point.node.name, quote=False) for point in distinct_points],  # Plotly parses HTML tags
        "name": name,
        "mode": "markers",
        "marker": {"color": color, "size": 8, "opacity": 0.75},
        "hovertemplate": "%{text}<br>%{y:.3g} TOPS at %{x:.3g} operations per byte<extra></extra>",
    }
