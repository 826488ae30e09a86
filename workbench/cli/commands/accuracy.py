"""`stagescope accuracy`: compare every tensor with the source model, and report the cause of an error and a fix."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from engine.analysis.accuracy.diagnosis import build_accuracy_report, diagnose_run
from engine.analysis.accuracy.precision_search import find_fix
from engine.analysis.verdict import clamp_for_json, parse_tolerance, run_with_verdict
from engine.cann.accuracy import open_device_dumps, run_on_device
from engine.errors import InputError, OptionError
from engine.io.output_files import write_file
from engine.options.shapes import parse_static_shapes
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.loading import prepare_run
from workbench.cli.output import format_table, format_written_paths, print_report, show_progress
from workbench.cli.output_paths import InputPaths, Output

_MAX_ROWS = 10
_CLAMPED_INFINITY = 1e300  # JSON has no infinity, so the report holds at least this value instead


def run_command(args: Namespace, flags: Flags) -> int:
    tolerance = parse_tolerance(args.tolerance)
    shapes = parse_static_shapes(args.run_shape or "")
    if args.cut and any(args.cut.glob("culprit.*")):
        raise InputError(f"{args.cut} already contains culprit files. Name another directory for --cut.")
    if args.device_dump and (args.fix or args.cut):
        raise OptionError("--fix and --cut run on the emulator, so they cannot be combined with --device_dump.")
    input_paths = InputPaths(
        files=args.plugin, cann_paths=[args.device_dump], tensor_sources=args.inputs or (), models=[args.model]
    )
    outputs = [Output("--fix", args.fix), Output("--cut", args.cut, ["culprit.onnx", "culprit.inputs.npz"])]
    compilation, feeds = prepare_run(args, flags, input_paths, outputs)
    with show_progress() as report_progress:
        if args.device_dump:
            device_dumps = open_device_dumps(args.device_dump)
            run = run_on_device(compilation, device_dumps, feeds, tolerance, report=report_progress)
        else:
            run = run_with_verdict(
                compilation, feeds, shapes=shapes, compare_tensors=True, tolerance=tolerance, report=report_progress
            )
        diagnosis = diagnose_run(run, report_progress)
        fix = find_fix(run, report_progress) if args.fix and diagnosis.cause == "precision" else None

    report = build_accuracy_report(run, diagnosis)
    lines = [*compilation.assumptions, *_format_largest_errors(report["nodes"]), "", f"{run.headline}.", *run.findings]
    if diagnosis.text:
        lines.append(diagnosis.text)
    if fix:
        lines += fix.findings

    files: dict[Path, bytes] = {}
    final_run = run
    if args.fix:
        report["kept"] = []
        if fix and not fix.after.deviates:
            final_run = fix.after
            report["kept"] = fix.kept_names
            files[args.fix] = fix.text.encode()
        elif not run.deviates and args.fix.is_file():
            lines.append(f"No fix is needed, so {args.fix} is unchanged.")
        elif not run.deviates:  # after status 0, a script can always pass the file to --keep_dtype
            files[args.fix] = compilation.options.files.get("keep_dtype", "").encode()
        report["fixed_relative_error"] = clamp_for_json(final_run.relative_error)
        report["fixed_modelled_us"] = final_run.trace.end_us
    elif diagnosis.cause == "precision":
        lines.append("--fix=keep_dtype.cfg finds the nodes to keep in float32.")
    if args.cut and run.accuracy.culprit:
        from engine.analysis.accuracy.culprit_export import export_culprit

        files |= {args.cut / name: content for name, content in export_culprit(run).items()}
    for path, content in files.items():
        write_file(path, content)
    report["written"] = [str(path) for path in files]
    print_report(report, [*lines, *format_written_paths(list(files))], as_json=args.json)
    return ExitStatus.CHECK_FAILED if final_run.deviates else ExitStatus.SUCCESS


def _format_largest_errors(nodes: list[dict[str, Any]]) -> list[str]:
    """Return a table of the culprit and the nodes with the largest added error, in graph order."""

    def get_rank(index: int) -> tuple[bool, float]:
        return nodes[index]["remark"] != "culprit", -nodes[index]["added_error"]

    top_indices = sorted(range(len(nodes)), key=get_rank)[:_MAX_ROWS]
    rows = [("node", "type", "error", "inherited", "added", "cosine", "")]
    rows += [_format_node_row(nodes[index]) for index in sorted(top_indices)]
    return [f"Of {len(nodes):,} tensors, these add the most error:", *format_table(rows, right_aligned=(2, 3, 4, 5))]


def _format_node_row(node: dict[str, Any]) -> tuple[str, str, str, str, str, str, str]:
    return (
        node["name"],
        node["type"],
        _format_error(node["relative_error"]),
        _format_error(node["inherited_error"]),
        _format_error(node["added_error"]),
        f"{node['cosine']:.5f}",
        node["remark"],
    )


def _format_error(error: float) -> str:
    return f"{error:.2g}" if error < _CLAMPED_INFINITY else "inf"
