"""Format the first values of a tensor as one line of text."""

from engine.ir.tensor import Array
from engine.ops.numerics import widen_float

_DEFAULT_VALUE_COUNT = 6


def format_tensor_preview(value: Array, count: int = _DEFAULT_VALUE_COUNT) -> str:
    """Return the first `count` elements of `value`, followed by an ellipsis if it has more."""
    texts = [_format_element(element) for element in widen_float(value.flat[:count]).tolist()]
    if value.size > count:
        texts.append("…")
    return ", ".join(texts)


def _format_element(element: object) -> str:
    return f"{element:.4g}" if isinstance(element, float) else str(element)
