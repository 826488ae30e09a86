"""The reader of a profile: a node for each distinct kernel, and a trace of measured slots."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from engine.analysis.performance.profile_trace import ExecutionMode, ProfileTrace
from engine.artifact import Artifact, Timing
from engine.cann.base import Selection, build_file_artifact
from engine.compiler.schedule.plan import HOST_STREAM, WORK_KINDS, TaskKind
from engine.emulator.timing.task_cost import RecordedTask
from engine.emulator.timing.trace import Slot
from engine.errors import format_count
from engine.io.cann.profiles import HOST, MeasuredTask, Profile, read_profile
from engine.ir.graph import Graph, Node
from engine.ir.history import Stage
from engine.ops.registry import GE_PREFIX
from engine.target.chip import AI_CORE, AI_CPU, DSA, DVPP, FFTS, HCCL

_ENGINES = {"CPU": AI_CPU, "DSA": DSA, "DVPP": DVPP, "FFTS": FFTS}
_OVERLAP_US = 1.0  # tables round their times
_MAX_LANES = 16  # for one stream
_MIN_BOUND_RATIO = 0.5  # a pipe that is idle for most of a kernel does not bound it


class _Lane(NamedTuple):
    device: str  # empty for the host
    stream: str
    level: int  # overlapping tasks of one stream get further levels


def _classify_task(task: MeasuredTask) -> tuple[TaskKind, str]:
    """Return `(kind, engine)`."""
    core = task.core.upper()
    if task.core == HOST:
        return "host", ""
    if re.match("HCCL|COMMUNICATION|REDUCE_ASYNC", core) or task.name.lower().startswith("hcom"):
        return "kernel", HCCL
    if re.search("MEMCPY|SDMA", core):
        return "memcpy", ""
    if re.search("EVENT|NOTIFY|PROFIL|LABEL|STREAM|PLACE_HOLDER|MODEL_|WRITE_VALUE", core):
        return "barrier", ""
    return "kernel", next((engine for word, engine in _ENGINES.items() if word in core), AI_CORE)


def _get_execution_mode(task: MeasuredTask) -> ExecutionMode:
    if task.is_in_graph is None:
        return ExecutionMode.UNKNOWN
    if not task.is_in_graph:
        return ExecutionMode.SINGLE_OP
    return ExecutionMode.DYNAMIC_GRAPH if task.is_dynamic else ExecutionMode.STATIC_GRAPH


def _get_bounding_pipe(task: MeasuredTask) -> str:
    pipe = max(task.pipes, key=task.pipes.__getitem__, default="")
    return pipe if task.pipes.get(pipe, 0) >= _MIN_BOUND_RATIO else ""


def _compute_pipe_ratios(tasks: Sequence[MeasuredTask]) -> dict[str, float]:
    """Return the mean busy ratio of each pipe, weighted by task duration, in descending order."""
    sampled_tasks = [task for task in tasks if any(task.pipes.values())]
    busy_us: defaultdict[str, float] = defaultdict(float)
    for task in sampled_tasks:
        for pipe, ratio in task.pipes.items():
            busy_us[pipe] += ratio * task.duration_us
    total_us = sum(task.duration_us for task in sampled_tasks) or 1
    return {pipe: round(time_us / total_us, 4) for pipe, time_us in sorted(busy_us.items(), key=lambda item: -item[1])}


def read_measured_run(selection: Selection) -> Iterator[Artifact]:
    profile = read_profile(selection.part.files)
    task_nodes = _build_task_nodes(profile.tasks)
    stage = Stage("profile", Graph(selection.part.label, {node.id: node for node in task_nodes.values()}))
    artifact = build_file_artifact(selection, ["trace"], [stage], partial(_summarize, profile), _list_notes(profile))
    timing = Timing("profile", partial(_build_trace, profile, task_nodes), partial(_compute_pipe_ratios, profile.tasks))
    yield replace(artifact, labels=[f"{profile.basis} profile"], timing=timing)


def _list_notes(profile: Profile) -> list[str]:
    notes = list(profile.notes)
    if profile.start_time_error:
        notes.append(
            f"{profile.start_time_error} Durations and pipe ratios are valid. Elapsed time, idle time and "
            "overlap are unknown, and the timeline shows the tasks back to back."
        )
    if untimed_count := profile.summary.get("untimed"):
        notes.append(f"No duration is given in {format_count(untimed_count, 'row')}, which counts as 0.")
    return notes


def _build_task_nodes(tasks: Sequence[MeasuredTask]) -> dict[int, Node]:
    """Map the `id()` of each task to a node. Repeated launches of one kernel share a node."""
    groups: defaultdict[Hashable, list[MeasuredTask]] = defaultdict(list)
    for task in tasks:
        groups[task.name, task.core, _get_execution_mode(task), *task.details.values()].append(task)
    task_nodes: dict[int, Node] = {}
    for node_id, group in enumerate(groups.values()):
        first = group[0]
        attrs = {"core": first.core} if first.core else {}
        attrs.update(first.details)
        attrs.update({f"{pipe} busy": f"{ratio:.0%}" for pipe, ratio in _compute_pipe_ratios(group).items() if ratio})
        node = Node(node_id, first.name, GE_PREFIX + first.type, attrs=attrs, engine=_classify_task(first)[1])
        task_nodes.update(dict.fromkeys(map(id, group), node))
    return task_nodes


def _compute_start_times(profile: Profile) -> list[tuple[float, MeasuredTask]]:
    """Return `(start_us, task)`, counted from the device's first work. Without start times, tasks are back to back."""
    if profile.start_time_error:
        tasks = [task for task in profile.tasks if task.core != HOST]
        ends = itertools.accumulate((task.duration_us for task in tasks), initial=0.0)
        return list(zip(ends, tasks, strict=False))
    starts = [(task.start_us, task) for task in profile.tasks if task.start_us is not None]
    work_starts = [start for start, task in starts if task.duration_us and _classify_task(task)[0] in WORK_KINDS]
    origin = min(work_starts or [start for start, _ in starts], default=0)
    # A task without a duration may have no start time, or the placeholder 0.
    timed_tasks = [
        (float((task.start_us or 0) - origin) if task.start_us or task.duration_us else 0.0, task)
        for task in profile.tasks
    ]
    return sorted(timed_tasks, key=lambda item: (item[0], -item[1].duration_us))


