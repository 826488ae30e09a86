"""Count the ops of two sets of nodes by type, and the parameters that a set of nodes reads."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node


@dataclass(frozen=True)
class OpTypeCount:
    type_name: str
    before_count: int
    after_count: int

    @property
    def change(self) -> int:
        return self.after_count - self.before_count


def count_op_types(
    before_nodes: Iterable[Node], after_nodes: Iterable[Node], get_type_name: Callable[[Node], str]
) -> list[OpTypeCount]:
    """Return a record for each op type: first those whose count changed, then by descending `after_count`."""
    before_counts = Counter(map(get_type_name, _iter_ops(before_nodes)))
    after_counts = Counter(map(get_type_name, _iter_ops(after_nodes)))
    counts = [OpTypeCount(name, before_counts[name], after_counts[name]) for name in before_counts | after_counts]
    return sorted(counts, key=lambda count: (count.change == 0, -count.after_count, count.type_name))


def count_parameters(graph: Graph, nodes: Iterable[Node]) -> int:
    """Return the element count of the weights of `graph` that `nodes` read. A shared weight counts once."""
    weights = {graph.nodes[port.node].weight for node in nodes for port in node.inputs if port}
    return sum(math.prod(weight.shape) for weight in weights if weight)


def _iter_ops(nodes: Iterable[Node]) -> Iterator[Node]:
    """Include the ops in bodies, as `compile --json` does: with gears, all ops of the model are in bodies."""
    for node in nodes:
        if node.op not in (CONST, DATA, NET_OUTPUT):
            yield node
        for body in node.bodies.values():
            yield from _iter_ops(body)
