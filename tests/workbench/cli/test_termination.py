"""SIGTERM and SIGHUP leave no partial or temporary files."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# Stops in the middle of the archive, and sends a second signal during the cleanup.
BLOCK_WHILE_WRITING = """
def block(*_):
    try:
        print("writing", flush=True)
        for _ in range(6000):  # a signal that arrives just before one long sleep would not interrupt it
            time.sleep(0.01)
    finally:
        signal.raise_signal(signal.SIGHUP)
        print("cleaned up", flush=True)
import engine.io.tensors.files
engine.io.tensors.files.write_npy = block
"""


@contextmanager
def start_command(*arguments, setup="", **environment):
    script = (
        "import signal, sys, time; from workbench.cli.main import program; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    )
    command = [sys.executable, "-c", f"{script}\n{setup}\nsys.exit(program())", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT}
    with subprocess.Popen(command, text=True, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("signal_name", "expected_status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_command_removes_its_partial_file(signal_name, expected_status, tmp_path):
    path = tmp_path / "y.npz"
    path.write_text("old")
    with start_command("run", "branchy_net", "--outputs", path, setup=BLOCK_WHILE_WRITING) as process:
        assert process.stdout.readline() == "writing\n"
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        process.send_signal(signal.Signals[signal_name])
        assert (*process.communicate(timeout=30), process.returncode) == ("cleaned up\n", "", expected_status)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(("signal_name", "expected_status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_server_removes_an_upload_in_progress(signal_name, expected_status, tmp_path):
    with start_command("view", "--port=0", "--no-browser", TMPDIR=str(tmp_path)) as process:
        url = urlsplit(re.search(r"http\S+", process.stdout.readline())[0])
        connection = HTTPConnection(url.netloc)
        connection.request("PUT", f"/api/upload?name=m.onnx&{url.query}", b"half", {"Content-Length": "100"})
        wait_until(lambda: any(tmp_path.rglob(".*.partial")))
        assert not any(directory.stat().st_mode & 0o077 for directory in tmp_path.iterdir())
        process.send_signal(signal.Signals[signal_name])
        assert process.wait(30) == expected_status
        connection.close()
    assert list(tmp_path.iterdir()) == []


def test_server_under_nohup_ignores_sighup():
    with start_command(
        "view", "--port=0", "--no-browser", setup="signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    ) as process:
        url = re.search(r"http\S+", process.stdout.readline())[0]
        process.send_signal(signal.SIGHUP)
        assert urlopen(url).status == 200
        process.terminate()
        assert process.wait(30) == 143
