"""Comparing a device's tensor dumps: against the source model, and against our emulation."""

import math
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from engine.analysis.accuracy.distance import compute_tensor_error
from engine.analysis.accuracy.reference import Reference
from engine.analysis.accuracy.tensor_comparison import Accuracy, Recording, TensorComparator
from engine.analysis.execution.preprocessing import compute_source_feeds
from engine.analysis.verdict import TOLERANCE, ProgressCallback, Run
from engine.cann.tensors import TensorDumps
from engine.compiler.compilation import Compilation
from engine.emulator.input_validation import validate_feeds
from engine.errors import InputError, format_list, raise_if_cancelled
from engine.io.cann.discovery import find_parts
from engine.ir.graph import DATA, Graph, NodeId
from engine.ir.tensor import Array, is_static

_SAME_INPUT_ERROR = 0.02  # a dumped input, or a kernel's first result, is off by rounding alone


def open_device_dumps(path: Path) -> TensorDumps:
    """Open the tensor dumps of one step on one device."""
    dump_parts = [part for part in find_parts(path) if part.kind == "tensor_dumps"]
    if not dump_parts:
        raise InputError(f"{path} has no CANN tensor dumps. Their names look like Conv2D.conv1.3.1.1700000000000000.")
    if len(dump_parts) > 1:
        raise InputError(
            f"{path} has the dumps of {len(dump_parts)} steps or devices: "
            f"{format_list([part.label for part in dump_parts], 4)}. Give the directory of one."
        )
    return TensorDumps(path, dump_parts[0])


def run_on_device(
    compilation: Compilation,
    dumps: TensorDumps,
    feeds: Mapping[str, Array] | None = None,
    tolerance: float = TOLERANCE,
    cancel: threading.Event | None = None,
    report: ProgressCallback = lambda *_: None,
) -> Run:
    """Compare `dumps` with the source model. An output that was not dumped is computed from the dumped tensors."""
    history, source = compilation.history, compilation.history[0].graph
    prepared = history["prepare"].all_nodes
    # AIPP's inputs are bytes, which the source model knows nothing of.
    input_graph = history["prepare"].graph if compilation.options.aipp else source
    inputs = validate_feeds(feeds or dumps.extract_feeds(input_graph), compilation.graph)

    unconfirmed = _find_unconfirmed_inputs(dumps, input_graph, inputs) if feeds else set()

    def report_progress() -> None:
        raise_if_cancelled(cancel, "run")
        report("Evaluating the source model", 0.7)

    with tempfile.TemporaryFile() as emulated_file, tempfile.TemporaryFile() as device_file:
        emulated, device_recording = Recording(history, emulated_file), Recording(history, device_file)
        model = compilation.load(lambda done, count: report("Loading the weights", 0.4 * done / count))
        trace = model.execute(inputs, emulated.record_output, cancel, emulated.record_output).trace
        del model
        emulation_errors = {}
        for port, tensor in dumps.match_outputs(source).items():
            value, prepared_node = tensor.read_value(), prepared.get(port.node)
            if source.nodes[port.node].op == DATA:
                continue
            # A kernel in a blocked format whose dump does not say how, or a name that belongs to another op.
            shape = (
                prepared_node.outputs[port.output].origin_shape
                if prepared_node and port.output < len(prepared_node.outputs)
                else value.shape
            )
            if is_static(shape) and math.prod(shape) != value.size:
                continue
            device_recording.add(port, value)
            if versions := emulated.versions.get(port):
                emulation_errors[port] = compute_tensor_error(value, emulated.read(port, next(iter(versions))))
        device_recording.source_keys = {
            holder: (port, next(iter(device_recording.versions[port])))
            for holder, (port, _) in emulated.source_keys.items()
            if port in device_recording.versions
        }
        source_inputs = compute_source_feeds(history["prepare"].graph, inputs)
        reference = Reference(source, [source_inputs[node.name] for node in source.inputs], report_progress)
        comparer = TensorComparator(reference, device_recording)
        comparer.compare([])
        outputs, selections = comparer.evaluate_with_device_values()
        comparison, accuracy = reference.compare(dict(enumerate(outputs)), selections, tolerance), comparer.accuracy
        accuracy.from_emulation = emulation_errors
        if comparison.error > tolerance and not comparison.is_unverifiable:
            comparer.find_culprit(tolerance)
            _clear_unverified_culprit(accuracy, source, unconfirmed)
    named_outputs = dict(zip(source.output.attrs["names"], outputs, strict=True))
    return Run(compilation, inputs, named_outputs, comparison, trace, [], [], accuracy, tolerance, str(dumps.path))


def _find_unconfirmed_inputs(dumps: TensorDumps, graph: Graph, inputs: Mapping[str, Array]) -> set[str]:
    """Return the names of the `inputs` that the dump does not contain. Raise if it contains other values for one."""
    results, unconfirmed = dumps.match_outputs(graph), set[str]()
    operands = [tensor for tensor in dumps.tensors if tensor.side == "input"]
    for node in graph.inputs:
        value = inputs[node.name]
        if dumped := results.get(node.get_port()):
            if (error := compute_tensor_error(dumped.read_value(), value)) > _SAME_INPUT_ERROR:
                raise InputError(
                    f"{dumps.path} was dumped from other inputs: its {node.name} differs from the given one by a "
                    f"relative L2 error of {error:.2g}. Give the inputs of that run, or none to use the dump's."
                )
        elif not any(
            math.prod(operand.desc.origin_shape) == value.size
            and compute_tensor_error(operand.read_value(), value) <= _SAME_INPUT_ERROR
            for operand in operands
        ):
            unconfirmed.add(node.name)
    return unconfirmed


def _clear_unverified_culprit(accuracy: Accuracy, source: Graph, unconfirmed: set[str]) -> None:
    """A node is the culprit only if, for each input that it depends on, some dumped tensor shows the same input."""
    if not accuracy.culprit:
        return
    dependencies: dict[NodeId, set[str]] = {}
    for node in source:
        own_names = {node.name} & unconfirmed if node.op == DATA else set()
        dependencies[node.id] = own_names.union(*(dependencies[node_id] for node_id in node.get_predecessors()))
    culprit = accuracy.culprit.tensor
    unverified_names = set(dependencies[culprit.node.id])
    for tensor in accuracy.tensors[: accuracy.tensors.index(culprit) + 1]:
        if min(tensor.total.relative_error, accuracy.from_emulation.get(tensor.port, math.inf)) <= _SAME_INPUT_ERROR:
            unverified_names -= dependencies[tensor.node.id]
    if unverified_names:
        accuracy.culprit = None
        accuracy.input_mismatch = (
            f"The dump may be from other inputs: it does not contain {format_list(sorted(unverified_names))}, and the "
            f"first dumped result that depends on it, that of {culprit.node.name}, already has a relative L2 error of "
            f"{culprit.total.relative_error:.2g}. No node is blamed. Check --inputs, or dump with dump_mode all."
        )
