"""The inspector's sections on a kernel's stream and on its blocks of feature memory."""

from collections.abc import Sequence

from dash import html

from engine.analysis.memory.blocks import BlockIndex, MemoryBlock
from engine.artifact import Artifact
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.ir.graph import Node
from workbench.pages.components import (
    Content,
    render_definition_list,
    render_option_field,
    render_recompile_button,
    render_route_button,
    render_section,
    render_text_field,
)
from workbench.pages.inspector.lists import render_event_reasons, render_node_links
from workbench.presenters.graph.node_labels import shorten_node_paths
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_LIST_ITEMS = 6
_MAX_BLOCKS = 3


def render_stream_section(context: GraphViewContext, node: Node) -> Content:
    kernel = context.find_kernel(node) or node
    return _render_stage_reasons(context, "Why this stream", kernel, "stream_assignment")


def render_memory_sections(context: GraphViewContext, node: Node) -> list[Content]:
    artifact, trace = context.artifact, context.job.trace
    if trace is None:
        return []
    kernel = context.find_kernel(node) or node
    block_index = BlockIndex(artifact, trace)
    blocks = block_index.find_blocks(kernel)
    sections = [_render_block_section(artifact, block_index, block, kernel) for block in blocks[:_MAX_BLOCKS]]
    sections.append(_render_stage_reasons(context, "Why this offset", kernel, "memory_assignment"))
    if blocks and _can_move_block(artifact, blocks[0], kernel):
        sections.append(_render_move_section(artifact, kernel, block_index.find_conflicting_block(blocks[0])))
    return sections


def _render_stage_reasons(context: GraphViewContext, title: str, kernel: Node, stage_name: str) -> Content:
    if not context.artifact.stage_table.has_recorded_events:
        return None
    events = [event for event in context.history[stage_name].events if kernel.id in event.nodes]
    return render_section(title, *render_event_reasons(events, _MAX_LIST_ITEMS, is_brief=False))


def _render_block_section(artifact: Artifact, block_index: BlockIndex, block: MemoryBlock, kernel: Node) -> Content:
    buffer = block.buffer
    usage = block_index.compute_usage(block, kernel)
    entries: list[tuple[str, Content]] = [
        ("location", f"{format_bytes(buffer.size_bytes)} at offset {buffer.offset:,}")
    ]
    if block.desc:
        overhead_text = f"{format_bytes(usage.padding_bytes)} padding, {format_bytes(usage.alignment_bytes)} alignment"
        entries.append(("includes", overhead_text))
    lifetime_text = f"kernels {buffer.first_position:,} to {buffer.last_position:,}"
    entries += [
        ("lifetime", render_route_button(lifetime_text, at=str(buffer.first_position))),
        ("shared with", _render_distinct_nodes(usage.sharing_nodes)),
        ("reused from", _render_distinct_nodes(usage.previous_nodes)),
        ("reused by", _render_distinct_nodes(usage.next_nodes)),
    ]
    children = [render_definition_list(entries)]
    if artifact.executable and not usage.previous_nodes:
        children.append(html.P(block_index.explain_new_addresses(block)))
    return render_section("Memory block" if block.desc else "Workspace", *children)


def _render_distinct_nodes(nodes: Sequence[Node]) -> Content:
    if not nodes:
        return "none"
    distinct_nodes = list({node.id: node for node in nodes}.values())
    return html.Div(render_node_links(distinct_nodes, _MAX_LIST_ITEMS), className="ends")


def _can_move_block(artifact: Artifact, block: MemoryBlock, kernel: Node) -> bool:
    """Return whether the `move_blocks` option applies: `block` holds a tensor of a kernel in our own static plan."""
    if not artifact.executable or artifact.plan.is_dynamic:
        return False
    return block.desc is not None and kernel.id in artifact.plan.all_streams and not kernel.bodies


def _render_move_section(artifact: Artifact, kernel: Node, conflicting_block: MemoryBlock | None) -> Content:
    other_moves = [f"{name}={offset};" for name, offset in artifact.options.moved_blocks.items() if name != kernel.name]
    flag_prefix = f"{''.join(other_moves)}{kernel.name}="
    offset_field = render_text_field("offset", "Move it to offset", "", "4096")
    conflict_link = None
    if conflicting_block:
        label = f"Move it onto {shorten_node_paths(conflicting_block.node.name)}"
        conflict_link = render_recompile_button(
            label, "link", move_blocks=f"{flag_prefix}{conflicting_block.buffer.offset}"
        )
    return render_section(
        "Override the offset",
        render_option_field(offset_field, {"": {"move_blocks": flag_prefix + "{}"}}),
        html.Div(conflict_link, className="links"),
    )
