"""A static model. Its tasks sit on their streams from the load on, so a run is one call: bind, execute, collect."""

import random
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from engine.compiler.schedule.plan import Operand, Plan
from engine.emulator.memory.argument_table import FEATURE, FIXED, Allocation, ArgumentTable, Refresh
from engine.emulator.memory.buffers import POISON, Buffer, Device, store_tensor
from engine.emulator.memory.checker import MemoryChecker
from engine.emulator.model import Feeds, LoadProgressCallback, Model
from engine.emulator.race_search import RaceSearch, TaskOrder, get_random_order, iter_slow_stream_orders, search_race
from engine.emulator.session import Execution, Session
from engine.emulator.static.input_binding import (
    find_copy_only_names,
    require_matching_buffers,
    require_usable_buffer,
    resolve_gear_operands,
    upload_inputs,
)
from engine.emulator.timing import runtime_phases
from engine.emulator.timing.task_cost import compute_timing
from engine.emulator.timing.trace import Phase, SlotLog, Trace, build_planned_trace
from engine.errors import InputError, OptionError, format_count, format_list, format_unknown_name
from engine.ir.graph import Graph
from engine.ir.marks import VARIABLE
from engine.ir.tensor import Array
from engine.ops.numerics import convert_dtype
from engine.options.compile_options import Options
from engine.target.storage_formats import resize_desc


class BoundRun(NamedTuple):
    """A run that is bound, and still has to execute."""

    output_operands: dict[str, Operand]
    outputs: Mapping[str, Buffer]
    phases: list[Phase]
    refresh: Refresh


class _InputRoutes(NamedTuple):
    """The device buffers of the inputs, by name. Any other input is uploaded from the host."""

    zero_copy: dict[str, Buffer]  # the tasks read the caller's buffer
    device_copy: dict[str, Buffer]  # copied to the model's memory
    embedded: dict[str, Buffer]  # host inputs that are sent with the argument table


def _require_known_outputs(outputs: Mapping[str, Buffer], operands: Mapping[str, Operand]) -> None:
    if unknown_names := outputs.keys() - operands.keys():
        output_names = format_list(list(operands), 12)
        raise InputError(f"The model has no output {min(unknown_names)}. Its outputs are {output_names}.")


