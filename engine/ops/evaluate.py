"""Evaluate nodes and graphs with the ops' shape rules and kernels. Errors name the node."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from engine.errors import DeviceError, ModelError
from engine.ir.graph import DATA, NET_OUTPUT, Graph, Node, Port
from engine.ir.tensor import INT64, UNKNOWN, UNKNOWN_RANK, Array, TensorDesc, format_shape, get_dtype_name, is_static
from engine.ir.weight import Weight
from engine.limits import require_memory
from engine.ops.control import CONTROL_FLOW
from engine.ops.device import PRECOMPILED, compiler_op
from engine.ops.numerics import convert_dtype, widen_float
from engine.ops.registry import OPS
from engine.ops.shapes import infer_same_shape

ValueOverride = Callable[[Port, Array], Array]  # maps a result to the value that its consumers receive
# Maps a node, its inputs and its results to replacement results. It is also called for the nodes of subgraphs.
NodeInterceptor = Callable[[Node, Sequence[Array | None], list[Array]], list[Array]]
# The exceptions that numpy and the shape rules raise for invalid operands.
_OPERAND_ERRORS = (ValueError, IndexError, TypeError, ZeroDivisionError, OverflowError, KeyError)


class OperandError(ModelError):
    """The shapes or constant values of a node's inputs are invalid for its op, so executing it must fail."""


def infer_outputs(
    node: Node, inputs: Sequence[TensorDesc | None], get_value: Callable[[int], Array | None]
) -> tuple[TensorDesc, ...]:
    """Return the output descriptors of `node` in origin form. `get_value` returns an input's value, or None."""
    definition = OPS[node.op]
    attrs = {**definition.defaults, **node.attrs}
    arguments: list[object] = [desc.origin_shape if desc else None for desc in inputs]
    can_infer_shape = UNKNOWN_RANK not in arguments
    if not can_infer_shape and not definition.reads_data:
        return (TensorDesc.from_origin(INT64, (UNKNOWN,) if node.op == "Shape" else ()),)
    for slot in definition.by_value:
        if slot < len(inputs) and inputs[slot]:
            arguments[slot] = get_value(slot)
            can_infer_shape &= arguments[slot] is not None or definition.accepts_unknown_values
    try:
        if definition.describe:
            return definition.describe(node, inputs, get_value)
        dtypes = [desc.origin_dtype if desc else None for desc in inputs]
        dtype = definition.dtype(*dtypes, **attrs) if definition.dtype else dtypes[definition.typed]
        shapes = definition.shape(*arguments, **attrs) if can_infer_shape else [UNKNOWN_RANK] * len(node.outputs)
    except _OPERAND_ERRORS as error:
        input_shapes = ", ".join(format_shape(desc.origin_shape) for desc in inputs if desc)
        raise OperandError(f"{node.op} node {node.name} cannot take inputs {input_shapes}: {error}.") from error
    if dtype is None:
        raise ModelError(f"{node.op} node {node.name} lacks input {definition.typed}.")
    shapes = shapes if isinstance(shapes, list) else [shapes]
    if len(shapes) < len(node.outputs):
        raise ModelError(f"{node.op} node {node.name} has {len(node.outputs)} outputs; expected at most {len(shapes)}.")
    output_dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    return tuple(TensorDesc.from_origin(output_dtypes[i], shapes[i]) for i in range(len(node.outputs)))


def takes_raw_values(node: Node) -> bool:
    """Return whether `node` does no arithmetic, so that its operands need not be widened."""
    return OPS[node.op].kind in ("move", "view")


