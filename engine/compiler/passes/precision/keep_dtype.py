"""Marking the nodes that the keep_dtype file names."""

from engine.ir.editor import Editor
from engine.ir.marks import KEEP_DTYPE
from engine.options.compile_options import Options


def mark_keep_dtype_nodes(editor: Editor, options: Options) -> None:
    """Mark the nodes in `options.keep_dtype`. This runs before fusion, so that a fused node inherits the mark."""
    if not options.keep_dtype:
        return
    for node in editor:
        if node.name in options.keep_dtype:
            with editor.rewrite("KeepDtype", f"The keep_dtype file names {node.name}.") as rewrite:
                rewrite.set_mark(node, KEEP_DTYPE, "keep_dtype")
