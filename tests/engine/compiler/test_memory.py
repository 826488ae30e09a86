"""The memory planners, block kinds, and the storage offsets of elements."""

import hashlib
import itertools
import random

import numpy as np
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.memory.blocks import iter_memory_blocks
from engine.analysis.memory.usage import (
    compute_live_bytes,
    compute_memory_breakdown,
    explain_no_reuse,
    find_aliasing_blocks,
)
from engine.compiler.schedule.memory import planners
from engine.compiler.schedule.plan import Buffer
from engine.emulator.timing.trace import Trace
from engine.ir.graph import Port
from engine.ir.tensor import C1HWNCOC0, TensorDesc
from engine.ops.registry import OPS
from engine.plugin import custom_op
from engine.target.storage_formats import compute_origin_indexes, compute_storage_offsets, pack, to_blocked_desc
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime

CHAIN = """g (float[64,64] x) => (float[64,64] y) {
    a = Softmax(x)\n b = Tanh(a)\n c = Softmax(b)\n d = Sigmoid(c)\n e = Softmax(d)\n y = Softmax(e) }"""
BLOCK_BYTES = 64 * 64 * 4 + 512


@pytest.mark.parametrize("seed", range(20))
def test_planners_do_not_overlap_live_blocks(seed):
    rng = random.Random(seed)
    requests = []
    for first in range(rng.randint(1, 80)):
        last = first + int(rng.expovariate(0.2))
        requests.append(planners.BlockRequest(512 * rng.choice([1, 2, 3, 8, 40, 41]), first, last, 0, last))
    plans = [planners.plan_tightly(requests), planners.plan_like_ge(requests), planners.plan_without_reuse(requests)]
    for offsets in (
        *plans,
        planners.plan_like_ge(requests, is_memory_priority=True),
        planners._plan_best_fit(requests),
    ):
        for (earlier, earlier_offset), (later, later_offset) in itertools.combinations(
            zip(requests, offsets, strict=True), 2
        ):
            assert (
                earlier.last_position < later.first_position
                or earlier_offset + earlier.size_bytes <= later_offset
                or later_offset + later.size_bytes <= earlier_offset
            )
    sizes = [
        planners.find_peak_usage(requests)[0],
        *(planners.compute_total_bytes(requests, offsets) for offsets in plans),
    ]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize(
    ("options", "block_count"),
    [
        ({}, 2),
        ({"disable_reuse_memory": 1}, 5),
        ({"op_no_reuse_mem": "Tanh,Sigmoid"}, 3),
        ({"input_reuse_mem_indexes": "0"}, 1),
        ({"input_reuse_mem_indexes": "0", "output_reuse_mem_indexes": "0", "enable_inplace": True}, 1),
    ],
)
def test_memory_options_set_feature_size(options, block_count):
    model = parse_model(CHAIN)
    feeds = {"x": generate_normal(64, 64)}
    compilation = engine.compile(model, **ORIGIN, **options)
    assert compilation.plan.sizes["feature"] == block_count * BLOCK_BYTES
    assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(model, feeds)) < 1e-5
    np.testing.assert_equal(feeds["x"], generate_normal(64, 64))


def test_inplace_kernel_overwrites_input_only_at_last_use():
    model = parse_model("""g (float[64,64] x) => (float[64,64] y) {
        a = Softmax(x)\n b = Tanh(a)\n c = Softmax(b)\n d = Add(c, a)\n y = Softmax(d) }""")
    compilation = engine.compile(model, **ORIGIN, enable_inplace=True)
    feeds = {"x": generate_normal(64, 64)}
    tasks = {task.node.op: task for task in compilation.plan.tasks}
    assert tasks["Tanh"].writes[0].offset != tasks["Tanh"].reads[0].offset
    assert tasks["Add"].writes[0].offset == tasks["Add"].reads[0].offset
    assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(model, feeds)) < 1e-5


def test_custom_op_gets_continuous_fixed_address_inputs():
    custom_op("acme::Pair", continuous=["inputs"], fixed_address=True)(lambda a, b: a - b)
    model = parse_model("""g (float[64,64] x) => (float[64,64] y) {
        a = Softmax(x)\n b = Tanh(a)\n c = Softmax(b)\n y = acme.Pair(c, a) }""")
    model.opset_import.add(domain="acme", version=1)
    try:
        compilation = engine.compile(model, **ORIGIN)
        x = generate_normal(64, 64)
        y = compilation.load().check({"x": x})["y"]
    finally:
        del OPS["acme::Pair"]
    first, second = compilation.plan.tasks[-1].reads
    assert second.offset == first.offset + BLOCK_BYTES
    assert compilation.graph_summary().fixed_feature_memory_size >= 2 * BLOCK_BYTES
    model.graph.node[-1].op_type = "Sub"
    model.graph.node[-1].domain = ""
    assert compute_max_error({"y": y}, run_onnxruntime(model, {"x": x})) < 1e-5


