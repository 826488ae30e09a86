"""Compare every tensor of a run with the source model's, and find the first one that makes the outputs deviate.

The source is evaluated twice in lockstep: once unmodified, and once with each node reading the device's values. The
difference between the two is a node's inherited error. That between the second and the device is its added error.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import IO, NamedTuple

import numpy as np

from engine.analysis.accuracy.distance import Distance, compute_distance, compute_tensor_error
from engine.analysis.accuracy.reference import Reference, Selections
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.errors import DeviceError, ModelError
from engine.ir.graph import DATA, Node, Port
from engine.ir.history import History
from engine.ir.tensor import FLOAT16, FLOAT32, Array, DType, Shape, is_float
from engine.ir.weight import Weight
from engine.ops.evaluate import ValueOverride, iter_graph_values
from engine.ops.numerics import convert_dtype, widen_float

_IN_MEMORY_BYTES = 1 << 28
_FLOAT32_NOISE = 2e-7


class TensorError(NamedTuple):
    node: Node  # of the source model
    output: int
    dtype: DType  # on the device
    total: Distance
    inherited_error: float
    added_error: float

    @property
    def port(self) -> Port:
        return self.node.get_port(self.output)


class Culprit(NamedTuple):
    """The outputs' error with device values up to `tensor`, inclusive and exclusive, and exact arithmetic after."""

    tensor: TensorError
    error_with: float
    error_without: float


@dataclass
class Accuracy:
    tensors: list[TensorError] = field(default_factory=list)  # in the source's order
    by_port: dict[Port, float] = field(default_factory=dict)  # the error of each tensor of the final graph
    from_emulation: dict[Port, float] = field(default_factory=dict)  # a device dump's error, by source tensor
    culprit: Culprit | None = None
    noise_error: float = 0.0  # the source outputs' error under float32 rounding noise, if above the tolerance
    input_mismatch: str = ""  # why a device's dump may be from other inputs, in which case no node is blamed


class Recording:
    """The device's values by source tensor. The first value of each dtype is kept.

    Values that exceed the memory budget are spilled to `file`.
    """

    def __init__(self, history: History, file: IO[bytes]) -> None:
        self._source_ports = history.map_ports_to_source(FINAL_STAGE_INDEX)
        self._file = file
        self.versions: dict[Port, dict[DType, Array | tuple[int, Shape]]] = {}
        # One block gets huge pages, where a copy of each tensor would fault on every 4 KiB.
        self._free_memory = np.empty(_IN_MEMORY_BYTES, np.uint8)
        self.source_keys: dict[Port, tuple[Port, DType]] = {}

    def record_output(self, node: Node, output: int, value: Array) -> None:
        if source_port := self._source_ports.get(node.get_port(output)):
            self.source_keys[node.get_port(output)] = source_port, value.dtype
            self.add(source_port, value)

    def add(self, port: Port, value: Array) -> None:
        versions = self.versions.setdefault(port, {})
        if value.dtype in versions:
            return
        if value.nbytes <= len(self._free_memory):
            stored = versions[value.dtype] = np.ndarray(value.shape, value.dtype, self._free_memory)
            stored[...] = value
            self._free_memory = self._free_memory[value.nbytes + -value.nbytes % 64 :]
        else:
            versions[value.dtype] = self._file.tell(), value.shape
            self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)

    def read(self, port: Port, dtype: DType) -> Array:
        """Return the recorded value, widened to at least float32."""
        stored = self.versions[port][dtype]
        if not isinstance(stored, tuple):
            return widen_float(stored)
        offset, shape = stored
        self._file.seek(offset)
        return widen_float(np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape))


