"""Checking the tensors that a caller gives against the model's inputs."""

from collections.abc import Container, Mapping
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from engine.compiler.passes.prepare.optional_inputs import get_constant_inputs
from engine.errors import InputError, format_list
from engine.ir.graph import CASE, Graph, Node
from engine.ir.tensor import (
    FLOAT64,
    INT64,
    Array,
    DType,
    Shape,
    TensorDesc,
    format_shape,
    get_dtype_name,
    is_float,
    is_number,
)
from engine.ops.aipp import AIPP
from engine.options.shapes import format_input_shapes, format_size_range
from engine.target.storage_formats import unpack


@runtime_checkable
class _TypedValue(Protocol):
    """An array or scalar of any library that declares its dtype, unlike Python numbers and lists."""

    @property
    def dtype(self) -> object: ...


def get_user_inputs(graph: Graph) -> list[Node]:
    """Return the inputs of `graph`, without the gear selector."""
    return [node for node in graph.inputs if "gears" not in node.attrs]


def get_gear_bodies(graph: Graph) -> list[Graph]:
    return [body for node in graph if node.op == CASE for body in node.subgraphs.values()]


def get_gear_shapes(graph: Graph) -> list[dict[str, Shape]]:
    names = [node.name for node in get_user_inputs(graph)]
    return [
        dict(zip(names, (data.outputs[0].origin_shape for data in body.inputs), strict=True))
        for body in get_gear_bodies(graph)
    ]


def find_gear_index(graph: Graph, shapes: Mapping[str, Shape]) -> int | None:
    """Return the index of the gear for the validated input `shapes`, or None if `graph` has no gears."""
    gears = get_gear_shapes(graph)
    return gears.index(dict(shapes)) if gears else None


def select_gear_graph(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Return the body of the gear for `shapes`, or `graph` itself if it has no gears."""
    return graph if (gear_index := find_gear_index(graph, shapes)) is None else get_gear_bodies(graph)[gear_index]


def load_default_values(graph: Graph, fed_names: Container[str] = ()) -> dict[str, Array]:
    """Return the default value of each optional input of `graph` that is not in `fed_names`."""
    optional_inputs = (node for node in graph.inputs if "default" in node.attrs and node.name not in fed_names)
    return {node.name: node.attrs["default"].load() for node in optional_inputs}


def validate_feeds(feeds: Mapping[str, ArrayLike], graph: Graph) -> dict[str, Array]:
    """Validate `feeds`, and return them in the order and the origin dtypes of the inputs of `graph`."""
    inputs = {node.name: node for node in get_user_inputs(graph)}
    feeds = {**load_default_values(graph, feeds), **feeds}
    missing = [name for name in inputs if name not in feeds]
    extra = [name for name in feeds if name not in inputs]
    if extra and extra[0] in get_constant_inputs(graph):
        shapes = format_input_shapes({extra[0]: np.shape(feeds[extra[0]])})
        raise InputError(
            f"Input {extra[0]} was compiled as a constant with its default value. "
            f'To feed it here, compile with input_shape="{shapes}".'
        )
    if missing or extra:
        problems = [
            f"{format_list(names)} {problem}" for names, problem in ((missing, "missing"), (extra, "unknown")) if names
        ]
        raise InputError(f"The model's inputs are {format_list(list(inputs), 12) or 'none'}: {'; '.join(problems)}.")
    arrays = {name: convert_to_origin_layout(np.asarray(feeds[name]), node.outputs[0]) for name, node in inputs.items()}
    check_shapes({name: value.shape for name, value in arrays.items()}, graph)
    converted = {}
    for name, node in inputs.items():
        is_typed = isinstance(feeds[name], _TypedValue)
        converted[name] = _convert_input(name, arrays[name], node.outputs[0].origin_dtype, is_typed)
    return converted


def convert_to_origin_layout(value: Array, desc: TensorDesc) -> Array:
    """Unpack `value` if it has the storage shape of the blocked `desc`. Both layouts are accepted."""
    return unpack(value, desc) if desc.is_blocked and value.shape == desc.storage_shape else value


def check_shapes(shapes: Mapping[str, Shape], graph: Graph) -> None:
    if gears := get_gear_shapes(graph):
        if shapes not in gears:
            known = format_list([f'"{format_input_shapes(gear)}"' for gear in gears], len(gears))
            raise InputError(
                f'"{format_input_shapes(shapes)}" is not one of the gears, and nothing is padded. They are {known}.'
            )
        return
    for node in graph.inputs:
        shape, compiled = shapes[node.name], node.outputs[0].origin_shape
        ranges = node.attrs.get("shape_range", [(size, size) for size in compiled])
        pairs = zip(shape, ranges, strict=False)
        if len(shape) == len(ranges) and all(low <= size and (size <= high or high < 0) for size, (low, high) in pairs):
            continue
        actual, allowed = f"Input {node.name} is {format_shape(shape)}", f"[{','.join(map(format_size_range, ranges))}]"
        if "shape_range" in node.attrs:
            raise InputError(f"{actual}, which is outside the range that the model was compiled for, {allowed}.")
        hint = f'If it takes that size, compile with input_shape="{format_input_shapes(shapes)}".'
        if any(consumer.op == AIPP and node.get_port() in consumer.inputs for consumer in graph):
            hint = "AIPP takes an image's bytes, in the format and size that insert_op_conf gives."
        raise InputError(f"{actual}, but the model was compiled for {allowed}. {hint}")


def _convert_input(name: str, value: Array, dtype: DType, is_typed: bool) -> Array:
    """Floats may be rounded, and integers may change their width. Python's own numbers have no type."""
    if value.dtype == dtype:
        return value
    if not is_number(value.dtype) or (is_typed and is_float(value.dtype) != is_float(dtype)):
        raise InputError(f"Input {name} is {get_dtype_name(value.dtype)}, but the model takes {get_dtype_name(dtype)}.")
    with np.errstate(all="ignore"):
        wide = value.astype(FLOAT64 if is_float(value.dtype) else INT64) if value.dtype.isbuiltin != 1 else value
        converted = wide.astype(dtype)
        if is_float(dtype):
            fits = np.array_equal(np.isfinite(converted), np.isfinite(wide))
        else:
            fits = np.array_equal(converted if dtype.isbuiltin == 1 else converted.astype(INT64), wide)
    if fits:
        return converted
    raise InputError(
        f"Input {name} holds {get_dtype_name(value.dtype)} values that do not fit the model's {get_dtype_name(dtype)}."
    )
