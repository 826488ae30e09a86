"""The Memory page: the address range and the lifetime of each tensor in feature memory."""

from typing import NamedTuple

from dash import html

from engine.analysis.memory.blocks import iter_memory_blocks
from engine.analysis.memory.usage import compute_live_bytes, compute_memory_breakdown
from engine.artifact import Artifact
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.plan import Plan
from engine.emulator.timing.trace import Trace
from workbench.jobs.experiments import get_planner_traces
from workbench.jobs.job import Job
from workbench.pages.components import (
    Content,
    PageContext,
    build_shape_note,
    render_chart,
    render_grid,
    render_heading,
    render_metric_cards,
    render_plan_problems,
    render_recompile_button,
    render_route_button,
)
from workbench.presenters.planner_labels import PLANNER_LABELS


class _BarSegment(NamedTuple):
    title: str
    color: str
    tooltip: str


# One for each field of `MemoryBreakdown`, in its order.
_BREAKDOWN_SEGMENTS = (
    _BarSegment("Values", "var(--blue)", "The data of the tensors and workspaces"),
    _BarSegment("Format padding", "var(--orange)", "Zeros that fill the blocks of NC1HWC0, FRACTAL_Z and FRACTAL_NZ"),
    _BarSegment("Alignment", "var(--pink)", "32 extra bytes per tensor, then rounded up to a multiple of 512"),
    _BarSegment("Fragmentation", "var(--edge)", "Reserved, but unused even at the peak"),
)


def render_page(context: PageContext) -> Content:
    job = context.job
    artifact, trace = job.artifact, job.trace
    assert trace is not None
    toggle = None
    if artifact.plan.is_dynamic or not context.query.get("both"):
        content = [_render_breakdown(artifact, trace), render_chart("memory")]
        if not artifact.plan.is_dynamic:
            toggle = render_route_button("Compare the planners", "button", both="1")
    else:
        content = [_render_planner_comparison(job), None]
        toggle = render_route_button("Show one planner", "button", both="")
    return [
        render_heading("Memory", _describe_chart(artifact.plan), toggle),
        build_shape_note(job),
        render_plan_problems(job),
        _render_memory_metrics(artifact, trace),
        *content,
        render_grid(job, "buffers", "Tensors in feature memory", "Every tensor is an input, an output or a weight."),
    ]


def _describe_chart(plan: Plan) -> str:
    if plan.is_dynamic:
        return "The allocations of the last run. Each box is one block, from its allocation until it is freed."
    text = "Addresses over time. Each box is one tensor, from its producer to its last consumer."
    if plan.bodies:
        text += " Branches are shown one after another."
    return text


def _render_memory_metrics(artifact: Artifact, trace: Trace) -> Content:
    plan = artifact.plan
    live_bytes = compute_live_bytes(trace)
    peak_bytes = max(live_bytes, default=0)
    peak_link = (
        render_route_button("List the live tensors", at=str(live_bytes.index(peak_bytes))) if peak_bytes else None
    )
    excess_text = _format_excess(trace.feature_bytes, plan.lower_bound_bytes or peak_bytes)
    metrics = [
        ("Feature memory", format_bytes(trace.feature_bytes), excess_text),
        ("Peak", format_bytes(peak_bytes), peak_link),
        ("Weights", format_bytes(plan.sizes["weight"]), "in their storage formats"),
    ]
    if plan.is_dynamic:
        free_text = f"{trace.counts['free']:,} freed, no double free"
        metrics.append(("Allocations", f"{trace.counts['allocation']:,}", free_text))
    else:
        io_location = artifact.plan_info.io_location if artifact.plan_info else ""
        metrics.append(("Inputs and outputs", format_bytes(plan.sizes["io"]), io_location))
    return render_metric_cards(*metrics)


def _format_excess(size_bytes: int, lower_bound_bytes: int) -> str:
    if not lower_bound_bytes:
        return "none is needed"
    if size_bytes > lower_bound_bytes:
        return f"{size_bytes / lower_bound_bytes - 1:.1%} above the lower bound"
    return "at the lower bound"


def _render_breakdown(artifact: Artifact, trace: Trace) -> Content:
    """Render the composition of feature memory at its peak as a stacked bar."""
    descs = {buffer.tensor: desc for buffer, _, desc in iter_memory_blocks(artifact, trace) if desc}
    breakdown = compute_memory_breakdown(trace, descs)
    if not any(breakdown):
        return None
    legend: list[Content] = [html.H3("At the peak")]
    bars = []
    for size_bytes, (title, color, tooltip) in zip(breakdown, _BREAKDOWN_SEGMENTS, strict=True):
        swatch = html.I(style={"background": color})
        legend.append(html.Span([swatch, title, html.B(format_bytes(size_bytes))], title=tooltip))
        if size_bytes:
            bars.append(html.I(style={"flexGrow": size_bytes, "background": color}, title=title))
    return html.Div([html.Div(legend, className="legend"), html.Div(bars, className="bar")], className="waste card")


def _render_planner_comparison(job: Job) -> Content:
    columns = []
    for planner, trace in get_planner_traces(job).items():
        excess_text = _format_excess(trace.feature_bytes, job.artifact.plan.lower_bound_bytes)
        header = [
            html.H2(PLANNER_LABELS[planner]),
            html.Small(f"{format_bytes(trace.feature_bytes)}, {excess_text}"),
            _render_planner_action(job.artifact, planner),
        ]
        columns.append(html.Div([html.Header(header), render_chart(planner)]))
    return html.Div(columns, className="planners")


def _render_planner_action(artifact: Artifact, planner: str) -> Content:
    if not artifact.executable:
        return None
    if artifact.options.memory_planner == planner:
        return html.Span("in use", className="tag")
    return render_recompile_button("Use it", "link", memory_planner=planner, move_blocks="")
