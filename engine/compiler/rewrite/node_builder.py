"""Building the nodes that replace a node, one by one or from a tree of `New` expressions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.errors import ModelError, format_unknown_name
from engine.ir.editor import Editor, Rewrite
from engine.ir.graph import CONST, NET_OUTPUT, Graph, Node, NodeId, Port
from engine.ir.tensor import IMAGE_FORMATS, ND, UNKNOWN_RANK, UNKNOWN_TENSOR, Array, TensorDesc
from engine.ir.weight import Weight
from engine.ops.evaluate import infer_outputs
from engine.ops.registry import OPS
from engine.ops.shapes import are_sizes_compatible


class New:
    """An op to build. Each input is a name from the pattern, a Port, another New, a constant value, or None."""

    def __init__(self, op: str, *inputs: Any, name: str = "", results: int = 1, **attrs: Any) -> None:
        self.op = op
        self.inputs = inputs
        self.name = name
        self.results = results
        self.attrs = attrs


class NodeBuilder:
    """Builds nodes that derive from, and are named after, the node `origin`.

    With a `rewrite`, each node is added to the graph at once. Without one, the nodes are only collected in `nodes`,
    to form a new subgraph or to be validated before the graph changes.
    """

    def __init__(self, editor: Editor, origin: Node, rewrite: Rewrite | None = None) -> None:
        self._editor = editor
        self._origin = origin
        self._rewrite = rewrite
        self.nodes: list[Node] = []

    def add_node(self, op: str, suffix: str, inputs: tuple[Any, ...], **fields: Any) -> Node:
        """Add a node named `<origin>_<suffix>` with the Node `fields`. An array in `inputs` becomes a constant."""
        ports = tuple(self.add_constant(suffix, value) if isinstance(value, np.ndarray) else value for value in inputs)
        fields.setdefault("outputs", (UNKNOWN_TENSOR,))
        return self._create_node(op, f"{self._origin.name}_{suffix}", inputs=ports, **fields)

    def add_op(self, op: str, suffix: str, *inputs: Any, **attrs: Any) -> Port:
        """Add a node with one output, whose shape is not inferred yet, and return that output."""
        return self.add_node(op, suffix, inputs, attrs=attrs).get_port()

    def add_constant(self, suffix: str, value: Array | Weight) -> Port:
        outputs = (TensorDesc.from_origin(value.dtype, value.shape),)
        weight = value if isinstance(value, Weight) else Weight.from_array(value)
        return self.add_node(CONST, f"{suffix}_constant", (), outputs=outputs, attrs={"value": weight}).get_port()

    def build_graph(self, name: str, results: list[Any]) -> Graph:
        """Return a graph of all the collected nodes, with the outputs `results`."""
        output_names = tuple(map(str, range(len(results))))
        self.add_node(NET_OUTPUT, f"{name}_output", tuple(results), outputs=(), attrs={"names": output_names})
        return Graph.from_nodes(name, self.nodes)

    def add_expression(self, expression: New, named_ports: Mapping[str, Port]) -> Node:
        """Collect the nodes of `expression` with inferred outputs, and return its root, which is the last node.

        Raises ValueError if an op, an attribute or an operand is invalid.
        """
        assert self._rewrite is None, "an expression is validated before it is added to the graph"
        origin = self._origin
        built_nodes: dict[NodeId, Node] = {}
        ports_by_identity: dict[int, Port] = {}  # an operand that occurs twice is built once

        def build_operand(operand: Any) -> Port | None:
            if operand is None or isinstance(operand, Port):
                return operand
            if isinstance(operand, str):
                return named_ports[operand]
            if id(operand) not in ports_by_identity:
                node = build_op(operand) if isinstance(operand, New) else self._add_literal(operand)
                built_nodes[node.id] = node
                ports_by_identity[id(operand)] = node.get_port()
            return ports_by_identity[id(operand)]

        def build_op(new: New) -> Node:
            if new.op not in OPS:
                raise ValueError(format_unknown_name("op", new.op, OPS))
            inputs = tuple(map(build_operand, new.inputs))
            default_name = origin.name if new is expression else f"{origin.name}_{new.op}"
            return self._add_inferred_node(new, new.name or default_name, inputs, built_nodes)

        build_operand(expression)
        return self.nodes[-1]

    def _add_inferred_node(
        self, new: New, name: str, inputs: tuple[Port | None, ...], built_nodes: Mapping[NodeId, Node]
    ) -> Node:
        if unknown_attrs := [key for key in new.attrs if not OPS[new.op].accepts_attribute(key)]:
            raise ValueError(f"{new.op} has no attribute {unknown_attrs[0]}")

        def get_producer(port: Port) -> Node:
            return built_nodes.get(port.node) or self._editor[port.node]

        def load_input(slot: int) -> Array | None:
            port = inputs[slot]
            weight = get_producer(port).weight if port else None
            return weight.load() if weight else None

        outputs = (UNKNOWN_TENSOR,) * new.results
        node = self._create_node(
            new.op, name, inputs=inputs, outputs=outputs, attrs=new.attrs, scope=self._origin.scope
        )
        input_descs = [get_producer(port).outputs[port.output] if port else None for port in inputs]
        try:
            inferred = infer_outputs(node, input_descs, load_input)
        except ModelError as error:
            raise ValueError(str(error)) from error
        self.nodes[-1] = replace(node, outputs=tuple(map(self._inherit_image_format, inferred)))
        return self.nodes[-1]

    def _add_literal(self, value: Any) -> Node:
        origin = self._origin
        weight = value if isinstance(value, Weight) else Weight.from_array(self._convert_to_array(value))
        outputs = (self._inherit_image_format(TensorDesc.from_origin(weight.dtype, weight.shape)),)
        name = f"{origin.name}_constant_{len(self.nodes)}"
        return self._create_node(CONST, name, inputs=(), outputs=outputs, attrs={"value": weight}, scope=origin.scope)

    def _convert_to_array(self, value: Any) -> Array:
        """Return `value` as an array. Python floats have no dtype, so they get that of the origin's output."""
        array = np.array(value)
        if array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
            return array.astype(self._origin.outputs[0].dtype)
        return array

    def _inherit_image_format(self, desc: TensorDesc) -> TensorDesc:
        """Return a plain `desc` in the image format of the origin's output if its rank fits, and otherwise in ND."""
        origin_format = IMAGE_FORMATS.get(len(desc.origin_shape), ND)
        if origin_format != self._origin.outputs[0].origin_format:
            origin_format = ND
        return TensorDesc.from_origin(desc.dtype, desc.origin_shape, origin_format)

    def _create_node(self, op: str, name: str, **fields: Any) -> Node:
        if self._rewrite:
            node = self._rewrite.add(op, name, origin=self._origin, **fields)
        else:
            node = Node(self._editor.allocate_id(), name, op, **fields)
        self.nodes.append(node)
        return node