@pytest.mark.parametrize("mode", [1, 2])
def test_external_weights_are_written_to_model_directory(mode, stagescope, tmp_path):
    result = stagescope("compile", "residual_cnn", f"--external_weight={mode}", "--output", tmp_path / "m", "--json")
    summary = result.json["summary"]
    embedded_summary = engine.compile("residual_cnn").summary()
    assert summary["const_memory_size"] < embedded_summary["const_memory_size"]
    weights = summary["external_weight_paths"]
    assert len({weight["path"] for weight in weights}) == (len(weights) if mode == 1 else 1) <= len(weights) > 1
    for weight in weights:
        stored = (tmp_path / weight["path"]).read_bytes()[weight["offset"] :][: weight["size"]]
        assert hashlib.sha256(stored).hexdigest() == weight["id"]
    reloaded = engine.compile(tmp_path / "m.stagescope")
    feeds = generate_inputs(reloaded.history["prepare"].graph)
    np.testing.assert_equal(reloaded.load().run(feeds), engine.compile("residual_cnn").load().run(feeds))


def test_out_of_memory_error_reports_excess_bytes():
    model = parse_model(
        "g (float[200000,1] a, float[1,200000] b) => (float[200000,1] y) { wide = Add(a, b)\n"
        "soft = Softmax(wide)\n y = ReduceMax<axes=[1]>(soft) }"
    )
    for node in model.graph.node:
        node.name = node.output[0]
    with pytest.raises(engine.StagescopeError, match=r"does not fit Ascend310P3, by [\d.]+ GiB.* wide \(149.0 GiB\)"):
        engine.compile(model, **ORIGIN).load()


@pytest.mark.parametrize("name", ["residual_cnn", "transformer_block", "refining_loop", "video_net"])
def test_memory_breakdown_sums_to_feature_size(name):
    compilation = engine.compile(name)
    trace = compilation.trace
    breakdown = compute_memory_breakdown(
        trace, {block.tensor: desc for block, _, desc in iter_memory_blocks(compilation, trace) if desc}
    )
    assert min(breakdown) >= 0
    assert sum(breakdown) == trace.feature_bytes >= max(compute_live_bytes(trace))


def test_missed_block_reuse_is_explained():
    spans = [(0, 512, 0, 1), (512, 2048, 0, 1), (2560, 2048, 1, 1), (512, 512, 2, 4), (4608, 1024, 3, 3)]
    blocks = [Buffer(Port(node_id, 0), "feature", *span) for node_id, span in enumerate(spans)]
    trace = Trace(buffers=blocks)
    assert find_aliasing_blocks(trace, blocks[3]) == [blocks[1]]
    assert "No block had been freed" in explain_no_reuse(trace, blocks[2], {})
    explanation = explain_no_reuse(trace, blocks[4], {blocks[2].tensor: 1})
    assert (
        "1 is too small, 1 is reused by another block during its lifetime and 1 is freed on another stream"
        in explanation
    )


@pytest.mark.parametrize(
    ("shape", "storage", "groups"),
    [
        ((3, 5), "ND", 1), ((2, 19, 3, 4), "NC1HWC0", 1), ((19, 3, 4), "NC1HWC0", 1), ((2, 35, 2, 3, 2), "NDC1HWC0", 1),
        ((2, 17, 37), "FRACTAL_NZ", 1), ((18, 35, 2, 3), "FRACTAL_Z", 1), ((35, 18), "FRACTAL_Z", 1),
        ((30, 3, 2, 2), "FRACTAL_Z", 5), ((40, 8, 1, 2), "FRACTAL_Z", 5), ((18, 5, 2, 2, 3), "FRACTAL_Z_3D", 2),
        ((19, 1, 3, 2), C1HWNCOC0, 1),
    ],
)  # fmt: skip
@pytest.mark.parametrize("c0", [16, 32])
def test_storage_offsets_match_packing(shape, storage, groups, c0):
    desc = TensorDesc.from_origin(np.dtype(np.int32), shape)
    if storage != "ND":
        desc = to_blocked_desc(desc, storage, c0, groups)
    values = np.arange(1, np.prod(shape) + 1).reshape(shape)
    stored = pack(values, desc).ravel()
    np.testing.assert_equal(stored[compute_storage_offsets(list(np.indices(shape)), desc)], values)
    origin_indexes = compute_origin_indexes(np.arange(stored.size), desc)
    np.testing.assert_equal(np.where(origin_indexes[0] < 0, 0, values[tuple(origin_indexes)]), stored)
