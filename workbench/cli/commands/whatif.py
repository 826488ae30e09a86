"""`stagescope whatif`: compile and run a model with and without option changes, and print both sets of metrics."""

from argparse import Namespace
from pathlib import Path

from engine.analysis.diff.counts import compare_kernel_counts
from engine.analysis.performance.experiment import SCRIPT, compute_metrics, export_atc_files, format_change
from engine.analysis.performance.figure_shapes import describe_figure_shapes
from engine.analysis.verdict import run_with_verdict
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import PIPELINE
from engine.errors import InputError
from engine.io.output_files import write_file
from engine.options.flags import merge_flag_changes
from workbench.cli.arguments import Flags, parse_assignment
from workbench.cli.exit_status import ExitStatus
from workbench.cli.loading import compile_with_progress
from workbench.cli.output import format_table, format_written_paths, print_report, show_progress


def run_command(args: Namespace, flags: Flags) -> int:
    baseline = Compilation.open(args.model, flags)
    changes = merge_flag_changes(map(parse_assignment, args.changes))
    feeds = None
    if args.inputs:
        baseline, feeds = baseline.with_input_files(args.inputs)
    variant = baseline.with_changes(changes)
    compile_with_progress(baseline)
    compile_with_progress(variant)
    atc_files = export_atc_files(variant)
    exported_files = {args.export / name: text for name, text in atc_files.items()} if args.export else {}
    _reject_conflicting_files(exported_files)
    with show_progress() as report_progress:
        runs = [run_with_verdict(compilation, feeds, report=report_progress) for compilation in (baseline, variant)]
    old_metrics, new_metrics = (compute_metrics(run.compilation, run) for run in runs)
    shape_notes = dict.fromkeys(describe_figure_shapes(run.compilation, run.feeds) for run in runs)
    for path, text in exported_files.items():
        if not path.exists():  # an existing file already has this content, and may be an input
            write_file(path, text)

    kernel_counts = compare_kernel_counts(baseline, variant)
    first_stage = PIPELINE[variant.result.reused_stage_count].name
    report = {
        "before": {metric.key: metric.value for metric in old_metrics},
        "after": {metric.key: metric.value for metric in new_metrics},
        "first_stage": first_stage,
        "kernels": kernel_counts,
        "atc": atc_files[SCRIPT],
    }
    rows = [
        (old.label, old.text, new.text, format_change(old, new))
        for old, new in zip(old_metrics, new_metrics, strict=True)
    ]
    if kernel_counts:
        rows.append(("", "", "", ""))
        rows += [(name, str(old), str(new), f"{new - old:+}") for name, (old, new) in kernel_counts.items()]
    lines = [
        f"Compiled again from {first_stage}.",
        *variant.assumptions,
        *(note for note in shape_notes if note),
        "",
        *format_table([("", "before", "after", "change"), *rows], right_aligned=(1, 2, 3)),
        "",
        *atc_files[SCRIPT].splitlines(),
        *format_written_paths(list(exported_files)),
    ]
    print_report(report, lines, as_json=args.json)
    return ExitStatus.SUCCESS


def _reject_conflicting_files(files: dict[Path, str]) -> None:
    for path, text in files.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{path} already exists with different content. Name a new directory for --export.")
