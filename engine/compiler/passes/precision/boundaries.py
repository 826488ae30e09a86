"""Applying the declared dtypes and formats of the model's inputs and outputs, and of precompiled nodes."""

import numpy as np

from engine.errors import ModelError, OptionError, format_count, format_list
from engine.ir.editor import Editor
from engine.ir.graph import CASE, Node
from engine.ir.tensor import FLOAT16, FLOATS, HEAVY_FORMATS, NC1HWC0, ND, TensorDesc, format_shape, get_dtype_name
from engine.ops.device import PRECOMPILED
from engine.options.compile_options import Options
from engine.target.storage_formats import can_block, to_blocked_desc

_RULE = "PrepareRunningFormatRefiner"


def _apply_declaration(desc: TensorDesc, dtype: str | None, storage_format: str) -> TensorDesc:
    if dtype:
        desc = desc.with_dtype(np.dtype(dtype))
    if storage_format not in HEAVY_FORMATS:
        return desc
    if not can_block(desc, storage_format):
        raise ModelError(
            f"A {get_dtype_name(desc.dtype)} {format_shape(desc.origin_shape)} cannot be {storage_format}."
        )
    return to_blocked_desc(desc, storage_format)


def get_caller_input_desc(node: Node, name: str, options: Options) -> TensorDesc:
    """Describe input `name` as the caller provides it. The caller of a single op may provide a heavy format."""
    (storage_format,) = node.attrs.get("formats") or [NC1HWC0 if options.float16_inputs.get(name) else ND]
    if name in options.float16_inputs and node.outputs[0].dtype not in FLOATS:
        raise OptionError(f"input_fp16_nodes names {name}, which is {get_dtype_name(node.outputs[0].dtype)}.")
    return _apply_declaration(node.outputs[0], "float16" if name in options.float16_inputs else None, storage_format)


def _get_output_descs(node: Node, options: Options) -> tuple[TensorDesc, ...]:
    count = len(node.inputs)
    blocked_flags = options.blocked_outputs
    if len(blocked_flags) > count:
        raise OptionError(
            f"is_output_adjust_hw_layout has {len(blocked_flags)} values, for {format_count(count, 'output')}."
        )
    is_blocked = [slot < len(blocked_flags) and blocked_flags[slot] for slot in range(count)]
    formats = node.attrs.get("formats") or [NC1HWC0 if flag else ND for flag in is_blocked]
    default_dtype = options.output_types.get(None)
    dtypes = [
        FLOAT16.name if is_blocked[slot] else options.output_types.get(slot, default_dtype) for slot in range(count)
    ]
    return tuple(map(_apply_declaration, filter(None, node.input_descs), dtypes, formats, strict=True))


def apply_interface(editor: Editor, options: Options) -> None:
    """Apply the input and output options. Each gear does its own conversions, because the gears' shapes differ."""
    graph = editor.snapshot
    names = [node.name for node in graph.inputs]
    if unknown_names := [name for name in options.float16_inputs if name not in names]:
        raise OptionError(
            f"input_fp16_nodes names {unknown_names[0]}, but the model's inputs are {format_list(names, 12)}."
        )
    case = next(editor.iter_nodes_by_op(CASE), None)
    gear_editors = [editor.get_body_editor(case, name) for name in case.bodies] if case else []
    for graph_editor in (editor, *gear_editors):
        for name, node in zip(names, graph_editor.snapshot.inputs, strict=False):
            if (desc := get_caller_input_desc(node, name, options)) != node.outputs[0]:
                with graph_editor.rewrite(_RULE, f"The caller provides {name} as {desc}.") as rewrite:
                    rewrite.update(node, outputs=(desc,))
        output = graph_editor.snapshot.output
        output_descs = _get_output_descs(output, options)
        if output_descs != output.input_descs:
            with graph_editor.rewrite(
                _RULE, f"The caller receives the outputs as {format_list(list(map(str, output_descs)), 3)}."
            ) as rewrite:
                rewrite.update(output, input_descs=output_descs)
    if case:
        case_inputs = tuple(editor.get_desc(port) if port else None for port in case.inputs)
        output = editor[graph.output.id]
        case_outputs = tuple(output.get_input_desc(slot) for slot in range(len(output.input_descs)))
        if (case_inputs, case_outputs) != (case.input_descs, case.outputs):
            with editor.rewrite(_RULE, f"{case.name} forwards the caller's tensors unchanged.") as rewrite:
                rewrite.update(case, input_descs=case_inputs, outputs=case_outputs)
    for node in editor.iter_nodes_by_op(PRECOMPILED):
        compiled = node.attrs["compiled"]
        with editor.rewrite(
            _RULE, f"{node.name} keeps the input and output types of its saved compilation."
        ) as rewrite:
            input_descs = tuple(data.outputs[0] for data in compiled.inputs)
            rewrite.update(node, input_descs=input_descs, outputs=compiled.output.input_descs[: len(node.outputs)])
