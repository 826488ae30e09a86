"""Identify a task: the node of the final compute graph that it belongs to, and its type name."""

from engine.artifact import Artifact
from engine.compiler.schedule.plan import Task
from engine.ir.graph import Node
from engine.ops.registry import GE_PREFIX, format_ge_types


def find_compute_node(artifact: Artifact, node: Node) -> Node:
    """Return the node of the final compute graph that `node` is, or was lowered from. The default is `node`."""
    final_nodes = artifact.final_stage.all_nodes
    if node.id in final_nodes:
        return final_nodes[node.id]
    counterpart_id = artifact.history.find_counterpart(node.id, artifact.stage_table.final_index)
    return node if counterpart_id is None else final_nodes[counterpart_id]


def format_task_type(task: Task) -> str:
    """Return the GE op types of a kernel or host task, and the title of any other task."""
    node = task.node
    if task.kind.startswith("kernel"):
        return format_ge_types(node)
    if task.kind != "host":
        return task.title
    if "phase" in node.attrs or node.bodies or node.op.startswith(GE_PREFIX):
        return format_ge_types(node)
    # A static single op has no execute graph, so the node of its launch task is the kernel itself.
    return "Launch"
