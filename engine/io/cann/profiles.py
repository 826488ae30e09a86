"""Reading measured tasks from msprof's tables and traces."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from engine.errors import InputError, format_count
from engine.io.cann.discovery import SLICE_SUFFIX, File
from engine.io.cann.tables import read_table
from engine.io.text import decode_text

_COLUMNS = {
    "duration": ("Task Duration(us)", "Duration(us)", "task_time(us)"),
    "name": ("Op Name", "Name", "kernel_name"),
    "start": ("Task Start Time(us)", "Start Time(us)", "task_start(us)"),
    "type": ("OP Type", "Type"),
    "core": ("Task Type", "Accelerator Core", "kernel_type"),
    "stream": ("Stream ID",),
    "device": ("Device_id",),
    "model id": ("Model ID",),
    "model name": ("Model Name",),
    "state": ("OP State",),
    "blocks": ("Block Dim", "Block Num"),
    **{f"{side} {key}": (f"{side} {heading}",) for side in ("input", "output")
       for key, heading in (("shapes", "Shapes"), ("dtypes", "Data Types"), ("formats", "Formats"))},
}  # fmt: skip
_DETAIL_COLUMNS = [name for name in _COLUMNS if name.startswith(("input", "output", "blocks"))]
PIPES = {
    "mac": "cube", "vec": "vector", "scalar": "scalar", "mte1": "L1 to L0", "mte2": "loads", "mte3": "stores",
    "fixpipe": "fixpipe",
}  # fmt: skip
_PIPE_RATIO_HEADING = re.compile(rf"(?i)(?:ai[cv].)?({'|'.join(PIPES)})(?:.exe)?.ratio")
HOST = "host"
_MIN_TIMESTAMP_US = 10**11  # a larger start time is a clock reading, which spreadsheets display with an exponent


class MeasuredTask(NamedTuple):
    name: str
    type: str  # the op type, or the task type if there is no op
    core: str
    device: str
    stream: str
    start_us: Decimal | None  # a timestamp has too many digits for a float
    duration_us: float
    details: Mapping[str, str] = {}
    pipes: Mapping[str, float] = {}  # the busy fraction of the task's duration, by pipeline
    is_in_graph: bool | None = None  # False for a single-op launch, None if the profile does not say
    is_dynamic: bool = False


class Profile(NamedTuple):
    tasks: list[MeasuredTask]
    summary: dict[str, Any]
    basis: str = "measured"
    notes: tuple[str, ...] = ()
    start_time_error: str = ""  # why the tasks' start times cannot be used


def read_profile(files: list[File]) -> Profile:
    """Read one profile. Several `files` are its slices."""
    slices = [_read_slice(file) for file in _sort_slices(files)]
    tasks = [task for profile in slices for task in profile.tasks]
    if not (device_durations_us := [task.duration_us for task in tasks if task.core != HOST]):
        raise InputError(f"{files[0].name} has no device task.")
    facts = {
        **slices[0].summary,
        "rows": len(device_durations_us),
        "total_us": round(math.fsum(device_durations_us), 6),
    }
    for key in facts.keys() & {"untimed", "events"}:
        facts[key] = sum(profile.summary.get(key, 0) for profile in slices)
    notes = tuple(note for profile in slices for note in profile.notes)
    start_time_error = next(filter(None, (_diagnose_start_times(profile.tasks) for profile in slices)), "")
    return Profile(tasks, facts, slices[0].basis, notes, start_time_error)


def _read_slice(file: File) -> Profile:
    return _read_trace_profile(file) if file.name.lower().endswith(".json") else _read_table_profile(file)


def _sort_slices(files: list[File]) -> list[File]:
    """Order `files` by slice index. A gap is an error, because its tasks would be reported as idle time."""
    by_index = {}
    for file in files:
        if match := SLICE_SUFFIX.search(file.name):
            by_index[int(match[1])] = file
    if not by_index:
        return files
    for index in sorted(by_index)[:-1]:
        if index + 1 not in by_index:
            raise InputError(f"The profile is incomplete: slice {index + 1} is missing after {by_index[index].name}.")
    return [by_index[index] for index in sorted(by_index)]


def _diagnose_start_times(tasks: list[MeasuredTask]) -> str:
    """Return why the start times of `tasks` cannot be used, or "" if they can."""
    tasks = [task for task in tasks if task.core != HOST and task.duration_us]
    starts = [task.start_us for task in tasks if task.start_us is not None]
    is_timestamp = max(starts, default=0) >= _MIN_TIMESTAMP_US
    if is_timestamp:
        starts = [start for start in starts if start]  # 0 is a placeholder among clock readings
    if len(starts) < len(tasks):
        return f"The start time is missing for {len(tasks) - len(starts):,} of {format_count(len(tasks), 'task')}."
    if is_timestamp:
        exponent = min(int(start.normalize().as_tuple().exponent) for start in starts)
        if exponent > 0:
            return (
                f"The start times are rounded to multiples of {10**exponent:,} µs (the first is {starts[0]}), "
                "as when a spreadsheet saves the file. Open the profiler's original file to get them."
            )
    return ""


def _is_in_graph(model_id: object) -> bool | None:
    """msprof gives a single-op launch the model id 4294967295, which is -1 as uint32."""
    if model_id in (None, "", "N/A"):
        return None
    return bool(re.fullmatch(r"\d{1,9}(\.0+)?", str(model_id)))


def _parse_time_us(text: object, location: str) -> Decimal:
    digits = str(text).strip()
    if not re.fullmatch(r"(\d{1,20}\.?\d*|\.\d+)([eE](-\d{1,3}|\+?[01]?\d))?", digits):
        raise InputError(f"{location}: {digits[:60]!r} is not a time in microseconds, such as 12.5.")
    return Decimal(digits)


def _infer_op_type(name: str) -> str:
    """Infer the op type from a name such as "aclnnGelu_Gelu_Gelu", "Default/Conv2D-op1" or "trans_Cast_0"."""
    base_name = re.sub(r"^trans_|-op\d+.*|_([0-9a-f]{16,}|ND_).*|(_+\d+)+$", "", name.rpartition("/")[2])
    return (base_name.rpartition("_")[2] if base_name.startswith("aclnn") else base_name) or name


def _read_table_profile(file: File) -> Profile:
    headings, rows, is_terminated = read_table(file.read(), file.name, _COLUMNS, ["duration", "name"])
    pipes_by_heading = {}
    for heading in headings:
        if match := _PIPE_RATIO_HEADING.fullmatch(heading):
            pipes_by_heading[heading] = PIPES[match[1].lower()]
    tasks = []
    canonical_types: dict[str, str] = {}  # the first spelling of each op type, by its case-folded form
    untimed_count = 0
    for row_number, row in enumerate(rows, start=1):
        location = f"{file.name}, row {row_number}"
        start_text = row.get("start")
        core = row.get("core", "")
        if "start" in row and not start_text and not row.get("type") and not core:  # a spreadsheet's total row
            continue
        if not row["duration"]:
            untimed_count += 1
        pipes: dict[str, float] = {}
        for heading, pipe in pipes_by_heading.items():
            if re.fullmatch(r"\d\.?\d*([eE]-\d+)?", row[heading]):
                pipes[pipe] = max(float(row[heading]), pipes.get(pipe, 0))
        name = row["name"] or core
        op_type = row.get("type") or _infer_op_type(name)
        task = MeasuredTask(
            name=name,
            type=canonical_types.setdefault(op_type.casefold(), op_type),
            core=core,
            device=row.get("device", ""),
            stream=row.get("stream", ""),
            start_us=_parse_time_us(start_text, location) if start_text else None,
            duration_us=float(_parse_time_us(row["duration"] or 0, location)),
            details={key: row[key] for key in _DETAIL_COLUMNS if row.get(key)},
            pipes=pipes,
            is_in_graph=bool(row.get("model name")) or _is_in_graph(row.get("model id")),
            is_dynamic=row.get("state", "").lower() == "dynamic",
        )
        tasks.append(task)
    note = f"{file.name} does not end with a line break. If it was truncated, the totals lack the remaining rows."
    return Profile(
        tasks,
        {"columns": len(headings), "untimed": untimed_count},
        "modelled" if rows and rows[0].get("Times") == "modelled" else "measured",
        () if is_terminated else (note,),
    )


def _read_trace_profile(file: File) -> Profile:
    text = decode_text(file.read(), file.name)
    try:
        content = json.loads(text, parse_float=str)
        events = content["traceEvents"] if isinstance(content, dict) else content
        is_modelled = isinstance(content, dict) and content.get("otherData", {}).get("times") == "modelled"
        return Profile(
            list(_iter_trace_tasks(events, file.name, is_modelled=is_modelled)),
            {"events": len(events)},
            "modelled" if is_modelled else "measured",
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name} is truncated, or is not valid JSON: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file.name} is not a Chrome trace: expected a list of events with ph, ts and dur."
        ) from error


def _iter_trace_tasks(events: list[dict[str, Any]], file_name: str, *, is_modelled: bool) -> Iterator[MeasuredTask]:
    """Yield the device and host tasks among `events`. `is_modelled` is True for a trace that stagescope wrote."""
    process_names = {
        event.get("pid"): str(event["args"]["name"])
        for event in events
        if event.get("ph") == "M" and event.get("name") == "process_name"
    }
    device_pids = [pid for pid, name in process_names.items() if name.endswith("Ascend Hardware")]
    # Older traces have the model id only on the host's event for the whole execution.
    has_graph = is_modelled or any(
        event.get("name") == "GE@Infer" and _is_in_graph((event.get("args") or {}).get("Model Id")) for event in events
    )
    for event in events:
        if event.get("ph") != "X":
            continue
        args = event.get("args") or {}
        pid = event.get("pid")
        if is_modelled:
            core = {"kernel": args.get("engine"), "host": HOST}.get(event["cat"], event["cat"])
        elif pid in device_pids:
            core = args.get("Task Type")
        else:
            core = HOST if process_names.get(pid, "").endswith("CANN") else None
        if not core:
            continue
        name = str(event.get("name", ""))
        yield MeasuredTask(
            name=name,
            type=str(args.get("type") or (name if core == HOST else _infer_op_type(name))),
            core=str(core),
            device=str(device_pids.index(pid)) if pid in device_pids else "",
            stream=str(args.get("Physic Stream Id", args.get("Stream Id", event.get("tid", "")))),
            start_us=_parse_time_us(event.get("ts", 0), file_name),
            duration_us=float(_parse_time_us(event.get("dur", 0), file_name)),
            is_in_graph=_is_in_graph(args["Model Id"]) if "Model Id" in args else has_graph or None,
        )
