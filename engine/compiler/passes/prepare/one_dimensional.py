"""Converting 1-D convolutions and poolings to 2-D ones of height 1, for which the AI Core has kernels."""

from typing import Any

import numpy as np

from engine.compiler.rewrite.node_builder import NodeBuilder
from engine.ir.editor import Editor
from engine.ir.graph import Node, Port
from engine.ir.tensor import TensorDesc
from engine.ir.weight import Weight
from engine.options.compile_options import Options

_WINDOW_OPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_HEIGHT_ATTRS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}


def convert_1d_windows_to_2d(editor: Editor, _: Options) -> None:
    for node in editor:
        if node.op not in _WINDOW_OPS or len(node.outputs) > 1 or len(node.outputs[0].origin_shape) != 3:
            continue
        reason = f"{node.name} is 1-D. It is converted to 2-D with height 1, so that it can use the AI Core kernel."
        with editor.rewrite("Window1dTo2d", reason) as rewrite:
            builder = NodeBuilder(editor, node, rewrite)
            inputs = [
                _unsqueeze_input(editor, builder, port, slot) for slot, port in enumerate(node.inputs[:2]) if port
            ]
            # The Squeeze gets its input last, so that redirecting the uses of `node` does not include it.
            squeeze = builder.add_node("Squeeze", "squeeze", (), outputs=node.outputs, attrs={"axes": (2,)})
            rewrite.replace([], {node.get_port(): squeeze.get_port()}, replacement_id=squeeze.id)
            rewrite.update(squeeze, inputs=(node.get_port(),))
            outputs = (_insert_height(node.outputs[0]),)
            rewrite.update(node, inputs=(*inputs, *node.inputs[2:]), outputs=outputs, attrs=_build_2d_attrs(node))


def _insert_height(desc: TensorDesc) -> TensorDesc:
    return TensorDesc.from_origin(desc.dtype, (*desc.origin_shape[:2], 1, *desc.origin_shape[2:]))


def _unsqueeze_input(editor: Editor, builder: NodeBuilder, port: Port, slot: int) -> Port:
    desc = _insert_height(editor.get_desc(port))
    if weight := editor.get_weight(port):
        unsqueezed = Weight(desc.dtype, desc.origin_shape, lambda value: np.expand_dims(value, 2), weight)
        return builder.add_constant(f"input_{slot}", unsqueezed.deduplicate("taller"))
    return builder.add_node("Unsqueeze", f"unsqueeze_{slot}", (port,), outputs=(desc,), attrs={"axes": (2,)}).get_port()


def _build_2d_attrs(node: Node) -> dict[str, Any]:
    attrs = dict(node.attrs)
    for name, height_value in _HEIGHT_ATTRS.items():
        if attrs.get(name):
            attrs[name] = (height_value, *attrs[name])
    if pads := attrs.get("pads"):
        attrs["pads"] = (0, pads[0], 0, pads[1])
    if output_shape := attrs.get("output_shape"):
        attrs["output_shape"] = (1, output_shape[-1])
    return attrs
