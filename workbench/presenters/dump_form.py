"""The Dumps page's fields, to and from the settings of an acl.json."""

import json
import re
from collections.abc import Mapping

from engine.io.cann.acl_json import DumpSettings

DUMP_DATA_CHOICES = {"tensors": "tensor", "statistics only": "stats"}
DUMP_DEBUG_CHOICES = {"always": "off", "on overflow": "on"}
_RANGE_SEPARATOR = "=>"


def parse_name_list(text: str) -> list[str]:
    """Return the non-empty names in `text`, which separates them with semicolons."""
    names = [name.strip() for name in text.split(";")]
    return [name for name in names if name]


def build_acl_json(fields: Mapping[str, str]) -> str:
    """Return the acl.json text for the form values in `fields`."""
    ranges = []
    for text in parse_name_list(fields["ranges"]):
        bounds = text.split(_RANGE_SEPARATOR, 1)
        ranges.append({"begin": bounds[0].strip(), "end": bounds[-1].strip()})
    exclusions = []
    for text in parse_name_list(fields["left_out"]):
        if match := re.fullmatch(r"(.*?)(?:\s+((?:in|out)put\d+))?", text, re.DOTALL):
            exclusions.append({"name": match[1], "pos": [match[2]] if match[2] else []})
    entry = {
        "layer": parse_name_list(fields["layers"]),
        "opname_range": ranges,
        "watcher_nodes": parse_name_list(fields["watchers"]),
        "opname_blacklist": exclusions,
    }
    dump = {
        "dump_mode": fields["mode"],
        "dump_data": DUMP_DATA_CHOICES[fields["kept"]],
        "dump_debug": DUMP_DEBUG_CHOICES[fields["when"]],
        "dump_step": fields["steps"],
        "dump_list": [entry],
    }
    return json.dumps({"dump": dump})


def format_dump_fields(settings: DumpSettings) -> dict[str, str]:
    return {
        "layers": "; ".join(settings.layers),
        "ranges": "; ".join(f"{first} {_RANGE_SEPARATOR} {last}" for first, last in settings.ranges),
        "watchers": "; ".join(settings.watchers),
        "left_out": "; ".join(f"{name} {slot}".strip() for name, slot in settings.exclusions),
        "steps": "|".join(f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in settings.steps),
        "mode": settings.mode,
        "kept": "tensors" if settings.has_tensors else "statistics only",
        "when": "on overflow" if settings.only_overflows else "always",
    }
