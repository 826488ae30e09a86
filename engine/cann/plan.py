"""Building a Plan from the streams, events and offsets that a GE graph records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.cann.blocks import Block, BlockTracker
from engine.cann.task_sequence import TaskEntry, convert_listed_tasks, infer_tasks
from engine.compiler.schedule.hazards import find_hazards
from engine.compiler.schedule.memory.lifetimes import KernelOrder
from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, Plan, Sync, Task
from engine.emulator.timing.task_cost import RecordedTask
from engine.io.cann.om import GeTask
from engine.io.cann.records import GeOp
from engine.ir.graph import NET_OUTPUT, Graph, Node, NodeId
from engine.ops.registry import get_ge_type
from engine.target.chip import AI_CPU, Chip
from engine.target.cost import Cost, estimate_fitted_cost

_JUMP_TYPES = ("StreamActive", "StreamSwitch", "StreamSwitchN", "LabelSet", "LabelGotoEx", "LabelSwitchByIndex")


@dataclass(frozen=True)
class RecordedPlan:
    plan: Plan
    blocks: list[Block]
    unchecked_reason: str  # why the hazard checker did not run; empty if it did


def build_recorded_plan(
    graph: Graph, records: Mapping[NodeId, GeOp], listed_tasks: Sequence[GeTask] | None, chip: Chip
) -> RecordedPlan:
    """Build the plan of `graph`. `listed_tasks` are those of an offline model, or None for a dump."""
    nodes = {node.id: node for node in graph.iter_all_nodes()}
    tracker = BlockTracker(nodes, records)
    input_operands = [block.operand for node in graph.inputs for block in tracker.add_outputs(node, 0, role="io")]
    unmatched_type = None
    if listed_tasks is None:
        entries = infer_tasks(list(nodes.values()), records)
    else:
        entries, unmatched_type = convert_listed_tasks(list(nodes.values()), records, listed_tasks)

    plan = Plan()
    plan.tasks = [_build_task(entry, plan, tracker, chip) for entry in entries]
    _link_events(plan)
    output_blocks = [block for node in graph if node.op == NET_OUTPUT for block in tracker.find_input_blocks(node)]
    for block in output_blocks:
        block.role = "io"
    plan.sizes = {"feature": max((block.end for block in tracker.blocks), default=0), "io": 0, "weight": 0}

    unchecked_reason = ""
    if any(records[node_id].type in _JUMP_TYPES for node_id in nodes):
        unchecked_reason = "its jumps and stream activations are not read"
    elif not tracker.blocks:
        unchecked_reason = "it has no offsets and sizes"
    elif unmatched_type is not None:
        unchecked_reason = f"its tasks of type {unmatched_type} are not read"
    else:
        plan.hazards = find_hazards(plan.tasks, input_operands, [block.operand for block in output_blocks], plan.sizes)
    return RecordedPlan(plan, tracker.blocks, unchecked_reason)


def _build_task(entry: TaskEntry, plan: Plan, tracker: BlockTracker, chip: Chip) -> Task:
    """Return the task for `entry`. The first task of an op also adds it to `plan.kernels`."""
    stream, kind, node, event, unit = entry
    if event is not None:
        return Task(stream, kind, node, event)
    if node.id in plan.streams or kind == "barrier":  # a further task of the same op, or one of no known op
        return RecordedTask(stream, "barrier", node, cost=Cost(chip.launch_us), unit=unit)
    kernel_index = len(plan.kernels)
    plan.kernels.append(node)
    plan.streams[node.id] = stream
    input_blocks = tracker.find_input_blocks(node)
    for block in input_blocks:
        block.access_indices.append(kernel_index)
    written_blocks = tracker.add_outputs(node, kernel_index, input_blocks) + tracker.add_workspaces(node, kernel_index)
    overwritten_slot = next((slot for slot, block in enumerate(input_blocks) if block in written_blocks), None)
    cost = estimate_fitted_cost(get_ge_type(node), node.input_descs, node.outputs, chip, is_cpu=unit == AI_CPU)
    reads = tuple(block.operand for block in input_blocks)
    writes = tuple(block.operand for block in written_blocks)
    return RecordedTask(stream, kind, node, None, reads, writes, in_place_slot=overwritten_slot, cost=cost, unit=unit)


def _link_events(plan: Plan) -> None:
    """Fill `plan.syncs`: an event leads from the kernel before its record to the kernel after its wait."""
    recorded_signals = {task.signal for task in plan.tasks if task.kind in RECORD_KINDS}
    plan.tasks = [task for task in plan.tasks if task.kind not in WAIT_KINDS or task.signal in recorded_signals]
    last_kernels: dict[int, Node] = {}  # by stream
    senders: dict[object, Node] = {}  # by signal
    pending_waits: defaultdict[int, list[Task]] = defaultdict(list)
    for task in plan.tasks:
        if task.kind in RECORD_KINDS:
            if task.stream in last_kernels:
                senders[task.signal] = last_kernels[task.stream]
        elif task.kind in WAIT_KINDS:
            pending_waits[task.stream].append(task)
        elif task.kind != "barrier":
            last_kernels[task.stream] = task.node
            for wait in pending_waits.pop(task.stream, []):
                if wait.signal in senders:
                    plan.syncs.append(Sync(wait.event or 0, senders[wait.signal].id, task.node.id, "GE made it."))
    if plan.syncs:
        order = KernelOrder(plan)
        plan.syncs = [sync._replace(is_redundant=order.is_implied(sync)) for sync in plan.syncs]
