"""The workbench's jobs: failed tasks keep earlier results, and jobs that a client waits for are not evicted."""

import io
import threading
import time
import zipfile

import numpy as np
import pytest

from engine.compiler.compilation import Compilation
from tests.support.models import INFINITE_LOOP_MODEL, parse_model, save_model
from workbench.jobs import job as jobs
from workbench.jobs.job_store import MAX_JOBS, JobStore
from workbench.server.app import create_app

DUMP_FIELDS = {
    "layers": "", "ranges": "", "watchers": "", "left_out": "", "steps": "",
    "mode": "output", "kept": "tensors", "when": "always",
}  # fmt: skip


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def workspace():
    workspace = JobStore()
    yield workspace
    for _, job in list(workspace._jobs.values()):
        job.close()


@pytest.fixture
def client(workspace, tmp_path):
    return create_app(workspace, tmp_path).test_client()


def save_unary_model(path):
    return str(save_model(parse_model("g (float[2,8] x) => (float[2,8] y) { y = Neg(x) }"), path))


def start_dump(client, job, **fields):
    assert client.post("/api/dump", query_string=job.source, json=DUMP_FIELDS | fields).status_code == 200


def run_dump(client, job, **fields):
    start_dump(client, job, **fields)
    wait_until(lambda: not job.progress)


def download_zip(client, job, name):
    with client.get(f"/api/{name}", query_string=job.source) as response:
        archive = zipfile.ZipFile(io.BytesIO(response.data))
    return {member: archive.read(member) for member in archive.namelist()}


@pytest.mark.parametrize("failure", ["layer name", "step count", "cancellation"])
def test_failed_dump_keeps_the_previous_dump_and_leaves_no_directory(failure, client, workspace, tmp_path):
    job = workspace.get_job({"model": "branchy_net"})
    run_dump(client, job, layers="/stem/Conv")
    expected_files = download_zip(client, job, "dump.zip")
    expected_directories = list(tmp_path.iterdir())
    if failure == "cancellation":
        start_dump(client, job, steps="0-999")
        wait_until(lambda: len(list(tmp_path.glob("*/*.npy"))) > len(expected_files))
        job.cancel()
        wait_until(lambda: not job.progress)
    elif failure == "layer name":
        run_dump(client, job, layers="/stem/Cnv")
    else:
        run_dump(client, job, steps="5000")
    assert [name for name, task in job.tasks.items() if task.error] == ["dump"]
    assert download_zip(client, job, "dump.zip") == expected_files
    assert list(tmp_path.iterdir()) == expected_directories

    run_dump(client, job, layers="/stem/Conv")
    assert list(tmp_path.iterdir()) == [job.dump_directory.path] != expected_directories
    job.close()
    assert list(tmp_path.iterdir()) == []


def test_exception_dump_does_not_replace_the_previous_dump(client, workspace, tmp_path_factory, tmp_path):
    directory = tmp_path_factory.mktemp("model")
    model = parse_model("g (int64[2] ids) => (float[2,4] y) { y = Gather(w, ids) }", w=np.ones((8, 4), np.float32))
    np.savez(directory / "x.npz", ids=[1, 2])
    job = workspace.get_job({"model": str(save_model(model, directory / "m.onnx")), "inputs": str(directory / "x.npz")})
    run_dump(client, job)
    expected_files = download_zip(client, job, "dump.zip")
    job.feeds = {"ids": np.array([1, 99])}
    for _ in range(2):
        run_dump(client, job)
        assert "index 99" in job.dump_task.error
        assert download_zip(client, job, "dump.zip") == expected_files
        assert "exception.json" in download_zip(client, job, "exception_dump.zip")
        assert len(list(tmp_path.iterdir())) == 2
    job.close()
    assert list(tmp_path.iterdir()) == []


def test_advice_survives_only_an_equivalent_run(client, workspace):
    job = workspace.get_job({"model": "residual_cnn"})

    def run_task(name, **query):
        client.post(f"/api/{name}", query_string=job.source | query)
        wait_until(lambda: not job.progress)

    run_task("run")
    run_task("advice")
    run_dump(client, job)
    assert job.advice is not None
    run_task("run", tolerance="0.5")
    assert job.advice is None


def test_blocked_requests_prevent_eviction(workspace, tmp_path, monkeypatch):
    release = threading.Event()
    original_iter_stages = Compilation.iter_stages

    def iter_blocked_stages(compilation):
        for stage in original_iter_stages(compilation):
            yield stage
            release.wait()

    monkeypatch.setattr(Compilation, "iter_stages", iter_blocked_stages)
    opened_jobs = []
    threads = []
    for index in range(MAX_JOBS + 3):
        job = workspace.get_job({"model": save_unary_model(tmp_path / f"{index}.onnx")})
        opened_jobs.append(job)
        threads.append(threading.Thread(target=job.wait_until_compiled, daemon=True))
        threads[-1].start()
        wait_until(lambda job=job: job.stage_count and job.is_awaited)
    release.set()
    for thread in threads:
        thread.join()
    assert [job.error for job in opened_jobs] == [""] * len(opened_jobs)
    wait_until(lambda: len(workspace._jobs) == MAX_JOBS)


def test_runs_are_evicted_only_after_polling_stops(client, workspace, tmp_path, monkeypatch):
    running_jobs = []
    monkeypatch.setattr(jobs, "POLL_TIMEOUT_SECONDS", 600)

    def wait_for_cancellation(job, report):
        job.cancel_event.wait()
        report("Cancelled", 0)

    for index in range(MAX_JOBS + 2):
        job = workspace.get_job({"model": save_unary_model(tmp_path / f"{index}.onnx")})
        running_jobs.append(job)
        job.wait_until_compiled()
        job.start(job.run_task, wait_for_cancellation)
        client.get("/api/status", query_string=job.source)
    assert not any(job.cancel_event.is_set() for job in running_jobs)

    monkeypatch.setattr(jobs, "POLL_TIMEOUT_SECONDS", 0)
    for job in running_jobs:
        job.record_poll()
    wait_until(lambda: sum(job.cancel_event.is_set() for job in running_jobs) == 2)
    assert len(workspace._jobs) == MAX_JOBS


def test_idle_jobs_are_evicted_before_a_running_job(client, workspace, tmp_path):
    running_job = workspace.get_job(
        {"model": str(save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "endless.onnx"))}
    )
    client.post("/api/run", query_string=running_job.source)
    for index in range(MAX_JOBS + 1):
        workspace.get_job({"model": save_unary_model(tmp_path / f"{index}.onnx")}).wait_until_compiled()
    assert running_job.progress
    assert not running_job.cancel_event.is_set()
    assert len(workspace._jobs) == MAX_JOBS
