"""Opening and compiling a command's model, with a progress line."""

from argparse import Namespace
from collections.abc import Sequence

from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import build_missing_stage_error
from engine.errors import OptionError
from engine.io.tensors.input_files import ImageScale
from engine.ir.tensor import Array
from workbench.cli.arguments import Flags
from workbench.cli.output import show_progress
from workbench.cli.output_paths import InputPaths, Output, check_output_paths


def compile_with_progress(compilation: Compilation, last_stage_index: int | None = None) -> Compilation:
    """Run `compilation` up to and including `last_stage_index`, or to the end, and return it."""
    with show_progress() as report_progress:
        report_progress("Reading", 0)
        for stage_index, _ in enumerate(compilation.iter_stages()):
            if stage_index == last_stage_index:
                return compilation
            steps = compilation.result.pipeline
            finished_count = stage_index + 1
            report_progress(steps[min(finished_count, len(steps) - 1)].title, finished_count / len(steps))
    if last_stage_index is not None:
        raise build_missing_stage_error(last_stage_index)
    return compilation


def prepare_run(
    args: Namespace, flags: Flags, input_paths: InputPaths, outputs: Sequence[Output]
) -> tuple[Compilation, dict[str, Array] | None]:
    """Check `outputs`, read --inputs and compile the model. Return `(compilation, feeds)`; None means seeded inputs."""
    if args.inputs and args.run_shape:
        raise OptionError("--run_shape sets the shapes of seeded inputs, so it cannot be combined with --inputs.")
    compilation = Compilation.open(args.model, flags)
    image_scale = ImageScale.parse(args.image_mean, args.image_std)
    check_output_paths(input_paths, compilation.options, outputs)
    feeds = None
    if args.inputs:
        compilation, feeds = compilation.with_input_files(args.inputs, image_scale)
    compile_with_progress(compilation).write_files()
    return compilation, feeds
