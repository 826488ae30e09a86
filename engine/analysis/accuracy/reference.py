"""The source model's outputs for one set of inputs, and the comparison of other outputs with them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from engine.analysis.accuracy.near_ties import SELECTION_OUTPUTS, NearTie, follow_selection
from engine.analysis.accuracy.output_error import OutputError, compare_output
from engine.analysis.accuracy.output_parts import PartTracker
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.errors import format_count
from engine.ir.graph import Graph, Node, NodeId, Port
from engine.ir.history import History
from engine.ir.tensor import Array, is_float
from engine.ir.weight import Weight
from engine.ops.evaluate import ValueOverride, evaluate_graph, iter_graph_values
from engine.ops.numerics import widen_float

_MAX_LISTED = 4
Selections = Mapping[NodeId, Sequence[Array]]  # for each TopK or NMS node of the source, its indices at each call


@dataclass(frozen=True)
class Comparison:
    outputs: tuple[OutputError, ...]
    near_ties: tuple[NearTie, ...] = ()  # the outputs were compared in the order that these gave
    notes: tuple[str, ...] = ()  # about non-finite values in the inputs and the source model

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)

    def get_reported_errors(self, tolerance: float) -> dict[str, float]:
        return {output.name: output.get_reported_error(tolerance) for output in self.outputs}

    def get_severity(self, tolerance: float) -> tuple[bool, bool, float]:
        """Return a key by which a deviation sorts above a qualified match, and that above a plain one."""
        return self.error > tolerance, self.error <= tolerance and bool(self.qualifier or self.notes), self.error

    @property
    def is_unverifiable(self) -> bool:
        """Whether the source model itself gives an output that nothing can match."""
        return any(output.is_unverifiable for output in self.outputs)

    @property
    def qualifier(self) -> str:
        """What a statement that the outputs match must add."""
        if self.near_ties:
            return ", apart from near ties"
        return ", infinities included" if any(output.infinity_count for output in self.outputs) else ""

    def describe(self, tolerance: float) -> list[str]:
        """Return sentences that name the parts beyond `tolerance`, or else the worst part."""
        ranked = sorted(self.outputs, key=lambda output: -output.error)
        failed = [output for output in ranked if output.error > tolerance]
        parts = [output.worst_part for output in (failed or ranked[:1])[:_MAX_LISTED]]
        lines = [f"Output {part.name} {part.description}." for part in parts]
        if len(failed) > _MAX_LISTED:
            lines.append(f"In all, {format_count(len(failed), 'output')} deviate.")
        lines.append(f"The tolerance is {tolerance:g}.")
        lines += [f"{tie.description}." for tie in self.near_ties[:_MAX_LISTED]]
        if self.near_ties:
            lines.append("The outputs were compared in the device's order.")
        infinite = [output for output in self.outputs if output.infinity_count and output not in failed]
        for output in infinite[:_MAX_LISTED]:
            lines.append(
                f"Output {output.name} has {format_count(output.infinity_count, 'infinite value')}, "
                "as in the source model."
            )
        return [*lines, *self.notes]


class SelectionRecorder:
    """Records the indices that the device's TopK and NMS kernels select."""

    def __init__(self, history: History) -> None:
        self.selections: defaultdict[NodeId, list[Array]] = defaultdict(list)
        self.source_ids: defaultdict[NodeId | None, set[NodeId]] = defaultdict(set)
        for node in history[0].graph.iter_all_nodes():
            if node.op in SELECTION_OUTPUTS:
                self.source_ids[history.find_counterpart(node.id, FINAL_STAGE_INDEX)].add(node.id)
        if not self.source_ids:
            return
        for node in history[FINAL_STAGE_INDEX].graph.iter_all_nodes():
            if node.op in SELECTION_OUTPUTS and (source := history.find_source_node(node.id)):
                self.source_ids[node.id].add(source.id)

    def record(self, node: Node, output: int, value: Array) -> None:
        if SELECTION_OUTPUTS.get(node.op) == output:
            for source_id in self.source_ids[node.id]:
                self.selections[source_id].append(value.copy())


@dataclass
class _Evaluation:
    """One evaluation of the source model, which takes `followed` selections wherever near ties explain them."""

    tracker: PartTracker
    followed: Selections = field(default_factory=dict)
    tolerance: float = 0.0
    outputs: list[Array] = field(default_factory=list)
    selections: defaultdict[NodeId, list[Array]] = field(default_factory=lambda: defaultdict(list))
    near_ties: list[NearTie] = field(default_factory=list)

    def intercept(self, node: Node, inputs: Sequence[Array | None], results: list[Array]) -> list[Array]:
        if (output := SELECTION_OUTPUTS.get(node.op, len(results))) < len(results):
            calls, followed = self.selections[node.id], self.followed.get(node.id, ())
            calls.append(results[output])
            if len(calls) <= len(followed) and not np.array_equal(selected := followed[len(calls) - 1], calls[-1]):
                outcome = follow_selection(node, inputs, results, selected)
                if outcome and outcome[1].error <= self.tolerance:
                    results = outcome[0]
                    self.near_ties.append(outcome[1])
        self.tracker.observe(node, inputs, results)
        return results


