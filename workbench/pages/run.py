"""The Run page: the verdict, the outputs, and a dump of every kernel's result."""

from base64 import b64encode

from dash import html

from engine.analysis.verdict import Run
from engine.emulator.input_validation import get_gear_shapes
from engine.io.tensors.images import IMAGE_SUFFIXES, encode_png
from engine.ir.tensor import format_shape, get_dtype_name
from engine.options.shapes import format_input_shapes, format_size_range
from workbench.jobs.job import Job
from workbench.jobs.job_store import format_file_names
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_download_link,
    render_grid,
    render_heading,
    render_notice,
    render_outcome,
    render_plain_table,
    render_route_button,
    render_select_field,
    render_text_field,
)
from workbench.pages.task_status import render_error, render_progress
from workbench.presenters.tensor_preview import format_tensor_preview

_MAX_OUTPUTS = 12
_MAX_LOG_LINES = 1000


def render_page(context: PageContext) -> Content:
    job = context.job
    inputs = job.source.get("inputs")
    source = f"the inputs in {format_file_names(inputs)}" if inputs else "seeded, plausible inputs"
    actions = [
        render_route_button("Use seeded inputs", "button", inputs="", image_mean="", image_std="") if inputs else None,
        render_command_button("Choose input files", "upload-inputs"),
        render_download_link("Download the outputs", "outputs.npz", job.source) if job.run else None,
    ]
    header = render_heading("Run", f"The emulator executes the task list on {source}.", *actions)
    if job.run_task.is_running:
        return [header, render_progress()]
    input_form = _render_input_notes(job) if inputs else _render_shape_form(job)
    if not job.run:
        return [header, input_form, render_run_status(job)]
    overflow_buttons = []
    if job.run.overflows:
        overflow_buttons.append(
            render_route_button("Select the first overflow", "button", node=str(job.run.overflows[0].node.id))
        )
    return [
        header,
        input_form,
        render_error(job.run_task, has_previous_result=True),
        render_verdict(job.run, *overflow_buttons, render_route_button("Follow the error", "button", page="accuracy")),
        _render_aipp_steps(job.run),
        render_kernel_log(job.run),
        render_outputs_table(job.run),
        render_grid(job, "dumps", "Dumps: select one for its histogram"),
    ]


def render_run_status(job: Job) -> Content:
    """Return the status card of a run that is in progress, has failed or has not started."""
    run_button = render_command_button("Run", "run", "button primary")
    if job.progress:
        return render_progress()
    if job.run_error:
        return html.Div(render_notice("The run stopped", job.run_error, run_button, is_error=True), className="card")
    text = "Each kernel's result is dumped, and compared with the source model evaluated in its own precision."
    return html.Div(render_notice("Not run yet", text, run_button), className="card")


def render_verdict(run: Run, *actions: Content) -> Content:
    graph_button = render_route_button(
        "See the error on the graph", "button", page="stages", stage="task_generation", colour="error"
    )
    return render_outcome(run.headline, run.findings, *actions, graph_button, is_bad=run.deviates)


def render_kernel_log(run: Run | None) -> Content:
    """Return the log that plugin kernels printed during `run`, or None."""
    return html.Pre("\n".join(run.log[:_MAX_LOG_LINES]), className="printed card") if run and run.printed else None


def _render_aipp_steps(run: Run) -> Content:
    steps = []
    for name, step, pixels in run.pictures:
        height, width, _ = pixels.shape
        image = html.Img(
            src=f"data:image/png;base64,{b64encode(encode_png(pixels)).decode()}", alt=f"{name} after {step}"
        )
        title = f"{name} as it arrives" if step == "source" else step.capitalize()
        details = html.Small(f"{width}×{height}, {pixels.min():.3g} to {pixels.max():.3g}")
        steps.append(html.Figure([image, html.Figcaption([title, details])]))
    hint = "After each step of AIPP, with the first three channels as red, green and blue"
    return html.Div(steps, className="steps card", title=hint) if steps else None


def _render_input_notes(job: Job) -> Content:
    """Return the assumptions made in reading the input files, and for images the normalization fields."""
    parts = [html.Div([html.P(note) for note in job.compilation.assumptions], className="notes")]
    if not job.compilation.options.aipp and any(
        line.lower().endswith(IMAGE_SUFFIXES) for line in job.source["inputs"].splitlines()
    ):
        for name, example in (("mean", "0.485,0.456,0.406"), ("std", "0.229,0.224,0.225")):
            parts.append(
                render_text_field(f"image_{name}", f"Image {name}", job.source.get(f"image_{name}", ""), example)
            )
        parts.append(render_command_button("Apply", "scale-images"))
    return (
        html.Div(parts, className="chooser card", **build_data_attributes(submit="scale-images"))
        if parts[0].children
        else None
    )


def _render_shape_form(job: Job) -> Content:
    """Return the input shape form, or None if the model accepts only one shape."""
    graph = job.compilation.graph
    last_shapes = job.run and format_input_shapes({name: value.shape for name, value in job.run.feeds.items()})
    if gears := list(map(format_input_shapes, get_gear_shapes(graph))):
        field = render_select_field("shapes", "Gear", gears, last_shapes or gears[-1])
    elif shape_ranges := {node.name: node.attrs["shape_range"] for node in graph.inputs if "shape_range" in node.attrs}:
        allowed_shapes = format_input_shapes(
            {name: map(format_size_range, sizes) for name, sizes in shape_ranges.items()}
        )
        field = render_text_field(
            "shapes", f"Input shapes, within {allowed_shapes}", last_shapes or "", "assumed, if left empty"
        )
    else:
        return None
    return html.Div(
        [field, render_command_button("Run with these", "run")],
        className="chooser card",
        **build_data_attributes(submit="run"),
    )


def render_outputs_table(run: Run) -> Content:
    is_truncated = len(run.outputs) > _MAX_OUTPUTS
    names = list(run.outputs)
    if is_truncated:
        names = sorted(names, key=lambda name: -run.errors[name])[:_MAX_OUTPUTS]
    rows = [
        (
            name,
            f"{get_dtype_name(value.dtype)} {format_shape(value.shape)}",
            f"{run.errors[name]:.2g}",
            format_tensor_preview(value),
        )
        for name, value in zip(names, map(run.outputs.__getitem__, names), strict=True)
    ]
    first_heading = f"The worst {len(rows)} of {len(run.outputs)} outputs" if is_truncated else "Output"
    return html.Div(
        render_plain_table((first_heading, "Tensor", "Relative error", "First values"), rows), className="outputs card"
    )
