"""Each attribute of a single op either matches onnxruntime or is rejected with its name."""

import json

import numpy as np
import pytest

from engine.errors import StagescopeError
from engine.io.cann.ge_ops import TRANSLATIONS
from engine.io.cann.op_attributes import get_attribute_types
from engine.single_op import Stream
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime
from tests.support.single_ops import build_op_entry
from workbench.presenters.single_op_form import build_preset_form, parse_op_form

IMAGE_SHAPE = (1, 4, 9, 8)
FILTER_SHAPE = (6, 4, 3, 2)
MATRIX_SHAPE = (4, 6)
KSIZE = [1, 1, 3, 2]


@pytest.mark.parametrize(
    ("op", "onnx_text"),
    [
        (build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, strides=[1, 1, 2, 3]), "y = Conv<strides=[2,3]>(x0, x1)"),
        (build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, dilations=[1, 1, 2, 3], pads=[0, 1, 2, 3],
                        data_format="NCHW"),
         "y = Conv<dilations=[2,3], pads=[0,2,1,3]>(x0, x1)"),
        (build_op_entry("MaxPoolV3", IMAGE_SHAPE, ksize=KSIZE, strides=[1, 1, 4, 4], ceil_mode=True),
         "y = MaxPool<kernel_shape=[3,2], strides=[4,4], ceil_mode=1>(x0)"),
        (build_op_entry("MaxPoolV3", IMAGE_SHAPE, ksize=KSIZE, strides=[1, 1, 2, 1], padding_mode="SAME",
                        pads=[0, 0, 0, 0]),
         'y = MaxPool<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_UPPER">(x0)'),
        (build_op_entry("AvgPoolV2", IMAGE_SHAPE, ksize=KSIZE, pads=[1, 2, 0, 1], exclusive=False),
         "y = AveragePool<kernel_shape=[3,2], pads=[1,0,2,1], count_include_pad=1>(x0)"),
        (build_op_entry("MatMulV2", (3, 5), (3, 7), transpose_x1=True), "y = Gemm<transA=1>(x0, x1)"),
        (build_op_entry("ReduceMaxD", MATRIX_SHAPE, axes=[-2], keep_dims=True),
         "y = ReduceMax<axes=[0], keepdims=1>(x0)"),
        (build_op_entry("LayerNorm", (2, 4, 6), (6,), (6,), begin_norm_axis=1, begin_params_axis=-1, epsilon=0.5),
         "y = LayerNormalization<axis=1, epsilon=0.5>(x0, x1, x2)"),
        (build_op_entry("LeakyRelu", MATRIX_SHAPE, negative_slope=0.3), "y = LeakyRelu<alpha=0.3>(x0)"),
        (build_op_entry("AddN", MATRIX_SHAPE, MATRIX_SHAPE, MATRIX_SHAPE, N=3), "y = Sum(x0, x1, x2)"),
        (build_op_entry("ConcatD", MATRIX_SHAPE, MATRIX_SHAPE, concat_dim=-1, N=2), "y = Concat<axis=1>(x0, x1)"),
        (build_op_entry("TransposeD", IMAGE_SHAPE, perm=[2, 0, 3, 1]), "y = Transpose<perm=[2,0,3,1]>(x0)"),
        (build_op_entry("Cast", MATRIX_SHAPE, dst_type="float"), "y = Cast<to=1>(x0)"),
        (build_op_entry("onnx::Cast", MATRIX_SHAPE, to="float"), "y = Cast<to=1>(x0)"),
        (build_op_entry("onnx::Conv", IMAGE_SHAPE, FILTER_SHAPE, strides=[2, 2], kernel_shape=[3, 2]),
         "y = Conv<strides=[2,2]>(x0, x1)"),
    ],
)  # fmt: skip
def test_attributes_match_onnxruntime(op, onnx_text):
    inputs = {
        f"x{index}": generate_normal(*tensor["shape"], seed=index) for index, tensor in enumerate(op["input_desc"])
    }
    signature = ", ".join(f"float{list(value.shape)} {name}" for name, value in inputs.items())
    expected = run_onnxruntime(parse_model(f"g ({signature}) => (float[] y) {{ {onnx_text} }}"), inputs)
    (actual,) = Stream(**ORIGIN).run(op, list(inputs.values())).outputs
    assert (actual.shape, actual.dtype) == (expected["y"].shape, np.float32)
    assert compute_max_error({"y": actual}, expected) < 1e-5


