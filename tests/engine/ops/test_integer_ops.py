"""Every op over every integer dtype that its schema allows, with extreme values, through the whole pipeline.

onnxruntime lacks many of these kernels and computes others in float64, so the oracle is exact arithmetic on Python's
integers, or onnxruntime on small stand-in values for ops that only move elements.
"""

import math
import operator
from fractions import Fraction

import numpy as np
import onnx
import pytest

from tests.support.models import CHIPS, parse_model, run_onnxruntime
from tests.support.op_models import build_model, iter_pipeline_outputs, run_model

INTEGER_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
OPSET = 21


def get_integer_dtypes(op_type, opset=OPSET, slot=0):
    schema = onnx.defs.get_schema(op_type, opset)
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    allowed = constraints.get(schema.inputs[slot].type_str, ())
    return [dtype for dtype in INTEGER_DTYPES if f"tensor({dtype})" in allowed]


def sample_integers(dtype, shape, seed=0):
    """The limits, the first values that each float type cannot hold, and small values of both signs."""
    limits = np.iinfo(dtype)
    magnitudes = [0, 1, 2, 3, 7, 100, 2049, 65537, 2**24 + 1, 2**53 + 1, 2**62 + 3, limits.max - 1, limits.max]
    candidates = {limits.min, *magnitudes, *(-magnitude for magnitude in magnitudes)}
    values = np.array(sorted(value for value in candidates if limits.min <= value <= limits.max), dtype)
    return (
        np.random.default_rng(seed)
        .permutation(np.resize(values, max(math.prod(shape), len(values))))[: math.prod(shape)]
        .reshape(shape)
    )


def wrap_integers(values, dtype):
    return np.asarray(np.asarray(values, object) % 2**64, object).astype(np.uint64).astype(dtype)


def saturate_integers(values, dtype):
    limits = np.iinfo(dtype)
    return np.vectorize(lambda value: min(max(value, limits.min), limits.max), [dtype])(np.asarray(values, object))


def assert_pipeline_outputs(expression, inputs, expected, opset=OPSET):
    expected = expected if isinstance(expected, dict) else {"y": expected}
    dtypes = [str(np.asarray(value).dtype) for value in inputs.values()]
    for label, outputs in iter_pipeline_outputs(expression, inputs, opset, tuple(expected)):
        for name, value in expected.items():
            np.testing.assert_array_equal(outputs[name], value, strict=True, err_msg=f"{expression} {dtypes} {label}")


def divide_toward_zero(a, b):
    return int(Fraction(a, b))


ELEMENTWISE = {
    "Abs(a)": lambda a, b: abs(a),
    "Neg(a)": lambda a, b: -a,
    "Sign(a)": lambda a, b: (a > 0) - (a < 0),
    "Relu(a)": lambda a, b: max(a, 0),
    "BitwiseNot(a)": lambda a, b: ~a,
    "Shrink<lambd=1.5, bias=1.0>(a)": lambda a, b: a - 1 if a > 1.5 else a + 1 if a < -1.5 else 0,
    "Add(a, b)": operator.add,
    "Sub(a, b)": operator.sub,
    "Mul(a, b)": operator.mul,
    "Div(a, b)": divide_toward_zero,
    "Mod(a, b)": operator.mod,
    "Mod<fmod=1>(a, b)": lambda a, b: a - b * divide_toward_zero(a, b),
    "Min(a, b)": min,
    "Max(a, b)": max,
    "PRelu(a, b)": lambda a, b: a * b if a < 0 else a,
    "BitwiseAnd(a, b)": operator.and_,
    "BitwiseOr(a, b)": operator.or_,
    "BitwiseXor(a, b)": operator.xor,
    "Equal(a, b)": operator.eq,
    "Less(a, b)": operator.lt,
    "Greater(a, b)": operator.gt,
    "LessOrEqual(a, b)": operator.le,
    "GreaterOrEqual(a, b)": operator.ge,
}


def get_op_type(expression):
    return expression.partition("(")[0].partition("<")[0]


@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_elementwise_ops_are_exact_and_wrap(expression):
    for dtype in get_integer_dtypes(get_op_type(expression)):
        a, b = np.meshgrid(sample_integers(dtype, (26,)), sample_integers(dtype, (26,)))
        b[b == 0] = 5
        exact = np.frompyfunc(ELEMENTWISE[expression], 2, 1)(a.astype(object), b.astype(object))
        expected = exact.astype(bool) if isinstance(exact.flat[0], bool) else wrap_integers(exact, dtype)
        assert_pipeline_outputs(expression, {"a": a, "b": b} if "b)" in expression else {"a": a}, expected)


