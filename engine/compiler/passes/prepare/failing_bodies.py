"""Deferring the error of a branch or loop body with invalid operands to the run that executes that body."""

from collections.abc import Sequence

import numpy as np

from engine.ir.editor import Editor
from engine.ir.graph import DATA, NET_OUTPUT, Node, sort_nodes
from engine.ir.tensor import BOOL, UNKNOWN_RANK, TensorDesc, is_number
from engine.ir.weight import Weight
from engine.ops.control import BODY
from engine.ops.device import ASSERT

DEFERRED_ERROR = "DeferredShapeError"


def replace_with_assertion(body: Editor, owner: Node, results: Sequence[TensorDesc], error: Exception) -> None:
    """Replace the nodes of `body` with one Assert that reports `error`. `results` describes the body's outputs."""
    name = body.snapshot.name
    output = body[body.snapshot.output.id]
    label = f"loop body of {owner.name}" if name == BODY else f"{name} of {owner.name}"
    old_nodes = sort_nodes({node.id: node for node in body.get_current_nodes()}).values()
    # The extra scalar output forces a launch: a kernel whose outputs are all empty is skipped.
    outputs = (*map(_create_placeholder, results), TensorDesc.from_origin(BOOL, ()))
    with body.rewrite(DEFERRED_ERROR, f"A run fails if it executes the {label}: {error}") as rewrite:
        condition = rewrite.add_constant(
            f"{owner.name}_{name}_is_valid", Weight.from_array(np.array(False)), origin=output
        )
        assertion = rewrite.add(
            ASSERT,
            f"{owner.name}_{name}_assert",
            origin=output,
            inputs=(condition,),
            outputs=outputs,
            attrs={"message": f"The run executed the {label}, which is invalid for these input shapes: {error}"},
        )
        rewrite.update(output, inputs=tuple(map(assertion.get_port, range(len(results)))))
        for node in reversed(old_nodes):
            if node.op not in (DATA, NET_OUTPUT) and node.id in body:
                rewrite.remove(node)


def _create_placeholder(desc: TensorDesc) -> TensorDesc:
    """Return a static description, with 0 for each unknown size, for a tensor that is allocated but never written."""
    shape = () if desc.origin_shape == UNKNOWN_RANK else tuple(max(size, 0) for size in desc.origin_shape)
    return TensorDesc.from_origin(desc.dtype if is_number(desc.dtype) else BOOL, shape)
