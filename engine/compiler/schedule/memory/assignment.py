"""Assignment of a device memory offset to each tensor."""

from collections.abc import Mapping

from engine.compiler.schedule.dataflow import find_aliases, is_atomic
from engine.compiler.schedule.memory import planners
from engine.compiler.schedule.memory.lifetimes import KernelOrder
from engine.compiler.schedule.memory.requests import (
    ATOMIC,
    CONTINUOUS,
    UNSHARED,
    MemoryRequest,
    RequestBuilder,
    find_accesses,
    get_workspace_port,
)
from engine.compiler.schedule.memory.sizes import format_bytes, get_block_size
from engine.compiler.schedule.memory.weights import assign_weight_memory
from engine.compiler.schedule.plan import Buffer, MemorySpace, Plan
from engine.errors import OptionError, format_count, format_list
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Port
from engine.options.compile_options import Options

_RULE = "BlockMemAssigner"
_SEGMENT_BYTES = 200 << 20
_MAX_REPORTED_TENSORS = 5
_UNSHARED_REASONS = {
    ATOMIC: "It is in the atomic region, which one memset clears at the start, so it shares nothing.",
    UNSHARED: "op_no_reuse_mem names it, so it shares nothing.",
}
_SPACE_LABELS: dict[MemorySpace, str] = {"feature": "feature memory", "weight": "weights", "io": "inputs and outputs"}


def assign_memory(editor: Editor, options: Options, plan: Plan) -> None:
    """Fill in the buffers and memory sizes of `plan`, and record an error if they exceed device memory."""
    assign_weight_memory(editor, options, plan)
    _assign_graph_memory(editor, options, plan, dict(plan.buffers))
    required_bytes = sum(plan.sizes.values())
    if required_bytes > options.chip.memory_bytes:
        plan.out_of_memory_error = _format_out_of_memory_error(editor.snapshot, options, plan, required_bytes)
        editor.refuse(_RULE, [editor.snapshot.output.id], plan.out_of_memory_error)


def _format_out_of_memory_error(graph: Graph, options: Options, plan: Plan, required_bytes: int) -> str:
    """Name the largest among the weights, the inputs, the outputs, and the tensors live at each graph's peak."""
    chip = options.chip
    nodes = {node.id: node for node in graph.iter_all_nodes()}
    live_buffers: set[Buffer] = set()
    for subplan in plan.iter_plans():
        buffers = {*subplan.buffers.values(), *subplan.workspaces.values()}
        features = [buffer for buffer in buffers if buffer.space == "feature"]
        _, peak_position = planners.find_peak_usage(
            [
                planners.BlockRequest(buffer.size_bytes, buffer.first_position, buffer.last_position)
                for buffer in features
            ]
        )
        for buffer in features:
            if buffer.first_position <= peak_position <= buffer.last_position and not nodes[buffer.tensor.node].bodies:
                live_buffers.add(buffer)
        if subplan is plan:
            live_buffers.update(buffer for buffer in buffers if buffer.space != "feature")
    largest = sorted(live_buffers, key=lambda buffer: (-buffer.size_bytes, buffer.tensor))[:_MAX_REPORTED_TENSORS]
    space_sizes = [f"{format_bytes(plan.sizes[space])} of {label}" for space, label in _SPACE_LABELS.items()]
    tensor_sizes = [f"{nodes[buffer.tensor.node].name} ({format_bytes(buffer.size_bytes)})" for buffer in largest]
    return (
        f"The model does not fit {chip.name}, by {format_bytes(required_bytes - chip.memory_bytes)}: "
        f"it needs {format_list(space_sizes)}, and the device has {format_bytes(chip.memory_bytes)}. "
        f"The largest tensors at the peak are {format_list(tensor_sizes)}."
    )


def _assign_graph_memory(editor: Editor, options: Options, plan: Plan, weights: Mapping[Port, Buffer]) -> None:
    """Assign the bodies first, because their sizes determine their owners' workspaces."""
    graph = editor.snapshot
    for (owner_id, name), body_plan in plan.bodies.items():
        _assign_graph_memory(editor.get_body_editor(editor[owner_id], name), options, body_plan, weights)
    plan.sizes["io"] = plan.sizes["feature"] = 0
    if plan.is_dynamic:
        plan.fixed_bytes = max((body_plan.fixed_bytes for body_plan in plan.bodies.values()), default=0)
        return
    roots, slices = find_aliases(graph)
    plan.buffers.update({node.get_port(): weights[node.get_port()] for node in graph if node.weight})
    _assign_io_memory(graph, roots, plan)
    if not editor.body_key and not options.atomic_clean_policy:
        atomic_kernels = list(filter(is_atomic, plan.kernels))
        plan.precleared_kernels = [
            node for node in atomic_kernels if plan.streams[node.id] == plan.streams[atomic_kernels[0].id]
        ]
    accesses = find_accesses(plan, roots)
    requests = RequestBuilder(editor, plan, roots, slices, accesses).build_requests(options)
    _FeatureMemoryAssigner(editor, options, plan, accesses).assign_offsets(requests, roots)
    plan.buffers.update({port: plan.buffers[root] for port, root in roots.items()})


