"""Resolving the shape, or the shape range, of each model input."""

from collections.abc import Mapping, Sequence
from itertools import repeat, zip_longest

from engine.errors import OptionError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN, UNKNOWN_RANK, Shape, format_shape, is_static
from engine.ops.registry import UNSUPPORTED
from engine.ops.shapes import are_sizes_compatible
from engine.options.compile_options import Options
from engine.options.shapes import convert_ranges_to_shape
from engine.target.storage_formats import resize_desc

ASSUMED_SHAPE_RULE = "AssumedInputShape"
_INPUT_SHAPE_RULE = "InputShape"
_GENERALIZATION_RULE = "ShapeGeneralization"
_DEFAULT_BATCH_SIZE = 1
_DEFAULT_CHANNEL_COUNT = 3
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_SEQUENCE_LENGTH = 128


def bind_input_shapes(editor: Editor, options: Options) -> None:
    """Set each input's shape from `input_shape`, else from the sample inputs, else from the model or a default."""
    inputs = {node.name: node for node in editor.snapshot.inputs}
    _validate_input_shape_option(inputs, options)
    explicit_shapes = {**_select_sample_shapes(inputs, options), **options.input_shape}
    ranges_by_dim = _index_by_dim_name(inputs, options.input_ranges)
    resolved = resolve_shapes(inputs, explicit_shapes)
    _resize_unsupported_nodes(editor, inputs, {name: shape for name, (shape, _) in resolved.items()})
    for name, (shape, assumptions) in resolved.items():
        node = inputs[name]
        attrs = dict(node.attrs)
        if not is_static(shape):
            attrs["shape_range"] = options.input_ranges.get(name) or _derive_shape_range(node, shape, ranges_by_dim)
        elif shape == node.outputs[0].origin_shape:
            continue
        if assumptions:
            reason = (
                f"Assumed {format_list(assumptions)}, so {name} is {format_shape(shape)}. Set input_shape to change it."
            )
        elif name in options.input_shape:
            reason = f"{name} is {format_shape(shape)}, following input_shape."
        elif name in explicit_shapes:
            reason = f"{name} is {format_shape(shape)}, following the input file."
        else:
            reason = f"{name} is {format_shape(shape)}, following the other inputs."
        with editor.rewrite(ASSUMED_SHAPE_RULE if assumptions else _INPUT_SHAPE_RULE, reason) as rewrite:
            rewrite.update(node, attrs=attrs, outputs=(resize_desc(node.outputs[0], shape),))


def _validate_input_shape_option(inputs: Mapping[str, Node], options: Options) -> None:
    for name, shape in options.input_shape.items():
        if name not in inputs:
            raise OptionError(f"input_shape names {name}, but the model's inputs are {format_list(list(inputs), 12)}.")
        declared = inputs[name].outputs[0].origin_shape
        if declared != UNKNOWN_RANK and len(declared) != len(shape):
            raise OptionError(f"input_shape gives {name} {format_shape(shape)}, but it has {len(declared)} dimensions.")


def _select_sample_shapes(inputs: Mapping[str, Node], options: Options) -> dict[str, Shape]:
    """Return the sample shapes that fit their inputs and fix no dimension that `input_shape` declares as dynamic."""
    dynamic_dims = {dim for name in options.input_ranges for dim in _get_dim_names(inputs[name])} - {""}
    shapes = {}
    for name, shape in options.sample_shapes.items():
        node = inputs.get(name)
        if node and _accepts_shape(node, shape) and dynamic_dims.isdisjoint(_get_dim_names(node)):
            shapes[name] = shape
    return shapes


def _derive_shape_range(
    node: Node, shape: Shape, ranges_by_dim: Mapping[str, tuple[int, int]]
) -> tuple[tuple[int, int], ...]:
    """Return the range of each axis of `node`, taking dynamic ones from other inputs with the same dimension name."""
    axes = zip(_get_dim_names(node), shape, strict=False)
    return tuple(ranges_by_dim[dim] if size == UNKNOWN else (size, size) for dim, size in axes)


def generalize_shapes(editor: Editor, options: Options) -> None:
    """In shape_generalized mode, keep the model's symbolic dimensions dynamic where the chip and options allow it."""
    if options.shape_generalized_build_mode != "shape_generalized":
        return
    for data in editor.snapshot.inputs:
        node = editor[data.id]
        shape = node.outputs[0].origin_shape
        dim_names = node.attrs.get("dims", ())
        if cause := _explain_static_shape(dim_names, options):
            editor.refuse(_GENERALIZATION_RULE, [node.id], f"{node.name} stays {format_shape(shape)}: {cause}.")
            continue
        axes = zip(dim_names, shape, strict=True)
        ranges = tuple((0, UNKNOWN) if dim or size < 0 else (size, size) for dim, size in axes)
        dynamic_shape = convert_ranges_to_shape(ranges)
        reason = f"{node.name} has symbolic dimensions, so it is compiled once for {format_shape(dynamic_shape)}."
        with editor.rewrite(_GENERALIZATION_RULE, reason) as rewrite:
            outputs = (resize_desc(node.outputs[0], dynamic_shape),)
            rewrite.update(node, attrs={**node.attrs, "shape_range": ranges}, outputs=outputs)


