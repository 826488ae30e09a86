"""Time BERT compiled once with shape ranges against BERT compiled for each shape, on one thread.

python -m benchmarks.dynamic_speed bert_base.onnx
"""

import statistics
import sys
import time
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import engine
from benchmarks.markdown import print_header, print_row
from benchmarks.model_inputs import Feeds

INPUT_NAMES = ("input_ids", "attention_mask")
SHAPES = [(1, 16), (1, 128), (4, 64)]
ROUND_COUNT = 9


def create_feeds(shape: tuple[int, int]) -> Feeds:
    return dict.fromkeys(INPUT_NAMES, np.ones(shape, np.int64))


def load_model(model_path: str, input_shape: tuple[int | str, ...], warmup_shape: tuple[int, int]) -> Any:
    """Compile and load the model, and run it once."""
    model = engine.compile(model_path, input_shape=dict.fromkeys(INPUT_NAMES, input_shape)).load()
    model.run(create_feeds(warmup_shape))
    return model


def measure_run(model: Any, feeds: Feeds) -> tuple[float, float]:
    """Return `(elapsed_ms, modeled_us)` of one run."""
    start_time = time.perf_counter()
    trace = model.execute(feeds).trace
    return 1000 * (time.perf_counter() - start_time), trace.end_us


def main() -> None:
    model_path = sys.argv[1]
    print_header("batch, sequence", "static, ms", "dynamic, ms", "ratio", "modelled static, µs", "modelled dynamic, µs")
    with threadpool_limits(1):
        dynamic_model = load_model(model_path, ("1~8", "1~512"), warmup_shape=(1, 1))
        for shape in SHAPES:
            static_model = load_model(model_path, shape, warmup_shape=shape)
            feeds = create_feeds(shape)
            rounds = [
                (*measure_run(static_model, feeds), *measure_run(dynamic_model, feeds)) for _ in range(ROUND_COUNT)
            ]
            static_ms, static_us, dynamic_ms, dynamic_us = map(statistics.median, zip(*rounds, strict=True))
            print_row(
                str(shape),
                f"{static_ms:.0f}",
                f"{dynamic_ms:.0f}",
                f"{dynamic_ms / static_ms:.2f}",
                f"{static_us:,.0f}",
                f"{dynamic_us:,.0f}",
            )


if __name__ == "__main__":
    main()
