"""Write the seven pretrained networks that the benchmarks and the pretrained-model tests use, each with its inputs.

    python -m benchmarks.export_models OUTPUT_DIRECTORY

This needs torch, transformers and onnxscript, and downloads the weights from Hugging Face.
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


class Network(NamedTuple):
    repository: str
    source: str  # torch's exporter, "script" or "dynamo"; or the path of an ONNX file in the repository
    token_count: int = 0  # 0 for an image model


NETWORKS = {
    "resnet50": Network("microsoft/resnet-50", "script"),
    "minilm": Network("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", 128),
    "minilm_int8": Network("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", 128),
    "bert_base": Network("google-bert/bert-base-uncased", "script", 128),
    "vit_base": Network("google/vit-base-patch16-224", "dynamo"),
    "distilgpt2": Network("distilbert/distilgpt2", "dynamo", 64),
    "smollm2": Network("HuggingFaceTB/SmolLM2-135M-Instruct", "dynamo", 32),
}


class FirstOutputWrapper(torch.nn.Module):
    """Takes the inputs by position, and returns only the first output."""

    def __init__(self, net: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.net = net  # this attribute name appears in the exported node names
        self.input_names = input_names
        net.config.use_cache = False

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.net(**dict(zip(self.input_names, tensors, strict=True)))[0]


def generate_feeds(token_count: int) -> Feeds:
    """Return an image if `token_count` is 0, and otherwise tokens of which the last eighth is padding."""
    rng = np.random.default_rng(0)
    if not token_count:
        return {"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)}
    mask = np.arange(token_count)[None] < token_count * 7 // 8
    return {"input_ids": rng.integers(1000, 20000, (1, token_count)), "attention_mask": mask.astype(np.int64)}


def export_with_torch(model_path: Path, network: Network, feeds: Feeds) -> None:
    model_class = transformers.AutoModel if network.token_count else transformers.AutoModelForImageClassification
    module = FirstOutputWrapper(model_class.from_pretrained(network.repository, dtype=torch.float32), list(feeds))
    uses_dynamo = network.source == "dynamo"
    dynamic_axes = None
    if network.token_count and not uses_dynamo:
        dynamic_axes = {name: {0: "batch", 1: "sequence"} for name in feeds}
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        model_path,
        input_names=list(feeds),
        output_names=["output"],
        dynamo=uses_dynamo,
        opset_version=18 if uses_dynamo else 17,
        dynamic_axes=dynamic_axes,
        do_constant_folding=False,
    )


def write_network(model_path: Path, network: Network) -> None:
    feeds = generate_feeds(network.token_count)
    if network.source.endswith(".onnx"):
        feeds["token_type_ids"] = np.zeros_like(feeds["input_ids"])
        shutil.copyfile(hf_hub_download(network.repository, network.source), model_path)
    else:
        export_with_torch(model_path, network, feeds)
    np.savez(get_inputs_path(model_path), **feeds)


def main() -> None:
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, network in NETWORKS.items():
        model_path = output_directory / f"{name}.onnx"
        if not get_inputs_path(model_path).exists():
            write_network(model_path, network)


if __name__ == "__main__":
    main()
