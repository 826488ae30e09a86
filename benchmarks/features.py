"""Time each feature on a model with BERT's node count and on one ten times as deep, through all three interfaces.

python -m benchmarks.features
"""

import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import engine
from benchmarks.launch import STAGESCOPE_PATH, compile_bytecode, open_stagescope, wait_until_compiled
from benchmarks.markdown import print_header, print_row
from benchmarks.pages import measure_pages
from engine.analysis.verdict import run_with_verdict
from engine.examples.builder import ModelBuilder

LAYER_COUNTS = (50, 500)
COMMANDS = {
    "compile": "compile m.onnx",
    "compile and save": "compile m.onnx --output saved",
    "open what was saved": "compile saved.stagescope",
    "compile for 4 streams, tight": "compile m.onnx --multi_stream_parallel_mode LoadBalance:4 --memory_planner tight",
    "compile three gears": "compile m.onnx --input_shape x:-1,16,8,8 --dynamic_batch_size 1,2,4",
    "run": "run m.onnx",
    "run with a range": "run m.onnx --input_shape x:1~4,16,8,8",
    "run, dump and profile": "run m.onnx --dump dumps --profile trace.json",
    "advice": "run m.onnx --advice",
    "accuracy": "accuracy m.onnx",
    "whatif": "whatif m.onnx --try extra_rules=true",
    "execute 8 requests": "execute m.onnx",
    "diff with one more layer": "diff m.onnx longer.onnx",
    "diff two chips": "diff m.onnx m.onnx --b soc_version=Ascend910B4",
}


def build_hybrid_model(layer_count: int) -> onnx.ModelProto:
    """Build a model whose layers each have convolutions, a branch for the AI CPU, and attention over the pixels."""
    builder = ModelBuilder()
    add_op = builder.add_op
    x = "x"
    for layer_index in range(layer_count):
        scope = f"layer.{layer_index}"
        features = add_op(f"{scope}/conv", "Relu", builder.add_conv(f"{scope}/conv", x, 16, 16, 3))
        pooled = add_op(f"{scope}/pool", "LpPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        mixed = builder.add_conv(f"{scope}/mix", add_op(scope, "Concat", features, pooled, axis=1), 32, 16, 1)
        tokens = add_op(scope, "Transpose", add_op(scope, "Reshape", mixed, np.array([0, 16, 64])), perm=[0, 2, 1])
        scale = 1 + builder.generate_weight(16)
        tokens = add_op(scope, "LayerNormalization", tokens, scale, builder.generate_weight(16))
        query, key = (builder.add_linear(f"{scope}/{name}", tokens, 16, 16) for name in ("query", "key"))
        scores = add_op(scope, "MatMul", query, add_op(scope, "Transpose", key, perm=[0, 2, 1]))
        tokens = add_op(scope, "MatMul", add_op(scope, "Softmax", add_op(scope, "Div", scores, 4.0)), tokens)
        image = add_op(scope, "Reshape", add_op(scope, "Transpose", tokens, perm=[0, 2, 1]), np.array([0, 16, 8, 8]))
        x = add_op(scope, "Add", x, add_op(scope, "Mul", add_op(scope, "Tanh", image), 0.02))
    return builder.build_model("hybrid", {"x": (np.float32, ["batch", 16, 8, 8])}, {"y": x})


def measure_seconds(function: Callable[[], object]) -> float:
    return timeit.timeit(function, "gc.enable()", number=1)


def measure_command_line(model_directory: Path) -> dict[str, float]:
    def run_command(command: str) -> None:
        subprocess.run([STAGESCOPE_PATH, *command.split()], cwd=model_directory, stdout=subprocess.DEVNULL, check=True)

    return {name: measure_seconds(partial(run_command, command)) for name, command in COMMANDS.items()}


def measure_python_api(model_directory: Path) -> dict[str, float]:
    compilation = engine.compile(model_directory / "m.onnx")
    feeds = {"x": np.ones((1, 16, 8, 8), np.float32)}
    model = compilation.load()
    functions = {
        "compile": lambda: engine.compile(model_directory / "m.onnx"),
        "variant": lambda: compilation.variant(memory_planner="tight"),
        "load": compilation.load,
        "run": lambda: model.run(feeds),
        "check": lambda: model.check(feeds),
        "compare every tensor": lambda: run_with_verdict(compilation, feeds, compare_tensors=True),
    }
    return {name: measure_seconds(function) for name, function in functions.items()}


def measure_browser(model_directory: Path) -> dict[str, float]:
    with open_stagescope(model_directory / "m.onnx") as (page, first_graph_seconds):

        def run_model() -> None:
            page.keyboard.press("r")
            page.wait_for_selector(".verdict")

        wait_until_compiled(page)
        run_seconds = measure_seconds(run_model)
        page_times = measure_pages(page).values()
    return {
        "first graph": first_graph_seconds,
        "run": run_seconds,
        "slowest response to a click": max(times.response_ms for times in page_times) / 1000,
        "slowest page": max(times.content_ms for times in page_times) / 1000,
    }


INTERFACES = {"Command line": measure_command_line, "Python": measure_python_api, "Browser": measure_browser}


def main() -> None:
    compile_bytecode()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directories = [Path(temporary_directory, str(layer_count)) for layer_count in LAYER_COUNTS]
        headings = []
        for layer_count, model_directory in zip(LAYER_COUNTS, model_directories, strict=True):
            model_directory.mkdir()
            model = build_hybrid_model(layer_count)
            onnx.save(model, model_directory / "m.onnx")
            onnx.save(build_hybrid_model(layer_count + 1), model_directory / "longer.onnx")
            headings.append(f"{len(model.graph.node):,} nodes")
        print_header("s", *headings, "ratio")
        for interface, measure_interface in INTERFACES.items():
            small_seconds, large_seconds = map(measure_interface, model_directories)
            for feature, small in small_seconds.items():
                large = large_seconds[feature]
                print_row(f"{interface}: {feature}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


if __name__ == "__main__":
    main()
