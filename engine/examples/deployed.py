"""Examples for the executor: state between runs, several devices, tiling by value, and random numbers."""

from typing import TYPE_CHECKING

import numpy as np

from engine.examples.builder import ModelBuilder

if TYPE_CHECKING:
    from onnx import ModelProto


def build_running_average() -> ModelProto:
    builder, shape = ModelBuilder(), (np.float32, [1, 16, 32, 32])
    features, state_features = (builder.add_conv(name, name, 16, 16, 3) for name in ("frame", "state"))
    state = builder.add_op("mix", "Tanh", builder.add_op("mix", "Add", features, state_features))
    outputs = {"logits": builder.add_classifier(features, 16), "next_state": state}
    return builder.build_model("running_average", {"frame": shape, "state": shape}, outputs)


def build_parallel_mlp(rank: int) -> ModelProto:
    """Each rank has half of the hidden layer, and half of the rows."""
    builder = ModelBuilder()
    up, down = (
        np.split(builder.generate_weight(256, 1024, fan_in=256), 2, 1),
        np.split(builder.generate_weight(1024, 256, fan_in=1024), 2),
    )
    x = builder.add_op("gather", "hccl::AllGather", "x", rank_size=2)
    hidden = builder.add_op("up", "Relu", builder.add_op("up", "MatMul", x, up[rank]))
    y = builder.add_op(
        "sum", "hccl::AllReduce", builder.add_op("down", "MatMul", hidden, down[rank]), rank_size=2, used_stream_num=2
    )
    return builder.build_model(
        f"parallel_mlp_rank{rank}", {"x": (np.float32, [32, 256])}, {"y": builder.add_op("", "Add", y, x)}
    )


def build_cached_attention() -> ModelProto:
    builder, cache = ModelBuilder(), (np.float32, [2, 4, 64, 32])
    query = builder.add_op("query", "MatMul", "token", builder.generate_weight(32, 32, fan_in=32))
    lengths = builder.add_op("", "Add", "position", np.array(1, np.int32))
    features = builder.add_op("", "ascend::IncreFlashAttention", query, "keys", "values", lengths, scale_value=32**-0.5)
    inputs = {"token": (np.float32, [2, 4, 1, 32]), "keys": cache, "values": cache, "position": (np.int32, [2])}
    return builder.build_model(
        "cached_attention",
        inputs,
        {"y": builder.add_op("out", "MatMul", features, builder.generate_weight(32, 32, fan_in=32))},
    )


def build_noisy_layer() -> ModelProto:
    builder = ModelBuilder()
    noise = builder.add_op("noise", "RandomNormalLike", "x", scale=0.1, seed=1.0)
    y = builder.add_op("", "Add", builder.add_linear("dense", "x", 512, 512), noise)
    return builder.build_model("noisy_layer", {"x": (np.float32, [256, 512])}, {"y": y})