class Reference:
    """`source` evaluated on `inputs`, with no compiler and no device. `tick` may raise to cancel."""

    def __init__(self, source: Graph, inputs: Sequence[Array], tick: Callable[[], None]) -> None:
        self.source, self.inputs, self.tick = source, inputs, tick
        self._exact: _Evaluation | None = None

    def iter_values(self, load: Callable[[Weight], Array] = Weight.load) -> Iterator[tuple[Port, Array]]:
        """Yield every tensor of the exact evaluation, which `compare` then reuses."""
        self._exact = _Evaluation(PartTracker(self.source))
        return self._iter_values(self._exact, load)

    def compare(self, outputs: Mapping[int, Array], selections: Selections, tolerance: float) -> Comparison:
        """Compare `outputs`, by index, with the source model's. `selections` are those that led to them."""
        self._exact = self._exact or self._evaluate({}, tolerance)
        comparison = self._compare(outputs, self._exact)
        is_reordered = any(
            not np.array_equal(selected, exact)
            for node_id, calls in selections.items()
            for selected, exact in zip(calls, self._exact.selections[node_id], strict=False)
        )
        if comparison.error > tolerance and is_reordered:
            reordered = self._compare(outputs, self._evaluate(selections, tolerance))
            comparison = min(comparison, reordered, key=lambda candidate: candidate.error)
        return replace(comparison, notes=tuple(self._describe_non_finite(comparison)))

    def evaluate_with_override(self, override: ValueOverride) -> tuple[list[Array], Selections]:
        """Return the outputs and the selections of the source model, with `override` replacing its tensors."""
        evaluation = _Evaluation(PartTracker(self.source))
        nodes = self.source.nodes

        def override_and_record(port: Port, value: Array) -> Array:
            value = override(port, value)
            if SELECTION_OUTPUTS.get(nodes[port.node].op) == port.output:
                evaluation.selections[port.node] = [value]
            return value

        outputs = evaluate_graph(self.source, self.inputs, self.tick, override_and_record, evaluation.intercept)
        return outputs, evaluation.selections

    def _iter_values(self, evaluation: _Evaluation, load: Callable[[Weight], Array]) -> Iterator[tuple[Port, Array]]:
        output_id = self.source.output.id
        for port, value in iter_graph_values(
            self.source, self.inputs, self.tick, load=load, intercept=evaluation.intercept
        ):
            if port.node == output_id:
                evaluation.outputs.append(value)
            yield port, value

    def _evaluate(self, followed: Selections, tolerance: float) -> _Evaluation:
        evaluation = _Evaluation(PartTracker(self.source), followed, tolerance)
        for _ in self._iter_values(evaluation, Weight.load):
            pass
        return evaluation

    def _compare(self, outputs: Mapping[int, Array], evaluation: _Evaluation) -> Comparison:
        names, expected = self.source.output.attrs["names"], evaluation.outputs
        errors = (
            compare_output(names[index], actual, expected[index], evaluation.tracker.get_parts(index, expected[index]))
            for index, actual in outputs.items()
        )
        return Comparison(tuple(errors), tuple(evaluation.near_ties))

    def _describe_non_finite(self, comparison: Comparison) -> Iterator[str]:
        has_nan_input = False
        for node, value in zip(self.source.inputs, self.inputs, strict=True):
            if is_float(value.dtype) and not np.isfinite(value := widen_float(value)).all():
                nan_count = int(np.count_nonzero(np.isnan(value)))
                has_nan_input |= bool(nan_count)
                kind, count = ("NaN", nan_count) if nan_count else ("infinity", np.count_nonzero(np.isinf(value)))
                yield f"Input {node.name} has {kind} in {count:,} of {format_count(value.size, 'value')}."
        if not has_nan_input and any(output.nan_count for output in comparison.outputs):
            for port, value in iter_graph_values(self.source, self.inputs, self.tick):
                if is_float(value.dtype) and np.isnan(widen_float(value)).any():
                    node = self.source.nodes[port.node]
                    yield f"The source model first gives NaN in {node.name} ({node.op}), in its own precision."
                    return
