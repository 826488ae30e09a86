"""Quant fusion: from ONNX's quantised ops to int8 on the cube, between AscendQuant and AscendDequant."""

from functools import partial
from typing import Any

import numpy as np

from engine.compiler.passes.fusion.sibling_convolutions import is_channel_axis_op
from engine.compiler.rewrite.folding import fold_node
from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import Match, Pat, Refusal, rule
from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor
from engine.ir.graph import Node, Port
from engine.ir.marks import KEEP_DTYPE, NO_FOLD
from engine.ir.tensor import FLOAT32, FLOAT64, FLOATS, INT8, INT32, UINT8, Array, TensorDesc, get_dtype_name
from engine.ir.weight import Weight
from engine.ops.int8 import ANTI_QUANT, DEQUANT, FLIP_SIGN, INT8_CONV, INT8_MATMUL, QUANT, REQUANT, flip_sign
from engine.ops.registry import get_attr
from engine.options.compile_options import Options

_DEQUANTIZE_LINEAR = "DequantizeLinear"
_CUBE_OPS = ("Conv", "MatMul", "Gemm")
_QLINEAR_BINARY_OPS = {"com.microsoft::QLinearAdd": "Add", "com.microsoft::QLinearMul": "Mul"}
_NO_FOLD_RULE = "TagNoConstFolding"
_quant_rule = partial(rule, round="quant")


@pass_rule(_NO_FOLD_RULE, "Quantised weights are kept from folding into floats.")
def mark_quantized_weights(editor: Editor, _: Options) -> None:
    for cube in editor.iter_nodes_by_op(*_CUBE_OPS):
        sources = [editor[port.node] for port in cube.inputs[:2] if port]
        is_quantized = [node.op for node in sources] == [_DEQUANTIZE_LINEAR, _DEQUANTIZE_LINEAR]
        if is_quantized and NO_FOLD not in sources[1].marks:
            reason = f"{cube.name} may run in int8, so {sources[1].name} must not be folded into a float weight."
            with editor.rewrite(_NO_FOLD_RULE, reason) as rewrite:
                rewrite.set_mark(sources[1], NO_FOLD)


def fold_remaining_weights(editor: Editor, options: Options) -> None:
    if options.oo_constant_folding:
        for node in editor.iter_nodes_by_op(_DEQUANTIZE_LINEAR):
            fold_node(editor, node, [editor.get_weight(port) for port in node.inputs])


def _get_int8_desc(desc: TensorDesc) -> TensorDesc:
    return TensorDesc.from_origin(INT8, desc.origin_shape, desc.origin_format)


def _convert_to_int8(match: Match, port: Port) -> Any:
    """Return an operand for the tensor at `port` as int8, subtracting 128 if it is uint8."""
    dtype = match.editor.get_desc(port).dtype
    source = match.editor[port.node]
    if dtype not in (INT8, UINT8):
        raise Refusal(f"{source.name} is {get_dtype_name(dtype)}, and the cube takes 8-bit integers")
    if dtype == INT8:
        return port
    if weight := source.weight:
        return Weight(INT8, weight.shape, flip_sign, weight).deduplicate("flip")
    return source.get_input(0) if source.op == FLIP_SIGN else New(FLIP_SIGN, port)


def _get_quant_attrs(match: Match, node: Node, slot: int, dtype: Any) -> dict[str, Any]:
    """Return the step and int8 offset for the scale at input `slot` and the zero point after it."""
    scale, zero = match.require_constant(node, slot, "scale"), match.get_optional_constant(node, slot + 1, "zero point")
    if dtype not in (INT8, UINT8):
        raise Refusal(f"{node.name} works in {get_dtype_name(dtype)}, and not in 8-bit integers")
    if scale.load().size != 1 or scale.dtype not in FLOATS or node.attrs.get("precision", FLOAT32) != FLOAT32:
        raise Refusal(f"{node.name} does not have one float scale for the whole tensor")
    offset = int(zero.load().item()) if zero else 0
    if dtype == UINT8:
        offset -= 128
    return {"step": float(scale.load().item()), "offset": offset}


def _build_quant(match: Match, x: Any, slot: int) -> New:
    node = match.nodes[0]
    dtype = node.outputs[0].dtype
    quant = New(QUANT, x, name=node.name if slot == 1 else "", **_get_quant_attrs(match, node, slot, dtype))
    return New(FLIP_SIGN, quant, name=f"{node.name}_uint8") if dtype == UINT8 else quant


