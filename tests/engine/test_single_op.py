"""ATC single ops with GE attributes, compared with the equivalent ONNX ops."""

import csv
import json

import numpy as np
import pytest

from engine.errors import InputError
from engine.io.cann.ge_ops import TRANSLATIONS
from engine.single_op import Stream
from tests.support.models import CHIPS, ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime
from tests.support.paths import ROOT
from tests.support.single_ops import SOFTMAX, build_op_entry
from workbench.presenters.single_op_form import build_preset_form, format_op_form, parse_op_form

GE_WINDOW_ATTRS = {"strides": [1, 1, 2, 1], "pads": [1, 0, 2, 1]}
ONNX_WINDOW_ATTRS = "strides=[2,1], pads=[1,2,0,1]"


@pytest.mark.parametrize(
    ("op", "onnx_text"),
    [
        (build_op_entry("Conv2D", (1, 4, 9, 8), (6, 2, 3, 3), groups=2, **GE_WINDOW_ATTRS),
         f"y = Conv<group=2, {ONNX_WINDOW_ATTRS}>(x0, x1)"),
        (build_op_entry("AvgPoolV2", (1, 4, 9, 8), ksize=[1, 1, 3, 3], **GE_WINDOW_ATTRS),
         f"y = AveragePool<kernel_shape=[3,3], {ONNX_WINDOW_ATTRS}>(x0)"),
        (build_op_entry("MatMulV2", (5, 3), (7, 3), (7,), transpose_x2=True), "y = Gemm<transB=1>(x0, x1, x2)"),
        (build_op_entry("BatchMatMulV2", (2, 3, 5), (2, 3, 7), adj_x1=True),
         "t = Transpose<perm=[0,2,1]>(x0) y = MatMul(t, x1)"),
        (build_op_entry("SoftmaxV2", (4, 5), axes=[0]), "y = Softmax<axis=0>(x0)"),
        (build_op_entry("ReduceMeanD", (4, 5), axes=[1]), "y = ReduceMean<axes=[1], keepdims=0>(x0)"),
        (build_op_entry("LayerNorm", (4, 5), (5,), (5,), begin_norm_axis=1),
         "y = LayerNormalization<epsilon=1e-7>(x0, x1, x2)"),
        (build_op_entry("Mod", (9,), (9,)), "y = Mod<fmod=1>(x0, x1)"),
        (build_op_entry("onnx::Elu", (9,), alpha=0.5), "y = Elu<alpha=0.5>(x0)"),
        (build_op_entry("onnx::Celu", (9,), alpha=0.5), "y = Celu<alpha=0.5>(x0)"),
        (build_op_entry("onnx::Hardmax", (4, 5), axis=0), "y = Hardmax<axis=0>(x0)"),
    ],
)  # fmt: skip
def test_ge_op_matches_onnx_equivalent(op, onnx_text):
    inputs = {f"x{slot}": generate_normal(*tensor["shape"], seed=slot) for slot, tensor in enumerate(op["input_desc"])}
    signature = ", ".join(f"float{list(value.shape)} {name}" for name, value in inputs.items())
    expected = run_onnxruntime(parse_model(f"g ({signature}) => (float[] y) {{ {onnx_text} }}"), inputs)
    (y,) = Stream(**ORIGIN).run(op, list(inputs.values())).outputs
    assert compute_max_error({"y": y}, expected) < 1e-5


def test_onnx_cast_accepts_onnx_type_codes():
    x = generate_normal(9)
    expected = run_onnxruntime(parse_model("g (float[9] x) => (float16[9] y) { y = Cast<to=10>(x) }"), {"x": x})
    (y,) = Stream(**ORIGIN).run(build_op_entry("onnx::Cast", (9,), to=10), [x]).outputs
    np.testing.assert_array_equal(y, expected["y"], strict=True)


@pytest.mark.parametrize("chip", CHIPS)
def test_form_presets_run(chip):
    stream = Stream(soc_version=chip)
    for name in TRANSLATIONS:
        spec = parse_op_form(build_preset_form(name))
        assert parse_op_form(format_op_form(spec)).inputs[:1] == spec.inputs[:1]
        call = stream.run(spec)
        assert call.outputs[0].size, name
        # Outside their domains these give NaN, which Ascend310P3 stores as 0.
        restricted_domain_ops = ["Log", "Log1p", "Sqrt", "Pow", "Acos", "Asin", "Acosh", "Atanh"]
        assert call.run.relative_error < 0.01 or name in restricted_domain_ops, name


