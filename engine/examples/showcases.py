"""Models made to set off the rules that the usual networks leave alone."""

import math
from typing import TYPE_CHECKING

import numpy as np

from engine.examples.builder import ModelBuilder

if TYPE_CHECKING:
    from onnx import ModelProto


def _conv(builder: ModelBuilder, scope: str, x: str, c_in: int, c_out: int, side: int = 3, **attrs: object) -> str:
    return builder.add_op(
        scope,
        "Conv",
        x,
        builder.generate_weight(c_out, c_in, side, side, fan_in=c_in * side**2),
        pads=[side // 2] * 4,
        **attrs,
    )


def build_fusion_gallery() -> ModelProto:
    builder = ModelBuilder()
    x = builder.add_op(
        "bias",
        "Relu",
        builder.add_op("bias", "Add", _conv(builder, "bias", "image", 3, 32), builder.generate_weight(32, 1, 1)),
    )
    x = builder.add_op("scale", "Mul", _conv(builder, "scale", x, 32, 32), 1 + builder.generate_weight(32, 1, 1))
    x = builder.add_op("scale", "Tanh", builder.add_op("scale", "Add", x, builder.generate_weight(32, 1, 1)))
    x = builder.add_op("mul", "Relu", builder.add_op("mul", "Mul", _conv(builder, "mul", x, 32, 32), 0.9))
    x = builder.add_op("gain", "Mul", x, 1 + builder.generate_weight(32, 1, 1))
    halves = [
        _conv(builder, f"groups/{i}", part, 16, 16)
        for i, part in enumerate(builder.add_split("groups", x, [16, 16], 1))
    ]
    x = builder.add_op(
        "pool", "MaxPool", builder.add_op("groups", "Concat", *halves, axis=1), kernel_shape=[2, 2], strides=[2, 2]
    )
    x = builder.add_op(
        "pool", "BatchNormalization", x, *(offset + builder.generate_weight(32) for offset in (1, 0, 0, 1))
    )
    left, right = (
        builder.add_op(f"siblings/{i}", "Relu", _conv(builder, f"siblings/{i}", x, 32, 16, 1)) for i in range(2)
    )
    x = builder.add_op(
        "strided",
        "Concat",
        _conv(builder, "strided/0", left, 16, 16, 1),
        _conv(builder, "strided/1", right, 16, 16),
        axis=1,
    )
    x = _conv(builder, "depthwise", x, 1, 32, group=32)
    return builder.build_model(
        "fusion_gallery", {"image": (np.float32, [2, 3, 32, 32])}, {"logits": builder.add_classifier(x, 32)}
    )


def build_quantized_cnn() -> ModelProto:
    """As a quantiser leaves it. Its filters are pruned to two values in every four input channels."""
    builder = ModelBuilder()

    def add_qdq(scope: str, x: str, step: float) -> str:
        zero = np.array(128, np.uint8)
        return builder.add_op(
            scope, "DequantizeLinear", builder.add_op(scope, "QuantizeLinear", x, step, zero), step, zero
        )

    def weight(scope: str, *shape: int, axis: int) -> str:
        values = builder.rng.integers(-7, 8, shape).astype(np.int8)
        if len(shape) == 4:
            values[:, 1::2] = 0
        scales = builder.rng.uniform(0.3, 0.4, shape[axis]) / math.sqrt(values.size / shape[axis])
        return builder.add_op(f"{scope}/weight", "DequantizeLinear", values, scales.astype(np.float32), axis=axis)

    def conv(scope: str, x: str, c_in: int, c_out: int, side: int = 3) -> str:
        x, w = add_qdq(scope, x, 0.04), weight(scope, c_out, c_in, side, side, axis=0)
        return builder.add_op(scope, "Conv", x, w, builder.generate_weight(c_out), pads=[side // 2] * 4)

    x = builder.add_op("stem", "Relu", conv("stem", "image", 4, 64))
    x = builder.add_op("wide", "Sigmoid", conv("wide", conv("narrow", x, 64, 64), 64, 128))
    first, second = builder.add_split("halves", x, [64, 64], 1)
    x = builder.add_op("halves", "Add", conv("halves/0", first, 64, 64, 1), conv("halves/1", second, 64, 64))
    x = add_qdq("head", builder.add_op("head", "Flatten", builder.add_op("head", "GlobalAveragePool", x)), 0.02)
    x = builder.add_op("head", "Tanh", builder.add_op("head", "MatMul", x, weight("head", 64, 64, axis=1)))
    levels, zero = builder.add_op("dynamic", "QuantizeLinear", x, 1 / 127, np.array(0, np.int8)), np.array(0, np.int8)
    sums = builder.add_op(
        "dynamic", "MatMulInteger", levels, builder.rng.integers(-31, 32, (64, 10)).astype(np.int8), zero
    )
    logits = builder.add_op("dynamic", "Mul", builder.add_op("dynamic", "Cast", sums, to=1), 1e-5)
    return builder.build_model(
        "quantised_cnn", {"image": (np.float32, [1, 4, 24, 24])}, {"logits": logits, "features": x}
    )


def _rms_norm(builder: ModelBuilder, scope: str, x: str, width: int) -> str:
    mean = builder.add_op(scope, "ReduceMean", builder.add_op(scope, "Pow", x, 2.0), axes=[-1])
    inverse = builder.add_op(
        scope, "Reciprocal", builder.add_op(scope, "Sqrt", builder.add_op(scope, "Add", mean, 1e-5))
    )
    return builder.add_op(scope, "Mul", 1 + builder.generate_weight(width), builder.add_op(scope, "Mul", x, inverse))


def build_decoder_block() -> ModelProto:
    builder, width = ModelBuilder(), 512

    def project(scope: str, x: str, width_in: int, width_out: int) -> str:
        return builder.add_op(scope, "MatMul", x, builder.generate_weight(width_in, width_out, fan_in=width_in))

    normed = _rms_norm(builder, "norm.0", "hidden", width)
    gate = project("mlp/gate", normed, width, 1376)
    gated = builder.add_op(
        "mlp",
        "Mul",
        builder.add_op("mlp", "Mul", gate, builder.add_op("mlp", "Sigmoid", gate)),
        project("mlp/up", normed, width, 1376),
    )
    x = builder.add_op("", "Add", "hidden", builder.add_op("mlp", "Mul", project("mlp/down", gated, 1376, width), 0.5))
    return builder.build_model(
        "decoder_block", {"hidden": (np.float32, [1, 96, width])}, {"next": _rms_norm(builder, "norm.1", x, width)}
    )


def build_video_net() -> ModelProto:
    builder = ModelBuilder()
    x = builder.add_op("input", "Cast", "frames", to=1)
    for index, (c_in, c_out) in enumerate([(3, 16), (16, 32)]):
        weight = builder.generate_weight(c_out, c_in, 3, 3, 3, fan_in=27 * c_in * (1 if index else 1e4))
        x = builder.add_op(f"layer.{index}", "Relu", builder.add_op(f"layer.{index}", "Conv", x, weight, pads=[1] * 6))
    outputs = {
        "over_time": builder.add_op("head", "ReduceMean", x, axes=[2]),
        "energy": builder.add_op("head", "ReduceMax", x, axes=[1]),
    }
    return builder.build_model("video_net", {"frames": (np.uint8, [1, 3, 8, 16, 16])}, outputs)


def build_vector_mix() -> ModelProto:
    builder = ModelBuilder()
    rows = [builder.add_op("rows", kind, "x") for kind in ("Softmax", "LogSoftmax")]
    top, bottom = builder.add_split(
        "rows",
        builder.add_op("rows", "Softmax", builder.add_op("rows", "Concat", *rows, axis=0), axis=0),
        [512, 512],
        0,
    )
    shared = builder.add_op("shared", "Sub", top, bottom)
    wave = builder.add_op("shared", "Sin", builder.add_op("shared", "Mul", shared, 40.0))
    half = builder.add_op(
        "half", "Cast", builder.add_op("half", "Relu", builder.add_op("half", "Cast", "small", to=1)), to=10
    )
    back = builder.add_op("pair", "Transpose", builder.add_op("pair", "Transpose", "x", perm=[1, 0]), perm=[1, 0])
    smoothed = builder.add_op(
        "cpu", "LpPool", builder.add_op("cpu", "Reshape", "x", np.array([1, 32, 128, 128])), kernel_shape=[2, 2]
    )
    outputs = {
        "wave": wave,
        "gated": builder.add_op(
            "gate", "Mul", "x", builder.add_op("gate", "Cos", builder.add_op("gate", "Sin", "row"))
        ),
        "spread": builder.add_op("shared", "Transpose", shared),
        "total": builder.add_op("sum", "ReduceSum", builder.add_op("sum", "Softmax", back, axis=0)),
        "pair": builder.add_op("pair", "Relu", builder.add_op("pair", "Add", "x", builder.generate_weight(1024))),
        "half": builder.add_op("half", "Softmax", half),
        "smoothed": builder.add_op("cpu", "Softmax", smoothed),
        "flat": builder.add_op("copy", "Flatten", "small"),
    }
    shapes = {"x": (np.float32, [512, 1024]), "row": (np.float32, [1024]), "small": (np.float16, [1, 4, 8, 8])}
    return builder.build_model("vector_mix", shapes, outputs)


def build_upsampler() -> ModelProto:
    builder = ModelBuilder()
    x = builder.add_op("features", "Relu", _conv(builder, "features", "image", 3, 32))
    for index in range(3):
        y = x
        for depth in range(6 if index == 1 else 1):
            y = builder.add_op(f"block.{index}.{depth}", "Relu", _conv(builder, f"block.{index}.{depth}", y, 32, 32))
        x = builder.add_op(f"block.{index}", "Add", x, y)
    scales = np.array([1, 1, 2, 2], np.float32)
    larger = builder.add_op(
        "up", "Resize", _conv(builder, "up", x, 32, 3), np.zeros(0, np.float32), scales, mode="cubic"
    )
    return builder.build_model("upsampler", {"image": (np.float32, [1, 3, 96, 96])}, {"larger": larger})
