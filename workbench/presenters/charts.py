"""Build the charts of the Streams, Memory, Timeline and Executor pages, in the JSON form that `chart.js` draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from engine.analysis.memory.blocks import iter_memory_blocks
from engine.analysis.memory.usage import compute_live_bytes
from engine.analysis.performance.tracks import Track, build_memory_track, build_unit_tracks
from engine.artifact import Artifact
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.plan import HOST_STREAM, RECORD_KINDS, WAIT_KINDS
from engine.emulator.session import MAX_SLOTS
from engine.emulator.timing.scheduler import simulate_tasks
from engine.emulator.timing.trace import Slot, Trace
from engine.ir.graph import Node
from engine.ops.registry import format_ge_types
from engine.target.chip import AI_CORE, AI_CPU, ENGINE_LABELS
from workbench.presenters.graph.colors import NodeStyle, get_op_class_style
from workbench.presenters.lane_chart import Chart, add_phase_lanes, append_lanes, build_box, build_lane_chart

_INITIAL_STEP_COUNT = 11  # the steps in the initial viewport, few enough that each box has room for its name
_MAX_TRACK_POINTS = 20_000
_SYNC_KINDS = (*RECORD_KINDS, *WAIT_KINDS)
_ENGINE_COLORS = {AI_CORE: "blue", AI_CPU: "orange"}


def build_streams_chart(artifact: Artifact, trace: Trace, *, is_logical: bool = False) -> Chart:
    """Return a chart of task order, not time: every task takes one step, and no jump is taken."""
    plan = artifact.plan
    if plan.is_dynamic:
        tasks = (slot.task for slot in trace.slots[:MAX_SLOTS])
        device_tasks = (task for task in tasks if task.stream != HOST_STREAM and task.kind not in _SYNC_KINDS)
        slots = [Slot(task, step, step + 1) for step, task in enumerate(device_tasks)]
    else:
        slots = simulate_tasks(plan.tasks, [float(task.kind not in _SYNC_KINDS) for task in plan.tasks])
    chart = build_lane_chart(artifact, trace, slots, _paint_by_engine, is_logical=is_logical)
    # The initial viewport starts shortly before the first arrow.
    first_step = max(chart["arrows"][0]["x"][0] - 3, 0) if chart["arrows"] else 0
    return {**chart, "unit": "step", "span": [first_step, first_step + _INITIAL_STEP_COUNT]}


def _paint_by_engine(node: Node) -> NodeStyle:
    return NodeStyle(_ENGINE_COLORS.get(node.engine, "pink"), ENGINE_LABELS.get(node.engine, "Kernel"))


def build_timeline_chart(artifact: Artifact, trace: Trace) -> Chart:
    """Return the stream lanes, followed by the runtime's phases and the tracks. The device starts at time 0."""
    trace = _truncate_trace(trace)
    chart = build_lane_chart(artifact, trace, trace.slots, get_op_class_style)
    if artifact.timing and artifact.timing.origin != "cost_model":
        start_us = min([0, *chart["runs"][1::3]])
        return {**chart, "unit": "µs", "basis": trace.basis, "start": start_us, "span": [0, trace.end_us]}

    memory_track = build_memory_track(trace)
    peak_bytes = memory_track.values.max(initial=0)
    tracks = [_serialize_track("Feature memory", memory_track, peak_bytes, "bytes", np.maximum)]
    for unit_name, track in build_unit_tracks(trace, artifact.options.chip).items():
        tracks.append(_serialize_track(unit_name[0].upper() + unit_name[1:], track, 1, "share"))
    return {**add_phase_lanes(chart, trace), "tracks": tracks}


def build_stacked_chart(runs: Sequence[tuple[str, Artifact, Trace]]) -> Chart:
    """Return the timelines of `(label, artifact, trace)` runs on one axis. Only the first run's boxes select nodes."""
    charts = []
    for label, artifact, full_trace in runs:
        trace = _truncate_trace(full_trace)
        chart = add_phase_lanes(build_lane_chart(artifact, trace, trace.slots, get_op_class_style), trace)
        if len(runs) > 1:
            chart["lanes"] = [[title, label] for title, _ in chart["lanes"]]
        charts.append(chart)
    for chart in charts[1:]:
        append_lanes(charts[0], chart)
    return charts[0]


def _truncate_trace(trace: Trace) -> Trace:
    """Return the first `MAX_SLOTS` slots of an emulated run. A profile is not truncated."""
    if trace.is_profile or len(trace.slots) <= MAX_SLOTS:
        return trace
    slots = trace.slots[:MAX_SLOTS]
    end_us = max(slot.end_us for slot in slots)
    phases = [(start_us, phase) for start_us, phase in trace.phases if start_us <= end_us]
    return replace(trace, slots=slots, end_us=end_us, phases=phases)


def _serialize_track(title: str, track: Track, maximum: float, unit: str, reducer: np.ufunc | None = None) -> Chart:
    if len(track.times_us) > _MAX_TRACK_POINTS:
        track = _downsample_track(track, reducer)
    return {
        "title": title,
        "unit": unit,
        "top": float(maximum),
        "times": track.times_us.round(3).tolist(),
        "values": track.values.round(3).tolist(),
    }


def _downsample_track(track: Track, reducer: np.ufunc | None) -> Track:
    """Merge groups of adjacent points with `reducer`, or to their time-weighted mean if it is None."""
    times_us, values = track
    group_starts = np.arange(0, len(times_us) - 1, math.ceil(len(times_us) / _MAX_TRACK_POINTS))
    group_times_us = times_us[[*group_starts, -1]]
    if reducer:
        group_values = reducer.reduceat(values, group_starts)
    else:
        group_values = np.add.reduceat(values[:-1] * np.diff(times_us), group_starts) / np.diff(group_times_us)
    return Track(group_times_us, np.append(group_values, 0))


def build_memory_chart(artifact: Artifact, trace: Trace) -> Chart:
    """Return a box for each block: its lifetime in kernels by its address range in bytes."""
    boxes = []
    for buffer, node, _ in iter_memory_blocks(artifact, trace):
        lifetime = (buffer.first_position, buffer.last_position + 1)
        address_range = (buffer.offset, buffer.offset + buffer.size_bytes)
        boxes.append(build_box(node, format_ge_types(node), lifetime, address_range, get_op_class_style(node)))
    live_bytes = compute_live_bytes(trace)
    chart: Chart = {
        "unit": "kernel",
        "width": len(trace.kernels) or 1,
        "height": trace.feature_bytes or 1,
        "boxes": boxes,
        "arrows": [],
        "curve": live_bytes,
        "marker": 0,
        "limit": 0,
    }
    if peak_bytes := max(live_bytes, default=0):
        chart["marker"] = {"at": live_bytes.index(peak_bytes), "label": f"peak: {format_bytes(peak_bytes)} live"}
        chart["limit"] = {"at": artifact.plan.lower_bound_bytes or peak_bytes, "label": "lower bound"}
    return chart


CHART_BUILDERS: dict[str, Callable[[Artifact, Trace], Chart]] = {
    "streams": build_streams_chart,
    "logical": partial(build_streams_chart, is_logical=True),
    "memory": build_memory_chart,
    "timeline": build_timeline_chart,
}
