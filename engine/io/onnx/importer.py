"""Converting an ONNX model to a graph. An unknown op becomes an opaque node."""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import Message

from engine.errors import ModelError, OptionError, format_list
from engine.io.onnx.functions import PATH_KEY, attach_op_definition, inline_functions
from engine.io.onnx.model_file import OnnxFile, decode_string, get_numpy_dtype
from engine.io.onnx.scopes import complete_scopes, parse_scope
from engine.ir.graph import CALL, CASE, CONST, DATA, FUSED, LOOP, NET_OUTPUT, SCAN, WHILE, Graph, Node, Port
from engine.ir.marks import OPTIONAL_INPUTS
from engine.ir.tensor import FLOAT32, INT64, UNKNOWN, UNKNOWN_RANK, UNKNOWN_TENSOR, TensorDesc
from engine.ir.weight import Weight
from engine.limits import MAX_NODES
from engine.ops.onnx_reference import build_single_node_model
from engine.ops.registry import OPS, UNSUPPORTED, SourceNodeSpec

_STANDARD_DOMAINS = ("", "ai.onnx")
_NON_TENSOR_TYPES = ("sequence_type", "map_type", "optional_type")
# The compiler's own op names. An ONNX node with such a type is imported with its domain as a prefix.
_RESERVED_OPS = {
    DATA,
    CONST,
    NET_OUTPUT,
    FUSED,
    CASE,
    WHILE,
    CALL,
    *(op.name for op in OPS.values() if op.source == "compiler"),
}


class Origins(NamedTuple):
    """The ONNX model, the source node of each root node id, and the port of each root tensor name."""

    model: onnx.ModelProto
    nodes: dict[int, onnx.NodeProto]
    ports: dict[str, Port]


def import_onnx(file: OnnxFile, name: str, out_nodes: Sequence[str] = ()) -> Graph:
    return import_with_origins(file, name, out_nodes)[0]


def import_with_origins(file: OnnxFile, name: str, out_nodes: Sequence[str] = ()) -> tuple[Graph, Origins]:
    """Import `file` as a graph called `name`. `out_nodes`, if any, replace the model's outputs."""
    if len(file.proto.graph.node) > MAX_NODES:
        raise ModelError(f"{name} has {len(file.proto.graph.node):,} nodes, and the limit is {MAX_NODES:,}.")
    if file.proto.functions:
        file = replace(file, proto=inline_functions(file.proto))
    importer = _Importer(file, _resolve_out_nodes(file.proto.graph, out_nodes))
    return importer.import_graph(file.proto.graph, name), importer.origins


def _resolve_out_nodes(graph: onnx.GraphProto, out_nodes: Sequence[str]) -> dict[str, str]:
    """Map each of ATC's `out_nodes` to a tensor name. They must be all tensor names or all of the form node:index."""
    if not out_nodes:
        return {}
    tensors = {name: name for node in graph.node for name in node.output if name}
    ports = {f"{node.name}:{index}": name for node in graph.node for index, name in enumerate(node.output) if name}
    for name in out_nodes:
        if name not in tensors and name not in ports:
            suggestions = difflib.get_close_matches(name, [*ports, *tensors][:20_000], 1)
            hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
            raise OptionError(f"out_nodes names {name}, which is neither a tensor nor node:index in the model.{hint}")
    for tensor_names in (tensors, ports):
        if tensor_names.keys() >= set(out_nodes):
            return {name: tensor_names[name] for name in out_nodes}
    raise OptionError("out_nodes takes tensor names or node:index, but not both at once.")


def import_function_body(node: Node, inputs: Sequence[TensorDesc | None]) -> Graph:
    """Import ONNX's function definition of `node` for `inputs`. The `index` of each Data node is its input slot."""
    types = tuple((desc.origin_dtype, desc.origin_shape) if desc else None for desc in inputs)
    model = attach_op_definition(build_single_node_model(node.op, types, tuple(node.attrs.items())), node.name)
    body = import_onnx(OnnxFile(model), node.name)
    used_slots = (slot for slot, desc in enumerate(inputs) if desc)
    data_nodes = {
        data.id: replace(data, attrs={"index": slot}) for data, slot in zip(body.inputs, used_slots, strict=True)
    }
    return Graph.from_nodes(node.name, (data_nodes.get(body_node.id, body_node) for body_node in body))


