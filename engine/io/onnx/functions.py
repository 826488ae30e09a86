"""Inlining ONNX functions, while recording on each node the calls that it came from."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnx import inliner

from engine.errors import ModelError
from engine.limits import MAX_NODES

PATH_KEY = "stagescope.path"  # a node metadata key: the names of the enclosing calls and of the node, joined by "/"


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` with all local functions inlined.

    ONNX's inliner does not record the caller, so each call first gets a copy of the function with `PATH_KEY` set.
    """
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    node_indices = itertools.count()
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.functions[:]

    def annotate_paths(nodes: Iterable[onnx.NodeProto], prefix: str, call_stack: tuple[object, ...]) -> None:
        for node in _iter_nested_nodes(nodes):
            node_index = next(node_indices)
            if node_index > MAX_NODES:
                raise ModelError(f"The model's functions expand to over {MAX_NODES:,} nodes.")
            node_path = f"{prefix}{node.name or node.op_type}"
            key = (node.domain, node.op_type, node.overload)
            if key in call_stack:
                raise ModelError(f"Function {node.op_type} calls itself.")
            if key in functions:
                function = result.functions.add()
                function.CopyFrom(functions[key])
                # The inliner drops the function's default attributes, so they are copied to the call.
                explicit_names = {attribute.name for attribute in node.attribute}
                defaults = (attribute for attribute in function.attribute_proto if attribute.name not in explicit_names)
                node.attribute.extend(defaults)
                node.overload = function.overload = str(node_index)
                body_prefix = f"{node_path}/" if node.name else f"{node_path}_{node_index}/"
                annotate_paths(function.node, body_prefix, (*call_stack, key))
            elif prefix:
                node.metadata_props.add(key=PATH_KEY, value=node_path)

    annotate_paths(result.graph.node, "", ())
    try:
        return inliner.inline_local_functions(result, convert_version=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model's functions cannot be inlined: {str(error).splitlines()[0]}") from error


def _iter_nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _iter_nested_nodes(attribute.g.node)


def attach_op_definition(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Make the only node of `model` a call, named `name`, to ONNX's function definition of its op."""
    (node,) = model.graph.node
    opset = model.opset_import[0].version
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    types = {info.name: info.type.SerializeToString() for info in model.graph.input}
    versions = schema.all_function_opset_versions
    version = max((candidate for candidate in versions if candidate <= opset), default=min(versions))
    try:
        if version in schema.context_dependent_function_opset_versions:
            input_types = [types.get(tensor, b"") for tensor in node.input]
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), input_types
            )
        else:
            body = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"ONNX cannot expand {node.op_type} for these inputs and attributes.") from error
    function = model.functions.add()
    function.ParseFromString(body)
    function.domain = node.domain = "definition"
    function.name = node.op_type
    node.name = name
    del model.opset_import[:]
    model.opset_import.extend([*function.opset_import, onnx.helper.make_opsetid(function.domain, 1)])
    return model
