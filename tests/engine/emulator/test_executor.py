"""Loading, the argument table, the modes of execution, and variables."""

import json

import numpy as np
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.errors import DeviceError, InputError, OptionError
from engine.examples import EXAMPLES
from engine.runtime import Device, submit, synchronize
from tests.support.models import (
    CHIPS,
    ORIGIN,
    compute_max_error,
    generate_normal,
    generate_random_model,
    parse_model,
    run_onnxruntime,
    save_model,
)

CNN = EXAMPLES["residual_cnn"].build()
IMAGE = {"image": generate_normal(1, 3, 64, 64)}
DENSE = parse_model("g (float[2,8] x) => (float[2,8] y) { p = MatMul(x, w) y = Tanh(p) }", w=generate_normal(8, 8))
SUM = parse_model("g (float[4] a, float[4] b, float[4] c) => (float[4] y) { p = Add(a, b) y = Mul(p, c) }")
SUM_FEEDS = {name: generate_normal(4, seed=seed) for seed, name in enumerate("abc")}


def get_phase(trace, name):
    return next(runtime_phase for _, runtime_phase in trace.phases if runtime_phase.name == name)


def test_load_copies_weights_and_sinks_all_tasks():
    compilation = engine.compile(CNN)
    phases = {load_phase.name: load_phase for load_phase in compilation.load().load_phases}
    assert list(phases) == ["InitMdlMem", "InitIoNodes", "InitAllNodes", "DoTaskSink"]
    assert phases["InitMdlMem"].size_bytes == compilation.summary()["const_memory_size"]
    assert phases["DoTaskSink"].size_bytes == 8 * len(compilation.load().arguments.arguments)


def test_only_changed_buffers_patch_argument_slots():
    model = engine.compile(CNN).load()
    expected = run_onnxruntime(CNN, IMAGE)
    x = model.buffer("image", IMAGE["image"])
    y = model.buffer("logits")
    model.run({"image": x}, outputs={"logits": y})
    assert len(model.refresh.patched) == len(model.arguments.arguments)
    y.poison()
    trace = model.execute({"image": x}, outputs={"logits": y}).trace
    assert model.refresh[:3] == (0, [], 0)
    assert get_phase(trace, "CopyMdlData").size_bytes == get_phase(trace, "CopyOutputData").size_bytes == 0
    assert compute_max_error({"logits": y.read()}, expected) < 0.003
    other_buffer = model.buffer("image", IMAGE["image"])
    x.poison()
    assert compute_max_error(model.run({"image": other_buffer}, outputs={"logits": y}), expected) < 0.003
    assert [model.arguments.arguments[slot].allocation.name for slot in model.refresh.patched] == ["image"]


def test_tasks_read_addresses_from_argument_table():
    model = engine.compile(DENSE).load()
    first, second = (model.buffer("x", generate_normal(2, 8, seed=seed)) for seed in (0, 1))
    model.run({"x": first})
    model.arguments.addresses = [0 if address == first.address else address for address in model.arguments.addresses]
    with pytest.raises(DeviceError, match="address 0x0"):
        model.run({"x": first})
    assert compute_max_error(model.run({"x": second}), run_onnxruntime(DENSE, {"x": second.read()})) < 0.003


@pytest.mark.parametrize("seed", range(15))
def test_feature_memory_moves_between_runs(seed):
    source, feeds = generate_random_model(seed)
    compilation = engine.compile(source, feature_base_refreshable=1, **ORIGIN)
    model = compilation.load()
    summary = compilation.summary()
    expected = run_onnxruntime(source, feeds)
    model.set_feature_memory(model.device.malloc(summary["fixed_feature_memory_size"]), is_fixed=True)
    model.memory.arenas["feature"].fill(255)
    results = []
    for _ in range(3):
        arena = model.device.malloc(summary["refreshable_feature_memory_size"])
        model.set_feature_memory(arena)
        results.append(model.run(feeds))
        assert arena.data.any() or not len(arena.data)
        arena.poison()
    assert (model.memory.arenas["feature"] == 255).all()
    np.testing.assert_equal(results[1:], results[:-1])
    assert compute_max_error(results[-1], expected) < 1e-4


