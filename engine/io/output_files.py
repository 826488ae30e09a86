"""Writing output files atomically, and removing temporary directories that threads write to."""

import errno
import io
import os
import secrets
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

from engine.errors import InputError

# Held while a directory entry is created, so that none appears in a directory that is being removed.
_directory_lock = threading.RLock()
_removed_directories: set[Path] = set()


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing. A regular file changes only if the block completes, and keeps its permissions.

    Symbolic links are followed. A FIFO, a device or an open descriptor such as /dev/stdout is written directly.
    """
    with _translate_write_errors(path):
        status = stat_output(path)
        descriptor = _find_descriptor(path) if status else None
        if status and (descriptor is not None or not stat.S_ISREG(status.st_mode)):
            stream = _SequentialStream(path if descriptor is None else os.dup(descriptor), "w")
            with io.BufferedWriter(stream) as file:
                yield file
        else:
            with _open_replacement(path, status) as file:
                yield file


def write_file(path: Path, content: str | bytes) -> None:
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def stat_output(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it is new. Raise InputError for a directory or a read-only file."""
    with _translate_write_errors(path):
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not os.access(path, os.W_OK) and _find_descriptor(path) is None:  # a rename ignores the file's mode
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return status


def create_private_directory(path: Path) -> None:
    """Create `path` with mode 0700. An existing directory keeps its mode."""
    with _translate_write_errors(path), _lock_directory(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory. After the block, a thread that still writes there fails instead of recreating it."""
    with tempfile.TemporaryDirectory(prefix="stagescope-", ignore_cleanup_errors=True) as name:
        try:
            yield Path(name)
        finally:
            with _directory_lock:
                _removed_directories.add(Path(name))


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    with _directory_lock:
        if any(map(path.is_relative_to, _removed_directories)):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        yield


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _open_replacement(path: Path, status: os.stat_result | None) -> Iterator[IO[bytes]]:
    target = path.resolve() if path.is_symlink() else path
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")  # within NAME_MAX
    mode = 0o600 if status else 0o666
    try:
        with _lock_directory(path.parent):
            target.parent.mkdir(parents=True, exist_ok=True)
            file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        with file:
            yield file
        if status:
            _copy_permissions(target, partial, status)
        with _lock_directory(path.parent):
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def _copy_permissions(source: Path, destination: Path, status: os.stat_result) -> None:
    """Copy what the user and the file system permit. `destination` starts with mode 0600, so a failure is safe."""
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    with suppress(OSError):
        if destination.stat().st_gid == status.st_gid:
            shutil.copystat(source, destination)  # unlike copymode, this includes the access control list
            os.utime(destination)
        else:  # the group's permissions must not pass to another group
            destination.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _find_descriptor(path: Path) -> int | None:
    """Return N if the existing `path` leads to /dev/fd/N. Reopening that would truncate a redirected stream."""
    while not (path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve()):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


class _SequentialStream(io.FileIO):
    """Never seeks: /dev/null and a descriptor in append mode accept seeks but ignore them, which breaks zipfile."""

    _has_failed = False

    def seekable(self) -> bool:
        return False

    def tell(self) -> NoReturn:
        raise io.UnsupportedOperation("the stream is not seekable")

    def write(self, data: Buffer, /) -> int:
        # After a signal interrupts a write to a full pipe, the flush on closing must not block again.
        if self._has_failed:
            return memoryview(data).nbytes
        try:
            return super().write(data)
        except BaseException:
            self._has_failed = True
            raise
