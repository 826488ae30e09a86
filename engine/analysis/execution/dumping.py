"""Dump a run's tensors to a directory during execution, and the inputs of a task that fails."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from engine.analysis.accuracy.statistics import compute_statistics
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.history.kernel_names import KernelNames
from engine.analysis.verdict import Run, run_with_verdict
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.compiler.schedule.plan import Operand, Task
from engine.emulator.memory.arenas import Memory
from engine.emulator.session import Session
from engine.errors import DeviceError, OptionError, format_count
from engine.io.cann.acl_json import DumpSettings
from engine.io.cann.tensor_dumps import CannDumpDirectory
from engine.io.output_files import write_file
from engine.io.tensors.files import DumpDirectory, DumpEntry
from engine.ir.graph import Graph, Node
from engine.ir.marks import TILING
from engine.ir.tensor import Array, TensorDesc, format_shape, get_dtype_name
from engine.ops.registry import get_ge_type

Values = list[tuple[str, int, TensorDesc, Array]]  # side ("input" or "output"), slot, descriptor, value


class Dumper:
    def __init__(self, compilation: Compilation, settings: DumpSettings, directory: DumpDirectory) -> None:
        self._history = compilation.history
        self._settings = settings
        self._directory = directory
        self.step = 0
        self._names = names = KernelNames(compilation)
        self._source_ports = compilation.history.map_ports_to_source(FINAL_STAGE_INDEX)
        self._streams = compilation.plan.all_streams
        self._selected_kernel_ids = {kernel_id for name in settings.layers for kernel_id in names.resolve_kernels(name)}
        self._selected_member_ids = {member_id for name in settings.layers for member_id in names.resolve_members(name)}
        self._selected_member_ids -= self._selected_kernel_ids
        for begin, end in settings.ranges:
            self._selected_kernel_ids |= names.resolve_range(begin, end)
        self._blacklist = [(name, set(names.find_members(name)), slot) for name, slot in settings.exclusions]
        watchers = {kernel_id for name in settings.watchers for kernel_id in names.resolve_kernels(name)}
        if watchers and compilation.plan.is_dynamic:
            raise OptionError("watcher_nodes needs a static model, whose tensors have fixed addresses.")
        self._watcher_tasks = [
            task for task in compilation.plan.tasks if task.kind == "kernel" and task.node.id in watchers
        ]
        self._inputs: dict[Hashable, Values] = {}
        self._printed: list[str] = []
        self._running_task: tuple[Task, Session] | None = None  # the task that is executing

    @property
    def _is_step_selected(self) -> bool:
        return not self._settings.steps or any(self.step in steps for steps in self._settings.steps)

    def probe(self, task: Task, session: Session, has_ended: bool) -> None:
        settings, memory = self._settings, session.memory
        self._running_task = None if has_ended else (task, session)
        if has_ended and self._is_step_selected:
            self._record_prints(task, session)
        if (
            task.kind != "kernel"
            or not self._is_step_selected
            or (self._selected_kernel_ids and task.node.id not in self._selected_kernel_ids)
        ):
            return
        if not has_ended:
            needs_inputs = settings.mode != "output" or settings.only_overflows
            self._inputs[task.key] = _read_operands("input", task.reads, memory) if needs_inputs else []
            return
        inputs = self._inputs.pop(task.key)
        outputs = _read_operands("output", task.writes, memory)
        previous_row_count = len(self._directory.rows)
        for watcher in self._watcher_tasks:
            if self._names.share_gear(watcher.node.id, task.node.id):
                name = f"{task.node.name}_To_{watcher.node.name}"
                self._write_tensors(watcher.node, _read_operands("output", watcher.writes, memory), name)
        if settings.only_overflows:
            self._write_tensors(task.node, inputs + outputs if session.get_overflow_message(task) else [])
        elif not self._watcher_tasks:
            self._write_tensors(task.node, inputs if settings.mode == "input" else inputs + outputs)
        if written_count := len(self._directory.rows) - previous_row_count:
            session.add_mark(task, "dump", f"{format_count(written_count, 'tensor')} dumped.")

    def _record_prints(self, task: Task, session: Session) -> None:
        name = (self._history.find_source_node(task.node.id) or task.node).name
        self._printed += (f"step {self.step}, {name}: {text}\n" for text in session.pending_prints.get(task.key, ()))

    def dump_member(self, member: Node, output: int, value: Array) -> None:
        """Dump an output of a fused kernel's `member`, if the settings select that member by name."""
        settings = self._settings
        if (
            member.id in self._selected_member_ids
            and self._is_step_selected
            and settings.mode != "input"
            and not settings.only_overflows
        ):
            self._write_tensors(member, [("output", output, member.outputs[output], value)])

    def _write_tensors(self, node: Node, values: Values, name: str = "") -> None:
        aliases = {alias for member in (node, *node.members) for alias in (member.name, get_ge_type(member))}
        node_ids = {member.id for member in (node, *node.members)}
        excluded_slots = {
            slot for alias, member_ids, slot in self._blacklist if alias in aliases or member_ids & node_ids
        }
        tensors = []
        for side, slot, desc, value in values:
            if excluded_slots.isdisjoint(("", f"{side}{slot}")):
                source_port = self._source_ports.get(node.get_port(slot)) if side == "output" else None
                source = source_port and (self._history[0].graph.nodes[source_port.node].name, source_port.output)
                record = build_dump_record(side, slot, get_ge_type(node), desc, value, self.step)
                # A Conv that absorbed a BatchNorm keeps its name, but writes the BatchNorm's output.
                record["source_output"] = f"{source[0]}:{source[1]}" if source else ""
                row = DumpEntry(name or node.name, node, desc, record, "", source, self._streams.get(node.id, 0))
                tensors.append((row, value if self._settings.has_tensors else None))
        self._directory.add(tensors)

    def write_inputs(self, graph: Graph, feeds: Mapping[str, Array]) -> None:
        """Dump the graph inputs, as GE dumps its Data nodes."""
        if not self._is_step_selected or self._selected_kernel_ids:
            return
        for node in graph.inputs:
            if node.name in feeds:
                value = feeds[node.name]
                self._write_tensors(node, [("output", 0, TensorDesc.from_origin(value.dtype, value.shape), value)])

    @contextmanager
    def manage_run(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            if not self._running_task:
                raise
            self._write_exception(*self._running_task, str(error))
            raise DeviceError(f"{error} Its inputs and exception.json are in {self._directory.path}.") from error
        finally:
            self._directory.close()
            if self._printed:
                write_file(self._directory.path / "print.log", "".join(self._printed))

    def _write_exception(self, task: Task, session: Session, message: str) -> None:
        node = task.node
        self._settings = DumpSettings()  # the user's filters do not apply to an exception dump
        self._blacklist = []
        self._record_prints(task, session)
        self._write_tensors(node, _read_operands("input", task.reads, session.memory), f"exception.{node.name}")
        record = {
            "version": 1,
            "error": message,
            "node": node.name,
            "type": get_ge_type(node),
            "stream": task.stream,
            "source_nodes": self._names.get_source_names(node),
            "arguments": [
                {"space": operand.space, "offset": operand.offset, "tensor": str(operand.desc)}
                for operand in (*task.reads, *task.writes)
                if operand
            ],
            "tiling": str(node.marks.get(TILING, "")),
        }
        write_file(self._directory.path / "exception.json", json.dumps(record, indent=2))


def build_dump_record(side: str, slot: int, op_type: str, desc: TensorDesc, value: Array, step: int) -> dict[str, Any]:
    statistics = compute_statistics(value)
    return {
        "side": side,
        "slot": slot,
        "type": op_type,
        "dtype": get_dtype_name(desc.dtype),
        "shape": format_shape(value.shape),
        "storage_format": desc.storage_format,
        "min": statistics.minimum,
        "max": statistics.maximum,
        "mean": statistics.mean,
        "non_finite": statistics.non_finite,
        "step": step,
    }


def _read_operands(side: str, operands: Sequence[Operand | None], memory: Memory) -> Values:
    return [(side, slot, operand.desc, memory.read(operand).copy()) for slot, operand in enumerate(operands) if operand]


def run_with_dump(
    compilation: Compilation,
    feeds: Mapping[str, Array] | None,
    settings: DumpSettings,
    dump_directory: DumpDirectory,
    steps: int = 1,
    **options: Any,
) -> Run:
    """Dump `steps` executions and return the first, run with `options`. Without `feeds`, the seed is the step."""
    dumper = Dumper(compilation, settings, dump_directory)
    report = options.get("report", lambda *_: None)
    caller_callback = options.pop("dump_inside", lambda *_: None)

    def dump_member(member: Node, output: int, value: Array) -> None:
        dumper.dump_member(member, output, value)
        caller_callback(member, output, value)

    with dumper.manage_run():
        run = run_with_verdict(compilation, feeds, probe=dumper.probe, dump_inside=dump_member, **options)
        if isinstance(dump_directory, CannDumpDirectory) and not settings.only_overflows:
            dumper.write_inputs(compilation.graph, run.feeds)
        if steps <= 1:
            return run
        model = compilation.load()
        prepared = compilation.history["prepare"].graph
        for step in range(1, steps):
            dumper.step = step
            report(f"Step {dumper.step}", dumper.step / steps)
            inputs = feeds or generate_inputs(prepared, options.get("shapes"), dumper.step)
            model.execute(inputs, None, options.get("cancel"), dumper.dump_member, dumper.probe)
    return run