def test_invalid_device_buffers_are_rejected():
    model = engine.compile(CNN).load()
    with pytest.raises(InputError, match="has 8 bytes, but"):
        model.run({"image": model.device.malloc(8)})
    with pytest.raises(InputError, match="on another device"):
        model.run({"image": Device().malloc(1 << 20)})
    model.run(IMAGE)
    with pytest.raises(OptionError, match="feature_base_refreshable"):
        model.set_feature_memory(model.device.malloc(1 << 24))


def test_input_used_as_output_is_copied():
    model = engine.compile(
        parse_model("g (float[4] x) => (float[4] x, float[4] y, float[4] z) { y = Neg(x) z = Identity(y) }")
    ).load()
    x = model.buffer("x", [1, 2, 3, 4])
    outputs = {name: model.buffer(name) for name in "xyz"}
    model.run({"x": x}, outputs=outputs)
    assert [buffer.read().tolist() for buffer in (x, *outputs.values())] == [[1, 2, 3, 4]] * 2 + [[-1, -2, -3, -4]] * 2


def test_frozen_input_is_bound_once():
    model = engine.compile(SUM, **ORIGIN).load()
    model.freeze("c", model.buffer("c", SUM_FEEDS["c"]))
    assert (
        compute_max_error(model.run({name: SUM_FEEDS[name] for name in "ab"}), run_onnxruntime(SUM, SUM_FEEDS)) < 1e-6
    )


@pytest.mark.parametrize(
    ("options", "copies", "policy"),
    [({}, "1 copy", 0), ({"input_fusion_size": 0}, "3 copies", 0), ({"host_input_indexes": "0,1,2"}, "0 copies", 1)],
)
def test_small_host_inputs_share_one_copy(options, copies, policy):
    model = engine.compile(SUM, **ORIGIN, **options).load()
    model.run(dict.fromkeys(SUM_FEEDS, np.zeros(4)))
    execution = model.execute(SUM_FEEDS)
    assert get_phase(execution.trace, "CopyMdlData").text.startswith(copies)
    assert model.refresh.policy == policy
    assert compute_max_error(execution.outputs, run_onnxruntime(SUM, SUM_FEEDS)) < 1e-6


def test_queued_requests_complete_in_order():
    model = engine.compile(DENSE, **ORIGIN).load()
    inputs = generate_normal(1000, 2, 8)
    completed = []
    requests = [submit(model, {"x": x}, "queue", listener=completed.append) for x in inputs]
    synchronize(requests)
    assert completed == requests
    assert (np.diff([request.end_us for request in requests]) > 0).all()
    weight = generate_normal(8, 8)
    np.testing.assert_allclose([request.outputs["y"] for request in requests], np.tanh(inputs @ weight), atol=1e-5)
    assert compute_max_error(requests[-1].outputs, run_onnxruntime(DENSE, {"x": inputs[-1]})) < 1e-5


def test_queue_mode_is_fastest_and_mode_is_fixed():
    compilation = engine.compile(CNN)
    end_times_us = {}
    for mode in ("sync", "async", "queue"):
        model = compilation.load()
        requests = [submit(model, IMAGE, mode) for _ in range(20)]
        synchronize(requests)
        end_times_us[mode] = requests[-1].end_us
    assert end_times_us["queue"] < end_times_us["async"] < end_times_us["sync"]
    with pytest.raises(OptionError, match="runs in queue mode"):
        model.run(IMAGE)


def test_latency_increases_under_overload(stagescope):
    slow, fast = (
        stagescope("execute", "residual_cnn", "--json", "--rate", rate).json["models"][0] for rate in (1000, 1e5)
    )
    assert slow["requests_per_second"] == pytest.approx(1000, rel=0.01)
    assert fast["latency_us"]["p99"] > 5 * slow["latency_us"]["p99"]


