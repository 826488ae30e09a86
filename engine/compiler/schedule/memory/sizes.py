"""Memory sizes of tensors, with GE's padding and alignment."""

from engine.ir.tensor import TensorDesc

ALIGNMENT = 512
GRANULE_BYTES = 32


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def get_padded_size(desc: TensorDesc) -> int:
    """Return the storage size in bytes, rounded up to whole granules, plus one granule of padding."""
    return round_up(desc.storage_bytes, GRANULE_BYTES) + GRANULE_BYTES


def get_block_size(desc: TensorDesc) -> int:
    return round_to_block_size(desc.storage_bytes)


def round_to_block_size(size_bytes: int) -> int:
    """Return the size of the padded, aligned block that holds `size_bytes`."""
    return round_up(size_bytes + GRANULE_BYTES, ALIGNMENT)


def format_bytes(size: float | None) -> str:
    if size is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"
