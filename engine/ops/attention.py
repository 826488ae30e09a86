"""Attention and rotary embeddings. Tensors split into heads have the shape [batch, head, position, feature]."""

import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import BOOL, UNKNOWN, Array, Shape, count_elements
from engine.ops.registry import MatrixWork, op
from engine.ops.shapes import infer_same_shape, sum_sizes


def infer_heads_shape(x: Shape, head_count: int) -> Shape:
    if len(x) == 4:
        return x
    batch, length, hidden_size = x
    if head_count < 1 or (hidden_size != UNKNOWN and hidden_size % head_count):
        raise ValueError(f"the hidden size {hidden_size} is not divisible by the head count {head_count}")
    return batch, head_count, length, hidden_size if hidden_size == UNKNOWN else hidden_size // head_count


def split_heads(x: Array, head_count: int) -> Array:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def infer_cache_shape(new: Shape, past: Shape | None) -> Shape:
    return new if past is None else (*new[:2], sum_sizes([past[2], new[2]]), new[3])


def append_to_cache(new: Array, past: Array | None) -> Array:
    return new if past is None else np.concatenate([past, new], 2)


def build_window_mask(query_count: int, key_count: int, offset: Any, left: int, right: int) -> Array:
    """Return the mask of the keys that each query attends to.

    `offset` is the position of the first query in each batch. A `left` or `right` window size of -1 is unbounded.
    """
    distances = np.arange(key_count) - np.arange(query_count)[:, None] - np.reshape(offset, (-1, 1, 1, 1))
    return np.asarray(((left < 0) | (-distances <= left)) & ((right < 0) | (distances <= right)))


def compute_attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float | None,
    bias: Any = None,
    allowed: Array | None = None,
    *,
    softcap: float = 0.0,
    sink: Any = None,
    score_stage: int = -1,
) -> tuple[Array, Array]:
    """Return the output and the scores: raw (`score_stage` 0), soft-capped (1), masked (2), or else after softmax.

    A query whose keys are all masked gives zeros. `sink` is the score of an additional key whose value is zero.
    """
    batch, heads, query_count, head_size = q.shape
    grouped_shape = (batch, k.shape[1], heads // k.shape[1] * query_count)
    raw_scores = (q * (scale or 1 / math.sqrt(head_size))).reshape(*grouped_shape, head_size) @ k.mT
    raw_scores = raw_scores.reshape(batch, heads, query_count, k.shape[2])
    capped_scores = softcap * np.tanh(raw_scores / softcap) if softcap else raw_scores
    masked_scores = capped_scores if bias is None else capped_scores + bias
    if allowed is not None:
        masked_scores = np.where(allowed, masked_scores, -np.inf)
    max_scores = masked_scores.max(-1, keepdims=True, initial=np.finfo(q.dtype).min)
    weights = masked_scores - max_scores
    np.exp(weights, out=weights)
    sums = weights.sum(-1, keepdims=True) + (0 if sink is None else np.exp(sink - max_scores))
    weights /= np.where(sums == 0, 1, sums)
    y = weights.reshape(*grouped_shape, k.shape[2]) @ v
    stages = (raw_scores, capped_scores, masked_scores, weights)
    return y.reshape(batch, heads, query_count, v.shape[3]), stages[score_stage]


def count_attention_work(node: Node, key_count: int) -> MatrixWork:
    """Count two matrix products, each of which multiplies every output feature with every key."""
    y = node.outputs[0].origin_shape
    return MatrixWork(2 * math.prod(y[:-2]), y[-2], key_count, y[-1])


def _infer_attention_shapes(
    q: Shape,
    k: Shape,
    v: Shape,
    mask: object = None,
    past_k: Shape | None = None,
    past_v: Shape | None = None,
    lengths: object = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    **_: object,
) -> list[Shape]:
    batch, heads, queries, _depth = infer_heads_shape(q, q_num_heads)
    k = infer_cache_shape(infer_heads_shape(k, kv_num_heads), past_k)
    v = infer_cache_shape(infer_heads_shape(v, kv_num_heads), past_v)
    y = (batch, heads, queries, v[3]) if len(q) == 4 else (batch, queries, count_elements([heads, v[3]]))
    return [y, k, v, (batch, heads, queries, k[2])]


def count_keys(node: Node, *slots: int) -> int:
    return sum(desc.origin_shape[-2] for slot, desc in enumerate(node.input_descs) if desc and slot in slots)


@op(
    "Attention",
    "cube",
    _infer_attention_shapes,
    ge="PromptFlashAttention",
    formats="breaks",
    dtype=lambda q, k, v, *_, **__: [q, q, v, q],
    matrix_work=lambda node: count_attention_work(node, count_keys(node, 1, 4)),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Array]:
    k = append_to_cache(split_heads(k, kv_num_heads), past_k)
    v = append_to_cache(split_heads(v, kv_num_heads), past_v)
    query_count, key_count = q.shape[-2], k.shape[2]
    boolean_masks = []
    if is_causal or max(left_window_size, right_window_size) >= 0:
        offset: Array | int = 0
        if past_k is not None:
            offset = past_k.shape[2]
        elif lengths is not None:
            offset = lengths - query_count
        boolean_masks.append(
            build_window_mask(query_count, key_count, offset, left_window_size, 0 if is_causal else right_window_size)
        )
    if lengths is not None:
        boolean_masks.append(np.arange(key_count) < lengths.reshape(-1, 1, 1, 1))
    if mask is not None and mask.shape[-1] < key_count:
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, key_count - mask.shape[-1])]
        mask = np.pad(mask, widths, constant_values=False if mask.dtype == BOOL else -np.inf)
    if mask is not None and mask.dtype == BOOL:
        boolean_masks.append(mask)
        mask = None
    allowed = np.all(np.broadcast_arrays(*boolean_masks), axis=0) if boolean_masks else None
    y, scores = compute_attention(
        split_heads(q, q_num_heads), k, v, scale, mask, allowed, softcap=softcap, score_stage=qk_matmul_output_mode
    )
    return [y if q.ndim == 4 else merge_heads(y), k, v, scores]


def rotate_pairs(heads: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Rotate feature pairs by `cos` and `sin`, which are [batch, position, pair]. Further features are unchanged."""
    pair_count = cos.shape[-1]
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        real, imag = slice(0, 2 * pair_count, 2), slice(1, 2 * pair_count, 2)
    else:
        real, imag = slice(pair_count), slice(pair_count, 2 * pair_count)
    y = heads.copy()
    y[..., real] = heads[..., real] * cos - heads[..., imag] * sin
    y[..., imag] = heads[..., real] * sin + heads[..., imag] * cos
    return y


@op("RotaryEmbedding", "other", infer_same_shape, ge="RotaryMul", formats="breaks", passes=4)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    rows = ... if positions is None else positions
    pair_count = (rotary_embedding_dim or heads.shape[3]) // 2
    y = rotate_pairs(heads, cos[rows][..., :pair_count], sin[rows][..., :pair_count], interleaved)
    return y if x.ndim == 4 else merge_heads(y)
