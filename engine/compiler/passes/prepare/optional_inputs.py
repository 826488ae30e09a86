"""Inputs that have an initializer as their default value.

Many exporters list every weight as such an input, so each one is a foldable constant until a caller provides it.
"""

from collections.abc import Container
from dataclasses import replace

from engine.ir.graph import DATA, Graph, Node
from engine.ir.marks import OPTIONAL_INPUTS


def get_constant_inputs(graph: Graph) -> dict[str, Node]:
    """Return, by name, the Data node of each optional input that `graph` holds as a constant."""
    return {node.name: node for node in graph.output.marks.get(OPTIONAL_INPUTS, ())}


def expose_optional_inputs(graph: Graph, names: Container[str]) -> Graph:
    """Return the imported `graph` with Data nodes, after its other inputs, for the optional inputs in `names`."""
    candidates = get_constant_inputs(graph).values()
    if not (selected := [node for node in candidates if node.name in names]):
        return graph
    exposed = {
        node.id: replace(node, attrs={**node.attrs, "index": index})
        for index, node in enumerate(selected, start=len(graph.inputs))
    }
    remaining = tuple(node for node in candidates if node.id not in exposed)
    output = replace(graph.output, marks={**graph.output.marks, OPTIONAL_INPUTS: remaining})
    other_nodes = (node for node in graph if node.op != DATA and node.id not in exposed and node.id != output.id)
    return Graph.from_nodes(graph.name, (*graph.inputs, *exposed.values(), *other_nodes, output))
