"""Parsers for the values of compile flags, and for the files that flags name."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import OptionError, format_list

OP_TYPE_PREFIX = "OpType::"
SWITCH_SECTIONS = ("GraphFusion", "UBFusion")
FORMATS_BY_PIN_NAME = {
    "ND": "ND", "NC1HWC0": "NC1HWC0", "FRACTAL_NZ": "FRACTAL_NZ", "NDC1HWC0": "NDC1HWC0", "C1HWNCoC0": "C1HWNCoC0",
    "NCHW": "ND", "NCDHW": "ND",
}  # fmt: skip
_BANK_VERSION = 1
_INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES_BY_NAME = {
    **{name: name for name in ("float32", "float16", "bfloat16", "float64", "bool", *_INTEGER_DTYPES)},
    "float": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "double": "float64",
}  # fmt: skip
_PINNABLE_DTYPES = {key: name for key, name in _DTYPES_BY_NAME.items() if name in ("float16", "bfloat16", "float32")}
_SWITCH_STATES = {"on": True, "off": False}


class DtypeOverride(NamedTuple):
    """The dtypes that the user requests for a node. A pin has one input dtype, which applies to all its tensors."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()


class TuningBank(NamedTuple):
    """The results of tuning, by kernel key."""

    tiles: Mapping[str, tuple[int, int]] = {}
    unfused: frozenset[str] = frozenset()

    def to_json(self) -> str:
        """Serialize the bank as the JSON that `parse_tuning_bank` reads."""
        document = {
            "stagescope_tuning_bank": _BANK_VERSION,
            "tiles": dict(sorted(self.tiles.items())),
            "unfused": sorted(self.unfused),
        }
        return json.dumps(document) + "\n"


def parse_tuning_bank(text: str, path: str) -> TuningBank:
    """Parse `{"stagescope_tuning_bank": version, "tiles": {key: [m, n]}, "unfused": [key]}`, or an empty file."""
    if not text.strip():
        return TuningBank()
    document = _parse_json(text, path)
    try:
        if document["stagescope_tuning_bank"] > _BANK_VERSION:
            raise OptionError(f"{path} was written by a newer stagescope.")
        tiles = {key: (int(m), int(n)) for key, (m, n) in document.get("tiles", {}).items()}
        return TuningBank(tiles, frozenset(document.get("unfused", ())))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise OptionError(f"{path} is not a tuning bank that stagescope wrote.") from error


def read_option_file(flag: str, path: str) -> str:
    """Read the UTF-8 file at `path`. Errors name `flag`."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OptionError(f"{path}, the {flag} file, is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise OptionError(f"Cannot open {path}, the {flag} file: {error.strerror}.") from error
    except ValueError as error:
        raise OptionError(f"Cannot open {path}, the {flag} file: {error}.") from error


def _iter_lines(text: str, path: str) -> Iterator[tuple[str, str]]:
    """Yield `(location, line)` for each non-empty line, without its comment."""
    for number, raw_line in enumerate(text.splitlines(), start=1):
        line = re.sub(r"(^|\s)#.*", "", raw_line).strip()
        if line:
            yield f"{path}, line {number},", line


def _parse_json(text: str, path: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid JSON: {error}.") from error


def _require_object(value: Any, path: str, description: str, allowed_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Return the JSON object `value`. If there are `allowed_keys`, its keys must match them, ignoring case."""
    spellings = {key.lower(): key for key in allowed_keys}
    if not isinstance(value, dict) or (spellings and not {key.lower() for key in value} <= spellings.keys()):
        constraint = f" with no keys but {format_list(list(spellings.values()))}" if spellings else ""
        raise OptionError(f"In {path}, {description} must be an object{constraint}.")
    return {str(spellings.get(key.lower(), key)): item for key, item in value.items()}


def split_items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[;\n]", text) if item.strip()]


def parse_unique_items(text: str, flag: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(split_items(text)))


