"""The hazard checker: proves from the task list alone that a plan is safe at any stream speeds, or reports why not.

It simulates the tasks in one order that the events allow. It keeps a vector clock for each stream, and for each byte
range the last writer and the readers since. Two tasks are ordered exactly if the clock of the later covers the earlier,
so one simulation finds every race on that path. Jumps need several simulations: one through every branch in turn and
twice through each loop, then real paths until every switch has taken every target.
"""

import bisect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from engine.compiler.schedule.dataflow import is_atomic
from engine.compiler.schedule.memory.sizes import get_block_size
from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, Hazard, MemorySpace, Operand, Task
from engine.ops.registry import OPS

_MAX_HAZARDS = 50
_MAX_RUNS_WITHOUT_PROGRESS = 8
_HOST = -1  # the task index of the caller, which writes before all tasks and reads after them

_BranchCounts = Counter[tuple[int, int]]  # (index of a switch task, target label) -> times taken


class _Access(NamedTuple):
    task_index: int
    stream_index: int
    time: int
    operand: Operand


_RangeState = tuple[_Access | None, Mapping[int, _Access]]  # the writer, and the last reader on each stream


class _ShadowMemory:
    """The access state of one memory space. `states[i]` covers the byte range that begins at `starts[i]`."""

    def __init__(self) -> None:
        self.starts = [0]
        self.states: list[_RangeState] = [(None, {})]

    def split_at(self, offset: int) -> int:
        """Return the index of the range that starts at `offset`, splitting a range if necessary."""
        index = bisect.bisect_right(self.starts, offset) - 1
        if self.starts[index] != offset:
            index += 1
            self.starts.insert(index, offset)
            self.states.insert(index, self.states[index - 1])
        return index


def find_hazards(
    tasks: Sequence[Task], inputs: Iterable[Operand], outputs: Iterable[Operand], sizes: Mapping[MemorySpace, int]
) -> list[Hazard]:
    """Return the hazards of `tasks`. `inputs` are written before the first task; `outputs` are read after the last."""
    checker = _HazardChecker(tasks, list(inputs), list(outputs), sizes)
    checker.simulate(None)
    branch_counts: _BranchCounts = Counter()
    for index, task in enumerate(tasks):
        if task.kind == "stream_switch":
            for label in task.targets:
                branch_counts[index, label] = 0
    untaken_count = len(branch_counts)
    runs_without_progress = 0
    while untaken_count and runs_without_progress < _MAX_RUNS_WITHOUT_PROGRESS and not checker.hazards:
        checker.simulate(branch_counts)
        previous_count = untaken_count
        untaken_count = list(branch_counts.values()).count(0)
        runs_without_progress = runs_without_progress + 1 if untaken_count == previous_count else 0
    # Races come first, because they often cause the other hazards.
    return sorted(checker.hazards.values(), key=lambda hazard: hazard.kind != "race")


