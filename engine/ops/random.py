"""Random ops. Each node has a seed, so the device and the reference evaluation always draw the same values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.ir.tensor import BOOL, FLOAT32, INT32, Array, DType, Shape
from engine.ops.norm import softmax
from engine.ops.registry import SourceNodeSpec, op
from engine.ops.shapes import infer_same_shape


def _set_default_seed(spec: SourceNodeSpec) -> None:
    spec.attrs.setdefault("seed", spec.node_id)


def _create_generator(seed: float) -> np.random.RandomState:
    """Use numpy's legacy generator, which produced ONNX's seeded test cases."""
    return np.random.RandomState(int(seed) % 2**32)


def _infer_dtype(like: DType = FLOAT32, *, dtype: DType | None, **_: object) -> DType:
    return dtype or like


_RANDOM_FIELDS: dict[str, Any] = {
    "adapter": _set_default_seed,
    "is_random": True,
    "folds": False,
    "formats": "breaks",
    "passes": 16,
}
_TYPED_RANDOM_FIELDS: dict[str, Any] = {**_RANDOM_FIELDS, "dtype": _infer_dtype, "dtype_attrs": ("dtype",)}


def _register_distribution(name: str, kernel: Callable[..., Array]) -> None:
    op(name, "other", lambda *, shape, **_: shape, **_TYPED_RANDOM_FIELDS)(kernel)
    op(f"{name}Like", "other", infer_same_shape, **_TYPED_RANDOM_FIELDS)(kernel)


def _draw_normal(
    like: Array | None = None, *, seed: float, shape: Shape = (), mean: float = 0, scale: float = 1, dtype: Any = None
) -> Array:
    return _create_generator(seed).normal(mean, scale, shape if like is None else like.shape)


def _draw_uniform(
    like: Array | None = None, *, seed: float, shape: Shape = (), low: float = 0, high: float = 1, dtype: Any = None
) -> Array:
    return _create_generator(seed).uniform(low, high, shape if like is None else like.shape)


_register_distribution("RandomNormal", _draw_normal)
_register_distribution("RandomUniform", _draw_uniform)


@op("Bernoulli", "other", infer_same_shape, **_TYPED_RANDOM_FIELDS)
def bernoulli(probability: Array, *, seed: float, dtype: Any = None) -> Array:
    return _draw_uniform(probability, seed=seed) < probability


@op("Multinomial", "other", lambda x, *, sample_size, **_: (x[0], sample_size), **_TYPED_RANDOM_FIELDS)
def multinomial(logits: Array, *, seed: float, sample_size: int = 1, dtype: Any = INT32) -> Array:
    cumulative = np.cumsum(softmax(logits), 1)
    draws = _draw_uniform(seed=seed, shape=(len(logits), sample_size))
    return np.array(
        [np.searchsorted(row, row_draws * row[-1], "right") for row, row_draws in zip(cumulative, draws, strict=True)]
    )


@op("Dropout", "other", lambda x, *_, **__: [x, x], dtype=lambda x, *_, **__: [x, BOOL], **_RANDOM_FIELDS)
def dropout(x: Array, ratio: Any = None, training_mode: Array | None = None, *, seed: float) -> list[Array]:
    if training_mode is None or not training_mode.any():
        return [x, np.ones(x.shape, BOOL)]
    ratio = 0.5 if ratio is None else ratio
    is_kept = _draw_uniform(x, seed=seed) >= ratio
    return [x * is_kept / (1 - ratio), is_kept]
