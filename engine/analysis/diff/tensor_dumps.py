"""Comparison of two sets of tensors that a device dumped."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from engine.analysis.accuracy.statistics import compute_relative_error
from engine.io.cann.tensor_dumps import DeviceTensor


@dataclass(frozen=True)
class TensorDumpComparison:
    relative_errors: dict[str, float]  # of B against A, for each tensor name on both sides
    only_a: list[str]
    only_b: list[str]


def compare_tensor_dumps(a: Iterable[DeviceTensor], b: Iterable[DeviceTensor]) -> TensorDumpComparison:
    """Match the tensors by op, side, slot and execution number, and compute the relative L2 error of each pair."""
    a_tensors, b_tensors = _index_tensors(a), _index_tensors(b)
    return TensorDumpComparison(
        relative_errors={
            name: compute_relative_error(b_tensors[name].read_value(), tensor.read_value())
            for name, tensor in a_tensors.items()
            if name in b_tensors
        },
        only_a=[name for name in a_tensors if name not in b_tensors],
        only_b=[name for name in b_tensors if name not in a_tensors],
    )


def _index_tensors(tensors: Iterable[DeviceTensor]) -> dict[str, DeviceTensor]:
    """Return `tensors` by unique name. An op that ran several times, as in a loop, has one dump per execution."""
    tensors_by_name = {}
    execution_counts = Counter[str]()
    for tensor in tensors:
        name = f"{tensor.op_name} {tensor.side} {tensor.slot}"
        execution_counts[name] += 1
        if execution_counts[name] > 1:
            name += f" (execution {execution_counts[name]})"
        tensors_by_name[name] = tensor
    return tensors_by_name
