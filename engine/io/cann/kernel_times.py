"""Reading measured kernel times: msprof's op_summary, PyTorch's kernel_details, or a generic table."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from engine.errors import InputError
from engine.io.cann.discovery import File
from engine.io.cann.tables import read_table
from engine.target.fitted_cost import ProfiledKernel, ProfiledTensor

_COLUMNS = {
    "op_type": ("OP Type", "Type"),
    "input_shapes": ("Input Shapes",),
    "duration_us": ("Task Duration(us)", "Duration(us)"),
    "output_shapes": ("Output Shapes",),
    "input_dtypes": ("Input Data Types",),
    "input_formats": ("Input Formats",),
    "core": ("Task Type", "Accelerator Core"),
    "chip": (),
}
_NON_AI_CORE_TASKS = r"(?i)hccl|hcom|communication|ai_?cpu|memset"


class KernelTimeRow(NamedTuple):
    kernel: ProfiledKernel
    shapes: str  # the text of the input shapes cell
    duration_us: float  # NaN unless the row is an AI Core kernel with known shapes

    @property
    def is_measured(self) -> bool:
        return 0 < self.duration_us < math.inf


def read_kernel_times(path: Path, chip: str, *, needs_times: bool = True) -> list[KernelTimeRow]:
    """Read the table at `path`. `chip` is the default for rows that name no chip."""
    required_columns = ["op_type", "input_shapes"]
    if needs_times:
        required_columns.append("duration_us")
    table = read_table(File(path).read(), str(path), _COLUMNS, required_columns)
    rows = []
    for row_number, cells in enumerate(table.rows, start=1):
        try:
            rows.append(_parse_row(cells, chip))
        except ValueError as error:
            raise InputError(f"{path}, row {row_number}: {error}.") from error
    if needs_times and not any(row.is_measured for row in rows):
        raise InputError(f"{path} has no AI Core kernel with shapes and a time.")
    return rows


def _get_element_bytes(dtype: str) -> float:
    name = dtype.strip().upper().removeprefix("DT_")
    bits = re.search(r"\d{1,3}", name)
    return int(bits[0]) / 8 if bits else {"BOOL": 1, "DOUBLE": 8}.get(name, 4)


def _parse_shapes(text: str) -> list[tuple[int, ...]]:
    if not re.fullmatch(r"(-?\d{1,12}\b|[ ,;]){0,2000}", text):
        raise ValueError(f"{text[:60]!r} is not a list of shapes, such as 32,1024;1024")
    return [tuple(map(int, re.findall(r"\d+", shape_text)[:8])) for shape_text in text.split(";")]


def _parse_row(cells: Mapping[str, str], chip: str) -> KernelTimeRow:
    shapes = _parse_shapes(cells["input_shapes"])
    duration_text = cells.get("duration_us", "")
    dtypes = cells.get("input_dtypes", "").split(";")
    inputs = tuple(
        ProfiledTensor(shape, _get_element_bytes(dtypes[min(slot, len(dtypes) - 1)]))
        for slot, shape in enumerate(shapes)
    )
    outputs = tuple(
        ProfiledTensor(shape, inputs[0].element_bytes) for shape in _parse_shapes(cells.get("output_shapes", ""))
    )
    layout = re.split("[;:]", cells.get("input_formats", ""))[0].upper().removeprefix("FORMAT_")
    kernel = ProfiledKernel(cells.get("chip") or chip, cells["op_type"], inputs, outputs, layout)
    if not re.fullmatch(r"(\d+\.?\d*([eE][-+]?\d+)?)?", duration_text):
        raise ValueError(f"{duration_text[:60]!r} is not a time in microseconds, such as 12.5")
    is_non_ai_core = re.search(_NON_AI_CORE_TASKS, f"{cells.get('core')} {kernel.op_type}")
    is_total = not (kernel.op_type and (cells["input_shapes"] or dtypes[0]))
    duration_us = math.nan if is_non_ai_core or is_total or not duration_text else float(duration_text)
    return KernelTimeRow(kernel, cells["input_shapes"], duration_us)
