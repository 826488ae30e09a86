"""The semantics of ONNX If, Loop and Scan, for evaluating a model that has not been compiled."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.ir.graph import IF, LOOP, SCAN, Graph, Node
from engine.ir.tensor import BOOL, INT64, UNKNOWN_RANK, Array, Shape
from engine.limits import check_iteration_count

RunBody = Callable[[Graph, Sequence[Array | None]], list[Array]]
THEN, ELSE, BODY = "then_branch", "else_branch", "body"


def find_body_mismatch(node: Node) -> str | None:
    """Describe the mismatch between `node` and its subgraphs, or return None if they are valid."""
    if set(node.subgraphs) != ({THEN, ELSE} if node.op == IF else {BODY}):
        return f"{node.op} without its bodies"
    return None if _bodies_match_node(node) else f"{node.op} with bodies that do not fit it"


def _bodies_match_node(node: Node) -> bool:
    result_count = min(len(body.output.inputs) for body in node.subgraphs.values())
    required_inputs = node.inputs
    if node.op == LOOP:
        result_count -= 1  # the first result is the condition
        required_inputs = node.inputs[2:]  # the trip count and the condition are optional
    explicit_count = node.attrs.get("own_inputs", 1)
    input_indices = {data.attrs["index"] for body in node.subgraphs.values() for data in body.inputs}
    if result_count < len(node.outputs) or max(input_indices, default=0) >= len(node.inputs):
        return False
    if not all(required_inputs):
        return False
    if node.op != IF and not input_indices.issuperset(range(explicit_count)):
        return False
    if node.op == SCAN and not 0 < node.attrs.get("num_scan_inputs", 0) <= explicit_count:
        return False
    return result_count >= count_carried_values(node)


def count_carried_values(node: Node) -> int:
    """Return the number of loop-carried values of a Loop or Scan."""
    return 0 if node.op == IF else int(node.attrs["own_inputs"] - node.attrs.get("num_scan_inputs", 2))


def get_scan_attribute(node: Node, name: str, count: int) -> Sequence[int]:
    """Return the Scan attribute `name`, which has `count` values that default to 0."""
    return node.attrs.get(name) or (0,) * count


def get_counter_shapes(body: Graph) -> list[Shape]:
    """Return the shapes of a Loop's iteration number and condition: scalars, unless `body` declares vectors."""
    shapes = (data.outputs[0].origin_shape for data in body.inputs[:2])
    return [(1,) if len(shape) == 1 and shape != UNKNOWN_RANK else () for shape in shapes]


def _run_if(node: Node, inputs: Sequence[Any], run_body: RunBody) -> list[Array]:
    return run_body(node.subgraphs[THEN if inputs[0].item() else ELSE], inputs)


def _run_loop(node: Node, inputs: Sequence[Any], run_body: RunBody) -> list[Array]:
    body, state_count = node.subgraphs[BODY], count_carried_values(node)
    iteration_shape, condition_shape = get_counter_shapes(body)
    condition = inputs[1] is None or inputs[1].item()
    carried = inputs[2 : 2 + state_count]
    rows = []
    iterations = itertools.count() if inputs[0] is None else range(inputs[0].item())
    for iteration in iterations:
        if not condition:
            break
        check_iteration_count(iteration + 1, node.name)
        counters = np.full(iteration_shape, iteration, INT64), np.ones(condition_shape, BOOL)
        condition, *results = run_body(body, [*counters, *carried, *inputs[2 + state_count :]])
        carried = results[:state_count]
        rows.append(results[state_count:])
    return [*carried, *_stack_scan_outputs(body, rows, 1 + state_count)]


def _run_scan(node: Node, inputs: Sequence[Any], run_body: RunBody) -> list[Array]:
    body = node.subgraphs[BODY]
    state_count = count_carried_values(node)
    explicit_count = node.attrs["own_inputs"]
    scan_inputs = inputs[state_count:explicit_count]
    axes = get_scan_attribute(node, "scan_input_axes", explicit_count - state_count)
    directions = get_scan_attribute(node, "scan_input_directions", explicit_count - state_count)
    sequences = []
    for x, axis, is_reversed in zip(scan_inputs, axes, directions, strict=True):
        sequence = np.moveaxis(x, axis, 0)
        sequences.append(sequence[::-1] if is_reversed else sequence)

    carried = inputs[:state_count]
    rows = []
    for elements in zip(*sequences, strict=False):
        results = run_body(body, [*carried, *map(np.asarray, elements), *inputs[explicit_count:]])
        carried = results[:state_count]
        rows.append(results[state_count:])

    stacks = _stack_scan_outputs(body, rows, state_count)
    axes = get_scan_attribute(node, "scan_output_axes", len(stacks))
    directions = get_scan_attribute(node, "scan_output_directions", len(stacks))
    outputs = list(carried)
    for y, axis, is_reversed in zip(stacks, axes, directions, strict=True):
        outputs.append(np.moveaxis(y[::-1] if is_reversed else y, 0, axis))
    return outputs


def _stack_scan_outputs(body: Graph, rows: list[list[Array]], first_index: int) -> list[Array]:
    """Stack the scan outputs, which start at result `first_index` of `body`.

    Without iterations, use the declared shapes.
    """
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    descs = [body.get_desc(port) for port in body.output.inputs[first_index:] if port]
    return [
        np.zeros(get_empty_stack_shape(desc.origin_shape), desc.dtype if desc.dtype.itemsize else BOOL)
        for desc in descs
    ]


def get_empty_stack_shape(row_shape: Shape) -> Shape:
    """Return the shape of a stack of zero rows of `row_shape`, with 0 for each unknown size."""
    return (0,) if row_shape == UNKNOWN_RANK else (0, *(max(size, 0) for size in row_shape))


CONTROL_FLOW: dict[str, Callable[[Node, Sequence[Any], RunBody], list[Array]]] = {
    IF: _run_if,
    LOOP: _run_loop,
    SCAN: _run_scan,
}