def test_stream_caches_op_and_tiles_each_shape():
    op = build_op_entry(
        "Add", {"shape": [-1, 16], "shape_range": [[1, 4096]], "type": "float16"}, {"shape": [16], "type": "float16"}
    )
    stream = Stream()
    ones = np.ones(16, np.float16)
    calls = [stream.run(op, [np.ones((row_count, 16)), ones]) for row_count in (2, 4096, 2)]
    assert [(call.was_cached, call.run.trace.counts["tiling miss"]) for call in calls] == [
        (False, 1),
        (True, 1),
        (True, 0),
    ]
    assert [next(call.launches())["tiling"]["block_dim"] for call in calls] == [1, 8, 1]
    assert calls[1].outputs[0].tolist() == [[2] * 16] * 4096
    assert not Stream().run(op).was_cached
    with pytest.raises(InputError, match="takes 2 inputs, but the call gives 1"):
        stream.run(op, [ones])


def test_declared_formats_determine_conversions_and_arguments():
    blocked_desc = {"format": "NC1HWC0", "shape": [1, 2, 5, 5, 16], "origin_shape": [1, 20, 5, 5], "type": "float16"}
    x = generate_normal(1, 20, 5, 5).astype(np.float16)
    call = Stream().run({"op": "Relu", "input_desc": [blocked_desc], "output_desc": [blocked_desc]}, [x])
    (launch,) = call.launches()
    assert [(argument["holds"], argument["tensor"]) for argument in launch["arguments"]] == [
        (role, "float16 NC1HWC0 [1,2,5,5,16]") for role in ("input 0", "output 0")
    ]
    np.testing.assert_array_equal(call.outputs[0], np.maximum(x, 0))
    assert [launch["type"] for launch in Stream().run({"op": "Relu", "input_desc": [blocked_desc]}).launches()] == [
        "Relu",
        "TransData",
    ]


def test_cli_accepts_atc_json(stagescope, tmp_path):
    ai_cpu_op = build_op_entry("Sin", {"shape": [-1], "type": "double"})
    path = tmp_path / "ops.json"
    path.write_text(json.dumps([SOFTMAX, ai_cpu_op]), encoding="utf-8-sig")
    ops = stagescope("compile", f"--singleop={path}", "--json").json["ops"]
    assert [(op["kernels"][0]["engine"], op["summary"]["is_static"]) for op in ops] == [
        ("AI Core", True),
        ("AI CPU", False),
    ]
    assert stagescope("run", "--singleop", path).out.count("Relative error") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "Frobnicate"}, "not among the single ops"),
        ({"input_desc": [{"shape": [8, 16]}]}, "Op 1 of ops.json lacks 'type'"),
        ({"input_desc": [{"shape": [8, 16], "type": "float16", "format": "NHWC"}]}, "the format NHWC is not one of"),
        ({"output_desc": [{"shape": [8], "type": "float16"}]}, "is float16 [8,16], but output_desc says float16 [8]"),
        ({"attr": [{"name": "axes", "value": 1}]}, "cannot take these attributes"),
        ({"attr": [{"name": "colour", "value": 1}]}, "with colour"),
    ],
)
def test_invalid_entry_reports_one_error(stagescope, tmp_path, change, message):
    (tmp_path / "ops.json").write_text(json.dumps([{**SOFTMAX, **change}]))
    result = stagescope("compile", "--singleop", tmp_path / "ops.json")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_example_ops_run_and_write_trace(stagescope, tmp_path):
    example_path = ROOT / "examples/single_ops.json"
    trace_path = tmp_path / "trace.json"
    result = stagescope("run", "--singleop", example_path, "--run_shape", "x0:40,16", "--profile", trace_path, "--json")
    assert (result.status, result.json["ops"][1]["outputs"][0]["shape"]) == (0, [40, 16])
    events = json.loads(trace_path.read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "kernel"][-3:] == ["Conv2D", "Add", "NonZero"]


def test_dynamic_dump_index_has_runtime_shapes(stagescope, tmp_path):
    stagescope(
        "run", "transformer_block", "--input_shape=input_ids:1,4~64", "--run_shape=input_ids:1,9", "--dump", tmp_path
    )
    rows = list(csv.DictReader((tmp_path / "index.csv").read_text().splitlines()))
    assert [json.loads(row["shape"]) for row in rows] == [list(np.load(tmp_path / row["file"]).shape) for row in rows]
    assert json.loads(rows[-1]["shape"]) == [1, 9, 128]
