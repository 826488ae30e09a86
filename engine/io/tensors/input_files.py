"""Reading a model's inputs from files. To support another file format, add an entry to `_FORMATS`."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.compiler.passes.prepare.aipp import AIPP_PARAMETERS_INPUT
from engine.errors import InputError, format_count, format_list
from engine.io.tensors.aipp_inputs import AippInput
from engine.io.tensors.files import sanitize_file_name
from engine.io.tensors.images import IMAGE_SUFFIXES, open_image, resize_image
from engine.ir.tensor import (
    FLOAT32,
    UINT8,
    UNKNOWN,
    UNKNOWN_RANK,
    Array,
    TensorDesc,
    count_bytes,
    format_shape,
    get_bit_width,
    get_dtype_name,
    is_float,
)
from engine.ops.numerics import from_bytes

SETTINGS_SUFFIX = ".cfg"  # the settings of dynamic AIPP
_RAW_SUFFIXES = (".bin", ".yuv")
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's modes, by channel count


class ImageScale(NamedTuple):
    """A float input gets `(pixel / 255 - mean) / std`. Each field has one value, or one per channel."""

    mean: Sequence[float] = (0,)
    std: Sequence[float] = (1,)

    @staticmethod
    def parse(mean: str | None, std: str | None) -> ImageScale:
        try:
            scale = ImageScale(_parse_floats(mean or "0"), _parse_floats(std or "1"))
            if all(scale.std) and np.isfinite([*scale.mean, *scale.std]).all():
                return scale
        except ValueError:
            pass
        raise InputError("The image mean and std are numbers with commas, as in 0.485,0.456,0.406, and no std is 0.")


class _InputContext(NamedTuple):
    """The model input that a file is read for."""

    name: str
    desc: TensorDesc
    image_scale: ImageScale
    notes: list[str]  # a reader appends the assumptions that it makes


class _TensorFormat(NamedTuple):
    """A file format that holds one tensor."""

    label: str  # for error messages
    suffixes: tuple[str, ...]
    read_tensor: Callable[[Path, _InputContext], Array]
    read_name: Callable[[Path], str] | None = None  # if the file stores its tensor's name


class _ArchiveFormat(NamedTuple):
    """A file format that holds tensors by name."""

    label: str
    suffixes: tuple[str, ...]
    read_tensors: Callable[[Path], dict[str, Array]]


def _parse_floats(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.split(r"[,\s]+", text.strip("[]() "))))


def _format_inputs(inputs: Mapping[str, TensorDesc]) -> str:
    texts = [
        f"{name} ({get_dtype_name(desc.dtype)} {format_shape(desc.origin_shape)})" for name, desc in inputs.items()
    ]
    return format_list(texts, 8) or "none"


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error


def _read_npy(path: Path, _: _InputContext) -> Array:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except (ValueError, EOFError) as error:
        raise InputError(f"{path.name} is not a complete .npy file of numbers; numpy.save writes one.") from error


def _read_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                for member in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path.name} is not an .npz archive of numeric arrays; numpy.savez writes one.") from error


def _read_tensor_proto(path: Path) -> tuple[str, Array]:
    """Return the name and the value of the ONNX TensorProto at `path`."""
    import onnx
    from google.protobuf.message import DecodeError

    from engine.io.onnx.model_file import decode_string

    try:
        tensor = onnx.TensorProto.FromString(_read_bytes(path))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path.name} keeps its values in another file. Save the tensor with its data.")
        return decode_string(tensor.name), onnx.numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path.name} is not a complete ONNX TensorProto.") from error


def _read_raw(path: Path, context: _InputContext) -> Array:
    """Read little-endian elements of the input's dtype.

    The file size determines one dynamic dimension. If there is a second one, it must be the batch, which is set to 1.
    """
    desc = TensorDesc.from_origin(context.desc.dtype, context.desc.storage_shape)
    raw = np.frombuffer(_read_bytes(path), UINT8)
    shape = desc.origin_shape
    if shape.count(UNKNOWN) > 1 and shape[0] == UNKNOWN:
        shape = (1, *shape[1:])
    if shape == UNKNOWN_RANK or shape.count(UNKNOWN) > 1:
        raise InputError(
            f"{path.name} has no shape, and {context.name} is {format_shape(desc.origin_shape)}. Set input_shape."
        )
    static_element_count = math.prod(size for size in shape if size != UNKNOWN)
    dynamic_size = len(raw) * 8 // max(static_element_count * get_bit_width(desc.dtype), 1)
    resolved_shape = tuple(dynamic_size if size == UNKNOWN else size for size in shape)
    if len(raw) != count_bytes(desc.dtype, resolved_shape) or (not len(raw) and resolved_shape != shape):
        expected_size = f"{count_bytes(desc.dtype, (static_element_count,)):,}"
        if UNKNOWN in shape:
            expected_size = f"a multiple of {expected_size}"
        input_text = _format_inputs({context.name: desc})
        raise InputError(f"{path.name} has {len(raw):,} bytes, but {input_text} needs {expected_size}.")
    return from_bytes(raw, desc.dtype, resolved_shape)


def _read_image(path: Path, context: _InputContext) -> Array:
    """Read an image, resize it to the input's shape, and repeat it over the batch."""
    name, desc, scale, notes = context
    shape = desc.origin_shape[-3:]
    is_channels_last = len(shape) == 3 and shape[0] not in _IMAGE_MODES and shape[2] in _IMAGE_MODES
    if len(desc.origin_shape) not in (3, 4) or not (is_channels_last or shape[0] in (*_IMAGE_MODES, UNKNOWN)):
        input_text = _format_inputs({name: desc})
        raise InputError(f"{path.name} is an image, but {input_text} has no axis of 1, 3 or 4 channels.")
    channel_count, height, width = (shape[2], *shape[:2]) if is_channels_last else shape
    mode = _IMAGE_MODES.get(channel_count, "RGB")
    image = open_image(path, mode)
    width = image.width if width == UNKNOWN else width
    height = image.height if height == UNKNOWN else height
    image, steps = resize_image(image, width, height)
    pixels = np.atleast_3d(np.asarray(image))
    if is_float(desc.dtype):
        if {len(scale.mean), len(scale.std)} - {1, pixels.shape[2]}:
            raise InputError(f"The image mean and std each take one value, or {pixels.shape[2]}, for {name}.")
        pixels = (pixels / np.float32(255) - np.array(scale.mean, FLOAT32)) / np.array(scale.std, FLOAT32)
        steps.append("scaled to 0 to 1")
        if scale != ImageScale():
            steps.append("and normalised")
    mode_label = "grey" if mode == "L" else mode
    notes.append(", ".join([f"{path.name} is read as {mode_label} for {name}", *steps]) + ".")
    if not is_channels_last:
        pixels = np.moveaxis(pixels, 2, 0)
    if len(desc.origin_shape) == 3:
        return pixels
    return np.repeat(pixels[None], max(desc.origin_shape[0], 1), 0)


