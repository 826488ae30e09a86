"""The bundled example models. They are built from seeded random weights, so they need no download."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engine.examples import deployed, networks, showcases

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Example:
    title: str
    description: str
    build: Callable[[], ModelProto]
    options: Mapping[str, str] = field(default_factory=dict)  # the user's beat them, and shapes go as a whole
    is_listed: bool = True


EXAMPLES = {
    "residual_cnn": Example(
        "Residual CNN", "BatchNorm and Pad fold into the convolutions, and NC1HWC0 spreads between them.",
        networks.build_residual_cnn,
    ),
    "transformer_block": Example(
        "Transformer block", "Nine ops become one LayerNorm, and every Reshape costs a TransData.",
        networks.build_transformer_block,
    ),
    "branchy_net": Example(
        "Branchy network", "One branch falls back to the AI CPU, which brings a second stream and events.",
        networks.build_branchy_net,
    ),
    "refining_loop": Example(
        "Loop and If", "A While with an If inside becomes labels and jumps in one stream.", networks.build_refining_loop
    ),
    "geared_cnn": Example(
        "Gears", "Three batch sizes under one Case, which share their weights and overlay their memory.",
        networks.build_residual_cnn,
        {"input_shape": "image:-1,3,64,64", "dynamic_batch_size": "1,2,4"},
    ),
    "candidate_filter": Example(
        "Dynamic shapes", "A range and a NonZero: the host infers, tiles and allocates, around one static part.",
        networks.build_candidate_filter, {"input_shape": "candidates:1~512,32"},
    ),
    "fusion_gallery": Example(
        "Fusion gallery", "Scales, siblings and groups fold into convolutions, and a Concat needs no task.",
        showcases.build_fusion_gallery,
    ),
    "quantised_cnn": Example(
        "Quantised CNN", "QDQ pairs become int8 convolutions, whose weights can be packed.",
        showcases.build_quantized_cnn
    ),
    "decoder_block": Example(
        "Decoder block", "RMSNorm and Swish are spelt out: see what the fused ops would gain.",
        showcases.build_decoder_block
    ),
    "video_net": Example("3-D network", "NDC1HWC0, and reductions along stored axes.", showcases.build_video_net),
    "vector_mix": Example(
        "Vector work", "Atomic sums, mixed cores, clamped infinities, and kernels with two results.",
        showcases.build_vector_mix,
    ),
    "upsampler": Example(
        "Upsampler", "Cache maintenance on Ascend310B1, and a library call on Ascend910B4.", showcases.build_upsampler
    ),
    "camera_cnn": Example(
        "Behind AIPP", "A YUV frame is cropped, converted and normalised on the device.", networks.build_residual_cnn,
        {"insert_op_conf": str(Path(__file__).with_name("camera.cfg"))},
    ),
    "running_average": Example(
        "A variable", "Its state stays on the device between runs, in the format that its reader wants.",
        deployed.build_running_average, {"variables": "state=next_state"},
    ),
    **{
        f"parallel_mlp_rank{rank}": Example(
            "Two devices", "A tensor-parallel MLP, whose ranks meet in an AllGather and an AllReduce.",
            partial(deployed.build_parallel_mlp, rank), is_listed=not rank,
        )
        for rank in range(2)
    },
    "cached_attention": Example(
        "Tiling sink", "The host waits for a value to tile by, unless tiling_schedule_optimize is 1.",
        deployed.build_cached_attention,
    ),
    "noisy_layer": Example(
        "Random numbers", "On Ascend910B4 the DSA engine draws them, on a stream of its own.",
        deployed.build_noisy_layer
    ),
}  # fmt: skip
