"""The routes that download files."""

import io
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from flask import Response, current_app, request, send_file

from engine.errors import OptionError
from workbench.server.routes.request_context import (
    create_api_blueprint,
    get_last_run,
    get_requested_job,
    get_requested_tensor,
    get_traced_job,
    get_view_context,
)

blueprint = create_api_blueprint("downloads")


@blueprint.get("/graph.dot")
def download_dot() -> Response:
    subject = get_view_context()
    from workbench.presenters.graph.dot import build_dot_source

    return _send_attachment(build_dot_source(subject).encode(), f"{subject.comparison.after.name}.dot")


@blueprint.get("/streams.dot")
def download_stream_graph() -> Response:
    return _send_attachment(
        get_requested_job().wait_until_compiled().require_executable().stream_graph().encode(), "streams.dot"
    )


@blueprint.get("/summary.json")
def download_summary() -> Response:
    return _send_attachment(
        json.dumps(get_requested_job().wait_until_compiled().summary(), indent=2).encode(), "summary.json"
    )


@blueprint.get("/fusion_result.json")
def download_fusion_counts() -> Response:
    history = get_requested_job().wait_until_compiled().history
    from engine.io.cann.fusion_result import format_fusion_result

    return send_file(
        io.BytesIO(format_fusion_result(history).encode()), as_attachment=True, download_name="fusion_result.json"
    )


@blueprint.get("/compilation.stagescope")
def download_saved_compilation() -> Response:
    compilation = get_requested_job().wait_until_compiled().require_executable()
    from engine.io.saved_compilation import pack_saved_compilation

    pack_saved_compilation(file := _open_temporary_file(), compilation.build_saved_record())
    file.seek(0)
    return _send_attachment(file, "stagescope")


@blueprint.get("/experiment.zip")
def download_experiment() -> Response:
    compilation = get_requested_job().wait_until_compiled().require_executable()
    from engine.analysis.performance.experiment import export_atc_files

    return _send_attachment(_zip_files(export_atc_files(compilation)), "experiment.zip")


@blueprint.get("/culprit.zip")
def download_culprit() -> Response:
    from engine.analysis.accuracy.culprit_export import export_culprit

    return _send_attachment(_zip_files(export_culprit(get_last_run())), "culprit.zip")


@blueprint.get("/keep_dtype.cfg")
def download_keep_dtype() -> Response:
    """Download the fix that was found for the last run, or else the file that the model is compiled with."""
    job = get_requested_job()
    if (result := job.fix_task.result) and result.verified_fix:
        text = result.verified_fix.text
    elif not (text := job.wait_until_compiled().options.files.get("keep_dtype", "")):
        raise OptionError("There is no keep_dtype file. Find a fix first.")
    return _send_attachment(text.encode(), "keep_dtype.cfg")


def _zip_files(files: Mapping[str, str | bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


@blueprint.get("/trace.json")
def download_trace() -> Response:
    job = get_traced_job()
    from engine.io.trace_export import format_trace_json

    return _send_attachment(format_trace_json(job.trace.slots, job.artifact.options.soc_version).encode(), "trace.json")


@blueprint.get("/requests.json")
def download_requests_trace() -> Response:
    if (serving := get_requested_job().serving) is None:
        raise OptionError("Execute the model first.")
    from engine.io.trace_export import format_processes_json

    return _send_attachment(
        format_processes_json({served.label: served.trace for served in serving.served}).encode(), "requests.json"
    )


@blueprint.get("/op_summary.csv")
def download_kernel_summary() -> Response:
    job = get_traced_job()
    from engine.io.trace_export import format_op_summary

    return _send_attachment(
        format_op_summary(job.trace.slots, job.name, job.artifact.options.chip).encode(), "op_summary.csv"
    )


@blueprint.get("/outputs.npz")
def download_outputs() -> Response:
    from engine.io.tensors.files import pack_npz

    pack_npz(file := io.BytesIO(), get_last_run().outputs)
    return _send_attachment(file.getvalue(), "outputs.npz")


@blueprint.get("/tensor.npy")
def download_tensor() -> Response:
    tensor = get_requested_tensor()
    from engine.io.tensors.files import sanitize_file_name, write_npy

    write_npy(file := io.BytesIO(), tensor.get_value_in_format(request.args))
    return _send_attachment(file.getvalue(), f"{sanitize_file_name(tensor.name)}.npy")


@blueprint.get("/dump.zip")
def download_dump() -> Response:
    if not (directory := get_requested_job().dump_directory):
        raise OptionError("There is no dump. Press Run and dump first.")
    return _send_attachment(_zip_directory(directory.path), "dump.zip")


@blueprint.get("/exception_dump.zip")
def download_exception_dump() -> Response:
    if not (directory := get_requested_job().exception_dump):
        raise OptionError("There is no exception dump: no kernel has failed since the last successful dump.")
    return _send_attachment(_zip_directory(directory.path), "exception_dump.zip")


def _zip_directory(directory: Path) -> IO[bytes]:
    with zipfile.ZipFile(file := _open_temporary_file(), "w") as archive:
        for path in sorted(directory.glob("*")):
            archive.write(path, path.name)
    file.seek(0)
    return file


def _open_temporary_file() -> IO[bytes]:
    """Open a file in the server's private directory. The response that sends it closes it."""
    return tempfile.TemporaryFile(dir=current_app.config["UPLOADS"])


def _send_attachment(content: bytes | IO[bytes], suffix: str) -> Response:
    from engine.io.tensors.files import sanitize_file_name

    name = f"{sanitize_file_name(Path(get_requested_job().name).stem)}.{suffix}"
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    return send_file(file, "application/octet-stream", as_attachment=True, download_name=name)
