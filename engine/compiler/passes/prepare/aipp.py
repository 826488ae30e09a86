"""Inserting an AIPP node after an input, which then takes the raw bytes of an image."""

from typing import Any

from engine.errors import OptionError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import CASE, DATA, Graph, Node
from engine.ir.tensor import UINT8, UNKNOWN_TENSOR, Shape, TensorDesc, format_shape, get_dtype_name, is_float, is_static
from engine.ops.aipp import AIPP, HEADER, RECORD, get_source_image_shape, resolve_settings
from engine.options.aipp_config import get_aipp_attributes
from engine.options.compile_options import Options

AIPP_PARAMETERS_INPUT = "ascend_dynamic_aipp_data"
_RULE = "InsertAippPass"
_MAX_SOURCE_BYTES = 1 << 30


def get_aipp_blocks_by_input(graph: Graph, options: Options) -> dict[str, dict[str, Any]]:
    """Return the aipp_op blocks of `options` by the name of the input of `graph` that each configures."""
    input_names = [node.name for node in graph.inputs]
    blocks: dict[str, dict[str, Any]] = {}
    for block in options.aipp:
        name = block.get("related_input_name")
        if not name:
            index = block.get("related_input_rank", 0)
            name = input_names[index] if 0 <= index < len(input_names) else f"number {index}"
        prefix = f"insert_op_conf is for the input {name}, which"
        if name in options.float16_inputs:
            raise OptionError(f"{prefix} is in input_fp16_nodes.")
        if name in blocks:
            raise OptionError(f"{prefix} has another aipp_op.")
        if name not in input_names:
            raise OptionError(f"{prefix} is not among {format_list(input_names, 12)}.")
        blocks[name] = block
    return blocks


def compute_source_shape(name: str, block: dict[str, Any], shape: Shape) -> Shape:
    """Return the shape of the image bytes that replace the input `name` of shape `shape`."""
    if len(shape) != 4 or not is_static(shape[1:]) or shape[1] > 4:
        raise OptionError(
            f"AIPP needs an NCHW input with up to 4 channels and a fixed size, and {name} is {format_shape(shape)}."
        )
    if block["aipp_mode"] == "dynamic":
        if not (0 < shape[0] < 128 and 0 < block["max_src_image_size"] <= _MAX_SOURCE_BYTES):
            raise OptionError(
                f"Dynamic AIPP needs a fixed batch of up to 127 for {name}, and a max_src_image_size of up to 1 GiB."
            )
        return (1, block["max_src_image_size"])
    try:
        return (shape[0], *get_source_image_shape(resolve_settings(get_aipp_attributes(block), shape)))
    except ValueError as error:
        raise OptionError(f"AIPP does not fit {name}: {error}.") from error


def get_parameters_input_name(index: int) -> str:
    """Return the name of the input that holds the settings of dynamic AIPP number `index`, counted from 0."""
    return f"{AIPP_PARAMETERS_INPUT}_{index}" if index else AIPP_PARAMETERS_INPUT


def get_parameters_shape(batch_size: int) -> Shape:
    return (HEADER.itemsize + RECORD.itemsize * batch_size,)


def insert_aipp(editor: Editor, options: Options) -> None:
    """Insert the configured AIPP nodes. With gears, each gear gets its own, because their shapes differ."""
    if not options.aipp:
        return
    inputs = editor.snapshot.inputs
    input_names = [node.name for node in inputs]
    case = next(editor.iter_nodes_by_op(CASE), None)
    next_input_index = len(inputs)
    for name, block in get_aipp_blocks_by_input(editor.snapshot, options).items():
        index = input_names.index(name)
        is_dynamic = block["aipp_mode"] == "dynamic"
        if is_dynamic and case:
            raise OptionError("Dynamic AIPP cannot be combined with gears. Use static AIPP.")
        if case:
            for body_name in case.bodies:
                body = editor.get_body_editor(case, body_name)
                _insert_aipp_node(body, body.snapshot.inputs[index], name, block, 0)
            _convert_input_to_bytes(editor, inputs[index], name, block)
        else:
            _insert_aipp_node(editor, inputs[index], name, block, next_input_index)
            if is_dynamic:
                next_input_index += 1


def _convert_input_to_bytes(editor: Editor, data: Node, name: str, block: dict[str, Any]) -> None:
    desc = data.outputs[0]
    if not is_float(desc.dtype):
        raise OptionError(f"AIPP gives floats, and {name} is {get_dtype_name(desc.dtype)}.")
    shape = compute_source_shape(name, block, desc.origin_shape)
    attrs = {key: value for key, value in data.attrs.items() if key != "dims"}
    if "shape_range" in attrs:
        attrs["shape_range"] = (attrs["shape_range"][0], *((size, size) for size in shape[1:]))
    with editor.rewrite(_RULE, f"Input {name} becomes a raw image of {format_shape(shape)} bytes.") as rewrite:
        rewrite.update(data, attrs=attrs, outputs=(TensorDesc.from_origin(UINT8, shape),))


def _insert_aipp_node(editor: Editor, data: Node, name: str, block: dict[str, Any], parameters_index: int) -> None:
    """Insert AIPP after `data`. For dynamic AIPP, also add the settings as graph input `parameters_index`."""
    desc = data.outputs[0]
    uses = editor.get_uses(data.get_port())
    _convert_input_to_bytes(editor, data, name, block)
    mode = block["aipp_mode"]
    reason = f"{mode.capitalize()} AIPP converts {name} to {format_shape(desc.origin_shape)} on the device."
    with editor.rewrite(_RULE, reason) as rewrite:
        inputs = [data.get_port()]
        if mode == "dynamic":
            existing_count = sum(
                node.op == DATA and node.name.startswith(AIPP_PARAMETERS_INPUT) for node in editor.get_current_nodes()
            )
            parameters = rewrite.add(
                DATA,
                get_parameters_input_name(existing_count),
                origin=data,
                outputs=(TensorDesc.from_origin(UINT8, get_parameters_shape(desc.origin_shape[0])),),
                attrs={"index": parameters_index},
            )
            inputs.append(parameters.get_port())
        aipp = rewrite.add(
            AIPP,
            f"{data.name}_huawei_aipp",
            origin=data,
            inputs=tuple(inputs),
            outputs=(UNKNOWN_TENSOR,),
            attrs={"shape": desc.origin_shape, "dtype": desc.dtype, **get_aipp_attributes(block)},
        )
        for use in uses:
            rewrite.rewire(use, data.get_port(), aipp.get_port())