def test_higher_priority_model_finishes_first():
    compilation = engine.compile("upsampler")
    end_times_us = []
    feeds = generate_inputs(compilation.history["prepare"].graph)
    for priorities in ((0, 7), (7, 0)):
        device = Device()
        models = [compilation.load(device=device) for _ in priorities]
        models[0].priority, models[1].priority = priorities
        requests = [submit(model, feeds) for model in models]
        synchronize(requests)
        end_times_us.append([request.end_us for request in requests])
        np.testing.assert_equal(requests[0].outputs, requests[1].outputs)
    assert end_times_us[0][0] < end_times_us[0][1]
    assert end_times_us[1][1] < end_times_us[1][0]


def test_timeout_reports_blocked_stream_and_next_run_recovers():
    compilation = engine.compile("branchy_net")
    model = compilation.load()
    feeds = {"image": generate_normal(1, 3, 48, 48)}
    wait = max(
        (slot for slot in compilation.trace.slots if slot.task.kind == "event_wait"),
        key=lambda slot: slot.end_us - slot.start_us,
    )
    with pytest.raises(
        DeviceError,
        match=rf"timed out .* {wait.task.stream} waits for event {wait.task.event}, which stream \d records after",
    ):
        model.run(feeds, timeout_ms=(wait.start_us + wait.end_us) / 2000)
    execution = model.execute(feeds)
    assert get_phase(execution.trace, "RecoverModel").size_bytes
    assert compute_max_error(execution.outputs, run_onnxruntime(EXAMPLES["branchy_net"].build(), feeds)) < 0.003


@pytest.mark.parametrize("chip", CHIPS)
def test_variable_persists_in_consumer_format(chip):
    source = EXAMPLES["running_average"].build()
    state = np.zeros((1, 16, 32, 32), np.float32)
    compilation = engine.compile("running_average", soc_version=chip)
    assert compilation.plan.inputs["state"].desc.storage_format == "NC1HWC0"
    assert compilation.trace.end_us < compilation.variant(optimization_switch="VariableOpPass:off").trace.end_us
    model = compilation.load()
    for seed in range(4):
        frame = generate_normal(1, 16, 32, 32, seed=seed)
        expected = run_onnxruntime(source, {"frame": frame, "state": state})
        assert compute_max_error(model.run({"frame": frame}), expected) < 0.003
        state = expected["next_state"]
    consumer = parse_model("g (float[1,16,32,32] state) => (float[1,16,32,32] y) { y = Neg(state) }")
    other = engine.compile(consumer, variables="state", **ORIGIN).load(device=model.device)
    assert "TransAllData" in [load_phase.name for load_phase in other.load_phases]
    assert compute_max_error(other.run({}), {"y": -state}) < 0.003


def test_aborted_run_preserves_variables():
    model = engine.compile("running_average").load()
    feeds = {"frame": generate_normal(1, 16, 32, 32)}
    model.run(feeds)
    before = model.device.variables["state"].read()
    with pytest.raises(DeviceError):
        model.run(feeds, timeout_ms=0.03)
    np.testing.assert_equal(model.device.variables["state"].read(), before)


def test_external_weights_are_loaded_once_per_device():
    device = Device()
    models = [
        engine.compile(CNN, external_weight=1, **options).load(device=device)
        for options in ({}, {"enable_single_stream": True})
    ]
    # Small weights stay embedded in each model.
    assert models[1].load_phases[0].size_bytes < models[0].load_phases[0].size_bytes / 5
    assert max(compute_max_error(model.run(IMAGE), run_onnxruntime(CNN, IMAGE)) for model in models) < 0.003


