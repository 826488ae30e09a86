"""The command line's contract: its output, its files and its exit status."""

import csv
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np
import onnx
import pytest

import engine
from engine.examples import EXAMPLES
from tests.support.bad_models import write_bad_models
from tests.support.browser_driver import TOKEN, run_server
from tests.support.cli_assertions import assert_refused
from tests.support.models import (
    INFINITE_LOOP_MODEL,
    compute_max_error,
    generate_normal,
    generate_random_model,
    parse_model,
    run_onnxruntime,
    save_model,
)


def test_compile_prints_the_report_of_the_python_api(stagescope):
    report = stagescope("compile", "branchy_net", "--soc_version=Ascend910B4", "--json").json
    assert report == engine.compile("branchy_net", soc_version="Ascend910B4").report()
    assert report["op_types"]["Conv2D"] == 18
    assert report["summary"]["event_num"] == sum(task["kind"] == "event_wait" for task in report["tasks"]) == 4
    end_offsets = [offset + size for task in report["tasks"] for offset, size in task["reads"] + task["writes"]]
    assert max(end_offsets) <= report["summary"]["feature_memory_size"]
    assert "trans_node_merging" in stagescope("compile", "branchy_net").out


def test_run_writes_outputs_dumps_and_a_trace(stagescope, tmp_path):
    feeds = {"input_ids": np.arange(20)[None], "attention_mask": (np.arange(20) < 15).astype(np.int64)[None]}
    np.savez(tmp_path / "x.npz", **feeds)
    files = {"inputs": "x.npz", "outputs": "y.npz", "profile": "trace.json", "dump": "dumps"}
    file_flags = [f"--{flag}={tmp_path / file_name}" for flag, file_name in files.items()]
    result = stagescope("run", "transformer_block", "--json", *file_flags)
    outputs = dict(np.load(tmp_path / "y.npz"))
    error = compute_max_error(outputs, run_onnxruntime(EXAMPLES["transformer_block"].build(), feeds))
    assert (result.status, result.json["overflows"]) == (0, [])
    assert result.json["relative_error"] == pytest.approx(error, rel=0.01)
    slices = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(result.json["modelled_us"])
    rows = list(csv.DictReader((tmp_path / "dumps/index.csv").read_text().splitlines()))
    assert [row["node"] for row in rows] == [event["name"] for event in slices if event["cat"] == "kernel"]
    np.testing.assert_array_equal(np.load(tmp_path / "dumps" / rows[-1]["file"]), outputs["hidden"])


def test_failing_run_exits_with_3_and_writes_outputs(stagescope, tmp_path):
    text = "g (float[8] x) => (float[8] y) { big = Mul(x, k) square = Mul(big, big) y = Sqrt(square) }"
    model = save_model(parse_model(text, k=np.float32(1000)), tmp_path / "m.onnx")
    result = stagescope("run", model, "--json", "--outputs", tmp_path / "y.npz")
    assert (result.status, result.json["overflows"]) == (3, ["square"])
    assert np.load(tmp_path / "y.npz")["y"].max() < 256
    assert stagescope("run", model, "--precision_mode", "must_keep_origin_dtype").status == 0


