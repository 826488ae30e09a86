"""The exit statuses of the `stagescope` command."""

from enum import IntEnum


class ExitStatus(IntEnum):
    SUCCESS = 0
    BAD_INPUT = 2
    CHECK_FAILED = 3  # the command finished and wrote its outputs, but the verdict is a failure
    INTERRUPTED = 130
