"""`stagescope execute`: run a stream of requests on one model, on several models of one device, or on each rank."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from engine.analysis.execution.ranks import count_ranks, get_rank_model_path
from engine.analysis.execution.serving import ServedModel, open_additional_models, serve_workload
from engine.analysis.verdict import parse_tolerance
from engine.emulator.memory.argument_table import POLICIES
from engine.emulator.timing.trace import format_duration
from engine.errors import format_count
from engine.io.tensors.files import write_npz
from engine.io.trace_export import write_processes
from engine.options.workload import Workload
from workbench.cli.arguments import Flags
from workbench.cli.exit_status import ExitStatus
from workbench.cli.loading import compile_with_progress, prepare_run
from workbench.cli.output import format_table, print_report, show_progress
from workbench.cli.output_paths import InputPaths, Output, check_output_paths


def run_command(args: Namespace, flags: Flags) -> int:
    workload = Workload.parse(vars(args))
    tolerance = parse_tolerance(args.tolerance)
    input_paths = InputPaths(files=args.plugin, tensor_sources=args.inputs or (), models=[args.model, *args.others])
    outputs = [Output("--outputs", args.outputs), Output("--profile", args.profile)]
    primary, feeds = prepare_run(args, flags, input_paths, outputs)
    # The rank count, and therefore the files of the other ranks, are known only after the first model is compiled.
    rank_count = count_ranks(primary.history["prepare"].graph)
    if rank_count > 1:
        rank_models = [get_rank_model_path(args.model, rank) for rank in range(1, rank_count)]
        check_output_paths(InputPaths(models=rank_models), primary.options, outputs)
    compilations = [primary]
    for compilation in open_additional_models(primary, args.model, args.others, flags):
        if compilation is not primary:
            compile_with_progress(compilation)
        compilations.append(compilation)
    with show_progress() as report_progress:
        result = serve_workload(compilations, workload, feeds, tolerance=tolerance, report=report_progress)

    if args.outputs:
        write_npz(args.outputs, result.served[0].requests[-1].outputs)
    if args.profile:
        write_processes(args.profile, {served_model.label: served_model.trace for served_model in result.served})
    lines = list(primary.assumptions)
    for served_model in result.served:
        lines += _iter_model_lines(served_model)
    lines += [f"{result.headline}.", *result.findings]
    print_report(result.report(), lines, as_json=args.json)
    return ExitStatus.CHECK_FAILED if result.deviates else ExitStatus.SUCCESS


def _iter_model_lines(served_model: ServedModel) -> Iterator[str]:
    model = served_model.model
    yield f"{served_model.label} on {model.chip.name}; times are modelled"
    rows = [("", phase.name, format_duration(phase.duration_us), phase.text) for phase in model.load_phases]
    yield from format_table(rows, right_aligned=(2,))
    refresh_counts = Counter(
        (request.refresh.policy, len(request.refresh.patched)) for request in served_model.requests if request.refresh
    )
    for (policy, slot_count), request_count in refresh_counts.items():
        yield (
            f"  {format_count(request_count, 'request')} refreshed {POLICIES[policy]}, "
            f"and patched {format_count(slot_count, 'slot')}."
        )
    p50, p99 = (format_duration(served_model.compute_latency_us(percentile)) for percentile in (50, 99))
    yield f"  {served_model.requests_per_second:,.0f} requests per second; latency {p50} (median), {p99} (p99)."
    yield ""
