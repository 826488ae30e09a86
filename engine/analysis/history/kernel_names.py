"""Resolve a node name from any stage to the kernels that do that node's work."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from engine.analysis.history.successors import NodeSuccessors, TensorSuccessors
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.compiler.schedule.plan import Plan
from engine.errors import OptionError, format_list, format_unknown_name
from engine.ir.graph import CASE, CONST, DATA, NET_OUTPUT, Node, NodeId
from engine.ir.history import Stage
from engine.ir.marks import NO_TASK
from engine.ops.registry import get_op_kind

_MAX_SUGGESTION_CANDIDATES = 20_000


class KernelNames:
    def __init__(self, compilation: Compilation) -> None:
        self._history, self._plan = compilation.history, compilation.plan
        self._final = compilation.history[FINAL_STAGE_INDEX]
        self._kernels = {node.id: node for node in _iter_kernels(self._plan)}

    @cached_property
    def _successors(self) -> NodeSuccessors:
        return NodeSuccessors(self._history)

    @cached_property
    def _tensors(self) -> TensorSuccessors:
        return TensorSuccessors(self._history)

    @cached_property
    def _replaced_sources(self) -> dict[str, Node]:
        """The source nodes that are absent from the final graph, by name."""
        sources = self._history[0].all_nodes.values()
        return {source.name: source for source in sources if source.id not in self._final.all_nodes}

    @cached_property
    def _definitions(self) -> dict[str, tuple[Stage, list[Node]]]:
        """The nodes that each name denotes: the final kernels that have it, or else the first nodes that had it.

        Later nodes reuse names. For example, each Data node in a fused kernel is named after its producer.
        """
        definitions: dict[str, tuple[Stage, list[Node]]] = {}
        for kernel in self._kernels.values():
            definitions.setdefault(kernel.name, (self._final, []))[1].append(kernel)
        kernel_names = set(definitions)
        for stage in self._history.stages[: FINAL_STAGE_INDEX + 1]:
            for node in stage.all_nodes.values():
                first_stage, nodes = definitions.setdefault(node.name, (stage, []))
                if first_stage is stage and node.name not in kernel_names:
                    nodes.append(node)
        return definitions

    def find_members(self, name: str) -> list[NodeId]:
        """Return the kernels and members of fused kernels that do the work of `name`. The list may be empty."""
        if name not in self._definitions:
            return []
        stage, nodes = self._definitions[name]
        members = [member for node in nodes for member in self._iter_members(node, stage)]
        source = self._replaced_sources.get(name)
        if source and stage is self._final and not self._writes_output(members, source):
            # An inner kernel of a decomposed op has its name, as the int8 Conv of a QLinearConv does.
            members += self._iter_members(source, self._history[0])
        return list(dict.fromkeys(member.id for member in members))

    def _writes_output(self, kernels: list[Node], source: Node) -> bool:
        """Return whether one of `kernels` writes an output of the source node `source`."""
        writer_ids = {
            self._final.get_kernel_id(port.node)
            for output in range(len(source.outputs))
            for port in self._tensors.find_tensors(source.get_port(output), 0)
        }
        return any(kernel.id in writer_ids for kernel in kernels)

    def resolve_members(self, name: str) -> list[NodeId]:
        """Like `find_members`, but raise OptionError if `name` is unknown or has no kernel."""
        if member_ids := self.find_members(name):
            return member_ids
        if name not in self._definitions:
            raise OptionError(format_unknown_name("node", name, list(self._definitions)[:_MAX_SUGGESTION_CANDIDATES]))
        stage, (node, *_) = self._definitions[name]
        raise OptionError(f"{name} has no task on the device: {self._explain_no_kernel(node, stage)}")

    def resolve_kernels(self, name: str) -> set[NodeId]:
        return set(map(self._final.get_kernel_id, self.resolve_members(name)))

    def resolve_range(self, begin: str, end: str) -> set[NodeId]:
        """Return the kernels from `begin` to `end` in task order. Each gear has its own range."""
        begin_ids, end_ids, kernel_ids = self.resolve_kernels(begin), self.resolve_kernels(end), set()
        for order in self._task_orders:
            begin_indexes = [index for index, kernel_id in enumerate(order) if kernel_id in begin_ids]
            end_indexes = [index for index, kernel_id in enumerate(order) if kernel_id in end_ids]
            if begin_indexes and end_indexes:
                if begin_indexes[0] > end_indexes[-1]:
                    raise OptionError(f"The dump's range begins at {begin}, which runs after its end, {end}.")
                kernel_ids.update(order[begin_indexes[0] : end_indexes[-1] + 1])
        if not kernel_ids:
            raise OptionError(f"The dump's range begins at {begin} and ends at {end}, which are in different gears.")
        return kernel_ids

    def share_gear(self, first_id: NodeId, second_id: NodeId) -> bool:
        """Return False if the two kernels are in different gears, so that no run executes both."""
        return len({self._gear_names.get(first_id), self._gear_names.get(second_id)} - {None}) < 2

    def get_source_names(self, kernel: Node) -> list[str]:
        """Return the source nodes whose work `kernel` does. For a conversion, return the node that needs it."""
        if source_names := self._source_names.get(kernel.id):
            return source_names
        sources = (self._history.find_source_node(member.id) or member for member in kernel.members)
        return list(dict.fromkeys(source.name for source in sources))

    @cached_property
    def _source_names(self) -> dict[NodeId, list[str]]:
        source_names: defaultdict[NodeId, list[str]] = defaultdict(list)
        for source in self._history[0].all_nodes.values():
            if source.op != CONST:
                successors = self._successors.find_nodes(source.id).nodes
                for kernel_id in {self._final.get_kernel_id(node.id) for node in successors if node.op != DATA}:
                    source_names[kernel_id].append(source.name)
        return source_names

    @cached_property
    def _gear_names(self) -> dict[NodeId, str]:
        return {
            kernel.id: body_name
            for plan in self._plan.iter_plans()
            for (owner_id, body_name), body in plan.bodies.items()
            if self._final.all_nodes[owner_id].op == CASE
            for kernel in _iter_kernels(body)
        }

    @cached_property
    def _task_orders(self) -> list[list[NodeId]]:
        """The kernels in task order, once for each gear."""
        task_node_ids = dict.fromkeys(task.node.id for task in self._plan.tasks if task.kind == "kernel")
        order = self._kernels if self._plan.is_dynamic else task_node_ids  # a dynamic plan has no task list
        return [
            [kernel_id for kernel_id in order if self._gear_names.get(kernel_id, gear_name) == gear_name]
            for gear_name in set(self._gear_names.values()) or {""}
        ]

    def _iter_members(self, node: Node, stage: Stage) -> Iterator[Node]:
        """Yield the final nodes that do the work of `node`, or that read the weight into which it was folded."""
        pending, visited = [node] if node.op not in (CONST, DATA, NET_OUTPUT) else [], {node.id}
        for current in pending:
            successors = self._successors.find_nodes(current.id)
            for successor in successors.nodes:
                yield from self._iter_executed_nodes(successor)
            if any(removal.is_constant_folded for removal in successors.removals) and _is_constant(current, stage):
                consumers = [consumer for consumer in _get_consumers(current, stage) if consumer.id not in visited]
                visited.update(consumer.id for consumer in consumers)
                pending += consumers

    def _iter_executed_nodes(self, node: Node) -> Iterator[Node]:
        """Yield `node` if a kernel executes it. A control-flow node or a static part yields its bodies' kernels."""
        if node.bodies:
            yield from (
                inner for body in node.bodies.values() for inner in body.iter_all_nodes() if inner.id in self._kernels
            )
        elif node.op not in (DATA, NET_OUTPUT) and self._final.get_kernel_id(node.id) in self._kernels:
            yield node

    def _explain_no_kernel(self, node: Node, stage: Stage) -> str:
        if role := {CONST: "a constant", DATA: "a graph input", NET_OUTPUT: "a graph's output node"}.get(node.op):
            return f"it is {role}."
        nodes, removals = self._successors.find_nodes(node.id)
        if nodes and NO_TASK in nodes[0].marks:
            cause = f"the {nodes[0].op}'s parts are stored in place in the whole tensor."
        elif nodes and get_op_kind(nodes[0]) == "view":
            cause = "it is a view of its input and moves no data."
        elif nodes and nodes[0].bodies:
            cause = "its subgraphs contain no kernel."
        elif nodes:
            cause = "it runs on the host."
        elif not removals:
            return "it is in a subgraph that was removed."
        elif removals[0].is_constant_folded:
            return "it was folded into a constant at compile time."
        else:
            cause = f"{removals[0].event.rule} removed it. {removals[0].event.reason}"
        if producer_names := self._find_producer_names(node, stage):
            return f"{cause} The nearest preceding nodes with a kernel: {format_list(producer_names, 4)}."
        return cause

    def _find_producer_names(self, node: Node, stage: Stage) -> list[str]:
        names, pending, visited = [], [node], {node.id}
        for current in pending:
            for producer in (stage.all_nodes[port.node] for port in current.inputs if port):
                if producer.id in visited:
                    continue
                visited.add(producer.id)
                successors = self._successors.find_nodes(producer.id)
                if producer.op == CONST or any(removal.is_constant_folded for removal in successors.removals):
                    continue
                if self.find_members(producer.name):
                    names.append(producer.name)
                else:
                    pending.append(producer)
        return names


def _iter_kernels(plan: Plan) -> Iterator[Node]:
    """Yield the nodes that have a kernel task. A node with bodies has none, and yields those of its bodies."""
    for node in plan.kernels:
        if not node.bodies:
            yield node
        for body_name in node.bodies:
            yield from _iter_kernels(plan.bodies[node.id, body_name])


def _get_consumers(node: Node, stage: Stage) -> list[Node]:
    return [other for other in stage.all_nodes.values() if any(port and port.node == node.id for port in other.inputs)]


def _is_constant(node: Node, stage: Stage) -> bool:
    """Return whether `node` depends on constants alone. Shape arithmetic is folded too, but depends on an input."""
    pending, visited = [node], {node.id}
    for current in pending:
        if current.op == DATA:
            return False
        producer_ids = {port.node for port in current.inputs if port} - visited
        visited |= producer_ids
        pending += (stage.all_nodes[producer_id] for producer_id in producer_ids)
    return True
