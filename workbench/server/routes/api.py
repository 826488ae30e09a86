"""The routes that the page's scripts call."""

import os
import secrets
import shutil
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from flask import Response, abort, current_app, request

from engine.errors import InputError
from engine.io.cann.discovery import is_cann_path
from engine.options.atc_command import parse_atc_arguments, require_build_mode, split_atc_command
from engine.options.flags import canonicalize_flags
from engine.options.workload import Workload
from workbench.jobs import operations
from workbench.jobs.job import SOURCE_KEYS
from workbench.server.routes.request_context import (
    create_api_blueprint,
    get_compared_job,
    get_job_store,
    get_last_run,
    get_requested_job,
    get_traced_job,
    get_view_context,
    parse_run_arguments,
)
from workbench.site_map import get_available_pages

blueprint = create_api_blueprint("api")
_POLL_SECONDS = 2  # also how soon a page notices that its file has changed


@blueprint.get("/status")
def get_status() -> dict[str, Any]:
    """Return the job's status. If `seen` is the current revision, wait up to `_POLL_SECONDS` for the next."""
    job = get_requested_job()
    job.record_poll()
    if request.args.get("seen") == f"{job.token}.{job.revision}":
        job.wait_for_revision(job.revision, _POLL_SECONDS)
    seen, count = f"{job.token}.{job.revision}", job.stage_count
    from engine.compiler.passes.prepare.unsupported_ops import build_unsupported_error
    from engine.compiler.pipeline import FINAL_STAGE_INDEX, PIPELINE

    artifact = job.artifact if count else None
    file_info = artifact.file_info if artifact else None
    completed_stages = artifact.history.stages[:count] if artifact else []
    counts = [{"nodes": stage.node_count, "changes": stage.change_count} for stage in completed_stages]
    unsupported_ops = artifact.unsupported_ops if artifact else None
    if artifact:
        stage_labels = [(step.name, step.title) for step in artifact.stage_table.steps]
    elif is_cann_path(job.source["model"]):
        stage_labels = []
    else:
        stage_labels = [(step.name, step.title) for step in PIPELINE[: FINAL_STAGE_INDEX + 1]]
    return {
        "seen": seen,
        "token": job.token,
        "name": job.name,
        "settings": job.artifact.labels if count else [],
        "activity": "Reading" if file_info else "Compiling",
        "pages": get_available_pages(job.artifact) if count else None,
        "parts": [part.label for part in file_info.parts] if file_info else [],
        "unsupported": str(build_unsupported_error(unsupported_ops)) if unsupported_ops else "",
        "compiled": job.is_compiled,
        "error": job.error,
        "is_cancelled": job.is_cancelled,
        "stages": [
            {"name": name, "title": title, **(counts[index] if index < count else {})}
            for index, (name, title) in enumerate(stage_labels)
        ],
        "folded": (artifact.stage_table.indices or {}) if artifact else {},
        "run": {"progress": job.progress, "done": job.run_count, "error": job.run_error},
        "tasks": {name: {"is_running": task.is_running, "error": task.error} for name, task in job.tasks.items()},
        "others": [
            {"query": urlencode(key), "label": get_job_store().format_label(dict(key))}
            for key in list(get_job_store().recent)
            if dict(key) != job.source
        ],
    }


@blueprint.post("/open")
def open_model() -> dict[str, str]:
    params = {**request.args, **{key: _normalize_path(request.args.get(key, "")) for key in ("model", "inputs")}}
    if command := params.pop("atc", "").strip():
        parsed = _parse_atc_source(command, params["model"])
        # The command replaces the options. It cannot name input files, so those of the same model stay.
        is_same_model = parsed["model"] == params["model"]
        params = {key: value for key, value in params.items() if is_same_model and key in SOURCE_KEYS} | parsed
    return get_job_store().open(params).source


def _normalize_path(text: str) -> str:
    """Strip the quotes that a file manager or shell puts around a path, and expand `~/`."""
    path = text.strip().strip("\"'")
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def _parse_atc_source(command: str, form_model_path: str) -> dict[str, str]:
    """A command that was written on another machine can be given its model by upload or by path."""
    flags = parse_atc_arguments(split_atc_command(command))
    require_build_mode(flags.pop("mode", None))
    command_model_path = os.path.expanduser(flags.pop("model", ""))  # noqa: PTH111 (Path's raises on an unknown user)
    use_form_path = not command_model_path or (
        Path(form_model_path).name == Path(command_model_path).name and not os.path.exists(command_model_path)
    )
    return {"model": form_model_path if use_form_path else command_model_path, **canonicalize_flags(flags)}


@blueprint.post("/compile")
def compile_model() -> dict[str, str]:
    """Compile with the request's options, so that a page can validate them before it navigates."""
    get_job_store().get_job(request.args, force_reload=get_requested_job().is_cancelled).wait_until_compiled()
    return {}


@blueprint.post("/run")
def start_run() -> dict[str, str]:
    job, (shapes, tolerance) = get_requested_job(), parse_run_arguments()
    if dump := _normalize_path(request.args.get("device", "")):
        job.start(job.device_task, partial(operations.compare_with_device, path=Path(dump), tolerance=tolerance))
    else:
        job.start(job.run_task, partial(operations.run_model, shapes=shapes, tolerance=tolerance))
    return {}


