"""L2 cache planning: resident tensors, weight prefetching and cache maintenance tasks."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from engine.compiler.rewrite.rules import build_planner_rule
from engine.compiler.schedule.dataflow import find_alias_roots
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.plan import Plan
from engine.ir.editor import Editor
from engine.ir.graph import Node, NodeId, Port
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE
from engine.target.cost import compute_accessed_bytes, compute_spare_bytes, compute_traffic, estimate_kernel_cost

_L2_RULE = build_planner_rule("L2Allocation", "Tensors that fit are kept in the L2 cache during their lifetime.")
_PREFETCH_RULE = build_planner_rule(
    "WeightPrefetch", "The nodes that weight_prefetch names load later weights as they run."
)
_CMO_RULE = build_planner_rule(
    "CacheMaintenance", "Tasks prefetch weights, write back results that are needed late, and drop dead ones."
)
_PREFETCH_DISTANCE_TASKS = 2
_WRITE_BACK_DISTANCE_TASKS = 5  # a result that is read this long after it is written is written back
_EVICTION_DELAY_TASKS = 2  # a dead result occupies the cache this long, unless a task invalidates it
_MIN_CACHE_FRACTION = 1 / 16  # a smaller result gets no maintenance task
_MIN_PREFETCH_FRACTION = 1 / 256


def plan_cache(editor: Editor, options: Options, plan: Plan) -> None:
    if plan.is_dynamic:
        editor.refuse(_L2_RULE.name, [editor.snapshot.output.id], "No tensor is kept in L2: the graph is dynamic.")
        return
    for (owner_id, name), body in plan.bodies.items():
        plan_cache(editor.get_body_editor(editor[owner_id], name), options, body)
    planner = _CachePlanner(editor, options, plan)
    if options.buffer_optimize == "l2_optimize" and not _L2_RULE.get_disabling_option(options):
        planner.allocate_results()
    if not _PREFETCH_RULE.get_disabling_option(options):
        planner.prefetch_named_weights()
    if planner.is_maintenance_enabled:
        planner.prefetch_large_weights()


class _CachePlanner:
    """Plans the cache for one graph. Positions index its AI Core kernels, in issue order."""

    def __init__(self, editor: Editor, options: Options, plan: Plan) -> None:
        self._editor = editor
        self._options = options
        self._plan = plan
        self._chip = options.chip
        self._kernels = [node for node in plan.kernels if node.engine == AI_CORE]
        self._operand_bytes = [compute_accessed_bytes(node, node.input_descs, node.outputs) for node in self._kernels]
        self._spare_bytes: dict[int, int] = {}  # by position: what main memory can still deliver during that kernel
        supports_maintenance = "cmo" in self._chip.features and not options.enable_single_stream
        self.is_maintenance_enabled = supports_maintenance and not _CMO_RULE.get_disabling_option(options)
        for node, sizes in zip(self._kernels, self._operand_bytes, strict=True):
            weight_flags = (port and plan.buffers[port].space == "weight" for port in node.inputs)
            plan.traffic[node.id] = compute_traffic(sizes, weight_flags)

    def _add_cache_task(self, position: int, action: str, node_id: NodeId, reason: str) -> None:
        if position < len(self._kernels):
            self._plan.cache_tasks.setdefault(self._kernels[position].id, []).append(action)
            self._editor.decide(_CMO_RULE.name, [node_id], reason)

    def allocate_results(self) -> None:
        """Allocate cache to AI Core results in issue order. A result that does not fit goes to main memory."""
        editor = self._editor
        roots = find_alias_roots(editor.snapshot)
        capacity = self._chip.l2_bytes
        accesses: defaultdict[Port, list[int]] = defaultdict(list)
        for position, node in enumerate(self._kernels):
            for port in filter(None, _get_operand_ports(node)):
                accesses[roots[port]].append(position)
        cached_until: dict[Port, int] = {}  # the last position at which each result is cached, or -1
        released_bytes: defaultdict[int, int] = defaultdict(int)
        used_bytes = 0
        for position, (node, sizes) in enumerate(zip(self._kernels, self._operand_bytes, strict=True)):
            for output in range(len(node.outputs)):
                root = roots[node.get_port(output)]
                if root in cached_until:
                    continue
                size = editor.get_desc(root).storage_bytes
                if used_bytes + size > capacity:
                    cached_until[root] = -1
                    free_text = format_bytes(capacity - used_bytes)
                    editor.refuse(
                        _L2_RULE.name,
                        [node.id],
                        f"Its {format_bytes(size)} go to main memory: L2 has {free_text} free.",
                    )
                    continue
                cached_until[root], release_position = self._plan_residency(root, size, accesses[root])
                used_bytes += size
                released_bytes[release_position] += size
            hit_bytes = 0
            for operand, size in zip(_get_operand_ports(node), sizes, strict=True):
                if operand and cached_until.get(roots[operand], -1) >= position:
                    hit_bytes += size
            self._plan.traffic[node.id] = self._plan.traffic[node.id]._replace(cached_bytes=hit_bytes)
            used_bytes -= released_bytes.pop(position, 0)
        if cached_ids := [port.node for port, last in cached_until.items() if last >= 0]:
            reason = (
                f"{len(cached_ids):,} of {len(cached_until):,} results are kept in the {format_bytes(capacity)} of L2."
            )
            editor.decide(_L2_RULE.name, [cached_ids[0]], reason)

    def _plan_residency(self, port: Port, size_bytes: int, accesses: list[int]) -> tuple[int, int]:
        """Return the last position at which `port` is read from the cache, and the position that frees its space."""
        if not self.is_maintenance_enabled or size_bytes < _MIN_CACHE_FRACTION * self._chip.l2_bytes:
            return accesses[-1], accesses[-1] + _EVICTION_DELAY_TASKS
        name = self._editor[port.node].name
        buffer = self._plan.buffers[port]
        last = max(position for position in accesses if position - accesses[0] < _WRITE_BACK_DISTANCE_TASKS)
        if last < accesses[-1]:
            reason = (
                f"The result of {name} is last read {accesses[-1] - accesses[0]} tasks later, so it is written back."
            )
            self._add_cache_task(last + 1, "write back", port.node, reason)
        elif buffer.space == "feature":
            reason = f"The result of {name} is invalidated in L2 after its last use."
            self._add_cache_task(last + 1, "invalidate", port.node, reason)
            for position, node in enumerate(self._kernels[last + 1 : last + 1 + _EVICTION_DELAY_TASKS], start=last + 1):
                other = self._plan.buffers[node.get_port()]
                if other.space == "feature" and -other.size_bytes < other.offset - buffer.offset < buffer.size_bytes:
                    reason = f"{node.name} reuses that memory, so it waits for the invalidation."
                    self._add_cache_task(position, "barrier", node.id, reason)
        return last, last

    def _prefetch_weights(self, start: int, target: int) -> int:
        """Prefetch the weights of kernel `target` with the spare bandwidth from `start` on. Return the byte count."""
        traffic = self._plan.traffic[self._kernels[target].id]
        required_bytes = min(traffic.weight_bytes, self._chip.l2_bytes) - traffic.prefetched_bytes
        fetched_bytes = 0
        for position in range(start, target):
            if fetched_bytes == required_bytes:
                break
            if position not in self._spare_bytes:
                node = self._kernels[position]
                cost = estimate_kernel_cost(node, self._chip, self._plan.traffic[node.id])
                self._spare_bytes[position] = compute_spare_bytes(cost, self._chip)
            chunk_bytes = min(required_bytes - fetched_bytes, self._spare_bytes[position])
            fetched_bytes += chunk_bytes
            self._spare_bytes[position] -= chunk_bytes
        self._plan.traffic[self._kernels[target].id] = traffic._replace(
            prefetched_bytes=traffic.prefetched_bytes + fetched_bytes
        )
        return fetched_bytes

    def _find_positions(self, names: Container[str]) -> Iterator[int]:
        for position, kernel in enumerate(self._kernels):
            if any(node.name in names for node in (kernel, *kernel.members)):
                yield position

    def prefetch_named_weights(self) -> None:
        """Apply the `weight_prefetch` option."""
        for start_name, target_names in self._options.weight_prefetch.items():
            for start in self._find_positions({start_name}):
                self._prefetch_from(start, start_name, target_names)

    def _prefetch_from(self, start: int, start_name: str, target_names: Sequence[str]) -> None:
        is_all = target_names == ("all",)
        targets = range(start + 1, len(self._kernels)) if is_all else self._find_positions(set(target_names))
        free_bytes = self._chip.l2_bytes
        for target in targets:
            node = self._kernels[target]
            weight_bytes = self._plan.traffic[node.id].weight_bytes
            if is_all and not weight_bytes:
                continue
            fits = weight_bytes <= free_bytes
            fetched_bytes = self._prefetch_weights(start, target) if fits else 0
            if fetched_bytes:
                free_bytes -= fetched_bytes
                reason = (
                    f"From {start_name} on, {format_bytes(fetched_bytes)} of the weights of {node.name} are preloaded."
                )
                self._editor.decide(_PREFETCH_RULE.name, [node.id, self._kernels[start].id], reason)
            else:
                cause = "it has none, or memory is busy until it starts" if fits else "L2 is full"
                self._editor.refuse(
                    _PREFETCH_RULE.name, [node.id], f"The weights of {node.name} are not preloaded: {cause}."
                )

    def prefetch_large_weights(self) -> None:
        for target in range(_PREFETCH_DISTANCE_TASKS, len(self._kernels)):
            node = self._kernels[target]
            start = target - _PREFETCH_DISTANCE_TASKS
            weight_bytes = self._plan.traffic[node.id].weight_bytes
            if weight_bytes < _MIN_PREFETCH_FRACTION * self._chip.l2_bytes:
                continue
            if weight_bytes + sum(self._operand_bytes[start]) > self._chip.l2_bytes:
                reason = f"The weights of {node.name} do not fit L2 beside the tensors of {self._kernels[start].name}."
                self._editor.refuse(_CMO_RULE.name, [node.id], reason)
            elif fetched_bytes := self._prefetch_weights(start, target):
                size_text = format_bytes(fetched_bytes)
                reason = (
                    f"{size_text} of the weights of {node.name} are fetched {_PREFETCH_DISTANCE_TASKS} tasks ahead."
                )
                self._add_cache_task(start, "prefetch", node.id, reason)


def _get_operand_ports(node: Node) -> list[Port | None]:
    return [*node.inputs, *map(node.get_port, range(len(node.outputs)))]
