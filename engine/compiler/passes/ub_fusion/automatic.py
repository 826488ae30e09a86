"""Automatic UB fusion: the elementwise ops that no pattern matched are grouped, consumers first."""

from engine.compiler.passes.ub_fusion.patterns import ELEMENTWISE, is_elementwise
from engine.compiler.passes.ub_fusion.scopes import ScopeFuser, has_static_shapes
from engine.compiler.rewrite.patterns import describe_external_use
from engine.compiler.rewrite.rules import UB_FUSION_SECTION, pass_rule
from engine.ir.editor import Editor
from engine.ir.graph import Node, NodeId
from engine.options.compile_options import Options

_MAX_GROUP_SIZE, _MAX_CONSUMERS, _MAX_INPUTS = 28, 6, 6
_RULE = "AutomaticUbFusion"


@pass_rule(_RULE, "Elementwise ops that no pattern matched run as one kernel.", section=UB_FUSION_SECTION)
def fuse_elementwise_groups(editor: Editor, options: Options) -> None:
    fuser = ScopeFuser(editor, options, _RULE)
    for root_id in reversed([node.id for node in editor.iter_nodes_by_op(*ELEMENTWISE)]):
        if root_id not in editor or not is_elementwise(root := editor[root_id]) or len(root.inputs) > _MAX_INPUTS:
            continue
        group: dict[NodeId, Node] = {}
        frontier, queued = [root.id], {root.id}
        while frontier:
            # Latest first, so that a producer is checked after every consumer that could join.
            latest = max(frontier, key=fuser.positions.__getitem__)
            frontier.remove(latest)
            if group and (blocker := _find_blocker(fuser, editor[latest], root, group)):
                fuser.refuse(editor[latest], root, blocker)
                continue
            group[latest] = editor[latest]
            for source in editor[latest].get_predecessors():
                if source not in queued and is_elementwise(editor[source]):
                    queued.add(source)
                    frontier.append(source)
        if len(group) > 1:
            fuser.fuse(
                list(reversed(group.values())),
                "These elementwise ops run as one kernel, with one launch.",
            )


def _find_blocker(fuser: ScopeFuser, node: Node, root: Node, group: dict[NodeId, Node]) -> str | None:
    if len(group) == _MAX_GROUP_SIZE:
        return f"a kernel holds at most {_MAX_GROUP_SIZE} ops"
    if len(node.inputs) > _MAX_INPUTS:
        return f"it has more than {_MAX_INPUTS} inputs"
    if has_static_shapes(node) != has_static_shapes(root):
        return "one has static shapes and the other does not"
    if fuser.editor.count_uses(node.get_port()) > _MAX_CONSUMERS:
        return f"its result has more than {_MAX_CONSUMERS} consumers"
    external_use = describe_external_use(fuser.editor, node, group)
    has_root_shape = has_static_shapes(node) and node.outputs[0].storage_shape == root.outputs[0].storage_shape
    if external_use and has_root_shape and "split_cores" in fuser.options.chip.features:
        return fuser.describe_cycle({node.id, *group})
    return external_use
