"""Streams of requests: several at a time, for several models, on several devices.

device = Device()
model = compilation.load(device=device)
requests = [submit(model, {"x": x}, mode="queue") for x in batches]
synchronize(requests)  # each now has its outputs and its times
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from engine.emulator.kernels import DumpCallback
from engine.emulator.memory.argument_table import Refresh
from engine.emulator.memory.buffers import Buffer, Device
from engine.emulator.model import Feeds, Model
from engine.emulator.session import Session
from engine.emulator.static.model import StaticModel
from engine.emulator.timing import runtime_phases
from engine.emulator.timing.scheduler import Program, Scheduler
from engine.emulator.timing.task_cost import compute_timing
from engine.emulator.timing.trace import Phase, Slot, Trace
from engine.errors import OptionError, format_list
from engine.ir.tensor import Array
from engine.ops.collectives import match_collectives

__all__ = ["Device", "Request", "submit", "synchronize"]
Mode = Literal["sync", "async", "queue"]
MODES: tuple[Mode, ...] = ("sync", "async", "queue")
_QUEUE_DEPTH = 4
_QUEUE_TASK_US = 2.0  # of each AI CPU task on a queue's head stream; our own round figure
_Process = Generator[float | Program]  # it sleeps until a time, or until a program has run


@dataclass(eq=False)
class Request:
    model: Model
    feeds: Feeds | Callable[[], Feeds]  # a function is called when its turn comes
    mode: Mode = "async"
    buffers: Mapping[str, Buffer] = field(default_factory=dict)  # for its outputs
    arrival_us: float | None = None  # without a time, as soon as the model can take it
    listener: Callable[[Request], None] | None = None
    dump: DumpCallback | None = None  # sees each kernel's results
    outputs: dict[str, Array] = field(default_factory=dict)
    refresh: Refresh | None = None
    start_us: float = math.nan
    end_us: float = math.nan

    @property
    def latency_us(self) -> float:
        return self.end_us - (self.start_us if self.arrival_us is None else self.arrival_us)


def submit(
    model: Model,
    feeds: Feeds | Callable[[], Feeds],
    mode: Mode = "async",
    *,
    outputs: Mapping[str, Buffer] | None = None,
    arrival_us: float | None = None,
    listener: Callable[[Request], None] | None = None,
    dump: DumpCallback | None = None,
) -> Request:
    """Nothing runs until `synchronize`. A loaded model keeps to one mode."""
    if mode not in MODES:
        raise OptionError(f"The mode cannot be {mode}. Use {format_list(MODES, 3, 'or')}.")
    if isinstance(model, StaticModel):
        model.set_mode(mode)
    elif mode != "sync":
        raise OptionError(f"The host drives each run of a dynamic model, so it has only the mode sync, and not {mode}.")
    return Request(model, feeds, mode, {} if outputs is None else outputs, arrival_us, listener, dump)


def synchronize(
    requests: Iterable[Request], timeout_ms: float = math.inf, cancel: threading.Event | None = None
) -> dict[Model, Trace]:
    """Run each model's `requests` in order, and all models concurrently. An error aborts the running models."""
    by_model: defaultdict[Model, list[Request]] = defaultdict(list)
    for request in requests:
        by_model[request.model].append(request)
    devices = {model.device: model.device.rank for model in by_model}
    if len(set(devices.values())) < len(devices):
        raise OptionError(
            "Two devices have one rank. Load models on one Device to share it, or give each its own rank."
        )
    scheduler = Scheduler(sorted(devices.values()))
    collective_models = [
        model for model in by_model if isinstance(model, StaticModel) and (len(devices) > 1 or model.follow_streams)
    ]
    collective_keys: dict[Model, Mapping[int, Hashable]] = {}
    if collective_models:
        matched_keys = match_collectives([model.graph for model in collective_models])
        collective_keys = dict(zip(collective_models, matched_keys, strict=True))
    servers = [_Server(model, scheduler, cancel, collective_keys.get(model, {}), list(by_model)) for model in by_model]
    try:
        with np.errstate(all="ignore"):
            for server in servers:
                _advance_process(scheduler, server.serve(by_model[server.model]))
            scheduler.run(1000 * timeout_ms)
    except BaseException:
        for server in servers:
            if server.is_running and isinstance(server.model, StaticModel):
                server.model.abort()
        raise
    return {server.model: server.trace for server in servers}


def _advance_process(scheduler: Scheduler, process: _Process) -> None:
    step = next(process, None)
    if isinstance(step, Program):
        step.on_done = lambda now: scheduler.schedule_at(now, lambda: _advance_process(scheduler, process))
        scheduler.start(step)
    elif step is not None:
        scheduler.schedule_at(max(step, scheduler.now_us), lambda: _advance_process(scheduler, process))


