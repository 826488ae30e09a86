"""Pattern UB fusion: chains of ops that run as one kernel, so that the tensors between them stay on the chip."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.compiler.passes.ub_fusion.scopes import ScopeFuser, has_static_shapes, is_fusible
from engine.compiler.rewrite.patterns import describe_external_use
from engine.compiler.rewrite.rules import GRAPH_FUSION_SECTION, UB_FUSION_SECTION, Rule, pass_rule
from engine.errors import format_list
from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.marks import FIXPIPE
from engine.ir.tensor import FRACTAL_NZ
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.int8 import DEQUANT, QUANT, REQUANT
from engine.ops.registry import OPS, get_ge_type, get_op_kind
from engine.options.compile_options import Options

NodePredicate = Callable[[Node], bool]
_CUBE_OPS = tuple(op.name for op in OPS.values() if op.kind == "cube")
_REDUCTIONS = tuple(op.name for op in OPS.values() if op.kind == "reduce")
ELEMENTWISE = tuple(op.name for op in OPS.values() if op.kind == "elementwise")


class ChainStep(NamedTuple):
    accepts: NodePredicate
    max_count: int = 1
    min_count: int = 0


def _match_ops(*ops: str) -> NodePredicate:
    return lambda node: node.op in ops and FIXPIPE not in node.marks


def is_elementwise(node: Node) -> bool:
    return is_fusible(node) and get_op_kind(node) == "elementwise"


def _is_conv(node: Node) -> bool:
    return get_ge_type(node).startswith("Conv")


def _is_matmul(node: Node) -> bool:
    return "Mat" in get_ge_type(node)


def _match_chain(editor: Editor, head: Node, steps: Sequence[ChainStep]) -> tuple[list[Node], tuple[Node, str] | None]:
    """Return `head` and the consumers that match `steps`, and (node, cause) if a matching node was rejected."""
    members, rejection = [head], None
    for accepts, max_count, min_count in steps:
        count = 0
        while count < max_count and not rejection:
            tail = members[-1]
            candidates = (node for node in editor.get_consumers(tail) if is_fusible(node) and accepts(node))
            successor = next(candidates, None)
            if successor is None:
                break
            is_broadcast = successor.outputs[0].origin_shape != tail.outputs[0].origin_shape
            blocker = (
                f"it broadcasts the result of {tail.name}"
                if is_broadcast
                else describe_external_use(editor, tail, {successor.id})
            )
            if blocker:
                rejection = successor, blocker
            else:
                members.append(successor)
                count += 1
        if count < min_count:
            return [head], rejection if count + 1 == min_count and accepts is steps[-1].accepts else None
    return members, rejection


_ARITHMETIC = _match_ops(*(op for op in ELEMENTWISE if op not in (QUANT, DEQUANT, REQUANT)))
_AFTER_CONV = _match_ops(
    "Relu", "Clip", "LeakyRelu", "PRelu", "Add", "Mul", "Min", "Sigmoid", "Tanh", "Softplus", "Mish", "Swish"
)
_ACTIVATION = _match_ops("Relu", "LeakyRelu", "PRelu")
_SCALING = ChainStep(_match_ops(DEQUANT, REQUANT))


@pass_rule(
    "FIXPIPEFUSIONPASS",
    "Scaling, rectifying and converting after a cube op move to the cube's output unit.",
    section=GRAPH_FUSION_SECTION,
    round="second",
    priority=5310,
)
def assign_fixpipe(editor: Editor, options: Options) -> None:
    features = options.chip.features
    if "fixpipe" not in features:
        return
    extras = (
        [ChainStep(_match_ops("Clip", "Add", "Sub")), ChainStep(_ACTIVATION)] if "fixpipe_extras" in features else []
    )
    to_plain = ChainStep(lambda node: _match_ops(TRANS_DATA)(node) and node.attrs["src_format"] == FRACTAL_NZ)
    steps = [
        _SCALING,
        ChainStep(_ACTIVATION),
        *extras,
        ChainStep(_match_ops(QUANT)),
        to_plain,
        ChainStep(_match_ops(CAST)),
    ]
    for head in editor.iter_nodes_by_op(*_CUBE_OPS):
        if not is_fusible(head) or not (_is_conv(head) or _is_matmul(head)):
            continue
        (_, *followers), rejection = _match_chain(editor, head, steps)
        if followers:
            reason = (
                f"The output unit of the cube does {_format_op_types(followers)} for {head.name}, at no "
                "cost to the vector unit."
            )
            with editor.rewrite("FIXPIPEFUSIONPASS", reason) as rewrite:
                for node in followers:
                    rewrite.set_mark(node, FIXPIPE, head.name)
        elif rejection:
            editor.refuse(
                "FIXPIPEFUSIONPASS",
                [rejection[0].id, head.id],
                f"{rejection[0].name} stays on the vector unit: {rejection[1]}.",
            )


def _format_op_types(nodes: Sequence[Node]) -> str:
    return format_list([get_ge_type(node) for node in nodes])


def _build_cube_chain_rule(
    name: str,
    summary: str,
    is_head: NodePredicate,
    *steps: ChainStep,
    explains_end: bool = False,
    priority: int,
    is_essential: bool = False,
) -> Rule:
    def run_rule(editor: Editor, options: Options) -> None:
        fuser = ScopeFuser(editor, options, name)
        for head in (node for node in editor.iter_nodes_by_op(*_CUBE_OPS) if is_fusible(node) and is_head(node)):
            fixpipe_step = ChainStep(lambda node: node.marks.get(FIXPIPE) == head.name, 8)  # noqa: B023 (it is used at once)
            members, rejection = _match_chain(editor, head, steps or [fixpipe_step])
            if (
                explains_end
                and not rejection
                and (remaining := next(filter(is_elementwise, editor.get_consumers(members[-1])), None))
            ):
                rejection = remaining, f"the pattern cannot include another {get_ge_type(remaining)}"
            if rejection:
                fuser.refuse(rejection[0], members[-1], rejection[1])
            if len(members) > 1:
                fuser.fuse(
                    members,
                    f"{_format_op_types(members[1:])} can work on each tile of {head.name} while it is on the chip.",
                )

    return Rule(
        name, summary, run_rule, section=UB_FUSION_SECTION, round="ub", priority=priority, is_essential=is_essential
    )


fuse_fully_connected = _build_cube_chain_rule(
    "TbeFullyconnectionElemwiseDequantFusionPass",
    "A 2-D or int8 matrix product, its scaling, two more ops, and a Quant.",
    lambda node: (
        _is_matmul(node) and (len(node.outputs[0].origin_shape) == 2 or node.get_input_desc(0).dtype.itemsize == 1)
    ),
    _SCALING,
    ChainStep(_ARITHMETIC, 2),
    ChainStep(_match_ops(QUANT)),
    priority=4175,
)
fuse_conv_dequant_quant = _build_cube_chain_rule(
    "TbeConvDequantQuantFusionPass",
    "A convolution, a Dequant and a Quant.",
    _is_conv,
    ChainStep(_match_ops(DEQUANT), min_count=1),
    ChainStep(_match_ops(QUANT), min_count=1),
    priority=4180,
)
fuse_matmul_fixpipe = _build_cube_chain_rule(
    "TbeMatmulFixPipeFusionPass", "A matrix product and its fixpipe.", _is_matmul, priority=4295
)
fuse_matmul_elementwise = _build_cube_chain_rule(
    "ATbeMatmulElemwiseFusionPass",
    "A matrix product and up to five elementwise ops.",
    _is_matmul,
    ChainStep(_match_ops(*ELEMENTWISE), 5),
    explains_end=True,
    priority=4300,
)
fuse_conv_residual = _build_cube_chain_rule(
    "TbeConvDoubleInFusionPass",
    "A convolution, a residual Add, and a Relu.",
    _is_conv,
    ChainStep(lambda node: _match_ops("Add")(node) and node.input_descs[0] == node.input_descs[1], min_count=1),
    ChainStep(_match_ops("Relu")),
    priority=5020,
)
fuse_conv_fixpipe = _build_cube_chain_rule(
    "TbeConvFixPipeFusionPass", "A convolution and its fixpipe.", _is_conv, priority=5640
)
fuse_conv_elementwise = _build_cube_chain_rule(
    "TbeConvCommonRules0FusionPass",
    "A convolution, its scaling, up to five activations or sums, and a Quant.",
    _is_conv,
    _SCALING,
    ChainStep(_AFTER_CONV, 5),
    ChainStep(_match_ops(QUANT)),
    explains_end=True,
    priority=5700,
    is_essential=True,
)


def _find_exclusive_producer(editor: Editor, node: Node) -> Node | None:
    """Return an elementwise producer of `node` that has its input shape and no other consumer."""
    sources = (editor[port.node] for port in node.inputs if port)
    shape = node.get_input_desc(0).origin_shape
    candidates = (
        producer for producer in sources if is_elementwise(producer) and producer.outputs[0].origin_shape == shape
    )
    return next((producer for producer in candidates if not describe_external_use(editor, producer, {node.id})), None)


@pass_rule(
    "TbeMultiOutputFusionPass",
    "An elementwise chain whose first result is needed elsewhere too.",
    section=UB_FUSION_SECTION,
    round="ub",
    priority=5720,
)
def fuse_multi_output_chains(editor: Editor, options: Options) -> None:
    fuser = ScopeFuser(editor, options, "TbeMultiOutputFusionPass")
    for head in (
        node for node in editor.iter_nodes_by_op(*ELEMENTWISE) if is_fusible(node) and has_static_shapes(node)
    ):
        consumers = editor.get_consumers(head)
        successors = [node for node in consumers if is_elementwise(node)]
        if len(consumers) < 2 or len(successors) != 1 or _find_exclusive_producer(editor, head):
            continue
        members = [head, *_match_chain(editor, successors[0], [ChainStep(_match_ops(*ELEMENTWISE), 3)])[0]]
        if successors[0].outputs[0].origin_shape != head.outputs[0].origin_shape:
            fuser.refuse(successors[0], head, f"it broadcasts the result of {head.name}")
        elif blocker := fuser.describe_cycle({node.id for node in members}):
            fuser.refuse(successors[0], head, blocker)
        else:
            fuser.fuse(
                members,
                f"One kernel stores the result of {head.name}, and also computes {_format_op_types(members[1:])}.",
            )


@pass_rule(
    "TbeReduceElemwiseFusionPass",
    "A reduction with up to three elementwise ops before it, and three after.",
    section=UB_FUSION_SECTION,
    round="ub",
    priority=5900,
)
def fuse_reductions(editor: Editor, options: Options) -> None:
    fuser = ScopeFuser(editor, options, "TbeReduceElemwiseFusionPass")
    for node in (node for node in editor.iter_nodes_by_op(*_REDUCTIONS) if is_fusible(node) and len(node.inputs) == 1):
        members, rejection = _match_chain(editor, node, [ChainStep(_match_ops(*ELEMENTWISE), 3)])
        while members.index(node) < 3 and (producer := _find_exclusive_producer(editor, members[0])):
            members.insert(0, producer)
        if len(members) > 1:
            fuser.fuse(members, f"{_format_op_types(members)} can work on each row while it is on the chip.")
        elif rejection:
            fuser.refuse(rejection[0], node, rejection[1])


@pass_rule(
    "TbeEltwiseFusionPass",
    "A sum or product and the activation after it.",
    section=UB_FUSION_SECTION,
    round="ub",
    priority=5940,
)
def fuse_pairs(editor: Editor, options: Options) -> None:
    """Fuse isolated pairs only; longer groups are left to automatic fusion."""
    fuser = ScopeFuser(editor, options, "TbeEltwiseFusionPass")
    for head in (node for node in editor.iter_nodes_by_op("Add", "Sub", "Mul", "Max") if is_fusible(node)):
        members, rejection = _match_chain(editor, head, [ChainStep(_ACTIVATION)])
        neighbors = (*(editor[node_id] for node_id in head.get_predecessors()), *editor.get_consumers(members[-1]))
        if rejection:
            fuser.refuse(rejection[0], head, rejection[1])
        elif len(members) > 1 and not any(map(is_elementwise, neighbors)):
            fuser.fuse(members, f"{members[1].name} can work on the result of {head.name} while it is on the chip.")
