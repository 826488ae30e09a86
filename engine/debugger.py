"""A run that stops between tasks, so that device memory can be looked at.

with Debugger(engine.compile("model.onnx"), {"x": x}) as debugger:
    stop = debugger.resume(nodes=["conv1"], overflow=True, address="feature:0x200")
"""

import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, Self

from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.history.kernel_names import KernelNames
from engine.compiler.compilation import Compilation
from engine.compiler.schedule.plan import MemorySpace, Operand, Task
from engine.emulator.session import Session
from engine.errors import CancelledError, DeviceError, OptionError, format_list
from engine.ir.tensor import Array, Shape
from engine.options.integers import parse_unsigned

_StopCondition = Callable[[Task, Session], str]  # why to stop after this task, or ""


class Address(NamedTuple):
    space: MemorySpace
    offset: int

    def __str__(self) -> str:
        return f"{self.space}:{self.offset:#x}"

    def is_in_operand(self, operand: Operand) -> bool:
        return operand.space == self.space and any(
            0 <= self.offset - start < size for start, size in operand.get_byte_ranges()
        )


class Value(NamedTuple):
    label: str  # such as "input 0"
    operand: Operand
    value: Array  # in origin layout


class Stop(NamedTuple):
    """Just after a task that writes memory, or at one that has failed."""

    number: int  # of the tasks that have ended
    task: Task
    reason: str
    values: list[Value]
    has_failed: bool = False


