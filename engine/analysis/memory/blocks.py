"""Relate the blocks of feature memory to the nodes that write, share and reuse them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine.analysis.history.task_nodes import find_compute_node
from engine.analysis.memory.usage import (
    explain_no_reuse,
    find_aliasing_blocks,
    find_interfering_blocks,
    get_unpadded_bytes,
)
from engine.artifact import Artifact
from engine.compiler.schedule.plan import Buffer
from engine.emulator.timing.trace import Trace
from engine.ir.graph import Node
from engine.ir.tensor import TensorDesc, is_static


class MemoryBlock(NamedTuple):
    buffer: Buffer
    node: Node  # the node of the final compute graph that it is allocated for
    desc: TensorDesc | None  # of the tensor that is written into it; None for a workspace


@dataclass(frozen=True)
class BlockUsage:
    padding_bytes: int  # added by the storage format; 0 for a workspace
    alignment_bytes: int  # added by the planner; 0 for a workspace
    sharing_nodes: tuple[Node, ...]  # their outputs are views of the block, or are computed in place
    previous_nodes: tuple[Node, ...]  # their blocks had its addresses earlier, the latest first
    next_nodes: tuple[Node, ...]  # their blocks have its addresses later


def iter_memory_blocks(artifact: Artifact, trace: Trace) -> Iterator[MemoryBlock]:
    """Yield each buffer of `trace` with its node and its tensor."""
    written_descs = {
        operand.tensor: operand.desc
        for task, _, _ in trace.slots
        for operand in task.writes
        if not operand.tensor_slice
    }
    compute_nodes = artifact.final_stage.all_nodes
    execute_nodes = artifact.history[-1].all_nodes
    for buffer in trace.buffers:
        port = buffer.tensor
        node = compute_nodes.get(port.node) or execute_nodes[port.node]
        desc = written_descs.get(port) or _find_static_desc(node, port.output)
        yield MemoryBlock(buffer, find_compute_node(artifact, node), desc)


def _find_static_desc(node: Node, output_index: int) -> TensorDesc | None:
    descs = node.outputs[output_index:]  # empty for a workspace
    return descs[0] if descs and is_static(descs[0].storage_shape) else None


class BlockIndex:
    """Answers queries about the blocks of one trace."""

    def __init__(self, artifact: Artifact, trace: Trace) -> None:
        self._artifact = artifact
        self._trace = trace
        self._blocks = list(iter_memory_blocks(artifact, trace))
        self._blocks_by_buffer = {block.buffer: block for block in self._blocks}
        # Maps each port to the tensor whose buffer holds it.
        self._root_ports = {
            port: buffer.tensor for plan in artifact.plan.iter_plans() for port, buffer in plan.buffers.items()
        }

    def find_blocks(self, node: Node) -> list[MemoryBlock]:
        """Return the blocks that are allocated for `node`, and the one that holds its first output."""
        root_port = self._root_ports.get(node.get_port())
        return [block for block in self._blocks if block.node.id == node.id or block.buffer.tensor == root_port]

    def compute_usage(self, block: MemoryBlock, node: Node) -> BlockUsage:
        """Return the usage of `block`, one of the blocks of `node`. `sharing_nodes` excludes `node`."""
        buffer, _, desc = block
        final_nodes = self._artifact.final_stage.all_nodes
        aliases = [self._blocks_by_buffer[other] for other in find_aliasing_blocks(self._trace, buffer)]
        return BlockUsage(
            padding_bytes=desc.storage_bytes - get_unpadded_bytes(desc) if desc else 0,
            alignment_bytes=buffer.size_bytes - desc.storage_bytes if desc else 0,
            sharing_nodes=tuple(
                final_nodes[port.node]
                for port, root_port in self._root_ports.items()
                if root_port == buffer.tensor and port.node != node.id
            ),
            previous_nodes=tuple(
                alias.node for alias in reversed(aliases) if alias.buffer.last_position < buffer.first_position
            ),
            next_nodes=tuple(alias.node for alias in aliases if alias.buffer.first_position > buffer.last_position),
        )

    def explain_new_addresses(self, block: MemoryBlock) -> str:
        """Explain why `block`, the first at its addresses, reused no freed block."""
        if self._artifact.options.disable_reuse_memory:
            return "disable_reuse_memory gives every tensor its own address range."
        node_streams = self._artifact.plan.all_streams
        streams = {buffer.tensor: node_streams.get(node.id, 0) for buffer, node, _ in self._blocks}
        return explain_no_reuse(self._trace, block.buffer, streams)

    def find_conflicting_block(self, block: MemoryBlock) -> MemoryBlock | None:
        """Return a block that is live together with `block`, preferring one that outlives it, then the largest."""
        buffer = max(
            find_interfering_blocks(self._trace, block.buffer),
            key=lambda other: (other.last_position > block.buffer.last_position, other.size_bytes),
            default=None,
        )
        return self._blocks_by_buffer[buffer] if buffer else None
