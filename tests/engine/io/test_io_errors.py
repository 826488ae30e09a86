"""I/O errors: a full disk, and files that are modified while open."""

import errno
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import engine
from engine.errors import StagescopeError
from tests.support.cann_files import EXPECTED, get_cann_path
from tests.support.models import compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.paths import ROOT
from workbench.jobs.job_store import JobStore
from workbench.server.app import create_app

INPUTS = {"x": generate_normal(2, 64)}
WRITING_COMMANDS = [
    "compile residual_cnn --output out.stagescope",
    "compile branchy_net --stream_graph out.dot",
    "run branchy_net --outputs out.npz",
    "run branchy_net --profile out.json",
    "run branchy_net --profile out.csv",
    "run branchy_net --dump dumps",
    "run branchy_net --dump dumps --dump_format cann",
    "execute branchy_net --profile out.json",
]


def build_matmul_model(seed, width=64):
    return parse_model(
        f"g (float[2,64] x) => (float[2,{width}] y) {{ y = MatMul(x, w) }}", w=generate_normal(64, width, seed=seed)
    )


def run_in_subprocess(arguments, directory, prelude="", **kwargs):
    script = f"import sys; from workbench.cli.main import main; {prelude}sys.exit(main())"
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r}); {script}"
    return subprocess.run(
        [sys.executable, "-Bc", script, *arguments], cwd=directory, stderr=subprocess.PIPE, text=True, **kwargs
    )


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_failed_write_preserves_existing_files(command, tmp_path):
    pytest.importorskip("resource")
    original_contents = {tmp_path / argument: "old" for argument in command.split() if argument.startswith("out.")}
    for path, text in original_contents.items():
        path.write_text(text)
    result = run_in_subprocess(
        command.split(), tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)); "
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("stagescope: Cannot write ")
    assert {
        path: path.read_text() for path in tmp_path.rglob("*") if path.suffix and path.name != "index.csv"
    } == original_contents


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_stdout_on_full_disk_reports_error(tmp_path):
    with Path("/dev/full").open("w") as full_device:
        result = run_in_subprocess(["compile", "residual_cnn"], tmp_path, stdout=full_device)
    assert (result.returncode, result.stderr.count("\n"), "No space left" in result.stderr) == (2, 1, True)


class FullDiskFile(io.BytesIO):
    def write(self, _):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_server_reports_full_disk(tmp_path, monkeypatch):
    client = create_app(JobStore(), tmp_path).test_client()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDiskFile())

    def copy_partially(_source, destination, _length):
        destination.write(b"half")
        FullDiskFile().write(b"")

    monkeypatch.setattr(shutil, "copyfileobj", copy_partially)
    responses = client.get("/api/compilation.stagescope?model=residual_cnn"), client.put("/api/upload?name=m.onnx")
    assert [(response.status_code, "No space left" in response.json["error"]) for response in responses] == [
        (422, True)
    ] * 2
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("width", [64, 1])
@pytest.mark.parametrize("suffix", ["onnx", "stagescope"])
def test_overwritten_model_file_is_detected(suffix, width, tmp_path):
    for name, model in (("old", build_matmul_model(0)), ("new", build_matmul_model(1, width))):
        engine.compile(save_model(model, tmp_path / f"{name}.onnx"), output=tmp_path / name)
    compilation = engine.compile(tmp_path / f"old.{suffix}")
    model = compilation.load()
    shutil.copyfile(tmp_path / f"new.{suffix}", tmp_path / f"old.{suffix}")
    assert compute_max_error(model.run(INPUTS), run_onnxruntime(build_matmul_model(0), INPUTS)) < 0.003
    for operation in (compilation.load, lambda: compilation.save(tmp_path / "again")):
        with pytest.raises(StagescopeError, match=f"old.{suffix} has changed since it was opened"):
            operation()


def test_compilation_can_overwrite_its_source_file(tmp_path):
    engine.compile(build_matmul_model(0), output=tmp_path / "m")
    compilation = engine.compile(tmp_path / "m.stagescope", soc_version="Ascend910B4", output=tmp_path / "m")
    assert compute_max_error(compilation.load().run(INPUTS), run_onnxruntime(build_matmul_model(0), INPUTS)) < 0.003


def test_om_truncated_while_open_is_detected(tmp_path):
    om_name = min((name for name in EXPECTED if name.endswith(".om")), default="")
    path = Path(shutil.copyfile(get_cann_path(om_name), tmp_path / "m.om"))
    graph = engine.cann.open_files(path).finish().graph
    path.write_bytes(b"")
    with pytest.raises(StagescopeError, match="has changed since it was opened"):
        next(node.weight for node in graph.iter_all_nodes() if node.weight and not node.weight.missing_file).load()
