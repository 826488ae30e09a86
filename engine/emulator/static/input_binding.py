"""How a static model takes its inputs: which buffers it can use as they are, and how the rest are copied."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.compiler.schedule.plan import Operand, Plan
from engine.emulator.input_validation import find_gear_index, get_gear_bodies
from engine.emulator.memory.arenas import Memory
from engine.emulator.memory.argument_table import ArgumentTable
from engine.emulator.memory.buffers import Buffer, Device, store_tensor
from engine.errors import InputError
from engine.ir.graph import Graph
from engine.ir.tensor import INT32, Array
from engine.ops.registry import OPS
from engine.options.compile_options import Options


def require_usable_buffer(buffer: Buffer, device: Device, size: int, purpose: str) -> None:
    if buffer.device is not device:
        raise InputError(f"The buffer for {purpose} is on another device.")
    if len(buffer.data) < size:
        raise InputError(f"The buffer for {purpose} has {len(buffer.data):,} bytes, but {size:,} are required.")


def require_matching_buffers(buffers: Mapping[str, Buffer], operands: Mapping[str, Operand], device: Device) -> None:
    for name, buffer in buffers.items():
        desc = operands[name].desc
        require_usable_buffer(buffer, device, desc.storage_bytes, name)
        if buffer.desc and (buffer.desc.dtype, buffer.desc.is_blocked) != (desc.dtype, desc.is_blocked):
            raise InputError(f"The buffer for {name} holds {buffer.desc}, and the model has {desc}.")


def find_copy_only_names(plan: Plan, table: ArgumentTable) -> set[str]:
    """The inputs and outputs that cannot be the caller's own buffers."""
    io_operands = [*plan.inputs.items(), *plan.outputs.items()]
    tensors = {operand.tensor for _, operand in io_operands}
    pinned = {
        table.find_allocation(operand)
        for task in plan.tasks
        for operand in filter(None, (*task.reads, *task.writes, task.workspace))
        if operand.space == "io"
        and (
            task.kind == "stream_switch"
            or operand.tensor not in tensors
            or (task.node.op in OPS and OPS[task.node.op].fixed_address)
        )
    }
    use_counts = Counter(table.find_allocation(operand) for _, operand in io_operands)
    names = set()
    for name, operand in io_operands:
        allocation = table.find_allocation(operand)
        if operand.space != "io" or operand.tensor_slice or use_counts[allocation] > 1 or allocation in pinned:
            names.add(name)
    return names


def resolve_gear_operands(
    graph: Graph, plan: Plan, inputs: dict[str, Any]
) -> tuple[dict[str, Operand], dict[str, Operand]]:
    """Return the input and output operands for the shapes of `inputs`. Add the gear selector to `inputs`."""
    operands, output_operands = dict(plan.inputs), dict(plan.outputs)
    shapes = {
        name: (value.desc or operands[name].desc).origin_shape if isinstance(value, Buffer) else value.shape
        for name, value in inputs.items()
    }
    if (gear_index := find_gear_index(graph, shapes)) is not None:
        body, selector = get_gear_bodies(graph)[gear_index], graph.inputs[-1]
        for name, data in zip(inputs, body.inputs, strict=True):
            operands[name] = operands[name]._replace(desc=data.outputs[0])
        for slot, name in enumerate(graph.output.attrs["names"]):
            output_operands[name] = output_operands[name]._replace(desc=body.get_desc(body.output.get_input(slot)))
        inputs[selector.name] = np.array(selector.attrs["gears"][gear_index], INT32)
    return operands, output_operands


def upload_inputs(memory: Memory, table: ArgumentTable, values: Mapping[Operand, Array], options: Options) -> list[int]:
    """Copy `values` to the device, and return the size of each copy. Small inputs are merged into one copy."""
    limit = options.input_fusion_size
    small = [
        operand
        for operand in values
        if 0 < operand.desc.storage_bytes <= limit and operand.space == "io" and not operand.tensor_slice
    ]
    start = min((operand.offset for operand in small), default=0)
    end = max((operand.offset + operand.desc.storage_bytes for operand in small), default=0)
    # The merged copy overwrites [start, end), so no other allocation may start in that range.
    starts = {operand.offset for operand in small}
    is_merged = len(small) > 1 and not any(
        start <= allocation.start < end
        for allocation in table.allocations
        if allocation.space == "io" and allocation.start not in starts
    )
    if is_merged:
        staged = np.zeros(end - start, np.uint8)
        for operand in small:
            store_tensor(staged[operand.offset - start :][: operand.desc.storage_bytes], operand.desc, values[operand])
        memory.arenas["io"][start:end] = staged
    unmerged = [operand for operand in values if not (is_merged and operand in small)]
    for operand in unmerged:
        memory.write(operand, values[operand])
    sizes = [operand.desc.storage_bytes for operand in unmerged]
    return [end - start, *sizes] if is_merged else sizes
