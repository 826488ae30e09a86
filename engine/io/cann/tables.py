"""Reading a CSV table that msprof wrote, or that a spreadsheet saved again."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.errors import InputError, format_list
from engine.io.text import decode_text

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_TOTAL_LABEL = re.compile(r"(?i)((grand |sub)?totals?|合计|总计)[:：]?")  # noqa: RUF001 (a full-width colon)
_COMMA_DECIMAL = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_POINT_DECIMAL = re.compile(r"-?[\d,]*\.\d+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


class Table(NamedTuple):
    headings: list[str]  # a known heading is replaced by its key in `columns`
    rows: list[dict[str, str]]  # cells are stripped, N/A is "", and a decimal comma is a point
    is_terminated: bool  # whether the last row ends with a line break, as every row of msprof's does


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[^a-z0-9]", "", heading.lower())


def read_table(
    data: bytes | memoryview, name: str, columns: Mapping[str, Sequence[str]], required_columns: Sequence[str]
) -> Table:
    """Parse `data`, the contents of the file `name`. `columns` maps each column key to its possible headings."""
    text = decode_text(data, name)
    if not text.strip():
        raise InputError(f"Cannot read {name}: it is empty.")
    lines = io.StringIO(text, newline="").readlines()
    heading_index, separator, headings = _find_heading_line(lines, columns)
    if missing_columns := [columns[column][0] for column in required_columns if column not in headings]:
        raise InputError(
            f"{name} has no column {format_list(missing_columns, 3, 'or')}, which a profile of level 1 has."
        )
    reader = csv.reader(lines[heading_index + 1 :], delimiter=separator, skipinitialspace=True)
    records: dict[int, list[str]] = {}
    try:
        for cells in reader:
            stripped = [cell.strip('" \t') for cell in cells]
            if any(stripped) and not _is_total(stripped):
                records[heading_index + 1 + reader.line_num] = stripped
    except csv.Error as error:
        raise InputError(f"Cannot read {name} as CSV: {error}.") from error
    is_terminated = len(lines) not in records or text.endswith(("\n", "\r"))
    _check_last_record(records, headings, name, is_terminated=is_terminated)
    rows = [
        dict.fromkeys(headings, "")
        | {key: "" if cell in ("N/A", "n/a") else cell for key, cell in zip(headings, cells, strict=False)}
        for cells in records.values()
    ]
    if separator != ",":
        _convert_decimal_commas(rows, headings, name)
    return Table(headings, [row for row in rows if any(row.values())], is_terminated)


def _find_heading_line(lines: list[str], columns: Mapping[str, Sequence[str]]) -> tuple[int, str, list[str]]:
    """Return the line index, separator and headings of the leading line that has the most known headings."""
    keys = {_normalize_heading(alias): key for key, aliases in columns.items() for alias in (*aliases, key)}
    candidates = []
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            headings = [keys.get(_normalize_heading(cell), cell.strip(' "\r\n')) for cell in line.split(separator)]
            candidates.append((index, separator, headings))
    return max(candidates, key=lambda candidate: len(columns.keys() & candidate[2]))


def _is_total(cells: list[str]) -> bool:
    """Return whether `cells` are a spreadsheet's total row: a label followed only by numbers."""
    label, *values = filter(None, cells)
    return bool(_TOTAL_LABEL.fullmatch(label)) and not any(re.search(r"[^-+\d.,eE %]", value) for value in values)


def _count_decimals(cell: str) -> int:
    match = re.fullmatch(r"\d+[.,](\d+)", cell)
    return len(match[1]) if match else 0


def _check_last_record(records: dict[int, list[str]], headings: list[str], name: str, *, is_terminated: bool) -> None:
    """Raise if the last of `records`, which are keyed by line number, is truncated."""
    if not records:
        return
    *previous_records, last = records.values()
    column_count = max(index for index, heading in enumerate(headings, start=1) if heading)
    prefix = f"{name} is truncated: line {max(records)}"
    remedy = "Copy or export the file again"
    # Some writers omit trailing empty cells, and a single cell is a footnote.
    is_ragged = len(last) == 1 or any(len(cells) < column_count for cells in previous_records)
    if len(last) < column_count and not (is_terminated and is_ragged):
        raise InputError(f"{prefix} has {len(last)} of {column_count} columns. {remedy}, or delete that line.")
    decimal_counts = {_count_decimals(cells[-1]) for cells in previous_records}
    if not is_terminated and len(previous_records) > 1 and len(decimal_counts) == 1:
        (expected_count,) = decimal_counts
        if _count_decimals(last[-1]) < expected_count:
            raise InputError(
                f"{prefix} ends in {last[-1][:60]!r} without a line break, and the other rows have {expected_count} "
                f"decimals there. {remedy}, or add the line break if the value is complete."
            )


def _convert_decimal_commas(rows: list[dict[str, str]], headings: list[str], name: str) -> None:
    for heading in (heading for heading in headings if "shape" not in heading.lower()):
        comma_rows = [row for row in rows if _COMMA_DECIMAL.fullmatch(row[heading])]
        grouped = next((row[heading] for row in comma_rows if _THOUSANDS.fullmatch(row[heading])), None)
        if grouped and any(_POINT_DECIMAL.fullmatch(row[heading]) for row in rows):
            raise InputError(
                f"{name}: {grouped!r} in the column {heading} is ambiguous, because other rows have a decimal point. "
                "Save the file without thousands separators."
            )
        for row in comma_rows:
            row[heading] = row[heading].replace(",", ".")
