"""Compare the times of two runs by op. A kernel is attributed to the source node of its first member."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.artifact import Artifact
from engine.compiler.schedule.plan import WORK_KINDS
from engine.emulator.timing.trace import Trace
from engine.ir.graph import CONST, DATA, Graph, Node
from engine.ir.history import History, Stage
from engine.ops.registry import format_ge_types

# msprof's name for a collective: its type, a hash of the group's name, and counters that run on from earlier steps.
_COLLECTIVE_NAME = re.compile(r"(hcom_[A-Za-z]+)_+(\d+)(_\d+)+")


@dataclass
class OpTime:
    node: Node | None = None  # its first kernel
    total_us: float = 0.0
    kernels: Counter[str] = field(default_factory=Counter)  # runs, by type

    @property
    def text(self) -> str:
        return ", ".join(f"{name} ×{count:,}" if count > 1 else name for name, count in self.kernels.items())


class SourceNames:
    """Maps CANN kernel names to source nodes. A fused kernel's name concatenates its members' names."""

    def __init__(self, source: Graph) -> None:
        self._nodes = {_normalize_name(node.name): node for node in source.iter_all_nodes() if node.op != CONST}

    def find_first_node(self, name: str) -> Node | None:
        """Return the first node in `name`. Another node's name must follow, so conv1 does not match conv12."""
        text, nodes = _normalize_name(name), self._nodes
        split_indexes = (index for index in range(len(text), 0, -1) if text[:index] in nodes)
        return next(
            (
                nodes[text[:index]]
                for index in split_indexes
                if index == len(text) or self._starts_with_node_name(text[index:])
            ),
            None,
        )

    def find_last_node(self, name: str) -> Node | None:
        text, nodes = _normalize_name(name), self._nodes
        split_indexes = (index for index in range(len(text)) if text[index:] in nodes)
        return next(
            (nodes[text[index:]] for index in split_indexes if not index or self._starts_with_node_name(text[:index])),
            None,
        )

    def _starts_with_node_name(self, text: str) -> bool:
        return any(text[: index + 1] in self._nodes for index in range(len(text)))


def _normalize_name(name: str) -> str:
    """Return `name` as it is spelled in dump file names."""
    return re.sub(r"[./\\ ]", "_", name[:1000])


def get_nodes_by_name(final: Stage) -> dict[str, Node]:
    """Return the nodes of `final`, without the Data nodes of bodies, which may be named after their producers."""
    body_nodes = (node for graph in final.graph.iter_graphs() for node in graph if node.op != DATA)
    return {node.name: node for node in (*final.graph.inputs, *body_nodes)}


def build_source_resolver(history: History, final: Stage) -> Callable[[Node], Node | None]:
    """Return a function that maps a kernel of another run to its source node in `history`."""
    kernels, names = get_nodes_by_name(final), SourceNames(history[0].graph)

    def find_source(kernel: Node) -> Node | None:
        local_kernel = kernels.get(kernel.name)
        if not local_kernel:
            return names.find_first_node(kernel.name)
        return history.find_source_node(local_kernel.members[0].id) or local_kernel

    return find_source


def get_stable_names(trace: Trace) -> dict[str, str]:
    """Map the collectives' names, which change from run to run, to their type and their order within their group."""
    stable_names, group_numbers, call_counts = dict[str, str](), dict[str, int](), Counter[tuple[str, int]]()
    for name in dict.fromkeys(slot.task.node.name for slot in trace.slots if slot.task.kind in WORK_KINDS):
        if match := _COLLECTIVE_NAME.fullmatch(name):
            op_type, group_number = match[1], group_numbers.setdefault(match[2], len(group_numbers) + 1)
            call_counts[op_type, group_number] += 1
            stable_names[name] = f"{op_type} (group {group_number}, call {call_counts[op_type, group_number]})"
    return stable_names


def compute_op_times(trace: Trace, source_of: Callable[[Node], Node | None]) -> dict[str, OpTime]:
    times_by_name: dict[str, OpTime] = {}
    entries_by_id: dict[int, tuple[OpTime, str]] = {}
    stable_names = get_stable_names(trace)
    for task, start, end in trace.slots:
        if task.kind not in WORK_KINDS:
            continue
        node = task.node
        if node.id not in entries_by_id:
            name = (source_of(node) or node).name
            entries_by_id[node.id] = (
                times_by_name.setdefault(stable_names.get(name, name), OpTime(node)),
                format_ge_types(node),
            )
        entry, types = entries_by_id[node.id]
        entry.total_us += end - start
        entry.kernels[types if task.kind == "kernel" else task.kind] += 1
    return times_by_name


def compute_paired_times(*runs: tuple[Artifact, Trace]) -> list[dict[str, OpTime]]:
    """Return the op times of each run. A profile has no graph, so it uses that of the other run."""
    graphs = [artifact for artifact, _ in runs if any(node.inputs for node in artifact.history[0].graph)]

    def compute_times(artifact: Artifact, trace: Trace) -> dict[str, OpTime]:
        if artifact in graphs or not graphs:
            return compute_op_times(trace, lambda node: artifact.history.find_source_node(node.members[0].id))
        return compute_op_times(trace, build_source_resolver(graphs[0].history, graphs[0].final_stage))

    return [compute_times(*run) for run in runs]


def build_time_change_rows(before: dict[str, OpTime], after: dict[str, OpTime]) -> list[dict[str, Any]]:
    """Return JSON rows by descending change. An op without a kernel on one side is fused or absent there."""
    pairs = {name: (before.get(name, OpTime()), after.get(name, OpTime())) for name in before | after}
    rows = [
        {
            "name": name,
            "before": old_time.text,
            "after": new_time.text,
            "before_us": old_time.total_us,
            "after_us": new_time.total_us,
            "change_us": round(new_time.total_us - old_time.total_us, 6),
        }
        for name, (old_time, new_time) in pairs.items()
    ]
    return sorted(rows, key=lambda row: -abs(row["change_us"]))