class _Server:
    """Takes one model's requests."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        cancel: threading.Event | None,
        collective_keys: Mapping[int, Hashable],
        all_models: Sequence[Model],
    ) -> None:
        self.model, self.is_running, self._scheduler, self._cancel = model, False, scheduler, cancel
        self.trace = Trace(load_phases=model.load_phases)
        if isinstance(model, StaticModel):
            shares_device = sum(other.device is model.device for other in all_models) > 1
            self._timing = (
                compute_timing(model.plan.tasks, model.chip, is_device_shared=True) if shares_device else model.timing
            )
            self._label = ""
            if shares_device:
                self._label = model.graph.name
            elif len(all_models) > 1:
                self._label = f"Rank {model.device.rank}"
            self._collective_keys = collective_keys
            self.trace.lane_names = model.planned_trace.lane_names
        self._pools: list[tuple[dict[str, Buffer], dict[str, Buffer]]] = []  # a queue's buffers, used in turn
        self._free_us = [0.0] * _QUEUE_DEPTH
        self._sent_us = self._received_us = 0.0

    def _record_phases(self, phases: Iterable[Phase], start_us: float) -> float:
        """Append `phases` to the trace, back to back from `start_us`, and return their end time."""
        timed_phases = runtime_phases.schedule_phases(phases, start_us)
        self.trace.phases += timed_phases
        return start_us + sum(phase.duration_us for _, phase in timed_phases)

    def serve(self, requests: Sequence[Request]) -> _Process:
        for index, request in enumerate(requests):
            yield request.arrival_us or 0.0
            request.start_us, self.is_running = self._scheduler.now_us, True
            feeds = request.feeds() if callable(request.feeds) else request.feeds
            if not isinstance(self.model, StaticModel):
                yield from self._run_dynamic(request, feeds)
            elif request.mode == "queue":
                yield from self._run_queued(self.model, request, feeds, index % _QUEUE_DEPTH)
            else:
                request.end_us = yield from self._run_static(self.model, request, feeds, request.buffers)
            self.is_running = False
            if request.listener:
                request.listener(request)

    def _run_static(
        self, model: StaticModel, request: Request, feeds: Feeds, buffers: Mapping[str, Buffer]
    ) -> Generator[float | Program, None, float]:
        """Run one request and return its end time. In queue mode, AI CPU tasks replace the host's copies."""
        scheduler = self._scheduler
        session = Session(
            model.memory, model.chip, self.trace, request.dump, self._cancel, activations=model.activations
        )
        call = model.bind(feeds, buffers, session)
        is_queued = request.mode == "queue"
        input_phases = (
            [_build_head_stream_phase("ModelDequeue", 4, call.phases[-1].text), *call.phases[:-1]]
            if is_queued
            else call.phases
        )
        launch_us = self._record_phases(input_phases, scheduler.now_us)
        yield launch_us + runtime_phases.LAUNCH_US
        yield session.build_program(
            model.plan.tasks,
            self._timing,
            label=self._label,
            rank=model.device.rank,
            priority=model.priority,
            collective_keys=self._collective_keys,
        )
        resume_us = scheduler.now_us
        if request.mode == "sync":
            resume_us += runtime_phases.WAKE_US
        request.outputs, copy_phase = model.collect_outputs(call, session)
        request.refresh = call.refresh
        phases = [runtime_phases.build_execute_phase(resume_us - launch_us - runtime_phases.LAUNCH_US)]
        if copy_phase.size_bytes or not is_queued:
            phases.append(copy_phase)
        if is_queued:
            phases.append(_build_head_stream_phase("ModelEnqueue", 2, "Passes the outputs on."))
        end_us = self._record_phases(phases, launch_us)
        yield end_us
        return end_us

    def _run_queued(self, model: StaticModel, request: Request, feeds: Feeds, pool_index: int) -> _Process:
        """The host fills a queue's buffers and empties them while earlier requests run."""
        if pool_index == len(self._pools):
            self._pools.append(
                ({}, {name: model.buffer(name) for name in model.plan.outputs if name not in model.variables.values()})
            )
        inputs, outputs = self._pools[pool_index]
        device_inputs = model.prepare_feeds(feeds)
        arrays = {
            name: value for name, value in device_inputs.items() if name in feeds and not isinstance(value, Buffer)
        }
        for name, value in arrays.items():
            if name in inputs and (desc := inputs[name].desc) and desc.origin_shape == value.shape:
                inputs[name].write(value)
            else:
                inputs[name] = model.buffer(name, value)
        sizes = [len(inputs[name].data) for name in arrays]
        request.start_us = max(request.arrival_us or 0.0, self._sent_us, self._free_us[pool_index])
        self._sent_us = self._record_phases(
            [_build_queue_copy_phase("Enqueue", sizes, model, "inputs into")], request.start_us
        )
        yield self._sent_us
        end_us = yield from self._run_static(
            model, request, {**feeds, **{name: inputs[name] for name in arrays}}, {**outputs, **request.buffers}
        )
        sizes = [len(buffer.data) for name, buffer in outputs.items() if name not in request.buffers]
        dequeue_phase = _build_queue_copy_phase("Dequeue", sizes, model, "results out of")
        request.end_us = self._received_us = self._free_us[pool_index] = self._record_phases(
            [dequeue_phase], max(end_us, self._received_us)
        )

    def _run_dynamic(self, request: Request, feeds: Feeds) -> _Process:
        """Run one request of a dynamic model as a single step, without contention for the units."""
        execution = self.model.execute(feeds, request.dump, self._cancel, outputs=request.buffers)
        now = self._scheduler.now_us
        for task, start, end in execution.trace.slots:
            self.trace.slots.append(Slot(task, now + start, now + end))
        request.outputs, request.end_us = execution.outputs, now + execution.trace.end_us + runtime_phases.WAKE_US
        self.trace = replace(self.trace, end_us=request.end_us)
        yield request.end_us


def _build_head_stream_phase(name: str, task_count: int, text: str) -> Phase:
    return Phase(name, task_count * _QUEUE_TASK_US, 0, f"On the AI CPU. {text}")


def _build_queue_copy_phase(name: str, sizes: Sequence[int], model: Model, direction_text: str) -> Phase:
    return Phase(
        name,
        runtime_phases.compute_transfer_us(sizes, model.chip),
        sum(sizes),
        f"Copies a request's {direction_text} the queue.",
        name,
    )
