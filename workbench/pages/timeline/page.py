"""The Timeline page: the start and end of each kernel, from the cost model or from a profile."""

from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl, urlencode

from dash import html

from engine.analysis.performance.advice import Advice
from engine.analysis.performance.measured_advice import find_measured_advice
from engine.analysis.performance.profile_trace import ProfileTrace
from engine.analysis.performance.roofline import compute_roofline
from engine.analysis.performance.time_totals import (
    KernelTotals,
    compute_idle_us,
    compute_kernel_totals,
    compute_launch_overhead_us,
)
from engine.artifact import Artifact
from engine.emulator.session import MAX_SLOTS
from engine.emulator.timing.trace import Trace, format_duration
from engine.errors import StagescopeError
from workbench.jobs.experiments import build_experiment_query
from workbench.jobs.job import Job
from workbench.jobs.job_store import JobStore
from workbench.pages.components import (
    Content,
    PageContext,
    build_shape_note,
    render_chart,
    render_command_button,
    render_download_link,
    render_grid,
    render_heading,
    render_metric_cards,
    render_route_button,
)
from workbench.pages.task_status import render_error, render_progress
from workbench.pages.timeline.roofline import render_roofline
from workbench.presenters.graph.node_labels import shorten_node_paths

_MAX_COMPARISON_CHOICES = 6
_MAX_MEASURED_ADVICE = 3

type _Metric = tuple[str, str, Content]  # label, value and detail


def render_page(context: PageContext) -> Content:
    job = context.job
    artifact, trace = job.artifact, job.trace
    assert trace is not None
    other_key = context.query.get("against", "")
    shows_roofline = bool(context.query.get("roofline")) and artifact.executable is not None
    children = [
        render_heading(
            "Timeline", _describe_time_origin(job, trace), *_render_actions(job, shows_roofline=shows_roofline)
        ),
        build_shape_note(job),
        render_error(job.advice_task, title="The search for advice stopped"),
        render_progress() if job.advice_task.is_running else _render_advice(_get_advice(job, trace)),
        _render_time_metrics(artifact, trace),
        _render_pipe_ratios(artifact.timing.compute_pipe_ratios() if artifact.timing else {}),
        render_roofline(compute_roofline(trace, artifact.options.chip)) if shows_roofline else render_chart("timeline"),
        _render_comparison_choices(context, other_key),
    ]
    if other_key:
        children += [
            _render_other_shape_note(context.workspace, other_key),
            render_chart("other"),
            render_grid(job, "against", "Time per op, by descending change"),
        ]
    else:
        tables = [render_grid(job, "kernels", "Kernels"), render_grid(job, "types", "By op type")]
        children.append(html.Div(tables, className="beside"))
    return children


def _render_actions(job: Job, *, shows_roofline: bool) -> list[Content]:
    if not job.artifact.executable:
        return []
    return [
        render_command_button("Get advice", "advice", "button primary") if job.advice is None else None,
        render_route_button("Lanes", "button", roofline="")
        if shows_roofline
        else render_route_button("Roofline", "button", roofline="1"),
        render_download_link("Download the trace", "trace.json", job.source),
        render_download_link("op_summary", "op_summary.csv", job.source),
    ]


def _describe_time_origin(job: Job, trace: Trace) -> str:
    artifact = job.artifact
    chip = artifact.options.chip
    if trace.is_profile:
        reference_text = ", relative to the first task" if _has_start_times(trace) else ""
        return " ".join([f"Times are {trace.basis}{reference_text}.", *artifact.notes.get_texts()])
    if artifact.timing and artifact.timing.origin == "op_types":
        chip_name = chip.name if chip.custom_calibration_text else chip.measured_on
        return f"The file has no times. These are modelled, from op types and shapes alone, as on {chip_name}."
    text = f"Times are modelled, not measured. The cost model of {chip.name} is {chip.cost_basis}."
    if artifact.plan.bodies and not job.run:
        return f"{text} Before the first run, it assumes then-branches, one iteration of each loop, and the last gear."
    if len(trace.slots) > MAX_SLOTS:
        return f"{text} The chart shows the first {MAX_SLOTS:,} of {len(trace.slots):,} tasks; the tables count all."
    return text


def _has_start_times(trace: Trace) -> bool:
    return not isinstance(trace, ProfileTrace) or trace.has_start_times