def parse_list(text: str, flag: str) -> tuple[str, ...]:
    """Parse items that are separated by commas or semicolons."""
    return tuple(item.strip() for item in re.split("[,;]", text) if item.strip())


def parse_booleans(text: str, flag: str) -> tuple[bool, ...]:
    tokens = [token.lower() for token in re.split(r"[,;\s]+", text) if token]
    if not set(tokens) <= {"true", "false"}:
        raise OptionError(f'{flag} cannot read "{text}". Write it as "true,false".')
    return tuple(token == "true" for token in tokens)


def _parse_pairs[T](text: str, flag: str, values: Mapping[str, T], example: str) -> dict[str, T]:
    """Parse "name:key;name:key", with keys of `values`. A name may itself contain a colon or a semicolon."""
    pattern = rf"[\s;]*([^\s;].*?)\s*:\s*({'|'.join(values)})[ \t\r]*(?:[;\n]|$)"
    if remainder := re.sub(pattern, "", text, flags=re.IGNORECASE).strip("; \n"):
        raise OptionError(
            f'{flag} cannot read "{remainder}". Write it as "{example}", with {format_list(list(values), 9, "or")}.'
        )
    values_by_lowercase_key = {key.lower(): value for key, value in values.items()}
    return {name: values_by_lowercase_key[key.lower()] for name, key in re.findall(pattern, text, re.IGNORECASE)}


def parse_switches(text: str, flag: str) -> dict[str, bool]:
    switches: dict[str, bool] = {}
    for item in split_items(text):
        switches.update(_parse_pairs(item, flag, _SWITCH_STATES, "ConvBatchnormFusionPass:off"))
    return switches


def parse_switch_file(text: str, path: str) -> dict[str, bool]:
    """Return the state by rule name. The state of a section's ALL is stored under the section's name."""
    switches: dict[str, bool] = {}
    if "{" not in text:
        for location, line in _iter_lines(text, path):
            switches.update(parse_switches(line, location))
        if "ALL" in switches:
            return dict.fromkeys(SWITCH_SECTIONS, switches.pop("ALL")) | switches
        return switches
    document = _require_object(_parse_json(text, path), path, "the top level", ["Switch", "Priority"])
    for section, rules in _require_object(document.get("Switch", {}), path, "Switch", SWITCH_SECTIONS).items():
        for name, state in _require_object(rules, path, section).items():
            if str(state).lower() not in _SWITCH_STATES:
                raise OptionError(f'In {path}, {name} is {json.dumps(state)}, and must be "on" or "off".')
            switches[section if name.upper() == "ALL" else name] = _SWITCH_STATES[state.lower()]
    return switches


def parse_mixlist(text: str, path: str) -> dict[tuple[str, str], bool]:
    """Return, by `(list name, op type)`, True if the op type is added and False if it is removed."""
    changes: dict[tuple[str, str], bool] = {}
    lists = _require_object(_parse_json(text, path), path, "the top level", ["black-list", "white-list", "gray-list"])
    for list_name, actions in lists.items():
        for action, op_types in _require_object(actions, path, list_name, ["to-add", "to-remove"]).items():
            if not isinstance(op_types, list) or not all(isinstance(op_type, str) for op_type in op_types):
                raise OptionError(f"In {path}, {action} of {list_name} must be a list of op types.")
            for op_type in op_types:
                changes[list_name.removesuffix("-list"), op_type.strip()] = action == "to-add"
    added_types = [op_type for (_, op_type), is_added in changes.items() if is_added]
    if duplicates := sorted({op_type for op_type in added_types if added_types.count(op_type) > 1}):
        raise OptionError(f"{path} adds {format_list(duplicates)} to more than one list.")
    return changes


def _normalize_selector(text: str) -> str:
    """Normalize a node name or an `OpType::Name`."""
    return re.sub(r"(?i)^optype\s*::\s*", OP_TYPE_PREFIX, text.strip())


