"""Reading and writing a saved compilation: a zip of `compilation.json` and `weights.bin`.

The JSON has a table of objects, each `[kind, *items]`. An item is a JSON scalar, or `[index]` for an earlier object.
A kind is a record of `saved_schema`, a container, a dtype or a weight, so reading a file runs no code from it.
"""

import json
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from engine.errors import MissingWeightsError, ModelError
from engine.gc_control import pause_gc
from engine.io.mapped_files import create_mapping_guard
from engine.io.output_files import open_atomic
from engine.io.saved_schema import FORMAT_VERSION, RECORD_SCHEMAS, RecordSchema, SavedCompilation
from engine.ir.graph import Port
from engine.ir.tensor import UINT8, UNDEFINED, Array, DType, Shape, TensorDesc, get_dtype_name
from engine.ir.weight import Weight
from engine.ops.numerics import clamp_to_float16

SUFFIX = ".stagescope"
_INDEX_MEMBER = "compilation.json"
_WEIGHTS_MEMBER = "weights.bin"
_WEIGHT_ALIGNMENT_BYTES = 64
_ZIP_MAGIC = b"PK\3\4"
# A zip member's local header has a fixed part, which ends with the lengths of the name and extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")

_CONTAINER_NAMES: dict[type, str] = {tuple: "tuple", list: "list", set: "set", frozenset: "frozenset"}
# By class: the wire name, and a function that returns the field values in stored order.
_RECORD_ENCODERS = {
    schema.record_class: (schema.wire_name, attrgetter(*schema.attribute_names.values())) for schema in RECORD_SCHEMAS
}


def find_saved_compilation(source: object) -> Path | None:
    """Return the path of the saved compilation that `source` names, with or without its suffix, or else None."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source if os.path.isfile(source) else f"{source}{SUFFIX}")
    try:
        with path.open("rb") as file:
            if path.suffix == SUFFIX or (file.read(4) == _ZIP_MAGIC and _WEIGHTS_MEMBER.encode() in file.read(64)):
                return path
    except OSError, ValueError:
        pass
    return None


def write_saved_compilation(path: Path, saved: SavedCompilation) -> None:
    with open_atomic(path) as file:
        pack_saved_compilation(file, saved)


@pause_gc()
def pack_saved_compilation(file: IO[bytes], saved: SavedCompilation) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(_WEIGHTS_MEMBER, "w", force_zip64=True) as weights_file:
            encoder = _ObjectEncoder(weights_file)
            encoder.encode_item(saved)
        fields = {schema.wire_name: list(schema.attribute_names) for schema in RECORD_SCHEMAS}
        index = {"stagescope_compilation": FORMAT_VERSION, "fields": fields, "objects": encoder.objects}
        archive.writestr(_INDEX_MEMBER, json.dumps(index, separators=(",", ":")), zipfile.ZIP_DEFLATED, 1)


class _ObjectEncoder:
    """Builds the object table, with one entry for each distinct object, and writes weights to `weights_file`."""

    def __init__(self, weights_file: IO[bytes]) -> None:
        self.objects: list[list[Any]] = []
        self._weights_file = weights_file
        self._weights_size_bytes = 0
        # Each reference is kept with its object, so that the object's id() cannot be reused.
        self._references: dict[Hashable, tuple[list[int], object]] = {}

    def encode_item(self, value: Any) -> Any:
        """Return `value` if it is a scalar, and otherwise a reference to its entry."""
        value_type = type(value)
        if value is None or value_type in (str, int, float, bool):
            return value
        if isinstance(value, np.generic):
            return value.item()
        key: Any = (value_type, value) if value_type in (TensorDesc, Port) else id(value)
        if key not in self._references:
            self.objects.append(self._encode_entry(value))
            self._references[key] = [len(self.objects) - 1], value
        return self._references[key][0]

    def _encode_entry(self, value: Any) -> list[Any]:
        value_type = type(value)
        if value_type in _RECORD_ENCODERS:
            wire_name, get_field_values = _RECORD_ENCODERS[value_type]
            return [wire_name, *map(self.encode_item, get_field_values(value))]
        if isinstance(value, np.dtype):
            return ["dtype", "V0" if value == UNDEFINED else get_dtype_name(value)]
        if isinstance(value, Weight):
            return self._encode_weight(value)
        if isinstance(value, dict):
            return ["dict", *(self.encode_item(item) for pair in value.items() for item in pair)]
        return [_CONTAINER_NAMES[value_type], *map(self.encode_item, value)]

    def _encode_weight(self, weight: Weight) -> list[Any]:
        """A weight that is another one clamped to float16 is stored as a reference to that source."""
        dtype, shape = self.encode_item(weight.dtype), self.encode_item(weight.shape)
        if weight.is_clamped:
            return ["clamped", dtype, shape, self.encode_item(weight.sources[0])]
        if weight.missing_file or weight.dtype.kind == "O":
            return ["missing", dtype, shape, weight.missing_file or "the source model"]
        raw = np.ascontiguousarray(weight.load()).reshape(-1).view(UINT8)
        offset = self._weights_size_bytes
        padding_bytes = -len(raw) % _WEIGHT_ALIGNMENT_BYTES
        self._weights_file.write(raw.data)
        self._weights_file.write(bytes(padding_bytes))
        self._weights_size_bytes += len(raw) + padding_bytes
        return ["weight", dtype, shape, offset, len(raw), zlib.crc32(raw.data)]


@pause_gc()
def read_saved_compilation(path: Path) -> SavedCompilation:
    """Open the saved compilation at `path`. Its weights are memory-mapped, and verified when they are first loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX_MEMBER))
            member = archive.getinfo(_WEIGHTS_MEMBER)
        if (version := index["stagescope_compilation"]) > FORMAT_VERSION:
            raise ModelError(f"{path.name} has format version {version}, and needs a newer stagescope.")
        mapped = np.asarray(np.memmap(path, UINT8, "r"))
        header_size_bytes = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(mapped.data, member.header_offset))
        start = member.header_offset + header_size_bytes
        saved = _decode_objects(index, mapped[start : start + member.file_size], path)
        if isinstance(saved, SavedCompilation):
            return saved
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from error
    except zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, LookupError, TypeError, ValueError:
        pass
    raise ModelError(f"{path.name} is damaged, or is not a compilation that stagescope saved.")


