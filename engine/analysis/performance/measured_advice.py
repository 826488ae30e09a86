"""Find the bottlenecks of a measured profile. It cannot be recompiled, so findings are ranked by their duration."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from engine.analysis.performance.advice import Advice
from engine.analysis.performance.profile_trace import ExecutionMode, ProfileTrace
from engine.compiler.schedule.plan import WORK_KINDS, Task
from engine.emulator.timing.task_cost import RecordedTask
from engine.emulator.timing.trace import Slot, Trace, format_duration
from engine.errors import format_count, format_list
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.registry import get_ge_type
from engine.target.chip import AI_CPU, HCCL

_MIN_TIME_FRACTION = 0.02
_SHORT_US = 5.0
_FINDINGS: list[tuple[Callable[[Task, float], bool], str]] = [
    (lambda task, _: get_ge_type(task.node) in (CAST, TRANS_DATA),
     "converts dtypes and formats. Adjacent ops with the same dtype and format need no conversion"),
    (lambda task, _: task.node.engine == AI_CPU and _has_64_bit_tensor(task),
     "is on the AI CPU with 64-bit tensors. Often int32 or float32 brings such ops to the AI Core"),
    (lambda task, _: task.node.engine == AI_CPU and not _has_64_bit_tensor(task),
     "is on the AI CPU. Check whether the AI Core supports these ops with other dtypes"),
    (lambda task, duration_us: task.kind == "kernel" and duration_us < _SHORT_US and task.node.engine != HCCL,
     f"is in kernels under {_SHORT_US:g} µs, which are mostly overhead. Fusion or a larger batch helps"),
    (lambda task, duration_us: duration_us >= _SHORT_US and _get_busiest_pipe(task) == "scalar",
     "is bound by the scalar pipe, which suggests small or unaligned last axes"),
    (lambda task, duration_us: duration_us >= _SHORT_US and _get_busiest_pipe(task) in ("loads", "stores"),
     "is bound by moving data. Narrower dtypes and fusion reduce the traffic"),
]  # fmt: skip
_IDLE_TEXTS = {
    ExecutionMode.UNKNOWN: "the device is idle. The profile has no Model ID, which would show how tasks are launched",
    ExecutionMode.SINGLE_OP: (
        "the device is idle, and waits for the host to launch single ops. Graph mode launches them together"
    ),
    ExecutionMode.STATIC_GRAPH: (
        "the device is idle before tasks of a compiled graph. Check input copies, synchronization and the host's "
        "work between executions"
    ),
    ExecutionMode.DYNAMIC_GRAPH: (
        "the device is idle before dynamic-shape ops, which the host launches one by one. Static shapes avoid that"
    ),
}
_OUTSIDE_GRAPH_TEXT = "the device is idle before ops that run outside the graph. Move them into it if possible"


def _get_busiest_pipe(task: Task) -> str:
    return task.bound if isinstance(task, RecordedTask) else ""


def _has_64_bit_tensor(task: Task) -> bool:
    dtypes = f"{task.node.attrs.get('input dtypes')};{task.node.attrs.get('output dtypes')}".upper()
    return "INT64" in dtypes or "DOUBLE" in dtypes


def compute_busy_us(slots: Sequence[Slot]) -> float:
    """Return the length of the union of the time intervals of `slots`."""
    total = 0.0
    latest_end_us = float("-inf")
    for _, start, end in sorted(slots, key=lambda slot: slot.start_us):
        total += max(end - max(start, latest_end_us), 0)
        latest_end_us = max(end, latest_end_us)
    return total


def _find_stalls(trace: ProfileTrace, work: list[Slot], computing: list[Slot]) -> dict[str, float]:
    """Return the time in which nothing computes, by cause. A gap is attributed to the task that ends it."""
    # A task-level profile splits a collective into transfers and the waits for its peers, on the same streams.
    hccl_streams = {slot.task.stream for slot in work if slot.task.node.engine == HCCL}
    peer_waits = [
        slot
        for slot in trace.slots
        if slot.task.stream in hccl_streams and slot.task.node.attrs.get("core") == "NOTIFY_WAIT"
    ]
    stalls = defaultdict[str, float](float)
    stalls["is communication that does not overlap computation"] = compute_busy_us(work) - compute_busy_us(computing)
    idle_texts = dict(_IDLE_TEXTS)
    if {ExecutionMode.STATIC_GRAPH, ExecutionMode.DYNAMIC_GRAPH} & set(trace.execution_modes.values()):
        idle_texts[ExecutionMode.SINGLE_OP] = _OUTSIDE_GRAPH_TEXT
    active = [
        Slot(task, max(start, 0), min(end, trace.end_us))
        for task, start, end in (*work, *peer_waits)
        if end >= 0 and start <= trace.end_us
    ]
    stalls["the device waits for other ranks in a collective. Compare the ranks' profiles to find the late one"] = (
        compute_busy_us(active) - compute_busy_us(work)
    )
    previous_end = 0.0
    for task, start, end in sorted(active, key=lambda slot: slot.start_us):
        stalls[idle_texts[trace.execution_modes[task.node.id]]] += max(start - previous_end, 0)
        previous_end = max(previous_end, end)
    return stalls


def find_measured_advice(trace: Trace) -> list[Advice]:
    assert isinstance(trace, ProfileTrace)
    work = [slot for slot in trace.slots if slot.task.kind in WORK_KINDS]
    computing = [slot for slot in work if slot.task.node.engine != HCCL]
    total_us = trace.end_us or 1
    total_label = "the time" if trace.has_start_times else "the summed task time"
    stalls = _find_stalls(trace, work, computing) if trace.has_start_times else {}
    findings: list[tuple[float, str, int | None]] = [(time_us, text, None) for text, time_us in stalls.items()]
    for applies, text in _FINDINGS:
        if slots := [slot for slot in computing if applies(slot.task, slot.end_us - slot.start_us)]:
            types = Counter[str]()
            for task, start, end in slots:
                types[get_ge_type(task.node)] += end - start  # type: ignore[assignment]
            kernels_text = (
                f"{format_count(len(slots), 'kernel')}: {format_list([name for name, _ in types.most_common()], 3)}"
            )
            findings.append(
                (
                    compute_busy_us(slots),
                    f"{text} ({kernels_text})",
                    max(slots, key=lambda slot: slot.end_us - slot.start_us).task.node.id,
                )
            )
    return [
        Advice(f"{time_us / total_us:.0%} of {total_label}, {format_duration(time_us)}, {text}.", node=node)
        for time_us, text, node in sorted(findings, key=lambda finding: -finding[0])
        if time_us > _MIN_TIME_FRACTION * total_us
    ]
