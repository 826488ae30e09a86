"""`stagescope diff`: open both sides, pair their parts, and select the comparison for their kinds."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engine.artifact import Artifact
from engine.cann import CannFiles, open_files
from engine.cann.pairing import PartPairing, pair_parts, select_distinct_parts
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES, get_stage_index
from engine.errors import InputError, OptionError, format_count, format_list
from engine.io.cann.discovery import KIND_LABELS, Part, is_cann_path
from workbench.cli.arguments import Flags, parse_assignment
from workbench.cli.artifacts import ArtifactSource, load_artifact
from workbench.cli.diff_reports import (
    DiffReport,
    build_fidelity_diff,
    build_graph_diff,
    build_rule_count_diff,
    build_tensor_diff,
    build_time_diff,
)
from workbench.cli.exit_status import ExitStatus
from workbench.cli.output import print_report

_MODEL_KIND = "model"  # the other kinds are those of CANN's parts
_GRAPH_KINDS = {_MODEL_KIND, "dumps", "om"}
_MAX_LISTED_PARTS = 12
_SELECT_PAIR_HINT = "Select a pair with --a part=NAME --b part=NAME."


@dataclass(frozen=True)
class _Side:
    name: str  # "A" or "B"
    path: str
    source: ArtifactSource
    part_label: str  # "" if no part is selected
    stage_name: str

    @property
    def kind(self) -> str:
        return self.source.part.kind if isinstance(self.source, CannFiles) else _MODEL_KIND

    @property
    def kind_label(self) -> str:
        return KIND_LABELS[self.source.part.kind] if isinstance(self.source, CannFiles) else "model"

    def list_parts(self) -> list[Part]:
        """Return the parts that this side stands for, with the open part first. A model has none."""
        if not isinstance(self.source, CannFiles):
            return []
        return [self.source.part] if self.part_label else select_distinct_parts(self.source.parts)

    def select_part(self, part: Part) -> _Side:
        files = self.source
        assert isinstance(files, CannFiles)
        return replace(self, source=CannFiles(files.path, part, files.parts, files.options))


def run_command(args: Namespace, flags: Flags) -> int:
    a, b = _open_sides(args, flags)
    if pairing := _find_pairing(a, b):
        diff = _compare_paired_parts(a, b, pairing)
    else:
        diff = _compare_sides(a, b)
        diff.add_not_compared([*_describe_skipped_parts(a), *_describe_skipped_parts(b)])
    print_report(diff.data, diff.lines, as_json=args.json)
    return ExitStatus.SUCCESS


def _open_sides(args: Namespace, flags: Flags) -> tuple[_Side, _Side]:
    """Open A and B. They share one source if their paths, options and parts are equal."""
    a_flags, a_part, a_stage = _parse_side_settings(flags, args.a_settings or ())
    b_flags, b_part, b_stage = _parse_side_settings(flags, args.b_settings or ())
    a_source = _open_source(args.a, a_flags, a_part)
    b_source = _open_source(args.b, b_flags, b_part)
    if (args.a, a_source.options, a_part) == (args.b, b_source.options, b_part):
        b_source = a_source
    compares_final_stage = a_flags or b_flags or isinstance(a_source, CannFiles)
    default_stage = args.stage or STAGE_NAMES[FINAL_STAGE_INDEX if compares_final_stage else 0]
    return (
        _Side("A", args.a, a_source, a_part, a_stage or default_stage),
        _Side("B", args.b, b_source, b_part, b_stage or default_stage),
    )


def _parse_side_settings(common_flags: Flags, assignments: Sequence[str]) -> tuple[Flags, str, str]:
    """Return `(flags, part_label, stage_name)` for the `assignments` of --a or --b."""
    flags = {**common_flags, **dict(map(parse_assignment, assignments))}
    part_label = flags.pop("part", "")
    stage_name = flags.pop("stage", "")
    return flags, part_label, stage_name


def _open_source(path: str, flags: Flags, part_label: str) -> ArtifactSource:
    return open_files(path, part_label, flags) if is_cann_path(path) else Compilation.open(path, flags)


def _find_pairing(a: _Side, b: _Side) -> PartPairing | None:
    """Return the pairs of parts to compare, or None if only the two open parts are to be compared."""
    a_parts, b_parts = a.list_parts(), b.list_parts()
    if not (a_parts and b_parts) or a_parts[0].kind != b_parts[0].kind or len(a_parts) == len(b_parts) == 1:
        return None
    pairing = pair_parts(a_parts, b_parts)
    if pairing.pairs:
        return pairing
    if len(a_parts) > 1 and len(b_parts) > 1:
        raise InputError(
            f"Cannot pair the parts of {a.path} ({_format_labels(a_parts)}) "
            f"with those of {b.path} ({_format_labels(b_parts)}). {_SELECT_PAIR_HINT}"
        )
    return None


def _describe_skipped_parts(side: _Side) -> list[str]:
    parts = side.list_parts()
    if len(parts) <= 1:
        return []
    return [
        f"Only {parts[0].label} in {side.name} was compared, and not {_format_labels(parts[1:])}. "
        f"Select a part with --{side.name.lower()} part=NAME."
    ]


def _format_labels(parts: list[Part]) -> str:
    return format_list([part.label for part in parts], _MAX_LISTED_PARTS)


def _compare_paired_parts(a: _Side, b: _Side, pairing: PartPairing) -> DiffReport:
    messages = [
        f"Not compared, because there is no unique counterpart: {_format_labels(parts)} in {name}. {_SELECT_PAIR_HINT}"
        for name, parts in (("A", pairing.only_a), ("B", pairing.only_b))
        if parts
    ]
    diff = DiffReport({"identical": True, "parts": []}, [f"{format_count(len(pairing.pairs), 'pair')} of parts."])
    for a_part, b_part in pairing.pairs:
        a_side = a.select_part(a_part)
        b_side = replace(b, source=a_side.source) if a.source is b.source else b.select_part(b_part)
        try:
            part_diff = _compare_sides(a_side, b_side)
        except OptionError as error:  # a partition has only some of its graph's stages
            if not diff.data["parts"]:
                raise
            messages.append(f"{a_part.label} was not compared: {error}")
            continue
        diff.lines += ["", f"== {a_part.label} → {b_part.label}", *part_diff.lines]
        diff.data["parts"].append({"a": a_part.label, "b": b_part.label, "identical": part_diff.data["identical"]})
        _merge_part_data(diff.data, part_diff.data, a_part.label)
    diff.add_not_compared(messages)
    return diff


def _merge_part_data(merged: dict[str, Any], part_data: dict[str, Any], part_label: str) -> None:
    """Add the counts of `part_data` to `merged`, and append its list entries, each tagged with `part_label`."""
    for key, value in part_data.items():
        if key == "identical":
            merged[key] &= value
        elif isinstance(value, list):
            merged.setdefault(key, []).extend(_tag_entry(entry, part_label) for entry in value)
        else:
            merged[key] = merged.get(key, 0) + value


def _tag_entry(entry: dict[str, Any] | str, part_label: str) -> dict[str, Any] | str:
    return entry | {"part": part_label} if isinstance(entry, dict) else f"{part_label}: {entry}"


def _compare_sides(a: _Side, b: _Side) -> DiffReport:
    build_diff = _select_comparison(a, b)
    artifacts = _load_artifacts(a, b)
    diff = build_diff(*artifacts)
    notes = []
    read_errors = []
    for side, artifact in zip((a, b), artifacts, strict=True):
        if artifact.timing and artifact.timing.origin == "profile":
            notes += [f"{side.name}: {note}" for note in artifact.notes.get_texts()]
        if artifact.file_info:
            read_errors += [
                f"{side.name}: {error} That stage was not compared." for error in artifact.file_info.read_errors
            ]
    diff.data["notes"] = notes
    diff.lines += notes
    diff.add_not_compared(read_errors)
    return diff


def _select_comparison(a: _Side, b: _Side) -> Callable[[Artifact, Artifact], DiffReport]:
    """Return the function that compares the kinds of `a` and `b`. Raise InputError if there is none."""
    kinds = {a.kind, b.kind}
    if kinds in ({_MODEL_KIND, "dumps"}, {_MODEL_KIND, "om"}):
        return build_fidelity_diff
    if kinds <= _GRAPH_KINDS:
        return partial(build_graph_diff, paths=(a.path, b.path), stage_names=(a.stage_name, b.stage_name))
    if kinds <= _GRAPH_KINDS | {"profile"}:
        return build_time_diff
    if kinds == {"tensor_dumps"}:
        return build_tensor_diff
    if kinds <= {_MODEL_KIND, "fusion_result"}:
        return build_rule_count_diff
    message = f"The {a.kind_label} in {a.path} cannot be compared with the {b.kind_label} in {b.path}."
    if "tensor_dumps" in kinds:
        message += " `accuracy MODEL --device_dump DIR` compares a model with a dump."
    raise InputError(message)


def _load_artifacts(a: _Side, b: _Side) -> tuple[Artifact, Artifact]:
    """Load both sides. Two models are compiled only up to the stages that are compared."""
    a_last_index = b_last_index = shared_last_index = None
    if a.kind == b.kind == _MODEL_KIND:
        a_last_index = get_stage_index(a.stage_name)
        b_last_index = get_stage_index(b.stage_name)
        shared_last_index = max(a_last_index, b_last_index)
    if a.source is b.source:
        artifact = load_artifact(a.source, shared_last_index)
        return artifact, artifact
    return load_artifact(a.source, a_last_index), load_artifact(b.source, b_last_index)
