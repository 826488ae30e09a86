"""The public handle of one model with one set of options. It delegates the work to the modules beside it."""

import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.compiler.input_resolution import resolve_inputs
from engine.compiler.model_import import ModelImporter, add_example_options
from engine.compiler.output_writer import write_auxiliary_files, write_compilation
from engine.compiler.pass_manager import CompileResult, reuse_cached_stages, run_pipeline
from engine.compiler.passes.prepare.optional_inputs import get_constant_inputs
from engine.compiler.passes.prepare.unsupported_ops import build_unsupported_error
from engine.compiler.persistence import build_saved_record, restore_compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.compiler.report import build_report, build_summary, list_assumptions
from engine.compiler.schedule.plan import Plan
from engine.compiler.schedule.summary import CompiledGraphSummary, build_graph_summary
from engine.emulator.dynamic.model import DynamicModel
from engine.emulator.memory.buffers import Buffer, Device
from engine.emulator.model import Feeds, LoadProgressCallback, Model
from engine.emulator.static.model import StaticModel
from engine.emulator.timing.trace import Trace
from engine.emulator.timing.trace_estimation import estimate_trace
from engine.errors import ModelError
from engine.gc_control import pause_gc
from engine.io.model_source import find_example
from engine.io.saved_compilation import find_saved_compilation
from engine.io.saved_schema import SavedCompilation
from engine.io.stream_graph import format_stream_graph
from engine.io.tensors.aipp_inputs import build_dynamic_aipp_feeds
from engine.io.tensors.input_files import ImageScale
from engine.ir.graph import Graph
from engine.ir.history import History, Stage
from engine.ir.tensor import Array, Shape
from engine.options.compile_options import Options

if TYPE_CHECKING:
    from engine.io.model_source import Source


