"""`stagescope compile --singleop` and `stagescope run --singleop`: process each entry of ATC's single-op list."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from engine.analysis.verdict import parse_tolerance
from engine.compiler.compilation import Compilation
from engine.emulator.timing.trace import Slot, format_duration
from engine.errors import OptionError
from engine.io.cann.single_op_json import read_specs
from engine.io.trace_export import write_trace
from engine.options.shapes import parse_static_shapes
from engine.single_op import Stream, compile_op, describe_kernel_choices
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.output import format_table, print_report
from workbench.cli.output_paths import InputPaths, Output, check_output_paths


def compile_single_ops(args: Namespace, flags: Flags) -> int:
    options = Stream(**flags).options
    reports = []
    lines = []
    for spec in read_specs(args.singleop):
        compilation = compile_op(spec, options)
        kernels = describe_kernel_choices(compilation)
        reports.append({"op": spec.op, "kernels": kernels, **compilation.report()})
        lines += _format_kernels(spec.op, compilation, kernels)
    print_report({"ops": reports}, lines, as_json=args.json)
    return ExitStatus.SUCCESS


def run_single_ops(args: Namespace, flags: Flags) -> int:
    _reject_model_flags(args)
    stream = Stream(**flags)
    input_paths = InputPaths(files=[*args.plugin, args.singleop])
    check_output_paths(input_paths, stream.options, [Output("--profile", args.profile)])
    reports = []
    lines = []
    slots: list[Slot] = []
    status = ExitStatus.SUCCESS
    for spec in read_specs(args.singleop):
        is_dynamic = any(-1 in tensor.shape for tensor in spec.runtime_inputs.values())
        shapes = parse_static_shapes(args.run_shape or "") if is_dynamic else {}
        call = stream.run(spec, shapes=shapes)
        kernels = describe_kernel_choices(call.run.compilation)
        reports.append({"op": spec.op, "kernels": kernels, **call.report()})
        run = replace(call.run, tolerance=parse_tolerance(args.tolerance))
        # Each op's trace starts at 0. The profile shows the ops in sequence.
        offset_us = max((slot.end_us for slot in slots), default=0.0)
        slots += [Slot(task, offset_us + start_us, offset_us + end_us) for task, start_us, end_us in run.trace.slots]
        lines += _format_kernels(spec.op, run.compilation, kernels)
        lines.append(f"  Relative error {run.relative_error:.2g}; modelled time {format_duration(run.trace.end_us)}.")
        if run.deviates:
            status = ExitStatus.CHECK_FAILED
            lines += [f"  {line}" for line in (f"{run.headline}.", *run.findings)]
    if args.profile:
        write_trace(args.profile, slots, stream.options.soc_version)
    print_report({"ops": reports}, lines, as_json=args.json)
    return status


def _reject_model_flags(args: Namespace) -> None:
    values_by_flag = {
        "--inputs": args.inputs,
        "--outputs": args.outputs,
        "--dump": args.dump,
        "--acl_json": args.acl_json,
        "--advice": args.advice,
    }
    for flag, value in values_by_flag.items():
        if value:
            raise OptionError(f"--singleop runs each op on seeded inputs, and does not take {flag}.")


def _format_kernels(op_type: str, compilation: Compilation, kernels: list[dict[str, Any]]) -> list[str]:
    shape_mode = "dynamic" if compilation.plan.is_dynamic else "static"
    rows = [
        ("", kernel["type"], kernel["engine"], f"{', '.join(kernel['inputs'])} → {', '.join(kernel['outputs'])}")
        for kernel in kernels
    ]
    return [f"{op_type} ({shape_mode})", *format_table(rows)]
