"""Node color schemes. Colors are names here; the theme defines their values."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from engine.analysis.performance.figure_shapes import format_shapes, get_figure_shapes
from engine.compiler.lowering import host_ops
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.emulator.timing.trace import format_duration
from engine.ir.graph import CALL, CASE, CONST, DATA, FUSED, NET_OUTPUT, WHILE, Node, NodeId
from engine.ir.tensor import (
    FILTER_FORMATS,
    FRACTAL_NZ,
    NC1HWC0,
    NCDHW,
    NCHW,
    ND,
    NDC1HWC0,
    TensorDesc,
    get_dtype_name,
)
from engine.ops.control import CONTROL_FLOW
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.registry import GE_PREFIX, OPS, UNSUPPORTED, get_op_kind
from engine.target.chip import AI_CORE, AI_CPU, DSA, ENGINE_LABELS, HCCL, HOST, RUNTIME
from engine.target.fitted_cost import classify_op_type
from workbench.jobs.view_state import DiffMode
from workbench.presenters.graph.sides import GraphSide
from workbench.presenters.graph.view_context import GraphViewContext

_NEUTRAL_COLOR = "grey"


class NodeStyle(NamedTuple):
    """The color of one node. `badge` repeats the color's meaning as text."""

    color: str = _NEUTRAL_COLOR
    legend: str = ""
    badge: str = ""
    value: float | None = None  # the quantity that a heat map shows
    value_key: Hashable = None  # nodes with equal keys, such as the ops of one kernel, count `value` once


class ColorScheme(NamedTuple):
    get_style: Callable[[Node], NodeStyle]
    format_total: Callable[[Sequence[float]], str] | None = None  # formats the badge of a closed layer
    note: str = ""


_OTHER_STYLE = NodeStyle(_NEUTRAL_COLOR, "Other")
_OP_KIND_STYLES = {
    "cube": NodeStyle("blue", "Matrix"),
    "pool": NodeStyle("cyan", "Pooling"),
    "norm": NodeStyle("violet", "Normalisation"),
    "reduce": NodeStyle("pink", "Reduction"),
    "elementwise": NodeStyle("teal", "Elementwise"),
    "move": NodeStyle("indigo", "Data movement"),
    "view": NodeStyle("indigo", "Data movement"),
    "other": _OTHER_STYLE,
    None: _OTHER_STYLE,
}
_HOST_LAUNCH_OPS = (*host_ops.AI_CORE_LAUNCHES, host_ops.LAUNCH_AI_CPU, host_ops.STATIC_PART)
_HOST_SHAPE_OPS = (host_ops.INFER_SHAPE, host_ops.TILING, host_ops.SIZE, host_ops.RESULT_SHAPE, host_ops.HOST_COMPUTE)
_HOST_ALLOCATION_OPS = (host_ops.ALLOC, host_ops.ALLOC_OUTPUT, host_ops.FREE)
_HOST_TRANSFER_OPS = (
    host_ops.TO_DEVICE,
    host_ops.COPY_H2D,
    host_ops.COPY_FLOW,
    host_ops.COPY_D2H,
    host_ops.COPY_RESULT,
    host_ops.TO_OUTPUT,
    host_ops.SYNC,
)
_HOST_OP_STYLES = {
    **dict.fromkeys(_HOST_LAUNCH_OPS, NodeStyle("blue", "Launch")),
    **dict.fromkeys(_HOST_SHAPE_OPS, NodeStyle("violet", "Shapes and tiling")),
    **dict.fromkeys(_HOST_ALLOCATION_OPS, NodeStyle("teal", "Allocation")),
    **dict.fromkeys(_HOST_TRANSFER_OPS, NodeStyle("orange", "Copy or wait")),
}
# The other classes of `classify_op_type` are already op kinds.
_OP_KINDS_BY_COST_CLASS = {"attention": "cube", "conv": "cube", "matmul": "cube", "irregular": "move"}
_GE_NON_COMPUTE_PATTERN = r":(PlaceHolder|End|Send|Recv|NoOp|Variable|Stream|Label|Atomic|FrameworkOp|FunctionOp)"
_STRUCTURAL_OPS = {DATA, CONST, NET_OUTPUT, FUSED, CASE, WHILE, CALL, *CONTROL_FLOW}

