"""Shape inference and constant folding, in one traversal, because a folded value often determines the next shape."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from engine.compiler.passes.prepare import loops
from engine.compiler.passes.prepare.failing_bodies import replace_with_assertion
from engine.compiler.passes.prepare.sequences import SequenceEliminator
from engine.compiler.rewrite.folding import bypass_identity, fold_node, replace_with_constants
from engine.compiler.rewrite.inlining import inline_branch, inline_function
from engine.errors import DeviceError, MissingWeightsError, ModelError, UnsupportedError
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, IF, LOOP, NET_OUTPUT, SCAN, WHILE, Graph, Node, Port
from engine.ir.marks import NO_FOLD
from engine.ir.tensor import (
    UNKNOWN,
    UNKNOWN_RANK,
    UNKNOWN_TENSOR,
    Array,
    TensorDesc,
    count_elements,
    format_shape,
    get_dtype_name,
    is_number,
    is_static,
)
from engine.ir.weight import Weight
from engine.ops.control import BODY, ELSE, THEN, count_carried_values
from engine.ops.device import CAST
from engine.ops.evaluate import OperandError, infer_outputs
from engine.ops.onnx_reference import FUNCTIONS
from engine.ops.partial import PartialValue, infer_partial_shape, infer_partial_value
from engine.ops.registry import OPS, UNSUPPORTED
from engine.ops.shapes import MAX_SHAPE_TENSOR_ELEMENTS
from engine.options.compile_options import Options

_INFER_RULE = "InferShapePass"
_CONST_MIGRATION_RULE = "SubgraphConstMigrationPass"
_SEQUENCE_PRODUCERS = ("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase")
_SEQUENCE_CONSUMERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
# Inference raises these for a node that cannot execute; DeviceError comes from evaluating constants.
_EXECUTION_ERRORS = (OperandError, DeviceError)

_DescsBySlot = Mapping[int, TensorDesc]
_WeightsBySlot = Mapping[int, Weight]
FunctionBodyBuilder = Callable[[Node, Sequence[TensorDesc | None]], Graph]  # for an op that ONNX defines as a function


class _Config(NamedTuple):
    build_function_body: FunctionBodyBuilder
    folds_large_tensors: bool  # tensors that are small enough to determine a shape are always folded


def infer_and_fold(editor: Editor, options: Options, build_function_body: FunctionBodyBuilder) -> None:
    _ShapeInference(editor, _Config(build_function_body, options.oo_constant_folding)).visit_nodes(editor)


class _ShapeInference:
    """The traversal of one graph."""

    def __init__(self, editor: Editor, config: _Config) -> None:
        self._editor = editor
        self._config = config
        self._partial_values: dict[Port, PartialValue] = {}
        self._sequences = SequenceEliminator(editor)

    def visit_nodes(self, nodes: Iterable[Node]) -> None:
        editor = self._editor
        for stale_node in nodes:
            if stale_node.op in (DATA, CONST, NET_OUTPUT) or stale_node.id not in editor:
                continue
            node = editor[stale_node.id]
            descs = [editor.get_desc(port) if port else None for port in node.inputs]
            # An opaque node, and a consumer of its untyped output, keep the shapes that the file declares.
            if UNSUPPORTED in node.attrs or not all(is_number(desc.dtype) for desc in descs if desc):
                continue
            try:
                self.visit_nodes(self._visit_node(node, descs))
            except MissingWeightsError as error:
                raise ModelError(f"{error} {node.name} needs a value from it to infer its shape.") from error

    def _visit_node(self, node: Node, descs: Sequence[TensorDesc | None]) -> list[Node]:
        """Infer or rewrite `node`, and return the replacement nodes that must be visited next."""
        editor = self._editor
        if node.op == SCAN:
            return loops.convert_scan_to_loop(editor, node)
        if node.op == LOOP:
            return _lower_loop(editor, node, self._config)
        if node.op == IF and (condition := editor.get_weight(node.inputs[0])):
            return inline_branch(editor, node, THEN if condition.load().all() else ELSE)
        if node.op in FUNCTIONS:
            infer_outputs(node, descs, lambda _: None)  # reports invalid operands for this node, not for an inlined one
            return inline_function(editor, node, self._config.build_function_body(node, descs))
        if node.op == "SplitToSequence" and (split_nodes := self._sequences.replace_split(node)):
            return split_nodes
        if node.op in _SEQUENCE_CONSUMERS:
            replacements = self._sequences.replace_consumer(node)
            if replacements is not None:
                return replacements
        if node.op in _SEQUENCE_PRODUCERS:
            self._sequences.track_producer(node)
        if node.bodies:
            _infer_bodies(editor, node, self._config)
        elif node.op == "CastLike":
            return [_convert_to_cast(editor, node)]
        else:
            self._infer_node(node, descs)
        return []

    def _infer_node(self, node: Node, descs: Sequence[TensorDesc | None]) -> None:
        editor = self._editor
        weights = [editor.get_weight(port) for port in node.inputs]

        def load_input(slot: int) -> Array | None:
            weight = weights[slot]
            return weight.load() if weight else None

        outputs = infer_outputs(node, descs, load_input)
        if outputs[0].origin_shape == UNKNOWN_RANK and OPS[node.op].by_value:
            input_shapes = [desc.origin_shape if desc else None for desc in descs]
            try:
                shape = infer_partial_shape(node, input_shapes, self._get_input_values(node))
            except ValueError as error:
                raise OperandError(f"{node.op} node {node.name} cannot take its inputs: {error}.") from error
            outputs = tuple(TensorDesc.from_origin(desc.dtype, shape) for desc in outputs)
        inferred = Node(node.id, node.name, node.op, node.inputs, outputs, node.attrs, node.scope)
        may_fold = self._config.folds_large_tensors or all(
            count_elements(desc.origin_shape) <= MAX_SHAPE_TENSOR_ELEMENTS for desc in outputs
        )
        if may_fold and NO_FOLD not in node.marks and fold_node(editor, inferred, weights):
            return
        if bypass_identity(editor, inferred):
            return
        if node.op == "Shape" or any(port in self._partial_values for port in node.inputs):
            value = infer_partial_value(inferred, descs, self._get_input_values(node))
            if value is not None and value.is_constant:
                reason = f"{node.name} uses only the static dimensions of a dynamic shape, so it is a constant."
                replace_with_constants(editor, node, [Weight.from_array(value.elements)], reason)
                return
            if value is not None:
                self._partial_values[node.get_port()] = value
        _set_outputs(editor, node, outputs)

    def _get_input_values(self, node: Node) -> list[PartialValue | None]:
        return [self._get_partial_value(port) if port else None for port in node.inputs]

    def _get_partial_value(self, port: Port) -> PartialValue | None:
        weight = self._editor.get_weight(port)
        if weight and weight.dtype.kind == "i" and count_elements(weight.shape) <= MAX_SHAPE_TENSOR_ELEMENTS:
            return PartialValue.from_constant(weight.load())
        return self._partial_values.get(port)


def _set_outputs(editor: Editor, node: Node, outputs: tuple[TensorDesc, ...]) -> None:
    if outputs != node.outputs:
        types = ", ".join(f"{get_dtype_name(desc.dtype)} {format_shape(desc.origin_shape)}" for desc in outputs)
        with editor.rewrite(_INFER_RULE, f"The result of {node.name} is inferred as {types}.") as rewrite:
            rewrite.update(node, outputs=outputs)


def _convert_to_cast(editor: Editor, node: Node) -> Node:
    dtype = editor.get_desc(node.get_input(1)).dtype
    reason = f"The second input of {node.name} is {get_dtype_name(dtype)}, so it becomes a Cast to that dtype."
    with editor.rewrite(_INFER_RULE, reason) as rewrite:
        return rewrite.update(node, op=CAST, inputs=node.inputs[:1], attrs={**node.attrs, "to": dtype})


def _get_arguments(editor: Editor, node: Node) -> tuple[dict[int, TensorDesc], dict[int, Weight]]:
    """Return the descriptions of the inputs of `node`, and the weights of its constant inputs, by slot."""
    descs = {}
    weights = {}
    for slot, port in enumerate(node.inputs):
        if port:
            descs[slot] = editor.get_desc(port)
            if weight := editor.get_weight(port):
                weights[slot] = weight
    return descs, weights


def _lower_loop(editor: Editor, loop: Node, config: _Config) -> list[Node]:
    """Infer the body of an ONNX Loop, convert the loop to a While, and return the new nodes."""
    descs, weights = _get_arguments(editor, loop)
    descs.update(loops.get_counter_descs(loop))
    carried = {slot: slot - 1 for slot in range(2, 2 + count_carried_values(loop))}
    invariant_weights = {slot: weight for slot, weight in weights.items() if slot >= 2 + len(carried)}
    body, error = _infer_fixed_point(loop, descs, invariant_weights, carried, config)
    if error:
        if loops.is_body_always_executed(editor, loop):
            raise error
        results = [*(descs[slot] for slot in (1, *carried)), *_get_row_descs(loop, body)]
        replace_with_assertion(body, loop, results, error)
    return loops.convert_loop_to_while(editor, loop, body.commit()[0])


def _infer_body(body: Editor, descs: _DescsBySlot, weights: _WeightsBySlot, config: _Config) -> list[TensorDesc]:
    """Infer `body` and return its output descriptions. `weights` move into it, where passes can fold them."""
    for data in body.snapshot.inputs:
        if weight := weights.get(data.attrs["index"]):
            reason = f"{data.name} is a constant, so it moves into the subgraph."
            with body.rewrite(_CONST_MIGRATION_RULE, reason) as rewrite:
                port = rewrite.add_constant(data.name, weight, origin=data)
                rewrite.replace([data], {data.get_port(): port}, replacement_id=port.node)
        elif desc := descs.get(data.attrs["index"]):
            _set_outputs(body, data, (desc,))
    _ShapeInference(body, config).visit_nodes(body)
    return [body.get_desc(port) for port in body[body.snapshot.output.id].inputs if port]


def _infer_fixed_point(
    loop: Node, descs: dict[int, TensorDesc], weights: _WeightsBySlot, carried: Mapping[int, int], config: _Config
) -> tuple[Editor, Exception | None]:
    """Widen the loop-carried `descs` in place to a fixed point. `carried` maps an input slot to a body output.

    Return a scratch copy of the inferred body, and the error that its inference raised, if any.
    """
    while True:
        scratch = Editor(loop.subgraphs[BODY], body_key=(loop.id, BODY))
        try:
            results = _infer_body(scratch, descs, weights, config)
        except _EXECUTION_ERRORS as error:
            return scratch, error
        widened = {slot: _join_descs(loop, [descs[slot], results[output]]) for slot, output in carried.items()}
        if widened.items() <= descs.items():
            return scratch, None
        descs.update(widened)


def _get_row_descs(loop: Node, body: Editor) -> list[TensorDesc]:
    """Describe the scan outputs of a partly inferred `body`. The dtype that `loop` declares replaces an unknown one."""
    count = count_carried_values(loop)
    rows = (body.get_desc(port) for port in body[body.snapshot.output.id].inputs[1 + count :] if port)
    return [
        row if is_number(row.dtype) else TensorDesc.from_origin(stack.dtype, row.origin_shape)
        for row, stack in zip(rows, loop.outputs[count:], strict=False)
    ]


def _join_descs(node: Node, descs: Sequence[TensorDesc]) -> TensorDesc:
    """Return the most specific description that is compatible with all `descs`."""
    if not all(is_number(desc.dtype) for desc in descs):
        return UNKNOWN_TENSOR  # the output of an opaque node
    if len({desc.dtype for desc in descs}) > 1:
        raise ModelError(f"{node.op} node {node.name} gives one result as {' and as '.join(map(str, descs))}.")
    shapes = [desc.origin_shape for desc in descs]
    if UNKNOWN_RANK in shapes or len(set(map(len, shapes))) > 1:
        return TensorDesc.from_origin(descs[0].dtype, UNKNOWN_RANK)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*shapes, strict=True))
    return TensorDesc.from_origin(descs[0].dtype, shape)


def _infer_bodies(editor: Editor, node: Node, config: _Config) -> None:
    descs, weights = _get_arguments(editor, node)
    # The carried values of a While, and the selector of an If or Case, stay inputs even if they are constant.
    first_movable_slot = node.attrs["carried"] if node.op == WHILE else 1
    weights = {slot: weight for slot, weight in weights.items() if slot >= first_movable_slot}
    if node.op == WHILE:
        outputs = _infer_while(editor, node, descs, weights, config)
    elif node.op == IF:
        outputs = _infer_branches(editor, node, descs, weights, config)
    else:
        # Each gear has its own input shapes.
        results = [_infer_body(editor.get_body_editor(node, name), {}, weights, config) for name in node.bodies]
        outputs = [max(column, key=lambda desc: desc.storage_bytes) for column in zip(*results, strict=True)]
        _require_static_gears(editor, node)
    if weights:
        inputs = tuple(None if slot in weights else port for slot, port in enumerate(node.inputs))
        reason = f"The constant inputs of {node.name} have moved into its subgraphs."
        with editor.rewrite(_CONST_MIGRATION_RULE, reason) as rewrite:
            node = rewrite.update(node, inputs=inputs)
    _set_outputs(editor, node, tuple(outputs))


def _infer_while(
    editor: Editor, node: Node, descs: dict[int, TensorDesc], weights: _WeightsBySlot, config: _Config
) -> list[TensorDesc]:
    slots = range(node.attrs["carried"])
    _infer_fixed_point(node, descs, weights, {slot: slot for slot in slots}, config)
    outputs = [descs[slot] for slot in slots]
    _infer_body(editor.get_body_editor(node, loops.COND), descs, weights, config)
    try:
        _infer_body(editor.get_body_editor(node, BODY), descs, weights, config)
    except _EXECUTION_ERRORS as error:
        replace_with_assertion(editor.get_body_editor(node, BODY), node, outputs, error)
    return outputs


def _infer_branches(
    editor: Editor, node: Node, descs: _DescsBySlot, weights: _WeightsBySlot, config: _Config
) -> list[TensorDesc]:
    """Return the outputs of an If. If one branch cannot execute, the other branch alone determines them."""
    results = []
    errors = {}
    for name in node.bodies:
        try:
            results.append(_infer_body(editor.get_body_editor(node, name), descs, weights, config))
        except _EXECUTION_ERRORS as error:
            errors[name] = error
    if not results:
        raise errors[THEN]
    for name, branch_error in errors.items():
        replace_with_assertion(editor.get_body_editor(node, name), node, results[0], branch_error)
    return [_join_descs(node, column) for column in zip(*results, strict=False)][: len(node.outputs)]


def _require_static_gears(editor: Editor, case: Node) -> None:
    bodies = (body for name in case.bodies for body in editor.get_body_editor(case, name).iter_editors())
    for body in bodies:
        for node in body.get_current_nodes():
            if not all(is_static(desc.origin_shape) for desc in node.outputs):
                raise UnsupportedError(
                    f"Every shape must be static within a gear, but the shape of {node.name} depends on the data. "
                    "Give ranges in input_shape instead."
                )
