"""Reading an .om file: a header, and for each model a table of partitions."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.errors import ModelError
from engine.io.cann.records import GeModel, IrReader, decode_bytes
from engine.io.cann.schema import get_message_classes

MAGIC = b"IMOD"
_HEADER_BYTES = 256
_FLOW_MODEL_TYPE = 3
_MULTI_MODEL_VERSION = 0x20000000  # from this version on, the header has a model count
_GRAPH_PARTITION, _WEIGHTS_PARTITION, _TASKS_PARTITION = 0, 1, 2


class GeTask(NamedTuple):
    type: int
    stream: int
    event: int
    op_id: int | None


class OmModel(NamedTuple):
    model: GeModel
    tasks: list[GeTask]
    partitions: list[tuple[int, int]]  # type and size


@dataclass
class Om:
    header: dict[str, Any]
    models: list[OmModel]  # the root first; the others repeat its subgraphs, with their tasks and weights


def read_om(data: memoryview, name: str, require_unchanged: Callable[[], None]) -> Om:
    """Parse `data`, the contents of the file `name`. `require_unchanged` is called before a weight is loaded."""
    if data[:4] != MAGIC or len(data) < _HEADER_BYTES:
        raise ModelError(f"{name} is not an offline model: it lacks the header that ATC writes.")
    (version,) = struct.unpack_from("<I", data, 8)
    is_encrypted = data[80]
    model_type = data[82]
    (model_length,) = struct.unpack_from("<Q", data, 184)
    if is_encrypted:
        raise ModelError(f"{name} is encrypted. Build it again without encryption to open it.")
    if version >= _MULTI_MODEL_VERSION:
        model_count = max(struct.unpack_from("<I", data, 156)[0], 1)
        platform = data[160:180]
    else:
        model_count = 1
        platform = data[156:176]
    is_64_bit = bool(model_length) or model_type == _FLOW_MODEL_TYPE
    header = {
        "header_version": hex(version),
        "model_type": model_type,
        "table": "64-bit" if is_64_bit else "32-bit",
        "name": _decode_c_string(data[84:116]),
        "platform": _decode_c_string(platform),
    }
    size_error = ModelError(f"{name} is truncated, or is not for an Ascend chip: its partitions do not fit the file.")
    table_entry = struct.Struct("<I4xQQ" if is_64_bit else "<III")
    models = []
    position = _HEADER_BYTES
    for _ in range(model_count):
        table_start = position + (8 if is_64_bit else 4)
        table_end = table_start + table_entry.size * int.from_bytes(data[position : position + 4], "little")
        if table_end > len(data):
            raise size_error
        table = list(table_entry.iter_unpack(data[table_start:table_end]))
        partitions = {kind: data[table_end + offset : table_end + offset + size] for kind, offset, size in table}
        position = table_end + sum(size for *_, size in table)
        if position > len(data) or _GRAPH_PARTITION not in partitions:
            raise size_error
        tasks = get_message_classes()["ModelTaskDef"].FromString(partitions.get(_TASKS_PARTITION, b"")).task
        model_def = get_message_classes()["ModelDef"].FromString(partitions[_GRAPH_PARTITION])
        model = _convert_model(model_def, partitions.get(_WEIGHTS_PARTITION, b""), require_unchanged)
        models.append(OmModel(model, list(map(_convert_task, tasks)), [(kind, size) for kind, _, size in table]))
    return Om(header, models)


def _decode_c_string(raw: memoryview) -> str:
    return decode_bytes(bytes(raw).partition(b"\0")[0])


def _find_op_index(task: Any) -> int | None:
    for field_name in ("kernel", "kernel_with_handle"):
        if task.HasField(field_name):
            return int(getattr(task, field_name).context.op_index)
    for field_name in ("kernel_ex", "kernel_hccl", "event_ex", "memcpy_async"):
        if task.HasField(field_name):
            return int(getattr(task, field_name).op_index)
    return None


def _convert_task(task: Any) -> GeTask:
    return GeTask(task.type, task.stream_id, task.event_id, _find_op_index(task))


def _convert_model(message: Any, weights: bytes | memoryview, require_unchanged: Callable[[], None]) -> GeModel:
    """Convert a ModelDef. In a compressed one, attribute names and some string values are indices into tables."""
    model_attrs = IrReader().read_attrs(message.attr)
    names = model_attrs.get("attr_name_enum") or ()
    strings = model_attrs.get("attr_value_enum") or ()
    has_string_value = model_attrs.get("attrs_use_string_value") or ()
    is_compressed = model_attrs.get("om_compress_version") == 1

    def decode_entry(key: bytes, value: Any) -> tuple[str, Any]:
        if not (is_compressed and key.startswith(b"\0")):
            return decode_bytes(key), value
        # The index is little-endian base 127, with 1 added to each digit.
        index = sum((digit - 1) * 127**exponent for exponent, digit in enumerate(key[1:]))
        if has_string_value[index]:
            value = tuple(strings[item] for item in value) if isinstance(value, tuple) else strings[value]
        return names[index], value

    return IrReader(weights, decode_entry, require_unchanged).read_model(message)
