"""Run a compilation and compare its outputs with a reference evaluation of the source model."""

import math
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from engine.analysis.accuracy.reference import Comparison, Reference, SelectionRecorder
from engine.analysis.accuracy.tensor_comparison import Accuracy, Culprit, Recording, TensorComparator
from engine.analysis.execution.preprocessing import AippImage, compute_source_feeds, iter_aipp_images
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.compiler.compilation import Compilation
from engine.compiler.schedule.dataflow import is_kernel
from engine.compiler.schedule.plan import Plan
from engine.emulator.input_validation import select_gear_graph, validate_feeds
from engine.emulator.kernels import DumpCallback, Overflow
from engine.emulator.model import Model
from engine.emulator.race_search import RaceSearch
from engine.emulator.session import TaskProbe
from engine.emulator.timing.trace import Trace
from engine.errors import OptionError, format_count, format_list, raise_if_cancelled
from engine.ir.graph import Node
from engine.ir.tensor import Array, Shape
from engine.options.flags import KEEP_ORIGIN_DTYPE

TOLERANCE = 0.01
UNSAFE_PLAN = "The plan is unsafe"
ProgressCallback = Callable[[str, float], None]  # a progress callback: the step's label, and a fraction from 0 to 1


@dataclass(frozen=True)
class Run:
    compilation: Compilation
    feeds: dict[str, Array]
    outputs: dict[str, Array]
    comparison: Comparison
    trace: Trace
    overflows: list[Overflow]
    clipped_constants: list[Node]
    accuracy: Accuracy  # empty, unless the run compared every tensor
    tolerance: float = TOLERANCE
    device: str = ""  # the path of the device dump that supplied the values; empty for the emulator
    printed: Sequence[tuple[Node, str]] = ()  # the output of custom kernels
    race_search: RaceSearch | None = None  # if the plan has a race; the outputs are those of the order that it found

    @property
    def errors(self) -> dict[str, float]:
        return self.comparison.get_reported_errors(self.tolerance)

    @property
    def pictures(self) -> list[AippImage]:
        """The image after each AIPP step."""
        return list(iter_aipp_images(self.compilation.history["prepare"].graph, self.feeds))

    @property
    def log(self) -> list[str]:
        return [f"{self.get_source_name(node)}: {text}" for node, text in self.printed]

    @property
    def relative_error(self) -> float:
        """The largest relative error of any output."""
        return max(self.errors.values(), default=0.0)

    @property
    def deviates(self) -> bool:
        return bool(self.compilation.plan.hazards) or self.comparison.error > self.tolerance

    def get_source_name(self, node: Node) -> str:
        return (self.compilation.history.find_source_node(node.id) or node).name

    @property
    def headline(self) -> str:
        if self.compilation.plan.hazards:
            return UNSAFE_PLAN
        if not self.deviates:
            return f"The outputs match the source model{self.comparison.qualifier}"
        if self.comparison.is_unverifiable:
            return "The outputs cannot be verified, because the source model's are not finite"
        return "The model overflows float16" if self.overflows else "The outputs deviate from the source model"

    @property
    def findings(self) -> list[str]:
        lines = [*describe_hazards(self.compilation.plan, self.race_search), *self.comparison.describe(self.tolerance)]
        chip = self.compilation.options.chip
        if self.device:
            max_emulation_error = max(self.accuracy.from_emulation.values(), default=0)
            lines.append(
                f"These are a device's numbers, for {format_count(len(self.accuracy.tensors), 'tensor')} in "
                f"{Path(self.device).name}. "
                f"They are at most {max_emulation_error:.2g} from our emulation's."
            )
        if self.compilation.plan.hazards or self.comparison.is_unverifiable:
            return lines
        if self.accuracy.input_mismatch:
            lines.append(self.accuracy.input_mismatch)
        if self.accuracy.noise_error:
            lines.append(
                "The model is chaotic: changing only the last digits of its own float32 tensors moves its outputs by "
                f"{self.accuracy.noise_error:.2g}. No precision choice will help; "
                "judge it by the error that each node adds."
            )
        elif self.accuracy.culprit:
            lines.append(_describe_culprit(self.accuracy.culprit, self.tolerance))
        if self.overflows:
            first_overflow = self.overflows[0]
            if math.isnan(first_overflow.peak):
                result = "turns them into 0" if chip.saturates else "keeps them"
            else:
                result = "saturates them to 65504" if chip.saturates else "turns them into infinity"
            lines.append(
                f"The first overflow is in {self.get_source_name(first_overflow.node)} ({first_overflow.node.op}): "
                f"{first_overflow.text}, and {chip.name} {result}."
            )
        if later_names := [self.get_source_name(overflow.node) for overflow in self.overflows[1:]]:
            lines.append(f"It also overflows in {format_list(later_names, 4)}.")
        if self.clipped_constants and self.deviates and not self.accuracy.tensors:
            clipped_names = [node.name for node in self.clipped_constants]
            lines.append(f"Constants clamped to 65504 when compiled: {format_list(clipped_names, 3)}.")
        if self.deviates and not self.accuracy.tensors:
            lines.append(
                f"`stagescope accuracy` finds the cause; precision_mode={KEEP_ORIGIN_DTYPE} rules out rounding."
            )
        return lines

    def report(self) -> dict[str, Any]:
        errors = {name: clamp_for_json(error) for name, error in self.errors.items()}
        results = {output.name: output for output in self.comparison.outputs}
        return {
            "verdict": " ".join([f"{self.headline}.", *self.findings]),
            "passed": not self.deviates,
            "relative_error": max(errors.values(), default=0.0),
            "near_ties": [
                {"node": tie.node.name, "rows": tie.row_count, "moved": tie.moved_count, "replaced": tie.replaced_count}
                for tie in self.comparison.near_ties
            ],
            "overflows": list(dict.fromkeys(self.get_source_name(overflow.node) for overflow in self.overflows)),
            "modelled_us": self.trace.end_us,
            "counts": dict(self.trace.counts),
            "inputs": {name: list(value.shape) for name, value in self.feeds.items()},
            "outputs": [
                {
                    "name": name,
                    "dtype": value.dtype.name,
                    "shape": list(value.shape),
                    "relative_error": errors[name],
                    "passed": results[name].error <= self.tolerance,
                    "parts": [
                        {"name": part.name, "metric": part.metric, "error": clamp_for_json(part.error)}
                        for part in results[name].parts
                    ],
                }
                for name, value in self.outputs.items()
            ],
            "assumptions": self.compilation.assumptions,
            "printed": self.log,
        }


