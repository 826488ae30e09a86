"""One run on the device: its tasks read and write memory, and leave a trace."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from engine.compiler.schedule.dataflow import is_atomic
from engine.compiler.schedule.plan import Task, format_stream_name
from engine.emulator.activation_tables import ActivationTables
from engine.emulator.kernels import DumpCallback, Overflow, needs_wide_inputs, run_kernel
from engine.emulator.memory.arenas import Memory
from engine.emulator.memory.buffers import POISON
from engine.emulator.memory.checker import MemoryChecker
from engine.emulator.race_search import RaceSearch, TaskOrder
from engine.emulator.timing.scheduler import Peers, Program, run_program
from engine.emulator.timing.task_cost import Timing, compute_task_cost
from engine.emulator.timing.trace import Mark, Slot, Trace, format_duration
from engine.errors import DeviceError, raise_if_cancelled
from engine.ir.graph import WHILE, Node
from engine.ir.tensor import Array, format_shape
from engine.limits import check_iteration_count
from engine.ops.collectives import bind_to_rank
from engine.ops.printing import capture_kernel_prints
from engine.target.chip import AI_CPU, Chip

TaskProbe = Callable[[Task, "Session", bool], None]  # sees each task that writes, before it (False) and after it (True)
MAX_SLOTS = 200_000  # of a longer run, charts show only the start; tables and exported files have every task


@dataclass(frozen=True)
class Execution:
    outputs: dict[str, Array]
    overflows: list[Overflow]  # the first of each node
    trace: Trace
    printed: list[tuple[Node, str]]
    race_search: RaceSearch | None = None


@dataclass
class Session:
    memory: Memory
    chip: Chip
    trace: Trace
    dump: DumpCallback | None = None
    cancel: threading.Event | None = None
    checker: MemoryChecker | None = None
    member_dump: DumpCallback | None = None
    probe: TaskProbe | None = None
    deadline_us: float = math.inf
    activations: ActivationTables | None = None
    follow_streams: Mapping[Task, range] = field(default_factory=dict)  # that each collective activates
    printed: list[tuple[Node, str]] = field(default_factory=list)  # by users' kernels

    def __post_init__(self) -> None:
        self._overflows: dict[int, Overflow] = {}
        self._iteration_counts: dict[Task, int] = {}
        self.pending_prints: dict[Hashable, list[str]] = {}  # of the tasks in progress
        self.marks: dict[Hashable, dict[str, str]] = {}  # of the tasks in progress, by kind; they go on the timeline

    def build_execution(self, outputs: dict[str, Array]) -> Execution:
        return Execution(outputs, list(self._overflows.values()), self.trace, self.printed)

    def build_program(
        self,
        tasks: Sequence[Task],
        timing: Timing,
        record: Callable[[Slot], None] | None = None,
        *,
        label: str = "",
        rank: int = 0,
        priority: int = 0,
        collective_keys: Mapping[int, Hashable] | None = None,
    ) -> Program:
        """Build a Program in which a task reads its inputs when it starts, and writes its outputs when it ends."""
        running: dict[Task, list[Array]] = {}

        def on_start(task: Task, peers: Peers) -> None:
            if task.writes:
                running[task] = self.start_task(task, peers)

        def on_end(slot: Slot) -> None:
            if slot.task.writes:
                self.finish_task(slot.task, running.pop(slot.task))
            (record or self.record_slot)(slot)

        return Program(
            tasks,
            timing.durations_us,
            on_end,
            on_start,
            self._read_index,
            timing.reservations,
            owner=self,
            label=label,
            rank=rank,
            priority=priority,
            collective_keys=collective_keys or {},
        )

    def run_tasks(self, tasks: Sequence[Task], timing: Timing, start_us: float = 0.0) -> float:
        """Run `tasks` from `start_us`, and return the end time of the last task."""
        return run_program(self.build_program(tasks, timing), start_us, self.deadline_us)

    def run_tasks_in_order(self, order: TaskOrder, tasks: Sequence[Task], timing: Timing) -> None:
        """Compute in `order`, and then record the same path through `tasks` with their modelled `timing`."""
        program = self.build_program(
            order.tasks, Timing(list(order.durations), []), lambda _: raise_if_cancelled(self.cancel, "run")
        )
        choices = defaultdict[Task, deque[int]](deque)

        def record_branch(task: Task) -> int:
            choices[task].append(self._read_index(task))
            return choices[task][-1]

        run_program(replace(program, select_branch=record_branch))
        replay = Program(
            tasks,
            timing.durations_us,
            self.record_slot,
            None,
            lambda task: choices[task].popleft(),
            timing.reservations,
        )
        run_program(replay, 0.0, self.deadline_us)

    def record_slot(self, slot: Slot) -> None:
        raise_if_cancelled(self.cancel, "run")
        if slot.end_us > self.deadline_us:
            raise DeviceError(
                f"The run timed out after {format_duration(self.deadline_us)}. "
                f"{format_stream_name(slot.task.stream)} is running {slot.task.title}."
            )
        for stream in self.follow_streams.get(slot.task, ()):
            start = slot.end_us - compute_task_cost(slot.task, self.chip).total_us
            self.record_slot(Slot(Task(stream, "kernel_share", slot.task.node), start, slot.end_us))
        self.trace.end_us = max(self.trace.end_us, slot.end_us)
        self.trace.counts[slot.task.copy or slot.task.kind] += 1
        marks = self.marks.pop(slot.task.key, {}) if self.marks else {}
        self.trace.slots.append(slot)
        if marks and len(self.trace.slots) <= MAX_SLOTS:
            self.trace.marks += (Mark(slot, kind, text) for kind, text in marks.items())

    def add_mark(self, task: Task, kind: str, text: str) -> None:
        self.marks.setdefault(task.key, {}).setdefault(kind, text)

    def get_overflow_message(self, task: Task) -> str:
        return self.marks.get(task.key, {}).get("overflow", "")

    def start_task(self, task: Task, peers: Peers = ()) -> list[Array]:
        if task.workspace:  # its contents are undefined after the task
            self.memory.get_bytes(task.workspace).fill(POISON)
            if self.checker:
                self.checker.record_write(task.workspace)
        self._verify_reads(task)
        if self.probe:
            self.probe(task, self, False)
        if task.kind == "memcpy":
            return [self.memory.read(operand).copy() for operand in task.reads if operand]
        if task.kind == "memset":
            return [np.zeros(operand.desc.origin_shape, operand.desc.dtype) for operand in task.writes]
        if self.activations and not self.member_dump and (results := self.activations.look_up_results(task)):
            return results
        wide = needs_wide_inputs(task.node)
        inputs = [self.memory.read(operand, wide=wide) if operand else None for operand in task.reads]
        if self.memory.lazy_tables and task.node.op == "Gather" and task.reads[0]:
            self.memory.page_in(task.reads[0], np.asarray(inputs[1]))
        overflows: list[Overflow] = []
        node = task.node
        if peers:
            inputs = [peer.owner.memory.read(peer_task.reads[0], wide=wide) for peer, peer_task in peers]
            node = bind_to_rank(node, [peer.owner for peer, _ in peers].index(self), len(peers))
        with capture_kernel_prints(lambda text: self._print(task, text)) if node.engine == AI_CPU else nullcontext():
            results = run_kernel(node, inputs, self.chip, overflows, self.member_dump)
        if task.in_place_slot is not None or peers:  # a result may be a view of an input that is about to be replaced
            results = [result.copy() for result in results]
        for overflow in overflows:
            self._overflows.setdefault(overflow.node.id, overflow)
            self.add_mark(task, "overflow", f"In {overflow.node.name}, {overflow.text}.")
        if is_atomic(task.node):
            if self.checker:
                self.checker.verify_read(task.node.name, task.writes[0])
            return [results[0] + self.memory.read(task.writes[0])]
        return results

    def finish_task(self, task: Task, results: list[Array]) -> None:
        for output, (operand, value) in enumerate(zip(task.writes, results, strict=True)):
            if value.size != math.prod(operand.desc.origin_shape):
                raise DeviceError(
                    f"{task.node.name} gives {format_shape(value.shape)}, but {operand.desc} was planned."
                )
            self.memory.write(operand, value)
            if self.checker:
                self.checker.record_write(operand)
            if self.dump and task.kind == "kernel":
                self.dump(task.node, output, self.memory.read(operand))
        if self.probe:
            self.probe(task, self, True)
        if self.pending_prints:
            self.pending_prints.pop(task.key, None)
        if self.checker:
            self.checker.finish_task(task)

    def _print(self, task: Task, text: str) -> None:
        if len(self.printed) < MAX_SLOTS:
            self.printed.append((task.node, text))
            self.pending_prints.setdefault(task.key, []).append(text)
            self.add_mark(task, "print", text)

    def _verify_reads(self, task: Task) -> None:
        if self.checker:
            for operand in filter(None, task.reads):
                self.checker.verify_read(task.node.name, operand)

    def _read_index(self, task: Task) -> int:
        self._verify_reads(task)
        index = int(self.memory.read(next(filter(None, task.reads))).item())
        if task.node.op == WHILE:
            self._iteration_counts[task] = self._iteration_counts.get(task, 0) + 1 if index else 0
            check_iteration_count(self._iteration_counts[task], task.node.name)
        return index
