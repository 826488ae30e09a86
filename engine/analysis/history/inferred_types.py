"""GE types of nodes whose type depends on a rank that shape inference has not provided yet."""

from engine.ir.events import NodeReplacement
from engine.ir.graph import NodeId
from engine.ir.history import History
from engine.ops.registry import get_ge_type, needs_rank_for_type


def find_inferred_types(history: History, stage_index: int) -> dict[NodeId, str]:
    """Map the nodes that lack a rank at `stage_index` to the GE type that Prepare infers for them.

    A node that Prepare folds or prunes first, or has not reached, maps to its ONNX type.
    """
    if stage_index > 0:
        return {}
    types = {node.id: node.op for node in history[0].all_nodes.values() if needs_rank_for_type(node)}
    if not types or len(history) < 2:
        return types
    prepared, inferred = history[1], dict[NodeId, str]()
    steps = (step for event in prepared.events for step in event.steps if isinstance(step, NodeReplacement))
    for node in (step.after for step in steps if step.after):
        if needs_rank_for_type(node):
            types.setdefault(node.id, node.op)
        elif node.id not in inferred:  # the first version counts: Prepare later turns a Conv1D into a Conv2D
            inferred[node.id] = get_ge_type(node)
    for node_id, onnx_type in types.items():
        # With gears, only the copies of a node are inferred.
        successor_id = node_id if node_id in inferred else history.find_counterpart(node_id, 1)
        successor = None if successor_id is None else prepared.all_nodes.get(successor_id)
        if successor and successor.op == onnx_type:
            types[node_id] = inferred.get(successor.id, get_ge_type(successor))
        elif node_id in inferred:
            types[node_id] = inferred[node_id]
    return types
