"""Match the kernels of another run, usually a profile, to those of an artifact, and transfer their times."""

from collections import defaultdict
from collections.abc import Mapping

from engine.analysis.performance.op_times import build_source_resolver, get_nodes_by_name, get_stable_names
from engine.artifact import Artifact
from engine.compiler.schedule.plan import WORK_KINDS
from engine.emulator.timing.trace import Trace
from engine.ir.graph import NodeId


def match_kernels(
    artifact: Artifact, trace: Trace | None, other_artifact: Artifact, other_trace: Trace | None
) -> dict[NodeId, NodeId]:
    """Map each kernel of `other_artifact` to the kernel of `artifact` that has its name or its source node."""
    history, final_stage = artifact.history, artifact.final_stage
    find_source = build_source_resolver(history, final_stage)
    ids_by_name = {name: node.id for name, node in get_nodes_by_name(final_stage).items()}
    if trace and other_trace:
        # The names of collectives change from run to run.
        names_by_stable_name = {stable_name: name for name, stable_name in get_stable_names(trace).items()}
        ids_by_name |= {
            other_name: ids_by_name[names_by_stable_name[stable_name]]
            for other_name, stable_name in get_stable_names(other_trace).items()
            if names_by_stable_name.get(stable_name) in ids_by_name
        }

    kernel_ids = {}
    for other_node in other_artifact.final_stage.all_nodes.values():
        node_id = ids_by_name.get(other_node.name)
        if node_id is None and (source := find_source(other_node)):
            node_id = history.find_counterpart(source.id, artifact.stage_table.final_index)
        if node_id is not None:
            kernel_ids[other_node.id] = final_stage.get_kernel_id(node_id)
    return kernel_ids


def compute_matched_times_us(other_trace: Trace, kernel_ids: Mapping[NodeId, NodeId]) -> dict[NodeId, float]:
    """Return the time of one execution of each kernel: the sum of the mean times of the kernels matched to it.

    `kernel_ids` is the result of `match_kernels`.
    """
    durations_us = defaultdict[NodeId, list[float]](list)
    for task, start_us, end_us in other_trace.slots:
        if task.kind in WORK_KINDS and task.node.id in kernel_ids:
            durations_us[task.node.id].append(end_us - start_us)
    times_us = defaultdict[NodeId, float](float)
    for other_id, durations in durations_us.items():
        times_us[kernel_ids[other_id]] += sum(durations) / len(durations)
    return dict(times_us)
