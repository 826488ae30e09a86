"""Generation of the task list, the only input of the device. If, Case and While become jumps."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.compiler.passes.prepare.loops import COND
from engine.compiler.schedule.dataflow import find_aliases, is_atomic
from engine.compiler.schedule.memory.requests import compute_staging_offsets
from engine.compiler.schedule.plan import Operand, Plan, Task, TaskKind
from engine.ir.editor import Editor
from engine.ir.graph import IF, WHILE, Graph, Node, NodeId, Port
from engine.ir.tensor import UINT8, TensorDesc
from engine.ops.control import BODY, ELSE, THEN
from engine.options.compile_options import Options
from engine.target.chip import ENGINE_LABELS

_SIGNAL_TASK_KINDS: dict[str, tuple[TaskKind, TaskKind]] = {
    "event": ("event_record", "event_wait"),
    "notify": ("notify_record", "notify_wait"),
}


class CallSite(NamedTuple):
    """Where a body runs: on its owner's stream, in its workspace, reading and writing its tensors in place."""

    owner: Node
    stream: int
    base_offset: int
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]


def generate_tasks(editor: Editor, _: Options, plan: Plan) -> None:
    if plan.is_dynamic:
        reason = "The addresses of a dynamic graph are known only at run time, so the host issues its tasks then."
        editor.decide("TaskGenerator", [node.id for node in plan.kernels], reason)
        return
    graph = editor.snapshot
    plan.tasks, inputs, outputs = build_model_tasks(graph, plan)
    plan.inputs = dict(zip((node.name for node in graph.inputs), inputs, strict=True))
    plan.outputs = dict(zip(graph.output.attrs["names"], outputs, strict=True))
    for index, task in enumerate(plan.tasks):
        node, stream = task.node, task.stream
        if task.kind == "kernel":
            reason = f"Task {index}: one {ENGINE_LABELS[node.engine]} kernel on stream {stream}."
        elif task.kind == "stream_switch":
            reason = f"Task {index}: stream {stream} reads an index, and jumps to one of {len(task.targets)} labels."
        else:
            continue
        editor.decide("TaskGenerator", [node.id], reason)


def build_model_tasks(graph: Graph, plan: Plan) -> tuple[list[Task], list[Operand], list[Operand]]:
    """Return `(tasks, inputs, outputs)` for a graph that runs as a standalone model."""
    notify_plans = (subplan for subplan in plan.iter_plans() if subplan.signal == "notify")
    last_notify = max((sync.event for subplan in notify_plans for sync in subplan.syncs), default=-1)
    emitter = _TaskEmitter(last_notify + 1)
    resolve_operand = emitter.emit_graph(graph, plan, None)
    inputs = [resolve_operand(node.get_port()) for node in graph.inputs]
    outputs = [resolve_operand(port) for port in graph.output.inputs if port]
    return emitter.tasks, inputs, outputs


def build_body_tasks(site: CallSite, graph: Graph, plan: Plan) -> list[Task]:
    """Return the tasks of the static part `graph`, with the addresses of `site`."""
    emitter = _TaskEmitter()
    emitter.emit_body(graph, plan, site)
    return emitter.tasks


