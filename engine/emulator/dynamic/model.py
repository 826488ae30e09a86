"""Running a dynamic model: the host walks its execute graph, and the device follows in one stream."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.compiler.lowering import host_ops
from engine.compiler.passes.prepare.loops import COND
from engine.compiler.schedule.plan import Operand, Plan
from engine.emulator.dynamic.allocator import Allocator
from engine.emulator.dynamic.host import Host, HostTensor
from engine.emulator.dynamic.host_kernels import HOST_KERNELS
from engine.emulator.memory.buffers import Buffer, Device
from engine.emulator.model import Feeds, LoadProgressCallback, Model
from engine.emulator.session import Execution, Session
from engine.emulator.timing.runtime_phases import build_load_phases
from engine.emulator.timing.trace import Trace
from engine.errors import InputError
from engine.ir.graph import CONST, DATA, IF, NET_OUTPUT, WHILE, Graph, Node, NodeId
from engine.limits import check_iteration_count
from engine.ops.control import BODY, ELSE, THEN
from engine.options.compile_options import Options
from engine.target.storage_formats import resize_desc

Values = dict[NodeId, Any]  # each node's outputs


class DynamicModel(Model):
    def __init__(
        self,
        graph: Graph,
        program: Graph,
        plan: Plan,
        options: Options,
        device: Device | None = None,
        progress: LoadProgressCallback | None = None,
    ) -> None:
        """`program` is the execute graph of `graph`."""
        super().__init__(graph, plan, options, device, progress)
        chip = self.chip
        self._program, self.load_phases = program, build_load_phases(plan, chip, self._shared_bytes)
        self._host = Host(plan, self.memory, Allocator(self.memory, chip.memory_bytes - plan.sizes["weight"]))
        self._host.begin_run(Session(self.memory, chip, Trace()))
        self._orders = {subgraph: _compute_issue_order(subgraph) for subgraph in program.iter_graphs()}
        self._loaded = {subgraph: self._initialize(subgraph) for subgraph in self._orders}

    def unload(self) -> None:
        self._run(self._program, host_ops.DEINIT, dict(self._loaded[self._program]), ())

    def _initialize(self, graph: Graph) -> Values:
        values: Values = {node.id: [HostTensor.from_constant(node)] for node in graph if node.op == CONST}
        self._run(graph, host_ops.INIT, values, ())
        return values

    def _execute(
        self, feeds: Feeds, session: Session, outputs: Mapping[str, Buffer], *, poison: bool = False
    ) -> Execution:
        if outputs:
            raise InputError("A dynamic model allocates its own outputs, and takes no buffers for them.")
        inputs = self._prepare_inputs(feeds)
        self._host.begin_run(session, poison=poison)
        pairs = zip(self._program.inputs, inputs.values(), strict=True)
        results = self._run_main(
            self._program, [HostTensor(resize_desc(data.outputs[0], x.shape), x) for data, x in pairs]
        )
        self._host.allocator.require_empty()
        names = self._program.output.attrs["names"]
        return session.build_execution(
            {name: self.memory.read(operand).copy() for name, operand in zip(names, results, strict=True)}
        )

    def _check(self, feeds: Feeds, seed: int) -> Execution:
        return self._execute(feeds, Session(self.memory, self.chip, Trace()), {}, poison=True)

    def _run_main(self, graph: Graph, arguments: Any) -> list[Operand]:
        return self._run(graph, host_ops.MAIN, dict(self._loaded[graph]), arguments)

    def _run(self, graph: Graph, phase: str, values: Values, arguments: Any) -> list[Operand]:
        host, results = self._host, []
        for node in self._orders[graph][phase]:
            inputs: list[Any] = [port and values[port.node][port.output] for port in node.inputs]
            if kernel := HOST_KERNELS.get(node.op):
                values[node.id] = kernel(host, node, *inputs)
            elif node.op == DATA:
                values[node.id] = [arguments[node.attrs["index"]]]
            elif node.op == NET_OUTPUT:
                results = inputs
            else:
                values[node.id] = {IF: self._run_if, WHILE: self._run_while}[node.op](node, inputs)
        return results

    def _run_if(self, node: Node, inputs: list[Any]) -> list[Operand]:
        results = self._run_main(node.subgraphs[THEN if np.all(inputs[0].value) else ELSE], inputs)
        for unused in results[len(node.outputs) :]:
            self._host.release(node, unused)
        return results

    def _run_while(self, node: Node, inputs: list[Any]) -> list[Operand]:
        host, carried, invariants = self._host, inputs[: len(node.outputs)], inputs[len(node.outputs) :]
        iteration_counter = itertools.count(1)
        while True:
            (condition,) = self._run_main(node.subgraphs[COND], [*carried, *invariants])
            should_continue = host.read_back(node, condition).all()
            host.release(node, condition)
            if not should_continue:
                return carried
            check_iteration_count(next(iteration_counter), node.name)
            carried, previous = self._run_main(node.subgraphs[BODY], [*carried, *invariants]), carried
            for operand in previous:
                host.release(node, operand)


def _compute_issue_order(graph: Graph) -> dict[str, list[Node]]:
    """Sort each phase topologically, by compute node index. Free nodes come as early as possible."""
    successors: defaultdict[NodeId, list[Node]] = defaultdict(list)
    pending_counts = {node.id: len(node.get_predecessors()) for node in graph}
    for node in graph:
        for source in node.get_predecessors():
            successors[source].append(node)

    def get_priority(node: Node) -> tuple[int, NodeId]:
        return -1 if node.op == host_ops.FREE else node.attrs.get("compute_node_index", -1), node.id

    ready = sorted(get_priority(node) for node in graph if not pending_counts[node.id])
    order: dict[str, list[Node]] = {host_ops.INIT: [], host_ops.MAIN: [], host_ops.DEINIT: []}
    while ready:
        node = graph.nodes[heapq.heappop(ready)[1]]
        if node.op != CONST:
            order[host_ops.get_phase(node)].append(node)
        for successor in successors[node.id]:
            pending_counts[successor.id] -= 1
            if not pending_counts[successor.id]:
                heapq.heappush(ready, get_priority(successor))
    return order
