"""Time stagescope, Netron and Model Explorer from the command to the first drawn graph, in Chromium.

    python -m benchmarks.viewers PEERS MODEL.onnx ...

PEERS is the `bin` directory of an environment with netron, ai-edge-model-explorer and model-explorer-onnx.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.launch import (
    build_model_explorer_launch,
    build_netron_launch,
    build_stagescope_launch,
    measure_first_graph_seconds,
)
from benchmarks.markdown import print_header, print_row

ROUND_COUNT = 5


def main() -> None:
    peer_directory = Path(sys.argv[1])
    viewers = [
        build_stagescope_launch,
        partial(build_netron_launch, peer_directory),
        partial(build_model_explorer_launch, peer_directory),
    ]
    print_header("s", "stagescope", "Netron", "Model Explorer", "faster peer ÷ stagescope")
    for argument in sys.argv[2:]:
        model_path = Path(argument).resolve()
        rounds = [[measure_first_graph_seconds(viewer, model_path) for viewer in viewers] for _ in range(ROUND_COUNT)]
        median_seconds = [statistics.median(column) for column in zip(*rounds, strict=True)]
        speedup = min(median_seconds[1:]) / median_seconds[0]
        print_row(model_path.stem, *(f"{value:.2f}" for value in (*median_seconds, speedup)))


if __name__ == "__main__":
    main()
