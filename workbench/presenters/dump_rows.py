"""Build the rows of the tables that show tensor statistics."""

import math

from engine.analysis.history.task_nodes import find_compute_node
from engine.ir.graph import FUSED
from engine.ir.tensor import format_shape, get_dtype_name
from workbench.jobs.job import Job
from workbench.presenters.rows import Row, format_tensor_name, get_job_trace


def build_run_statistics_rows(job: Job) -> list[Row]:
    """Return a row for each kernel output of the last run."""
    nodes = job.artifact.final_stage.all_nodes
    member_ids = {member.id for node in nodes.values() if node.op == FUSED for member in node.members}
    # In a dynamic model, only the nodes of the executed tasks have the run's shapes.
    executed_nodes = {task.node.id: task.node for task, _, _ in get_job_trace(job).slots if task.kind == "kernel"}
    rows = []
    for port, statistics in job.tensor_statistics.items():
        if port.node in member_ids:
            continue
        node = executed_nodes.get(port.node) or nodes[port.node]
        desc = node.outputs[port.output]
        relative_error = job.run.accuracy.by_port.get(port) if job.run else None
        rows.append(
            {
                "node": str(node.id),
                "name": format_tensor_name(node, port.output),
                "tensor": f"{get_dtype_name(desc.dtype)} {format_shape(desc.origin_shape)}",
                "bad": statistics.non_finite,
                "min": _encode_float(statistics.minimum),
                "max": _encode_float(statistics.maximum),
                "mean": _encode_float(statistics.mean),
                "error": _encode_float(relative_error),
            }
        )
    return rows


def build_dump_entry_rows(job: Job) -> list[Row]:
    """Return a row for each tensor of the open dump. Its `key` names the tensor in the tensor viewer's URL."""
    if not job.tensor_dump:
        return []
    return [
        {
            **entry.columns,
            "node": str(find_compute_node(job.artifact, entry.node).id),
            "name": entry.name,
            "key": f"dump:{index}",
            "side": f"{entry.columns['side']} {entry.columns['slot']}",
            "tensor": f"{entry.columns['dtype']} {entry.columns['shape']}",
            "mean": _encode_float(entry.columns["mean"]),
        }
        for index, entry in enumerate(job.tensor_dump.rows)
    ]


def _encode_float(number: float | None) -> float | str | None:
    """Replace a non-finite `number`, which JSON cannot represent, with a string."""
    return number if number is None or math.isfinite(number) else "Infinity"
