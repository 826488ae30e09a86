"""Time a comparison of every tensor against a plain run, and `accuracy --fix` from the command line.

python -m benchmarks.debugging MODEL_DIRECTORY
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import engine
from benchmarks.model_inputs import get_inputs_path, get_shapes, load_feeds
from engine.analysis.verdict import run_with_verdict

ROUND_COUNT = 7


def measure_comparison(model_path: Path) -> str:
    feeds = load_feeds(model_path)
    compilation = engine.compile(model_path, input_shape=get_shapes(feeds))
    model = compilation.load()
    functions = (
        lambda: model.run(feeds),
        lambda: run_with_verdict(compilation, feeds, model=model, compare_tensors=True),
    )
    rounds = [[timeit.timeit(function, number=1) for function in functions] for _ in range(ROUND_COUNT)]
    run_seconds, comparison_seconds = map(statistics.median, zip(*rounds, strict=True))
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    weights_mib = compilation.plan.sizes["weight"] / 2**20
    return (
        f"{run_seconds:.2f} s plain, {comparison_seconds:.2f} s compared ({comparison_seconds / run_seconds:.1f}×); "
        f"peak {peak_mib:,.0f} MiB, weights {weights_mib:,.0f} MiB"
    )


def measure_fix(model_path: Path) -> str:
    command = [Path(sys.executable).with_name("stagescope"), "accuracy", model_path, "--json"]
    with tempfile.TemporaryDirectory() as output_directory:
        command += ["--inputs", get_inputs_path(model_path), "--fix", Path(output_directory, "keep.cfg")]
        start_time = time.perf_counter()
        report = json.loads(subprocess.check_output(command))
        seconds = time.perf_counter() - start_time
    return f"{seconds:.0f} s, {len(report['kept'])} nodes, error {report['fixed_relative_error']:.2g}"


def main() -> None:
    model_directory = Path(sys.argv[1])
    print("bert_base:", measure_comparison(model_directory / "bert_base.onnx"))
    print("smollm2:", measure_fix(model_directory / "smollm2.onnx"))


if __name__ == "__main__":
    main()
