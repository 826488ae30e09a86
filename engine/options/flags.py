"""The compile flags: one `OptionSpec` for each, and their canonical form.

To add an option, add an attribute to `DeclaredOptions`. The command line and the server import this module before
they show the first graph, so it must not import numpy or another large library.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from engine.errors import OptionError, format_unknown_name
from engine.options import conflicts, syntax
from engine.options.shapes import GEAR_FLAGS, format_gears, format_input_shape, parse_shapes
from engine.options.spec import (
    FlagSource,
    OptionSpec,
    Syntax,
    declare_boolean,
    declare_choice,
    declare_file,
    declare_indexes,
    declare_integer,
    declare_text,
)
from engine.target.chip import CHIP_NAMES, DEFAULT_CHIP

FORCE_FP16 = "force_fp16"
KEEP_ORIGIN_DTYPE = "must_keep_origin_dtype"
ALLOW_FP16 = "allow_fp32_to_fp16"
ALLOW_BF16 = "allow_fp32_to_bf16"
FP32_MODES = ("force_fp32", "cube_fp16in_fp32out")
MIXED_BF16 = "allow_mix_precision_bf16"
MIXED_MODES = ("allow_mix_precision", "allow_mix_precision_fp16", MIXED_BF16)
_V2_MODES = {
    "fp16": FORCE_FP16,
    "origin": KEEP_ORIGIN_DTYPE,
    "cube_fp16in_fp32out": "cube_fp16in_fp32out",
    "mixed_float16": "allow_mix_precision_fp16",
    "mixed_bfloat16": MIXED_BF16,
}


def _parse_aipp_file(text: str, path: str) -> tuple[dict[str, Any], ...]:
    from engine.options.aipp_config import parse_aipp_config  # imports numpy

    return parse_aipp_config(text, path)


class DeclaredOptions(FlagSource):
    """One attribute for each flag, in the order of `--help`. On an instance, each evaluates to its typed value."""

    # fmt: off
    # Target
    chip_name_or_path = declare_choice(
        "the chip to compile for, or a .toml file of your own",
        DEFAULT_CHIP, *(name for name in CHIP_NAMES if name != DEFAULT_CHIP), name="soc_version", file_suffix=".toml")
    aicore_num = declare_text(
        'use only this many cores, as in "8" or, for cube and vector, "8|16"',
        syntax=Syntax(r"[1-9][0-9]{0,3}(\|[1-9][0-9]{0,3})?", 'Write it as "8" or "8|16".'))

    # Precision
    precision_mode = declare_choice(
        "the dtype in which float ops run",
        FORCE_FP16, KEEP_ORIGIN_DTYPE, ALLOW_FP16, *FP32_MODES, *MIXED_MODES, ALLOW_BF16,
        check_options=partial(conflicts.require_bfloat16_support, (MIXED_BF16, ALLOW_BF16)))
    _precision_mode_v2 = declare_choice(
        "the newer spelling of --precision_mode", *_V2_MODES, name="precision_mode_v2", alias_of="precision_mode",
        alias_values=_V2_MODES, excludes=("precision_mode",), check_flags=conflicts.reject_hifloat8)
    mixlist = declare_file(
        "JSON that moves op types between the lists of mixed precision", syntax.parse_mixlist, {},
        name="modify_mixlist", check_options=partial(conflicts.require_mixed_precision, MIXED_MODES))
    keep_dtype = declare_file(
        "nodes, or OpType::Name, that keep the model's dtype; one on each line", syntax.parse_keep_dtype, frozenset())
    customize_dtypes = declare_file(
        "lines such as node::InputDtype:float16,OutputDtype:float32", syntax.parse_custom_dtypes, {})
    is_weight_clip = declare_boolean("1 clamps weights to the range of float16 before narrowing them", "1")

    # Input shapes
    input_dimensions = OptionSpec(
        'input sizes, as in "image:1,3,224,224;ids:1~8,-1"', lambda text, _: parse_shapes(text), name="input_shape",
        format_value=format_input_shape, check_options=conflicts.require_shape_range_support)
    _input_shape_range = declare_text(
        'the older spelling of ranges, as in "ids:[1~8,-1]"', name="input_shape_range", alias_of="input_shape",
        excludes=("input_shape", *GEAR_FLAGS))
    input_format = declare_choice(
        "the input format for ATC; the ops of an ONNX graph already determine it", "NCHW", "NCDHW", "ND",
        check_flags=conflicts.reject_channels_last)
    dynamic_batch_size = declare_text('gears for a -1 in the first dimension, as in "1,2,4"', format_value=format_gears)
    dynamic_image_size = declare_text(
        'gears for a -1 in height and width, as in "224,224;448,448"', format_value=format_gears,
        check_flags=partial(conflicts.require_input_format, "NCHW"))
    dynamic_dims = declare_text(
        'gears with one value for each -1, as in "1,32;4,128"', format_value=format_gears,
        check_flags=partial(conflicts.require_input_format, "ND"))
    shape_generalized_build_mode = declare_choice(
        "shape_generalized keeps the model's variable sizes dynamic", "shape_precise", "shape_generalized")
    static_model_ops_lower_limit = declare_integer(
        "static parts with fewer kernels run dynamically (default: 4; -1 for all)", 4,
        Syntax(r"-1|[0-9]{1,9}", "Give a whole number from -1 up."))

    # Inputs and outputs
    aipp = declare_file(
        "AIPP: how the device converts the bytes of an image to an input", _parse_aipp_file, (), name="insert_op_conf")
    tiling_schedule_optimize = declare_boolean("1 sinks tiling that needs a value on the device to the AI CPU", "0")
    variables = OptionSpec(
        'inputs that stay on the device, each with the output that updates it, as in "h=h_next;table"',
        syntax.parse_variables, key_separator="=", is_atc=False)
    input_fusion_size = declare_integer(
        "host inputs of up to this many bytes share one copy (default: 131072)", 131072,
        Syntax(r"[0-9]{1,8}", "Give a number of bytes, or 0 for none."), is_atc=False)
    host_input_indexes = declare_indexes('small inputs that are passed in the arguments, as in "1,2"', is_atc=False)
    input_fp16_nodes = OptionSpec(
        'inputs that arrive as float16, as in "a;b"', lambda text, _: syntax.split_items(text))
    is_input_adjust_hw_layout = OptionSpec(
        'for each of those, whether it arrives in NC1HWC0, as in "true,false"', syntax.parse_booleans)
    out_nodes = OptionSpec('other outputs: "node:0;other:1", or tensor names', syntax.parse_unique_items)
    output_type = declare_text('the dtype of all outputs, as in FP16, or of some, as in "node:0:FP16"')
    blocked_outputs = OptionSpec(
        'for each output, whether it is returned as float16 NC1HWC0, as in "true,false"', syntax.parse_booleans,
        name="is_output_adjust_hw_layout")

    # Optimization
    file_switches = declare_file(
        "rules to switch off or on, as JSON or as Name:off lines", syntax.parse_switch_file, {},
        name="fusion_switch_file")
    switches = OptionSpec(
        'the same, with higher precedence: "RuleA:off;RuleB:on"', syntax.parse_switches, name="optimization_switch",
        is_additive=True)
    oo_level = declare_choice("O1 keeps only the essential fusions", "O3", "O1")
    oo_constant_folding = declare_boolean("false folds only the values that determine a shape", "true")
    topo_sorting_mode = declare_text(
        "the order of nodes: 0 BFS, 1 DFS, 2 reverse DFS, 3 stable (default: the file's)",
        syntax=Syntax(r"[0-3]", "Use 0, 1, 2 or 3."))
    buffer_optimize = declare_choice(
        "whether tensors are allocated in L2", "l2_optimize", "l1_optimize", "off_optimize")
    enable_compress_weight = declare_boolean("true compresses int8 weights", "false")
    sparsity = declare_boolean("1 packs int8 filters that have two zeros in every four", "0")
    atomic_clean_policy = declare_boolean("0 clears all accumulated outputs at once; 1 before each op", "0")
    virtual_type = declare_boolean("1 is a virtualised device, which cannot mix cores", "0")
    enable_single_stream = declare_boolean("true puts every task on one stream", "false")
    multi_stream_parallel_mode = declare_text(
        'distribute the kernels over streams, as in "LoadBalance:4", MainStream:4 or cv',
        syntax=Syntax(
            r"(?i)cv|((Weighted)?LoadBalance|MainStream) *: *([1-9]|[1-5][0-9]|6[0-4])",
            "Use cv, LoadBalance:N or MainStream:N, with N from 1 to 64."),
        check_flags=conflicts.reject_single_stream)
    external_weight = declare_choice("1 stores each weight in a separate file, and 2 all in one", "0", "1", "2")
    disable_reuse_memory = declare_boolean("1 gives every tensor its own memory", "0")
    extra_rules = declare_boolean(
        "true adds the fusions that GE lacks: RMSNorm, GELU, Swish, attention", "false", is_atc=False)
    pin_dtype = OptionSpec(
        'run nodes in a dtype, as in "conv1:float32;relu:float16"', syntax.parse_pinned_dtypes, is_additive=True,
        is_atc=False)
    pinned_formats = OptionSpec(
        'run nodes in a format, as in "add:ND;relu:NC1HWC0"', syntax.parse_pinned_formats, name="pin_format",
        is_additive=True, is_atc=False)
    enable_aclnn = declare_boolean(
        "true runs ops with dynamic shapes through the single-op library", "false", is_atc=False)
    superkernel_plus = declare_boolean("true launches consecutive one-core kernels together", "false", is_atc=False)
    weight_prefetch = OptionSpec(
        'nodes that preload weights, as in "relu1=conv5,conv6;relu9=all"', syntax.parse_weight_prefetch,
        key_separator="=", is_atc=False)

    # Tuning
    build_mode = declare_choice(
        "tuning searches tilings and fusion scopes; baseline ignores the bank", "normal", "tuning", "baseline",
        is_atc=False)
    build_step = declare_choice(
        "what to tune: scopes before the UB match, or tilings after the builder",
        "all", "before_ub_match", "after_builder", "after_builder_sub",
        check_options=conflicts.require_tuning_mode, is_atc=False)
    tuning_bank = declare_file(
        "JSON in which tuning keeps its results, for later builds", lambda _, path: path, "", is_atc=False)
    calibration = declare_file(
        "kernel times fitted to your own profile, by stagescope calibrate", lambda _, path: path, "", is_atc=False)
    precompiled = OptionSpec(
        'nodes to replace with saved compilations, as in "backbone=b.stagescope"',
        partial(syntax.parse_assignments, example="backbone=backbone.stagescope"), key_separator="=", is_atc=False)

    # Streams
    user_stream_label = OptionSpec(
        'a stream for each label, as in "/left/*=a;conv9=b"', syntax.parse_labels, key_separator="=", is_additive=True,
        check_flags=conflicts.reject_single_stream, is_atc=False)
    stream_label_file = declare_file(
        "the same, with a node=label on each line", syntax.parse_label_file, {},
        check_flags=conflicts.reject_single_stream, is_atc=False)
    stream_label = OptionSpec(
        'the same for GE\'s own labels, which the user\'s overwrite: "conv9=b"', syntax.parse_labels,
        key_separator="=", check_flags=conflicts.reject_single_stream, is_atc=False)
    enable_inner_parallel = declare_boolean("true keeps both labels, as user_inner", "false", is_atc=False)
    parallel_group = OptionSpec(
        'a stream for each group within a stream, as in "/left/*=a"', syntax.parse_labels, key_separator="=",
        is_atc=False)
    stream_max_parallel_num = OptionSpec(
        'streams for each engine, as in "AIcoreEngine:2,DNN_VM_AICPU:2"', syntax.parse_list,
        syntax=Syntax(
            r"((AIcoreEngine|VectorEngine|DNN_VM_AICPU) *: *([1-9]|1[0-3])( *, *|$))+",
            "Give from 1 to 13 streams to AIcoreEngine, VectorEngine or DNN_VM_AICPU, as in AIcoreEngine:2."),
        is_atc=False)
    event = declare_choice("the primitive that synchronizes streams", "event", "notify", is_atc=False)

    # Memory
    memory_optimization_policy = declare_choice(
        "MemoryPriority uses fewer streams, and tries more plans", "none", "MemoryPriority", is_atc=False)
    enable_inplace = declare_boolean("true lets elementwise kernels overwrite their input", "false", is_atc=False)
    op_no_reuse_mem = OptionSpec(
        'nodes or op types whose results share no memory, as in "conv1,Softmax"', syntax.parse_list, is_atc=False)
    input_reuse_mem_indexes = declare_indexes('inputs that may be overwritten once read, as in "0,1"', is_atc=False)
    output_reuse_mem_indexes = declare_indexes('outputs that may be scratch until written, as in "0"', is_atc=False)
    feature_base_refreshable = declare_boolean(
        "1 declares that feature memory may move between runs", "0", is_atc=False)
    drop_events = declare_indexes('inject a fault: omit these events, as in "0,3"', is_atc=False)
    moved_blocks = OptionSpec(
        'inject a fault: put results at other offsets, as in "conv1=4096"', syntax.parse_offsets, name="move_blocks",
        key_separator="=", is_atc=False)
    memory_planner = declare_choice(
        "ge follows GE's reuse rules; tight searches for a smaller plan", "ge", "tight", is_atc=False)
    enable_copy_flow_launch_fuse = declare_boolean(
        "true passes small host tensors in the arguments of a launch", "true", is_atc=False)
    # fmt: on


FLAGS: dict[str, OptionSpec[Any]] = {
    spec.name: spec for spec in vars(DeclaredOptions).values() if isinstance(spec, OptionSpec)
}

IGNORED = "ignored"  # the key, among canonical flags, that lists the passed flags that have no effect
_NO_EFFECT_NAMES_BY_REASON = {
    "stagescope writes no logs, reports or caches of that kind": (
        "log op_debug_level op_debug_config debug_dir op_compiler_cache_mode op_compiler_cache_dir check_report "
        "display_model_info dump_mode save_original_model status_check enable_attr_compression json om"
    ),
    "the emulator has one kernel for each op, and it is deterministic": (
        "op_select_implmode optypelist_for_implmode op_precision_mode deterministic allow_hf32 core_type "
        "jit_compile enable_small_channel quant_dumpable ac_parallel_enable"
    ),
    "it concerns another framework or host": (
        "weight op_name_map enable_scope_fusion_passes host_env_os host_env_cpu enable_graph_parallel"
    ),
    "only `stagescope compile` writes files": "output export_compile_stat",
    "stagescope tunes with --build_mode and --tuning_bank": "auto_tune_mode mdl_bank_path op_bank_path",
    "stagescope does not model it": "compress_weight_conf compression_optimize_conf oo_dead_code_elimination",
}
NO_EFFECT_REASONS = {name: reason for reason, names in _NO_EFFECT_NAMES_BY_REASON.items() for name in names.split()}
_ALIASES = {name: spec.alias_of for name, spec in FLAGS.items() if spec.alias_of}
_ADDITIVE_FLAGS = {name for name, spec in FLAGS.items() if spec.is_additive}


def is_chip_file(soc_version: str) -> bool:
    return DeclaredOptions.chip_name_or_path.is_path(soc_version)


def get_file_flags(flags: Mapping[str, str]) -> dict[str, str]:
    """Return those canonical `flags` whose value is a path."""
    return {name: text for name, text in flags.items() if name in FLAGS and FLAGS[name].is_path(text)}


def canonicalize_flags(raw_flags: Mapping[str, object]) -> dict[str, str]:
    """Return the canonical text of each flag that differs from its default. None and "" select the default."""
    for name in raw_flags:
        if name not in FLAGS and name not in NO_EFFECT_REASONS and name not in (IGNORED, "framework"):
            raise OptionError(format_unknown_name("option", name, FLAGS))
    values = {name: value for name, value in raw_flags.items() if value is not None and value != ""}
    _check_conflicts({name: str(value).strip() for name, value in values.items()})
    for alias, target in _ALIASES.items():
        if alias in values:
            spec, value = FLAGS[alias], values.pop(alias)
            values[target] = spec.alias_values[spec.match_choice(value)] if spec.alias_values else value
    texts = {name: FLAGS[name].canonicalize(value) for name, value in values.items() if name in FLAGS}
    flags = {name: text for name, text in texts.items() if text != FLAGS[name].default}
    ignored_names = {*str(values.get(IGNORED, "")).split(","), *values} & NO_EFFECT_REASONS.keys()
    if ignored_names:
        flags[IGNORED] = ",".join(sorted(ignored_names))
    return flags


def apply_flag_changes(flags: Mapping[str, str], changes: Mapping[str, object]) -> dict[str, str]:
    """Apply `changes` to canonical `flags`. "" restores a default, and an additive flag is appended to."""
    updates = canonicalize_flags(changes)
    changed_names = {_ALIASES.get(name, name) for name in changes}
    for name in updates.keys() & flags.keys() & _ADDITIVE_FLAGS:
        updates[name] = f"{flags[name]};{updates[name]}"
    return canonicalize_flags({name: text for name, text in flags.items() if name not in changed_names} | updates)


def merge_flag_changes(changes: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Merge `(name, text)` pairs. The texts of an additive flag are joined; for other flags the last one is used."""
    merged: dict[str, str] = {}
    for name, text in changes:
        merged[name] = f"{merged[name]};{text}" if name in merged and name in _ADDITIVE_FLAGS else text
    return merged


def _check_conflicts(texts: Mapping[str, str]) -> None:
    if texts.get("framework", "5") != "5":
        raise OptionError(f"framework is {texts['framework']}, but stagescope reads only ONNX models, which are 5.")
    for name, spec in FLAGS.items():
        if name not in texts:
            continue
        for excluded_name in spec.excludes:
            if excluded_name in texts:
                raise OptionError(f"Give {excluded_name} or {name}, not both.")
        if spec.check_flags:
            spec.check_flags(name, texts)
