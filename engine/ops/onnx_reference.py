"""Ops without a built-in kernel. They run on the AI CPU through `onnx.reference`, with ONNX's shape inference.

onnx is imported only when a model has one of them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import INT64, UNKNOWN, UNKNOWN_RANK, Array, DType, Shape, TensorDesc, count_elements
from engine.ir.weight import Weight
from engine.ops.registry import SourceNodeSpec, op
from engine.ops.shapes import MAX_SHAPE_TENSOR_ELEMENTS, infer_same_shape

# fmt: off
# ONNX defines these as functions of other ops, so the compiler inlines them.
FUNCTIONS = (
    "AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul", "HammingWindow",
    "HannWindow", "LinearAttention", "LogCumSumExp", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Pack",
    "SoftmaxCrossEntropyLoss", "SwiGLU", "Unpack",
)
_REFERENCE_OPS = (
    "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Col2Im", "CumProd", "DeformConv",
    "DequantizePacked", "Det", "EyeLike", "MaxUnpool", "Mean", "MelWeightMatrix", "OneHot", "ReverseSequence",
    "TensorScatter", "TfIdfVectorizer", "Unique",
)
# fmt: on
# The slots that take a scalar, for which exporters also write a one-element vector.
_SCALAR_INPUTS = {"OneHot": (1,), "CumProd": (1,), "MelWeightMatrix": (0, 1, 2, 3, 4)}

InputTypes = tuple[tuple[DType, Shape] | None, ...]
Attributes = tuple[tuple[str, Any], ...]


def _normalize_input(name: str, slot: int, value: Array) -> Array:
    """Convert a valid input that onnx.reference or ONNX's shape inference mishandles to an equivalent one."""
    if slot in _SCALAR_INPUTS.get(name, ()) and value.size == 1:
        value = value.reshape(())
    if name == "OneHot" and slot < 2:  # the specification casts indices and depth to int64
        if slot == 1 and (value < 0).any():
            raise ValueError(f"depth is {value}; expected a non-negative value")
        return np.asarray(np.minimum(value, np.iinfo(INT64).max) if value.dtype == np.uint64 else value).astype(INT64)
    return value


def _record_opset(spec: SourceNodeSpec) -> None:
    spec.attrs.update(opset=spec.opset, output_count=spec.output_count)


def _find_unsupported_variant(node: Node) -> str | None:
    import onnx
    from onnx.reference.op_run import RuntimeContextError
    from onnx.reference.ops import load_op

    opset = node.attrs["opset"]
    if not onnx.defs.has(node.op, opset):
        return f"the semantics of opset {opset}"
    if unknown_names := node.attrs.keys() - {"opset", "output_count", *onnx.defs.get_schema(node.op, opset).attributes}:
        return ", ".join(sorted(unknown_names))
    try:
        load_op("", node.op, opset, evaluator_cls=onnx.reference.ReferenceEvaluator)
    except RuntimeContextError:
        return None  # it is a function, whose body depends on its inputs' types
    except RuntimeError, NotImplementedError:
        return f"the semantics of opset {opset}"
    return None


def build_single_node_model(
    name: str, types: InputTypes, attributes: Attributes, constants: Sequence[tuple[int, Array]] = ()
) -> Any:
    """Build an ONNX model with one node of the op `name`. `constants` are the inputs with known values, by slot."""
    from onnx import ValueInfoProto, defs, helper, numpy_helper

    attrs: dict[str, Any] = {}
    for key, value in attributes:
        if value != ():
            attrs[key] = numpy_helper.from_array(value.load()) if isinstance(value, Weight) else value
    opset = attrs.pop("opset")
    output_names = [f"y{index}" for index in range(attrs.pop("output_count"))]
    input_names = [f"x{slot}" if input_type else "" for slot, input_type in enumerate(types)]
    node = helper.make_node(name, input_names, output_names, **attrs)
    if name in FUNCTIONS:  # shape inference through a function body does not apply the defaults
        for key, attribute in defs.get_schema(name, opset).attributes.items():
            if attribute.default_value.type and key not in attrs:
                node.attribute.append(attribute.default_value)
    inputs = []
    for input_name, input_type in zip(input_names, types, strict=True):
        if input_type is None:
            continue
        dtype, shape = input_type
        sizes = None
        if shape != UNKNOWN_RANK:
            sizes = [None if size == UNKNOWN else size for size in shape]
        inputs.append(helper.make_tensor_value_info(input_name, helper.np_dtype_to_tensor_dtype(dtype), sizes))
    outputs = [ValueInfoProto(name=output_name) for output_name in output_names]
    initializers = [numpy_helper.from_array(value, f"x{slot}") for slot, value in constants]
    graph = helper.make_graph([node], name, inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def _infer_outputs(node: Node, inputs: Sequence[TensorDesc | None], get_value: Callable[[int], Array | None]) -> Any:
    from onnx import helper, shape_inference

    types = [(desc.origin_dtype, desc.origin_shape) if desc else None for desc in inputs]
    constants = {}
    for slot, desc in enumerate(inputs):
        if desc is None or not 0 <= count_elements(desc.origin_shape) <= MAX_SHAPE_TENSOR_ELEMENTS:
            continue
        value = get_value(slot)
        if value is not None:
            constants[slot] = _normalize_input(node.op, slot, value)
            types[slot] = (constants[slot].dtype, constants[slot].shape)
    model = build_single_node_model(node.op, tuple(types), tuple(node.attrs.items()), list(constants.items()))
    try:
        outputs = shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
    except shape_inference.InferenceError as error:
        raise ValueError(str(error).strip().rpartition("] ")[2].rstrip(".")) from error
    descs = []
    for tensor in (info.type.tensor_type for info in outputs):
        sizes = (dim.dim_value if dim.HasField("dim_value") else UNKNOWN for dim in tensor.shape.dim)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else next(filter(None, types))[0]
        descs.append(TensorDesc.from_origin(dtype, tuple(sizes) if tensor.HasField("shape") else UNKNOWN_RANK))
    return tuple(descs)


@lru_cache(maxsize=256)
def _build_evaluator(name: str, types: InputTypes, attributes: Attributes) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(build_single_node_model(name, types, attributes))


def _run_reference(name: str, /, *inputs: Array | None, **attrs: Any) -> list[Array]:
    inputs = tuple(None if x is None else _normalize_input(name, slot, x) for slot, x in enumerate(inputs))
    types = tuple(None if x is None else (x.dtype, x.shape) for x in inputs)
    feeds = {f"x{slot}": x.copy() for slot, x in enumerate(inputs) if x is not None}  # some kernels write to them
    try:
        return list(map(np.asarray, _build_evaluator(name, types, tuple(attrs.items())).run(None, feeds)))
    except (RuntimeError, AssertionError, AttributeError) as error:
        detail = str(error).splitlines()[0] if str(error) else error
        raise ValueError(f"onnx.reference cannot run it: {detail!r}") from error


for _name in (*FUNCTIONS, *_REFERENCE_OPS):
    op(
        _name,
        "other",
        infer_same_shape,
        describe=_infer_outputs,
        shape_from_data=True,
        formats="breaks",
        passes=8,
        adapter=_record_opset,
        unsupported=_find_unsupported_variant,
        source="onnx.reference",
    )(partial(_run_reference, _name))