class _Importer:
    def __init__(self, file: OnnxFile, selected_outputs: Mapping[str, str]) -> None:
        self._file = file
        self._selected_outputs = selected_outputs
        versions = (entry.version for entry in file.proto.opset_import if entry.domain in _STANDARD_DOMAINS)
        self._opset = next(versions, 1)
        self._node_ids = itertools.count()
        self._name_suffixes: dict[str, int] = {}
        self.origins = Origins(file.proto, {}, {})

    def import_graph(self, proto: onnx.GraphProto, name: str, owner_inputs: list[str] | None = None) -> Graph:
        """Import the root graph, or a body if `owner_inputs` lists the tensor names that its owner node reads.

        The outer tensors that a body captures are appended to `owner_inputs`.
        """
        is_root = owner_inputs is None
        value_infos = {info.name: info for info in (*proto.value_info, *proto.output)}
        constants: dict[str, Any] = {tensor.name: tensor for tensor in proto.initializer}
        constants |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        inputs = [info for info in proto.input if info.name not in constants]
        nodes = [
            self._create_data(info.name, index, _parse_desc(info), _get_dim_names(info), is_root)
            for index, info in enumerate(inputs)
        ]
        ports = {info.name: node.get_port() for info, node in zip(inputs, nodes, strict=True)}
        selected_outputs = self._selected_outputs if is_root else {}
        outputs = list(selected_outputs.items()) or [(decode_string(info.name), info.name) for info in proto.output]
        if is_root:
            outputs = list(dict.fromkeys(outputs))  # a model's outputs are keyed by name, and a body's by index
        used_tensors = {*(tensor for node in proto.node for tensor in node.input), *(tensor for _, tensor in outputs)}
        unlinked = [self._import_node(node, value_infos, used_tensors) for node in proto.node]
        for (node, _), source in zip(unlinked, proto.node, strict=True):
            for output_index, tensor in enumerate(source.output[: len(node.outputs)]):
                if tensor in ports or tensor in constants:
                    raise ModelError(f"Tensor {tensor} is written twice, the second time by {node.name}.")
                if tensor:
                    ports[tensor] = node.get_port(output_index)

        def resolve_port(tensor: str, consumer_label: str) -> Port:
            """Return the port of `tensor`. The node of a constant or of a captured tensor is created on first use."""
            if tensor in ports:
                return ports[tensor]
            if tensor in constants:
                producer = self._create_constant(tensor, self._convert_value(constants[tensor], is_initializer=is_root))
            elif owner_inputs is None:
                raise ModelError(f"{consumer_label} reads {tensor}, which nothing in the model produces.")
            else:
                first_capture_slot = max(len(inputs), 1)  # slot 0 of an If is its condition
                owner_inputs.extend([""] * (first_capture_slot - len(owner_inputs)))
                if tensor not in owner_inputs[first_capture_slot:]:
                    owner_inputs.append(tensor)
                slot = owner_inputs.index(tensor, first_capture_slot)
                producer = self._create_data(tensor, slot, UNKNOWN_TENSOR, (), is_root)
            nodes.append(producer)
            ports[tensor] = producer.get_port()
            return ports[tensor]

        for node, tensors in unlinked:
            input_ports = tuple(resolve_port(tensor, f"Node {node.name}") if tensor else None for tensor in tensors)
            nodes.append(node.with_inputs_and_scope(input_ports, node.scope))
        output_ports = tuple(resolve_port(tensor, "The model's output list") for _, tensor in outputs)
        attrs: dict[str, Any] = {"names": tuple(output_name for output_name, _ in outputs)}
        if is_root and not selected_outputs:
            non_tensors = [info for info in proto.output if info.type.WhichOneof("value") in _NON_TENSOR_TYPES]
            if non_tensors:
                names = format_list([decode_string(info.name) for info in non_tensors])
                attrs[UNSUPPORTED] = f"{names} as an output, which is not a tensor"
        marks = {}
        optional_inputs = [info for info in proto.input if info.name in constants]
        if is_root and optional_inputs:
            for info in optional_inputs:
                resolve_port(info.name, "The model's input list")  # creates the constant if no node reads it
            nodes_by_port = {node.get_port(): node for node in nodes}
            marks[OPTIONAL_INPUTS] = tuple(
                _create_optional_input(info, nodes_by_port[ports[info.name]]) for info in optional_inputs
            )
        output_name = self._reserve_name("Node_Output")
        nodes.append(Node(next(self._node_ids), output_name, NET_OUTPUT, output_ports, attrs=attrs, marks=marks))
        if is_root:
            self.origins.nodes.update((node.id, source) for (node, _), source in zip(unlinked, proto.node, strict=True))
            self.origins.ports.update(ports)
        return complete_scopes(Graph.from_nodes(name, nodes))

    def _import_node(
        self, proto: onnx.NodeProto, value_infos: Mapping[str, onnx.ValueInfoProto], used_tensors: set[str]
    ) -> tuple[Node, list[str]]:
        """Return the node for `proto`, with no inputs linked yet, and the names of its input tensors."""
        node_id = next(self._node_ids)
        is_standard = proto.domain in _STANDARD_DOMAINS and proto.op_type not in _RESERVED_OPS
        op = decode_string(proto.op_type) if is_standard else f"{proto.domain or 'ai.onnx'}::{proto.op_type}"
        metadata = {entry.key: decode_string(entry.value) for entry in proto.metadata_props}
        source_name = metadata.get(PATH_KEY) or decode_string(proto.name)
        name = self._reserve_name(source_name or f"{proto.op_type}_{node_id}")
        scope = parse_scope(source_name or decode_string(next(iter(proto.output), "")), metadata)
        input_names = _strip_trailing_empty(list(proto.input))
        output_names = _strip_trailing_empty(list(proto.output))
        attrs: dict[str, Any] = {}
        subgraphs = {}
        for attribute in proto.attribute:
            key = decode_string(attribute.name)
            if attribute.type == onnx.AttributeProto.GRAPH:
                subgraphs[key] = self.import_graph(attribute.g, key, input_names)
            else:
                attrs[key] = self._convert_value(onnx.helper.get_attribute_value(attribute))
        if op == LOOP:
            input_names += [""] * (2 - len(input_names))
        if op in (LOOP, SCAN):
            # The inputs after these are captured tensors. A Loop always has slots for its trip count and condition.
            attrs["own_inputs"] = max(len(proto.input), 2) if op == LOOP else len(proto.input)
        if op == SCAN and self._opset < 9:
            op = "Scan of opset 8"
        if op == "Constant" and (weight := _find_constant_value(attrs)):
            return replace(self._create_constant("", weight), id=node_id, name=name, scope=scope), []
        if op in ("Dropout", "MaxPool") and used_tensors.isdisjoint(filter(None, output_names[1:])) and not subgraphs:
            output_names = output_names[:1]
        if op in OPS:
            OPS[op].normalize_node(
                SourceNodeSpec(self._opset, input_names, len(output_names), attrs, node_id), get_numpy_dtype
            )
        elif not subgraphs:
            output_dims = tuple(
                _get_dim_names(value_infos[tensor]) if tensor in value_infos else () for tensor in output_names
            )
            if any(map(any, output_dims)):
                attrs["output_dims"] = output_dims
        outputs = tuple(
            _parse_desc(value_infos[tensor]) if tensor in value_infos else UNKNOWN_TENSOR for tensor in output_names
        )
        return Node(node_id, name, op, (), outputs, attrs, scope, subgraphs=subgraphs), input_names

    def _convert_value(self, value: Any, *, is_initializer: bool = False) -> Any:
        if isinstance(value, list):
            return tuple(map(self._convert_value, value))
        if isinstance(value, onnx.TensorProto):
            return self._file.create_weight(value, is_initializer=is_initializer)
        if isinstance(value, onnx.SparseTensorProto):
            return self._file.create_dense_weight(value)
        if isinstance(value, bytes):
            return decode_string(value)
        return str(value) if isinstance(value, Message) else value

    def _create_data(self, name: str, index: int, desc: TensorDesc, dims: tuple[str, ...], is_root: bool) -> Node:
        attrs: dict[str, Any] = {"index": index}
        if any(dims):
            attrs["dims"] = dims
        unique_name = self._reserve_name(decode_string(name))
        if is_root and unique_name != decode_string(name):
            raise ModelError(f"The model has two inputs named {name}.")
        return Node(next(self._node_ids), unique_name, DATA, (), (desc,), attrs)

    def _create_constant(self, name: str, weight: Weight) -> Node:
        outputs = (TensorDesc.from_origin(weight.dtype, weight.shape),)
        unique_name = self._reserve_name(decode_string(name)) if name else ""
        return Node(next(self._node_ids), unique_name, CONST, (), outputs, {"value": weight})

    def _reserve_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if another node has it already."""
        candidate = name
        while candidate in self._name_suffixes:
            self._name_suffixes[name] += 1
            candidate = f"{name}_{self._name_suffixes[name]}"
        self._name_suffixes[candidate] = 0
        return candidate


def _create_optional_input(info: onnx.ValueInfoProto, constant: Node) -> Node:
    """Return the Data node that replaces `constant`, the initializer of input `info`, if a caller provides it."""
    dims = _get_dim_names(info)
    attrs: dict[str, Any] = {"default": constant.weight}
    if any(dims):
        attrs["dims"] = dims
    desc = TensorDesc.from_origin(constant.outputs[0].dtype, _parse_desc(info).origin_shape)
    return Node(constant.id, decode_string(info.name), DATA, (), (desc,), attrs)


def _strip_trailing_empty(tensors: list[str]) -> list[str]:
    while tensors and not tensors[-1]:
        tensors.pop()
    return tensors


def _find_constant_value(attrs: Mapping[str, Any]) -> Weight | None:
    for key, value in attrs.items():
        if key in ("value", "sparse_value") and isinstance(value, Weight):
            return value
        if key.startswith(("value_float", "value_int")):
            return Weight.from_array(np.array(value, FLOAT32 if key.startswith("value_float") else INT64))
    return None


def _parse_desc(info: onnx.ValueInfoProto) -> TensorDesc:
    return _decode_tensor_type(info.type.tensor_type.SerializeToString())


@lru_cache(maxsize=4096)
def _decode_tensor_type(encoded: bytes) -> TensorDesc:
    """Decode a serialized tensor type. Cached, because a model has few types and field access is slow."""
    tensor = onnx.TypeProto.Tensor.FromString(encoded)
    sizes = (dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else UNKNOWN for dim in tensor.shape.dim)
    return TensorDesc.from_origin(
        get_numpy_dtype(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else UNKNOWN_RANK
    )


def _get_dim_names(info: onnx.ValueInfoProto) -> tuple[str, ...]:
    return tuple(decode_string(dim.dim_param) for dim in info.type.tensor_type.shape.dim)