@pytest.mark.parametrize(
    ("op", "message"),
    [
        *((build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, **{name: value}),
         f"{name} is {json.dumps(value)}; expected [1, 1, height")
          for name in ("strides", "dilations")
          for value in ([], [2], [2, 2], [1, 2, 2, 1], [1, 1, 2, 2, 2], [1, 1, 0, 1], [1, 1, 1.5, 1], 2, "2222")),
        (build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, pads=[1, 1]),
         "pads is [1, 1]; expected [top, bottom, left, right]"),
        (build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, kernel_shape=[5, 5]), "not supported with kernel_shape"),
        (build_op_entry("Conv2D", IMAGE_SHAPE, FILTER_SHAPE, data_format="NHWC"), "only with data_format = NCHW"),
        (build_op_entry("MaxPoolV3", IMAGE_SHAPE, ksize=[2, 1, 3, 3]), "ksize is [2, 1, 3, 3]"),
        (build_op_entry("MaxPoolV3", IMAGE_SHAPE), "'ksize' is missing"),
        (build_op_entry("MaxPoolV3", IMAGE_SHAPE, ksize=KSIZE, padding_mode="VALID", pads=[1, 1, 1, 1]),
         "pads is [1, 1, 1, 1]"),
        (build_op_entry("AvgPoolV2", IMAGE_SHAPE, ksize=KSIZE, exclusive="false"),
         'exclusive is "false"; expected true or false'),
        (build_op_entry("SoftmaxV2", MATRIX_SHAPE, axis=0),
         "not supported with axis. Its attributes are axes and half_to_float"),
        (build_op_entry("SoftmaxV2", MATRIX_SHAPE, axes=[2]), "axes = [2]"),
        (build_op_entry("ReduceSumD", MATRIX_SHAPE, axes=[1], keepdims=1), "not supported with keepdims"),
        (build_op_entry("ReduceSumD", MATRIX_SHAPE, axes=[1, -1]), "axes is [1, -1]; expected distinct axes"),
        (build_op_entry("LeakyRelu", MATRIX_SHAPE, alpha=0.3), "not supported with alpha"),
        (build_op_entry("Gelu", MATRIX_SHAPE, approximate="erf"), "expected none or tanh"),
        (build_op_entry("SplitD", MATRIX_SHAPE, split_dim=1, num_split=4), "num_split is 4; expected a divisor of 6"),
        (build_op_entry("SplitVD", MATRIX_SHAPE, num_split=3, size_splits=[1, 3]), "expected 3 sizes"),
        (build_op_entry("LayerNorm", MATRIX_SHAPE, (6,), (6,), begin_params_axis=0),
         "begin_params_axis is 0; expected 1"),
        (build_op_entry("TransData", IMAGE_SHAPE, dst_format="NC1HWC0"), 'dst_format is "NC1HWC0"; expected ND'),
        (build_op_entry("TransposeD", MATRIX_SHAPE, perm=[]), "perm is []"),
        (build_op_entry("Cast", MATRIX_SHAPE, dst_type=99), "dst_type is 99"),
        (build_op_entry("Relu", MATRIX_SHAPE, alpha=[{}]), "the value of alpha is an object"),
        (build_op_entry("onnx::Conv", IMAGE_SHAPE, FILTER_SHAPE, strides=[]), "strides is []"),
        (build_op_entry("onnx::Conv", IMAGE_SHAPE, FILTER_SHAPE, kernel_shape=[5, 5]),
         "kernel_shape is [5, 5]; expected [3, 2]"),
        (build_op_entry("onnx::Conv", IMAGE_SHAPE, FILTER_SHAPE, auto_pad="SAME"), 'auto_pad is "SAME"'),
        (build_op_entry("onnx::Conv", IMAGE_SHAPE, FILTER_SHAPE, auto_pad="VALID", pads=[1, 1, 1, 1]),
         "pads is [1, 1, 1, 1]"),
        (build_op_entry("onnx::DepthToSpace", IMAGE_SHAPE, blocksize=2, mode="crd"), "expected DCR or CRD"),
        ({**build_op_entry("Elu", MATRIX_SHAPE), "attr": [{"name": "alpha", "value": 1}] * 2}, "alpha is given twice"),
        ({**build_op_entry("Elu", MATRIX_SHAPE), "attrs": [{"name": "alpha", "value": 2}]},
         "the key attrs is not one of"),
        (build_op_entry("Abs", {"shape": [1], "type": "int32", "is_const": True, "const_value": [1.5]}),
         "constant 1.5"),
    ],
)  # fmt: skip
def test_invalid_attribute_error_names_attribute(stagescope, tmp_path, op, message):
    (tmp_path / "ops.json").write_text(json.dumps([op]))
    result = stagescope("run", "--singleop", tmp_path / "ops.json")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


@pytest.mark.parametrize("op", TRANSLATIONS)
def test_form_ops_reject_unknown_names_and_wrong_types(op):
    form = build_preset_form(op)
    for name in ("misspelled", *get_attribute_types(op)):
        for value in ("bogus", [[1]], None):
            attrs = {**json.loads(form["attrs"] or "{}"), name: value}
            with pytest.raises(StagescopeError, match=name):
                Stream().run(parse_op_form({**form, "attrs": json.dumps(attrs)}))


@pytest.mark.parametrize(
    ("dtype", "text"), [("int32", "=1.5"), ("bool", "=2"), ("float16", "=1e6"), ("float16", "=null"), ("int32", "1[]6")]
)
def test_form_rejects_invalid_input(dtype, text):
    with pytest.raises(StagescopeError, match="Input 0 cannot be"):
        parse_op_form({"type": "Abs", "dtype0": dtype, "shape0": text})
