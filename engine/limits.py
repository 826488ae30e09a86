"""Resource limits, so that a model cannot hang the process or exhaust the machine's memory."""

from functools import cache
from pathlib import Path

from engine.errors import DeviceError, ModelError

MAX_NODES = 2_000_000
MAX_LOOP_DEPTH = 6  # each level triples the cost of shape inference
MAX_LOOP_ITERATIONS = 1_000_000
MAX_FOLDED_GROWTH = 1 << 27  # in elements; a node whose outputs exceed its inputs by more is not folded
_UNCHECKED_SIZE_BYTES = 1 << 28
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


@cache
def get_host_memory_bytes() -> int:
    """Return the physical memory, or the container's limit if that is lower."""
    import psutil

    limit = _CGROUP_LIMIT_PATH.read_text(encoding="ascii").strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    total_bytes = psutil.virtual_memory().total
    return total_bytes if limit == "max" else min(total_bytes, int(limit))


def require_memory(size_bytes: int, description: str) -> None:
    """Raise ModelError if `size_bytes` exceeds host memory. The OS may overcommit, and kill the process later."""
    if size_bytes > _UNCHECKED_SIZE_BYTES and size_bytes > get_host_memory_bytes():
        host_gib = get_host_memory_bytes() / 2**30
        raise ModelError(
            f"{description} needs {size_bytes / 2**30:,.1f} GiB, and this machine has {host_gib:,.1f} GiB."
        )


def check_iteration_count(iteration_count: int, loop_name: str) -> None:
    if iteration_count > MAX_LOOP_ITERATIONS:
        raise DeviceError(
            f"The loop {loop_name} has not ended after {MAX_LOOP_ITERATIONS:,} iterations, which is the limit."
        )
