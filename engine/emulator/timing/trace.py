"""The trace of a run: the start and end times of its tasks and runtime phases."""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, overload

from engine.compiler.schedule.memory.sizes import get_block_size, round_to_block_size
from engine.compiler.schedule.plan import WORK_KINDS, Buffer, Task
from engine.ir.graph import WHILE, Node, Port

BranchSelector = Callable[[Task], int]  # the index that a switch reads


class Slot(NamedTuple):
    task: Task
    start_us: float
    end_us: float


class SlotLog(Sequence[Slot]):
    """Slots in 24 bytes each, a fifth of a list's size, so that a loop's millions of tasks can all be kept."""

    def __init__(self) -> None:
        self._tasks, self._starts_us, self._ends_us = list[Task](), array("d"), array("d")

    def append(self, slot: Slot) -> None:
        self._tasks.append(slot.task)
        self._starts_us.append(slot.start_us)
        self._ends_us.append(slot.end_us)

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[Slot]:
        # tuple.__new__ is several times faster than Slot._make, which runs Python code for each slot.
        return map(partial(tuple.__new__, Slot), zip(self._tasks, self._starts_us, self._ends_us, strict=True))

    @overload
    def __getitem__(self, index: int) -> Slot: ...

    @overload
    def __getitem__(self, index: slice) -> list[Slot]: ...

    def __getitem__(self, index: int | slice) -> Slot | list[Slot]:
        if isinstance(index, slice):
            return list(map(Slot, self._tasks[index], self._starts_us[index], self._ends_us[index], strict=True))
        return Slot(self._tasks[index], self._starts_us[index], self._ends_us[index])


class Mark(NamedTuple):
    slot: Slot
    kind: str  # "overflow", "dump" or "print"
    text: str


class Phase(NamedTuple):
    """A stage of loading or of a run, on the host."""

    name: str  # as GE's profiler has it
    duration_us: float
    size_bytes: int  # the bytes that it moves
    text: str
    lane: str = "Runtime"  # a queue's copies overlap the runs, so they have their own


class ResourceReservation(NamedTuple):
    """A task's reservation of a compute unit that the streams share."""

    unit: str
    launch_us: float  # its launch, which needs none of the unit
    busy_us: float  # its work, times the share of the unit's cores that it uses


@dataclass
class Trace:
    """What a run did. A buffer's `first` and `last` count among `kernels`."""

    slots: list[Slot] | SlotLog = field(default_factory=SlotLog)
    end_us: float = 0.0
    kernels: list[Node] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    feature_bytes: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    marks: list[Mark] = field(default_factory=list)
    load_phases: list[Phase] = field(default_factory=list)
    phases: list[tuple[float, Phase]] = field(default_factory=list)  # each with its start
    is_profile: bool = False  # read from one, so its tasks have times and little else
    basis: str = "modelled"  # or "measured"
    lane_names: dict[int, str] = field(default_factory=dict)  # of the streams whose numbers are only ours


def build_default_branch_selector() -> BranchSelector:
    """Return a selector for runs without data: the then-branch, the last gear, one iteration per loop."""
    answers: defaultdict[Task, Iterator[int]] = defaultdict(lambda: itertools.cycle((1, 0)))
    return lambda task: next(answers[task]) if task.node.op == WHILE else len(task.targets) - 1


def build_planned_trace(tasks: Sequence[Task], feature_bytes: int) -> Trace:
    """The feature memory of a task list, with all its branches one after another, and no slots yet."""
    trace, spans = Trace(feature_bytes=feature_bytes), dict[Port, Buffer]()
    for task in (task for task in tasks if task.kind in WORK_KINDS):
        kernel_index = len(trace.kernels)
        operands = (*task.reads, *task.writes, task.workspace)
        for operand in (operand for operand in operands if operand and operand.space == "feature"):
            known = spans.get(operand.tensor)
            if known:
                size, first = known.size_bytes, known.first_position
            else:
                size = operand.desc.storage_bytes if operand is task.workspace else get_block_size(operand.desc)
                first = kernel_index
            _, rows, pitch = operand.tensor_slice or (0, 0, 0)
            size = max(size, round_to_block_size(rows * pitch))
            last = kernel_index - (operand.tensor == task.overwritten_tensor)
            spans[operand.tensor] = Buffer(operand.tensor, "feature", operand.base_offset, size, first, last)
        trace.kernels.append(task.node)
    trace.buffers = list(spans.values())
    return trace


def format_duration(microseconds: float) -> str:
    return f"{microseconds:.1f} µs" if microseconds < 1000 else f"{microseconds / 1000:,.2f} ms"
