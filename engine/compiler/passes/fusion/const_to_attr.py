"""Converting constant parameter inputs (axes, sizes, bounds) to attributes, so that the kernel reads fewer tensors."""

from engine.compiler.rewrite.patterns import Match, Pat, rule
from engine.errors import format_list
from engine.ops.registry import OPS
from engine.ops.shapes import to_int_tuple

# GE gives the form of an op that takes them as attributes a final D.
_OPS = tuple(op.name for op in OPS.values() if op.by_value and (op.kind == "reduce" or op.ge_names[0].endswith("D")))


@rule(
    "ConstToAttrPass",
    "Constant axes, sizes and bounds become attributes.",
    Pat(_OPS, "node", "x", "first"),
    priority=4178,
    is_essential=True,
)
def move_constants_to_attributes(match: Match) -> None:
    node = match["node"]
    names = list(OPS[node.op].signature.parameters)
    constants = {
        names[slot]: match.get_optional_constant(node, slot, names[slot]) for slot in range(1, len(node.inputs))
    }
    values = {name: to_int_tuple(weight.load()) for name, weight in constants.items() if weight}
    with match.editor.rewrite(
        match.rule, f"{node.name} has constant {format_list(list(values))}, which are compiled into its kernel."
    ) as rewrite:
        rewrite.update(node, inputs=node.inputs[:1], attrs={**node.attrs, **values})
