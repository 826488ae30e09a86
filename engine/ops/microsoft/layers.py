"""onnxruntime's fused activations, normalizations, embeddings and matrix products."""

import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, INT32, UNKNOWN, Array, Shape
from engine.ops.conv import CONV_FIELDS, conv, infer_conv_shape
from engine.ops.elementwise import gelu, swish
from engine.ops.linalg import count_matmul_work, gemm, infer_gemm_shape, infer_matmul_shape, matmul
from engine.ops.norm import group_norm, infer_statistics_shape, layer_norm, rms_norm
from engine.ops.registry import OPS, MatrixWork, get_attr, op, register_alias
from engine.ops.shapes import broadcast_shapes, infer_same_shape

MS_PREFIX = "com.microsoft::"


def _add_optional(x: Array, *others: Array | None) -> Array:
    return sum((term for term in others if term is not None), x)


register_alias(f"{MS_PREFIX}Gelu", "Gelu")
op(f"{MS_PREFIX}BiasGelu", "elementwise", broadcast_shapes, ge="Gelu", passes=13)(lambda x, bias: gelu(x + bias))
op(f"{MS_PREFIX}BiasAdd", "elementwise", broadcast_shapes, ge="AddN", passes=2)(lambda x, bias, skip: x + bias + skip)


@op(f"{MS_PREFIX}FastGelu", "elementwise", broadcast_shapes, ge="Gelu", passes=13)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(_add_optional(x, bias), approximate="tanh")


@op(f"{MS_PREFIX}QuickGelu", "elementwise", infer_same_shape, ge="FastGelu", passes=5)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


@op(
    f"{MS_PREFIX}BiasSplitGelu",
    "other",
    lambda x, bias: (*x[:-1], x[-1] // 2),
    ge="GeGluV2",
    formats="breaks",
    passes=8,
)
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = np.split(x + bias, 2, -1)
    return np.asarray(value * gelu(gate))


register_alias(
    "SimplifiedLayerNormalization",
    "RMSNormalization",
    shape=lambda x, scale, *, axis, **_: [x, infer_statistics_shape(x, axis)],
    dtype=lambda x, scale, **_: [scale, FLOAT32],
)

_SKIP_NORM_FIELDS: dict[str, Any] = {
    "shape": lambda x, *_, **__: [x, *[infer_statistics_shape(x, -1)] * 2, x],
    "dtype": lambda x, *_, **__: [x, FLOAT32, FLOAT32, x],
}


@op(f"{MS_PREFIX}SkipLayerNormalization", "norm", ge="AddLayerNorm", passes=10, **_SKIP_NORM_FIELDS)
def skip_layer_norm(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array]:
    total = _add_optional(x, skip, bias)
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@op(f"{MS_PREFIX}SkipSimplifiedLayerNormalization", "norm", ge="AddRmsNorm", passes=7, **_SKIP_NORM_FIELDS)
def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> list[Array]:
    total = _add_optional(x, skip, bias)
    y, inverse = rms_norm(total, scale, epsilon=epsilon)
    return [y, np.zeros_like(inverse), inverse, total]


def infer_embedding_shapes(ids: Shape, segments: object, word_table: Shape, *_: object, **__: object) -> list[Shape]:
    return [(*ids, word_table[1]), ids[:1], (*ids, word_table[1])]


@op(
    f"{MS_PREFIX}EmbedLayerNormalization",
    "norm",
    infer_embedding_shapes,
    ge="EmbeddingLayerNorm",
    typed=2,
    formats="breaks",
    dtype=lambda ids, segments, word_table, *_, **__: [word_table, INT32, word_table],
)
def embed_layer_norm(
    ids: Array,
    segments: Array | None,
    word_table: Array,
    position_table: Array,
    segment_table: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Array]:
    segment_embedding = None if segment_table is None or segments is None else segment_table[segments]
    if positions is None:
        positions = np.arange(ids.shape[1])
    total = _add_optional(word_table[ids], position_table[positions], segment_embedding)
    lengths = np.zeros(len(ids), INT32) if mask is None else (mask == 1).sum(1)
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total]


@op(f"{MS_PREFIX}GroupNorm", "norm", lambda x, *_, **__: [x, x], ge="GroupNormSilu", formats="breaks", passes=12)
def fused_group_norm(
    x: Array,
    scale: Array,
    shift: Array,
    skip: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Array]:
    axis = -1 if channels_last else 1
    if skip is not None:
        skip = skip[:, :, None, None] if skip.ndim == 2 else np.moveaxis(skip, axis, 1)
    total = _add_optional(np.moveaxis(x, axis, 1), skip, None if bias is None else bias[:, None, None])
    y = group_norm(total, scale, shift, num_groups=groups, epsilon=epsilon)
    if activation:
        y = swish(y)
    return [np.moveaxis(y, 1, axis), np.moveaxis(total, 1, axis)]


register_alias(f"{MS_PREFIX}SkipGroupNorm", f"{MS_PREFIX}GroupNorm")


def _get_permutation(rank: int, is_transposed: int, is_batch_transposed: int) -> list[int]:
    axes = [*range(1, rank - 1), 0, rank - 1] if is_batch_transposed and rank > 2 else list(range(rank))
    return [*axes[:-2], *axes[:-3:-1]] if is_transposed else axes


