"""Build the rows of the tables that show a plan: its events, its tensors and its memory blocks."""

from engine.analysis.memory.blocks import iter_memory_blocks
from engine.analysis.memory.padding import list_stored_tensors
from engine.compiler.schedule.plan import Sync
from engine.ir.tensor import format_shape
from workbench.jobs.job import Job
from workbench.presenters.rows import Row, format_tensor_name, get_job_trace


def build_event_rows(job: Job) -> list[Row]:
    artifact = job.artifact
    nodes = artifact.final_stage.all_nodes
    parents = artifact.final_stage.parents
    streams = artifact.plan.all_streams
    is_editable = artifact.executable and not artifact.plan.is_dynamic
    dropped_events = set(artifact.options.drop_events)

    def build_row(sync: Sync) -> Row:
        if sync.event in dropped_events:
            state, action = "deleted", "Restore"
        else:
            state, action = "redundant" if sync.is_redundant else "needed", "Delete"
        receiver_id = sync.receiver if sync.receiver in streams else parents[sync.receiver][0]
        return {
            "node": str(sync.receiver),
            "event": sync.event,
            "sender": nodes[sync.sender].name,
            "from": streams[sync.sender],
            "receiver": nodes[sync.receiver].name,
            "to": streams[receiver_id],
            "state": state,
            "why": sync.reason,
            "action": action if is_editable else "",
            "options": {"drop_events": ",".join(map(str, sorted(dropped_events ^ {sync.event})))},
        }

    return [build_row(sync) for plan in artifact.plan.iter_plans() for sync in plan.syncs]


def build_stored_tensor_rows(job: Job) -> list[Row]:
    """Return a row for each tensor of the final graph, by descending padding."""
    tensors = list_stored_tensors(job.artifact.final_stage)
    return [
        {
            "node": str(tensor.node.id),
            "output": tensor.output_index,
            "name": format_tensor_name(tensor.node, tensor.output_index),
            "origin": format_shape(tensor.desc.origin_shape),
            "tensor": str(tensor.desc),
            "padding": tensor.padding_bytes,
        }
        for tensor in sorted(tensors, key=lambda tensor: tensor.padding_bytes, reverse=True)
    ]


def build_buffer_rows(job: Job) -> list[Row]:
    return [
        {
            "node": str(node.id),
            "name": node.name,
            "tensor": str(desc or "a workspace"),
            "size": buffer.size_bytes,
            "offset": buffer.offset,
            "first": buffer.first_position,
            "last": buffer.last_position,
        }
        for buffer, node, desc in iter_memory_blocks(job.artifact, get_job_trace(job))
    ]
