"""Seeded inputs that a model is likely to accept."""

from collections import defaultdict
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from engine.analysis.execution.preprocessing import generate_images
from engine.compiler.passes.prepare.input_shapes import resolve_shapes
from engine.emulator.input_validation import check_shapes, get_gear_shapes, get_user_inputs, load_default_values
from engine.errors import InputError, format_list
from engine.ir.graph import Graph, Node, NodeId
from engine.ir.tensor import BOOL, Array, Shape, count_elements, is_float, is_static
from engine.limits import require_memory
from engine.ops.registry import get_attr, get_op_kind

_DEFAULT_INTEGER_LIMIT = 10


def generate_inputs(graph: Graph, shapes: Mapping[str, Shape] | None = None, seed: int = 0) -> dict[str, Array]:
    """Return inputs for the prepared `graph`. Shapes not in `shapes` are the largest gear's, or assumed in range."""
    inputs = {node.name: node for node in get_user_inputs(graph)}
    if unknown_names := [name for name in shapes or () if name not in inputs]:
        raise InputError(f"The model has no input {unknown_names[0]}. Its inputs are {format_list(list(inputs), 12)}.")
    input_shapes = {name: shape for name, (shape, _) in resolve_shapes(inputs, shapes or {}).items()}
    if matching_gears := [gear for gear in get_gear_shapes(graph) if (shapes or {}).items() <= gear.items()]:
        input_shapes = max(matching_gears, key=lambda gear: sum(map(count_elements, gear.values())))
    check_shapes(input_shapes, graph)
    require_memory(12 * sum(map(count_elements, input_shapes.values())), "Making inputs of these sizes")
    rng = np.random.default_rng(seed)
    limits = _find_index_limits(graph)
    defaults = {name: value for name, value in load_default_values(graph).items() if value.shape == input_shapes[name]}
    seeded = {
        name: np.asarray(_generate_values(node, input_shapes[name], limits.get(node.id), rng), node.outputs[0].dtype)
        for name, node in inputs.items()
    }
    return seeded | defaults | generate_images(graph, input_shapes, rng)


def _generate_values(node: Node, shape: Shape, limit: int | None, rng: np.random.Generator) -> Array:
    name, dtype = node.name.lower(), node.outputs[0].dtype
    if "mask" in name:
        return np.ones(shape)
    if is_float(dtype):
        return rng.standard_normal(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or shape[-1] or 1), shape).copy()
    if dtype == BOOL:
        return rng.integers(0, 2, shape)
    upper_bound = min(limit or _DEFAULT_INTEGER_LIMIT, max(ml_dtypes.iinfo(dtype).max, 2))
    return rng.integers(0 if limit else 1, upper_bound, shape)


def _find_index_limits(graph: Graph) -> dict[NodeId, int]:
    """Map each node whose values index a table, such as token ids, to the size of the smallest such table."""
    limits: defaultdict[NodeId, list[int]] = defaultdict(list)
    for node in reversed(list(graph)):
        if node.op in ("Gather", "GatherElements") and is_static(
            table := graph.get_desc(node.get_input(0)).origin_shape
        ):
            limits[node.get_input(1).node].append(table[get_attr(node, "axis")])
        for body in node.bodies.values():
            body_limits = _find_index_limits(body)
            for data in (data for data in body.inputs if data.id in body_limits):
                limits[node.get_input(data.attrs["index"]).node].append(body_limits[data.id])
        if node.id in limits and (node.op == "Cast" or get_op_kind(node) in ("view", "move")):
            limits[node.get_input(0).node] += limits[node.id]
    return {node_id: min(sizes) for node_id, sizes in limits.items()}
