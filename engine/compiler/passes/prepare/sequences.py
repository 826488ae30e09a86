"""Eliminating sequences whose items are known at compile time, so that their consumers read plain tensors."""

import numpy as np

from engine.compiler.rewrite.node_builder import NodeBuilder
from engine.ir.editor import Editor
from engine.ir.graph import Node, Port
from engine.ir.tensor import UNKNOWN_RANK, UNKNOWN_TENSOR, Array
from engine.ops.registry import get_attr
from engine.ops.sequences import compute_part_sizes

_RULE = "SequenceRemovePass"


class SequenceEliminator:
    """Visits the sequence ops of one graph in topological order. Producers left without consumers are dead code."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._items_by_sequence: dict[Port | None, list[Port]] = {}

    def track_producer(self, node: Node) -> None:
        """Record the items of the sequence that `node` returns, if they are known."""
        if node.op in ("SequenceEmpty", "SequenceConstruct"):
            self._items_by_sequence[node.get_port()] = [port for port in node.inputs if port]
            return
        input_items = self._items_by_sequence.get(node.inputs[0])
        position_slot = 2 if node.op == "SequenceInsert" else 1
        if input_items is None or not self._is_constant_or_omitted(node, position_slot):
            return
        items = list(input_items)
        position = self._load_input(node, position_slot)
        if node.op == "SequenceInsert":
            items.insert(len(items) if position is None else position.item(), node.get_input(1))
        else:
            index = -1 if position is None else position.item()
            if not -len(items) <= index < len(items):
                return
            del items[index]
        self._items_by_sequence[node.get_port()] = items

    def replace_split(self, node: Node) -> list[Node]:
        """Replace the SplitToSequence `node` with a Split if its parts are known. Return the new nodes, if any."""
        shape = self._editor.get_desc(node.get_input(0)).origin_shape
        axis = get_attr(node, "axis")
        if shape == UNKNOWN_RANK or not -len(shape) <= axis < len(shape) or not self._is_constant_or_omitted(node, 1):
            return []
        split = self._load_input(node, 1)
        has_equal_parts = split is None or not split.ndim
        if has_equal_parts and (shape[axis] < 1 or (split is not None and split < 1)):
            return []
        sizes = compute_part_sizes(shape[axis], split)
        reason = f"The {len(sizes)} parts of {node.name} are known, so it becomes a Split."
        with self._editor.rewrite(_RULE, reason) as rewrite:
            builder = NodeBuilder(self._editor, node, rewrite)
            split_node = builder.add_node(
                "Split",
                "split",
                (node.get_input(0), np.array(sizes)),
                attrs={"axis": axis, "num_outputs": len(sizes)},
                outputs=(UNKNOWN_TENSOR,) * len(sizes),
            )
            parts = list(map(split_node.get_port, range(len(sizes))))
            if split is None and not get_attr(node, "keepdims"):
                parts = [
                    builder.add_op("Squeeze", f"part_{index}", part, axes=(axis,)) for index, part in enumerate(parts)
                ]
            sequence = builder.add_op("SequenceConstruct", "parts", *parts)
            rewrite.replace([node], {node.get_port(): sequence}, replacement_id=sequence.node)
        return builder.nodes

    def replace_consumer(self, node: Node) -> list[Node] | None:
        """Replace `node`, which reads a sequence, with tensor ops. Return the new nodes, or None if it is kept."""
        items = self._items_by_sequence.get(node.inputs[0])
        if items is None or not self._is_constant_or_omitted(node, 1):
            return None
        position = self._load_input(node, 1)
        if not items or (position is not None and not -len(items) <= position.item() < len(items)):
            return None
        with self._editor.rewrite(_RULE, f"The items of the sequence that {node.name} reads are known.") as rewrite:
            builder = NodeBuilder(self._editor, node, rewrite)
            if position is not None:
                result = items[position.item()]
            elif node.op == "SequenceLength":
                result = builder.add_constant("length", np.array(len(items)))
            else:
                axis = node.attrs["axis"]
                if get_attr(node, "new_axis"):
                    items = [
                        builder.add_op("Unsqueeze", f"item_{index}", item, axes=(axis,))
                        for index, item in enumerate(items)
                    ]
                result = builder.add_op("Concat", "concat", *items, axis=axis)
            rewrite.replace([node], {node.get_port(): result}, replacement_id=result.node)
        return builder.nodes

    def _is_constant_or_omitted(self, node: Node, slot: int) -> bool:
        return slot >= len(node.inputs) or node.inputs[slot] is None or bool(self._editor.get_weight(node.inputs[slot]))

    def _load_input(self, node: Node, slot: int) -> Array | None:
        weight = self._editor.get_weight(node.inputs[slot]) if slot < len(node.inputs) else None
        return weight.load() if weight else None
