"""Elementwise ops, with numpy broadcasting."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from engine.ir.tensor import BOOL, FLOAT32, FLOAT64, Array, DType, get_dtype_name, is_float8
from engine.ops.integers import divide_toward_zero, raise_integer_power
from engine.ops.numerics import saturate_float
from engine.ops.registry import op
from engine.ops.shapes import broadcast_shapes, build_dtype_rule, infer_same_shape

# erf(x) = tanh(x * P(x*x)) to within 2e-7, fitted on |x| <= 4; beyond that float32 erf is 1.
_ERF_POLYNOMIAL = (
    1.53814714e-07, -5.88710848e-06, 8.90358665e-05, -0.000623640169, -0.000187299472, 0.102767163, 1.12837942,
)  # fmt: skip


@op("Erf", "elementwise", infer_same_shape, passes=8)
def erf(x: Array) -> Array:
    if x.dtype == FLOAT64 or x.dtype.kind in "iu":
        return np.asarray(np.vectorize(math.erf, otypes=[FLOAT64])(x))
    x = np.clip(x, -4.5, 4.5)
    square = x * x
    result = square * _ERF_POLYNOMIAL[0]
    for coefficient in _ERF_POLYNOMIAL[1:-1]:
        result += coefficient
        result *= square
    result += _ERF_POLYNOMIAL[-1]
    result *= x
    return np.asarray(np.tanh(result))


@op("Sigmoid", "elementwise", infer_same_shape, passes=4)
def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@op("Softplus", "elementwise", infer_same_shape, passes=4)
def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


@op("HardSigmoid", "elementwise", infer_same_shape, passes=4)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(alpha * x + beta, 0, 1))


@op("Gelu", "elementwise", infer_same_shape, passes=12)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    return np.asarray(0.5 * x * (1 + erf(x * math.sqrt(0.5))))


@op("LeakyRelu", "elementwise", infer_same_shape, ge_attrs={"alpha": "negative_slope"})
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@op("Elu", "elementwise", infer_same_shape, passes=5)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@op("Selu", "elementwise", infer_same_shape, passes=6)
def selu(x: Array, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu", "elementwise", infer_same_shape, passes=6)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.asarray(np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0))


@op("Swish", "elementwise", infer_same_shape, passes=5)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return np.asarray(x * sigmoid(x * alpha))


@op("ThresholdedRelu", "elementwise", infer_same_shape, passes=2)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op("Shrink", "elementwise", infer_same_shape, passes=4, other_attrs=())
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5, **_: object) -> Array:
    """ONNX's function body casts `lambd` and `bias` to the dtype of `x`, which is wrong for integers.

    The node of a saved compilation may have the attributes `opset` and `output_count`, which are ignored.
    """
    if x.dtype.kind == "f":
        return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
    exact, offset = np.atleast_1d(x).astype(object), Fraction(bias)
    shrunk = np.where(exact < -lambd, exact + offset, np.where(exact > lambd, exact - offset, 0))
    return np.asarray(np.trunc(shrunk) % 2**64).astype(np.uint64).astype(x.dtype).reshape(x.shape)


def _squeeze_bound(bound: Array | float) -> Array | float:
    """Convert a one-element `bound` to a scalar, so that it adds no axis to a scalar input."""
    return bound.reshape(()) if isinstance(bound, np.ndarray) and bound.size == 1 else bound


@op("Clip", "elementwise", infer_same_shape, ge="ClipByValue", passes=2)
def clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    floored = x if min is None else np.maximum(x, _squeeze_bound(min))
    return floored if max is None else np.minimum(floored, _squeeze_bound(max))


@op("Div", "elementwise", broadcast_shapes, ge="RealDiv", passes=2)
def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return divide_toward_zero(a, b)


@op("Mod", "elementwise", broadcast_shapes, passes=4)
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.asarray(np.fmod(a, b) if fmod else np.mod(a, b))


@op("Pow", "elementwise", broadcast_shapes, passes=3)
def power(x: Array, exponent: Array) -> Array:
    # np.power takes thirty times as long as a multiplication.
    if exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in (2, 3):
        return x * x if exponent.item() == 2 else x * x * x
    return np.asarray(np.power(x, exponent)) if x.dtype.kind == "f" else raise_integer_power(x, exponent)


@op("Where", "elementwise", broadcast_shapes, ge="SelectV2", typed=1, passes=2)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@op("IsInf", "elementwise", infer_same_shape, dtype=build_dtype_rule(BOOL))
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.asarray(np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive)))


def _infer_cast_dtype(_: DType, *, to: DType, **__: object) -> DType:
    return to


@op("Cast", "elementwise", infer_same_shape, dtype=_infer_cast_dtype, ge_attrs={"to": "dst_type"}, dtype_attrs=("to",))
def cast(x: Array, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """Prepare `x` for the dtype `to`. The conversion itself happens when the result is stored."""
    if x.dtype.isbuiltin != 1:
        x = x.astype(FLOAT32)
    if get_dtype_name(to) == "float8_e8m0fnu":
        from onnx.numpy_helper import to_float8e8m0

        return to_float8e8m0(x, bool(saturate), round_mode)
    return saturate_float(x, to) if saturate and is_float8(to) else x


@op("CastLike", "elementwise", infer_same_shape, ge="Cast", typed=1)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@op("BitCast", "move", infer_same_shape, dtype=_infer_cast_dtype, dtype_attrs=("to",))
def bit_cast(x: Array, *, to: DType) -> Array:
    return x.view(to)


def _register_unary(name: str, function: Callable[[Array], Any], passes: float = 1, **fields: Any) -> None:
    op(name, "elementwise", infer_same_shape, passes=passes, **fields)(lambda x: function(x))


def _register_binary(name: str, function: Callable[[Array, Array], Any], **fields: Any) -> None:
    op(name, "elementwise", broadcast_shapes, **fields)(lambda a, b: function(a, b))


def _register_variadic(name: str, function: Callable[[Array, Array], Any], ge: str) -> None:
    op(name, "elementwise", broadcast_shapes, ge=ge)(lambda *operands: functools.reduce(function, operands))


_register_unary("Relu", lambda x: x.clip(0, np.inf) if x.dtype.kind == "f" else np.maximum(x, 0))  # clip is vectorized
_register_unary("Abs", np.abs)
_register_unary("Neg", np.negative)
_register_unary("Sign", np.sign, 3)
_register_unary("Floor", np.floor)
_register_unary("Ceil", np.ceil)
_register_unary("Round", np.rint)
_register_unary("Reciprocal", np.reciprocal, 2)
_register_unary("Sqrt", np.sqrt, 2)
_register_unary("Exp", np.exp, 2)
_register_unary("Log", np.log, 2)
_register_unary("Expm1", np.expm1, 3)
_register_unary("Log1p", np.log1p, 3)
_register_unary("Tanh", np.tanh, 6)
_register_unary("Softsign", lambda x: x / (1 + np.abs(x)), 4)
_register_unary("HardSwish", lambda x: x * hard_sigmoid(x, alpha=1 / 6), 5)
_register_unary("Mish", lambda x: x * np.tanh(softplus(x)), 11)
_register_unary("Not", np.logical_not, ge="LogicalNot")
_register_unary("IsNaN", np.isnan, ge="IsNan", dtype=build_dtype_rule(BOOL))
for _name, _function in {
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
}.items():  # fmt: skip
    _register_unary(_name, _function, 10)

_register_binary("Add", np.add)
_register_binary("Sub", np.subtract)
_register_binary("Mul", np.multiply)
_register_binary("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), passes=3)
_register_binary("And", np.logical_and, ge="LogicalAnd")
_register_binary("Or", np.logical_or, ge="LogicalOr")
_register_binary("Xor", np.logical_xor, ge="LogicalXor")
_register_binary("Equal", np.equal, dtype=build_dtype_rule(BOOL))
_register_binary("Less", np.less, dtype=build_dtype_rule(BOOL))
_register_binary("Greater", np.greater, dtype=build_dtype_rule(BOOL))
_register_binary("LessOrEqual", np.less_equal, ge="LessEqual", dtype=build_dtype_rule(BOOL))
_register_binary("GreaterOrEqual", np.greater_equal, ge="GreaterEqual", dtype=build_dtype_rule(BOOL))

_register_variadic("Sum", np.add, "AddN")
_register_variadic("Min", np.minimum, "Minimum")
_register_variadic("Max", np.maximum, "Maximum")
