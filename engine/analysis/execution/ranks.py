"""Locate the model of each rank of a collective, and evaluate all ranks as one reference graph."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from engine.analysis.accuracy.reference import Comparison, Reference, Selections
from engine.ir.graph import DATA, NET_OUTPUT, Graph, Node, Port
from engine.ir.tensor import Array
from engine.ops.collectives import bind_to_rank, is_collective, match_collectives


def count_ranks(graph: Graph) -> int:
    """Return the number of ranks, or 0 if `graph` has no collective."""
    return max((node.attrs["rank_size"] for node in graph.iter_all_nodes() if is_collective(node)), default=0)


def get_rank_model_path(first: str, rank: int) -> str:
    """Return the path `first` with its last `rank0` renumbered to `rank`, or unchanged if it has none."""
    return re.sub(
        r"(?i)(.*rank[_-]?)0+(?![0-9])", lambda match: f"{match[1]}{rank:0{len(match[0]) - len(match[1])}}", first
    )


def compare_ranks(
    sources: Sequence[Graph],
    feeds: Sequence[Mapping[str, Array]],
    outputs: Sequence[Mapping[str, Array]],
    selections: Sequence[Selections],
    tolerance: float,
    tick: Callable[[], None],
) -> list[Comparison]:
    """Compare each rank's `outputs` with one graph in which a collective reads the operands of all ranks."""
    if len(sources) > 1:
        graph, inputs = _join_ranks(sources, feeds)
    else:
        graph = sources[0]
        inputs = [feeds[0][node.name] for node in graph.inputs]
    reference = Reference(graph, inputs, tick)
    indices = itertools.count()
    joined_selections = {
        node_id * len(sources) + rank: calls
        for rank, rank_selections in enumerate(selections)
        for node_id, calls in rank_selections.items()
    }
    return [
        reference.compare(
            {next(indices): rank_outputs[name] for name in source.output.attrs["names"]}, joined_selections, tolerance
        )
        for source, rank_outputs in zip(sources, outputs, strict=True)
    ]


def _join_ranks(sources: Sequence[Graph], feeds: Sequence[Mapping[str, Array]]) -> tuple[Graph, list[Array]]:
    count = len(sources)
    collective_keys = match_collectives(sources)
    nodes: list[Node] = []
    input_values: list[Array] = []
    results: list[Port | None] = []

    def renumber_port(port: Port | None, rank: int) -> Port | None:
        return port and Port(port.node * count + rank, port.output)

    operands = [
        {
            key: renumber_port(graph.nodes[node_id].get_input(0), rank)
            for node_id, key in collective_keys[rank].items()
            if node_id in graph.nodes
        }
        for rank, graph in enumerate(sources)
    ]
    for rank, graph in enumerate(sources):
        results += (renumber_port(port, rank) for port in graph.output.inputs)
        for node in graph:
            if node.op == NET_OUTPUT:
                continue
            joined_node = replace(
                node,
                id=node.id * count + rank,
                inputs=tuple(renumber_port(port, rank) for port in node.inputs),
                control_inputs=(),
            )
            if node.op == DATA:
                joined_node = replace(joined_node, attrs={"index": len(input_values)})
                input_values.append(feeds[rank][node.name])
            elif key := collective_keys[rank].get(node.id):
                joined_node = replace(
                    bind_to_rank(joined_node, rank, count),
                    inputs=tuple(rank_operands.get(key) for rank_operands in operands),
                )
            nodes.append(joined_node)
    names = [name for graph in sources for name in graph.output.attrs["names"]]
    output = replace(
        sources[0].output,
        id=sources[0].output.id * count,
        inputs=tuple(results),
        control_inputs=(),
        attrs={"names": names},
    )
    return Graph.from_nodes("ranks", [*nodes, output]), input_values
