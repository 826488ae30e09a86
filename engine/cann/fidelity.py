"""Comparing our compilation of a model with GE's: formats, conversions, fused groups and streams."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from engine.artifact import Artifact
from engine.io.cann.graphs import get_original_op_names
from engine.ir.graph import Node
from engine.ir.tensor import get_dtype_name
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.registry import get_ge_type


def _is_conversion(node: Node) -> bool:
    return get_ge_type(node) in (CAST, TRANS_DATA) and len(node.members) == 1


def _collect_decisions(
    artifact: Artifact, get_source_names: Callable[[Node], Iterable[str]]
) -> defaultdict[str, Counter[str]]:
    """Return the compiler's decisions by topic. A tensor is named after the last source node of its kernel."""
    nodes = artifact.final_stage.all_nodes
    streams = artifact.plan.all_streams
    decisions: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def get_group(node: Node) -> list[str]:
        return list(dict.fromkeys(get_source_names(node))) or [node.name]

    for kernel in (node for plan in artifact.plan.iter_plans() for node in plan.kernels if node.outputs):
        output = kernel.outputs[0]
        if not _is_conversion(kernel):
            group = get_group(kernel)
            decisions["formats"][f"{group[-1]}: {output}"] += 1
            decisions["groups"][" + ".join(group)] += 1
            decisions["streams"][f"{group[-1]}: stream {streams[kernel.id]}"] += 1
            continue
        producer = kernel
        while _is_conversion(producer) and producer.inputs and producer.inputs[0]:
            producer = nodes[producer.get_input(0).node]
        target = get_dtype_name(output.dtype) if get_ge_type(kernel) == CAST else output.storage_format
        decisions[get_ge_type(kernel)][f"{get_group(producer)[-1]} to {target}"] += 1
    return decisions


def compare_with_ge(ours: Artifact, ge_artifact: Artifact) -> dict[str, dict[str, Any]]:
    """Return, for each topic, the number of decisions on each side, the number that agree, and those that differ."""

    def get_source_names(kernel: Node) -> list[str]:
        source_nodes = (ours.history.find_source_node(member.id) for member in kernel.members)
        return [node.name for node in source_nodes if node]

    our_decisions = _collect_decisions(ours, get_source_names)
    ge_decisions = _collect_decisions(ge_artifact, get_original_op_names)
    report = {}
    for topic in ("formats", TRANS_DATA, CAST, "groups", "streams"):
        our_counts, ge_counts = our_decisions[topic], ge_decisions[topic]
        report[topic] = {
            "ours": our_counts.total(),
            "real": ge_counts.total(),
            "same": (our_counts & ge_counts).total(),
            "only_ours": list((our_counts - ge_counts).elements()),
            "only_real": list((ge_counts - our_counts).elements()),
        }
    return report
