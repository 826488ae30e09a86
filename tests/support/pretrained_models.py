"""Load the pretrained models in the directory STAGESCOPE_MODELS."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
from tests.support.models import run_onnxruntime

MODEL_DIRECTORY = Path(os.environ.get("STAGESCOPE_MODELS", "unset"))

FIT_FLOAT16 = ["resnet50", "minilm", "bert_base", "vit_base", "distilgpt2"]


def load_pretrained(name):
    if not (MODEL_DIRECTORY / f"{name}.onnx").exists():
        pytest.skip("STAGESCOPE_MODELS does not name a directory with this model")
    return MODEL_DIRECTORY / f"{name}.onnx", dict(np.load(MODEL_DIRECTORY / f"{name}.inputs.npz"))


def compile_for_feeds(model, feeds, **options):
    return engine.compile(model, input_shape={name: value.shape for name, value in feeds.items()}, **options)


def compute_all_tensors(path, feeds):
    """The model, and every tensor in it as onnxruntime computes it."""
    model = onnx.load(path)
    del model.graph.output[:]
    names = (name for node in model.graph.node for name in node.output if name)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return model, {**feeds, **weights, **run_onnxruntime(model, feeds)}
