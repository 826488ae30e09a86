"""What a job can be asked to do once it has compiled. Each function imports its own part of the engine."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import DeviceError, OptionError
from engine.options.workload import Workload
from workbench.jobs.job import Job
from workbench.jobs.results import DumpResult, FixResult, RunResult, Shapes

if TYPE_CHECKING:
    from engine.analysis.accuracy.statistics import Statistics
    from engine.analysis.execution.serving import ServingResult
    from engine.analysis.performance.advice import Advice
    from engine.analysis.verdict import ProgressCallback, Run
    from engine.io.cann.acl_json import DumpSettings
    from engine.ir.graph import Node, Port
    from engine.ir.tensor import Array

_MAX_STEPS = 1000


def run_model(
    job: Job, report: ProgressCallback, shapes: Shapes, tolerance: float, start: Callable[..., Run] | None = None
) -> RunResult:
    from engine.analysis.accuracy.statistics import compute_statistics
    from engine.analysis.verdict import run_with_verdict

    statistics: dict[Port, Statistics] = {}

    def record_statistics(node: Node, output: int, value: Array) -> None:
        statistics[node.get_port(output)] = compute_statistics(value)

    completed_run = (start or run_with_verdict)(
        job.wait_until_compiled().require_executable(), job.feeds, shapes=shapes,
        cancel=job.cancel_event, dump=record_statistics, dump_inside=record_statistics,
        compare_tensors=True, tolerance=tolerance, report=report,
    )  # fmt: skip
    return RunResult(completed_run, statistics, shapes)


def compare_with_device(job: Job, report: ProgressCallback, path: Path, tolerance: float) -> RunResult:
    """In place of a run, with the numbers that a real device dumped."""
    from engine.cann.accuracy import open_device_dumps, run_on_device

    completed_run = run_on_device(
        job.wait_until_compiled().require_executable(),
        open_device_dumps(path),
        job.feeds,
        tolerance,
        job.cancel_event,
        report,
    )
    return RunResult(completed_run, {}, None)


def dump_tensors(
    job: Job, report: ProgressCallback, settings: DumpSettings, parent: Path, shapes: Shapes, tolerance: float
) -> DumpResult:
    """A run that also writes tensors, into a new directory below `parent`. It takes as many steps as are asked for."""
    from engine.analysis.execution.dumping import run_with_dump
    from engine.io.tensors.files import DumpDirectory

    if (steps := max((step_range.stop for step_range in settings.steps), default=1)) > _MAX_STEPS:
        raise OptionError(f"The workbench runs at most {_MAX_STEPS:,} steps. `stagescope run --steps` has no limit.")
    directory = DumpDirectory(parent / f"dump-{job.token}-{job.revision}")
    start = partial(run_with_dump, settings=settings, dump_directory=directory, steps=steps)
    try:
        return DumpResult(run_model(job, report, shapes, tolerance, start), directory)
    except Exception as error:
        # After a kernel failure, the error message refers to the exception dump in this directory.
        if isinstance(error, DeviceError) and (directory.path / "exception.json").exists():
            job.replace_exception_dump(directory)
        else:
            shutil.rmtree(directory.path, ignore_errors=True)
        raise


def simulate_serving(
    job: Job, report: ProgressCallback, workload: Workload, others: Sequence[str], tolerance: float
) -> ServingResult:
    from engine.analysis.execution import serving

    first = job.wait_until_compiled().require_executable()
    additional_compilations = serving.open_additional_models(first, job.source["model"], others, job.flags)
    for compilation in additional_compilations:
        if compilation is first:
            continue
        for _ in compilation.iter_stages():
            report("Compiling the other models", 0)
    return serving.serve_workload(
        [first, *additional_compilations],
        workload,
        job.feeds,
        tolerance=tolerance,
        cancel=job.cancel_event,
        report=report,
    )


def find_precision_fix(job: Job, report: ProgressCallback, output_directory: Path) -> FixResult:
    """Finds the cause of the last run's error, and for precision a keep_dtype file, which goes into `folder`."""
    from engine.analysis.accuracy.diagnosis import diagnose_run
    from engine.analysis.accuracy.precision_search import FILE_NAME, find_fix
    from engine.io.output_files import write_file

    if job.run is None:
        raise OptionError("Run the model first.")
    diagnosis, path = diagnose_run(job.run, report), output_directory / f"{job.token}-{job.run_count}" / FILE_NAME
    precision_fix = find_fix(job.run, report) if diagnosis.cause == "precision" else None
    if precision_fix:
        write_file(path, precision_fix.text)
    return FixResult(diagnosis, precision_fix, path)


def compute_advice(job: Job, report: ProgressCallback) -> list[Advice] | None:
    from engine.analysis.performance import advice

    compilation = job.wait_until_compiled().require_executable()
    if job.trace is None:
        return None
    return advice.find_advice(compilation, job.trace, report, job.run.feeds if job.run else None)