_FORMATS: tuple[_TensorFormat | _ArchiveFormat, ...] = (
    _ArchiveFormat(".npz", (".npz",), _read_npz),
    _TensorFormat(".npy", (".npy",), _read_npy),
    _TensorFormat(".bin, .yuv", _RAW_SUFFIXES, _read_raw),
    _TensorFormat(
        ".pb",
        (".pb",),
        read_tensor=lambda path, _: _read_tensor_proto(path)[1],
        read_name=lambda path: _read_tensor_proto(path)[0],
    ),
    _TensorFormat("images", IMAGE_SUFFIXES, _read_image),
)
_FORMATS_BY_SUFFIX = {suffix: file_format for file_format in _FORMATS for suffix in file_format.suffixes}
SUFFIXES = tuple(_FORMATS_BY_SUFFIX)


def read_inputs(
    files: Sequence[str],
    expected: Mapping[str, TensorDesc],
    image_scale: ImageScale,
    aipp_inputs: Sequence[AippInput] = (),
    optional_names: Container[str] = (),
) -> tuple[dict[str, Array], list[str]]:
    """Return `(tensors by input name, assumptions made)`. Each of `files` is a file, a directory, or NAME=FILE."""
    notes: list[str] = []
    paths, feeds = _match_files(files, expected, optional_names, notes)
    for aipp_input in aipp_inputs:
        feeds |= _read_aipp_feeds(aipp_input, paths, notes)
    for name, path in paths.items():
        dtype = expected[name].dtype
        if name not in feeds:
            file_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
            read_tensor = file_format.read_tensor if isinstance(file_format, _TensorFormat) else _read_npy
            feeds[name] = read_tensor(path, _InputContext(name, expected[name], image_scale, notes))
        if feeds[name].dtype == np.dtype(f"V{dtype.itemsize}"):  # numpy saves bfloat16 and similar dtypes as void
            feeds[name] = feeds[name].view(dtype)
    for aipp_input in aipp_inputs:
        if aipp_input.parameters_input:
            feeds[aipp_input.name] = aipp_input.pad_images(feeds[aipp_input.name])
    return feeds, notes


def list_input_files(text: str) -> list[Path]:
    """Return the files that `text`, a FILE or NAME=FILE, may refer to. NAME may contain "=", so each split counts."""
    candidates = [text, *(text[separator.end() :] for separator in re.finditer("=", text))]
    files = []
    for name in filter(os.path.exists, map(os.path.expanduser, candidates)):
        path = Path(name)
        files += _list_directory(path, (*SUFFIXES, SETTINGS_SUFFIX)) if path.is_dir() else [path]
    return files


