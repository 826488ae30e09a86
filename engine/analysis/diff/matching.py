"""Match the nodes of two graphs that share no history: by name, and then by structure."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from engine.ir.diff import format_attribute_value
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, NodeId

_COUNTER = re.compile(r"_\d+(\+|$)|^\d+$")  # exporters and compilers number their nodes, and one insertion shifts all

Pairs = dict[NodeId, NodeId]
Key = Callable[["_Side", Node], Hashable]


def match_nodes(before: Graph, after: Graph) -> Pairs:
    """Map the node ids of `before`, including subgraphs, to those of their counterparts in `after`."""
    old, new = _Side(before), _Side(after)
    # Numbered names are trusted only if that explains at least as much as ignoring them does.
    pairs = max((_Matcher(old, new, trust_counters=trust) for trust in (True, False)), key=_Matcher.compute_score).pairs
    for old_id, new_id in list(pairs.items()):
        for name, body in before.nodes[old_id].subgraphs.items():
            if name in after.nodes[new_id].subgraphs:
                pairs.update(match_nodes(body, after.nodes[new_id].subgraphs[name]))
    return pairs


class _Side:
    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.consumers: defaultdict[NodeId, list[Node]] = defaultdict(list)
        self.signatures = {node.id: hash(_get_signature_fields(graph, node)) for node in graph}
        for node in graph:
            for source in dict.fromkeys(node.get_predecessors()):
                self.consumers[source].append(node)

    def get_signature(self, node: Node) -> Hashable:
        return self.signatures[node.id]

    def get_op(self, node: Node) -> Hashable:
        return node.op

    def get_producer_context(self, node: Node) -> Hashable:
        return node.op != CONST and (self.signatures[node.id], *map(self.signatures.get, node.get_predecessors()))

    def get_consumer_context(self, node: Node) -> Hashable:
        consumers = sorted(self.signatures[consumer.id] for consumer in self.consumers[node.id])
        return node.op != CONST and (self.signatures[node.id], *consumers)


def _get_signature_fields(graph: Graph, node: Node) -> Hashable:
    weights = [graph.nodes[port.node].weight for port in node.inputs if port]
    attrs = sorted((key, format_attribute_value(value)) for key, value in node.attrs.items())
    return (*(member.op for member in node.members), *attrs, *(weight.shape for weight in weights if weight))


class _Matcher:
    def __init__(self, old: _Side, new: _Side, *, trust_counters: bool) -> None:
        self._old, self._new = old, new
        self.pairs: Pairs = {}
        self._paired_new_ids: set[NodeId] = set()

        def get_name_key(_: _Side, node: Node) -> Hashable:
            is_trusted = trust_counters or node.op == DATA or not _COUNTER.search(node.name)
            return is_trusted and (node.name, node.op in (CONST, DATA, NET_OUTPUT) and node.op)

        for key in (get_name_key, lambda _, node: node.op in (DATA, NET_OUTPUT) and node.op):
            for old_node, new_node in self._find_equal_keys(key):
                self._add_pair(old_node, new_node)
        self._propagate_pairs(list(self.pairs), _Side.get_signature)
        for context in (_Side.get_producer_context, _Side.get_consumer_context):
            self._seed_pairs(context)
        self._propagate_pairs(list(self.pairs), _Side.get_op)

    def compute_score(self) -> int:
        """Return the number of pairs with equal signatures plus the number of preserved edges."""
        total = 0
        for old_id, new_id in self.pairs.items():
            total += self._old.signatures[old_id] == self._new.signatures[new_id]
            edges = zip(
                self._old.nodes[old_id].get_predecessors(), self._new.nodes[new_id].get_predecessors(), strict=False
            )
            total += sum(self.pairs.get(old_producer) == new_producer for old_producer, new_producer in edges)
        return total

    def _add_pair(self, old_node: Node, new_node: Node) -> bool:
        if old_node.id in self.pairs or new_node.id in self._paired_new_ids:
            return False
        self.pairs[old_node.id] = new_node.id
        self._paired_new_ids.add(new_node.id)
        return True

    def _group_unpaired(
        self, key: Key, old_nodes: Iterable[Node], new_nodes: Iterable[Node]
    ) -> list[tuple[list[Node], list[Node]]]:
        """Group the unpaired nodes by `key`, keeping the truthy keys that occur on both sides."""
        groups: defaultdict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for node in old_nodes:
            if node.id not in self.pairs:
                groups[key(self._old, node)][0].append(node)
        for node in new_nodes:
            if node.id not in self._paired_new_ids:
                groups[key(self._new, node)][1].append(node)
        return [sides for value, sides in groups.items() if value and all(sides)]

    def _find_equal_keys(self, key: Key) -> list[tuple[Node, Node]]:
        groups = self._group_unpaired(key, self._old.nodes.values(), self._new.nodes.values())
        return [pair for sides in groups for pair in zip(*sides, strict=False)]

    def _seed_pairs(self, key: Key) -> None:
        """Seed pairs in regions that no existing pair reaches, starting with the rarest keys."""
        groups = self._group_unpaired(key, self._old.nodes.values(), self._new.nodes.values())
        for old_nodes, new_nodes in sorted(groups, key=lambda sides: len(sides[0]) + len(sides[1])):
            candidates = (node for node in new_nodes if node.id not in self._paired_new_ids)
            for old_node in old_nodes:
                if old_node.id in self.pairs:
                    continue
                new_node = next(candidates, None)
                if new_node and self._add_pair(old_node, new_node):
                    self._propagate_pairs([old_node.id], _Side.get_signature)

    def _propagate_pairs(self, start: list[NodeId], key: Key) -> None:
        """Propagate pairs to producers first, which their slot identifies, then to unambiguous consumers."""
        old, new = self._old, self._new
        upward, downward = deque(start), deque(start)
        while upward or downward:
            if upward:
                node_id = upward.popleft()
                sources = zip(old.nodes[node_id].inputs, new.nodes[self.pairs[node_id]].inputs, strict=False)
                producers = [
                    (old.nodes[old_port.node], new.nodes[new_port.node])
                    for old_port, new_port in sources
                    if old_port and new_port
                ]
                matches = [
                    (old_node, new_node) for old_node, new_node in producers if key(old, old_node) == key(new, new_node)
                ]
            else:
                node_id = downward.popleft()
                groups = self._group_unpaired(key, old.consumers[node_id], new.consumers[self.pairs[node_id]])
                matches = [
                    (old_nodes[0], new_nodes[0])
                    for old_nodes, new_nodes in groups
                    if len(old_nodes) == len(new_nodes) == 1
                ]
            for old_node, new_node in matches:
                if self._add_pair(old_node, new_node):
                    upward.append(old_node.id)
                    downward.append(old_node.id)