class _TaskEmitter:
    def __init__(self, first_notify: int = 0) -> None:
        self.tasks: list[Task] = []
        self._label_ids = itertools.count()
        self._notify_ids = itertools.count(first_notify)

    def emit_graph(self, graph: Graph, plan: Plan, site: CallSite | None) -> Callable[[Port], Operand]:
        """Append the tasks of `graph`, and return a function that resolves its ports to operands."""
        roots, slices = find_aliases(graph)
        base = site.base_offset if site else 0
        bound_operands: dict[Port, Operand | None] = {}
        if site:
            bound_operands = {data.get_port(): site.inputs[data.attrs["index"]] for data in graph.inputs}
            for port, result in zip(graph.output.inputs, site.outputs, strict=False):
                if port and plan.buffers[port].space == "io":
                    bound_operands.setdefault(roots[port], result)

        def resolve_operand(port: Port) -> Operand:
            desc = graph.get_desc(port)
            if bound := bound_operands.get(roots[port]):
                operand = bound._replace(desc=desc)
            else:
                buffer = plan.buffers[port]
                offset = buffer.offset + base if buffer.space == "feature" else buffer.offset
                operand = Operand(buffer.space, offset, desc, buffer.tensor)
            if part := slices.get(port):
                return operand._replace(offset=operand.offset + part.start_offset, tensor_slice=part)
            return operand

        if plan.precleared_kernels:
            first_node = plan.precleared_kernels[0]
            cleared = tuple(resolve_operand(node.get_port()) for node in plan.precleared_kernels)
            self.tasks.append(Task(plan.streams[first_node.id], "memset", first_node, writes=cleared))
        waits: defaultdict[NodeId, list[int]] = defaultdict(list)
        records: defaultdict[NodeId, list[int]] = defaultdict(list)
        for sync in plan.syncs:
            records[sync.sender].append(sync.event)
            waits[sync.receiver].append(sync.event)
        record, wait = _SIGNAL_TASK_KINDS[plan.signal]
        for node in plan.kernels:
            stream = plan.streams[node.id]
            self.tasks += (Task(stream, wait, node, event) for event in waits.get(node.id, ()))
            reads = tuple(resolve_operand(port) if port else None for port in node.inputs)
            writes = tuple(resolve_operand(node.get_port(output)) for output in range(len(node.outputs)))
            workspace = None
            if scratch := plan.workspaces.get(node.id):
                desc = TensorDesc.from_origin(UINT8, (scratch.size_bytes,))
                workspace = Operand(scratch.space, scratch.offset + base, desc, scratch.tensor)
            if node.bodies and workspace:
                body_site = CallSite(node, stream, workspace.offset, reads, writes)
                if node.op == WHILE:
                    self._emit_loop(plan, body_site)
                else:
                    self._emit_branches(plan, body_site)
            else:
                task = Task(
                    stream,
                    "kernel",
                    node,
                    None,
                    reads,
                    writes,
                    traffic=plan.traffic.get(node.id),
                    workspace=workspace,
                    in_place_slot=plan.in_place_slots.get(node.id),
                    is_launched=node.id not in plan.shared_launch_ids,
                )
                self._emit_kernel(plan, task)
            self.tasks += (Task(stream, record, node, event) for event in records.get(node.id, ()))
        if site:
            self.tasks += (Task(site.stream, wait, site.owner, event) for event in waits[graph.output.id])
        return resolve_operand

    def _emit_kernel(self, plan: Plan, task: Task) -> None:
        node, stream = task.node, task.stream
        for action in plan.cache_tasks.get(node.id, ()):
            if action == "barrier":
                self.tasks.append(Task(stream, "barrier", node))
            else:
                self.tasks.append(Task(stream, "cmo", node, action=action))
        if is_atomic(node) and node not in plan.precleared_kernels:
            self.tasks.append(Task(stream, "memset", node, writes=task.writes))
        attached = plan.attached_streams.get(node.id)
        if attached is None:
            self.tasks.append(task)
            return
        start, end = itertools.islice(self._notify_ids, 2)
        self.tasks += [
            Task(stream, "notify_record", node, start),
            Task(attached, "notify_wait", node, start),
            Task(attached, "kernel_share", node, traffic=task.traffic),
            Task(attached, "notify_record", node, end),
            task,
            Task(stream, "notify_wait", node, end),
        ]

    def emit_body(self, graph: Graph, plan: Plan, site: CallSite) -> None:
        if other_streams := sorted(set(plan.streams.values()) - {site.stream}):
            self.tasks.append(Task(site.stream, "stream_active", site.owner, targets=tuple(other_streams)))
        resolve_operand = self.emit_graph(graph, plan, site)
        for port, result in zip(graph.output.inputs, site.outputs, strict=False):
            if not port:
                continue
            source = resolve_operand(port)
            if (source.space, source.offset) != (result.space, result.offset):
                self._emit_copy(site, source, result)

    def _emit_copy(self, site: CallSite, source: Operand, target: Operand) -> None:
        writes = (target._replace(desc=source.desc),)
        self.tasks.append(Task(site.stream, "memcpy", site.owner, reads=(source,), writes=writes, copy="D2D"))

    def _emit_control_task(self, site: CallSite, kind: TaskKind, *labels: int, index: Operand | None = None) -> None:
        reads = (index,) if index else ()
        self.tasks.append(Task(site.stream, kind, site.owner, reads=reads, targets=labels))

    def _emit_branches(self, plan: Plan, site: CallSite) -> None:
        node = site.owner
        names = [THEN, ELSE] if node.op == IF else list(node.bodies)
        *labels, end = itertools.islice(self._label_ids, len(names) + 1)
        # The condition of an If is the switch index, so the else branch comes first.
        targets = labels[::-1] if node.op == IF else labels
        self._emit_control_task(site, "stream_switch", *targets, index=site.inputs[0])
        for name, label in zip(names, labels, strict=True):
            self._emit_control_task(site, "label_set", label)
            self.emit_body(node.subgraphs[name], plan.bodies[node.id, name], site)
            if label != labels[-1]:
                self._emit_control_task(site, "label_goto", end)
        self._emit_control_task(site, "label_set", end)

    def _emit_loop(self, plan: Plan, site: CallSite) -> None:
        """Emit a While. Its outputs hold the carried values; new values are staged until the iteration has ended."""
        node, carried = site.owner, site.outputs
        cond, body = node.subgraphs[COND], node.subgraphs[BODY]
        *offsets, end = (site.base_offset + offset for offset in compute_staging_offsets(node))
        staged_tensors = [(body.output.get_port(slot), operand.desc) for slot, operand in enumerate(carried)]
        staged_tensors.append((cond.output.get_port(), cond.get_desc(cond.output.get_input(0))))
        *results, condition = (
            Operand("feature", offset, desc, port) for offset, (port, desc) in zip(offsets, staged_tensors, strict=True)
        )
        body_site = site._replace(base_offset=end, inputs=(*carried, *site.inputs[len(carried) :]))
        start_label, body_label, exit_label = itertools.islice(self._label_ids, 3)
        for initial_value, target in zip(filter(None, site.inputs), carried, strict=False):
            self._emit_copy(site, initial_value, target)
        self._emit_control_task(site, "label_set", start_label)
        self.emit_body(cond, plan.bodies[node.id, COND], body_site._replace(outputs=[condition]))
        self._emit_control_task(site, "stream_switch", exit_label, body_label, index=condition)
        self._emit_control_task(site, "label_set", body_label)
        self.emit_body(body, plan.bodies[node.id, BODY], body_site._replace(outputs=results))
        for result, target in zip(results, carried, strict=True):
            self._emit_copy(site, result, target)
        self._emit_control_task(site, "label_goto", start_label)
        self._emit_control_task(site, "label_set", exit_label)