def describe_hazards(plan: Plan, race_search: RaceSearch | None) -> list[str]:
    lines = [hazard.text for hazard in plan.hazards[:1]]
    return [*lines, race_search.description] if race_search else lines


def _describe_culprit(culprit: Culprit, tolerance: float) -> str:
    tensor = culprit.tensor
    name = f"{culprit.tensor.node.name} ({culprit.tensor.node.op})"
    if tensor.total.overflows:
        cause = f"float16 cannot hold {format_count(tensor.total.overflows, 'value')} of its result"
    elif tensor.total.underflows:
        cause = "its result is too small for float16"
    elif tensor.added_error > tolerance:
        cause = f"it inherits an error of {tensor.inherited_error:.2g}, and adds {tensor.added_error:.2g}"
    elif culprit.error_without > tolerance / 2:
        return f"No single node is the cause. Small errors accumulate, and exceed the tolerance at {name}."
    else:
        cause = f"its error is only {tensor.total.relative_error:.2g}, but later nodes amplify it"
    return (
        f"The first culprit is {name}: {cause}. With exact arithmetic after this node, the output error would be "
        f"{culprit.error_with:.2g}; with exact arithmetic from this node on, {culprit.error_without:.2g}."
    )


def parse_tolerance(text: str | None) -> float:
    with suppress(ValueError):
        if 0 <= (tolerance := float(text or TOLERANCE)) < math.inf:
            return tolerance
    raise OptionError(f"The tolerance cannot be {text}. Give a non-negative number, such as 0.01.")


