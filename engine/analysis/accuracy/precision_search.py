"""Search for a small keep_dtype set that brings a run within its tolerance. Each trial is a full compilation."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from engine.analysis.accuracy.diagnosis import rerun_compilation
from engine.analysis.verdict import ProgressCallback, Run
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import STAGE_NAMES
from engine.emulator.timing.trace import format_duration
from engine.errors import format_count
from engine.ir.graph import NodeId
from engine.ir.tensor import FLOAT32
from engine.options.compile_options import Options
from engine.options.flags import KEEP_ORIGIN_DTYPE
from engine.target.chip import AI_CORE

FILE_NAME = "keep_dtype.cfg"
_MAX_GROWTH_ROUNDS = 5
_PRUNING_BUDGET = 16_000  # trials times nodes
_MARGIN = 0.8  # pruning may use this fraction of the tolerance; the rest is a margin for other inputs


class Fix(NamedTuple):
    kept_names: list[str]
    text: str  # the keep_dtype file, including the lines of the user's file
    before: Run
    after: Run

    @property
    def findings(self) -> list[str]:
        before, after = self.before, self.after
        if after.deviates:
            return [
                f"No keep_dtype file is enough: with every node kept, the error is {after.relative_error:.2g}. "
                f"Some kernels of {after.compilation.options.chip.name} have no float32; "
                f"precision_mode={KEEP_ORIGIN_DTYPE} moves those to the AI CPU."
            ]
        node_count = sum(not node.weight for node in before.compilation.imported_graph.iter_all_nodes())
        before_us, after_us = before.trace.end_us, after.trace.end_us
        return [
            f"Keeping {format_count(len(self.kept_names), 'node')} of {node_count:,} in float32 brings the error to "
            f"{after.relative_error:.2g}.",
            f"The modelled time goes from {format_duration(before_us)} to {format_duration(after_us)} "
            f"({after_us / (before_us or 1) - 1:+.1%}).",
        ]


def find_fix(run: Run, report: ProgressCallback = lambda *_: None) -> Fix:
    """Return the nodes to keep in float32. `run` must have compared every tensor and deviate due to precision."""
    search = _Search(run, report)
    kept, result = search.grow()
    if not result.deviates:
        kept, result = search.prune(kept, result)
    return Fix(search.get_names(kept), search.format_file(kept), run, result)


class _Search:
    def __init__(self, run: Run, report: ProgressCallback) -> None:
        self._run = run
        self._report = report
        self._trials = itertools.count(1)
        history = run.compilation.history
        judge_stage = STAGE_NAMES.index("implementation_judge")
        self._source = history[0].graph
        self._consumer_ids: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
        for node in self._source:
            for producer_id in node.get_predecessors():
                self._consumer_ids[producer_id].append(node.id)

        def can_keep(node_id: NodeId) -> bool:
            successor_id = history.find_counterpart(node_id, judge_stage)
            if successor_id is None:
                return False
            successor = history[judge_stage].all_nodes[successor_id]
            if successor.engine != AI_CORE:
                return False
            input_descs = (
                history[judge_stage].all_nodes[port.node].outputs[port.output] for port in successor.inputs if port
            )
            return any(desc.origin_dtype == FLOAT32 for desc in (*successor.outputs, *input_descs))

        # The file has a name on each line, and # begins a comment.
        listable = (
            node
            for node in self._source.iter_all_nodes()
            if [node.name.strip()] == node.name.splitlines() and " #" not in f" {node.name}"
        )
        self._keepable = {node.id: node for node in listable if not node.weight and can_keep(node.id)}

    def get_names(self, kept: set[NodeId]) -> list[str]:
        return [node.name for node in self._keepable.values() if node.id in kept]

    def format_file(self, kept: set[NodeId]) -> str:
        user_lines = self._run.compilation.options.files.get("keep_dtype", "").splitlines()
        return "".join(f"{line}\n" for line in dict.fromkeys([*user_lines, *self.get_names(kept)]))

    def _run_trial(self, kept: set[NodeId], *, compare_tensors: bool = False) -> Run:
        base = self._run.compilation
        flags = {**base.options.flags, "keep_dtype": FILE_NAME}
        files = {**base.options.files, "keep_dtype": self.format_file(kept)}
        options = replace(Options.parse(flags, files), sample_shapes=base.options.sample_shapes)
        label = f"Trial {next(self._trials)}: keeping {format_count(len(kept), 'node')}"
        trial = Compilation(base.source, options, base)
        return rerun_compilation(
            self._run, trial, self._report, label, compare_tensors=compare_tensors, find_culprit=False
        )

    def _find_neighbors(
        self,
        start_ids: Iterable[NodeId],
        recorded_ids: set[NodeId],
        get_neighbors: Callable[[NodeId], Iterable[NodeId]],
    ) -> set[NodeId]:
        """Return the neighbors of `start_ids`, continuing through nodes that are not in `recorded_ids`."""
        reached_ids, pending = set[NodeId](), list(start_ids)
        while pending:
            new_ids = set(get_neighbors(pending.pop())) - reached_ids
            reached_ids |= new_ids
            pending += new_ids - recorded_ids
        return reached_ids

    def _find_candidates(self, run: Run, depth: int) -> set[NodeId]:
        """Return both ends of each out-of-range tensor, and nodes within `depth` of the largest error growth."""
        tensors, nodes = run.accuracy.tensors, self._source.nodes
        errors = {tensor.node.id: tensor.total.relative_error for tensor in tensors}
        recorded_ids = {tensor.node.id for tensor in tensors}
        candidate_ids = {
            tensor.node.id
            for tensor in tensors
            if tensor.total.overflows > tensor.total.masked or tensor.total.underflows
        }

        def find_producers(start_ids: Iterable[NodeId]) -> set[NodeId]:
            return self._find_neighbors(start_ids, recorded_ids, lambda other_id: nodes[other_id].get_predecessors())

        def compute_error_growth(node_id: NodeId) -> float:
            inherited = max((errors.get(other_id, 0.0) for other_id in find_producers([node_id])), default=0.0)
            return min(errors[node_id], 1.0) - min(inherited, 1.0)

        worst_ids = set(sorted(errors, key=compute_error_growth, reverse=True)[: 4**depth // 2])
        if run.accuracy.culprit:
            worst_ids.add(run.accuracy.culprit.tensor.node.id)
        candidate_ids |= worst_ids | self._find_neighbors(
            candidate_ids | worst_ids, recorded_ids, self._consumer_ids.__getitem__
        )
        for _ in range(depth):
            worst_ids |= find_producers(worst_ids)
        body_ids = (
            node.id
            for other_id in candidate_ids | worst_ids
            for body in nodes[other_id].bodies.values()
            for node in body.iter_all_nodes()
        )
        return {*candidate_ids, *worst_ids, *body_ids} & self._keepable.keys()

    def grow(self) -> tuple[set[NodeId], Run]:
        kept, result = set[NodeId](), self._run
        for depth in range(_MAX_GROWTH_ROUNDS):
            if new_candidates := self._find_candidates(result, depth) - kept:
                kept = kept | new_candidates
                result = self._run_trial(kept, compare_tensors=True)
                if not result.deviates:
                    return kept, result
        return set(self._keepable), self._run_trial(set(self._keepable))

    def _iter_removal_groups(self, kept: set[NodeId]) -> Iterator[set[NodeId]]:
        """Yield candidate groups to remove from `kept`: each op type, then consecutive batches of halving size."""
        by_type: defaultdict[str, set[NodeId]] = defaultdict(set)
        for node_id in sorted(kept):
            by_type[self._keepable[node_id].op].add(node_id)
        yield from sorted(by_type.values(), key=len, reverse=True)
        size = len(kept)
        while size > 1:
            size = -(-min(size, len(kept)) // 2)
            yield from map(
                set, itertools.batched([node_id for node_id in self._keepable if node_id in kept], size, strict=False)
            )

    def prune(self, kept: set[NodeId], result: Run) -> tuple[set[NodeId], Run]:
        weight_bytes = self._run.compilation.plan.sizes["weight"]
        max_trials = max(min(_PRUNING_BUDGET // (len(self._keepable) + (weight_bytes >> 20) + 1), 100), 8)
        max_error = max(_MARGIN * result.tolerance, result.comparison.error)
        tried = {frozenset(kept), frozenset[NodeId]()}
        for group in self._iter_removal_groups(kept):
            remaining_ids = frozenset(kept - group)
            if remaining_ids not in tried and len(tried) < max_trials + 2:
                tried.add(remaining_ids)
                trial = self._run_trial(set(remaining_ids))
                if trial.comparison.error <= max_error:
                    kept -= group
                    result = trial
        return kept, result
