"""Subgraph generators for random graphs: single ops, fusion patterns, and near misses of those patterns."""

import math

import numpy as np

from tests.support.random_graphs import InvalidNodeError

MOTIFS = []


def register_motif(weight):
    """Return a decorator that adds a function to `MOTIFS` with the relative frequency `weight`."""

    def register(function):
        MOTIFS.extend([function] * weight)
        return function

    return register


def keep_if(value, condition):
    """Return `[value]` or `[]`. The caller draws `value` in both cases, which keeps the random sequence stable."""
    return [value] if condition else []


def generate_operand(g, x):
    """Return a tensor name or an array that is broadcast-compatible with `x`."""
    if g.draw_bool(0.35):
        return g.choose_same_shape(x)
    shape = [size if g.draw_bool(0.55) else 1 for size in g.get_shape(x)][g.draw_integers(0, len(g.get_shape(x))) :]
    if g.draw_bool(0.12):
        shape = [2, *(size if size > 1 else g.choose(1, 3) for size in g.get_shape(x))][g.draw_integers(0, 1) :]
    return g.draw_normal(*shape)


def generate_window(g, rank, dilates=True):
    kernel, mode = g.draw_integers(1, 3, rank), g.choose(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    pads = None if mode else [g.draw_integers(0, size - 1) for size in kernel * 2]
    dilations = g.draw_integers(1, 2, rank) if dilates and not mode and g.draw_bool(0.3) else None
    strides = [g.draw_integers(1, min(2, size)) for size in kernel]
    return {"kernel_shape": kernel, "auto_pad": mode, "pads": pads, "strides": strides, "dilations": dilations}


def add_conv(g, x, kind="Conv"):
    _, channels, *image = g.get_shape(x)
    group, attributes = g.choose(1, 1, 1, channels, math.gcd(channels, 4)) or 1, generate_window(g, len(image))
    width = g.choose(1, 2) if group > 4 else g.choose(1, 3, 8, 16, 17)
    sides = (group * width, channels // group) if kind == "Conv" else (channels, width)
    w = g.draw_normal(
        *sides,
        *attributes["kernel_shape"],
        scale=(channels / group * math.prod(attributes["kernel_shape"]) + 1) ** -0.5,
    )
    return g.add_op(kind, x, w, *keep_if(g.draw_normal(group * width), g.draw_bool(0.6)), group=group, **attributes)


def add_batch_norm(g, x):
    size = g.get_shape(x)[1]
    variance = np.abs(g.draw_normal(size)) + np.float32(0.3)
    return g.add_op("BatchNormalization", x, *g.draw_normal(3, size), variance, epsilon=g.choose(None, 0.1))


def add_pad(g, x):
    rank = len(g.get_shape(x))
    pads = [
        g.choose(0, 0, 0, 1, 1, 1, 2, -1) if axis % rank > 1 or g.draw_bool(0.05) else 0 for axis in range(2 * rank)
    ]
    mode, value = g.choose(None, None, None, "edge", "reflect"), g.choose(None, None, 0.0, 0.5)
    pads = [abs(amount) for amount in pads] if mode else pads
    return g.add_op("Pad", x, pads=pads, mode=mode, value=value, constant_value=value)


@register_motif(8)
def add_conv_chain(g):
    x = g.choose_tensor(*g.choose((4,), (4,), (3, 4, 5)))
    y = add_conv(g, add_pad(g, x) if g.draw_bool(0.4) else x, g.choose("Conv", "Conv", "Conv", "ConvTranspose"))
    for _ in range(g.choose(0, 1, 1, 2)):
        y = add_batch_norm(g, y)
    for _ in range(g.choose(0, 1, 2, 7)):
        y = g.choose(add_unary, add_binary)(g, y)


@register_motif(6)
def add_matmul_chain(g):
    x = g.choose_tensor(1, 2, 3, 4)
    depth, width = g.get_shape(x)[-1], g.choose(1, 5, 16, 33, g.get_shape(x)[-1])
    shape = g.choose(
        (depth, width), (depth, width), (depth,), (*g.get_shape(x)[:-2], depth, width), (2, 1, depth, width)
    )
    y = g.add_op("MatMul", x, g.draw_normal(*shape, scale=(depth + 1) ** -0.5))
    for _ in range(g.choose(0, 1, 1, 2)):
        bias = g.draw_normal(*g.get_shape(y)[-1:]) if g.draw_bool(0.6) else generate_operand(g, y)
        y = g.add_op(g.choose("Add", "Add", "Add", "Sub", "Mul"), *[y, bias][:: g.choose(1, -1)])
    if g.draw_bool(0.5):
        add_unary(g, y)


@register_motif(2)
def add_gemm(g):
    x, (a, b), width = g.choose_tensor(2), g.draw_integers(0, 1, 2), g.choose(1, 7, 16)
    depth = g.get_shape(x)[1 - a]
    w, c = (
        g.draw_normal(*(depth, width)[:: 1 - 2 * b], scale=(depth + 1) ** -0.5),
        g.draw_normal(*g.choose((), (width,), (1, width))),
    )
    y = g.add_op("Gemm", x, w, c, transA=a, transB=b, alpha=g.choose(None, 0.5), beta=g.choose(None, 0.0, 2.0))
    if g.draw_bool(0.5):
        g.choose(add_unary, add_batch_norm)(g, y)


@register_motif(4)
def add_layer_norm(g):
    x = g.choose_tensor(1, 2, 3, 4)
    rank = len(g.get_shape(x))
    axes = g.choose([rank - 1], [rank - 1], [-1], [g.choose_axis(x)], list(range(rank))[-2:], None)

    def mean(of):
        return g.add_op(
            "ReduceMean", of, axes=[g.choose_axis(x)] if g.draw_bool(0.08) else axes, keepdims=int(g.draw_bool(0.95))
        )

    centred = g.add_op(
        "Sub", *[x, mean(g.choose_same_shape(x) if g.draw_bool(0.08) else x)][:: -1 if g.draw_bool(0.05) else 1]
    )
    if g.draw_bool(0.5):
        square = g.add_op(
            "Pow", centred, np.full(g.choose((), (), (1,), (1,) * 5), g.choose(2, 2, 2, 2, 4), np.float32)
        )
    else:
        square = g.add_op("Mul", centred, centred)
    epsilon = np.full(g.choose((), (), (1,), g.get_shape(x)[-1:], (1,) * (rank + 1)), g.choose(0.05, 0.5), np.float32)
    y = g.add_op(
        "Div",
        centred if g.draw_bool(0.9) else x,
        g.add_op("Sqrt", g.add_op("Add", *[mean(square), epsilon][:: g.choose(1, -1)])),
    )
    for kind in g.choose(["Mul", "Add"], ["Mul", "Add"], ["Mul"], ["Add", "Mul"], []):
        y = g.add_op(
            kind,
            *[y, g.draw_normal(*g.get_shape(y)[-g.choose(1, 1, 2) :]) if g.draw_bool(0.8) else generate_operand(g, y)][
                :: g.choose(1, -1)
            ],
        )


@register_motif(5)
def add_unary(g, x=None):
    x = x or g.choose_tensor()
    if g.draw_bool(0.2):
        return g.add_op("Clip", x, min=g.choose(None, -0.5, 0.0), max=g.choose(None, 0.5, 6.0))
    kinds = (
        "Relu Relu Sigmoid Tanh Erf Neg Abs LeakyRelu Elu Selu Celu Softplus Softsign HardSigmoid HardSwish Mish Gelu"
    )
    return g.add_op(g.choose(*kinds.split(), "Identity", "Dropout", "Cos"), x)


@register_motif(6)
def add_binary(g, x=None):
    x, kind = (
        x or g.choose_tensor(),
        g.choose("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum", "Mean", "PRelu", "Div"),
    )
    other = generate_operand(g, x)
    if kind == "PRelu":
        other = g.draw_normal(*(size if g.draw_bool(0.5) else 1 for size in g.get_shape(x)))
    if kind == "Div":
        other = g.add_op("Add", g.add_op("Abs", other), np.float32([1]))
    return g.add_op(kind, *[x, other][:: 1 if kind in ("Div", "PRelu") else g.choose(1, -1)])


@register_motif(2)
def add_pool(g):
    x, kind = (
        g.choose_tensor(3, 4, 5),
        g.choose("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool"),
    )
    attributes = generate_window(g, len(g.get_shape(x)) - 2, dilates=False)
    if min(g.get_shape(x)[2:]) < 3:
        raise InvalidNodeError
    g.add_op(
        kind,
        x,
        **attributes,
        ceil_mode=g.draw_integers(0, 1) * (not attributes["auto_pad"]),
        count_include_pad=g.draw_integers(0, 1),
    )


@register_motif(3)
def add_normalization(g):
    x = g.choose_tensor(2, 3, 4)
    axis, size = g.choose_axis(x), g.get_shape(x)[1]
    g.choose(
        lambda: g.add_op(g.choose("Softmax", "LogSoftmax"), x, axis=g.choose(None, axis, axis)),
        lambda: g.add_op("LayerNormalization", x, g.draw_normal(*g.get_shape(x)[axis:]), axis=axis, epsilon=0.1),
        lambda: g.add_op("RMSNormalization", x, g.draw_normal(*g.get_shape(x)[axis:]), axis=axis, epsilon=0.1),
        lambda: g.add_op("InstanceNormalization", x, *g.draw_normal(2, size), epsilon=0.1),
        lambda: g.add_op("GroupNormalization", x, *g.draw_normal(2, size), num_groups=math.gcd(size, 4), epsilon=0.1),
        lambda: g.add_op("LRN", x, size=3, alpha=0.1),
        lambda: add_batch_norm(g, x),
    )()


@register_motif(3)
def add_reduction(g):
    x, kind = g.choose_tensor(), g.choose("Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    rank = len(g.get_shape(x))
    axes = g.choose(None, [g.choose_axis(x)], [g.choose_axis(x)], [axis for axis in range(rank) if g.draw_bool(0.5)])
    if 0 in g.get_shape(x):
        raise InvalidNodeError  # onnxruntime keeps some of the reduced axes of an empty tensor
    g.add_op(f"Reduce{kind}", x, axes=axes, keepdims=g.choose(0, 1, 1), noop_with_empty_axes=g.choose(None, None, 1))


@register_motif(9)
def add_data_movement(g):
    x = g.choose_tensor()
    shape, axis = g.get_shape(x), g.choose_axis(x)
    size, ends = shape[axis], g.draw_integers(-shape[axis] - 1, shape[axis] + 1, 2)
    cut = g.choose(16, size // 2, 1) % (size + 1)
    g.choose(
        lambda: g.add_op("Transpose", x, perm=g.choose(None, g.rng.permutation(len(shape)).tolist())),
        lambda: g.add_op("Reshape", x, shape=g.choose([0, -1], [-1], [1, -1, shape[-1], 1], list(shape[::-1]))),
        lambda: g.add_op("Reshape", g.add_op("Flatten", x, axis=axis), g.add_op("Shape", g.choose_same_shape(x))),
        lambda: g.add_op("Squeeze", g.add_op("Unsqueeze", x, axes=[axis]), axes=g.choose(None, [axis])),
        lambda: g.add_op("Unsqueeze", x, axes=[axis]),
        lambda: g.add_op("Concat", *(g.choose_same_shape(x) for _ in range(g.draw_integers(1, 3))), axis=axis),
        lambda: g.add_op(
            "Concat", x, g.draw_normal(*np.moveaxis(np.zeros(shape), axis, 0)[:3].swapaxes(0, axis).shape), axis=axis
        ),
        lambda: g.add_op("Split", x, results=2, axis=axis, split=[cut, size - cut]),
        lambda: g.add_op("Slice", x, starts=ends[:1], ends=ends[1:], axes=[axis], steps=g.choose(None, [2], [-1])),
        lambda: g.add_op(
            "Gather", x, np.array(g.draw_integers(-size, max(size - 1, 0), g.choose((), 3, (2, 2)))), axis=axis
        ),
        lambda: g.add_op(
            "Expand", x, shape=[g.choose(1, 2) if item == 1 else 1 for item in (1, *shape)][g.draw_integers(0, 1) :]
        ),
        lambda: g.add_op("Tile", x, repeats=g.draw_integers(1, 2, len(shape))),
        lambda: g.add_op(g.choose("DepthToSpace", "SpaceToDepth"), x, blocksize=2),
        lambda: g.add_op("Trilu", x, k=g.draw_integers(-1, 1), upper=g.draw_integers(0, 1)),
        lambda: g.add_op("CumSum", x, axis=axis, reverse=g.draw_integers(0, 1), exclusive=g.draw_integers(0, 1)),
        lambda: add_pad(g, x),
    )()


@register_motif(2)
def add_resize(g):
    x, mode = g.choose_tensor(4), g.choose("nearest", "linear", "cubic")
    scales = [1.0, 1.0, *(g.choose(0.5, 1.0, 1.5, 2.0) for _ in range(2))]
    attributes = g.choose(None, "asymmetric", "align_corners", "pytorch_half_pixel")
    roi = np.zeros(0, np.float32) if g.opset in (11, 12) else None
    if [int(size * scale) for size, scale in zip(g.get_shape(x), scales, strict=True)] == list(g.get_shape(x)):
        raise InvalidNodeError  # onnxruntime then copies its input, whatever the scales
    inputs = [x] if roi is None else [x, g.add_constant(roi)]
    g.add_op(
        "Resize" if g.opset > 9 else "Upsample",
        *inputs,
        scales=scales,
        mode=mode,
        coordinate_transformation_mode=attributes,
    )


def require_margin(g, distances):
    """Reject a discontinuous op if any of `distances` to a discontinuity is within rounding error."""
    if np.abs(distances).min(initial=1) < 1e-4:
        raise InvalidNodeError
    g.is_smooth = False


@register_motif(3)
def add_cast(g):
    x, to = g.choose_tensor(), g.choose(1, 10, 11, 11, 6, 7, 9, 3)
    if to not in (1, 11):
        require_margin(g, g.values[x] - np.rint(g.values[x]))
    # onnxruntime skips the rounding to float16 unless what follows has a kernel for that.
    kind = "Transpose" if to == 10 else g.choose("Neg", "Abs", "Transpose", "Identity")
    g.add_op("Cast", g.add_op(kind, g.add_op("Cast", x, to=to)), to=1)


@register_motif(2)
def add_selection(g):
    x, threshold = g.choose_tensor(), g.draw_normal(1)
    axis = g.choose_axis(x)
    require_margin(g, g.values[x] - threshold)
    require_margin(g, np.diff(np.sort(g.values[x], axis), axis=axis))
    test = g.add_op(g.choose("Less", "Greater"), x, g.add_constant(threshold))
    g.choose(
        lambda: g.add_op("Where", test, x, generate_operand(g, x)),
        lambda: g.add_op("Cast", g.add_op("NonZero", test), to=1),
        lambda: g.add_op("Compress", x, g.add_op("Reshape", test, shape=[-1])),
        lambda: g.add_op("TopK", x, results=2, k=1, K=[1], axis=axis),
        lambda: g.add_op("Hardmax", x, axis=axis),
    )()


def add_similar_convs(g, sources, widths):
    """Add one Conv per source, usually with identical attributes, and return their outputs."""
    attributes = {"kernel_shape": [side := g.choose(1, 3)] * 2, "pads": [side // 2] * 4}
    results = []
    for x, width in zip(sources, widths, strict=True):
        attributes = {"kernel_shape": [1, 1]} if g.draw_bool(0.1) else attributes
        w = g.draw_normal(
            width, g.get_shape(x)[1], *attributes["kernel_shape"], scale=(g.get_shape(x)[1] * side**2 + 1) ** -0.5
        )
        results.append(g.add_op("Conv", x, w, *keep_if(g.draw_normal(width), g.draw_bool(0.6)), **attributes))
    return results


@register_motif(5)
def add_conv_branches(g):
    x, width = g.choose_tensor(4), g.choose(16, 16, 32, 5)
    if g.draw_bool(0.5):
        (x,) = add_similar_convs(g, [x], [2 * width])
        sources = g.add_op("Split", x, results=2, axis=1, split=[width, width])[:: g.choose(1, 1, 1, -1)]
        sources = [add_quantization(g, item, 0.0625) for item in sources] if g.draw_bool(0.2) else sources
    else:
        sources = [x] * g.draw_integers(2, 3)
    ys = add_similar_convs(g, sources, [g.choose(width, width, width, 16) for _ in sources])
    ys = [g.add_op("Relu", y) for y in ys] if g.draw_bool(0.5) else ys
    y = g.add_op("Concat", *ys, axis=g.choose(1, 1, 1, 0, 2))
    if g.draw_bool(0.5):
        add_similar_convs(g, [y], [8])


@register_motif(6)
def add_scaled_conv(g):
    (y,) = add_similar_convs(g, [g.choose_tensor(4)], [g.choose(3, 16)])
    for kind in g.choose(["Add"], ["Mul"], ["Mul", "Add"], ["Mul", "Add"], ["Add", "Mul", "Add"]):
        y = g.add_op(
            kind,
            *[y, g.draw_normal(g.get_shape(y)[1], 1, 1) if g.draw_bool(0.7) else generate_operand(g, y)][
                :: g.choose(1, -1)
            ],
        )
    if g.draw_bool(0.5):
        g.add_op("Relu", g.add_op("Add", y, g.choose_same_shape(y)))


def add_quantization(g, x, step=None, *, dequantises=True):
    step = g.add_constant(np.float32(step or g.choose(0.0625, 0.11, 0.3)))
    zero = g.add_constant(g.choose(np.uint8(128), np.uint8(128), np.uint8(3), np.int8(0), np.int8(-20)))
    require_margin(g, np.abs(g.values[x] / g.values[step] % 1 - 0.5))
    levels = g.add_op("QuantizeLinear", x, step, zero)
    return g.add_op("DequantizeLinear", levels, step, zero) if dequantises else (levels, step, zero)


@register_motif(7)
def add_quantized_product(g):
    kind, width = g.choose("Conv", "Conv", "MatMul", "Gemm"), g.choose(3, 16, 32)
    x = g.choose_tensor(*{"Conv": (4, 4, 3), "MatMul": (2, 3), "Gemm": (2,)}[kind])
    sizes, is_transposed = g.get_shape(x), kind == "Gemm" and g.draw_bool(0.5)
    shape = (width, sizes[1], *[g.choose(1, 3)] * (len(sizes) - 2)) if kind == "Conv" else (sizes[-1], width)
    shape, axis = (shape[::-1], 0) if is_transposed else (shape, int(kind != "Conv"))
    attributes = {"pads": [shape[-1] // 2] * 2 * (len(sizes) - 2)} if kind == "Conv" else {"transB": int(is_transposed)}
    values = g.rng.integers(-3, 4, shape) * (g.rng.random(shape) < g.choose(1, 0.1))
    values[:, 2::4] *= g.draw_integers(0, 1)
    values[:, 1::4] *= g.draw_integers(0, 1)
    zero_point = g.choose(np.int8(0), np.int8(0), np.uint8(128), np.int8(2))
    axis = g.choose(axis, axis, axis, 1 - axis)
    scale = np.abs(g.draw_normal(*shape[axis : axis + g.draw_integers(0, 1)])) * np.float32(0.05) + np.float32(0.01)
    w = [
        g.add_constant(item)
        for item in ((values + zero_point).astype(zero_point.dtype), scale, np.full(scale.shape, zero_point))
    ]
    if (form := g.choose("qdq", "qdq", "qdq", "integer", "qlinear")) == "qdq" or kind == "Gemm":
        bias = keep_if(g.draw_normal(width), kind != "MatMul" and g.draw_bool(0.7))
        y = g.add_op(kind, add_quantization(g, x), g.add_op("DequantizeLinear", *w, axis=axis), *bias, **attributes)
    elif form == "integer":
        levels, step, zero = add_quantization(g, x, dequantises=False)
        sums = g.add_op(f"{kind}Integer", levels, w[0], zero, g.add_constant(zero_point), **attributes)
        y = g.add_op(
            "Mul",
            g.add_op("Cast", sums, to=1),
            g.add_op("Mul", step, np.float32([0.05])) if g.draw_bool(0.8) else generate_operand(g, sums),
        )
    else:
        # Powers of two, with an odd multiple as the last step, keep the exact result away from any tie.
        levels, step, zero = add_quantization(g, x, 0.25, dequantises=False)
        grid = g.add_constant(np.float32(3 / 16)), zero
        levels = g.add_op(
            f"QLinear{kind}",
            levels,
            step,
            zero,
            w[0],
            g.add_constant(np.float32(0.25)),
            g.add_constant(zero_point),
            *grid,
            **attributes,
        )
        y = g.add_op("DequantizeLinear", levels, *grid)
    y = g.add_op("Relu", y) if g.draw_bool(0.5) else y
    if g.draw_bool(0.6):
        add_quantization(g, y)


def add_near_constant(g, value):
    return g.add_constant(np.full(g.choose((), (), (1,)), value if g.draw_bool(0.93) else value + 0.25, np.float32))


def add_commutative_op(g, kind, a, b):
    return g.add_op(kind, *[a, b][:: g.choose(1, -1)])


@register_motif(5)
def add_decomposed_op(g):
    x = g.choose_tensor(1, 2, 3, 4)
    if (choice := g.draw_integers(0, 4)) == 0:
        square = (
            g.add_op("Pow", x, g.add_constant(np.float32(g.choose(2, 2, 2, 4))))
            if g.draw_bool(0.5)
            else g.add_op("Mul", x, x)
        )
        mean = g.add_op(
            "ReduceMean",
            square,
            axes=[g.choose(len(g.get_shape(x)) - 1, g.choose_axis(x))],
            keepdims=int(g.draw_bool(0.95)),
        )
        root = g.add_op("Sqrt", add_commutative_op(g, "Add", mean, add_near_constant(g, 0.1)))
        y = (
            g.add_op("Div", x, root)
            if g.draw_bool(0.5)
            else add_commutative_op(g, "Mul", x, g.add_op("Reciprocal", root))
        )
        if g.draw_bool(0.7):
            add_commutative_op(g, "Mul", y, g.draw_normal(g.get_shape(x)[-1]))
        return None
    if choice == 1:
        scaled = add_commutative_op(
            g, "Mul", x, add_near_constant(g, 1.702) if g.draw_bool(0.7) else generate_operand(g, x)
        )
        return add_commutative_op(g, "Mul", x, g.add_op("Sigmoid", g.choose(x, scaled)))
    if choice == 2:
        total = g.add_op("Add", x, generate_operand(g, x) if g.draw_bool(0.3) else g.choose_same_shape(x))
        return g.add_op(
            "LayerNormalization", total, *g.draw_normal(2, g.get_shape(total)[-1])[: g.draw_integers(1, 2)], epsilon=0.1
        )
    if choice == 3:
        gate = g.add_op("Erf", g.add_op("Div", x, add_near_constant(g, 2**0.5)))
    else:
        polynomial = add_commutative_op(
            g,
            "Add",
            x,
            add_commutative_op(
                g, "Mul", g.add_op("Pow", x, g.add_constant(np.float32(3))), add_near_constant(g, 0.044715)
            ),
        )
        gate = g.add_op("Tanh", add_commutative_op(g, "Mul", polynomial, add_near_constant(g, (2 / math.pi) ** 0.5)))
    a, b, c = g.rng.permutation(
        [x, add_near_constant(g, 0.5), add_commutative_op(g, "Add", gate, add_near_constant(g, 1))]
    ).tolist()
    return add_commutative_op(g, "Mul", add_commutative_op(g, "Mul", a, b), c)


@register_motif(6)
def add_attention(g):
    q = g.choose_tensor(4, 4, 4, 3)
    order = g.choose([0, 1, 3, 2], [0, 1, 3, 2], [0, 2, 1])
    keys = g.add_op("Transpose", g.choose_same_shape(q), perm=order)
    scores = g.add_op("MatMul", g.add_op("Mul", q, add_near_constant(g, 0.3)) if g.draw_bool(0.5) else q, keys)
    scores = g.add_op(g.choose("Mul", "Div"), scores, add_near_constant(g, 0.8)) if g.draw_bool(0.6) else scores
    scores = add_commutative_op(g, "Add", scores, generate_operand(g, scores)) if g.draw_bool(0.6) else scores
    weights = g.add_op("Softmax", scores, axis=len(g.get_shape(scores)) - g.choose(1, 1, 1, 2))
    if g.draw_bool(0.3):
        weights = g.add_op("Where", g.add_op("IsNaN", weights), g.add_constant(np.float32(0)), weights)
    g.add_op("MatMul", weights, g.choose_same_shape(q))


@register_motif(2)
def add_round_trip(g):
    x = g.choose_tensor(2, 3, 4)
    if g.draw_bool(0.5):
        order = g.rng.permutation(len(g.get_shape(x)))
        return g.add_op(
            "Transpose", g.add_op("Transpose", x, perm=order.tolist()), perm=g.choose(order, order.argsort()).tolist()
        )
    require_margin(g, g.values[x] - np.rint(g.values[x]))
    wide = g.add_op("Cast", g.add_op("Cast", x, to=3), to=1)
    wide = add_similar_convs(g, [wide], [4])[0] if len(g.get_shape(x)) == 4 and g.draw_bool(0.5) else wide
    y = g.add_op("Relu", wide)
    require_margin(g, (g.values[y] - np.rint(g.values[y]))[g.values[y] != np.rint(g.values[y])])
    return g.add_op("Cast", g.add_op("Cast", y, to=g.choose(3, 3, 6)), to=1)
