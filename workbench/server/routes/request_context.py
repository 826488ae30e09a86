"""The job, run and tensor that the current request's query names.

The engine is imported inside the routes: the shell is served while a job's thread is still loading it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from flask import Blueprint, current_app, request

from engine.errors import EXPECTED_ERRORS, OptionError, format_error
from engine.options.shapes import parse_static_shapes
from workbench.jobs.job import Job, load_engine
from workbench.jobs.job_store import JobStore
from workbench.jobs.results import Shapes

if TYPE_CHECKING:
    from engine.analysis.verdict import Run
    from workbench.presenters.graph.view_context import GraphViewContext
    from workbench.presenters.tensors import ViewedTensor


def create_api_blueprint(name: str) -> Blueprint:
    blueprint = Blueprint(name, __name__, url_prefix="/api")
    blueprint.before_request(load_engine)
    for kind in EXPECTED_ERRORS:
        blueprint.register_error_handler(kind, lambda error: ({"error": format_error(error)}, 422))
    return blueprint


def get_job_store() -> JobStore:
    job_store: JobStore = current_app.config["WORKSPACE"]
    return job_store


def get_requested_job() -> Job:
    return get_job_store().get_job(request.args)


def get_traced_job(query: Mapping[str, str] | None = None) -> Any:
    """Return the compiled job of `query`, which must have a trace."""
    job = get_job_store().get_job(request.args if query is None else query)
    job.wait_until_compiled()
    if job.trace is None:
        raise OptionError(f"Run {job.name} first: its shapes, memory and time are known only at run time.")
    return job


def get_compared_job() -> Any:
    return get_traced_job(dict(parse_qsl(request.args.get("against", ""))))


def get_last_run() -> Run:
    if (run := get_requested_job().run) is None:
        raise OptionError("Run the model first.")
    return run


def get_view_context() -> GraphViewContext:
    get_requested_job().wait_for_stage(0)
    from workbench.presenters.graph.view_context import GraphViewContext

    return GraphViewContext(get_job_store(), request.args)


def parse_run_arguments() -> tuple[Shapes, float]:
    """Return the requested shapes of seeded inputs, and the tolerance."""
    from engine.analysis.verdict import parse_tolerance

    return parse_static_shapes(request.args.get("shapes", "")), parse_tolerance(request.args.get("tolerance"))


def get_requested_tensor() -> ViewedTensor:
    job = get_requested_job()
    job.wait_for_stage(0)
    from workbench.presenters.tensors import load_selected_tensor, load_tensor_by_key

    if key := request.args.get("tensor"):
        return load_tensor_by_key(job, key)
    return load_selected_tensor(get_view_context())
