"""The weights whose values a comparison of two graphs cannot check."""

from engine.analysis.diff.comparison import Comparison
from engine.errors import format_count, format_list
from engine.ir.graph import Node
from engine.ir.weight import Weight


def _lacks_values(node: Node) -> bool:
    return any(
        isinstance(value, Weight) and value.missing_file and 0 not in value.shape for value in node.attrs.values()
    )


def find_uncompared_weights(comparison: Comparison) -> list[str]:
    """Return the names of the matched nodes, in subgraphs too, whose weight values are missing on either side."""
    before_nodes = comparison.before.all_nodes
    return [
        node.name
        for node in comparison.after.all_nodes.values()
        if node.id in before_nodes and (_lacks_values(node) or _lacks_values(before_nodes[node.id]))
    ]


def format_uncompared_weights(names: list[str]) -> str:
    return (
        f"Not compared: the values of {format_count(len(names), 'weight')}, which one or both files lack "
        f"({format_list(names, 3)})."
    )