@pytest.mark.parametrize("dtype", get_integer_dtypes("BitShift"))
def test_bit_shift(dtype):
    x, counts = sample_integers(dtype, (26, 1)), np.array([0, 1, np.iinfo(dtype).bits - 1], dtype)
    for direction, shift in {"LEFT": operator.lshift, "RIGHT": operator.rshift}.items():
        expected = wrap_integers(shift(x.astype(object), counts.astype(object)), dtype)
        assert_pipeline_outputs(f'BitShift<direction="{direction}">(x, counts)', {"x": x, "counts": counts}, expected)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("exponent_dtype", [*INTEGER_DTYPES, "float32", "float64"])
def test_pow_is_exact_for_every_exponent_dtype(dtype, exponent_dtype):
    x = sample_integers(dtype, (26, 1))
    x[x == 0] = 5
    exponents = [0, 1, 2, 19, 39] if exponent_dtype.startswith("u") else [-3, -2, -1, 0, 1, 2, 19, 39]
    exact = [[int(Fraction(base) ** exponent) for exponent in exponents] for base in x.ravel().tolist()]
    assert_pipeline_outputs(
        "Pow(x, e)", {"x": x, "e": np.array(exponents, exponent_dtype)}, wrap_integers(exact, dtype)
    )


@pytest.mark.parametrize("exponent", [np.int64(-1), np.int32([-2]), np.float32(0.5), np.float32(-1), np.float64(2.5)])
def test_pow_matches_onnxruntime(exponent):
    inputs = {"x": np.array([1, 2, 9, 10, 2049], np.int64), "e": exponent}
    assert_pipeline_outputs("Pow(x, e)", inputs, run_onnxruntime(*build_model("Pow(x, e)", inputs)))


REDUCTIONS = {
    "ReduceSum": sum,
    "ReduceProd": math.prod,
    "ReduceMax": max,
    "ReduceMin": min,
    "ReduceMean": lambda row: divide_toward_zero(sum(row), len(row)),
    "ReduceL1": lambda row: sum(map(abs, row)),
    "ReduceL2": lambda row: math.isqrt(sum(value * value for value in row)),
    "ReduceSumSquare": lambda row: sum(value * value for value in row),
    "ReduceLogSumExp": lambda row: int(max(row) + Fraction(math.log(sum(math.exp(v - max(row)) for v in row)))),
}


@pytest.mark.parametrize("op_type", REDUCTIONS)
def test_reductions_are_exact_and_saturate(op_type):
    for dtype in get_integer_dtypes(op_type):
        x = sample_integers(dtype, (60, 3))
        expected = saturate_integers([REDUCTIONS[op_type](row) for row in x.tolist()], dtype)
        assert_pipeline_outputs(f"{op_type}<keepdims=0>(x, axes)", {"x": x, "axes": [1]}, expected)
        for row in (x[0], x[0, 0]):
            scalar = saturate_integers(REDUCTIONS[op_type](row.ravel().tolist()), dtype)
            assert_pipeline_outputs(f"{op_type}<keepdims=0>(x)", {"x": row}, scalar)


@pytest.mark.parametrize("op_type", [*sorted(REDUCTIONS.keys() - {"ReduceLogSumExp"}), "ReduceLogSum"])
def test_int32_reductions_match_onnxruntime(op_type):
    x = sample_integers("int32", (60, 3))
    inputs = {"x": np.maximum(x, 1) if op_type == "ReduceLogSum" else x, "axes": [1]}
    expression = f"{op_type}(x, axes)"
    assert_pipeline_outputs(expression, inputs, run_onnxruntime(*build_model(expression, inputs, 18)), 18)


