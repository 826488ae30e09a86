"""Tiling that needs a value from the device: the host reads it back, unless the tiling is sunk to the AI CPU."""

from engine.ir.editor import Editor
from engine.ir.marks import HOST_TILING
from engine.ir.tensor import INT32, TensorDesc
from engine.ops.decoding import VALUE_TILING
from engine.ops.registry import OPS
from engine.options.compile_options import Options


def insert_value_tilings(editor: Editor, options: Options) -> None:
    for node in editor.iter_nodes_by_op(*(name for name, op in OPS.items() if op.tiled_by is not None)):
        slot = OPS[node.op].tiled_by or 0
        port = node.get_input(slot)
        if editor.get_weight(port):
            continue
        is_sunk = options.tiling_schedule_optimize or bool(options.gears)
        consequence = (
            "An AI CPU task computes it, so the graph stays static"
            if is_sunk
            else "The host must wait and read that back, which makes the graph dynamic"
        )
        with editor.rewrite(
            "TilingSink", f"The tiling of {node.name} needs the value of {editor[port.node].name}. {consequence}."
        ) as rewrite:
            tiling = rewrite.add(
                VALUE_TILING,
                f"{node.name}_tiling",
                origin=node,
                inputs=(port,),
                outputs=(TensorDesc.from_origin(INT32, (*editor.get_desc(port).origin_shape, 2)),),
                marks={} if is_sunk else {HOST_TILING: True},
            )
            rewrite.update(node, inputs=(*node.inputs[:slot], tiling.get_port(), *node.inputs[slot + 1 :]))
