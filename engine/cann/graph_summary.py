"""The summary of a graph dump or an offline model, as `inspect --json` reports it."""

from collections import Counter
from typing import Any

from engine.cann.replan import PlanAnalysis
from engine.compiler.report import serialize_hazards
from engine.io.cann.graphs import ORIGINAL_OP_NAMES
from engine.io.cann.records import GeModel, GeOp
from engine.ir.diff import format_attribute_value

# The model attributes that are top-level keys of the summary.
_TOP_LEVEL_ATTRS = (
    "memory_size",
    "zero_copy_memory_size",
    "weight_size",
    "stream_num",
    "event_num",
    "soc_version",
    "atc_version",
    "atc_cmdline",
)
_MAX_ATTR_LENGTH = 2000


def _is_fused(op: GeOp) -> bool:
    original_names = op.attrs.get(ORIGINAL_OP_NAMES)
    return isinstance(original_names, tuple) and len(original_names) > 1


def count_graph_elements(models: list[GeModel]) -> dict[str, Any]:
    ops = [op for model in models for op in model.ops]
    edges = [edge for op in ops for edge in op.inputs if edge]
    control_edge_count = sum(edge.endswith(":-1") for edge in edges)
    return {
        "graphs": sum(len(model.graphs) for model in models),
        "nodes": len(ops),
        "edges": len(edges),
        "data_edges": len(edges) - control_edge_count,
        "control_edges": control_edge_count,
        "streams": sorted({op.stream for op in ops}),
        "has_offsets": any(any(op.output_offsets) for op in ops),
        "fused_nodes": sum(map(_is_fused, ops)),
    }


def summarize_model(model: GeModel, analysis: PlanAnalysis) -> dict[str, Any]:
    attrs = {key: value for key, value in model.attrs.items() if not key.endswith(("_enum", "_string_value"))}
    summary = count_graph_elements([model])
    for key in _TOP_LEVEL_ATTRS:
        if key in attrs:
            value = attrs.pop(key)
            summary[key] = value if isinstance(value, int | str) else format_attribute_value(value)
    recorded = analysis.recorded
    if recorded.blocks and recorded.plan.kernels:
        summary["memory"] = analysis.compute_memory_sizes()
    summary["hazards"] = None if recorded.unchecked_reason else serialize_hazards(recorded.plan.hazards)
    summary["op_types"] = dict(Counter(op.type for op in model.ops).most_common())
    summary["attributes"] = {
        key: format_attribute_value(value)[:_MAX_ATTR_LENGTH] for key, value in sorted(attrs.items())
    }
    return summary
