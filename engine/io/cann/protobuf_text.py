"""Parsing protobuf text format with a cache of blocks, because protobuf's parser is slow and dumps are repetitive."""

import re
from typing import Any

from google.protobuf import message_factory, text_format

from engine.io.cann.schema import ENUMS, get_message_classes

_MAX_DEPTH = 40
# These fields can be derived from an op's inputs, so they are not parsed.
_REDUNDANT_FIELDS = re.compile(r"\n +(?:(?:src|dst)_(?:name|index)|input_name|has_out_attr|is_input_const): .*")
_MESSAGES_WITH_UNKNOWN_FIELDS = ("OpDef", "OnnxNode", "ModelDef")  # including those of nested messages


class TextParser:
    """Use one instance for all the dumps of a directory, because their stages have most blocks in common."""

    def __init__(self) -> None:
        self._block_cache: dict[tuple[str, int], tuple[bytes, list[str]]] = {}
        self._new_dtypes: list[str] = []

    def parse(self, text: str, message_name: str) -> Any:
        """Parse `text` as the message `message_name`. Raise text_format.ParseError if it is malformed."""
        dtype_names = set(re.findall(r"dtype: (DT_\w+)", text, re.ASCII))
        self._new_dtypes += sorted(dtype_names.difference(ENUMS["DataType"], self._new_dtypes))
        return self._parse_message(get_message_classes(*self._new_dtypes)[message_name], f"\n{text}", "")[0]

    def _parse_message(self, message_class: Any, text: str, indent: str) -> tuple[Any, list[str]]:
        """Return `(message, unknown fields)`. Blocks are split by indentation; protobuf parses the rest."""
        message = message_class()
        fields = message_class.DESCRIPTOR.fields_by_name
        unknown_fields = []
        *chunks, last_chunk = text.split(f"\n{indent}}}") if len(indent) < 2 * _MAX_DEPTH else [text]
        scalar_chunks = []
        block_opening = re.compile(rf"\n{indent}(\w+):? {{$", re.MULTILINE)
        for chunk in chunks:
            if not (match := block_opening.search(chunk)):
                scalar_chunks.append(f"{chunk}}}")
                continue
            scalar_chunks.append(chunk[: match.start()])
            name = match[1]
            body = chunk[match.end() :]
            if not (field := fields.get(name)) or not field.message_type:
                unknown_fields.append(" ".join(f"{name} {{ {body[:4000]} }}".split()))
                continue
            if (key := (field.message_type.name, hash(body))) not in self._block_cache:
                child, nested_unknown_fields = self._parse_message(
                    message_factory.GetMessageClass(field.message_type), body, f"{indent}  "
                )
                self._block_cache[key] = (
                    child.SerializeToString(),
                    [f"{name}.{field_text}" for field_text in nested_unknown_fields],
                )
            serialized, nested_unknown_fields = self._block_cache[key]
            target = getattr(message, name)
            if field.is_repeated:
                target = target.add()
            target.MergeFromString(serialized)
            unknown_fields += nested_unknown_fields
        scalars = "".join([*scalar_chunks, last_chunk])
        if message_class.DESCRIPTOR.name == "OpDef":
            scalars = _REDUNDANT_FIELDS.sub("", scalars)
        if scalars.strip():
            text_format.Merge(scalars, message, allow_unknown_field=True, max_recursion_depth=_MAX_DEPTH)
            lines = re.findall(rf"\n{indent}((\w+): .{{0,400}})", scalars)
            unknown_fields += [line for line, name in lines if name not in fields]
        if message_class.DESCRIPTOR.name in _MESSAGES_WITH_UNKNOWN_FIELDS:
            message.unknown_fields.extend(unknown_fields)
            return message, []
        return message, unknown_fields
