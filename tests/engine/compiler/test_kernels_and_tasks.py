"""Kernel build and task generation decisions affect the emulator's memory contents and modelled time."""

import math
from dataclasses import replace

import numpy as np
import onnx
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.errors import DeviceError
from engine.examples import EXAMPLES
from engine.ir.marks import STORAGE_AXES, TILING
from engine.ops import packing
from engine.ops.registry import format_ge_types, get_ge_type
from engine.target.chip import CHIP_NAMES
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.rule_assertions import compile_and_verify, join_reasons

ASCEND_910B4 = {"soc_version": "Ascend910B4"}
EXAMPLES_WITHOUT_REFERENCE = (
    "parallel_mlp_rank0",
    "parallel_mlp_rank1",
    "cached_attention",
    "noisy_layer",
)  # see test_executor.py


def compute_example_error(compilation, name):
    feeds = generate_inputs(compilation.history["prepare"].graph)
    return compute_max_error(compilation.load().run(feeds), run_onnxruntime(EXAMPLES[name].build(), feeds))


def get_task_kinds(compilation):
    return [task.kind for task in compilation.plan.tasks]


def get_modeled_time_us(compilation):
    return compilation.summary()["modelled_us"]


@pytest.mark.parametrize("chip", CHIP_NAMES)
@pytest.mark.parametrize(
    "name",
    [name for name, example in EXAMPLES.items() if not example.options and name not in EXAMPLES_WITHOUT_REFERENCE],
)
def test_examples_match_onnxruntime_on_all_chips(name, chip):
    assert compute_example_error(engine.compile(name, soc_version=chip), name) < (0.01 if "quant" in name else 0.003)
    compile_and_verify(EXAMPLES[name].build(), soc_version=chip)


def test_concat_and_split_operands_are_tensor_slices():
    compilation = engine.compile("fusion_gallery")
    tasks = compilation.plan.tasks
    assert not {"Concat", "Split"} & {task.node.op for task in tasks}
    for operands in ([task.reads[0] for task in tasks], [task.writes[0] for task in tasks]):
        assert [operand.tensor_slice.row_count for operand in operands if operand and operand.tensor_slice] == [2, 2]
    index = next(index for index, task in enumerate(tasks) if task.writes[0].tensor_slice)
    tasks[index] = replace(tasks[index], writes=(tasks[index].writes[0]._replace(tensor_slice=None),))
    assert not compute_example_error(compilation, "fusion_gallery") < 0.01
    with pytest.raises(DeviceError, match="expects the result of"):
        compilation.load().check({"image": generate_normal(2, 3, 32, 32)})


@pytest.mark.parametrize(
    ("body", "expected_reason"),
    [
        ("y = Concat<axis=0>(a, a)", "one tensor twice"),
        ("y = Concat<axis=0>(a, x)", "x is not written by an AI Core kernel"),
        ("b = Softmax(a) y = Concat<axis=1>(a, b)", "are not all 1"),
        ("b = Softmax(a) c = Concat<axis=0>(a, b) d = Concat<axis=0>(b, a) y = Sub(c, d)", "already writes into c"),
        ("b, y = Split<axis=0>(a)", "is not an AI Core kernel"),
    ],
)
def test_concat_or_split_elimination_is_refused_with_reason(body, expected_reason):
    model = parse_model(f"g (float[4,8] x) => (float[] y) {{ a = Softmax(x) {body} }}")
    assert expected_reason in join_reasons(compile_and_verify(model), "kernel_build", "refusal")


def test_reduction_uses_storage_axes():
    compilation = engine.compile("video_net")
    reductions = {node.op: node for node in compilation.graph.iter_all_nodes() if STORAGE_AXES in node.marks}
    assert {op: node.marks[STORAGE_AXES] for op, node in reductions.items()} == {
        "ReduceMean": (1,),
        "ReduceMax": (2, 5),
    }
    reductions["ReduceMax"].marks[STORAGE_AXES] = (2, 4)  # as many elements, but the wrong ones
    assert compute_example_error(compilation, "video_net") > 0.1


@pytest.mark.parametrize(
    ("chip", "options", "chain"),
    [
        ("Ascend310P3", {}, "Cast TransData Conv2D TransData Cast"),
        ("Ascend910B4", {"precision_mode": "force_fp32"}, "Cast TransData Conv2D TransData"),
        ("Ascend910B4", ORIGIN, "TransData Conv2D TransData"),
        ("Ascend910B4", {**ORIGIN, "input_fp16_nodes": "x"}, "Cast TransData Conv2D TransData"),
    ],
)
def test_conversion_chains(chip, options, chain):
    model = parse_model("g (float[1,4,5,5] x) => (float[] y) { y = Conv(x, w) }", w=generate_normal(4, 4, 3, 3))
    graph = engine.compile(model, soc_version=chip, **options).history["trans_node_merging"].graph
    assert " ".join(get_ge_type(node) for node in graph if node.inputs and node.outputs) == chain