def replace_with_expression(
    editor: Editor, root: Node, expression: New, named_ports: Mapping[str, Port], rule: str, reason: str
) -> Node:
    """Replace `root` with `expression`, remove the nodes that only `root` used, and return the replacement.

    Raises ValueError, and changes nothing, unless `expression` has the dtype and shape of the output of `root`.
    """
    builder = NodeBuilder(editor, root)
    replacement = builder.add_expression(expression, named_ports)
    actual, expected = replacement.outputs[0], root.outputs[0]
    if not _is_compatible(actual, expected):
        raise ValueError(f"{replacement.op} would give {actual} where {root.name} gives {expected}")
    if any(editor.get_uses(root.get_port(output)) for output in range(1, len(root.outputs))):
        raise ValueError(f"{root.name} has other outputs that are in use")
    replacement = replace(replacement, outputs=(expected, *replacement.outputs[1:]))
    with editor.rewrite(rule, reason) as rewrite:
        for node in (*builder.nodes[:-1], replacement):
            rewrite.insert_node(node, origin=root)
        rewrite.replace([root], {root.get_port(): replacement.get_port()}, replacement_id=replacement.id)
        removed_nodes = [root]
        while removed_nodes:
            for producer_id in removed_nodes.pop().get_predecessors():
                if producer_id in editor and editor[producer_id].inputs and not editor.is_used(editor[producer_id]):
                    removed_nodes.append(editor[producer_id])
                    rewrite.remove(removed_nodes[-1], replacement_id=replacement.id)
    return editor[replacement.id]


def _is_compatible(actual: TensorDesc, expected: TensorDesc) -> bool:
    if actual.dtype != expected.dtype:
        return False
    shapes = actual.origin_shape, expected.origin_shape
    if UNKNOWN_RANK in shapes:
        return True
    return len(shapes[0]) == len(shapes[1]) and all(map(are_sizes_compatible, *shapes, strict=True))
