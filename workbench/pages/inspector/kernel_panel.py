"""The inspector's sections on the kernel of the selected node: its execution, and the pins to try on it."""

from collections.abc import Sequence

from dash import html

from engine.analysis.history.pins import find_legal_pins
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.plan import Task
from engine.emulator.timing.task_cost import RecordedTask, compute_task_cost
from engine.emulator.timing.trace import Slot, format_duration
from engine.ir.graph import Node
from engine.target.chip import Chip
from workbench.jobs.experiments import build_experiment_query, parse_changes
from workbench.pages.components import Content, render_definition_list, render_route_button, render_section
from workbench.presenters.graph.node_labels import shorten_node_paths
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_WRITES = 3

type _Entry = tuple[str, Content]


def render_pin_section(context: GraphViewContext, node: Node) -> Content:
    """Render a link for each legal pin of `node`. It adds the pin to the current experiment."""
    if not context.job.is_compiled or not context.artifact.executable or not context.find_kernel(node):
        return None
    pins = find_legal_pins(context.history, node, context.artifact.options.chip)
    if not pins:
        return None
    changes = parse_changes(context.query)
    links = [
        render_route_button(f"it ran in {pin.value}?", **build_experiment_query([*changes, (pin.flag, pin.flag_text)]))
        for pin in pins
    ]
    return render_section("What if", html.Div(links, className="links"))


def render_execution_section(context: GraphViewContext, node: Node) -> Content:
    kernel = context.find_kernel(node)
    trace = context.job.trace if kernel else None
    if not kernel or not trace:
        return None
    slots = [slot for slot in trace.slots if slot.task.kind == "kernel" and slot.task.node.id == kernel.id]
    if not slots:
        return None
    if isinstance(slots[0].task, RecordedTask):
        entries = _build_recorded_entries(context, kernel, slots, trace.basis)
    else:
        entries = _build_emulated_entries(context, kernel, slots)
        if kernel.id != node.id:
            link = render_route_button(
                shorten_node_paths(kernel.name), node=str(kernel.id), stage=context.artifact.final_stage.name
            )
            entries.insert(0, ("kernel", link))
    return render_section("On the device", render_definition_list(entries))


def _build_recorded_entries(context: GraphViewContext, kernel: Node, slots: Sequence[Slot], basis: str) -> list[_Entry]:
    entries = [(basis, _render_timeline_link(slots[0]))]
    if len(slots) > 1:
        total_us = sum(slot.end_us - slot.start_us for slot in slots)
        entries.append(("runs", f"{len(slots):,}, in {format_duration(total_us)}"))
    return [*entries, *_build_measured_entries(context, kernel)]


def _build_emulated_entries(context: GraphViewContext, kernel: Node, slots: Sequence[Slot]) -> list[_Entry]:
    task = slots[0].task
    entries = [
        ("stream", render_route_button(str(task.stream), page="streams")),
        ("modelled", _render_timeline_link(slots[0])),
        *_build_measured_entries(context, kernel),
    ]
    if len(slots) > 1:
        entries.append(("runs", f"{len(slots):,} times; this is the first"))
    write_texts = [
        f"{format_bytes(operand.desc.storage_bytes)} at {operand.space} offset {operand.offset:,}"
        for operand in task.writes[:_MAX_WRITES]
    ]
    return [
        *entries,
        *_build_cost_entries(task, context.artifact.options.chip),
        ("writes", render_route_button("; ".join(write_texts), page="memory")),
        ("layout", render_route_button(task.node.outputs[0].storage_format, page="layout")),
    ]


def _build_cost_entries(task: Task, chip: Chip) -> list[_Entry]:
    cost = compute_task_cost(task, chip)
    return [
        ("compute", format_duration(cost.compute_us)),
        ("memory", f"{format_duration(cost.memory_us)}, moving {format_bytes(cost.moved_bytes)}"),
        ("bound by", cost.bound),
    ]


def _build_measured_entries(context: GraphViewContext, kernel: Node) -> list[_Entry]:
    """Return the time of `kernel` in the profile that is open for comparison, if it has one."""
    measured_us = (context.measured_times_us or {}).get(kernel.id)
    return [("measured", format_duration(measured_us))] if measured_us else []


def _render_timeline_link(slot: Slot) -> Content:
    return render_route_button(
        f"{format_duration(slot.end_us - slot.start_us)} from {format_duration(slot.start_us)}", page="timeline"
    )
