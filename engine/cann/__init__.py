"""Opening CANN's files as artifacts.

To add a kind of file, detect it in `engine.io.cann.discovery` (loaded at start-up), and add a reader to `_READERS`.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from engine.artifact import Artifact
from engine.cann.base import Selection, read_fusion_statistics
from engine.cann.graphs import read_graph_dumps, read_offline_model
from engine.cann.profile import read_measured_run
from engine.cann.tensors import read_tensor_dumps
from engine.compiler.compilation import Compilation
from engine.errors import OptionError, format_unknown_name
from engine.gc_control import pause_gc
from engine.io.cann.discovery import find_parts
from engine.io.cann.source_graph import read_source_graph
from engine.options.compile_options import Options

_READERS: dict[str, Callable[[Selection], Iterator[Artifact]]] = {
    "dumps": read_graph_dumps,
    "om": read_offline_model,
    "profile": read_measured_run,
    "tensor_dumps": read_tensor_dumps,
    "fusion_result": read_fusion_statistics,
}


class CannFiles(Selection):
    """One part of a file, directory or zip. Nothing is parsed until `iter_artifacts` or `finish`."""

    def iter_artifacts(self) -> Iterator[Artifact]:
        """Yield an artifact after each stage that is read. The last one is complete."""
        return _READERS[self.part.kind](self)

    @pause_gc()
    def finish(self) -> Artifact:
        """Read the files, and return the complete artifact."""
        return deque(self.iter_artifacts(), maxlen=1)[0]

    def create_compilation(self) -> Compilation:
        """Return an unfinished compilation of the first graph dump."""
        return Compilation(read_source_graph(self.path, self.part), self.options)


def open_files(path: str | os.PathLike[str], part: str = "", flags: Mapping[str, object] | None = None) -> CannFiles:
    """Open a file, directory or zip. `part` is the label of one of its parts, and defaults to the first."""
    parts = find_parts(Path(path))
    matches = [candidate for candidate in parts if not part or candidate.label == part]
    if not matches:
        raise OptionError(format_unknown_name("part", part, [candidate.label for candidate in parts]))
    return CannFiles(Path(path), matches[0], parts, Options.parse(flags or {}))
