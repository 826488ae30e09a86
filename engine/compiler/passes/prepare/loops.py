"""Converting ONNX's Scan to a Loop, and ONNX's Loop to GE's While.

The first `carried` inputs of a While are loop-carried values, and it has one output for each. Its `cond` subgraph is
evaluated before each iteration of its `body`.
"""

from dataclasses import replace

import numpy as np

from engine.compiler.rewrite.node_builder import NodeBuilder
from engine.ir.editor import Editor
from engine.ir.graph import DATA, LOOP, NET_OUTPUT, WHILE, Graph, Node
from engine.ir.tensor import BOOL, INT64, UNKNOWN_RANK, UNKNOWN_TENSOR, Shape, TensorDesc, is_static
from engine.ops.control import BODY, count_carried_values, get_counter_shapes, get_empty_stack_shape, get_scan_attribute

COND = "cond"
_MAX_PREALLOCATED_ITERATIONS = 1 << 12


def _shift_index(data: Node, offset: int) -> Node:
    return replace(data, attrs={**data.attrs, "index": data.attrs["index"] + offset})


def convert_scan_to_loop(editor: Editor, scan: Node) -> list[Node]:
    """Replace `scan` with a Loop, and return the new nodes in topological order."""
    state_count = count_carried_values(scan)
    scan_input_count = scan.attrs["own_inputs"] - state_count
    axes = get_scan_attribute(scan, "scan_input_axes", scan_input_count)
    directions = get_scan_attribute(scan, "scan_input_directions", scan_input_count)
    body = _build_scan_body(editor, scan)
    reason = f"{scan.name} becomes a Loop that reads one slice of each input per iteration."
    with editor.rewrite("ScanToLoop", reason) as rewrite:
        builder = NodeBuilder(editor, scan, rewrite)
        inputs = list(scan.inputs)
        for slot, (axis, is_backward) in enumerate(zip(axes, directions, strict=True), start=state_count):
            if is_backward:
                slice_arguments = (np.array([value]) for value in (-1, np.iinfo(INT64).min, axis, -1))
                inputs[slot] = builder.add_op("Slice", "reversed", inputs[slot], *slice_arguments)
        shape = builder.add_op("Shape", "shape", inputs[state_count])
        trip_count = builder.add_op("Gather", "trips", shape, np.array(axes[0]))
        attrs = {"own_inputs": state_count + 2}
        loop = builder.add_node(
            LOOP, "loop", (trip_count, None, *inputs), outputs=scan.outputs, attrs=attrs, subgraphs={BODY: body}
        )
        results = [loop.get_port(output) for output in range(len(scan.outputs))]
        output_axes = get_scan_attribute(scan, "scan_output_axes", len(results) - state_count)
        output_directions = get_scan_attribute(scan, "scan_output_directions", len(results) - state_count)
        for output, axis, reverse in zip(
            range(state_count, len(results)), output_axes, output_directions, strict=False
        ):
            if axis or reverse:
                results[output] = builder.add_op(
                    "TensorArrayStack", "stack", results[output], axis=axis, reverse=reverse
                )
        rewrite.replace(
            [scan], {scan.get_port(output): port for output, port in enumerate(results)}, replacement_id=loop.id
        )
    return builder.nodes


def _build_scan_body(editor: Editor, scan: Node) -> Graph:
    """Return the body of `scan` as a Loop body, in which a Gather selects the slice of each scanned input."""
    body = scan.subgraphs[BODY]
    state_count = count_carried_values(scan)
    input_count = scan.attrs["own_inputs"]
    axes = get_scan_attribute(scan, "scan_input_axes", input_count - state_count)
    builder = NodeBuilder(editor, scan)
    iteration = builder.add_op(DATA, "trip", index=0)
    condition = builder.add_op(DATA, "going", index=1)
    for node in body:
        if node.op == DATA and state_count <= node.attrs["index"] < input_count:
            scan_index = node.attrs["index"] - state_count
            scanned = builder.add_op(DATA, f"scanned_{scan_index}", index=node.attrs["index"] + 2)
            builder.nodes.append(
                replace(node, op="Gather", inputs=(scanned, iteration), attrs={"axis": axes[scan_index]})
            )
        elif node.op == DATA:
            builder.nodes.append(_shift_index(node, 2))
        elif node.op != NET_OUTPUT:
            builder.nodes.append(node)
    return builder.build_graph(BODY, [condition, *body.output.inputs])


def get_counter_descs(loop: Node) -> dict[int, TensorDesc]:
    """Describe the first two inputs of the body of `loop`, the iteration number and the condition, by slot."""
    iteration_shape, condition_shape = get_counter_shapes(loop.subgraphs[BODY])
    return {0: TensorDesc.from_origin(INT64, iteration_shape), 1: TensorDesc.from_origin(BOOL, condition_shape)}


def is_body_always_executed(editor: Editor, loop: Node) -> bool:
    """Return whether the trip count and the initial condition of `loop` are constants that allow a first iteration."""
    weights = [editor.get_weight(port) for port in loop.inputs[:2] if port]
    return all(weight and (weight.load() > 0).all() for weight in weights)


