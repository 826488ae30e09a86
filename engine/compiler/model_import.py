"""Lazy import of a source model, shared by the compilations of that model."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from engine.compiler.passes.prepare.optional_inputs import expose_optional_inputs, get_constant_inputs
from engine.compiler.passes.prepare.precompiled import insert_precompiled_nodes
from engine.compiler.persistence import restore_compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.errors import OptionError
from engine.io.cann.discovery import is_cann_path
from engine.io.model_source import find_example, open_source
from engine.io.saved_compilation import find_saved_compilation
from engine.ir.graph import Graph
from engine.options.compile_options import Options

if TYPE_CHECKING:
    from engine.io.model_source import Source


def add_example_options(source: Source, options: Options) -> Options:
    """If `source` is a bundled example, add its default options. An explicit `input_shape` overrides them all."""
    example = find_example(source)
    if not example or not example.options or (options.input_shape and "input_shape" in example.options):
        return options
    return options.with_changes({name: value for name, value in example.options.items() if name not in options.flags})


class ModelImporter:
    """Imports `source` once. Equal requests return the same Graph object, which is the key for cached stages."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._graphs: dict[frozenset[str], Graph] = {}  # by the names of the exposed optional inputs

    def is_reusable_for(self, options: Options) -> bool:
        return (self._options.out_nodes, self._options.precompiled) == (options.out_nodes, options.precompiled)

    def import_graph(self, options: Options) -> Graph:
        """Return the model. An optional input is a constant unless `input_shape` or `sample_shapes` names it."""
        optional_names = frozenset(get_constant_inputs(self._source_graph))
        exposed_names = optional_names & {*options.input_shape, *options.sample_shapes}
        if exposed_names not in self._graphs:
            self._graphs[exposed_names] = expose_optional_inputs(self._source_graph, set(exposed_names))
        return self._graphs[exposed_names]

    @cached_property
    def _source_graph(self) -> Graph:
        source = self._source
        if isinstance(source, Graph):
            return source
        # The importers are imported on demand, because onnx and protobuf are slow to load.
        if isinstance(source, str | os.PathLike) and not find_example(source) and is_cann_path(source):
            from engine.io.cann.source_graph import read_source_graph

            return read_source_graph(Path(source))
        from engine.io.onnx.importer import import_onnx

        submodels = {name: self._read_precompiled(path) for name, path in self._options.precompiled.items()}
        return insert_precompiled_nodes(import_onnx(*open_source(source), self._options.out_nodes), submodels)

    def _read_precompiled(self, path: str) -> tuple[Graph, Graph]:
        """Return the imported graph and the final graph of the saved compilation at `path`."""
        saved_path = find_saved_compilation(path)
        if not saved_path:
            raise OptionError(f"precompiled names {path}, which is not a saved compilation. --output writes one.")
        submodel = restore_compilation(saved_path)
        if submodel.result.plan.is_dynamic or submodel.options.gears or self._options.gears:
            raise OptionError(f"{path} can be used only if it and the model have static shapes, and no gears.")
        if submodel.options.chip != self._options.chip:
            raise OptionError(f"{path} was compiled for {submodel.options.soc_version}, and not for this chip.")
        return submodel.result.stages[0].graph, submodel.result.stages[FINAL_STAGE_INDEX].graph
