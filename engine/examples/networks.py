"""Small networks of the usual kinds."""

import math
from typing import TYPE_CHECKING

import numpy as np

from engine.examples.builder import ModelBuilder

if TYPE_CHECKING:
    from onnx import ModelProto


def build_residual_cnn() -> ModelProto:
    builder = ModelBuilder()
    x = builder.add_op("stem", "Pad", "image", np.array([0, 0, 1, 1, 0, 0, 1, 1]))
    x = builder.add_op("stem", "Relu", builder.add_conv("stem", x, 3, 24, 3, pad=False))
    x, width = builder.add_op("stem", "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 24
    for index, wider in enumerate((24, 48, 48)):
        block, stride = f"block.{index}", wider // width
        y = builder.add_op(block, "Relu", builder.add_conv(block, x, width, wider, 3, stride))
        y = builder.add_conv(block, y, wider, wider, 3)
        shortcut = builder.add_conv(block, x, width, wider, 1, stride) if stride > 1 else x
        x, width = builder.add_op(block, "Relu", builder.add_op(block, "Add", y, shortcut)), wider
    return builder.build_model(
        "residual_cnn", {"image": (np.float32, [1, 3, 64, 64])}, {"logits": builder.add_classifier(x, width)}
    )


def _layer_norm(builder: ModelBuilder, scope: str, x: str, width: int) -> str:
    centered = builder.add_op(scope, "Sub", x, builder.add_op(scope, "ReduceMean", x, axes=[-1]))
    variance = builder.add_op(scope, "ReduceMean", builder.add_op(scope, "Pow", centered, 2.0), axes=[-1])
    unit = builder.add_op(
        scope, "Div", centered, builder.add_op(scope, "Sqrt", builder.add_op(scope, "Add", variance, 1e-5))
    )
    return builder.add_op(
        scope,
        "Add",
        builder.add_op(scope, "Mul", unit, 1 + builder.generate_weight(width)),
        builder.generate_weight(width),
    )


def build_transformer_block() -> ModelProto:
    builder, width, heads = ModelBuilder(), 128, 4
    x = builder.add_op("embedding", "Gather", builder.generate_weight(1000, width, fan_in=1), "input_ids")
    masked = builder.add_op("mask", "Sub", 1.0, builder.add_op("mask", "Cast", "attention_mask", to=1))
    bias = builder.add_op("mask", "Mul", builder.add_op("mask", "Unsqueeze", masked, np.array([1, 2])), -1e4)

    def project(name: str, order: list[int]) -> str:
        split = builder.add_op(
            "attention",
            "Reshape",
            builder.add_linear(f"attention/{name}", x, width, width),
            np.array([0, 0, heads, -1]),
        )
        return builder.add_op("attention", "Transpose", split, perm=order)

    scores = builder.add_op("attention", "MatMul", project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1]))
    scores = builder.add_op(
        "attention", "Add", builder.add_op("attention", "Div", scores, math.sqrt(width / heads)), bias
    )
    mixed = builder.add_op(
        "attention", "MatMul", builder.add_op("attention", "Softmax", scores), project("value", [0, 2, 1, 3])
    )
    mixed = builder.add_op(
        "attention", "Reshape", builder.add_op("attention", "Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, -1])
    )
    x = _layer_norm(
        builder, "norm.0", builder.add_op("", "Add", x, builder.add_linear("attention/out", mixed, width, width)), width
    )
    hidden = builder.add_linear("mlp/up", x, width, 4 * width)
    gate = builder.add_op(
        "mlp", "Add", builder.add_op("mlp", "Erf", builder.add_op("mlp", "Div", hidden, math.sqrt(2))), 1.0
    )
    hidden = builder.add_op("mlp", "Mul", builder.add_op("mlp", "Mul", hidden, gate), 0.5)
    x = _layer_norm(
        builder, "norm.1", builder.add_op("", "Add", x, builder.add_linear("mlp/down", hidden, 4 * width, width)), width
    )
    tokens: tuple[type, list[int | str]] = (np.int64, [1, "sequence"])
    return builder.build_model("transformer_block", {"input_ids": tokens, "attention_mask": tokens}, {"hidden": x})


def build_branchy_net() -> ModelProto:
    builder = ModelBuilder()
    x, width = builder.add_op("stem", "Relu", builder.add_conv("stem", "image", 3, 32, 3, stride=2)), 32
    for index in range(3):
        scope, window = f"mixed.{index}", {"kernel_shape": [3, 3], "pads": [1] * 4}
        # No chip has an AI Core kernel for LpPool, so that branch gets a stream of its own. The last block has none.
        smoothed = {"l2": (builder.add_op(f"{scope}/l2", "LpPool", x, **window), [1])} if index < 2 else {}
        pooled = builder.add_op(f"{scope}/pool", "MaxPool", x, **window)
        paths = {"1x1": (x, [1]), "3x3": (x, [1, 3]), "5x5": (x, [1, 3, 3]), "pool": (pooled, [1]), **smoothed}
        branches = []
        for name, (y, sides) in paths.items():
            for step, side in enumerate(sides):
                layer = f"{scope}/{name}.{step}" if len(sides) > 1 else f"{scope}/{name}"
                y = builder.add_op(layer, "Relu", builder.add_conv(layer, y, 16 if step else width, 16, side))
            branches.append(y)
        x, width = builder.add_op(scope, "Concat", *branches, axis=1), 16 * len(branches)
    return builder.build_model(
        "branchy_net", {"image": (np.float32, [1, 3, 48, 48])}, {"logits": builder.add_classifier(x, width)}
    )


def _parse_model(text: str, **weights: np.ndarray) -> ModelProto:
    from onnx import GraphProto, numpy_helper, parser, shape_inference

    def name_nodes(graph: GraphProto) -> None:
        for node in graph.node:
            node.name = node.output[0]
            for attribute in node.attribute:
                name_nodes(attribute.g)

    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    name_nodes(model.graph)
    return shape_inference.infer_shapes(model)


def build_refining_loop() -> ModelProto:
    builder = ModelBuilder()
    text = """refining_loop (int64 steps, float[16,64] x) => (float[16,10] logits) {
        refined = Loop(steps, "", x) <body = step (int64 trip, bool going, float[16,64] state)
                                          => (bool more, float[16,64] next) {
            more = Identity(going)
            parity = Mod(trip, two)
            is_odd = Cast<to=9>(parity)
            update = If(is_odd) <
                then_branch = normalise () => (float[16,64] normed) { normed = LayerNormalization(state, gain) },
                else_branch = mix () => (float[16,64] bent) { mixed = MatMul(state, mixer) bent = Tanh(mixed) }>
            next = Add(update, x) }>
        logits = MatMul(refined, head) }"""
    return _parse_model(
        text,
        two=np.array(2),
        gain=1 + builder.generate_weight(64),
        mixer=builder.generate_weight(64, 64),
        head=builder.generate_weight(64, 10),
    )


def build_candidate_filter() -> ModelProto:
    builder = ModelBuilder()
    text = """candidate_filter (float[count,32] candidates, float[1,32] query) => (float[?,32] kept, float[?] shares) {
        hidden = MatMul(query, up) active = Relu(hidden) projected = MatMul(active, down) key = Tanh(projected)
        products = Mul(candidates, key)
        scores = ReduceSum<keepdims=0>(products, last)
        is_good = Greater(scores, zero)
        found = NonZero(is_good)
        indices = Squeeze(found, first)
        chosen = Gather(candidates, indices)
        size = Shape<end=1>(candidates)
        total = Cast<to=1>(size)
        kept = Div(chosen, total)
        good_scores = Gather(scores, indices)
        shares = Div(good_scores, total) }"""
    constants: dict[str, np.ndarray] = {"first": np.array([0]), "last": np.array([1]), "zero": np.array(0, np.float32)}
    return _parse_model(text, up=builder.generate_weight(32, 64), down=builder.generate_weight(64, 32), **constants)
