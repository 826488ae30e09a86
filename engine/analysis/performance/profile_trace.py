"""A trace that was read from a profile."""

from dataclasses import dataclass, field
from enum import Enum, auto

from engine.emulator.timing.trace import Trace
from engine.ir.graph import NodeId


class ExecutionMode(Enum):
    """How a task was launched."""

    UNKNOWN = auto()
    SINGLE_OP = auto()
    STATIC_GRAPH = auto()
    DYNAMIC_GRAPH = auto()


@dataclass
class ProfileTrace(Trace):
    # Without start times the slots are back to back, so gaps, overlaps and `end_us` are not measurements.
    has_start_times: bool = True
    execution_modes: dict[NodeId, ExecutionMode] = field(default_factory=dict)
