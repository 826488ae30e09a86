"""The parser for the prototxt file of `--insert_op_conf`."""

import re
from functools import cache
from typing import Any

import numpy as np

from engine.errors import OptionError, format_list, format_unknown_name
from engine.ops.aipp import DEFAULTS, FIELDS, FORMAT_CODES

_ENUM_VALUES = {"aipp_mode": ["undefined", "static", "dynamic"], "input_format": ["UNDEFINED", *FORMAT_CODES]}
_GENERAL_KEYS = {"related_input_rank": 0, "related_input_name": "", "max_src_image_size": 0}
_UNSUPPORTED_KEYS = {"resize": False, "support_rotation": False, "single_line_mode": False}
_IGNORED_KEYS = {"resize_output_w": 0, "resize_output_h": 0, "cpadding_value": 0.0, "input_edge_idx": 0}
_DEFAULTS_BY_KEY = {**DEFAULTS, **_GENERAL_KEYS, **_UNSUPPORTED_KEYS, **_IGNORED_KEYS, "aipp_mode": ""}


@cache
def _build_message_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="aipp.proto")
    proto = descriptor_pb2.FieldDescriptorProto
    field_types = {bool: proto.TYPE_BOOL, int: proto.TYPE_INT32, float: proto.TYPE_FLOAT, str: proto.TYPE_STRING}
    block = schema.message_type.add(name="Block")
    for number, (key, default) in enumerate(_DEFAULTS_BY_KEY.items(), start=1):
        field = block.field.add(name=key, number=number, label=proto.LABEL_OPTIONAL)
        if key in _ENUM_VALUES:
            values = [{"name": name, "number": index} for index, name in enumerate(_ENUM_VALUES[key])]
            schema.enum_type.add(name=key.upper(), value=values)
            field.type_name = key.upper()
        else:
            field.type = field_types[type(default)]
    root = schema.message_type.add(name="File")
    root.field.add(name="aipp_op", number=1, label=proto.LABEL_REPEATED, type_name="Block")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("File"))


def parse_aipp_config(text: str, path: str) -> tuple[dict[str, Any], ...]:
    """Return a dict for each `aipp_op` block, with only the keys that the block sets."""
    from google.protobuf import text_format

    try:
        message = text_format.Merge(text, _build_message_class()())
    except text_format.ParseError as error:
        raise OptionError(f"{path}, line {error.GetLine()}: {_describe_parse_error(str(error))}") from error
    blocks = tuple(map(_convert_block, message.aipp_op))
    if not blocks:
        raise OptionError(f"{path} has no aipp_op block.")
    for block in blocks:
        _validate_block(block, path)
    return blocks


def _describe_parse_error(message: str) -> str:
    if match := re.search(r'"Block" has no field named "(.*?)"', message):
        return format_unknown_name("key", match[1], _DEFAULTS_BY_KEY)
    if match := re.search(r'Enum type "(\w+)" has no value named (.*)\.', message):
        key = match[1].lower()
        return f"{key} cannot be {match[2]}. Use {format_list(_ENUM_VALUES[key][1:], 4, 'or')}."
    return f"{message.rpartition(': ')[2].rstrip('.')}. It must look like aipp_op {{ crop: true }}."


def _convert_block(message: Any) -> dict[str, Any]:
    block = {}
    for field, value in message.ListFields():
        block[field.name] = _ENUM_VALUES[field.name][value] if field.name in _ENUM_VALUES else value
    return block


def _validate_block(block: dict[str, Any], path: str) -> None:
    mode_key = "max_src_image_size" if block.get("aipp_mode") == "dynamic" else "input_format"
    for key in ("aipp_mode", mode_key):
        if str(block.get(key, 0)).lower() in ("0", "undefined"):
            raise OptionError(f"{path}: an aipp_op needs {key}.")
    for key in _UNSUPPORTED_KEYS:
        if block.get(key):
            raise OptionError(f"{path}: AIPP reserves {key}, and does not support it.")
    for key, value in block.items():
        if key in FIELDS and FIELDS[key].kind in "iuf" and key not in _ENUM_VALUES:
            limits = (np.finfo if FIELDS[key].kind == "f" else np.iinfo)(FIELDS[key])
            if not float(limits.min) <= value <= float(limits.max):
                raise OptionError(f"{path}: {key} is {value:g}, and must be from {limits.min:g} to {limits.max:g}.")


def get_aipp_attributes(block: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `block` that are attributes of the Aipp op."""
    return {key: value for key, value in block.items() if key in DEFAULTS}
