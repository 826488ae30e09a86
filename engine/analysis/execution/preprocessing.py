"""Evaluate AIPP for a run: the source model's inputs, the image after each step, and seeded images."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from engine.emulator.input_validation import select_gear_graph
from engine.errors import OptionError
from engine.io.tensors.aipp_inputs import build_dynamic_aipp_feeds
from engine.io.tensors.images import encode_aipp_image, generate_random_image
from engine.ir.graph import Graph, Node
from engine.ir.tensor import Array, Shape
from engine.ops.aipp import (
    AIPP,
    GRAY,
    NV12,
    RGB,
    XRGB,
    get_source_image_shape,
    iter_aipp_steps,
    iter_source_images,
    resolve_settings,
)
from engine.ops.evaluate import evaluate_node
from engine.options.aipp_config import get_aipp_attributes


class AippImage(NamedTuple):
    input: str
    step: str
    pixels: Array  # [H, W, C]


def _iter_aipp_nodes(prepared: Graph, shapes: Mapping[str, Shape]) -> Iterator[tuple[Node, list[str]]]:
    """Yield each AIPP node with its input names: the images and, for dynamic AIPP, the parameters."""
    graph = select_gear_graph(prepared, shapes)
    names = {data.id: outer.name for data, outer in zip(graph.inputs, prepared.inputs, strict=False)}
    for node in graph:
        if node.op == AIPP:
            yield node, [names[port.node] for port in node.inputs if port]


def _get_shapes(feeds: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items()}


def compute_source_feeds(prepared: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Return the validated `feeds` with each AIPP image replaced by its preprocessed tensor."""
    preprocessed = {
        names[0]: evaluate_node(node, [feeds[name] for name in names], node.outputs)[0]
        for node, names in _iter_aipp_nodes(prepared, _get_shapes(feeds))
    }
    return {**feeds, **preprocessed}


def iter_aipp_images(prepared: Graph, feeds: Mapping[str, Array]) -> Iterator[AippImage]:
    """Yield the first image of each input after each AIPP step."""
    for node, (name, *parameter_names) in _iter_aipp_nodes(prepared, _get_shapes(feeds)):
        shape = node.attrs["shape"]
        parameters = feeds[parameter_names[0]] if parameter_names else None
        raw, settings = next(iter_source_images(feeds[name], parameters, shape, get_aipp_attributes(dict(node.attrs))))
        yield from (AippImage(name, *step) for step in iter_aipp_steps(raw, settings, shape[1]))


def generate_images(prepared: Graph, shapes: Mapping[str, Shape], rng: np.random.Generator) -> dict[str, Array]:
    """Return seeded AIPP inputs. Dynamic AIPP only scales to [0, 1], in the first image format that fits."""
    feeds: dict[str, Array] = {}
    for node, (name, *parameter_names) in _iter_aipp_nodes(prepared, shapes):
        shape = node.attrs["shape"]
        scale = {f"var_reci_chn_{channel}": 1 / 255 for channel in range(4)}
        dynamic_candidates = [{**scale, "input_format": kind} for kind in (RGB, XRGB, NV12, GRAY)]
        candidates = dynamic_candidates if parameter_names else [get_aipp_attributes(dict(node.attrs))]
        for candidate in candidates:
            with suppress(ValueError):
                settings = resolve_settings(candidate, shape)
                image_count = shape[0] if parameter_names else shapes[name][0]
                if image_count * np.prod(get_source_image_shape(settings)) <= np.prod(shapes[name]):
                    break
        else:
            raise OptionError(f"The max_src_image_size of {name} is too small for an image of the model's input size.")
        size = settings["src_image_size_w"], settings["src_image_size_h"]
        images = np.stack(
            [encode_aipp_image(generate_random_image(*size, rng), settings["input_format"]) for _ in range(image_count)]
        )
        feeds |= build_dynamic_aipp_feeds(prepared, images, settings, name) if parameter_names else {name: images}
    return feeds
