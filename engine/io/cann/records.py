"""Converting the protobuf messages of GE's IR to plain records."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from engine.errors import MissingWeightsError
from engine.io.cann.schema import FORMATS, UNKNOWN_FIELDS
from engine.ir.tensor import ND, UNDEFINED, Array, DType, TensorDesc, count_bytes, is_static
from engine.ir.weight import Weight
from engine.ops.numerics import from_bytes

Attrs = Mapping[str, Any]
_DTYPE_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "BF16": "bfloat16", "FLOAT8_E8M0": "float8_e8m0fnu"}
_DTYPE_NAMES |= {f"FLOAT{name}": f"float{name.lower()}fn" for name in ("6_E3M2", "6_E2M3", "4_E2M1")}
_DESC_FIELDS = {"dtype", "shape", "layout", "attr", "has_out_attr", UNKNOWN_FIELDS}
_ORIGIN_KEYS = ("origin_format", "origin_shape", "origin_data_type")


class GeTensor(NamedTuple):
    desc: TensorDesc
    other_fields: Attrs  # the fields and attributes that `desc` does not represent
    has_origin: bool


@dataclass(frozen=True, eq=False, slots=True)
class GeOp:
    name: str
    type: str
    inputs: tuple[str, ...]  # "producer:index"
    attrs: Attrs
    input_tensors: tuple[GeTensor, ...]
    output_tensors: tuple[GeTensor, ...]
    id: int = 0
    stream: int = 0
    input_offsets: tuple[int, ...] = ()
    output_offsets: tuple[int, ...] = ()
    workspaces: tuple[tuple[int, int], ...] = ()  # offset and size
    subgraphs: tuple[str, ...] = ()
    unknown_fields: tuple[str, ...] = ()  # the text of the fields that the schema lacks


class GeGraph(NamedTuple):
    name: str
    ops: list[GeOp]


@dataclass
class GeModel:
    graphs: list[GeGraph]  # the root graph is first
    attrs: Attrs = field(default_factory=dict)

    @property
    def ops(self) -> list[GeOp]:
        return [op for graph in self.graphs for op in graph.ops]


def parse_ge_dtype(name: str) -> DType:
    """Return the dtype for a GE name such as "DT_FLOAT", or UNDEFINED if numpy and ml_dtypes have none."""
    name = name.strip().upper().removeprefix("DT_")
    name = _DTYPE_NAMES.get(name, name.lower().removeprefix("q"))
    scalar_type = vars(ml_dtypes).get(name) or np.sctypeDict.get(name)
    # numpy also has names whose size depends on the platform, such as "int" and "long".
    has_fixed_size = name[-1:].isdigit() or name.endswith(("fn", "nu", "ol"))
    return np.dtype(scalar_type) if isinstance(scalar_type, type) and has_fixed_size else UNDEFINED


def build_tensor(ge_dtype: str, layout: str, shape: Iterable[int], fields: Attrs) -> GeTensor:
    """Build a tensor record. An origin dtype, shape or format that `fields` lacks defaults to the stored one."""
    dtype = parse_ge_dtype(ge_dtype)
    storage_shape = tuple(shape)
    storage_format = layout or ND
    origin_format = fields.get("origin_format")
    if origin_format in (None, "", "RESERVED", "FORMAT_RESERVED"):
        origin_format = FORMATS.get(fields.get("origin_format_for_int", -1), storage_format)
    origin_shape = fields.get("origin_shape")
    if not (origin_shape and isinstance(origin_shape, tuple) and all(type(size) is int for size in origin_shape)):
        origin_shape = storage_shape
    origin_dtype = parse_ge_dtype(str(fields.get("origin_data_type")))
    if origin_dtype == UNDEFINED:
        origin_dtype = dtype
    desc = TensorDesc(dtype, origin_dtype, origin_shape, str(origin_format), storage_shape, storage_format)
    other_fields = {key: value for key, value in fields.items() if key not in _ORIGIN_KEYS and value != ()}
    if dtype == UNDEFINED and ge_dtype != "DT_UNDEFINED":
        other_fields["dtype"] = ge_dtype
    return GeTensor(desc, other_fields, "origin_shape" in fields)


def decode_bytes(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def create_missing_weight(desc: TensorDesc) -> Weight:
    def raise_missing() -> Array:
        raise MissingWeightsError("The file does not have this constant's values.")

    return Weight(desc.dtype, desc.storage_shape, raise_missing, missing_file="the dump")


def _create_weight(desc: TensorDesc, raw: bytes | memoryview, require_unchanged: Callable[[], None]) -> Weight:
    """Return a lazy weight in the storage shape of `desc`, or a missing weight if `raw` does not hold its values."""
    shape = desc.storage_shape
    if desc.dtype == UNDEFINED or not is_static(shape):
        return create_missing_weight(desc)
    size_bytes = count_bytes(desc.dtype, shape)
    if not size_bytes or len(raw) < size_bytes:
        return create_missing_weight(desc)

    def load_value() -> Array:
        require_unchanged()
        return from_bytes(np.frombuffer(raw[:size_bytes], np.uint8), desc.dtype, shape)

    return Weight(desc.dtype, shape, load_value)


class IrReader:
    """Converts IR messages to records. Equal messages share one record, across files too."""

    def __init__(
        self,
        weights: bytes | memoryview = b"",
        decode_entry: Callable[[bytes, Any], tuple[str, Any]] | None = None,
        require_unchanged: Callable[[], None] = lambda: None,
    ) -> None:
        """`decode_entry` decompresses an attribute. `require_unchanged` checks the file that `weights` maps."""
        self._weights = weights
        self._decode_entry = decode_entry or (lambda key, value: (decode_bytes(key), value))
        self._require_unchanged = require_unchanged
        self._cache: dict[tuple[object, int], Any] = {}

    def read_model(self, message: Any) -> GeModel:
        graphs = [
            GeGraph(graph.name, [self._convert_cached(self._convert_op, op) for op in graph.op])
            for graph in message.graph
        ]
        attrs = self.read_attrs(message.attr)
        if message.unknown_fields:
            attrs[UNKNOWN_FIELDS] = tuple(message.unknown_fields)
        return GeModel(graphs, attrs)

    def read_attrs(self, entries: Iterable[Any]) -> dict[str, Any]:
        return dict(self._convert_cached(self._convert_entry, entry) for entry in entries)

    def _convert_cached[T](self, convert: Callable[[Any], T], message: Any) -> T:
        if (key := (type(message), hash(message.SerializeToString()))) not in self._cache:
            self._cache[key] = convert(message)
        return self._cache[key]  # type: ignore[no-any-return]

    def _convert_entry(self, entry: Any) -> tuple[str, Any]:
        kind = entry.value.WhichOneof("value")
        return self._decode_entry(entry.key, kind and self._convert_value(kind, getattr(entry.value, kind)))

    def _convert_value(self, kind: str, value: Any) -> Any:
        match kind:
            case "list":
                repeated_fields = [
                    (descriptor.name, items) for descriptor, items in value.ListFields() if descriptor.is_repeated
                ]
                return tuple(self._convert_value(name, item) for name, items in repeated_fields for item in items)
            case "s" | "expression":
                return decode_bytes(value)
            case "bt":
                return f"{len(value):,} bytes"
            case "td":
                return self._convert_tensor(value).desc
            case "t":
                offset = value.desc.data_offset
                size_bytes = value.desc.weight_size or value.desc.size
                raw = value.data or self._weights[offset : offset + size_bytes]
                return _create_weight(self._convert_tensor(value.desc).desc, raw, self._require_unchanged)
            case "func" | "na":
                return {"name": value.name, **self.read_attrs(value.attr)}
            case "g":
                return f"graph {value.name}"
            case "list_list_int":
                return tuple(tuple(row.list_i) for row in value.list_list_i)
            case "list_list_float":
                return tuple(tuple(row.list_f) for row in value.list_list_f)
        return value

    def _convert_tensor(self, message: Any) -> GeTensor:
        dtype_values = message.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number
        dtype = dtype_values[message.dtype].name if message.dtype in dtype_values else f"dtype {message.dtype}"
        fields = {
            descriptor.name: value for descriptor, value in message.ListFields() if descriptor.name not in _DESC_FIELDS
        }
        return build_tensor(dtype, message.layout, message.shape.dim, fields | self.read_attrs(message.attr))

    def _convert_op(self, op: Any) -> GeOp:
        input_tensors = tuple(self._convert_cached(self._convert_tensor, desc) for desc in op.input_desc)
        output_tensors = tuple(self._convert_cached(self._convert_tensor, desc) for desc in op.output_desc)
        binary_fields = (f"field {entry.field_number}: {entry.data!r:.400}" for entry in cast(Any, UnknownFieldSet(op)))
        return GeOp(
            name=op.name,
            type=op.type,
            inputs=tuple(op.input),
            attrs=self.read_attrs(op.attr),
            input_tensors=input_tensors,
            output_tensors=output_tensors,
            id=op.id,
            stream=op.stream_id,
            input_offsets=tuple(op.input_i),
            output_offsets=tuple(op.output_i),
            workspaces=tuple(zip(op.workspace, op.workspace_bytes, strict=False)),
            subgraphs=tuple(filter(None, op.subgraph_name)),
            unknown_fields=(*op.unknown_fields, *binary_fields),
        )
