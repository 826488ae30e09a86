"""Inferring which tensors are images. ONNX has no format annotations, and only an NCHW tensor can become NC1HWC0."""

from collections import defaultdict

from engine.errors import format_count
from engine.ir.editor import Editor
from engine.ir.graph import Node, NodeId, Port
from engine.ir.tensor import IMAGE_FORMATS, NC1HWC0, NCHW, TensorDesc
from engine.ops.registry import OPS
from engine.options.compile_options import Options


def infer_origin_formats(editor: Editor, options: Options) -> None:
    """Propagate the image format from each anchor, a node that requires it, to connected tensors of the same rank."""
    image_ports: set[Port] = set()
    visited: set[NodeId] = set()
    for anchor in editor:
        if anchor.id in visited or not (_is_anchor(anchor) or options.float16_inputs.get(anchor.name)):
            continue
        outputs_by_node: defaultdict[NodeId, set[int]] = defaultdict(set)
        rank = 5 if any(len(desc.origin_shape) == 5 for desc in anchor.outputs) else 4
        pending = [anchor]
        visited.add(anchor.id)
        while pending:
            for port in _get_ports_of_rank(editor, pending.pop(), rank):
                if port in image_ports:
                    continue
                image_ports.add(port)
                outputs_by_node[port.node].add(port.output)
                for neighbor in (editor[port.node], *(editor[consumer_id] for consumer_id, _ in editor.get_uses(port))):
                    if neighbor.id not in visited and neighbor.op in OPS and OPS[neighbor.op].formats != "breaks":
                        visited.add(neighbor.id)
                        pending.append(neighbor)
        if outputs_by_node:
            _set_origin_format(editor, anchor, outputs_by_node, IMAGE_FORMATS[rank])


def _is_anchor(node: Node) -> bool:
    if node.op in OPS:
        return OPS[node.op].formats == "nchw"
    return not {NCHW, NC1HWC0}.isdisjoint(node.attrs.get("formats", ()))


def _get_ports_of_rank(editor: Editor, node: Node, rank: int) -> list[Port]:
    ports = (*node.inputs, *map(node.get_port, range(len(node.outputs))))
    return [port for port in ports if port and len(editor.get_desc(port).origin_shape) == rank]


def _set_origin_format(
    editor: Editor, anchor: Node, outputs_by_node: dict[NodeId, set[int]], image_format: str
) -> None:
    tensors = format_count(sum(map(len, outputs_by_node.values())), "tensor")
    reason = f"{anchor.name} works on {image_format} images, so that format propagates to {tensors} connected to it."
    with editor.rewrite("FormatRefiner", reason) as rewrite:
        for node_id, indices in outputs_by_node.items():
            outputs = list(editor[node_id].outputs)
            for index in indices:
                outputs[index] = TensorDesc.from_origin(outputs[index].dtype, outputs[index].origin_shape, image_format)
            rewrite.update(editor[node_id], outputs=tuple(outputs))