def _transpose_operand_shapes(a: Shape, b: Shape, **attrs: Any) -> list[Shape]:
    orders = (
        _get_permutation(len(x), attrs[f"trans{side}"], attrs[f"transBatch{side}"]) for x, side in ((a, "A"), (b, "B"))
    )
    return [tuple(x[axis] for axis in order) for x, order in zip((a, b), orders, strict=True)]


def _count_fused_matmul_work(node: Node) -> MatrixWork:
    input_shapes = (node.get_input_desc(slot).origin_shape for slot in (0, 1))
    a, _ = _transpose_operand_shapes(*input_shapes, **{**OPS[node.op].defaults, **node.attrs})
    y = node.outputs[0].origin_shape
    return MatrixWork(math.prod(y[:-2]), math.prod(y[-2:-1]), a[-1], math.prod(y[-1:]))


@op(
    f"{MS_PREFIX}FusedMatMul",
    "cube",
    lambda a, b, **attrs: infer_matmul_shape(*_transpose_operand_shapes(a, b, **attrs)),
    ge="BatchMatMulV2",
    formats="breaks",
    matrix_work=_count_fused_matmul_work,
)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    left = a.transpose(_get_permutation(a.ndim, transA, transBatchA))
    right = b.transpose(_get_permutation(b.ndim, transB, transBatchB))
    return matmul(left, right) * alpha


@op(
    f"{MS_PREFIX}GemmFastGelu",
    "cube",
    infer_matmul_shape,
    ge="BatchMatMulV2",
    formats="breaks",
    matrix_work=count_matmul_work,
)
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    return fast_gelu(matmul(x, w), bias)


def _apply_activation(x: Array, name: str, values: Any) -> Array:
    """Apply the activation op `name`, if any. `values` are its parameters in signature order."""
    if not name:
        return x
    parameters = list(OPS[name].signature.parameters)[1:]
    arguments = {key: value for key, value in zip(parameters, values, strict=False) if value is not None}
    return np.asarray(OPS[name].kernel(x, **arguments))


def _find_unsupported_activation(node: Node) -> str | None:
    name = get_attr(node, "activation")
    return None if not name or (name in OPS and OPS[name].kind == "elementwise") else f"the activation {name}"


@op(
    f"{MS_PREFIX}FusedGemm",
    "cube",
    infer_gemm_shape,
    ge="MatMulV2",
    formats="breaks",
    matrix_work=OPS["Gemm"].matrix_work,
    unsupported=_find_unsupported_activation,
)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: Any = None,
    activation_beta: Any = None,
    activation_gamma: Any = None,
) -> Array:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _apply_activation(
        y, activation, (activation_alpha, activation_gamma if activation == "Selu" else activation_beta)
    )


@op(
    f"{MS_PREFIX}FusedConv",
    "cube",
    lambda x, w, bias=None, z=None, **geometry: infer_conv_shape(x, w, bias, **geometry),
    ge=OPS["Conv"].ge,
    unsupported=_find_unsupported_activation,
    **CONV_FIELDS,
)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **geometry: Any,
) -> Array:
    return _apply_activation(_add_optional(conv(x, w, bias, **geometry), z), activation, activation_params)


def to_channels_first(x: Shape) -> Shape:
    return (x[0], x[-1], *x[1:-1])


def to_channels_last(x: Shape) -> Shape:
    return (x[0], *x[2:], x[1])


def _count_nhwc_conv_work(node: Node) -> MatrixWork:
    w, y = node.get_input_desc(1).origin_shape, node.outputs[0].origin_shape
    return MatrixWork(1, math.prod(y[:-1]), math.prod(w[1:]), w[0])


@op(
    f"{MS_PREFIX}NhwcConv",
    "cube",
    lambda x, w, *bias, **geometry: to_channels_last(
        infer_conv_shape(to_channels_first(x), to_channels_first(w), *bias, **geometry)
    ),
    **{**CONV_FIELDS, "formats": "breaks", "matrix_work": _count_nhwc_conv_work},
)
def nhwc_conv(x: Array, w: Array, bias: Array | None = None, **geometry: Any) -> Array:
    return np.moveaxis(conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias, **geometry), 1, -1)


def _infer_position_bias_shape(table: Shape, *lengths: Array | None, **_: object) -> Shape:
    return (1, table[1], *(UNKNOWN if length is None else length.item() for length in lengths))


@op(
    f"{MS_PREFIX}RelativePositionBias",
    "other",
    _infer_position_bias_shape,
    by_value=(1, 2),
    accepts_unknown_values=True,
    formats="breaks",
)
def relative_position_bias(
    table: Array, queries: Array, keys: Array, *, max_distance: int, is_bidirectional: int = 0
) -> Array:
    """Compute T5's bias: half of the buckets are for exact distances, and the rest grow logarithmically."""
    offsets = np.arange(keys.item()) - np.arange(queries.item())[:, None]
    if is_bidirectional:
        bucket_count, distance = len(table) // 2, np.abs(offsets)
    else:
        bucket_count, distance = len(table), np.maximum(-offsets, 0)
    exact_count = bucket_count // 2
    log_ratio = np.log(np.maximum(distance, exact_count) / exact_count) / math.log(max_distance / exact_count)
    log_buckets = exact_count + log_ratio * (bucket_count - exact_count)
    buckets = np.where(distance < exact_count, distance, np.minimum(log_buckets.astype(int), bucket_count - 1))
    return np.expand_dims(np.moveaxis(table[buckets + (offsets > 0) * bucket_count * is_bidirectional], -1, 0), 0)