@pytest.mark.parametrize(
    ("mode", "expected_minimum"), [("allow_fp32_to_fp16", np.finfo("f4").min), ("must_keep_origin_dtype", -np.inf)]
)
def test_310p_clamps_infinities_except_in_origin_precision(mode, expected_minimum):
    text = "g (float[1] x, double[1] d) => (float[] y, float[] z) { y = Min(x, c) a = Cast<to=1>(d) z = Min(x, a) }"
    model = parse_model(text, c=np.float32([-np.inf]))
    feeds = {"x": [0.0], "d": [-np.inf]}
    assert [y.item() for y in engine.compile(model, precision_mode=mode).load().run(feeds).values()] == [
        expected_minimum,
        expected_minimum,
    ]
    assert engine.compile(model, precision_mode=mode, **ASCEND_910B4).load().run(feeds)["z"] == -np.inf


@pytest.mark.parametrize("seed", range(20))
def test_weight_packing_round_trips(seed):
    rng = np.random.default_rng(seed)
    weight = rng.integers(-128, 128, (*rng.integers(1, 70, 2), 3, 4 + seed)).astype(np.int8)
    np.testing.assert_array_equal(
        packing.decode_weight(*packing.compress_weight(weight), weight.shape, is_sparse=False), weight
    )
    lanes = rng.integers(0, 6, (2, len(weight), 18, *weight.shape[2:])).repeat(4, 2)[:, :, : weight.shape[1]]
    weight *= (lanes == (np.arange(weight.shape[1]) % 4)[:, None, None]).any(0)
    assert packing.is_2_4_sparse(weight)
    np.testing.assert_array_equal(
        packing.decode_weight(*packing.encode_sparse_weight(weight), weight.shape, is_sparse=True), weight
    )


def test_weight_packing_reduces_size_on_supported_chips():
    baseline = engine.compile("quantised_cnn", **ASCEND_910B4)
    for option in ({"sparsity": 1}, {"enable_compress_weight": True}):
        assert baseline.variant(**option).plan.sizes["weight"] < 0.75 * baseline.plan.sizes["weight"]
    assert "cannot skip zeros" in join_reasons(engine.compile("quantised_cnn", sparsity=1), "second_round", "refusal")


@pytest.mark.parametrize(
    ("shape", "body", "expected_reason"),
    [
        ("8,8", "a = Exp(x) s = Softmax(a) y = Add(a, s)", "comes back through s"),
        ("2,40000", "a = Exp(x) b = ReduceMax<axes=[1]>(a) y = Neg(b)", "do not fit the unified buffer"),
        ("2,8000", "a = Exp(x) y = ReduceMean(a)", "must share the sum"),
    ],
)
def test_unfusable_scope_is_refused_with_reason(shape, body, expected_reason):
    model = parse_model(f"g (float[{shape}] x) => (float[] y) {{ {body} }}")
    assert expected_reason in join_reasons(compile_and_verify(model, **ASCEND_910B4), "ub_fusion", "refusal")


def test_multi_consumer_producer_fuses_only_on_split_cores():
    text = (
        "g (float[8,8] x) => (float[] y, float[] z) { a = Exp(x) b = Neg(a) c = Abs(a) y = Add(b, c) z = Softmax(a) }"
    )
    kernels = [
        [format_ge_types(kernel) for kernel in compile_and_verify(parse_model(text), **chip).plan.kernels]
        for chip in ({}, ASCEND_910B4)
    ]
    assert kernels == [["Exp", "Neg+Abs+Add", "SoftmaxV2"], ["Exp+Neg+Abs+Add", "SoftmaxV2"]]


@pytest.mark.parametrize("chip", CHIP_NAMES)
def test_tiles_fit_chip_buffers(chip):
    compilation = engine.compile("decoder_block", soc_version=chip, build_mode="tuning")
    chip_spec = compilation.options.chip
    for node in compilation.plan.kernels:
        unit, tile, tile_count, block_dim, *_ = node.marks[TILING]
        if unit == "cube":
            m, k, n = tile
            assert 2 * k * max(m, n) <= chip_spec.l0ab_bytes and 4 * m * n <= chip_spec.l0c_bytes
            assert block_dim <= chip_spec.cube_cores
        else:
            assert 2 * tile[0] * node.outputs[0].dtype.itemsize <= chip_spec.ub_bytes
        assert tile_count * tile[0] * (tile[-1] if unit == "cube" else 1) >= math.prod(node.outputs[0].origin_shape)


def test_atomic_reduction_requires_memset():
    text = """g (float[64,512] x) => (float[] y) {
        a = ReduceSum(x) b = Sub(x, a) s = Softmax(b) c = ReduceSum(s) y = Mul(s, c) }"""
    model = parse_model(text)
    feeds = {"x": generate_normal(64, 512) / 100}
    merged, separate = (compile_and_verify(model, atomic_clean_policy=policy) for policy in (0, 1))
    assert (get_task_kinds(merged).count("memset"), get_task_kinds(separate).count("memset")) == (1, 2)
    assert (
        get_modeled_time_us(merged) < get_modeled_time_us(separate)
        and merged.plan.lower_bound_bytes > separate.plan.lower_bound_bytes
    )
    dynamic = engine.compile(model, input_shape="x:-1,512", **ORIGIN).load()
    assert [dynamic.execute(feeds).trace.counts["memset"] for _ in range(2)] == [2, 2]
    assert compute_max_error(dynamic.run(feeds), run_onnxruntime(model, feeds)) < 1e-5
    merged.plan.tasks.pop(0)
    loaded = merged.load()
    assert [compute_max_error(loaded.run(feeds), run_onnxruntime(model, feeds)) < 1e-5 for _ in range(2)] == [
        True,
        False,
    ]
    with pytest.raises(DeviceError, match="no live tensor has been written"):
        loaded.check(feeds)