class _HazardChecker:
    def __init__(
        self, tasks: Sequence[Task], inputs: list[Operand], outputs: list[Operand], sizes: Mapping[MemorySpace, int]
    ) -> None:
        self._tasks = tasks
        self._inputs = inputs
        self._outputs = outputs
        self._sizes = sizes
        streams = dict.fromkeys(task.stream for task in tasks)
        self._stream_indices = {stream: index for index, stream in enumerate(streams)}
        self._programs: list[list[int]] = [[] for _ in streams]  # the task indices of each stream
        self._label_positions: dict[int, int] = {}
        self._inactive_streams: set[int] = set()  # indices of the streams that wait for a stream_active task
        for index, task in enumerate(tasks):
            program = self._programs[self._stream_indices[task.stream]]
            if task.kind == "label_set":
                self._label_positions[task.targets[0]] = len(program)
            elif task.kind == "stream_active":
                self._inactive_streams.update(self._get_activated_streams(task))
            program.append(index)
        self.hazards: dict[tuple[str, tuple[int, ...]], Hazard] = {}

    def _get_activated_streams(self, task: Task) -> list[int]:
        return [self._stream_indices[stream] for stream in task.targets if stream in self._stream_indices]

    def simulate(self, branch_counts: _BranchCounts | None) -> None:
        """Run the tasks once. Each switch takes its least-taken target, or falls through if `branch_counts` is None."""
        self._memory = defaultdict[MemorySpace, _ShadowMemory](_ShadowMemory)
        for operand in self._inputs:
            self._check_write(_Access(_HOST, 0, 0, operand), [])
        stream_count = len(self._programs)
        clocks = [[0] * stream_count for _ in range(stream_count)]
        positions = [0] * stream_count  # the program counter of each stream
        for stream_index in self._inactive_streams:
            positions[stream_index] = len(self._programs[stream_index])
        ready = deque(index for index in range(stream_count) if index not in self._inactive_streams)
        taken_jumps: set[int] = set()
        signal_clocks: dict[object, list[int]] = {}
        blocked_streams: dict[object, int] = {}
        while ready:
            stream_index = ready.popleft()
            program = self._programs[stream_index]
            clock = clocks[stream_index]
            while positions[stream_index] < len(program):
                task_index = program[positions[stream_index]]
                task = self._tasks[task_index]
                if task.kind in WAIT_KINDS:
                    if task.signal not in signal_clocks:
                        blocked_streams[task.signal] = stream_index
                        break
                    clock[:] = map(max, clock, signal_clocks.pop(task.signal), strict=True)
                clock[stream_index] += 1
                positions[stream_index] += 1
                self._check_task(task_index, stream_index, clock)
                if task.kind in RECORD_KINDS:
                    signal_clocks[task.signal] = clock.copy()
                    if task.signal in blocked_streams:
                        ready.append(blocked_streams.pop(task.signal))
                elif task.kind == "stream_active":
                    for other in self._get_activated_streams(task):
                        if positions[other] < len(self._programs[other]) or clock[other] < clocks[other][other]:
                            message = f"{self._describe_task(task_index)} starts a stream that may still be running."
                            self._report_hazard("deadlock", (task_index,), message)
                            continue
                        positions[other] = 0
                        clocks[other][:] = clock
                        ready.append(other)
                elif task.kind == "stream_switch" and branch_counts is not None:
                    branch = min(((task_index, label) for label in task.targets), key=branch_counts.__getitem__)
                    branch_counts[branch] += 1
                    positions[stream_index] = self._label_positions[branch[1]]
                elif task.kind == "label_goto":
                    target = self._label_positions[task.targets[0]]
                    is_first_backward_jump = target < positions[stream_index] and task_index not in taken_jumps
                    if branch_counts is not None or is_first_backward_jump:
                        positions[stream_index] = target
                        taken_jumps.add(task_index)
        if blocked_streams:
            self._report_deadlocks(blocked_streams.values(), positions)
        else:
            self._check_outputs(clocks)

    def _report_deadlocks(self, blocked_streams: Iterable[int], positions: list[int]) -> None:
        for stream_index in blocked_streams:
            task_index = self._programs[stream_index][positions[stream_index]]
            task = self._tasks[task_index]
            signal = f"{task.signal[0]} {task.event}"
            message = f"Stream {task.stream} waits for {signal} before {task.node.name}, and blocks forever."
            self._report_hazard("deadlock", (task_index,), message)

    def _check_outputs(self, clocks: list[list[int]]) -> None:
        final_clock = [clock[stream_index] for stream_index, clock in enumerate(clocks)]
        limit_bytes = 1 if self._label_positions else None  # a smaller gear fills only the start of an output
        for operand in self._outputs:
            self._check_read(_Access(_HOST, 0, 0, operand), final_clock, limit_bytes)

    def _check_task(self, task_index: int, stream_index: int, clock: list[int]) -> None:
        task = self._tasks[task_index]
        if not (task.reads or task.writes):
            return
        time = clock[stream_index]
        reads = [operand for operand in task.reads if operand]
        for operand in reads:
            self._check_read(_Access(task_index, stream_index, time, operand), clock)
        if task.kind == "kernel" and is_atomic(task.node):  # it accumulates into its outputs
            for operand in task.writes:
                self._check_read(_Access(task_index, stream_index, time, operand), clock)
        for operand in task.writes:
            self._check_write(_Access(task_index, stream_index, time, operand), clock)
        if task.workspace:
            self._check_write(_Access(task_index, stream_index, time, task.workspace), clock)
        if task.kind != "kernel" or task.node.op not in OPS:
            return
        for side in OPS[task.node.op].continuous:
            pairs = itertools.pairwise(reads if side == "inputs" else task.writes)
            if any(first.offset + get_block_size(first.desc) != second.offset for first, second in pairs):
                message = f"The {side} of {self._describe_task(task_index)} are not contiguous in memory."
                self._report_hazard("scattered", (task_index,), message)

    def _iter_ranges(self, access: _Access, limit_bytes: int | None = None) -> Iterable[tuple[_ShadowMemory, int, int]]:
        """Yield `(memory, first_index, end_index)` for each byte range of `access`, and report those out of bounds."""
        operand = access.operand
        memory = self._memory[operand.space]
        for start, size in operand.get_byte_ranges():
            if start < 0 or start + size > self._sizes[operand.space]:
                task_text = self._describe_task(access.task_index)
                message = f"{task_text} accesses offset {start:,}, outside {operand.space} memory."
                self._report_hazard("out of bounds", (access.task_index,), message)
            elif size:
                yield memory, memory.split_at(start), memory.split_at(start + (limit_bytes or size))

    def _check_read(self, access: _Access, clock: list[int], limit_bytes: int | None = None) -> None:
        operand = access.operand
        for memory, first_index, end_index in self._iter_ranges(access, limit_bytes):
            for index in range(first_index, end_index):
                writer, readers = memory.states[index]
                if writer is None:
                    message = f"{self._describe_read(access, memory.starts[index])}, which may be uninitialized."
                    self._report_hazard("unwritten", (access.task_index,), message)
                elif writer.time and clock[writer.stream_index] < writer.time:
                    self._report_race(writer, "writes", access, "reads", memory.starts[index])
                elif (writer.operand.tensor, writer.operand.base_offset) != (operand.tensor, operand.base_offset):
                    message = (
                        f"{self._describe_read(access, memory.starts[index])}, "
                        f"where {self._describe_task(writer.task_index)} has written another tensor."
                    )
                    self._report_hazard("overwritten", (writer.task_index, access.task_index), message)
                if operand.space != "weight":
                    memory.states[index] = writer, {**readers, access.stream_index: access}

    def _check_write(self, access: _Access, clock: list[int]) -> None:
        is_host = access.task_index == _HOST
        if access.operand.space == "weight" and not is_host:
            message = f"{self._describe_task(access.task_index)} writes to a weight."
            self._report_hazard("overlap", (access.task_index,), message)
        for memory, first_index, end_index in self._iter_ranges(access):
            if not is_host:
                for index in range(first_index, end_index):
                    writer, readers = memory.states[index]
                    if writer:
                        self._check_conflict(writer, "writes", access, clock, memory.starts[index])
                    for reader in readers.values():
                        self._check_conflict(reader, "reads", access, clock, memory.starts[index])
            del memory.starts[first_index + 1 : end_index]
            memory.states[first_index:end_index] = [(access, {})]

    def _check_conflict(self, earlier: _Access, verb: str, write: _Access, clock: list[int], offset: int) -> None:
        """Check `write` against an `earlier` access to `offset`, whose `verb` is "reads" or "writes"."""
        if earlier.time and clock[earlier.stream_index] < earlier.time:
            self._report_race(earlier, verb, write, "writes", offset)
        elif earlier.task_index == write.task_index and earlier.time == write.time:
            if verb == "reads" and self._is_declared_in_place(earlier, write):
                return
            address = _format_address(write.operand.space, offset)
            message = f"{self._describe_task(write.task_index)} {verb} and writes {address} at once."
            self._report_hazard("overlap", (write.task_index,), message)

    def _is_declared_in_place(self, read: _Access, write: _Access) -> bool:
        task = self._tasks[write.task_index]
        is_declared = task.in_place_slot is not None or is_atomic(task.node) or task.kind == "memcpy"
        return is_declared and read.operand.get_byte_ranges() == write.operand.get_byte_ranges()

    def _report_race(self, earlier: _Access, earlier_verb: str, later: _Access, later_verb: str, offset: int) -> None:
        accesses = sorted([(earlier.task_index, earlier_verb), (later.task_index, later_verb)])
        accesses_text = " and ".join(f"{self._describe_task(task_index)} {verb}" for task_index, verb in accesses)
        message = f"{accesses_text} {_format_address(later.operand.space, offset)}, and nothing orders the two."
        self._report_hazard("race", (accesses[0][0], accesses[1][0]), message)

    def _describe_task(self, task_index: int) -> str:
        if task_index == _HOST:
            return "the caller"
        task = self._tasks[task_index]
        return f"{task.node.name} on stream {task.stream}"

    def _describe_read(self, access: _Access, offset: int) -> str:
        return f"{self._describe_task(access.task_index)} reads {_format_address(access.operand.space, offset)}"

    def _report_hazard(self, kind: str, task_indices: tuple[int, ...], message: str) -> None:
        if len(self.hazards) < _MAX_HAZARDS:
            device_tasks = tuple(index for index in task_indices if index != _HOST)
            self.hazards.setdefault((kind, task_indices), Hazard(kind, message, device_tasks))


def _format_address(space: MemorySpace, offset: int) -> str:
    return f"{space} offset {offset:,}"
