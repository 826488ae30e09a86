"""Assignment of a logical stream to each kernel. The passes assign keys, which become consecutive ids at the end."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from engine.compiler.rewrite.rules import build_planner_rule
from engine.compiler.schedule.dataflow import find_kernel_dependencies
from engine.compiler.schedule.plan import Plan
from engine.compiler.schedule.streams.events import insert_sync_events
from engine.compiler.schedule.streams.labels import match_labels, resolve_stream_labels
from engine.compiler.schedule.streams.parallel_modes import PathBalancer, bypass_kernels, iter_cube_independent_kernels
from engine.compiler.schedule.streams.partition import Partition, partition_kernels
from engine.errors import OptionError, format_count
from engine.ir.editor import Editor
from engine.ir.graph import CALL, CASE, Node, NodeId
from engine.ir.marks import TILING, VARIABLE
from engine.ops.registry import get_op_kind
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, AI_CPU, DSA, HCCL, VECTOR

STREAM_PASSES: dict[str, Callable[[list[Node], dict[str, int]], dict[str, int]]] = {}  # from plugins
_INEFFECTIVE_RULE = build_planner_rule(
    "OptimizeIneffectiveMultiStreamPass",
    "A kernel that can overlap with no other kernel moves to its neighbours' stream.",
)
_ENGINE_LABELS = {AI_CORE: "AI Core", VECTOR: "vector", DSA: "DSA", HCCL: "HCCL", AI_CPU: "AI CPU"}  # cheapest first
_ENGINE, _PATH, _LABEL, _GROUP, _CUSTOM = range(5)
_MAX_NOTIFIES = 1024


class _StreamKey(NamedTuple):
    kind: int  # _ENGINE, _PATH, _LABEL, _GROUP or _CUSTOM; streams are numbered in this order
    name: str
    number: int


def assign_streams(editor: Editor, options: Options, plan: Plan) -> None:
    """Fill in the kernels, streams and events of `plan`, and create the plans of its bodies."""
    plan.is_dynamic = editor.snapshot.is_dynamic
    if plan.is_dynamic:
        for node in editor.snapshot.iter_all_nodes():
            if node.engine == HCCL or VARIABLE in node.marks:
                raise OptionError(
                    f"{node.name} is a collective or a variable, which needs a static graph, and this one is dynamic."
                )
    count = _assign_graph_streams(editor, options, plan, 0, itertools.count(1), 0)
    if plan.signal == "notify" and count > _MAX_NOTIFIES:
        raise OptionError(f"The streams need {count:,} notifies, and a model has {_MAX_NOTIFIES:,}. Use event=event.")
    mixed_kernels = {
        node.id: plan.streams[node.id]
        for node in plan.kernels
        if TILING in node.marks and node.marks[TILING].extra_cores
    }
    for stream, (main_stream, kernels) in enumerate(_group_by_value(mixed_kernels).items(), start=plan.stream_count):
        plan.attached_streams.update(dict.fromkeys(kernels, stream))
        reason = f"Stream {stream} is attached to {main_stream}, to use the separate vector cores."
        editor.decide("AttachedStream", kernels, reason)


def _assign_graph_streams(
    editor: Editor, options: Options, plan: Plan, default_stream: int, stream_ids: Iterator[int], next_event: int
) -> int:
    """Assign the streams and events of a graph and its bodies, and return the next free event id."""
    dependencies = find_kernel_dependencies(editor.snapshot)
    plan.kernels = [editor.snapshot.nodes[kernel] for kernel in dependencies]
    plan.signal = options.event
    if plan.is_dynamic or options.enable_single_stream:
        plan.streams = dict.fromkeys(dependencies, default_stream)
        cause = "A dynamic graph" if plan.is_dynamic else "enable_single_stream"
        editor.decide("SingleStreamPass", dependencies, f"{cause} puts every kernel on stream {default_stream}.")
    else:
        _StreamAssigner(editor, options, plan, dependencies).run_passes(default_stream, stream_ids)
        next_event = insert_sync_events(editor, plan, dependencies, default_stream, next_event)
    for node in plan.kernels:
        first_event = next_event
        for name in node.bodies:
            body_plan = plan.bodies[node.id, name] = Plan(is_dynamic=plan.is_dynamic and node.op != CALL)
            # Gears are mutually exclusive, so they share event ids.
            start_event = first_event if node.op == CASE else next_event
            end_event = _assign_graph_streams(
                editor.get_body_editor(node, name), options, body_plan, plan.streams[node.id], stream_ids, start_event
            )
            next_event = max(next_event, end_event)
    return next_event


class _StreamAssigner:
    def __init__(
        self, editor: Editor, options: Options, plan: Plan, dependencies: Mapping[NodeId, list[NodeId]]
    ) -> None:
        self._editor = editor
        self._options = options
        self._plan = plan
        self._dependencies = dependencies
        self._labels, self._user_labels = resolve_stream_labels(plan.kernels, options)
        self._mode, _, max_streams = options.multi_stream_parallel_mode.lower().partition(":")
        self._max_streams = int(max_streams or 0)
        self._keys: dict[NodeId, _StreamKey] = {}
        self._decisions: list[tuple[str, Sequence[NodeId], str]] = []  # (rule, kernels, reason)
        self._last_decisions: dict[NodeId, int] = {}  # indices in `_decisions`

    def run_passes(self, default_stream: int, stream_ids: Iterator[int]) -> None:
        self._assign_by_label()
        if self._max_streams:
            self._assign_by_path()
        else:
            self._assign_by_dependency()
            self._assign_by_group()
            if not _INEFFECTIVE_RULE.get_disabling_option(self._options):
                self._merge_ineffective_streams()
        self._run_plugin_passes()
        keys = sorted(set(self._keys.values()))
        stream_by_key = dict(zip(keys, itertools.chain([default_stream], stream_ids), strict=False))
        plan = self._plan
        plan.streams = {kernel: stream_by_key[self._keys[kernel]] for kernel in self._dependencies}
        plan.user_labels = {plan.streams[kernel]: label for kernel, label in self._user_labels.items()}
        plan.custom_streams = {stream_by_key[key] for key in keys if key.kind in (_PATH, _CUSTOM)} - {default_stream}
        for index, (rule, kernels, reason) in enumerate(self._decisions):
            if affected := [kernel for kernel in kernels if self._last_decisions[kernel] == index]:
                self._editor.decide(rule, affected, f"Stream {plan.streams[affected[0]]}: {reason}.")

    def _assign_key(self, kernels: Sequence[NodeId], key: _StreamKey, rule: str, reason: str) -> None:
        self._keys.update(dict.fromkeys(kernels, key))
        self._last_decisions.update(dict.fromkeys(kernels, len(self._decisions)))
        self._decisions.append((rule, kernels, reason))

    def _assign_by_label(self) -> None:
        for label, kernels in _group_by_value(self._labels).items():
            reason = f"the label {label} has a stream of its own"
            self._assign_key(kernels, _StreamKey(_LABEL, label, 0), "AssignByLabelPass", reason)

    def _get_partition_engines(self) -> dict[NodeId, str]:
        engines = {node.id: node.engine if node.engine in _ENGINE_LABELS else AI_CORE for node in self._plan.kernels}
        if self._mode == "cv":
            cube_ids = {
                node.id for node in self._plan.kernels if get_op_kind(node) == "cube" and node.engine == AI_CORE
            }
            for kernel in iter_cube_independent_kernels(self._dependencies, cube_ids):
                if self._editor[kernel].engine == AI_CORE:
                    engines[kernel] = VECTOR
        return engines | {kernel: f"label {label}" for kernel, label in self._labels.items()}

    def _assign_by_dependency(self) -> None:
        """Assign streams by engine, not by branch: a partition reuses a parent's stream or takes its engine's."""
        pairs = (item.split(":") for item in self._options.stream_max_parallel_num)
        stream_limits = {engine.strip(): int(count) for engine, count in pairs}
        assigned_counts = Counter[str]()
        is_memory_priority = self._options.memory_optimization_policy == "MemoryPriority"
        keys: dict[Partition, _StreamKey] = {}

        def can_reuse_stream(part: Partition, parent: Partition) -> bool:
            if HCCL in (part.engine, parent.engine):  # an independent engine does not share its stream
                return False
            is_contended = any(other is not part and other.engine == parent.engine for other in parent.children)
            if is_contended and not is_memory_priority:
                return False
            return part.engine in (parent.engine, AI_CPU, keys[parent].name)

        for part in partition_kernels(self._dependencies, self._get_partition_engines().__getitem__):
            if part.engine not in _ENGINE_LABELS:
                continue
            engine_label = _ENGINE_LABELS[part.engine]
            if candidates := [parent for parent in part.parents if parent in keys and can_reuse_stream(part, parent)]:
                parent = min(candidates, key=lambda candidate: list(_ENGINE_LABELS).index(candidate.engine))
                keys[part] = keys[parent]
                reason = (
                    f"this {engine_label} work follows {self._editor[parent.kernels[-1]].name} and reuses its stream"
                )
            else:
                number = assigned_counts[part.engine] % stream_limits.get(part.engine, 1)
                keys[part] = _StreamKey(_ENGINE, part.engine, number)
                assigned_counts[part.engine] += 1
                if part.engine == AI_CORE:
                    reason = "streams go to engines, not to branches, and this is AI Core work"
                else:
                    reason = (
                        f"this {engine_label} work can run in parallel with the AI Core, so it uses its engine's stream"
                    )
            self._assign_key(part.kernels, keys[part], "AssignByDependencyPass", reason)

    def _assign_by_group(self) -> None:
        rule = "UpdateForParallelGroupPass"
        for kernel, group in match_labels(self._plan.kernels, self._options.labels["parallel_group"]).items():
            if kernel in self._user_labels:
                continue
            producers = self._dependencies[kernel]
            if group != "-1":
                key = _StreamKey(_GROUP, f"{group} {tuple(self._keys[kernel])}", 0)
                self._assign_key([kernel], key, rule, f"the parallel group {group} moves to a separate stream")
            elif len(producers) == 1:
                self._assign_key([kernel], self._keys[producers[0]], rule, "group -1 uses the stream of its producer")

    def _merge_ineffective_streams(self) -> None:
        keys = self._keys
        if len(set(keys.values())) < 2:
            return
        consumers = defaultdict[NodeId, list[NodeId]](list)
        positions: dict[NodeId, int] = {}  # of each kernel on its stream
        kernel_counts = Counter[_StreamKey]()
        for kernel, producers in self._dependencies.items():
            positions[kernel] = kernel_counts[keys[kernel]]
            kernel_counts[keys[kernel]] += 1
            for producer in producers:
                consumers[producer].append(kernel)
        old_keys = dict(keys)
        for kernel, producers in self._dependencies.items():
            if not _is_shareable(keys[kernel]):
                continue
            if any(keys[neighbor] == keys[kernel] for neighbor in (*producers, *consumers[kernel])):
                continue
            for key in filter(_is_shareable, dict.fromkeys(old_keys[producer] for producer in producers)):
                previous = max(
                    (producer for producer in producers if old_keys[producer] == key), key=positions.__getitem__
                )
                next_position = positions[previous] + 1
                if any(
                    old_keys[consumer] == key and positions[consumer] == next_position for consumer in consumers[kernel]
                ):
                    name = self._editor[previous].name
                    reason = f"after {name} that stream only waits for it, so another stream adds no parallelism"
                    self._assign_key([kernel], key, _INEFFECTIVE_RULE.name, reason)
                    break

    def _assign_by_path(self) -> None:
        has_main_stream = self._mode == "mainstream"
        rule = "MainStream" if has_main_stream else "LoadBalance"
        dependencies = bypass_kernels(find_kernel_dependencies(self._editor.snapshot, with_joins=True), self._labels)
        balancer = PathBalancer(dependencies, self._max_streams, has_main_stream=has_main_stream)
        for path, stream, cause in balancer.assign_paths():
            kernels = [node_id for node_id in path if node_id in self._dependencies]
            reason = f"for this path of {format_count(len(kernels), 'kernel')}, {cause}"
            self._assign_key(kernels, _StreamKey(_PATH, "", stream), rule, reason)

    def _run_plugin_passes(self) -> None:
        for pass_name, run_pass in STREAM_PASSES.items():
            keys = sorted(set(self._keys.values()))
            ids_by_name = {node.name: node.id for node in self._plan.kernels}
            current_streams = {name: keys.index(self._keys[kernel]) for name, kernel in ids_by_name.items()}
            requested_streams = run_pass(list(self._plan.kernels), current_streams)
            if unknown_names := requested_streams.keys() - ids_by_name.keys():
                unknown_name = min(map(str, unknown_names))
                raise OptionError(
                    f"The stream pass {pass_name} names {unknown_name}, which is not a kernel of the graph."
                )
            streams = {ids_by_name[name]: stream for name, stream in requested_streams.items()}
            for stream, kernels in _group_by_value(streams).items():
                key = keys[stream] if 0 <= stream < len(keys) else _StreamKey(_CUSTOM, pass_name, stream)
                self._assign_key(kernels, key, pass_name, f"assigned by the stream pass {pass_name}")


def _is_shareable(key: _StreamKey) -> bool:
    return key.kind == _ENGINE and key.name != HCCL


def _group_by_value[T](values: Mapping[NodeId, T]) -> dict[T, list[NodeId]]:
    groups: defaultdict[T, list[NodeId]] = defaultdict(list)
    for kernel, value in values.items():
        groups[value].append(kernel)
    return groups
