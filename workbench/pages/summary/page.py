"""The Summary page: the fields of GE's CompiledGraphSummary and StreamAllocationSummary."""

from collections.abc import Mapping, Sequence
from typing import Any

from dash import html

from engine.compiler.schedule.memory.sizes import format_bytes
from engine.errors import format_list
from workbench.jobs.job import Job
from workbench.pages.components import (
    Content,
    PageContext,
    build_shape_note,
    render_download_link,
    render_heading,
    render_plan_problems,
)
from workbench.pages.summary.cann_graph import render_cann_summary
from workbench.pages.summary.fields import MAX_ROWS, format_summary_value, render_summary_card

_FIELD_LABELS_BY_CARD = {
    "Memory": {
        "const_memory_size": "Embedded weights",
        "variable_memory_size": "External weights",
        "feature_memory_size": "Feature memory",
        "refreshable_feature_memory_size": "Refreshable feature memory",
        "fixed_feature_memory_size": "Fixed feature memory",
        "all_feature_memory_type_size": "Fixed memory by type",
        "feature_memory_base_refreshable": "Base address can change between runs",
        "feature_memory_lower_bound": "Lower bound for any plan",
        "io_memory_size": "The caller's inputs and outputs",
    },
    "Execution": {
        "is_static": "Shapes are static",
        "stream_num": "Streams",
        "event_num": "Events",
        "notify_num": "Notifies",
        "label_num": "Labels",
        "kernel_num": "Kernels",
        "output_shapes": "Output shapes",
        "output_dtypes": "Output dtypes",
        "io_indexes_with_same_addr": "Inputs that are also outputs",
    },
}
_STREAM_FIELD_HEADINGS = {
    "is_assigned_by_stream_pass": "By a stream pass",
    "attached_stream_ids": "Attached",
    "physical_stream_num": "Physical",
    "hccl_followed_stream_num": "HCCL",
}


def render_page(context: PageContext) -> Content:
    job = context.job
    if job.artifact.file_info:
        return render_cann_summary(job)
    summary = job.artifact.summary()
    field_cards = [_render_field_card(job, summary, title, labels) for title, labels in _FIELD_LABELS_BY_CARD.items()]
    stream_allocations = list(summary["stream_allocation_summary"].items())[:MAX_ROWS]
    return [
        render_heading(
            "Summary",
            "The values that GE's GetCompiledGraphSummary would return for this model.",
            render_download_link("JSON", "summary.json", job.source),
            render_download_link("Stream graph as DOT", "streams.dot", job.source),
        ),
        build_shape_note(job),
        render_plan_problems(job),
        html.Div(field_cards, className="halves fields"),
        *(_render_stream_card(graph_name, streams) for graph_name, streams in stream_allocations),
        _render_weight_card(summary["external_weight_paths"]),
    ]


def _render_field_card(job: Job, summary: Mapping[str, Any], title: str, labels: Mapping[str, str]) -> Content:
    rows = [([label, html.Code(key)], _format_field(job, key, summary[key])) for key, label in labels.items()]
    return render_summary_card(title, ("", ""), rows)


def _format_field(job: Job, key: str, value: object) -> str:
    if value is not None:
        return format_summary_value(key, value)
    if key == "feature_memory_size" and job.run:
        return f"{format_summary_value(key, job.run.trace.feature_bytes)} in the last run"
    return "not planned: the model is dynamic"


def _render_stream_card(graph_name: str, streams: Sequence[Mapping[str, Any]]) -> Content:
    headings = ("Logical stream", "User label", *_STREAM_FIELD_HEADINGS.values(), "Kernels")
    rows = [
        [
            str(stream["logical_stream_id"]),
            stream["usr_stream_label"] or "none",
            *(format_summary_value(key, stream[key]) for key in _STREAM_FIELD_HEADINGS),
            f"{len(stream['all_nodes']):,}: {format_list(stream['all_nodes'], 3)}",
        ]
        for stream in streams
    ]
    return render_summary_card(f"Streams of {graph_name}", headings, rows)


def _render_weight_card(weights: Sequence[Mapping[str, Any]]) -> Content:
    if not weights:
        return None
    rows = [
        (weight["path"], format_bytes(weight["size"]), f"{weight['offset']:,}", weight["id"][:16]) for weight in weights
    ]
    return render_summary_card("External weights", ("File", "Size", "Offset", "SHA-256"), rows)
