"""Build graphs of any size whose topologies stress the graph layout, for benchmarks and tests."""

import random

import numpy as np
import onnx

from engine.examples.builder import ModelBuilder

_UNARY_OPS = ["Relu", "Sigmoid", "Tanh", "Softmax"]


def _add_chain(builder: ModelBuilder, node_count: int) -> str:
    x = "x"
    for index in range(node_count):
        x = builder.add_op("", _UNARY_OPS[index % len(_UNARY_OPS)], x)
    return x


def _add_fan_out(builder: ModelBuilder, node_count: int) -> str:
    branches = [builder.add_op("", "LeakyRelu", "x", alpha=index / node_count) for index in range(node_count)]
    return builder.add_op("", "Sum", *branches)


def _add_unet(builder: ModelBuilder, node_count: int) -> str:
    x = "x"
    skip_connections = []
    for level in range(node_count // 5):
        scope = f"down.{level // 20}"
        x = builder.add_op(scope, "Relu", builder.add_op(scope, "Softmax", x))
        skip_connections.append(x)
    for level in reversed(range(node_count // 5)):
        scope = f"up.{level // 20}"
        x = builder.add_op(scope, "Add", x, skip_connections[level])
        x = builder.add_op(scope, "Relu", builder.add_op(scope, "Softmax", x))
    return x


def _add_densenet(builder: ModelBuilder, node_count: int) -> str:
    """Add blocks of 32 layers. Each layer consumes all earlier layers of its block."""
    x = "x"
    for block_index in range(max(node_count // 128, 1)):
        features = [x]
        for layer_index in range(32):
            scope = f"block.{block_index}/layer.{layer_index}"
            x = builder.add_op(scope, "Sum", *features)
            for op_type in _UNARY_OPS[:3]:
                x = builder.add_op(scope, op_type, x)
            features.append(x)
    return x


def _add_random_dag(builder: ModelBuilder, node_count: int) -> str:
    """Add a graph without scopes or cut vertices. Each node has two recent inputs; in 10%, one is from anywhere."""
    rng = random.Random(0)
    tensors = ["x"]
    for _ in range(node_count):
        second_input = rng.choice(tensors if rng.random() < 0.1 else tensors[-30:])
        tensors.append(builder.add_op("", rng.choice(["Add", "Mul", "Max"]), rng.choice(tensors[-6:]), second_input))
    return tensors[-1]


def _add_residual_blocks(builder: ModelBuilder, node_count: int) -> str:
    """Add blocks without scopes, which can be detected from the topology."""
    x = "x"
    for _ in range(node_count // 5):
        branch = x
        for op_type in ("Neg", "Softmax", "Tanh"):
            branch = builder.add_op("", op_type, branch)
        x = builder.add_op("", "Relu", builder.add_op("", "Add", x, branch))
    return x


SHAPES = {
    "chain": _add_chain,
    "fan_out": _add_fan_out,
    "unet": _add_unet,
    "densenet": _add_densenet,
    "tangle": _add_random_dag,
    "residual": _add_residual_blocks,
}


def build_shaped_model(shape: str, node_count: int) -> onnx.ModelProto:
    """Build a model with about `node_count` nodes. `shape` is a key of `SHAPES`."""
    builder = ModelBuilder()
    return builder.build_model(shape, {"x": (np.float32, [1, 16])}, {"y": SHAPES[shape](builder, node_count)})
