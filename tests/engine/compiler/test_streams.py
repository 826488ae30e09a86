"""Stream assignment, its events, and the stream reports."""

import itertools
import shutil
import subprocess

import networkx as nx
import numpy as np
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.performance.critical_path import find_critical_path
from engine.compiler.schedule.streams.assignment import STREAM_PASSES
from engine.examples import EXAMPLES
from engine.plugin import stream_pass
from tests.support.models import (
    CHIPS,
    STREAM_MODES,
    assert_interleavings_match,
    compute_max_error,
    generate_normal,
    parse_model,
    run_onnxruntime,
)

FEEDS = {"image": generate_normal(1, 3, 48, 48)}


def compile_branchy_net(mode="", **options):
    return engine.compile("branchy_net", multi_stream_parallel_mode=mode, **options)


def get_streams_by_name(compilation):
    return {node.name: compilation.plan.streams[node.id] for node in compilation.plan.kernels}


def assert_matches_onnxruntime(compilation):
    assert (
        compute_max_error(compilation.load().check(FEEDS), run_onnxruntime(EXAMPLES["branchy_net"].build(), FEEDS))
        < 0.003
    )


@pytest.fixture
def small_stream_depth_chip(tmp_path):
    path = tmp_path / "shallow.toml"
    path.write_text('base = "Ascend310P3"\nstream_depth = 36\n')
    return path


@pytest.mark.parametrize("options", STREAM_MODES, ids=str)
@pytest.mark.parametrize("planner", ["ge", "tight"])
def test_stream_modes_are_independent_of_interleaving(options, planner):
    compilation = engine.compile("branchy_net", memory_planner=planner, **options)
    assert_interleavings_match(compilation, FEEDS)
    assert_matches_onnxruntime(compilation)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("mode", ["LoadBalance", "MainStream"])
def test_modeled_time_decreases_with_stream_count(mode, chip):
    single_stream_us, *multi_stream_us = (
        compile_branchy_net(f"{mode}:{limit}", soc_version=chip).trace.end_us for limit in (1, 2, 4, 8)
    )
    assert single_stream_us > 1.2 * multi_stream_us[0] > 1.2 * multi_stream_us[2]
    assert multi_stream_us[1] < 1.01 * multi_stream_us[0], "GE's scores count nodes, so a step may only add an event"


def test_streams_share_the_cores():
    """If each MatMul uses all cube cores, a second stream saves only the launch overhead."""
    text = "g (float16[2048,2048] a, float16[2048,2048] b) => (float16[2048,2048] y, float16[2048,2048] z)"
    model = parse_model(text + "{ y = MatMul(a, a)\n z = MatMul(b, b) }")
    single_stream, two_streams = (
        engine.compile(model, stream_max_parallel_num=f"AIcoreEngine:{count}") for count in (1, 2)
    )
    assert two_streams.plan.stream_count == 2
    assert 0.9 * single_stream.trace.end_us < two_streams.trace.end_us < single_stream.trace.end_us


def test_stream_assignments_and_events_have_reasons():
    compilation = compile_branchy_net("LoadBalance:4")
    events = compilation.history["stream_assignment"].events
    explained_ids = {node for event in events if event.reason.startswith("Stream ") for node in event.nodes}
    assert explained_ids == set(compilation.plan.streams)
    assert sum(event.rule == "InsertSyncEvents" for event in events) == compilation.plan.sync_count > 4


def test_event_is_redundant_iff_implied_by_other_edges():
    redundancy_flags = []
    for labels in ("*3x3*=a;*5x5*=b;*pool*=c", "*1=a;*3=b;*Relu=c;*Pool=d", "*Cast*=a;*TransData*=b;*l2*=c"):
        plan = compile_branchy_net(user_stream_label=labels).plan
        stream_edges = []
        for stream_id in range(plan.stream_count):
            kernel_ids = [kernel_id for kernel_id, stream in plan.streams.items() if stream == stream_id]
            stream_edges.extend(itertools.pairwise(kernel_ids))
        for sync in plan.syncs:
            other_edges = nx.DiGraph(
                [*stream_edges, *((other.sender, other.receiver) for other in plan.syncs if other != sync)]
            )
            other_edges.add_nodes_from(plan.streams)
            assert sync.is_redundant == nx.has_path(other_edges, sync.sender, sync.receiver)
            redundancy_flags.append(sync.is_redundant)
    assert set(redundancy_flags) == {True, False}