def _render_time_metrics(artifact: Artifact, trace: Trace) -> Content:
    totals = compute_kernel_totals(trace)
    time_label = f"{trace.basis.capitalize()} time" if _has_start_times(trace) else "Summed task time"
    conversion_text = f"{format_duration(totals.conversion_us)} in Cast and TransData"
    return render_metric_cards(
        (time_label, format_duration(trace.end_us), f"{totals.run_count:,} kernels"),
        ("Conversions", _format_share(totals.conversion_us, totals.total_us), conversion_text),
        _build_overhead_metric(artifact, trace, totals),
        _build_slowest_kernel_metric(totals),
    )


def _format_share(part_us: float, total_us: float) -> str:
    return f"{part_us / (total_us or 1):.0%}"


def _build_overhead_metric(artifact: Artifact, trace: Trace, totals: KernelTotals) -> _Metric:
    """Return the idle time of a profile, the host copies of a dynamic model, or else the launch overhead."""
    if not _has_start_times(trace):
        return "Idle", "unknown", "the profile has no usable start times"
    if trace.is_profile:
        idle_us = compute_idle_us(trace)
        return "Idle", _format_share(idle_us, trace.end_us), f"{format_duration(idle_us)} with no task running"
    if artifact.plan.is_dynamic:
        embedded_text = f"{trace.counts['embedded']:,} more embedded in launch arguments"
        return "Copies to the device", f"{trace.counts['H2D']:,}", embedded_text
    launch_us = compute_launch_overhead_us(trace, artifact.options.chip)
    return "Overhead", _format_share(launch_us, totals.total_us), f"{format_duration(launch_us)} launch overhead"


def _build_slowest_kernel_metric(totals: KernelTotals) -> _Metric:
    node = totals.slowest_node
    if not node:
        return "Slowest kernel", "none", None
    return (
        "Slowest kernel",
        format_duration(totals.slowest_us),
        render_route_button(shorten_node_paths(node.name), node=str(node.id)),
    )


def _render_pipe_ratios(ratios: Mapping[str, float]) -> Content:
    if not ratios:
        return None
    bars = [html.Div([pipe, html.B(f"{ratio:.0%}"), html.Meter(value=str(ratio))]) for pipe, ratio in ratios.items()]
    tooltip = "The fraction of the kernel time during which each pipe is busy"
    return html.Div([html.H3("Pipes"), *bars], className="pipes card", title=tooltip)


def _render_comparison_choices(context: PageContext, selected_key: str) -> Content:
    """Render a toggle for each of the other open models, variants and profiles."""
    workspace = context.workspace
    labels = {
        urlencode(source): workspace.format_label(dict(source))
        for source in list(workspace.recent)
        if dict(source) != context.job.source
    }
    children = [html.H3("Compare op by op with")]
    for key, label in list(labels.items())[-_MAX_COMPARISON_CHOICES:]:
        if key == selected_key:
            children.append(render_route_button(label, "chip pressed", against=""))
        else:
            children.append(render_route_button(label, "chip", against=key))
    children.append(render_command_button("a measured profile…", "upload-profile", "chip"))
    return html.Div(children, className="chips")


def _render_other_shape_note(workspace: JobStore, other_key: str) -> Content:
    try:
        other_job = workspace.get_job(dict(parse_qsl(other_key)))
        other_job.wait_until_compiled()
    except StagescopeError:
        return None  # the request for its chart reports the error
    return build_shape_note(other_job, f"{workspace.format_label(other_job.source)}: ")


def _get_advice(job: Job, trace: Trace) -> Sequence[Advice] | None:
    """Return None if there is nothing to show, and an empty sequence if a search found no improvement."""
    if trace.is_profile:
        return find_measured_advice(trace)[:_MAX_MEASURED_ADVICE] or None
    return job.advice


def _render_advice(advice_list: Sequence[Advice] | None) -> Content:
    if advice_list is None:
        return None
    items = []
    for advice in advice_list:
        children = [html.Span(advice.text)]
        if advice.node is not None:
            children.append(render_route_button("Select", node=str(advice.node)))
        if advice.changes:
            children.append(render_route_button("Try it", "button", **build_experiment_query(advice.changes)))
        items.append(html.Li(children))
    return html.Ol(items or html.Li("None of the tested options reduces the time."), className="advice card")
