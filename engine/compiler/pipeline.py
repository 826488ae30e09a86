"""The stages of a compilation, in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from engine.compiler.lowering.copy_flow import fuse_copies_into_launches
from engine.compiler.lowering.execute_graph import lower_to_execute_graph
from engine.compiler.lowering.passes import hoist_constant_nodes, use_output_buffers
from engine.compiler.passes.fusion.quantization import fold_remaining_weights, mark_quantized_weights
from engine.compiler.passes.fusion.second_round import switch_trans_data_and_cast
from engine.compiler.passes.kernel_build.kernels import (
    assign_extra_vector_cores,
    copy_aliased_outputs,
    copy_continuous_operands,
    tile_kernels,
)
from engine.compiler.passes.kernel_build.no_task import NO_TASK_RULES
from engine.compiler.passes.kernel_build.tiling_sink import insert_value_tilings
from engine.compiler.passes.kernel_build.topological_order import sort_topologically
from engine.compiler.passes.layout.heavy_formats import propagate_heavy_formats, update_axes
from engine.compiler.passes.layout.trans_insert import insert_trans_nodes
from engine.compiler.passes.layout.trans_merge import cancel_inverse_pairs, fold_conversions, remove_reformats
from engine.compiler.passes.layout.variables import mark_variables, store_variables_converted
from engine.compiler.passes.precision.boundaries import apply_interface
from engine.compiler.passes.precision.judges import judge_dtypes, judge_formats, judge_implementations
from engine.compiler.passes.precision.keep_dtype import mark_keep_dtype_nodes
from engine.compiler.passes.prepare.aipp import insert_aipp
from engine.compiler.passes.prepare.elimination import (
    merge_constants,
    merge_duplicates,
    remove_dead_code,
)
from engine.compiler.passes.prepare.gears import clone_per_gear
from engine.compiler.passes.prepare.input_shapes import bind_input_shapes, generalize_shapes
from engine.compiler.passes.prepare.one_dimensional import convert_1d_windows_to_2d
from engine.compiler.passes.prepare.origin_formats import infer_origin_formats
from engine.compiler.passes.prepare.precompiled import restore_precompiled
from engine.compiler.passes.prepare.shape_inference import infer_and_fold
from engine.compiler.passes.prepare.unsupported_ops import (
    mark_random_loops,
    mark_unsupported,
    require_dtypes,
    require_numeric_inputs,
    require_shallow_loops,
)
from engine.compiler.passes.ub_fusion.automatic import fuse_elementwise_groups
from engine.compiler.rewrite.rules import Pass
from engine.compiler.rule_registry import get_round_rules
from engine.compiler.schedule.memory.assignment import assign_memory
from engine.compiler.schedule.plan import Plan
from engine.compiler.schedule.static_parts import split_static_parts
from engine.compiler.schedule.streams.assignment import assign_streams
from engine.compiler.schedule.streams.events import split_streams
from engine.compiler.schedule.tasks.cache import plan_cache
from engine.compiler.schedule.tasks.generation import generate_tasks
from engine.compiler.schedule.tasks.super_kernels import merge_launches
from engine.compiler.schedule.verify import check_plan
from engine.errors import OptionError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Node
from engine.ir.tensor import TensorDesc
from engine.options.compile_options import Options


@dataclass(frozen=True)
class StageSpec:
    name: str
    title: str
    ge_name: str  # the part of GE's own pipeline that does this
    purpose: str
    passes: tuple[Pass | str, ...] = ()  # a name stands for the rules of that round
    planners: tuple[Callable[[Editor, Options, Plan], None], ...] = ()

    @property
    def resolved_passes(self) -> list[Pass]:
        """The passes in execution order, with each round name expanded to its rules."""
        passes: list[Pass] = []
        for item in self.passes:
            if isinstance(item, str):
                passes.extend(get_round_rules(item))
            else:
                passes.append(item)
        return passes


def _on_all_graphs(*passes: Pass) -> tuple[Pass, ...]:
    """Wrap `passes` so that each runs on the root graph and then on every subgraph, as a Rule does."""

    def run_on_all_graphs(run_pass: Pass, editor: Editor, options: Options) -> None:
        for graph_editor in editor.iter_editors():
            run_pass(graph_editor, options)

    return tuple(partial(run_on_all_graphs, run_pass) for run_pass in passes)


def _build_function_body(node: Node, inputs: Sequence[TensorDesc | None]) -> Graph:
    from engine.io.onnx.importer import import_function_body  # the workbench lists the stages before onnx has loaded

    return import_function_body(node, inputs)


PIPELINE = (
    StageSpec("import", "Import", "PreRunBegin", "The model as its file describes it."),
    StageSpec(
        "prepare",
        "Prepare",
        "Prepare",
        "Fixes the input shapes, infers all others, folds constants, and removes dead and repeated work.",
        (
            *_on_all_graphs(remove_dead_code, mark_unsupported, mark_keep_dtype_nodes),
            mark_quantized_weights,
            require_numeric_inputs,
            require_shallow_loops,
            bind_input_shapes,
            generalize_shapes,
            clone_per_gear,
            insert_aipp,
            partial(infer_and_fold, build_function_body=_build_function_body),
            *_on_all_graphs(mark_random_loops, remove_dead_code, convert_1d_windows_to_2d),
            merge_constants,
            merge_duplicates,
            *_on_all_graphs(insert_value_tilings, infer_origin_formats),
            mark_variables,
        ),
    ),
    StageSpec(
        "quant_fusion",
        "Quant fusion",
        "OptimizeQuantGraph_FeGraphFusion",
        "Turns quantised ops into int8 work for the cube, between AscendQuant and AscendDequant.",
        ("quant", *_on_all_graphs(fold_remaining_weights, remove_dead_code)),
    ),
    StageSpec(
        "graph_fusion",
        "Graph fusion",
        "OptimizeOriginalGraph_FeGraphFusion",
        "Replaces groups of ops with fewer ops that compute the same.",
        ("main", *_on_all_graphs(sort_topologically)),
    ),
    StageSpec(
        "implementation_judge",
        "Implementation judge",
        "RefineRunningPrecision",
        "Sends each op to the AI Core if a kernel there takes it, and otherwise to the AI CPU.",
        (require_dtypes, *_on_all_graphs(judge_implementations)),
    ),
    StageSpec(
        "dtype_judge",
        "Dtype judge",
        "OptimizeOriginalGraph_FeOpDtypeJudge",
        "Chooses the dtype in which each op runs, following the precision mode.",
        (apply_interface, *_on_all_graphs(judge_dtypes)),
    ),
    StageSpec(
        "format_judge",
        "Format judge",
        "OptimizeOriginalGraph_FeOpFormatJudge",
        "Gives the blocked formats to the ops whose kernels need them.",
        _on_all_graphs(judge_formats),
    ),
    StageSpec(
        "heavy_format_propagation",
        "Heavy-format propagation",
        "OptimizeOriginalGraph_FeDistHeavyFormat",
        "Spreads the blocked formats to neighbours that can work in them.",
        (propagate_heavy_formats, *_on_all_graphs(update_axes)),
    ),
    StageSpec(
        "trans_node_insertion",
        "Trans-node insertion",
        "OptimizeOriginalGraph_FeInsertTransNode",
        "Puts a Cast or TransData on every edge whose ends differ in dtype or format.",
        _on_all_graphs(insert_trans_nodes),
    ),
    StageSpec(
        "trans_node_merging",
        "Trans-node merging",
        "Optimize1",
        "Cancels inverse conversions, shares equal ones, and converts the weights at compile time.",
        (
            *_on_all_graphs(remove_reformats),
            cancel_inverse_pairs,
            merge_duplicates,
            switch_trans_data_and_cast,
            *_on_all_graphs(fold_conversions),
            store_variables_converted,
        ),
    ),
    StageSpec(
        "second_round",
        "Second fusion round",
        "OptimizeOriginalGraph_FeInsertTransNode",
        "Rewrites that depend on dtypes and formats: packed weights, clamped infinities, and the fixpipe.",
        ("second",),
    ),
    StageSpec(
        "ub_fusion",
        "UB fusion",
        "OptimizeSubgraph",
        "Joins ops into one kernel, so that the tensors between them never leave the chip.",
        ("ub", fuse_elementwise_groups),
    ),
    StageSpec(
        "kernel_build",
        "Kernel build",
        "OptimizeWholeGraph",
        "Tiles each kernel for the chip's buffers and cores, and finds the Concats and Splits that need no kernel.",
        (
            copy_aliased_outputs,
            *_on_all_graphs(copy_continuous_operands, tile_kernels),
            assign_extra_vector_cores,
            *NO_TASK_RULES,
            restore_precompiled,
        ),
    ),
    StageSpec(
        "stream_assignment",
        "Stream assignment",
        "Build",
        "Gives each kernel a stream, and orders the streams with events. A dynamic graph first splits off its static "
        "parts.",
        (split_static_parts,),
        (assign_streams,),
    ),
    StageSpec(
        "memory_assignment",
        "Memory assignment",
        "Build",
        "Gives each tensor an offset, reusing the memory of those that are no longer needed.",
        planners=(assign_memory,),
    ),
    StageSpec(
        "cache_planning",
        "Cache and launches",
        "Build",
        "Allocates tensors in the L2 cache, fetches weights early, and lets small kernels share a launch.",
        planners=(plan_cache, merge_launches),
    ),
    StageSpec(
        "task_generation",
        "Task generation",
        "Build",
        "Cuts streams that are too long, writes the list of tasks that the device executes, and proves it safe.",
        planners=(split_streams, generate_tasks, check_plan),
    ),
    StageSpec(
        "lowering",
        "Lowering",
        "RT2 lowering",
        "Turns each op into the host kernels that infer, tile, allocate, copy, launch and free at run time.",
        (lower_to_execute_graph,),
    ),
    StageSpec(
        "zero_copy",
        "Zero copy",
        "ZeroCopy",
        "Lets kernels write the model's outputs straight into the caller's buffers.",
        (use_output_buffers,),
    ),
    StageSpec(
        "constant_motion",
        "Constant work to Init",
        "CEM",
        "Moves host work that has the same result on every run to load time.",
        _on_all_graphs(hoist_constant_nodes),
    ),
    StageSpec(
        "copy_flow_launch_fuse",
        "CopyFlowLaunchFuse",
        "CopyFlowLaunch",
        "Passes small host tensors in a launch's arguments, which saves an allocation and a copy.",
        _on_all_graphs(fuse_copies_into_launches),
    ),
)
STAGE_NAMES = tuple(step.name for step in PIPELINE)
FIRST_PLANNED_STAGE_INDEX = STAGE_NAMES.index("stream_assignment")
# The last stage of a static model. Later stages transform the execute graph.
FINAL_STAGE_INDEX = STAGE_NAMES.index("task_generation")


def get_stage_index(name: str) -> int:
    if name not in STAGE_NAMES:
        raise OptionError(f"There is no stage {name}. The stages are {format_list(STAGE_NAMES, len(STAGE_NAMES))}.")
    return STAGE_NAMES.index(name)


def build_missing_stage_error(index: int) -> OptionError:
    return OptionError(f"Only a dynamic model has the stage {STAGE_NAMES[index]}, and this one is static.")
