"""Build a chart with one lane per stream or runtime thread, in the JSON form that `chart.js` draws."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.analysis.history.task_nodes import find_compute_node, format_task_type
from engine.analysis.performance.critical_path import find_critical_path
from engine.artifact import Artifact
from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, Plan, Task, format_stream_name
from engine.emulator.timing.runtime_phases import schedule_phases
from engine.emulator.timing.task_cost import RecordedTask
from engine.emulator.timing.trace import Phase, Slot, Trace
from engine.ir.graph import Node
from engine.target.chip import ENGINE_LABELS, HCCL
from workbench.presenters.graph.colors import NodeStyle, get_op_class_style

type Chart = dict[str, Any]
type KernelPainter = Callable[[Node], NodeStyle]
type _Signal = tuple[str, int | None]  # the value of `Task.signal`

_BOX_TOP, _BOX_BOTTOM = 0.22, 0.78  # as fractions of the lane height


class _Record(NamedTuple):
    """An execution of a task that records an event or a notify."""

    signal: _Signal
    time_us: float
    stream: int


def build_box(node: Node, title: str, x_range: Sequence[float], y_range: Sequence[float], paint: NodeStyle) -> Chart:
    """Return a box that selects `node` when it is clicked."""
    return {
        "node": str(node.id),
        "x": x_range,
        "y": y_range,
        "colour": paint.color,
        "legend": paint.legend,
        "title": title,
        "name": node.name,
    }


def build_lane_chart(
    artifact: Artifact, trace: Trace, slots: Sequence[Slot], paint_kernel: KernelPainter, *, is_logical: bool = False
) -> Chart:
    """Return a lane for each stream of `slots`, and an arrow for each event and each stream activation.

    A task has one box, however often it runs. `runs` is a flat list of (box index, start, end) triples.
    With `is_logical`, a split stream shares the lane of its origin.
    """
    return _LaneChartBuilder(artifact, trace, slots, paint_kernel, is_logical=is_logical).build()


class _LaneChartBuilder:
    def __init__(
        self, artifact: Artifact, trace: Trace, slots: Sequence[Slot], paint_kernel: KernelPainter, *, is_logical: bool
    ) -> None:
        self._artifact = artifact
        self._trace = trace
        self._slots = slots
        self._paint_kernel = paint_kernel

        plan = artifact.plan
        streams = {slot.task.stream for slot in slots} or {0}
        origins = plan.all_split_origins if is_logical else {}
        self._lane_streams = sorted({origins.get(stream, stream) for stream in streams})
        self._lane_indexes = {stream: self._lane_streams.index(origins.get(stream, stream)) for stream in streams}
        self._critical_tasks: set[Task] = set()
        if len(streams) > 1 and not trace.is_profile:
            self._critical_tasks = {slot.task for slot in find_critical_path(trace.slots)}
        self._redundant_signals = {
            (plan.signal, sync.event) for subplan in plan.iter_plans() for sync in subplan.syncs if sync.is_redundant
        }

        self._lane_units = defaultdict[int, dict[str, None]](dict)  # an ordered set for each lane index
        self._boxes: list[Chart] = []
        self._arrows: list[Chart] = []

    def build(self) -> Chart:
        box_indexes: dict[Task, int] = {}
        runs: list[float] = []
        latest_records: dict[_Signal, _Record] = {}
        awaited_records = defaultdict[int, list[_Record]](list)  # by stream, since its last box
        for task, start_us, end_us in self._slots:
            if task.kind in RECORD_KINDS:
                latest_records[task.signal] = _Record(task.signal, start_us, task.stream)
            elif task.kind in WAIT_KINDS:
                awaited_records[task.stream].append(latest_records[task.signal])
            else:
                if task.stream in awaited_records:
                    self._add_event_arrows(awaited_records.pop(task.stream), start_us, task.stream)
                if task not in box_indexes:
                    box_indexes[task] = len(self._boxes)
                    self._add_box(task)
                runs += box_indexes[task], round(start_us, 3), round(end_us, 3)
            if task.kind == "stream_active":
                for target_stream in task.targets:
                    self._add_arrow((end_us, end_us), task.stream, target_stream, "active")
        return {
            "width": max((slot.end_us for slot in self._slots), default=0) or 1,
            "height": len(self._lane_streams),
            "lanes": self._build_lane_labels(),
            "boxes": self._boxes,
            "runs": runs,
            "arrows": self._arrows,
            "marks": self._build_marks(),
        }

    def _add_box(self, task: Task) -> None:
        lane_index = self._lane_indexes[task.stream]
        node = find_compute_node(self._artifact, task.node)
        y_range = (lane_index + _BOX_TOP, lane_index + _BOX_BOTTOM)
        box = build_box(node, format_task_type(task), (), y_range, self._paint_task(task))
        if task in self._critical_tasks:
            box["critical"] = True
        self._boxes.append(box)
        if unit := _get_unit_label(task):
            self._lane_units[lane_index][unit] = None

    def _paint_task(self, task: Task) -> NodeStyle:
        if task.kind.startswith("kernel"):
            return self._paint_kernel(task.node)
        if task.kind == "host" and isinstance(task, RecordedTask):
            return NodeStyle("grey", "Host call")
        if task.kind == "host":
            paint = get_op_class_style(task.node)
            return NodeStyle(paint.color, f"Host: {paint.legend.lower()}")
        if task.kind in ("memcpy", "memset"):
            return NodeStyle("cyan", "Copy or clear")
        return NodeStyle("pink", "Control")

    def _add_event_arrows(self, records: Sequence[_Record], start_us: float, stream: int) -> None:
        """Add an arrow from each of `records` to a task. They end at one point, so the first has the label of all."""
        first_signal = records[0].signal
        label = f"{first_signal[0]} {', '.join(str(record.signal[1]) for record in records)}"
        for record in records:
            self._add_arrow(
                (record.time_us, start_us),
                record.stream,
                stream,
                label if record.signal == first_signal else "",
                is_redundant=record.signal in self._redundant_signals,
            )

    def _add_arrow(
        self,
        x_range: Sequence[float],
        source_stream: int,
        target_stream: int,
        label: str,
        *,
        is_redundant: bool = False,
    ) -> None:
        source_lane = self._lane_indexes[source_stream]
        target_lane = self._lane_indexes.get(target_stream, source_lane)
        if source_lane == target_lane:
            return
        if source_lane < target_lane:
            y_range = (source_lane + _BOX_BOTTOM, target_lane + _BOX_TOP)
        else:
            y_range = (source_lane + _BOX_TOP, target_lane + _BOX_BOTTOM)
        self._arrows.append({"x": x_range, "y": y_range, "label": label, "spare": is_redundant})

    def _build_lane_labels(self) -> list[list[str]]:
        """Return the title and the subtitle of each lane."""
        return [
            [
                self._trace.lane_names.get(stream) or format_stream_name(stream),
                _describe_stream(self._artifact.plan, stream) or " + ".join(self._lane_units[lane_index]),
            ]
            for lane_index, stream in enumerate(self._lane_streams)
        ]

    def _build_marks(self) -> list[Chart]:
        if self._slots is not self._trace.slots:  # the marks have the times of the trace's own slots
            return []
        return [
            {
                "x": slot.end_us,
                "y": self._lane_indexes[slot.task.stream] + _BOX_TOP,
                "kind": kind,
                "name": slot.task.node.name,
                "text": text,
            }
            for slot, kind, text in self._trace.marks
        ]


def _get_unit_label(task: Task) -> str | None:
    if task.kind == "kernel":
        return ENGINE_LABELS.get(task.node.engine)
    if task.kind == "kernel_share":
        return "HCCL" if task.node.engine == HCCL else "vector cores"
    return None


def _describe_stream(plan: Plan, stream: int) -> str:
    """Return why `stream` exists if it is attached, split or labelled by the user, and else an empty string."""
    for kernel_id, attached_stream in plan.attached_streams.items():
        if attached_stream == stream:
            return f"attached to {plan.all_streams[kernel_id]}"
    if stream in plan.all_split_origins:
        return f"continues {plan.all_split_origins[stream]}"
    labels = (subplan.user_labels[stream] for subplan in plan.iter_plans() if stream in subplan.user_labels)
    label = next(labels, "")
    return f"label {label}" if label else ""


def add_phase_lanes(chart: Chart, trace: Trace) -> Chart:
    """Return `chart` with lanes for the runtime's phases. Loading ends where the first run begins.

    The `boxes` and `runs` of `chart` are extended in place.
    """
    run_start_us = min((start_us for start_us, _ in trace.phases), default=0.0)
    load_duration_us = sum(phase.duration_us for phase in trace.load_phases)
    load_phases = schedule_phases(trace.load_phases, run_start_us - load_duration_us)
    lane_indexes: dict[str, int] = {}
    box_indexes: dict[tuple[str, str], int] = {}
    for start_us, phase in (*load_phases, *trace.phases):
        lane_index = lane_indexes.setdefault(phase.lane, chart["height"] + len(lane_indexes))
        key = (phase.name, phase.text)
        if key not in box_indexes:
            box_indexes[key] = len(chart["boxes"])
            chart["boxes"].append(_build_phase_box(phase, lane_index, is_loading=phase in trace.load_phases))
        chart["runs"] += box_indexes[key], start_us, start_us + phase.duration_us

    end_us = max([chart["width"], *(start_us + phase.duration_us for start_us, phase in trace.phases)])
    lane_labels = [*chart["lanes"], *([title, "on the host"] for title in lane_indexes)]
    return {
        **chart,
        "unit": "µs",
        "lanes": lane_labels,
        "height": len(lane_labels),
        "start": load_phases[0][0] if load_phases else run_start_us,
        "width": end_us,
        "span": [run_start_us, end_us],
    }


def _build_phase_box(phase: Phase, lane_index: int, *, is_loading: bool) -> Chart:
    return {
        "node": "",
        "title": phase.name,
        "name": phase.text,
        "y": (lane_index + _BOX_TOP, lane_index + _BOX_BOTTOM),
        "colour": "grey" if is_loading else "indigo",
        "legend": "Loading" if is_loading else "Run stage",
    }


def append_lanes(chart: Chart, other: Chart) -> None:
    """Add the lanes of `other` below those of `chart`, in place. The added boxes select no node."""
    lane_offset = chart["height"]
    runs = list(other["runs"])
    runs[::3] = [box_index + len(chart["boxes"]) for box_index in runs[::3]]
    chart["runs"] += runs
    for box in other["boxes"]:
        chart["boxes"].append(box | {"y": [y + lane_offset for y in box["y"]], "node": "none" if box["node"] else ""})
    chart["arrows"] += [arrow | {"y": [y + lane_offset for y in arrow["y"]]} for arrow in other["arrows"]]
    chart["marks"] += [mark | {"y": mark["y"] + lane_offset} for mark in other["marks"]]
    chart["lanes"] += other["lanes"]
    chart["height"] += other["height"]
    chart["start"] = min(chart["start"], other["start"])
    chart["width"] = max(chart["width"], other["width"])
