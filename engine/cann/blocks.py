"""The blocks of feature memory that a GE graph's offsets describe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from engine.compiler.schedule.memory.sizes import ALIGNMENT, round_up
from engine.compiler.schedule.plan import Operand
from engine.io.cann.records import GeOp
from engine.ir.graph import Node, NodeId, Port
from engine.ir.tensor import UINT8, UNDEFINED, TensorDesc, is_static

STORED_TYPES = ("Const", "Constant", "Variable", "VariableV2", "FileConstant", "ConstPlaceHolder")


@dataclass(eq=False)
class Block:
    operand: Operand
    size: int
    writer_indices: list[int] = field(default_factory=list)  # into the plan's kernels
    access_indices: list[int] = field(default_factory=list)
    role: str = ""  # "io", or "atomic" (cleared at the start of a run); a block with a role shares no memory

    @property
    def end(self) -> int:
        return self.operand.offset + self.size

    @property
    def data_end(self) -> int:
        """The end of the tensor, without padding."""
        return self.operand.offset + self.operand.desc.storage_bytes


class BlockTracker:
    """Tracks which block holds each tensor, while the kernels are visited in execution order."""

    def __init__(self, nodes: Mapping[NodeId, Node], records: Mapping[NodeId, GeOp]) -> None:
        self.blocks: list[Block] = []
        self._nodes = nodes
        self._records = records
        ops = [records[node_id] for node_id in nodes]
        self._has_offsets = any(any(op.output_offsets) for op in ops)
        variable_ops = (op for op in ops if op.type in STORED_TYPES and op.type != "Const")
        self._variable_offsets = {offset for op in variable_ops for offset in op.output_offsets if offset}
        self._blocks_by_port: dict[Port, list[Block]] = {}
        self._latest_by_offset: dict[int, Block] = {}

    def add_outputs(
        self, node: Node, kernel_index: int, input_blocks: Sequence[Block] = (), role: str = ""
    ) -> list[Block]:
        """Return the blocks that `node` writes. An output at an input's offset is a reference, or is in place."""
        if self._records[node.id].attrs.get("is_atomic_node"):
            role = "atomic"
        output_blocks = []
        for operand, size in self._iter_feature_outputs(node):
            reused = (block for block in input_blocks if block.operand.offset == operand.offset and size <= block.size)
            block = next(reused, None) or self._add_block(operand, size, kernel_index, role)
            output_blocks.append(block)
            self._blocks_by_port[operand.tensor] = [block]
        return output_blocks

    def add_workspaces(self, node: Node, kernel_index: int) -> list[Block]:
        op = self._records[node.id]
        # The workspace of the op that clears the atomic region is that region.
        if op.type in ("AtomicAddrClean", "MemSet") or not self._has_offsets:
            return []
        blocks = []
        for slot, (offset, size) in enumerate(op.workspaces, start=len(node.outputs)):
            if size > 0 and offset >= 0:
                operand = Operand("feature", offset, TensorDesc.from_origin(UINT8, (size,)), node.get_port(slot))
                blocks.append(self._add_block(operand, size, kernel_index))
        return blocks

    def find_input_blocks(self, node: Node) -> list[Block]:
        return [block for port in node.inputs if port for block in self._find_blocks(port)]

    def _find_blocks(self, port: Port) -> list[Block]:
        """A node without a task writes nothing, so its output is the blocks last written in its address range."""
        if port in self._blocks_by_port:
            return self._blocks_by_port[port]
        blocks = self._blocks_by_port[port] = []
        for operand, _ in self._iter_feature_outputs(self._nodes[port.node]):
            if operand.tensor != port:
                continue
            offset = operand.offset
            end = offset + operand.desc.storage_bytes
            block = self._find_containing_block(offset)
            while block and offset < end and block not in blocks:
                blocks.append(block)
                offset = block.data_end
                block = self._latest_by_offset.get(offset)
        return blocks

    def _find_containing_block(self, offset: int) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.operand.offset <= offset < block.data_end), None)

    def _add_block(self, operand: Operand, size: int, kernel_index: int, role: str = "") -> Block:
        block = Block(operand, round_up(size, ALIGNMENT), [kernel_index], [kernel_index], role)
        self._latest_by_offset[operand.offset] = block
        self.blocks.append(block)
        return block

    def _iter_feature_outputs(self, node: Node) -> Iterator[tuple[Operand, int]]:
        """Yield `(operand, size)` for each output of `node` that is in feature memory."""
        op = self._records[node.id]
        if not self._has_offsets or op.type in STORED_TYPES:
            return
        memory_types = op.attrs.get("_output_memory_type")
        for slot, (offset, tensor) in enumerate(zip(op.output_offsets, op.output_tensors, strict=False)):
            if isinstance(memory_types, tuple) and slot < len(memory_types) and memory_types[slot]:
                continue
            size = tensor.other_fields.get("size")
            if offset < 0 or offset in self._variable_offsets or type(size) is not int or size <= 0:
                continue
            desc = tensor.desc
            if desc.dtype == UNDEFINED or not is_static(desc.storage_shape) or desc.storage_bytes > size:
                desc = TensorDesc.from_origin(UINT8, (size,))
            yield Operand("feature", offset, desc, node.get_port(slot)), size
