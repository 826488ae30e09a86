"""List the tensors of the final graph, with the padding that their storage formats add."""

from dataclasses import dataclass

from engine.analysis.memory.usage import get_unpadded_bytes
from engine.ir.graph import Node
from engine.ir.history import Stage
from engine.ir.tensor import UNDEFINED, TensorDesc, is_static


@dataclass(frozen=True)
class StoredTensor:
    node: Node
    output_index: int
    desc: TensorDesc
    padding_bytes: int


def compute_padding_bytes(desc: TensorDesc) -> int:
    """Return the bytes that the storage format of `desc` adds, or 0 if its shape is dynamic."""
    return desc.storage_bytes - get_unpadded_bytes(desc) if is_static(desc.origin_shape) else 0


def list_stored_tensors(stage: Stage) -> list[StoredTensor]:
    """Return the tensors of `stage`, except those inside fused kernels."""
    nodes = stage.all_nodes
    member_ids = {node_id for node_id, (parent_id, _) in stage.parents.items() if not nodes[parent_id].bodies}
    return [
        StoredTensor(node, output_index, desc, compute_padding_bytes(desc))
        for node in nodes.values()
        if node.id not in member_ids
        for output_index, desc in enumerate(node.outputs)
        if desc.dtype != UNDEFINED
    ]
