"""Op stores: the dtypes and formats in which a chip's AI Core can run each op."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine.errors import OptionError, format_unknown_name
from engine.ir.graph import Node
from engine.ir.tensor import (
    C1HWNCOC0,
    FILTER_FORMATS,
    FRACTAL_NZ,
    HEAVY_FORMATS,
    NC1HWC0,
    NCDHW,
    NCHW,
    ND,
    NDC1HWC0,
    DType,
    TensorDesc,
)
from engine.ops.registry import OPS, get_ge_type
from engine.target.chip import Chip
from engine.target.format_patterns import PATTERNS, FormatPattern, reduces_blocked_axis
from engine.target.storage_formats import can_block, get_default_c0, to_blocked_desc

_STORE_DIRECTORY = Path(__file__).parent / "stores"
# The schema of an [[ops]] table, which stores/vector.toml documents.
_ENTRY_KEYS = ("types", "rows", "pattern", "heavy", "aclnn", "dtypes", "result", "inputs", "output", "c0")
_INPUT_FORMATS = (ND, *HEAVY_FORMATS)
_OUTPUT_FORMATS = (ND, NC1HWC0, NDC1HWC0, FRACTAL_NZ)
_C0_VALUES = (0, 8, 16, 32)


class FormatAssignment(NamedTuple):
    """A node's tensors in the formats of one kernel."""

    input_descs: tuple[TensorDesc | None, ...]
    outputs: tuple[TensorDesc, ...]


class KernelDtypes(NamedTuple):
    """A kernel's input dtype, and its dtype for the outputs whose origin dtype is that of the input."""

    input_dtype: DType
    output_dtype: DType


def get_dtype_selector(node: Node) -> TensorDesc:
    """Return the tensor whose dtype selects the kernel of `node`."""
    op = OPS[node.op]
    return node.outputs[0] if op.typed_by_output else node.get_input_desc(op.typed)


def get_kernel_dtypes(node: Node) -> KernelDtypes:
    """Return the current kernel dtypes of `node`."""
    selector = get_dtype_selector(node)
    output = node.outputs[0]
    return KernelDtypes(
        selector.dtype, output.dtype if output.origin_dtype == selector.origin_dtype else selector.dtype
    )


@dataclass(frozen=True)
class OpStoreRow:
    """One combination of formats, and the dtypes that support it."""

    types: tuple[KernelDtypes, ...]
    inputs: tuple[str, ...] = ()  # the formats of the leading inputs
    output: str = ND
    c0: int = 0

    def assign_formats(self, node: Node, c0: int = 0) -> FormatAssignment | None:
        """Return the tensors of `node` in this row's formats, or None if their shapes do not allow it."""
        return _assign_formats(node, dict(enumerate(self.inputs)), self.output, self.c0 or c0)


@dataclass(frozen=True)
class OpStoreEntry:
    """The kernels of one op type."""

    rows: tuple[OpStoreRow, ...]
    pattern: FormatPattern | None
    is_heavy: bool
    is_aclnn_only: bool  # only the single-op library has the op

    def get_supported_dtypes(self, node: Node) -> list[KernelDtypes]:
        """Return the dtypes of the rows whose formats are valid for the shapes of `node`."""
        is_valid_by_formats: dict[tuple[str, ...], bool] = {(ND,): True}
        supported: list[KernelDtypes] = []
        for row in self.rows:
            formats = (*row.inputs, row.output)
            if formats not in is_valid_by_formats:
                is_valid_by_formats[formats] = bool(row.assign_formats(node))
            if is_valid_by_formats[formats]:
                supported += row.types
        return supported

    def find_rows(self, node: Node) -> list[OpStoreRow]:
        """Return the rows that match the current dtypes and the shapes of `node`."""
        dtypes = get_kernel_dtypes(node)
        return [row for row in self.rows if dtypes in row.types and row.assign_formats(node)]

    def iter_format_assignments(self, node: Node, storage_format: str, c0: int) -> Iterator[FormatAssignment]:
        """Yield each assignment of formats with which `node` can use a heavy format."""
        if self.pattern is None:
            for row in self.find_rows(node):
                if assignment := row.assign_formats(node, c0):
                    yield assignment
            return
        if storage_format in FILTER_FORMATS:
            return
        first_input = node.get_input_desc(0)
        if can_block(first_input, storage_format) and reduces_blocked_axis(
            node, to_blocked_desc(first_input, storage_format)
        ):
            output_format = ND
        elif all(_supports_format(desc, storage_format) for desc in node.outputs):
            output_format = storage_format
        else:
            return
        slots = self.pattern(node, storage_format, c0 or get_default_c0(get_dtype_selector(node).dtype))
        if slots is None:
            return
        if assignment := _assign_formats(node, dict.fromkeys(slots, storage_format), output_format, c0):
            yield assignment


@dataclass(frozen=True)
class OpStore:
    entries: Mapping[str, OpStoreEntry]  # by GE op type
    float_dtypes: tuple[DType, ...]
    cube_dtypes: tuple[DType, ...]
    mixed_precision_lists: Mapping[
        str, str
    ]  # by op type, its mixed precision list: "white" or "black"; other types are gray

    def find_entry(self, node: Node) -> OpStoreEntry | None:
        return self.entries.get(get_ge_type(node))


