"""The three judges. They choose each node's engine, then its dtype, then its formats, from the op store."""

from collections.abc import Iterable
from dataclasses import replace

from engine.compiler.passes.precision.modes import get_node_override, select_dtypes
from engine.errors import OptionError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Node
from engine.ir.marks import ACLNN, HOST_TILING
from engine.ir.tensor import ND, DType, TensorDesc, count_elements, format_shape, get_dtype_name, is_float, is_static
from engine.ops.device import CAST, PRECOMPILED
from engine.ops.registry import OPS, get_ge_type, get_op_kind
from engine.ops.shapes import MAX_SHAPE_TENSOR_ELEMENTS
from engine.options.compile_options import Options
from engine.options.flags import KEEP_ORIGIN_DTYPE
from engine.target.chip import AI_CORE, AI_CPU, DSA, GE_LOCAL, HCCL, HOST, RUNTIME
from engine.target.op_store import (
    FormatAssignment,
    KernelDtypes,
    OpStoreEntry,
    get_dtype_selector,
    get_kernel_dtypes,
    get_op_store,
)


def judge_implementations(editor: Editor, options: Options) -> None:
    for node in editor:
        if node.op in (DATA, CONST):
            continue
        input_descs = tuple(editor.get_desc(port) if port else None for port in node.inputs)
        engine, reason = _select_host_engine(editor, node) or _select_device_engine(
            replace(node, input_descs=input_descs), options
        )
        if node.op in OPS and not OPS[node.op].reads_data:
            input_descs = (None,)
        library_reason = _explain_library_call(node, options) if engine == AI_CORE else ""
        with editor.rewrite(
            "AclnnFallback" if library_reason else "OpImplTypeJudge", library_reason or reason
        ) as rewrite:
            rewrite.update(
                node,
                engine=engine,
                input_descs=input_descs,
                marks={**node.marks, ACLNN: True} if library_reason else node.marks,
            )


def _explain_library_call(node: Node, options: Options) -> str:
    """Return the reason why the host must call the single-op library for `node`, or "" if it need not."""
    if (entry := get_op_store(options.chip).find_entry(node)) and entry.is_aclnn_only:
        return (
            f"Only the single-op library has {get_ge_type(node)}. The host must call it, which makes the graph dynamic."
        )
    is_dynamic = not all(is_static(desc.origin_shape) for desc in node.outputs)
    if is_dynamic and options.enable_aclnn and "aclnn" in options.chip.features:
        return f"{node.name} has a dynamic shape and enable_aclnn is set, so the host calls the single-op library."
    return ""


def _select_host_engine(editor: Editor, node: Node) -> tuple[str, str] | None:
    if node.op not in OPS:
        return None
    if HOST_TILING in node.marks:
        return HOST, f"{node.name} computes a tiling, which runs on the host unless tiling_schedule_optimize is 1."
    if not OPS[node.op].reads_data:
        return HOST, f"{node.op} needs only a shape, which the host has from InferShape."
    engines = {editor[port.node].engine for port in node.inputs if port and not editor.get_weight(port)}
    is_small = all(0 <= count_elements(desc.origin_shape) <= MAX_SHAPE_TENSOR_ELEMENTS for desc in node.outputs)
    if engines == {HOST} and is_small:
        return HOST, f"{node.name} is a small computation on shapes, so it stays on the host."
    return None


def _select_device_engine(node: Node, options: Options) -> tuple[str, str]:
    if node.op == NET_OUTPUT:
        return GE_LOCAL, "A graph's outputs are returned in place, in their original dtype and format."
    if node.bodies:
        return RUNTIME, f"{node.op} runs its bodies, and needs no kernel of its own."
    if node.op == PRECOMPILED:
        return RUNTIME, f"{node.name} has its kernels already, so the judges skip it."
    if get_op_kind(node) == "view":
        return GE_LOCAL, f"{node.op} gives the same bytes another shape, so it needs no kernel."
    if node.op not in OPS:
        return AI_CPU, f"stagescope does not know {node.op}. It is planned as an AI CPU kernel, but cannot run."
    if OPS[node.op].source == "user":
        return AI_CPU, f"{node.op} has a kernel from a plugin, which runs on the AI CPU."
    if OPS[node.op].source == "onnx.reference":
        return AI_CPU, f"stagescope has no kernel for {node.op}, so it runs on the AI CPU, through onnx.reference."
    chip = options.chip
    name = get_ge_type(node)
    entry = get_op_store(chip).find_entry(node)
    if OPS[node.op].is_collective:
        return HCCL, f"{name} exchanges data with other devices, so it runs on HCCL."
    if entry is None and OPS[node.op].is_random and "dsa" in chip.features:
        return DSA, f"{chip.name} has the DSA engine for random numbers."
    if entry is None or (entry.is_aclnn_only and (options.gears or options.precompiled)):
        return AI_CPU, f"{chip.name} has no AI Core kernel for {name}, so it runs on the AI CPU."
    supported = entry.get_supported_dtypes(node)
    selector_desc = get_dtype_selector(node)
    if not supported:
        return (
            AI_CPU,
            f"No AI Core kernel for {name} takes {format_shape(selector_desc.origin_shape)}, so it runs on the AI CPU.",
        )
    dtypes = list(dict.fromkeys(types.input_dtype for types in supported))
    missing_dtype = node.outputs[0].dtype if node.op == CAST and node.outputs[0].dtype not in dtypes else None
    if missing_dtype is not None or select_dtypes(node, supported, options) is None:
        names = format_list(list(map(get_dtype_name, dtypes)), 12)
        requested = get_dtype_name(selector_desc.dtype if missing_dtype is None else missing_dtype)
        return (
            AI_CPU,
            f"On {chip.name} the AI Core runs {name} only in {names}, not {requested}, so it runs on the AI CPU.",
        )
    return AI_CORE, f"{chip.name} has an AI Core kernel for {name}."


