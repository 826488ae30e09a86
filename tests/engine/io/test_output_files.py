"""Writing preserves links, special files and permissions."""

import io
import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from engine.errors import InputError
from engine.io.output_files import create_temporary_directory, open_atomic, write_file
from engine.io.tensors.files import write_npz
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs FIFOs and file modes")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def set_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.mark.parametrize("has_target", [True, False])
def test_symlink_is_followed(has_target, tmp_path):
    link = tmp_path / "link"
    target = tmp_path / "target"
    link.symlink_to("target")
    if has_target:
        target.write_text("old")
    write_file(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
def test_mode_is_preserved_and_partial_file_is_private(mode, tmp_path):
    path = tmp_path / "out"
    write_file(path, "old")
    assert get_mode(path) == 0o644
    path.chmod(mode)
    os.utime(path, (0, 0))
    with open_atomic(path) as file:
        file.write(b"new")
        assert [get_mode(partial) for partial in tmp_path.glob(".*")] == [0o600]
        assert path.read_text() == "old"
    assert (get_mode(path), path.read_text(), list(tmp_path.iterdir())) == (mode, "new", [path])
    assert path.stat().st_mtime > 0


def test_read_only_file_is_not_replaced(tmp_path):
    if os.geteuid() == 0:
        pytest.skip("root can write any file")
    path = tmp_path / "out"
    write_file(path, "old")
    path.chmod(0o444)
    with pytest.raises(InputError, match="Permission denied"):
        write_file(path, "new")
    assert path.read_text() == "old"


def test_concurrent_writers_of_a_long_name_do_not_interleave(tmp_path):
    path = tmp_path / ("n" * 255)
    with open_atomic(path) as first, open_atomic(path) as second:
        first.write(b"first")
        second.write(b"second")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])


def test_fifo_receives_an_archive(tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    expected = np.arange(100_000)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(path.read_bytes)
        write_npz(path, {"y": expected})
    np.testing.assert_array_equal(np.load(io.BytesIO(received.result()))["y"], expected)
    assert path.is_fifo()


def test_descriptor_in_append_mode_keeps_its_content(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"old")
    with path.open("ab") as log:
        write_npz(Path(f"/dev/fd/{log.fileno()}"), {"y": np.arange(3)})
    content = path.read_bytes()
    assert (content[:3], np.load(io.BytesIO(content[3:]))["y"].tolist()) == (b"old", [0, 1, 2])


def test_command_writes_to_standard_output_and_the_null_device(tmp_path):
    # Through links, so that a regression replaces a link and not the device.
    (tmp_path / "null").symlink_to(os.devnull)
    (tmp_path / "stdout").symlink_to("/dev/stdout")
    command = [sys.executable, "-c", "from workbench.cli.main import program; exit(program())", "run", "branchy_net"]
    command += ["--outputs", tmp_path / "null", "--profile", tmp_path / "stdout"]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, stdout=log, check=True, cwd=ROOT)
    text = (tmp_path / "log").read_text()
    trace, end = json.JSONDecoder().raw_decode(text)
    assert trace["traceEvents"]
    assert "Modelled time" in text[end:]
    assert (tmp_path / "null").is_char_device()


@pytest.mark.parametrize("dump_format", ["npy", "cann"])
def test_new_dump_directory_is_private(dump_format, stagescope, tmp_path):
    assert stagescope("run", "branchy_net", "--dump", tmp_path / "dump", "--dump_format", dump_format).status == 0
    assert get_mode(tmp_path / "dump") == 0o700


def test_late_writer_does_not_recreate_a_temporary_directory():
    with create_temporary_directory() as directory:
        write_file(directory / "dump/first", "data")
        assert get_mode(directory) == 0o700
    with pytest.raises(InputError, match="Cannot write"):
        write_file(directory / "dump/second", "data")
    assert not directory.exists()
