"""The difference between two snapshots, node by node and field by field."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.ir.graph import DATA, Graph, Node, NodeId
from engine.ir.tensor import TensorDesc, format_shape, get_dtype_name, is_static
from engine.ir.weight import Weight


class FieldChange(NamedTuple):
    field: str
    before: str
    after: str


@dataclass(frozen=True)
class Diff:
    added: set[NodeId]
    removed: set[NodeId]
    changed: set[NodeId]
    rewired: set[NodeId]  # only the source of an incoming edge differs

    @property
    def ids_by_status(self) -> dict[str, set[NodeId]]:
        """The four sets, keyed by the status that users see."""
        return {"added": self.added, "removed": self.removed, "changed": self.changed, "rewired": self.rewired}


def diff_graphs(before: Graph, after: Graph) -> Diff:
    """Compare two snapshots, matching nodes by id."""
    changed, rewired = set(), set()
    for node in after:
        old = before.nodes.get(node.id, node)
        if old is node:
            continue
        if _has_field_changes(old, node):
            changed.add(node.id)
        elif (old.inputs, old.control_inputs) != (node.inputs, node.control_inputs):
            rewired.add(node.id)
    return Diff(set(after.nodes) - set(before.nodes), set(before.nodes) - set(after.nodes), changed, rewired)


def _has_field_changes(before: Node, after: Node) -> bool:
    return next(iter_field_changes(before, after), None) is not None


def iter_field_changes(before: Node, after: Node) -> Iterator[FieldChange]:
    """Yield the differences between two versions of a node, except for the sources of its edges."""
    if before.op != after.op:
        yield FieldChange("op", before.op or "none", after.op or "none")
    if before.engine != after.engine:
        yield FieldChange("engine", before.engine or "none", after.engine or "none")
    if len(before.inputs) != len(after.inputs):
        yield FieldChange("inputs", str(len(before.inputs)), str(len(after.inputs)))
    if before.attrs is not after.attrs:
        yield from _iter_mapping_changes(before.attrs, after.attrs)
    if before.marks is not after.marks:
        yield from _iter_mapping_changes(before.marks, after.marks)
    for name, body in after.subgraphs.items():
        old_body = before.subgraphs.get(name, body)
        if old_body is body:
            continue
        counts = [f"{len(ids)} {status}" for status, ids in diff_graphs(old_body, body).ids_by_status.items() if ids]
        if counts:
            yield FieldChange(name, f"{len(old_body)} nodes", ", ".join(counts))
    for side, old_descs, new_descs in (
        ("input", before.input_descs, after.input_descs),
        ("output", before.outputs, after.outputs),
    ):
        for slot, (old, new) in enumerate(zip(old_descs, new_descs, strict=False)):
            if not old or not new or old == new:
                continue
            # A shape that is unknown on one side is not a change of the node, unless the node is a graph input.
            if after.op == DATA or is_static(old.origin_shape + new.origin_shape):
                yield from _iter_tensor_changes(f"{side} {slot}", old, new)


def _iter_mapping_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[FieldChange]:
    for key in dict.fromkeys([*before, *after]):
        old, new = format_attribute_value(before.get(key)), format_attribute_value(after.get(key))
        if old != new:
            yield FieldChange(key, old, new)


def format_attribute_value(value: object) -> str:
    """Format an attribute value for display."""
    if value is None:
        return "unset"
    if isinstance(value, Weight):
        return f"{get_dtype_name(value.dtype)} {format_shape(value.shape)}"
    if isinstance(value, Node | Graph):
        return value.name
    if type(value) is tuple:
        return "[" + ", ".join(map(format_attribute_value, value)) + "]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _iter_tensor_changes(label: str, before: TensorDesc, after: TensorDesc) -> Iterator[FieldChange]:
    if before.dtype != after.dtype:
        yield FieldChange(f"{label} dtype", get_dtype_name(before.dtype), get_dtype_name(after.dtype))
    if before.storage_format != after.storage_format:
        yield FieldChange(f"{label} format", before.storage_format, after.storage_format)
    if before.storage_shape != after.storage_shape:
        yield FieldChange(f"{label} shape", format_shape(before.storage_shape), format_shape(after.storage_shape))