def _assign_lanes(profile: Profile) -> list[tuple[_Lane, float, MeasuredTask, TaskKind]]:
    """Return `(lane, start_us, task, kind)`. Of nested host calls, only the outermost is kept."""
    lane_ends: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    assignments = []
    for start_us, task in _compute_start_times(profile):
        kind, engine = _classify_task(task)
        if kind == "host":
            device, stream = "", HOST
            latest_end_us = start_us
        else:
            device, stream = task.device, task.stream or ("HCCL" if engine == HCCL else "")
            latest_end_us = start_us + _OVERLAP_US
        ends = lane_ends[device, stream]
        level = next((index for index, end_us in enumerate(ends) if end_us <= latest_end_us), len(ends))
        if level and kind == "host":
            continue
        level = min(level, _MAX_LANES - 1)
        ends[level : level + 1] = [start_us + task.duration_us]
        assignments.append((_Lane(device, stream, level), start_us, task, kind))
    return assignments


def _build_trace(profile: Profile, task_nodes: Mapping[int, Node]) -> ProfileTrace:
    trace = ProfileTrace(is_profile=True, basis=profile.basis, has_start_times=not profile.start_time_error)
    assignments = _assign_lanes(profile)
    lanes = sorted({item[0] for item in assignments}, key=lambda lane: (lane.device, lane.stream.zfill(12), lane.level))
    stream_ids = {lane: HOST_STREAM if lane.stream == HOST else index for index, lane in enumerate(lanes)}
    devices = {lane.device for lane in lanes if lane.stream != HOST}
    for lane in lanes:
        title = {HOST: "Host", "HCCL": "HCCL", "": "Device"}.get(lane.stream, f"Stream {lane.stream}")
        if len(devices) > 1 and lane.stream != HOST:
            title = f"{lane.device} · {title}"
        trace.lane_names[stream_ids[lane]] = title
    recorded_tasks: dict[Hashable, RecordedTask] = {}
    for lane, start_us, task, kind in assignments:
        node = task_nodes[id(task)]
        pipe = _get_bounding_pipe(task)
        key = (lane, node.id, pipe)
        if key not in recorded_tasks:
            recorded_tasks[key] = RecordedTask(stream_ids[lane], kind, node, unit=node.engine, bound=pipe)
            trace.execution_modes[node.id] = _get_execution_mode(task)
        trace.slots.append(Slot(recorded_tasks[key], start_us, start_us + task.duration_us))
    # The profiler's own PROFILING_DISABLE task comes long after the work, and is no part of the run.
    trace.end_us = max((slot.end_us for slot in trace.slots if slot.task.kind in WORK_KINDS), default=0.0)
    return trace


def _summarize(profile: Profile) -> dict[str, Any]:
    """Return this kind's keys of `inspect --json`."""
    tasks = [task for task in profile.tasks if task.core != HOST]
    launch_counts = Counter(task.type for task in tasks)
    totals_us: defaultdict[str, float] = defaultdict(float)
    for task in tasks:
        totals_us[task.type] += task.duration_us
    return {
        **profile.summary,
        "times": profile.basis,
        "has_start_times": not profile.start_time_error,
        "streams": sorted({task.stream or "N/A" for task in tasks}),
        "pipes": _compute_pipe_ratios(profile.tasks),
        "op_types": [
            {"type": op_type, "runs": launch_counts[op_type], "total_us": round(total_us, 3)}
            for op_type, total_us in sorted(totals_us.items(), key=lambda item: -item[1])
        ],
    }
