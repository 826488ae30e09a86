"""Read the MODEL.inputs.npz file that the export scripts write beside each MODEL.onnx."""

from pathlib import Path

import numpy as np

type Feeds = dict[str, np.ndarray]


def get_inputs_path(model_path: Path) -> Path:
    return model_path.with_suffix(".inputs.npz")


def load_feeds(model_path: Path) -> Feeds:
    return dict(np.load(get_inputs_path(model_path)))


def get_shapes(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}
