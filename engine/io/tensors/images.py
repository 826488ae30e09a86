"""Converting images: from files, to AIPP's input formats, and to PNG previews."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import InputError
from engine.ir.tensor import UINT8, Array
from engine.ops.aipp import GRAY, NV12, RGB, XRGB

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


def open_image(path: Path, mode: str) -> Image:
    """Read the image at `path`, apply its EXIF orientation, and convert it to the Pillow `mode`."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as source_image:
            image = ImageOps.exif_transpose(source_image)
            if image.mode.startswith("I;16"):  # convert() would clip 16-bit values instead of scaling them
                image = Image.fromarray((np.asarray(image) >> 8).astype(UINT8))
            return image.convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path.name} cannot be read as an image: {error}.") from error


def resize_image(image: Image, width: int, height: int) -> tuple[Image, list[str]]:
    """Return the resized image and the descriptions of the steps applied: one if the size changed, else none."""
    from PIL.Image import Resampling

    steps = []
    if image.size != (width, height):
        steps.append(f"resized from {image.width}×{image.height} to {width}×{height}")
    return image.resize((width, height), Resampling.BILINEAR), steps


def encode_aipp_image(image: Image, input_format: str) -> Array:
    """Encode the RGB `image` in AIPP's `input_format`. YUV is full-range, as a JPEG decoder produces it."""
    if input_format in (RGB, XRGB):
        return np.pad(np.asarray(image), [(0, 0), (0, 0), (int(input_format == XRGB), 0)])
    planes = image.convert("YCbCr")
    luma = np.asarray(planes)[..., :1]
    if input_format == GRAY:
        return luma
    assert input_format == NV12
    return np.concatenate([luma, np.asarray(planes.reduce(2))[..., 1:].reshape(-1, image.width, 1)])


def generate_random_image(width: int, height: int, rng: np.random.Generator) -> Image:
    """Return a random image of smooth color regions, in which a crop or a channel swap is visible."""
    from PIL import Image

    return Image.fromarray(rng.integers(0, 256, (5, 5, 3), UINT8)).resize((width, height), Image.Resampling.BICUBIC)


def encode_png(pixels: Array) -> bytes:
    """Encode the first three channels of `pixels` ([H, W, C]) as an RGB PNG. Floats are min-max scaled."""
    from PIL import Image

    if pixels.dtype != UINT8:
        finite = np.nan_to_num(pixels, posinf=0, neginf=0)
        pixels = (255 * (finite - finite.min()) / (np.ptp(finite) or 1)).round().astype(UINT8)
    channels = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., 0]
    file = io.BytesIO()
    Image.fromarray(channels).save(file, "PNG")
    return file.getvalue()
