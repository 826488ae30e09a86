"""The entry point of the `stagescope` command: dispatch to a command module, and map errors to an exit status."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

import engine
from engine.errors import EXPECTED_ERRORS, escape_unprintable, format_error
from engine.options.flags import canonicalize_flags
from workbench.cli.arguments import parse_arguments
from workbench.cli.exit_status import ExitStatus
from workbench.cli.termination import exit_on_termination


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch_command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    except EXPECTED_ERRORS as error:
        if isinstance(error, OSError) and sys.__stdout__ is sys.stdout:
            # The interpreter flushes stdout at exit, which would raise the same error again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return ExitStatus.SUCCESS
        print(f"stagescope: {escape_unprintable(format_error(error))}", file=sys.stderr)
        return ExitStatus.BAD_INPUT
    return status


def program(argv: Sequence[str] | None = None) -> int:
    """Run `main` with process-wide garbage collector settings and signal handlers."""
    gc.set_threshold(200_000, 20, 100)  # a graph consists of many small, long-lived objects
    with exit_on_termination():
        status = main(argv)
    gc.freeze()  # skips the full collection at exit
    return status


def _dispatch_command(argv: Sequence[str]) -> int:
    args, flags = parse_arguments(argv)
    canonicalize_flags(flags)  # rejects invalid flags before any plugin code runs
    for plugin_path in args.plugin:
        engine.plugin.load(plugin_path)
    # Only the selected command is imported: `view` must print its URL before numpy is loaded.
    command_module = importlib.import_module(f"workbench.cli.commands.{args.command}")
    status: int = command_module.run_command(args, flags)
    return status
