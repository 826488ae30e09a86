"""Partitioning of kernels by engine, without cycles between partitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from engine.ir.graph import NodeId


@dataclass(eq=False)
class Partition:
    engine: str
    kernels: list[NodeId]
    # Dicts, because the order of a set of objects would differ from run to run.
    parents: dict[Partition, None] = field(default_factory=dict)
    children: dict[Partition, None] = field(default_factory=dict)


def partition_kernels(
    dependencies: Mapping[NodeId, list[NodeId]], get_engine: Callable[[NodeId], str]
) -> list[Partition]:
    """Merge each kernel with its same-engine parents unless a second path connects them. The result is topological."""
    partition_by_kernel: dict[NodeId, Partition] = {}
    for kernel, producers in dependencies.items():
        current = partition_by_kernel[kernel] = Partition(get_engine(kernel), [kernel])
        for source in producers:
            _add_edge(partition_by_kernel[source], current)
        for parent in sorted(current.parents, key=lambda part: len(part.children)):
            if parent.engine == current.engine and not _has_second_path(parent, current):
                current = _merge_partitions(parent, current, partition_by_kernel)
    return list(TopologicalSorter({part: part.parents for part in partition_by_kernel.values()}).static_order())


def _add_edge(parent: Partition, child: Partition) -> None:
    parent.children[child] = child.parents[parent] = None


def _has_second_path(parent: Partition, child: Partition) -> bool:
    if len(child.parents) == 1:
        return False
    pending = [sibling for sibling in parent.children if sibling is not child]
    visited = set(pending)
    while pending:
        for successor in pending.pop().children:
            if successor is child:
                return True
            if successor not in visited:
                visited.add(successor)
                pending.append(successor)
    return False


def _merge_partitions(parent: Partition, child: Partition, partition_by_kernel: dict[NodeId, Partition]) -> Partition:
    kept, removed = (parent, child) if len(parent.kernels) >= len(child.kernels) else (child, parent)
    kept.kernels += removed.kernels
    partition_by_kernel.update(dict.fromkeys(removed.kernels, kept))
    for predecessor in removed.parents:
        del predecessor.children[removed]
        if predecessor is not kept:
            _add_edge(predecessor, kept)
    for successor in removed.children:
        del successor.parents[removed]
        if successor is not kept:
            _add_edge(kept, successor)
    return kept
