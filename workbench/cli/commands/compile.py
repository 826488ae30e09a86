"""`stagescope compile`: compile a model, print its stages and summary, and write the requested files."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from engine.compiler.compilation import Compilation
from engine.compiler.passes.prepare.unsupported_ops import build_unsupported_error
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.memory.weights import iter_weight_files
from engine.emulator.timing.trace import format_duration
from engine.errors import UnsupportedError, format_count
from engine.io.output_files import write_file
from engine.io.saved_compilation import SUFFIX
from engine.options.shapes import format_input_shapes
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.loading import compile_with_progress
from workbench.cli.output import format_table, format_written_paths, print_report
from workbench.cli.output_paths import InputPaths, Output, check_output_paths

_MAX_LISTED_HAZARDS = 5


def run_command(args: Namespace, flags: Flags) -> int:
    if args.singleop:
        from workbench.cli.commands.single_ops import compile_single_ops

        return compile_single_ops(args, flags)
    compilation = Compilation.open(args.model, flags)
    writes_fusion_counts = args.export_compile_stat in ("1", "2")
    saved_path = Path(args.output.removesuffix(SUFFIX) + SUFFIX) if args.output else None
    input_paths = InputPaths(files=args.plugin, models=[args.model])
    outputs = [
        Output("--output", saved_path),
        Output("--stream_graph", args.stream_graph),
        Output("--export_compile_stat", Path("fusion_result.json") if writes_fusion_counts else None),
    ]
    check_output_paths(input_paths, compilation.options, outputs)
    try:
        compile_with_progress(compilation)
    except UnsupportedError:
        # With unsupported ops, the finished stages are printed before the error.
        if not compilation.result.unsupported_ops:
            raise
    unsupported_ops = compilation.result.unsupported_ops
    report = compilation.report()
    written_paths = []
    if not unsupported_ops and not compilation.plan.out_of_memory_error:
        if saved_path and compilation.plan.external_weights:
            outputs += _list_weight_outputs(compilation, saved_path)
            check_output_paths(input_paths, compilation.options, outputs)
        written_paths = compilation.write_files(args.output, fusion_counts=writes_fusion_counts)
        if args.stream_graph:
            write_file(args.stream_graph, compilation.stream_graph())
            written_paths.append(args.stream_graph)
    if written_paths:
        report = report | {"written": [str(path) for path in written_paths]}
    print_report(report, [*_iter_report_lines(report), *format_written_paths(written_paths)], as_json=args.json)
    if unsupported_ops:
        raise build_unsupported_error(unsupported_ops)
    compilation.require_memory_fits()
    return ExitStatus.SUCCESS


def _list_weight_outputs(compilation: Compilation, saved_path: Path) -> list[Output]:
    """Return the plan's weight files, except those named by their digest, whose content cannot change."""
    content_addressed_names = {
        weight.path for weight in compilation.plan.external_weights if weight.path.endswith(weight.sha256)
    }
    return [
        Output("--external_weight", saved_path.parent / name)
        for name, _ in iter_weight_files(compilation.graph, compilation.plan, saved_path.stem)
        if name not in content_addressed_names
    ]


def _iter_report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"{report['model']} for {report['soc_version']}, {report['precision_mode']}"
    yield from report["assumptions"]
    yield ""
    rows = [
        (stage["name"], f"{stage['nodes']:,}", f"{stage['changes']:,}", stage["ge_name"]) for stage in report["stages"]
    ]
    yield from format_table([("stage", "nodes", "changes", "in GE"), *rows], right_aligned=(1, 2))
    yield ""
    if report.get("summary"):
        yield from format_table(list(_iter_summary_rows(report)))
    else:
        yield "The later stages need the dtype of every result, which the model file does not declare."


def _iter_summary_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    summary = report["summary"]
    yield "ops", _format_counts(report["op_types"])
    yield "weights", format_bytes(summary["const_memory_size"])
    if summary["is_static"]:
        lower_bound = format_bytes(summary["feature_memory_lower_bound"])
        yield "feature memory", f"{format_bytes(summary['feature_memory_size'])} (lower bound {lower_bound})"
        yield "tasks", ", ".join(format_count(summary[f"{noun}_num"], noun) for noun in ("kernel", "stream", "event"))
        duration = format_duration(summary["modelled_us"])
        if summary["label_num"]:
            duration += " (assumes then-branches, one iteration of each loop, and the last gear)"
        yield "modelled time", duration
    else:
        yield "execute graph", _format_counts(report["execute_graph"])
        yield "memory and time", "depend on the shapes; `stagescope run` reports them"
    for hazard in report["hazards"][:_MAX_LISTED_HAZARDS]:
        yield "hazards", hazard["text"]
    if not report["hazards"]:
        yield "hazards", "none"
    for gear in report["gears"]:
        yield "gear", format_input_shapes(gear)


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())
