"""Rejecting a command that would overwrite one of its inputs, or write two outputs to one path."""

import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from engine.compiler.schedule.memory.weights import iter_weight_files
from engine.errors import InputError
from engine.io.cann.discovery import find_parts, is_cann_path
from engine.io.model_source import find_example
from engine.io.output_files import stat_output
from engine.io.saved_compilation import SUFFIX, find_saved_compilation, read_saved_compilation
from engine.io.tensors.input_files import list_input_files
from engine.options.compile_options import Options
from engine.options.flags import get_file_flags


class Output(NamedTuple):
    flag: str
    path: Path | None  # None if the flag is not given
    patterns: Sequence[str] = ()  # if `path` is a directory, globs for the files that are written in it


class InputPaths(NamedTuple):
    """The inputs that a command's arguments name. None stands for a flag that is not given."""

    files: Sequence[Path | None] = ()
    cann_paths: Sequence[Path | None] = ()  # files or directories
    tensor_sources: Sequence[str] = ()  # the values of --inputs
    models: Sequence[str] = ()


def check_output_paths(input_paths: InputPaths, options: Options, outputs: Iterable[Output]) -> None:
    """Raise InputError if `outputs` collide with each other, with `input_paths` or with a file that `options` read."""
    # Tuning updates its bank, so the bank is an output and not an input.
    bank_path = options.tuning_bank if options.build_mode == "tuning" else ""
    requested_outputs = [output for output in outputs if output.path]
    option_files = dict(get_file_flags(options.flags))
    if bank_path:
        requested_outputs.append(Output("--tuning_bank", Path(bank_path)))
        option_files.pop("tuning_bank", None)
    outputs_by_file_id = _index_existing_files(requested_outputs)
    for first, second in itertools.permutations(requested_outputs, 2):
        if first.flag != second.flag and _has_overlap(first, second):
            raise _create_collision_error(first, second)
    if not outputs_by_file_id:  # avoids parsing the model for its external weights
        return
    input_paths = input_paths._replace(models=[*input_paths.models, *options.precompiled.values()])
    for path in itertools.chain(map(Path, option_files.values()), _iter_input_files(input_paths)):
        if not os.path.exists(path):
            continue
        status = path.stat()
        if output := outputs_by_file_id.get((status.st_dev, status.st_ino)):
            raise InputError(
                f"{output.flag} would overwrite {output.path}, which is this command's input {path}. Name another file."
            )


def _index_existing_files(outputs: Iterable[Output]) -> dict[tuple[int, int], Output]:
    """Map the (device, inode) of each existing output file to its output. Raise InputError if two flags share one."""
    outputs_by_file_id: dict[tuple[int, int], Output] = {}
    for output in outputs:
        for path in _iter_output_files(output):
            status = stat_output(path)
            if not status or stat.S_ISCHR(status.st_mode):
                continue
            file_output = output._replace(path=path)
            first = outputs_by_file_id.setdefault((status.st_dev, status.st_ino), file_output)
            if first.flag != output.flag:
                raise _create_collision_error(first, file_output)
    return outputs_by_file_id


def _iter_output_files(output: Output) -> Iterator[Path]:
    assert output.path
    if not output.patterns:
        yield output.path
    elif os.path.exists(output.path) and not output.path.is_dir():
        raise InputError(f"{output.flag} needs a directory, but {output.path} is a file.")
    for pattern in output.patterns:
        yield from output.path.glob(pattern)


def _has_overlap(first: Output, second: Output) -> bool:
    """Return whether `second` is the file `first`, needs it as a directory, or is a file that `first` generates."""
    assert first.path
    assert second.path
    first_path, second_path = first.path.resolve(), second.path.resolve()
    if first.patterns:
        return second_path.parent == first_path and any(map(second_path.match, first.patterns))
    return second_path.is_relative_to(first_path) and not first_path.is_char_device()


def _create_collision_error(first: Output, second: Output) -> InputError:
    return InputError(f"{first.flag} {first.path} and {second.flag} {second.path} would write to the same path.")


def _iter_input_files(input_paths: InputPaths) -> Iterator[Path]:
    yield from (path for path in input_paths.files if path)
    for path in input_paths.cann_paths:
        if path:
            yield from _iter_cann_files(path)
    for source in input_paths.tensor_sources:
        yield from list_input_files(source)
    for model in input_paths.models:
        if model:
            yield from _iter_model_files(model)


def _iter_model_files(model: str) -> Iterator[Path]:
    if find_example(model):
        return
    if saved_path := find_saved_compilation(model):
        yield saved_path
        saved = read_saved_compilation(saved_path)
        for name, _ in iter_weight_files(saved.stages[-1].graph, saved.plan, saved_path.name.removesuffix(SUFFIX)):
            yield saved_path.parent / name
    elif is_cann_path(model):
        yield from _iter_cann_files(Path(model))
    elif os.path.isfile(model):
        from engine.io.onnx.model_file import open_onnx

        yield Path(model)
        yield from open_onnx(Path(model)).list_external_files()


def _iter_cann_files(path: Path) -> Iterator[Path]:
    yield path
    if path.is_dir():
        yield from (file.path for part in find_parts(path) for file in part.files)
