"""The precision modes: which of its kernels' dtypes an op prefers, and why."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from engine.errors import OptionError, format_list
from engine.ir.graph import GEAR_SUFFIX, Node
from engine.ir.marks import KEEP_DTYPE
from engine.ir.tensor import BFLOAT16, FLOAT16, FLOAT32, DType, get_dtype_name
from engine.ops.device import CAST
from engine.ops.registry import OPS, get_ge_type, get_op_kind
from engine.options.compile_options import Options
from engine.options.flags import ALLOW_BF16, ALLOW_FP16, FORCE_FP16, FP32_MODES, MIXED_BF16, MIXED_MODES
from engine.options.syntax import OP_TYPE_PREFIX
from engine.target.op_store import KernelDtypes, get_dtype_selector, get_op_store


class DtypeChoice(NamedTuple):
    types: KernelDtypes
    reason: str
    unavailable_dtype: str = ""  # the dtype that keep_dtype requests, if no kernel supports it


def get_node_override[T](node: Node, overrides: Mapping[str, T]) -> T | None:
    """Return the entry of `overrides` for the name of `node` (also without its gear suffix), else for its op type."""
    if not overrides:
        return None
    names = (node.name, re.sub(rf"{GEAR_SUFFIX}\d+$", "", node.name), OP_TYPE_PREFIX + get_ge_type(node))
    return next((overrides[name] for name in names if name in overrides), None)


def _format_types(types: KernelDtypes) -> str:
    if types.output_dtype == types.input_dtype:
        return get_dtype_name(types.input_dtype)
    return f"{get_dtype_name(types.input_dtype)} into {get_dtype_name(types.output_dtype)}"


def _get_mixed_precision_color(node: Node, options: Options) -> str:
    name = get_ge_type(node)
    color = get_op_store(options.chip).mixed_precision_lists.get(name, "gray")
    added = (listed for (listed, op), is_added in options.mixlist.items() if is_added and op == name)
    return next(added, "gray" if (color, name) in options.mixlist else color).replace("gray", "grey")


def select_dtypes(
    node: Node, supported: list[KernelDtypes], options: Options, producer_dtype: DType | None = None
) -> DtypeChoice | None:
    """Select the preferred types among `supported`. `producer_dtype` never affects whether the result is None."""
    origin = get_dtype_selector(node).origin_dtype
    if (requested := _get_custom_types(node, supported, options)) is not None:
        return DtypeChoice(requested, f"The user sets {node.name} to {_format_types(requested)}.")
    lossless_types = (
        _build_uniform_types(origin, FLOAT32) if origin in (FLOAT16, BFLOAT16) else _build_uniform_types(origin)
    )
    is_kept = KEEP_DTYPE in node.marks or OP_TYPE_PREFIX + get_ge_type(node) in options.keep_dtype
    preferred, cause = _get_preferred_types(node, origin, lossless_types, options, producer_dtype)
    unavailable_dtype = get_dtype_name(origin) if is_kept and not set(lossless_types) & set(supported) else ""
    if is_kept and not unavailable_dtype:
        preferred, cause = lossless_types, f"{node.name} is tagged to keep its dtype"
    if not (selected := next((types for types in preferred if types in supported), None)):
        return None
    if selected != preferred[0]:
        cause += f"; {get_ge_type(node)} has no such kernel for these shapes"
    return DtypeChoice(selected, f"{cause}, so it runs in {_format_types(selected)}.", unavailable_dtype)


def _build_uniform_types(*dtypes: DType) -> list[KernelDtypes]:
    return [KernelDtypes(dtype, dtype) for dtype in dtypes]


def _get_preferred_types(
    node: Node, origin: DType, lossless_types: list[KernelDtypes], options: Options, producer_dtype: DType | None
) -> tuple[list[KernelDtypes], str]:
    mode = options.precision_mode
    is_cube = get_op_kind(node) == "cube"
    default_cause = f"{node.name} is {get_dtype_name(origin)} in the model"
    if node.op == CAST or origin not in (FLOAT16, BFLOAT16, FLOAT32):
        return lossless_types, default_cause
    if mode == FORCE_FP16:
        return [*_build_uniform_types(FLOAT16), *lossless_types], f"{mode} prefers float16 for every float op"
    if mode in FP32_MODES:
        if is_cube:
            preferred = [KernelDtypes(FLOAT16, FLOAT32), *_build_uniform_types(FLOAT32, FLOAT16)]
            return preferred, f"{mode} prefers float16 into float32 on the cube"
        return _build_uniform_types(FLOAT32, origin, FLOAT16), f"{mode} prefers float32 for vector ops"
    narrow_dtype = BFLOAT16 if mode in (MIXED_BF16, ALLOW_BF16) else FLOAT16
    narrow_types = _build_uniform_types(narrow_dtype) if origin == FLOAT32 else []
    color = _get_mixed_precision_color(node, options) if mode in MIXED_MODES else ""
    if color == "white":
        return [*narrow_types, *lossless_types], f"{get_ge_type(node)} is on the white list"
    if color == "black":
        return lossless_types, f"{get_ge_type(node)} is on the black list"
    if color and producer_dtype is not None:
        preferred = (
            [*narrow_types, *lossless_types]
            if KernelDtypes(producer_dtype, producer_dtype) in narrow_types
            else [*lossless_types, *narrow_types]
        )
        return preferred, f"{get_ge_type(node)} is grey, and its producer gives {get_dtype_name(producer_dtype)}"
    if (color or mode == ALLOW_FP16) and is_cube:
        return [*narrow_types, *lossless_types], f"{mode} prefers 16 bits on the cube"
    if color or mode in (ALLOW_FP16, ALLOW_BF16):
        return [*lossless_types, *narrow_types], default_cause
    return lossless_types, default_cause


def _get_custom_types(node: Node, supported: list[KernelDtypes], options: Options) -> KernelDtypes | None:
    if not (requested := get_node_override(node, options.custom_dtypes)):
        return None
    op = OPS[node.op]
    typed_desc = get_dtype_selector(node)
    inputs, outputs = (list(map(np.dtype, names)) for names in requested)
    input_dtype = inputs[min(op.typed, len(inputs) - 1)] if inputs else outputs[0]
    if outputs and op.typed_by_output:
        input_dtype = outputs[0]
    output_dtype = outputs[0] if outputs and node.outputs[0].origin_dtype == typed_desc.origin_dtype else input_dtype
    are_both_floats = {input_dtype, typed_desc.origin_dtype} <= {FLOAT16, BFLOAT16, FLOAT32}
    is_lossless_kind = input_dtype == typed_desc.origin_dtype or are_both_floats
    if (
        KernelDtypes(input_dtype, output_dtype) not in supported
        or not is_lossless_kind
        or (node.op == CAST and input_dtype != typed_desc.origin_dtype)
    ):
        kernels = format_list(list(dict.fromkeys(map(_format_types, supported))), 8) or "nothing"
        raise OptionError(
            f"{node.name}, which is {get_dtype_name(typed_desc.origin_dtype)}, cannot run in "
            f"{_format_types(KernelDtypes(input_dtype, output_dtype))}. "
            f"On {options.chip.name} the AI Core runs {get_ge_type(node)} in {kernels}."
        )
    return KernelDtypes(input_dtype, output_dtype)
