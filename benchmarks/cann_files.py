"""Time the opening of CANN's graph dumps: a real directory, against Netron, and a large one generated from it.

    python -m benchmarks.cann_files PEERS DUMPS

PEERS is as for benchmarks.viewers. DUMPS is a directory of ge_proto dumps, some of which also exist as ge_onnx.
"""

import gzip
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.launch import (
    NETRON_GRAPH_SELECTOR,
    Viewer,
    build_netron_launch,
    build_stagescope_launch,
    find_free_port,
    measure_first_graph_seconds,
    open_stagescope,
    open_viewer,
    wait_until_listening,
)

ROUND_COUNT = 5
NODE_COUNT = 5000
FILE_COUNT = 100
_ARE_ALL_STAGES_READ = "document.querySelector('#stage-list .done') && !document.querySelector('#stage-list .pending')"
_OP_START = "\n  op {"
_OP_END = "\n  }"


def measure_stagescope_seconds(dump_directory: Path) -> tuple[float, float]:
    """Return the time to the first graph, and the time until all stages are read."""
    with open_stagescope(dump_directory) as (page, first_seconds):
        start_time = time.perf_counter()
        page.wait_for_function(_ARE_ALL_STAGES_READ, timeout=600_000)
        return first_seconds, first_seconds + time.perf_counter() - start_time


def measure_netron_total_seconds(netron: Viewer, paths: list[Path]) -> float:
    """Return the time to view all `paths` in one tab. Server start-up is timed only for the first path."""
    with ExitStack() as servers:
        ports = [find_free_port() for _ in paths[1:]]
        for path, port in zip(paths[1:], ports, strict=True):
            server = subprocess.Popen(netron(path, port).command, stdout=subprocess.DEVNULL)
            servers.callback(server.terminate)
            wait_until_listening(server, port)
        with open_viewer(netron, paths[0]) as (page, first_seconds):
            start_time = time.perf_counter()
            for port in ports:
                page.goto(f"http://127.0.0.1:{port}/")
                page.wait_for_selector(NETRON_GRAPH_SELECTOR, state="attached")
            return first_seconds + time.perf_counter() - start_time


def replicate_graph(dump_text: str) -> str:
    """Return `dump_text` with its ops repeated up to `NODE_COUNT`. Each copy has distinct names and sizes."""
    start = dump_text.index(_OP_START)
    end = dump_text.index(_OP_END, dump_text.rindex(_OP_START)) + len(_OP_END)
    ops_text = dump_text[start:end]
    copies = []
    for index in range(math.ceil(NODE_COUNT / ops_text.count(_OP_START))):
        renamed = re.sub(r'(?m)^(    (?:name|input|src_name|dst_name): ")(?=[^"])', rf"\g<1>net{index}/", ops_text)
        copies.append(renamed.replace("dim: 512", f"dim: {512 + index}"))
    return dump_text[:start] + "".join(copies) + dump_text[end:]


def extract_onnx_dumps(dump_directory: Path, output_directory: Path) -> list[Path]:
    """Copy the ge_onnx dumps to `output_directory`, decompressed, and return their paths."""
    output_paths = []
    for path in sorted(dump_directory.glob("ge_onnx_*")):
        content = path.read_bytes()
        output_path = output_directory / path.name.removesuffix(".gz")
        output_path.write_bytes(gzip.decompress(content) if path.suffix == ".gz" else content)
        output_paths.append(output_path)
    return output_paths


def compare_with_netron(netron: Viewer, dump_directory: Path, temporary_directory: Path) -> None:
    onnx_paths = extract_onnx_dumps(dump_directory, temporary_directory)
    rounds = [
        (
            *measure_stagescope_seconds(dump_directory),
            measure_first_graph_seconds(netron, onnx_paths[0]),
            measure_netron_total_seconds(netron, onnx_paths),
        )
        for _ in range(ROUND_COUNT)
    ]
    first_seconds, total_seconds, netron_first_seconds, netron_total_seconds = (
        statistics.median(column) for column in zip(*rounds, strict=True)
    )
    print(f"stagescope: {first_seconds:.2f} s to the first graph, {total_seconds:.2f} s for all stages.")
    print(
        f"Netron: {netron_first_seconds:.2f} s for one file, {netron_total_seconds:.2f} s for {len(onnx_paths)}: "
        f"{netron_total_seconds / total_seconds:.1f} times stagescope's."
    )


def measure_large_directory(dump_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    texts = [replicate_graph(path.read_text()) for path in sorted(dump_directory.glob("ge_proto_*.txt"))]
    for index in range(FILE_COUNT):
        path = output_directory / f"ge_proto_{index:08}_graph_0_Stage{index}.txt"
        path.write_text(texts[index * len(texts) // FILE_COUNT])
    first_seconds = statistics.median(
        measure_first_graph_seconds(build_stagescope_launch, output_directory) for _ in range(ROUND_COUNT)
    )
    _, total_seconds = measure_stagescope_seconds(output_directory)
    print(f"{FILE_COUNT} dumps of {NODE_COUNT:,} nodes: first in {first_seconds:.2f} s, all in {total_seconds:.0f} s.")


def main() -> None:
    netron = partial(build_netron_launch, Path(sys.argv[1]))
    dump_directory = Path(sys.argv[2]).resolve()
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_with_netron(netron, dump_directory, Path(temporary_directory))
        measure_large_directory(dump_directory, Path(temporary_directory, "large"))


if __name__ == "__main__":
    main()
