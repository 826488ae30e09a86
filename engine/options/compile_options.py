"""The parsed compile options that passes read, and the tracker that records those reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from engine.errors import OptionError
from engine.options import syntax
from engine.options.flags import FLAGS, DeclaredOptions, apply_flag_changes, canonicalize_flags, get_file_flags
from engine.options.shapes import GEAR_FLAGS, Gear, Range, convert_ranges_to_shape, parse_gears, parse_shapes
from engine.options.syntax import DtypeOverride, TuningBank
from engine.target.chip import Chip, load_chip, parse_chip
from engine.target.fitted_cost import parse_calibration

Shapes = Mapping[str, tuple[int, ...]]
PIN_FORMATS = tuple(dict.fromkeys(syntax.FORMATS_BY_PIN_NAME.values()))


@dataclass(frozen=True)
class Options(DeclaredOptions):
    """The value of each flag (see `DeclaredOptions`), and the values that are derived from several flags."""

    flags: Mapping[str, str]
    files: Mapping[str, str]
    input_shape: Shapes
    input_ranges: Mapping[str, tuple[Range, ...]]  # of the inputs that have a dynamic dimension
    gears: tuple[Gear, ...]
    sample_shapes: Shapes = field(default_factory=dict)  # of the inputs that will be run

    @staticmethod
    def parse(raw_flags: Mapping[str, object], known_files: Mapping[str, str] | None = None) -> Options:
        """Parse ATC's strings or their Python equivalents. `known_files` holds file contents by flag name."""
        flags = canonicalize_flags(raw_flags)
        files = {name: _read_flag_file(name, flags, known_files or {}) for name in get_file_flags(flags)}
        ranges = parse_shapes(flags.get("input_shape", ""))
        options = Options(
            flags=flags,
            files=files,
            input_shape={name: convert_ranges_to_shape(dimensions) for name, dimensions in ranges.items()},
            input_ranges={
                name: dimensions for name, dimensions in ranges.items() if -1 in convert_ranges_to_shape(dimensions)
            },
            gears=parse_gears({name: flags[name] for name in GEAR_FLAGS if name in flags}, ranges),
        )
        options._validate()
        return options

    def _validate(self) -> None:
        """Values are parsed on first access. Access them now, so that bad input fails before any pass runs."""
        _ = self.chip, self.float16_inputs, self.output_types, self.bank
        specs = [spec for name, spec in FLAGS.items() if name in self.flags]
        for spec in specs:
            self.get_value(spec.name)
        for spec in specs:
            if spec.check_options:
                spec.check_options(self)

    def with_changes(self, changes: Mapping[str, object]) -> Options:
        unchanged_files = {name: text for name, text in self.files.items() if name not in changes}
        return replace(
            Options.parse(apply_flag_changes(self.flags, changes), unchanged_files), sample_shapes=self.sample_shapes
        )

    def get_flag_text(self, name: str) -> str:
        """Return the canonical text of the flag `name`, or its default."""
        return self.flags.get(name) or FLAGS[name].default

    def get_value(self, name: str) -> Any:
        """Return the typed value of a flag whose name is computed at run time. Otherwise read the attribute."""
        return getattr(self, FLAGS[name].attribute)

    def is_enabled(self, name: str) -> bool:
        """Return the value of a boolean flag whose name is computed at run time."""
        return self.get_value(name) is True

    def get_rule_switch(self, rule: str, section: str, obeys_file: bool) -> tuple[bool, str] | None:
        """Return `(is_on, flag_name)` if the user has switched `rule` on or off, and None otherwise."""
        if rule in self.switches:
            return self.switches[rule], "optimization_switch"
        is_on = self.file_switches.get(rule, self.file_switches.get(section)) if obeys_file else None
        return None if is_on is None else (is_on, "fusion_switch_file")

    def is_tuning_step(self, *steps: str) -> bool:
        """Return whether this build tunes any of `steps`, which are values of `build_step`."""
        return self.build_mode == "tuning" and self.build_step in ("all", *steps)

    @property
    def soc_version(self) -> str:
        return self.chip.name

    @cached_property
    def chip(self) -> Chip:
        if "soc_version" in self.files:
            chip = parse_chip(self.files["soc_version"], self.chip_name_or_path)
        else:
            chip = load_chip(self.chip_name_or_path)
        if self.aicore_num:
            chip = _limit_cores(chip, self.aicore_num)
        if self.calibration:
            parse_calibration(self.files["calibration"], self.calibration, chip.name)  # raises if the file is invalid
            chip = replace(chip, custom_calibration_text=self.files["calibration"])
        return chip

    @cached_property
    def float16_inputs(self) -> Mapping[str, bool]:
        """For each input that arrives as float16, whether it is in NC1HWC0."""
        names, is_blocked = self.input_fp16_nodes, self.is_input_adjust_hw_layout
        if is_blocked and len(is_blocked) != len(names) and (names or any(is_blocked)):
            raise OptionError("is_input_adjust_hw_layout needs one value for each of input_fp16_nodes.")
        return dict(zip(names, is_blocked or [False] * len(names), strict=False))

    @cached_property
    def output_types(self) -> Mapping[int | None, str]:
        """The dtype name by output index. The key None applies to all outputs."""
        return syntax.parse_output_types(self.output_type, self.out_nodes)

    @cached_property
    def custom_dtypes(self) -> Mapping[str, DtypeOverride]:
        return self.customize_dtypes | self.pin_dtype

    @cached_property
    def bank(self) -> TuningBank:
        if not self.tuning_bank or self.build_mode == "baseline":
            return TuningBank()
        return syntax.parse_tuning_bank(self.files["tuning_bank"], self.tuning_bank)

    @cached_property
    def labels(self) -> Mapping[str, Mapping[str, str]]:
        """For each label flag, the label by node name or by pattern with `*`."""
        return {
            "user_stream_label": self.stream_label_file | self.user_stream_label,
            "stream_label": self.stream_label,
            "parallel_group": self.parallel_group,
        }


