"""onnxruntime's attention ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN, Array, Shape, count_elements
from engine.ops.attention import (
    append_to_cache,
    build_window_mask,
    compute_attention,
    count_attention_work,
    count_keys,
    infer_cache_shape,
    infer_heads_shape,
    merge_heads,
    rotary_embedding,
    rotate_pairs,
    split_heads,
)
from engine.ops.linalg import matmul
from engine.ops.microsoft.layers import MS_PREFIX
from engine.ops.norm import rms_norm
from engine.ops.registry import MatrixWork, op
from engine.ops.shapes import infer_same_shape

_DEFAULT_MASK_FILTER_VALUE = -10000.0


def build_unsupported_check(*attributes: str, **slots: int) -> Callable[[Node], str | None]:
    """Return an `unsupported` check that rejects any of `attributes` that is enabled and any input in `slots`."""

    def find_unsupported_feature(node: Node) -> str | None:
        for name in attributes:
            if node.attrs.get(name, 0) not in (0, "NONE"):
                return name
        for name, slot in slots.items():
            if slot < len(node.inputs) and node.inputs[slot]:
                return name
        return None

    return find_unsupported_feature


def _attend_with_mask(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past_length: int,
    *,
    scale: float = 0,
    mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
    unidirectional: int = 0,
    **_: object,
) -> tuple[Array, Array]:
    """Attend with onnxruntime's mask forms. A 1-D `mask` holds the end of each sequence, then optionally each start."""
    batch, _heads, query_count, _depth = q.shape
    key_count = k.shape[2]
    if mask is not None:
        if mask.ndim == 1:
            starts = mask[batch:, None] if len(mask) == 2 * batch else 0
            mask = (np.arange(key_count) < mask[:batch, None]) & (np.arange(key_count) >= starts)
        if mask.ndim == 4:
            mask = mask[:, 0, past_length : past_length + query_count, :key_count]
        penalty = np.where(mask > 0, 0, mask_filter_value).astype(q.dtype).reshape(batch, 1, -1, mask.shape[-1])
        bias = penalty if bias is None else bias + penalty
    allowed = (
        build_window_mask(query_count, key_count, past_length, -1, 0) if unidirectional and query_count > 1 else None
    )
    y, scores = compute_attention(q, k, v, scale, bias, allowed, score_stage=2)
    return merge_heads(y), scores


