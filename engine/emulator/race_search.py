"""The search for a task order that the events allow, and in which a plan's race changes its outputs."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from engine.compiler.schedule.plan import Hazard, Task
from engine.errors import DeviceError
from engine.ir.tensor import Array

_DELAY = 1e9  # longer than all other tasks together
_MAX_SEARCHED_HAZARDS = 6
_RANDOM_ORDER_COUNT = 4


class TaskOrder(NamedTuple):
    """Artificial durations that force one order. They are no part of any modelled time."""

    tasks: Sequence[Task]
    durations: Sequence[float]
    description: str


class RaceSearch(NamedTuple):
    order: TaskOrder | None  # None if no order changed the outputs
    trial_count: int

    @property
    def description(self) -> str:
        if self.order:
            return f"The race changes the outputs {self.order.description}."
        return f"None of {self.trial_count} task orders changed the outputs for these inputs, but a device may."


def get_random_order(tasks: Sequence[Task], rng: random.Random) -> TaskOrder:
    return TaskOrder(tasks, [rng.lognormvariate(0, 3) for _ in tasks], "when the tasks run at random speeds")


def iter_slow_stream_orders(tasks: Sequence[Task]) -> Iterator[TaskOrder]:
    for stream in sorted({task.stream for task in tasks}):
        durations = [_DELAY if task.stream == stream else 1.0 for task in tasks]
        yield TaskOrder(tasks, durations, f"when stream {stream} is the slowest")


def _iter_candidate_orders(tasks: Sequence[Task], races: Sequence[Hazard]) -> Iterator[TaskOrder]:
    for index in dict.fromkeys(index for race in races[:_MAX_SEARCHED_HAZARDS] for index in race.tasks):
        # A task reads when it starts and writes when it ends, so a barrier before it delays both.
        task = tasks[index]
        barrier = replace(task, kind="barrier", reads=(), writes=(), workspace=None)
        durations = [1.0] * index + [_DELAY] + [1.0] * (len(tasks) - index)
        description = f"when {task.node.name} on stream {task.stream} starts late"
        yield TaskOrder([*tasks[:index], barrier, *tasks[index:]], durations, description)
    yield from iter_slow_stream_orders(tasks)
    rng = random.Random(0)
    for _ in range(_RANDOM_ORDER_COUNT):
        yield get_random_order(tasks, rng)


def search_race(
    tasks: Sequence[Task], hazards: Sequence[Hazard], run: Callable[[TaskOrder], Mapping[str, Array]]
) -> RaceSearch | None:
    """Compare the outputs of `run` in candidate orders with those in issue order. Return None if there is no race."""
    if not (races := [hazard for hazard in hazards if hazard.kind == "race"]):
        return None
    # The scheduler breaks ties by the index in the task list, so zero durations give the issue order.
    expected = run(TaskOrder(tasks, [0.0] * len(tasks), "in issue order"))
    trial_count = 0
    for trial_count, order in enumerate(_iter_candidate_orders(tasks, races), start=1):
        with suppress(DeviceError):  # a corrupt index stops the run, and leaves no outputs to show
            if any(value.tobytes() != expected[name].tobytes() for name, value in run(order).items()):
                return RaceSearch(order, trial_count)
    return RaceSearch(None, trial_count)
