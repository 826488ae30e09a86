"""AIPP, the chip's image preprocessing: settings, processing steps, and the binary layout of dynamic settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from engine.ir.tensor import FLOAT16, FLOAT32, UINT8, Array, Shape
from engine.ops.device import compiler_op

AIPP = "Aipp"
NV12, XRGB, RGB, GRAY = "YUV420SP_U8", "XRGB8888_U8", "RGB888_U8", "YUV400_U8"
FORMAT_CODES = {NV12: 1, XRGB: 2, RGB: 5, GRAY: 10}
Settings = Mapping[str, Any]
_MATRIX_KEYS = [f"matrix_r{row}c{column}" for row in range(3) for column in range(3)]
_PADDING_KEYS = [f"{side}_padding_size" for side in ("top", "bottom", "left", "right")]


def _list_fields(name: str, count: int, dtype: str) -> list[tuple[str, str]]:
    return [(f"{name}_{index}", dtype) for index in range(count)]


# CANN's layout: one header, and a record for each image. Names that start with _ are unused.
HEADER = np.dtype([
    ("input_format", "u1"), ("csc_switch", "?"), ("rbuv_swap_switch", "?"), ("ax_swap_switch", "?"), ("_images", "u1"),
    ("_a", "V3"), ("src_image_size_w", "<i4"), ("src_image_size_h", "<i4"), *((name, "<i2") for name in _MATRIX_KEYS),
    ("_b", "V6"), *_list_fields("output_bias", 3, "u1"), *_list_fields("input_bias", 3, "u1"), ("_c", "V18"),
])  # fmt: skip
RECORD = np.dtype([
    ("crop", "?"), ("_scales", "?"), ("padding", "?"), ("_a", "V5"), ("load_start_pos_w", "<i4"),
    ("load_start_pos_h", "<i4"), ("crop_size_w", "<i4"), ("crop_size_h", "<i4"), ("_b", "V16"),
    *((name, "<i4") for name in _PADDING_KEYS), *_list_fields("mean_chn", 4, "<i2"), *_list_fields("min_chn", 4, "<f2"),
    *_list_fields("var_reci_chn", 4, "<f2"), ("_c", "V16"),
])  # fmt: skip
FIELDS = {name: layout[name] for layout in (HEADER, RECORD) for name in layout.names or () if name[0] != "_"}
DEFAULTS: dict[str, Any] = {
    **{name: dtype.type(0).item() for name, dtype in FIELDS.items()},
    **dict.fromkeys((name for name in FIELDS if name.startswith("var_reci")), 1.0),
    "input_format": RGB, "padding_value": 0.0,
    # Narrow-range YUV to BGR.
    **dict(zip(_MATRIX_KEYS, (298, 516, 0, 298, -100, -208, 298, 0, 409), strict=True)),
    "input_bias_0": 16, "input_bias_1": 128, "input_bias_2": 128, "output_bias_0": 16, "output_bias_1": 128,
    "output_bias_2": 128,
}  # fmt: skip


def _resolve_axis(settings: dict[str, Any], axis: str, model_size: int, padding_size: int) -> None:
    """Fill in and validate the source size and the crop of `settings` on `axis`, which is "h" or "w"."""
    unpadded_size = model_size - padding_size
    source_size = settings[f"src_image_size_{axis}"] or unpadded_size
    crop_start, crop_size = 0, source_size
    if settings["crop"]:
        crop_start = settings[f"load_start_pos_{axis}"]
        crop_size = settings[f"crop_size_{axis}"] or unpadded_size
    settings[f"src_image_size_{axis}"] = source_size
    settings[f"load_start_pos_{axis}"] = crop_start
    settings[f"crop_size_{axis}"] = crop_size

    dimension = "height" if axis == "h" else "width"
    if not 0 < source_size <= 4096:
        raise ValueError(f"the source's {dimension} is {source_size}, and must be from 1 to 4096")
    if crop_start < 0 or crop_size < 1 or crop_start + crop_size > source_size:
        raise ValueError(
            f"a crop of {crop_size} from {crop_start} does not lie within the source's {dimension} of {source_size}"
        )
    if crop_size != unpadded_size:
        raise ValueError(
            f"the result has a {dimension} of {crop_size + padding_size}, but the model takes {model_size}. "
            "AIPP does not resize"
        )
    if settings["input_format"] == NV12 and (source_size % 2 or crop_start % 2):
        raise ValueError(f"{NV12} needs an even {dimension}, and an even start of the crop")


def resolve_settings(overrides: Settings, shape: Shape) -> dict[str, Any]:
    """Return complete settings for a model input with the NCHW `shape`. Raise ValueError if they do not match it."""
    settings = {**DEFAULTS, **overrides}
    _, channels, *image_size = shape
    if not settings["padding"]:
        settings |= dict.fromkeys(_PADDING_KEYS, 0)
    if not all(0 <= settings[side] <= 32 for side in _PADDING_KEYS):
        raise ValueError("a padding size must be from 0 to 32")
    for axis, size, sides in zip("hw", image_size, (_PADDING_KEYS[:2], _PADDING_KEYS[2:]), strict=True):
        _resolve_axis(settings, axis, size, sum(settings[side] for side in sides))
    max_channels = 4 if settings["input_format"] == XRGB else 3
    if channels > max_channels:
        raise ValueError(f"the model takes {channels} channels, which {settings['input_format']} does not have")
    return settings


def get_source_image_shape(settings: Settings) -> Shape:
    """Return the shape of one source image in bytes.

    NV12 has the Y rows, then half as many rows of interleaved U and V.
    """
    height, width = settings["src_image_size_h"], settings["src_image_size_w"]
    return {
        NV12: (height * 3 // 2, width, 1),
        XRGB: (height, width, 4),
        RGB: (height, width, 3),
        GRAY: (height, width, 1),
    }[settings["input_format"]]


def _get_channel_values(settings: Settings, name: str, count: int) -> Array:
    return np.array([settings[f"{name}_{index}"] for index in range(count)], FIELDS[f"{name}_0"]).astype(FLOAT32)


def _convert_color_space(image: Array, settings: Settings) -> Array:
    """Apply the fixed-point matrix to three channels. The bias applies to the YUV side: input or output."""
    matrix = np.reshape([settings[name] for name in _MATRIX_KEYS], (3, 3))
    input_bias, output_bias = [0, 0, 0], [0, 0, 0]
    if settings["input_format"] in (NV12, GRAY):
        input_bias = [settings[f"input_bias_{index}"] for index in range(3)]
    else:
        output_bias = [settings[f"output_bias_{index}"] for index in range(3)]
    converted = ((image[..., :3].astype(np.int64) - input_bias) @ matrix.T >> 8) + output_bias
    return np.concatenate([converted.clip(0, 255).astype(UINT8), image[..., 3:]], -1)


def iter_aipp_steps(raw: Array, settings: Settings, channels: int) -> Iterator[tuple[str, Array]]:
    """Yield the name of each enabled step and the [H, W, C] image after it. `settings` must be complete."""
    height, input_format = settings["src_image_size_h"], settings["input_format"]
    image = raw.reshape(get_source_image_shape(settings))
    if input_format == NV12:
        chroma = image[height:].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1)
        image = np.concatenate([image[:height], chroma], -1)
    elif input_format == GRAY:
        image = np.pad(image, [(0, 0), (0, 0), (0, 2)], constant_values=128 if settings["csc_switch"] else 0)
    yield "source", image
    if settings["ax_swap_switch"] or settings["rbuv_swap_switch"]:
        if settings["ax_swap_switch"] and input_format == XRGB:
            image = np.roll(image, -1, -1)
        if settings["rbuv_swap_switch"]:
            order = [0, 2, 1] if input_format in (NV12, GRAY) else [2, 1, 0, 3]
            image = image[..., order[: image.shape[-1]]]
        yield "swap", image
    if settings["crop"]:
        top, left = settings["load_start_pos_h"], settings["load_start_pos_w"]
        image = image[top : top + settings["crop_size_h"], left : left + settings["crop_size_w"]]
        yield "crop", image
    if settings["csc_switch"]:
        image = _convert_color_space(image, settings)
        yield "colour", image
    mean, minimum, scale = (
        _get_channel_values(settings, name, channels) for name in ("mean_chn", "min_chn", "var_reci_chn")
    )
    image = (image[..., :channels] - mean - minimum) * scale
    yield "normalise", image
    if settings["padding"]:
        top, bottom, left, right = (settings[side] for side in _PADDING_KEYS)
        fill_value = FLOAT16.type(settings["padding_value"])
        yield "pad", np.pad(image, [(top, bottom), (left, right), (0, 0)], constant_values=fill_value)


def encode_parameters(image_settings: Sequence[Settings]) -> Array:
    """Encode the settings of each image as dynamic AIPP parameters. The header uses those of the first image."""
    header, records = np.zeros(1, HEADER), np.zeros(len(image_settings), RECORD)
    for name in FIELDS:
        values = [settings[name] for settings in image_settings]
        if name == "input_format":
            values = [FORMAT_CODES[value] for value in values]
        table = header if name in (HEADER.names or ()) else records
        table[name] = values[: len(table)]
    header["_images"] = len(image_settings)
    return np.concatenate([header.view(UINT8), records.view(UINT8)])


def iter_source_images(
    images: Array, parameters: Array | None, shape: Shape, static_settings: Settings
) -> Iterator[tuple[Array, Settings]]:
    """Yield the bytes and settings of each image, decoded from `parameters` or else from `static_settings`."""
    if parameters is None:
        yield from ((image, resolve_settings(static_settings, shape)) for image in images)
        return
    (header,), records = parameters[: HEADER.itemsize].view(HEADER), parameters[HEADER.itemsize :].view(RECORD)
    formats = {code: name for name, code in FORMAT_CODES.items()}
    start = 0
    if header["input_format"] not in formats:
        raise ValueError(f"its parameters have the unknown input_format {header['input_format']}")
    for record in records:
        values = {name: part[name].item() for part in (header, record) for name in part.dtype.names if name in FIELDS}
        settings = resolve_settings({**values, "input_format": formats[header["input_format"]]}, shape)
        end = start + int(np.prod(get_source_image_shape(settings)))
        if end > images.size:
            raise ValueError(f"the images need at least {end:,} bytes, and max_src_image_size is {images.size:,}")
        yield images.reshape(-1)[start:end], settings
        start = end


@compiler_op(
    AIPP,
    "other",
    lambda x, parameters=None, *, shape, **_: shape if parameters else (x[0], *shape[1:]),
    dtype=lambda *_, dtype, **__: dtype,
    typed_by_output=True,
    exact_inputs=(0, 1),
    formats="nchw",
    folds=False,
)
def aipp(
    images: Array, parameters: Array | None = None, *, shape: Shape, dtype: object, **static_settings: Any
) -> Array:
    results = []
    for raw, settings in iter_source_images(images, parameters, shape, static_settings):
        *_, (_, image) = iter_aipp_steps(raw, settings, shape[1])
        results.append(image)
    return np.reshape(results, (-1, *shape[2:], shape[1])).transpose(0, 3, 1, 2)
