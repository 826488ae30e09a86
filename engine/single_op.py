"""Running one op at a time. Nothing stays on the device: each call launches its kernels on the caller's stream.

stream = engine.single_op.Stream(soc_version="Ascend910B4")
(y,) = stream.run({"op": "Relu", "input_desc": [{"shape": [8], "type": "float16"}]}, [x]).outputs
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache
from numpy.typing import ArrayLike

from engine.analysis.verdict import Run, run_with_verdict
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import STAGE_NAMES
from engine.compiler.schedule.dataflow import find_alias_roots, is_kernel
from engine.compiler.schedule.plan import HOST_STREAM, Task
from engine.emulator.model import Model
from engine.emulator.timing.runtime_phases import LAUNCH_US
from engine.emulator.timing.task_cost import compute_task_cost
from engine.emulator.timing.trace import Slot, Trace
from engine.errors import InputError, ModelError, format_count
from engine.io.cann.op_attributes import format_attribute
from engine.io.cann.single_op_json import OpSpec, build_op_graph, parse_spec
from engine.ir.graph import Port
from engine.ir.tensor import UNKNOWN_RANK, Array, Shape, format_shape, get_dtype_name, is_static
from engine.ops.registry import format_ge_types
from engine.ops.shapes import are_sizes_compatible
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, ENGINE_LABELS
from engine.target.cost import Cost
from engine.target.tiling import Tiling, get_tiling

_MAX_CACHED = 20_000
_KERNEL_SELECTION_STAGES = slice(STAGE_NAMES.index("implementation_judge"), STAGE_NAMES.index("second_round"))


def compile_op(spec: OpSpec, options: Options) -> Compilation:
    graph = build_op_graph(spec)
    fed_tensors = {node.name: spec.runtime_inputs[node.name] for node in graph.inputs}
    shapes = {name: tensor.shape for name, tensor in fed_tensors.items()}
    ranges = {name: tensor.ranges for name, tensor in fed_tensors.items() if not is_static(tensor.shape)}
    try:
        compilation = Compilation(graph, replace(options, input_shape=shapes, input_ranges=ranges, gears=())).finish()
    except ModelError as error:
        if not spec.attrs:
            raise
        # The compiler's message uses ONNX's attribute names, which the caller may not have written.
        attributes = ", ".join(f"{name} = {format_attribute(value)}" for name, value in spec.attrs)
        raise type(error)(f"{error} The attributes of {spec.op} are {attributes}.") from error
    prepared = compilation.history["prepare"].graph
    for slot, declared in enumerate(spec.outputs):
        inferred = prepared.get_desc(prepared.output.get_input(slot))
        shape = declared.shape if inferred.origin_shape == UNKNOWN_RANK else inferred.origin_shape
        shape_matches = len(shape) == len(declared.shape) and all(
            map(are_sizes_compatible, shape, declared.shape, strict=True)
        )
        if inferred.dtype != declared.dtype or not shape_matches:
            actual = f"{get_dtype_name(inferred.dtype)} {format_shape(shape)}"
            expected = f"{get_dtype_name(declared.dtype)} {format_shape(declared.shape)}"
            raise ModelError(f"Output {slot} of {spec.op} is {actual}, but output_desc says {expected}.")
    return compilation


def describe_kernel_choices(compilation: Compilation) -> list[dict[str, Any]]:
    """Return a JSON record for each kernel of the op, with the compiler's reasons for choosing it."""
    history, choices = compilation.history, []
    for node in (
        node for graph in compilation.graph.iter_graphs() for node in graph if is_kernel(node) and not node.bodies
    ):
        member_ids = {member.id for member in node.members}
        events = (
            event
            for stage in history.stages[_KERNEL_SELECTION_STAGES]
            for event in stage.events
            if not member_ids.isdisjoint(event.nodes[:1])
        )
        choices.append(
            {
                "node": node.name, "type": format_ge_types(node), "engine": ENGINE_LABELS[node.engine],
                "inputs": [str(desc) for desc in node.input_descs if desc], "outputs": list(map(str, node.outputs)),
                "reasons": [event.reason for event in events],
            }
        )  # fmt: skip
    return choices


def _serialize_tiling(tiling: Tiling) -> dict[str, Any]:
    return {
        "unit": tiling.unit,
        "tile": tiling.tile,
        "tiles": tiling.tiles,
        "block_dim": tiling.block_dim,
        "cycles": tiling.cycles,
        "is_atomic": tiling.is_atomic,
        "extra_cores": tiling.extra_cores,
    }


