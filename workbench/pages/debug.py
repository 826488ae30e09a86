"""The Debug page: its buttons and breakpoints. The shell's script fills in the rest."""

from dash import html

from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_heading,
    render_select_field,
    render_text_field,
)
from workbench.pages.custom_element import CustomElement
from workbench.pages.dumps import render_tensor_viewer


def render_page(_: PageContext) -> Content:
    buttons = [
        render_command_button("Restart", "debug-restart"),
        render_command_button("Back", "debug-back"),
        render_command_button("Step", "debug-step"),
        render_command_button("Continue", "debug-continue", "button primary"),
    ]
    fields = [
        render_text_field("break-nodes", "Stop after these nodes", "", "conv1; relu1"),
        render_text_field("break-address", "Stop after a write to", "", "feature:0x1200"),
        render_select_field("break-overflow", "Stop at an overflow", ["yes", "no"], "yes"),
    ]
    return [
        render_heading("Debug", "Run the task list a task at a time, and look at device memory in between.", *buttons),
        html.Div(fields, className="break-form", **build_data_attributes(submit="debug-continue")),
        CustomElement("debugger", className="debugger"),
        render_tensor_viewer(),
    ]
