"""Assigning each node a scope (its path of layers), from exporter metadata or else from the graph's structure."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping

from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, NodeId

Scope = tuple[str, ...]

_DYNAMO_KEY = "pkg.torch.onnx.name_scopes"
_MAX_DEPTH = 12
_MIN_BLOCK_OPS = 4
_MIN_RUN_OPS = 8
_MAX_UNGROUPED_UNITS = 3000
_MIN_OPS_FOR_BLOCKS = 80
# A tensor with this many consumers and an edge this long, such as an attention mask, may cross block boundaries.
_MIN_SHARED_CONSUMERS = 4
_LONG_EDGE_OPS = 120


def parse_scope(name: str, metadata: Mapping[str, str]) -> Scope:
    """Parse a node's scope. torch's dynamo exporter puts it in `metadata`; other exporters and GE put it in `name`."""
    if _DYNAMO_KEY not in metadata:
        return tuple(filter(None, name.split("/")[:-1]))[:_MAX_DEPTH]
    module_paths = re.findall(r"'([^']*)'", metadata[_DYNAMO_KEY])[:-1]
    if not any(module_paths):
        return ()
    # "layers.3" is one component, as it is in the older exporter's names.
    return tuple(re.split(r"\.(?!\d+(?:\.|$))", module_paths[-1]))[:_MAX_DEPTH]


def complete_scopes(graph: Graph) -> Graph:
    """Infer missing scopes: as blocks if a large graph has almost none, and otherwise from each node's consumers."""
    ops = [node for node in graph if node.op not in (CONST, DATA, NET_OUTPUT)]
    is_large = len(ops) > _MIN_OPS_FOR_BLOCKS
    if is_large and sum(bool(node.scope) for node in ops) < len(ops) / 10:
        scopes = _group_by_index_range(ops, _find_blocks(ops))
    else:
        scopes = _inherit_consumer_scopes(graph)
        if is_large:
            scopes.update(_group_op_runs({node.id: scopes.get(node.id, node.scope) for node in ops}))
    nodes = {node.id: node for node in graph}
    for node_id, scope in scopes.items():
        nodes[node_id] = nodes[node_id].with_inputs_and_scope(nodes[node_id].inputs, scope)
    return Graph(graph.name, nodes)


def _inherit_consumer_scopes(graph: Graph) -> dict[NodeId, Scope]:
    """Give each auxiliary op without a scope the innermost scope that contains all its consumers."""
    consumer_scopes: dict[NodeId, Scope] = {}
    scopes = {}
    for node in reversed(list(graph)):
        scope = node.scope
        if not scope and node.op not in (CONST, DATA) and consumer_scopes.get(node.id) and _is_auxiliary(graph, node):
            scope = scopes[node.id] = consumer_scopes[node.id]
        for producer_id in node.get_predecessors():
            pairs = zip(consumer_scopes.get(producer_id, scope), scope, strict=False)
            consumer_scopes[producer_id] = tuple(
                component for component, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
            )
    return scopes


def _is_auxiliary(graph: Graph, node: Node) -> bool:
    """Return whether `node` only transforms constants, or was created without a scope by an ONNX optimizer."""
    return node.name.startswith("node_") or all(graph.nodes[source].op == CONST for source in node.get_predecessors())


def _group_op_runs(scopes: Mapping[NodeId, Scope]) -> dict[NodeId, Scope]:
    """Create a scope for each long run of ops between the layers of a module, such as the ops that build a mask."""
    direct_counts = Counter(scopes.values())
    descendant_counts: Counter[Scope] = Counter()
    for scope, count in direct_counts.items():
        descendant_counts.update({scope[:depth]: count for depth in range(len(scope))})
    new_scopes: dict[NodeId, Scope] = {}
    group_counts: Counter[Scope] = Counter()
    for scope, run in itertools.groupby(scopes, scopes.__getitem__):
        node_ids = list(run)
        if len(node_ids) >= _MIN_RUN_OPS and descendant_counts[scope] > 3 * direct_counts[scope]:
            group_counts[scope] += 1
            label = "other ops" if group_counts[scope] == 1 else f"other ops {group_counts[scope]}"
            new_scopes.update(dict.fromkeys(node_ids, (*scope, label)))
    return new_scopes


def _find_blocks(ops: list[Node]) -> dict[NodeId, Scope]:
    """Split `ops` into blocks, each of which ends at an op that no edge bypasses."""
    op_indices = {node.id: index for index, node in enumerate(ops)}
    consumer_indices: list[list[int]] = [[] for _ in ops]
    for index, node in enumerate(ops):
        for producer_id in node.get_predecessors():
            if producer_id in op_indices:
                consumer_indices[op_indices[producer_id]].append(index)
    scopes: dict[NodeId, Scope] = {}
    block_numbers = itertools.count()
    block_start = last_consumer_index = 0
    for index, consumers in enumerate(consumer_indices):
        if last_consumer_index <= index:
            if _MIN_BLOCK_OPS <= index + 1 - block_start <= len(ops) / 2:
                scope = (f"block.{next(block_numbers)}",)
                scopes.update(dict.fromkeys((node.id for node in ops[block_start : index + 1]), scope))
            block_start = index + 1
        is_shared = len(consumers) >= _MIN_SHARED_CONSUMERS and consumers[-1] - index > _LONG_EDGE_OPS
        if consumers and not is_shared:
            last_consumer_index = max(last_consumer_index, consumers[-1])
    return scopes


def _group_by_index_range(ops: list[Node], blocks: dict[NodeId, Scope]) -> dict[NodeId, Scope]:
    """Group the top-level blocks and ops by their index in `ops`, if there are too many to display."""
    units = [list(run) for _, run in itertools.groupby(ops, lambda node: blocks.get(node.id) or node.id)]
    if len(units) <= _MAX_UNGROUPED_UNITS:
        return blocks
    scopes: dict[NodeId, Scope] = {}
    group_size = math.isqrt(len(units))
    for start in range(0, len(units), group_size):
        nodes = list(itertools.chain(*units[start : start + group_size]))
        label = f"ops {len(scopes) + 1:,} to {len(scopes) + len(nodes):,}"
        scopes.update({node.id: (label, *blocks.get(node.id, ())) for node in nodes})
    return scopes