class Compilation:
    """A `source` and its `options`, which never change, and the latest `result` of compiling them.

    Construction does no work: `steps` compiles one stage at a time, and `finish` compiles all of them. `base` is a
    compilation of the same source, whose imported graph and cached stages are reused where the options allow.
    """

    def __init__(
        self,
        source: Source,
        options: Options,
        base: Compilation | None = None,
        *,
        result: CompileResult | None = None,
        input_notes: Sequence[str] = (),
    ) -> None:
        self.source = source
        self.options = add_example_options(source, options)
        self.result = result or CompileResult()
        self._input_notes = input_notes
        self._base = base  # released when the compilation starts
        self._importer: ModelImporter
        if base and base._importer.is_reusable_for(self.options):
            self._importer = base._importer
        else:
            self._importer = ModelImporter(source, self.options)

    @staticmethod
    def open(
        source: Source, flags: Mapping[str, object], base: Compilation | None = None, *, replaces_options: bool = False
    ) -> Compilation:
        """Open a model or a saved compilation. The latter is recompiled only if `flags` change its options.

        `flags` are added to the saved options, or replace them if `replaces_options`.
        """
        path = None if find_example(source) else find_saved_compilation(source)
        if not path:
            return Compilation(source, Options.parse(flags), base)
        restored = restore_compilation(path)
        graph = restored.result.stages[0].graph
        if options := restored.find_changed_options(flags, replaces_options=replaces_options):
            return Compilation(graph, options, base)
        return Compilation(graph, restored.options, result=restored.result, input_notes=restored.saved.notes)

    def with_input_files(
        self, files: Sequence[str], image_scale: ImageScale | None = None
    ) -> tuple[Compilation, dict[str, Array]]:
        """Read `files`. Return an unfinished compilation for their shapes, and the feeds."""
        inputs = resolve_inputs(self.imported_graph, self.options, files, image_scale or ImageScale())
        options = replace(self.options, sample_shapes=inputs.sample_shapes)
        # A saved compilation keeps its stages, unless a feed turns one of its constants into an input.
        keeps_stages = self.result.is_complete and inputs.feeds.keys().isdisjoint(
            get_constant_inputs(self.imported_graph)
        )
        result = self.result if keeps_stages else None
        compilation = Compilation(self.source, options, self._base, result=result, input_notes=inputs.notes)
        compilation._importer = self._importer
        return compilation, inputs.feeds

    def with_changes(self, changes: Mapping[str, object]) -> Compilation:
        """Return an unfinished compilation with `changes` applied to the options."""
        return Compilation(self.source, self.options.with_changes(changes), self)

    def variant(self, **changes: object) -> Compilation:
        """Compile the model with other options, from the first stage that they affect. "" restores a default."""
        return self.with_changes(changes).finish()

    def specialize_for(self, feeds: Feeds) -> Compilation:
        """Return `self`, or a variant that takes the optional inputs in `feeds` that `self` holds as constants."""
        shapes = _get_array_shapes(feeds, get_constant_inputs(self.imported_graph))
        return _expose_inputs(self, shapes) if shapes else self

    def iter_stages(self) -> Iterator[Stage]:
        """Yield every stage in order, and compile those that are missing. The caller may stop and start again."""
        if self._base and not self.result.stages and self.imported_graph is self._base.imported_graph:
            self.result = reuse_cached_stages(self._base.result, self.options)
        self._base = None
        yield from self.result.stages
        for result in run_pipeline(self.imported_graph, self.options, self.result):
            self.result = result
            yield result.stages[-1]

    @pause_gc()
    def finish(self) -> Compilation:
        for _ in self.iter_stages():
            pass
        return self

    @cached_property
    def imported_graph(self) -> Graph:
        """The source model as a graph."""
        return self._importer.import_graph(self.options)

    @property
    def history(self) -> History:
        return self.result.history

    @property
    def plan(self) -> Plan:
        return self.result.plan

    @property
    def final_stage(self) -> Stage:
        return self.result.stages[FINAL_STAGE_INDEX]

    @property
    def graph(self) -> Graph:
        """The final compute graph."""
        return self.final_stage.graph

    @property
    def assumptions(self) -> list[str]:
        return [*self._input_notes, *list_assumptions(self.result, self.options, self._missing_weight_files)]

    @cached_property
    def _missing_weight_files(self) -> list[str]:
        return sorted({node.weight.missing_file for node in self.imported_graph.iter_all_nodes() if node.weight} - {""})

    @cached_property
    def trace(self) -> Trace | None:
        """The estimated trace along the assumed control-flow path. None for a dynamic model, which has to run."""
        return None if self.plan.is_dynamic else estimate_trace(self.plan, self.options.chip)

    def require_memory_fits(self) -> None:
        """Raise ModelError if the plan exceeds the device memory."""
        if self.plan.out_of_memory_error:
            raise ModelError(self.plan.out_of_memory_error)

    def load(self, progress: LoadProgressCallback | None = None, *, device: Device | None = None) -> Model:
        """Convert the weights and lay them out in the memory of an emulated device."""
        if self.result.unsupported_ops:
            raise build_unsupported_error(self.result.unsupported_ops)
        self.require_memory_fits()
        model: Model
        if self.plan.is_dynamic:
            model = DynamicModel(self.graph, self.history[-1].graph, self.plan, self.options, device, progress)
        else:
            model = StaticModel(self.graph, self.plan, self.options, device, progress)
        if get_constant_inputs(self.graph):
            model.load_variant = _create_variant_loader(self, model.device)
        return model

    def aipp_feeds(self, images: Array, name: str = "", **settings: Any) -> dict[str, Array]:
        """Return the feeds of dynamic AIPP for a batch of `images`. `settings` are the keys of an aipp_op block."""
        return build_dynamic_aipp_feeds(self.history["prepare"].graph, images, settings, name)

    def build_saved_record(self) -> SavedCompilation:
        """Return the record that `save` writes."""
        return build_saved_record(self.result, self.options, self._input_notes)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the history, plan and weights to one file, and return `path` with its suffix."""
        return write_compilation(path, self.build_saved_record())

    def write_files(self, output: str | os.PathLike[str] | None = None, *, fusion_counts: bool = False) -> list[Path]:
        """Write the requested files: the compilation at `output`, `fusion_result.json`, and the tuning bank."""
        paths = write_auxiliary_files(self.history, self.options, fusion_counts=fusion_counts)
        return [self.save(output), *paths] if output else paths

    def graph_summary(self) -> CompiledGraphSummary:
        return build_graph_summary(self.graph, self.plan, is_refreshable=self.options.feature_base_refreshable)

    def stream_graph(self) -> str:
        """Return the physical streams as DOT."""
        return format_stream_graph(self.graph, self.plan)

    def summary(self) -> dict[str, Any]:
        """Return the `summary` object of `compile --json`."""
        return build_summary(self.graph_summary(), self.plan, self.trace)

    def report(self) -> dict[str, Any]:
        """Return the object of `compile --json`."""
        summary = self.summary() if self.result.is_complete else None
        return build_report(self.imported_graph.name, self.result, self.options, self.assumptions, summary)


def _get_array_shapes(feeds: Feeds, names: Container[str]) -> dict[str, Shape]:
    return {name: np.shape(feed) for name, feed in feeds.items() if name in names and not isinstance(feed, Buffer)}


def _expose_inputs(base: Compilation, shapes: Mapping[str, Shape]) -> Compilation:
    options = replace(base.options, sample_shapes={**base.options.sample_shapes, **shapes})
    return Compilation(base.source, options, base).finish()


def _create_variant_loader(base: Compilation, device: Device) -> Callable[[Feeds], Model | None]:
    """Return a function that loads `base.specialize_for(feeds)`, and reuses that model while the shapes repeat."""
    constants = get_constant_inputs(base.graph)

    @lru_cache(maxsize=1)
    def load_for_shapes(*shapes: tuple[str, Shape]) -> Model:
        return _expose_inputs(base, dict(shapes)).load(device=device)

    def load_variant(feeds: Feeds) -> Model | None:
        shapes = _get_array_shapes(feeds, constants)
        return load_for_shapes(*sorted(shapes.items())) if shapes else None

    return load_variant