def _explain_static_shape(dim_names: Sequence[str], options: Options) -> str | None:
    if options.gears:
        return "gears are static"
    if "shape_ranges" not in options.chip.features:
        return f"{options.chip.name} has only static kernels"
    if not any(dim_names):
        return "it has no symbolic dimension"
    return None


def _resize_unsupported_nodes(editor: Editor, inputs: Mapping[str, Node], shapes: Mapping[str, Shape]) -> None:
    """Update the declared output shapes of unsupported nodes, which are valid only for the declared input shapes."""
    sizes_by_dim = _index_by_dim_name(inputs, shapes)
    is_stale = not all(_keeps_declared_sizes(inputs[name], shapes[name]) for name in inputs)

    def resolve_size(size: int, dim: str) -> int:
        if dim in sizes_by_dim:
            return sizes_by_dim[dim]
        return UNKNOWN if is_stale and size >= 0 else size

    for graph_editor in editor.iter_editors():
        for node in graph_editor:
            if UNSUPPORTED not in node.attrs:
                continue
            outputs = []
            for desc, dim_names in zip(node.outputs, node.attrs.get("output_dims") or repeat(()), strict=False):
                shape = tuple(resolve_size(size, dim) for size, dim in zip_longest(desc.origin_shape, dim_names))
                outputs.append(resize_desc(desc, shape))
            if tuple(outputs) != node.outputs:
                reason = f"The declared output shapes of {node.name} are updated for the model's input shapes."
                with graph_editor.rewrite(_INPUT_SHAPE_RULE, reason) as rewrite:
                    rewrite.update(node, outputs=tuple(outputs))


def _keeps_declared_sizes(node: Node, shape: Shape) -> bool:
    sizes = zip(node.outputs[0].origin_shape, shape, strict=False)
    return all(declared < 0 or declared == actual for declared, actual in sizes)


def resolve_shapes(inputs: Mapping[str, Node], shapes: Mapping[str, Shape]) -> dict[str, tuple[Shape, list[str]]]:
    """Return each input's shape, and a description of each size that was assumed.

    A symbolic dimension that `shapes` fixes for one input has that size in all inputs.
    """
    sizes_by_dim = _index_by_dim_name(inputs, shapes)
    return {
        name: (shapes[name], []) if name in shapes else _complete_shape(node, sizes_by_dim)
        for name, node in inputs.items()
    }


def _index_by_dim_name[T](inputs: Mapping[str, Node], values: Mapping[str, Sequence[T]]) -> dict[str, T]:
    """Convert per-axis `values`, by input name, to values by symbolic dimension name."""
    return {
        dim: value
        for name in values
        for dim, value in zip(_get_dim_names(inputs[name]), values[name], strict=False)
        if dim
    }


def _get_dim_names(node: Node) -> tuple[str, ...]:
    return tuple(node.attrs.get("dims", ("",) * len(node.outputs[0].origin_shape)))


def _accepts_shape(node: Node, shape: Shape) -> bool:
    declared = node.outputs[0].origin_shape
    if declared == UNKNOWN_RANK:
        return True
    return len(declared) == len(shape) and all(map(are_sizes_compatible, declared, shape, strict=True))


def _complete_shape(node: Node, sizes_by_dim: Mapping[str, int]) -> tuple[Shape, list[str]]:
    declared = node.outputs[0].origin_shape
    if declared == UNKNOWN_RANK:
        raise OptionError(f'The model does not give the rank of {node.name}. Set input_shape, as in "{node.name}:1,3".')
    sizes = list(declared)
    assumptions = []
    for axis, dim in enumerate(_get_dim_names(node)):
        if sizes[axis] != UNKNOWN:
            continue
        if dim in sizes_by_dim:
            sizes[axis] = sizes_by_dim[dim]
        else:
            sizes[axis] = _clamp_to_range(node, axis, _guess_size(dim.lower(), axis, len(sizes)))
            label = dim or f"dimension {axis}"
            assumptions.append(f"{label} = {sizes[axis]}")
    return tuple(sizes), assumptions


def _clamp_to_range(node: Node, axis: int, size: int) -> int:
    low, high = node.attrs["shape_range"][axis] if "shape_range" in node.attrs else (0, UNKNOWN)
    if high != UNKNOWN:
        size = min(size, high)
    return int(max(low, size))


def _guess_size(dim: str, axis: int, rank: int) -> int:
    if "seq" in dim or "len" in dim or "count" in dim:
        return _DEFAULT_SEQUENCE_LENGTH
    if "batch" in dim or axis == 0:
        return _DEFAULT_BATCH_SIZE
    if rank == 4:
        is_channel_axis = "chan" in dim or (axis == 1 and dim not in ("h", "height"))
        return _DEFAULT_CHANNEL_COUNT if is_channel_axis else _DEFAULT_IMAGE_SIZE
    return _DEFAULT_SEQUENCE_LENGTH