class Debugger:
    """Runs the model in a worker thread, which is blocked except during `step`, `go_to` and `resume`."""

    def __init__(
        self,
        compilation: Compilation,
        feeds: Mapping[str, Array] | None = None,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        self._model, self.names = compilation.load(), KernelNames(compilation)
        self._feeds = feeds or generate_inputs(compilation.history["prepare"].graph, shapes)
        self._thread: threading.Thread | None = None
        self._cancel = threading.Event()
        self.restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cancel.set()
        if self._thread:
            self._commands.put(lambda *_: "")
            self._thread.join()

    def restart(self) -> None:
        """Reset the run to its state before the first task."""
        self.close()
        self._model.memory.arenas["feature"].fill(0)
        self._thread, self._cancel, self.count = None, threading.Event(), 0
        self._commands = queue.SimpleQueue[_StopCondition]()
        self._responses = queue.SimpleQueue[Stop | Exception | None]()
        self._started: dict[Hashable, tuple[Task, dict[int, Array]]] = {}  # with the inputs that may not last
        self._writers: dict[Operand, tuple[int, Task]] = {}
        self.stop: Stop | None = None
        self.outputs: dict[str, Array] | None = None  # once the run has ended

    @property
    def running_tasks(self) -> list[Task]:
        """What other streams have started, and not yet finished."""
        return [task for task, _ in self._started.values()]

    def step(self) -> Stop | None:
        return self.go_to(self.count + 1)

    def go_to(self, number: int) -> Stop | None:
        """Stop after task `number`. The run restarts if that task has already ended."""
        if number <= self.count:
            self.restart()
        if number <= 0:
            return None
        return self._advance(lambda *_: "A step." if self.count >= number else "")

    def resume(self, nodes: Iterable[str] = (), overflow: bool = False, address: str = "") -> Stop | None:
        """Run until one of `nodes` ends, a kernel overflows or a task writes `address`. Return None at the end."""
        breakpoints = {kernel_id: name for name in nodes for kernel_id in self.names.resolve_kernels(name)}
        watched = address and self.parse_address(address)

        def get_stop_reason(task: Task, session: Session) -> str:
            if overflow and (text := session.get_overflow_message(task)):
                return text
            if isinstance(watched, Address) and any(
                map(watched.is_in_operand, filter(None, (*task.writes, task.workspace)))
            ):
                return f"The task wrote {watched}."
            if task.kind == "kernel" and task.node.id in breakpoints:
                return f"The breakpoint on {breakpoints[task.node.id]}."
            return ""

        return self._advance(get_stop_reason)

    def parse_address(self, text: str) -> Address:
        """Parse `text`: a decimal or hexadecimal offset, in feature memory unless it starts with "io:" or "weight:"."""
        spaces = {str(space): space for space in self._model.memory.arenas}
        space_text, _, offset_text = text.lower().rpartition(":")
        space_name, offset = space_text.strip() or "feature", parse_unsigned(offset_text)
        if offset is None or space_name not in spaces:
            raise OptionError(
                f"{text} is not a valid address. "
                f"Use 4096 or feature:0x1000; the spaces are {format_list(list(spaces))}."
            )
        address = Address(spaces[space_name], offset)
        if (
            address.offset >= (size := len(self._model.memory.arenas[address.space]))
            and not self._model.plan.is_dynamic
        ):
            raise OptionError(f"{address} is outside {address.space} memory, which has {size:,} bytes.")
        return address

    def read(self, address: str, size: int) -> bytes:
        return self.read_bytes(self.parse_address(address), size)

    def read_bytes(self, address: Address, size: int) -> bytes:
        """Return `size` bytes from `address`, or fewer at the end of its space."""
        return self._model.memory.arenas[address.space][address.offset :][:size].tobytes()

    def writer_of(self, address: str) -> tuple[int, Task, Operand] | None:
        """Return `(task_number, task, operand)` of the last write to the byte at `address`, or None."""
        target = self.parse_address(address)
        writes = ((*writer, operand) for operand, writer in self._writers.items() if target.is_in_operand(operand))
        return max(writes, key=lambda write: write[0], default=None)

    def _advance(self, reason: _StopCondition) -> Stop | None:
        if self.outputs is not None or (self.stop and self.stop.has_failed):
            return self.stop
        self._commands.put(reason)
        if not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        if isinstance(response := self._responses.get(), Exception):
            self.restart()
            raise response
        self.stop = response
        return response

    def _run(self) -> None:
        try:
            self._stop_condition = self._commands.get()
            self.outputs = self._model.execute(self._feeds, cancel=self._cancel, probe=self._probe).outputs
            self._responses.put(None)
        except Exception as error:
            response: Stop | Exception = error
            try:
                if isinstance(error, DeviceError) and self._started:
                    task, saved_inputs = self._started.popitem()[1]
                    response = Stop(
                        self.count + 1, task, str(error), self._read_inputs(task, saved_inputs), has_failed=True
                    )
            finally:  # the caller is waiting
                self._responses.put(response)

    def _read_inputs(self, task: Task, saved_inputs: Mapping[int, Array]) -> list[Value]:
        values = []
        for slot, operand in enumerate(task.reads):
            if not operand:
                continue
            if slot in saved_inputs:
                value = saved_inputs[slot]
            elif operand.space == "weight":  # no task writes a weight, so it needs no copy
                value = self._model.memory.read(operand)
            else:
                value = self._model.memory.read(operand).copy()
            values.append(Value(f"input {slot}", operand, value))
        return values

    def _probe(self, task: Task, session: Session, has_ended: bool) -> None:
        if not has_ended:
            overwritten_inputs = (
                (slot, operand)
                for slot, operand in enumerate(task.reads)
                if slot == task.in_place_slot or not task.writes
            )
            self._started[task.key] = (
                task,
                {slot: session.memory.read(operand).copy() for slot, operand in overwritten_inputs if operand},
            )
            return
        started, self.count = self._started.pop(task.key), self.count + 1
        self._writers.update(dict.fromkeys(filter(None, (*task.writes, task.workspace)), (self.count, task)))
        if reason := self._stop_condition(task, session):
            outputs = [
                Value(f"output {i}", operand, session.memory.read(operand).copy())
                for i, operand in enumerate(task.writes)
            ]
            self._responses.put(Stop(self.count, task, reason, [*self._read_inputs(*started), *outputs]))
            self._stop_condition = self._commands.get()
            if self._cancel.is_set():
                raise CancelledError("The run was cancelled.")
