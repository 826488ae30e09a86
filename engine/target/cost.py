"""The cost model of a kernel: launch overhead, plus the longer of compute time and memory time."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from engine.ir.graph import Node
from engine.ir.tensor import TensorDesc
from engine.ops.registry import get_attr, get_ge_type, get_op_kind
from engine.target.chip import AI_CPU, DSA, HCCL, Chip, load_chip, read_bundled_calibration
from engine.target.fitted_cost import (
    BYTES_PER_US,
    OVERHEAD_US,
    PRODUCTS_PER_US,
    ProfiledKernel,
    ProfiledTensor,
    compute_base_terms,
    compute_factors,
    parse_calibration,
)
from engine.target.tiling import compute_default_tiling, count_operations, get_cube_work, get_tiling

# These are estimates, not measurements.
_UNPLANNED_HIT_RATE = 0.5  # for tensors that fit the L2 cache but have no allocation in it
_DSA_LAUNCH_US = 5.0
_DSA_OPS_PER_US = 200_000
_HCCL_LAUNCH_US = 10.0
_RING_STEP_US = 2.0
_LINK_BYTES_PER_US = 20_000

_MAX_TENSOR_BYTES = 1 << 48


class Cost(NamedTuple):
    launch_us: float
    compute_us: float = 0.0
    memory_us: float = 0.0
    moved_bytes: int = 0

    @property
    def total_us(self) -> float:
        return self.launch_us + max(self.compute_us, self.memory_us)

    @property
    def bound(self) -> Literal["launch", "compute", "memory"]:
        if self.launch_us >= max(self.compute_us, self.memory_us):
            return "launch"
        return "compute" if self.compute_us >= self.memory_us else "memory"


class Traffic(NamedTuple):
    """The bytes that a kernel reads and writes."""

    weight_bytes: int
    activation_bytes: int
    cached_bytes: int | None = None  # the activation bytes that are allocated in L2; None if L2 was not planned
    prefetched_bytes: int = 0  # the weight bytes that are prefetched


def compute_accessed_bytes(node: Node, inputs: Sequence[TensorDesc | None], outputs: Iterable[TensorDesc]) -> list[int]:
    """Return the bytes accessed in each input, then each output. Gather and Slice read no more than they write."""
    output_sizes = [desc.storage_bytes for desc in outputs]
    input_sizes = [desc.storage_bytes if desc else 0 for desc in inputs]
    if get_op_kind(node) == "move":
        output_bytes = sum(output_sizes)
        input_sizes = [min(size, output_bytes) for size in input_sizes]
    return input_sizes + output_sizes


def compute_traffic(sizes: Sequence[int], are_weights: Iterable[object]) -> Traffic:
    weight_bytes = sum(size for size, is_weight in zip(sizes, are_weights, strict=False) if is_weight)
    return Traffic(weight_bytes, sum(sizes) - weight_bytes)


def _estimate_memory_us(chip: Chip, traffic: Traffic) -> float:
    """Return the time that `traffic` takes at the nominal rates of `chip`."""
    moved_bytes = traffic.weight_bytes + traffic.activation_bytes
    hit_bytes: float = min(traffic.prefetched_bytes, traffic.weight_bytes)
    if traffic.cached_bytes is not None:
        hit_bytes += traffic.cached_bytes
    elif traffic.activation_bytes <= chip.l2_bytes:
        hit_bytes += traffic.activation_bytes * _UNPLANNED_HIT_RATE
    return (hit_bytes / chip.l2_rate + (moved_bytes - hit_bytes) / chip.memory_rate) / chip.cube_cores / chip.megahertz


def _get_measured_chip(chip: Chip) -> Chip:
    """Return the chip to which the calibration of `chip` was fitted."""
    return chip if chip.custom_calibration_text else load_chip(chip.measured_on)


def _build_kernel(
    op_type: str, inputs: Sequence[TensorDesc | None], outputs: Sequence[TensorDesc], chip: Chip
) -> ProfiledKernel:
    present_inputs = [desc for desc in inputs if desc]
    return ProfiledKernel(
        chip.name,
        op_type,
        tuple(ProfiledTensor(desc.storage_shape, desc.dtype.itemsize) for desc in present_inputs),
        tuple(ProfiledTensor(desc.storage_shape, desc.dtype.itemsize) for desc in outputs),
        present_inputs[0].storage_format if present_inputs else "",
    )


@lru_cache(maxsize=1 << 14)
def _get_factors(
    op_type: str, inputs: tuple[TensorDesc | None, ...], outputs: tuple[TensorDesc, ...], chip: Chip
) -> list[float]:
    constants = parse_calibration(chip.custom_calibration_text or read_bundled_calibration(), "calibration", chip.name)
    return compute_factors(_build_kernel(op_type, inputs, outputs, chip), constants)


def estimate_kernel_cost(node: Node, chip: Chip, traffic: Traffic) -> Cost:
    """Return the fitted time of the main op of `node`, scaled for `chip`, its tiling, its fusion and the cache."""
    moved_bytes = traffic.weight_bytes + traffic.activation_bytes
    memory_us = _estimate_memory_us(chip, traffic)
    if node.engine == DSA:
        return Cost(_DSA_LAUNCH_US, count_operations(node) / _DSA_OPS_PER_US, memory_us, moved_bytes)
    if node.engine == HCCL:
        return _estimate_ring_cost(node, moved_bytes)
    if node.engine == AI_CPU:
        return Cost(chip.cpu_launch_us, count_operations(node) / chip.cpu_ops_per_us, memory_us, moved_bytes)
    measured_chip = _get_measured_chip(chip)
    members = node.members
    main_op = next((member for member in members if get_op_kind(member) != "elementwise"), members[0])
    launch_factor, cube_factor, memory_factor = _get_factors(
        get_ge_type(main_op), main_op.input_descs, main_op.outputs, measured_chip
    )
    compute_us = get_tiling(node, chip).cycles / chip.megahertz
    if work := get_cube_work(main_op, measured_chip):
        fitted_us = cube_factor * math.prod(work) / PRODUCTS_PER_US
        compute_us *= max(
            fitted_us * measured_chip.megahertz / compute_default_tiling(main_op, measured_chip).cycles, 1
        )
    if moved_bytes:
        nominal_us = _estimate_memory_us(measured_chip, Traffic(traffic.weight_bytes, traffic.activation_bytes))
        slowdown = memory_factor * moved_bytes / BYTES_PER_US / nominal_us
        main_share = 1.0
        if len(members) > 1:
            main_share = min(
                sum(compute_accessed_bytes(main_op, main_op.input_descs, main_op.outputs)) / moved_bytes, 1
            )
        # The operands of the other members are accessed sequentially, so they are never slower than nominal.
        memory_us *= main_share * slowdown + (1 - main_share) * min(slowdown, 1)
    launch_us = launch_factor * OVERHEAD_US * chip.launch_us / measured_chip.launch_us
    return Cost(launch_us, compute_us, memory_us, moved_bytes)


def _estimate_ring_cost(node: Node, moved_bytes: int) -> Cost:
    """Each step sends one rank's share to the next rank, over one link per stream (main and follow streams)."""
    rank_count = get_attr(node, "rank_size")
    size_bytes = max(node.get_input_desc(0).storage_bytes, node.outputs[0].storage_bytes)
    step_count = (rank_count - 1) * (2 if get_ge_type(node) == "HcomAllReduce" else 1)
    send_us = step_count * size_bytes / rank_count / _LINK_BYTES_PER_US / (1 + get_attr(node, "used_stream_num"))
    return Cost(_HCCL_LAUNCH_US + step_count * _RING_STEP_US, 0, send_us, moved_bytes)


