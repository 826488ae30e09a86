"""Reading ATC's `--singleop` JSON, a list of ops, and building a graph for each op."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import ModelError, format_list
from engine.io.cann.ge_ops import OpCall, get_translation, translate_call
from engine.io.cann.op_attributes import is_dtype_attribute, validate_attributes
from engine.io.text import decode_text
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, Port
from engine.ir.tensor import (
    DTYPE_CODES,
    FRACTAL_NZ,
    FRACTAL_Z,
    NC1HWC0,
    NCHW,
    ND,
    UNKNOWN_TENSOR,
    Array,
    DType,
    Shape,
    TensorDesc,
)
from engine.ir.weight import Weight
from engine.options.shapes import Range, convert_ranges_to_shape

FORMATS = (ND, NCHW, NC1HWC0, FRACTAL_Z, FRACTAL_NZ)
_ENTRY_KEYS = ("op", "name", "input_desc", "output_desc", "attr", "compile_flag")
_DTYPE_NAMES = {"float": "float32", "fp32": "float32", "fp16": "float16", "double": "float64", "bf16": "bfloat16"}


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    format: str
    ranges: tuple[Range, ...]  # of its origin shape
    constant: tuple[Any, ...] | None = None

    @property
    def shape(self) -> Shape:
        return convert_ranges_to_shape(self.ranges)

    @property
    def value(self) -> Array | None:
        return None if self.constant is None else np.array(self.constant, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class OpSpec:
    op: str
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...] = ()  # the expected outputs; if empty, one output is inferred
    attrs: tuple[tuple[str, Any], ...] = ()
    output_format: str = ""  # used if `outputs` is empty

    @property
    def runtime_inputs(self) -> dict[str, TensorSpec]:
        """The non-constant inputs, which each call provides, by name."""
        return {f"x{slot}": tensor for slot, tensor in enumerate(self.inputs) if tensor and tensor.constant is None}


def read_specs(path: Path) -> list[OpSpec]:
    try:
        entries = json.loads(decode_text(path.read_bytes(), path.name), object_pairs_hook=build_unique_dict)
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(f"{path.name} is not JSON: {error}.") from error
    if not isinstance(entries, list) or not entries:
        raise ModelError(f"{path.name} must hold a list of ops, each with op, input_desc and output_desc.")
    return [parse_spec(entry, f"Op {op_number} of {path.name}") for op_number, entry in enumerate(entries, start=1)]


def parse_spec(entry: Mapping[str, Any], location: str = "The op") -> OpSpec:
    """Parse one entry of the list. `location` names it in error messages."""
    try:
        inputs = tuple(map(_parse_tensor, entry["input_desc"]))
        if unknown_keys := [key for key in entry if key not in _ENTRY_KEYS]:
            raise ValueError(f"the key {unknown_keys[0]} is not one of {format_list(_ENTRY_KEYS)}")
        pairs = ((str(fields["name"]), _parse_attribute(fields)) for fields in entry.get("attr", ()))
        attrs = tuple(build_unique_dict(pairs).items())
        return OpSpec(
            str(entry["op"]), inputs, tuple(filter(None, map(_parse_tensor, entry.get("output_desc", ())))), attrs
        )
    except KeyError as error:
        raise ModelError(f"{location} lacks {error}.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ModelError(f"{location} is malformed: {error}.") from error


def parse_dtype_name(name: str) -> DType:
    numpy_name = name.strip().lower().removeprefix("dt_")
    if (numpy_name := _DTYPE_NAMES.get(numpy_name, numpy_name)) not in DTYPE_CODES:
        raise ValueError(f"the type {name} is not one of {format_list(list(DTYPE_CODES), 20)}")
    return np.dtype(numpy_name)


def build_unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, raising ValueError where a repeated key would discard a value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key} is given twice")
        result[key] = value
    return result


def freeze_attribute(name: str, value: Any) -> Any:
    """Convert lists to tuples, because an OpSpec is a cache key."""
    if isinstance(value, dict):
        raise ValueError(f"the value of {name} is an object")
    return tuple(freeze_attribute(name, element) for element in value) if isinstance(value, list) else value


def parse_constant(value: Any, dtype: DType) -> Array:
    """Convert JSON numbers to `dtype`. A float may be rounded, but no value may be truncated or overflow."""
    if (numbers := np.array(value)).dtype.kind not in "biuf":
        raise ValueError(f"the constant {value} does not consist of numbers")
    with np.errstate(over="ignore"):
        constant = np.array(value, dtype)
    is_changed = constant != numbers if dtype.kind in "biu" else np.isfinite(constant) != np.isfinite(numbers)
    if is_changed.any():
        raise ValueError(f"the constant {numbers[is_changed][0]} is not representable in {dtype}")
    return constant


def _parse_attribute(fields: Mapping[str, Any]) -> Any:
    value = freeze_attribute(fields["name"], fields["value"])
    return parse_dtype_name(value) if fields.get("type") == "data_type" and isinstance(value, str) else value


def _parse_tensor(fields: Mapping[str, Any]) -> TensorSpec | None:
    """Parse an entry of `input_desc` or `output_desc`. Return None for an omitted optional tensor."""
    storage_format = fields.get("format", ND).strip().upper()
    if storage_format == "RESERVED" or fields["type"].upper() == "UNDEFINED":
        return None
    for name in (storage_format, fields.get("origin_format", ND).upper()):
        if name not in FORMATS:
            raise ValueError(f"the format {name} is not one of {format_list(FORMATS)}")
    if storage_format not in (ND, NCHW) and "origin_shape" not in fields:
        raise ValueError(f"a tensor in {storage_format} needs its origin_shape")
    shape = fields["shape" if storage_format in (ND, NCHW) else "origin_shape"]
    if not all(type(size) is int and size >= -1 for size in shape):
        raise ValueError(f"{shape} is not a shape of sizes, or -1 for a size that varies")
    bounds = list(fields.get("shape_range") or [(0, -1)] * shape.count(-1))
    if len(bounds) == len(shape):
        bounds = [bound_pair for bound_pair, size in zip(bounds, shape, strict=True) if size == -1]
    if len(bounds) != shape.count(-1):
        raise ValueError(f"shape_range needs one [min, max] for each -1 in {shape}")
    if not all(type(bound) is int for bound_pair in bounds for bound in bound_pair):
        raise ValueError(f"shape_range is {bounds}; expected integers")
    dynamic_ranges = ((low, high) for low, high in bounds)
    ranges = tuple(next(dynamic_ranges) if size == -1 else (size, size) for size in shape)
    spec = TensorSpec(parse_dtype_name(fields["type"]), storage_format, ranges)
    if not fields.get("is_const"):
        return spec
    constant = parse_constant(fields["const_value"], spec.dtype).reshape(shape).ravel().tolist()
    return TensorSpec(spec.dtype, storage_format, ranges, tuple(constant))


def _resolve_attributes(spec: OpSpec) -> dict[str, Any]:
    """Return the validated attributes of `spec`, with dtype names converted to dtypes."""
    get_translation(spec.op)  # an unknown op is reported before its attributes
    attrs = dict(spec.attrs)
    for name, value in spec.attrs:
        if isinstance(value, str) and is_dtype_attribute(spec.op, name):
            try:
                attrs[name] = parse_dtype_name(value)
            except ValueError as error:
                raise ModelError(f"{spec.op} cannot take {name}: {error}.") from error
    formats = {
        "src_format": next((tensor.format for tensor in spec.inputs if tensor), ND),
        "dst_format": spec.outputs[0].format if spec.outputs else spec.output_format or ND,
    }
    validate_attributes(spec.op, attrs, [tensor.shape if tensor else None for tensor in spec.inputs], formats)
    return attrs


def build_op_graph(spec: OpSpec) -> Graph:
    tensors = list(spec.inputs)
    while tensors and not tensors[-1]:
        tensors.pop()
    values = [tensor.value if tensor else None for tensor in tensors]
    call = OpCall(
        spec.op,
        _resolve_attributes(spec),
        values,
        spec.outputs[0].dtype if spec.outputs else None,
        len(spec.outputs) or 1,
    )
    translate_call(call)
    nodes: list[Node] = []
    data_indices = itertools.count()

    def add_node(
        op: str, name: str, inputs: tuple[Port | None, ...], outputs: tuple[TensorDesc, ...], **attrs: Any
    ) -> Node:
        nodes.append(Node(len(nodes), name, op, inputs, outputs, attrs))
        return nodes[-1]

    def transpose_last_axes(port: Port, rank: int) -> Port:
        permutation = (*range(rank - 2), rank - 1, rank - 2)
        return add_node(
            "Transpose", f"{nodes[port.node].name}_transposed", (port,), (UNKNOWN_TENSOR,), perm=permutation
        ).get_port()

    def add_input(slot: int, tensor: TensorSpec) -> Port:
        descs = (TensorDesc.from_origin(tensor.dtype, tensor.shape),)
        value = values[slot]
        if value is None:
            port = add_node(DATA, f"x{slot}", (), descs, index=next(data_indices), formats=(tensor.format,)).get_port()
        else:
            port = add_node(CONST, f"x{slot}", (), descs, value=Weight.from_array(value)).get_port()
        if slot < len(call.transposed_inputs) and call.transposed_inputs[slot]:
            return transpose_last_axes(port, len(tensor.shape))
        return port

    inputs = tuple(
        add_input(slot, tensor) if tensor else None for slot, tensor in enumerate(tensors[: call.input_count])
    )
    op_node = Node(len(nodes), spec.op, call.op, inputs, (UNKNOWN_TENSOR,) * call.output_count, call.attrs)
    nodes.append(op_node)
    output_ports = [op_node.get_port(index) for index in range(call.output_count)]
    if call.is_output_transposed:
        output_ports = [transpose_last_axes(port, 2) for port in output_ports]
    formats = tuple(tensor.format for tensor in spec.outputs) or (spec.output_format or ND,) * len(output_ports)
    if len(formats) != len(output_ports):
        raise ModelError(f"{spec.op} has {len(output_ports)} outputs, but output_desc lists {len(formats)}.")
    add_node(
        NET_OUTPUT,
        "Node_Output",
        tuple(output_ports),
        (),
        names=tuple(f"y{index}" for index in range(len(output_ports))),
        formats=formats,
    )
    return Graph.from_nodes(spec.op, nodes)
