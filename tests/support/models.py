"""Small models for tests, and onnxruntime as the oracle."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from engine.examples.builder import ModelBuilder

ORIGIN = {"precision_mode": "must_keep_origin_dtype"}
CHIPS = ["Ascend310P3", "Ascend910B4"]
STREAM_MODES = [
    {"enable_single_stream": True},
    *({"multi_stream_parallel_mode": mode} for mode in ("", "cv", "LoadBalance:2", "LoadBalance:8", "MainStream:4")),
]
INFINITE_LOOP_MODEL = """g (float[2] x) => (float[2] y) { y = Loop("", "", x) <body = b (int64 i, bool go, float[2] v)
    => (bool m, float[2] r) { m = Identity(go) r = Tanh(v) }> }"""
ORT_REFUSALS = (
    ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph, ort_errors.NotImplemented,
    ort_errors.RuntimeException, RuntimeError,
)  # fmt: skip


def parse_model(text, opset=17, **weights):
    """Parse a model in ONNX's text syntax. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "acme" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def build_value_info(name, value, shape=...):
    dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, value.shape if shape is ... else shape)


def save_model(model, path):
    onnx.save(model, path)
    return path


def run_onnxruntime(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def generate_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compute_max_error(actual, expected):
    """Return the maximum relative L2 error over the outputs."""
    assert {k: (v.dtype, v.shape) for k, v in actual.items()} == {k: (v.dtype, v.shape) for k, v in expected.items()}
    pairs = [(actual[name].astype(float), value.astype(float)) for name, value in expected.items()]
    return np.max([np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs])


def assert_interleavings_match(compilation, feeds):
    model = compilation.load()
    expected = model.run(feeds)
    assert compilation.plan.hazards == []
    for seed in range(20):
        np.testing.assert_equal(model.interleaved(feeds, seed), expected)


def generate_random_model(seed):
    """Return `(model, feeds)` with convolutions, MatMuls, reshapes and elementwise ops on odd sizes."""
    rng, b = np.random.default_rng(seed), ModelBuilder()
    shape = (1, int(rng.choice([1, 3, 16, 20])), int(rng.integers(5, 9)), int(rng.integers(5, 9)))
    tensors = [("x", shape)]
    for step in range(rng.integers(6, 22)):
        x, (n, c, h, w) = tensors[-int(min(rng.geometric(0.5), len(tensors)))]
        same_shape_name = str(rng.choice([name for name, other in tensors if other == (n, c, h, w)]))
        scope, size = f"part.{step // 5}", int(rng.choice([2, 5, 16, 24]))
        match rng.integers(12):
            case 0 | 1:
                result = b.add_conv(scope, x, c, size, int(rng.choice([1, 3]))), (n, size, h, w)
            case 2:
                padded = b.add_op(scope, "Pad", x, np.array([0, 0, 1, 0, 0, 0, 1, 2]))
                result = b.add_op(scope, "Conv", padded, b.generate_weight(c, 1, 3, 3, fan_in=9), group=c), (n, c, h, w)
            case 3:
                result = b.add_linear(scope, x, w, size), (n, c, h, size)
            case 4:
                result = b.add_op(scope, str(rng.choice(["Relu", "Sigmoid", "Tanh", "Erf", "Neg"])), x), (n, c, h, w)
            case 5:
                result = b.add_op(scope, str(rng.choice(["Add", "Max"])), x, same_shape_name), (n, c, h, w)
            case 6:
                result = (
                    b.add_op(scope, "Mul", x, 1 + b.generate_weight(*[(c, 1, 1), (w,), (1,)][rng.integers(3)])),
                    (n, c, h, w),
                )
            case 7:
                result = b.add_op(scope, "Concat", x, same_shape_name, axis=1), (n, 2 * c, h, w)
            case 8:
                pool = str(rng.choice(["MaxPool", "AveragePool"]))
                result = b.add_op(scope, pool, x, kernel_shape=[2, 2], pads=[0, 0, 1, 1]), (n, c, h, w)
            case 9:
                result = b.add_op(scope, "Softmax", x, axis=int(rng.integers(1, 4))), (n, c, h, w)
            case 10:
                swapped = b.add_op(scope, "Transpose", x, perm=[0, 1, 3, 2])
                batch = b.add_op(scope, "Slice", b.add_op(scope, "Shape", x), np.array([0]), np.array([1]))
                target = b.add_op(scope, "Concat", batch, np.array([h, c, w]), axis=0)
                result = b.add_op(scope, "Reshape", swapped, target), (n, h, c, w)
            case _:
                # No AI Core kernel takes float64, so this runs on the AI CPU, often on a stream of its own.
                result = (
                    b.add_op(scope, "Cast", b.add_op(scope, "Sin", b.add_op(scope, "Cast", x, to=11)), to=1),
                    (n, c, h, w),
                )
        tensors.append(result)
    outputs = {f"y{index}": name for index, (name, _) in enumerate(tensors[:0:-3])}
    return b.build_model("random", {"x": (np.float32, ["batch", *shape[1:]])}, outputs), {
        "x": generate_normal(*shape, seed=seed)
    }


def generate_control_flow_model(seed):
    """Return a model of nested Ifs and Loops that capture, swap, repeat and collect [rows, 4] tensors."""
    rng, numbers = np.random.default_rng(seed), itertools.count()

    def generate_nodes(visible_names, depth):
        visible_names, lines = list(visible_names), []
        for _ in range(rng.integers(0 if depth else 2, 4)):
            (a, b), (y, z) = rng.choice(visible_names, 2), (f"t{next(numbers)}" for _ in "yz")
            choice = rng.integers(8 if depth < 2 else 5)
            if choice < 5:
                cpu = f"{z} = Cast<to=11>({a}) {z}s = Sin({z}) {y} = Cast<to=1>({z}s)"
                simple = [
                    f"{y} = MatMul({a}, w)",
                    f"{y} = Add({a}, {b})",
                    f"{y} = Tanh({a})",
                    f"{y} = Softmax({a})",
                    cpu,
                ]
                lines.append(simple[choice])
            elif choice == 5:
                then, other = (f"g () => {generate_body(visible_names, depth, 2)}" for _ in "te")
                lines.append(
                    f"{y}, {z} = If({rng.choice(['c', 'd', 'yes'])}) <then_branch = {then}, else_branch = {other}>"
                )
            else:
                heading = f"g (int64 {y}i, bool {y}go, float[?,4] {y}a, float[?,4] {y}b)"
                body = generate_body([*visible_names, f"{y}a", f"{y}b"], depth, 3, condition_name=f"{y}go")
                lines.append(
                    f'{y}, {z}, {y}rows = Loop({rng.choice(["n", "two"])}, "", {a}, {b}) <body = {heading} => {body}>'
                )
                if choice == 7:
                    lines.append(f"{y}t = ReduceSum<keepdims=0>({y}rows) {y}sum = Add({y}, {y}t)")
                    y += "sum"
            visible_names += [y, z] if choice > 4 else [y]
        return visible_names, lines

    def generate_body(visible_names, depth, count, condition_name=None):
        visible_names, lines = generate_nodes(visible_names, depth + 1)
        names = [f"t{next(numbers)}" for _ in range(count)]
        lines += [f"{name} = Identity({rng.choice(visible_names[-4:])})" for name in names]
        first = f"bool {condition_name}on, " if condition_name else ""
        lines += [f"{condition_name}on = Identity({condition_name})"] if condition_name else []
        return f"({first}{', '.join(f'float[?,4] {name}' for name in names)}) {{ {' '.join(lines)} }}"

    text = f"g (int64 n, bool c, bool d, float[?,4] x) => {generate_body(['x'], -1, 2)}"
    return parse_model(text, w=generate_normal(4, 4) / 2, two=np.int64(2), yes=np.bool_(True))
