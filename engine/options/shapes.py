"""The syntax of ATC's shape options: sizes, ranges and gears."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from engine.errors import OptionError, format_count, format_list

Range = tuple[int, int]  # inclusive bounds; an upper bound of -1 means no limit
GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
_MAX_GEARS = 100
_UNBOUNDED = (0, -1)
_ALLOWED_DYNAMIC_AXES = {"dynamic_batch_size": ([0],), "dynamic_image_size": ([2, 3], [1, 2])}


class Gear(NamedTuple):
    values: tuple[int, ...]
    shapes: dict[str, tuple[int, ...]]


def format_input_shapes(shapes: Mapping[str, Iterable[object]]) -> str:
    return ";".join(f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items())


def format_size_range(size: Range) -> str:
    if size == _UNBOUNDED:
        return "-1"
    low, high = size
    return str(low) if low == high else f"{low}~{high}"


def convert_ranges_to_shape(sizes: Iterable[Range]) -> tuple[int, ...]:
    """Return the shape with -1 for each range that has more than one value."""
    return tuple(low if low == high else -1 for low, high in sizes)


def _parse_range(token: str) -> Range:
    if token == "-1":
        return _UNBOUNDED
    bounds = token.split("~")
    return int(bounds[0]), int(bounds[-1])


def parse_shapes(text: str) -> dict[str, tuple[Range, ...]]:
    shapes: dict[str, tuple[Range, ...]] = {}
    for item in map(str.strip, re.split(r"[;\n]", text.strip().strip("\"'"))):
        if not item:
            continue
        name, _, sizes = (part.strip() for part in item.rpartition(":"))
        tokens = re.sub(r"\s*([,~])\s*", r"\1", sizes.strip("[] ")).split(",") if sizes else []
        if not name or not all(re.fullmatch(r"-1|[0-9]{1,12}(~(-1|[0-9]{1,12}))?", token) for token in tokens):
            raise OptionError(f'input_shape cannot read "{item}". Write it as "name:1,3,224,224;other:1~8,-1".')
        if name in shapes:
            raise OptionError(f"input_shape names {name} twice.")
        shapes[name] = tuple(map(_parse_range, tokens))
        if any(0 <= high < low for low, high in shapes[name]):
            raise OptionError(f"input_shape gives {name} a range that ends before it starts: {sizes}.")
    return shapes


def parse_static_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Parse shapes that must have no range and no -1."""
    shapes = {name: convert_ranges_to_shape(sizes) for name, sizes in parse_shapes(text).items()}
    if any(-1 in shape for shape in shapes.values()):
        raise OptionError(f'A run needs fixed sizes, and "{text}" has a range or a -1.')
    return shapes


def format_input_shape(flag: str, value: object) -> str:
    """Return the canonical text of `value`, which is text or a mapping from input name to sizes."""
    ranges = parse_shapes(format_input_shapes(value) if isinstance(value, Mapping) else str(value))
    return format_input_shapes({name: map(format_size_range, sizes) for name, sizes in ranges.items()})


def _get_gear_separator(flag: str) -> str:
    return "," if flag == "dynamic_batch_size" else ";"


def _format_gear(gear: object) -> str:
    return ",".join(map(str, gear)) if isinstance(gear, list | tuple) else str(gear)


def format_gears(flag: str, value: object) -> str:
    """Return the canonical text of `value`, which is text or a list of gears."""
    separator = _get_gear_separator(flag)
    if isinstance(value, list | tuple):
        value = separator.join(map(_format_gear, value))
    text = re.sub(r"\s*([,;])\s*", r"\1", str(value).strip().strip("\"'")).strip(",;")
    if not re.fullmatch(rf"[1-9][0-9]{{0,8}}([,{separator}][1-9][0-9]{{0,8}})*", text):
        example = "1,2,4" if separator == "," else "224,224;448,448"
        raise OptionError(f'{flag} cannot read "{value}". Write it as "{example}", with sizes from 1 up.')
    return text


def parse_gears(gear_flags: Mapping[str, str], ranges: Mapping[str, tuple[Range, ...]]) -> tuple[Gear, ...]:
    """Parse the one flag in `gear_flags`, and substitute each gear for the -1 dimensions of `ranges`."""
    if not gear_flags:
        return ()
    if len(gear_flags) > 1:
        raise OptionError(f"{format_list(list(gear_flags))} exclude each other.")
    [(flag, text)] = gear_flags.items()
    gears = [tuple(map(int, gear.split(","))) for gear in text.split(_get_gear_separator(flag))]
    if not 2 <= len(gears) <= _MAX_GEARS or len(set(gears)) < len(gears):
        raise OptionError(f"{flag} needs from 2 to {_MAX_GEARS} gears, all different.")
    value_count = _count_gear_values(flag, ranges)
    if any(len(gear) != value_count for gear in gears):
        raise OptionError(f"Each gear of {flag} needs {format_count(value_count, 'value')}.")
    shapes = {name: convert_ranges_to_shape(sizes) for name, sizes in ranges.items()}
    return tuple(Gear(gear, _substitute_gear(gear, shapes)) for gear in gears)


def _count_gear_values(flag: str, ranges: Mapping[str, tuple[Range, ...]]) -> int:
    """Check that the dynamic axes of `ranges` suit `flag`, and return the number of values in one gear."""
    dynamic_axes = {
        name: [axis for axis, size in enumerate(convert_ranges_to_shape(sizes)) if size == -1]
        for name, sizes in ranges.items()
    }
    has_bounds = any(ranges[name][axis] != _UNBOUNDED for name, axes in dynamic_axes.items() for axis in axes)
    if has_bounds or not any(dynamic_axes.values()):
        raise OptionError(f"{flag} needs an input_shape with -1, and no range, for each size that the gears set.")
    allowed_axes = _ALLOWED_DYNAMIC_AXES.get(flag)
    if not allowed_axes:
        return sum(map(len, dynamic_axes.values()))
    for name, axes in dynamic_axes.items():
        if axes and axes not in allowed_axes:
            expected = "the first dimension" if flag == "dynamic_batch_size" else "both height and width"
            raise OptionError(f"{flag} needs -1 in {expected} of {name}, and nowhere else.")
    return len(allowed_axes[0])


def _substitute_gear(gear: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    values = iter(gear * len(shapes))  # a batch size or an image size applies to every input

    def resolve_size(size: int) -> int:
        return next(values) if size == -1 else size

    return {name: tuple(map(resolve_size, shape)) for name, shape in shapes.items()}
