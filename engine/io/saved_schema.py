"""The schema of a saved compilation: the wire names of its records and of their fields.

Wire names are part of the file format and never change. To rename a class or a field in Python, change only the class
or the attribute name (the value of a pair) in `RECORD_SCHEMAS`. A new field needs a default, so that older files open.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.compiler.schedule.plan import Buffer, ExternalWeight, Hazard, Operand, Plan, Sync, Task, TensorSlice
from engine.ir.events import Event, NodeReplacement, Rewire
from engine.ir.graph import Graph, Node, Port
from engine.ir.history import Stage
from engine.ir.tensor import Shape, TensorDesc
from engine.target.cost import Traffic
from engine.target.tiling import Tiling

FORMAT_VERSION = 1


class SavedCompilation(NamedTuple):
    """The root record of a saved compilation."""

    flags: Mapping[str, str]
    files: Mapping[str, str]  # the text of each option file, by flag
    sample_shapes: Mapping[str, Shape]
    notes: list[str]
    plugin_ops: list[str]
    stages: list[Stage]
    plan: Plan


@dataclasses.dataclass(frozen=True)
class RecordSchema:
    """The stored form of `record_class`, which is a dataclass or a named tuple."""

    wire_name: str
    record_class: Any
    attribute_names: Mapping[str, str]  # by wire field name, in stored order

    def __post_init__(self) -> None:
        field_names, attribute_names = self.list_class_fields(), list(self.attribute_names.values())
        if sorted(field_names) != sorted(attribute_names):
            raise TypeError(
                f"The schema of the stored record {self.wire_name} has the attributes {attribute_names}; "
                f"expected the fields of {self.record_class.__name__}, which are {field_names}."
            )

    def list_class_fields(self) -> list[str]:
        """Return the field names of `record_class`, in the order of its constructor's parameters."""
        if dataclasses.is_dataclass(self.record_class):
            return [field.name for field in dataclasses.fields(self.record_class)]
        return list(self.record_class._fields)


RECORD_SCHEMAS = (
    RecordSchema("Saved", SavedCompilation, {
        "flags": "flags",
        "files": "files",
        "sample_shapes": "sample_shapes",
        "notes": "notes",
        "plugin_ops": "plugin_ops",
        "stages": "stages",
        "plan": "plan",
    }),
    RecordSchema("Stage", Stage, {
        "name": "name",
        "graph": "graph",
        "events": "events",
        "seconds": "duration_seconds",
        "checkpoint": "checkpoint",
    }),
    RecordSchema("Graph", Graph, {
        "name": "name",
        "nodes": "nodes",
    }),
    RecordSchema("Node", Node, {
        "id": "id",
        "name": "name",
        "op": "op",
        "inputs": "inputs",
        "outputs": "outputs",
        "attrs": "attrs",
        "scope": "scope",
        "wants": "input_descs",
        "engine": "engine",
        "after": "control_inputs",
        "subgraphs": "subgraphs",
        "marks": "marks",
    }),
    RecordSchema("Port", Port, {
        "node": "node",
        "output": "output",
    }),
    RecordSchema("TensorDesc", TensorDesc, {
        "dtype": "dtype",
        "origin_dtype": "origin_dtype",
        "origin_shape": "origin_shape",
        "origin_format": "origin_format",
        "storage_shape": "storage_shape",
        "storage_format": "storage_format",
        "groups": "groups",
    }),
    RecordSchema("Event", Event, {
        "kind": "kind",
        "rule": "rule",
        "reason": "reason",
        "nodes": "nodes",
        "steps": "steps",
        "merged": "merged",
        "spawned": "derived",
        "place": "body_key",
        "is_copy": "is_copy",
    }),
    RecordSchema("Swap", NodeReplacement, {
        "before": "before",
        "after": "after",
    }),
    RecordSchema("Rewire", Rewire, {
        "node": "node",
        "slot": "slot",
        "old": "old",
        "new": "new",
    }),
    RecordSchema("Plan", Plan, {
        "is_dynamic": "is_dynamic",
        "bodies": "bodies",
        "kernels": "kernels",
        "streams": "streams",
        "logical": "split_origins",
        "user_labels": "user_labels",
        "custom_streams": "custom_streams",
        "signal": "signal",
        "syncs": "syncs",
        "attached": "attached_streams",
        "cleared_first": "precleared_kernels",
        "traffic": "traffic",
        "cache_tasks": "cache_tasks",
        "unlaunched": "shared_launch_ids",
        "buffers": "buffers",
        "sizes": "sizes",
        "scratch": "workspaces",
        "overwrites": "in_place_slots",
        "lower_bound": "lower_bound_bytes",
        "fixed_bytes": "fixed_bytes",
        "fixed_ranges": "fixed_ranges",
        "const_bytes": "const_bytes",
        "external": "external_weights",
        "shortfall": "out_of_memory_error",
        "hazards": "hazards",
        "tasks": "tasks",
        "inputs": "inputs",
        "outputs": "outputs",
    }),
    RecordSchema("Buffer", Buffer, {
        "tensor": "tensor",
        "space": "space",
        "offset": "offset",
        "size": "size_bytes",
        "first": "first_position",
        "last": "last_position",
    }),
    RecordSchema("Operand", Operand, {
        "space": "space",
        "offset": "offset",
        "desc": "desc",
        "tensor": "tensor",
        "part": "tensor_slice",
    }),
    RecordSchema("Part", TensorSlice, {
        "start": "start_offset",
        "rows": "row_count",
        "pitch": "pitch_bytes",
    }),
    RecordSchema("Sync", Sync, {
        "event": "event",
        "sender": "sender",
        "receiver": "receiver",
        "why": "reason",
        "is_redundant": "is_redundant",
    }),
    RecordSchema("Task", Task, {
        "stream": "stream",
        "kind": "kind",
        "node": "node",
        "event": "event",
        "reads": "reads",
        "writes": "writes",
        "targets": "targets",
        "copy": "copy",
        "action": "action",
        "traffic": "traffic",
        "workspace": "workspace",
        "overwrites": "in_place_slot",
        "is_launched": "is_launched",
    }),
    RecordSchema("Traffic", Traffic, {
        "weights": "weight_bytes",
        "others": "activation_bytes",
        "cached": "cached_bytes",
        "prefetched": "prefetched_bytes",
    }),
    RecordSchema("Tiling", Tiling, {
        "unit": "unit",
        "tile": "tile",
        "tiles": "tiles",
        "block_dim": "block_dim",
        "cycles": "cycles",
        "is_atomic": "is_atomic",
        "extra_cores": "extra_cores",
    }),
    RecordSchema("Hazard", Hazard, {
        "kind": "kind",
        "text": "text",
        "tasks": "tasks",
    }),
    RecordSchema("ExternalWeight", ExternalWeight, {
        "tensor": "tensor",
        "path": "path",
        "size": "size_bytes",
        "offset": "offset",
        "sha256": "sha256",
    }),
)  # fmt: skip