class TensorComparator:
    def __init__(self, reference: Reference, recording: Recording) -> None:
        self._reference, self._recording = reference, recording
        self._source = reference.source
        self._tick = reference.tick
        # The two evaluations load the same weights and values consecutively.
        self._load = lru_cache(4)(Weight.load)
        self._read = lru_cache(1)(recording.read)
        self.accuracy = Accuracy()

    def compare(self, outputs: Sequence[Array]) -> None:
        source, recording = self._source, self._recording
        errors = {}
        for port, value in zip(source.output.inputs, outputs, strict=False):
            if port and port not in recording.versions and value.dtype.kind != "O":
                recording.add(port, value)
        # The error of an input's conversion is attributed to its consumers.
        computed_ports = {port for port in recording.versions if source.nodes[port.node].op != DATA}
        for (port, exact), local in zip(
            self._reference.iter_values(self._load), self._iter_local_values(computed_ports), strict=False
        ):
            self._tick()
            for version_index, dtype in enumerate(recording.versions.get(port, ())):
                value = self._read(port, dtype)
                if version_index or port not in computed_ports:
                    errors[port, dtype] = compute_tensor_error(value, exact)
                    continue
                total = compute_distance(value, exact, is_float16=dtype == FLOAT16)
                errors[port, dtype] = total.relative_error
                error_parts = (
                    (math.inf, 0.0)
                    if local is None
                    else (compute_tensor_error(local, exact), compute_tensor_error(value, local))
                )
                self.accuracy.tensors.append(
                    TensorError(source.nodes[port.node], port.output, dtype, total, *error_parts)
                )
        self.accuracy.by_port = {port: errors[key] for port, key in recording.source_keys.items() if key in errors}

    def evaluate_with_device_values(self) -> tuple[list[Array], Selections]:
        """Evaluate the outputs with the device's value for each recorded tensor, and exact arithmetic for the rest."""
        return self._reference.evaluate_with_override(
            self._build_override({tensor.port for tensor in self.accuracy.tensors})
        )

    def _build_override(self, ports: set[Port]) -> ValueOverride:
        def steer(port: Port, value: Array) -> Array:
            if port not in ports:
                return value
            device_value = convert_dtype(self._read(port, next(iter(self._recording.versions[port]))), value.dtype)
            return device_value.reshape(value.shape) if device_value.size == value.size else device_value

        return steer

    def _iter_local_values(self, ports: set[Port]) -> Iterator[Array | None]:
        """Yield each tensor computed from device values, then None once an op rejects them, as a Reshape may."""
        with suppress(DeviceError, ModelError):
            steered = iter_graph_values(
                self._source, self._reference.inputs, self._tick, self._build_override(ports), self._load
            )
            yield from (value for _, value in steered)
        yield from itertools.repeat(None)

    def _compute_output_error(self, steer: ValueOverride, tolerance: float) -> float:
        self._tick()
        try:
            outputs, selections = self._reference.evaluate_with_override(steer)
        except DeviceError, ModelError:
            return math.inf
        return self._reference.compare(dict(enumerate(outputs)), selections, tolerance).error

    def find_culprit(self, tolerance: float) -> None:
        """Bisect for the first tensor after which the outputs exceed `tolerance` even with exact arithmetic."""
        tensors = self.accuracy.tensors
        rng = np.random.default_rng(0)
        float_ports = {tensor.port for tensor in tensors if is_float(tensor.dtype)}

        def add_noise(port: Port, value: Array) -> Array:
            if port not in float_ports or value.dtype != FLOAT32:
                return value
            fractions = np.where(value == np.rint(value), 0, value)  # whole numbers are exact on the device too
            return np.asarray(value + fractions * (_FLOAT32_NOISE * rng.standard_normal(value.shape, FLOAT32)))

        @cache
        def compute_error_after(count: int) -> float:
            return self._compute_output_error(
                self._build_override({tensor.port for tensor in tensors[:count]}), tolerance
            )

        if tolerance > 100 * _FLOAT32_NOISE and (chaos := self._compute_output_error(add_noise, tolerance)) > tolerance:
            self.accuracy.noise_error = chaos
        elif tensors:
            count = bisect.bisect_left(
                range(len(tensors)), True, 1, key=lambda count: compute_error_after(count) > tolerance
            )
            self.accuracy.culprit = Culprit(
                tensors[count - 1], compute_error_after(count), compute_error_after(count - 1)
            )
