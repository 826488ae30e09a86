"""A compiled model, loaded on the emulated device."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from engine.compiler.schedule.plan import Operand, Plan
from engine.emulator.activation_tables import ActivationTables
from engine.emulator.input_validation import validate_feeds
from engine.emulator.kernels import DumpCallback
from engine.emulator.memory.arenas import Memory
from engine.emulator.memory.buffers import Buffer, Device
from engine.emulator.session import Execution, Session, TaskProbe
from engine.emulator.timing.trace import Phase, Trace
from engine.errors import InputError
from engine.ir.graph import Graph, Node
from engine.ir.tensor import Array
from engine.ir.weight import Weight
from engine.limits import require_memory
from engine.ops.evaluate import estimate_working_bytes
from engine.ops.numerics import convert_dtype, fits_float16, widen_float
from engine.ops.registry import get_attr
from engine.options.compile_options import Options

LoadProgressCallback = Callable[[int, int], None]  # done, of how many
Feeds = Mapping[str, ArrayLike | Buffer]
_MIN_LAZY_TABLE_BYTES = 1 << 28


class Model(ABC):
    load_phases: list[Phase]  # what loading it took
    # Returns the model that runs feeds with an optional input that this model holds as a constant, or else None.
    load_variant: Callable[[Feeds], Model | None] | None = None

    def __init__(
        self, graph: Graph, plan: Plan, options: Options, device: Device | None, progress: LoadProgressCallback | None
    ) -> None:
        self.graph, self.plan, self.chip, self.device = graph, plan, options.chip, device or Device()
        self.clipped_constants: list[Node] = []  # constants that had values beyond the range of float16
        self._lock, self._shared_bytes = threading.RLock(), 0
        constants = [
            node
            for node in graph.iter_all_nodes()
            if node.weight and plan.buffers[node.get_port()].tensor == node.get_port()
        ]
        tables = _find_lazy_tables(graph, plan, constants)
        lazy_weight_bytes = sum(
            node.outputs[0].storage_bytes for node in constants if plan.buffers[node.get_port()].offset in tables
        )
        peak_working_bytes = max(
            (estimate_working_bytes(operand.desc for operand in task.writes) for task in plan.tasks), default=0
        )
        require_memory(sum(plan.sizes.values()) - lazy_weight_bytes + peak_working_bytes, f"Emulating {graph.name}")
        self.memory = Memory(plan.sizes)
        self.memory.lazy_tables = tables
        self.activations = ActivationTables(self.memory, self.chip)
        digests = {weight.tensor: weight.sha256 for weight in plan.external_weights}
        for loaded_count, node in enumerate(constants, start=1):
            if plan.buffers[node.get_port()].offset not in self.memory.lazy_tables:
                self._load_weight(node, digests.get(node.get_port()))
            if progress:
                progress(loaded_count, len(constants))

    def run(
        self,
        feeds: Feeds,
        cancel: threading.Event | None = None,
        *,
        outputs: Mapping[str, Buffer] | None = None,
        timeout_ms: float = math.inf,
    ) -> dict[str, Array]:
        """Return the outputs by name, in origin format and dtype. Setting `cancel` raises CancelledError."""
        return self.execute(feeds, cancel=cancel, outputs=outputs, timeout_ms=timeout_ms).outputs

    def execute(
        self,
        feeds: Feeds,
        dump: DumpCallback | None = None,
        cancel: threading.Event | None = None,
        member_dump: DumpCallback | None = None,
        probe: TaskProbe | None = None,
        *,
        outputs: Mapping[str, Buffer] | None = None,
        timeout_ms: float = math.inf,
    ) -> Execution:
        """Run with callbacks: `dump` for kernels, `member_dump` for fused members. `timeout_ms` is modelled time."""
        if self.load_variant and (variant := self.load_variant(feeds)):
            return variant.execute(feeds, dump, cancel, member_dump, probe, outputs=outputs, timeout_ms=timeout_ms)
        with self._lock, np.errstate(all="ignore"):
            trace = Trace(load_phases=self.load_phases)
            session = Session(
                self.memory,
                self.chip,
                trace,
                dump,
                cancel,
                None,
                member_dump,
                probe,
                1000 * timeout_ms,
                self.activations,
            )
            return self._execute(feeds, session, outputs or {})

    def check(self, feeds: Feeds, seed: int = 0) -> dict[str, Array]:
        """Run with dead memory poisoned. Raises DeviceError on a wrong read that it can see."""
        if self.load_variant and (variant := self.load_variant(feeds)):
            return variant.check(feeds, seed)
        with self._lock, np.errstate(all="ignore"):
            return self._check(feeds, seed).outputs

    def _prepare_inputs(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `feeds`, and convert the arrays to their device dtypes. Buffers are returned unchanged."""
        inputs = {node.name: node.outputs[0] for node in self.graph.inputs}
        buffers = {name: buffer for name, buffer in feeds.items() if isinstance(buffer, Buffer) and name in inputs}
        if buffers and self.plan.is_dynamic:
            raise InputError("A dynamic model takes arrays, and not device buffers.")
        shapes = {name: (buffer.desc or inputs[name]).origin_shape for name, buffer in buffers.items()}
        placeholders = {
            name: np.broadcast_to(np.zeros((), inputs[name].origin_dtype), shapes[name]) for name in buffers
        }
        conformed = validate_feeds({**feeds, **placeholders}, self.graph)
        return {
            name: buffers.get(name) or convert_dtype(value, inputs[name].dtype) for name, value in conformed.items()
        }

    @abstractmethod
    def _execute(self, feeds: Feeds, session: Session, outputs: Mapping[str, Buffer]) -> Execution: ...

    @abstractmethod
    def _check(self, feeds: Feeds, seed: int) -> Execution: ...

    def _load_weight(self, node: Node, digest: str | None) -> None:
        weight, desc, offset = node.weight, node.outputs[0], self.plan.buffers[node.get_port()].offset
        assert weight is not None

        def load_value() -> Array:
            value = weight.load()
            if (
                weight.is_clamped
                and _has_float16_max(value)
                and not fits_float16(widen_float(weight.sources[0].load()))
            ):
                self.clipped_constants.append(node)
            return value

        if digest:
            self.memory.shared_weights[offset], was_cached = self.device.get_or_load_weight(
                (digest, desc), desc, load_value
            )
            if was_cached:
                self._shared_bytes += desc.storage_bytes
        else:
            self.memory.write(Operand("weight", offset, desc, node.get_port()), load_value())


def _find_lazy_tables(graph: Graph, plan: Plan, constants: list[Node]) -> dict[int, Weight]:
    """Return, by offset, the large weights that only Gather reads by row. Their rows are loaded on demand."""
    large_constants = (node for node in constants if node.outputs[0].storage_bytes >= _MIN_LAZY_TABLE_BYTES)
    tables = {
        plan.buffers[node.get_port()].offset: node.weight
        for node in large_constants
        if node.weight and node.weight.supports_row_access and not node.outputs[0].is_blocked
    }
    if not tables:
        return tables
    for subgraph in graph.iter_graphs():
        for node in subgraph:
            for slot, port in enumerate(node.inputs):
                if (
                    port
                    and subgraph.nodes[port.node].weight
                    and (node.op != "Gather" or slot or get_attr(node, "axis"))
                ):
                    tables.pop(plan.buffers[port].offset, None)
    return tables


def _has_float16_max(value: Array) -> bool:
    """Whether a float16 array holds its largest finite magnitude, judged on the bits, which is much faster."""
    return bool(value.size) and int((value.view(np.uint16) & 0x7FFF).max()) >= 0x7BFF