def _get_static_trip_count(editor: Editor, loop: Node, inferred_body: Graph) -> int | None:
    limit = editor.get_weight(loop.inputs[0])
    initial_condition = editor.get_weight(loop.inputs[1])
    condition = inferred_body.nodes[inferred_body.output.get_input(0).node]
    if condition.weight:
        stays_true = bool(condition.weight.load().all())
    else:
        stays_true = condition.op == DATA and condition.attrs["index"] == 1
    starts_true = loop.inputs[1] is None or (initial_condition and initial_condition.load().all())
    return max(int(limit.load().item()), 0) if limit and starts_true and stays_true else None


def _merge_shapes(inferred: Shape, declared: Shape) -> Shape:
    """Fill the unknown sizes of `inferred` from `declared`: after zero iterations there is no row to take them from."""
    if inferred == UNKNOWN_RANK:
        return declared
    if declared == UNKNOWN_RANK or len(inferred) != len(declared):
        return inferred
    return tuple(size if size >= 0 else declared_size for size, declared_size in zip(inferred, declared, strict=True))


def convert_loop_to_while(editor: Editor, loop: Node, inferred_body: Graph) -> list[Node]:
    """Replace `loop` with a While, and return the new nodes in topological order.

    `inferred_body` is the body of `loop` after shape inference. A row is one iteration's part of a scan output.
    """
    body = loop.subgraphs[BODY]
    state_count = count_carried_values(loop)
    trip_count = _get_static_trip_count(editor, loop, inferred_body)
    iteration_shape, condition_shape = get_counter_shapes(body)
    row_ports = inferred_body.output.inputs[1 + state_count : 1 + len(loop.outputs)]
    rows = [inferred_body.get_desc(port) for port in row_ports if port]
    is_preallocated = (
        trip_count is not None
        and trip_count <= _MAX_PREALLOCATED_ITERATIONS
        and all(is_static(row.origin_shape) for row in rows)
    )

    body_builder = NodeBuilder(editor, loop)
    iteration = body.inputs[0].get_port()
    for node in body:
        is_captured_input = node.op == DATA and node.attrs["index"] >= 2 + state_count
        body_builder.nodes.append(_shift_index(node, len(rows)) if is_captured_input else node)
    body_builder.nodes.remove(body.output)
    next_condition = body_builder.add_op(
        "Reshape", "going_on", body.output.get_input(0), np.array(condition_shape, INT64)
    )
    next_iteration = body_builder.add_op("Add", "next_trip", iteration, np.array(1))
    results = [next_iteration, next_condition, *body.output.inputs[1 : 1 + state_count]]
    for index, row_port in enumerate(body.output.inputs[1 + state_count :][: len(rows)]):
        stack = body_builder.add_op(DATA, f"rows_{index}", index=2 + state_count + index)
        if is_preallocated:
            results.append(body_builder.add_op("TensorArrayWrite", f"collect_{index}", stack, iteration, row_port))
        else:
            results.append(body_builder.add_op("TensorArrayAppend", f"collect_{index}", stack, row_port))

    cond_builder = NodeBuilder(editor, loop)
    condition = cond_builder.add_op(DATA, "going", index=1)
    if loop.inputs[0]:
        limit = cond_builder.add_op(DATA, "limit", index=len(loop.inputs) + len(rows))
        is_below_limit = cond_builder.add_op("Less", "has_trips", cond_builder.add_op(DATA, "trip", index=0), limit)
        condition = cond_builder.add_op("And", "goes_on", is_below_limit, condition)

    reason = f"{loop.name} becomes a While that carries the iteration number and the condition"
    if rows and is_preallocated:
        reason += ", and writes each iteration's results into a preallocated tensor"
    elif rows:
        reason += ", and appends each iteration's results"
    with editor.rewrite("ForPass", f"{reason}.") as rewrite:
        builder = NodeBuilder(editor, loop, rewrite)
        initial_condition = builder.add_op(
            "Reshape", "first", loop.inputs[1] or np.array(True), np.array(condition_shape, INT64)
        )
        declared_shapes = (body.get_desc(port).origin_shape for port in body.output.inputs[1 + state_count :] if port)
        stacks = []
        for row, declared_shape in zip(rows, declared_shapes, strict=False):
            row_shape = _merge_shapes(row.origin_shape, declared_shape)
            stacks.append(
                np.zeros(
                    (trip_count or 0, *row_shape) if is_preallocated else get_empty_stack_shape(row_shape), row.dtype
                )
            )
        carried = (np.zeros(iteration_shape, INT64), initial_condition, *loop.inputs[2 : 2 + state_count], *stacks)
        while_node = builder.add_node(
            WHILE,
            "while",
            (*carried, *loop.inputs[2 + state_count :], loop.inputs[0]),
            outputs=(UNKNOWN_TENSOR,) * len(carried),
            attrs={"carried": len(carried)},
            subgraphs={
                COND: cond_builder.build_graph(COND, [condition]),
                BODY: body_builder.build_graph(BODY, results),
            },
        )
        replacements = {loop.get_port(output): while_node.get_port(output + 2) for output in range(len(loop.outputs))}
        rewrite.replace([loop], replacements, replacement_id=while_node.id)
    return builder.nodes
