"""The last steps in building a random graph: integer arithmetic, bodies that never execute, and repeated outputs."""

import contextlib

import numpy as np
from onnx import helper

from tests.support.graph_motifs import require_margin
from tests.support.models import build_value_info
from tests.support.random_graphs import InvalidNodeError

INTEGER_DTYPES = (np.int64, np.int64, np.int64, np.int32, np.int32, np.int8, np.uint8)


def create_integers(g, dtype, shape):
    """Return small values mixed with values from the whole range of `dtype`, which a float cannot hold exactly."""
    limits = np.iinfo(dtype)
    large = g.rng.integers(limits.min, limits.max, shape, dtype)
    # Without the minimum, Div and Mod cannot overflow, which traps in onnxruntime.
    large = np.maximum(large, dtype(limits.min + 1))
    return np.where(g.rng.random(shape) < 0.5, large, g.rng.integers(0, 9, shape, dtype))


def add_integer_source(g):
    x, choice = g.choose_tensor(), g.choose("input", "input", "input", "shape", "shape", "indices")
    if choice == "input":
        return g.add_input(create_integers(g, g.choose(*INTEGER_DTYPES), g.choose((5,), (3, 4), (2, 3, 17))))
    if choice == "shape":
        return g.add_op("Concat", g.add_op("Shape", x), create_integers(g, np.int64, (3,)), axis=0)
    axis = g.choose_axis(x)
    if not g.values[x].size:
        raise InvalidNodeError
    require_margin(g, np.diff(np.sort(g.values[x], axis), axis=axis))
    return g.add_op(g.choose("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.draw_integers(0, 1))


def add_integer_op(g, x):
    shape, dtype = g.get_shape(x), g.values[x].dtype.type
    other = create_integers(g, dtype, g.choose((), shape[-1:], shape))
    axis = g.choose_axis(x)
    return g.choose(
        lambda: g.add_op(g.choose("Add", "Sub", "Mul"), x, other),
        lambda: g.add_op(g.choose("Add", "Sub", "Mul"), x, x),
        lambda: g.add_op(g.choose("Div", "Mod"), x, np.asarray(g.choose(2, 3, 7), dtype)),
        lambda: g.add_op(g.choose("Neg", "Abs", "Identity", "Transpose"), x),
        lambda: g.add_op("Where", g.add_op(g.choose("Less", "Equal"), x, other), x, other),
        lambda: g.add_op("Cast", x, to=g.choose(6, 7, 7)),
        lambda: g.add_op("Gather", x, np.array(g.draw_integers(0, max(shape[axis] - 1, 0), 2)), axis=axis),
        lambda: g.add_op("Slice", x, starts=[g.draw_integers(-3, 1)], ends=[2**63 - 1], axes=[axis]),
        lambda: g.add_op("Concat", x, x, axis=axis),
    )()


def add_integer_chain(g):
    g.allows_large_integers = True
    x = add_integer_source(g)
    for _ in range(g.draw_integers(1, 5)):
        with contextlib.suppress(InvalidNodeError):
            x = add_integer_op(g, x)


def create_invalid_nodes(g, x, result, value):
    """Return nodes from `x` to `result` that pass ONNX's shape inference, but fail if `x` is like `value`."""
    if g.draw_bool(0.5):
        return [helper.make_node("Reshape", [x, g.add_constant([value.size + 1])], [result], result)]
    return [
        helper.make_node("Shape", [x], [f"{result}_shape"]),
        helper.make_node("Gather", [f"{result}_shape", g.add_constant([value.ndim])], [f"{result}_size"]),
        helper.make_node("Expand", [x, f"{result}_size"], [result], result),
    ]


def add_untaken_body(g):
    """Add an If or Loop that returns its operand, because an input keeps its invalid body from executing."""
    if g.opset < 11:
        raise InvalidNodeError
    x, y = g.choose_tensor(), f"guarded{len(g.values)}"
    value, invalid = g.values[x], f"{y}_invalid"
    result = build_value_info(invalid, value, None)
    if g.draw_bool(0.6):
        identity = helper.make_node("Identity", [x], [f"{y}_valid"])
        valid_body = helper.make_graph([identity], "valid", [], [build_value_info(f"{y}_valid", value, None)])
        invalid_body = helper.make_graph(create_invalid_nodes(g, x, invalid, value), "invalid", [], [result])
        condition = g.draw_bool(0.5)
        then_branch, else_branch = (valid_body, invalid_body) if condition else (invalid_body, valid_body)
        node = helper.make_node(
            "If", [g.add_input(np.array(condition))], [y], y, then_branch=then_branch, else_branch=else_branch
        )
    else:
        counters = [build_value_info(f"{y}_index", np.array(0)), build_value_info(f"{y}_condition", np.array(True))]
        inputs = [*counters, build_value_info(f"{y}_carried", value, None)]
        nodes = create_invalid_nodes(g, g.choose(x, f"{y}_carried"), invalid, value)
        body = helper.make_graph(nodes, "invalid", inputs, [counters[1], result])
        node = helper.make_node("Loop", [g.add_input(np.array(0)), "", x], [y], y, body=body)
    g.nodes.append(node)
    g.values[y] = value
    if g.draw_bool(0.5):
        g.add_op(g.choose("Add", "Max"), y, g.choose_same_shape(y))


def extend_graph(g):
    for add_nodes, probability in ((add_untaken_body, 0.3), (add_integer_chain, 0.4)):
        if g.draw_bool(probability):
            with contextlib.suppress(InvalidNodeError):
                add_nodes(g)


def repeat_outputs(g, model):
    for _ in range(g.choose(0, 0, 0, 1, 2)):
        outputs = model.graph.output
        outputs.insert(g.draw_integers(0, len(outputs)), g.choose(*outputs))