def _read_aipp_feeds(aipp_input: AippInput, paths: Mapping[str, Path], notes: list[str]) -> dict[str, Array]:
    """Return the tensors of `aipp_input` that need its settings. The others are read like any input."""
    path = paths[aipp_input.name]
    config_path = paths.get(aipp_input.parameters_input)
    image_path = path if path.suffix.lower() in IMAGE_SUFFIXES else None
    feeds: dict[str, Array] = {}
    if config_path and path.suffix.lower() in _RAW_SUFFIXES:
        feeds[aipp_input.name] = np.frombuffer(_read_bytes(path), UINT8)
    if config_path and config_path.suffix.lower() != SETTINGS_SUFFIX:
        if image_path:
            raise InputError(
                f"{path.name} needs its settings as a .cfg with an aipp_op block, and not {config_path.name}."
            )
        return feeds
    settings = aipp_input.read_settings(config_path, image_path)
    if image_path:
        feeds[aipp_input.name] = aipp_input.read_image(image_path, settings, notes)
    if config_path:
        feeds[aipp_input.parameters_input] = aipp_input.encode_settings(settings)
    return feeds


def _match_files(
    files: Sequence[str], expected: Mapping[str, TensorDesc], optional_names: Container[str], notes: list[str]
) -> tuple[dict[str, Path], dict[str, Array]]:
    """Return the path of each input, and the tensors that come from archives, which are read to learn their names."""
    paths: dict[str, Path] = {}
    tensors: dict[str, Array] = {}
    unnamed_paths: list[Path] = []

    def assign_path(name: str, path: Path) -> None:
        if name not in expected:
            raise InputError(f"{path.name} is for {name}, but the model's inputs are {_format_inputs(expected)}.")
        if name in paths:
            raise InputError(f"Input {name} is given twice, the second time by {path.name}.")
        paths[name] = path

    for argument in files:
        explicit_name, argument_paths = _resolve_argument(argument, expected)
        for path in argument_paths:
            file_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
            if isinstance(file_format, _ArchiveFormat):
                arrays = file_format.read_tensors(path)
                if explicit_name and len(arrays) != 1:
                    array_count = format_count(len(arrays), "array")
                    raise InputError(f"{path.name} holds {array_count}, and {explicit_name} takes one.")
                for key, value in arrays.items():
                    assign_path(explicit_name or key, path)
                    tensors[explicit_name or key] = value
            elif name := explicit_name or _infer_input_name(path, file_format, expected):
                assign_path(name, path)
            else:
                unnamed_paths.append(path)

    remaining = {name: desc for name, desc in expected.items() if name not in paths and name not in optional_names}
    if len(unnamed_paths) != len(remaining):
        inputs_text = f"the model's remaining inputs: {_format_inputs(remaining)}."
        if not unnamed_paths:
            raise InputError(f"No file gives {inputs_text}")
        hint = " Give each as NAME=FILE." if remaining else ""
        file_names = format_list([path.name for path in unnamed_paths], 4)
        raise InputError(f"{file_names} cannot be matched with {inputs_text}{hint}")
    pairs = list(zip(remaining, unnamed_paths, strict=True))
    if len(pairs) > 1:
        matches = format_list([f"{path.name} is {name}" for name, path in pairs])
        notes.append(f"Files are matched to inputs by their order: {matches}. Use NAME=FILE to override this.")
    for name, path in pairs:
        assign_path(name, path)
    return paths, tensors


def _resolve_argument(argument: str, expected: Mapping[str, TensorDesc]) -> tuple[str, list[Path]]:
    """Return the NAME of a `[NAME=]PATH` argument, or "" if it has none, and the input files at PATH."""
    name = ""
    if not os.path.exists(argument) and "=" in argument:
        candidates = (input_name for input_name in expected if argument.startswith(f"{input_name}="))
        name = max(candidates, key=len, default=argument.split("=", maxsplit=1)[0])
    path = Path(os.path.expanduser(argument.removeprefix(f"{name}=")))  # noqa: PTH111 (Path's raises on an unknown user)
    if not os.path.exists(path):
        raise InputError(f"There is no file {path}.")
    suffixes = (*SUFFIXES, SETTINGS_SUFFIX) if AIPP_PARAMETERS_INPUT in expected else SUFFIXES
    if path.is_dir():
        return name, _list_directory(path, suffixes)
    if path.suffix.lower() not in suffixes:
        labels = format_list([file_format.label for file_format in _FORMATS], len(_FORMATS))
        raise InputError(f"{path.name} is not an input file. The supported formats are {labels}.")
    return name, [path]


def _list_directory(directory: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return the input files in natural sort order, without hidden files or the `output_N` files of ONNX test data."""
    paths = (
        path
        for path in directory.iterdir()
        if path.suffix.lower() in suffixes and not re.match(r"\.|output_\d+\.", path.name)
    )
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(9), path.name))


def _infer_input_name(path: Path, file_format: _TensorFormat | None, expected: Mapping[str, TensorDesc]) -> str:
    """Return the input that the file's contents or its stem name, or "" if there is no unique match."""
    if file_format and file_format.read_name and (name := file_format.read_name(path)):
        return name
    if path.stem in expected:
        return path.stem
    if path.suffix.lower() == SETTINGS_SUFFIX:
        return AIPP_PARAMETERS_INPUT
    stem = sanitize_file_name(path.stem).lower()
    matches = [name for name in expected if sanitize_file_name(name).lower() == stem]
    return matches[0] if len(matches) == 1 else ""