def judge_dtypes(editor: Editor, options: Options) -> None:
    store = get_op_store(options.chip)
    for node in editor:
        if node.engine == AI_CORE and (entry := store.find_entry(node)):
            choice = select_dtypes(node, entry.get_supported_dtypes(node), options, _get_producer_dtype(editor, node))
            assert choice is not None, "the implementation judge found a kernel"
            types, reason, unavailable_dtype = choice
            if unavailable_dtype:
                editor.refuse(
                    "KeepDtype",
                    [node.id],
                    f"Not kept: {get_ge_type(node)} has no {unavailable_dtype} kernel on {options.chip.name}.",
                )
        elif get_op_kind(node) == "view":
            dtype = editor.get_desc(node.get_input(0)).dtype
            types = KernelDtypes(dtype, dtype)
            reason = f"{node.op} is a view of its input, which is {get_dtype_name(dtype)}."
        else:
            continue
        if types != get_kernel_dtypes(node):
            _set_dtypes(editor, node, types, reason)
        elif (
            node.engine == AI_CORE
            and get_dtype_name(types.input_dtype) == "float32"
            and options.precision_mode != KEEP_ORIGIN_DTYPE
        ):
            editor.decide("OpDtypeJudge", [node.id], reason)


def _get_producer_dtype(editor: Editor, node: Node) -> DType | None:
    """Return the dtype of the first non-constant float input of `node`, ignoring a widening Cast."""
    origin = get_dtype_selector(node).origin_dtype
    for port in node.inputs:
        if not port or editor.get_weight(port):
            continue
        desc = editor.get_desc(port)
        if desc.origin_dtype == origin:
            source_dtype = (
                editor.get_desc(editor[port.node].get_input(0)).dtype if editor[port.node].op == CAST else desc.dtype
            )
            return (
                source_dtype if is_float(source_dtype) and source_dtype.itemsize < desc.dtype.itemsize else desc.dtype
            )
    return None


def _set_dtypes(editor: Editor, node: Node, types: KernelDtypes, reason: str) -> None:
    origin = get_dtype_selector(node).dtype
    op = OPS[node.op]
    input_descs = tuple(
        desc.with_dtype(types.input_dtype) if desc and desc.dtype == origin and not op.is_parameter(slot) else desc
        for slot, desc in enumerate(node.input_descs)
    )
    outputs = tuple(
        desc.with_dtype(types.output_dtype)
        if desc.dtype == origin and node.op != CAST and index not in op.exact_results
        else desc
        for index, desc in enumerate(node.outputs)
    )
    with editor.rewrite("OpDtypeJudge", reason) as rewrite:
        rewrite.update(node, input_descs=input_descs, outputs=outputs)


def judge_formats(editor: Editor, options: Options) -> None:
    store = get_op_store(options.chip)
    for node in editor:
        entry = store.find_entry(node) if node.engine == AI_CORE else None
        if pinned := get_node_override(node, options.pinned_formats):
            _apply_formats(
                editor,
                node,
                _get_pinned_formats(node, entry, pinned, options),
                f"The user pins {node.name} to {pinned}.",
            )
        elif entry and not entry.pattern:
            _select_format_row(editor, node, entry, options)


def _select_format_row(editor: Editor, node: Node, entry: OpStoreEntry, options: Options) -> None:
    """Prefer an op store row with a plain output, unless `node` is a heavy op other than a matrix product."""
    rows = entry.find_rows(node)
    kernel = f"{get_dtype_name(get_dtype_selector(node).dtype)} {get_ge_type(node)}"
    plain_rows = [row for row in rows if row.output == ND and (not entry.is_heavy or "MatMul" in get_ge_type(node))]
    row = (plain_rows or [row for row in rows if row.output != ND] or rows)[0]
    if set(row.inputs) - {ND} or row.output != ND:
        reason = f"On {options.chip.name}, {kernel} reads {' and '.join(row.inputs) or ND}, and writes {row.output}."
        _apply_formats(editor, node, row.assign_formats(node), reason)
    elif get_op_kind(node) == "cube":
        reason = f"{options.chip.name} has a {kernel} kernel for plain tensors, so {node.name} keeps its formats."
        editor.decide("OpFormatJudge", [node.id], reason)


def _get_pinned_formats(node: Node, entry: OpStoreEntry | None, requested: str, options: Options) -> FormatAssignment:
    def get_blocked_formats(descs: Iterable[TensorDesc | None]) -> set[str]:
        return {desc.storage_format for desc in descs if desc and desc.is_blocked}

    if requested == ND and (not entry or entry.pattern):
        return FormatAssignment(node.input_descs, node.outputs)
    if entry:
        for assignment in entry.iter_format_assignments(node, requested, 0):
            if requested in (get_blocked_formats((*assignment.input_descs, *assignment.outputs)) or {ND}):
                return assignment
    raise OptionError(
        f"{node.name} cannot be pinned to {requested}: "
        f"{options.chip.name} has no such {get_ge_type(node)} kernel for it."
    )


def _apply_formats(editor: Editor, node: Node, assignment: FormatAssignment | None, reason: str) -> None:
    assert assignment is not None, "find_rows returns rows that fit"
    if assignment == (node.input_descs, node.outputs):
        editor.decide("OpFormatJudge", [node.id], reason)
        return
    with editor.rewrite("OpFormatJudge", reason) as rewrite:
        rewrite.update(node, input_descs=assignment.input_descs, outputs=assignment.outputs)
