"""The Summary page of a graph that CANN wrote: its metadata, and its feature memory under each planner."""

from collections.abc import Mapping

from dash import html

from engine.compiler.schedule.memory.sizes import format_bytes
from workbench.jobs.job import Job
from workbench.pages.components import Content, render_download_link, render_heading, render_plan_problems
from workbench.pages.summary.fields import format_summary_value, render_summary_card
from workbench.presenters.planner_labels import PLANNER_LABELS

# The card "File" omits these summary fields, which are shown elsewhere.
_OMITTED_KEYS = ("memory", "hazards", "op_types", "attributes", "atc_cmdline", "partitions")
_MAX_ATTRIBUTE_LENGTH = 200


def render_cann_summary(job: Job) -> Content:
    summary = job.artifact.summary()
    file_rows = [
        (key.replace("_", " "), format_summary_value(key, value))
        for key, value in summary.items()
        if key not in _OMITTED_KEYS
    ]
    left_column = html.Div([render_summary_card("File", ("", ""), file_rows)], className="fields")
    right_column = html.Div(
        [_render_memory_card(summary.get("memory", {})), _render_attribute_card(summary["attributes"])],
        className="stacked",
    )
    description = "The metadata in the file, and values derived from it."
    return [
        render_heading("Summary", description, render_download_link("JSON", "summary.json", job.source)),
        render_plan_problems(job),
        _render_command_card(summary.get("atc_cmdline")),
        html.Div([left_column, right_column], className="halves"),
    ]


def _render_command_card(command_line: str | None) -> Content:
    if not command_line:
        return None
    children = [html.Header(html.H2("ATC command")), html.Pre(command_line, className="command")]
    return html.Div(children, className="outcome card")


def _render_memory_card(bytes_by_planner: Mapping[str, int]) -> Content:
    if not bytes_by_planner:
        return None
    file_bytes = bytes_by_planner["real"] or 1
    rows = [
        (PLANNER_LABELS[planner], format_bytes(size_bytes), f"{size_bytes / file_bytes:.2f}")
        for planner, size_bytes in bytes_by_planner.items()
    ]
    return render_summary_card("Feature memory, without inputs and outputs", ("Plan", "Size", "Ratio"), rows)


def _render_attribute_card(attributes: Mapping[str, str]) -> Content:
    if not attributes:
        return None
    rows = [(name, text[:_MAX_ATTRIBUTE_LENGTH]) for name, text in attributes.items()]
    return render_summary_card("Attributes", ("Name", "Value"), rows)
