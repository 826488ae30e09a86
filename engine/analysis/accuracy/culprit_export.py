"""Export a run's culprit node as a standalone ONNX model, with the inputs that it had in the source model."""

import io
from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper

from engine.analysis.execution.preprocessing import compute_source_feeds
from engine.analysis.verdict import Run
from engine.errors import OptionError
from engine.io.model_source import open_source
from engine.io.onnx.importer import import_with_origins
from engine.io.tensors.files import pack_npz
from engine.ir.graph import DATA, Graph
from engine.ir.tensor import Array
from engine.ops.evaluate import iter_graph_values


def export_culprit(run: Run) -> dict[str, bytes]:
    """Return the contents by file name. The model includes the nodes that were fused into the culprit."""
    compilation, culprit = run.compilation, run.accuracy.culprit
    if not culprit:
        raise OptionError("The run has no culprit node to export.")
    if isinstance(compilation.source, Graph) or compilation.options.precompiled:
        raise OptionError("Exporting the culprit node requires the ONNX file, not a saved compilation.")
    file, model_name = open_source(compilation.source)
    source, origins = import_with_origins(file, model_name, compilation.options.out_nodes)
    device_ports = {tensor.port for tensor in run.accuracy.tensors} | {node.get_port() for node in source.inputs}
    result_port = culprit.tensor.port
    included_ids = {culprit.tensor.node.id}
    input_dependent_ids: set[int] = set()
    for node in source:
        if node.op == DATA or (
            node.op not in ("Shape", "Size") and not input_dependent_ids.isdisjoint(node.get_predecessors())
        ):
            input_dependent_ids.add(node.id)
    for node in reversed(list(source)):
        if node.id in included_ids:
            included_ids.update(
                port.node
                for port in node.inputs
                if port and port not in device_ports and port.node in input_dependent_ids
            )
    protos = [origins.nodes[node.id] for node in source if node.id in included_ids]
    input_names = dict.fromkeys(name for proto in protos for name in _iter_input_names(proto) if name in origins.ports)
    boundary_ports = {name: origins.ports[name] for name in input_names if origins.ports[name].node not in included_ids}
    required_ports = {*boundary_ports.values(), result_port}
    source_values = compute_source_feeds(compilation.history["prepare"].graph, run.feeds)
    source_inputs = [source_values[node.name] for node in source.inputs]
    values = {
        port: value for port, value in iter_graph_values(source, source_inputs, lambda: None) if port in required_ports
    }
    for port in required_ports:
        if weight := source.nodes[port.node].weight:
            values[port] = weight.load()
    feeds = {name: values[port] for name, port in boundary_ports.items() if port.node in input_dependent_ids}
    output = origins.nodes[result_port.node].output[result_port.output]
    graph = helper.make_graph(
        protos,
        "culprit",
        [_build_value_info(name, value) for name, value in feeds.items()],
        [_build_value_info(output, values[result_port])],
        [numpy_helper.from_array(values[port], name) for name, port in boundary_ports.items() if name not in feeds],
    )
    source_model = origins.model
    model = helper.make_model(
        graph, opset_imports=source_model.opset_import, ir_version=max(source_model.ir_version, 4)
    )
    npz_buffer = io.BytesIO()
    pack_npz(npz_buffer, feeds)
    return {"culprit.onnx": model.SerializeToString(), "culprit.inputs.npz": npz_buffer.getvalue()}


def _iter_input_names(proto: onnx.NodeProto) -> Iterator[str]:
    yield from proto.input
    for attribute in proto.attribute:
        yield from (name for inner in attribute.g.node for name in _iter_input_names(inner))
        yield from (output.name for output in attribute.g.output)


def _build_value_info(name: str, value: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
