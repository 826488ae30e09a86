"""The passes on an execute graph that remove output copies and move constant work to load time."""

from engine.compiler.lowering import host_ops
from engine.ir.editor import Editor
from engine.ir.graph import CONST
from engine.options.compile_options import Options

_PURE_OPS = {host_ops.INFER_SHAPE, host_ops.TILING, host_ops.SIZE, host_ops.TENSOR}


def use_output_buffers(editor: Editor, _: Options) -> None:
    """Let the kernels that produce outputs write directly into the caller's buffers."""
    for port in filter(None, editor.snapshot.output.inputs):
        output_node = editor[port.node]
        source = editor[output_node.get_input(1).node]
        if source.op == host_ops.ALLOC:
            reason = (
                f"{source.name} holds an output, so the kernel writes into the caller's buffer and nothing is copied."
            )
            with editor.rewrite("ZeroCopy", reason) as rewrite:
                rewrite.update(source, op=host_ops.ALLOC_OUTPUT)
                for consumer in editor.get_consumers(source):
                    if consumer.op == host_ops.FREE:
                        rewrite.remove_keeping_constants(consumer, source.id)
        elif source.op != host_ops.ALLOC_OUTPUT:
            reason = (
                f"The output is still copied: it is stored in {source.name}, which no kernel of this graph allocates."
            )
            editor.refuse("ZeroCopy", [output_node.id], reason)


def hoist_constant_nodes(editor: Editor, _: Options) -> None:
    """Move pure host kernels whose inputs are all constant to the Init phase."""
    for node in editor:
        if node.op not in _PURE_OPS or host_ops.get_phase(node) != host_ops.MAIN:
            continue
        if all(
            editor[source].op == CONST or host_ops.get_phase(editor[source]) == host_ops.INIT
            for source in node.get_predecessors()
        ):
            reason = f"{node.name} has the same result on every run, so it runs once, at load."
            with editor.rewrite("CEM", reason) as rewrite:
                rewrite.update(node, attrs={**node.attrs, "phase": host_ops.INIT}, scope=(host_ops.INIT,))
