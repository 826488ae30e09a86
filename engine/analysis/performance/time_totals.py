"""Sum the task times of a trace: by task, by op type, and for the whole run."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from engine.analysis.history.task_nodes import format_task_type
from engine.analysis.performance.measured_advice import compute_busy_us
from engine.compiler.schedule.plan import WORK_KINDS, Task
from engine.emulator.timing.task_cost import RecordedTask, compute_task_costs
from engine.emulator.timing.trace import Slot, Trace
from engine.ir.graph import Node
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.registry import GE_PREFIX
from engine.target.chip import Chip


@dataclass(frozen=True)
class TaskTotal:
    """All executions of one kernel, copy or clear."""

    task: Task
    type_name: str  # for a fused kernel, the types of its members joined by "+"
    first_start_us: float
    total_us: float
    run_count: int
    bound: str  # the resource that limits it


@dataclass(frozen=True)
class TypeTotal:
    type_name: str
    total_us: float
    run_count: int
    share: float  # of the summed time of all types


@dataclass(frozen=True)
class KernelTotals:
    """All kernel executions of a run."""

    run_count: int
    total_us: float
    conversion_us: float  # in Cast and TransData
    slowest_node: Node | None
    slowest_us: float


def compute_task_totals(trace: Trace, chip: Chip) -> list[TaskTotal]:
    """Return a total for each distinct device task of `trace`, in the order of their first executions."""
    costs = compute_task_costs(trace.slots, chip)
    first_slots: dict[Hashable, Slot] = {}
    totals_us = defaultdict[Hashable, float](float)
    run_counts = Counter[Hashable]()
    for slot in trace.slots:
        if slot.task in costs:
            key = slot.task.key
            first_slots.setdefault(key, slot)
            totals_us[key] += slot.end_us - slot.start_us
            run_counts[key] += 1

    totals = []
    for key, (task, start_us, _) in first_slots.items():
        bound = task.bound if isinstance(task, RecordedTask) else costs[task].bound
        totals.append(TaskTotal(task, format_task_type(task), start_us, totals_us[key], run_counts[key], bound))
    return totals


def compute_type_totals(task_totals: Iterable[TaskTotal]) -> list[TypeTotal]:
    """Return the totals by descending time. As in msprof, a fused kernel counts under its first member's type."""
    groups = defaultdict[str, list[TaskTotal]](list)
    for total in task_totals:
        groups[total.type_name.partition("+")[0]].append(total)
    totals_us = {name: sum(total.total_us for total in group) for name, group in groups.items()}
    overall_us = sum(totals_us.values()) or 1
    return [
        TypeTotal(name, totals_us[name], sum(total.run_count for total in groups[name]), totals_us[name] / overall_us)
        for name in sorted(groups, key=lambda name: (-totals_us[name], name))
    ]


def compute_kernel_totals(trace: Trace) -> KernelTotals:
    runs = [(task.node, end_us - start_us) for task, start_us, end_us in trace.slots if task.kind == "kernel"]
    slowest_node, slowest_us = max(runs, key=lambda run: run[1], default=(None, 0))
    return KernelTotals(
        run_count=len(runs),
        total_us=sum(duration_us for _, duration_us in runs),
        conversion_us=sum(duration_us for node, duration_us in runs if _is_conversion(node)),
        slowest_node=slowest_node,
        slowest_us=slowest_us,
    )


def compute_idle_us(trace: Trace) -> float:
    """Return the time during which no stream executes a kernel, copy or clear."""
    work_slots = [slot for slot in trace.slots if slot.task.kind in WORK_KINDS]
    return max(trace.end_us - compute_busy_us(work_slots), 0)


def compute_launch_overhead_us(trace: Trace, chip: Chip) -> float:
    """Return the part of the modelled kernel time that does not depend on tensor sizes."""
    costs = compute_task_costs(trace.slots, chip)
    return sum(costs[slot.task].launch_us for slot in trace.slots if slot.task.kind == "kernel")


def _is_conversion(node: Node) -> bool:
    return node.op.removeprefix(GE_PREFIX) in (CAST, TRANS_DATA)
