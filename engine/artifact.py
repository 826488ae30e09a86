"""The record that the workbench shows: the output of our compiler, or the content of one of CANN's files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Protocol, get_args

from engine.compiler.compilation import Compilation
from engine.compiler.passes.prepare.unsupported_ops import UnsupportedOp
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES, StageSpec, get_stage_index
from engine.compiler.schedule.plan import Plan
from engine.emulator.timing.trace import Trace
from engine.errors import OptionError, format_unknown_name
from engine.io.cann.discovery import Part
from engine.io.cann.fusion_result import FusionCount, RuleCounts, count_rule_events, sum_fusion_counts
from engine.io.cann.tensor_dumps import DeviceTensor
from engine.io.tensors.files import DumpEntry
from engine.ir.graph import Graph
from engine.ir.history import History, Stage
from engine.ir.tensor import Array
from engine.options.compile_options import Options

Content = Literal["history", "fusion_statistics", "plan", "trace", "tensor_dump", "executable"]


@dataclass(frozen=True)
class StageTable:
    """Describes the stages of a history, including those that are still to come."""

    steps: tuple[StageSpec, ...]
    final_index: int  # of the final compute graph; later stages are execute graphs
    ge_name_label: str  # what `Step.ge_name` holds
    has_recorded_events: bool  # the events are the editor's own, with reasons, and can be replayed; else inferred
    # For files, each name read so far. A stage that changed nothing maps to its predecessor. None: those of PIPELINE.
    indices: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Notes:
    title: str
    get_texts: Callable[[], list[str]]


@dataclass(frozen=True)
class PlanInfo:
    """What is known about a plan beyond its tasks and offsets."""

    io_location: str  # where the model's inputs and outputs are stored
    compute_planner_traces: Callable[[], dict[str, Trace]]  # the same blocks, placed by each memory planner
    unchecked_reason: str = ""  # why the hazard checker did not run


@dataclass(frozen=True)
class Timing:
    # Our cost model of our kernels, an estimate from op types and shapes alone, or a profile.
    origin: Literal["cost_model", "op_types", "profile"]
    compute_trace: Callable[[], Trace | None]
    compute_pipe_ratios: Callable[[], dict[str, float]] = dict

    @cached_property
    def trace(self) -> Trace | None:
        return self.compute_trace()


@dataclass(frozen=True)
class FusionStatistics:
    """The counts of GE's fusion_result.json, read on first use."""

    read_counts: Callable[[], list[FusionCount]]

    @cached_property
    def counts(self) -> list[FusionCount]:
        return self.read_counts()


class TensorDump(Protocol):
    """The tensors that a device dumped. `rows` and `value` match those of a dump that the emulator wrote."""

    @property
    def tensors(self) -> list[DeviceTensor]: ...

    @property
    def rows(self) -> list[DumpEntry]: ...

    def load_value(self, index: int) -> Array: ...


@dataclass(frozen=True)
class FileInfo:
    """The part of a file, directory or zip that an artifact was read from."""

    part: Part
    parts: Sequence[Part]
    read_errors: tuple[str, ...] = ()  # one for each file that was skipped

    @property
    def has_source_graph(self) -> bool:
        """Whether the first stage is the graph that GE received, so that our compiler can start from it."""
        return self.part.kind == "dumps"


@dataclass(frozen=True, eq=False, kw_only=True)
class Artifact:
    """A snapshot. Its producer yields a new one after each stage, and the last one is complete.

    `contents` names what the complete artifact can show. `history` always has a stage, whose nodes the other parts
    refer to, and `plan` is empty if there is none.
    """

    contents: frozenset[Content]
    options: Options  # for CANN's files, only the chip applies
    labels: list[str]  # they distinguish it from other artifacts of the same model
    history: History
    stage_table: StageTable
    notes: Notes
    report: Callable[[], dict[str, Any]]  # returns the object of `compile --json` or `inspect --json`
    summary: Callable[[], dict[str, Any]] = dict
    plan: Plan = field(default_factory=Plan)
    plan_info: PlanInfo | None = None
    timing: Timing | None = None
    fusion_statistics: FusionStatistics | None = None
    tensor_dump: TensorDump | None = None
    executable: Compilation | None = None
    file_info: FileInfo | None = None
    unsupported_ops: Sequence[UnsupportedOp] = ()

    @property
    def final_stage(self) -> Stage:
        return self.history[self.stage_table.final_index]

    @property
    def graph(self) -> Graph:
        """The final compute graph."""
        return self.final_stage.graph

    @property
    def trace(self) -> Trace | None:
        return self.timing.trace if self.timing else None

    def require_executable(self) -> Compilation:
        if self.executable is None:
            raise OptionError(
                "CANN's files hold no kernels that the emulator could run. Open the source model for that."
            )
        return self.executable

    def is_stage_known(self, name: str) -> bool:
        """Return whether `get_stage_index(name)` has its final answer."""
        return self.stage_table.indices is None or name in self.stage_table.indices

    def get_stage_index(self, name: str) -> int:
        """Return the index of stage `name`. The names of our first and final stages apply to every artifact."""
        if self.stage_table.indices is None:
            return get_stage_index(name)
        indices = {
            STAGE_NAMES[0]: 0,
            STAGE_NAMES[FINAL_STAGE_INDEX]: self.stage_table.final_index,
            **self.stage_table.indices,
        }
        if name not in indices:
            raise OptionError(format_unknown_name("stage", name, self.stage_table.indices))
        return indices[name]

    def count_rule_matches(self) -> dict[str, RuleCounts]:
        file_counts = sum_fusion_counts(self.fusion_statistics.counts) if self.fusion_statistics else {}
        return file_counts | count_rule_events(self.history)


def build_artifact(compilation: Compilation) -> Artifact:
    """Return the artifact of the stages that `compilation` has so far."""
    options, result = compilation.options, compilation.result
    return Artifact(
        contents=frozenset(get_args(Content)),
        options=options,
        labels=[options.soc_version, options.precision_mode],
        history=result.history,
        stage_table=StageTable(result.pipeline, FINAL_STAGE_INDEX, "in GE", has_recorded_events=True),
        notes=Notes("Assumed", lambda: compilation.assumptions),
        report=compilation.report,
        summary=compilation.summary,
        plan=result.plan,
        plan_info=PlanInfo("the caller's own buffers", partial(_compute_planner_traces, compilation)),
        timing=Timing("cost_model", lambda: compilation.trace),
        executable=compilation,
        unsupported_ops=result.unsupported_ops,
    )


def iter_artifacts(compilation: Compilation) -> Iterator[Artifact]:
    """Compile one stage at a time, and yield an artifact after each."""
    for _ in compilation.iter_stages():
        yield build_artifact(compilation)


def _compute_planner_traces(compilation: Compilation) -> dict[str, Trace]:
    variants = {name: compilation.variant(memory_planner=name, move_blocks="") for name in ("ge", "tight")}
    return {name: variant.trace for name, variant in variants.items() if variant.trace}
