"""Checks for combinations of options that ATC refuses. Each `OptionSpec` names the checks of its flag."""

from collections.abc import Mapping, Sequence

from engine.errors import OptionError
from engine.options.spec import TRUE_TEXTS, ParsedOptions

_BFLOAT16_STORES = ("Ascend310B", "Ascend910B")


def reject_hifloat8(name: str, flags: Mapping[str, str]) -> None:
    if "hif8" in flags[name]:
        raise OptionError(f"{name}={flags[name]} needs an Ascend 950, which stagescope does not model.")


def reject_channels_last(name: str, flags: Mapping[str, str]) -> None:
    input_format = flags[name].upper()
    if input_format in ("NHWC", "NDHWC"):
        raise OptionError(f"An ONNX model takes {name} NCHW, NCDHW or ND, and not {input_format}.")


def require_input_format(expected: str, name: str, flags: Mapping[str, str]) -> None:
    actual = flags.get("input_format", "").upper()
    if actual not in ("", expected):
        raise OptionError(f"{name} needs input_format={expected}, and not {actual}.")


def reject_single_stream(name: str, flags: Mapping[str, str]) -> None:
    if flags.get("enable_single_stream", "").lower() in TRUE_TEXTS:
        raise OptionError(f"{name} cannot go with enable_single_stream=true.")


def require_mixed_precision(mixed_modes: Sequence[str], options: ParsedOptions) -> None:
    mode = options.precision_mode
    if mode not in mixed_modes:
        raise OptionError(f"modify_mixlist needs a mixed precision mode, such as {mixed_modes[0]}, and not {mode}.")


def require_bfloat16_support(bfloat16_modes: Sequence[str], options: ParsedOptions) -> None:
    mode, chip = options.precision_mode, options.chip
    if mode in bfloat16_modes and chip.store not in _BFLOAT16_STORES:
        raise OptionError(f"{mode} needs bfloat16, which {chip.name} lacks. Ascend310B1 and Ascend910B4 have it.")


def require_shape_range_support(options: ParsedOptions) -> None:
    if options.input_ranges and not options.gears and "shape_ranges" not in options.chip.features:
        raise OptionError(f"{options.chip.name} takes no ranges or -1 in input_shape. Give fixed sizes, or gears.")


def require_tuning_mode(options: ParsedOptions) -> None:
    if options.build_mode != "tuning":
        raise OptionError("build_step needs build_mode=tuning.")