# Each maps a [4, 4] `a` and `b` and a [4] `c` to its exact result.
ACCUMULATIONS = {
    "MatMul(a, b)": lambda a, b, c: a @ b,
    "Gemm<alpha=1.0, beta=1.0>(a, b, c)": lambda a, b, c: a @ b + c,
    "Gemm<alpha=-2.0, beta=3.0, transB=1>(a, b, c)": lambda a, b, c: -2 * (a @ b.T) + 3 * c,
    'Einsum<equation="ij,kj->ik">(a, b)': lambda a, b, c: a @ b.T,
    'Einsum<equation="ij,j->">(a, c)': lambda a, b, c: (a @ c).sum(),
    "CumSum<reverse=1>(a, axis)": lambda a, b, c: np.cumsum(a[::-1], 0)[::-1],
    "CumProd(a, axis)": lambda a, b, c: np.cumprod(a, 0),
    'ScatterND<reduction="add">(a, rows, b)': lambda a, b, c: a + b[::-1],
    'ScatterND<reduction="mul">(a, rows, b)': lambda a, b, c: a * b[::-1],
}


@pytest.mark.parametrize("expression", ACCUMULATIONS)
def test_accumulations_are_exact_and_wrap(expression):
    for dtype in get_integer_dtypes(get_op_type(expression), 26):
        operands = [sample_integers(dtype, shape, seed) for seed, shape in enumerate([(4, 4), (4, 4), (4,)])]
        expected = wrap_integers(ACCUMULATIONS[expression](*(value.astype(object) for value in operands)), dtype)
        inputs = {**dict(zip("abc", operands, strict=True)), "axis": 0, "rows": [[3], [2], [1], [0]]}
        assert_pipeline_outputs(expression, inputs, expected, 26)


# These only move, select or order the elements of a [1, 4, 2, 2] `x`, `other` and the scalars `low` and `high`.
SELECTIONS = {
    "Identity(x)": {},
    "Transpose(x)": {},
    "Flatten(x)": {},
    "Reshape(x, shape)": {"shape": [2, 8]},
    "Squeeze(x)": {},
    "Unsqueeze(x, axes)": {"axes": [0]},
    "Concat<axis=1>(x, other)": {},
    "Split<axis=1, num_outputs=2>(x)": {},
    "Slice(x, starts, ends, axes)": {"starts": [1], "ends": [3], "axes": [1]},
    "Expand(x, shape)": {"shape": [2, 1, 1, 1]},
    "Tile(x, repeats)": {"repeats": [1, 1, 2, 1]},
    "Pad(x, pads, high)": {"pads": [0, 0, 1, 0, 0, 0, 0, 1]},
    'Pad<mode="reflect">(x, pads)': {"pads": [0, 0, 1, 0, 0, 0, 0, 1]},
    "CenterCropPad<axes=[1]>(x, shape)": {"shape": [2]},
    "DepthToSpace<blocksize=2>(x)": {},
    "SpaceToDepth<blocksize=2>(x)": {},
    "Gather<axis=1>(x, indices)": {"indices": [3, -4]},
    "GatherElements<axis=1>(x, indices)": {"indices": np.full((1, 1, 2, 2), 3)},
    "GatherND(x, indices)": {"indices": [[0, 3], [0, 1]]},
    'ScatterND<reduction="max">(x, indices, other)': {"indices": [[0]]},
    "ScatterElements<axis=1>(x, indices, other)": {"indices": np.indices((1, 4, 2, 2))[1][:, ::-1]},
    "Compress<axis=1>(x, mask)": {"mask": [True, False, True, True]},
    "ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)": {"lengths": [3]},
    "Where(mask, x, other)": {"mask": [True, False]},
    "Clip(x, low, high)": {},
    "TopK<axis=1>(x, k)": {"k": [3]},
    "TopK<axis=1, largest=0>(x, k)": {"k": [3]},
    "ArgMax<axis=1>(x)": {},
    "ArgMin<axis=1, select_last_index=1>(x)": {},
    "Unique(x)": {},
    "MaxPool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(x)": {},
    'Resize(x, "", "", sizes)': {"sizes": [1, 4, 3, 5]},
    'GridSample<mode="nearest", padding_mode="border">(x, grid)': {"grid": np.float32([[[[-1, 1], [1, 1], [1, -1]]]])},
}
OUTPUT_NAMES = {"Split": ("y", "z"), "TopK": ("y", "indices_out"), "MaxPool": ("y", "indices_out")}


