"""Validation of a single op's attributes, so that none is ignored or misread."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from engine.errors import UnsupportedError, format_list
from engine.io.cann.ge_ops import ONNX_PREFIX, TRANSLATIONS, OpCall
from engine.ir.tensor import DTYPE_CODES, NCHW, ND, UNKNOWN, Shape, get_dtype_name
from engine.ops.registry import OPS, Op


class AttributeType(NamedTuple):
    description: str
    is_valid: Callable[[Any], bool]


def _make_list_type(description: str, element: AttributeType, length: int | None = None) -> AttributeType:
    def is_valid(value: Any) -> bool:
        return isinstance(value, tuple) and length in (None, len(value)) and all(map(element.is_valid, value))

    return AttributeType(description, is_valid)


def _make_enum_type(*choices: str) -> AttributeType:
    return AttributeType(
        format_list(choices, len(choices), "or"), lambda value: isinstance(value, str) and value in choices
    )


_INT = AttributeType("an integer", lambda value: np.issubdtype(type(value), np.integer) and abs(value) < 1 << 63)
_POSITIVE = AttributeType("a positive integer", lambda value: _INT.is_valid(value) and value > 0)
_FLOAT = AttributeType("a number", lambda value: _INT.is_valid(value) or isinstance(value, float | np.floating))
_BOOL = AttributeType("true or false", lambda value: isinstance(value, int) and value in (0, 1))
_STRING = AttributeType("a string", lambda value: isinstance(value, str))
_INTS = _make_list_type("a list of integers", _INT)
_SIZES = AttributeType("a list of positive integers", lambda value: _INTS.is_valid(value) and min(value, default=0) > 0)
_GE_DTYPE = AttributeType(
    "a dtype's name or GE's code for it",
    lambda value: isinstance(value, np.dtype) or (_INT.is_valid(value) and value in DTYPE_CODES.values()),
)
_ONNX_DTYPE = AttributeType(
    "a dtype's name or ONNX's code for it", lambda value: isinstance(value, np.dtype) or _INT.is_valid(value)
)
_NCHW_SIZES = AttributeType(
    "[1, 1, height, width] with positive integers",
    lambda value: _SIZES.is_valid(value) and len(value) == 4 and value[:2] == (1, 1),
)
_PADS = AttributeType(
    "[top, bottom, left, right] with non-negative integers",
    lambda value: _INTS.is_valid(value) and len(value) == 4 and min(value) >= 0,
)

_WINDOW = {"strides": _NCHW_SIZES, "pads": _PADS, "dilations": _NCHW_SIZES, "data_format": _STRING}
_POOL = {
    **_WINDOW, "ksize": _NCHW_SIZES, "padding_mode": _make_enum_type("CALCULATED", "SAME", "VALID"),
    "global_pooling": _BOOL, "ceil_mode": _BOOL,
}  # fmt: skip
_REDUCE = {"keep_dims": _BOOL, "noop_with_empty_axes": _BOOL}
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
_SPLIT = {"split_dim": _INT, "num_split": _POSITIVE}
# An op that is not listed has the attributes of its ONNX counterpart.
_GE_ATTRIBUTES: dict[str, Mapping[str, AttributeType]] = {
    "Conv2D": {**_WINDOW, "groups": _POSITIVE, "offset_x": _INT},
    "MaxPoolV3": _POOL,
    "AvgPoolV2": {**_POOL, "exclusive": _BOOL, "divisor_override": _INT},
    **{op: {"transpose_x1": _BOOL, "transpose_x2": _BOOL, "offset_x": _INT} for op in ("MatMul", "MatMulV2")},
    **{op: {"adj_x1": _BOOL, "adj_x2": _BOOL, "offset_x": _INT} for op in ("BatchMatMul", "BatchMatMulV2")},
    **{op: {"axes": _make_list_type("a list of one integer", _INT, 1), "half_to_float": _BOOL}
       for op in ("SoftmaxV2", "LogSoftmaxV2")},
    **dict.fromkeys(_REDUCTIONS, _REDUCE),
    **{f"{op}D": {"axes": _INTS, **_REDUCE} for op in _REDUCTIONS},
    "AddN": {"N": _POSITIVE},
    "Cast": {"dst_type": _GE_DTYPE},
    "Transpose": {},
    "TransposeD": {"perm": _INTS},
    "GatherV2": {"batch_dims": _INT},
    "GatherV2D": {"axis": _INT, "batch_dims": _INT},
    "ConcatD": {"concat_dim": _INT, "N": _POSITIVE},
    "SplitD": _SPLIT,
    "SplitVD": {**_SPLIT, "size_splits": _INTS},
    "LayerNorm": {"begin_norm_axis": _INT, "begin_params_axis": _INT, "epsilon": _FLOAT},
    "NonZero": {"transpose": _BOOL},
    "TransData": {"src_format": _STRING, "dst_format": _STRING, "groups": _INT},
    "LeakyRelu": {"negative_slope": _FLOAT},
}  # fmt: skip

_ONNX_TYPES = {
    "INT": _INT, "INTS": _INTS, "FLOAT": _FLOAT, "FLOATS": _make_list_type("a list of numbers", _FLOAT),
    "STRING": _STRING, "STRINGS": _make_list_type("a list of strings", _STRING),
}  # fmt: skip
_ANNOTATION_TYPES = {int: _INT, float: _FLOAT, str: _STRING, Shape: _INTS}
_ANY = AttributeType("any value", lambda _: True)
# ONNX's schemas state these constraints only in prose. A key is an attribute, or "op.attribute".
_ONNX_CONSTRAINTS = {
    "strides": _SIZES, "dilations": _SIZES, "kernel_shape": _SIZES,
    "auto_pad": _make_enum_type("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"),
    "approximate": _make_enum_type("none", "tanh"),
    "round_mode": _make_enum_type("up", "down", "nearest"),
    "nearest_mode": _make_enum_type("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": _make_enum_type("stretch", "not_larger", "not_smaller"),
    **{f"{op}.mode": _make_enum_type("DCR", "CRD") for op in ("DepthToSpace", "SpaceToDepth")},
    **{f"{op}.direction": _make_enum_type("forward", "reverse", "bidirectional") for op in ("RNN", "GRU", "LSTM")},
    **{f"{op}.reduction": _make_enum_type("none", "sum", "mean")
       for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    "BitShift.direction": _make_enum_type("LEFT", "RIGHT"),
    "GridSample.mode": _make_enum_type("linear", "nearest", "cubic", "bilinear", "bicubic"),
    "GridSample.padding_mode": _make_enum_type("zeros", "border", "reflection"),
    "RoiAlign.mode": _make_enum_type("avg", "max"),
    "RoiAlign.coordinate_transformation_mode": _make_enum_type("half_pixel", "output_half_pixel"),
    "TensorScatter.mode": _make_enum_type("linear", "circular"),
}  # fmt: skip
_FILTER_INDEXES = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}


def format_attribute(value: Any) -> str:
    """Format `value` as JSON, which is how the user wrote it."""
    return get_dtype_name(value) if isinstance(value, np.dtype) else json.dumps(value, default=str)


def get_attribute_types(op: str) -> Mapping[str, AttributeType]:
    """Return the attributes of `op`, which is a GE type or "onnx::" and an ONNX type."""
    if op in _GE_ATTRIBUTES:
        return _GE_ATTRIBUTES[op]
    if op in TRANSLATIONS:
        return _get_onnx_attribute_types(TRANSLATIONS[op](OpCall(op, {}, [], None, 1)))
    return _get_onnx_attribute_types(op.removeprefix(ONNX_PREFIX))


def is_dtype_attribute(op: str, name: str) -> bool:
    return get_attribute_types(op).get(name) in (_GE_DTYPE, _ONNX_DTYPE)


@cache
def _get_schema_types() -> dict[str, dict[str, str]]:
    """Map each ONNX op to its attributes' type names. Older opsets count: kernels take `axes` in either form."""
    from onnx.defs import get_all_schemas_with_history

    types: dict[str, dict[str, str]] = {}
    for schema in sorted(get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        types.setdefault(schema.name, {}).update({name: entry.type.name for name, entry in schema.attributes.items()})  # type: ignore[attr-defined]
    return types


def _get_onnx_attribute_types(name: str) -> dict[str, AttributeType]:
    op = OPS[name]
    schema = _get_schema_types().get(name)
    if schema is None or op.source == "user":
        types = _get_kernel_attribute_types(op)
    else:
        types = {key: _ONNX_TYPES[kind] for key, kind in schema.items() if kind in _ONNX_TYPES}
        types = {key: _ONNX_CONSTRAINTS.get(f"{name}.{key}", _ONNX_CONSTRAINTS.get(key, types[key])) for key in types}
    return types | dict.fromkeys(op.dtype_attrs, _ONNX_DTYPE)


def _get_kernel_attribute_types(op: Op) -> dict[str, AttributeType]:
    parameters = (
        parameter for parameter in op.signature.parameters.values() if parameter.kind is parameter.KEYWORD_ONLY
    )
    types = {parameter.name: _ANNOTATION_TYPES.get(parameter.annotation, _ANY) for parameter in parameters}
    return {name: _ONNX_CONSTRAINTS.get(name, _ANY) for name in op.other_attrs or ()} | types


def validate_attributes(
    op: str, attrs: Mapping[str, Any], shapes: Sequence[Shape | None], formats: Mapping[str, str]
) -> None:
    """Raise UnsupportedError, naming the attribute, unless `op` can honour all of `attrs`.

    `shapes` are the inputs' origin shapes. `formats` has the declared "src_format" and "dst_format".
    """
    types = get_attribute_types(op)
    if unknown_names := [name for name in attrs if name not in types]:
        hint = f"Its attributes are {format_list(sorted(types), len(types))}." if types else "It has no attributes."
        raise UnsupportedError(f"{op} is not supported with {format_list(unknown_names)}. {hint}")
    for name, value in attrs.items():
        if types[name].is_valid(value):
            expected = _find_conflict(op, name, attrs, shapes, formats)
        else:
            expected = types[name].description
        if expected:
            raise UnsupportedError(
                f"{op} cannot take these attributes: {name} is {format_attribute(value)}; expected {expected}."
            )


def _find_conflict(
    op: str, name: str, attrs: Mapping[str, Any], shapes: Sequence[Shape | None], formats: Mapping[str, str]
) -> str:
    """Describe the expected value if attribute `name` contradicts another attribute or a tensor, else return ""."""
    value = attrs[name]
    input_shapes = {index: shape for index, shape in enumerate(shapes) if shape is not None}
    data_shape = input_shapes.get(0, ())
    rank = len(data_shape)
    match op.removeprefix(ONNX_PREFIX), name:
        case "MaxPoolV3" | "AvgPoolV2", "pads" | "ceil_mode" if attrs.get("padding_mode", "CALCULATED") != "CALCULATED":
            if np.any(value):
                return f"its default, because padding_mode is {attrs['padding_mode']} and not CALCULATED"
        case _, "pads" if attrs.get("auto_pad", "NOTSET") != "NOTSET" and np.any(value):
            return f"zeros, because auto_pad is {attrs['auto_pad']} and not NOTSET"
        case _, "pads" if value == ():
            return "two integers for each padded axis"
        case conv, "kernel_shape" if filter_shape := input_shapes.get(_FILTER_INDEXES.get(conv, -1)):
            if value != filter_shape[2:] and UNKNOWN not in filter_shape[2:]:
                return f"{list(filter_shape[2:])}, the spatial shape of the filter"
        case _, "axes" if op.endswith("D") and len({axis % max(rank, 1) for axis in value}) < len(value):
            return "distinct axes"
        case "AddN" | "ConcatD", "N" if value != len(input_shapes):
            return f"{len(input_shapes)}, the number of inputs"
        case "TransposeD" | "Transpose", "perm" if sorted(axis % max(rank, 1) for axis in value) != list(range(rank)):
            return f"a permutation of the input's {rank} axes"
        case "SplitVD", "size_splits" if _INT.is_valid(count := attrs.get("num_split")) and len(value) != count:
            return f"{count} sizes, because num_split is {count}"
        case "SplitD", "num_split" if _INT.is_valid(axis := attrs.get("split_dim", 0)) and -rank <= axis < rank:
            if data_shape[axis] != UNKNOWN and data_shape[axis] % value:
                return f"a divisor of {data_shape[axis]}, the size of axis {axis}"
        case "LayerNorm", "begin_params_axis" if gamma_shape := input_shapes.get(1):
            if value not in (rank - len(gamma_shape), -len(gamma_shape)):
                return f"{rank - len(gamma_shape)}, because gamma has shape {list(gamma_shape)}"
        case "TransData", "src_format" | "dst_format" if value != formats[name]:
            if {value, formats[name]} != {ND, NCHW}:
                return f"{formats[name]}, the format that is declared for the tensor"
    return ""