@blueprint.post("/execute")
def start_serving() -> dict[str, str]:
    fields = request.get_json()
    paths = map(_normalize_path, fields["others"].split(";"))
    others = [path for path in paths if path]
    serve = partial(
        operations.simulate_serving, workload=Workload.parse(fields), others=others, tolerance=parse_run_arguments()[1]
    )
    get_requested_job().start_serving(fields, serve)
    return {}


@blueprint.post("/advice")
def start_advice() -> dict[str, str]:
    job = get_requested_job()
    job.start(job.advice_task, operations.compute_advice)
    return {}


@blueprint.post("/fix")
def start_fix() -> dict[str, str]:
    job = get_requested_job()
    job.start(job.fix_task, partial(operations.find_precision_fix, output_directory=current_app.config["UPLOADS"]))
    return {}


@blueprint.post("/cancel")
def cancel_job() -> dict[str, str]:
    get_requested_job().cancel()
    return {}


@blueprint.put("/upload")
def store_upload() -> dict[str, Any]:
    """Store an upload. Files of one `batch` share a directory, so that a model finds its external weights."""
    from engine.io.output_files import open_atomic
    from engine.io.tensors.input_files import SETTINGS_SUFFIX, SUFFIXES

    name, batch = request.args.get("name", ""), request.args.get("batch") or secrets.token_hex(8)
    if not batch.isalnum() or name in ("", "..") or Path(name).name != name or "\0" in name:
        raise InputError(f"Cannot store an upload named {name!r}.")
    path: Path = current_app.config["UPLOADS"] / batch / name
    with open_atomic(path) as file:
        shutil.copyfileobj(request.stream, file, 1 << 20)
    return {
        "path": str(path),
        "batch": batch,
        "is_input": path.suffix.lower() in (*SUFFIXES, SETTINGS_SUFFIX),
        "is_cann": is_cann_path(path),
        "folder": str(path.parent),
    }


@blueprint.get("/scene")
def get_scene() -> Response:
    subject = get_view_context()
    from workbench.presenters.graph.scene import get_scene_json

    return Response(get_scene_json(subject), mimetype="application/json")


@blueprint.get("/changes")
def get_changes() -> dict[str, Any]:
    subject = get_view_context()
    from workbench.presenters.graph.changes import build_change_list

    return build_change_list(subject)


@blueprint.get("/locate")
def locate_node() -> dict[str, Any]:
    subject = get_view_context()
    from workbench.presenters.graph.search import locate_selection

    return locate_selection(subject)


@blueprint.get("/search")
def search_nodes() -> dict[str, Any]:
    subject = get_view_context()
    from workbench.presenters.graph.search import find_matching_nodes

    return find_matching_nodes(subject, request.args.get("q", ""))


@blueprint.get("/<any(streams, logical, memory, timeline):name>/chart")
def get_chart(name: str) -> dict[str, Any]:
    job = get_traced_job()
    from workbench.presenters.charts import CHART_BUILDERS

    return CHART_BUILDERS[name](job.artifact, job.trace)


@blueprint.get("/<any(real, ge, ge_today, tight):planner>/chart")
def get_planner_chart(planner: str) -> dict[str, Any]:
    """The planners' charts have one scale."""
    job = get_traced_job()
    from workbench.jobs.experiments import get_planner_traces
    from workbench.presenters.charts import build_memory_chart

    plans = get_planner_traces(job)
    return {
        **build_memory_chart(job.artifact, plans.get(planner, job.trace)),
        "height": max(trace.feature_bytes for trace in plans.values()) or 1,
    }


@blueprint.get("/other/chart")
def get_other_chart() -> dict[str, Any]:
    """The timeline of the job that `against` names. Its boxes select the nodes here that they do the work of."""
    job, other = get_traced_job(), get_compared_job()
    from workbench.presenters.charts import build_timeline_chart
    from workbench.presenters.measured_times import map_kernel_ids

    chart, counterpart_ids = build_timeline_chart(other.artifact, other.trace), map_kernel_ids(job, other)
    return {
        **chart,
        "boxes": [{**box, "node": counterpart_ids.get(box["node"], box["node"] and "none")} for box in chart["boxes"]],
    }


@blueprint.get("/<name>/rows")
def get_rows(name: str) -> list[dict[str, Any]]:
    from workbench.presenters.tables import TABLES

    table = TABLES.get(name) or abort(404)
    job = get_requested_job() if not table.needs_trace else get_traced_job()
    job.wait_until_compiled()
    return table.build_rows(job)


@blueprint.get("/layout")
def get_layout() -> dict[str, Any]:
    artifact = get_requested_job().wait_until_compiled()
    from workbench.presenters.graph.view_context import build_final_view_context
    from workbench.presenters.storage_layout import build_layout_view

    subject = build_final_view_context(get_job_store(), request.args)
    node = subject.selected_node
    return build_layout_view(artifact, node and (subject.find_kernel(node) or node), request.args)


@blueprint.get("/reasons/rows")
def get_reason_rows() -> list[dict[str, Any]]:
    job = get_requested_job()
    job.wait_until_compiled()
    from workbench.presenters.tables import build_rule_reason_rows

    return build_rule_reason_rows(job, request.args.get("rule", ""))


@blueprint.get("/against/rows")
def get_compared_rows() -> list[dict[str, Any]]:
    """`against` names the other job."""
    job, other = get_traced_job(), get_compared_job()
    from workbench.presenters.tables import build_time_comparison_rows

    return build_time_comparison_rows(other, job)


@blueprint.get("/errors/chart")
def get_error_curve() -> dict[str, Any]:
    from workbench.presenters.error_curve import build_error_chart

    return build_error_chart(get_last_run())
