"""Lowering a dynamic compute graph to its execute graph.

A tensor becomes up to three ports: its shape, its address on the device, and its value on the host.
Each is created on first use.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.compiler.lowering import host_ops
from engine.ir.editor import Editor, Rewrite
from engine.ir.graph import CALL, CONST, DATA, IF, NET_OUTPUT, Node, NodeId, Port
from engine.ir.marks import ACLNN
from engine.ir.tensor import (
    DTYPE_CODES,
    INT32,
    INT64,
    OTHER_DTYPE_CODE,
    UNKNOWN_TENSOR,
    TensorDesc,
    get_dtype_name,
    is_static,
)
from engine.ir.weight import Weight
from engine.ops.registry import OPS, UNSUPPORTED, get_op_kind
from engine.options.compile_options import Options
from engine.target.chip import AI_CPU, DSA, HOST

_RULE = "Lowering"


def lower_to_execute_graph(editor: Editor, _: Options) -> None:
    _GraphLowerer(editor).lower_graph()


class _GraphLowerer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._graph = editor.snapshot
        self._shapes: dict[Port, Port] = {}
        self._static_shapes: dict[Port, Port] = {}  # static shapes, as constants
        self._addresses: dict[Port, Port] = {}
        self._values: dict[Port, Port] = {}
        self._users: defaultdict[Port, list[NodeId]] = defaultdict(list)  # of each address that needs a guarder
        self._guarded_addresses: dict[Port, Node] = {}  # the compute node of each such address
        self._rewrite: Rewrite
        self._node = self._graph.output  # the compute node that is being lowered
        self._node_index = 0

    def lower_graph(self) -> None:
        editor = self._editor
        replacement_ids: dict[NodeId, NodeId] = {}
        with editor.rewrite(
            _RULE, "The stream and the allocator are set up at load, and checked at unload."
        ) as self._rewrite:
            self._stream = self._emit_node(host_ops.STREAM, phase=host_ops.INIT).get_port()
            self._allocator = self._emit_node(host_ops.ALLOCATOR, phase=host_ops.INIT).get_port()
            if not editor.body_key:
                self._emit_node(host_ops.CLOSE_ALLOCATOR, self._allocator, results=(), phase=host_ops.DEINIT)
        for index, node in enumerate(self._graph):
            self._node_index = index
            self._node = node
            if node.op == DATA:
                self._shapes[node.get_port()] = node.get_port()
                if editor.body_key:
                    self._addresses[node.get_port()] = node.get_port()
                else:
                    self._values[node.get_port()] = node.get_port()
            elif node.op != CONST:
                lower_node, reason = self._select_lowering(node)
                with editor.rewrite(_RULE, reason) as self._rewrite:
                    replacement_ids[node.id] = lower_node(node)
        for address, owner in self._guarded_addresses.items():
            self._node = owner
            reason = f"A guarder frees {editor[address.node].name} after all its users have been issued."
            with editor.rewrite("GuarderInsertion", reason) as self._rewrite:
                self._emit_node(host_ops.FREE, address, results=(), after=tuple(dict.fromkeys(self._users[address])))
        with editor.rewrite(_RULE, "The execute graph replaces the compute graph.") as rewrite:
            for node in reversed(list(self._graph)):
                if replacement_ids.get(node.id, node.id) != node.id:
                    rewrite.remove_keeping_constants(node, replacement_ids[node.id])
        for node in self._graph:
            if node.op == CALL:
                continue
            for name in node.bodies:
                _GraphLowerer(editor.get_body_editor(node, name)).lower_graph()

    def _select_lowering(self, node: Node) -> tuple[Callable[[Node], NodeId], str]:
        """Return the method that lowers `node` and returns its replacement's id, and the reason for the choice."""
        if node.op == NET_OUTPUT:
            return self._lower_outputs, "Each output is returned with its shape, in device memory."
        if node.op == CALL:
            return (
                self._lower_static_part,
                f"{node.name} runs its planned tasks with one call, on the addresses given to it.",
            )
        if node.bodies:
            return (
                self._lower_control_flow,
                f"The host runs {node.name}, so it must read each condition back from the device.",
            )
        if node.engine == HOST:
            return self._lower_host_op, f"{node.name} is computed on the host."
        if get_op_kind(node) == "view":
            return self._lower_view, f"{node.name} needs only its new shape, and shares its input's memory."
        if _has_shape_from_data(node) and not all(is_static(desc.origin_shape) for desc in node.outputs):
            return (
                self._lower_data_dependent_op,
                f"The shape of {node.name} is known only after it runs, so the host waits, allocates and copies.",
            )
        return (
            self._lower_kernel,
            f"For {node.name} the host computes shapes and sizes, allocates, and launches the kernel.",
        )

    def _emit_node(
        self,
        op: str,
        *inputs: Port | None,
        results: Sequence[TensorDesc] = (UNKNOWN_TENSOR,),
        after: tuple[NodeId, ...] = (),
        phase: str = host_ops.MAIN,
        **attrs: Any,
    ) -> Node:
        node = self._node
        scope = (*node.scope, node.name.rpartition("/")[2]) if phase == host_ops.MAIN else (phase,)
        name = op if op in (host_ops.STREAM, host_ops.ALLOCATOR, host_ops.CLOSE_ALLOCATOR) else f"{op}_{node.name}"
        new_node = self._rewrite.add(
            op,
            name,
            origin=node,
            inputs=inputs,
            outputs=tuple(results),
            scope=scope,
            control_inputs=after,
            attrs={"phase": phase, "compute_node_index": self._node_index, **attrs},
        )
        if op != host_ops.FREE:
            self._record_uses(inputs, new_node.id)
        return new_node

    def _record_uses(self, inputs: Sequence[Port | None], user: NodeId) -> None:
        for port in inputs:
            if port in self._guarded_addresses:
                self._users[port].append(user)

    def _guard_address(self, address: Port) -> Port:
        self._guarded_addresses[address] = self._node
        return address

    def _add_constant(self, label: str, value: Any, **attrs: Any) -> Port:
        name = f"Const_{self._node.name}_{label}"
        return self._rewrite.add_constant(name, Weight.from_array(value), origin=self._node, **attrs)

    def _get_shape(self, port: Port) -> Port:
        desc = self._graph.get_desc(port)
        if is_static(desc.origin_shape):
            if port not in self._static_shapes:
                self._static_shapes[port] = self._add_constant(
                    "Shape", np.array(desc.storage_shape, INT64), describes=desc
                )
            return self._static_shapes[port]
        return self._shapes[port]

    def _get_address(self, port: Port) -> Port:
        if port not in self._addresses:
            source, desc = self._graph.nodes[port.node], self._graph.get_desc(port)
            if source.op == CONST:
                self._addresses[port] = self._emit_node(
                    host_ops.WEIGHT, port, results=[desc], phase=host_ops.INIT
                ).get_port()
            else:
                shape = self._get_shape(port)
                dtype_code = DTYPE_CODES.get(get_dtype_name(desc.dtype), OTHER_DTYPE_CODE)
                dtype = self._add_constant("DataType", np.array(dtype_code, INT32))
                tensor = self._values[port], self._emit_node(host_ops.SIZE, shape).get_port(), shape, dtype
                op = host_ops.TO_DEVICE if source.op == DATA else host_ops.COPY_H2D
                self._addresses[port] = self._guard_address(
                    self._emit_node(op, self._stream, self._allocator, *tensor, results=[desc]).get_port()
                )
        return self._addresses[port]

    def _get_host_value(self, port: Port) -> Port:
        if self._graph.nodes[port.node].op == CONST:
            return port
        if port not in self._values:
            address = self._get_address(port)
            sync = self._emit_node(
                host_ops.SYNC, self._stream, results=(), after=self._find_writers([address]) or (address.node,)
            )
            copy = self._emit_node(
                host_ops.COPY_D2H,
                address,
                self._get_shape(port),
                results=[self._graph.get_desc(port)],
                after=(sync.id,),
            )
            self._values[port] = copy.get_port()
        return self._values[port]

    def _build_tensor(self, port: Port, op: str = host_ops.TENSOR) -> Port:
        address = self._get_address(port)
        results = [self._graph.get_desc(port)]
        return self._emit_node(
            op, self._get_shape(port), address, results=results, after=self._find_writers([address])
        ).get_port()

    def _find_writers(self, addresses: Sequence[Port | None]) -> tuple[NodeId, ...]:
        """Return the first user of each allocated address. An address edge does not order a read after that write."""
        allocated = (port for port in addresses if port and self._editor[port.node].op == host_ops.ALLOC)
        return tuple(dict.fromkeys(self._users[port][0] for port in allocated))

    def _infer_shapes(self, node: Node) -> list[Port]:
        """Return the ports that hold the output shapes of `node`."""
        ports = [node.get_port(output) for output in range(len(node.outputs))]
        has_static_shapes = all(
            is_static(desc.origin_shape) for desc in (*node.outputs, *filter(None, node.input_descs))
        )
        if not has_static_shapes and not _has_shape_from_data(node):
            value_slots = OPS[node.op].by_value if node.op in OPS else ()
            inputs: list[Port | None] = []
            for slot, port in enumerate(node.inputs):
                get_input = self._get_host_value if slot in value_slots else self._get_shape
                inputs.append(port and get_input(port))
            new_node = self._emit_node(host_ops.INFER_SHAPE, *inputs, results=node.outputs, compute=node)
            self._shapes.update({port: new_node.get_port(port.output) for port in ports})
            return [new_node.get_port(port.output) for port in ports]
        return list(map(self._get_shape, ports))

    def _allocate_outputs(self, node: Node, shapes: Sequence[Port]) -> list[Port]:
        for output, (shape, desc) in enumerate(zip(shapes, node.outputs, strict=True)):
            size = self._emit_node(host_ops.SIZE, shape).get_port()
            new_node = self._emit_node(
                host_ops.ALLOC, self._allocator, size, results=[desc], tensor=node.get_port(output)
            )
            self._addresses[node.get_port(output)] = self._guard_address(new_node.get_port())
        return [self._addresses[node.get_port(output)] for output in range(len(shapes))]

    def _get_operands(self, node: Node) -> tuple[list[Port | None], tuple[NodeId, ...]]:
        """Return the input addresses of `node`, and the launches that write them."""
        addresses = [port and self._get_address(port) for port in node.inputs]
        return addresses, self._find_writers(addresses)

    def _emit_launch(self, node: Node, shapes: Sequence[Port], outputs: Sequence[Port], **attrs: Any) -> Node:
        input_shapes = [port and self._get_shape(port) for port in node.inputs]
        arguments = self._emit_node(host_ops.TILING, *input_shapes, *shapes, compute=node).get_port()
        binary = self._emit_node(host_ops.BINARY, phase=host_ops.INIT, compute=node).get_port()
        if ACLNN in node.marks:
            op = host_ops.LAUNCH_ACLNN
        elif node.engine in (AI_CPU, DSA):
            op = host_ops.LAUNCH_AI_CPU
        elif all(self._editor[port.node].op == CONST for port in (*input_shapes, *shapes) if port):
            op = host_ops.LAUNCH_STATIC
        else:
            op = host_ops.LAUNCH_DYNAMIC
        addresses, writers = self._get_operands(node)
        return self._emit_node(
            op, self._stream, binary, arguments, *addresses, *outputs, after=writers, compute=node, **attrs
        )

    def _lower_kernel(self, node: Node) -> NodeId:
        shapes = self._infer_shapes(node)
        return self._emit_launch(node, shapes, self._allocate_outputs(node, shapes), results=()).id

    def _lower_data_dependent_op(self, node: Node) -> NodeId:
        launch = self._emit_launch(node, (), ())
        sync = self._emit_node(host_ops.SYNC, self._stream, results=(), after=(launch.id,))
        shape_node = self._emit_node(host_ops.RESULT_SHAPE, launch.get_port(), results=node.outputs, after=(sync.id,))
        shapes = [shape_node.get_port(output) for output in range(len(node.outputs))]
        self._shapes.update({node.get_port(shape.output): shape for shape in shapes})
        self._emit_node(
            host_ops.COPY_RESULT, self._stream, launch.get_port(), *self._allocate_outputs(node, shapes), results=()
        )
        return launch.id

    def _lower_view(self, node: Node) -> NodeId:
        (shape,) = self._infer_shapes(node)
        self._addresses[node.get_port()] = self._get_address(node.get_input(0))
        return shape.node

    def _lower_host_op(self, node: Node) -> NodeId:
        get_input = self._get_host_value if OPS[node.op].reads_data else self._get_shape
        new_node = self._emit_node(
            host_ops.HOST_COMPUTE,
            *(port and get_input(port) for port in node.inputs),
            results=node.outputs,
            compute=node,
        )
        for output in range(len(node.outputs)):
            self._values[node.get_port(output)] = self._shapes[node.get_port(output)] = new_node.get_port(output)
        return new_node.id

    def _lower_static_part(self, node: Node) -> NodeId:
        outputs = self._allocate_outputs(node, self._infer_shapes(node))
        addresses, writers = self._get_operands(node)
        inputs = self._stream, self._allocator, *addresses, *outputs
        return self._emit_node(host_ops.STATIC_PART, *inputs, results=(), after=writers, compute=node).id

    def _lower_control_flow(self, node: Node) -> NodeId:
        """Keep the control flow `node` with the same slots. It releases its carried values, and owns its results."""
        inputs: list[Port | None] = []
        for slot, port in enumerate(node.inputs):
            if port and node.op == IF and not slot:
                inputs.append(self._get_host_value(port))
            else:
                op = host_ops.REF_TENSOR if slot < node.attrs.get("carried", 0) else host_ops.TENSOR
                inputs.append(port and self._build_tensor(port, op))
        self._record_uses([self._addresses.get(port) for port in node.inputs if port], node.id)
        self._rewrite.update(
            node, inputs=tuple(inputs), input_descs=(), attrs={**node.attrs, "compute_node_index": self._node_index}
        )
        for port in map(node.get_port, range(len(node.outputs))):
            self._shapes[port] = self._addresses[port] = self._guard_address(port)
        return node.id

    def _lower_outputs(self, node: Node) -> NodeId:
        op = host_ops.REF_TENSOR if self._editor.body_key else host_ops.TO_OUTPUT
        self._rewrite.update(
            node, inputs=tuple(port and self._build_tensor(port, op) for port in node.inputs), input_descs=()
        )
        return node.id


def _has_shape_from_data(node: Node) -> bool:
    return OPS[node.op].shape_from_data if node.op in OPS else UNSUPPORTED in node.attrs
