"""Building the inputs of a model with AIPP: image bytes, and the parameter tensor of dynamic AIPP."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine.compiler.passes.prepare.aipp import (
    compute_source_shape,
    get_aipp_blocks_by_input,
    get_parameters_input_name,
    get_parameters_shape,
)
from engine.errors import InputError, format_unknown_name
from engine.io.tensors.images import encode_aipp_image, open_image, resize_image
from engine.ir.graph import Graph
from engine.ir.tensor import UINT8, UNKNOWN, Array, Shape, TensorDesc, is_static
from engine.ops.aipp import AIPP, DEFAULTS, Settings, encode_parameters, resolve_settings
from engine.options.aipp_config import get_aipp_attributes, parse_aipp_config
from engine.options.compile_options import Options
from engine.options.syntax import read_option_file


class AippInput(NamedTuple):
    """A model input that AIPP preprocesses."""

    name: str
    config: dict[str, Any]  # its aipp_op block
    shape: Shape  # of the model's input, after AIPP
    parameters_input: str  # the name of the input that has its settings; empty for static AIPP

    def get_expected_descs(self) -> dict[str, TensorDesc]:
        """Return the tensors that the caller must provide. With image size gears, the file determines the size."""
        if len(self.shape) == 4 and not is_static(self.shape[2:]) and not self.parameters_input:
            image_shape: Shape = (self.shape[0], UNKNOWN, UNKNOWN, UNKNOWN)
        else:
            image_shape = compute_source_shape(self.name, self.config, self.shape)
        descs = {self.name: TensorDesc.from_origin(UINT8, image_shape)}
        if self.parameters_input:
            descs[self.parameters_input] = TensorDesc.from_origin(UINT8, get_parameters_shape(self.shape[0]))
        return descs

    def read_settings(self, config_path: Path | None, image_path: Path | None) -> dict[str, Any]:
        """Return the complete settings from `config_path`, or from `config` if that is None.

        For a dynamic image size, or a crop in `config_path`, the source size defaults to that of `image_path`.
        """
        config = self.config
        if config_path:
            config = parse_aipp_config(read_option_file("inputs", str(config_path)), config_path.name)[0]
        settings = get_aipp_attributes(config)
        shape = self.shape
        has_dynamic_size = not is_static(shape[2:])
        if image_path and (has_dynamic_size or (config_path and settings.get("crop"))):
            width, height = open_image(image_path, "RGB").size
            if has_dynamic_size:
                shape = (*shape[:2], height, width)
            settings = {"src_image_size_w": width, "src_image_size_h": height, **settings}
        try:
            return resolve_settings(settings, shape) if is_static(shape[2:]) else {**DEFAULTS, **settings}
        except ValueError as error:
            raise InputError(f"AIPP does not fit {self.name}: {error}.") from error

    def read_image(self, path: Path, settings: Settings, notes: list[str]) -> Array:
        """Return a batch of copies of the image at `path`, and append the conversions applied to `notes`."""
        image, steps = resize_image(open_image(path, "RGB"), settings["src_image_size_w"], settings["src_image_size_h"])
        input_format = settings["input_format"]
        format_label = f"full-range {input_format}" if "YUV" in input_format else input_format
        notes.append(", ".join([f"{path.name} is given to {self.name} as {format_label}", *steps]) + ".")
        return np.repeat(encode_aipp_image(image, input_format)[None], max(self.shape[0], 1), 0)

    def pad_images(self, images: Array) -> Array:
        return _pad_to_buffer_size(self.name, images, self.config["max_src_image_size"])

    def encode_settings(self, settings: Settings) -> Array:
        return encode_parameters([settings] * self.shape[0])


def _pad_to_buffer_size(input_name: str, images: Array, size_bytes: int) -> Array:
    """Flatten and zero-pad `images` to `size_bytes`, the fixed buffer size of dynamic AIPP."""
    if images.size > size_bytes:
        raise InputError(
            f"{input_name} gets {images.size:,} bytes, which is more than its max_src_image_size of {size_bytes:,}."
        )
    return np.pad(images.reshape(1, -1), [(0, 0), (0, size_bytes - images.size)])


def build_dynamic_aipp_feeds(graph: Graph, images: Array, settings: Settings, name: str = "") -> dict[str, Array]:
    """Return the image and parameter inputs for the dynamic AIPP of input `name`, by default the first in `graph`."""
    aipp_nodes = {
        graph.nodes[node.get_input(0).node].name: node for node in graph if node.op == AIPP and len(node.inputs) > 1
    }
    name = name or next(iter(aipp_nodes), "")
    if name not in aipp_nodes:
        raise InputError(f"The model has no dynamic AIPP for {name}." if name else "The model has no dynamic AIPP.")
    if unknown_names := settings.keys() - DEFAULTS.keys():
        raise InputError(format_unknown_name("AIPP setting", min(unknown_names), DEFAULTS))
    node = aipp_nodes[name]
    shape = node.attrs["shape"]
    _, buffer_size_bytes = graph.get_desc(node.get_input(0)).origin_shape
    try:
        parameters = encode_parameters([resolve_settings(settings, shape)] * shape[0])
    except (ValueError, OverflowError, KeyError) as error:
        raise InputError(f"AIPP does not fit {name}: {error}.") from error
    parameters_input = graph.nodes[node.get_input(1).node].name
    return {name: _pad_to_buffer_size(name, images, buffer_size_bytes), parameters_input: parameters}


def list_aipp_inputs(imported: Graph, options: Options, shapes: Mapping[str, Shape]) -> list[AippInput]:
    """Return the inputs of the `imported` graph that `options` configure AIPP for."""
    inputs = []
    dynamic_count = 0
    for name, config in get_aipp_blocks_by_input(imported, options).items():
        shape = shapes[name]
        if config["aipp_mode"] == "static":
            inputs.append(AippInput(name, config, shape, ""))
        else:
            inputs.append(
                AippInput(name, config, (abs(shape[0]), *shape[1:]), get_parameters_input_name(dynamic_count))
            )
            dynamic_count += 1
    return inputs
