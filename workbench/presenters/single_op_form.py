"""The fields of the Single op page, to and from an op's specification."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.errors import OptionError
from engine.io.cann.single_op_json import (
    OpSpec,
    TensorSpec,
    build_unique_dict,
    freeze_attribute,
    parse_constant,
    parse_dtype_name,
)
from engine.ir.tensor import ND, get_dtype_name
from engine.options.shapes import Range, format_size_range, parse_shapes

Form = dict[str, str]

_MIN_ROW_COUNT = 3
_IMAGE, _MATRIX = "float16 NCHW 1,24,56,56", "float16 ND 128,768"
_WINDOW = {"ksize": [1, 1, 3, 3], "strides": [1, 1, 2, 2], "pads": [1, 1, 1, 1]}
_BINARY_OPS = "Add AddN Sub Mul RealDiv Pow Mod Minimum Maximum Equal Less LessEqual Greater GreaterEqual"
# The example inputs and attributes of each op type.
_PRESETS: dict[str, tuple[list[str], Any]] = {
    name: preset
    for names, preset in {
        "Conv2D": ([_IMAGE, "float16 NCHW 64,24,3,3"], {"strides": [1, 1, 1, 1], "pads": [1, 1, 1, 1]}),
        "MaxPoolV3 AvgPoolV2": ([_IMAGE], _WINDOW),
        "MatMul MatMulV2": ([_MATRIX, "float16 ND 768,3072"], {}),
        "BatchMatMul BatchMatMulV2": (["float16 ND 12,1~256,64", "float16 ND 12,64,128"], {}),
        _BINARY_OPS: ([_MATRIX, "float16 ND 768"], {}),
        "LogicalAnd LogicalOr LogicalXor": (["bool ND 128", "bool ND 128"], {}),
        "LogicalNot": (["bool ND 128"], {}),
        "SelectV2": (["bool ND 768", _MATRIX, _MATRIX], {}),
        "ClipByValue": ([_MATRIX, "float16 ND =-1", "float16 ND =1"], {}),
        "Cast": ([_MATRIX], {"dst_type": "float32"}),
        "ConcatD": ([_MATRIX, _MATRIX], {"concat_dim": 0}),
        "SplitD": ([_MATRIX], {"split_dim": 1, "num_split": 3}),
        "SplitVD": ([_MATRIX], {"split_dim": 1, "num_split": 2, "size_splits": [256, 512]}),
        "GatherV2": ([_MATRIX, "int32 ND 16", "int32 ND =[0]"], {}),
        "GatherV2D": ([_MATRIX, "int32 ND 16"], {"axis": 0}),
        "LayerNorm": ([_MATRIX, "float16 ND 768", "float16 ND 768"], {"begin_norm_axis": -1}),
        "NonZero": (["bool ND 8,16"], {}),
        "Range": (["int32 ND =0", "int32 ND []", "int32 ND =1"], {}),
        "Reshape": ([_MATRIX, "int64 ND =[-1,64]"], {}),
        "Tile": ([_MATRIX, "int64 ND =[2,1]"], {}),
        "TransData": (["float16 NC1HWC0 1,24,56,56"], {}),
        "Transpose": ([_MATRIX, "int32 ND =[1,0]"], {}),
        "TransposeD": ([_MATRIX], {"perm": [1, 0]}),
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd": ([_MATRIX, "int32 ND =[1]"], {}),
        "ReduceSumD ReduceMeanD ReduceMaxD ReduceMinD ReduceProdD": ([_MATRIX], {"axes": [1]}),
    }.items()
    for name in names.split()
}


def count_input_rows(form: Mapping[str, str]) -> int:
    return max(next(slot for slot in itertools.count() if f"shape{slot}" not in form), _MIN_ROW_COUNT)


def build_preset_form(op: str) -> Form:
    inputs, attrs = _PRESETS.get(op, ([_MATRIX], {}))
    rows = [zip(("dtype", "format", "shape"), description.split(), strict=True) for description in inputs]
    fields = {f"{name}{slot}": value for slot, row in enumerate(rows) for name, value in row}
    return {"type": op, "attrs": json.dumps(attrs) if attrs else "", **fields}


def format_op_form(spec: OpSpec) -> Form:
    attrs = {name: get_dtype_name(value) if isinstance(value, np.dtype) else value for name, value in spec.attrs}
    if spec.op == "Cast" and spec.outputs:
        attrs.setdefault("dst_type", get_dtype_name(spec.outputs[0].dtype))
    form = {"type": spec.op, "attrs": json.dumps(attrs) if attrs else ""}
    for slot, tensor in enumerate(spec.inputs):
        form[f"shape{slot}"] = ""
        if tensor:
            value, sizes = tensor.value, ",".join(map(format_size_range, tensor.ranges)) or "[]"
            form[f"shape{slot}"] = sizes if value is None else "=" + json.dumps(value.tolist())
            form |= {f"dtype{slot}": get_dtype_name(tensor.dtype), f"format{slot}": tensor.format}
    return {**form, "output_format": spec.outputs[0].format if spec.outputs else ND}


def parse_op_form(form: Mapping[str, str]) -> OpSpec:
    try:
        attrs = json.loads(form.get("attrs", "").strip() or "{}", object_pairs_hook=build_unique_dict)
        pairs = tuple((name, freeze_attribute(name, value)) for name, value in attrs.items())
    except (ValueError, AttributeError, TypeError) as error:
        raise OptionError(f'Write the attributes as a JSON object, such as {{"axes": [1]}}: {error}.') from error
    inputs = tuple(_parse_tensor(form, slot) for slot in range(count_input_rows(form)))
    return OpSpec(form["type"], inputs, (), pairs, form.get("output_format", ND))


def _parse_ranges(text: str) -> tuple[Range, ...]:
    shapes = parse_shapes("x:" if text == "[]" else f"x:{text}")
    if list(shapes) != ["x"]:
        raise ValueError(f"{text} is more than one shape")
    return shapes["x"]


def _parse_tensor(form: Mapping[str, str], slot: int) -> TensorSpec | None:
    if not (text := form.get(f"shape{slot}", "").strip()):
        return None
    storage_format = form.get(f"format{slot}", ND)
    try:
        dtype = parse_dtype_name(form.get(f"dtype{slot}", ""))
        if not text.startswith("="):
            return TensorSpec(dtype, storage_format, _parse_ranges(text))
        value = parse_constant(json.loads(text[1:]), dtype)
    except (ValueError, TypeError, OverflowError, OptionError) as error:
        hint = "Write sizes such as 8,16, ranges such as 1~8,-1, [] for a scalar, or a constant such as =[1,0]."
        raise OptionError(f'Input {slot} cannot be "{text}" in {form.get(f"dtype{slot}")}. {hint}') from error
    return TensorSpec(dtype, storage_format, tuple((size, size) for size in value.shape), tuple(value.ravel().tolist()))
