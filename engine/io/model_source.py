"""Resolving a model source: a file, a bundled example, or an object in memory."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import ModelError, format_list
from engine.examples import EXAMPLES, Example
from engine.ir.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

    from engine.io.onnx.model_file import OnnxFile

    Source = str | os.PathLike[str] | ModelProto | Graph


def find_example(source: Source) -> Example | None:
    """Return the bundled example that `source` names. An existing file of that name takes precedence."""
    return EXAMPLES.get(source) if isinstance(source, str) and not os.path.exists(source) else None


def open_source(source: str | os.PathLike[str] | ModelProto) -> tuple[OnnxFile, str]:
    """Open `source` and return `(onnx_file, model_name)`."""
    # Importing onnx takes about 0.3 s. Deferring it lets the workbench load its page in that time.
    from engine.io.onnx.model_file import OnnxFile, open_onnx

    if not isinstance(source, str | os.PathLike):
        return OnnxFile(source), source.graph.name
    path = Path(source)
    if example := find_example(source):
        return OnnxFile(example.build()), str(source)
    if not path.suffix and not os.path.exists(path):
        raise ModelError(f"There is no file {source}, and the bundled examples are {format_list(list(EXAMPLES), 20)}.")
    return open_onnx(path), path.name
