"""Dead code elimination, constant deduplication and common subexpression elimination."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Node
from engine.ir.tensor import Array
from engine.ir.weight import Weight
from engine.ops.collectives import is_collective
from engine.options.compile_options import Options

CSE_RULE = "CommonSubexpressionEliminationPass"
_SAME_CONST_RULE = "RemoveSameConstPass"
_PREFIX_LENGTH = 256
_CHUNK_LENGTH = 1 << 16
_MAX_BUCKET_SIZE = 8


def remove_dead_code(editor: Editor, _: Options) -> None:
    for node in reversed(editor):
        if node.op not in (DATA, NET_OUTPUT) and not editor.is_used(node) and not is_collective(node):
            with editor.rewrite("PrunePass", f"No output of the model depends on {node.name}.") as rewrite:
                rewrite.remove(node)


def _merge_node(editor: Editor, duplicate: Node, original: Node, rule: str, reason: str) -> None:
    replacements = {duplicate.get_port(output): original.get_port(output) for output in range(len(duplicate.outputs))}
    with editor.rewrite(rule, reason) as rewrite:
        rewrite.replace([duplicate], replacements, replacement_id=original.id)


@pass_rule(_SAME_CONST_RULE, "Equal constants are stored once.")
def merge_constants(editor: Editor, _: Options) -> None:
    """Merge equal constants. A large weight is read only up to its first difference, and a computed one is not read."""
    buckets: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in editor.iter_nodes_by_op(CONST):
        weight = node.attrs["value"]
        read_raw = None if weight.is_small else weight.map_raw_bytes
        fingerprint = read_raw()[:_PREFIX_LENGTH].tobytes() if read_raw else weight.get_equality_key()
        bucket = buckets[node.outputs, node.control_inputs, fingerprint]
        for candidate in bucket:
            if not read_raw or _are_equal(candidate.attrs["value"].map_raw_bytes(), read_raw()):
                reason = f"{node.name} holds the same value as {candidate.name}."
                _merge_node(editor, node, candidate, _SAME_CONST_RULE, reason)
                break
        else:
            if len(bucket) < _MAX_BUCKET_SIZE:
                bucket.append(node)


def _are_equal(left: Array, right: Array) -> bool:
    chunks = (slice(start, start + _CHUNK_LENGTH) for start in range(0, len(left), _CHUNK_LENGTH))
    return all(np.array_equal(left[chunk], right[chunk]) for chunk in chunks)


@pass_rule(CSE_RULE, "Nodes with the same op, inputs and attributes are merged.")
def merge_duplicates(editor: Editor, _: Options) -> None:
    originals: dict[Hashable, Node] = {}
    for node in editor:
        if node.op in (DATA, NET_OUTPUT, CONST) or node.subgraphs or is_collective(node):
            continue
        attrs = frozenset(
            (name, value.get_equality_key() if isinstance(value, Weight) else value)
            for name, value in node.attrs.items()
        )
        original = originals.setdefault((node.op, node.inputs, node.control_inputs, node.outputs, attrs), node)
        if original is not node:
            _merge_node(editor, node, original, CSE_RULE, f"{node.name} computes the same result as {original.name}.")
