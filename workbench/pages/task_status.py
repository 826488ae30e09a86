"""The progress and error cards of a background task. Each page shows those of its own tasks only."""

from typing import Any

from dash import html

from workbench.jobs.background_task import BackgroundTask
from workbench.pages.components import Content, render_command_button, render_notice
from workbench.pages.custom_element import CustomElement


def render_progress() -> Content:
    progress = CustomElement("progress", className="run-progress")
    return html.Div([html.H2("Running"), progress, render_command_button("Cancel", "cancel")], className="notice card")


def render_error(
    task: BackgroundTask[Any], *actions: Content, title: str = "The run stopped", has_previous_result: bool = False
) -> Content:
    """Return the error card of `task`, or None. `has_previous_result` says that an older result follows."""
    if not task.error:
        return None
    note = html.Span("The previous result is shown below.") if has_previous_result else None
    return html.Div(render_notice(title, task.error, note, *actions, is_error=True), className="card brief")
