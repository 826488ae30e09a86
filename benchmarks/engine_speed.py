"""Time compilation and one inference against onnxscript, onnxruntime and onnx.reference, all on one thread.

python -m benchmarks.engine_speed MODEL.onnx ...

Each model needs its MODEL.inputs.npz in the same directory. onnx.reference cannot run minilm_int8.
"""

import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxscript.optimizer
from onnx.reference import ReferenceEvaluator
from threadpoolctl import threadpool_limits

import engine
from benchmarks.markdown import print_header, print_row
from benchmarks.model_inputs import get_shapes, load_feeds

COLUMNS = ["compile", "onnxscript.optimizer", "load", "onnxruntime load", "emulator", "onnxruntime", "onnx.reference"]


def measure_median_ms(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median time of `function` after one warm-up call, with the garbage collector enabled."""
    function()
    return 1000 * statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat_count))


def measure_model(model_path: Path) -> list[float]:
    """Return a time in milliseconds for each of `COLUMNS`."""
    feeds = load_feeds(model_path)
    session_options = ort.SessionOptions()
    session_options.intra_op_num_threads = 1
    compile_model = partial(engine.compile, model_path, input_shape=get_shapes(feeds))
    compilation = compile_model()
    model = compilation.load()
    session = ort.InferenceSession(model_path, session_options)
    reference = ReferenceEvaluator(onnx.load(model_path))
    return [
        measure_median_ms(compile_model),
        measure_median_ms(lambda: onnxscript.optimizer.optimize(onnxscript.ir.load(model_path)), repeat_count=3),
        measure_median_ms(compilation.load, repeat_count=3),
        measure_median_ms(lambda: ort.InferenceSession(model_path, session_options), repeat_count=3),
        measure_median_ms(lambda: model.run(feeds)),
        measure_median_ms(lambda: session.run(None, feeds)),
        measure_median_ms(lambda: reference.run(None, feeds), repeat_count=3),
    ]


def main() -> None:
    print_header("ms", *COLUMNS)
    rows = []
    with threadpool_limits(1), np.errstate(all="ignore"):
        for model_path in map(Path, sys.argv[1:]):
            times_ms = measure_model(model_path)
            rows.append(times_ms)
            print_row(model_path.stem, *(f"{time_ms:,.0f}" for time_ms in times_ms))
    print_row("geometric mean", *(f"{statistics.geometric_mean(column):,.0f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
