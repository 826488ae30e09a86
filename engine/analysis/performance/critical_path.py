"""Find the chain of dependent tasks that determines a run's duration."""

from collections.abc import Sequence

from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS
from engine.emulator.timing.trace import Slot

_EPSILON_US = 1e-6


def find_critical_path(slots: Sequence[Slot]) -> list[Slot]:
    """Return the critical path in execution order. `slots` must be in topological order."""
    latest: dict[object, int] = {}  # the last slot index of each stream and signal
    predecessors: list[int | None] = []

    def get_end_us(index: int) -> float:
        return slots[index].end_us

    for index, (task, start_us, _) in enumerate(slots):
        keys = (task.stream, task.signal) if task.kind in WAIT_KINDS else (task.stream,)
        candidates = [latest[key] for key in keys if key in latest]
        if all(
            get_end_us(candidate) < start_us - _EPSILON_US for candidate in candidates
        ):  # the host or an activation started it
            candidates += (
                candidate for candidate in latest.values() if get_end_us(candidate) <= start_us + _EPSILON_US
            )
        predecessors.append(max(candidates, key=get_end_us, default=None))
        latest[task.stream] = index
        if task.kind in RECORD_KINDS:
            latest[task.signal] = index
        elif task.kind in WAIT_KINDS:
            latest.pop(task.signal, None)
    path = []
    current_index = max(reversed(range(len(slots))), key=get_end_us, default=None)
    while current_index is not None:
        path.append(slots[current_index])
        current_index = predecessors[current_index]
    return path[::-1]