def _get_qkv_sizes(total_size: int, qkv_hidden_sizes: Shape) -> Shape:
    return qkv_hidden_sizes or (total_size // 3,) * 3


def infer_projected_shapes(
    x: Shape, w: Shape, past: Shape | None, *, num_heads: int, qkv_hidden_sizes: Shape = (), **_: object
) -> list[Shape]:
    y = (*x[:2], _get_qkv_sizes(w[1], qkv_hidden_sizes)[2])
    return [y, (2, *infer_cache_shape(infer_heads_shape(y, num_heads), past and past[1:]))]


def attend_projected(
    qkv: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Shape = (),
    **mask_attrs: Any,
) -> list[Array]:
    split_points = np.cumsum(_get_qkv_sizes(qkv.shape[2], qkv_hidden_sizes))[:2]
    q, k, v = (split_heads(part, num_heads) for part in np.split(qkv, split_points, 2))
    if past is not None:
        k, v = append_to_cache(k, past[0]), append_to_cache(v, past[1])
    y = _attend_with_mask(q, k, v, mask, bias, k.shape[2] - q.shape[2], **mask_attrs)[0]
    return [y, np.stack([k, v])] if k.shape == v.shape else [y]


def _count_projected_work(node: Node) -> MatrixWork:
    batch, length, width = node.get_input_desc(0).origin_shape
    w = node.get_input_desc(1).origin_shape
    return MatrixWork(batch, length, width, w[1] + 2 * node.outputs[-1].origin_shape[-2])


_MASK_ATTRIBUTES = ("scale", "mask_filter_value", "unidirectional")
_UNSUPPORTED_ATTRIBUTES = ("do_rotary", "past_present_share_buffer")
PROJECTED_FIELDS: dict[str, Any] = {
    "formats": "breaks",
    "matrix_work": _count_projected_work,
    "unsupported": build_unsupported_check(*_UNSUPPORTED_ATTRIBUTES),
    "other_attrs": (*_MASK_ATTRIBUTES, *_UNSUPPORTED_ATTRIBUTES, "qkv_hidden_sizes", "rotary_embedding_dim"),
}


@op(
    f"{MS_PREFIX}Attention",
    "cube",
    lambda x, w, b=None, m=None, past=None, *_, **attrs: infer_projected_shapes(x, w, past, **attrs),
    ge="MultiHeadAttention",
    **PROJECTED_FIELDS,
)
def projected_attention(
    x: Array,
    w: Array,
    b: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    bias: Array | None = None,
    past_length: object = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Array]:
    return attend_projected(matmul(x, w, b), mask, past, bias, num_heads=num_heads, **attrs)


def _infer_multi_head_shapes(q: Shape, *rest: Any, num_heads: int, **_: object) -> list[Shape]:
    k, v, _bias, _mask, _attention_bias, past_k, past_v = (rest + (None,) * 7)[:7]
    if v is None:
        batch, length, heads, _parts, depth = k or q
        k = v = (batch, heads, length, depth)
    k = infer_cache_shape(infer_heads_shape(k, num_heads), past_k)
    v = infer_cache_shape(infer_heads_shape(v, num_heads), past_v)
    return [(*q[:2], count_elements([num_heads, v[3]])), k, v, (q[0], num_heads, q[1], k[2])]


def _count_multi_head_work(node: Node) -> MatrixWork:
    k = (node.input_descs[1] if len(node.input_descs) > 1 else None) or node.get_input_desc(0)
    return count_attention_work(node, k.origin_shape[2 if len(k.origin_shape) == 4 else 1] + count_keys(node, 6))


@op(
    f"{MS_PREFIX}MultiHeadAttention",
    "cube",
    _infer_multi_head_shapes,
    ge="PromptFlashAttention",
    formats="breaks",
    matrix_work=_count_multi_head_work,
    other_attrs=_MASK_ATTRIBUTES,
    unsupported=build_unsupported_check(past_sequence_length=8),
)
def multi_head_attention(
    q: Array,
    k: Any = None,
    v: Any = None,
    b: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    *_: object,
    num_heads: int,
    **mask_attrs: Any,
) -> list[Array]:
    if v is None:  # packed as [batch, position, head, part, feature]: KV in `k`, or QKV in `q`
        parts = (merge_heads(part.swapaxes(1, 2)) for part in np.moveaxis(q if k is None else k, 3, 0))
        q, k, v = [q, *parts][-3:]
    if b is not None:
        shifts = zip((q, k, v), np.split(b, [q.shape[2], 2 * q.shape[2]]), strict=True)
        q, k, v = (x + shift if x.ndim == 3 else x for x, shift in shifts)
    k = append_to_cache(split_heads(k, num_heads), past_k)
    v = append_to_cache(split_heads(v, num_heads), past_v)
    y, scores = _attend_with_mask(
        split_heads(q, num_heads), k, v, mask, bias, 0 if past_k is None else past_k.shape[2], **mask_attrs
    )
    return [y, k, v, scores]


def _infer_group_query_shapes(
    q: Shape,
    k: Shape | None,
    v: object,
    past_k: Shape | None,
    past_v: object,
    ends: object,
    total: Array | None,
    *_: object,
    num_heads: int,
    kv_num_heads: int,
    **__: object,
) -> list[Shape]:
    depth = infer_heads_shape(q, num_heads if k else num_heads + 2 * kv_num_heads)[3]
    past_length = past_k[2] if past_k else 0
    present = (
        q[0],
        kv_num_heads,
        UNKNOWN if total is None or past_length == UNKNOWN else max(total.item(), past_length),
        depth,
    )
    return [(*q[:2], count_elements([num_heads, depth])), present, present]


_UNSUPPORTED_GROUP_QUERY_ATTRIBUTES = (
    "kv_cache_bit_width",
    "k_quant_type",
    "v_quant_type",
    "sliding_window_cache",
    "qk_output",
)


@op(
    f"{MS_PREFIX}GroupQueryAttention",
    "cube",
    _infer_group_query_shapes,
    ge="PromptFlashAttention",
    formats="breaks",
    by_value=(6,),
    accepts_unknown_values=True,
    other_attrs=_UNSUPPORTED_GROUP_QUERY_ATTRIBUTES,
    unsupported=build_unsupported_check(*_UNSUPPORTED_GROUP_QUERY_ATTRIBUTES, k_scale=12),
    matrix_work=lambda node: count_attention_work(node, math.prod(node.outputs[-1].origin_shape[-2:-1])),
)
def group_query_attention(
    q: Array,
    k: Any,
    v: Any,
    past_k: Array | None,
    past_v: Array | None,
    ends: Array,
    total: Array,
    cos: Any = None,
    sin: Any = None,
    positions: Array | None = None,
    bias: Array | None = None,
    sink: Array | None = None,
    k_scale: object = None,
    v_scale: object = None,
    q_norm: Any = None,
    k_norm: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_norm_epsilon: float = 1e-6,
    **_: object,
) -> list[Array]:
    """`ends` holds the last position of each sequence. The cache may be longer, and is filled in place."""
    if k is None:
        q, k, v = np.split(split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    query_count = q.shape[2]
    lengths = ends.reshape(-1) + 1
    key_count = total.item()
    starts = np.zeros_like(lengths) if query_count == key_count else lengths - query_count
    if q_norm is not None:
        q, k = rms_norm(q, q_norm, epsilon=qk_norm_epsilon)[0], rms_norm(k, k_norm, epsilon=qk_norm_epsilon)[0]
    if do_rotary:
        position_ids = (
            starts[:, None] + np.arange(query_count) if positions is None else _expand_positions(positions, query_count)
        )
        q, k = (rotate_pairs(x, cos[position_ids], sin[position_ids], rotary_interleaved) for x in (q, k))
    k, v = _update_cache(k, past_k, starts, key_count), _update_cache(v, past_v, starts, key_count)
    allowed = build_window_mask(query_count, key_count, starts, max(local_window_size - 1, -1), 0 if causal else -1)
    allowed = allowed & (np.arange(key_count) < lengths.reshape(-1, 1, 1, 1))
    sink_score: Array | int | None = None
    if sink is not None:
        sink_score = sink.reshape(-1, 1, 1)
    elif smooth_softmax > 0:
        sink_score = 0
    y = compute_attention(
        q, k[:, :, :key_count], v[:, :, :key_count], scale, bias, allowed, softcap=softcap, sink=sink_score
    )[0]
    return [merge_heads(y), k, v]


def _update_cache(new: Array, past: Array | None, starts: Array, key_count: int) -> Array:
    present = np.zeros((*new.shape[:2], max(key_count, 0 if past is None else past.shape[2]), new.shape[3]), new.dtype)
    for row, start in enumerate(starts):
        if past is not None:
            present[row, :, :start] = past[row, :, :start]
        present[row, :, start : start + new.shape[2]] = new[row]
    return present


def _expand_positions(positions: Array, count: int) -> Array:
    """Expand a single position, which is that of the first token, to `count` consecutive positions."""
    return positions.reshape(1, 1) + np.arange(count) if positions.size == 1 else positions


@op(
    f"{MS_PREFIX}RotaryEmbedding",
    "other",
    infer_same_shape,
    ge="RotaryMul",
    formats="breaks",
    passes=4,
    unsupported=build_unsupported_check("is_packed_batching"),
)
def rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Array:
    return rotary_embedding(
        x,
        cos,
        sin,
        _expand_positions(positions, x.shape[-2]),
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