def _read_flag_file(name: str, flags: Mapping[str, str], known_files: Mapping[str, str]) -> str:
    if name in known_files:
        return known_files[name]
    if name == "tuning_bank" and "build_mode" in flags and not os.path.exists(flags[name]):
        return ""  # tuning creates the bank, and baseline ignores it
    return syntax.read_option_file(name, flags[name])


@cache
def _limit_cores(chip: Chip, aicore_num: str) -> Chip:
    cube_text, _, vector_text = aicore_num.partition("|")
    cube_cores = int(cube_text)
    if vector_text and "split_cores" in chip.features:
        vector_cores = int(vector_text)
    else:
        vector_cores = cube_cores * chip.vector_cores // chip.cube_cores
    if cube_cores > chip.cube_cores or vector_cores > chip.vector_cores:
        raise OptionError(f"aicore_num is {aicore_num}, but {chip.name} has {chip.cube_cores}|{chip.vector_cores}.")
    return replace(chip, cube_cores=cube_cores, vector_cores=max(vector_cores, 1))


class OptionAccessTracker:
    """A proxy for `Options` that records each read. A stage can be reused if none of its reads has changed."""

    def __init__(self, options: Options) -> None:
        self._options = options
        # The value by (attribute name, call arguments). The arguments are None unless the attribute is a method.
        self._reads: dict[tuple[str, tuple[Any, ...] | None], Any] = {}

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._options, name)
        if callable(value):
            method = value
            value = cache(lambda *arguments: self._reads.setdefault((name, arguments), method(*arguments)))
        else:
            self._reads[name, None] = value
        setattr(self, name, value)  # later reads bypass __getattr__
        return value

    def is_valid_for(self, other: Options) -> bool:
        """Return whether every recorded read gives the same value on `other`."""
        for (name, arguments), recorded_value in self._reads.items():
            value = getattr(other, name)
            if arguments is not None:
                value = value(*arguments)
            if value != recorded_value:
                return False
        return True