def _serialize_cost(cost: Cost) -> dict[str, Any]:
    return {
        "launch_us": cost.launch_us,
        "compute_us": cost.compute_us,
        "memory_us": cost.memory_us,
        "moved_bytes": cost.moved_bytes,
        "total_us": cost.total_us,
        "bound": cost.bound,
    }


@dataclass(frozen=True)
class Call:
    run: Run
    was_cached: bool

    @property
    def outputs(self) -> list[Array]:
        return list(self.run.outputs.values())

    def launches(self) -> Iterator[dict[str, Any]]:
        """Yield a JSON record for each launch, with its tiling, cost and argument table."""
        compilation = self.run.compilation
        graph, chip = compilation.graph, compilation.options.chip
        owner = find_alias_roots(graph)
        roles = {node.get_port(): f"input {node.attrs['index']}" for node in graph.inputs}
        roles |= {owner[graph.output.get_input(slot)]: f"output {slot}" for slot in range(len(graph.output.inputs))}
        roles |= {node.get_port(): "constant" for node in graph if node.weight}
        for task in (slot.task for slot in self.run.trace.slots if slot.task.kind == "kernel"):
            node, cost = task.node, compute_task_cost(task, chip)
            ports: list[Port | None] = [*node.inputs, *map(node.get_port, range(len(task.writes)))]
            port_operands = [
                (port, operand)
                for port, operand in zip(ports, (*task.reads, *task.writes), strict=True)
                if port and operand
            ]
            tiling = _serialize_tiling(get_tiling(node, chip)) if node.engine == AI_CORE else None
            arguments = [
                {"holds": roles.get(owner.get(port, port), "scratch"), "tensor": str(operand.desc),
                 "space": operand.space, "offset": operand.offset}
                for port, operand in port_operands
            ]  # fmt: skip
            timing = _serialize_cost(cost)
            yield {
                "node": node.name,
                "type": format_ge_types(node),
                "tiling": tiling,
                "cost": timing,
                "arguments": arguments,
            }

    def report(self) -> dict[str, Any]:
        return {**self.run.report(), "was_cached": self.was_cached, "launches": list(self.launches())}


class Stream:
    """Each stream builds an op once, and keeps it with its memory."""

    def __init__(self, **options: object) -> None:
        self.options = Options.parse(options)
        self._op_cache: LRUCache[OpSpec, tuple[Compilation, Model]] = LRUCache(_MAX_CACHED)

    def __len__(self) -> int:
        return len(self._op_cache)

    def run(
        self,
        op: OpSpec | Mapping[str, Any],
        inputs: Sequence[ArrayLike] | None = None,
        shapes: Mapping[str, Shape] | None = None,
    ) -> Call:
        """`op` is an entry of ATC's JSON. `inputs` are the non-constant ones, in origin layout; by default, seeded."""
        spec = op if isinstance(op, OpSpec) else parse_spec(op)
        if not (was_cached := spec in self._op_cache):
            compilation = compile_op(spec, self.options)
            self._op_cache[spec] = compilation, compilation.load()
        compilation, model = self._op_cache[spec]
        names = [node.name for node in compilation.graph.inputs]
        if inputs is not None and len(inputs) != len(names):
            raise InputError(f"{spec.op} takes {format_count(len(names), 'input')}, but the call gives {len(inputs)}.")
        feeds = None if inputs is None else dict(zip(names, inputs, strict=True))
        run = run_with_verdict(compilation, feeds, shapes=shapes, model=model)
        return Call(
            run if compilation.plan.is_dynamic else replace(run, trace=_add_host_launches(run.trace)), was_cached
        )


def _add_host_launches(trace: Trace) -> Trace:
    """Return the `trace` of a static op with a host launch before each task, which the task waits for."""
    slots = []
    host_us = device_us = 0.0
    for task, start_us, end_us in trace.slots:
        slots.append(Slot(Task(HOST_STREAM, "host", task.node), host_us, host_us + LAUNCH_US))
        host_us += LAUNCH_US
        task_start_us = max(host_us, device_us)
        device_us = task_start_us + end_us - start_us
        slots.append(Slot(task, task_start_us, device_us))
    return replace(trace, slots=slots, end_us=device_us)
