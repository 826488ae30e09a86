"""What-if experiments: the metrics that compare two compilations, and the ATC command that reproduces one."""

import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from engine.analysis.verdict import Run
from engine.compiler.compilation import Compilation
from engine.compiler.passes.precision.modes import get_node_override
from engine.compiler.passes.prepare.aipp import AIPP_PARAMETERS_INPUT
from engine.compiler.rule_registry import RULES
from engine.compiler.schedule.dataflow import is_kernel
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.emulator.timing.trace import format_duration
from engine.ir.tensor import get_dtype_name
from engine.ops.aipp import AIPP
from engine.ops.registry import format_ge_types
from engine.options.atc_command import format_atc_command
from engine.options.flags import FLAGS, is_chip_file
from engine.options.shapes import format_input_shapes
from engine.target.chip import AI_CORE, AI_CPU

SCRIPT = "atc.sh"
_FILE_NAMES = {
    "fusion_switch_file": "fusion_switch.cfg", "keep_dtype": "keep_dtype.cfg", "modify_mixlist": "mixlist.json",
    "customize_dtypes": "customize_dtypes.cfg", "soc_version": "chip.toml", "tuning_bank": "tuning_bank.json",
    "calibration": "calibration.json", "stream_label_file": "stream_labels.cfg", "insert_op_conf": "aipp.cfg",
}  # fmt: skip


class Metric(NamedTuple):
    key: str
    label: str
    value: float | None  # None until the model has been run

    @property
    def text(self) -> str:
        if self.value is None:
            return "needs a run"
        if self.key.endswith("_us"):
            return format_duration(self.value)
        if self.key.endswith("_size"):
            return format_bytes(int(self.value))
        return f"{self.value:.2g}" if self.key.endswith("_error") else f"{self.value:,}"


def count_kernel_types(compilation: Compilation) -> Counter[str]:
    counts = Counter[str]()
    for graph in compilation.graph.iter_graphs():
        for node in graph:
            if is_kernel(node) and not node.bodies:
                suffix = " (AI CPU)" if node.engine == AI_CPU else ""
                counts[format_ge_types(node) + suffix] += 1
    return counts


def compute_metrics(compilation: Compilation, run: Run | None = None) -> list[Metric]:
    summary = compilation.summary()
    trace = run.trace if run else compilation.trace
    members = Counter(
        member.op for graph in compilation.graph.iter_graphs() for node in graph for member in node.members
    )
    return [
        Metric("modelled_us", "Modelled time", trace.end_us if trace else None),
        Metric("relative_error", "Relative error", run.report()["relative_error"] if run else None),
        Metric("kernel_num", "Kernels", summary["kernel_num"]),
        Metric("trans_data_num", "TransData", members["TransData"]),
        Metric("cast_num", "Casts", members["Cast"]),
        Metric("feature_memory_size", "Feature memory", trace.feature_bytes if trace else None),
        Metric("const_memory_size", "Weights", compilation.plan.sizes["weight"]),
        Metric("stream_num", "Streams", summary["stream_num"]),
    ]


def format_change(before: Metric, after: Metric) -> str:
    if before.value is None or after.value is None:
        return ""
    if before.text == after.text:
        return "same"
    if before.key.endswith("_num") or not before.value:
        return f"{after.value - before.value:+,.3g}"
    ratio = after.value / before.value
    return f"{ratio - 1:+.1%}" if 0.1 < ratio < 10 else f"×{ratio:.2g}"


def export_atc_files(compilation: Compilation) -> dict[str, str]:
    """Return an `atc` script and its config files by file name. Comments in the script list what ATC may lack."""
    options, graph = compilation.options, compilation.history["prepare"].graph
    flags = {**options.flags, **{name: _FILE_NAMES[name] for name in options.files}}
    files = {_FILE_NAMES[name]: text for name, text in options.files.items()}
    if flags.pop("pin_dtype", None):
        flags["customize_dtypes"] = _FILE_NAMES["customize_dtypes"]
        files[flags["customize_dtypes"]] = "".join(dict.fromkeys(_format_dtype_lines(compilation)))
    if not options.gears and not options.input_ranges and graph.inputs:
        # With AIPP, input_shape is the shape of the model's input, not that of the image.
        aipp_outputs = {node.get_input(0).node: node.outputs[0] for node in graph if node.op == AIPP}
        model_inputs = (node for node in graph.inputs if not node.name.startswith(AIPP_PARAMETERS_INPUT))
        flags["input_shape"] = format_input_shapes(
            {node.name: aipp_outputs.get(node.id, node.outputs[0]).origin_shape for node in model_inputs}
        )
    unsupported = [
        f"--{name}={shlex.quote(value)}" for name, value in flags.items() if name in FLAGS and not FLAGS[name].is_atc
    ]
    unsupported += [
        f"the rule {rule_name}"
        for rule_name in options.switches
        if rule_name in RULES and (RULES[rule_name].source != "GE" or not RULES[rule_name].section)
    ]
    if is_chip_file(flags.get("soc_version", "")):
        unsupported.append("a chip file")
    source = compilation.source
    model = graph.name
    if isinstance(source, str | Path):
        model = str(Path(source).absolute() if Path(source).is_file() else source)
    comments = [f"# ATC may lack {' '.join(feature.splitlines())}\n" for feature in unsupported]
    return {SCRIPT: "".join(comments) + format_atc_command(model, flags) + "\n", **files}


def _format_dtype_lines(compilation: Compilation) -> list[str]:
    names = {name: name for name in compilation.options.custom_dtypes}
    lines = []
    for node in compilation.history["dtype_judge"].graph.iter_all_nodes():
        if node.engine == AI_CORE and (name := get_node_override(node, names)):
            inputs, outputs = (
                ",".join(get_dtype_name(desc.dtype) for desc in side if desc)
                for side in (node.input_descs, node.outputs)
            )
            lines.append(f"{name}{':' if '::' in name else '::'}InputDtype:{inputs},OutputDtype:{outputs}\n")
    return lines
