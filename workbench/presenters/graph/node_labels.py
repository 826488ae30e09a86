"""The text in node boxes and on edges."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from engine.analysis.diff.comparison import Comparison
from engine.errors import StagescopeError
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, NodeId
from engine.ir.tensor import ND, UNDEFINED, UNKNOWN_RANK, TensorDesc, get_dtype_name
from engine.ir.weight import Weight
from workbench.presenters.graph.colors import NodeStyle

type _Row = tuple[NodeId | str | None, str, str]  # link target, text, style

_MAX_ROWS = 5  # of constants, and of subgraphs
_MAX_LITERAL_ELEMENTS = 4
_MAX_OUTPUT_NAMES = 4
_DTYPE_ABBREVIATIONS = (("float", "f"), ("uint", "u"), ("int", "i"))


def build_node_appearance(
    comparison: Comparison, graph: Graph, node: Node, style: NodeStyle, statuses: Mapping[NodeId, str]
) -> dict[str, Any]:
    """Return the scene fields for the text and color of `node`, with a row for each subgraph and constant input."""
    producers = (graph.nodes[port.node] for port in node.inputs if port)
    constant_rows: list[_Row] = [
        (producer.id, _format_constant(producer), statuses.get(producer.id, ""))
        for producer in producers
        if producer.op == CONST
    ]
    body_rows: list[_Row] = [(f"{node.id}:{name}", f"▸ {name}", "accent") for name in node.bodies]
    for rows, noun in ((constant_rows, "constants"), (body_rows, "bodies")):
        if len(rows) > _MAX_ROWS:
            rows[_MAX_ROWS - 1 :] = [(None, f"{len(rows) - _MAX_ROWS + 1} more {noun}", "")]
    title = comparison.get_display_type(node)
    name = "/".join(node.name.split("/")[-2:]).removeprefix("/")
    if "phase" in node.attrs:
        name = name.removeprefix(f"{title}_")
    elif node.op == DATA:
        title = node.name
        name = "input"
    elif node.op == NET_OUTPUT:
        title = ", ".join(node.attrs["names"][:_MAX_OUTPUT_NAMES])
        name = "output"
    rows = body_rows + constant_rows
    return {"title": title, "name": name, "colour": style.color, "badge": style.badge, "rows": rows}


def shorten_node_paths(text: str) -> str:
    """Shorten each node path in `text` to its last two components. A host kernel keeps its op type prefix."""
    return re.sub(r"(?<!\S)(\w+_(?=/))?/?(?:[^\s/]+/){2,}(?=[^\s/]+/[^\s/])", r"\1…/", text)


def format_edge_label(descs: Iterable[TensorDesc]) -> str:
    """Return the label for the output tensors of one box: their common description, or else their count."""
    texts = [_format_tensor(desc) for desc in descs]
    if len(set(texts)) > 1:
        return f"{len(texts)} tensors"
    return texts[0] if texts else ""


@lru_cache(maxsize=4096)
def _format_tensor(desc: TensorDesc) -> str:
    parts = []
    if desc.storage_shape != UNKNOWN_RANK:
        parts.append("×".join(map(_format_dimension, desc.storage_shape)) or "scalar")
    if desc.dtype != UNDEFINED:
        dtype_name = get_dtype_name(desc.dtype)
        for prefix, abbreviation in _DTYPE_ABBREVIATIONS:
            dtype_name = dtype_name.replace(prefix, abbreviation)
        parts.append(dtype_name)
    if desc.storage_format != ND:
        parts.append(desc.storage_format)
    return " ".join(filter(None, parts))


def _format_dimension(size: int) -> str:
    return "?" if size < 0 else str(size)


def _format_constant(node: Node) -> str:
    """Return the values of a small numeric constant that is cheap to load, or else its tensor description."""
    weight: Weight = node.attrs["value"]
    is_small = len(weight.shape) < 2 and sum(weight.shape) <= _MAX_LITERAL_ELEMENTS
    if is_small and weight.is_cheap and weight.dtype.kind in "biuf":
        with suppress(StagescopeError):  # a missing weight file must not prevent drawing the graph
            values = ", ".join(f"{value:.5g}" for value in weight.load().ravel().tolist())
            return f"= [{values}]" if weight.shape else f"= {values}"
    return _format_tensor(node.outputs[0])
