"""Exporting a timeline as a Chrome trace, which Perfetto opens, or as msprof's op_summary."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from engine.compiler.schedule.plan import Operand, format_stream_name
from engine.emulator.timing.trace import Slot, Trace
from engine.io.output_files import open_atomic
from engine.io.tensors.files import escape_csv_formula
from engine.ir.graph import Node
from engine.ir.tensor import get_dtype_name
from engine.ops.registry import get_ge_type
from engine.target.chip import AI_CORE, ENGINE_LABELS, Chip
from engine.target.tiling import get_tiling

TRACE_FORMAT_VERSION = 1


def format_trace_json(slots: Sequence[Slot], chip_name: str) -> str:
    """Return a Chrome trace of `slots`, as one process named after `chip_name`."""
    return format_processes_json({chip_name: Trace(list(slots))})


def format_processes_json(traces: Mapping[str, Trace]) -> str:
    """Return a Chrome trace with one process for each of `traces`, which are keyed by process name."""
    return "".join(_iter_json_chunks(traces))


def write_processes(path: Path, traces: Mapping[str, Trace]) -> None:
    with open_atomic(path) as file:
        file.writelines(chunk.encode() for chunk in _iter_json_chunks(traces))


def _iter_json_chunks(traces: Mapping[str, Trace]) -> Iterator[str]:
    """Encode the events in batches, because a long loop has millions of them."""
    events = (
        event | {"pid": process_id}
        for process_id, (process_name, trace) in enumerate(traces.items())
        for event in _iter_events(process_name, trace)
    )
    yield '{"traceEvents": ['
    separator = ""
    for batch in itertools.batched(events, 10_000, strict=False):
        yield separator + json.dumps(batch)[1:-1]
        separator = ", "
    yield f'], "otherData": {json.dumps({"times": "modelled", "version": TRACE_FORMAT_VERSION})}}}'


def _iter_events(process_name: str, trace: Trace) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{process_name} (modelled)"}}
    thread_names = {
        stream: trace.lane_names.get(stream) or format_stream_name(stream)
        for stream in sorted({slot.task.stream for slot in trace.slots})
    }
    # The lanes of the runtime phases get the thread ids after those of the streams.
    phase_lanes = dict.fromkeys(phase.lane for _, phase in trace.phases)
    lane_thread_ids = {
        lane: thread_id for thread_id, lane in enumerate(phase_lanes, start=max(thread_names, default=0) + 1)
    }
    thread_names |= {thread_id: lane for lane, thread_id in lane_thread_ids.items()}
    for thread_id, thread_name in thread_names.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread_id, "args": {"name": thread_name}}
    for task, start_us, end_us in trace.slots:
        args = {"type": get_ge_type(task.node), "engine": task.node.engine} if task.kind == "kernel" else {}
        yield {
            "ph": "X",
            "name": task.title,
            "cat": task.kind,
            "tid": task.stream,
            "ts": start_us,
            "dur": end_us - start_us,
            "args": args,
        }
    for start_us, phase in trace.phases:
        yield {
            "ph": "X",
            "name": phase.name,
            "cat": "runtime",
            "tid": lane_thread_ids[phase.lane],
            "ts": start_us,
            "dur": phase.duration_us,
        }


def write_trace(path: Path, slots: Sequence[Slot], chip_name: str) -> None:
    write_processes(path, {chip_name: Trace(list(slots))})


_SUMMARY_COLUMNS = (
    "Model Name", "Task ID", "Stream ID", "Op Name", "OP Type", "Task Type", "Task Start Time(us)", "Task Duration(us)",
    "Task Wait Time(us)", "Block Dim", "Input Shapes", "Input Data Types", "Input Formats", "Output Shapes",
    "Output Data Types", "Output Formats", "Times",
)  # fmt: skip
_GE_DTYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "bfloat16": "BF16"}


def format_op_summary(slots: Sequence[Slot], model: str, chip: Chip) -> str:
    """Return the kernels of `slots` as CSV with msprof's columns. A fused kernel has the type of its first member."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_SUMMARY_COLUMNS)
    stream_ends_us: dict[int, float] = {}
    kernel_slots = sorted((slot for slot in slots if slot.task.kind == "kernel"), key=lambda slot: slot.start_us)
    for task_id, (task, start_us, end_us) in enumerate(kernel_slots):
        task_type, block_dim = _get_task_type_and_block_dim(task.node, chip)
        wait_us = max(start_us - stream_ends_us.get(task.stream, start_us), 0)
        stream_ends_us[task.stream] = end_us
        row = [
            escape_csv_formula(model),
            task_id,
            task.stream,
            escape_csv_formula(task.node.name),
            escape_csv_formula(get_ge_type(task.node.members[0])),
        ]
        row += [task_type, f"{start_us:.3f}", f"{end_us - start_us:.3f}", f"{wait_us:.3f}", block_dim]
        row += [*_format_operands(task.reads), *_format_operands(task.writes), "modelled"]
        writer.writerow(row)
    return text.getvalue()


def _get_task_type_and_block_dim(node: Node, chip: Chip) -> tuple[str, int]:
    if node.engine != AI_CORE:
        return ENGINE_LABELS[node.engine].replace(" ", "_"), 1
    tiling = get_tiling(node, chip)
    if not tiling:
        return "AI_CORE", 1
    is_vector_core = tiling.unit == "vector" and "split_cores" in chip.features
    return "AI_VECTOR_CORE" if is_vector_core else "AI_CORE", tiling.block_dim


def _format_operands(operands: Iterable[Operand | None]) -> list[str]:
    """Return the shapes, dtypes and formats cells of `operands`."""
    descs = [operand.desc for operand in operands if operand]
    shapes = ";".join(",".join(map(str, desc.storage_shape)) for desc in descs)
    dtype_names = (get_dtype_name(desc.dtype) for desc in descs)
    dtypes = ";".join(_GE_DTYPE_NAMES.get(name, name.upper()) for name in dtype_names)
    return [f'"{shapes}"', dtypes, ";".join(desc.storage_format for desc in descs)]