def test_tiling_sink_keeps_graph_static():
    host, sunk = (engine.compile("cached_attention", tiling_schedule_optimize=flag, **ORIGIN) for flag in (0, 1))
    assert (host.plan.is_dynamic, sunk.plan.is_dynamic) == (True, False)
    feeds = generate_inputs(sunk.history["prepare"].graph) | {"position": np.int32([40, 15])}
    query_weight, output_weight = (
        node.weight.load() for node in host.imported_graph if node.weight and node.outputs[0].origin_shape == (32, 32)
    )
    mask = np.arange(64) <= feeds["position"][:, None, None, None]
    scores = np.exp(feeds["token"] @ query_weight @ feeds["keys"].swapaxes(2, 3) / 32**0.5) * mask
    expected = {"y": np.float32(scores / scores.sum(-1, keepdims=True) @ feeds["values"] @ output_weight)}
    runs = [compilation.load().execute(feeds) for compilation in (host, sunk)]
    assert max(compute_max_error(run.outputs, expected) for run in runs) < 1e-5
    assert runs[0].trace.counts["D2H"] > runs[1].trace.counts["D2H"]


def test_random_ops_use_dsa_when_available():
    engines = [
        {node.engine for node in engine.compile("noisy_layer", soc_version=chip).graph if "Random" in node.op}
        for chip in CHIPS
    ]
    assert engines == [{engine.target.chip.AI_CPU}, {engine.target.chip.DSA}]
    y = engine.compile("noisy_layer", soc_version=CHIPS[1]).load().run({"x": np.zeros((256, 512), np.float32)})["y"]
    assert y.std(axis=0).mean() == pytest.approx(0.1, rel=0.02)


def test_kernel_prints_are_written_to_dump_directory(stagescope, tmp_path):
    (tmp_path / "ops.py").write_text(
        "from engine.plugin import custom_op, kernel_print\n"
        "@custom_op('acme::Chatty')\ndef chatty(x):\n    kernel_print('size', x.size)\n    return x\n"
    )
    path = save_model(parse_model("g (float[4] x) => (float[4] y) { y = acme.Chatty(x) }"), tmp_path / "m.onnx")
    result = stagescope("run", path, "--plugin", tmp_path / "ops.py", "--dump", tmp_path / "d", "--steps", 2, "--json")
    assert result.json["printed"] == ["y: size 4"]
    assert (tmp_path / "d/print.log").read_text() == "step 0, y: size 4\nstep 1, y: size 4\n"


@pytest.mark.parametrize("name", [name for name, example in EXAMPLES.items() if example.is_listed])
def test_every_example_serves_requests(name, stagescope, tmp_path):
    result = stagescope(
        "execute", name, "--requests", 2, "--json", "--tolerance", 0.03, "--profile", tmp_path / "t.json"
    )
    assert result.status == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == set(range(len(result.json["models"])))


@pytest.mark.parametrize("execution", ["sync", "async", "queue"])
@pytest.mark.parametrize("buffers", ["host", "same", "fresh"])
@pytest.mark.parametrize("name", ["running_average", "geared_cnn", "parallel_mlp_rank0"])
def test_all_execution_and_buffer_modes_match_reference(name, buffers, execution, stagescope):
    arguments = "--execution", execution, "--buffers", buffers, "--feature_memory", "moved", "--abort_us", 40
    result = stagescope("execute", name, "--requests", 5, *arguments)
    assert (result.status, result.err) == (0, "")
    assert "the next recovered" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("residual_cnn --requests 0", "requests cannot be 0"),
        ("residual_cnn --execution later", "Give auto, sync, async or queue"),
        ("residual_cnn --priorities 0,1", "one number for each model"),
        ("residual_cnn --priorities 9", "from 0, the highest, to 7"),
        ("candidate_filter --execution queue", "only the mode sync"),
        ("candidate_filter --buffers same", "buffers does not apply"),
        ("residual_cnn --variables nothing", "the model's inputs are image"),
    ],
)
def test_invalid_workload_is_rejected(arguments, message, stagescope):
    result = stagescope("execute", *arguments.split())
    assert result.status == 2
    assert message in result.err


def test_command_line_models_share_external_weights(stagescope):
    result = stagescope("execute", "residual_cnn", "geared_cnn", "--external_weight", 1, "--requests", 1)
    assert (result.status, result.out.count("Another model has loaded")) == (0, 1)