def parse_keep_dtype(text: str, path: str) -> frozenset[str]:
    return frozenset(_normalize_selector(line) for _, line in _iter_lines(text, path))


def _parse_dtype(name: str, location: str) -> str:
    key = name.strip().lower().removeprefix("dt_")
    if key not in _DTYPES_BY_NAME:
        raise OptionError(f"{location} names the dtype {name.strip()!r}. Use one such as float16, float32 or int8.")
    return _DTYPES_BY_NAME[key]


def parse_custom_dtypes(text: str, path: str) -> dict[str, DtypeOverride]:
    overrides = {}
    for location, line in _iter_lines(text, path):
        selector, *parts = re.split(r"(?i)[\s:,]+(Input|Output)Dtype\s*:", line)
        if not parts:
            raise OptionError(f"{location} is not of the form node::InputDtype:float16,float16,OutputDtype:float32.")
        dtypes = {
            direction.lower(): tuple(_parse_dtype(name, location) for name in names.strip(", ").split(","))
            for direction, names in zip(parts[::2], parts[1::2], strict=True)
        }
        overrides[_normalize_selector(selector)] = DtypeOverride(dtypes.get("input", ()), dtypes.get("output", ()))
    return overrides


def parse_pinned_dtypes(text: str, flag: str) -> dict[str, DtypeOverride]:
    dtypes = _parse_pairs(text, flag, _PINNABLE_DTYPES, "conv1:float32")
    return {name: DtypeOverride((dtype,)) for name, dtype in dtypes.items()}


def parse_pinned_formats(text: str, flag: str) -> dict[str, str]:
    return _parse_pairs(text, flag, FORMATS_BY_PIN_NAME, "add:ND")


def parse_output_types(text: str, out_nodes: tuple[str, ...]) -> dict[int | None, str]:
    """Return the dtype name by index in `out_nodes`. The key None applies to all outputs."""
    dtypes: dict[int | None, str] = {}
    for item in split_items(text):
        output, _, dtype_name = (part.strip() for part in item.rpartition(":"))
        if output and output not in out_nodes:
            raise OptionError(f"output_type names {output}, which out_nodes must list too.")
        dtypes[out_nodes.index(output) if output else None] = _parse_dtype(dtype_name, "output_type")
    return dtypes


def _split_assignments(text: str) -> Iterator[tuple[str, str]]:
    for item in split_items(text):
        name, _, value = item.partition("=")
        yield name.strip(), value.strip()


def parse_variables(text: str, flag: str) -> dict[str, str]:
    """Return, for each variable, the output that updates it after a run, or ""."""
    return dict(_split_assignments(text))


def parse_assignments(text: str, flag: str, example: str) -> dict[str, str]:
    """Parse "name=value;name=value". Errors show `example`."""
    assignments = list(_split_assignments(text))
    if not all(name and value for name, value in assignments):
        raise OptionError(f'{flag} cannot read "{text}". Write it as "{example}".')
    return dict(assignments)


def parse_weight_prefetch(text: str, flag: str) -> dict[str, tuple[str, ...]]:
    assignments = parse_assignments(text, flag, "relu1=conv5,conv6")
    return {name: tuple(map(str.strip, targets.split(","))) for name, targets in assignments.items()}


def parse_labels(text: str, flag: str) -> dict[str, str]:
    return parse_assignments(text, flag, "/left/*=a;conv9=b")


def parse_label_file(text: str, path: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for location, line in _iter_lines(text, path):
        labels.update(parse_assignments(line, location, "/left/*=a"))
    return labels


def parse_offsets(text: str, flag: str) -> dict[str, int]:
    offsets = {}
    for name, offset in parse_assignments(text, flag, "conv1=4096").items():
        if not re.fullmatch(r"[0-9]{1,15}", offset) or int(offset) % 32:
            raise OptionError(f"{flag} cannot use the offset {offset}. Give a multiple of 32.")
        offsets[name] = int(offset)
    return offsets
