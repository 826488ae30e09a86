"""ONNX's backend interface: the whole pipeline for Ascend910B4 in the model's own precision, run on the emulator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.backend.base import Backend, BackendRep, namedtupledict

import engine
from engine.emulator.model import Model
from engine.errors import InputError, UnsupportedError, format_list
from engine.options.flags import KEEP_ORIGIN_DTYPE
from engine.options.shapes import format_input_shapes


class PreparedModel(BackendRep):
    """Compiles when it learns the input shapes, and again if they change."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._proto = model
        constants = {tensor.name for tensor in model.graph.initializer}
        self._input_names = [info.name for info in model.graph.input if info.name not in constants]
        if non_tensor_names := [info.name for info in model.graph.input if not info.type.HasField("tensor_type")]:
            raise UnsupportedError(
                f"Only tensors are supported as inputs, which {format_list(non_tensor_names)} is not."
            )
        self._loaded: tuple[str, Model] | None = None

    def run(self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | np.ndarray, **_: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(arrays) != len(self._input_names):
                raise InputError(f"The model has {len(self._input_names)} inputs, but {len(arrays)} were given.")
            inputs = dict(zip(self._input_names, arrays, strict=True))
        shapes = {info.name: np.shape(inputs[info.name]) for info in self._proto.graph.input if info.name in inputs}
        if self._loaded is None or self._loaded[0] != format_input_shapes(shapes):
            compilation = engine.compile(
                self._proto, soc_version="Ascend910B4", precision_mode=KEEP_ORIGIN_DTYPE, input_shape=shapes
            )
            self._loaded = format_input_shapes(shapes), compilation.load()
        outputs, names = self._loaded[1].run(inputs), [info.name for info in self._proto.graph.output]
        # The model may list an output twice, and each entry gets its own array.
        return namedtupledict("Outputs", names)(*(outputs[name].copy() for name in names))


class StagescopeBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> PreparedModel:
        return PreparedModel(model)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


prepare = StagescopeBackend.prepare
run_model = StagescopeBackend.run_model
supports_device = StagescopeBackend.supports_device
