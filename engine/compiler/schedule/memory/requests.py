"""The feature memory requests of tensors and workspaces, merged where they must or may share a block."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.compiler.schedule.dataflow import is_atomic
from engine.compiler.schedule.memory.sizes import ALIGNMENT, get_block_size, round_to_block_size
from engine.compiler.schedule.plan import Plan, TensorSlice
from engine.ir.editor import Editor
from engine.ir.graph import WHILE, Node, Port
from engine.ops.registry import OPS, get_ge_type, get_op_kind
from engine.options.compile_options import Options
from engine.target.tiling import compute_workspace_bytes

CONTINUOUS, ATOMIC, UNSHARED = "continuous", "atomic", "unshared"


@dataclass(eq=False)
class MemoryRequest:
    """One block of feature memory. Positions index `plan.kernels`."""

    size_bytes: int
    accesses: list[int]  # the positions of the kernels that read or write it, in order
    member_offsets: dict[Port, int]  # the offset in the block of each tensor or workspace
    kind: str = ""  # CONTINUOUS, ATOMIC, UNSHARED, or "" for an ordinary block
    is_fixed: bool = False
    writers: list[int] = field(default_factory=list)


def get_workspace_port(node: Node) -> Port:
    """Return the pseudo-port, after the last output of `node`, that identifies its workspace."""
    return node.get_port(len(node.outputs))


def compute_staging_offsets(node: Node) -> list[int]:
    """Return the offsets in a While's workspace of each iteration result and the condition, then the end offset."""
    sizes = [*map(get_block_size, node.outputs), ALIGNMENT] if node.op == WHILE else []
    return list(itertools.accumulate(sizes, initial=0))


def find_accesses(plan: Plan, roots: Mapping[Port, Port]) -> dict[Port, list[int]]:
    """Map each alias root to the positions of the kernels that read or write it."""
    accesses: defaultdict[Port, list[int]] = defaultdict(list)
    for position, node in enumerate(plan.kernels):
        for port in (*filter(None, node.inputs), *map(node.get_port, range(len(node.outputs)))):
            accesses[roots[port]].append(position)
    return accesses


