"""The Executor page: a stream of requests, with its load stages, its timeline and its argument table."""

from dash import html

from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.execution.serving import ServedModel
from engine.analysis.performance.figure_shapes import format_shapes, get_figure_shapes
from engine.artifact import build_artifact
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.emulator.timing.trace import format_duration
from engine.errors import format_count
from engine.ir.tensor import format_shape, get_dtype_name
from engine.options.workload import WORKLOAD_SETTINGS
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
    render_metric_cards,
    render_notice,
    render_outcome,
    render_plain_table,
    render_select_field,
    render_text_field,
)
from workbench.pages.task_status import render_error, render_progress
from workbench.presenters.charts import build_stacked_chart
from workbench.presenters.tensor_preview import format_tensor_preview

_INITIAL_REQUEST_COUNT = 3  # visible in the timeline before any zoom


def render_page(context: PageContext) -> Content:
    job = context.job
    values = job.workload
    serving = job.serving
    task = job.serving_task
    fields = []
    for name, setting in WORKLOAD_SETTINGS.items():
        if setting.choices:
            fields.append(render_select_field(name, setting.label, setting.choices, values.get(name, ""), setting.help))
        else:
            fields.append(render_text_field(name, setting.label, values.get(name, ""), setting.example, setting.help))
    fields.append(
        render_text_field(
            "others", "Other models on its device, or its other ranks", values.get("others", ""), "b.onnx; branchy_net"
        )
    )
    actions = [
        render_download_link("Download the trace", "requests.json", job.source)
        if serving and not task.is_running
        else None,
        None if task.is_running else render_command_button("Execute", "execute", "button primary"),
    ]
    header = [
        render_heading("Executor", "Load the model, and send it a stream of requests. Times are modelled.", *actions),
        html.Div(fields, className="workload-form", **build_data_attributes(submit="execute")),
    ]
    if task.is_running:
        return [*header, render_progress()]
    error = render_error(task, has_previous_result=bool(serving))
    if not serving:
        text = "Each request has its own inputs, and each answer is checked against the source model."
        return [*header, error or html.Div(render_notice("Not executed yet", text), className="card")]
    first_model = serving.served[0]
    timeline = build_stacked_chart(
        [(model.label, build_artifact(model.compilation), model.trace) for model in serving.served]
    )
    timeline["span"] = [0, max(model.requests[:_INITIAL_REQUEST_COUNT][-1].end_us for model in serving.served)]
    return [
        *header,
        error,
        render_outcome(serving.headline, serving.findings, is_bad=serving.deviates),
        html.P(f"Each request to {first_model.label} has {_format_request_shapes(job)}.", className="shape-note"),
        *(_render_model_metrics(model, len(serving.served) > 1) for model in serving.served),
        render_chart("requests", content=timeline),
        render_grid(job, "requests", "Requests"),
        render_grid(job, "arguments", "Argument table", "A dynamic model has none."),
        _render_table_card(
            ("Load stage", "Time", "What it does"),
            [(phase.name, format_duration(phase.duration_us), phase.text) for phase in first_model.model.load_phases],
        ),
        _render_table_card(
            ("Variable", "Tensor", "First values, after the last run"),
            [
                (name, f"{get_dtype_name(value.dtype)} {format_shape(value.shape)}", format_tensor_preview(value))
                for name, value in first_model.variables.items()
            ],
        ),
    ]


def _format_request_shapes(job: Job) -> str:
    feeds = job.feeds or generate_inputs(job.compilation.history["prepare"].graph)
    return format_shapes(get_figure_shapes(job.compilation, feeds))


def _render_table_card(headings: tuple[str, ...], rows: list[tuple[str, str, Content]]) -> Content:
    return html.Div(render_plain_table(headings, rows), className="card") if rows else None


def _render_model_metrics(served: ServedModel, is_named: bool) -> Content:
    load_phases = served.model.load_phases
    refreshes = [request.refresh for request in served.requests[1:] if request.refresh]
    patched_slot_count = sum(len(refresh.patched) for refresh in refreshes)
    return render_metric_cards(
        (
            f"Throughput of {served.label}" if is_named else "Throughput",
            f"{served.requests_per_second:,.0f} / s",
            format_count(len(served.requests), "request"),
        ),
        (
            "Median latency",
            format_duration(served.compute_latency_us(50)),
            f"99% within {format_duration(served.compute_latency_us(99))}",
        ),
        (
            "Loading",
            format_duration(sum(phase.duration_us for phase in load_phases)),
            f"{format_bytes(sum(phase.size_bytes for phase in load_phases))} copied",
        ),
        ("Slots patched", f"{patched_slot_count:,}", "after the first run"),
    )
