"""The parts that all artifacts from CANN's files have, and the reader of a fusion_result.json, which has no others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from engine.artifact import Artifact, Content, FileInfo, FusionStatistics, Notes, StageTable
from engine.compiler.pass_manager import build_history
from engine.compiler.pipeline import StageSpec
from engine.compiler.schedule.plan import Plan
from engine.io.cann.discovery import KIND_LABELS, Part
from engine.io.cann.fusion_result import FusionCount, read_fusion_result, sum_fusion_counts
from engine.ir.graph import Graph
from engine.ir.history import Stage
from engine.options.compile_options import Options


@dataclass(frozen=True)
class Selection:
    """The selected `part`, among all the `parts` of `path`."""

    path: Path
    part: Part
    parts: list[Part]
    options: Options


def build_file_artifact(
    selection: Selection,
    contents: Iterable[Content],
    stages: Sequence[Stage],
    build_details: Callable[[], dict[str, Any]],
    notes: Sequence[str] = (),
) -> Artifact:
    """Return an artifact with the common parts. `build_details` returns this kind's keys of `inspect --json`."""
    part = selection.part
    note_texts = list(notes)

    def build_report() -> dict[str, Any]:
        parts = [{"kind": other.kind, "label": other.label, "files": len(other.files)} for other in selection.parts]
        return {"kind": part.kind, "part": part.label, "parts": parts, "notes": note_texts, **build_details()}

    plan = Plan()
    plan.sizes = {"feature": 0, "io": 0, "weight": 0}
    return Artifact(
        contents=frozenset(contents),
        options=selection.options,
        labels=[KIND_LABELS[part.kind]],
        history=build_history(stages),
        stage_table=StageTable(
            steps=tuple(StageSpec(stage.name, stage.name, part.label, "") for stage in stages),
            final_index=len(stages) - 1,
            ge_name_label="file",
            has_recorded_events=False,
            indices={stage.name: index for index, stage in enumerate(stages)},
        ),
        notes=Notes("Notes", note_texts.copy),
        report=build_report,
        plan=plan,
        fusion_statistics=FusionStatistics(partial(_read_fusion_counts, selection)),
        file_info=FileInfo(part, selection.parts),
    )


def _read_fusion_counts(selection: Selection) -> list[FusionCount]:
    """Read the selected fusion_result.json, or else one in the same directory as the selected part."""
    for part in (selection.part, *selection.parts):
        file = part.files[0]
        if part.kind == "fusion_result" and file.directory == selection.part.files[0].directory:
            return read_fusion_result(file.read(), file.name)
    return []


def read_fusion_statistics(selection: Selection) -> Iterator[Artifact]:
    counts = _read_fusion_counts(selection)
    stage = Stage("counts", Graph(selection.part.label, {}))
    yield build_file_artifact(selection, ["fusion_statistics"], [stage], partial(_summarize_counts, counts))


def _summarize_counts(counts: list[FusionCount]) -> dict[str, Any]:
    return {
        "pass_entries": len(counts),
        "match_times": sum(count.matched for count in counts),
        "effect_times": sum(count.applied for count in counts),
        "ub_entries": sum(count.section == "ub_fusion" for count in counts),
        "rules": [
            {"name": name, "matched": total.matched, "applied": total.applied}
            for name, total in sum_fusion_counts(counts).items()
        ],
    }
