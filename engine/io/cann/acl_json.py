"""Reading the dump settings of AscendCL's `acl.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import InputError, format_list, format_unknown_name
from engine.io.text import decode_text

_CHOICES = {"dump_mode": ("output", "input", "all"), "dump_data": ("tensor", "stats"), "dump_debug": ("off", "on")}
_KEYS = (*_CHOICES, "dump_path", "dump_list", "dump_step", "dump_op_switch", "dump_scene", "dump_level", "dump_stats")
_ENTRY_KEYS = ("model_name", "layer", "watcher_nodes", "opname_range", "opname_blacklist", "optype_blacklist")


@dataclass(frozen=True)
class DumpSettings:
    path: str = ""
    mode: str = "output"
    has_tensors: bool = True
    only_overflows: bool = False
    steps: tuple[range, ...] = ()  # empty means all steps
    layers: tuple[str, ...] = ()
    ranges: tuple[tuple[str, str], ...] = ()
    watchers: tuple[str, ...] = ()
    exclusions: tuple[tuple[str, str], ...] = ()  # (op name or type, slot such as "input0" or "" for all slots)


def read_dump_settings(path: Path) -> DumpSettings:
    try:
        return parse_dump_settings(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse_dump_settings(text: bytes | str, name: str) -> DumpSettings:
    """Parse `text`, the contents of the file `name`. Every `dump_list` entry applies to the one model."""
    text = decode_text(text, name) if isinstance(text, bytes) else text
    try:
        return _parse_dump_section(json.loads(text)["dump"])
    except KeyError as error:
        raise InputError(f"{name} lacks the key {error}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: {str(error).removesuffix('.')}.") from error
    except (TypeError, AttributeError) as error:
        raise InputError(f'{name} must look like {{"dump": {{"dump_list": [{{"layer": ["conv1"]}}]}}}}.') from error


def _parse_steps(text: str) -> tuple[range, ...]:
    if not text.strip():
        return ()
    steps = []
    for item in text.split("|"):
        match = re.fullmatch(r" *(\d{1,9}) *(?:- *(\d{1,9}) *)?", item)
        step_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not step_range:
            raise ValueError(f'dump_step cannot be {text!r}. Write it as "0|5|10-20"')
        steps.append(step_range)
    return tuple(steps)


def _parse_choice(dump: dict[str, Any], key: str) -> str:
    """Return the value of `key`, which must be one of its `_CHOICES`. The first choice is the default."""
    choices = _CHOICES[key]
    value = str(dump.get(key, choices[0])).strip().lower()
    if value not in choices:
        raise ValueError(f"{key} cannot be {value!r}. Use {format_list(choices, 3, 'or')}")
    return value


def _parse_dump_section(dump: dict[str, Any]) -> DumpSettings:
    entries = dump.get("dump_list", [])
    for section, allowed_keys in ((dump, _KEYS), *((entry, _ENTRY_KEYS) for entry in entries)):
        if unknown_keys := section.keys() - set(allowed_keys):
            raise ValueError(format_unknown_name("key", min(unknown_keys), allowed_keys))
    mode = _parse_choice(dump, "dump_mode")
    data = _parse_choice(dump, "dump_data")
    debug = _parse_choice(dump, "dump_debug")

    def collect_list(key: str) -> list[Any]:
        if not all(isinstance(entry.get(key, []), list) for entry in entries):
            raise ValueError(f"{key} must be a list")
        return [item for entry in entries for item in entry.get(key, [])]

    exclusions = [*collect_list("opname_blacklist"), *collect_list("optype_blacklist")]
    return DumpSettings(
        str(dump.get("dump_path", "")),
        mode,
        data == "tensor",
        debug == "on",
        _parse_steps(str(dump.get("dump_step", ""))),
        tuple(map(str, collect_list("layer"))),
        tuple((str(item["begin"]), str(item["end"])) for item in collect_list("opname_range")),
        tuple(map(str, collect_list("watcher_nodes"))),
        tuple((str(item["name"]), str(slot)) for item in exclusions for slot in item.get("pos") or [""]),
    )
