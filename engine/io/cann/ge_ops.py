"""Translating GE's op types and attributes to the ONNX ops that the kernels implement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.errors import UnsupportedError
from engine.ir.tensor import DTYPE_CODES, Array, DType
from engine.ops.registry import OPS, SourceNodeSpec

ONNX_PREFIX = "onnx::"


@dataclass
class OpCall:
    """An op and its attributes. `op` starts as GE's type, and a translation converts the call to ONNX in place."""

    op: str
    attrs: dict[str, Any]
    constants: list[Array | None]  # by input slot
    output_dtype: DType | None
    output_count: int
    input_count: int = field(init=False)
    transposed_inputs: tuple[bool, ...] = ()  # for each input, whether its last two axes are exchanged first
    is_output_transposed: bool = False

    def __post_init__(self) -> None:
        self.input_count = len(self.constants)

    def pop_constant_input(self, slot: int, role: str) -> Any:
        """Remove the last input, at `slot`, and return its values, which ONNX takes as an attribute."""
        if slot >= len(self.constants) or (value := self.constants[slot]) is None:
            raise UnsupportedError(f"{self.op} needs its {role} as input {slot}, with is_const and const_value.")
        self.input_count = slot
        return tuple(value.ravel().tolist())

    def rename_attrs(self, **names: str) -> None:
        self.attrs = {names.get(key, key): value for key, value in self.attrs.items()}

    def require_attrs(self, **defaults: Any) -> None:
        """Remove the attributes in `defaults`. Raise UnsupportedError if one has another value."""
        for name, value in defaults.items():
            if self.attrs.pop(name, value) != value:
                raise UnsupportedError(f"{self.op} is supported only with {name} = {value}.")

    def convert_window_attrs(self) -> None:
        """Convert GE's NCHW sizes to spatial sizes, and its (top, bottom, left, right) pads to ONNX's order."""
        self.require_attrs(data_format="NCHW")
        for name in self.attrs.keys() & {"strides", "dilations", "ksize"}:
            if tuple(sizes := self.attrs[name])[:-2] != (1, 1):
                raise UnsupportedError(f"{self.op} has {name} = {list(sizes)}; expected [1, 1, height, width].")
            self.attrs[name] = sizes[2:]
        top, bottom, left, right = self.attrs.get("pads", (0,) * 4)
        self.attrs["pads"] = top, left, bottom, right


def _translate_conv(call: OpCall) -> str:
    call.convert_window_attrs()
    call.require_attrs(offset_x=0)
    call.rename_attrs(groups="group")
    return "Conv"


def _translate_pool(call: OpCall) -> str:
    call.convert_window_attrs()
    call.require_attrs(global_pooling=False, divisor_override=0)
    call.attrs["kernel_shape"] = call.attrs.pop("ksize")
    mode = call.attrs.pop("padding_mode", "CALCULATED")
    call.attrs["auto_pad"] = {"CALCULATED": "NOTSET", "SAME": "SAME_UPPER", "VALID": "VALID"}[mode]
    if call.op == "MaxPoolV3":
        return "MaxPool"
    call.attrs["count_include_pad"] = int(not call.attrs.pop("exclusive", True))
    return "AveragePool"


def _translate_matmul(call: OpCall) -> str:
    call.require_attrs(offset_x=0)
    call.rename_attrs(transpose_x1="transA", transpose_x2="transB")
    return "Gemm"


def _translate_batch_matmul(call: OpCall) -> str:
    call.require_attrs(offset_x=0)
    call.transposed_inputs = call.attrs.pop("adj_x1", False), call.attrs.pop("adj_x2", False)
    return "MatMul"


def _translate_softmax(call: OpCall) -> str:
    call.require_attrs(half_to_float=False)
    (call.attrs["axis"],) = call.attrs.pop("axes", (-1,))
    return call.op.removesuffix("V2")


def _translate_reduce(call: OpCall) -> str:
    call.attrs["keepdims"] = int(call.attrs.pop("keep_dims", False))
    if not call.op.endswith("D"):
        call.attrs["noop_with_empty_axes"] = int(call.attrs.get("noop_with_empty_axes", True))
    return call.op.removesuffix("D")


def _translate_cast(call: OpCall) -> str:
    target_dtype = call.attrs.pop("dst_type", call.output_dtype)
    if target_dtype is None:
        raise KeyError("dst_type")
    call.attrs["to"] = np.dtype({code: name for name, code in DTYPE_CODES.items()}.get(target_dtype, target_dtype))
    return "Cast"


def _translate_transpose(call: OpCall) -> str:
    call.attrs["perm"] = call.attrs["perm"] if call.op == "TransposeD" else call.pop_constant_input(1, "perm")
    return "Transpose"


def _translate_gather(call: OpCall) -> str:
    call.require_attrs(batch_dims=0)
    if call.op == "GatherV2":
        (call.attrs["axis"],) = call.pop_constant_input(2, "axis")
    return "Gather"


