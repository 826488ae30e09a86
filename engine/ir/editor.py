"""The only API that changes a graph. Every edit is recorded with a rule and a reason."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine.ir.events import BodyKey, Event, NodeReplacement, Rewire
from engine.ir.graph import CONST, Graph, Node, NodeId, Port, remap_node_ids, sort_nodes
from engine.ir.marks import KEEP_DTYPE
from engine.ir.tensor import TensorDesc
from engine.ir.weight import Weight

Use = tuple[NodeId, int]  # a consumer and its input slot


@dataclass
class _Counter:
    """Like `itertools.count`, but the next value can be read without consuming it."""

    next_value: int = 0

    def __next__(self) -> int:
        self.next_value += 1
        return self.next_value - 1


class Editor:
    """A working copy of a graph. `commit` returns the next snapshot and the events that explain it."""

    def __init__(self, graph: Graph, parent: Editor | None = None, body_key: BodyKey = None) -> None:
        self.snapshot = graph
        self.body_key = body_key
        self.root: Editor = parent.root if parent else self
        self.name_counter: _Counter = (
            parent.name_counter if parent else _Counter()
        )  # suffixes for the names of new nodes
        self._ids: _Counter = parent._ids if parent else _Counter(max(node.id for node in graph.iter_all_nodes()) + 1)
        self._events: list[Event] = parent._events if parent else []
        self._nodes = dict(graph.nodes)
        self._body_editors: dict[tuple[NodeId, str], Editor] = {}
        self._is_edited = False
        self._uses: defaultdict[Port, dict[Use, None]] = defaultdict(dict)
        self._uses_sorted_for = graph
        self._control_successors: defaultdict[NodeId, set[NodeId]] = defaultdict(set)
        # Rebuilding a node for each rewired input would be quadratic on a wide Concat.
        self._pending_inputs: dict[NodeId, list[Port | None]] = {}
        # A replacement takes the position of the replaced node in the next snapshot.
        self._replacement_ids: dict[NodeId, NodeId] = {}
        self._requested_order: list[NodeId] | None = None
        self._op_index: dict[str, list[tuple[int, NodeId]]] | None = None  # op -> (snapshot position, id)
        for node in graph:
            self._link_node(node)

    def create_checkpoint(self) -> tuple[int, int]:
        """Return the next node id and name suffix, from which `resume` creates an equivalent editor."""
        self._sort_uses()
        return self._ids.next_value, self.name_counter.next_value

    def _sort_uses(self) -> None:
        """Sort the uses of each port into snapshot order, which is the order that a new editor would have."""
        if self._uses_sorted_for is not self.snapshot:
            self._uses_sorted_for = self.snapshot
            positions = {node_id: index for index, node_id in enumerate(self.snapshot.nodes)}
            shared_ports = [port for port, uses in self._uses.items() if len(uses) > 1]
            for port in shared_ports:
                self._uses[port] = dict.fromkeys(sorted(self._uses[port], key=lambda use: (positions[use[0]], use[1])))
        for body_editor in self._body_editors.values():
            body_editor._sort_uses()

    @staticmethod
    def resume(graph: Graph, checkpoint: tuple[int, int]) -> Editor:
        """Create an editor for `graph` whose counters continue from `checkpoint`."""
        editor = Editor(graph)
        editor._ids, editor.name_counter = map(_Counter, checkpoint)
        return editor

    def __getitem__(self, node_id: NodeId) -> Node:
        if node_id in self._pending_inputs:
            self._apply_pending_inputs(node_id)
        return self._nodes[node_id]

    def __contains__(self, node_id: NodeId) -> bool:
        return node_id in self._nodes

    def __iter__(self) -> Iterator[Node]:
        """Iterate in order over the nodes of the last snapshot that still exist, each in its current state."""
        return (self[node_id] for node_id in self.snapshot.nodes if node_id in self._nodes)

    def __reversed__(self) -> Iterator[Node]:
        return (self[node_id] for node_id in reversed(list(self.snapshot.nodes)) if node_id in self._nodes)

    def iter_nodes_by_op(self, *ops: str) -> Iterator[Node]:
        """Iterate like `__iter__`, over the nodes whose op is in `ops` both in the snapshot and now."""
        if self._op_index is None:
            self._op_index = defaultdict(list)
            for position, node in enumerate(self.snapshot):
                self._op_index[node.op].append((position, node.id))
        matches = sorted(entry for op in set(ops) for entry in self._op_index.get(op, ()))
        return (self[node_id] for _, node_id in matches if node_id in self._nodes and self._nodes[node_id].op in ops)

    def reorder(self, order: Iterable[NodeId]) -> None:
        """Sort the next snapshot in `order`, as far as the edges allow."""
        self._requested_order = list(order)
        self._is_edited = True

    def get_current_nodes(self) -> list[Node]:
        """Return all nodes, including those added since the last snapshot, in unspecified order."""
        return [self[node_id] for node_id in self._nodes]

    def get_body_editor(self, owner: Node, name: str) -> Editor:
        """Return the editor of subgraph `name`. It shares this editor's events; `commit` updates `owner`."""
        key = (owner.id, name)
        if key not in self._body_editors:
            self._body_editors[key] = Editor(owner.subgraphs[name], self, key)
        return self._body_editors[key]

    def iter_editors(self) -> Iterator[Editor]:
        """Yield this editor, then recursively the editors of the bodies that exist when iteration resumes."""
        yield self
        owners = [node for node in self._nodes.values() if node.subgraphs]
        for owner in owners:
            for name in owner.bodies:
                yield from self.get_body_editor(owner, name).iter_editors()

    def get_desc(self, port: Port) -> TensorDesc:
        return self._nodes[port.node].outputs[port.output]

    def get_weight(self, port: Port | None) -> Weight | None:
        """Return the value of `port` if a Const node produces it."""
        return self._nodes[port.node].weight if port else None

    def get_uses(self, port: Port) -> list[Use]:
        return list(self._uses.get(port, ()))

    def count_uses(self, port: Port) -> int:
        return len(self._uses.get(port, ()))

    def get_consumers(self, node: Node) -> list[Node]:
        """Return the distinct consumers of the outputs of `node`."""
        ports = (node.get_port(output) for output in range(len(node.outputs)))
        consumer_ids = dict.fromkeys(use[0] for port in ports for use in self.get_uses(port))
        return [self[consumer_id] for consumer_id in consumer_ids]

    def find_external_consumer(self, node: Node, node_ids: Container[NodeId]) -> Node | None:
        """Return the first consumer of `node` that is not in `node_ids`. Its `inputs` may be stale."""
        for output in range(len(node.outputs)):
            for consumer_id, _ in self._uses.get(node.get_port(output), ()):
                if consumer_id not in node_ids:
                    return self._nodes[consumer_id]
        return None

    def get_control_successors(self, node: Node) -> list[Node]:
        """Return the nodes that have a control edge from `node`, sorted by id."""
        return [self[successor_id] for successor_id in sorted(self._control_successors.get(node.id, ()))]

    def is_used(self, node: Node) -> bool:
        """Return whether `node` has an outgoing data edge or control edge."""
        has_consumer = any(self._uses.get(node.get_port(output)) for output in range(len(node.outputs)))
        return has_consumer or bool(self._control_successors.get(node.id))

    def allocate_id(self) -> NodeId:
        return next(self._ids)

    def rewrite(self, rule: str, reason: str) -> Rewrite:
        """Return a context manager that records its edits as one event."""
        return Rewrite(self, rule, reason)

    def decide(self, rule: str, nodes: Iterable[NodeId], reason: str) -> None:
        """Record a decision about `nodes` that does not change the graph."""
        self._record_event(Event("decision", rule, reason, tuple(nodes), body_key=self.body_key))

    def refuse(self, rule: str, nodes: Iterable[NodeId], reason: str) -> None:
        """Record why `rule` was not applied to `nodes`."""
        self._record_event(Event("refusal", rule, reason, tuple(nodes), body_key=self.body_key))

    def commit(self) -> tuple[Graph, tuple[Event, ...]]:
        """Return a new snapshot and the events since the previous commit."""
        events = tuple(self._events)
        self._events.clear()
        self._take_snapshot()
        return self.snapshot, events

    def _take_snapshot(self) -> None:
        for (owner_id, name), body_editor in list(self._body_editors.items()):
            if owner_id not in self._nodes or name not in self._nodes[owner_id].subgraphs:
                del self._body_editors[owner_id, name]
                continue
            body_editor._take_snapshot()
            owner = self[owner_id]
            if owner.subgraphs[name] is not body_editor.snapshot:
                self._nodes[owner_id] = replace(owner, subgraphs={**owner.subgraphs, name: body_editor.snapshot})
                self._is_edited = True
        if not self._is_edited:
            return
        for node_id in list(self._pending_inputs):
            self._apply_pending_inputs(node_id)
        previous_order = self._requested_order or self.snapshot.nodes
        preferred_order = (self._replacement_ids.get(node_id, node_id) for node_id in previous_order)
        order = itertools.chain((node_id for node_id in preferred_order if node_id in self._nodes), self._nodes)
        self.snapshot = Graph(self.snapshot.name, sort_nodes(self._nodes, order))
        self._replacement_ids.clear()
        self._is_edited = False
        self._requested_order = None
        self._op_index = None

    def _apply_pending_inputs(self, node_id: NodeId) -> None:
        self._nodes[node_id] = replace(self._nodes[node_id], inputs=tuple(self._pending_inputs.pop(node_id)))

    def _record_event(self, event: Event) -> None:
        assert event.rule and event.reason, "every event needs a rule and a reason"
        self._events.append(event)
        if event.steps:
            self._is_edited = True

    def _replace_node(self, old: Node | None, new: Node | None) -> NodeReplacement:
        has_same_edges = old and new and old.inputs is new.inputs and old.control_inputs is new.control_inputs
        if old and not has_same_edges:
            self._unlink_node(old)
        if new:
            self._nodes[new.id] = new
            if not has_same_edges:
                self._link_node(new)
        elif old:
            del self._nodes[old.id]
        return NodeReplacement(old, new)

    def _rewire_input(self, use: Use, old: Port, new: Port) -> Rewire:
        node_id, slot = use
        if node_id not in self._pending_inputs:
            self._pending_inputs[node_id] = list(self._nodes[node_id].inputs)
        self._pending_inputs[node_id][slot] = new
        del self._uses[old][use]
        self._uses[new][use] = None
        return Rewire(node_id, slot, old, new)

    def _link_node(self, node: Node) -> None:
        for slot, port in enumerate(node.inputs):
            if port:
                self._uses[port][node.id, slot] = None
        for source in node.control_inputs:
            self._control_successors[source].add(node.id)

    def _unlink_node(self, node: Node) -> None:
        for slot, port in enumerate(node.inputs):
            if port:
                del self._uses[port][node.id, slot]
        for source in node.control_inputs:
            self._control_successors[source].discard(node.id)


