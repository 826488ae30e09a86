"""SIGTERM and SIGHUP unwind the stack, as Ctrl+C does, so that partial and temporary files are removed."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP


class _Terminated(BaseException):
    """Not SystemExit or KeyboardInterrupt, which the plugin loader and werkzeug catch."""


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Exit with 128 plus the signal's number once the block has unwound. An ignored signal (nohup) stays ignored."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        if not _is_unwinding():  # a closing terminal sends SIGHUP twice, which must not abort the cleanup
            raise _Terminated

    handled_signals = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in handled_signals:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_IGN if received_signals else signal.SIG_DFL)
        if received_signals:  # also if an error during the cleanup has replaced _Terminated
            sys.exit(128 + received_signals[0])


def _is_unwinding() -> bool:
    error = sys.exception()
    while error and not isinstance(error, _Terminated | KeyboardInterrupt):
        error = error.__context__
    return error is not None
