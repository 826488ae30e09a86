"""Reading input files before a compilation, so that the model is compiled for their shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.compiler.passes.precision.boundaries import get_caller_input_desc
from engine.compiler.passes.prepare.optional_inputs import get_constant_inputs
from engine.emulator.input_validation import convert_to_origin_layout
from engine.io.tensors.aipp_inputs import list_aipp_inputs
from engine.io.tensors.input_files import ImageScale, read_inputs
from engine.ir.graph import Graph, Node
from engine.ir.tensor import Array, Shape, TensorDesc, is_static
from engine.options.compile_options import Options
from engine.target.storage_formats import resize_desc


@dataclass(frozen=True)
class ResolvedInputs:
    feeds: dict[str, Array]
    sample_shapes: dict[str, Shape]  # the value for `Options.sample_shapes`
    notes: list[str]  # the assumptions made in reading the files


def resolve_inputs(graph: Graph, options: Options, files: Sequence[str], image_scale: ImageScale) -> ResolvedInputs:
    """Read `files` as the inputs of the imported `graph`."""
    input_nodes = [*graph.inputs, *get_constant_inputs(graph).values()]
    optional_names = {node.name for node in input_nodes if "default" in node.attrs}
    descs = {node.name: _get_input_desc(node, options) for node in input_nodes}
    declared_shapes = {name: desc.origin_shape for name, desc in descs.items()}
    aipp_by_name = {aipp.name: aipp for aipp in list_aipp_inputs(graph, options, declared_shapes)}
    for aipp in aipp_by_name.values():
        descs.update(aipp.get_expected_descs())

    arrays, notes = read_inputs(files, descs, image_scale, list(aipp_by_name.values()), optional_names)
    feeds = {name: convert_to_origin_layout(array, descs[name]) for name, array in arrays.items()}

    sample_shapes = {name: feeds[name].shape for name in declared_shapes if name in feeds and name not in aipp_by_name}
    for name, aipp in aipp_by_name.items():
        # The feed holds image bytes, so only its batch size applies to the model's input.
        if is_static(aipp.shape[1:]) and feeds[name].ndim and not aipp.parameters_input:
            sample_shapes[name] = (len(feeds[name]), *aipp.shape[1:])
    return ResolvedInputs(feeds, sample_shapes, notes)


def _get_input_desc(node: Node, options: Options) -> TensorDesc:
    if node.name in options.input_shape:
        node = replace(node, outputs=(resize_desc(node.outputs[0], options.input_shape[node.name]),))
    return get_caller_input_desc(node, node.name, options)
