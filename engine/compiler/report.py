"""A compile result as JSON. The keys are a public interface, so each is a literal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from engine.compiler.option_diagnostics import iter_option_warnings
from engine.compiler.pass_manager import PREPARE_INDEX, CompileResult
from engine.compiler.passes.prepare.failing_bodies import DEFERRED_ERROR
from engine.compiler.passes.prepare.input_shapes import ASSUMED_SHAPE_RULE
from engine.compiler.pipeline import FINAL_STAGE_INDEX, PIPELINE
from engine.compiler.schedule.plan import Hazard, Operand, Plan, Task
from engine.compiler.schedule.summary import CompiledGraphSummary, LogicalStreamInfo
from engine.emulator.input_validation import get_gear_shapes
from engine.emulator.timing.trace import Trace
from engine.errors import format_list
from engine.io.cann.fusion_result import count_rule_events
from engine.ir.graph import Graph
from engine.ir.tensor import Shape
from engine.ops.registry import get_ge_type
from engine.options.compile_options import Options


def list_assumptions(result: CompileResult, options: Options, missing_weight_files: Sequence[str]) -> list[str]:
    """Return what the compiler assumed, and which options had no effect."""
    notes: list[str] = []
    if len(result.stages) > PREPARE_INDEX:
        events = result.stages[PREPARE_INDEX].events
        notes += [event.reason for event in events if event.rule in (ASSUMED_SHAPE_RULE, DEFERRED_ERROR)]
    notes += iter_option_warnings(options, result.history)
    if missing_weight_files:
        file_names = format_list(missing_weight_files, 3)
        notes.append(f"The weights in {file_names} are missing, so the model compiles but cannot run.")
    return notes


def build_summary(summary: CompiledGraphSummary, plan: Plan, trace: Trace | None) -> dict[str, Any]:
    """Return the fields of GE's CompiledGraphSummary, followed by stagescope's own."""
    notify_count = 2 * len(plan.attached_streams)
    if plan.signal == "notify":
        notify_count += plan.sync_count
    return {
        "is_static": summary.is_static,
        "const_memory_size": summary.const_memory_size,
        "feature_memory_size": summary.feature_memory_size,
        "refreshable_feature_memory_size": summary.refreshable_feature_memory_size,
        "fixed_feature_memory_size": summary.fixed_feature_memory_size,
        "all_feature_memory_type_size": summary.all_feature_memory_type_size,
        "feature_memory_base_refreshable": summary.feature_memory_base_refreshable,
        "stream_num": summary.stream_num,
        "event_num": summary.event_num,
        "output_shapes": summary.output_shapes,
        "output_dtypes": summary.output_dtypes,
        "io_indexes_with_same_addr": summary.io_indexes_with_same_addr,
        "external_weight_paths": summary.external_weight_paths,
        "stream_allocation_summary": {
            graph_name: [_serialize_stream(stream) for stream in streams]
            for graph_name, streams in summary.stream_allocation_summary.items()
        },
        "feature_memory_lower_bound": None if plan.is_dynamic else plan.lower_bound_bytes,
        "io_memory_size": None if plan.is_dynamic else plan.sizes["io"],
        "variable_memory_size": plan.sizes["weight"] - plan.const_bytes,
        "label_num": sum(task.kind == "label_set" for task in plan.tasks),
        "kernel_num": plan.kernel_count,
        "launch_num": sum(task.kind == "kernel" and task.is_launched for task in plan.tasks),
        "notify_num": notify_count,
        "modelled_us": trace.end_us if trace else None,
    }


def build_report(
    model_name: str, result: CompileResult, options: Options, assumptions: list[str], summary: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the object of `compile --json`.

    `summary` is None if the compilation stopped early. The report then ends with its stages and unsupported ops.
    """
    report = {
        "model": model_name,
        "soc_version": options.soc_version,
        "precision_mode": options.precision_mode,
        "assumptions": assumptions,
        "stages": [
            {"name": stage.name, "ge_name": step.ge_name, "nodes": stage.node_count, "changes": stage.change_count}
            for stage, step in zip(result.stages, PIPELINE, strict=False)
        ],
        "unsupported": [
            {"op": op, "nodes": [node.name for node in nodes], "next_step": next_step}
            for op, nodes, next_step in result.unsupported_ops
        ],
    }
    if summary is None:
        return report
    graph = result.stages[FINAL_STAGE_INDEX].graph
    return {
        **report,
        "op_types": _count_op_types(graph),
        "rules": [
            {"name": name, "matched": counts.matched, "applied": counts.applied, "refused": counts.refused}
            for name, counts in count_rule_events(result.history).items()
        ],
        "input_shapes": {name: list(shape) for name, shape in get_planned_shapes(graph).items()},
        "gears": [dict(gear.shapes) for gear in options.gears],
        "execute_graph": _count_op_types(result.stages[-1].graph) if result.plan.is_dynamic else {},
        "hazards": serialize_hazards(result.plan.hazards),
        "summary": summary,
        "tasks": [_serialize_task(task) for task in result.plan.tasks],
    }


def get_planned_shapes(graph: Graph) -> dict[str, Shape]:
    """Return the input shapes that the modelled time assumes: with gears, the last gear's. A dynamic size is -1."""
    if gears := get_gear_shapes(graph):
        return gears[-1]
    return {node.name: node.outputs[0].origin_shape for node in graph.inputs}


def serialize_hazards(hazards: Iterable[Hazard]) -> list[dict[str, Any]]:
    return [{"kind": hazard.kind, "text": hazard.text, "tasks": hazard.tasks} for hazard in hazards]


def _serialize_stream(stream: LogicalStreamInfo) -> dict[str, Any]:
    return {
        "logical_stream_id": stream.logical_stream_id,
        "usr_stream_label": stream.usr_stream_label,
        "is_assigned_by_stream_pass": stream.is_assigned_by_stream_pass,
        "attached_stream_ids": stream.attached_stream_ids,
        "physical_stream_num": stream.physical_stream_num,
        "hccl_followed_stream_num": stream.hccl_followed_stream_num,
        "all_nodes": stream.all_nodes,
    }


def _count_op_types(root: Graph) -> dict[str, int]:
    members = (member for graph in root.iter_graphs() for node in graph for member in node.members)
    return dict(Counter(map(get_ge_type, members)).most_common())


def _list_feature_ranges(operands: Iterable[Operand | None]) -> list[list[int]]:
    feature_operands = (operand for operand in operands if operand and operand.space == "feature")
    return [list(byte_range) for operand in feature_operands for byte_range in operand.get_byte_ranges()]


def _serialize_task(task: Task) -> dict[str, Any]:
    entry: dict[str, Any] = {"stream": task.stream, "kind": task.kind, "node": task.node.name}
    if task.event is not None:
        entry[task.signal[0]] = task.event  # the key is "event" or "notify"
    if task.targets:
        entry["streams" if task.kind == "stream_active" else "labels"] = list(task.targets)
    entry["reads"] = _list_feature_ranges(task.reads)
    entry["writes"] = _list_feature_ranges((*task.writes, task.workspace))
    return entry
