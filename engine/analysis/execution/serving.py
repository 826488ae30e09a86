"""Serve a stream of requests with one or more models, and check each response against the source model."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from engine.analysis.accuracy.reference import Comparison, SelectionRecorder, Selections
from engine.analysis.execution.preprocessing import compute_source_feeds
from engine.analysis.execution.ranks import compare_ranks, count_ranks, get_rank_model_path
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.verdict import TOLERANCE, UNSAFE_PLAN, ProgressCallback, clamp_for_json, describe_hazards
from engine.compiler.compilation import Compilation
from engine.emulator.input_validation import validate_feeds
from engine.emulator.memory.argument_table import POLICIES
from engine.emulator.memory.buffers import Buffer, Device
from engine.emulator.model import Feeds, Model
from engine.emulator.race_search import RaceSearch
from engine.emulator.static.model import StaticModel
from engine.emulator.timing.trace import Trace, format_duration
from engine.errors import DeviceError, OptionError, format_count, format_list, raise_if_cancelled
from engine.ir.tensor import Array
from engine.options.workload import Workload
from engine.runtime import Mode, Request, submit, synchronize


@dataclass(eq=False)
class ServedModel:
    """The results of one model. Only the last request keeps its outputs."""

    label: str
    compilation: Compilation
    model: Model
    requests: list[Request] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    worst: Comparison = field(default_factory=lambda: Comparison(()))
    race_search: RaceSearch | None = None
    trace: Trace = field(default_factory=Trace)

    def add_comparison(self, comparison: Comparison, tolerance: float) -> None:
        self.errors.append(max(comparison.get_reported_errors(tolerance).values(), default=0.0))
        self.worst = max(comparison, self.worst, key=lambda candidate: candidate.get_severity(tolerance))

    @property
    def requests_per_second(self) -> float:
        """The throughput in requests per second."""
        first, last = self.requests[0], self.requests[-1]
        if last is first:
            return 1e6 / last.latency_us
        return 1e6 * (len(self.requests) - 1) / (last.end_us - first.end_us)

    def compute_latency_us(self, percentile: float) -> float:
        return float(np.percentile([request.latency_us for request in self.requests], percentile))

    @property
    def variables(self) -> dict[str, Array]:
        return {name: self.model.device.variables[name].read() for name in self.compilation.options.variables}

    def report(self) -> dict[str, Any]:
        return {
            "model": self.label,
            "rank": self.model.device.rank,
            "loading": [
                {"name": name, "duration_us": duration_us, "size": size_bytes, "text": text, "lane": lane}
                for name, duration_us, size_bytes, text, lane in self.model.load_phases
            ],
            "requests_per_second": self.requests_per_second,
            "latency_us": {"p50": self.compute_latency_us(50), "p99": self.compute_latency_us(99)},
            "requests": list(self.iter_request_records()),
        }

    def iter_request_records(self) -> Iterator[dict[str, Any]]:
        """Yield a JSON record for each request."""
        for request, error in zip(self.requests, self.errors, strict=True):
            times = {"start_us": request.start_us, "end_us": request.end_us, "latency_us": request.latency_us}
            record: dict[str, Any] = {**times, "relative_error": clamp_for_json(error)}
            if request.refresh:
                record |= {"refresh": POLICIES[request.refresh.policy], "patched": len(request.refresh.patched)}
            yield record


@dataclass(frozen=True)
class ServingResult:
    served: list[ServedModel]
    aborted: str  # the outcome of the initial aborted run, if the workload has one
    tolerance: float

    @property
    def relative_error(self) -> float:
        return float(np.max([served.errors for served in self.served]))

    @property
    def deviates(self) -> bool:
        return self._has_hazard or self.relative_error > self.tolerance

    @property
    def _has_hazard(self) -> bool:
        return any(served.compilation.plan.hazards for served in self.served)

    @property
    def _worst(self) -> Comparison:
        return max((served.worst for served in self.served), key=lambda worst: worst.get_severity(self.tolerance))

    @property
    def headline(self) -> str:
        if self._has_hazard:
            return UNSAFE_PLAN
        errors = [error for served in self.served for error in served.errors]
        if failure_count := sum(not error <= self.tolerance for error in errors):
            verb = "deviates" if failure_count == 1 else "deviate"
            return f"{failure_count:,} of {format_count(len(errors), 'answer')} {verb} from the source model"
        subject = f"All {len(errors):,} answers match" if len(errors) > 1 else "The answer matches"
        return f"{subject} the source model{self._worst.qualifier}"

    @property
    def findings(self) -> list[str]:
        lines = [
            line for served in self.served for line in describe_hazards(served.compilation.plan, served.race_search)
        ]
        lines += self._worst.describe(self.tolerance)
        variable_uses = [
            (served.model.device, name) for served in self.served for name in served.compilation.options.variables
        ]
        if self.deviates and (
            shared := sorted({name for device, name in variable_uses if variable_uses.count((device, name)) > 1})
        ):
            lines.append(
                f"The models run at the same time and share {format_list(shared)}, "
                "so one model can modify a variable while another reads it."
            )
        if self.aborted:
            lines.append(self.aborted)
        return lines

    def report(self) -> dict[str, Any]:
        verdict = " ".join([f"{self.headline}.", *self.findings])
        models = [served.report() for served in self.served]
        return {
            "verdict": verdict,
            "passed": not self.deviates,
            "relative_error": clamp_for_json(self.relative_error),
            "models": models,
        }


def open_additional_models(
    first: Compilation, path: str, named: Sequence[str], flags: Mapping[str, str]
) -> list[Compilation]:
    """Return uncompiled models: those in `named`, or else the other ranks. Only ranks inherit all `flags`."""
    count = count_ranks(first.history["prepare"].graph)
    inherited_flags = (
        flags if count else {name: first.options.flags.get(name, "") for name in ("soc_version", "external_weight")}
    )
    models = named or [get_rank_model_path(path, rank) for rank in range(1, count)]
    return [first if model == path else Compilation.open(model, inherited_flags) for model in models]


def serve_workload(
    compilations: Sequence[Compilation],
    workload: Workload,
    feeds: Mapping[str, Array] | None = None,
    *,
    tolerance: float = TOLERANCE,
    cancel: threading.Event | None = None,
    report: ProgressCallback = lambda *_: None,
) -> ServingResult:
    """Run `workload`. Each rank has its own device; other models share one, and only the first gets `feeds`."""
    ranks = max(count_ranks(compilation.history["prepare"].graph) for compilation in compilations)
    if ranks and ranks != len(compilations):
        raise OptionError(
            f"The collectives join {format_count(ranks, 'rank')}. Give a model for each, and not {len(compilations)}."
        )
    if len(workload.priorities) not in (0, len(compilations)):
        raise OptionError(f"priorities needs one number for each model, and there are {len(compilations)}.")
    shared_device = Device()
    served: list[ServedModel] = []
    names = [compilation.imported_graph.name for compilation in compilations]
    for index, compilation in enumerate(compilations):
        report("Loading the weights", 0.1 * index / len(compilations))
        if workload.feature_memory == "moved" and not compilation.options.feature_base_refreshable:
            compilation = compilation.variant(feature_base_refreshable=1)
        label = compilation.imported_graph.name
        if ranks:
            label = f"Rank {index}"
        elif names.count(label) > 1:
            label = f"{label} ({index + 1})"
        served.append(
            ServedModel(label, compilation, compilation.load(device=Device(index) if ranks else shared_device))
        )
    checker = _ResponseChecker(served, bool(ranks), workload.requests, tolerance, cancel, report)
    clients = [
        _Client(result, workload, index, feeds if ranks or not index else None) for index, result in enumerate(served)
    ]
    aborted = _run_until_abort(clients, workload.abort_us, cancel) if workload.abort_us < math.inf else ""
    for client in clients:
        client.served.requests = [
            client.submit_request(request_index, checker) for request_index in range(workload.requests)
        ]
    traces = synchronize(
        [request for result in served for request in result.requests], workload.timeout_us / 1000, cancel
    )
    for result in served:
        result.trace = traces[result.model]
    if not ranks:  # a rank cannot run without the others
        for client in clients:
            model = client.served.model
            if isinstance(model, StaticModel) and model.plan.hazards:
                inputs = {name: value for name, value in client.inputs.items() if name not in model.variables}
                client.served.race_search = model.search_race(inputs, cancel)
    return ServingResult(served, aborted, tolerance)


def _run_until_abort(clients: Sequence[_Client], at_us: float, cancel: threading.Event | None) -> str:
    try:
        synchronize([client.submit_request(0, None) for client in clients], at_us / 1000, cancel)
    except DeviceError as error:
        return f"One run was aborted first, and the next recovered. {error}"
    return f"The run that was to be aborted had ended before {format_duration(at_us)}."


class _Client:
    """Submits one model's requests, and prepares the inputs of each when it starts."""

    def __init__(self, served: ServedModel, workload: Workload, seed: int, feeds: Mapping[str, Array] | None) -> None:
        self.served = served
        self._workload = workload
        self._seed = seed
        self._feeds = feeds
        self._prepared = served.compilation.history["prepare"].graph
        self._buffers: dict[str, Buffer] = {}
        self._feature: Buffer | None = None
        self.recorder = SelectionRecorder(served.compilation.history)
        self.inputs: dict[str, Array] = {}  # of the current request, with the values of its variables
        if isinstance(served.model, StaticModel):
            served.model.priority = workload.priorities[seed] if workload.priorities else 0
            return
        defaults = Workload()
        for name, is_set in (
            ("buffers", workload.buffers != defaults.buffers),
            ("feature_memory", workload.feature_memory != defaults.feature_memory),
            ("priorities", workload.priorities != defaults.priorities),
        ):
            if is_set:
                raise OptionError(
                    f"{served.label} is dynamic: the host gives each launch its addresses, so {name} does not apply."
                )

    def submit_request(self, request_index: int, checker: _ResponseChecker | None) -> Request:
        model, workload = self.served.model, self._workload
        outputs: dict[str, Buffer] = {}
        default = "async" if isinstance(model, StaticModel) else "sync"
        return submit(
            model,
            partial(self._prepare_feeds, request_index, outputs),
            cast(Mode, workload.execution.replace("auto", default)),
            arrival_us=1e6 * request_index / workload.rate if workload.rate < math.inf else None,
            outputs=outputs,
            listener=partial(checker.check_response, self, request_index) if checker else None,
            dump=self.recorder.record if self.recorder.source_ids else None,
        )

    def _prepare_feeds(self, request_index: int, outputs: dict[str, Buffer]) -> Feeds:
        """Return the feeds of request `request_index` and fill `outputs`. Only the first request sets variables."""
        model, variables = self.served.model, self.served.compilation.options.variables
        self.recorder.selections.clear()
        seeded = self._feeds or generate_inputs(
            self._prepared, None, self._seed * self._workload.requests + request_index
        )
        self.inputs = validate_feeds(seeded, model.graph) | (self.served.variables if request_index else {})
        feeds = {name: value for name, value in self.inputs.items() if not request_index or name not in variables}
        if not isinstance(model, StaticModel):
            return feeds
        self._allocate_feature_memory(model)
        if self._workload.buffers == "host":
            return feeds
        input_names = [name for name in feeds if name not in variables]
        output_names = [name for name in model.plan.outputs if name not in variables.values()]
        if self._workload.buffers == "fresh" or not self._buffers:
            self._buffers = {name: model.buffer(name, feeds.get(name)) for name in (*input_names, *output_names)}
        for name in input_names:
            self._buffers[name].write(feeds[name])
        outputs.update({name: self._buffers[name] for name in output_names})
        return {**feeds, **{name: self._buffers[name] for name in input_names}}

    def _allocate_feature_memory(self, model: StaticModel) -> None:
        """Allocate the feature memory. The previous block is poisoned to expose stale addresses."""
        kind, fixed_bytes = self._workload.feature_memory, model.plan.fixed_bytes
        if kind == "own" or (kind == "given" and self._feature):
            return
        if self._feature:
            self._feature.poison()
        else:
            model.set_feature_memory(model.device.malloc(fixed_bytes), is_fixed=True)
        self._feature = model.device.malloc(model.plan.sizes["feature"] - fixed_bytes)
        model.set_feature_memory(self._feature)


