"""IncreFlashAttention, whose tiling depends on a device value, and the op that computes that tiling."""

import numpy as np

from engine.ir.tensor import INT32, Array
from engine.ops.device import compiler_op
from engine.ops.norm import softmax
from engine.ops.registry import op
from engine.ops.shapes import infer_same_shape

VALUE_TILING = "ValueTiling"
_BLOCK_SIZE = 16


@compiler_op(
    VALUE_TILING, "other", lambda lengths: (*lengths, 2), dtype=lambda _: INT32, exact_inputs=(0,), formats="breaks"
)
def value_tiling(lengths: Array) -> Array:
    """Return, for each length, the number of full blocks and the size of the remainder."""
    return np.stack(np.divmod(lengths, _BLOCK_SIZE), -1)


@op(
    "ascend::IncreFlashAttention",
    "other",
    infer_same_shape,
    ge="IncreFlashAttention",
    exact_inputs=(3,),
    tiled_by=3,
    formats="breaks",
    passes=4,
)
def incre_flash_attention(
    query: Array, keys: Array, values: Array, lengths: Array, *, scale_value: float = 1.0
) -> Array:
    """Attend to the first `lengths` positions of a [batch, head, position, feature] cache.

    After compilation, `lengths` is the output of ValueTiling.
    """
    valid_lengths = lengths @ (_BLOCK_SIZE, 1) if lengths.ndim == 2 else lengths
    if valid_lengths.shape != query.shape[:1] or not ((valid_lengths > 0) & (valid_lengths <= keys.shape[-2])).all():
        raise ValueError(f"each of the {len(query)} lengths must be from 1 to {keys.shape[-2]}")
    rows = zip(query, keys, values, valid_lengths, strict=True)
    return np.stack(
        [softmax(scale_value * q @ k[:, :length].swapaxes(-1, -2)) @ v[:, :length] for q, k, v, length in rows]
    )
