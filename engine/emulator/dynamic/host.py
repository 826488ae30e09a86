"""The host while it runs an execute graph: its clock, its tensors, its caches and its copies."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.compiler.schedule.plan import HOST_STREAM, Operand, Plan, Task
from engine.emulator.dynamic.allocator import Allocator
from engine.emulator.memory.arenas import Memory
from engine.emulator.session import MAX_SLOTS, Session
from engine.emulator.timing.task_cost import compute_task_cost
from engine.emulator.timing.trace import Slot
from engine.ir.graph import Node, NodeId, Port
from engine.ir.tensor import UNKNOWN_TENSOR, Array, TensorDesc
from engine.ir.weight import Weight

_MAX_CACHE_ENTRIES = 120  # entries for each op
COPY_US, _ALLOC_US = 3.0, 0.3  # our own round figures


@dataclass(frozen=True, slots=True)
class HostTensor:
    desc: TensorDesc
    source: Array | Weight
    port: Port | None = None  # of a constant

    @staticmethod
    def from_constant(constant: Node) -> HostTensor:
        """A constant that `describes` a tensor stands for that tensor's shape."""
        return HostTensor(
            constant.attrs.get("describes", constant.outputs[0]), constant.attrs["value"], constant.get_port()
        )

    @property
    def value(self) -> Array:
        return self.source.load() if isinstance(self.source, Weight) else self.source


def get_tensor_desc(tensor: Any) -> Any:
    """Return the descriptor of a HostTensor or an Operand. A TensorDesc or None is returned unchanged."""
    return tensor.desc if isinstance(tensor, (Operand, HostTensor)) else tensor


class Host:
    """The host clock, the stream clock, and the caches that persist between runs."""

    def __init__(self, plan: Plan, memory: Memory, allocator: Allocator) -> None:
        self.plan, self.memory, self.allocator = plan, memory, allocator
        self.plans = {key: body for subplan in plan.iter_plans() for key, body in subplan.bodies.items()}
        self.caches: defaultdict[NodeId, dict[Hashable, tuple[Hashable, Any]]] = defaultdict(dict)
        self.argument_areas: dict[NodeId, int] = {}
        self._host_tasks: dict[Node, Task] = {}

    def begin_run(self, session: Session, *, poison: bool = False) -> None:
        self.session, self.now_us, self.stream_us, self._outputs_end = session, 0.0, 0.0, 0
        self.allocator.restart(session.trace, poison=poison)

    def record_host_work(self, node: Node, duration_us: float) -> None:
        task = self._host_tasks.get(node) or self._host_tasks.setdefault(node, Task(HOST_STREAM, "host", node))
        self.session.record_slot(Slot(task, self.now_us, self.now_us + duration_us))
        self.now_us += duration_us

    def enqueue(self, task: Task, duration_us: float | None = None) -> None:
        start = max(self.now_us, self.stream_us)
        self.stream_us = start + (duration_us or compute_task_cost(task, self.session.chip).total_us)
        self.session.record_slot(Slot(task, start, self.stream_us))
        self.count_kernels([task])

    def count_kernels(self, tasks: Sequence[Task]) -> None:
        if len(self.session.trace.kernels) < MAX_SLOTS:
            self.session.trace.kernels += (task.node for task in tasks if task.kind in ("kernel", "memcpy"))

    def get_or_compute(self, node: Node, key: Hashable, compute_value: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the value for `key` from the LRU cache of `node`, and whether it was a cache hit."""
        cache = self.caches[node.id]
        # Comparing with the last key is much cheaper than hashing this one, and shapes mostly repeat.
        if cache and (last := next(reversed(cache.values())))[0] == key:
            return last[1], True
        entry = cache.pop(key, None)
        cache[key] = entry or (key, value := compute_value())
        if len(cache) > _MAX_CACHE_ENTRIES:
            del cache[next(iter(cache))]
        return (entry[1], True) if entry else (value, False)

    def allocate(self, node: Node, size: int, tensor: Port, desc: TensorDesc = UNKNOWN_TENSOR) -> Operand:
        self.record_host_work(node, _ALLOC_US)
        return Operand("feature", self.allocator.allocate(size, tensor, node.name), desc, tensor)

    def allocate_output(self, size: int, tensor: Port, desc: TensorDesc = UNKNOWN_TENSOR) -> Operand:
        offset, self._outputs_end = self._outputs_end, self._outputs_end + size
        self.memory.reserve("io", self._outputs_end)
        return Operand("io", offset, desc, tensor)

    def release(self, node: Node, operand: Operand) -> None:
        if operand.space == "feature":
            self.allocator.free(operand.offset, node.name)

    def copy(self, node: Node, direction: Literal["H2D", "D2D"], value: Array, target: Operand) -> Operand:
        self.record_host_work(node, COPY_US)
        self.memory.write(target, value)
        self.enqueue(Task(0, "memcpy", node, writes=(target,), copy=direction))
        return target

    def upload(self, node: Node, output: int, data: HostTensor, size: int, shape: Any) -> Operand:
        return self.copy(
            node, "H2D", data.value, self.allocate(node, size, node.get_port(output), get_tensor_desc(shape))
        )

    def wait_for_stream(self, node: Node) -> None:
        self.record_host_work(node, max(self.stream_us - self.now_us, 0))

    def read_back(self, node: Node, operand: Operand) -> Array:
        self.enqueue(Task(0, "memcpy", node, reads=(operand,), copy="D2H"))
        self.wait_for_stream(node)
        return self.memory.read(operand).copy()
