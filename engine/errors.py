"""The errors that users can cause. Each has a message that can be shown without change."""

import difflib
import errno
import threading
from collections.abc import Iterable, Sequence


class StagescopeError(Exception):
    """Bad input or usage."""


class ModelError(StagescopeError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that stagescope cannot compile."""


class MissingWeightsError(ModelError):
    """A value was needed from a weight file that does not exist."""


class OptionError(StagescopeError):
    """A compile option is unknown, malformed, or does not fit the model."""


class InputError(StagescopeError):
    """The tensors given to a run do not fit the model."""


class DeviceError(StagescopeError):
    """A task failed on the emulator, or the checker detected an invalid read."""


class CancelledError(StagescopeError):
    """The user stopped the work."""


EXPECTED_ERRORS = (StagescopeError, MemoryError, OSError)  # any other exception is a bug


def format_list(names: Sequence[str], limit: int = 6, conjunction: str = "and") -> str:
    """Format `names` as "a, b and c", or as "a, b and 7 more" if there are more than `limit`."""
    items = list(names[:limit])
    if len(names) > limit:
        items.append(f"{len(names) - limit} more")
    parts = [", ".join(items[:-1]), *items[-1:]]
    return f" {conjunction} ".join(part for part in parts if part)


def format_unknown_name(noun: str, name: str, known_names: Iterable[str]) -> str:
    """Format the message for an unknown `name`, with the closest of `known_names`, or else a list of them."""
    names = list(known_names)
    close_matches = difflib.get_close_matches(name, names, 1)
    hint = f"Did you mean {close_matches[0]}?" if close_matches else f"The {noun}s are {format_list(names, 12)}."
    return f"Unknown {noun} {name}. {hint}"


def format_count(count: int, noun: str) -> str:
    """Format "1 node" or "1,024 nodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_error(error: Exception) -> str:
    """Format `error` for the user."""
    if isinstance(error, StagescopeError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine has too little memory for the model at these input sizes."
    if isinstance(error, OSError):
        message = f"Cannot use {error.filename or 'a file'}: {error.strerror or error}."
        if error.errno == errno.ENOSPC:
            message += " Free some, or set TMPDIR to a larger disk for temporary files."
        return message
    return f"stagescope failed unexpectedly, which is a bug: {error!r}. Its terminal has the details."


def escape_unprintable(text: str) -> str:
    """Escape unprintable characters, so that a name from a model cannot send control sequences to a terminal."""
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


def raise_if_cancelled(cancel_event: threading.Event | None, operation: str) -> None:
    if cancel_event and cancel_event.is_set():
        raise CancelledError(f"The {operation} was cancelled.")