@pytest.mark.parametrize("expression", SELECTIONS)
def test_selections_keep_every_bit(expression):
    """onnxruntime runs the op on the elements' ranks, which have the same order."""
    op_type = get_op_type(expression)
    output_names = ("indices_out",) if op_type.startswith("Arg") else OUTPUT_NAMES.get(op_type, ("y",))
    for dtype in get_integer_dtypes(op_type, slot=1 if op_type == "Where" else 0):
        table, ranks = np.unique(sample_integers(dtype, (2, 1, 4, 2, 2)), return_inverse=True)
        operands = {"x": ranks[0], "other": ranks[1], "low": 1, "high": len(table) - 2}
        operands = {name: value for name, value in operands.items() if name in expression}
        rank_inputs = {name: np.float32(value) for name, value in operands.items()} | SELECTIONS[expression]
        outputs = run_onnxruntime(*build_model(expression, rank_inputs, output_names=output_names))
        expected = {name: y if name == "indices_out" else table[y.astype(int)] for name, y in outputs.items()}
        inputs = {name: table[value] for name, value in operands.items()} | SELECTIONS[expression]
        assert_pipeline_outputs(expression, inputs, expected)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_ops_that_compare_with_zero_or_write_it(dtype):
    x = sample_integers(dtype, (5, 6))
    assert_pipeline_outputs("Trilu(x)", {"x": x}, np.triu(x))
    assert_pipeline_outputs("NonZero(x)", {"x": x}, np.array(np.nonzero(x)))
    assert_pipeline_outputs("EyeLike(x)", {"x": x}, np.eye(5, 6, dtype=dtype))


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_casts_match_onnxruntime(dtype):
    inputs = {"x": sample_integers(dtype, (26,))}
    for target in [*INTEGER_DTYPES, "bool", "float32", "float64"]:
        expression = f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(target))}>(x)"
        assert_pipeline_outputs(expression, inputs, run_onnxruntime(*build_model(expression, inputs)))


@pytest.mark.parametrize(
    ("dtype", "start", "limit", "delta"),
    [
        ("int64", 0, 2**60 + 1, 2**59), ("int64", 2**63 - 1, -(2**63), -(2**62)), ("int64", 2**53 + 1, 2**53 + 4, 1),
        ("int32", -(2**31), 2**31 - 1, 2**30), ("int16", 32767, -32768, -30000), ("int64", 5, 0, 1),
    ],
)  # fmt: skip
def test_range_is_exact(dtype, start, limit, delta):
    inputs = {name: np.array(value, dtype) for name, value in {"start": start, "limit": limit, "delta": delta}.items()}
    assert_pipeline_outputs("Range(start, limit, delta)", inputs, np.array(range(start, limit, delta), dtype))


def test_integer_matrix_product_wraps_in_32_bits():
    inputs = {"a": np.full((1, 40_000), 255, np.uint8), "b": np.full((40_000, 1), 255, np.uint8)}
    assert_pipeline_outputs("MatMulInteger(a, b)", inputs, wrap_integers([[40_000 * 255 * 255]], "int32"))


def test_integer_erf_truncates():
    assert_pipeline_outputs("Erf(x)", {"x": np.int32([-9, -1, 0, 1, 9])}, np.int32([-1, 0, 0, 0, 1]), 9)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
@pytest.mark.parametrize("soc_version", CHIPS)
def test_fused_integer_kernels_are_exact(dtype, soc_version):
    text = """g (T[16,16] x) => (T[16] y) {
        product = MatMul(x, w) biased = Add(product, bias) scaled = Mul(biased, bias) quotient = Div(scaled, seven)
        narrow = Cast<to=3>(quotient) wide = CastLike(narrow, x) mixed = Sub(quotient, wide)
        y = ReduceMax<axes=[1], keepdims=0>(mixed) }""".replace("T[", f"{dtype}[")
    x, w, bias = (sample_integers(dtype, shape, seed) for seed, shape in enumerate([(16, 16), (16, 16), (16,)]))
    scaled = wrap_integers((x.astype(object) @ w.astype(object) + bias.astype(object)) * bias.astype(object), dtype)
    quotient = np.frompyfunc(divide_toward_zero, 2, 1)(scaled.astype(object), 7)
    expected = wrap_integers(quotient - wrap_integers(quotient, "int8").astype(object), dtype).max(1)
    model = parse_model(text, w=w, bias=bias, seven=np.array(7, dtype))
    np.testing.assert_array_equal(run_model(model, {"x": x}, soc_version=soc_version)["y"], expected, strict=True)