def _select_sized_descs(descs: Sequence[TensorDesc | None]) -> tuple[TensorDesc, ...]:
    return tuple(desc for desc in descs if desc and desc.is_known and desc.storage_bytes < _MAX_TENSOR_BYTES)


def estimate_fitted_cost(
    op_type: str, inputs: Sequence[TensorDesc | None], outputs: Sequence[TensorDesc], chip: Chip, *, is_cpu: bool
) -> Cost:
    """Return the cost, on the measured chip, of an op of which only the GE type and the tensors are known."""
    measured_chip = _get_measured_chip(chip)
    input_descs = _select_sized_descs(inputs)
    output_descs = _select_sized_descs(outputs)
    terms = compute_base_terms(_build_kernel(op_type, input_descs, output_descs, measured_chip))
    factors = _get_factors(op_type, input_descs, output_descs, measured_chip)
    launch_us, cube_us, memory_us = map(operator.mul, terms, factors, strict=True)
    return Cost(chip.cpu_launch_us if is_cpu else launch_us, cube_us, memory_us, int(terms[2] * BYTES_PER_US))


def compute_spare_bytes(cost: Cost, chip: Chip) -> int:
    """Return the additional bytes that main memory could transfer while the kernel runs."""
    return int((cost.total_us - cost.memory_us) * chip.memory_rate * chip.cube_cores * chip.megahertz)