@_quant_rule(
    "QuantLoweringPass",
    "ONNX's quantising ops become the device's signed ones.",
    Pat(
        (
            "QuantizeLinear",
            _DEQUANTIZE_LINEAR,
            "DynamicQuantizeLinear",
            "QLinearConv",
            "QLinearMatMul",
            *_QLINEAR_BINARY_OPS,
        ),
        "node",
        "x",
    ),
    priority=3000,
    is_essential=True,
    source="ours",
)
def lower_quantization(match: Match) -> None:
    node = match["node"]
    x = match.desc("x")
    if node.op == "QuantizeLinear":
        match.replace(_build_quant(match, "x", 1), f"{node.name} has one constant scale, so AscendQuant can do it.")
    elif node.op == "DynamicQuantizeLinear":
        _lower_dynamic(match, node)
    elif not match.editor.get_weight(match.ports["x"]):
        dtype = node.outputs[0].dtype if node.op == _DEQUANTIZE_LINEAR else FLOAT32
        dequantized = New(
            ANTI_QUANT,
            _convert_to_int8(match, match.ports["x"]),
            dtype=dtype,
            **_get_quant_attrs(match, node, 1, x.dtype),
        )
        if node.op == _DEQUANTIZE_LINEAR:
            match.replace(dequantized, f"{node.name} has one constant scale, so AscendAntiQuant can do it.")
        elif node.op in _QLINEAR_BINARY_OPS:
            other = New(
                ANTI_QUANT,
                _convert_to_int8(match, node.get_input(3)),
                dtype=dtype,
                **_get_quant_attrs(match, node, 4, x.dtype),
            )
            result = New(_QLINEAR_BINARY_OPS[node.op], dequantized, other)
            match.replace(
                _build_quant(match, result, 6), f"{node.name} is {result.op} of dequantised operands, quantised again."
            )
        else:
            _lower_qlinear(match, node, dequantized)


def _lower_dynamic(match: Match, node: Node) -> None:
    with match.editor.rewrite(
        match.rule, f"{node.name} can give int8, which the cube takes, in place of uint8."
    ) as rewrite:
        outputs = tuple(_get_int8_desc(desc) if desc.dtype == UINT8 else desc for desc in node.outputs)
        new_node = rewrite.add("DynamicQuantV2", node.name, origin=node, inputs=node.inputs, outputs=outputs)
        ports = {node.get_port(index): new_node.get_port(index) for index in range(len(outputs))}
        for port in ports:
            desc = match.editor.get_desc(port)
            if desc.dtype == UINT8 and match.editor.get_uses(port):
                name = f"{node.name}_uint8_{port.output}"
                ports[port] = rewrite.add(
                    FLIP_SIGN, name, origin=node, inputs=(ports[port],), outputs=(desc,)
                ).get_port()
        rewrite.replace([node], ports, replacement_id=new_node.id)


def _lower_qlinear(match: Match, node: Node, dequantized: New) -> None:
    is_conv = node.op == "QLinearConv"
    _, scale, _ = (match.require_constant(node, slot, "weight") for slot in (3, 4, 5))
    if scale.dtype != FLOAT32 or len(scale.shape) > 1:
        raise Refusal(f"the weight of {node.name} does not have a float32 scale for each channel")
    inputs = [dequantized, New(_DEQUANTIZE_LINEAR, *node.inputs[3:6], axis=0 if is_conv else -1)]
    if bias := match.get_optional_constant(node, 8, "bias"):
        inputs.append((bias.load() * scale.load().astype(FLOAT64) * dequantized.attrs["step"]).astype(FLOAT32))
    cube = New("Conv" if is_conv else "MatMul", *inputs, name=node.name, **node.attrs)
    match.replace(
        _build_quant(match, cube, 6), f"{node.name} is a {cube.op} between a dequantisation and a quantisation."
    )


def _require_symmetric(match: Match, node: Node, weight: Port, slot: int) -> None:
    zero = match.get_optional_constant(node, slot, "zero point")
    midpoint = 128 if match.editor.get_desc(weight).dtype == UINT8 else 0
    if np.any((zero.load() if zero else 0) != midpoint):
        raise Refusal(f"the weight of {match.nodes[0].name} is not symmetric about zero, as the cube needs")


