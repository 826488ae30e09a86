"""Converting GE's op records to graphs in which a node keeps its id and scope from one stage to the next."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.io.cann.records import GeGraph, GeModel, GeOp, GeTensor, create_missing_weight
from engine.io.onnx.scopes import Scope, complete_scopes, parse_scope
from engine.ir.diff import format_attribute_value
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, NodeId, Port
from engine.ir.tensor import UNDEFINED, UNKNOWN_RANK, UNKNOWN_TENSOR, TensorDesc
from engine.ir.weight import Weight
from engine.ops.registry import GE_PREFIX
from engine.target.chip import AI_CORE, AI_CPU, DSA, DVPP, FFTS, GE_LOCAL, HCCL, RUNTIME

ORIGINAL_OP_NAMES = "_datadump_original_op_names"
_BUILTIN_OPS = {
    "Data": DATA,
    "AippData": DATA,
    "RefData": DATA,
    "Const": CONST,
    "Constant": CONST,
    "NetOutput": NET_OUTPUT,
}
_ENGINES_BY_LIBRARY = {
    "aicore": AI_CORE, "vector": AI_CORE, "aicpu": AI_CPU, "hccl": HCCL, "ge_local": GE_LOCAL, "rts": RUNTIME,
    "dsa": DSA, "dvpp": DVPP, "ffts": FFTS,
}  # fmt: skip
_MAX_OUTPUTS = 100_000
_MAX_NESTING = 60
_CONTROL_EDGE_INDEX = "-1"


def get_original_op_names(node: Node) -> tuple[str, ...]:
    """Return the names of the source ops that GE recorded for `node`."""
    names = node.attrs.get(ORIGINAL_OP_NAMES)
    return tuple(map(str, names)) if isinstance(names, tuple) else ()


def _detect_engine(op: GeOp) -> str:
    library = str(op.attrs.get("_ge_attr_op_kernel_lib_name") or op.attrs.get("_lxfusion_op_kernel_lib_name")).lower()
    for keyword, engine in _ENGINES_BY_LIBRARY.items():
        if keyword in library:
            return engine
    if "tvm_magic" in op.attrs:
        return AI_CORE
    return AI_CPU if op.attrs.get("imply_type") == 3 else ""


def _is_uninferred(op: GeOp, tensor: GeTensor) -> bool:
    """Return whether the empty shape of `tensor` means that shape inference has not run, and not a scalar."""
    return not (
        tensor.desc.storage_shape or tensor.other_fields.get("size") or tensor.has_origin or op.type.startswith("Const")
    )


class StageGraphBuilder:
    def __init__(self) -> None:
        self.records: dict[NodeId, GeOp] = {}  # the ops of the most recently built graph
        self._node_ids: dict[tuple[str, int], NodeId] = {}
        self._scopes: dict[str, Scope] = {}
        self._node_cache: dict[NodeId, tuple[GeOp, Node]] = {}
        self._tensor_texts: dict[int, str] = {}

    def build_graph(self, model: GeModel) -> Graph:
        """Build the graph of `model`, which is the next stage of the graphs built so far."""
        self._unattached_subgraphs = {subgraph.name: subgraph for subgraph in model.graphs[1:]}
        self._name_counts = Counter[str]()
        self.records = {}
        is_first = not self._node_ids
        graph = self._build_graph(model.graphs[0], 0)
        # A subgraph whose owner the file does not name is shown beside the root's nodes.
        while self._unattached_subgraphs:
            graph = Graph(
                graph.name, {**graph.nodes, **self._build_graph(self._unattached_subgraphs.popitem()[1], 0).nodes}
            )
        graph = complete_scopes(graph) if is_first else self._inherit_scopes(graph)
        self._scopes.update({node.name: node.scope for node in graph})
        self._node_cache.update({node.id: (self.records[node.id], node) for node in graph})
        return graph

    def _inherit_scopes(self, graph: Graph) -> Graph:
        """Give each node its previous scope, or that of its first known source op, or that of its consumer."""
        nodes = dict(graph.nodes)
        consumer_scopes: dict[NodeId, Scope] = {}
        for node in reversed(list(graph)):
            known_scopes = (
                self._scopes[name] for name in (node.name, *get_original_op_names(node)) if name in self._scopes
            )
            scope = next(known_scopes, consumer_scopes.get(node.id, node.scope))
            if scope != node.scope:
                nodes[node.id] = node.with_inputs_and_scope(node.inputs, scope)
            consumer_scopes.update(dict.fromkeys(node.get_predecessors(), scope))
        return Graph(graph.name, nodes)

    def _build_graph(self, graph: GeGraph, depth: int) -> Graph:
        node_ids = []
        data_indices = itertools.count()
        for op in graph.ops:
            self._name_counts[op.name] += 1
            node_ids.append(self._node_ids.setdefault((op.name, self._name_counts[op.name]), len(self._node_ids)))
        self.records.update(zip(node_ids, graph.ops, strict=True))
        ids_by_name = {op.name: node_id for op, node_id in zip(graph.ops, node_ids, strict=True)}
        nodes = {node_id: self._build_node(node_id, ids_by_name, data_indices, depth) for node_id in node_ids}
        for port in [port for node in nodes.values() for port in node.inputs if port]:
            if (missing_output_count := port.output + 1 - len(nodes[port.node].outputs)) > 0:
                nodes[port.node] = replace(
                    nodes[port.node], outputs=nodes[port.node].outputs + (UNKNOWN_TENSOR,) * missing_output_count
                )
        return Graph.from_nodes(graph.name, nodes.values())

    def _resolve_inputs(
        self, op: GeOp, ids_by_name: dict[str, NodeId]
    ) -> tuple[list[Port | None], tuple[NodeId, ...], list[str]]:
        """Return the data inputs of `op`, its control inputs, and the text of the edges that cannot be represented."""
        inputs: list[Port | None] = []
        control_inputs = []
        omitted_edges = []
        for edge in op.inputs:
            name, _, index = edge.rpartition(":")
            producer_id = ids_by_name.get(name)
            is_control_edge = index == _CONTROL_EDGE_INDEX
            is_valid_index = is_control_edge or (index.isdecimal() and int(index) < _MAX_OUTPUTS)
            if not edge:
                inputs.append(None)
            # A graph is acyclic, so the back edge of a loop is omitted too.
            elif producer_id is None or not is_valid_index or self.records[producer_id].type.endswith("NextIteration"):
                omitted_edges.append(edge)
                if not is_control_edge:
                    inputs.append(None)
            elif is_control_edge:
                control_inputs.append(producer_id)
            else:
                inputs.append(Port(producer_id, int(index)))
        while inputs and not inputs[-1]:
            inputs.pop()
        return inputs, tuple(control_inputs), omitted_edges

    def _build_node(
        self, node_id: NodeId, ids_by_name: dict[str, NodeId], data_indices: Iterator[int], depth: int
    ) -> Node:
        op = self.records[node_id]
        inputs, control_inputs, omitted_edges = self._resolve_inputs(op, ids_by_name)
        op_name = _BUILTIN_OPS.get(op.type, GE_PREFIX + op.type)
        data_index = next(data_indices) if op_name == DATA else 0
        cached_op, cached_node = self._node_cache.get(node_id, (None, None))
        is_same_op = cached_op is op and not op.subgraphs
        if (
            cached_node
            and is_same_op
            and (cached_node.inputs, cached_node.control_inputs) == (tuple(inputs), control_inputs)
        ):
            return cached_node
        input_descs = [self._get_desc(op, tensor) for tensor in op.input_tensors]
        output_descs = tuple(self._get_desc(op, tensor) for tensor in op.output_tensors)
        if not output_descs and op_name in (DATA, CONST):
            output_descs = (UNKNOWN_TENSOR,)
        attrs = dict(op.attrs)
        if op_name == DATA and type(attrs.get("index")) is not int:
            attrs["index"] = data_index
        elif op_name == CONST and not isinstance(attrs.get("value"), Weight):
            attrs["value"] = create_missing_weight(output_descs[0])
        elif op_name == NET_OUTPUT:
            inputs = list(filter(None, inputs))
            attrs["names"] = tuple(self.records[port.node].name for port in inputs if port)
        subgraphs = {}
        for name in op.subgraphs:
            if name in self._unattached_subgraphs and depth < _MAX_NESTING:
                subgraphs[name] = self._build_graph(self._unattached_subgraphs.pop(name), depth + 1)
        return Node(
            node_id,
            op.name,
            op_name,
            tuple(inputs),
            output_descs,
            attrs,
            parse_scope(op.name, {}),
            tuple(None if desc.dtype == UNDEFINED else desc for desc in input_descs),
            _detect_engine(op),
            control_inputs,
            subgraphs,
            self._build_marks(op, omitted_edges),
        )

    def _get_desc(self, op: GeOp, tensor: GeTensor) -> TensorDesc:
        if _is_uninferred(op, tensor):
            return replace(tensor.desc, origin_shape=UNKNOWN_RANK, storage_shape=UNKNOWN_RANK)
        return tensor.desc

    def _build_marks(self, op: GeOp, omitted_edges: list[str]) -> dict[str, Any]:
        is_renamed = _BUILTIN_OPS.get(op.type, op.type) != op.type
        marks = {
            "type": op.type if is_renamed else "",
            "stream": op.stream,
            "input offsets": op.input_offsets,
            "output offsets": op.output_offsets,
            "workspaces": op.workspaces,
            "edges not drawn": tuple(omitted_edges),
            "unknown fields": "; ".join(op.unknown_fields),
        }
        for side, tensors in (("input", op.input_tensors), ("output", op.output_tensors)):
            for slot, tensor in enumerate(tensors):
                if id(tensor) not in self._tensor_texts:  # id() is stable, because the reader keeps its records alive
                    fields = (
                        f"{key}={format_attribute_value(value)}"
                        for key, value in tensor.other_fields.items()
                        if value != "NPU"
                    )
                    self._tensor_texts[id(tensor)] = ", ".join(sorted(fields))
                text = self._tensor_texts[id(tensor)]
                if not text and _is_uninferred(op, tensor):
                    text = "no shape yet"
                marks[f"{side} {slot}"] = text
        return {key: value for key, value in marks.items() if value}
