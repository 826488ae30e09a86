"""stagescope's compiler and device emulator.

compilation = engine.compile("model.onnx", soc_version="Ascend910B4")
outputs = compilation.load().run({"x": x})
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from engine.errors import StagescopeError

if TYPE_CHECKING:
    from engine.compiler.compilation import Compilation
    from engine.io.model_source import Source

__all__ = ["StagescopeError", "compile"]


def compile(model: Source, *, output: Any = None, export_compile_stat: Any = 0, **options: object) -> Compilation:
    """Compile `model` (an ONNX file, example name or ModelProto) with ATC's `options`, or open a saved compilation."""
    from engine.compiler.compilation import Compilation

    compilation = Compilation.open(model, options).finish()
    compilation.require_memory_fits()
    compilation.write_files(output, fusion_counts=str(export_compile_stat) in ("1", "2", "True"))
    return compilation


def __getattr__(name: str) -> ModuleType:
    if name not in ("cann", "debugger", "onnx_backend", "plugin", "runtime", "single_op"):
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return importlib.import_module(f"engine.{name}")
