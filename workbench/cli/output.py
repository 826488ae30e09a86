"""Terminal output: reports, tables and the progress line."""

import json
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import escape_unprintable, format_list

if TYPE_CHECKING:
    from engine.analysis.verdict import ProgressCallback

_ERASE_LINE = "\r\x1b[K"


def print_report(report: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    """Print `report` as one JSON object, or `lines` with their control characters escaped."""
    print(json.dumps(report) if as_json else "\n".join(map(escape_unprintable, lines)))


def format_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    """Return one line per row, padded by display width. `right_aligned` holds column indices.

    Cells are plain text, and are never wrapped or truncated.
    """
    # Importing rich.table or rich.progress, with the console that they need, adds 20 to 40 ms to a command.
    from rich.cells import cell_len

    escaped_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for row in escaped_rows:
        cells = []
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - cell_len(cell))
            cells.append(padding + cell if index in right_aligned else cell + padding)
        lines.append("  ".join(cells).rstrip())
    return lines


def format_omitted_rows(row_count: int, max_rows: int, indent: str = "") -> list[str]:
    """Return a line that counts the rows after `max_rows`, or no line if there are none."""
    if row_count <= max_rows:
        return []
    return [f"{indent}and {row_count - max_rows:,} more, which --json lists"]


def format_written_paths(paths: Sequence[Path]) -> list[str]:
    if not paths:
        return []
    return ["", f"Wrote {format_list([str(path) for path in paths])}."]


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that updates one line on stderr, if that is a terminal. The line is erased on exit."""

    def replace_line(text: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)

    try:
        yield lambda label, fraction: replace_line(f"{fraction:4.0%} {label}")
    finally:
        replace_line("")