@pytest.mark.parametrize("command", ["compile", "run"])
def test_invalid_models_are_rejected_with_one_message(stagescope, tmp_path, command):
    for path, expected_messages in write_bad_models(tmp_path).items():
        result = stagescope(command, path, "--json")
        if (command, path.name) == ("compile", "custom.onnx"):
            assert [entry["op"] for entry in result.json["unsupported"]] == ["acme::Frobnicate", "acme::Blend"]
            result.out = ""
        assert_refused(result, *expected_messages)


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_model_file_never_causes_a_traceback(stagescope, tmp_path, seed):
    rng = np.random.default_rng(seed)
    model_bytes = generate_random_model(seed)[0].SerializeToString()
    for _ in range(40):
        mutated_bytes = bytearray(model_bytes)
        mutated_bytes[rng.integers(min(len(model_bytes), 1500))] = rng.integers(256)
        (tmp_path / "m.onnx").write_bytes(mutated_bytes)
        result = stagescope("compile", tmp_path / "m.onnx", "--json")
        assert result.status == 0 or result.err.count("\n") == 1
        (tmp_path / "m.onnx").write_bytes(model_bytes[: rng.integers(2, len(model_bytes))])
        assert_refused(stagescope("compile", tmp_path / "m.onnx"), "truncated")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("compile residual_cnn --soc_versoin=Ascend910B4", "Did you mean --soc_version?"),
        ("view residual_cnn --frobnicate", "Unknown option --frobnicate"),
        ("compile residual_cnn --soc_version Ascend9", "Use Ascend310P3, Ascend310B1,"),
        ("compile residual_cnn --input_shape img:1,3", "the model's inputs are image"),
        ("compile residual_cnn --input_shape image=1,3", "cannot read"),
        ("compile residual_cnn --input_shape image:1,5,64,64", "cannot take inputs"),
        ("compile residual", "the bundled examples are"),
        ("view missing.onnx", "There is no file missing.onnx"),
        ("run residual_cnn --inputs missing.npz", "There is no file missing.npz"),
        ("diff residual_cnn residual_cnn --stage nope", "There is no stage nope"),
        ("compile", "Give one model"),
    ],
)
def test_invalid_usage_is_rejected_with_one_message(stagescope, command_line, expected_message):
    assert_refused(stagescope(*command_line.split()), expected_message)


def test_port_in_use_is_rejected_with_one_message(stagescope):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_refused(stagescope("view", "--no-browser", "--port", listener.getsockname()[1]), "is in use")


def test_run_does_not_overwrite_its_inputs(stagescope, tmp_path):
    np.savez(tmp_path / "x.npz", image=generate_normal(1, 3, 64, 64))
    assert_refused(stagescope("run", "residual_cnn", "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "x.npz"))
    assert_refused(stagescope("run", "residual_cnn", "--dump", tmp_path), "already in use")
    assert list(np.load(tmp_path / "x.npz")) == ["image"]


def test_external_weights_are_read_and_a_missing_file_is_reported(stagescope, tmp_path):
    onnx.save(EXAMPLES["residual_cnn"].build(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert stagescope("run", tmp_path / "m.onnx").status == 0
    (tmp_path / "m.data").unlink()
    assert_refused(stagescope("run", tmp_path / "m.onnx"), "m.data, which is not in the model's directory")


def test_node_names_are_escaped_in_paths_csv_and_terminal(stagescope, tmp_path):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Softmax(x) }")
    model.graph.node[0].name = "=../../up\x1b[2J"
    path = save_model(model, tmp_path / "m.onnx")
    stagescope("run", path, "--dump", tmp_path / "dumps")
    assert "'=../../up" in (tmp_path / "dumps/index.csv").read_text()
    assert {file.parent for file in tmp_path.rglob("*.npy")} == {tmp_path / "dumps"}
    stdout = stagescope("diff", path, path, "--a", "stage=prepare", "--b", "stage=trans_node_insertion").out
    assert "up\\x1b[2J" in stdout and "\x1b" not in stdout


def test_sigint_stops_an_infinite_loop_without_a_traceback(tmp_path):
    script = "import signal, sys; signal.signal(2, signal.default_int_handler); from workbench.cli.main import main; "
    command = [
        sys.executable,
        "-c",
        script + "sys.exit(main())",
        "run",
        save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "m.onnx"),
    ]
    with subprocess.Popen([*command, "--dump", tmp_path / "dumps"], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not any(tmp_path.glob("dumps/00009*")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_server_handles_concurrent_first_requests():
    paths = ["dash/", *(f"api/{name}?model=residual_cnn" for name in ("status", "scene", "changes", "reasons/rows"))]
    headers = {"Authorization": f"Bearer {TOKEN}"}
    for _ in range(3):
        with run_server() as base_url, ThreadPoolExecutor(len(paths)) as pool:
            requests = [Request(f"{base_url}/{path}", headers=headers) for path in paths]
            assert {response.status for response in pool.map(urlopen, requests)} == {200}
