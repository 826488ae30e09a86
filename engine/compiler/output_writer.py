"""The files that a compilation writes on request."""

import os
from pathlib import Path

from engine.compiler.passes.kernel_build.kernels import collect_tuning_results
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.compiler.schedule.memory.weights import iter_weight_files
from engine.io.cann.fusion_result import format_fusion_result
from engine.io.output_files import open_atomic, write_file
from engine.io.saved_compilation import SUFFIX, write_saved_compilation
from engine.io.saved_schema import SavedCompilation
from engine.ir.history import History
from engine.options.compile_options import Options


def write_compilation(path: str | os.PathLike[str], saved: SavedCompilation) -> Path:
    """Write `saved` and its external weight files. Return `path` with the suffix added, as ATC adds it."""
    target = Path(f"{os.fspath(path).removesuffix(SUFFIX)}{SUFFIX}")
    for name, chunks in iter_weight_files(saved.stages[FINAL_STAGE_INDEX].graph, saved.plan, target.stem):
        with open_atomic(target.parent / name) as file:
            file.writelines(chunks)
    write_saved_compilation(target, saved)
    return target


def write_auxiliary_files(history: History, options: Options, *, fusion_counts: bool) -> list[Path]:
    """Write `fusion_result.json` to the working directory if `fusion_counts`, and the bank in tuning mode."""
    texts = {"fusion_result.json": format_fusion_result(history)} if fusion_counts else {}
    bank_path = options.tuning_bank
    if options.build_mode == "tuning" and bank_path:
        # A saved compilation's copy of the bank lacks the results that were added to the file later.
        current_bank = options.with_changes({"tuning_bank": bank_path}).bank
        texts[bank_path] = collect_tuning_results(history[FINAL_STAGE_INDEX].graph, current_bank).to_json()
    for name, text in texts.items():
        write_file(Path(name), text)
    return [Path(name) for name in texts]
