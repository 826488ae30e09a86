"""Device-level dataflow: which tensors alias each other, and which kernels depend on each other."""

from engine.compiler.schedule.plan import TensorSlice
from engine.ir.graph import Graph, Node, NodeId, Port
from engine.ir.marks import NO_TASK, TILING
from engine.ops.registry import get_op_kind
from engine.target.chip import AI_CORE, AI_CPU, DSA, HCCL, RUNTIME


def is_kernel(node: Node) -> bool:
    return node.engine in (AI_CORE, AI_CPU, RUNTIME, HCCL, DSA)


def is_atomic(node: Node) -> bool:
    return TILING in node.marks and bool(node.marks[TILING].is_atomic)


def find_alias_roots(graph: Graph) -> dict[Port, Port]:
    """Map each tensor to the root tensor whose memory it aliases, in whole or in part."""
    return find_aliases(graph)[0]


def find_aliases(graph: Graph) -> tuple[dict[Port, Port], dict[Port, TensorSlice]]:
    """Return the alias root of each tensor, and the position of each slice within its root."""
    containers: dict[Port, Port] = {}
    slices: dict[Port, TensorSlice] = {}
    for node in graph:
        if NO_TASK not in node.marks:
            continue
        if node.op == "Concat":
            container = node.get_port()
            slice_ports = [port for port in node.inputs if port]
        else:
            container = node.get_input(0)
            slice_ports = [node.get_port(output) for output in range(len(node.outputs))]
        row_count = node.marks[NO_TASK]
        start = 0
        for port in slice_ports:
            containers[port] = container
            slices[port] = TensorSlice(start, row_count, graph.get_desc(container).storage_bytes // row_count)
            start += graph.get_desc(port).storage_bytes // row_count
    roots: dict[Port, Port] = {}
    for node in graph:
        for port in map(node.get_port, range(len(node.outputs))):
            source = node.get_input(0) if get_op_kind(node) == "view" else containers.get(port, port)
            roots[port] = roots.get(source, source)
            if source in slices and port not in slices:
                slices[port] = slices[source]
    return roots, slices


def find_kernel_dependencies(graph: Graph, *, with_joins: bool = False) -> dict[NodeId, list[NodeId]]:
    """Map each kernel, in graph order, to the kernels that must finish before it starts.

    If `with_joins` is set, a Concat that has no task and depends on several kernels counts as a kernel too.
    """
    nearest_kernels: dict[NodeId, list[NodeId]] = {}
    dependencies = {}
    for node in graph:
        producers = list(
            dict.fromkeys(kernel for source in node.get_predecessors() for kernel in nearest_kernels[source])
        )
        if is_kernel(node) or (with_joins and NO_TASK in node.marks and len(producers) > 1):
            nearest_kernels[node.id] = [node.id]
            dependencies[node.id] = producers
        else:
            nearest_kernels[node.id] = producers
    return dependencies
