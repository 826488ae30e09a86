"""Pretrained networks against onnxruntime. `benchmarks/export_models.py` writes the models."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.accuracy.statistics import compute_relative_error
from engine.ops.registry import get_op_kind
from engine.target.chip import AI_CORE, CHIP_NAMES
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import (
    ORIGIN,
    STREAM_MODES,
    assert_interleavings_match,
    build_value_info,
    compute_max_error,
    run_onnxruntime,
)
from tests.support.pretrained_models import (
    FIT_FLOAT16,
    MODEL_DIRECTORY,
    compile_for_feeds,
    compute_all_tensors,
    load_pretrained,
)

CASES = sorted(Path(os.environ.get("STAGESCOPE_CASES", "unset")).glob("*.onnx"))


@pytest.mark.parametrize("name", [*FIT_FLOAT16, "smollm2"])
def test_origin_precision_matches_onnxruntime_on_every_chip(name):
    path, feeds = load_pretrained(name)
    expected = run_onnxruntime(path, feeds)
    for chip in CHIP_NAMES:
        assert (
            compute_max_error(compile_for_feeds(path, feeds, soc_version=chip, **ORIGIN).load().run(feeds), expected)
            < 1e-4
        )


@pytest.mark.parametrize("name", FIT_FLOAT16)
@pytest.mark.parametrize("chip", CHIP_NAMES)
def test_default_error_below_one_percent(name, chip):
    path, feeds = load_pretrained(name)
    compilation = compile_for_feeds(path, feeds, soc_version=chip)
    assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(path, feeds)) < 0.01
    assert_events_explain_every_stage(compilation.history)


@pytest.mark.parametrize("name", [*FIT_FLOAT16, "smollm2", "minilm_int8"])
@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910B4"])
def test_tight_planner_is_near_lower_bound(name, chip):
    like_ge = compile_for_feeds(*load_pretrained(name), soc_version=chip, enable_single_stream=True)
    tight = like_ge.variant(memory_planner="tight").plan
    assert (
        tight.lower_bound_bytes
        <= tight.sizes["feature"]
        <= min(1.03 * tight.lower_bound_bytes, like_ge.plan.sizes["feature"])
    )


@pytest.mark.parametrize("name", [*FIT_FLOAT16, "smollm2", "minilm_int8"])
@pytest.mark.parametrize("options", STREAM_MODES, ids=str)
def test_stream_modes_are_deterministic(name, options):
    path, feeds = load_pretrained(name)
    assert_interleavings_match(compile_for_feeds(path, feeds, **options), feeds)


def test_smollm2_overflow_is_located(stagescope):
    path, _ = load_pretrained("smollm2")
    result = stagescope("run", path, "--inputs", MODEL_DIRECTORY / "smollm2.inputs.npz", "--json")
    assert result.status == 3
    assert "overflows float16" in result.json["verdict"]
    ops = {node.name: node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
    assert ops[result.json["overflows"][0]] == "Pow"


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910B4"])
def test_smollm2_is_fixed_with_few_nodes(chip, stagescope, tmp_path):
    (path, feeds), kept = load_pretrained("smollm2"), tmp_path / "keep.cfg"
    report = stagescope(
        "accuracy",
        path,
        "--inputs",
        MODEL_DIRECTORY / "smollm2.inputs.npz",
        "--soc_version",
        chip,
        "--fix",
        kept,
        "--json",
    ).json
    ops = {node.name: node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
    assert ops[report["first_bad_node"]] == "Pow"
    assert len(report["kept"]) <= 0.15 * len(ops)
    assert (
        compute_max_error(
            compile_for_feeds(path, feeds, soc_version=chip, keep_dtype=kept).load().run(feeds),
            run_onnxruntime(path, feeds),
        )
        < 0.01
    )


def test_minilm_int8_has_no_precision_fix(stagescope):
    result = stagescope(
        "accuracy", load_pretrained("minilm_int8")[0], "--inputs", MODEL_DIRECTORY / "minilm_int8.inputs.npz"
    )
    assert "No precision choice will help" in result.out


def generate_bert_feeds(batch, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.tile(np.arange(length) < length - length // 8, (batch, 1)) * 1}


@pytest.mark.parametrize(
    ("shapes", "gears", "sizes", "refusal"),
    [
        ("1~4,1~200", None, [(1, 128), (2, 17), (4, 33), (3, 1), (1, 200)], r"outside the range .* \[1~4,1~200\]"),
        ("-1,-1", "1,32,1,32;2,64,2,64;1,128,1,128", [(1, 32), (2, 64), (1, 128)], "not one of the gears"),
    ],
)
def test_bert_dynamic_shapes(shapes, gears, sizes, refusal):
    path, _ = load_pretrained("bert_base")
    expected = {size: run_onnxruntime(path, generate_bert_feeds(*size)) for size in sizes}
    for options, limit in ((ORIGIN, 1e-4), ({}, 0.01)):
        input_shape = f"input_ids:{shapes};attention_mask:{shapes}"
        model = engine.compile(path, input_shape=input_shape, dynamic_dims=gears, **options).load()
        for size in sizes:
            assert compute_max_error(model.run(generate_bert_feeds(*size)), expected[size]) < limit
    with pytest.raises(engine.StagescopeError, match=refusal):
        model.run(generate_bert_feeds(5, 16))


def test_resnet50_transdata_count():
    compilation = engine.compile(load_pretrained("resnet50")[0])
    types = compilation.report()["op_types"]
    assert types["TransData"] <= 4
    assert not any("BatchNorm" in name for name in types)
    assert sum(node.op == "TransData" for node in compilation.history["trans_node_insertion"].graph) > 50


@pytest.mark.parametrize(("options", "max_per_layer"), [({}, 24), ({"extra_rules": True}, 16)])
def test_bert_kernel_count(options, max_per_layer):
    path, feeds = load_pretrained("bert_base")
    compilation = compile_for_feeds(path, feeds, soc_version="Ascend910B4", **options)
    assert compilation.summary()["kernel_num"] <= 12 * max_per_layer
    assert compute_max_error(compilation.load().run(feeds), run_onnxruntime(path, feeds)) < 0.01


@pytest.mark.parametrize("options", [{"extra_rules": True}, {"precision_mode": "allow_mix_precision"}])
def test_smollm2_mixed_precision(options):
    path, feeds = load_pretrained("smollm2")
    assert (
        compute_max_error(
            compile_for_feeds(path, feeds, soc_version="Ascend910B4", **options).load().run(feeds),
            run_onnxruntime(path, feeds),
        )
        < 0.01
    )


def find_int8_cube_ops(compilation):
    cubes = (
        node for node in compilation.graph.iter_all_nodes() if get_op_kind(node) == "cube" and node.op != "FusedKernel"
    )
    return [
        node.op
        for node in cubes
        if node.engine == AI_CORE and node.get_input_desc(0).dtype == node.get_input_desc(1).dtype == np.int8
    ]


@pytest.mark.parametrize("chip", CHIP_NAMES)
def test_minilm_int8_multiplies_in_int8(chip):
    """Against the float model, which is what both approximate, it is as good as onnxruntime's run of it."""
    (path, feeds), exact = load_pretrained("minilm_int8"), load_pretrained("minilm")[0]
    compilation, expected = compile_for_feeds(path, feeds, soc_version=chip), run_onnxruntime(exact, feeds)
    assert find_int8_cube_ops(compilation) == ["Int8MatMul"] * 36
    assert compute_max_error(compilation.load().run(feeds), expected) < 1.25 * compute_max_error(
        run_onnxruntime(path, feeds), expected
    )