class _ResponseChecker:
    """Checks each response on completion or, with ranks, when all ranks have completed that request."""

    def __init__(
        self,
        served: Sequence[ServedModel],
        are_ranks: bool,
        count: int,
        tolerance: float,
        cancel: threading.Event | None,
        report: ProgressCallback,
    ) -> None:
        self._tolerance = tolerance
        self._served = served
        self._are_ranks = are_ranks
        self._request_count = count
        self._report = report
        self._tick = partial(raise_if_cancelled, cancel, "run")
        self._pending_responses: defaultdict[int, dict[ServedModel, tuple[Request, dict[str, Array], Selections]]] = (
            defaultdict(dict)
        )

    def check_response(self, client: _Client, request_index: int, request: Request) -> None:
        client_result = client.served
        inputs = compute_source_feeds(client_result.compilation.history["prepare"].graph, client.inputs)
        self._pending_responses[request_index][client_result] = request, inputs, dict(client.recorder.selections)
        group = self._served if self._are_ranks else [client_result]
        if any(served not in self._pending_responses[request_index] for served in group):
            return
        requests, feeds, selections = zip(*map(self._pending_responses[request_index].pop, group), strict=True)
        sources = [served.compilation.history[0].graph for served in group]
        outputs = [completed.outputs for completed in requests]
        comparisons = compare_ranks(sources, feeds, outputs, selections, self._tolerance, self._tick)
        for served, answered, comparison in zip(group, requests, comparisons, strict=True):
            served.add_comparison(comparison, self._tolerance)
            if request_index + 1 < self._request_count:
                answered.outputs, answered.buffers = {}, {}
        done = sum(len(served.errors) for served in self._served)
        self._report("Running the requests", 0.1 + 0.9 * done / self._request_count / len(self._served))