def _rewrite_dequantized_cube_op(match: Match) -> None:
    """conv(sx * (q - z), sw * w) + b = sx * sw * (conv(q - z, w) + b / (sx * sw))."""
    cube, quant_attrs, dequantize = match["cube"], match["real"].attrs, match["weight"]
    weight_data = match.require_constant(dequantize, 0, "data")
    scale = match.require_constant(dequantize, 1, "scale").load()
    data = _convert_to_int8(match, dequantize.get_input(0))
    is_gemm = cube.op == "Gemm"
    axis = 0 if cube.op == "Conv" or (is_gemm and get_attr(cube, "transB")) else 1
    if cube.op != "Conv" and (len(weight_data.shape) != 2 or len(match.desc("q").origin_shape) < 2):
        raise Refusal(f"the operands of {cube.name} are not a tensor of rows and one matrix")
    if is_gemm and (get_attr(cube, "transA") or get_attr(cube, "alpha") != 1 or get_attr(cube, "beta") != 1):
        raise Refusal(f"{cube.name} scales its operands, or transposes the first")
    if get_attr(dequantize, "block_size") or (
        scale.size != 1 and get_attr(dequantize, "axis") % len(weight_data.shape) != axis
    ):
        raise Refusal(f"the scales of {dequantize.name} are not one for each output channel")
    _require_symmetric(match, dequantize, dequantize.get_input(0), 2)
    if is_gemm and not axis:
        data = Weight(
            INT8, weight_data.shape[::-1], np.transpose, data if isinstance(data, Weight) else weight_data
        ).deduplicate("transpose")
    accumulator_scale = np.broadcast_to(
        scale.reshape(-1).astype(FLOAT64) * quant_attrs["step"], weight_data.shape[axis]
    )
    int_bias, float_bias = _split_bias(match, cube, accumulator_scale)
    shape = (-1, *(1,) * (len(weight_data.shape) - 2))
    op, attrs = (INT8_CONV, cube.attrs) if cube.op == "Conv" else (INT8_MATMUL, {})
    sums = New(op, "q", data, np.int8(quant_attrs["offset"]), *int_bias, name=cube.name, **attrs)
    floats = (values.astype(FLOAT32).reshape(shape) for values in (accumulator_scale, *float_bias))
    reason = f"Both operands of {cube.name} are 8-bit, so it multiplies in int8, and AscendDequant scales the sums."
    match.replace(New(DEQUANT, sums, *floats, name=f"{cube.name}_dequant", dtype=cube.outputs[0].dtype), reason)


def _split_bias(match: Match, cube: Node, accumulator_scale: Array) -> tuple[list[Array], list[Array]]:
    """Return (int32 bias, float bias), with at most one item in total.

    A bias that is not a multiple of `accumulator_scale` stays float, because rounding it would change the model.
    """
    if not (bias := match.get_optional_constant(cube, 2, "bias")):
        return [], []
    if bias.shape not in ((), (1,), accumulator_scale.shape, (1, *accumulator_scale.shape)):
        raise Refusal(f"the bias of {cube.name} is not one value for each output channel")
    values = np.broadcast_to(bias.load().reshape(-1).astype(FLOAT64), accumulator_scale.shape)
    with np.errstate(all="ignore"):
        steps = values / accumulator_scale
        is_integral = np.allclose(steps, np.rint(steps), 1e-6, 1e-4) and bool((np.abs(steps) < 1 << 30).all())
    return ([np.rint(steps).astype(INT32)], []) if is_integral else ([], [values])


def _build_dequantized_pattern(*ops: str) -> Pat:
    return Pat(ops, "cube", Pat(ANTI_QUANT, "real", "q", shared=True), Pat(_DEQUANTIZE_LINEAR, "weight", shared=True))


def _rewrite_cube_op_to_int8(match: Match) -> None:
    if "real" in match.ports:
        _rewrite_dequantized_cube_op(match)
        return
    cube = match["cube"]
    _require_symmetric(match, cube, match.ports["w"], 3)
    if any(cube.inputs[2:3]):
        zero = _convert_to_int8(match, cube.get_input(2))
    else:
        zero = np.int8(-128 if match.desc("x").dtype == UINT8 else 0)
    op = INT8_CONV if cube.op == "ConvInteger" else INT8_MATMUL
    new = New(
        op, _convert_to_int8(match, match.ports["x"]), _convert_to_int8(match, match.ports["w"]), zero, **cube.attrs
    )
    match.replace(new, f"{cube.name} multiplies 8-bit integers, which the cube does in int8.")


