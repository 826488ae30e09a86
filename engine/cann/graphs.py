"""The readers of GE's graphs: the dumps of one graph, and an offline model."""

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from engine.artifact import Artifact, Content, FileInfo, PlanInfo, Timing
from engine.cann.base import Selection, build_file_artifact
from engine.cann.graph_summary import count_graph_elements, summarize_model
from engine.cann.lineage import infer_events
from engine.cann.plan import RecordedPlan, build_recorded_plan
from engine.cann.replan import PlanAnalysis, compute_lower_bound
from engine.compiler.pipeline import StageSpec
from engine.errors import ModelError, format_list
from engine.io.cann.discovery import DumpName
from engine.io.cann.graph_dumps import DumpReader
from engine.io.cann.graphs import StageGraphBuilder
from engine.io.cann.om import read_om
from engine.io.cann.records import GeModel
from engine.io.mapped_files import create_mapping_guard
from engine.ir.graph import CONST, Graph
from engine.ir.history import Stage
from engine.ir.tensor import is_static

_CONTENTS: tuple[Content, ...] = ("history", "fusion_statistics", "plan", "trace")
_INFERRED_NOTE = "Dumps give no reasons. Changes and lineage are inferred from names and from GE's notes."
_LONG_PREFIX = re.compile(r"^[^_]{14,}_(?=.{6})")


def read_graph_dumps(selection: Selection) -> Iterator[Artifact]:
    """Yield an artifact for each dump that changes the graph, and then the complete one, which has the plan."""
    reader, graph_builder = DumpReader(), StageGraphBuilder()
    dumps = _DumpSequence(selection)
    model = None
    previous_content = None
    for name, file in zip(dumps.names, selection.part.files, strict=True):
        content = file.read()
        if dumps.stages and content == previous_content:
            dumps.add_alias(name)
            continue
        try:
            model = reader.read(file)
            previous_content = content
            stage = Stage(name, graph_builder.build_graph(model))
        except ModelError as error:
            if not dumps.stages:
                raise
            dumps.read_errors.append(str(error))
            dumps.add_alias(name)
            continue
        if dumps.stages:
            stage = replace(stage, events=tuple(infer_events(dumps.stages[-1], stage)))
            if not stage.events:
                dumps.add_alias(name)
                continue
        dumps.add_stage(stage)
        yield dumps.build_artifact(dict)
    assert model is not None
    graph = dumps.stages[-1].graph
    recorded = build_recorded_plan(graph, graph_builder.records, None, selection.options.chip)
    _set_memory_totals(recorded, graph, model)
    analysis = _create_analysis(selection, recorded, model)
    yield _add_plan(dumps.build_artifact(partial(summarize_model, model, analysis)), analysis)


