"""What each kernel of an execute graph does, and how long it keeps the host busy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.compiler.lowering import host_ops
from engine.compiler.schedule.dataflow import is_atomic
from engine.compiler.schedule.memory.sizes import GRANULE_BYTES, get_padded_size, round_up
from engine.compiler.schedule.plan import Operand, Task
from engine.compiler.schedule.tasks.generation import CallSite, build_body_tasks
from engine.emulator.dynamic.host import COPY_US, Host, HostTensor, get_tensor_desc
from engine.emulator.timing.runtime_phases import LAUNCH_US
from engine.emulator.timing.task_cost import Timing, compute_task_cost, compute_timing
from engine.ir.graph import DATA, FUSED, NET_OUTPUT, Graph, Node, NodeId
from engine.ir.marks import ACLNN, TILING
from engine.ir.tensor import Array, TensorDesc
from engine.ops.control import BODY
from engine.ops.evaluate import evaluate_node, infer_outputs
from engine.ops.registry import OPS
from engine.target.chip import AI_CORE
from engine.target.storage_formats import resize_desc
from engine.target.tiling import get_tiling

# Host time in microseconds. These are our own round figures.
_TILING_US, _CACHED_US = 8.0, 0.5
_INFER_US = _COMPUTE_US = 1.0
_EMBED_US = 0.3


HOST_KERNELS: dict[str, Callable[..., Sequence[Any] | None]] = {}


def _register_kernel(*ops: str) -> Callable[[Any], Any]:
    return lambda function: HOST_KERNELS.update(dict.fromkeys(ops, function))


@_register_kernel(host_ops.STREAM, host_ops.ALLOCATOR, host_ops.BINARY)
def _get_handle(host: Host, node: Node) -> list[Node]:
    """There is one stream and one allocator, and a binary is its op's kernel."""
    return [node.attrs.get("compute", node)]


@_register_kernel(host_ops.CLOSE_ALLOCATOR)
def _close_allocator(host: Host, node: Node, _: object) -> None:
    host.allocator.require_empty()
    host.caches.clear()


@_register_kernel(host_ops.WEIGHT)
def _locate_weight(host: Host, node: Node, constant: HostTensor) -> list[Operand]:
    assert constant.port
    buffer = host.plan.buffers[constant.port]
    return [Operand("weight", buffer.offset, constant.desc, buffer.tensor)]


def _specialize_node(node: Node, descs: Sequence[TensorDesc | None], get_value: Callable[[int], Array | None]) -> Node:
    """Return `node` with the run-time shapes `descs`, inferred by the compiler's rules."""
    input_descs = tuple(
        input_desc and desc and resize_desc(input_desc, desc.origin_shape)
        for input_desc, desc in zip(node.input_descs, descs, strict=True)
    )
    if node.op != FUSED:
        output_pairs = zip(node.outputs, infer_outputs(node, input_descs, get_value), strict=True)
        return replace(
            node,
            input_descs=input_descs,
            outputs=tuple(resize_desc(old, new.origin_shape) for old, new in output_pairs),
        )
    specialized_members: dict[NodeId, Node] = {}
    for member in node.subgraphs[BODY]:
        member_descs = [port and specialized_members[port.node].outputs[0] for port in member.inputs]
        if member.op == DATA:
            specialized_members[member.id] = replace(member, outputs=(input_descs[member.attrs["index"]],))
        elif member.op == NET_OUTPUT:
            specialized_members[member.id], outputs = member, tuple(filter(None, member_descs))
        else:
            specialized_members[member.id] = _specialize_node(member, member_descs, get_value)
    return replace(
        node, input_descs=input_descs, outputs=outputs, subgraphs={BODY: Graph(node.name, specialized_members)}
    )


@_register_kernel(host_ops.INFER_SHAPE)
def _infer_shape(host: Host, node: Node, *inputs: Any) -> Any:
    op, descs = node.attrs["compute"], tuple(map(get_tensor_desc, inputs))
    value_slots = [slot for slot in OPS[op.op].by_value if slot < len(inputs) and inputs[slot]] if op.op in OPS else []
    values = {slot: inputs[slot].value for slot in value_slots}
    host.record_host_work(node, _INFER_US)
    key = descs, *(value.tobytes() for value in values.values())
    # This cache spares only the emulator: the host's time is the same with or without it.
    return host.get_or_compute(node, key, lambda: _specialize_node(op, descs, values.get).outputs)[0]