class Rewrite:
    """The edits that one reason explains. Use it in a `with` block, which records them as one event."""

    def __init__(self, editor: Editor, rule: str, reason: str) -> None:
        self._editor = editor
        self._rule = rule
        self._reason = reason
        self._steps: list[NodeReplacement | Rewire] = []
        self._affected_ids: dict[NodeId, None] = {}
        self._merged: list[tuple[NodeId, NodeId]] = []
        self._derived: list[tuple[NodeId, NodeId]] = []
        self._is_copy = False

    def __enter__(self) -> Rewrite:
        return self

    def __exit__(self, *_: object) -> None:
        event = Event(
            "rewrite",
            self._rule,
            self._reason,
            tuple(sorted(self._affected_ids, key=self._is_constant)),
            tuple(self._steps),
            tuple(self._merged),
            tuple(self._derived),
            self._editor.body_key,
            self._is_copy,
        )
        self._editor._record_event(event)

    def add(
        self,
        op: str,
        name: str,
        *,
        origin: Node,
        inputs: tuple[Port | None, ...] = (),
        outputs: tuple[TensorDesc, ...] = (),
        attrs: Mapping[str, Any] | None = None,
        scope: tuple[str, ...] | None = None,
        input_descs: tuple[TensorDesc | None, ...] = (),
        engine: str = "",
        control_inputs: tuple[NodeId, ...] = (),
        subgraphs: Mapping[str, Graph] | None = None,
        marks: Mapping[str, Any] | None = None,
    ) -> Node:
        """Add a node that is derived from `origin`. `scope` defaults to the scope of `origin`."""
        node = Node(
            self._editor.allocate_id(),
            name,
            op,
            inputs,
            outputs,
            {} if attrs is None else attrs,
            origin.scope if scope is None else scope,
            input_descs,
            engine,
            control_inputs,
            {} if subgraphs is None else subgraphs,
            {} if marks is None else marks,
        )
        return self.insert_node(node, origin)

    def insert_node(self, node: Node, origin: Node | None = None) -> Node:
        """Insert `node` with its existing id: a new node, or one from a body whose owner this rewrite removes."""
        if origin:
            self._derived.append((node.id, origin.id))
        self._replace_node(None, node)
        return node

    def copy_graph(self, graph: Graph, suffix: str) -> tuple[Graph, dict[NodeId, NodeId]]:
        """Return a copy of `graph` for use as a body, and the mapping from original ids to new ids."""
        new_ids = {node.id: self._editor.allocate_id() for node in graph.iter_all_nodes()}
        self._derived += ((new_id, old_id) for old_id, new_id in new_ids.items())
        self._is_copy = True
        return remap_node_ids(graph, new_ids.__getitem__, suffix), new_ids

    def add_constant(
        self, name: str, weight: Weight, desc: TensorDesc | None = None, *, origin: Node, **attrs: Any
    ) -> Port:
        """Add a Const node that holds `weight`, and return its output port."""
        outputs = (desc or TensorDesc.from_origin(weight.dtype, weight.shape),)
        return self.add(CONST, name, origin=origin, outputs=outputs, attrs={"value": weight, **attrs}).get_port()

    def update(
        self,
        node: Node,
        *,
        name: str | None = None,
        op: str | None = None,
        inputs: tuple[Port | None, ...] | None = None,
        outputs: tuple[TensorDesc, ...] | None = None,
        attrs: Mapping[str, Any] | None = None,
        scope: tuple[str, ...] | None = None,
        input_descs: tuple[TensorDesc | None, ...] | None = None,
        engine: str | None = None,
        control_inputs: tuple[NodeId, ...] | None = None,
        subgraphs: Mapping[str, Graph] | None = None,
        marks: Mapping[str, Any] | None = None,
    ) -> Node:
        """Set the fields of `node` whose arguments are not None. Constants that become unused are removed."""
        old = self._editor[node.id]
        new = Node(
            old.id,
            old.name if name is None else name,
            old.op if op is None else op,
            old.inputs if inputs is None else inputs,
            old.outputs if outputs is None else outputs,
            old.attrs if attrs is None else attrs,
            old.scope if scope is None else scope,
            old.input_descs if input_descs is None else input_descs,
            old.engine if engine is None else engine,
            old.control_inputs if control_inputs is None else control_inputs,
            old.subgraphs if subgraphs is None else subgraphs,
            old.marks if marks is None else marks,
        )
        self._replace_node(old, new)
        if inputs is not None:
            self._remove_unused_constants(old, new.id)
        return new

    def set_mark(self, node: Node, key: str, value: Any = True) -> Node:
        """Set `node.marks[key]` to `value`."""
        return self.update(node, marks={**self._editor[node.id].marks, key: value})

    def rewire(self, use: Use, old: Port, new: Port) -> None:
        self._steps.append(self._editor._rewire_input(use, old, new))

    def replace(self, nodes: Iterable[Node], ports: Mapping[Port, Port], replacement_id: NodeId) -> None:
        """Rewire all uses of each key of `ports` to its value, then remove `nodes`, which lists consumers first."""
        for old, new in ports.items():
            for use in self._editor.get_uses(old):
                self.rewire(use, old, new)
            if any(new_id == replacement_id for new_id, _ in self._derived):
                self._editor._replacement_ids[old.node] = replacement_id
        for node in nodes:
            self.remove(node, replacement_id)

    def remove(self, node: Node, replacement_id: NodeId | None = None) -> None:
        """Remove a node without consumers. The node `replacement_id` inherits its work and its control edges."""
        node = self._editor[node.id]
        if replacement_id is not None:
            self._merged.append((node.id, replacement_id))
            if replacement_id in self._editor:
                self._transfer_control_edges(node, replacement_id)
                if KEEP_DTYPE in node.marks:
                    replacement = self._editor[replacement_id]
                    if replacement.inputs and not replacement.engine:
                        self.set_mark(replacement, KEEP_DTYPE, node.marks[KEEP_DTYPE])
        assert not self._editor.is_used(node), f"{self._rule} removed {node.name}, which is still read"
        self._replace_node(node, None)
        self._remove_unused_constants(node, replacement_id)

    def remove_keeping_constants(self, node: Node, replacement_id: NodeId) -> None:
        """Remove `node` but keep its constants. The caller must already have handled its control edges."""
        self._merged.append((node.id, replacement_id))
        self._replace_node(self._editor[node.id], None)

    def _transfer_control_edges(self, node: Node, replacement_id: NodeId) -> None:
        editor = self._editor
        if node.control_inputs:
            target_ids = [replacement_id]
            if replacement_id in node.get_predecessors():
                # A bypassed node is replaced by its own producer, so its consumers inherit its control inputs.
                target_ids = [step.node for step in self._steps if isinstance(step, Rewire) and step.node in editor]
            for target_id in dict.fromkeys(target_ids):
                self._set_control_inputs(editor[target_id], (*editor[target_id].control_inputs, *node.control_inputs))
        for successor in editor.get_control_successors(node):
            remaining_ids = (source for source in successor.control_inputs if source != node.id)
            self._set_control_inputs(successor, (*remaining_ids, replacement_id, *node.control_inputs))

    def _set_control_inputs(self, node: Node, source_ids: Iterable[NodeId]) -> None:
        self.update(node, control_inputs=tuple(source for source in dict.fromkeys(source_ids) if source != node.id))

    def _remove_unused_constants(self, consumer: Node, replacement_id: NodeId | None) -> None:
        editor = self._editor
        for port in consumer.inputs:
            if port and port.node in editor and editor.get_weight(port) and not editor.is_used(editor[port.node]):
                self.remove(editor[port.node], replacement_id)

    def _replace_node(self, old: Node | None, new: Node | None) -> None:
        self._steps.append(self._editor._replace_node(old, new))
        node = new or old
        assert node is not None
        self._affected_ids[node.id] = None

    def _is_constant(self, node_id: NodeId) -> bool:
        node = self._editor._nodes.get(node_id) or self._editor.snapshot.nodes.get(node_id)
        return node is None or node.op == CONST