def _build_record_decoder(schema: RecordSchema, wire_fields: Sequence[str]) -> Callable[..., Any]:
    """Return a constructor that takes the values of `wire_fields`, the fields that a file lists for this record."""
    attribute_names = [schema.attribute_names[name] for name in wire_fields]
    record_class: Callable[..., Any] = schema.record_class
    if attribute_names == schema.list_class_fields():
        return record_class
    return lambda *items: record_class(**dict(zip(attribute_names, items, strict=True)))


def _decode_objects(index: Mapping[str, Any], weights: Array, path: Path) -> object:
    """Decode the object table of `index`, and return its last object, which is the root."""
    file_name = path.name
    require_unchanged = create_mapping_guard(path)

    def decode_weight(dtype: DType, shape: Shape, offset: int, size_bytes: int, checksum: int) -> Weight:
        raw = weights[offset : offset + size_bytes]
        value = raw.view(dtype).reshape(shape)

        @cache
        def verify_checksum() -> None:
            if zlib.crc32(raw.data) != checksum:
                raise ModelError(f"{file_name} is damaged: a weight does not match its checksum.")

        def get_bytes() -> Array:
            require_unchanged()
            return raw

        def load_value() -> Array:
            require_unchanged()
            verify_checksum()
            return value

        return Weight(dtype, shape, load_value, supports_row_access=True, map_raw_bytes=get_bytes)

    def decode_missing_weight(dtype: DType, shape: Shape, source_name: str) -> Weight:
        def raise_missing() -> Array:
            raise MissingWeightsError(f"The weights in {source_name} were missing when {file_name} was saved.")

        return Weight(dtype, shape, raise_missing, missing_file=source_name)

    def decode_clamped_weight(dtype: DType, shape: Shape, source: Weight) -> Weight:
        return Weight(dtype, shape, clamp_to_float16, source, is_clamped=True, supports_row_access=True)

    decoders: dict[str, Callable[..., Any]] = {
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        "set": lambda *items: set(items),
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
        "dtype": np.dtype,
        "weight": decode_weight,
        "missing": decode_missing_weight,
        "clamped": decode_clamped_weight,
    }
    for schema in RECORD_SCHEMAS:
        if schema.wire_name in index["fields"]:
            decoders[schema.wire_name] = _build_record_decoder(schema, index["fields"][schema.wire_name])
    objects: list[Any] = []
    for kind, *items in index["objects"]:
        objects.append(decoders[kind](*[objects[item[0]] if type(item) is list else item for item in items]))
    return objects[-1]