@_register_kernel(host_ops.TILING)
def _tile_op(host: Host, node: Node, *shapes: Any) -> list[Node]:
    """The launch's arguments are the op as it is for these shapes, which decides how the cores share it."""
    op, descs = node.attrs["compute"], tuple(map(get_tensor_desc, shapes))
    inputs, outputs = descs[: len(op.inputs)], descs[len(op.inputs) :]

    def compute_tiling() -> Node:
        if op.op == FUSED:
            return _specialize_node(op, inputs, lambda _: None)
        input_descs = (
            input_desc and resize_desc(input_desc, desc.origin_shape)
            for input_desc, desc in zip(op.input_descs, inputs, strict=True)
        )
        sized: Node = replace(op, input_descs=tuple(input_descs), outputs=outputs or op.outputs)
        if op.engine != AI_CORE or not outputs:
            return sized
        return replace(sized, marks={**op.marks, TILING: get_tiling(sized, host.session.chip)})

    tiled, is_cached = host.get_or_compute(node, descs, compute_tiling)
    is_cached &= ACLNN not in op.marks  # the library plans each call afresh
    host.session.trace.counts["tiling hit" if is_cached else "tiling miss"] += 1
    host.record_host_work(node, _CACHED_US if is_cached else _TILING_US)
    return [tiled]


@_register_kernel(host_ops.SIZE)
def _compute_size(host: Host, node: Node, shape: Any) -> list[int]:
    return [get_padded_size(get_tensor_desc(shape))]


@_register_kernel(host_ops.ALLOC)
def _allocate(host: Host, node: Node, _: object, size: int) -> list[Operand]:
    return [host.allocate(node, size, node.attrs["tensor"])]


@_register_kernel(host_ops.ALLOC_OUTPUT)
def _allocate_output(host: Host, node: Node, _: object, size: int) -> list[Operand]:
    return [host.allocate_output(size, node.attrs["tensor"])]


@_register_kernel(host_ops.FREE)
def _free(host: Host, node: Node, address: Operand) -> None:
    host.release(node, address)


@_register_kernel(host_ops.TO_DEVICE, host_ops.COPY_H2D)
def _upload(
    host: Host, node: Node, _stream: object, _allocator: object, data: HostTensor, size: int, shape: Any, _dtype: object
) -> Any:
    return [host.upload(node, 0, data, size, shape)]


@_register_kernel(host_ops.COPY_FLOW)
def _embed_inputs(host: Host, node: Node, *inputs: Any) -> list[Operand]:
    """A tensor that would exceed the budget is copied as usual and uses none of it, so a later one may still fit."""
    tensors = inputs[3 + host_ops.COPY_TENSORS :]
    used_bytes = 0
    results = []
    base = host.argument_areas.setdefault(node.id, len(host.argument_areas) * (host_ops.EMBEDDED_BYTES + GRANULE_BYTES))
    host.memory.reserve("args", base + host_ops.EMBEDDED_BYTES + GRANULE_BYTES)
    for output, (data, size, shape) in enumerate(zip(tensors[::4], tensors[1::4], tensors[2::4], strict=True)):
        padded = round_up(get_tensor_desc(shape).storage_bytes, 4)
        if used_bytes + padded > host_ops.EMBEDDED_BYTES:
            results.append(host.upload(node, output, data, size, shape))
            continue
        results.append(Operand("args", base + used_bytes, get_tensor_desc(shape), node.get_port(output)))
        host.memory.write(results[-1], data.value)
        host.session.trace.counts["embedded"] += 1
        host.record_host_work(node, _EMBED_US)
        used_bytes += padded
    return results


@_register_kernel(host_ops.SYNC)
def _synchronize(host: Host, node: Node, _: object) -> None:
    host.wait_for_stream(node)


@_register_kernel(host_ops.COPY_D2H)
def _download(host: Host, node: Node, address: Operand, shape: Any) -> list[HostTensor]:
    return [HostTensor(get_tensor_desc(shape), host.read_back(node, address._replace(desc=get_tensor_desc(shape))))]


def _attach_descs(addresses: Sequence[Any], descs: Sequence[TensorDesc | None]) -> Any:
    return tuple(address and address._replace(desc=desc) for address, desc in zip(addresses, descs, strict=False))


