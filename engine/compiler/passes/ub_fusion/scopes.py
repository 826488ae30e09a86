"""Fusion scopes: checking that a group of ops can be one kernel, and making it one."""

import hashlib
import itertools
import math
from collections.abc import Collection
from functools import cached_property

from engine.compiler.rewrite.collapse import build_group_node, replace_with_group_node
from engine.ir.editor import Editor
from engine.ir.graph import FUSED, Node, NodeId
from engine.ir.marks import ACLNN, UNFUSED
from engine.ir.tensor import is_static
from engine.ops.registry import get_ge_type, get_op_kind
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, Chip
from engine.target.cost import Cost, compute_accessed_bytes, compute_traffic, estimate_kernel_cost
from engine.target.tiling import compute_default_tiling, compute_ub_capacity

_MAX_SEARCHED_NODES = 100


def is_fusible(node: Node) -> bool:
    """Return whether `node` is a compiled AI Core kernel without control inputs that is not fused yet."""
    return node.engine == AI_CORE and node.op != FUSED and not node.control_inputs and ACLNN not in node.marks


def has_static_shapes(node: Node) -> bool:
    return all(is_static(desc.origin_shape) for desc in (*node.input_descs, *node.outputs) if desc)


def estimate_node_cost(editor: Editor, node: Node, chip: Chip) -> Cost:
    sizes = compute_accessed_bytes(node, node.input_descs, node.outputs)
    return estimate_kernel_cost(node, chip, compute_traffic(sizes, map(editor.get_weight, node.inputs)))


def compute_kernel_key(node: Node, chip: Chip) -> str:
    """Return a tuning bank key that is equal for kernels that can share a tuning result."""
    members = [(get_ge_type(member), *map(str, (*member.input_descs, *member.outputs))) for member in node.members]
    return hashlib.sha256(
        repr((chip.name, chip.cube_cores, members, len(node.inputs), len(node.outputs))).encode()
    ).hexdigest()[:20]


def _get_unbroadcast_members(members: list[Node]) -> list[Node]:
    """Return a smaller scope to try: the elementwise ops that are not broadcast, and so are computed only once."""
    core = [node for node in members if node.outputs[0].origin_shape == members[-1].outputs[0].origin_shape]
    return core if 1 < len(core) < len(members) and all(get_op_kind(node) == "elementwise" for node in members) else []


class ScopeFuser:
    """Fuses groups for one rule on one graph. A topological order, kept up to date, bounds the search for cycles."""

    def __init__(self, editor: Editor, options: Options, rule: str) -> None:
        self.editor, self.options, self.rule = editor, options, rule
        self._moves = itertools.count(-1, -1)

    @cached_property
    def positions(self) -> dict[NodeId, tuple[int, ...]]:
        return {node_id: (index,) for index, node_id in enumerate(self.editor.snapshot.nodes)}

    def refuse(self, node: Node, partner: Node, blocker: str) -> None:
        self.editor.refuse(
            self.rule, [node.id, partner.id], f"{node.name} is not fused with {partner.name}: {blocker}."
        )

    def describe_cycle(self, group: Collection[NodeId]) -> str | None:
        """Describe the cycle that fusing `group` would create, or return None."""
        between = self._find_intermediate_nodes(group)
        if len(between) > _MAX_SEARCHED_NODES:
            return f"over {_MAX_SEARCHED_NODES:,} nodes lie between them"
        reentering = (
            self.editor[member_id]
            for member_id in between
            if any(successor in group for successor in self._get_successors(member_id))
        )
        return next((f"a path leaves the group and comes back through {node.name}" for node in reentering), None)

    def _get_successors(self, node_id: NodeId) -> list[NodeId]:
        node = self.editor[node_id]
        return [
            successor.id for successor in (*self.editor.get_consumers(node), *self.editor.get_control_successors(node))
        ]

    def _find_intermediate_nodes(self, group: Collection[NodeId]) -> list[NodeId]:
        """Return the nodes outside `group` that depend on it and precede its last member."""
        end = max(self.positions[member_id] for member_id in group)
        intermediates: dict[NodeId, None] = {}
        pending = [member_id for member_id in group if self.positions[member_id] < end]
        while pending and len(intermediates) <= _MAX_SEARCHED_NODES:
            for successor in self._get_successors(pending.pop()):
                if successor not in group and successor not in intermediates and self.positions[successor] < end:
                    intermediates[successor] = None
                    pending.append(successor)
        return list(intermediates)

    def fuse(self, members: list[Node], reason: str) -> None:
        """Fuse `members`, unless the fused kernel cannot be compiled or tuning finds it slower."""
        editor = self.editor
        name = "+".join([members[0].name, *(get_ge_type(node) for node in members[1:])])
        fused = build_group_node(editor, members, FUSED, name, AI_CORE)
        if blocker := self._find_compile_error(fused):
            self.refuse(members[-1], members[0], blocker)
            return
        if blocker := self._explain_slowdown(fused, members):
            self.refuse(members[-1], members[0], blocker)
            if core := _get_unbroadcast_members(members):
                self.fuse([editor[node.id] for node in core], reason)
            return
        ids = {node.id for node in members}
        end, move = max(self.positions[member_id] for member_id in ids), next(self._moves)
        delayed_ids = (
            sorted(self._find_intermediate_nodes(ids), key=self.positions.__getitem__) if len(fused.outputs) > 1 else []
        )
        self.positions.update({member_id: (*end, move, index) for index, member_id in enumerate(delayed_ids)})
        self.positions[fused.id] = end
        replace_with_group_node(editor, fused, members, self.rule, reason)

    def _find_compile_error(self, fused: Node) -> str | None:
        for node in (node for node in fused.members if get_op_kind(node) == "reduce" and has_static_shapes(node)):
            row = math.prod(node.get_input_desc(0).origin_shape) // max(math.prod(node.outputs[0].origin_shape), 1)
            if compute_default_tiling(node, self.options.chip).is_atomic:
                return f"the cores must share the sum of {node.name}, so none of them has all of it"
            if row > compute_ub_capacity(fused, self.options.chip):
                return f"the {row:,} values that {node.name} reduces do not fit the unified buffer"
        return None

    def _explain_slowdown(self, fused: Node, members: list[Node]) -> str | None:
        options, editor = self.options, self.editor
        is_tuning = options.is_tuning_step("before_ub_match")
        if not (is_tuning or options.bank.unfused) or not all(map(has_static_shapes, members)):
            return None
        key = compute_kernel_key(fused, options.chip)
        if key in options.bank.unfused:
            return "the tuning bank says that they are faster apart"
        choices = [members]
        if core := _get_unbroadcast_members(members):
            choices.append(
                [build_group_node(editor, core, FUSED, "", AI_CORE), *(node for node in members if node not in core)]
            )
        fused_us, *alternatives_us = (
            sum(estimate_node_cost(editor, node, options.chip).total_us for node in choice)
            for choice in ([fused], *choices)
        )
        if not is_tuning or fused_us <= min(alternatives_us):
            return None
        reason = f"Together they take {fused_us:.1f} µs, and apart {min(alternatives_us):.1f} µs."
        with editor.rewrite("ScopeTuning", reason) as rewrite:
            rewrite.set_mark(members[-1], UNFUSED, (*members[-1].marks.get(UNFUSED, ()), key))
        return "tuning found them faster apart"
