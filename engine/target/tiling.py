"""Tiling: splitting a kernel's work into tiles that fit a core's buffers, and distributing them over the cores."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from engine.ir.graph import Node
from engine.ir.marks import FIXPIPE, TILING
from engine.ir.tensor import FLOAT32
from engine.ops.registry import OPS, MatrixWork, get_ge_type, get_op_kind
from engine.target.chip import Chip
from engine.target.op_store import get_dtype_selector, get_op_store
from engine.target.storage_formats import CUBE

_VECTOR_BYTES = 256  # the operand size of one vector instruction
_FLOAT32_CUBE_SLOWDOWN = 4  # half the depth in a tile, at half the rate
_ATOMIC_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1")
# These are estimates, not measurements.
_TILE_SETUP_CYCLES = 60
_MIN_BYTES_PER_CORE = 4096


class Tiling(NamedTuple):
    unit: str  # "cube" or "vector"
    tile: tuple[int, ...]  # [m, k, n] for the cube; the element count for the vector unit
    tiles: int
    block_dim: int  # the number of cores in use
    cycles: int  # of the busiest core
    is_atomic: bool = False  # cores accumulate into the output, which must be cleared first
    extra_cores: int = 0  # the part of `block_dim` that runs on a second stream

    def __str__(self) -> str:
        tile = "×".join(map(str, self.tile))
        return f"{self.tiles:,} {self.unit} tiles of {tile} on {self.block_dim} cores"


def count_operations(node: Node) -> float:
    """Return the number of arithmetic operations of `node`."""
    op = OPS.get(node.op, OPS["Identity"])  # an opaque node is costed as one pass over its data
    if op.matrix_work:
        return math.prod(op.matrix_work(node))
    pass_count = op.passes(node) if callable(op.passes) else op.passes
    return pass_count * _count_elements(node)


def _count_elements(node: Node) -> int:
    descs = node.outputs if get_op_kind(node) == "move" else (*filter(None, node.input_descs), *node.outputs)
    return max((math.prod(desc.storage_shape) for desc in descs), default=0)


def get_tiling(node: Node, chip: Chip) -> Tiling:
    """Return the tiling that the kernel was built with, or else the default tiling for its current shapes."""
    return node.marks.get(TILING) or compute_default_tiling(node, chip)


def compute_default_tiling(node: Node, chip: Chip, extra_cores: int = 0) -> Tiling:
    if work := get_cube_work(node, chip):
        return compute_cube_tiling(node, chip, _select_default_tile(work, chip.cube_cores, chip.l0c_bytes))
    members = node.members
    element_count = max(map(_count_elements, members))
    element_bytes = max(get_dtype_selector(member).dtype.itemsize for member in members)
    if all(get_op_kind(member) == "elementwise" for member in members):
        # A kernel has one loop, so a member with a smaller result is recomputed wherever it is broadcast.
        operation_count = sum(
            count_operations(member) * (element_count / max(_count_elements(member), 1)) for member in members
        )
    else:
        operation_count = sum(map(count_operations, members))
    core_count = max(min(chip.vector_cores + extra_cores, element_count * element_bytes // _MIN_BYTES_PER_CORE), 1)
    result_count = min(
        (math.prod(member.outputs[0].origin_shape) for member in members if get_op_kind(member) == "reduce"),
        default=core_count,
    )
    is_atomic = (
        0 < 2 * result_count <= core_count and node.op in _ATOMIC_REDUCTIONS and node.outputs[0].dtype == FLOAT32
    )
    if not is_atomic:
        core_count = max(min(core_count, result_count), 1)
    elements_per_core = max(math.ceil(element_count / core_count), 1)
    tile_size = min(elements_per_core, compute_ub_capacity(node, chip))
    tiles_per_core = math.ceil(elements_per_core / tile_size)
    compute_cycles = math.ceil(operation_count * element_bytes / _VECTOR_BYTES / core_count)
    cycles = compute_cycles + tiles_per_core * _TILE_SETUP_CYCLES
    used_extra_cores = max(core_count - chip.vector_cores, 0)
    return Tiling("vector", (tile_size,), tiles_per_core * core_count, core_count, cycles, is_atomic, used_extra_cores)


def compute_ub_capacity(node: Node, chip: Chip) -> int:
    """Return the number of elements of each tensor that fit the unified buffer, with double buffering."""
    descs = [desc for desc in (*node.input_descs, *node.outputs) if desc and math.prod(desc.storage_shape) > 1]
    bytes_per_element = sum(desc.dtype.itemsize for desc in descs)
    if len(node.members) > 1:
        bytes_per_element += 4  # the intermediate value of a fused kernel
    return max(chip.ub_bytes // 2 // max(bytes_per_element, 1), 1)


def get_cube_work(node: Node, chip: Chip) -> MatrixWork | None:
    """Return the matrix product that `node` runs on the cube, or None if it does not use the cube."""
    head = node.members[0]
    get_work = OPS[head.op].matrix_work
    return get_work(head) if get_work and get_dtype_selector(head).dtype in get_op_store(chip).cube_dtypes else None


def _round_up(size: int, multiple: int = CUBE) -> int:
    return max(-(-size // multiple), 1) * multiple


def _count_tiles(work: MatrixWork, m: int, n: int) -> int:
    return work.batch * -(-work.m // m) * -(-work.n // n)


@lru_cache(maxsize=4096)
def _select_default_tile(work: MatrixWork, core_count: int, l0c_bytes: int) -> tuple[int, int]:
    """Return the largest [m, n] whose accumulators fit L0C, halved until every core has a tile."""
    m = min(_round_up(work.m), 256)
    n = min(_round_up(work.n), 256)
    while max(m, n) > CUBE and (4 * m * n > l0c_bytes or _count_tiles(work, m, n) < core_count):
        if m > n:
            m = _round_up(m // 2)
        else:
            n = _round_up(n // 2)
    return m, n


def iter_cube_tiles(node: Node, chip: Chip) -> Iterator[tuple[int, int]]:
    """Yield every [m, n] whose accumulators fit L0C."""
    work = get_cube_work(node, chip)
    if not work:
        return
    for m in range(CUBE, min(_round_up(work.m), 1024) + 1, CUBE):
        for n in range(CUBE, min(_round_up(work.n), chip.l0c_bytes // 4 // m) + 1, CUBE):
            yield m, n


def compute_cube_tiling(node: Node, chip: Chip, tile_shape: tuple[int, int]) -> Tiling:
    """Return the tiling with [m, n] = `tile_shape`.

    A tile takes the longer of multiplying and of loading its operands. Small tiles load the same data more often.
    """
    head, *epilogue = node.members
    work = get_cube_work(node, chip)
    assert work is not None
    m, n = tile_shape
    element_bytes = get_dtype_selector(head).dtype.itemsize
    depth = _round_up(work.k, 32 if element_bytes == 1 else CUBE)
    k = max(min(depth, chip.l0ab_bytes // 2 // element_bytes // max(m, n) // CUBE * CUBE), CUBE)
    tile_count = max(_count_tiles(work, m, n), 1)
    tiles_per_core = -(-tile_count // chip.cube_cores)
    multiply_cycles = m * depth * n / CUBE**3 * {1: 0.5, 2: 1}.get(element_bytes, _FLOAT32_CUBE_SLOWDOWN)
    loaded_rows: float = m
    if "Conv" in head.op:  # the windows of a convolution overlap
        loaded_rows /= max(math.prod(head.attrs.get("weight_shape", head.get_input_desc(1).origin_shape)[2:]), 1)
    loaded_columns: float = n
    if 2 * depth * n * element_bytes <= chip.l1_bytes:  # the second operand stays in L1 from tile to tile
        loaded_columns /= min(tiles_per_core, max(-(-work.m // m), 1))
    load_cycles = (loaded_rows + loaded_columns) * depth * element_bytes / chip.l2_rate
    block_dim = -(-tile_count // tiles_per_core)
    epilogue_bytes = sum(
        count_operations(member) * get_dtype_selector(member).dtype.itemsize
        for member in epilogue
        if FIXPIPE not in member.marks
    )
    epilogue_cycles = epilogue_bytes / _VECTOR_BYTES / (block_dim * chip.vector_cores / chip.cube_cores)
    cycles = math.ceil(tiles_per_core * (max(multiply_cycles, load_cycles) + _TILE_SETUP_CYCLES) + epilogue_cycles)
    return Tiling("cube", (m, k, n), tile_count, block_dim, cycles)


def compute_workspace_bytes(node: Node, chip: Chip) -> int:
    """Return the size of the float32 workspace that a tiled kernel needs for data that does not fit its core."""
    tiling = node.marks.get(TILING)
    if not tiling or len(node.members) > 1:
        return 0
    input_shape = node.get_input_desc(0).origin_shape
    element_count = math.prod(input_shape)
    if get_ge_type(node).endswith("Attention"):
        return 4 * int(tiling.block_dim) * math.prod(tiling.tile[:2])  # one tile of scores for each core
    if node.op == "TopK":
        return 8 * element_count  # values and indices, while they are sorted
    if get_op_kind(node) != "norm" or element_count <= 1:
        return 0
    row_length: int = input_shape[node.attrs.get("axis", -1)]
    return 4 * row_length * int(tiling.block_dim) if row_length > compute_ub_capacity(node, chip) else 0
