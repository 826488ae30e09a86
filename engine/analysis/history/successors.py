"""Map a node or a tensor of any stage to its successors in the final graph.

`History.follow` returns one related node, which suits a selection. The mappings here are exact: they return every
node that does the work, or every tensor that holds the value, and nothing if there is none.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from engine.compiler.passes.prepare.elimination import CSE_RULE
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.ir.events import Event, NodeReplacement, Rewire
from engine.ir.graph import CONST, Node, NodeId, Port
from engine.ir.history import History


class Removal(NamedTuple):
    event: Event
    replacement_ids: tuple[NodeId, ...]  # empty for dead code, a bypassed node and a folded constant
    is_constant_folded: bool


class Successors(NamedTuple):
    nodes: list[Node]  # of the final stage, including members of fused kernels
    removals: list[Removal]  # those without a replacement


class NodeSuccessors:
    def __init__(self, history: History) -> None:
        self._final_nodes = history[FINAL_STAGE_INDEX].all_nodes
        self._removals: dict[NodeId, Removal] = {}
        self._copy_ids: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
        for stage in history.stages[: FINAL_STAGE_INDEX + 1]:
            for event in stage.events:
                self._removals.update(_iter_removals(event))
                for copy_id, original_id in event.derived if event.is_copy else ():
                    self._copy_ids[original_id].append(copy_id)

    def find_nodes(self, node_id: NodeId) -> Successors:
        """Return the final nodes that do the work of `node_id`: one for each gear, several for a decomposed op."""
        successors, pending, visited = Successors([], []), [node_id], set()
        while pending:
            if (current_id := pending.pop()) in visited:
                continue
            visited.add(current_id)
            if current_id in self._final_nodes:
                successors.nodes.append(self._final_nodes[current_id])
            elif current_id in self._copy_ids:
                pending += self._copy_ids[current_id]
            elif removal := self._removals.get(current_id):
                pending += removal.replacement_ids
                if not removal.replacement_ids:
                    successors.removals.append(removal)
        return successors


def _iter_removals(event: Event) -> Iterator[tuple[NodeId, Removal]]:
    swaps = [step for step in event.steps if isinstance(step, NodeReplacement)]
    removed_nodes = [swap.before for swap in swaps if swap.before and not swap.after]
    if not removed_nodes or event.is_copy:
        return
    added_nodes = {swap.after.id: swap.after for swap in swaps if swap.after and not swap.before}
    # Any other node that `merged` names is only the producer of a bypassed node's input.
    replacement_ids = added_nodes.keys() | _get_redefined_ids(event)
    candidate_ids: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
    for removed_id, target_id in event.merged:
        if target_id in replacement_ids or event.rule == CSE_RULE:
            candidate_ids[removed_id].append(target_id)
    # A substitution attributes every new node to its root, but one that takes a removed node's name replaces that node.
    removed_ids_by_name = {node.name: node.id for node in removed_nodes}
    for added_id, original_id in event.derived:
        candidate_ids[removed_ids_by_name.get(added_nodes[added_id].name, original_id)].append(added_id)
    for step in event.steps:
        if isinstance(step, Rewire) and step.new.node in added_nodes:
            candidate_ids[step.old.node].append(step.new.node)
    for node in removed_nodes:
        candidates = dict.fromkeys(candidate_ids[node.id])
        operator_ids = [
            node_id for node_id in candidates if node_id not in added_nodes or added_nodes[node_id].op != CONST
        ]
        is_constant_folded = bool(candidates) and not operator_ids
        # The nodes of an inlined branch keep their ids.
        body_ids = [inner.id for body in node.bodies.values() for inner in body if inner.id in added_nodes]
        yield node.id, Removal(event, (*operator_ids, *body_ids), is_constant_folded)


def _get_redefined_ids(event: Event) -> set[NodeId]:
    """Return the nodes whose computation `event` changes in place, such as a Conv that absorbs a BatchNorm."""
    updates = ((step.before, step.after) for step in event.steps if isinstance(step, NodeReplacement))
    return {
        after.id
        for before, after in updates
        if before and after and (before.inputs != after.inputs or before.attrs is not after.attrs)
    }


class TensorSuccessors:
    def __init__(self, history: History) -> None:
        self._history = history
        self._stages = history.stages[: FINAL_STAGE_INDEX + 1]
        self._event_counts = list(itertools.accumulate(len(stage.events) for stage in self._stages))

    @cached_property
    def _transfers(self) -> dict[Port, list[tuple[int, Port | None]]]:
        """For each tensor, in order: an event index, and the tensor that gets its value or None if it is redefined."""
        transfers: defaultdict[Port, dict[tuple[int, Port | None], None]] = defaultdict(dict)
        for index, event in enumerate(event for stage in self._stages for event in stage.events):
            if event.is_copy:
                for original, copy in self._iter_copied_ports(event):
                    transfers[original][index, copy] = None
            elif rewires := [step for step in event.steps if isinstance(step, Rewire)]:
                redefined_ids = _get_redefined_ids(event) - {added_id for added_id, _ in event.derived}
                for rewire in rewires:
                    transfers[rewire.old][index, rewire.new] = None
                    if rewire.new.node in redefined_ids:
                        transfers[rewire.new][index, None] = None
        return {port: list(entries) for port, entries in transfers.items()}

    @staticmethod
    def _iter_copied_ports(event: Event) -> Iterator[tuple[Port, Port]]:
        added_nodes = (
            step.after for step in event.steps if isinstance(step, NodeReplacement) and step.after and not step.before
        )
        original_ids = dict(event.derived)
        for copy in (inner for node in added_nodes for body in node.bodies.values() for inner in body.iter_all_nodes()):
            for output in range(len(copy.outputs)):
                yield Port(original_ids[copy.id], output), copy.get_port(output)

    def find_tensors(self, port: Port, stage_index: int) -> list[Port]:
        """Return the final tensors that hold the value that `port` has in stage `stage_index`, nearest first."""
        final_nodes = self._history[FINAL_STAGE_INDEX].all_nodes
        first_indexes, pending, tensors = {port: self._event_counts[min(stage_index, FINAL_STAGE_INDEX)]}, [port], []
        for current in pending:
            for index, target in self._transfers.get(current, ()):
                if index < first_indexes[current]:
                    continue
                if target is None:
                    break
                if target not in first_indexes:
                    first_indexes[target] = index + 1
                    pending.append(target)
            else:
                if current.node in final_nodes:
                    tensors.append(current)
        return tensors
