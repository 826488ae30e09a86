"""Normalization and softmax ops."""

import math
from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT32, Array, DType, Shape
from engine.ops.registry import SourceNodeSpec, op
from engine.ops.shapes import broadcast_shapes, infer_same_shape, normalize_axis


def reshape_per_channel(values: Array, rank: int) -> Array:
    """Reshape a vector to broadcast along the channel axis of a tensor of `rank`. Higher ranks are unchanged."""
    return values if values.ndim > 1 else values.reshape(-1, *(1,) * (rank - 2))


def _adapt_batch_norm(spec: SourceNodeSpec) -> None:
    """Set `training_mode`, which before opset 14 is implied by the statistics outputs."""
    if spec.output_count > 1:
        spec.attrs["training_mode"] = 1


@op(
    "BatchNormalization",
    "norm",
    lambda x, scale, *_, **__: [x, scale, scale],
    ge="BatchNorm",
    formats="nchw",
    dtype=lambda x, scale, bias, mean, variance, **_: [x, mean, variance],
    passes=2,
    adapter=_adapt_batch_norm,
    unsupported=lambda node: "its saved statistics" if len(node.outputs) > 3 else None,
)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Array]:
    running_statistics = []
    if training_mode:
        previous = (mean, variance)
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes), x.var(axes)
        running_statistics = [
            old * momentum + new * (1 - momentum) for old, new in zip(previous, (mean, variance), strict=True)
        ]
    y = x - reshape_per_channel(mean, x.ndim)
    y *= reshape_per_channel(scale / np.sqrt(variance + epsilon), x.ndim)
    y += reshape_per_channel(bias, x.ndim)
    return [y, *running_statistics]


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """Return `x` with zero mean and unit variance on `axes`, the mean, and the inverse standard deviation."""
    mean = x.mean(axis=axes, keepdims=True)
    y = x - mean
    inverse_deviation = 1 / np.sqrt(np.square(y).mean(axis=axes, keepdims=True) + epsilon)
    y *= inverse_deviation
    return y, mean, inverse_deviation


def infer_statistics_shape(x: Shape, axis: int) -> Shape:
    axis = normalize_axis(axis, len(x))
    return (*x[:axis], *(1,) * (len(x) - axis))


def _infer_layer_norm_shapes(
    x: Shape, scale: Shape, bias: Shape | None = None, *, axis: int, **_: object
) -> list[Shape]:
    return [broadcast_shapes(x, scale, bias), *[infer_statistics_shape(x, axis)] * 2]


def _infer_layer_norm_dtypes(x: DType, *_: object, **__: object) -> list[DType]:
    return [x, FLOAT32, FLOAT32]


@op(
    "LayerNormalization",
    "norm",
    _infer_layer_norm_shapes,
    ge="LayerNorm",
    ge_attrs={"axis": "begin_norm_axis"},
    dtype=_infer_layer_norm_dtypes,
    passes=8,
)
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Array]:
    y, mean, inverse_deviation = _standardize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon)
    y = y * scale
    return [y if bias is None else y + bias, mean, inverse_deviation]


@op("RMSNormalization", "norm", infer_same_shape, ge="RmsNorm", dtype=lambda x, scale, **_: scale, passes=5)
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Array]:
    """Also return the inverse root mean square, which only onnxruntime's variants of the op output."""
    root = np.sqrt(np.square(x).mean(axis=tuple(range(normalize_axis(axis, x.ndim), x.ndim)), keepdims=True) + epsilon)
    return [x / root * scale, 1 / root]


@op("InstanceNormalization", "norm", infer_same_shape, ge="InstanceNorm", formats="nchw", passes=8)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y = _standardize(x, tuple(range(2, x.ndim)), epsilon)[0]
    return np.asarray(y * reshape_per_channel(scale, x.ndim) + reshape_per_channel(bias, x.ndim))


@op("GroupNormalization", "norm", infer_same_shape, ge="GroupNorm", passes=8)
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Before opset 21, the scale and the bias have one value for each group."""
    y = _standardize(x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), (2,), epsilon)[0]
    scale, bias = (
        reshape_per_channel(np.repeat(values, x.shape[1] // len(values)), x.ndim) for values in (scale, bias)
    )
    return np.asarray(y.reshape(x.shape) * scale + bias)


@op("LpNormalization", "norm", infer_same_shape, ge="L2Normalize", passes=5)
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = np.linalg.norm(x, p, axis, keepdims=True)
    return np.where(norm == 0, 0, x / norm)


@op("LRN", "norm", infer_same_shape, formats="nchw", passes=10)
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    before, after = min((size - 1) // 2, x.shape[1]), min(size // 2, x.shape[1])  # further padding adds only zeros
    squares = np.pad(np.square(x), [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(before + after + 1))
    return np.asarray(x / (bias + alpha / size * total) ** beta)


def _adapt_softmax(spec: SourceNodeSpec) -> None:
    """Before opset 13 the default axis is 1, and all later axes are normalized together with it."""
    if spec.opset < 13:
        spec.attrs.update(axis=spec.attrs.get("axis", 1), flatten=1)


def get_softmax_axes(rank: int, axis: int, flatten: int) -> tuple[int, ...]:
    axis = normalize_axis(axis, rank)
    return tuple(range(axis, rank if flatten else axis + 1))


def _infer_softmax_shape(x: Shape, *, axis: int, flatten: int) -> Shape:
    get_softmax_axes(len(x), axis, flatten)
    return x


_SOFTMAX_FIELDS: dict[str, Any] = {"adapter": _adapt_softmax, "ge_attrs": {"axis": "axes"}, "passes": 7}


@op("Softmax", "norm", _infer_softmax_shape, ge="SoftmaxV2", **_SOFTMAX_FIELDS)
def softmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axes = get_softmax_axes(x.ndim, axis, flatten)
    y = x - x.max(axis=axes, keepdims=True, initial=-np.inf)
    np.exp(y, out=y)
    y /= y.sum(axis=axes, keepdims=True)
    return np.asarray(y)


@op("LogSoftmax", "norm", _infer_softmax_shape, ge="LogSoftmaxV2", **_SOFTMAX_FIELDS)
def log_softmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axes = get_softmax_axes(x.ndim, axis, flatten)
    y = x - x.max(axis=axes, keepdims=True, initial=-np.inf)
    return np.asarray(y - np.log(np.exp(y).sum(axis=axes, keepdims=True)))


@op("Hardmax", "other", _infer_softmax_shape, **_SOFTMAX_FIELDS)
def hardmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) if flatten else x
    y = np.zeros_like(rows)
    if y.size:
        np.put_along_axis(y, rows.argmax(axis, keepdims=True), 1, axis)
    return y.reshape(x.shape)
