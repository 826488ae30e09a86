"""Running one kernel: computing in float32, and rounding each result as the chip does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.errors import format_count
from engine.ir.graph import DATA, FUSED, NET_OUTPUT, Node, Port
from engine.ir.marks import STORAGE_AXES
from engine.ir.tensor import FLOAT16, Array, TensorDesc
from engine.ops.evaluate import call_kernel, takes_raw_values
from engine.ops.numerics import FLOAT16_MAX, FLOAT16_OVERFLOW, convert_dtype, fits_float16, widen_float
from engine.target.chip import AI_CORE, Chip
from engine.target.storage_formats import pack, unpack

DumpCallback = Callable[[Node, int, Array], None]  # a kernel, one of its outputs, and the value read back from memory


class Overflow(NamedTuple):
    node: Node
    element_count: int
    peak: float  # the largest magnitude, or NaN if all the values are NaN

    @property
    def text(self) -> str:
        values = format_count(self.element_count, "value")
        if math.isnan(self.peak):
            return f"{values} became NaN, from operands outside its domain or ones that float16 had rounded to zero"
        return f"float16 overflow in {values} (maximum {self.peak:.3g}, limit {FLOAT16_MAX:.0f})"


def needs_wide_inputs(node: Node) -> bool:
    """Return whether the kernel of `node` takes its operands in at least float32."""
    return node.op == FUSED or not takes_raw_values(node)


def run_kernel(
    node: Node,
    inputs: Sequence[Array | None],
    chip: Chip,
    overflows: list[Overflow],
    member_dump: DumpCallback | None = None,
) -> list[Array]:
    """Return the results in origin layout and device dtype. `member_dump` receives those of fused members."""
    if node.op != FUSED:
        kernel = _reduce_stored if STORAGE_AXES in node.marks else call_kernel
        results = zip(kernel(node, inputs), node.outputs, strict=True)
        return [_round_output(value, desc, node, inputs, chip, overflows) for value, desc in results]
    values: dict[Port | None, Array | None] = {None: None}
    for member in node.subgraphs["body"]:
        if member.op == DATA:
            values[member.get_port()] = inputs[member.attrs["index"]]
        elif member.op != NET_OUTPUT:
            operands = [None if (value := values[port]) is None else widen_float(value) for port in member.inputs]
            values[member.get_port()] = result = run_kernel(member, operands, chip, overflows)[0]
            if member_dump:
                member_dump(member, 0, result)
    return [np.asarray(values[port]) for port in member.inputs]


def _reduce_stored(node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    stored, result = pack(np.asarray(inputs[0]), node.get_input_desc(0)), node.outputs[0]
    (value,) = call_kernel(replace(node, attrs={"axes": node.marks[STORAGE_AXES], "keepdims": 1}), [stored])
    return [unpack(value, result)]


def _round_output(
    value: Array, desc: TensorDesc, node: Node, inputs: Sequence[Array | None], chip: Chip, overflows: list[Overflow]
) -> Array:
    if desc.dtype != FLOAT16 or value.dtype == FLOAT16 or fits_float16(value):
        return convert_dtype(value, desc.dtype)
    overflowed = np.abs(value[~(np.abs(value) < FLOAT16_OVERFLOW)])
    if not _is_overflow_inherited(node, inputs):
        overflows.append(Overflow(node, overflowed.size, float(np.fmax.reduce(overflowed))))
    if chip.saturates and node.engine == AI_CORE:
        value = np.asarray(np.clip(np.nan_to_num(value), -FLOAT16_MAX, FLOAT16_MAX))
    return convert_dtype(value, FLOAT16)


def _is_overflow_inherited(node: Node, inputs: Sequence[Array | None]) -> bool:
    """Return whether an input is already NaN or at the float16 limit, as an attention mask is."""
    for value, desc in zip(inputs, node.input_descs, strict=True):
        if not desc or value is None:
            continue
        if desc.dtype == FLOAT16:
            if not (np.abs(value) < FLOAT16_MAX).all():
                return True
        elif np.isnan(value).any():
            return True
    return False
