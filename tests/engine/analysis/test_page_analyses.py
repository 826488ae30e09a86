"""The analyses behind the Timeline, Streams, Memory and Layout pages and the inspector, against hand calculations."""

from dataclasses import replace

import numpy as np
import pytest

import engine
from engine.analysis.diff.op_counts import OpTypeCount, count_op_types, count_parameters
from engine.analysis.history.pins import Pin, find_legal_pins
from engine.analysis.memory.blocks import BlockIndex
from engine.analysis.memory.padding import compute_padding_bytes
from engine.analysis.performance.kernel_matching import compute_matched_times_us
from engine.analysis.performance.roofline import compute_roofline
from engine.analysis.performance.stream_summary import StreamSummary, compute_stream_summary
from engine.analysis.performance.time_totals import (
    TypeTotal,
    compute_idle_us,
    compute_kernel_totals,
    compute_task_totals,
    compute_type_totals,
)
from engine.artifact import build_artifact
from engine.emulator.timing.trace import Slot, Trace
from engine.ir.tensor import FLOAT16, NC1HWC0, TensorDesc
from engine.target.storage_formats import to_blocked_desc
from tests.support.models import parse_model


@pytest.fixture(scope="module")
def compilation():
    """One 1x1 convolution. Its kernels are Cast, TransData, Conv, TransData and Cast."""
    text = "g (float[1,3,8,8] x) => (float[1,32,8,8] y) { [conv] y = Conv(x, w) }"
    return engine.compile(parse_model(text, w=np.ones((32, 3, 1, 1), np.float32)))


@pytest.fixture(scope="module")
def conv_task(compilation):
    return find_kernel_task(compilation, "Conv")


@pytest.fixture(scope="module")
def cast_task(compilation):
    return find_kernel_task(compilation, "Cast")


@pytest.fixture(scope="module")
def trace(conv_task, cast_task):
    """The Conv runs for 4 µs and for 2 µs. The Cast runs for 2 µs, of which 1 µs overlaps the Conv."""
    return Trace(slots=[Slot(conv_task, 0, 4), Slot(cast_task, 3, 5), Slot(conv_task, 8, 10)], end_us=10)


def find_kernel_task(compilation, op):
    return next(task for task in compilation.plan.tasks if task.kind == "kernel" and task.node.op == op)


def test_roofline(compilation, conv_task):
    chip = replace(compilation.options.chip, cube_cores=8, megahertz=1000, memory_rate=16, l2_rate=64)
    roofline = compute_roofline(compilation.trace, chip)
    assert roofline.main_memory_roof.peak_tops == pytest.approx(65.536)  # 2 * 16^3 * 8 cores * 1 GHz
    assert roofline.main_memory_roof.compute_limit_tops(10) == pytest.approx(1.28)  # 10 * 16 bytes * 8 cores * 1 GHz
    assert roofline.main_memory_roof.compute_limit_tops(1e4) == pytest.approx(65.536)
    assert roofline.l2_roof.ridge_operations_per_byte == pytest.approx(128)  # 2 * 16^3 / 64

    (point,) = (point for point in roofline.points if point.uses_cube)
    assert point.node.id == conv_task.node.id
    # The 3 input channels are padded to 16. The input, the weight and the output are float16.
    operation_count = 2 * 64 * 16 * 32
    moved_bytes = 2 * (64 * 16 + 16 * 32 + 64 * 32)
    assert point.operations_per_byte == pytest.approx(operation_count / moved_bytes)


def test_task_and_type_totals(compilation, trace):
    task_totals = compute_task_totals(trace, compilation.options.chip)
    assert [(total.first_start_us, total.total_us, total.run_count) for total in task_totals] == [(0, 6, 2), (3, 2, 1)]
    fused_total = replace(task_totals[1], type_name="Conv2D+Relu")
    assert compute_type_totals([*task_totals, fused_total]) == [
        TypeTotal("Conv2D", total_us=8, run_count=3, share=0.8),
        TypeTotal("Cast", total_us=2, run_count=1, share=0.2),
    ]
    assert compute_type_totals([]) == []


def test_kernel_totals_and_idle_time(trace, conv_task):
    totals = compute_kernel_totals(trace)
    assert (totals.run_count, totals.total_us, totals.conversion_us, totals.slowest_us) == (3, 8, 2, 4)
    assert totals.slowest_node is conv_task.node
    assert compute_idle_us(trace) == 3


def test_matched_times_are_sums_of_means(trace, conv_task, cast_task):
    assert compute_matched_times_us(trace, {conv_task.node.id: 7}) == {7: 3}
    assert compute_matched_times_us(trace, {conv_task.node.id: 7, cast_task.node.id: 7}) == {7: 5}


def test_all_kernels_of_one_stream_are_critical(compilation):
    assert compute_stream_summary(compilation.plan, compilation.trace) == StreamSummary(1, 0, 0, 0, 5, 5)


def test_op_and_parameter_counts(compilation):
    source_graph = compilation.history[0].graph
    assert count_op_types(source_graph, compilation.graph, lambda node: node.op) == [
        OpTypeCount("Cast", 0, 2),
        OpTypeCount("TransData", 0, 2),
        OpTypeCount("Conv", 1, 1),
    ]
    assert count_parameters(source_graph, source_graph) == 32 * 3


def test_padding_and_alignment(compilation):
    padding_bytes = (16 - 3) * 64 * 2
    assert (
        compute_padding_bytes(to_blocked_desc(TensorDesc.from_origin(FLOAT16, (1, 3, 8, 8)), NC1HWC0)) == padding_bytes
    )
    node = find_kernel_task(compilation, "TransData").node
    block_index = BlockIndex(build_artifact(compilation), compilation.trace)
    (block,) = block_index.find_blocks(node)
    usage = block_index.compute_usage(block, node)
    assert usage.padding_bytes == padding_bytes
    assert usage.alignment_bytes == 512  # 2,048 bytes and 32 extra bytes are rounded up to 2,560


@pytest.mark.parametrize(
    ("precision_mode", "other_dtype"), [("force_fp16", "float32"), ("must_keep_origin_dtype", "float16")]
)
def test_legal_pins_exclude_the_current_dtype(precision_mode, other_dtype):
    model = parse_model("g (float[4,4] x) => (float[4,4] y) { [tanh] y = Tanh(x) }")
    compilation = engine.compile(model, precision_mode=precision_mode)
    history, chip = compilation.history, compilation.options.chip
    source_nodes = {node.name: node for node in history[0].graph}
    assert find_legal_pins(history, source_nodes["tanh"], chip) == [Pin("pin_dtype", "tanh", other_dtype)]
    assert find_legal_pins(history, source_nodes["x"], chip) == []