_STREAM_COLORS = ("blue", "orange", "violet", "teal", "pink", "cyan", "indigo")
_ENGINE_COLORS = {AI_CORE: "blue", AI_CPU: "orange", HOST: "violet", RUNTIME: "pink", HCCL: "pink", DSA: "teal"}
_FORMAT_COLORS = {
    ND: _NEUTRAL_COLOR,
    NCHW: "teal",
    NCDHW: "teal",
    NC1HWC0: "blue",
    NDC1HWC0: "indigo",
    FRACTAL_NZ: "violet",
    **dict.fromkeys(FILTER_FORMATS, "pink"),
}
_DTYPE_COLORS = {
    "float32": "blue",
    "float16": "orange",
    "bfloat16": "pink",
    "int64": "violet",
    "int32": "indigo",
    "bool": "teal",
    "int8": "cyan",
    "uint8": "cyan",
}
_DEFAULT_SCHEMES_BY_STAGE = {
    "implementation_judge": "engine",
    "dtype_judge": "dtype",
    "format_judge": "format",
    "heavy_format_propagation": "format",
    "trans_node_insertion": "format",
    "trans_node_merging": "format",
    "stream_assignment": "stream",
    "memory_assignment": "memory",
    "cache_planning": "time",
    "task_generation": "time",
}
_ERROR_THRESHOLDS = (1e-4, 1e-3, 1e-2, 1e-1)
_NO_RUN_SCHEME = ColorScheme(lambda _: NodeStyle(), note="run the model to see it")


def select_scheme_name(context: GraphViewContext) -> str:
    """Return the requested scheme's name. The default is `time` with a profile, and else depends on the stage."""
    if context.state.color_scheme in _SCHEME_BUILDERS:
        return context.state.color_scheme
    if context.state.profile and context.measured_times_us:
        return "time"
    return _DEFAULT_SCHEMES_BY_STAGE.get(context.full_comparison.after.name, "class")


def build_color_schemes(context: GraphViewContext, scheme_name: str) -> tuple[ColorScheme, ColorScheme]:
    """Return the schemes for the before side and the after side, each with the data of that side's job."""
    build_scheme = _SCHEME_BUILDERS[scheme_name]
    visible_sides = [context.after_side]
    if context.state.mode is DiffMode.SIDE_BY_SIDE:
        visible_sides.insert(0, context.before_side)
    after_scheme = build_scheme(context.after_side, visible_sides)
    if not context.other_job or context.state.mode is DiffMode.RESULT:
        return after_scheme, after_scheme
    return build_scheme(context.before_side, visible_sides), after_scheme


def get_unsupported_style(node: Node) -> NodeStyle | None:
    """Return the style that marks `node` as unsupported, or None if it is supported.

    At import only unknown op types are detected. Graph preparation also marks unsupported variants of known ones.
    """
    is_known = (
        node.op in OPS
        or node.op in _STRUCTURAL_OPS
        or "compute_node_index" in node.attrs
        or node.op.startswith(GE_PREFIX)
    )
    if is_known and UNSUPPORTED not in node.attrs:
        return None
    return NodeStyle("removed", "Not supported", "not supported")


def get_op_class_style(node: Node) -> NodeStyle:
    """Return the style of `node` in the `class` scheme, which colors by kind of op."""
    if node.op.removeprefix(GE_PREFIX) in (CAST, TRANS_DATA):
        return NodeStyle("orange", "Conversion")
    if node.engine == HCCL:
        return NodeStyle("pink", "Communication")
    if node.bodies:
        return NodeStyle("pink", "Runs a subgraph")
    if node.op.startswith(GE_PREFIX):
        if re.search(_GE_NON_COMPUTE_PATTERN, node.op):
            return _OTHER_STYLE
        cost_class = classify_op_type(node.op)
        return _OP_KIND_STYLES[_OP_KINDS_BY_COST_CLASS.get(cost_class, cost_class)]
    if "phase" in node.attrs:
        return _HOST_OP_STYLES.get(node.op, _OTHER_STYLE)
    if node.op in (DATA, NET_OUTPUT):
        return NodeStyle(_NEUTRAL_COLOR, "Input or output")
    return _OP_KIND_STYLES[get_op_kind(node)]


def _get_engine_style(node: Node) -> NodeStyle:
    label = ENGINE_LABELS.get(node.engine, "")
    return NodeStyle(_ENGINE_COLORS.get(node.engine, _NEUTRAL_COLOR), label or "not assigned yet", label)


def _build_output_scheme(get_label: Callable[[TensorDesc], str], colors: Mapping[str, str]) -> ColorScheme:
    """Return a scheme that colors each node by `get_label` of its first output."""

    def get_style(node: Node) -> NodeStyle:
        label = get_label(node.outputs[0]) if node.outputs else ""
        return NodeStyle(colors.get(label, _NEUTRAL_COLOR), label, label)

    return ColorScheme(get_style)


def _build_stream_scheme(side: GraphSide, _: Sequence[GraphSide]) -> ColorScheme:
    stream_ids = side.job.wait_until_compiled().plan.all_streams

    def get_style(node: Node) -> NodeStyle:
        kernel = side.find_kernel(node)
        if not kernel or kernel.id not in stream_ids:
            return NodeStyle(legend="no kernel")
        stream_id = stream_ids[kernel.id]
        label = f"stream {stream_id}"
        return NodeStyle(_STREAM_COLORS[stream_id % len(_STREAM_COLORS)], label, label)

    return ColorScheme(get_style)


