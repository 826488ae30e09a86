"""The routes of the Dumps and Debug pages, and of their tensor viewer."""

from functools import partial
from typing import Any

from flask import current_app, request

from engine.errors import OptionError
from workbench.jobs import operations
from workbench.server.routes.request_context import (
    create_api_blueprint,
    get_requested_job,
    get_requested_tensor,
    parse_run_arguments,
)

blueprint = create_api_blueprint("debugging")
_MEMORY_VIEW_BYTES = 128


@blueprint.post("/dump")
def start_dump() -> dict[str, str]:
    """Start a dump from the form's fields, or from an acl.json body if the X-File header is set."""
    from engine.io.cann.acl_json import parse_dump_settings
    from workbench.presenters.dump_form import build_acl_json

    name = request.headers.get("X-File")
    settings = parse_dump_settings(
        request.data if name else build_acl_json(request.get_json()), "acl.json" if name else "The form"
    )
    shapes, tolerance = parse_run_arguments()
    dump = partial(
        operations.dump_tensors,
        settings=settings,
        parent=current_app.config["UPLOADS"],
        shapes=shapes,
        tolerance=tolerance,
    )
    get_requested_job().start_dump(settings, dump)
    return {}


@blueprint.get("/tensor")
def get_tensor() -> dict[str, Any]:
    tensor_view = get_requested_tensor()
    from workbench.presenters.tensors import build_tensor_view

    return build_tensor_view(tensor_view, request.args)


@blueprint.post("/debug")
def control_debugger() -> dict[str, Any]:
    """Apply the request's `action`, if any, and return the debugger's state."""
    job = get_requested_job()
    compilation = job.wait_until_compiled().require_executable()
    body = request.get_json()
    from engine.debugger import Debugger
    from workbench.presenters.debug_state import build_debug_state
    from workbench.presenters.dump_form import parse_name_list

    action = body.get("action")
    if action == "restart" and job.debugger:
        job.debugger.close()  # ends a run that is under way, which holds the lock
    with job.track_waiter(), job.debugger_lock:
        if action and not job.debugger:
            job.debugger = Debugger(compilation, job.run.feeds if job.run else job.feeds, parse_run_arguments()[0])
        if debugger := job.debugger:
            handlers = {
                "continue": lambda: debugger.resume(
                    parse_name_list(body["nodes"]), body["overflow"], body["address"].strip()
                ),
                "step": debugger.step,
                "back": lambda: debugger.go_to(debugger.count - bool(debugger.stop and not debugger.stop.has_failed)),
                "restart": debugger.restart,
            }
            handlers.get(action, lambda: None)()
        return build_debug_state(job.artifact, debugger)


@blueprint.get("/bytes")
def get_memory_bytes() -> dict[str, Any]:
    job = get_requested_job()
    debugger = job.debugger
    if not debugger:
        raise OptionError("Take a step first.")
    from workbench.presenters.debug_state import build_hex_dump

    with job.debugger_lock:
        return build_hex_dump(debugger, request.args.get("address", ""), _MEMORY_VIEW_BYTES)
