"""Discrete-event scheduling of tasks. A stream runs in order, except for jumps; a wait blocks until its record.

Task lists run concurrently: on one device they share its units, and across devices they synchronize in collectives.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, Task
from engine.emulator.timing.trace import BranchSelector, ResourceReservation, Slot, format_duration
from engine.errors import DeviceError, format_list
from engine.ops.registry import get_ge_type

Peers = Sequence[tuple["Program", Task]]  # the ranks in a collective, in order
_INSTANT_US = 1e-9


@dataclass(eq=False)
class Program:
    """One run of a task list. Jumps need `select_branch`, and contention for units needs `reservations`."""

    tasks: Sequence[Task]
    durations_us: Sequence[float]
    on_end: Callable[[Slot], None]  # a wait's slot covers all that it blocks
    on_start: Callable[[Task, Peers], None] | None = None
    select_branch: BranchSelector | None = None
    reservations: Sequence[ResourceReservation | None] = ()
    owner: Any = None  # the Session, whose memory the peers of a collective read
    label: str = ""  # for messages
    rank: int = 0  # of its device
    priority: int = 0  # lower goes first
    collective_keys: Mapping[int, Hashable] = field(default_factory=dict)  # by node id; equal on all ranks
    on_done: Callable[[float], None] | None = None

    def __post_init__(self) -> None:
        self.streams: defaultdict[int, list[int]] = defaultdict(list)
        self.labels: dict[int, int] = {}
        for index, task in enumerate(self.tasks):
            if task.kind == "label_set":
                self.labels[task.targets[0]] = len(self.streams[task.stream])
            self.streams[task.stream].append(index)
        self.idle_streams = {stream for task in self.tasks if task.kind == "stream_active" for stream in task.targets}
        self.stream_positions: dict[int, int] = {}  # of the streams that are in progress
        self.recorded_signals: set[Hashable] = set()
        self.blocked_streams: dict[Hashable, tuple[int, float]] = {}

    def get_current_task_index(self, stream: int) -> int:
        return self.streams[stream][self.stream_positions[stream]]


class Scheduler:
    def __init__(self, ranks: Sequence[int] = (0,)) -> None:
        self.now_us, self._ranks = 0.0, ranks
        self._heap: list[tuple[float, int, int, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._available_us: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._active: list[Program] = []
        self._arrivals: defaultdict[Hashable, dict[int, tuple[Program, int, float]]] = defaultdict(dict)

    def schedule_at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time, 0, -1, next(self._order), action, ()))

    def start(self, program: Program) -> None:
        self._active.append(program)
        initial_streams = program.streams.keys() - program.idle_streams
        program.stream_positions.update(dict.fromkeys(initial_streams, 0))
        for stream in initial_streams:
            self._advance_stream(program, stream, 0, self.now_us)
        if not initial_streams:
            self._finish(program)

    def run(self, deadline_us: float = math.inf) -> None:
        while self._heap:
            if self._heap[0][0] > deadline_us:
                raise DeviceError(f"The run timed out after {format_duration(deadline_us)}. {self._describe_streams()}")
            self.now_us, _, _, _, action, arguments = heapq.heappop(self._heap)
            action(*arguments)
        if self._active:
            raise DeviceError(f"The run is deadlocked. {self._describe_streams()}")

    def _push(self, time: float, program: Program, stream: int, action: Callable[..., None], last: object) -> None:
        entry = (
            time,
            program.priority,
            program.get_current_task_index(stream),
            next(self._order),
            action,
            (program, stream, last),
        )
        heapq.heappush(self._heap, entry)

    def _advance_stream(self, program: Program, stream: int, position: int, ready_us: float) -> None:
        if position < len(program.streams[stream]):
            program.stream_positions[stream] = position
            self._push(self.now_us, program, stream, self._begin_task, ready_us)
            return
        program.idle_streams.add(stream)
        program.stream_positions.pop(stream, None)
        if not program.stream_positions:
            self._finish(program)

    def _finish(self, program: Program) -> None:
        self._active.remove(program)
        if program.on_done:
            program.on_done(self.now_us)

    def _begin_task(self, program: Program, stream: int, ready_us: float) -> None:
        task, now = program.tasks[index := program.get_current_task_index(stream)], self.now_us
        if task.kind in WAIT_KINDS:
            if task.signal not in program.recorded_signals:
                program.blocked_streams[task.signal] = stream, ready_us
                return None
            program.recorded_signals.remove(task.signal)
        elif program.collective_keys and task.kind == "kernel" and task.node.id in program.collective_keys:
            return self._join_collective(program, stream, ready_us)
        if program.reservations and (reservation := program.reservations[index]):
            available_us = self._available_us[program.rank, reservation.unit]
            if available_us > now + _INSTANT_US and any(
                other.rank == program.rank and other.priority < program.priority for other in self._active
            ):
                return self._push(available_us, program, stream, self._begin_task, ready_us)
            now = max(now, available_us - reservation.launch_us)
            self._available_us[program.rank, reservation.unit] = now + reservation.launch_us + reservation.busy_us
        return self._launch(program, stream, Slot(task, ready_us, now + program.durations_us[index]), ())

    def _launch(self, program: Program, stream: int, slot: Slot, peers: Peers) -> None:
        if program.on_start:
            program.on_start(slot.task, peers)
        self._push(slot.end_us, program, stream, self._end_task, slot)

    def _join_collective(self, program: Program, stream: int, ready_us: float) -> None:
        """A collective starts on all ranks once the last has come to it."""
        key = program.collective_keys[program.tasks[program.get_current_task_index(stream)].node.id]
        self._arrivals[key][program.rank] = program, stream, ready_us
        if len(self._arrivals[key]) == len(self._ranks):
            arrived = [entry for _, entry in sorted(self._arrivals.pop(key).items())]
            peers = [(peer, peer.tasks[peer.get_current_task_index(peer_stream)]) for peer, peer_stream, _ in arrived]
            for (peer, peer_stream, waiting_since), (_, task) in zip(arrived, peers, strict=True):
                self._launch(
                    peer,
                    peer_stream,
                    Slot(
                        task, waiting_since, self.now_us + peer.durations_us[peer.get_current_task_index(peer_stream)]
                    ),
                    peers,
                )

    def _end_task(self, program: Program, stream: int, slot: Slot) -> None:
        program.on_end(slot)
        task, position = slot.task, program.stream_positions[stream] + 1
        if task.kind in RECORD_KINDS:
            program.recorded_signals.add(task.signal)
            if waiter := program.blocked_streams.pop(task.signal, None):
                self._push(self.now_us, program, waiter[0], self._begin_task, waiter[1])
        elif task.kind == "stream_active":
            for other in program.idle_streams.intersection(
                task.targets
            ):  # a stream that is still running misses the signal
                program.idle_streams.remove(other)
                self._advance_stream(program, other, 0, self.now_us)
        elif program.select_branch and task.kind in ("label_goto", "stream_switch"):
            position = program.labels[task.targets[program.select_branch(task) if task.reads else 0]]
        self._advance_stream(program, stream, position, self.now_us)

    def _describe_streams(self) -> str:
        """Return the state of up to 8 active streams, starting with those that wait in a collective."""
        lines = [
            (self._describe_stream(program, stream), program.label, stream)
            for program in self._active
            for stream in sorted(program.stream_positions)
        ]
        lines.sort(key=lambda line: not line[0].startswith("waits in"))
        sentences = []
        for text, label, stream in lines[:8]:
            prefix = f"{label}: stream" if label else "Stream"
            sentences.append(f"{prefix} {stream} {text}.")
        return " ".join(sentences) or "No task had started, or the last had ended."

    def _describe_stream(self, program: Program, stream: int) -> str:
        task = program.tasks[program.get_current_task_index(stream)]
        if task.kind in WAIT_KINDS and task.signal in program.blocked_streams:
            source = next(
                (
                    candidate
                    for candidate in program.tasks
                    if candidate.kind in RECORD_KINDS and candidate.signal == task.signal
                ),
                None,
            )
            recorder_text = (
                f"stream {source.stream} records after {source.node.name}" if source else "is never recorded"
            )
            return f"waits for {task.signal[0]} {task.event}, which {recorder_text}"
        arrivals = self._arrivals.get(program.collective_keys.get(task.node.id), {}) if task.kind == "kernel" else {}
        if program.rank not in arrivals:
            return f"is running {task.title}"
        active_ranks = {other.rank for other in self._active}
        missing_ranks = [
            f"rank {rank}" if rank in active_ranks else f"rank {rank}, which has ended its run"
            for rank in self._ranks
            if rank not in arrivals
        ]
        return f"waits in {task.node.name} ({get_ge_type(task.node)}) for {format_list(missing_ranks)}"


def run_program(program: Program, start_us: float = 0.0, deadline_us: float = math.inf) -> float:
    """Run `program` on a scheduler of its own, and return its end time."""
    scheduler = Scheduler()
    scheduler.now_us = start_us
    scheduler.start(program)
    scheduler.run(deadline_us)
    return scheduler.now_us


def simulate_tasks(
    tasks: Sequence[Task],
    durations_us: Sequence[float],
    select_branch: BranchSelector | None = None,
    reservations: Sequence[ResourceReservation | None] = (),
) -> list[Slot]:
    slots: list[Slot] = []
    run_program(Program(tasks, durations_us, slots.append, None, select_branch, reservations))
    return slots