@pytest.mark.parametrize(
    "quantization_options", [{"per_channel": True}, {"activation_type": "QUInt8", "quant_format": "QOperator"}]
)
def test_quantized_resnet50_uses_int8_conv(quantization_options, tmp_path):
    from onnxruntime import quantization as q

    (source, feeds), path = load_pretrained("resnet50"), tmp_path / "m.onnx"
    batches, kinds = iter([feeds]), {"QUInt8": q.QuantType.QUInt8, "QOperator": q.QuantFormat.QOperator}
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    q.quantize_static(
        source, path, reader, **{key: kinds.get(value, value) for key, value in quantization_options.items()}
    )
    for chip in CHIP_NAMES:
        compilation = compile_for_feeds(path, feeds, soc_version=chip)
        assert find_int8_cube_ops(compilation).count("Int8Conv") == 53
        # One step of the last quantisation is about this much.
        assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(path, feeds)) < 0.03


@pytest.mark.parametrize("name", ["minilm_int8", "more/kokoro_int8"])
def test_dynamic_quantization_matches_per_op(name):
    """A last-digit difference moves its output by whole steps, so each op gets onnxruntime's own inputs."""
    path, feeds = load_pretrained(name)
    assert all(np.isfinite(y).all() for y in compile_for_feeds(path, feeds, **ORIGIN).load().check(feeds).values())
    model, values = compute_all_tensors(path, feeds)
    for node in (node for node in model.graph.node if node.op_type not in ("If", "Loop")):
        inputs, outputs = list(filter(None, node.input)), list(filter(None, node.output))
        # Integers steer shapes, so they are constants, unless they are the op's data.
        runtime_inputs = {name: values[name] for name in inputs if name == inputs[0] or values[name].dtype.kind == "f"}
        graph = onnx.helper.make_graph(
            [node],
            node.name,
            [build_value_info(name, value) for name, value in runtime_inputs.items()],
            [build_value_info(name, values[name]) for name in outputs],
            [onnx.numpy_helper.from_array(values[name], name) for name in set(inputs) - set(runtime_inputs)],
        )
        actual = (
            engine.compile(onnx.helper.make_model(graph, opset_imports=model.opset_import), **ORIGIN)
            .load()
            .run(runtime_inputs)
        )
        assert all(compute_relative_error(actual[name], values[name]) < 1e-4 for name in outputs), node.name


@pytest.mark.skipif(not CASES, reason="STAGESCOPE_CASES does not name a directory of models with their inputs")
@pytest.mark.parametrize("chip", CHIP_NAMES)
@pytest.mark.parametrize(("options", "limit"), [(ORIGIN, 1e-4), ({}, 0.01)])
def test_edge_case_models_match_onnxruntime(chip, options, limit):
    for path in CASES:
        feeds = dict(np.load(path.with_suffix(".inputs.npz")))
        actual = compile_for_feeds(path, feeds, soc_version=chip, **options).load().check(feeds)
        assert compute_max_error(actual, run_onnxruntime(path, feeds)) < limit, path.name
