"""Gears: one static copy of the model for each set of input shapes, as the branches of a Case."""

from dataclasses import replace

import numpy as np

from engine.compiler.passes.prepare.input_shapes import resolve_shapes
from engine.ir.editor import Editor
from engine.ir.graph import CASE, DATA, GEAR_SUFFIX, NET_OUTPUT, Graph, Node
from engine.ir.tensor import INT32, UNKNOWN_TENSOR, Shape, TensorDesc, count_elements
from engine.ir.weight import Weight
from engine.options.compile_options import Options
from engine.target.storage_formats import resize_desc

GEAR_INPUT = "ascend_mbatch_shape_data"


def clone_per_gear(editor: Editor, options: Options) -> None:
    if not options.gears:
        return
    graph = editor.snapshot
    output = graph.output
    inputs = {node.name: node for node in graph.inputs}
    gear_shapes = [
        {name: shape for name, (shape, _) in resolve_shapes(inputs, gear.shapes).items()} for gear in options.gears
    ]
    gear_values = tuple(gear.values for gear in options.gears)
    gear_table = np.array(gear_values, INT32)
    reason = (
        f"Each of the {len(gear_shapes)} gears gets a static copy of the model, and {GEAR_INPUT} "
        "selects one at run time."
    )
    with editor.rewrite("MultiBatchClonePass", reason) as rewrite:
        bodies = {}
        for index, shapes in enumerate(gear_shapes):
            # Input 0 of the Case is the branch index, so the model's inputs start at 1.
            nodes = (_resize_input(node, shapes[node.name], 1) if node.op == DATA else node for node in graph)
            body = Graph(f"Batch_{index}", {node.id: node for node in nodes})
            bodies[body.name], copy_ids = rewrite.copy_graph(body, f"{GEAR_SUFFIX}{index}")
        selector = rewrite.add(
            DATA,
            GEAR_INPUT,
            origin=output,
            outputs=(TensorDesc.from_origin(INT32, gear_table.shape[1:]),),
            attrs={"index": len(inputs), "gears": gear_values},
        )
        table_port = rewrite.add_constant("ascend_mbatch_gears", Weight.from_array(gear_table.ravel()), origin=output)
        branch_index = rewrite.add(
            "MapIndex",
            "ascend_mbatch_map_index",
            origin=output,
            inputs=(selector.get_port(), table_port),
            outputs=(UNKNOWN_TENSOR,),
        )
        case = rewrite.add(
            CASE,
            "ascend_mbatch_case",
            origin=output,
            inputs=(branch_index.get_port(), *(node.get_port() for node in inputs.values())),
            outputs=(UNKNOWN_TENSOR,) * len(output.inputs),
            subgraphs=bodies,
        )
        for slot in range(len(output.inputs)):
            rewrite.rewire((output.id, slot), output.get_input(slot), case.get_port(slot))
        for node in reversed(list(graph)):
            if node.op == DATA:
                largest = _resize_input(node, max((shapes[node.name] for shapes in gear_shapes), key=count_elements), 0)
                rewrite.update(node, attrs=largest.attrs, outputs=largest.outputs)
            elif node.op != NET_OUTPUT:
                rewrite.remove_keeping_constants(
                    node, copy_ids[node.id]
                )  # the history continues in the last gear's copy


def _resize_input(data: Node, shape: Shape, index_offset: int) -> Node:
    attrs = {key: value for key, value in data.attrs.items() if key != "shape_range"}
    attrs["index"] += index_offset
    return replace(data, attrs=attrs, outputs=(resize_desc(data.outputs[0], shape),))