quantize_conv = _quant_rule(
    "Conv2DQuantProcessFusionPass",
    "A convolution of quantised operands runs in int8.",
    _build_dequantized_pattern("Conv"),
    Pat("ConvInteger", "cube", "x", "w"),
    priority=4003,
    is_essential=True,
)(_rewrite_cube_op_to_int8)
quantize_matmul = _quant_rule(
    "MatmulV2QuantProcessFusionPass",
    "A matrix product of quantised operands runs in int8.",
    _build_dequantized_pattern("MatMul", "Gemm"),
    Pat("MatMulInteger", "cube", "x", "w"),
    priority=4004,
    is_essential=True,
)(_rewrite_cube_op_to_int8)


@_quant_rule(
    "DequantLoweringPass",
    "A Cast and a Mul of int32 sums become AscendDequant, so float16 never holds the sums.",
    Pat("Mul", "mul", Pat("Cast", "cast", Pat((INT8_CONV, INT8_MATMUL), "sums", shared=True)), "scale"),
    priority=4010,
    is_essential=True,
    source="ours",
)
def fuse_dequant(match: Match) -> None:
    if match.desc("cast").dtype != FLOAT32 or match.desc("mul").origin_shape != match.desc("sums").origin_shape:
        raise Refusal(f"{match['mul'].name} does more than scale the sums in float32")
    reason = f"{match['cast'].name} and {match['mul'].name} scale the int32 sums, which AscendDequant does in one step."
    if match.ports["scale"] != match.ports["cast"]:
        match.replace(New(DEQUANT, "sums", "scale", dtype=FLOAT32), reason)
        if (source := match["scale"]).op == "Mul" and KEEP_DTYPE not in source.marks:
            with match.editor.rewrite(
                "ScalePrecision", f"{source.name} gives a scale, which is too small for float16."
            ) as rewrite:
                rewrite.set_mark(source, KEEP_DTYPE, "AscendDequant")


_SUMS = Pat(DEQUANT, "dequant", "sums")


@_quant_rule(
    "V200RequantFusionPass",
    "A dequantisation followed by a quantisation becomes one integer op.",
    Pat(QUANT, "quant", _SUMS),
    Pat(QUANT, "quant", Pat("Relu", "relu", _SUMS)),
    priority=4017,
)
def fuse_requant(match: Match) -> None:
    new = New(REQUANT, *match["dequant"].inputs, relu_flag=int("relu" in match.ports), **match["quant"].attrs)
    match.replace(
        new, f"Only {match['quant'].name} needs the floats of {match['dequant'].name}, so int32 goes straight to int8."
    )


@_quant_rule(
    "SplitQuantPass",
    "Equal Quants after a Split move before it, so that convolutions can read the parts in place.",
    Pat("Split", "split", "x"),
    priority=5000,
    source="ours",
)
def move_quants_before_split(match: Match) -> None:
    editor = match.editor
    split = match["split"]
    quants = editor.get_consumers(split)
    if not all(node.op == QUANT for node in quants) or not is_channel_axis_op(split):
        return
    if any(node.attrs != quants[0].attrs for node in quants):
        raise Refusal(f"the parts of {split.name} are quantised with different scales")

    with editor.rewrite(
        match.rule, f"Every part of {split.name} has the same quantisation, so its input is quantised once."
    ) as rewrite:
        outputs = (_get_int8_desc(match.desc("x")),)
        whole = rewrite.add(
            QUANT,
            f"{split.name}_{QUANT}",
            origin=quants[0],
            inputs=split.inputs[:1],
            outputs=outputs,
            attrs=quants[0].attrs,
        )
        inputs = (whole.get_port(), *split.inputs[1:])
        parts = rewrite.add(
            "Split",
            split.name,
            origin=split,
            inputs=inputs,
            outputs=tuple(map(_get_int8_desc, split.outputs)),
            attrs=split.attrs,
        )
        rewrite.replace(
            quants,
            {node.get_port(): parts.get_port(node.get_input(0).output) for node in quants},
            replacement_id=whole.id,
        )
        rewrite.remove(split, replacement_id=parts.id)
