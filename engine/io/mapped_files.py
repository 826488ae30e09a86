"""Detecting changes to a file whose contents are read lazily, after it was opened."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from engine.errors import ModelError


@dataclass(frozen=True)
class FileVersion:
    """The file metadata that changes when the file is written."""

    size_bytes: int
    modified_ns: int
    inode: int = field(compare=False)  # not stable on some network file systems


def get_file_version(path: str | Path) -> FileVersion | None:
    """Return the current version of the file at `path`, or None if its status cannot be read."""
    try:
        status = Path(path).stat()
    except OSError, ValueError:
        return None
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)


def build_changed_error(path: Path) -> ModelError:
    return ModelError(f"{path.name} has changed since it was opened. Open the model again.")


def create_mapping_guard(path: Path) -> Callable[[], None]:
    """Return a function to call before each use of a memory mapping of `path`.

    It raises ModelError if the file was modified in place. A mapping stays valid if the file is replaced or deleted.
    """
    path = path.absolute()
    opened_version = get_file_version(path)

    def require_unchanged() -> None:
        if opened_version is None:
            return
        current_version = get_file_version(path)
        if current_version and current_version.inode == opened_version.inode and current_version != opened_version:
            raise build_changed_error(path)

    return require_unchanged
