"""CopyFlowLaunchFuse: small host tensors are passed in a launch's arguments, which saves an allocation and a copy."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from engine.compiler.lowering import host_ops
from engine.errors import format_list
from engine.ir.editor import Editor, Rewrite
from engine.ir.graph import CONST, Node, NodeId, Port
from engine.ir.tensor import INT64
from engine.ir.weight import Weight
from engine.options.compile_options import Options

_RULE = "CopyFlowLaunchFuse"


def fuse_copies_into_launches(editor: Editor, options: Options) -> None:
    if not options.enable_copy_flow_launch_fuse:
        return
    for launch in editor:
        if launch.op not in host_ops.AI_CORE_LAUNCHES:
            continue
        sources = (editor[source] for source in dict.fromkeys(port.node for port in launch.inputs if port))
        copies = [
            copy
            for copy in sources
            if copy.op in (host_ops.TO_DEVICE, host_ops.COPY_H2D) and _is_fusible(editor, copy, launch)
        ]
        if copies:
            names = format_list([copy.name for copy in copies], 3)
            reason = (
                f"Only launches read {names}, so up to {host_ops.EMBEDDED_BYTES} bytes "
                "can be embedded in the arguments of this launch."
            )
            with editor.rewrite(_RULE, reason) as rewrite:
                _fuse_copies(editor, rewrite, launch, copies)


def _is_fusible(editor: Editor, copy: Node, launch: Node) -> bool:
    """Return whether only launches read `copy`, or record a refusal. Sizes are checked at run time."""
    for consumer in editor.get_consumers(copy):
        if consumer.op not in host_ops.AI_CORE_LAUNCHES and consumer.op != host_ops.FREE:
            editor.refuse(
                _RULE, [copy.id, launch.id], f"Not fused: {consumer.name} also needs {copy.name} in device memory."
            )
            return False
    return True


def _fuse_copies(editor: Editor, rewrite: Rewrite, launch: Node, copies: list[Node]) -> None:
    for copy in copies:
        # If the fused node inherited these control edges, they could form a cycle.
        for consumer in editor.get_consumers(copy):
            if consumer.op in host_ops.AI_CORE_LAUNCHES and copy.id in consumer.control_inputs:
                rewrite.update(
                    consumer, control_inputs=tuple(source for source in consumer.control_inputs if source != copy.id)
                )
    ports = [copy.get_port(output) for copy in copies for output in range(len(copy.outputs))]
    slots = [[slot for slot, port in enumerate(launch.inputs) if port == copied] for copied in ports]
    assert all(slot >= host_ops.LAUNCH_IO for slot_group in slots for slot in slot_group), (
        f"a copy feeds {launch.name} before its addresses"
    )
    fused = _add_copy_flow_node(
        editor, rewrite, launch, copies, [[slot - host_ops.LAUNCH_IO for slot in slot_group] for slot_group in slots]
    )
    for output, (port, slot_group) in enumerate(zip(ports, slots, strict=True)):
        for slot in slot_group:
            rewrite.rewire((launch.id, slot), port, fused.get_port(output))
        for guarder in [
            editor[consumer] for consumer, _ in editor.get_uses(port) if editor[consumer].op == host_ops.FREE
        ]:
            control_inputs = (
                source
                for source in guarder.control_inputs
                if source == launch.id or editor[source].op not in host_ops.AI_CORE_LAUNCHES
            )
            clone = rewrite.add(
                guarder.op,
                f"{guarder.op}_{fused.name}{output}",
                origin=guarder,
                scope=launch.scope,
                inputs=(fused.get_port(output),),
                control_inputs=tuple(control_inputs),
                attrs=guarder.attrs,
            )
            _add_control_edges(editor, rewrite, [clone.id], editor.get_control_successors(guarder))
    for copy in copies:
        _add_control_edges(editor, rewrite, [fused.id], editor.get_control_successors(copy))
        if all(consumer.op == host_ops.FREE for consumer in editor.get_consumers(copy)):
            for node in (*editor.get_consumers(copy), copy):
                _remove_and_reconnect(editor, rewrite, editor[node.id], fused.id)


def _add_copy_flow_node(
    editor: Editor, rewrite: Rewrite, launch: Node, copies: list[Node], indices: list[list[int]]
) -> Node:
    name = f"{host_ops.COPY_FLOW}_To_{launch.name}"
    arguments = launch.get_input(host_ops.LAUNCH_ARGUMENTS)

    def add_constant(label: str, values: object, **attrs: Any) -> Port:
        weight = Weight.from_array(np.array(values, INT64))
        return rewrite.add_constant(f"Const_{name}_{label}", weight, origin=launch, **attrs)

    count = add_constant("Num", len(indices))
    index = add_constant(
        "Index", [slot for slot_group in indices for slot in slot_group], lists=tuple(map(tuple, indices))
    )
    tensors = (port for copy in copies for port in copy.inputs[host_ops.COPY_TENSORS :])
    # TilingAppendDfxInfo must append to the tiling data before the tensors are appended after it.
    tiling = editor[arguments.node]
    appenders = [
        node.id
        for node in (*editor.get_consumers(tiling), *editor.get_control_successors(tiling))
        if node.op == host_ops.TILING_DFX
    ]
    return rewrite.add(
        host_ops.COPY_FLOW,
        name,
        origin=launch,
        inputs=(count, index, arguments, *copies[0].inputs[: host_ops.COPY_TENSORS], *tensors),
        outputs=tuple(desc for copy in copies for desc in copy.outputs),
        control_inputs=tuple(
            dict.fromkeys([*(source for copy in copies for source in copy.control_inputs), *appenders])
        ),
        attrs={"phase": host_ops.MAIN, "compute_node_index": launch.attrs["compute_node_index"]},
    )


def _add_control_edges(editor: Editor, rewrite: Rewrite, sources: list[NodeId], successors: Iterable[Node]) -> None:
    """Add control edges from `sources` to `successors`, where not yet connected."""
    for stale_node in successors:
        successor = editor[stale_node.id]
        if new_sources := [source for source in sources if source not in (successor.id, *successor.get_predecessors())]:
            rewrite.update(successor, control_inputs=(*successor.control_inputs, *new_sources))


def _remove_and_reconnect(editor: Editor, rewrite: Rewrite, node: Node, replacement_id: NodeId) -> None:
    """Remove `node`, and connect its non-constant predecessors to its control successors."""
    successors = editor.get_control_successors(node)
    _add_control_edges(
        editor,
        rewrite,
        [source for source in dict.fromkeys(node.get_predecessors()) if editor[source].op != CONST],
        successors,
    )
    for stale_node in successors:
        successor = editor[stale_node.id]
        rewrite.update(
            successor, control_inputs=tuple(source for source in successor.control_inputs if source != node.id)
        )
    rewrite.remove_keeping_constants(node, replacement_id)
