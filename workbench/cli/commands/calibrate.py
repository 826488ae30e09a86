"""`stagescope calibrate`: fit the cost model to measured kernel times."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from engine.analysis.performance.calibration import calibrate
from engine.errors import format_count
from engine.io.cann.kernel_times import read_kernel_times
from engine.io.output_files import write_file
from engine.options.compile_options import Options
from engine.target.fitted_cost import format_calibration
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.output import format_table, format_written_paths, print_report
from workbench.cli.output_paths import InputPaths, Output, check_output_paths


def run_command(args: Namespace, flags: Flags) -> int:
    options = Options.parse(flags)
    input_paths = InputPaths(files=args.plugin, cann_paths=[*args.profiles, args.test])
    check_output_paths(input_paths, options, [Output("--output", args.output)])
    chip_name = options.chip.name
    training_rows = [row for path in args.profiles for row in read_kernel_times(path, chip_name)]
    test_rows = read_kernel_times(args.test, chip_name, needs_times=False) if args.test else None
    constants, report = calibrate(training_rows, test_rows)

    rows = [_format_error_row(name, errors) for name, errors in report["chips"].items()]
    if len(rows) > 1:
        rows.append(_format_error_row("all", report))
    lines = [
        f"Fitted to {format_count(report['fitted_rows'], 'kernel')}. Relative error on held-out shapes:",
        *format_table([("chip", "kernels", "median", "90th percentile"), *rows], right_aligned=(1, 2, 3)),
    ]
    if args.output:
        fit_statistics = {key: value for key, value in report.items() if key != "predicted_us"}
        write_file(args.output, format_calibration(constants, fit_statistics))
        lines += format_written_paths([args.output])
    else:
        lines += ["", "--output=FILE.json saves the fit, for the option --calibration."]
    print_report(report, lines, as_json=args.json)
    return ExitStatus.SUCCESS


def _format_error_row(label: str, errors: Mapping[str, Any]) -> tuple[str, str, str, str]:
    return (
        label,
        f"{errors['tested_rows']:,}",
        _format_percentage(errors["median_relative_error"]),
        _format_percentage(errors["p90_relative_error"]),
    )


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"