class StaticModel(Model):
    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        options: Options,
        device: Device | None = None,
        progress: LoadProgressCallback | None = None,
    ) -> None:
        super().__init__(graph, plan, options, device, progress)
        self.timing = compute_timing(plan.tasks, self.chip)
        self.planned_trace = build_planned_trace(plan.tasks, plan.sizes["feature"])
        self.arguments = self.memory.arguments = ArgumentTable(plan)
        self.follow_streams = runtime_phases.assign_follow_streams(plan)
        self.planned_trace.lane_names = {
            stream: f"Follows {task.stream}" for task, streams in self.follow_streams.items() for stream in streams
        }
        self.refresh: Refresh | None = None  # of the last run
        self.mode, self._priority, self._is_aborted = "", 0, False
        self._options, self._frozen_inputs = options, dict[str, Buffer]()
        self._arena_buffers = {space: self.device.wrap_array(arena) for space, arena in self.memory.arenas.items()}
        self._feature_buffers: dict[str, Buffer] = {}  # the caller's, by kind
        self._copy_only_names = find_copy_only_names(plan, self.arguments)
        self._host_input_buffers = self._allocate_host_inputs()
        self.variables = {node.name: node.marks[VARIABLE] for node in graph.inputs if VARIABLE in node.marks}
        self.load_phases = runtime_phases.build_load_phases(
            plan, self.chip, self._shared_bytes, self._load_variables()[1]
        )

    @property
    def priority(self) -> int:
        return self._priority

    @priority.setter
    def priority(self, value: int) -> None:
        if value not in range(8):
            raise OptionError(f"A priority is from 0, the highest, to 7, and not {value}.")
        self._priority = value

    def buffer(self, name: str, value: ArrayLike | None = None) -> Buffer:
        """Allocate a buffer on the model's device for the input or output `name`, and write `value` to it."""
        if not (operand := self.plan.inputs.get(name) or self.plan.outputs.get(name)):
            raise InputError(format_unknown_name("tensor", name, [*self.plan.inputs, *self.plan.outputs]))
        buffer = self.device.buffer(operand.desc if value is None else resize_desc(operand.desc, np.shape(value)))
        if value is not None:
            buffer.write(value)
        return buffer

    def freeze(self, name: str, buffer: Buffer) -> None:
        """Binds an input once, so that runs leave it out."""
        self._frozen_inputs[name] = buffer

    def set_feature_memory(self, buffer: Buffer, *, is_fixed: bool = False) -> None:
        """Use `buffer` as the refreshable feature memory, or with `is_fixed` as the fixed feature memory."""
        required_bytes = self.plan.fixed_bytes if is_fixed else self.plan.sizes["feature"] - self.plan.fixed_bytes
        if self.refresh and (is_fixed or not self._options.feature_base_refreshable):
            cause = "Fixed feature memory" if is_fixed else "Without feature_base_refreshable=1, feature memory"
            raise OptionError(f"{cause} cannot move once the model has run.")
        require_usable_buffer(buffer, self.device, required_bytes, "feature memory")
        self._feature_buffers[FIXED if is_fixed else FEATURE] = buffer

    def recover(self) -> list[Phase]:
        """Sink the tasks again after an aborted run, and return the phases. The next run calls this itself."""
        if not self._is_aborted:
            return []
        self.arguments.clear()
        self._is_aborted = False
        return [runtime_phases.build_sink_phase(self.plan, self.chip, "RecoverModel")]

    def abort(self) -> None:
        """Mark the run as aborted. The model's memory stays readable for debugging."""
        self._is_aborted = True

    def set_mode(self, mode: str) -> None:
        if self.mode not in ("", mode):
            raise OptionError(
                f"This loaded model runs in {self.mode} mode, and cannot change to {mode}. Load it again."
            )
        self.mode = mode

    def _allocate_host_inputs(self) -> dict[str, Buffer]:
        names, indexes = list(self.plan.inputs), list(self._options.host_input_indexes)
        if invalid_indexes := [index for index in indexes if index >= len(names)]:
            raise OptionError(
                f"host_input_indexes has {invalid_indexes[0]}, but the model has {format_count(len(names), 'input')}."
            )
        return {
            names[index]: self.buffer(names[index]) for index in indexes if names[index] not in self._copy_only_names
        }

    def _load_variables(self) -> tuple[dict[str, Buffer], list[int]]:
        """Return the variables' buffers in this model's formats, and the sizes of those that were converted."""
        descs = {name: self.plan.inputs[name].desc for name in self.variables}
        buffers, converted_sizes = {}, []
        for name, desc in descs.items():
            buffers[name], was_converted = self.device.get_or_create_variable(name, desc).get_buffer(desc)
            if was_converted:
                converted_sizes.append(len(buffers[name].data))
        return buffers, converted_sizes

    def prepare_feeds(self, feeds: Feeds) -> dict[str, Any]:
        """Validate and convert `feeds`, which may omit frozen inputs and variables."""
        return self._prepare_inputs(
            {**{name: self._build_placeholder(name) for name in self.variables}, **self._frozen_inputs, **feeds}
        )

    def bind(self, feeds: Feeds, outputs: Mapping[str, Buffer], session: Session) -> BoundRun:
        """Make `feeds` and the `outputs` buffers addressable by the tasks. Feeding a variable assigns it."""
        inputs = self.prepare_feeds(feeds)
        self._assign_fed_variables(feeds, inputs)
        variable_buffers, converted_sizes = self._load_variables()
        inputs |= variable_buffers

        input_operands, output_operands = resolve_gear_operands(self.graph, self.plan, inputs)
        input_buffers = {name: value for name, value in inputs.items() if isinstance(value, Buffer)}
        _require_known_outputs(outputs, output_operands)
        require_matching_buffers(input_buffers, input_operands, self.device)
        require_matching_buffers(outputs, output_operands, self.device)

        routes = self._route_inputs(input_buffers, outputs)
        binding = self._build_binding({**routes.zero_copy, **routes.embedded}, outputs)
        phases = [*self.recover(), *runtime_phases.build_conversion_phases(converted_sizes, self.chip)]
        embedded_bytes = sum(len(buffer.data) for buffer in routes.embedded.values())
        self.refresh = self.arguments.refresh(binding, embedded_bytes)
        upload_sizes, device_copy_sizes = self._copy_inputs(inputs, input_operands, routes)
        phases.append(runtime_phases.build_input_copy_phase(upload_sizes, device_copy_sizes, self.refresh, self.chip))

        if session.checker:
            for operand in input_operands.values():
                session.checker.record_write(operand)
        session.follow_streams = self.follow_streams
        return BoundRun(output_operands, outputs, phases, self.refresh)

    def _assign_fed_variables(self, feeds: Feeds, inputs: Mapping[str, Array | Buffer]) -> None:
        for name in self.variables:
            if name in feeds or name in self._frozen_inputs:
                value = inputs[name]
                array = value.read() if isinstance(value, Buffer) else value
                self.device.variables[name].write(array, self.plan.inputs[name].desc)

    def _route_inputs(self, input_buffers: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> _InputRoutes:
        """Decide how each input reaches the tasks. A buffer that is also an output buffer must be copied."""
        embedded = {name: buffer for name, buffer in self._host_input_buffers.items() if name not in input_buffers}
        routes = _InputRoutes(zero_copy={}, device_copy={}, embedded=embedded)
        for name, buffer in input_buffers.items():
            if name in self._copy_only_names or buffer in outputs.values():
                routes.device_copy[name] = buffer
            else:
                routes.zero_copy[name] = buffer
        return routes

    def _copy_inputs(
        self, inputs: Mapping[str, Any], operands: Mapping[str, Operand], routes: _InputRoutes
    ) -> tuple[list[int], list[int]]:
        """Copy `inputs` to `operands`. Return the sizes of the host-to-device and the device-to-device copies."""
        for name, buffer in routes.device_copy.items():
            self.memory.get_bytes(operands[name])[:] = buffer.data[: operands[name].desc.storage_bytes]
        for name in routes.embedded:
            self.memory.write(operands[name], inputs[name])
        host_arrays = {
            operands[name]: value
            for name, value in inputs.items()
            if not isinstance(value, Buffer) and name not in routes.embedded
        }
        upload_sizes = upload_inputs(self.memory, self.arguments, host_arrays, self._options)
        return upload_sizes, [operands[name].desc.storage_bytes for name in routes.device_copy]

    def _build_placeholder(self, name: str) -> Buffer:
        return Buffer(self.device, 0, np.zeros(0, np.uint8), self.plan.inputs[name].desc)

    def _build_binding(
        self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> dict[Allocation, tuple[Buffer, int]]:
        """Map each allocation to `(buffer, offset)`. Segments of one kind are contiguous in the caller's buffer."""
        allocations, used_bytes = self.arguments.allocations, Counter[str]()
        binding = {allocation: (self._arena_buffers[allocation.space], allocation.start) for allocation in allocations}
        segments = [allocation for allocation in allocations if allocation.space == "feature"]
        for segment, end in zip(
            segments, [*(segment.start for segment in segments[1:]), self.plan.sizes["feature"]], strict=True
        ):
            if buffer := self._feature_buffers.get(segment.kind):
                binding[segment] = buffer, used_bytes[segment.kind]
                used_bytes[segment.kind] += end - segment.start
        for buffers, operands in ((inputs, self.plan.inputs), (outputs, self.plan.outputs)):
            binding |= {
                self.arguments.find_allocation(operands[name]): (buffer, 0)
                for name, buffer in buffers.items()
                if name not in self._copy_only_names
            }
        return binding

    def collect_outputs(
        self, call: BoundRun, session: Session, *, update_variables: bool = True
    ) -> tuple[dict[str, Array], Phase]:
        """Return all outputs and the copy phase. Only an output without a buffer is copied to the host."""
        values, device_copy_sizes = {}, []
        for name, operand in call.output_operands.items():
            if session.checker:
                session.checker.verify_read(f"Output {name}", operand)
            values[name] = self.memory.read(operand).copy()
            if name in call.outputs and name in self._copy_only_names:
                store_tensor(call.outputs[name].data[: operand.desc.storage_bytes], operand.desc, values[name])
                device_copy_sizes.append(operand.desc.storage_bytes)
        updates = {update: name for name, update in self.variables.items() if update}
        for update, name in updates.items():
            if update_variables:
                self.device.variables[name].write(values[update], self.plan.inputs[name].desc)
            values[update] = convert_dtype(values[update], call.output_operands[update].desc.origin_dtype)
            device_copy_sizes.append(call.output_operands[update].desc.storage_bytes)
        download_sizes = [
            operand.desc.storage_bytes
            for name, operand in call.output_operands.items()
            if name not in call.outputs and name not in updates
        ]
        return values, runtime_phases.build_output_copy_phase(download_sizes, device_copy_sizes, self.chip)

    def _execute(self, feeds: Feeds, session: Session, outputs: Mapping[str, Buffer]) -> Execution:
        """A plan with a race runs in an order that shows it, if the search finds one."""
        self.set_mode("sync")
        race_search = self.search_race(feeds, session.cancel)
        execution = self._run_tasks(feeds, session, outputs, race_search.order if race_search else None)
        return replace(execution, race_search=race_search)

    def _run_tasks(
        self,
        feeds: Feeds,
        session: Session,
        outputs: Mapping[str, Buffer],
        order: TaskOrder | None,
        *,
        is_trial: bool = False,
    ) -> Execution:
        """Without `order`, the modelled times decide it. A trial leaves the variables unchanged."""
        session.trace = trace = replace(
            self.planned_trace, slots=SlotLog(), marks=[], counts=session.trace.counts, load_phases=self.load_phases
        )
        call = self.bind(feeds, outputs, session)
        try:
            if order:
                session.run_tasks_in_order(order, self.plan.tasks, self.timing)
            else:
                session.run_tasks(self.plan.tasks, self.timing)
        except BaseException:
            self.abort()
            raise
        values, phase = self.collect_outputs(call, session, update_variables=not is_trial)
        trace.phases = runtime_phases.schedule_run_phases(call.phases, trace.end_us, phase)
        return session.build_execution(values)

    def search_race(self, feeds: Feeds, cancel: threading.Event | None = None) -> RaceSearch | None:
        """Search for a task order in which a race of the plan changes the outputs. Return None if it has no race."""

        def clear_feature_memory() -> None:
            """Results of an earlier run would hide a read that comes before its write."""
            for buffer in (self._arena_buffers["feature"], *self._feature_buffers.values()):
                buffer.data.fill(0)

        def run_trial(order: TaskOrder) -> dict[str, Array]:
            clear_feature_memory()
            session = Session(self.memory, self.chip, Trace(), cancel=cancel)
            outputs = self._run_tasks(feeds, session, {}, order, is_trial=True).outputs
            clear_feature_memory()
            return outputs

        with self._lock, np.errstate(all="ignore"):
            return search_race(self.plan.tasks, self.plan.hazards, run_trial)

    def interleaved(self, feeds: Feeds, seed: int) -> dict[str, Array]:
        """Run in poisoned feature memory, with random task durations from `seed`."""
        self.set_mode("sync")
        order = get_random_order(self.plan.tasks, random.Random(seed))
        with self._lock, np.errstate(all="ignore"):
            self.memory.arenas["feature"].fill(POISON)
            return self._run_tasks(feeds, Session(self.memory, self.chip, Trace()), {}, order, is_trial=True).outputs

    def _check(self, feeds: Feeds, seed: int) -> Execution:
        """Run the checker once with each stream as the slowest, and then with random task durations."""
        self.set_mode("sync")
        orders = list(iter_slow_stream_orders(self.plan.tasks))
        if len(orders) != 1:
            orders.append(get_random_order(self.plan.tasks, random.Random(seed)))
        for order in orders:
            session = Session(
                self.memory, self.chip, Trace(), checker=MemoryChecker(self.graph, self.plan, self.memory)
            )
            execution = self._run_tasks(feeds, session, {}, order, is_trial=True)
        return execution
