"""The argument table: the addresses that a model's tasks were sunk with, and how they are refreshed."""

import bisect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from engine.compiler.schedule.plan import MemorySpace, Operand, Plan, Task
from engine.emulator.memory.buffers import OFFSET_BITS, Buffer
from engine.errors import DeviceError
from engine.ir.tensor import Array

INPUT, OUTPUT, FEATURE, FIXED, ABSOLUTE = "INPUT", "OUTPUT", "FEATURE_MAP", "FIXED_FEATURE_MAP", "ABSOLUTE"
POLICIES = ("nothing", "host inputs", "inputs and outputs", "feature memory", "everything")
ADDRESS_BYTES = 8
_POLICY = {INPUT: 2, OUTPUT: 2, FEATURE: 3, FIXED: 4, ABSOLUTE: 4}


class Allocation(NamedTuple):
    """A range of a memory space with one base address. It ends where the next allocation starts."""

    space: MemorySpace
    start: int
    kind: str
    name: str = ""


class Argument(NamedTuple):
    task: Task
    role: str
    allocation: Allocation
    offset: int


class Refresh(NamedTuple):
    policy: int  # an index into POLICIES
    patched: list[int]  # the slots that got other addresses
    size_bytes: int  # the bytes that went to the device, which takes a policy's slots as a whole


Binding = Mapping[Allocation, tuple[Buffer, int]]  # the buffer and offset at which each allocation starts


def build_allocations(plan: Plan) -> list[Allocation]:
    io_allocations = {
        operand.base_offset: Allocation("io", operand.base_offset, kind, name)
        for kind, operands in ((OUTPUT, plan.outputs), (INPUT, plan.inputs))
        for name, operand in operands.items()
        if operand.space == "io"
    }
    fixed = plan.fixed_ranges
    if not fixed and plan.fixed_bytes:
        fixed = [(0, plan.sizes["feature"])]
    segment_kinds = (
        {0: FEATURE}
        | {end: FEATURE for _, end in fixed if end < plan.sizes["feature"]}
        | {start: FIXED for start, _ in fixed}
    )
    return sorted(
        [
            *io_allocations.values(),
            *(Allocation("feature", *segment) for segment in segment_kinds.items()),
            Allocation("weight", 0, ABSOLUTE),
        ]
    )


def _iter_operands(task: Task) -> Iterator[tuple[str, Operand]]:
    yield from ((f"input {slot}", operand) for slot, operand in enumerate(task.reads) if operand)
    yield from ((f"output {slot}", operand) for slot, operand in enumerate(task.writes))
    if task.workspace:
        yield "workspace", task.workspace


class ArgumentTable:
    """Tasks find their tensors through it, so an address that is not refreshed gives a wrong result."""

    def __init__(self, plan: Plan) -> None:
        self.allocations = build_allocations(plan)
        self.arguments: list[Argument] = []
        self._slots: dict[tuple[MemorySpace, int], int] = {}
        self._allocation_slots: dict[Allocation, list[int]] = {allocation: [] for allocation in self.allocations}
        for task in plan.tasks:
            for role, operand in _iter_operands(task):
                allocation = self.find_allocation(operand)
                self._slots[operand.space, operand.offset] = len(self.arguments)
                self._allocation_slots[allocation].append(len(self.arguments))
                self.arguments.append(Argument(task, role, allocation, operand.offset - allocation.start))
        self.clear()

    def clear(self) -> None:
        self.addresses = [0] * len(self.arguments)
        self._bases: dict[Allocation, int] = {}
        self._buffers: dict[int, Buffer] = {}

    def find_allocation(self, operand: Operand) -> Allocation:
        index = bisect.bisect_right(
            self.allocations, (operand.space, operand.offset), key=lambda allocation: allocation[:2]
        )
        return self.allocations[max(index - 1, 0)]

    def refresh(self, binding: Binding, embedded_bytes: int = 0) -> Refresh:
        """`embedded_bytes` is the size of the host inputs that travel with the arguments."""
        bases = {allocation: buffer.address + start for allocation, (buffer, start) in binding.items()}
        moved = [allocation for allocation, base in bases.items() if self._bases.get(allocation) != base]
        policy = max(
            [int(embedded_bytes > 0), *(_POLICY[allocation.kind] if self._bases else 4 for allocation in moved)]
        )
        patched = sorted(slot for allocation in moved for slot in self._allocation_slots[allocation])
        for slot in patched:
            self.addresses[slot] = bases[self.arguments[slot].allocation] + self.arguments[slot].offset
        self._bases, self._buffers = bases, {buffer.address >> OFFSET_BITS: buffer for buffer, _ in binding.values()}
        sent = sum(
            len(slots) for allocation, slots in self._allocation_slots.items() if _POLICY[allocation.kind] <= policy
        )
        return Refresh(policy, patched, ADDRESS_BYTES * sent + embedded_bytes)

    def locate(self, operand: Operand) -> tuple[Array, int]:
        """Return `(buffer_bytes, offset)` of `operand`. An input that no task reads has no slot."""
        if (slot := self._slots.get((operand.space, operand.offset))) is not None:
            address = self.addresses[slot]
        else:
            address = (
                self._bases.get(allocation := self.find_allocation(operand), 0) + operand.offset - allocation.start
            )
        if not (buffer := self._buffers.get(address >> OFFSET_BITS)):
            raise DeviceError(f"The address {address:#x} of {operand.desc} is outside all buffers of the model.")
        return buffer.data, address - buffer.address
