"""Build the JSON that the Debug page shows for a stopped run."""

from typing import Any

import numpy as np

from engine.analysis.history.task_nodes import find_compute_node, format_task_type
from engine.artifact import Artifact
from engine.compiler.schedule.plan import Operand, Task
from engine.debugger import Address, Debugger
from engine.ir.tensor import get_bit_width, get_dtype_name, is_number
from engine.ops.numerics import from_bytes
from workbench.presenters.tensor_preview import format_tensor_preview

_ROW_BYTES = 16
_MAX_ROW_VALUES = 8


def build_debug_state(artifact: Artifact, debugger: Debugger | None) -> dict[str, Any]:
    if not debugger:
        return {"count": 0, "has_ended": False}
    stop = debugger.stop
    if not stop:
        return {"count": debugger.count, "has_ended": debugger.outputs is not None}
    return {
        "count": stop.number,
        "task": _serialize_task(artifact, stop.task),
        "reason": stop.reason,
        "has_failed": stop.has_failed,
        "sources": debugger.names.get_source_names(find_compute_node(artifact, stop.task.node)),
        "running": [_serialize_task(artifact, task) for task in debugger.running_tasks],
        "values": [
            {"label": label, "tensor": str(operand.desc), "address": str(Address(operand.space, operand.offset))}
            for label, operand, _ in stop.values
        ],
    }


def _serialize_task(artifact: Artifact, task: Task) -> dict[str, Any]:
    node = find_compute_node(artifact, task.node)
    return {"node": str(node.id), "name": node.name, "type": format_task_type(task), "stream": task.stream}


def build_hex_dump(debugger: Debugger, address_text: str, size_bytes: int) -> dict[str, Any]:
    """Return a hex dump from `address_text`. Each row is also decoded as the dtype last written at that address."""
    address = debugger.parse_address(address_text)
    operand: Operand | None
    if last_write := debugger.writer_of(address_text):
        task_number, task, operand = last_write
        description = f"Last written by task {task_number:,}, {task.node.name}."
    else:
        operand = _find_stop_operand(debugger, address)
        description = "No task has written this address."
    dtype = operand.desc.dtype if operand and is_number(operand.desc.dtype) else None
    if dtype is not None:
        description += f" Decoded as {get_dtype_name(dtype)}."

    rows = []
    first_offset = address.offset - address.offset % _ROW_BYTES
    for row_index in range(size_bytes // _ROW_BYTES):
        offset = first_offset + row_index * _ROW_BYTES
        if row_bytes := debugger.read_bytes(Address(address.space, offset), _ROW_BYTES):
            rows.append([f"{offset:08x}", row_bytes.hex(" ", -2), _format_row_values(row_bytes, dtype)])
    return {"rows": rows, "owner": description}


def _find_stop_operand(debugger: Debugger, address: Address) -> Operand | None:
    """Return the operand of the stopped task that contains `address`."""
    if not debugger.stop:
        return None
    return next((operand for _, operand, _ in debugger.stop.values if address.is_in_operand(operand)), None)


def _format_row_values(row_bytes: bytes, dtype: np.dtype[Any] | None) -> str:
    """Return `row_bytes` decoded as `dtype`, or an empty string unless it is a full row of whole values."""
    if dtype is None or len(row_bytes) != _ROW_BYTES:
        return ""
    value_count, extra_bits = divmod(_ROW_BYTES * 8, get_bit_width(dtype))
    if extra_bits:
        return ""
    return format_tensor_preview(from_bytes(np.frombuffer(row_bytes, np.uint8), dtype, (value_count,)), _MAX_ROW_VALUES)
