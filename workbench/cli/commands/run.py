"""`stagescope run`: run a model on the emulator, and print the verdict and the modelled time."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from engine.analysis.execution.dumping import run_with_dump
from engine.analysis.performance.advice import find_advice
from engine.analysis.verdict import Run, parse_tolerance, run_with_verdict
from engine.compiler.compilation import Compilation
from engine.emulator.timing.trace import format_duration
from engine.errors import OptionError
from engine.io.cann.acl_json import DumpSettings, read_dump_settings
from engine.io.cann.tensor_dumps import CannDumpDirectory
from engine.io.output_files import write_file
from engine.io.tensors.files import DumpDirectory, sanitize_file_name, write_npz
from engine.io.tensors.images import encode_png
from engine.io.trace_export import format_op_summary, write_trace
from engine.ir.tensor import format_shape, get_dtype_name
from engine.options.shapes import format_input_shapes, parse_static_shapes
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.loading import prepare_run
from workbench.cli.output import format_table, print_report, show_progress
from workbench.cli.output_paths import InputPaths, Output


def run_command(args: Namespace, flags: Flags) -> int:
    if args.singleop:
        from workbench.cli.commands.single_ops import run_single_ops

        return run_single_ops(args, flags)
    tolerance = parse_tolerance(args.tolerance)
    dump_settings = read_dump_settings(args.acl_json) if args.acl_json else DumpSettings()
    dump_directory = _create_dump_directory(args, dump_settings)
    input_paths = InputPaths(files=[*args.plugin, args.acl_json], tensor_sources=args.inputs or (), models=[args.model])
    outputs = [
        Output("--outputs", args.outputs),
        Output("--profile", args.profile),
        Output("--dump", dump_directory.path if dump_directory else None, DumpDirectory.FILE_PATTERNS),
        Output("--aipp_steps", args.aipp_steps, ["[0-9]*.*.*.png"]),
    ]
    compilation, feeds = prepare_run(args, flags, input_paths, outputs)
    if args.aipp_steps and not compilation.options.aipp:
        raise OptionError("--aipp_steps needs --insert_op_conf.")
    if args.steps < 1:
        raise OptionError(f"--steps must be at least 1, but is {args.steps}.")
    if args.steps > 1 and not dump_directory:
        raise OptionError(f"--steps {args.steps} only affects dumps: give --dump or --acl_json too.")
    shapes = parse_static_shapes(args.run_shape or "")
    with show_progress() as report_progress:
        if dump_directory:
            run = run_with_dump(
                compilation,
                feeds,
                dump_settings,
                dump_directory,
                args.steps,
                shapes=shapes,
                tolerance=tolerance,
                report=report_progress,
            )
        else:
            run = run_with_verdict(compilation, feeds, shapes=shapes, tolerance=tolerance, report=report_progress)
        suggestions = find_advice(compilation, run.trace, report_progress, run.feeds) if args.advice else []
    _write_outputs(args, compilation, run)
    report = run.report()
    lines = list(_iter_run_lines(compilation, run))
    if args.advice:
        report = report | {"advice": [suggestion.to_json() for suggestion in suggestions]}
    for suggestion in suggestions:
        changed_flags = "".join(f" --{name}={shlex.quote(value)}" for name, value in suggestion.changes)
        lines.append(f"- {suggestion.text}{changed_flags}")
    print_report(report, lines, as_json=args.json)
    return ExitStatus.CHECK_FAILED if run.deviates else ExitStatus.SUCCESS


def _create_dump_directory(args: Namespace, settings: DumpSettings) -> DumpDirectory | None:
    """Return the writer for --dump or for the `dump_path` of --acl_json, or None if neither flag is given."""
    if not args.dump and not settings.path:
        if args.acl_json:
            raise OptionError(f"{args.acl_json} has no dump_path. Add one, or give --dump.")
        return None
    path = args.dump or Path(settings.path)
    return CannDumpDirectory(path) if args.dump_format == "cann" else DumpDirectory(path)


def _write_outputs(args: Namespace, compilation: Compilation, run: Run) -> None:
    if args.aipp_steps:
        for index, image in enumerate(run.pictures):
            file_name = f"{index}.{sanitize_file_name(image.input)}.{image.step}.png"
            write_file(args.aipp_steps / file_name, encode_png(image.pixels))
    if args.outputs:
        write_npz(args.outputs, run.outputs)
    if not args.profile:
        return
    options = compilation.options
    if args.profile.suffix.lower() == ".csv":
        write_file(args.profile, format_op_summary(run.trace.slots, compilation.imported_graph.name, options.chip))
    else:
        write_trace(args.profile, run.trace.slots, options.soc_version)


def _iter_run_lines(compilation: Compilation, run: Run) -> Iterator[str]:
    yield from compilation.assumptions
    yield from run.log
    if compilation.options.input_ranges:
        input_shapes = {name: array.shape for name, array in run.feeds.items()}
        yield f"Ran with {format_input_shapes(input_shapes)}."
    rows = [
        (name, get_dtype_name(array.dtype), format_shape(array.shape), f"{run.errors[name]:.2g}")
        for name, array in run.outputs.items()
    ]
    yield from format_table([("output", "dtype", "shape", "relative error"), *rows])
    yield ""
    yield f"{run.headline}."
    yield from run.findings
    yield f"Modelled time on {compilation.options.soc_version}: {format_duration(run.trace.end_us)}."
