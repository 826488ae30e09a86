"""Conversion between a compile result and the record that a saved compilation stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engine.compiler.pass_manager import PREPARE_INDEX, CompileResult
from engine.compiler.passes.prepare.unsupported_ops import find_unsupported_ops
from engine.errors import ModelError, OptionError, format_list
from engine.io.saved_compilation import read_saved_compilation
from engine.io.saved_schema import SavedCompilation
from engine.ops.registry import OPS
from engine.options.compile_options import Options
from engine.options.flags import IGNORED


@dataclass(frozen=True)
class RestoredCompilation:
    saved: SavedCompilation
    options: Options
    result: CompileResult

    def find_changed_options(self, flags: Mapping[str, object], *, replaces_options: bool) -> Options | None:
        """Return the options after `flags` are added to, or replace, the saved ones. Return None if nothing changes."""
        saved = self.saved
        if replaces_options:
            files = {name: text for name, text in saved.files.items() if flags.get(name) == saved.flags[name]}
            options = Options.parse(flags, files)
        else:
            options = self.options.with_changes(flags)
        if _get_effective_settings(options) == _get_effective_settings(self.options):
            return None
        if (options.out_nodes, options.precompiled) != (self.options.out_nodes, self.options.precompiled):
            raise OptionError("out_nodes and precompiled change what is imported, so they need the ONNX file.")
        return replace(options, sample_shapes=saved.sample_shapes)


def _get_effective_settings(options: Options) -> object:
    return {name: value for name, value in options.flags.items() if name != IGNORED}, options.files


def restore_compilation(path: Path) -> RestoredCompilation:
    """Read the saved compilation at `path`. No pass runs."""
    saved = read_saved_compilation(path)
    options = replace(Options.parse(saved.flags, saved.files), sample_shapes=saved.sample_shapes)
    if missing_ops := [name for name in saved.plugin_ops if name not in OPS]:
        raise ModelError(f"{path.name} needs the --plugin that declares {format_list(missing_ops)}.")
    unsupported_ops = find_unsupported_ops(saved.stages[PREPARE_INDEX].graph)
    result = CompileResult(tuple(saved.stages), saved.plan, unsupported_ops, reused_stage_count=len(saved.stages))
    return RestoredCompilation(saved, options, result)


def build_saved_record(result: CompileResult, options: Options, input_notes: Sequence[str]) -> SavedCompilation:
    op_names = {node.op for stage in result.stages[: PREPARE_INDEX + 1] for node in stage.graph.iter_all_nodes()}
    plugin_ops = sorted(name for name in op_names if name in OPS and OPS[name].source == "user")
    return SavedCompilation(
        options.flags,
        options.files,
        options.sample_shapes,
        list(input_notes),
        plugin_ops,
        list(result.stages),
        result.plan,
    )
