"""The Accuracy page: the error along the graph, its first culprit, its cause, and a fix."""

from dash import html

from engine.analysis.verdict import TOLERANCE, Run
from engine.errors import format_list
from engine.ir.graph import Graph
from workbench.jobs.job import Job
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_chart,
    render_command_button,
    render_download_link,
    render_grid,
    render_heading,
    render_outcome,
    render_recompile_button,
    render_route_button,
    render_text_field,
)
from workbench.pages.run import render_run_status, render_verdict
from workbench.pages.task_status import render_error, render_progress


def render_page(context: PageContext) -> Content:
    job, device = context.job, context.query.get("device", "")
    run = job.run
    field = render_text_field("tolerance", "Tolerance", f"{run.tolerance if run else TOLERANCE:g}")
    tolerance_form = html.Div(
        [field, render_command_button("Run again", "run")],
        className="joined tolerance",
        **build_data_attributes(submit="run"),
    )
    text = "Every tensor against the source model's, those inside fused kernels too."
    is_running = any(task.is_running for task in (job.run_task, job.device_task, job.fix_task))
    header = render_heading(
        "Accuracy", text, _render_keep_dtype_download(job), tolerance_form if run and not is_running else None
    )
    if is_running:
        return [header, render_progress()]
    device_error = render_error(job.device_task, title="The comparison stopped", has_previous_result=bool(run))
    if not run:
        return [header, _render_device_form(device), device_error or render_run_status(job)]
    return [
        header,
        device_error or render_error(job.run_task, has_previous_result=True),
        render_error(job.fix_task, title="The search for a fix stopped"),
        _render_fix(job),
        render_verdict(run, *_render_culprit_actions(job, run)),
        render_chart("errors"),
        render_grid(
            job,
            "device" if run.device else "errors",
            "Tensors, in the model's order",
            "No kernel computes a tensor of the source model.",
        ),
        _render_device_form(device),
    ]


def _render_keep_dtype_download(job: Job) -> Content:
    """Return a link to the compilation's keep_dtype file, unless a verified fix has a newer one."""
    result = job.fix_task.result
    if not job.compilation.options.files.get("keep_dtype") or (result and result.verified_fix):
        return None
    return render_download_link("Download keep_dtype.cfg", "keep_dtype.cfg", job.source)


def _render_device_form(path: str) -> Content:
    field = render_text_field(
        "device", "A real device's tensor dump, in place of the emulator's numbers", path, "a folder or a zip"
    )
    return html.Div(
        [field, render_command_button("Upload", "upload-device"), render_command_button("Compare", "run")],
        className="chooser card",
        **build_data_attributes(submit="run"),
    )


def _render_culprit_actions(job: Job, run: Run) -> list[Content]:
    if not (culprit := run.accuracy.culprit):
        return []
    if run.device:
        return [render_route_button("Select the culprit", "button", node=str(culprit.tensor.node.id))]
    return [
        None if job.fix_task.result else render_command_button("Find the cause and a fix", "fix", "button primary"),
        render_route_button("Select the culprit", "button", node=str(culprit.tensor.node.id)),
        None
        if isinstance(job.compilation.source, Graph)
        else render_download_link("Cut it out", "culprit.zip", job.source),
    ]


def _render_fix(job: Job) -> Content:
    if not (result := job.fix_task.result):
        return None
    diagnosis, fix = result.diagnosis, result.fix
    if fix and result.verified_fix:
        lines = [*fix.findings, f"They are {format_list(fix.kept_names, 4)}."]
        actions = [
            render_recompile_button("Use it", "button primary", keep_dtype=str(result.keep_dtype_path)),
            render_download_link("Download keep_dtype.cfg", "keep_dtype.cfg", job.source),
        ]
        return render_outcome("A fix, verified by compiling with it", lines, *actions, is_bad=False)
    if rewrite := diagnosis.rewrite:
        switches = ";".join(
            filter(None, (job.compilation.options.get_flag_text("optimization_switch"), f"{rewrite.rule}:off"))
        )
        actions = [
            render_route_button(
                "Show the rewrite", "button", page="stages", stage=rewrite.stage, change=rewrite.event_index
            ),
            render_recompile_button("Switch it off", "button primary", optimization_switch=switches),
        ]
        return render_outcome("A rewrite changes the result", [diagnosis.text], *actions)
    return render_outcome("No fix was found", filter(None, [diagnosis.text, *(fix.findings if fix else ())]))
