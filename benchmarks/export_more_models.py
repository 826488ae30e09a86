"""Write additional architectures, each with its inputs, for the tests of op coverage.

    python -m benchmarks.export_more_models OUTPUT_DIRECTORY

The files go into OUTPUT_DIRECTORY/more. This needs torch, transformers, timm and onnxscript, and downloads the weights
from Hugging Face.
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.model_inputs import Feeds, get_inputs_path

RNG = np.random.default_rng(0)  # shared, so the inputs depend on the order of the tables below
DECODER_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate_floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def generate_tokens(token_count: int, vocabulary_size: int = 20000) -> np.ndarray:
    return RNG.integers(vocabulary_size // 20, vocabulary_size, (1, token_count))


class TorchModel(NamedTuple):
    repository: str
    model_class: type
    feeds: Feeds
    output_names: list[str]
    uses_dynamo: bool = False


class OnnxModel(NamedTuple):
    repository: str
    file_name: str
    feeds: Feeds


TORCH_MODELS = {
    "detr": TorchModel(
        "facebook/detr-resnet-50",
        transformers.DetrForObjectDetection,
        {"pixel_values": generate_floats(1, 3, 320, 416)},
        ["logits", "pred_boxes"],
    ),
    "whisper": TorchModel(
        "openai/whisper-tiny",
        transformers.WhisperForConditionalGeneration,
        {"input_features": generate_floats(1, 80, 3000) / 2, "decoder_input_ids": generate_tokens(8)},
        ["logits"],
        uses_dynamo=True,
    ),
    "wav2vec2": TorchModel(
        "facebook/wav2vec2-base-960h",
        transformers.Wav2Vec2ForCTC,
        {"input_values": generate_floats(1, 16000)},
        ["logits"],
    ),
    "dinov2": TorchModel(
        "facebook/dinov2-small",
        transformers.AutoModel,
        {"pixel_values": generate_floats(1, 3, 224, 168)},
        ["last_hidden_state"],
    ),
    "t5": TorchModel(
        "google/flan-t5-small",
        transformers.T5ForConditionalGeneration,
        {"input_ids": generate_tokens(24), "decoder_input_ids": generate_tokens(6)},
        ["logits"],
    ),
    "mpnet": TorchModel(
        "sentence-transformers/all-mpnet-base-v2",
        transformers.AutoModel,
        {"input_ids": generate_tokens(40)},
        ["last_hidden_state"],
    ),
}
KOKORO_FEEDS = {"input_ids": generate_tokens(14, 150), "style": generate_floats(1, 256) / 8, "speed": np.float32([1])}
ONNX_MODELS = {
    "kokoro": OnnxModel("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", KOKORO_FEEDS),
    "kokoro_int8": OnnxModel("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx", KOKORO_FEEDS),
    "piper": OnnxModel(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        # `scales` is [noise, length, duration noise].
        {"input": generate_tokens(30, 120), "input_lengths": np.int64([30]), "scales": np.float32([0, 1, 0])},
    ),
}


class NamedOutputsWrapper(torch.nn.Module):
    """Takes the inputs by position, and returns the outputs in `output_names`."""

    def __init__(self, net: torch.nn.Module, input_names: list[str], output_names: list[str]) -> None:
        super().__init__()
        self.net = net  # this attribute name appears in the exported node names
        self.input_names = input_names
        self.output_names = output_names
        net.config.use_cache = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.net(**dict(zip(self.input_names, tensors, strict=True)))
        return tuple(result[name] for name in self.output_names)


class KeyValueCacheWrapper(torch.nn.Module):
    """Exposes a decoder's key-value cache as inputs and outputs."""

    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer_index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer_index)
        logits = self.net(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_torch_model(model_path: Path, model: TorchModel) -> Feeds:
    net = model.model_class.from_pretrained(model.repository, dtype=torch.float32)
    torch.onnx.export(
        NamedOutputsWrapper(net, list(model.feeds), model.output_names).eval(),
        tuple(map(torch.from_numpy, model.feeds.values())),
        model_path,
        input_names=list(model.feeds),
        output_names=model.output_names,
        dynamo=model.uses_dynamo,
        opset_version=23 if model.uses_dynamo else 17,
    )
    return model.feeds


def download_onnx_model(model_path: Path, model: OnnxModel) -> Feeds:
    shutil.copyfile(hf_hub_download(model.repository, model.file_name), model_path)
    return model.feeds


def export_decoder(model_path: Path, repository: str) -> Feeds:
    """Export a decoder with a dynamic cache length. Return feeds with a prompt and an empty cache."""
    net = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(repository)("The three largest cities of France are").input_ids
    cache_names = [f"{layer}.{part}" for layer in range(net.config.num_hidden_layers) for part in ("key", "value")]

    def generate_feeds(past_length: int) -> Feeds:
        total_length = past_length + len(prompt)
        cache = generate_floats(1, net.config.num_key_value_heads, past_length, net.config.head_dim)
        return {
            "input_ids": np.int64([prompt]),
            "attention_mask": np.ones((1, total_length), np.int64),
            "position_ids": np.arange(past_length, total_length)[None],
            **{f"past.{name}": cache.copy() for name in cache_names},
        }

    example_feeds = generate_feeds(past_length=3)
    torch.onnx.export(
        KeyValueCacheWrapper(net).eval(),
        tuple(map(torch.from_numpy, example_feeds.values())),
        model_path,
        input_names=list(example_feeds),
        output_names=["logits", *(f"present.{name}" for name in cache_names)],
        dynamo=True,
        opset_version=18,
        dynamic_shapes=({1: "new"}, {1: "total"}, {1: "new"}, tuple({2: "past"} for _ in cache_names)),
    )
    return generate_feeds(past_length=0)


def main() -> None:
    output_directory = Path(sys.argv[1]) / "more"
    output_directory.mkdir(parents=True, exist_ok=True)
    for write_model, sources in (
        (download_onnx_model, ONNX_MODELS),
        (export_torch_model, TORCH_MODELS),
        (export_decoder, {"decoder": DECODER_REPOSITORY}),
    ):
        for name, source in sources.items():
            model_path = output_directory / f"{name}.onnx"
            if not get_inputs_path(model_path).exists():
                np.savez(get_inputs_path(model_path), **write_model(model_path, source))


if __name__ == "__main__":
    main()
