"""The op vocabulary. Importing this package declares every family."""

from engine.ops import (
    borrowed,
    conv,
    device,
    elementwise,
    indexing,
    linalg,
    movement,
    norm,
    pool,
    quant,
    recurrent,
    reduce,
    resize,
    views,
)  # fmt: skip

__all__ = [
    "borrowed", "conv", "device", "elementwise", "indexing", "linalg", "movement",
    "norm", "pool", "quant", "recurrent", "reduce", "resize", "views",
]  # fmt: skip
