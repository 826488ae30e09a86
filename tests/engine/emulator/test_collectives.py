"""HCCL over several emulated devices."""

import numpy as np
import onnx
import pytest

import engine
from engine.errors import DeviceError
from engine.examples import EXAMPLES
from engine.runtime import Device, submit, synchronize
from tests.support.models import (
    CHIPS,
    ORIGIN,
    compute_max_error,
    generate_normal,
    parse_model,
    run_onnxruntime,
    save_model,
)


def parse_hccl_model(text):
    model = parse_model(text)
    model.opset_import.append(onnx.helper.make_opsetid("hccl", 1))
    return model


def run_on_ranks(models, feeds, **options):
    loaded = [engine.compile(model, **options).load(device=Device(rank)) for rank, model in enumerate(models)]
    requests = [submit(*pair) for pair in zip(loaded, feeds, strict=True)]
    traces = synchronize(requests)
    return [request.outputs for request in requests], list(traces.values())


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("options", "tolerance"), [(ORIGIN, 1e-5), ({}, 0.003), ({"enable_single_stream": True}, 0.003)]
)
def test_tensor_parallel_mlp_matches_unsharded_model(chip, options, tolerance):
    shards = [EXAMPLES[f"parallel_mlp_rank{rank}"].build() for rank in range(2)]
    x = generate_normal(64, 256)
    up, down = ([onnx.numpy_helper.to_array(shard.graph.initializer[index]) for shard in shards] for index in range(2))
    text = (
        "g (float[64,256] x) => (float[64,256] y) { a = MatMul(x, up) b = Relu(a) c = MatMul(b, down) y = Add(c, x) }"
    )
    expected = run_onnxruntime(parse_model(text, up=np.hstack(up), down=np.vstack(down)), {"x": x})
    outputs, traces = run_on_ranks(shards, [{"x": part} for part in np.split(x, 2)], soc_version=chip, **options)
    assert max(compute_max_error(rank_outputs, expected) for rank_outputs in outputs) < tolerance
    assert list(traces[0].lane_names.values()) == [next(iter(traces[0].lane_names.values()))] * 2
    assert {slot.task.stream for slot in traces[1].slots} >= traces[1].lane_names.keys()


@pytest.mark.parametrize("rank_count", [1, 2, 4])
@pytest.mark.parametrize(
    ("call", "compute_expected"),
    [
        ("AllReduce<", lambda rank_inputs, _: sum(rank_inputs)),
        ('AllReduce<reduction="max",', lambda rank_inputs, _: np.max(rank_inputs, 0)),
        ("AllGather<", lambda rank_inputs, _: np.vstack(rank_inputs)),
        (
            'ReduceScatter<reduction="prod",',
            lambda rank_inputs, rank: np.prod(rank_inputs, 0)[rank * 8 // len(rank_inputs) :][: 8 // len(rank_inputs)],
        ),
        ("Broadcast<", lambda rank_inputs, _: rank_inputs[0]),
    ],
)
def test_collective_matches_numpy(call, compute_expected, rank_count, stagescope, tmp_path):
    model = parse_hccl_model(
        f"g (float[8,3] x) => (float[?,3] y) {{ a = Neg(x) y = hccl.{call}rank_size={rank_count}>(a) }}"
    )
    rank_inputs = [generate_normal(8, 3, seed=rank) for rank in range(rank_count)]
    outputs, _ = run_on_ranks([model] * rank_count, [{"x": -x} for x in rank_inputs], **ORIGIN)
    for rank, rank_outputs in enumerate(outputs):
        np.testing.assert_allclose(rank_outputs["y"], compute_expected(rank_inputs, rank), rtol=1e-5)
    result = stagescope("execute", save_model(model, tmp_path / "m.onnx"), "--json", "--requests", 2)
    assert (result.status, len(result.json["models"])) == (0, rank_count)


def test_skipped_collective_is_reported_as_deadlock(stagescope, tmp_path):
    two_collectives = (
        "first = hccl.AllReduce<rank_size=2>(x) second = hccl.AllReduce<rank_size=2>(first) y = Neg(second)"
    )
    one_collective = "second = hccl.AllReduce<rank_size=2>(x) y = Neg(second)"
    models = [
        parse_hccl_model(f"g (float[8] x) => (float[8] y) {{ {body} }}") for body in (two_collectives, one_collective)
    ]
    with pytest.raises(DeviceError, match=r"deadlocked.* Rank 0: stream \d waits in first .HcomAllReduce. for rank 1"):
        run_on_ranks(models, [{"x": generate_normal(8)}] * 2)
    paths = [save_model(model, tmp_path / f"net_rank{rank}.onnx") for rank, model in enumerate(models)]
    result = stagescope("execute", paths[0])
    assert result.status == 2
    assert "waits in second (HcomAllReduce) for rank 0" in result.err


def test_collective_waits_for_slowest_rank():
    softmax_chain = " ".join(f"t{n + 1} = Softmax(t{n})" for n in range(20))
    bodies = [f"t0 = Neg(x) {softmax_chain} y = hccl.AllReduce<rank_size=2>(t20)", "y = hccl.AllReduce<rank_size=2>(x)"]
    _, traces = run_on_ranks(
        [parse_hccl_model(f"g (float[8] x) => (float[8] y) {{ {body} }}") for body in bodies],
        [{"x": generate_normal(8)}] * 2,
    )
    end_times_us = [max(slot.end_us for slot in trace.slots if slot.task.node.name == "y") for trace in traces]
    assert end_times_us[0] == pytest.approx(end_times_us[1], abs=2)


def test_run_rejects_single_rank(stagescope):
    assert "`stagescope execute` run all ranks" in stagescope("run", "parallel_mlp_rank0").err


def test_summary_counts_follow_streams():
    (streams,) = engine.compile("parallel_mlp_rank0").summary()["stream_allocation_summary"].values()
    assert [stream["hccl_followed_stream_num"] for stream in streams] == [0, 1]


def test_saved_ranks_are_discovered_by_file_name(stagescope, tmp_path):
    for rank in range(2):
        engine.compile(f"parallel_mlp_rank{rank}", output=tmp_path / f"mlp_rank{rank}")
    assert "All 2 answers match" in stagescope("execute", tmp_path / "mlp_rank0.stagescope", "--requests", 1).out