def test_mixed_cores_use_attached_stream():
    mixed = engine.compile("vector_mix")
    virtual = mixed.variant(virtual_type=1)
    assert mixed.plan.stream_count == virtual.plan.stream_count + 1
    assert (
        get_task_kinds(mixed).count("notify_wait")
        == 2 * get_task_kinds(mixed).count("kernel_share")
        == mixed.summary()["notify_num"]
        > 0
    )
    assert "virtual_type forbids it" in join_reasons(virtual, "kernel_build", "refusal")


def test_cache_maintenance_tasks_depend_on_chip():
    compilation = engine.compile("upsampler", soc_version="Ascend310B1")
    assert {task.action for task in compilation.plan.tasks} == {"", "prefetch", "write back", "invalidate"}
    assert "barrier" in get_task_kinds(compilation) and "cmo" not in get_task_kinds(engine.compile("upsampler"))


@pytest.mark.parametrize("option", [{"weight_prefetch": "/norm.0/Pow=all"}, {"build_mode": "tuning"}])
def test_prefetch_and_tuning_do_not_increase_time(option):
    baseline = engine.compile("decoder_block", soc_version="Ascend910A")
    assert (
        get_modeled_time_us(baseline.variant(**option))
        <= get_modeled_time_us(baseline)
        < get_modeled_time_us(baseline.variant(buffer_optimize="off_optimize"))
    )


@pytest.mark.parametrize("name", ["vector_mix", "quantised_cnn"])
def test_tuning_bank_is_saved_and_reused(name, tmp_path):
    bank_options = {"tuning_bank": tmp_path / "bank.json", "aicore_num": 4}
    tuned = engine.compile(name, build_mode="tuning", **bank_options)
    baseline = engine.compile(name, build_mode="baseline", **bank_options)
    reused = engine.compile(name, **bank_options)
    assert get_modeled_time_us(reused) == get_modeled_time_us(tuned) < get_modeled_time_us(baseline)
    assert any("tuning bank" in event.reason for stage in reused.history for event in stage.events)
    assert compute_example_error(reused, name) == compute_example_error(baseline, name) < 0.01


def test_precompiled_submodel_keeps_its_kernels(stagescope, tmp_path):
    weights = {"w": generate_normal(16, 3, 3, 3)}
    submodel = parse_model("g (float[1,3,8,8] a) => (float[1,16,6,6] b) { c = Conv(a, w) b = Relu(c) }", **weights)
    path = engine.compile(submodel, **ASCEND_910B4, **ORIGIN).save(tmp_path / "part")
    text = "g (float[1,3,8,8] x) => (float[] y) {{ t = Tanh(x) {} y = Sigmoid(b) }}"
    outer = parse_model(text.format("b = acme.Backbone(t)"))
    inlined = parse_model(text.format("c = Conv(t, w) b = Relu(c)"), **weights)
    compilation = engine.compile(outer, precompiled={"acme::Backbone": path}, **ASCEND_910B4)
    feeds = {"x": generate_normal(1, 3, 8, 8)}
    assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(inlined, feeds)) < 1e-3
    dtypes = {
        node.op: node.outputs[0].dtype.name
        for node in compilation.graph.iter_all_nodes()
        if node.op in ("Conv", "Tanh")
    }
    assert dtypes == {"Tanh": "float16", "Conv": "float32"}
    arguments = ["run", save_model(outer, tmp_path / "m.onnx"), f"--precompiled=b={path}"]
    assert stagescope(*arguments, "--soc_version=Ascend910B4").status == 0
    assert "was compiled for Ascend910B4" in stagescope(*arguments).err
    assert (
        "it was compiled for float32 [1,3,8,8]"
        in stagescope(*arguments, "--soc_version=Ascend910B4", "--input_shape=x:2,3,8,8").err
    )
    stagescope("compile", "upsampler", "--out_nodes=/features/Conv:0", "--output", tmp_path / "first")
    assert stagescope("run", "upsampler", f"--precompiled=/features/Conv={tmp_path / 'first'}").status == 0


def test_large_equal_weights_are_deduplicated(tmp_path):
    w = generate_normal(64, 64)
    other = generate_normal(64, 64)
    other[-1, -1] += 1
    text = "g (float[2,64] x) => (float[] y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    onnx.save(parse_model(text, u=w, v=w, w=other), tmp_path / "m.onnx")
    assert [
        node.name for node in compile_and_verify(str(tmp_path / "m.onnx")).history["prepare"].graph if node.weight
    ] == [
        "u",
        "w",
    ]