def clamp_for_json(error: float) -> float:
    """Return `error`, or the largest float if it is infinite or NaN, which JSON cannot represent."""
    return error if error < sys.float_info.max else sys.float_info.max


def run_with_verdict(
    compilation: Compilation,
    feeds: Mapping[str, ArrayLike] | None = None,
    *,
    model: Model | None = None,
    shapes: Mapping[str, Shape] | None = None,
    cancel: threading.Event | None = None,
    dump: DumpCallback | None = None,
    dump_inside: DumpCallback | None = None,
    probe: TaskProbe | None = None,
    compare_tensors: bool = False,
    find_culprit: bool = True,
    tolerance: float = TOLERANCE,
    report: ProgressCallback = lambda *_: None,
) -> Run:
    """Run `compilation` on `feeds`, or on seeded inputs whose dynamic dimensions come from `shapes`.

    `compare_tensors` also compares every intermediate tensor; `find_culprit` then bisects them if the outputs deviate.
    """
    if feeds and not (model or dump or dump_inside or probe):  # those refer to the nodes of `compilation`
        compilation = compilation.specialize_for(feeds)
    prepared = compilation.history["prepare"].graph
    inputs = validate_feeds(generate_inputs(prepared, shapes) if feeds is None else feeds, compilation.graph)
    model = model or compilation.load(lambda done, count: report("Loading the weights", 0.4 * done / count))
    kernels = _find_executed_kernels(compilation, inputs)
    kernel_indexes = {node.id: index for index, node in enumerate(kernels)}

    source = compilation.history[0].graph
    accuracy = Accuracy()
    recorder = SelectionRecorder(compilation.history)

    def report_progress(label: str, fraction: float) -> None:
        raise_if_cancelled(cancel, "run")
        report(label, fraction)

    with tempfile.TemporaryFile() as file:
        recording = Recording(compilation.history, file) if compare_tensors else None

        def observe(callback: DumpCallback | None, node: Node, output: int, value: Array) -> None:
            if node.id in kernel_indexes:
                report("Running the tasks", 0.4 + 0.3 * kernel_indexes[node.id] / len(kernel_indexes))
            recorder.record(node, output, value)
            if recording:
                recording.record_output(node, output, value)
            if callback:
                callback(node, output, value)

        observe_member = partial(observe, dump_inside) if recording or dump_inside else None
        execution = model.execute(inputs, partial(observe, dump), cancel, observe_member, probe)
        clipped = model.clipped_constants
        del model  # its arenas are as large as the weights that the next step reads
        on_reference_step = partial(report_progress, "Evaluating the source model", 0.7)
        on_reference_step()
        source_inputs = compute_source_feeds(prepared, inputs)
        reference = Reference(source, [source_inputs[node.name] for node in source.inputs], on_reference_step)
        outputs = [execution.outputs[name] for name in source.output.attrs["names"]]
        if recording:
            comparer = TensorComparator(reference, recording)
            comparer.compare(outputs)
            accuracy = comparer.accuracy
        comparison = reference.compare(dict(enumerate(outputs)), recorder.selections, tolerance)
        if recording and find_culprit and comparison.error > tolerance and not comparison.is_unverifiable:
            comparer.find_culprit(tolerance)
    return Run(
        compilation,
        inputs,
        execution.outputs,
        comparison,
        execution.trace,
        execution.overflows,
        clipped,
        accuracy,
        tolerance,
        printed=execution.printed,
        race_search=execution.race_search,
    )


def _find_executed_kernels(compilation: Compilation, inputs: Mapping[str, Array]) -> list[Node]:
    graph = select_gear_graph(compilation.graph, {name: value.shape for name, value in inputs.items()})
    return [node for subgraph in graph.iter_graphs() for node in subgraph if is_kernel(node) and not node.bodies]
