"""The order of a GE graph's tasks: listed in an offline model, or implied by the ops of a dump."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.cann.blocks import STORED_TYPES
from engine.compiler.schedule.plan import RECORD_KINDS, WAIT_KINDS, TaskKind
from engine.io.cann.om import GeTask
from engine.io.cann.records import GeOp
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Node, NodeId
from engine.target.chip import AI_CPU, DSA, DVPP, FFTS, HCCL

_SIGNAL_KINDS: dict[str, TaskKind] = {
    "Send": "event_record", "Recv": "event_wait", "SendNotify": "notify_record", "RecvNotify": "notify_wait",
}  # fmt: skip
_NO_TASK_TYPES = (
    *STORED_TYPES, "PlaceHolder", "End", "NoOp", "Reshape", "Squeeze", "SqueezeV2", "Unsqueeze", "UnsqueezeV2",
    "ExpandDims", "FlattenV2", "ReFormat", "PhonyConcat", "PhonySplit", "Bitcast",
)  # fmt: skip
# These three are keyed by GE's task type.
_TASK_KINDS: dict[int, TaskKind] = {1: "event_record", 2: "event_wait", 13: "memcpy"}
_TASK_UNITS = {5: AI_CPU, 6: HCCL, 29: FFTS}
_MARKER_TASK_TYPES = (3, 4, 19)


class TaskEntry(NamedTuple):
    stream: int
    kind: TaskKind
    node: Node
    event: int | None
    unit: str


def convert_listed_tasks(
    nodes: Sequence[Node], records: Mapping[NodeId, GeOp], tasks: Sequence[GeTask]
) -> tuple[list[TaskEntry], int | None]:
    """Return the entries for `tasks`, and the type of the last task that matches no op, if there is one."""
    nodes_by_op_id = {records[node.id].id: node for node in nodes}
    referenced_op_ids = {task.op_id for task in tasks}
    # A task whose fields cannot be read belongs to the next op of its stream that no other task refers to.
    unreferenced_nodes: defaultdict[int, list[Node]] = defaultdict(list)
    for op_id, candidate in sorted(nodes_by_op_id.items(), reverse=True):
        if op_id not in referenced_op_ids and candidate.engine in (DSA, DVPP, FFTS):
            unreferenced_nodes[records[candidate.id].stream].append(candidate)

    entries = []
    unmatched_type = None
    previous_node = nodes[0] if nodes else None
    for task in tasks:
        if task.type in _MARKER_TASK_TYPES:
            continue
        kind = _TASK_KINDS.get(task.type, "kernel")
        node = nodes_by_op_id.get(-1 if task.op_id is None else task.op_id)
        is_signal = kind in RECORD_KINDS or kind in WAIT_KINDS
        if node is None and not is_signal:
            if unreferenced_nodes[task.stream]:
                node = unreferenced_nodes[task.stream].pop()
            else:
                kind = "barrier"
                unmatched_type = task.type
        node = previous_node = node or previous_node
        if node:
            event = task.event if is_signal else None
            entries.append(TaskEntry(task.stream, kind, node, event, _TASK_UNITS.get(task.type, node.engine)))
    return entries, unmatched_type


def infer_tasks(nodes: Sequence[Node], records: Mapping[NodeId, GeOp]) -> list[TaskEntry]:
    """Return one entry per op that does work. Until GE has inserted events, each edge between streams implies one."""
    has_events = any(records[node.id].type in _SIGNAL_KINDS for node in nodes)
    producers: dict[NodeId, set[NodeId]] = {}  # for each node, the nearest nodes with a task: itself, or ancestors
    waited_events: dict[NodeId, list[int]] = {}
    recorded_events: defaultdict[NodeId, list[int]] = defaultdict(list)
    task_nodes = []
    event_count = 0
    for node in _sort_by_op_id(nodes, records):
        op = records[node.id]
        senders = {sender for source in node.get_predecessors() for sender in producers.get(source, ())}
        if not _has_task(node, op):
            producers[node.id] = senders
            continue
        producers[node.id] = {node.id}
        task_nodes.append(node)
        waited_events[node.id] = []
        for sender in sorted(senders):
            if not has_events and records[sender].stream != op.stream:
                waited_events[node.id].append(event_count)
                recorded_events[sender].append(event_count)
                event_count += 1

    entries = []
    for node in task_nodes:
        op = records[node.id]
        own_event = op.attrs.get("event_id", op.attrs.get("notify_id", 0)) if op.type in _SIGNAL_KINDS else None
        entries += [TaskEntry(op.stream, "event_wait", node, event, "") for event in waited_events[node.id]]
        entries.append(TaskEntry(op.stream, _SIGNAL_KINDS.get(op.type, "kernel"), node, own_event, node.engine))
        entries += [TaskEntry(op.stream, "event_record", node, event, "") for event in recorded_events[node.id]]
    return entries


def _sort_by_op_id(nodes: Sequence[Node], records: Mapping[NodeId, GeOp]) -> Sequence[Node]:
    """Return `nodes` in the order of GE's op ids, or unchanged if that order is not topological."""
    sorted_nodes = sorted(nodes, key=lambda node: records[node.id].id)
    indices = {node.id: index for index, node in enumerate(sorted_nodes)}
    if any(indices[source] > indices[node.id] for node in nodes for source in node.get_predecessors()):
        return nodes
    return sorted_nodes


def _has_task(node: Node, op: GeOp) -> bool:
    return not (
        node.op in (DATA, CONST, NET_OUTPUT)
        or op.type in _NO_TASK_TYPES
        or op.attrs.get("_no_task")
        or node.bodies
        or op.stream < 0
    )
