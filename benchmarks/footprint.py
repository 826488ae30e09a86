"""Measure the peak memory of `view` and `run`, and the server's memory over 100 opened models. Linux only.

python -m benchmarks.footprint MODEL.onnx ...
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from benchmarks.markdown import print_header, print_row
from benchmarks.model_inputs import get_inputs_path

MODEL_COUNTS = (20, 60, 100)
_RUN_SCRIPT = "from workbench.cli.main import program; program(); print(open('/proc/self/status').read())"


def parse_memory_mib(process_status: str, field: str) -> float:
    """Return `field` of `process_status`, the text of /proc/PID/status."""
    return int(re.search(rf"{field}:\s+(\d+)", process_status)[1]) / 1024


@contextmanager
def start_server() -> Iterator[Callable[[Path], str]]:
    """Yield a function that requests every stage of a model, and returns the server's /proc/PID/status."""
    command = [Path(sys.executable).with_name("stagescope"), "view", "--port=0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        base_url, token = re.search(r"(http\S+)\?token=(\S+)", process.stdout.readline()).groups()

        def view_model(model_path: Path) -> str:
            query = urlencode({"model": model_path, "token": token})
            urlopen(Request(f"{base_url}api/compile?{query}", method="POST")).read()
            for stage in json.load(urlopen(f"{base_url}api/status?{query}"))["stages"]:
                urlopen(f"{base_url}api/scene?{query}&stage={stage['name']}").read()
            urlopen(f"{base_url}dash/?token={token}").read()
            return Path(f"/proc/{process.pid}/status").read_text()

        try:
            yield view_model
        finally:
            process.terminate()


def measure_peak_memory(model_path: Path) -> None:
    weights_mib = sum(path.stat().st_size for path in model_path.parent.glob(f"{model_path.name}*")) / 2**20
    with start_server() as view_model:
        view_mib = parse_memory_mib(view_model(model_path), "VmHWM")
    command = [sys.executable, "-c", _RUN_SCRIPT, "run", model_path, "--inputs", get_inputs_path(model_path)]
    run_mib = parse_memory_mib(subprocess.check_output(command, text=True), "VmHWM")
    budget_mib = 3 * weights_mib + 500
    print_row(model_path.stem, *(f"{size_mib:,.0f}" for size_mib in (weights_mib, view_mib, run_mib, budget_mib)))


def measure_server_growth(model_path: Path) -> None:
    """Open one model under many file names, and print the resident memory after each of `MODEL_COUNTS`."""
    with start_server() as view_model, tempfile.TemporaryDirectory() as directory:
        copy_path = shutil.copy(model_path, directory)
        link_paths = [Path(directory, f"{index}.onnx") for index in range(max(MODEL_COUNTS))]
        for link_path in link_paths:
            link_path.hardlink_to(copy_path)
        sizes_mib = [parse_memory_mib(view_model(link_path), "VmRSS") for link_path in link_paths]
    for count in MODEL_COUNTS:
        print(f"After {count} models: {sizes_mib[count - 1]:,.0f} MiB")


def main() -> None:
    model_paths = [Path(argument).resolve() for argument in sys.argv[1:]]
    print_header("MiB", "weights", "viewing", "running", "3 × weights + 500")
    for model_path in model_paths:
        measure_peak_memory(model_path)
    measure_server_growth(model_paths[0])


if __name__ == "__main__":
    main()