class _DumpSequence:
    """The stages that have been read from a sequence of dumps."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        dump_names = [DumpName.parse(file) for file in selection.part.files]
        counts = Counter(name.stage for name in dump_names)
        # A stage name that occurs more than once gets the number of its file.
        self.names = [name.stage if counts[name.stage] == 1 else f"{name.stage}_{name.number}" for name in dump_names]
        self.stages: list[Stage] = []
        self.read_errors: list[str] = []
        self._indices: dict[str, int] = {}

    def add_stage(self, stage: Stage) -> None:
        self._indices[stage.name] = len(self.stages)
        self.stages.append(stage)

    def add_alias(self, name: str) -> None:
        """Make `name`, a dump that is unchanged or unreadable, refer to the latest stage."""
        self._indices[name] = len(self.stages) - 1

    def build_artifact(self, build_summary: Callable[[], dict[str, Any]]) -> Artifact:
        selection = self._selection
        aliases: defaultdict[str, list[str]] = defaultdict(list)
        for name, index in self._indices.items():
            if name != self.stages[index].name:
                aliases[self.stages[index].name].append(name)
        notes = [_INFERRED_NOTE, *(f"{error} That stage is left out." for error in self.read_errors)]
        build_details = partial(_build_details, tuple(self.stages), aliases, build_summary)
        artifact = build_file_artifact(selection, _CONTENTS, self.stages, build_details, notes)
        return replace(
            artifact,
            stage_table=replace(artifact.stage_table, steps=self._build_steps(aliases), indices=dict(self._indices)),
            summary=build_summary,
            file_info=FileInfo(selection.part, selection.parts, tuple(self.read_errors)),
        )

    def _build_steps(self, aliases: Mapping[str, list[str]]) -> tuple[StageSpec, ...]:
        """Return a step for each stage, and for each unread dump, which may yet turn out to change nothing."""
        files = dict(zip(self.names, self._selection.part.files, strict=True))
        unread_names = [name for name in self.names if name not in self._indices]
        steps = []
        for name in [*(stage.name for stage in self.stages), *unread_names]:
            purpose = f"Nothing changes in {format_list(aliases[name], 4)}." if name in aliases else ""
            steps.append(StageSpec(name, _LONG_PREFIX.sub("… ", name), files[name].name, purpose))
        return tuple(steps)


def read_offline_model(selection: Selection) -> Iterator[Artifact]:
    (file,) = selection.part.files
    try:
        om = read_om(file.read(), file.name, create_mapping_guard(file.path))
    except (DecodeError, IndexError, TypeError, struct.error, RecursionError) as error:
        raise ModelError(f"{file.name} is damaged, or is not for an Ascend chip: its graph cannot be read.") from error
    root, *submodels = om.models
    if not root.model.graphs:
        raise ModelError(f"{file.name} has no graph.")
    # A submodel repeats a subgraph of the root model, and adds its weights.
    weighted_graphs = {graph.name: graph for submodel in submodels for graph in submodel.model.graphs}
    subgraphs = [weighted_graphs.get(graph.name, graph) for graph in root.model.graphs[1:]]
    model = GeModel([root.model.graphs[0], *subgraphs], root.model.attrs)
    graph_builder = StageGraphBuilder()
    stage = Stage("Build", graph_builder.build_graph(model))
    tasks = [task for entry in om.models for task in entry.tasks]
    recorded = build_recorded_plan(stage.graph, graph_builder.records, tasks, selection.options.chip)
    _set_memory_totals(recorded, stage.graph, model)
    if submodels:
        recorded.plan.hazards = []
        recorded = RecordedPlan(recorded.plan, [], "each of its models has separate memory")
    analysis = _create_analysis(selection, recorded, model)

    def build_summary() -> dict[str, Any]:
        return {
            **om.header,
            **summarize_model(model, analysis),
            **count_graph_elements([entry.model for entry in om.models]),
            "models": len(om.models),
            "nodes_per_model": [len(entry.model.ops) for entry in om.models],
            "partitions": [list(map(list, entry.partitions)) for entry in om.models],
            "compressed_attrs": model.attrs.get("om_compress_version") == 1,
            "tasks": len(tasks),
            "task_types": dict(sorted(Counter(str(task.type) for task in tasks).items())),
        }

    artifact = build_file_artifact(selection, _CONTENTS, [stage], partial(_build_details, [stage], {}, build_summary))
    soc_version = str(model.attrs.get("soc_version", ""))
    labels = [*artifact.labels, soc_version] if soc_version else artifact.labels
    yield _add_plan(replace(artifact, labels=labels, summary=build_summary), analysis)


def _set_memory_totals(recorded: RecordedPlan, graph: Graph, model: GeModel) -> None:
    weight_bytes = model.attrs.get("weight_size")
    if type(weight_bytes) is not int or not weight_bytes:
        descs = (node.outputs[0] for node in graph.iter_all_nodes() if node.op == CONST)
        weight_bytes = sum(desc.storage_bytes for desc in descs if is_static(desc.storage_shape))
    plan = recorded.plan
    plan.sizes["weight"] = plan.const_bytes = weight_bytes
    plan.sizes["io"] = sum(block.size for block in recorded.blocks if block.role == "io")
    plan.lower_bound_bytes = compute_lower_bound(recorded) + plan.sizes["io"]


def _create_analysis(selection: Selection, recorded: RecordedPlan, model: GeModel) -> PlanAnalysis:
    # Until 2021, ATC's version began with "1.", and dumps were numbered with five digits.
    has_early_version = str(model.attrs.get("atc_version")).startswith("1.")
    has_early_name = bool(re.match(r"ge_\w+?_\d{5}_", selection.part.files[0].name))
    return PlanAnalysis(recorded, selection.options.chip, is_early_release=has_early_version or has_early_name)


def _add_plan(artifact: Artifact, analysis: PlanAnalysis) -> Artifact:
    return replace(
        artifact,
        plan=analysis.recorded.plan,
        plan_info=PlanInfo(
            "among the blocks below", analysis.compute_planner_traces, analysis.recorded.unchecked_reason
        ),
        timing=Timing("op_types", lambda: analysis.trace),
    )


def _build_details(
    stages: Sequence[Stage], aliases: Mapping[str, list[str]], build_summary: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    entries = [
        {
            "name": stage.name,
            "nodes": stage.node_count,
            "changes": stage.change_count,
            "also": aliases.get(stage.name, []),
        }
        for stage in stages
    ]
    return {"stages": entries, **build_summary()}
