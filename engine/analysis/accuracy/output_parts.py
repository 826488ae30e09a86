"""The parts of an output that different nodes compute, such as a detector's boxes and scores.

Each producer's result is replaced by a label, and the layout ops between the producers and the output are run on the
labels. The result says which producer each element of the output comes from.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from engine.ir.graph import Graph, Node, NodeId, Port
from engine.ir.tensor import Array, is_float, is_integer
from engine.ops.evaluate import call_kernel

# "quantized" values are 8-bit integers rounded from floats, so a rounding error can change them by one step.
ValueKind = Literal["float", "integer", "quantized"]

_MAX_CONCAT_INPUTS = 8  # a longer Concat stacks items of one meaning, such as time steps
_SCATTER_OPS = ("ScatterND", "ScatterElements")
_LAYOUT_OPS = frozenset((
    "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather",
    "GatherElements", "GatherND", "Expand", "Tile", "Pad",
))  # fmt: skip
_QUANTIZING_OPS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear")


class Producer(NamedTuple):
    name: str
    kind: ValueKind


class OutputParts(NamedTuple):
    labels: Array | None  # for each element, a key of `producers`; None if one node computes the whole output
    producers: dict[int, Producer]


def get_data_slots(node: Node) -> Sequence[int]:
    """Return the inputs whose elements `node` copies to its result; none if it computes new values."""
    if node.op == "Concat" and len(node.inputs) <= _MAX_CONCAT_INPUTS:
        return range(len(node.inputs))
    if node.op in _SCATTER_OPS and node.attrs.get("reduction", "none") == "none":
        return (0, 2)
    return (0,) if node.op in _LAYOUT_OPS else ()


def _find_layout_nodes(graph: Graph) -> set[NodeId]:
    """Return the nodes from which only layout ops lead to an output."""
    node_ids = set(graph.output.get_predecessors())
    for node in reversed(list(graph)):
        if node.id in node_ids:
            node_ids.update(node.get_input(slot).node for slot in get_data_slots(node))
    return node_ids


def _get_value_kind(node: Node, inputs: Sequence[Array | None], result: Array) -> ValueKind:
    operand = inputs[0] if inputs else None
    is_cast_from_float = node.op == "Cast" and operand is not None and is_float(operand.dtype)
    if is_float(result.dtype):
        return "integer" if node.op == "Cast" and not is_cast_from_float else "float"
    is_rounded = is_cast_from_float or node.op.rpartition("::")[2].startswith(_QUANTIZING_OPS)
    return "quantized" if is_rounded and is_integer(result.dtype) and result.itemsize == 1 else "integer"


class PartTracker:
    """Observes one evaluation of `graph`, and labels the elements of its outputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._node_ids = graph, _find_layout_nodes(graph)
        self._producers = {0: Producer("padding", "float")}
        self._labels: dict[Port, int | Array] = {}

    def observe(self, node: Node, inputs: Sequence[Array | None], results: Sequence[Array]) -> None:
        if node.id not in self._node_ids:
            return
        slots = get_data_slots(node)
        changes_kind = node.op == "Cast" and is_float(np.asarray(inputs[0]).dtype) != is_float(results[0].dtype)
        labels: Sequence[int | Array]
        if not slots or changes_kind:
            labels = [self._add_producer(node.name, _get_value_kind(node, inputs, result)) for result in results]
        else:
            labels = self._move_labels(node, inputs, {slot: self._get_labels(node, slot, inputs) for slot in slots})
        self._labels.update(zip(map(node.get_port, range(len(results))), labels, strict=False))

    def get_parts(self, index: int, value: Array) -> OutputParts:
        """Return the parts of output `index`, whose value is `value`."""
        labels = self._get_labels(self._graph.output, index, {index: value})
        if isinstance(labels, int):
            return OutputParts(None, {labels: self._producers[labels]})
        used = np.flatnonzero(np.bincount(labels.ravel())).tolist()
        return OutputParts(labels, {label: self._producers[label] for label in used})

    def _add_producer(self, name: str, kind: ValueKind) -> int:
        self._producers[len(self._producers)] = Producer(name, kind)
        return len(self._producers) - 1

    def _get_labels(self, node: Node, slot: int, inputs: Sequence[Array | None] | dict[int, Array]) -> int | Array:
        if (port := node.get_input(slot)) not in self._labels:  # a constant or a graph input, which is not evaluated
            kind: ValueKind = "float" if is_float(np.asarray(inputs[slot]).dtype) else "integer"
            self._labels[port] = self._add_producer(self._graph.nodes[port.node].name, kind)
        return self._labels[port]

    def _move_labels(
        self, node: Node, inputs: Sequence[Array | None], labels: dict[int, int | Array]
    ) -> Sequence[int | Array]:
        if node.op == "Cast" or (len(labels) == 1 and isinstance(labels[0], int)):
            return [labels[0]] * len(node.outputs)
        operands = list(inputs)
        for slot, label in labels.items():
            operands[slot] = np.broadcast_to(np.asarray(label, np.int32), np.asarray(inputs[slot]).shape)
        if node.op == "Pad":  # the padding gets label 0, whatever its value
            operands[2:3] = [None] * len(operands[2:3])
            node = replace(node, attrs={name: value for name, value in node.attrs.items() if name != "value"})
        return call_kernel(node, operands)
