"""Writing tensor files: `.npz` archives of outputs, and dump directories."""

import csv
import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from engine.errors import InputError
from engine.io.output_files import create_private_directory, open_atomic, write_file
from engine.ir.graph import Node
from engine.ir.tensor import FLOAT32, Array, TensorDesc, is_integer

DUMP_FORMAT_VERSION = 1


def write_npz(path: Path, tensors: Mapping[str, Array]) -> None:
    with open_atomic(path) as file:
        pack_npz(file, tensors)


def pack_npz(file: IO[bytes], tensors: Mapping[str, Array]) -> None:
    """Write `tensors` as an `.npz`. numpy.savez takes names as keywords, so it cannot write one named `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, value)


def write_npy(file: IO[bytes], value: Array) -> None:
    """Write `value` as an `.npy`. A dtype that numpy lacks is widened to float32 or int8, which is exact."""
    if value.dtype.isbuiltin != 1:
        value = value.astype(np.int8 if is_integer(value.dtype) else FLOAT32)
    np.lib.format.write_array(file, value)


@dataclass(frozen=True)
class DumpEntry:
    """One dumped input or output of a task."""

    name: str
    node: Node
    desc: TensorDesc
    columns: Mapping[str, Any]  # its columns in index.csv, including "side" and "slot"
    file: str = ""  # empty if only statistics are stored
    source: tuple[str, int] | None = None  # the node name and output index in the source model
    stream: int = 0


class DumpDirectory:
    """A dump directory: one `.npy` for each tensor, in origin layout, and an `index.csv` that describes them."""

    FILE_PATTERNS = ("[0-9][0-9][0-9][0-9][0-9]*.*.*.npy", "index.csv", "print.log", "exception.json")

    def __init__(self, directory: Path) -> None:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"The dump directory {directory} is already in use. Specify a new or empty directory.")
        self.path = directory
        self.rows: list[DumpEntry] = []

    def add(self, tensors: Sequence[tuple[DumpEntry, Array | None]]) -> None:
        """Store the `(row, value)` pairs of one task. A row whose value is None gets no file."""
        create_private_directory(self.path)
        for row, value in tensors:
            if value is None:
                self.rows.append(row)
                continue
            file_name = (
                f"{len(self.rows):05}.{sanitize_file_name(row.name)}.{row.columns['side']}{row.columns['slot']}.npy"
            )
            with open_atomic(self.path / file_name) as file:
                write_npy(file, value)
            self.rows.append(replace(row, file=file_name))

    def load_value(self, index: int) -> Array:
        """Return the memory-mapped tensor of `rows[index]`."""
        return np.asarray(np.load(self.path / self.rows[index].file, mmap_mode="r"))

    def close(self) -> None:
        """Write `index.csv`."""
        rows = [
            {"file": row.file, "node": row.name, **row.columns, "version": DUMP_FORMAT_VERSION} for row in self.rows
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]) if rows else ["file", "node"])
        writer.writeheader()
        writer.writerows({key: escape_csv_formula(value) for key, value in row.items()} for row in rows)
        create_private_directory(self.path)
        write_file(self.path / "index.csv", text.getvalue())


def sanitize_file_name(name: str) -> str:
    """Return `name` reduced to at most 80 characters that are valid in a file name on every platform."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")[-80:] or "tensor"


def escape_csv_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
