"""Capture the print output of a user's kernel while the device runs it. At other times it is discarded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SINK = ContextVar[Callable[[str], None]]("sink")


def kernel_print(*values: object) -> None:
    """Print `values` to the dumps and the timeline of the current run."""
    if sink := _SINK.get(None):
        sink(" ".join(map(str, values)))


@contextmanager
def capture_kernel_prints(sink: Callable[[str], None]) -> Iterator[None]:
    """Send the output of `kernel_print` to `sink` within the context."""
    with _SINK.set(sink):
        yield
