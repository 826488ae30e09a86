"""Super-kernels: consecutive kernels that each use one core share a launch."""

import itertools

from engine.compiler.rewrite.rules import build_planner_rule
from engine.compiler.schedule.plan import Plan
from engine.ir.editor import Editor
from engine.ir.graph import Node, NodeId
from engine.ir.marks import TILING
from engine.options.compile_options import Options

_RULE = build_planner_rule(
    "SuperKernelPlus", "A run of kernels that each use one core is launched once.", required_flag="superkernel_plus"
)


def merge_launches(editor: Editor, options: Options, plan: Plan) -> None:
    if _RULE.get_disabling_option(options):
        return
    for (owner_id, name), body in plan.bodies.items():
        merge_launches(editor.get_body_editor(editor[owner_id], name), options, body)
    if plan.is_dynamic:
        return
    senders = {sync.sender for sync in plan.syncs}
    waiting = {sync.receiver for sync in plan.syncs} | set(plan.cache_tasks)
    groups: list[list[NodeId]] = []
    for previous, node in itertools.pairwise(sorted(plan.kernels, key=lambda node: plan.streams[node.id])):
        if not (_is_single_core(previous) and _is_single_core(node)):
            continue
        if plan.streams[previous.id] != plan.streams[node.id] or previous.id in senders or node.id in waiting:
            continue
        if groups and groups[-1][-1] == previous.id:
            groups[-1].append(node.id)
        else:
            groups.append([previous.id, node.id])
    for group in groups:
        plan.shared_launch_ids.update(group[1:])
        reason = f"These {len(group)} kernels each use one core, so the first launch runs them all."
        editor.decide(_RULE.name, group, reason)


def _is_single_core(node: Node) -> bool:
    return TILING in node.marks and node.marks[TILING].block_dim == 1
