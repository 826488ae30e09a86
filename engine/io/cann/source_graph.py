"""Converting the first stage of a graph dump to a source graph that the compiler accepts."""

from dataclasses import replace
from pathlib import Path

from engine.errors import ModelError, UnsupportedError
from engine.io.cann.discovery import KIND_LABELS, Part, find_parts
from engine.io.cann.ge_ops import OpCall, translate_call
from engine.io.cann.graph_dumps import DumpReader
from engine.io.cann.graphs import StageGraphBuilder
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, Port
from engine.ir.tensor import NCHW, ND, UNKNOWN_TENSOR, Array, TensorDesc
from engine.ops.registry import GE_PREFIX, OPS, UNSUPPORTED, get_ge_type


def read_source_graph(path: Path, part: Part | None = None) -> Graph:
    """Read the first dump of `part`, by default the first part at `path`, and translate its ops to ONNX's."""
    part = part or find_parts(path)[0]
    if part.kind != "dumps":
        raise ModelError(
            f"{path.name} holds CANN's {KIND_LABELS[part.kind]}, which cannot be compiled. "
            "`view` and `inspect` open it."
        )
    graph = StageGraphBuilder().build_graph(DumpReader().read(part.files[0]))
    if any(desc.is_blocked for node in graph for desc in node.outputs):
        raise ModelError(f"{part.files[0].name} has device formats already. Give a dump from before GE's compilation.")
    nodes = [_translate_node(graph, node) for node in graph]
    input_indices = {node.id: index for index, node in enumerate(graph.inputs)}
    nodes = [replace(node, attrs={"index": input_indices[node.id]}) if node.op == DATA else node for node in nodes]
    if not any(node.op == NET_OUTPUT for node in nodes):
        nodes.append(_create_output_node(nodes, node_id=max(graph.nodes, default=0) + 1))
    return Graph.from_nodes(graph.name, nodes)


def _create_output_node(nodes: list[Node], node_id: int) -> Node:
    """Return a NetOutput that reads the first output of each non-constant node without consumers."""
    producer_ids = {producer_id for node in nodes for producer_id in node.get_predecessors()}
    sinks = [node for node in nodes if node.id not in producer_ids and node.outputs and node.op != CONST]
    inputs = tuple(Port(node.id, 0) for node in sinks)
    return Node(node_id, "Node_Output", NET_OUTPUT, inputs, (), {"names": tuple(node.name for node in sinks)})


def _load_small_constant(graph: Graph, port: Port | None) -> Array | None:
    weight = graph.nodes[port.node].weight if port else None
    return weight.load() if weight and weight.is_small and not weight.missing_file else None


def _translate_node(graph: Graph, node: Node) -> Node:
    """Translate `node` to its ONNX op. Without a translation it keeps GE's type, and is marked unsupported."""
    outputs = tuple(TensorDesc.from_origin(desc.dtype, desc.storage_shape) for desc in node.outputs)
    bare_node = Node(
        node.id, node.name, node.op, node.inputs, outputs, scope=node.scope, control_inputs=node.control_inputs
    )
    if node.op == NET_OUTPUT:
        return replace(bare_node, attrs={"names": node.attrs["names"]}, outputs=())
    if node.op in (DATA, CONST):
        return replace(bare_node, attrs={"value": node.attrs["value"]} if "value" in node.attrs else {})
    # GE ignores data_format, and uses the tensors' formats.
    attrs = {key: value for key, value in node.attrs.items() if key != "data_format"}
    constants = [_load_small_constant(graph, port) for port in node.inputs]
    call = OpCall(get_ge_type(node), attrs, constants, outputs[0].dtype if outputs else None, len(outputs))
    try:
        if (
            "strides" in attrs
            and node.input_descs
            and (node.input_descs[0] or UNKNOWN_TENSOR).storage_format not in (NCHW, ND)
        ):
            raise UnsupportedError(call.op)
        translate_call(call)
        if any(call.transposed_inputs) or call.is_output_transposed:
            raise UnsupportedError(call.op)
    except UnsupportedError:
        return replace(bare_node, op=GE_PREFIX + get_ge_type(node), attrs={UNSUPPORTED: f"GE's {get_ge_type(node)}"})
    if call.op == "LeakyRelu" and not call.attrs["alpha"]:  # GE's Caffe parser represents Relu this way
        call.op = "Relu"
    parameter_names = OPS[call.op].signature.parameters.keys() | set(OPS[call.op].other_attrs or ())
    supported_attrs = {key: value for key, value in call.attrs.items() if key in parameter_names}
    return replace(
        bare_node,
        op=call.op,
        inputs=node.inputs[: call.input_count],
        outputs=(UNKNOWN_TENSOR,) * call.output_count,
        attrs=supported_attrs,
    )
