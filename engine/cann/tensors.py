"""A device's tensor dumps: listed by themselves, or matched with the tensors of the source model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.analysis.execution.dumping import build_dump_record
from engine.analysis.performance.op_times import SourceNames
from engine.artifact import Artifact
from engine.cann.base import Selection, build_file_artifact
from engine.errors import InputError, format_list
from engine.io.cann.discovery import Part
from engine.io.cann.tensor_dumps import DeviceTensor, read_tensors
from engine.io.tensors.files import DumpEntry
from engine.ir.graph import DATA, Graph, Node, NodeId, Port
from engine.ir.history import Stage
from engine.ir.tensor import Array, get_dtype_name, is_static
from engine.ops.registry import GE_PREFIX


def read_tensor_dumps(selection: Selection) -> Iterator[Artifact]:
    dumps = TensorDumps(selection.path, selection.part)
    artifact = build_file_artifact(selection, ["tensor_dump"], [Stage("dumps", dumps.graph)], dumps.build_details)
    yield replace(artifact, tensor_dump=dumps)


def _parse_timestamp(file_name: str) -> int:
    return max((int(field) for field in file_name.split(".") if field.isdecimal()), default=0)


class TensorDumps:
    """The tensors of one step on one device, in timestamp order. `graph` has one node per dump file."""

    def __init__(self, path: Path, part: Part) -> None:
        self.path = path
        self.tensors: list[DeviceTensor] = []
        self._tensor_nodes: list[Node] = []
        nodes: dict[NodeId, Node] = {}
        for node_id, file in enumerate(sorted(part.files, key=lambda file: _parse_timestamp(file.name))):
            tensors = list(read_tensors(file))
            if not tensors:
                continue
            first = tensors[0]
            outputs = tuple(tensor.desc for tensor in tensors if tensor.side == "output")
            node = Node(node_id, first.op_name, GE_PREFIX + first.op_type, (), outputs, {"file": first.file.name})
            nodes[node_id] = node
            self.tensors += tensors
            self._tensor_nodes += [node] * len(tensors)
        self.graph = Graph(part.label, nodes)

    @cached_property
    def rows(self) -> list[DumpEntry]:
        directory_name = self.graph.name.rpartition("/")[2]
        step = int(directory_name) if directory_name.isdecimal() else 0
        rows = []
        for tensor, node in zip(self.tensors, self._tensor_nodes, strict=True):
            fields = build_dump_record(tensor.side, tensor.slot, tensor.op_type, tensor.desc, tensor.read_value(), step)
            rows.append(DumpEntry(tensor.op_name, node, tensor.desc, fields, tensor.file.name))
        return rows

    def load_value(self, index: int) -> Array:
        return self.tensors[index].read_value()

    def build_details(self) -> dict[str, Any]:
        """Return this kind's keys of `inspect --json`."""
        entries = []
        for tensor, row in zip(self.tensors, self.rows, strict=True):
            entry = {
                "node": tensor.op_name,
                "side": tensor.side,
                "slot": tensor.slot,
                "dtype": get_dtype_name(tensor.desc.dtype),
                "format": tensor.desc.storage_format,
                "shape": list(tensor.desc.storage_shape),
                "origin_shape": list(tensor.desc.origin_shape),
            }
            for key in ("min", "max", "mean", "non_finite"):
                entry[key] = row.columns[key] if math.isfinite(row.columns[key]) else None
            entries.append(entry)
        return {"tensors": entries}

    def match_outputs(self, source: Graph) -> dict[Port, DeviceTensor]:
        """Map ports of `source` to dumped outputs, by the original op that an output names, or else by its op's name.

        The name of a fused op ends with that of its last member.
        """
        names = SourceNames(source)
        matches: dict[Port, DeviceTensor] = {}
        for tensor in self.tensors:
            if tensor.side != "output":
                continue
            name, output_index = tensor.source or (tensor.op_name, tensor.slot)
            node = names.find_last_node(name)
            if node and output_index < len(node.outputs):
                shape = node.outputs[output_index].origin_shape
                if not is_static(shape) or math.prod(shape) == math.prod(tensor.desc.origin_shape):
                    matches.setdefault(node.get_port(output_index), tensor)
        if all(source.nodes[port.node].op == DATA for port in matches):
            raise InputError(
                f"No result in {self.path} belongs to a node of {source.name}. Was it dumped from this model?"
            )
        return matches

    def extract_feeds(self, source: Graph) -> dict[str, Array]:
        """Return the dumped values of the inputs of `source`."""
        matches = self.match_outputs(source)
        if missing_names := [node.name for node in source.inputs if node.get_port() not in matches]:
            raise InputError(
                f"The dump lacks the input {format_list(missing_names)}. Give the inputs of that run as files."
            )
        return {
            node.name: matches[node.get_port()].read_value().astype(node.outputs[0].dtype) for node in source.inputs
        }
