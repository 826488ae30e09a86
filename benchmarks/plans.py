"""Measure the memory planners: their sizes on real models, their time on 20,000 tensors, and their chart at 50,000.

python -m benchmarks.plans MODEL_DIRECTORY
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import engine
from benchmarks.charts import count_boxes, measure_zoom_fps, wait_for_chart
from benchmarks.launch import open_stagescope
from benchmarks.markdown import print_header, print_row
from benchmarks.model_inputs import get_shapes, load_feeds
from benchmarks.shapes import SHAPES, build_shaped_model
from engine.compiler.schedule.memory import planners

TENSOR_COUNT = 20_000
BLOCK_COUNT = 50_000
# Without UB fusion, each node's output is a block.
UNFUSED_OPTIONS = {"precision_mode": "must_keep_origin_dtype", "oo_level": "O1", "enable_single_stream": "true"}


def measure_plan_sizes(model_path: Path) -> None:
    ge_compilation = engine.compile(
        model_path, input_shape=get_shapes(load_feeds(model_path)), enable_single_stream=True
    )
    tight_compilation = ge_compilation.variant(memory_planner="tight")
    bound_bytes = ge_compilation.plan.lower_bound_bytes
    ratios = [compilation.plan.sizes["feature"] / bound_bytes for compilation in (ge_compilation, tight_compilation)]
    print_row(model_path.stem, f"{bound_bytes / 2**20:.1f}", *(f"{ratio:.2f}" for ratio in ratios))


def generate_requests(shape: str) -> list[planners.BlockRequest]:
    """Return requests with the lifetimes of the graph `shape`, or "random" ones. Sizes are from 512 B to 4 MiB."""
    rng = np.random.default_rng(0)
    if shape == "random":
        lifetimes = [(first, first + int(rng.exponential(20))) for first in range(TENSOR_COUNT)]
    else:
        buffers = engine.compile(build_shaped_model(shape, TENSOR_COUNT), **UNFUSED_OPTIONS).trace.buffers
        lifetimes = [(buffer.first_position, buffer.last_position) for buffer in buffers]
    return [planners.BlockRequest(512 << int(rng.integers(14)), first, last, 0, last) for first, last in lifetimes]


def measure_planner_times(shape: str) -> None:
    requests = generate_requests(shape)
    start_time = time.perf_counter()
    planners.plan_like_ge(requests)
    ge_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    offsets = planners.plan_tightly(requests)
    tight_seconds = time.perf_counter() - start_time
    ratio = planners.compute_total_bytes(requests, offsets) / planners.find_peak_usage(requests)[0]
    print_row(shape, f"{len(requests):,}", f"{ge_seconds:.2f}", f"{tight_seconds:.2f}", f"{ratio:.2f}")


def measure_chart() -> None:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "large.onnx")
        onnx.save(build_shaped_model("unet", BLOCK_COUNT), model_path)
        with open_stagescope(model_path, UNFUSED_OPTIONS) as (page, _):
            page.keyboard.press("5")
            wait_for_chart(page)
            print(f"The chart of {count_boxes(page):,} blocks zooms at {measure_zoom_fps(page):.0f} frames/s.")


def main() -> None:
    print_header("", "lower bound, MiB", "`ge` ÷ bound", "`tight` ÷ bound")
    for model_path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        measure_plan_sizes(model_path)
    print()
    print_header("lifetimes", "tensors", "`ge`, s", "`tight`, s", "`tight` ÷ bound")
    for shape in (*SHAPES, "random"):
        measure_planner_times(shape)
    print()
    measure_chart()


if __name__ == "__main__":
    main()
