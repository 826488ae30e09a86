"""Finding CANN's files in a file, directory or zip, by their names and first bytes and without parsing them."""

import gzip
import itertools
import mmap
import os
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

from engine.errors import ModelError

Kind = Literal["dumps", "om", "profile", "tensor_dumps", "fusion_result"]
KIND_LABELS: dict[Kind, str] = {
    "dumps": "graph dumps", "om": "offline model", "profile": "profile", "tensor_dumps": "tensor dumps",
    "fusion_result": "fusion counts",
}  # fmt: skip
MAX_FILES = 500_000
MAX_UNPACKED_BYTES = 4 << 30
_GRAPH_DUMP_NAME = re.compile(r"ge_(proto|onnx)_(\d+)_(aclop_)?(?:graph_(\d+)_)?(.*?)\.(?:pb)?txt$", re.IGNORECASE)
_TENSOR_DUMP_NAME = re.compile(r"[^.]+\..+\.\d+\.\d{9,}(\.\d+)*|\d{6,}")
# In order of decreasing detail. The first two have op types and shapes.
_PROFILE_NAMES = (
    r"op_summary.*\.csv",
    r"kernel_details.*\.csv",
    r"(msprof_\d|msprof\.|trace_view).*json",
    r"task_time.*\.csv",
)
SLICE_SUFFIX = re.compile(r"_slice_(\d{1,9})[^/]*$")
_PARTITION_NAME = re.compile(r"partition\d+_|new_sub_graph")