class RequestBuilder:
    """Builds the memory requests of one graph, and records its in-place kernels in `plan`."""

    def __init__(
        self,
        editor: Editor,
        plan: Plan,
        roots: Mapping[Port, Port],
        slices: Mapping[Port, TensorSlice],
        accesses: Mapping[Port, list[int]],
    ) -> None:
        self._editor = editor
        self._plan = plan
        self._roots = roots
        self._slices = slices
        self._accesses = accesses
        self._requests = {
            port: MemoryRequest(get_block_size(editor.get_desc(port)), list(positions), {port: 0})
            for port, positions in accesses.items()
            if port not in plan.buffers
        }

    def build_requests(self, options: Options) -> list[MemoryRequest]:
        """Return the requests in order of first access."""
        plan = self._plan
        unshared_names = set(options.op_no_reuse_mem)
        cleared_ids = {node.id for node in plan.precleared_kernels}
        is_inplace_enabled = options.enable_inplace
        is_reuse_enabled = not options.disable_reuse_memory
        for position, node in enumerate(plan.kernels):
            is_unshared = unshared_names and _matches_name_or_type(node, unshared_names)
            for output in range(len(node.outputs)):
                request = self._requests.get(self._roots[node.get_port(output)])
                if request is None:
                    continue
                request.writers.append(position)
                if node.id in cleared_ids:
                    request.kind = ATOMIC
                elif is_unshared:
                    request.kind = UNSHARED
            if size_bytes := _compute_workspace_bytes(node, options, plan):
                port = get_workspace_port(node)
                is_fixed = any(plan.bodies[node.id, name].fixed_bytes for name in node.bodies)
                self._requests[port] = MemoryRequest(
                    size_bytes, [position], {port: 0}, is_fixed=is_fixed, writers=[position]
                )
            op = OPS.get(node.op)
            if op and (op.continuous or op.fixed_address):
                self._apply_address_constraints(node)
            if not is_reuse_enabled:
                continue
            if is_inplace_enabled and all(get_op_kind(member) == "elementwise" for member in node.members):
                self._try_in_place(position, range(len(node.inputs)))
            elif op and op.in_place:
                self._try_in_place(position, range(1))
        return sorted(dict.fromkeys(self._requests.values()), key=lambda request: request.accesses[0])

    def _apply_address_constraints(self, node: Node) -> None:
        op = OPS[node.op]
        roots_by_side = {
            "inputs": [self._roots[port] for port in node.inputs if port],
            "outputs": [self._roots[node.get_port(output)] for output in range(len(node.outputs))],
        }
        for side in op.continuous:
            self._merge_requests(roots_by_side[side], CONTINUOUS)
        if op.fixed_address:
            for root in itertools.chain(*roots_by_side.values()):
                if root in self._requests:
                    self._requests[root].is_fixed = True

    def _merge_requests(self, ports: list[Port], kind: str) -> None:
        """Merge the requests of `ports`: consecutively if `kind` is CONTINUOUS, and otherwise at the same offset."""
        merged, *others = (self._requests[port] for port in ports)
        for other in others:
            start = merged.size_bytes if kind == CONTINUOUS else 0
            merged.member_offsets |= {port: start + offset for port, offset in other.member_offsets.items()}
            merged.size_bytes = max(merged.size_bytes, start + other.size_bytes)
            merged.is_fixed |= other.is_fixed
            merged.accesses += other.accesses
            if kind:
                merged.writers += other.writers
            self._requests.update(dict.fromkeys(other.member_offsets, merged))
        merged.kind = kind
        if kind:
            merged.accesses.sort()

    def _try_in_place(self, position: int, slots: range) -> None:
        """Let the kernel at `position` overwrite the first eligible input in `slots`, or record why it cannot."""
        editor, plan = self._editor, self._plan
        node = plan.kernels[position]
        output = node.get_port()
        if output not in self._requests or self._requests[output].kind or is_atomic(node):
            return
        if any(port in self._slices for port in node.inputs if port):
            return
        stream = plan.streams[node.id]
        output_desc = node.outputs[0]
        cause = "none of its inputs is a result of the same size"
        for slot in slots:
            port = node.inputs[slot]
            if not port:
                continue
            root = self._roots[port]
            request = self._requests.get(root)
            if request is None or request.kind:
                continue
            input_desc = editor.get_desc(port)
            if (input_desc.layout, input_desc.storage_bytes) != (output_desc.layout, output_desc.storage_bytes):
                continue
            input_name = editor[port.node].name
            if request.accesses[-1] != position:
                cause = f"{plan.kernels[request.accesses[-1]].name} reads {input_name} later"
            elif any(plan.streams[plan.kernels[access].id] != stream for access in self._accesses[root]):
                cause = f"{input_name} is also used on another stream"
            else:
                self._merge_requests([root, output], "")
                plan.in_place_slots[node.id] = slot
                reason = f"{node.name} is the last to read {input_name}, so it overwrites that input."
                editor.decide("InplacePass", [node.id], reason)
                return
        editor.refuse("InplacePass", [node.id], f"{node.name} does not work in place: {cause}.")


def _matches_name_or_type(kernel: Node, names: set[str]) -> bool:
    return any(not names.isdisjoint((node.name, node.op, get_ge_type(node))) for node in (kernel, *kernel.members))


def _compute_workspace_bytes(node: Node, options: Options, plan: Plan) -> int:
    if node.bodies:
        # Only one body runs at a time, so the largest determines the size.
        body_bytes = max(plan.bodies[node.id, name].sizes["feature"] for name in node.bodies)
        return (compute_staging_offsets(node)[-1] + body_bytes) or ALIGNMENT
    size_bytes = compute_workspace_bytes(node, options.chip)
    return round_to_block_size(size_bytes) if size_bytes else 0
