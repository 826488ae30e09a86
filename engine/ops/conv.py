"""Convolutions, computed as matrix products."""

import itertools
import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN, Array, Shape, count_elements
from engine.ops.registry import GeTypeChoice, MatrixWork, get_attr, op
from engine.ops.shapes import are_sizes_compatible
from engine.ops.windows import WINDOW_ATTRIBUTES, Overlap, Window, split_padding


def infer_conv_shape(x: Shape, w: Shape, bias: Shape | None = None, *, group: int = 1, **geometry: Any) -> Shape:
    if len(x) != len(w) or len(x) < 3:
        raise ValueError("the image and the filter need the same rank, 3 or more")
    if UNKNOWN not in (w[0], w[1], x[1]) and (x[1] != w[1] * group or w[0] % group):
        raise ValueError(f"the filter takes {w[1] * group} channels in {group} groups, but the image has {x[1]}")
    if bias is not None and not (len(bias) == 1 and are_sizes_compatible(bias[0], w[0])):
        raise ValueError(f"the bias needs {w[0]} values, but has the shape {list(bias)}")
    return (x[0], w[0], *Window.from_attributes(x[2:], w[2:], **geometry).output)


def _count_conv_work(node: Node) -> MatrixWork:
    """Take k and n from the padded filter, so that 3 input channels cost as much as 16."""
    w = node.get_input_desc(3 if node.op == "QLinearConv" else 1)
    y = node.outputs[0].origin_shape
    batch = node.attrs.get("group", 1)
    rows = y[0] * math.prod(y[2:])
    if w.is_blocked:
        columns = 16 * (w.storage_shape[1] if len(w.storage_shape) == 4 else 1)
        return MatrixWork(1, rows, math.prod(w.storage_shape) // columns, columns)
    return MatrixWork(batch, rows, math.prod(w.origin_shape[1:]), y[1] // batch)


def build_conv_ge_types(suffix: str) -> GeTypeChoice:
    names = tuple(f"Conv{rank}D{suffix}" for rank in (1, 2, 3))
    unknown_rank_name = "Conv" + suffix.removesuffix("D")  # no op store has it, so it runs on the AI CPU
    return GeTypeChoice(names, lambda node: min(max(len(node.outputs[0].origin_shape) - 3, 0), 2), unknown_rank_name)


def _get_input_index(position: tuple[Overlap, ...]) -> tuple[slice, ...]:
    return (slice(None), slice(None), *(overlap.input_slice for overlap in position))


def _get_output_index(position: tuple[Overlap, ...]) -> tuple[slice, ...]:
    return (slice(None), slice(None), *(overlap.output_slice for overlap in position))


def _gather_columns(x: Array, window: Window, overlaps: list[list[Overlap]]) -> Array:
    """Apply im2col for the kernel positions that overlap the image: [batch, channel, position, *output]."""
    positions = list(itertools.product(*overlaps))
    if len(positions) == 1:
        view = x[_get_input_index(positions[0])]
        if view.shape[2:] == window.output:
            return view[:, :, None]  # a pointwise convolution needs no copy
    columns = np.zeros((*x.shape[:2], len(positions), *window.output), x.dtype)
    for index, position in enumerate(positions):
        columns[:, :, index][_get_output_index(position)] = x[_get_input_index(position)]
    return columns


def _select_kernel_positions(w: Array, overlaps: list[list[Overlap]]) -> Array:
    """Return the filter `w` without the positions that overlap only padding."""
    for axis, axis_overlaps in enumerate(overlaps, start=2):
        if len(axis_overlaps) < w.shape[axis]:
            w = np.take(w, [overlap.kernel_index for overlap in axis_overlaps], axis)
    return w


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += bias.reshape(-1, *(1,) * (y.ndim - 2))
    return y


CONV_FIELDS: dict[str, Any] = {
    "ge_attrs": {"group": "groups"},
    "formats": "nchw",
    "matrix_work": _count_conv_work,
    "other_attrs": (*WINDOW_ATTRIBUTES, "group"),
}


@op("Conv", "cube", infer_conv_shape, ge=build_conv_ge_types(""), **CONV_FIELDS)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape | None = None,
    group: int = 1,
    kernel_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Array:
    window = Window.from_attributes(
        x.shape[2:], w.shape[2:], strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    overlaps = [window.find_overlaps(axis, size) for axis, size in enumerate(x.shape[2:])]
    w = _select_kernel_positions(w, overlaps)
    columns = _gather_columns(x, window, overlaps)
    depth = math.prod(w.shape[1:])
    y = w.reshape(group, len(w) // group, depth) @ columns.reshape(len(x), group, depth, math.prod(window.output))
    return _add_bias(y.reshape(len(x), len(w), *window.output), bias)


def _compute_transposed_geometry(image: Shape, kernel: Shape, **attrs: Any) -> tuple[Window, Shape]:
    """Return the window that scatters the image, and the spatial shape of the output."""
    rank = len(image)
    strides = attrs["strides"] or (1,) * rank
    dilations = attrs["dilations"] or (1,) * rank
    output_padding = attrs["output_padding"] or (0,) * rank
    pads = attrs["pads"] or (0,) * 2 * rank
    axis_parameters = zip(image, strides, kernel, dilations, output_padding, strict=True)
    unpadded_shape = tuple(
        (size - 1) * stride + (extent - 1) * dilation + 1 + extra
        for size, stride, extent, dilation, extra in axis_parameters
    )
    output_shape = attrs["output_shape"] and attrs["output_shape"][-rank:]
    if not output_shape and attrs["auto_pad"].startswith("SAME"):
        output_shape = tuple(
            min(unpadded, size * stride) for unpadded, size, stride in zip(unpadded_shape, image, strides, strict=True)
        )
    if output_shape:
        before = tuple(
            split_padding(max(0, unpadded - size_out), attrs["auto_pad"])[0]
            for unpadded, size_out in zip(unpadded_shape, output_shape, strict=True)
        )
    else:
        before = pads[:rank]
        output_shape = tuple(unpadded - pads[axis] - pads[rank + axis] for axis, unpadded in enumerate(unpadded_shape))
    if min(output_shape) < 0:
        raise ValueError(f"its attributes give the negative output size {list(output_shape)}")
    return Window(kernel, strides, dilations, before, before, image), output_shape


def _infer_conv_transpose_shape(x: Shape, w: Shape, bias: Shape | None = None, *, group: int, **geometry: Any) -> Shape:
    if len(x) != len(w) or len(x) < 3 or not are_sizes_compatible(x[1], w[0]):
        raise ValueError("the filter does not match the image's rank and channels")
    is_known = UNKNOWN not in (*x[2:], *w[2:])
    sizes = _compute_transposed_geometry(x[2:], w[2:], **geometry)[1] if is_known else (UNKNOWN,) * (len(x) - 2)
    return (x[0], count_elements([w[1], group]), *sizes)


def _count_conv_transpose_work(node: Node) -> MatrixWork:
    x, w, group = node.get_input_desc(0).origin_shape, node.get_input_desc(1).origin_shape, get_attr(node, "group")
    return MatrixWork(group, x[0] * math.prod(x[2:]), x[1] // group, math.prod(w[1:]))


@op(
    "ConvTranspose",
    "cube",
    _infer_conv_transpose_shape,
    ge=build_conv_ge_types("TransposeD"),
    ge_attrs={"group": "groups"},
    formats="nchw",
    matrix_work=_count_conv_transpose_work,
)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape | None = None,
    group: int = 1,
    kernel_shape: Shape | None = None,
    output_padding: Shape | None = None,
    output_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Array:
    window, result_shape = _compute_transposed_geometry(
        x.shape[2:],
        w.shape[2:],
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        output_padding=output_padding,
        output_shape=output_shape,
    )
    overlaps = [window.find_overlaps(axis, size) for axis, size in enumerate(result_shape)]
    w = _select_kernel_positions(w, overlaps)
    positions = list(itertools.product(*overlaps))
    depth, channels = len(w) // group, w.shape[1] * group
    columns = w.reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2) @ x.reshape(
        len(x), group, depth, math.prod(x.shape[2:])
    )
    columns = columns.reshape(len(x), channels, len(positions), *x.shape[2:])
    y = np.zeros((len(x), channels, *result_shape), columns.dtype)
    for index, position in enumerate(positions):
        # The window slides over `y`, so its input is `y` and its output is `x`.
        y[_get_input_index(position)] += columns[:, :, index][_get_output_index(position)]
    return _add_bias(y, bias)
