"""One kind of background work, with its own progress, error and result."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.errors import EXPECTED_ERRORS, escape_unprintable, format_error, raise_if_cancelled

type ProgressCallback = Callable[[str, float], None]
_PROGRESS_INTERVAL_SECONDS = 0.1


class Progress(NamedTuple):
    label: str
    fraction: float


class BackgroundTask[T]:
    """`result` is that of the last successful attempt: a failed or cancelled one sets only `error`.

    State changes while `lock` is held, and `notify` is called after each change. `on_result` gets each new result
    before it replaces the previous one.
    """

    def __init__(
        self,
        lock: threading.Condition,
        notify: Callable[[], None],
        cancel_event: threading.Event,
        on_result: Callable[[T], None] | None = None,
    ) -> None:
        self.result: T | None = None
        self.error = ""
        self.progress: Progress | None = None
        self.success_count = 0
        self._lock, self._notify, self._cancel_event, self._on_result = lock, notify, cancel_event, on_result
        self._last_report_time = 0.0

    @property
    def is_running(self) -> bool:
        return self.progress is not None

    def start(self, work: Callable[[ProgressCallback], T]) -> None:
        """Call `work` in a new thread. Its progress callback raises once `cancel_event` is set."""
        with self._lock:
            self.error, self.progress, self._last_report_time = "", Progress("Compiling", 0.0), 0.0
            self._notify()
        threading.Thread(target=self._execute, args=[work], daemon=True).start()

    def clear(self) -> None:
        self.result, self.error = None, ""

    def _report_progress(self, label: str, fraction: float) -> None:
        raise_if_cancelled(self._cancel_event, "run")
        if time.monotonic() - self._last_report_time > _PROGRESS_INTERVAL_SECONDS:
            with self._lock:
                self.progress, self._last_report_time = Progress(label, fraction), time.monotonic()
                self._notify()

    def _execute(self, work: Callable[[ProgressCallback], T]) -> None:
        try:
            result = work(self._report_progress)
        except Exception as error:
            with self._lock:
                self.error, self.progress = log_error(error), None
                self._notify()
            return
        with self._lock:
            if self._on_result:
                self._on_result(result)
            self.result, self.progress = result, None
            self.success_count += 1
            self._notify()


def log_error(error: Exception) -> str:
    """Log `error`, with a traceback if it is unexpected, and return its message."""
    message = format_error(error)
    logging.getLogger("stagescope").error(
        "stagescope: %s", escape_unprintable(message), exc_info=not isinstance(error, EXPECTED_ERRORS)
    )
    return message
