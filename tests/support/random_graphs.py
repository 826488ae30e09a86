"""A random valid model under construction. onnxruntime runs each node as it is added, and invalid nodes are dropped."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.models import ORT_REFUSALS, build_value_info, run_onnxruntime

# On an empty tensor, onnxruntime may crash in these, or leave their result unwritten.
EMPTY_INPUT_UNSAFE_OPS = ("InstanceNormalization", "GroupNormalization", "LRN", "Conv", "ConvTranspose")
EMPTY_INPUT_UNSAFE_OPS += ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")


class InvalidNodeError(Exception):
    """The node is invalid or unsuitable for comparison, and was not added."""


def iter_nodes(nodes):
    """Yield `nodes` and the nodes of their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from iter_nodes(attribute.g.node)


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.choose(7, 9, 10, 11, 12, 13, 15, 17, 17, 18, 19, 21, 23)
        self.values, self.feeds, self.constants, self.nodes = {}, {}, {}, []
        self.is_smooth = True  # until an op is added that turns a rounding error into a jump
        self.allows_large_integers = False  # once no later op converts an integer to a float

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def draw_integers(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def draw_normal(self, *shape, scale=1):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def get_shape(self, name):
        return self.values[name].shape

    def choose_axis(self, name):
        if not (rank := len(self.get_shape(name))):
            raise InvalidNodeError
        return self.draw_integers(-rank if self.opset >= 11 else 0, rank - 1)

    def choose_tensor(self, *ranks):
        """Return the name of a float32 tensor with one of `ranks`, preferring recent ones."""
        names = [n for n, x in self.values.items() if x.dtype == np.float32 and n not in self.constants]
        if not (names := [name for name in names if not ranks or len(self.get_shape(name)) in ranks]):
            raise InvalidNodeError
        return names[-min(self.rng.geometric(0.45), len(names))]

    def choose_same_shape(self, name):
        return self.choose(
            *(n for n, x in self.values.items() if (x.shape, x.dtype) == (self.get_shape(name), np.float32))
        )

    def add_input(self, value):
        name = f"x{len(self.values)}"
        self.values[name] = self.feeds[name] = value
        return name

    def add_constant(self, value):
        name = f"c{len(self.values)}"
        self.values[name] = self.constants[name] = np.asarray(value)
        return name

    def add_weight(self, value):
        """Return the name of a new constant, or occasionally of a shared constant or a new input."""
        if self.draw_bool(0.08):
            return self.add_input(value)
        similar_names = [n for n, x in self.constants.items() if x.shape == value.shape and x.dtype == value.dtype]
        similar_names = [
            name for name in similar_names if value.size and np.abs(self.values[name]).max() <= np.abs(value).max() * 2
        ]
        return (
            self.choose(*similar_names)
            if similar_names and value.min() < 0 and self.draw_bool(0.3)
            else self.add_constant(value)
        )

    def add_op(self, kind, *inputs, results=1, **parameters):
        """Add a node. Each of `parameters` becomes an attribute or an input as the opset defines; None omits it."""
        if not onnx.defs.has(kind, self.opset):
            raise InvalidNodeError
        schema, attributes = onnx.defs.get_schema(kind, self.opset), {}
        names = [
            x if isinstance(x, str) else self.add_weight(x) if x.dtype == "f4" else self.add_constant(x) for x in inputs
        ]
        slots = [item.name for item in schema.inputs]
        for key, value in ((key, value) for key, value in parameters.items() if value is not None):
            if key in schema.attributes and key not in slots and value != []:
                attributes[key] = value
            elif key in slots:
                names += [""] * (slots.index(key) + 1 - len(names))
                value = np.asarray(value, np.int64 if value == [] else None)
                names[slots.index(key)] = self.add_constant(value.astype("f4") if value.dtype == "f8" else value)
        outputs = [f"t{len(self.values)}_{index}" for index in range(results)]
        node = helper.make_node(kind, names, outputs, self.choose(outputs[0], outputs[0], ""), **attributes)
        input_values = {name: self.values[name] for name in names if name}
        if kind in EMPTY_INPUT_UNSAFE_OPS and not self.values[names[0]].size:
            raise InvalidNodeError
        try:
            single_node_model = self._build_model(
                [node], input_values, [onnx.ValueInfoProto(name=name) for name in outputs], {}
            )
            output_values = run_onnxruntime(single_node_model, input_values)
        except ORT_REFUSALS as error:
            raise InvalidNodeError from error
        for value in (value for value in output_values.values() if isinstance(value, np.ndarray)):
            is_bounded = (np.abs(value * 1.0) < (200 if value.dtype.itemsize > 1 else 256)).all()
            is_exempt = self.allows_large_integers and value.dtype.kind in "iu"
            if value.size > 20_000 or value.ndim > 5 or not (is_bounded or is_exempt):
                raise InvalidNodeError
        # Where ONNX's inference and onnxruntime's kernel disagree, as on ceil_mode, a longer model crashes it.
        known = {name: self.constants[name] for name in input_values if name in self.constants}
        single_node_model = self._build_model(
            [node], {n: x for n, x in input_values.items() if n not in known}, single_node_model.graph.output, known
        )
        for info in onnx.shape_inference.infer_shapes(single_node_model).graph.output:
            sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in info.type.tensor_type.shape.dim]
            if sizes and None not in sizes and tuple(sizes) != output_values[info.name].shape:
                raise InvalidNodeError
        self.nodes.append(node)
        self.values.update(output_values)
        return outputs[0] if results == 1 else outputs

    def _build_model(self, nodes, inputs, outputs, constants, functions=()):
        weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
        graph = helper.make_graph(
            nodes, "random", [build_value_info(*item) for item in inputs.items()], outputs, weights
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)

    def build_model(self):
        """Return a model that outputs all unconsumed and some other tensors, possibly through a function or an If."""
        consumed_names = {name for node in iter_nodes(self.nodes) for name in node.input}
        output_names = [name for node in self.nodes for name in node.output]
        results = [name for name in output_names if name not in consumed_names or self.draw_bool(0.08)]
        outputs = [build_value_info(name, self.values[name], None) for name in results]
        nodes, functions, used = (
            self.nodes,
            [],
            [name for name in (*self.feeds, *self.constants) if name in consumed_names],
        )
        if self.draw_bool(0.1):
            opsets = [helper.make_opsetid("", self.opset)]
            functions = [helper.make_function("local", "All", used, results, nodes, opsets)]
            nodes = [helper.make_node("All", used, results, "call", domain="local")]
        elif self.draw_bool(0.1) and self.opset >= 11:
            body = helper.make_graph(nodes, "branch", [], outputs)
            results, condition = [f"y{name}" for name in results], self.add_input(np.array(self.draw_bool(0.5)))
            nodes = [helper.make_node("If", [condition], results, then_branch=body, else_branch=body)]
            outputs = [onnx.ValueInfoProto(name=name) for name in results]
        elif self.draw_bool(0.3):
            nodes = [nodes[index] for index in self.rng.permutation(len(nodes))]
            outputs += [build_value_info(name, self.values[name], None) for name in used if self.draw_bool(0.05)]
        return self._build_model(nodes, self.feeds, outputs, self.constants, functions)