def _assign_io_memory(graph: Graph, roots: dict[Port, Port], plan: Plan) -> None:
    """Assign offsets that represent the caller's buffers: the outputs, then the inputs from the smallest up."""
    inputs = sorted((node.get_port() for node in graph.inputs), key=lambda port: graph.get_desc(port).storage_bytes)
    outputs = [roots[port] for port in graph.output.inputs if port]
    end = 0
    for port in (*outputs, *inputs):
        if port not in plan.buffers:
            plan.buffers[port] = Buffer(port, "io", end, get_block_size(graph.get_desc(port)), 0, len(plan.kernels) - 1)
            end += plan.buffers[port].size_bytes
    plan.sizes["io"] = end


class _FeatureMemoryAssigner:
    def __init__(self, editor: Editor, options: Options, plan: Plan, accesses: Mapping[Port, list[int]]) -> None:
        self._editor = editor
        self._options = options
        self._plan = plan
        self._accesses = accesses
        self._order = KernelOrder(plan)
        self._previous_tensors: dict[tuple[MemorySpace, int], Port] = {}  # the last tensor assigned to each address

    def assign_offsets(self, requests: list[MemoryRequest], roots: Mapping[Port, Port]) -> None:
        plan = self._plan
        blocks = {
            request: self._order.build_request(
                request.size_bytes, request.accesses, request.writers, is_unpooled=bool(request.kind)
            )
            for request in requests
        }
        io_offsets = {} if self._editor.body_key else self._reuse_io_buffers(blocks, roots)
        shared = [
            request for request in requests if request.kind not in _UNSHARED_REASONS and request not in io_offsets
        ]
        unshared = [request for kind in (UNSHARED, ATOMIC) for request in requests if request.kind == kind]
        shared_blocks = [blocks[request] for request in shared]
        shared_offsets = self._run_planner(shared_blocks)
        offsets = dict(zip(shared, shared_offsets, strict=True))
        total_bytes = planners.compute_total_bytes(shared_blocks, shared_offsets)
        for request in unshared:
            offsets[request] = total_bytes
            total_bytes += request.size_bytes
        plan.sizes["feature"] = total_bytes
        plan.lower_bound_bytes, _ = planners.find_peak_usage(list(map(self._build_minimal_block, offsets)))
        plan.fixed_ranges = _find_fixed_ranges(offsets, total_bytes)
        plan.fixed_bytes = sum(end - start for start, end in plan.fixed_ranges)
        for request in requests:
            if request in io_offsets:
                self._record_buffers(request, blocks[request], "io", io_offsets[request])
            else:
                self._record_buffers(request, blocks[request], "feature", offsets[request])

    def _run_planner(self, blocks: list[planners.BlockRequest]) -> list[int]:
        options = self._options
        if options.disable_reuse_memory:
            return planners.plan_without_reuse(blocks)
        if options.memory_planner == "tight":
            return planners.plan_tightly(blocks)
        return planners.plan_like_ge(blocks, is_memory_priority=options.memory_optimization_policy != "none")

    def _build_minimal_block(self, request: MemoryRequest) -> planners.BlockRequest:
        """Return the block with the lifetime that `request` would have on a single stream."""
        if request.kind == ATOMIC:
            return planners.BlockRequest(request.size_bytes, 0, len(self._plan.kernels) - 1)
        return planners.BlockRequest(request.size_bytes, request.accesses[0], request.accesses[-1])

    def _reuse_io_buffers(
        self, blocks: Mapping[MemoryRequest, planners.BlockRequest], roots: Mapping[Port, Port]
    ) -> dict[MemoryRequest, int]:
        """Return offsets for the largest blocks that fit in reusable input and output buffers while those are idle."""
        plan = self._plan
        io_offsets: dict[MemoryRequest, int] = {}
        for port, side in self._find_reusable_io_ports(roots).items():
            buffer = plan.buffers[port]
            accesses = self._accesses[port]
            if side == "input":
                live_ranges = [(0, max(self._order.last_concurrent_positions[position] for position in accesses))]
            else:
                live_ranges = [(accesses[0], len(plan.kernels))]
            for request, block in sorted(blocks.items(), key=lambda pair: -pair[0].size_bytes):
                if (
                    request in io_offsets
                    or request.kind
                    or request.is_fixed
                    or plan.kernels[request.accesses[0]].bodies
                ):
                    continue
                fits = request.size_bytes <= buffer.size_bytes
                if fits and all(
                    block.last_position < first or last < block.first_position for first, last in live_ranges
                ):
                    io_offsets[request] = buffer.offset
                    live_ranges.append((block.first_position, block.last_position))
        return io_offsets

    def _find_reusable_io_ports(self, roots: Mapping[Port, Port]) -> dict[Port, str]:
        """Map each eligible tensor that a `*_reuse_mem_indexes` option names to its side, "input" or "output"."""
        graph, plan = self._editor.snapshot, self._plan
        inputs = [node.get_port() for node in graph.inputs]
        outputs = [roots[port] for port in graph.output.inputs if port]
        sides: dict[Port, str] = {}
        for side, ports in (("input", inputs), ("output", outputs)):
            for index in self._options.get_value(f"{side}_reuse_mem_indexes"):
                if index >= len(ports):
                    raise OptionError(
                        f"{side}_reuse_mem_indexes has {index}, but the model has {format_count(len(ports), side)}."
                    )
                port = ports[index]
                if (port in inputs and port in outputs) or not self._accesses.get(port):
                    continue
                if plan.buffers[port].space == "io" and self._editor[port.node] not in plan.precleared_kernels:
                    sides[port] = side
        return sides

    def _record_buffers(
        self, request: MemoryRequest, block: planners.BlockRequest, space: MemorySpace, start: int
    ) -> None:
        """Add a buffer to the plan, and record a decision, for each member of `request`."""
        editor, plan = self._editor, self._plan
        for port, member_offset in request.member_offsets.items():
            node = editor[port.node]
            offset = start + member_offset
            if port == get_workspace_port(node):
                buffer = Buffer(port, space, offset, request.size_bytes, request.accesses[0], request.accesses[-1])
                plan.workspaces[node.id] = buffer
                role = "workspace"
                lifetime = "while one of its bodies runs" if node.bodies else "while it runs"
            else:
                accesses = self._accesses[port]
                buffer = Buffer(port, space, offset, get_block_size(editor.get_desc(port)), accesses[0], accesses[-1])
                plan.buffers[port] = buffer
                role = "result"
                last_reader = plan.kernels[accesses[-1]]
                lifetime = f"until {last_reader.name} has read it" if len(accesses) > 1 else "and is never read"
            reason = f"Its {role} takes {format_bytes(buffer.size_bytes)} at offset {offset:,}"
            if space == "io":
                reason += " of the caller's buffers"
            elif editor.body_key:
                reason += " of its owner's workspace"
            if previous := self._previous_tensors.get((space, offset)):
                reason += f", which {editor[previous.node].name} no longer needs,"
            reason += f" {lifetime}."
            if request.kind in _UNSHARED_REASONS:
                reason += f" {_UNSHARED_REASONS[request.kind]}"
            elif request.kind:
                reason += f" It is in a block of {len(request.member_offsets)} continuous tensors."
            elif block.last_position > request.accesses[-1]:
                last_name = plan.kernels[block.last_position].name
                reason += f" Other streams may be running, so they cannot reuse it until after {last_name}."
            editor.decide(_RULE, [port.node], reason)
            self._previous_tensors[space, offset] = port


def _find_fixed_ranges(offsets: Mapping[MemoryRequest, int], total_bytes: int) -> list[tuple[int, int]]:
    """Split memory into segments between blocks, and return `(start, end)` of those that contain a fixed block."""
    if not any(request.is_fixed for request in offsets):
        return []
    if total_bytes <= _SEGMENT_BYTES:
        return [(0, total_bytes)]
    fixed_ranges = []
    start = end = 0
    is_fixed = False
    for request, offset in sorted(offsets.items(), key=lambda pair: (pair[1], -pair[0].size_bytes)):
        if offset >= end and (request.kind == CONTINUOUS or offset + request.size_bytes - start > _SEGMENT_BYTES):
            if is_fixed:
                fixed_ranges.append((start, offset))
            start = offset
            is_fixed = False
        end = max(end, offset + request.size_bytes)
        is_fixed |= request.is_fixed
    if is_fixed:
        fixed_ranges.append((start, total_bytes))
    return fixed_ranges
