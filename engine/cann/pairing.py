"""Pairing the parts of two directories or zips: rank with rank, graph with graph."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import PurePosixPath
from typing import NamedTuple

from engine.io.cann.discovery import Part, get_profile_priority
from engine.io.cann.profiles import read_profile

_OUTPUT_DIRECTORIES = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output", "summary", "timeline")
# Process ids, timestamps and random suffixes, which differ from run to run.
_RUN_ID = re.compile(r"PROF_[^/]*|(_\d+)?_\d{14,}_ascend_(pt|ms)|pid_\d+|\d{14,}")
_RANK_ID = re.compile(r"(?i)(?<![a-z])(rank|device)[_-]?(\d{1,9})")


class PartPairing(NamedTuple):
    pairs: list[tuple[Part, Part]]
    only_a: list[Part]
    only_b: list[Part]


def _get_run_directory(part: Part) -> PurePosixPath:
    directory = PurePosixPath(part.files[0].directory)
    return directory.parent if directory.name in _OUTPUT_DIRECTORIES else directory


def select_distinct_parts(parts: list[Part]) -> list[Part]:
    """Drop each profile that is a less detailed export of another's run, such as the task_time of an op_summary."""
    priorities = {part.label: get_profile_priority(part.files[0].name) for part in parts if part.kind == "profile"}
    best_priorities: dict[PurePosixPath, int] = {}
    for part in (part for part in parts if part.kind == "profile"):
        directory, priority = _get_run_directory(part), priorities[part.label]
        # PyTorch writes ASCEND_PROFILER_OUTPUT beside the PROF_* directory of the same run.
        for key in [directory, directory.parent] if directory.name.startswith("PROF_") else [directory]:
            best_priorities[key] = min(priority, best_priorities.get(key, priority))
    return [
        part
        for part in parts
        if part.kind != "profile" or priorities[part.label] == best_priorities[_get_run_directory(part)]
    ]


def _get_rank_ids(part: Part) -> Hashable:
    return tuple((word.lower(), int(number)) for word, number in _RANK_ID.findall(part.label))


def _read_device_ids(part: Part) -> Hashable:
    """Only tables have a Device_id, and a rank in the path is more specific: every server has a device 0."""
    if part.kind != "profile" or part.files[0].name.lower().endswith(".json") or _get_rank_ids(part):
        return None
    return frozenset(task.device for task in read_profile(part.files).tasks if task.device)


def pair_parts(a_parts: list[Part], b_parts: list[Part]) -> PartPairing:
    """Pair parts of one kind by the first key that is unique on both sides. Order alone never pairs two parts."""
    unpaired = [{part.label: part for part in parts} for parts in (a_parts, b_parts)]
    part_kinds = [[part.kind for part in parts] for parts in (a_parts, b_parts)]
    counterparts: dict[str, Part] = {}
    key_functions: list[Callable[[Part], Hashable]] = [
        lambda part: all(kinds.count(part.kind) == 1 for kinds in part_kinds),
        lambda part: part.label,
        _get_rank_ids,
        _read_device_ids,
        lambda part: (_RUN_ID.sub("", part.label), _read_device_ids(part)),
    ]
    for get_key in key_functions:
        groups: defaultdict[Hashable, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
        for side, parts in enumerate(unpaired):
            for part in parts.values():
                if key := get_key(part):
                    groups[part.kind, key][side].append(part)
        for a_group, b_group in groups.values():
            if len(a_group) == len(b_group) == 1:
                del unpaired[0][a_group[0].label]
                counterparts[a_group[0].label] = unpaired[1].pop(b_group[0].label)
    pairs = [(part, counterparts[part.label]) for part in a_parts if part.label in counterparts]
    return PartPairing(pairs, list(unpaired[0].values()), list(unpaired[1].values()))
