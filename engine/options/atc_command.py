"""Parsing and formatting of ATC command lines."""

import re
import shlex
from collections.abc import Mapping, Sequence

from engine.errors import OptionError
from engine.options.flags import FLAGS

# Web pages and word processors substitute typographic quotes and non-breaking spaces.
_TO_ASCII = str.maketrans("“”‘’\xa0", "\"\"'' ")  # noqa: RUF001
# The backslashes of a Windows path are not shell escapes.
_WINDOWS_PATH = re.compile(r"""(?<=[="' ])[A-Za-z]:(\\[\w.][^\\="'\r\n]*)+""")
_COMMENT_OR_CONTINUATION = re.compile(r"(?m)^\s*#(?! *atc ).*$|\\[ \t]*\r?\n")


def split_atc_command(command: str) -> list[str]:
    """Split a pasted `command` into arguments, without the prompt, variables and `atc` that precede its flags."""
    command = _WINDOWS_PATH.sub(lambda match: match[0].replace("\\", "/"), command)
    try:
        arguments = shlex.split(_COMMENT_OR_CONTINUATION.sub(" ", command.translate(_TO_ASCII)))
    except ValueError as error:
        raise OptionError(f"The atc command cannot be read: {str(error).lower()}.") from error
    for index, argument in enumerate(arguments):
        if argument.startswith("-"):
            return arguments[index:]
    return []


def parse_atc_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Parse `--name=value` and `--name value` arguments."""
    flags = {}
    remaining = list(arguments)
    while remaining:
        name, equals_sign, value = remaining.pop(0).partition("=")
        if not name.startswith("--") or not (equals_sign or remaining):
            raise OptionError(f'The atc command has "{name}" where --flag=value should be.')
        flags[name[2:]] = value if equals_sign else remaining.pop(0)
    return flags


def require_build_mode(mode: str | None) -> None:
    if mode not in (None, "0"):
        raise OptionError(
            f"ATC's --mode={mode} builds no model. stagescope has only mode 0; --json describes the result."
        )


def format_atc_command(model: str, flags: Mapping[str, str]) -> str:
    """Format the `atc` command for `model`, with those canonical `flags` that ATC has."""
    atc_flags = {"model": model, "framework": "5", "output": "model", "soc_version": FLAGS["soc_version"].default}
    atc_flags |= {name: value for name, value in flags.items() if name in FLAGS and FLAGS[name].is_atc}
    if "dynamic_dims" in flags:
        atc_flags["input_format"] = "ND"
    return " \\\n    ".join(["atc", *(f"--{name}={shlex.quote(value)}" for name, value in atc_flags.items())])
