"""Declare the tables of the pages: their columns, and the functions that build their rows."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.analysis.history.task_nodes import find_compute_node
from engine.analysis.performance.op_times import build_time_change_rows, compute_paired_times
from engine.compiler.rule_registry import RULES
from workbench.jobs.job import Job
from workbench.presenters.dump_rows import build_dump_entry_rows, build_run_statistics_rows
from workbench.presenters.error_curve import build_error_rows
from workbench.presenters.plan_rows import build_buffer_rows, build_event_rows, build_stored_tensor_rows
from workbench.presenters.request_rows import build_argument_rows, build_request_rows
from workbench.presenters.rows import Row, get_job_trace
from workbench.presenters.rule_rows import build_rule_preview_rows, iter_fusion_count_rows, iter_rule_event_rows
from workbench.presenters.timing_rows import build_kernel_time_rows, build_type_time_rows


@dataclass(frozen=True)
class Table:
    columns: dict[str, tuple[str, str]]  # field name: (heading, column type in `table.js`)
    build_rows: Callable[[Job], list[Row]]
    needs_trace: bool = True  # whether the job must have a trace before its rows can be built


def build_time_comparison_rows(other: Job, job: Job) -> list[Row]:
    """Return the rows of the "against" table: the time of each op in `other` and in `job`."""
    other_times, times = compute_paired_times(
        (other.artifact, get_job_trace(other)), (job.artifact, get_job_trace(job))
    )
    node_ids = {name: str(find_compute_node(job.artifact, time.node).id) for name, time in times.items() if time.node}
    return [{**row, "node": node_ids.get(row["name"], "")} for row in build_time_change_rows(other_times, times)]


def build_rule_reason_rows(job: Job, rule_name: str) -> list[Row]:
    """Return the rows of the "reasons" table for `rule_name`. Refusals come first, since a user can act on them."""
    artifact = job.artifact
    rule = RULES.get(rule_name)
    if rule and artifact.executable and rule.get_disabling_option(artifact.options):
        return job.get_or_compute(("rule preview", rule_name), lambda: build_rule_preview_rows(job, rule))
    rows = list(iter_rule_event_rows(artifact.history, rule_name))
    if artifact.fusion_statistics:
        rows += iter_fusion_count_rows(artifact.fusion_statistics, rule_name)
    return sorted(rows, key=lambda row: row["outcome"] != "refused")


def _build_last_run_error_rows(job: Job) -> list[Row]:
    return build_error_rows(job.run) if job.run else []


def _build_no_rows(_: Job) -> list[Row]:
    """The rows of a table that also depends on a URL parameter. Its route calls one of the functions above."""
    return []


_ERROR_COLUMNS = {
    "name": ("Node", "name"),
    "type": ("Type", "word"),
    "relative_error": ("Error", "error"),
    "inherited_error": ("Inherited", "error"),
    "added_error": ("Added", "error"),
    "cosine": ("Cosine", "real"),
}
_STATISTICS_COLUMNS = {
    "tensor": ("Tensor", "text"),
    "min": ("Min", "real"),
    "max": ("Max", "real"),
    "mean": ("Mean", "real"),
}

TABLES = {
    "reasons": Table(
        {"outcome": ("Outcome", "outcome"), "reason": ("Reason", "prose"), "stage": ("Stage", "jump")},
        _build_no_rows,
        needs_trace=False,
    ),
    "events": Table(
        {
            "event": ("Event", "count"),
            "sender": ("Recorded after", "name"),
            "from": ("On stream", "count"),
            "receiver": ("Awaited before", "name"),
            "to": ("On stream", "count"),
            "state": ("State", "state"),
            "action": ("Action", "action"),
        },
        build_event_rows,
    ),
    "tensors": Table(
        {
            "name": ("Tensor", "name"),
            "origin": ("Shape", "text"),
            "tensor": ("Stored as", "wide"),
            "padding": ("Padding", "bytes"),
        },
        build_stored_tensor_rows,
        needs_trace=False,
    ),
    "buffers": Table(
        {
            "name": ("Written by", "name"),
            "tensor": ("Tensor", "text"),
            "size": ("Size", "bytes"),
            "offset": ("Offset", "count"),
            "first": ("From kernel", "count"),
            "last": ("To kernel", "count"),
        },
        build_buffer_rows,
    ),
    "dumps": Table(
        {"name": ("Kernel", "name"), **_STATISTICS_COLUMNS, "bad": ("NaN or inf", "count"), "error": ("Error", "real")},
        build_run_statistics_rows,
    ),
    "errors": Table(
        {
            **_ERROR_COLUMNS,
            "max_absolute_error": ("Max abs.", "error"),
            "max_relative_error": ("Max rel.", "error"),
            "non_finite": ("NaN, inf", "count"),
            "overflows": ("Overflows", "count"),
            "remark": ("", "state"),
        },
        _build_last_run_error_rows,
    ),
    "device": Table(
        {
            **_ERROR_COLUMNS,
            "from_emulation": ("Vs. emulator", "error"),
            "non_finite": ("NaN, inf", "count"),
            "remark": ("", "state"),
        },
        _build_last_run_error_rows,
    ),
    "dumped": Table(
        {
            "name": ("Node", "name"),
            "side": ("Operand", "word"),
            "step": ("Step", "count"),
            **_STATISTICS_COLUMNS,
            "non_finite": ("NaN or inf", "count"),
            "source_output": ("Source output", "name"),
        },
        build_dump_entry_rows,
        needs_trace=False,
    ),
    "kernels": Table(
        {
            "name": ("Kernel", "name"),
            "type": ("Type", "text"),
            "start": ("Start", "time"),
            "time": ("Time", "time"),
            "bound": ("Bound by", "word"),
            "runs": ("Runs", "count"),
            "stream": ("Stream", "word"),
        },
        build_kernel_time_rows,
    ),
    "types": Table(
        {"type": ("Type", "text"), "time": ("Time", "time"), "share": ("Share", "share"), "runs": ("Runs", "count")},
        build_type_time_rows,
    ),
    "requests": Table(
        {
            "number": ("Request", "word"),
            "latency_us": ("Latency", "time"),
            "refresh": ("Refreshed", "text"),
            "patched": ("Patched", "count"),
            "relative_error": ("Error", "error"),
        },
        build_request_rows,
        needs_trace=False,
    ),
    "arguments": Table(
        {
            "name": ("Task", "name"),
            "role": ("Slot", "word"),
            "allocation": ("Points into", "text"),
            "address": ("Address", "text"),
            "runs": ("Patched in run", "text"),
        },
        build_argument_rows,
        needs_trace=False,
    ),
    "against": Table(
        {
            "name": ("Op", "name"),
            "before": ("Other kernels", "text"),
            "after": ("Current kernels", "text"),
            "before_us": ("Other", "time"),
            "after_us": ("Current", "time"),
            "change_us": ("Change", "change"),
        },
        _build_no_rows,
    ),
}