def _get_heat_style(
    value: float | None, thresholds: Sequence[float], format_value: Callable[[float], str], value_key: Hashable
) -> NodeStyle:
    if value is None:
        return NodeStyle()
    level = bisect.bisect_right(thresholds, value)
    legend = f"from {format_value(thresholds[level - 1])}" if level else "less"
    return NodeStyle(f"heat{level}", legend, format_value(value), value, value_key)


def _compute_heat_thresholds(max_value: float) -> list[float]:
    return [max_value / divisor for divisor in (24, 10, 4, 1.6)]


def _get_kernel_times_us(side: GraphSide) -> dict[NodeId, float]:
    """Return the measured kernel times of `side`, or else the modeled ones."""
    side.job.wait_until_compiled()
    if side.measured_times_us is not None:
        return side.measured_times_us
    times_us = defaultdict[NodeId, float](float)
    if trace := side.job.trace:
        for task, start_us, end_us in trace.slots:
            if task.kind == "kernel":
                times_us[task.node.id] += end_us - start_us
    return times_us


def _build_time_scheme(side: GraphSide, visible_sides: Sequence[GraphSide]) -> ColorScheme:
    times_us = _get_kernel_times_us(side)
    if not side.job.trace:
        return _NO_RUN_SCHEME
    visible_times_us = (time_us for visible in visible_sides for time_us in _get_kernel_times_us(visible).values())
    thresholds = _compute_heat_thresholds(max(visible_times_us, default=1))

    def get_style(node: Node) -> NodeStyle:
        if not (kernel := side.find_kernel(node)):
            return NodeStyle()
        return _get_heat_style(times_us.get(kernel.id), thresholds, format_duration, kernel.id)

    return ColorScheme(get_style, lambda values: format_duration(sum(values)), _format_time_note(side))


def _format_time_note(side: GraphSide) -> str:
    if side.measured_times_us is not None:
        return "measured, for the whole kernel"
    job = side.job
    note = "modelled, for the whole kernel"
    if job.artifact.executable and (job.artifact.plan.is_dynamic or job.artifact.options.gears):
        feeds = job.run.feeds if job.run else None
        note += f", with {format_shapes(get_figure_shapes(job.compilation, feeds))}"
    return note


def _compute_output_bytes(node: Node) -> float | None:
    """Return the total size of the outputs of `node`, or None for a constant or an unknown size."""
    if node.op == CONST or not node.outputs or not all(desc.is_known for desc in node.outputs):
        return None
    return sum(desc.storage_bytes for desc in node.outputs)


def _build_memory_scheme(_: GraphSide, visible_sides: Sequence[GraphSide]) -> ColorScheme:
    sizes_bytes = (_compute_output_bytes(node) for side in visible_sides for node in side.graph)
    thresholds = _compute_heat_thresholds(max(filter(None, sizes_bytes), default=1))
    return ColorScheme(
        lambda node: _get_heat_style(_compute_output_bytes(node), thresholds, format_bytes, node.id),
        lambda values: f"up to {format_bytes(max(values))}",
        "the output size of each node",
    )


def _build_error_scheme(side: GraphSide, _: Sequence[GraphSide]) -> ColorScheme:
    if not (run := side.job.run):
        return _NO_RUN_SCHEME

    def get_style(node: Node) -> NodeStyle:
        if not (kernel := side.find_kernel(node)):
            return NodeStyle()
        errors = [run.accuracy.by_port.get(kernel.get_port(index)) for index in range(len(kernel.outputs))]
        max_error = max((error for error in errors if error is not None), default=None)
        return _get_heat_style(max_error, _ERROR_THRESHOLDS, "{:.2g}".format, node.id)

    return ColorScheme(get_style, lambda values: f"up to {max(values):.2g}", "relative L2, against the source model")


# A builder takes the side to color and all visible sides, which share one scale so that their colors are comparable.
_SCHEME_BUILDERS: dict[str, Callable[[GraphSide, Sequence[GraphSide]], ColorScheme]] = {
    "class": lambda *_: ColorScheme(get_op_class_style),
    "engine": lambda *_: ColorScheme(_get_engine_style),
    "format": lambda *_: _build_output_scheme(lambda desc: desc.storage_format, _FORMAT_COLORS),
    "dtype": lambda *_: _build_output_scheme(lambda desc: get_dtype_name(desc.dtype), _DTYPE_COLORS),
    "stream": _build_stream_scheme,
    "time": _build_time_scheme,
    "memory": _build_memory_scheme,
    "error": _build_error_scheme,
}
