"""Reading graph dumps: ge_proto is GE's IR as text, and ge_onnx stores that IR in the attributes of ONNX nodes."""

import json
import re
from collections import defaultdict
from typing import Any

from google.protobuf import text_format

from engine.errors import InputError, ModelError
from engine.io.cann.discovery import DumpName, File
from engine.io.cann.protobuf_text import TextParser
from engine.io.cann.records import GeGraph, GeModel, GeOp, GeTensor, IrReader, build_tensor, decode_bytes
from engine.io.text import decode_text

_TENSOR_ATTRIBUTE = re.compile(r"(input|output)_desc_(?:(?:attr_)?(.+):(\d{1,4})|(\d{1,4}))")
_REDUNDANT_ATTRIBUTE = re.compile(
    r"(in|out)put_desc_nums|(src|dst)_(name|index)|input_name|is_input_const|value(_desc_.*|_data)?"
)


class DumpReader:
    def __init__(self) -> None:
        self._parser = TextParser()
        self._reader = IrReader()
        self._op_cache: dict[int, GeOp] = {}

    def read(self, file: File) -> GeModel:
        raw = file.read()
        is_onnx = DumpName.parse(file).is_onnx
        try:
            text = decode_text(raw, file.name).replace("\r\n", "\n")
            message = self._parser.parse(text, "OnnxModel" if is_onnx else "ModelDef")
            model = GeModel(self._convert_graphs(message.graph)) if is_onnx else self._reader.read_model(message)
        except InputError as error:
            raise ModelError(str(error)) from error
        except (text_format.ParseError, ValueError, TypeError, RecursionError) as error:
            cause = re.sub(r"^\d+:\d+ : ", "", str(error))[-160:].strip(" .")
            raise ModelError(f"{file.name} is truncated, or is not a graph dump: {cause}.") from error
        if not model.graphs or (is_onnx and not message.HasField("graph")):
            raise ModelError(f"{file.name} is not a graph dump: it has no graph.")
        return model

    def _convert_graphs(self, graph: Any) -> list[GeGraph]:
        """Return `graph` followed by its subgraphs, each of which is stored as a node of type "subgraph"."""
        ops = []
        subgraphs = []
        for node in graph.node:
            if node.op_type.removeprefix("ge:") == "subgraph":
                for attribute in node.attribute:
                    if attribute.HasField("g"):
                        subgraphs += self._convert_graphs(attribute.g)
                continue
            if (key := hash(node.SerializeToString())) not in self._op_cache:
                self._op_cache[key] = _convert_op(node)
            ops.append(self._op_cache[key])
        return [GeGraph(graph.name, ops), *subgraphs]


def _convert_attribute(attribute: Any) -> Any:
    match attribute.type:  # ONNX's AttributeType
        case 1:
            return attribute.f
        case 2:
            return attribute.i
        case 3:
            return decode_bytes(attribute.s)
        case 6:
            return tuple(attribute.floats)
        case 7:
            return tuple(attribute.ints)
        case 8:
            return tuple(map(decode_bytes, attribute.strings))
    return "a tensor or a graph"


def _convert_tensor(attributes: dict[str, Any]) -> GeTensor:
    fields = {}
    for key, value in attributes.items():
        if value:
            fields[key.removeprefix("attr_")] = tuple(value) if isinstance(value, list) else value
    fields["origin_format"] = fields.pop("origin_layout", "")
    shape = fields.pop("shape", ())
    if isinstance(shape, str):
        shape = re.findall(r"-?\d+", shape)
    dtype = str(fields.pop("dtype", "DT_UNDEFINED"))
    layout = str(fields.pop("layout", ""))
    return build_tensor(dtype, layout, map(int, shape), fields)


def _convert_op(node: Any) -> GeOp:
    attrs: dict[str, Any] = {}
    tensor_attributes: defaultdict[str, defaultdict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for attribute in node.attribute:
        name = attribute.name
        value = _convert_attribute(attribute)
        if match := _TENSOR_ATTRIBUTE.fullmatch(name):
            side, field_name, field_slot, json_slot = match.groups()
            if field_name:
                tensor_attributes[side][int(field_slot)][field_name] = value
            else:
                tensor_attributes[side][int(json_slot)].update(json.loads(value))
        elif not _REDUNDANT_ATTRIBUTE.fullmatch(name):
            attrs[name] = value

    def convert_tensors(side: str) -> tuple[GeTensor, ...]:
        by_slot = tensor_attributes[side]
        return tuple(_convert_tensor(by_slot[slot]) for slot in range(max(by_slot, default=-1) + 1))

    def pop_integers(name: str) -> tuple[int, ...]:
        return tuple(map(int, attrs.pop(name, ())))

    return GeOp(
        name=node.name,
        type=node.op_type.removeprefix("ge:"),
        inputs=tuple(node.input),
        attrs=attrs,
        input_tensors=convert_tensors("input"),
        output_tensors=convert_tensors("output"),
        id=int(attrs.pop("id", 0)),
        stream=int(attrs.pop("stream_id", 0)),
        input_offsets=pop_integers("input_i"),
        output_offsets=pop_integers("output_i"),
        workspaces=tuple(zip(pop_integers("workspace"), pop_integers("workspace_bytes"), strict=False)),
        subgraphs=tuple(map(str, attrs.pop("subgraph_name", ()))),
        unknown_fields=tuple(node.unknown_fields),
    )
