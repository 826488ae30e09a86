"""Components shared by the pages. The shell's scripts read their behavior from `data-` attributes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import dash_ag_grid as dag
from dash import dcc, html

from engine.analysis.performance.figure_shapes import describe_figure_shapes
from engine.errors import format_count
from workbench.jobs.job import Job
from workbench.jobs.job_store import JobStore
from workbench.pages.custom_element import CustomElement
from workbench.presenters.tables import TABLES

Content = Any  # a Dash component, a string, None, or a list of those
TEXT_COLOR, GRID_COLOR, ACCENT_COLOR = (
    "#8792a3",
    "rgba(135,146,163,0.2)",
    "#5b8def",
)  # for Plotly's figures, legible on both themes


@dataclass
class PageContext:
    """The job store and the URL query from which a page is rendered."""

    workspace: JobStore
    query: Mapping[str, str]

    @cached_property
    def job(self) -> Job:
        return self.workspace.get_job(self.query)


def build_data_attributes(**attributes: object) -> dict[str, Any]:
    return {f"data-{name}": value for name, value in attributes.items()}


def render_route_button(label: Content, className: str = "link", title: str = "", **route: object) -> Content:
    """Return a button that sets the URL parameters in `route`."""
    return html.Button(label, className=className, title=title, **build_data_attributes(go=json.dumps(route)))


def render_segmented_control(key: str, values: Mapping[str, str], chosen: str) -> Content:
    """Return toggle buttons that set the URL parameter `key`. `values` maps labels to values."""
    buttons = [
        html.Button(
            label,
            **build_data_attributes(go=json.dumps({key: value})),
            **dict[str, Any]({"aria-pressed": str(value == chosen).lower()}),
        )
        for label, value in values.items()
    ]
    return html.Div(buttons, className="segments", role="group")


def render_recompile_button(label: Content, className: str = "button", **options: str) -> Content:
    """Return a button that applies `options` if the model compiles with them."""
    return html.Button(
        label, className=className, **build_data_attributes(widget="recompile", options=json.dumps(options))
    )


def render_option_field(field: Content, choices: Mapping[str, Mapping[str, str]]) -> Content:
    """Recompile when `field` changes. `choices` maps values to options; "" is the default, with {} as the value."""
    return html.Div(field, className="option", **build_data_attributes(widget="option", choices=json.dumps(choices)))


def render_outcome(title: str, lines: Iterable[str], *actions: Content, is_bad: bool = True) -> Content:
    message = html.Div([html.H2(title), *map(html.P, lines)], role="status")
    children = [html.Span("!" if is_bad else "✓", className="sign"), message, html.Div(actions, className="actions")]
    return html.Div(children, className=f"verdict card {'bad' if is_bad else 'good'}")


def build_shape_note(job: Job, prefix: str = "") -> Content:
    """Name the input shapes that the figures of `job` apply to, if its model allows others."""
    if not job.artifact.executable:
        return None
    text = describe_figure_shapes(job.compilation, job.run.feeds if job.run else None)
    return html.P(prefix + text, className="shape-note") if text else None


def render_plan_problems(job: Job) -> Content:
    """Return a card for the plan's hazards, its out-of-memory error or its manual edits, or None."""
    plan, flags = job.artifact.plan, job.artifact.options.flags
    undo_button = render_recompile_button("Undo the changes", drop_events="", move_blocks="")
    if plan.hazards:
        title = f"The plan is unsafe: {format_count(len(plan.hazards), 'hazard')}"
        lines = [f"{hazard.kind.capitalize()}: {hazard.text}" for hazard in plan.hazards[:3]]
        actions = (
            [render_command_button("Run it", "run", "button primary"), undo_button] if job.artifact.executable else []
        )
        return render_outcome(title, lines, *actions)
    if plan.out_of_memory_error:
        return render_outcome("It does not fit", [plan.out_of_memory_error])
    if "drop_events" in flags or "move_blocks" in flags:
        return html.Div(
            [html.P("You have changed the plan, and the checker still proves it safe."), undo_button],
            className="still-safe card",
        )
    return None


def render_command_button(label: Content, name: str, className: str = "button") -> Content:
    return html.Button(label, className=className, **build_data_attributes(command=name))


def render_download_link(label: str, file: str, query: Mapping[str, str], className: str = "button") -> Content:
    return html.A(label, href=f"api/{file}?{urlencode(query)}", download="", className=className)


def render_notice(title: str, text: str, *actions: Content, is_error: bool = False) -> Content:
    children = [
        html.H2(title),
        html.P(text, role="alert" if is_error else None),
        html.Div(actions, className="actions"),
    ]
    return html.Div(children, className="notice error" if is_error else "notice")


def render_heading(title: str, text: str, *actions: Content) -> Content:
    return html.Header([html.Div([html.H1(title), html.P(text)]), html.Div(actions, className="actions")])


def render_metric_cards(*entries: tuple[str, str, Content]) -> Content:
    """Return one card for each `(label, value, caption)` in `entries`."""
    cards = [html.Div([html.Span(label), html.Strong(value), html.Small(caption)]) for label, value, caption in entries]
    return html.Div(cards, className="figures")


def render_definition_list(entries: Iterable[tuple[str, Content]]) -> Content:
    return html.Dl([part for name, value in entries for part in (html.Dt(name, title=name), html.Dd(value))])


def render_section(title: str, *children: Content) -> Content:
    return html.Section([html.H3(title), *children]) if children else None


def render_chart(name: str, height: int | None = None, content: object = None) -> Content:
    """Return the chart element `name`. If `content` is None, the element fetches its data."""
    style = {"flex": f"0 0 {height}px"} if height else {}
    return CustomElement(
        "chart", className="chart card", style=style, dataset={"name": name, "content": json.dumps(content)}
    )


def render_grid(job: Job, name: str, title: str, empty: str = "Nothing to list.") -> Content:
    columns = [
        {"field": field, "headerName": text, "type": kind} for field, (text, kind) in TABLES[name].columns.items()
    ]
    grid_id = f"{name}-{job.token}-{job.run_count}"
    grid = dag.AgGrid(
        id=grid_id,
        columnDefs=columns,
        style={"height": "100%"},
        dashGridOptions={
            "columnTypes": {"function": "columnTypes()"},
            "localeText": {"noRowsToShow": empty},
            "rowHeight": 28,
            "headerHeight": 30,
            "animateRows": False,
        },
    )
    container = CustomElement("table", grid, className="grid", dataset={"name": name, "grid": grid_id})
    return html.Div([html.H3([title, html.Span()]) if title else None, container], className=f"table card {name}")


def compute_lanes_height(count: int) -> int:
    return 110 + max(min(90 * count, 240), 42 * count)


def render_text_field(name: str, label: str, value: str, example: str = "", hint: str = "") -> Content:
    field = dcc.Input(id=f"field-{name}", name=name, value=value, placeholder=example, spellCheck=False)
    return html.Label([html.Span(label), field], className="field", title=hint)


def render_select_field(name: str, label: str, choices: Sequence[str], chosen: str, hint: str = "") -> Content:
    select = html.Select(
        [html.Option(choice) for choice in choices], name=name, **build_data_attributes(widget="select", value=chosen)
    )
    return html.Label([html.Span(label), select], className="field", title=hint)


def render_plain_table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Content:
    body = html.Tbody([html.Tr([html.Td(cell) for cell in row]) for row in rows])
    return html.Table([html.Thead(html.Tr([html.Th(text) for text in headings])), body], className="plain")