@pytest.mark.parametrize(
    "text",
    [
        b"/mixed.0/pool/*=side\n/stem/Conv=first\n",
        b"\xef\xbb\xbf# labels\r\n\r\n /mixed.0/pool/* = side \r\n/stem/Conv=first",
    ],
)
def test_stream_labels_from_file_match_dict(text, tmp_path):
    path = tmp_path / "labels.cfg"
    path.write_bytes(text)
    compilation = compile_branchy_net(stream_label_file=path)
    streams = get_streams_by_name(compilation)
    assert streams == get_streams_by_name(
        compile_branchy_net(user_stream_label={"/mixed.0/pool/*": "side", "/stem/Conv": "first"})
    )
    infos = compilation.graph_summary().stream_allocation_summary["branchy_net"]
    assert {info.usr_stream_label: info.all_nodes for info in infos if info.usr_stream_label} == {
        "first": ["/stem/Conv+Relu"],
        "side": ["/mixed.0/pool/MaxPool", "/mixed.0/pool/Conv+Relu"],
    }
    assert_matches_onnxruntime(compilation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multi_stream_parallel_mode": "LoadBalance"}, "N from 1 to 64"),
        ({"multi_stream_parallel_mode": "MainStream:65"}, "N from 1 to 64"),
        ({"multi_stream_parallel_mode": "cv", "enable_single_stream": True}, "cannot go with"),
        ({"user_stream_label": "/stem/Conv"}, "user_stream_label"),
        ({"drop_events": "99"}, "has 4 events"),
        ({"move_blocks": "/stem/Conv+Relu=left"}, "move_blocks"),
    ],
)
def test_invalid_stream_options_are_rejected(options, message):
    with pytest.raises(engine.StagescopeError, match=message):
        engine.compile("branchy_net", **options)


def test_unmatched_stream_label_is_reported():
    assert "nowhere has no effect" in compile_branchy_net(user_stream_label="nowhere=a").assumptions[0]


def test_custom_stream_pass_assigns_streams():
    @stream_pass
    def assign_pool_stream(kernels, streams):
        return {node.name: max(streams.values()) + 1 for node in kernels if node.op == "MaxPool"}

    try:
        compilation = compile_branchy_net()
    finally:
        del STREAM_PASSES["assign_pool_stream"]
    last_stream = compilation.graph_summary().stream_allocation_summary["branchy_net"][-1]
    assert (last_stream.is_assigned_by_stream_pass, last_stream.all_nodes) == (
        True,
        [f"/mixed.{n}/pool/MaxPool" for n in range(3)],
    )
    assert_matches_onnxruntime(compilation)


def test_notifies_replace_events():
    compilation = compile_branchy_net(event="notify")
    assert [compilation.summary()[key] for key in ("event_num", "notify_num")] == [0, 4]
    assert {task.kind for task in compilation.plan.tasks if task.event is not None} == {"notify_record", "notify_wait"}
    assert_matches_onnxruntime(compilation)


@pytest.mark.parametrize("name", ["branchy_net", "refining_loop", "geared_cnn"])
def test_stream_is_split_at_depth_limit(name, small_stream_depth_chip):
    unsplit = engine.compile(name)
    split = engine.compile(name, soc_version=small_stream_depth_chip)
    assert (
        split.plan.stream_count
        == unsplit.plan.stream_count + len(split.plan.all_split_origins)
        > unsplit.plan.stream_count
    )
    input_shapes = unsplit.options.gears[-1].shapes if unsplit.options.gears else {}
    feeds = generate_inputs(unsplit.history["prepare"].graph, input_shapes)
    np.testing.assert_equal(split.load().check(feeds), unsplit.load().run(feeds))
    if name == "branchy_net":
        assert max(np.bincount([task.stream for task in split.plan.tasks])) <= 36 - 27 + 1
        assert (
            split.graph_summary().stream_allocation_summary[name][0].physical_stream_num
            == len(split.plan.all_split_origins) + 1
        )


@pytest.mark.parametrize("mode", ["", "cv", "LoadBalance:4"])
def test_critical_path_spans_trace(mode):
    trace = compile_branchy_net(mode).trace
    path = find_critical_path(trace.slots)
    assert (path[0].start_us, path[-1].end_us) == (0, trace.end_us)
    assert all(current.start_us <= previous.end_us <= current.end_us for previous, current in itertools.pairwise(path))
    assert sum(slot.task.node.op == "LpPool" and slot.task.kind == "kernel" for slot in path) >= 1
    assert len(path) < len(trace.slots)


def test_graph_summary_has_ge_fields(stagescope):
    model = parse_model(
        "g (float[2,8] a, float[4,8] b) => (float[2,8] y, float[4,8] z) { y = Sigmoid(a)\n z = Identity(b) }"
    )
    summary = engine.compile(model, feature_base_refreshable=1).graph_summary()
    assert (summary.is_static, summary.stream_num, summary.event_num) == (True, 1, 0)
    assert (summary.output_shapes, summary.output_dtypes) == ([[2, 8], [4, 8]], ["float32"] * 2)
    assert summary.feature_memory_base_refreshable
    assert summary.feature_memory_size == summary.refreshable_feature_memory_size + summary.fixed_feature_memory_size
    assert vars(summary).keys() <= stagescope("compile", "branchy_net", "--json").json["summary"].keys()


def test_stream_graph_escapes_node_names(stagescope, tmp_path):
    model = EXAMPLES["branchy_net"].build()
    next(node for node in model.graph.node if node.op_type == "LpPool").name = '</td>"; x -> y \\N &'
    source = engine.compile(model).stream_graph()
    assert "&lt;/td&gt;&quot;; x -&gt; y &#92;N &amp;" in source
    assert source.count("label=Event") == 4
    assert stagescope("compile", "branchy_net", "--stream_graph", tmp_path / "s.dot").status == 0
    assert (tmp_path / "s.dot").read_text() == compile_branchy_net().stream_graph()
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=source, text=True, check=True, capture_output=True)