@dataclass(frozen=True)
class File:
    """A file on disk or a member of a zip. Either may be gzipped."""

    path: Path
    member: str = ""  # its name in the zip at `path`, if it is in one
    label: str = ""  # its path relative to the directory or zip that was opened

    @property
    def name(self) -> str:
        return re.sub(r"(?i)\.gz$", "", (self.member or self.path.name).rpartition("/")[2])

    @property
    def directory(self) -> str:
        return self.label.rpartition("/")[0]

    @contextmanager
    def _open_stream(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        try:
            with zipfile.ZipFile(self.path).open(self.member) if self.member else self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if self._is_gzipped else file
        except EOFError as error:
            raise ModelError(f"{self.name} is truncated: its compressed data ends early. Copy it again.") from error
        except OSError as error:
            raise ModelError(f"Cannot read {self.name}: {error.strerror or error}.") from error
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise ModelError(f"Cannot read {self.name}: {error}.") from error

    @property
    def _is_gzipped(self) -> bool:
        return (self.member or self.path.name).lower().endswith(".gz")

    def read_prefix(self, size_bytes: int = 4096) -> bytes:
        with self._open_stream() as file:
            return file.read(size_bytes)

    def read(self) -> memoryview:
        """Return the contents: memory-mapped, or decompressed into memory if the file is compressed."""
        with self._open_stream() as file:
            if not (self.member or self._is_gzipped) and self.path.stat().st_size:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            data = bytearray()
            while chunk := file.read(1 << 24):
                data += chunk
                if len(data) > MAX_UNPACKED_BYTES:
                    raise ModelError(
                        f"{self.name} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Unpack it first."
                    )
            return memoryview(data)


class DumpName(NamedTuple):
    is_onnx: bool
    number: int
    graph: str  # the graph id; empty in old ge_proto names
    stage: str

    @staticmethod
    def parse(file: File) -> DumpName:
        match = _GRAPH_DUMP_NAME.search(file.name)
        if not match:
            return DumpName(file.name.lower().endswith(".pbtxt"), 0, "", Path(file.name).stem)
        dump_format, number, aclop_prefix, graph_id, stage = match.groups("")
        return DumpName(dump_format.lower() == "onnx", int(number), aclop_prefix + graph_id, stage or "graph")


class Part(NamedTuple):
    """A group of files that open as one artifact, such as the dumps of one graph."""

    kind: Kind
    label: str
    files: list[File]


def _detect_kind_by_name(name: str) -> Kind | None:
    if _GRAPH_DUMP_NAME.search(name):
        return "dumps"
    if name.lower().endswith(".om"):
        return "om"
    if re.fullmatch(r"(?i)fusion_result.*\.json", name):
        return "fusion_result"
    if get_profile_priority(name) < len(_PROFILE_NAMES):
        return "profile"
    return "tensor_dumps" if _TENSOR_DUMP_NAME.fullmatch(name) else None


def get_profile_priority(name: str) -> int:
    """Rank the profile file `name`: lower is more detailed, and a name that matches no pattern ranks last."""
    for priority, pattern in enumerate(_PROFILE_NAMES):
        if re.fullmatch(pattern, name.lower()):
            return priority
    return len(_PROFILE_NAMES)


def _detect_single_file_kind(file: File) -> Kind | None:
    """Classify a file that the user named directly. It may have been renamed, so its suffix and contents count too."""
    if kind := _detect_kind_by_name(file.name):
        return kind
    match Path(file.name).suffix.lower():
        case ".json":
            prefix = file.read_prefix(1 << 16)
            if b'"ph"' in prefix:
                return "profile"
            if b"match_times" in prefix:
                return "fusion_result"
        case ".csv" | ".tsv":
            return "profile"
        case ".txt" | ".pbtxt":
            return "dumps"
    return None


def is_cann_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` should be opened as CANN's files, rather than compiled as a model."""
    if os.path.isfile(path):
        return Path(path).suffix.lower() == ".zip" or bool(_detect_single_file_kind(File(Path(path))))
    return os.path.isdir(path)  # noqa: PTH112 (Path's raises on a name that is too long)


def _iter_files(path: Path) -> Iterator[File]:
    if path.is_dir():
        for directory, _, names in path.walk():
            yield from (File(directory / name, "", (directory / name).relative_to(path).as_posix()) for name in names)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            yield from (File(path, name, name) for name in archive.namelist() if not name.endswith("/"))
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise ModelError(f"Cannot read {path.name} as a zip: {error}.") from error


def find_parts(path: Path) -> list[Part]:
    """Return the parts at `path`, the most informative first. Raise ModelError if there is none."""
    if not os.path.exists(path):
        raise ModelError(f"There is no file {path}.")
    files_by_kind: defaultdict[Kind | None, list[File]] = defaultdict(list)
    if path.is_dir() or path.suffix.lower() == ".zip":
        files = list(itertools.islice(_iter_files(path), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            raise ModelError(f"{path} has more than {MAX_FILES:,} files. Specify a subdirectory.")
        for file in sorted(files, key=lambda file: file.label):
            if not file.name.startswith("._"):  # macOS metadata
                files_by_kind[_detect_kind_by_name(file.name)].append(file)
    else:
        file = File(path, "", path.name)
        files_by_kind[_detect_single_file_kind(file)].append(file)
    profiles = sorted(files_by_kind["profile"], key=lambda file: get_profile_priority(file.name))
    parts = [
        *sorted(
            _group_graph_dumps(files_by_kind["dumps"]),
            key=lambda part: (bool(_PARTITION_NAME.search(part.label)), -len(part.files)),
        ),
        *(Part("om", file.label, [file]) for file in files_by_kind["om"]),
        *_group_by_label("profile", _label_profiles(profiles)),
        *_group_by_label(
            "tensor_dumps", [(file.directory or "tensor dumps", file) for file in files_by_kind["tensor_dumps"]]
        ),
        *(Part("fusion_result", file.label, [file]) for file in files_by_kind["fusion_result"]),
    ]
    if not parts:
        raise ModelError(
            f"{path.name or path} has no file that CANN wrote: no ge_proto or ge_onnx dump, .om, op_summary, "
            "kernel_details, task_time, trace, tensor dump or fusion_result.json."
        )
    return parts


def _label_profiles(files: list[File]) -> list[tuple[str, File]]:
    """The slices of one export share a label. A slice index that repeats belongs to a later export of the run."""
    labeled_files = []
    export_counts = Counter[tuple[str, str]]()
    for file in files:
        label = file.label
        if match := SLICE_SUFFIX.search(label):
            label = label[: match.start()]
            export_counts[label, match[1]] += 1
            if (export_number := export_counts[label, match[1]]) > 1:
                label += f" (export {export_number})"
        labeled_files.append((label, file))
    return labeled_files


def _group_by_label(kind: Kind, labeled_files: list[tuple[str, File]]) -> list[Part]:
    groups: defaultdict[str, list[File]] = defaultdict(list)
    for label, file in labeled_files:
        groups[label].append(file)
    return [Part(kind, label, files) for label, files in groups.items()]


def _read_graph_name(file: File) -> str:
    match = re.search(rb'graph\s*{\s*name:\s*"([^"]*)"', file.read_prefix())
    return match[1].decode(errors="backslashreplace") if match else ""


def _group_graph_dumps(files: list[File]) -> list[Part]:
    """Return a part for each graph and partition. If a stage has both formats, the more detailed ge_proto is used."""
    files_by_stage: defaultdict[tuple[str, int, str], list[File]] = defaultdict(list)
    for file in files:
        dump_name = DumpName.parse(file)
        files_by_stage[file.directory, dump_name.number, dump_name.stage].append(file)
    labelers: defaultdict[str, _GraphLabeler] = defaultdict(_GraphLabeler)
    labeled_files = []
    for (directory, _, stage), stage_files in sorted(files_by_stage.items()):
        file = min(stage_files, key=lambda candidate: DumpName.parse(candidate).is_onnx)
        graph_id = max(DumpName.parse(candidate).graph for candidate in stage_files)
        id_label = f"graph {graph_id}" if graph_id else ""
        graph_name = _read_graph_name(file)
        if subgraph_match := re.search(r"sub_graph_?\d+$", stage):
            label = " ".join(filter(None, [id_label, graph_name or subgraph_match[0]]))
        elif _PARTITION_NAME.search(graph_name):
            label = " ".join(filter(None, [id_label, graph_name]))
        else:
            label = labelers[directory].assign_label(id_label, graph_name)
        labeled_files.append((f"{directory}/{label}".lstrip("/"), file))
    return _group_by_label("dumps", labeled_files)


class _GraphLabeler:
    """Gives the dumps of one root graph in one directory the same label.

    Merging the partitions renames a graph, and not every file name has the graph id, so neither key suffices alone.
    """

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}  # by id label and by graph name
        self._last_label = ""

    def assign_label(self, id_label: str, graph_name: str) -> str:
        """Return the label of the next dump. Either argument may be empty."""
        label = self._find_label(id_label, graph_name) or id_label or graph_name or "graph"
        self._labels.update(dict.fromkeys(filter(None, (id_label, graph_name)), label))
        self._last_label = label
        return label

    def _find_label(self, id_label: str, graph_name: str) -> str:
        label_by_name = self._labels.get(graph_name, "")
        if id_label:
            if id_label in self._labels:
                return self._labels[id_label]
            # A name that belongs to another graph id does not identify this graph.
            return "" if label_by_name.startswith("graph ") else label_by_name
        if label_by_name:
            return label_by_name
        is_renamed = graph_name.startswith("mergedGraph") and not any(
            re.fullmatch(r"mergedGraph_\d+", key) for key in self._labels
        )
        return self._last_label if is_renamed or not graph_name else ""
