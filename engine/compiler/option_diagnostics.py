"""Checks of the options against a compilation: unknown node names, and options that had no effect."""

import difflib
from collections.abc import Iterator, Sequence

from engine.compiler.passes.precision.modes import get_node_override
from engine.compiler.rule_registry import RULES
from engine.compiler.schedule.dataflow import is_kernel
from engine.compiler.schedule.streams.labels import compile_name_pattern
from engine.errors import OptionError, format_list
from engine.ir.history import History
from engine.ops.registry import OPS, get_ge_type
from engine.options.compile_options import Options
from engine.options.flags import IGNORED, KEEP_ORIGIN_DTYPE, NO_EFFECT_REASONS
from engine.options.syntax import OP_TYPE_PREFIX, SWITCH_SECTIONS
from engine.target.chip import AI_CORE

_MAX_SUGGESTION_CANDIDATES = 20_000


def _format_suggestion(close_matches: Sequence[str]) -> str:
    return f" Did you mean {close_matches[0]}?" if close_matches else ""


def require_known_nodes(options: Options, history: History) -> None:
    """Raise OptionError if an option names a node that no stage of `history` has."""
    prefetch_names = [
        name for issuer, targets in options.weight_prefetch.items() for name in (issuer, *targets) if name != "all"
    ]
    dtype_flag = "customize_dtypes" if "customize_dtypes" in options.flags else "pin_dtype"
    names_by_flag = {
        "keep_dtype": sorted(options.keep_dtype),
        "pin_format": list(options.pinned_formats),
        "weight_prefetch": prefetch_names,
        dtype_flag: list(options.custom_dtypes),
    }
    if not any(names_by_flag.values()):
        return
    node_names = {node.name for stage in history for node in stage.graph.iter_all_nodes()}
    for flag, names in names_by_flag.items():
        if unknown_names := [name for name in names if name not in node_names and not name.startswith(OP_TYPE_PREFIX)]:
            candidates = sorted(node_names)[:_MAX_SUGGESTION_CANDIDATES]
            hint = _format_suggestion(difflib.get_close_matches(unknown_names[0], candidates, 1))
            raise OptionError(f"{flag} names {format_list(unknown_names, 3)}, but the model has no such node.{hint}")


def iter_option_warnings(options: Options, history: History) -> Iterator[str]:
    """Yield a warning for each option, or part of an option, that had no effect."""
    for name in options.flags.get(IGNORED, "").split(","):
        if name:
            yield f"--{name} has no effect: {NO_EFFECT_REASONS[name]}."
    yield from _iter_switch_warnings(options)
    yield from _iter_kernel_name_warnings(options, history)
    yield from _iter_mixlist_warnings(options)
    if options.buffer_optimize == "l1_optimize":
        yield "buffer_optimize=l1_optimize acts as off_optimize, as it does in ATC."
    if options.keep_dtype and options.precision_mode == KEEP_ORIGIN_DTYPE:
        yield f"keep_dtype has no effect under {KEEP_ORIGIN_DTYPE}."
    if options.enable_aclnn and "aclnn" not in options.chip.features:
        yield f"enable_aclnn has no effect: {options.chip.name} has no single-op library."
    yield from _iter_override_warnings(options, history)


def _iter_switch_warnings(options: Options) -> Iterator[str]:
    switches = options.file_switches | options.switches
    if unknown_names := [name for name in switches if name not in RULES and name not in SWITCH_SECTIONS]:
        hint = _format_suggestion(difflib.get_close_matches(unknown_names[0], RULES, 1, 0.85))
        yield f"Switching {format_list(unknown_names, 4)} has no effect: stagescope has no such rule.{hint}"
    still_enabled = [
        name
        for name, is_on in options.file_switches.items()
        if not is_on
        and name in RULES
        and name not in options.switches
        and not RULES[name].get_disabling_option(options)
    ]
    if still_enabled:
        yield f"The fusion switch file cannot switch off {format_list(still_enabled)}; optimization_switch can."


def _iter_kernel_name_warnings(options: Options, history: History) -> Iterator[str]:
    if not any(options.labels.values()) and not options.op_no_reuse_mem:
        return
    kernels = [
        node
        for stage in history
        if stage.name == "stream_assignment"
        for node in stage.graph.iter_all_nodes()
        if is_kernel(node)
    ]
    if not kernels:
        return
    for flag, patterns in options.labels.items():
        unmatched = [
            text for text in patterns if not any(compile_name_pattern(text).fullmatch(node.name) for node in kernels)
        ]
        if unmatched:
            yield f"In {flag}, {format_list(unmatched, 4)} has no effect: no kernel has such a name."
    if options.op_no_reuse_mem:
        names_and_types = {name for node in kernels for name in (node.name, node.op, get_ge_type(node))}
        if unmatched := [name for name in options.op_no_reuse_mem if name not in names_and_types]:
            yield f"In op_no_reuse_mem, {format_list(unmatched, 4)} has no effect: no kernel has that name or type."


def _iter_mixlist_warnings(options: Options) -> Iterator[str]:
    op_types = {name for op in OPS.values() for name in op.ge_names}
    if unknown_types := [name for _, name in options.mixlist if name not in op_types]:
        case_variants = [name for name in op_types if name.lower() == unknown_types[0].lower()]
        hint = _format_suggestion(case_variants or difflib.get_close_matches(unknown_types[0], op_types, 1))
        names = format_list(unknown_types, 4)
        yield f"Listing {names} in modify_mixlist has no effect: stagescope has no such op type.{hint}"


def _iter_override_warnings(options: Options, history: History) -> Iterator[str]:
    judge_stage = next((stage for stage in history if stage.name == "implementation_judge"), None)
    kept_types = [name for name in options.keep_dtype if name.startswith(OP_TYPE_PREFIX)]
    selectors = {name: name for name in (*options.custom_dtypes, *options.pinned_formats, *kept_types)}
    if not judge_stage or not selectors:
        return
    kernels = [node for node in judge_stage.graph.iter_all_nodes() if node.engine == AI_CORE]
    matched = {get_node_override(node, selectors) for node in kernels} | {
        OP_TYPE_PREFIX + get_ge_type(node) for node in kernels
    }
    if unmatched := [name for name in selectors if name not in matched]:
        yield f"Setting {format_list(unmatched, 4)} has no effect: after graph fusion, the AI Core runs no such node."
