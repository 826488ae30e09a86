"""Insertion of events between streams, and splitting of streams that exceed the device's task limit."""

import itertools
from collections import Counter
from collections.abc import Mapping

from engine.compiler.schedule.dataflow import is_atomic
from engine.compiler.schedule.memory.lifetimes import KernelOrder
from engine.compiler.schedule.plan import Plan, Sync
from engine.ir.editor import Editor
from engine.ir.graph import NodeId
from engine.options.compile_options import Options

_RESERVED_TASK_COUNT = 27
_HUGE_STREAM_FACTOR = 8  # enable_single_stream multiplies the stream depth by this


def insert_sync_events(
    editor: Editor, plan: Plan, dependencies: Mapping[NodeId, list[NodeId]], default_stream: int, first_event: int
) -> int:
    """Add an event for each cross-stream edge that GE's two rules do not remove. Return the next free event id."""
    streams = plan.streams
    positions = {kernel: index for index, kernel in enumerate(dependencies)}

    def record_omission(rule: str, sender: NodeId, receiver: NodeId, cause: str) -> None:
        reason = f"{editor[receiver].name} needs no event from {editor[sender].name}: {cause}."
        editor.decide(rule, [receiver, sender], reason)

    first_receivers: dict[tuple[NodeId, int], NodeId] = {}  # by sender and receiving stream
    for receiver, senders in dependencies.items():
        for sender in senders:
            if streams[sender] == streams[receiver]:
                continue
            first_receiver = first_receivers.setdefault((sender, streams[receiver]), receiver)
            if first_receiver != receiver:
                cause = f"{editor[first_receiver].name}, earlier on its stream, already waits for it"
                record_omission("OptimizeBySendEvents", sender, receiver, cause)
    edges = [(sender, receiver) for (sender, _), receiver in first_receivers.items()]
    edges.sort(key=lambda edge: positions[edge[0]])
    last_senders = {(receiver, streams[sender]): sender for sender, receiver in edges}
    for sender, receiver in edges:
        last_sender = last_senders[receiver, streams[sender]]
        if last_sender != sender:
            cause = f"it waits for {editor[last_sender].name}, which runs later on the same stream"
            record_omission("OptimizeByRecvEvents", sender, receiver, cause)
        else:
            receiver_text = f"{editor[receiver].name} on stream {streams[receiver]}"
            reason = f"{receiver_text} needs {editor[sender].name} on {streams[sender]}"
            plan.syncs.append(Sync(first_event + len(plan.syncs), sender, receiver, reason))
    if editor.body_key:
        last_kernels = {streams[kernel]: kernel for kernel in dependencies}
        for stream, kernel in last_kernels.items():
            if stream != default_stream:
                reason = _format_body_end_reason(stream, editor[kernel].name)
                plan.syncs.append(Sync(first_event + len(plan.syncs), kernel, editor.snapshot.output.id, reason))
    if plan.syncs:
        order = KernelOrder(plan)
        plan.syncs = [sync._replace(is_redundant=order.is_implied(sync)) for sync in plan.syncs]
    for sync in plan.syncs:
        editor.decide("InsertSyncEvents", [sync.receiver, sync.sender], _format_sync(plan, sync))
    return first_event + len(plan.syncs)


def _format_body_end_reason(stream: int, kernel_name: str) -> str:
    return f"the body ends only when stream {stream} has finished {kernel_name}"


def _format_sync(plan: Plan, sync: Sync) -> str:
    text = f"{plan.signal.title()} {sync.event}: {sync.reason}."
    if sync.is_redundant:
        text += " The other events imply it, but GE's rules do not detect that."
    return text


def split_streams(editor: Editor, options: Options, plan: Plan) -> None:
    """Split each logical stream that has more tasks than the chip's stream depth into physical streams."""
    depth = options.chip.stream_depth
    if options.enable_single_stream:
        depth *= _HUGE_STREAM_FACTOR
    if depth:
        _StreamSplitter(plan, depth - _RESERVED_TASK_COUNT).split_graph(editor, plan, Counter(), {})


class _StreamSplitter:
    def __init__(self, root_plan: Plan, max_task_count: int) -> None:
        self._max_task_count = max_task_count
        self._stream_ids = itertools.count(root_plan.stream_count)
        last_event = max((sync.event for plan in root_plan.iter_plans() for sync in plan.syncs), default=-1)
        self._event_ids = itertools.count(last_event + 1)

    def split_graph(
        self, editor: Editor, plan: Plan, task_counts: Counter[int], initial_streams: dict[int, int]
    ) -> None:
        """`initial_streams` maps logical to physical streams at entry: a body starts on the stream of its owner."""
        sync_task_counts = Counter(
            kernel for sync in plan.syncs for kernel in (sync.sender, sync.receiver, sync.receiver)
        )
        last_kernels: dict[int, NodeId] = {}
        physical_streams = dict(initial_streams)
        for node in plan.kernels:
            logical = plan.streams[node.id]
            stream = physical_streams.setdefault(logical, logical)
            task_count = 1 + sync_task_counts[node.id] + len(plan.cache_tasks.get(node.id, ()))
            if is_atomic(node):
                task_count += 1
            if node.id in plan.attached_streams:
                task_count += 3
            can_split = logical in last_kernels and not (
                plan.is_dynamic or node.bodies or node.id in plan.shared_launch_ids
            )
            if can_split and task_counts[stream] + task_count > self._max_task_count:
                new_stream = next(self._stream_ids)
                reason = f"stream {stream} is full after {task_counts[stream]:,} tasks, so it continues as {new_stream}"
                sync = Sync(next(self._event_ids), last_kernels[logical], node.id, reason)
                plan.syncs.append(sync)
                editor.decide("SplitStreams", [sync.receiver, sync.sender], _format_sync(plan, sync))
                stream = physical_streams[logical] = new_stream
                plan.split_origins[stream] = logical
                task_counts[stream] = 2
            plan.streams[node.id] = stream
            last_kernels[logical] = node.id
            task_counts[stream] += task_count
            for name in node.bodies:
                body_counts = Counter[int]() if plan.is_dynamic else task_counts
                self.split_graph(
                    editor.get_body_editor(node, name), plan.bodies[node.id, name], body_counts, {logical: stream}
                )
        for logical, initial_stream in initial_streams.items():
            if physical_streams[logical] != initial_stream:
                sender = last_kernels[logical]
                reason = _format_body_end_reason(physical_streams[logical], editor[sender].name)
                sync = Sync(next(self._event_ids), sender, editor.snapshot.output.id, reason)
                plan.syncs.append(sync)
                editor.decide("SplitStreams", [sender], _format_sync(plan, sync))
