"""Time the graph view in Chromium: stepping through a model's stages, and opening and panning 50,000-node graphs.

python -m benchmarks.interaction MODEL.onnx
"""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import onnx

from benchmarks.launch import open_stagescope, wait_until_compiled
from benchmarks.markdown import print_header, print_row
from benchmarks.shapes import SHAPES, build_shaped_model
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES

NODE_COUNT = 50_000
_LAST_MARK = "performance.getEntriesByName('graph-drawn').at(-1)"
# Each frame gets one wheel event, as it would from a trackpad.
_MEASURE_PAN_FPS = """async () => {
    const start = performance.now();
    for (let frame = 0; frame < 90; frame++) {
        const [deltaX, deltaY] = [frame % 20 < 10 ? 4 : -4, frame % 60 < 30 ? 16 : -16];
        graph.dispatchEvent(new WheelEvent("wheel", {deltaX, deltaY}));
        await new Promise(requestAnimationFrame);
    }
    return 90000 / (performance.now() - start);
}"""


def measure_stage_steps_ms(model_path: Path, is_flat: bool, pause_ms: int) -> list[float]:
    """Return the time from each key press to its painted graph, on the first pass through the stages."""
    with open_stagescope(model_path, {"flat": "1" if is_flat else ""}) as (page, _):
        wait_until_compiled(page)
        page.wait_for_selector("#inspector h2")
        page.evaluate("addEventListener('keydown', (event) => (window.keyDownTime = event.timeStamp), true)")
        times_ms = []
        for stage_name in STAGE_NAMES[1 : FINAL_STAGE_INDEX + 1]:
            page.wait_for_timeout(pause_ms)
            page.keyboard.press("ArrowRight")
            page.wait_for_function(f"{_LAST_MARK}.detail === '{stage_name}'")
            times_ms.append(page.evaluate(f"{_LAST_MARK}.startTime - keyDownTime"))
    return times_ms


def measure_flat_view(model_path: Path) -> tuple[float, float]:
    """Return the seconds to open, and the lowest frame rate of panning at zooms from the initial to the whole graph."""
    with open_stagescope(model_path, {"flat": "1"}) as (page, open_seconds):
        frame_rates = []
        for zoom_keys in ("", "--", "--", "--", "---", "f"):
            for key in zoom_keys:
                page.keyboard.press(key)
            page.wait_for_timeout(300)
            frame_rates.append(page.evaluate(_MEASURE_PAN_FPS))
    return open_seconds, min(frame_rates)


def main() -> None:
    print_header("key to painted stage, ms", "median", "worst")
    for mode, pause_ms in itertools.product(("folded", "flat"), (0, 400)):
        times_ms = measure_stage_steps_ms(Path(sys.argv[1]).resolve(), mode == "flat", pause_ms)
        print_row(f"{mode}, {pause_ms} ms between keys", f"{statistics.median(times_ms):.0f}", f"{max(times_ms):.0f}")
    print()
    print_header(f"{NODE_COUNT:,} nodes", "opens, s", "opens flat, s", "pans flat, frames/s")
    with tempfile.TemporaryDirectory() as directory:
        for shape in SHAPES:
            model_path = Path(directory, f"{shape}.onnx")
            onnx.save(build_shaped_model(shape, NODE_COUNT), model_path)
            with open_stagescope(model_path) as (_, folded_seconds):
                pass
            flat_seconds, frame_rate = measure_flat_view(model_path)
            print_row(shape, f"{folded_seconds:.1f}", f"{flat_seconds:.1f}", f"{frame_rate:.0f}")


if __name__ == "__main__":
    main()
