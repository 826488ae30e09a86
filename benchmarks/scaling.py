"""Time compilation at two graph sizes, to check that it scales linearly.

python -m benchmarks.scaling
"""

import time

import engine
from benchmarks.markdown import print_header, print_row
from benchmarks.shapes import SHAPES, build_shaped_model

NODE_COUNTS = (5_000, 50_000)


def measure_compile_seconds(shape: str, node_count: int) -> float:
    model = build_shaped_model(shape, node_count)
    start_time = time.perf_counter()
    engine.compile(model)
    return time.perf_counter() - start_time


def main() -> None:
    print_header("s", *(f"{node_count:,} nodes" for node_count in NODE_COUNTS), "ratio")
    for shape in SHAPES:
        small_seconds, large_seconds = (measure_compile_seconds(shape, node_count) for node_count in NODE_COUNTS)
        print_row(shape, f"{small_seconds:.1f}", f"{large_seconds:.1f}", f"{large_seconds / small_seconds:.1f}")


if __name__ == "__main__":
    main()
