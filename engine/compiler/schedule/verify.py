"""The last compilation step: inject the faults that the user requests, and check the plan for hazards."""

from collections.abc import Iterator
from dataclasses import replace

from engine.compiler.schedule.hazards import find_hazards
from engine.compiler.schedule.memory.sizes import get_block_size
from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, Hazard, Operand, Plan, Task
from engine.compiler.schedule.tasks.generation import build_model_tasks
from engine.errors import DeviceError, OptionError, format_count
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Port
from engine.options.compile_options import Options

_RULE = "HazardChecker"


def find_plan_hazards(graph: Graph, plan: Plan) -> list[Hazard]:
    """Return the hazards in the current task list of the static `plan`."""
    return find_hazards(
        plan.tasks, [*plan.inputs.values(), *_iter_weight_operands(graph, plan)], plan.outputs.values(), plan.sizes
    )


def _iter_weight_operands(graph: Graph, plan: Plan) -> Iterator[Operand]:
    for node in graph.iter_all_nodes():
        if node.weight:
            buffer = plan.buffers[node.get_port()]
            yield Operand("weight", buffer.offset, node.outputs[0], buffer.tensor)


def _iter_static_part_hazards(graph: Graph, plan: Plan, root_plan: Plan) -> Iterator[Hazard]:
    """Check each static part of the dynamic `graph` as a separate model."""
    for (owner_id, name), body in plan.bodies.items():
        subgraph = graph.nodes[owner_id].subgraphs[name]
        if body.is_dynamic:
            yield from _iter_static_part_hazards(subgraph, body, root_plan)
            continue
        tasks, inputs, outputs = build_model_tasks(subgraph, body)
        initialized = [*inputs, *_iter_weight_operands(subgraph, root_plan)]
        yield from find_hazards(tasks, initialized, outputs, {**body.sizes, "weight": root_plan.sizes["weight"]})


def check_plan(editor: Editor, options: Options, plan: Plan) -> None:
    graph = editor.snapshot
    has_injected_faults = bool(options.drop_events or options.moved_blocks)
    if plan.is_dynamic and has_injected_faults:
        raise OptionError("drop_events and move_blocks need a static model, whose tasks are planned ahead.")
    if has_injected_faults:
        _drop_events(editor, options, plan)
        _move_blocks(editor, options, plan)
    plan.hazards = (
        list(_iter_static_part_hazards(graph, plan, plan)) if plan.is_dynamic else find_plan_hazards(graph, plan)
    )
    if plan.hazards and not has_injected_faults:
        raise DeviceError(f"stagescope made an unsafe plan, which is a bug. {plan.hazards[0].text}")
    for hazard in plan.hazards:
        editor.refuse(_RULE, [plan.tasks[index].node.id for index in hazard.tasks] or [graph.output.id], hazard.text)
    if not plan.hazards:
        checked_tasks = "the tasks of each static part" if plan.is_dynamic else format_count(len(plan.tasks), "task")
        reason = (
            f"In {checked_tasks}, all conflicting accesses are ordered, "
            "all reads find their tensor, and every wait ends."
        )
        editor.decide(_RULE, [graph.output.id], reason)


def remove_signal_tasks(tasks: list[Task], signal: str, events: set[int]) -> list[Task]:
    """Return `tasks` without the records and waits of type `signal` whose ids are in `events`."""

    def is_dropped(task: Task) -> bool:
        return task.kind in (*RECORD_KINDS, *WAIT_KINDS) and task.signal[0] == signal and task.event in events

    return [task for task in tasks if not is_dropped(task)]


def relocate_block(tasks: list[Task], tensor: Port, offset: int) -> list[Task]:
    """Return `tasks` with the feature memory block of `tensor` moved to `offset`."""

    def relocate_operand(operand: Operand) -> Operand:
        if operand.tensor != tensor or operand.space != "feature":
            return operand
        return operand._replace(offset=offset + operand.offset - operand.base_offset)

    return [
        replace(
            task,
            reads=tuple(operand and relocate_operand(operand) for operand in task.reads),
            writes=tuple(map(relocate_operand, task.writes)),
        )
        for task in tasks
    ]


def _drop_events(editor: Editor, options: Options, plan: Plan) -> None:
    syncs = {sync.event: sync for subplan in plan.iter_plans() for sync in subplan.syncs}
    dropped_events = set(options.drop_events)
    for event in dropped_events:
        if event not in syncs:
            raise OptionError(
                f"drop_events has {event}, but the plan has {format_count(len(syncs), plan.signal)}, numbered from 0."
            )
        editor.decide("Tampering", [syncs[event].receiver], f"The user has deleted {plan.signal} {event}.")
    plan.tasks = remove_signal_tasks(plan.tasks, plan.signal, dropped_events)


def _find_feature_write(tasks: list[Task], node_name: str) -> tuple[Task, Operand]:
    for task in tasks:
        for operand in task.writes:
            if operand.space == "feature" and task.node.name == node_name:
                return task, operand
    raise OptionError(f"move_blocks names {node_name}, but no kernel of that name writes to feature memory.")


def _move_blocks(editor: Editor, options: Options, plan: Plan) -> None:
    for name, offset in options.moved_blocks.items():
        task, operand = _find_feature_write(plan.tasks, name)
        size = (
            operand.tensor_slice.row_count * operand.tensor_slice.pitch_bytes
            if operand.tensor_slice
            else get_block_size(operand.desc)
        )
        if offset + size > options.chip.memory_bytes:
            raise OptionError(f"move_blocks puts {name} beyond the memory of {options.chip.name}.")
        plan.tasks = relocate_block(plan.tasks, operand.tensor, offset)
        plan.sizes["feature"] = max(plan.sizes["feature"], offset + size)
        editor.decide("Tampering", [task.node.id], f"The user has moved the result of {name} to offset {offset:,}.")
