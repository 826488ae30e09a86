"""What each kind of task costs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.compiler.schedule.plan import WORK_KINDS, Task
from engine.emulator.timing.trace import ResourceReservation, Slot
from engine.target.chip import AI_CORE, AI_CPU, DVPP, ENGINE_LABELS, FFTS, Chip
from engine.target.cost import Cost, compute_accessed_bytes, compute_traffic, estimate_kernel_cost
from engine.target.tiling import get_tiling

_CACHE_TASK_US, _CPU_CORES = 0.1, 4  # our own round figures


@dataclass(frozen=True, slots=True, eq=False)
class RecordedTask(Task):
    """A task from a CANN file. Its op is not in the registry, so it stores its own cost."""

    cost: Cost = Cost(0)  # noqa: RUF009 (a tuple)
    unit: str = ""  # its engine
    bound: str = ""  # its busiest pipe, where that was measured

    @property
    def title(self) -> str:
        return (
            ENGINE_LABELS[self.unit] + " task"
            if self.kind == "barrier" and self.unit in (DVPP, FFTS)
            else self.node.name
        )


def compute_task_cost(task: Task, chip: Chip) -> Cost:
    if isinstance(task, RecordedTask):
        return task.cost
    if task.kind in ("memcpy", "memset"):
        size = sum(operand.desc.storage_bytes for operand in task.writes or filter(None, task.reads))
        if task.copy in ("H2D", "D2H"):
            return Cost(chip.transfer_us, 0, size / chip.transfer_bytes_per_us, size)
        size *= 2 if task.copy else 1
        return Cost(chip.launch_us, 0, size / chip.memory_rate / chip.cube_cores / chip.megahertz, size)
    if task.kind not in ("kernel", "kernel_share"):
        return Cost(_CACHE_TASK_US if task.kind in ("cmo", "barrier") else chip.event_us)
    if (traffic := task.traffic) is None:
        sizes = compute_accessed_bytes(
            task.node, [operand and operand.desc for operand in task.reads], (operand.desc for operand in task.writes)
        )
        traffic = compute_traffic(sizes, (operand and operand.space == "weight" for operand in task.reads))
    cost = estimate_kernel_cost(task.node, chip, traffic)
    return cost if task.is_launched else cost._replace(launch_us=0.0)


def compute_task_costs(slots: Iterable[Slot], chip: Chip) -> dict[Task, Cost]:
    """Return the cost of each distinct device task in `slots`. Loop iterations share their tasks."""
    return {
        task: compute_task_cost(task, chip)
        for task in dict.fromkeys(slot.task for slot in slots)
        if task.kind in WORK_KINDS
    }


class Timing(NamedTuple):
    durations_us: list[float]
    reservations: list[ResourceReservation | None]


def compute_timing(tasks: Sequence[Task], chip: Chip, *, is_device_shared: bool = False) -> Timing:
    """Return the durations and unit reservations of `tasks`. One stream on an unshared device needs none."""
    costs = [compute_task_cost(task, chip) for task in tasks]
    is_shared = is_device_shared or len({task.stream for task in tasks}) > 1
    reservations = (
        [compute_reservation(task, cost, chip) for task, cost in zip(tasks, costs, strict=True)] if is_shared else []
    )
    return Timing([cost.total_us for cost in costs], reservations)


def compute_reservation(task: Task, cost: Cost, chip: Chip) -> ResourceReservation | None:
    if isinstance(task, RecordedTask):
        return None
    if task.kind in ("memcpy", "memset"):
        unit, share = "copy", 1.0
    elif task.kind != "kernel":
        return None
    elif task.node.engine == AI_CPU:
        unit, share = "AI CPU", 1 / _CPU_CORES
    elif task.node.engine != AI_CORE:
        unit, share = ENGINE_LABELS[task.node.engine], 1.0
    else:
        tiling = get_tiling(task.node, chip)
        unit = tiling.unit if "split_cores" in chip.features else "AI Core"
        share = min(tiling.block_dim / (chip.cube_cores if tiling.unit == "cube" else chip.vector_cores), 1.0)
    return ResourceReservation(unit, cost.launch_us, (cost.total_us - cost.launch_us) * share)
