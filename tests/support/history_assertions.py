"""Assert that replaying each stage's events reproduces its graph."""

import itertools

from engine.ir.events import replay_events
from engine.ir.graph import Graph


def assert_events_explain_every_stage(history):
    for before, after in itertools.pairwise(history):
        replayed = replay_events(before.graph.nodes, after.events)
        nodes = {node.id: node for node in Graph("", replayed).iter_all_nodes()}
        assert (replayed.keys(), nodes.keys()) == (after.graph.nodes.keys(), after.all_nodes.keys()), after.name
        for node in after.graph.iter_all_nodes():
            fields = set(node.__slots__) - {"subgraphs"}
            assert all(getattr(nodes[node.id], name) == getattr(node, name) for name in fields), node.name
