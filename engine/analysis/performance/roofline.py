"""Compute the roofline: the modelled throughput and arithmetic intensity of each AI Core kernel."""

from dataclasses import dataclass

from engine.emulator.timing.task_cost import compute_task_cost
from engine.emulator.timing.trace import Trace
from engine.ir.graph import Node
from engine.target.chip import AI_CORE, Chip
from engine.target.storage_formats import CUBE
from engine.target.tiling import count_operations, get_cube_work

_OPERATIONS_PER_MULTIPLY_ADD = 2


@dataclass(frozen=True)
class RooflinePoint:
    node: Node
    uses_cube: bool
    operations_per_byte: float
    tops: float  # 10^12 operations per second


@dataclass(frozen=True)
class Roof:
    """The nominal throughput limit for operands in one level of memory."""

    terabytes_per_second: float
    peak_tops: float  # of the cube units in float16

    @property
    def ridge_operations_per_byte(self) -> float:
        """The arithmetic intensity above which a kernel is compute-bound."""
        return self.peak_tops / self.terabytes_per_second

    def compute_limit_tops(self, operations_per_byte: float) -> float:
        return min(operations_per_byte * self.terabytes_per_second, self.peak_tops)


@dataclass(frozen=True)
class Roofline:
    main_memory_roof: Roof
    l2_roof: Roof
    points: tuple[RooflinePoint, ...]


def compute_roofline(trace: Trace, chip: Chip) -> Roofline:
    """Return the roofs of `chip`, and a point for each AI Core kernel of `trace` that computes and moves data."""
    points = []
    for task in dict.fromkeys(slot.task for slot in trace.slots):
        if task.kind != "kernel" or task.node.engine != AI_CORE:
            continue
        cost = compute_task_cost(task, chip)
        operation_count = sum(_count_scalar_operations(member, chip) for member in task.node.members)
        if operation_count and cost.moved_bytes:
            point = RooflinePoint(
                task.node,
                uses_cube=bool(get_cube_work(task.node, chip)),
                operations_per_byte=operation_count / cost.moved_bytes,
                tops=operation_count / cost.total_us / 1e6,
            )
            points.append(point)

    teracycles_per_second = chip.cube_cores * chip.megahertz / 1e6  # summed over the cores
    peak_tops = _OPERATIONS_PER_MULTIPLY_ADD * CUBE**3 * teracycles_per_second
    return Roofline(
        main_memory_roof=Roof(chip.memory_rate * teracycles_per_second, peak_tops),
        l2_roof=Roof(chip.l2_rate * teracycles_per_second, peak_tops),
        points=tuple(points),
    )


def _count_scalar_operations(node: Node, chip: Chip) -> float:
    """Like `count_operations`, but a multiply-add on the cube counts as two, as in a chip's TOPS rating."""
    if get_cube_work(node, chip):
        return count_operations(node) * _OPERATIONS_PER_MULTIPLY_ADD
    return count_operations(node)
