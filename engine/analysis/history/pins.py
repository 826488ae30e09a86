"""Find the dtypes and formats to which `pin_dtype` and `pin_format` can change a node."""

from dataclasses import dataclass

from engine.ir.graph import Node
from engine.ir.history import History
from engine.ir.tensor import ND, get_dtype_name, is_float
from engine.ops.device import CAST
from engine.target.chip import AI_CORE, Chip
from engine.target.op_store import get_dtype_selector, get_op_store

_PINNABLE_DTYPES = frozenset({"float16", "float32"})


@dataclass(frozen=True)
class Pin:
    """An option that overrides the dtype or the format that the compiler chose for one node."""

    flag: str  # "pin_dtype" or "pin_format"
    node_name: str
    value: str  # a dtype name or a format

    @property
    def flag_text(self) -> str:
        return f"{self.node_name}:{self.value}"


def find_legal_pins(history: History, node: Node, chip: Chip) -> list[Pin]:
    """Return the pins that the op store of `chip` supports for `node`, without its current dtype and format.

    `node` may come from any stage. A pin names the node as the dtype and format judges see it, so a fused kernel
    is pinned through its first member.
    """
    judged_node = history["format_judge"].all_nodes.get(node.members[0].id)
    if judged_node is None or judged_node.engine != AI_CORE:
        return []
    laid_out_node = history["heavy_format_propagation"].all_nodes[judged_node.id]
    entry = get_op_store(chip).find_entry(laid_out_node)
    if not entry:
        return []

    pins = []
    current_dtype = get_dtype_selector(laid_out_node).dtype
    if laid_out_node.op != CAST and is_float(current_dtype):
        supported_names = {get_dtype_name(dtypes.input_dtype) for dtypes in entry.get_supported_dtypes(laid_out_node)}
        other_names = (supported_names & _PINNABLE_DTYPES) - {get_dtype_name(current_dtype)}
        pins += [Pin("pin_dtype", laid_out_node.name, name) for name in sorted(other_names)]
    if entry.pattern and laid_out_node.outputs[0].is_blocked:
        pins.append(Pin("pin_format", laid_out_node.name, ND))
    return pins
