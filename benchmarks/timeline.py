"""Time the Timeline page on a run of 200,000 tasks.

python -m benchmarks.timeline
"""

import tempfile
import time
from pathlib import Path

import onnx
import onnx.parser

from benchmarks.charts import count_boxes, measure_zoom_fps, wait_for_chart
from benchmarks.launch import open_stagescope

_LOOP_MODEL = """<ir_version: 9, opset_import: ["" : 17]>
g (float[16,16] x) => (float[16,16] y) <int64 trip_count = {25000}, bool condition = {1}> {
    y = Loop(trip_count, condition, x) <body = b (int64 i, bool c, float[16,16] h) => (bool d, float[16,16] n) {
        d = Identity(c) s = Softmax(h) t = Transpose(s) m = MatMul(t, s) n = Tanh(m)
    }>
}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "loop.onnx")
        onnx.save(onnx.parser.parse_model(_LOOP_MODEL), model_path)
        with open_stagescope(model_path, query={}) as (page, _):
            page.keyboard.press("r")
            page.locator(".verdict").wait_for(timeout=300_000)
            start_time = time.perf_counter()
            page.keyboard.press("7")
            wait_for_chart(page)
            seconds = time.perf_counter() - start_time
            slice_count = count_boxes(page)
            print(
                f"{slice_count:,} slices appear in {seconds:.1f} s, and zoom at {measure_zoom_fps(page):.0f} frames/s."
            )


if __name__ == "__main__":
    main()
