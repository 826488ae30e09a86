"""The pass manager: it runs the pipeline on a graph, and yields an immutable result after each stage."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

from engine.compiler.option_diagnostics import require_known_nodes
from engine.compiler.passes.prepare.unsupported_ops import UnsupportedOp, build_unsupported_error, find_unsupported_ops
from engine.compiler.pipeline import FINAL_STAGE_INDEX, FIRST_PLANNED_STAGE_INDEX, PIPELINE, STAGE_NAMES, StageSpec
from engine.compiler.schedule.plan import Plan
from engine.errors import ModelError, UnsupportedError
from engine.ir.editor import Editor
from engine.ir.events import Event
from engine.ir.graph import Graph
from engine.ir.history import History, Stage
from engine.options.compile_options import OptionAccessTracker, Options

PREPARE_INDEX = STAGE_NAMES.index("prepare")


@dataclass(frozen=True, eq=False)
class CompileResult:
    """The stages that have run so far. The planning stages fill in one `plan`, which their results share."""

    stages: tuple[Stage, ...] = ()
    plan: Plan = field(default_factory=Plan)
    unsupported_ops: Sequence[UnsupportedOp] = ()  # known once the prepare stage has run
    option_accesses: tuple[OptionAccessTracker, ...] = ()  # one per stage; empty for a saved compilation
    reused_stage_count: int = 0

    @cached_property
    def history(self) -> History:
        return build_history(self.stages)

    @property
    def pipeline(self) -> tuple[StageSpec, ...]:
        """The steps that apply. The lowering steps appear once the plan is known to be dynamic."""
        return PIPELINE if self.plan.is_dynamic else PIPELINE[: FINAL_STAGE_INDEX + 1]

    @property
    def is_complete(self) -> bool:
        return len(self.stages) >= len(self.pipeline)


def build_history(stages: Iterable[Stage]) -> History:
    history = History()
    history.stages.extend(stages)
    return history


def reuse_cached_stages(base: CompileResult, options: Options) -> CompileResult:
    """Return the leading stages of `base` that read no option whose value differs in `options`.

    The planning stages write to one Plan, so they are never reused.
    """
    count = 0
    for accesses in base.option_accesses[:FIRST_PLANNED_STAGE_INDEX]:
        if not accesses.is_valid_for(options):
            break
        count += 1
    return CompileResult(
        stages=base.stages[:count],
        unsupported_ops=base.unsupported_ops if count > PREPARE_INDEX else (),
        option_accesses=base.option_accesses[:count],
        reused_stage_count=count,
    )


def run_pipeline(graph: Graph, options: Options, result: CompileResult) -> Iterator[CompileResult]:
    """Run the stages that `result` lacks, and yield a new result after each. `graph` is the imported model."""
    if result.is_complete:
        return
    start_time = time.perf_counter()
    editor = Editor.resume(result.stages[-1].graph, result.stages[-1].checkpoint) if result.stages else Editor(graph)
    while not result.is_complete:
        index = len(result.stages)
        step = PIPELINE[index]
        accesses = OptionAccessTracker(options)
        try:
            events = _run_step(step, editor, options, accesses, result.plan)
        except ModelError as error:
            unsupported_ops = find_unsupported_ops(editor.snapshot)
            if unsupported_ops and str(error) != str(build_unsupported_error(unsupported_ops)):
                raise UnsupportedError(f"{build_unsupported_error(unsupported_ops)} {error}") from error
            raise
        if index == PREPARE_INDEX:
            result = replace(result, unsupported_ops=find_unsupported_ops(editor.snapshot))
        stage = Stage(step.name, editor.snapshot, events, time.perf_counter() - start_time, editor.create_checkpoint())
        result = replace(result, stages=(*result.stages, stage), option_accesses=(*result.option_accesses, accesses))
        if index == FIRST_PLANNED_STAGE_INDEX:
            require_known_nodes(options, result.history)
        yield result
        start_time = time.perf_counter()


def _run_step(
    step: StageSpec, editor: Editor, options: Options, accesses: OptionAccessTracker, plan: Plan
) -> tuple[Event, ...]:
    events: list[Event] = []
    for run_pass in step.resolved_passes:
        run_pass(editor, cast(Options, accesses))
        events += editor.commit()[1]
    for run_planner in step.planners:
        run_planner(editor, options, plan)
        events += editor.commit()[1]
    return tuple(events)