@_register_kernel(*host_ops.AI_CORE_LAUNCHES, host_ops.LAUNCH_AI_CPU, host_ops.LAUNCH_ACLNN)
def _launch_kernel(host: Host, node: Node, _stream: object, _binary: object, op: Node, *addresses: Any) -> Any:
    def build_tasks() -> tuple[Task, float | None]:
        kernel_task = Task(
            0,
            "kernel",
            op,
            None,
            _attach_descs(addresses, op.input_descs),
            _attach_descs(addresses[len(op.input_descs) :], op.outputs),
        )
        return kernel_task, compute_task_cost(kernel_task, host.session.chip).total_us if kernel_task.writes else None

    task, duration_us = host.get_or_compute(node, (op, addresses), build_tasks)[0]
    if task.writes and all(0 in desc.origin_shape for desc in op.outputs):
        return None
    if is_atomic(op):
        memset = Task(0, "memset", op, writes=task.writes)
        host.record_host_work(node, LAUNCH_US)
        host.session.finish_task(memset, host.session.start_task(memset))
        host.enqueue(memset)
    host.record_host_work(node, LAUNCH_US)
    results = host.session.start_task(task)
    if not task.writes:
        sized = (resize_desc(desc, value.shape) for desc, value in zip(op.outputs, results, strict=True))
        task = replace(task, node=replace(op, outputs=tuple(sized)))
    else:
        host.session.finish_task(task, results)
    host.enqueue(task, duration_us)
    return [(task.node, results)] if node.outputs else None


@_register_kernel(host_ops.RESULT_SHAPE)
def _get_result_shape(host: Host, node: Node, pending: tuple[Node, list[Array]]) -> Any:
    return pending[0].outputs


@_register_kernel(host_ops.COPY_RESULT)
def _copy_result(host: Host, node: Node, _: object, pending: tuple[Node, list[Array]], *addresses: Operand) -> None:
    op, results = pending
    writes = _attach_descs(addresses, op.outputs)
    host.record_host_work(node, COPY_US)
    host.session.finish_task(Task(0, "kernel", op, writes=writes), results)
    host.enqueue(Task(0, "memcpy", node, writes=writes, copy="D2D"))


@_register_kernel(host_ops.HOST_COMPUTE)
def _compute_on_host(host: Host, node: Node, *inputs: Any) -> list[HostTensor]:
    op = node.attrs["compute"]
    host.record_host_work(node, _COMPUTE_US)
    if OPS[op.op].reads_data:
        values = [tensor and tensor.value for tensor in inputs]
    else:
        values = [np.broadcast_to(0, get_tensor_desc(inputs[0]).origin_shape)]
    results = zip(op.outputs, evaluate_node(op, values, op.outputs), strict=True)
    return [HostTensor(resize_desc(desc, value.shape), value) for desc, value in results]


@_register_kernel(host_ops.STATIC_PART)
def _run_static_part(host: Host, node: Node, _stream: object, _allocator: object, *addresses: Any) -> None:
    op = node.attrs["compute"]
    plan, session = host.plans[op.id, BODY], host.session
    workspace = host.allocate(node, plan.sizes["feature"], node.get_port())
    site = CallSite(
        op,
        0,
        workspace.offset,
        _attach_descs(addresses, op.input_descs),
        _attach_descs(addresses[len(op.input_descs) :], op.outputs),
    )

    def build_tasks() -> tuple[list[Task], Timing]:
        tasks = build_body_tasks(site, op.subgraphs[BODY], plan)
        return tasks, compute_timing(tasks, session.chip)

    tasks, timing = host.get_or_compute(node, site, build_tasks)[0]
    host.record_host_work(node, LAUNCH_US)
    host.stream_us = session.run_tasks(tasks, timing, max(host.now_us, host.stream_us))
    host.count_kernels(tasks)
    host.release(node, workspace)


@_register_kernel(host_ops.TENSOR, host_ops.REF_TENSOR)
def _build_tensor(host: Host, node: Node, shape: Any, address: Operand) -> list[Operand]:
    if node.op == host_ops.REF_TENSOR and address.space == "feature":
        host.allocator.retain_block(address.offset)
    return [address._replace(desc=get_tensor_desc(shape))]


@_register_kernel(host_ops.TO_OUTPUT)
def _copy_to_output(host: Host, node: Node, shape: Any, address: Operand) -> list[Operand]:
    source = address._replace(desc=get_tensor_desc(shape))
    if source.space == "io":
        return [source]
    target = host.allocate_output(get_padded_size(source.desc), node.get_port(), source.desc)
    return [host.copy(node, "D2D", host.memory.read(source), target)]
