"""Download the two small pretrained models that CI compares with onnxruntime, and write their inputs.

    python -m tests.support.download_models DIRECTORY
    STAGESCOPE_MODELS=DIRECTORY pytest tests/pretrained

The files equal those of `benchmarks.export_models`, which also writes the larger models but needs torch.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL_FILES = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
TOKEN_COUNT = 128


def generate_token_inputs():
    """Return one sequence of random token ids, the last eighth of which is masked as padding."""
    input_ids = np.random.default_rng(0).integers(1000, 20000, (1, TOKEN_COUNT))
    is_unmasked = np.arange(TOKEN_COUNT)[None] < TOKEN_COUNT * 7 // 8
    return {
        "input_ids": input_ids,
        "attention_mask": is_unmasked.astype(np.int64),
        "token_type_ids": np.zeros_like(input_ids),
    }


def download_models(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, repository_path in MODEL_FILES.items():
        shutil.copyfile(hf_hub_download(REPOSITORY, repository_path), output_directory / f"{name}.onnx")
        np.savez(output_directory / f"{name}.inputs.npz", **generate_token_inputs())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Download the pretrained MiniLM models and write their inputs.")
    parser.add_argument("directory", type=Path)
    download_models(parser.parse_args().directory)
