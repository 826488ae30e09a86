"""Activations as tables. float16 has 65,536 values, so a kernel of one tensor can be run once, on all of them."""

import math
from dataclasses import replace

import numpy as np

from engine.compiler.schedule.plan import Operand, Task
from engine.emulator.kernels import run_kernel
from engine.emulator.memory.arenas import Memory
from engine.ir.graph import Node
from engine.ir.tensor import BOOL, FLOAT16, Array
from engine.ops.numerics import widen_float
from engine.ops.registry import OPS
from engine.target.chip import Chip

_FLOAT16_VALUE_COUNT = 1 << 16
_MIN_ELEMENTS, _MIN_PASSES = _FLOAT16_VALUE_COUNT // 2, 4  # below these, computing is as quick
_UNSAFE = _FLOAT16_VALUE_COUNT - 1  # the entry of a value that is not finite on its way, and so may have to be reported


class ActivationTables:
    def __init__(self, memory: Memory, chip: Chip) -> None:
        self._memory, self._chip = memory, replace(chip, saturates=False)
        self._tables: dict[int, Array | None] = {}  # by node

    def look_up_results(self, task: Task) -> list[Array] | None:
        """Return the bit-exact results of `task` from its lookup table, or None if the kernel must run."""
        if len(task.writes) != 1 or math.prod(task.writes[0].desc.origin_shape) < _MIN_ELEMENTS:
            return None
        tensor_operands = [operand for operand in task.reads if operand and not _is_scalar(operand)]
        if len(tensor_operands) != 1 or tensor_operands[0].desc.dtype != FLOAT16:
            return None
        if task.node.id not in self._tables:
            self._tables[task.node.id] = self._build_table(task) if _should_tabulate(task.node) else None
        if (table := self._tables[task.node.id]) is None:
            return None
        result_bits = table.take(self._memory.read(tensor_operands[0]).view(np.uint16), mode="wrap")
        return (
            [result_bits.view(FLOAT16).reshape(task.writes[0].desc.origin_shape)]
            if result_bits.max() < _UNSAFE
            else None
        )

    def _build_table(self, task: Task) -> Array:
        all_values = widen_float(np.arange(_FLOAT16_VALUE_COUNT, dtype=np.uint16).view(FLOAT16))
        is_safe = np.isfinite(all_values)

        def mark_non_finite(_: Node, __: int, value: Array) -> None:
            np.logical_and(is_safe, np.isfinite(value).ravel(), out=is_safe)

        def get_input(operand: Operand) -> Array:
            if _is_scalar(operand):
                return self._memory.read(operand, wide=True)
            return all_values.reshape(*[1] * (len(operand.desc.origin_shape) - 1), -1)

        (result,) = run_kernel(
            task.node, [operand and get_input(operand) for operand in task.reads], self._chip, [], mark_non_finite
        )
        mark_non_finite(task.node, 0, result)
        return np.where(is_safe, result.view(np.uint16).ravel(), _UNSAFE)


def _is_scalar(operand: Operand) -> bool:
    return operand.space == "weight" and math.prod(operand.desc.origin_shape) == 1


def _should_tabulate(node: Node) -> bool:
    """Exclude plugin ops (may print), compiler ops (may use axes), integer ops (may raise) and cheap kernels."""
    ops = [OPS[member.op] for member in node.members]
    return (
        node.outputs[0].dtype == FLOAT16
        and all(member.outputs[0].dtype in (FLOAT16, BOOL) for member in node.members)
        and all((op.kind, op.source) == ("elementwise", "own") for op in ops)
        and sum(1 if callable(op.passes) else op.passes for op in ops) >= _MIN_PASSES
    )
