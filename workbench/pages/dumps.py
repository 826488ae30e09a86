"""The Dumps page, with its settings, its tensors and the viewer."""

from dash import html

from engine.io.cann.acl_json import DumpSettings
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_download_link,
    render_grid,
    render_heading,
    render_select_field,
    render_text_field,
)
from workbench.pages.custom_element import CustomElement
from workbench.pages.run import render_kernel_log
from workbench.pages.task_status import render_error, render_progress
from workbench.presenters.dump_form import DUMP_DATA_CHOICES, DUMP_DEBUG_CHOICES, format_dump_fields

_TEXT_FIELDS = {
    "layers": ("Layers", "all; or conv1; relu1"),
    "ranges": ("Ranges, in task order", "conv1 => pool2"),
    "watchers": ("Watchers", "whose results to take after each layer"),
    "left_out": ("Leave out", "TransData; conv1 input1"),
    "steps": ("Steps", "0; or 0|5|10-20"),
}
_SELECT_FIELDS = {
    "mode": ("Side", ["output", "input", "all"]),
    "kept": ("Keep", list(DUMP_DATA_CHOICES)),
    "when": ("When", list(DUMP_DEBUG_CHOICES)),
}


def render_tensor_viewer() -> Content:
    return CustomElement("tensor", className="viewer card")


def render_page(context: PageContext) -> Content:
    job = context.job
    if job.artifact.tensor_dump:
        text = "What a device dumped. To compare it with its model, open that, and name this dump on the Accuracy page."
        return [render_heading("Dumps", text), render_tensor_viewer(), render_grid(job, "dumped", "Dumped tensors")]
    task = job.dump_task
    values = format_dump_fields(job.dump_settings or DumpSettings())
    dump_directory = job.dump_directory
    fields = [render_text_field(name, label, values[name], example) for name, (label, example) in _TEXT_FIELDS.items()]
    fields += [
        render_select_field(name, label, choices, values[name]) for name, (label, choices) in _SELECT_FIELDS.items()
    ]
    actions = [
        render_download_link("Download the exception dump", "exception_dump.zip", job.source)
        if job.exception_dump
        else None,
        render_command_button("Use an acl.json", "upload-acl"),
        render_download_link("Download all", "dump.zip", job.source)
        if dump_directory and not task.is_running
        else None,
        None if task.is_running else render_command_button("Run and dump", "dump", "button primary"),
    ]
    header = [
        render_heading("Dumps", "Names may come from any stage, and from inside fused kernels.", *actions),
        html.Div(fields, className="dump-form", **build_data_attributes(submit="dump")),
    ]
    if task.is_running:
        return [*header, render_progress()]
    empty_text = "No tensor met these settings." if dump_directory else "Nothing has been dumped yet."
    return [
        *header,
        render_error(task, has_previous_result=bool(task.result)),
        render_kernel_log(task.result.run_result.run) if task.result else None,
        render_tensor_viewer(),
        render_grid(job, "dumped", "Dumped tensors", empty_text),
    ]
