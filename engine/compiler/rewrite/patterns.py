"""Pattern rules: matching a tree of ops against the graph, and rewriting each match."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.compiler.rewrite.node_builder import New, replace_with_expression
from engine.compiler.rewrite.rules import GRAPH_FUSION_SECTION, Rule
from engine.errors import MissingWeightsError
from engine.ir.editor import Editor
from engine.ir.graph import CONST, NET_OUTPUT, Node, Port
from engine.ir.tensor import Array, TensorDesc, count_elements
from engine.ir.weight import Weight
from engine.options.compile_options import Options

_COMMUTATIVE_OPS = ("Add", "Mul")
_Bindings = dict[str, tuple[Port, bool]]  # pattern name -> (tensor, whether the match owns its producer)


class Pat:
    """A pattern that matches the op type (or types) `op`, and binds the node to `name`.

    `inputs` match the leading inputs; each is a Pat or a name, and equal names must be the same tensor. Only a
    `shared` node may have consumers outside the match, and it is then kept for them.
    """

    def __init__(self, op: str | tuple[str, ...], name: str, *inputs: Pat | str, shared: bool = False) -> None:
        self.ops = (op,) if isinstance(op, str) else op
        self.name = name
        self.inputs = inputs
        self.shared = shared


def const(name: str) -> Pat:
    """Return a pattern that matches a constant, and binds it to `name`."""
    return Pat(CONST, name, shared=True)


class Refusal(Exception):
    """The pattern matched, but the rewrite would be wrong or is not allowed."""


@dataclass(frozen=True)
class Match:
    """One occurrence of a pattern. Indexing it with a pattern name returns the node that produces that tensor."""

    editor: Editor
    options: Options
    rule: str
    ports: dict[str, Port]
    nodes: list[Node]  # consumers before their producers; excludes the shared nodes

    def __getitem__(self, name: str) -> Node:
        return self.editor[self.ports[name].node]

    def desc(self, name: str) -> TensorDesc:
        """Return the description of the tensor that is bound to `name`."""
        return self.editor.get_desc(self.ports[name])

    def value(self, name: str) -> Array:
        """Return a copy of the constant that is bound to `name`. Raises Refusal if it is not a constant."""
        weight = self.editor.get_weight(self.ports[name])
        if weight is None:
            raise Refusal(f"{self[name].name} is not a constant")
        return np.array(weight.load())

    def require_constant(self, node: Node, slot: int, role: str) -> Weight:
        """Return the constant at input `slot` of `node`. Raises a Refusal that names `role` if there is none."""
        weight = self.editor.get_weight(node.inputs[slot])
        if weight is None:
            raise Refusal(f"the {role} of {node.name} is not a constant")
        return weight

    def get_optional_constant(self, node: Node, slot: int, role: str) -> Weight | None:
        """Like `require_constant`, but return None if the input is omitted."""
        if slot >= len(node.inputs) or node.inputs[slot] is None:
            return None
        return self.require_constant(node, slot, role)

    def require_scalar(self, name: str) -> float:
        """Return the one-element constant that is bound to `name`, or raise Refusal."""
        if not self.editor.get_weight(self.ports[name]) or count_elements(self.desc(name).origin_shape) != 1:
            raise Refusal(f"the {name} is not a scalar constant")
        return float(self.value(name).item())

    def replace(self, new: New, reason: str, last: Node | None = None) -> Node:
        """Replace the root of the match with `new`. If `last`, a node after the match, is given, replace that."""
        try:
            return replace_with_expression(self.editor, last or self.nodes[0], new, self.ports, self.rule, reason)
        except ValueError as error:
            raise Refusal(str(error)) from error


def describe_external_use(editor: Editor, node: Node, group: Container[int]) -> str | None:
    """Describe a use of the result of `node` outside the node ids in `group`, or return None if there is none."""
    consumer = editor.find_external_consumer(node, group)
    if consumer is None:
        return None
    if consumer.op == NET_OUTPUT:
        return f"the result of {node.name} is an output of its graph"
    return f"the result of {node.name} has a second consumer, {consumer.name}"


def get_sole_consumer(editor: Editor, node: Node, *ops: str) -> Node | None:
    """Return the only consumer of `node` if its type is in `ops` and `node` has no outgoing control edge."""
    consumers = editor.get_consumers(node)
    if len(consumers) == 1 and consumers[0].op in ops and not editor.get_control_successors(node):
        return consumers[0]
    return None


def get_other_input(node: Node, port: Port) -> Port:
    """Return the input of the binary `node` that is not `port`."""
    return node.get_input(1 if node.get_input(0) == port else 0)


def rule(name: str, summary: str, *patterns: Pat, **fields: Any) -> Callable[[Callable[[Match], None]], Rule]:
    """Return a decorator that builds a Rule from a function that rewrites one Match.

    The rule visits each node once, uses the first of `patterns` that matches there, and records each Refusal.
    `fields` are the other fields of the Rule; by default it is a graph fusion of the main round.
    """
    root_ops = [op for pattern in patterns for op in pattern.ops]
    fields.setdefault("section", GRAPH_FUSION_SECTION)
    fields.setdefault("round", "main")

    def build_rule(rewrite_match: Callable[[Match], None]) -> Rule:
        def run_rule(editor: Editor, options: Options) -> None:
            for node in editor.iter_nodes_by_op(*root_ops):
                for pattern in patterns:
                    if bindings := next(_iter_bindings(editor, pattern, node.get_port(), {}), None):
                        _apply_rewrite(rewrite_match, editor, options, name, bindings)
                        break

        return Rule(name, summary, run_rule, **fields)

    return build_rule


def _apply_rewrite(
    rewrite_match: Callable[[Match], None], editor: Editor, options: Options, rule_name: str, bindings: _Bindings
) -> None:
    owned_nodes = {port.node: editor[port.node] for port, is_owned in reversed(bindings.values()) if is_owned}
    nodes = list(owned_nodes.values())
    try:
        for node in nodes[1:]:
            if external_use := describe_external_use(editor, node, owned_nodes):
                raise Refusal(external_use)
        ports = {name: port for name, (port, _) in bindings.items()}
        rewrite_match(Match(editor, options, rule_name, ports, nodes))
    except Refusal as refusal:
        editor.refuse(rule_name, list(owned_nodes), f"Not applied: {str(refusal).rstrip('.')}.")
    except MissingWeightsError as error:
        editor.refuse(rule_name, list(owned_nodes), f"Not applied: it depends on a constant's value. {error}")


def _iter_bindings(editor: Editor, pattern: Pat | str, port: Port | None, bindings: _Bindings) -> Iterator[_Bindings]:
    """Yield each extension of `bindings` in which `pattern` matches `port`.

    A node is bound after its inputs, so the bindings are in topological order.
    """
    if port is None:
        return
    name = pattern if isinstance(pattern, str) else pattern.name
    if name in bindings:
        if bindings[name][0] == port:
            yield bindings
        return
    if isinstance(pattern, str):
        yield {**bindings, name: (port, False)}
        return
    node = editor[port.node]
    if node.op not in pattern.ops or len(node.inputs) < len(pattern.inputs) or port.output != 0:
        return
    input_orders = (node.inputs, node.inputs[::-1]) if node.op in _COMMUTATIVE_OPS else (node.inputs,)
    for inputs in input_orders:
        candidates = [bindings]
        for input_pattern, input_port in zip(pattern.inputs, inputs, strict=False):
            candidates = [
                extended
                for candidate in candidates
                for extended in _iter_bindings(editor, input_pattern, input_port, candidate)
            ]
        for candidate in candidates:
            yield {**candidate, name: (port, not pattern.shared)}
