"""The tables that stream assignment, memory assignment and task generation fill in."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.ir.graph import Node, NodeId, Port
from engine.ir.tensor import TensorDesc
from engine.target.cost import Traffic

# The model's inputs and outputs are the caller's own buffers, so they are not part of feature memory.
# "args" is the argument area of a launch.
MemorySpace = Literal["feature", "io", "weight", "args"]
TaskKind = Literal[
    "kernel",
    "kernel_share",  # the part of a kernel that runs on the separate vector cores
    "memcpy",
    "memset",
    "cmo",
    "barrier",
    "notify_record",
    "notify_wait",
    "event_record",
    "event_wait",
    "label_set",
    "label_goto",
    "stream_switch",
    "stream_active",
    "host",
]
RECORD_KINDS, WAIT_KINDS = ("event_record", "notify_record"), ("event_wait", "notify_wait")
WORK_KINDS = ("kernel", "memcpy", "memset")  # the kinds that read and write memory
HOST_STREAM = -1  # the pseudo-stream on which a timeline shows host work


class Sync(NamedTuple):
    """An event or notify that is recorded after kernel `sender` and awaited before kernel `receiver`."""

    event: int
    sender: NodeId
    receiver: NodeId
    reason: str = ""
    is_redundant: bool = False  # the other events imply it


@dataclass(frozen=True, slots=True)
class Buffer:
    """The memory range and lifetime of one tensor."""

    tensor: Port  # the tensor that is written here; views of it share the buffer
    space: MemorySpace
    offset: int
    size_bytes: int
    first_position: int = 0  # the indices in `Plan.kernels` of its writer and its last reader
    last_position: int = 0


class TensorSlice(NamedTuple):
    """A slice of a larger tensor: `row_count` byte ranges, `pitch_bytes` apart, from `start_offset`."""

    start_offset: int
    row_count: int
    pitch_bytes: int


class Operand(NamedTuple):
    """The address and descriptor of a tensor that a task reads or writes."""

    space: MemorySpace
    offset: int
    desc: TensorDesc
    tensor: Port  # used only for checking, not for addressing
    tensor_slice: TensorSlice | None = (
        None  # if set, `tensor` is the containing tensor and `offset` includes the slice start
    )

    @property
    def base_offset(self) -> int:
        """The offset of the containing tensor if this is a slice, and otherwise `offset`."""
        return self.offset - (self.tensor_slice.start_offset if self.tensor_slice else 0)

    def get_byte_ranges(self) -> list[tuple[int, int]]:
        """Return `(offset, size_bytes)` for each contiguous byte range."""
        _, row_count, pitch = self.tensor_slice or (0, 1, 0)
        return [(self.offset + row * pitch, self.desc.storage_bytes // row_count) for row in range(row_count)]


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """One entry of the task list that the device executes."""

    stream: int
    kind: TaskKind
    node: Node  # for an event, the kernel that it follows or blocks
    event: int | None = None
    reads: tuple[Operand | None, ...] = ()
    writes: tuple[Operand, ...] = ()
    targets: tuple[int, ...] = ()  # the label that it sets, those that it may jump to, or the streams that it starts
    copy: Literal["", "H2D", "D2H", "D2D"] = ""
    action: str = ""  # of a cmo
    traffic: Traffic | None = None  # of a kernel whose use of the cache was planned
    workspace: Operand | None = None  # scratch memory with undefined contents
    in_place_slot: int | None = None  # the input slot that the output overwrites in place
    is_launched: bool = True  # false for the later kernels of a super-kernel

    @property
    def signal(self) -> tuple[str, int | None]:
        """The signal type and id. Events and notifies have separate id spaces."""
        return self.kind.partition("_")[0], self.event

    @property
    def key(self) -> Hashable:
        """Identifies a running task. A kernel with a dynamic output shape finishes as a new Task with the same key."""
        return self.node.id, self.kind, self.stream

    @property
    def overwritten_tensor(self) -> Port | None:
        """The tensor that the output overwrites in place."""
        operand = None if self.in_place_slot is None else self.reads[self.in_place_slot]
        return operand.tensor if operand else None

    @property
    def title(self) -> str:
        if self.kind in ("kernel", "host"):
            return self.node.name
        detail = self.copy or self.action or ",".join(map(str, self.targets)) or self.event
        return self.kind if detail is None else f"{self.kind} {detail}"


class Hazard(NamedTuple):
    """An unsafe memory access or a deadlock in a task list."""

    kind: str  # "race", "overwritten", "unwritten", "overlap", "out of bounds", "scattered" or "deadlock"
    text: str
    tasks: tuple[int, ...]  # task indices; for a race, in the order in which they should run


class ExternalWeight(NamedTuple):
    tensor: Port
    path: str
    size_bytes: int
    offset: int
    sha256: str


def format_stream_name(stream: int) -> str:
    return "Host" if stream == HOST_STREAM else f"Stream {stream}"


@dataclass
class Plan:
    """The schedule of one graph. A node with bodies counts as one kernel, and its bodies share one workspace."""

    is_dynamic: bool = False  # then the execute graph allocates and launches, and only weights are planned
    bodies: dict[tuple[NodeId, str], Plan] = field(default_factory=dict)
    kernels: list[Node] = field(default_factory=list)
    streams: dict[NodeId, int] = field(default_factory=dict)  # logical ids until `split_streams` runs
    split_origins: dict[int, int] = field(default_factory=dict)  # split-off physical stream -> logical stream
    user_labels: dict[int, str] = field(default_factory=dict)
    custom_streams: set[int] = field(default_factory=set)  # created by a parallel mode or a plugin's stream pass
    signal: str = "event"  # or "notify"
    syncs: list[Sync] = field(default_factory=list)
    attached_streams: dict[NodeId, int] = field(
        default_factory=dict
    )  # the second stream of each kernel that mixes cores
    precleared_kernels: list[Node] = field(default_factory=list)  # atomic kernels whose results one memset clears
    traffic: dict[NodeId, Traffic] = field(default_factory=dict)
    cache_tasks: dict[NodeId, list[str]] = field(default_factory=dict)  # the cache actions before each kernel
    shared_launch_ids: set[NodeId] = field(default_factory=set)
    buffers: dict[Port, Buffer] = field(default_factory=dict)
    sizes: dict[MemorySpace, int] = field(default_factory=dict)
    workspaces: dict[NodeId, Buffer] = field(default_factory=dict)  # the workspaces
    in_place_slots: dict[NodeId, int] = field(default_factory=dict)
    lower_bound_bytes: int = 0
    fixed_bytes: int = 0  # feature memory whose address cannot change
    fixed_ranges: list[tuple[int, int]] = field(default_factory=list)  # (start, end) of the fixed memory
    const_bytes: int = 0  # weight memory, excluding external weights
    external_weights: list[ExternalWeight] = field(default_factory=list)
    out_of_memory_error: str = ""  # the error message if the model exceeds device memory
    hazards: list[Hazard] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    inputs: dict[str, Operand] = field(default_factory=dict)
    outputs: dict[str, Operand] = field(default_factory=dict)

    @property
    def stream_count(self) -> int:
        return max((*self.all_streams.values(), *self.attached_streams.values()), default=0) + 1

    @property
    def sync_count(self) -> int:
        return len({sync.event for plan in self.iter_plans() for sync in plan.syncs})

    @property
    def all_split_origins(self) -> dict[int, int]:
        """The logical stream of each physical one that was split off."""
        return {stream: origin for plan in self.iter_plans() for stream, origin in plan.split_origins.items()}

    @property
    def kernel_count(self) -> int:
        """The number of kernels, including those of bodies and excluding the nodes that own bodies."""
        return sum(not node.bodies for plan in self.iter_plans() for node in plan.kernels)

    @property
    def all_streams(self) -> dict[NodeId, int]:
        return {node_id: stream for plan in self.iter_plans() for node_id, stream in plan.streams.items()}

    def iter_plans(self) -> Iterator[Plan]:
        """Yield this plan, then the plans of its bodies recursively."""
        yield self
        for body in self.bodies.values():
            yield from body.iter_plans()