def _translate_concat(call: OpCall) -> str:
    call.require_attrs(N=call.input_count)
    call.attrs["axis"] = call.attrs.pop("concat_dim")
    return "Concat"


def _translate_add_n(call: OpCall) -> str:
    call.require_attrs(N=call.input_count)
    return "Sum"


def _translate_split(call: OpCall) -> str:
    call.output_count = call.attrs["num_split"]
    call.rename_attrs(split_dim="axis", num_split="num_outputs", size_splits="split")
    return "Split"


def _translate_layer_norm(call: OpCall) -> str:
    if call.output_count > 1:
        raise UnsupportedError("LayerNorm is supported with its first output alone, and not its mean and variance.")
    call.attrs.pop("begin_params_axis", None)
    call.attrs = {"axis": call.attrs.pop("begin_norm_axis", 0), "epsilon": 1e-7, **call.attrs}
    return "LayerNormalization"


def _translate_non_zero(call: OpCall) -> str:
    call.is_output_transposed = not call.attrs.pop("transpose", False)
    return "NonZero"


def _translate_trans_data(call: OpCall) -> str:
    """The conversion follows from the declared input and output formats, so the op is an Identity."""
    call.require_attrs(groups=1)
    call.attrs.clear()
    return "Identity"


def _translate_leaky_relu(call: OpCall) -> str:
    call.attrs["alpha"] = call.attrs.pop("negative_slope", 0.0)
    return "LeakyRelu"


def _make_translation(onnx_op: str, **default_attrs: Any) -> Callable[[OpCall], str]:
    def translate_op(call: OpCall) -> str:
        call.attrs = {**default_attrs, **call.attrs}
        return onnx_op

    return translate_op


_OPS_THAT_DIFFER_IN_GE = {"CastLike", "PRelu", "ThresholdedRelu", "Celu", "Shrink", "Swish", "Mean", "BitShift"}
_ELEMENTWISE_OPS = (
    op
    for op in OPS.values()
    if (op.kind, op.source) == ("elementwise", "own") and op.name.isalnum() and op.name not in _OPS_THAT_DIFFER_IN_GE
)
TRANSLATIONS: dict[str, Callable[[OpCall], str]] = {
    **{str(op.ge or op.name): _make_translation(op.name) for op in _ELEMENTWISE_OPS},
    **{name: _make_translation(name) for name in ("Range", "Reshape", "Tile")},
    **{
        f"Reduce{name}{suffix}": _translate_reduce
        for name in ("Sum", "Mean", "Max", "Min", "Prod")
        for suffix in ("", "D")
    },
    "Gelu": _make_translation("Gelu", approximate="tanh"),
    "Mod": _make_translation("Mod", fmod=1),
    "HardSigmoid": _make_translation("HardSigmoid", alpha=1 / 6),
    "Conv2D": _translate_conv,
    "MaxPoolV3": _translate_pool,
    "AvgPoolV2": _translate_pool,
    "MatMul": _translate_matmul,
    "MatMulV2": _translate_matmul,
    "BatchMatMul": _translate_batch_matmul,
    "BatchMatMulV2": _translate_batch_matmul,
    "SoftmaxV2": _translate_softmax,
    "LogSoftmaxV2": _translate_softmax,
    "Cast": _translate_cast,
    "Transpose": _translate_transpose,
    "TransposeD": _translate_transpose,
    "GatherV2": _translate_gather,
    "GatherV2D": _translate_gather,
    "ConcatD": _translate_concat,
    "SplitD": _translate_split,
    "SplitVD": _translate_split,
    "LayerNorm": _translate_layer_norm,
    "NonZero": _translate_non_zero,
    "TransData": _translate_trans_data,
    "LeakyRelu": _translate_leaky_relu,
    "AddN": _translate_add_n,
}


def _translate_onnx_op(call: OpCall) -> str:
    """Adapt an "onnx::" op as the importer does for the latest opset."""
    from onnx.defs import onnx_opset_version

    from engine.io.onnx.model_file import get_numpy_dtype

    op = call.op.removeprefix(ONNX_PREFIX)
    spelling = SourceNodeSpec(onnx_opset_version(), [], call.output_count, call.attrs)
    OPS[op].normalize_node(
        spelling, lambda dtype: get_numpy_dtype(dtype) if isinstance(dtype, int) else np.dtype(dtype)
    )
    return op


def get_translation(name: str) -> Callable[[OpCall], str]:
    if name.startswith(ONNX_PREFIX) and name.removeprefix(ONNX_PREFIX) in OPS:
        return _translate_onnx_op
    if name not in TRANSLATIONS:
        raise UnsupportedError(f"{name} is not among the single ops. An ONNX op can be named as {ONNX_PREFIX}TopK is.")
    return TRANSLATIONS[name]


def translate_call(call: OpCall) -> None:
    name = call.op
    translation = get_translation(call.op)
    try:
        call.op = translation(call)
    except (KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(f"{name} cannot take these attributes: {error} is missing or malformed.") from error
