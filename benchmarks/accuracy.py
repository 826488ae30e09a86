"""Measure the relative L2 error of each pretrained network's output against onnxruntime's.

python -m benchmarks.accuracy MODEL_DIRECTORY
"""

import itertools
import sys
from pathlib import Path

import onnxruntime as ort

import engine
from benchmarks.markdown import print_header, print_row
from benchmarks.model_inputs import get_shapes, load_feeds
from engine.analysis.accuracy.statistics import compute_relative_error

SETTINGS = list(itertools.product(("must_keep_origin_dtype", "force_fp16"), ("Ascend310P3", "Ascend910B4")))


def measure_errors(model_path: Path) -> list[float]:
    """Return the error of the first output for each entry of `SETTINGS`."""
    feeds = load_feeds(model_path)
    expected = ort.InferenceSession(model_path).run(None, feeds)[0]
    errors = []
    for mode, chip in SETTINGS:
        model = engine.compile(model_path, input_shape=get_shapes(feeds), precision_mode=mode, soc_version=chip).load()
        errors.append(compute_relative_error(next(iter(model.run(feeds).values())), expected))
    return errors


def main() -> None:
    print_header("", *(f"{mode}, {chip}" for mode, chip in SETTINGS))
    for model_path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        print_row(model_path.stem, *(f"{error:.2g}" for error in measure_errors(model_path)))


if __name__ == "__main__":
    main()