def call_kernel(node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Return the results of the kernel, not yet rounded to the output dtypes of `node`."""
    try:
        results = OPS[node.op].kernel(*inputs, **node.attrs)
    except _OPERAND_ERRORS as error:
        raise DeviceError(f"{node.op} node {node.name} failed: {error}.") from error
    if isinstance(results, list):
        return [np.asarray(result) for result in results[: len(node.outputs)]]
    return [np.asarray(results)]


def estimate_working_bytes(descs: Iterable[TensorDesc]) -> int:
    """Estimate the host memory that a kernel needs for the outputs `descs`: two float32 copies of each."""
    return sum(8 * math.prod(desc.origin_shape) for desc in descs if is_static(desc.origin_shape))


def evaluate_node(node: Node, inputs: Sequence[Array | None], outputs: Sequence[TensorDesc]) -> list[Array]:
    """Return the results of `node` as the source model defines them: IEEE arithmetic in origin dtypes."""
    require_memory(estimate_working_bytes(outputs), f"Computing {node.name}")
    operands = inputs
    if not takes_raw_values(node):
        operands = [None if x is None else widen_float(x) for x in inputs]
    with np.errstate(all="ignore"):
        return [
            convert_dtype(result, desc.dtype) for result, desc in zip(call_kernel(node, operands), outputs, strict=True)
        ]


def iter_graph_values(
    graph: Graph,
    graph_inputs: Sequence[Array | None],
    check_cancelled: Callable[[], None],
    override: ValueOverride | None = None,
    load: Callable[[Weight], Array] = Weight.load,
    intercept: NodeInterceptor | None = None,
) -> Iterator[tuple[Port, Array]]:
    """Evaluate `graph` without compiling it, and yield each port with its value. NetOutput's ports come last.

    `check_cancelled` is called before each subgraph runs, and may raise to end a loop.
    """
    live_ids = {graph.output.id}
    for node in reversed(list(graph)):
        if node.id in live_ids:
            live_ids.update(node.get_predecessors())
    nodes = [node for node in graph if node.id in live_ids and not node.weight]
    remaining_uses = Counter(port for node in nodes for port in node.inputs)
    values: dict[Port, Array] = {}

    def consume_value(port: Port) -> Array:
        weight = graph.nodes[port.node].weight
        remaining_uses[port] -= 1
        if weight:
            return load(weight)
        return values[port] if remaining_uses[port] else values.pop(port)

    def run_body(body: Graph, arguments: Sequence[Array | None]) -> list[Array]:
        check_cancelled()
        return evaluate_graph(body, arguments, check_cancelled, intercept=intercept)

    for node in nodes:
        inputs = [consume_value(port) if port else None for port in node.inputs]
        if node.op == DATA:
            value = graph_inputs[node.attrs["index"]]
            results = [] if value is None else [value]
        elif node.op == NET_OUTPUT:
            results = [x for x in inputs if x is not None]
        elif node.bodies:
            results = CONTROL_FLOW[node.op](node, inputs, run_body)[: len(node.outputs)]
        else:
            descs = [None if x is None else TensorDesc.from_origin(x.dtype, x.shape) for x in inputs]
            results = evaluate_node(node, inputs, infer_outputs(node, descs, inputs.__getitem__))
        if intercept:
            results = intercept(node, inputs, results)
        for output, result in enumerate(results):
            values[node.get_port(output)] = override(node.get_port(output), result) if override else result
            yield node.get_port(output), result


def evaluate_graph(
    graph: Graph,
    graph_inputs: Sequence[Array | None],
    check_cancelled: Callable[[], None],
    override: ValueOverride | None = None,
    intercept: NodeInterceptor | None = None,
) -> list[Array]:
    """Evaluate `graph` and return its outputs."""
    output = graph.output.id
    return [
        value
        for port, value in iter_graph_values(graph, graph_inputs, check_cancelled, override, intercept=intercept)
        if port.node == output
    ]


def _run_source(*inputs: Array, source: Graph, compiled: Graph) -> list[Array]:
    graph_inputs = [convert_dtype(x, data.outputs[0].dtype) for x, data in zip(inputs, source.inputs, strict=True)]
    return evaluate_graph(source, graph_inputs, lambda: None)


def _infer_precompiled_outputs(node: Node, inputs: Sequence[TensorDesc | None], _: object) -> tuple[TensorDesc, ...]:
    for actual, data in zip(inputs, node.attrs["compiled"].inputs, strict=True):
        expected = data.outputs[0]
        if actual and (actual.origin_dtype, actual.origin_shape) != (expected.origin_dtype, expected.origin_shape):
            dtype, shape = get_dtype_name(expected.origin_dtype), format_shape(expected.origin_shape)
            raise ValueError(f"it was compiled for {dtype} {shape}")
    results = node.attrs["compiled"].output.input_descs[: len(node.outputs)]
    return tuple(TensorDesc.from_origin(desc.origin_dtype, desc.origin_shape) for desc in results)


# A node that represents a saved compilation is evaluated through that compilation's source graph.
compiler_op(PRECOMPILED, "other", infer_same_shape, describe=_infer_precompiled_outputs, folds=False, formats="breaks")(
    _run_source
)
