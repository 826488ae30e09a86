"""The Streams page: a lane of kernels for each stream, and the events between the streams."""

from dash import html

from engine.analysis.performance.stream_summary import StreamSummary, compute_stream_summary
from engine.artifact import Artifact
from engine.emulator.timing.trace import Trace, format_duration
from engine.errors import format_count
from engine.options.compile_options import Options
from engine.options.flags import FLAGS
from workbench.pages.components import (
    Content,
    PageContext,
    build_shape_note,
    compute_lanes_height,
    render_chart,
    render_download_link,
    render_grid,
    render_heading,
    render_metric_cards,
    render_option_field,
    render_plan_problems,
    render_route_button,
    render_segmented_control,
    render_select_field,
    render_text_field,
)

_MODE_FLAG = "multi_stream_parallel_mode"
_SINGLE_STREAM_FLAG = "enable_single_stream"
_LABEL_FLAG = "user_stream_label"
_PARALLEL_MODES = ("cv", *(f"{name}:{count}" for name in ("LoadBalance", "MainStream") for count in (2, 4, 8)))
# Every new stream assignment clears these. Event ids and offsets are valid for one plan only.
_RESET_OPTIONS = {"drop_events": "", "move_blocks": "", _SINGLE_STREAM_FLAG: ""}
_DESCRIPTION = "Each stream runs its kernels in order. An event makes a kernel wait for a kernel on another stream."


def render_page(context: PageContext) -> Content:
    job = context.job
    artifact, trace = job.artifact, job.trace
    assert trace is not None
    summary = compute_stream_summary(artifact.plan, trace)
    is_logical = context.query.get("lanes") == "logical"
    lane_count = artifact.plan.stream_count
    if is_logical:
        lane_count -= summary.split_stream_count
    actions = []
    if artifact.executable:
        actions = [
            render_route_button("Why these streams?", "button", page="stages", stage="stream_assignment"),
            render_download_link("DOT", "streams.dot", job.source),
        ]
    is_editable = artifact.executable and not artifact.plan.is_dynamic
    return [
        render_heading("Streams", _DESCRIPTION, *actions),
        build_shape_note(job),
        render_plan_problems(job),
        _render_stream_metrics(artifact, trace, summary),
        _render_controls(artifact.options, is_logical=is_logical) if is_editable else None,
        render_chart("logical" if is_logical else "streams", compute_lanes_height(lane_count)),
        render_grid(job, "events", "Events", "No stream waits for another, so no events are needed."),
    ]


def _render_stream_metrics(artifact: Artifact, trace: Trace, summary: StreamSummary) -> Content:
    plan = artifact.plan
    stream_text = (
        f"{summary.logical_stream_count:,} logical, {summary.attached_stream_count:,} attached, "
        f"{summary.split_stream_count:,} split off"
    )
    sync_label = "Events" if plan.signal == "event" else "Notifies"
    critical_text = f"{summary.critical_kernel_count:,} of {format_count(summary.kernel_count, 'kernel')}, modelled"
    return render_metric_cards(
        ("Streams", f"{plan.stream_count:,}", stream_text),
        (sync_label, f"{plan.sync_count:,}", f"{summary.redundant_sync_count:,} redundant"),
        ("Critical path", format_duration(trace.end_us), critical_text),
        _build_hazard_metric(artifact),
    )


def _build_hazard_metric(artifact: Artifact) -> tuple[str, str, str]:
    plan, plan_info = artifact.plan, artifact.plan_info
    if plan_info and plan_info.unchecked_reason:
        return "Hazards", "Not checked", plan_info.unchecked_reason
    count_text = str(len(plan.hazards)) if plan.hazards else "None"
    if plan.is_dynamic:
        return "Hazards", count_text, "in the static subgraphs"
    return "Hazards", count_text, f"in {format_count(len(plan.tasks), 'task')}, for any timing"


def _render_controls(options: Options, *, is_logical: bool) -> Content:
    lane_selector = render_segmented_control(
        "lanes", {"Physical": "", "Logical": "logical"}, "logical" if is_logical else ""
    )
    controls = [_render_mode_field(options), _render_label_field(options), lane_selector]
    return html.Div(controls, className="stream-controls")


def _render_mode_field(options: Options) -> Content:
    current_mode = options.get_flag_text(_MODE_FLAG) or "by engine"
    if options.is_enabled(_SINGLE_STREAM_FLAG):
        current_mode = "one stream"
    cleared_labels = dict.fromkeys((_LABEL_FLAG, "stream_label", "stream_label_file"), "")
    options_by_mode = {
        "one stream": {**_RESET_OPTIONS, **cleared_labels, _MODE_FLAG: "", _SINGLE_STREAM_FLAG: "true"},
        "by engine": {**_RESET_OPTIONS, _MODE_FLAG: ""},
        "": {**_RESET_OPTIONS, _MODE_FLAG: "{}"},
    }
    modes = list(dict.fromkeys(["one stream", "by engine", *_PARALLEL_MODES, current_mode]))
    field = render_select_field("stream-mode", "Mode", modes, current_mode, FLAGS[_MODE_FLAG].help)
    return render_option_field(field, options_by_mode)


def _render_label_field(options: Options) -> Content:
    current_text = options.get_flag_text(_LABEL_FLAG)
    field = render_text_field(
        _LABEL_FLAG, "Stream labels", current_text, "node=label; /layer/*=label", FLAGS[_LABEL_FLAG].help
    )
    return render_option_field(field, {"": {**_RESET_OPTIONS, _LABEL_FLAG: "{}"}})