def get_op_store(chip: Chip) -> OpStore:
    return _load_store(chip.store, chip.custom_store_text)


def _read_store_file(name: str) -> dict[str, Any]:
    return tomllib.loads((_STORE_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _load_store(family_name: str, chip_file_text: str) -> OpStore:
    """Merge the shared entries, those of the family, and those of a user's chip file. Later entries override."""
    shared = _read_store_file("vector")
    family = _read_store_file(family_name)
    op_types = {name for op in OPS.values() for name in op.ge_names}
    entries = {}
    try:
        for table in (*shared["ops"], *family["ops"], *tomllib.loads(chip_file_text).get("ops", ())):
            entry = _parse_entry(table, family["floats"])
            for name in _require_list(table, "types"):
                entries[_require_known("op type", name, op_types)] = entry
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"It has no {error}." if isinstance(error, KeyError) else str(error)
        raise OptionError(f"An [[ops]] entry of the chip file cannot be read. {problem}") from error
    mixlists = dict.fromkeys(family["white_list"], "white") | dict.fromkeys(family["black_list"], "black")
    return OpStore(
        entries, tuple(map(np.dtype, family["floats"])), tuple(map(np.dtype, family["cube_dtypes"])), mixlists
    )


def _require_known[T](noun: str, value: T, allowed: Collection[Any]) -> T:
    if value not in allowed:
        raise ValueError(format_unknown_name(noun, str(value), map(str, sorted(allowed))))
    return value


def _require_list(table: Mapping[str, Any], key: str) -> list[str]:
    names = table[key]
    if not isinstance(names, list):
        raise ValueError(f"Its {key} must be a list.")
    return names


def _parse_entry(table: Mapping[str, Any], float_names: list[str]) -> OpStoreEntry:
    rows = tuple(_parse_row(row_table, float_names) for row_table in table.get("rows", [table]))
    pattern = PATTERNS[_require_known("pattern", table["pattern"], PATTERNS)] if "pattern" in table else None
    return OpStoreEntry(rows, pattern, table.get("heavy", False), table.get("aclnn", False))


def _parse_row(table: Mapping[str, Any], float_names: list[str]) -> OpStoreRow:
    for key in table:
        _require_known("key", key, _ENTRY_KEYS)
    dtype_names = []
    for name in _require_list(table, "dtypes"):
        dtype_names += float_names if name == "floats" else [name]
    result_name = table.get("result")
    if result_name == "int32":  # the op itself declares an int32 result, so the row need not
        result_name = None
    input_formats = tuple(_require_known("format", name, _INPUT_FORMATS) for name in table.get("inputs", ()))
    output_format = _require_known("format", table.get("output", ND), _OUTPUT_FORMATS)
    dtypes = tuple(KernelDtypes(np.dtype(name), np.dtype(result_name or name)) for name in dtype_names)
    return OpStoreRow(dtypes, input_formats, output_format, int(_require_known("c0", table.get("c0", 0), _C0_VALUES)))


def _supports_format(desc: TensorDesc, storage_format: str) -> bool:
    required_origin_format = {NC1HWC0: NCHW, NDC1HWC0: NCDHW}.get(storage_format, desc.origin_format)
    return can_block(desc, storage_format) and desc.origin_format == required_origin_format


def _select_c0(desc: TensorDesc, c0: int) -> int:
    """Return `c0`, or 0 (the default) if `c0` is 8, which only 4-byte dtypes support."""
    return 0 if c0 == 8 and desc.dtype.itemsize < 4 else c0


def _assign_formats(
    node: Node, input_formats: Mapping[int, str], output_format: str, c0: int
) -> FormatAssignment | None:
    input_descs = [desc.with_origin_layout() if desc and desc.is_blocked else desc for desc in node.input_descs]
    group_count = node.attrs.get("group", 1)
    for slot, storage_format in input_formats.items():
        desc = input_descs[slot] if slot < len(input_descs) else None
        if storage_format == ND or not desc:
            continue
        if not can_block(desc, storage_format) or (storage_format == C1HWNCOC0 and group_count != desc.origin_shape[0]):
            return None
        filter_groups = group_count if storage_format in FILTER_FORMATS else 1
        input_descs[slot] = to_blocked_desc(desc, storage_format, _select_c0(desc, c0), filter_groups)
    if output_format == ND:
        return FormatAssignment(tuple(input_descs), tuple(desc.with_origin_layout() for desc in node.outputs))
    if not all(_supports_format(desc, output_format) for desc in node.outputs):
        return None
    if (
        node.op in ("Resize", "Upsample")
        and node.get_input_desc(0).origin_shape[:2] != node.outputs[0].origin_shape[:2]
    ):
        return None
    output_descs = tuple(to_blocked_desc(desc, output_format, _select_c0(desc, c0)) for desc in node.outputs)
    return FormatAssignment(tuple(input_descs), output_descs)
