"""Graph dumps and offline models."""

import gzip
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

import engine
from engine.cann import open_files
from engine.cann.plan import build_recorded_plan
from engine.compiler.schedule.hazards import find_hazards
from engine.compiler.schedule.verify import relocate_block
from engine.io.cann.graph_dumps import DumpReader
from engine.io.cann.graphs import StageGraphBuilder
from engine.io.cann.om import GeTask
from engine.io.cann.protobuf_text import TextParser
from engine.io.cann.schema import get_message_classes
from engine.target.chip import DVPP
from tests.support.cann_files import (
    EXPECTED,
    format_attr,
    format_block,
    format_desc,
    format_graph,
    format_op,
    format_string_list,
    get_cann_path,
)
from tests.support.file_mutation import corrupt_bytes

CNN_DUMP_DIRECTORY = "dumps/cnn-compile-2020"
FILES_WITH_PLANS = [
    CNN_DUMP_DIRECTORY,
    "dumps/unet-training",
    "om/a3c_pong_model.om",
    "om/autoencoder.om",
    "om/dd_net.om",
]
CHAIN_OPS = [
    format_op("x", "Data"),
    format_op("a", "Relu", ["x"]),
    format_op("b", "Exp", ["a"]),
    format_op("out", "NetOutput", ["b"]),
]
FUSED_OPS = [
    CHAIN_OPS[0],
    format_op("ab", "Relu", ["x"], format_string_list("_datadump_original_op_names", "a", "b")),
    format_op("out", "NetOutput", ["ab"]),
]


@pytest.mark.parametrize("name", EXPECTED)
def test_inspect_matches_independent_counts(name, stagescope):
    report = stagescope("inspect", get_cann_path(name), "--json").json
    expected = EXPECTED[name]
    report |= {"device_tasks": report.get("rows"), "device_total_us": report.get("total_us")}
    common_keys = expected.keys() & report.keys()
    assert common_keys >= expected.keys() & {
        "nodes",
        "edges",
        "rows",
        "total_us",
        "device_tasks",
        "tasks",
        "match_times",
    }
    for key in common_keys:
        if "total_us" in key:
            assert report[key] == pytest.approx(expected[key], abs=0.002), key
        else:
            assert report[key] == expected[key], key
    if "nodes" in expected:
        assert report["stages"][0]["nodes"] == expected.get("nodes_per_model", [expected["nodes"]])[0]
    assert stagescope("inspect", get_cann_path(name)).status == 0


@pytest.mark.parametrize("name", FILES_WITH_PLANS)
def test_recorded_plans_are_hazard_free_and_match_planners(name):
    report = open_files(get_cann_path(name)).finish().report()
    memory = report["memory"]
    assert report["hazards"] == []
    assert 0.9 <= memory["ge"] / memory["real"] <= 1.1
    assert memory["lower_bound"] <= memory["tight"] <= memory["real"]


def test_hazard_checker_detects_mutations_of_recorded_plan():
    files = open_files(get_cann_path("om/autoencoder.om")).finish()
    plan = files.plan
    input_port = files.graph.inputs[0].get_port()
    input_operands = [next(read for task in plan.tasks for read in task.reads if read.tensor == input_port)]
    assert plan.sizes["feature"] == files.report()["memory_size"]
    assert find_hazards(plan.tasks, input_operands, [], plan.sizes) == []
    tasks_without_events = [task for task in plan.tasks if task.event is None]
    assert {hazard.kind for hazard in find_hazards(tasks_without_events, input_operands, [], plan.sizes)} & {
        "race",
        "unwritten",
    }
    tensor = next(task.writes[0].tensor for task in plan.tasks if task.node.name == "trans_TransData_17")
    relocated_tasks = relocate_block(plan.tasks, tensor, 0)
    assert "overwritten" in {hazard.kind for hazard in find_hazards(relocated_tasks, input_operands, [], plan.sizes)}


def summarize_nodes(path):
    """Return `{name: (op, output descs, producer names)}` for the graph dump at `path`."""
    dumped_graph = open_files(path).finish().graph
    summaries = {}
    for node in dumped_graph:
        output_descs = [] if node.op == "NetOutput" else [str(output) for output in node.outputs]
        producer_names = [dumped_graph.nodes[port.node].name for port in node.inputs if port]
        summaries[node.name] = (node.op, output_descs, producer_names)
    return summaries


def test_proto_and_onnx_dumps_are_equivalent():
    for onnx_path in get_cann_path(CNN_DUMP_DIRECTORY).glob("ge_onnx_*"):
        (proto_path,) = get_cann_path(CNN_DUMP_DIRECTORY).glob(f"ge_proto_{onnx_path.name.split('_')[2]}_*")
        assert summarize_nodes(proto_path) == summarize_nodes(onnx_path)


def test_lineage_is_inferred_through_fusion_and_folding():
    history = open_files(get_cann_path(CNN_DUMP_DIRECTORY)).finish().history
    source_nodes, final_nodes = ({node.name: node for node in history[index].graph} for index in (0, -1))
    fused = final_nodes["conv1_1relu1_1"]
    assert history.find_counterpart(source_nodes["relu1_1"].id, len(history) - 1) == fused.id
    assert history.find_source_node(fused.get_input(1).node).name == "dynamic_const_0"
    assert all(event.reason.startswith("Inferred") for stage in history for event in stage.events)


def test_om_weights_load_from_offsets():
    files = open_files(get_cann_path("om/a3c_pong_model.om")).finish()
    conv = next(node for node in files.graph if node.op == "ge:Conv2D")
    filters = files.graph.nodes[conv.get_input(1).node].weight.load().astype(np.float32)
    assert 0 < np.abs(filters).max() < 10
    assert not filters[..., 1:].any()  # the image has one channel, and the rest of each block is padding


def test_recompilation_matches_ge(stagescope):
    fidelity = stagescope("inspect", get_cann_path(CNN_DUMP_DIRECTORY), "--recompile", "--json").json["fidelity"]
    assert {topic: (counts["real"], counts["ours"], counts["same"]) for topic, counts in fidelity.items()} == {
        "formats": (26, 25, 25), "TransData": (6, 6, 6), "Cast": (2, 2, 2), "groups": (26, 25, 25),
        "streams": (26, 25, 25),
    }  # fmt: skip
    assert fidelity["groups"]["only_real"] == ["concat"]  # the current rules generate no task for it


def test_memoized_parser_matches_protobuf():
    text = get_cann_path(f"{CNN_DUMP_DIRECTORY}/ge_proto_00024_BeforeMultiBatchPass.txt").read_text()
    expected = text_format.Parse(text, get_message_classes()["ModelDef"]())
    assert TextParser().parse(" ".join(text.split()), "ModelDef") == expected
    for op_def in expected.graph[0].op:
        for field in ("src_name", "src_index", "dst_name", "dst_index", "input_name", "has_out_attr", "is_input_const"):
            op_def.ClearField(field)
    assert TextParser().parse(text, "ModelDef") == expected


@pytest.fixture
def dump_directory(tmp_path):
    files = {
        "00000000_graph_1_PreRunBegin": format_graph("net", *CHAIN_OPS),
        "00000001_graph_2_PreRunBegin": format_graph("init", format_op("v", "Variable")),
        "00000002_graph_1_Prepare": format_graph("net", *CHAIN_OPS),
        "00000003_graph_1_OptimizeSubgraph": format_graph(
            "partition0_rank1_new_sub_graph1", format_op("p", "PlaceHolder")
        ),
        "00000004_graph_1_Build": format_graph("mergedGraph", *FUSED_OPS),
    }
    path = tmp_path / "dumps" / "pid_1_deviceid_0"
    path.mkdir(parents=True)
    for name, text in files.items():
        (path / f"ge_proto_{name}.txt").write_text(text)
    return path.parent


def test_each_graph_has_separate_history(dump_directory, stagescope):
    report = stagescope("inspect", dump_directory, "--json").json
    assert [(stage["name"], stage["nodes"], stage["also"]) for stage in report["stages"]] == [
        ("PreRunBegin", 4, ["Prepare"]),
        ("Build", 3, []),
    ]
    assert [part["files"] for part in report["parts"]] == [3, 1, 1]
    assert stagescope("inspect", dump_directory, "--json", "--part", report["parts"][1]["label"]).json["op_types"] == {
        "Variable": 1
    }
    assert (
        "ab does the work of a and b" in stagescope("diff", dump_directory, dump_directory, "--a", "stage=Prepare").out
    )
    assert engine.compile(dump_directory).report()["op_types"].keys() >= {"Relu", "Exp"}


def test_zip_gzip_and_crlf_dumps_are_equivalent(dump_directory, stagescope):
    expected = stagescope("inspect", dump_directory, "--json").json
    for path in list(dump_directory.rglob("*.txt")):
        path.with_suffix(".txt.gz").write_bytes(
            gzip.compress(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        )
        path.unlink()
    assert stagescope("inspect", shutil.make_archive(dump_directory, "zip", dump_directory), "--json").json == expected


def test_stages_load_incrementally(dump_directory):
    next(dump_directory.rglob("*Build.txt")).write_text("graph {\n  op {\n    name: ")
    files = open_files(dump_directory)
    first = next(files.iter_artifacts())
    assert first.history[0].node_count == 4
    assert len(first.notes.get_texts()) == 1
    assert "is truncated" in files.finish().notes.get_texts()[-1]


def test_unknown_ops_and_fields_are_preserved(tmp_path):
    unknown_op = format_op(
        "n", "QuantumMix", ["x"], "priority: 7", format_block("attr_groups", 'name: "g"'), format_attr("fresh", "i: 3"),
        result=format_desc("output", (8, 16), "DT_FLOAT3_E1M1", "placement: 2"),
    )  # fmt: skip
    path = tmp_path / "g.txt"
    path.write_text(format_graph("net", CHAIN_OPS[0], unknown_op))
    node = list(open_files(path).finish().graph)[1]
    assert (node.op, node.attrs["fresh"]) == ("ge:QuantumMix", 3)
    assert "DT_FLOAT3_E1M1" in node.marks["output 0"]
    assert all(
        field in node.marks["unknown fields"]
        for field in ("priority: 7", 'attr_groups { name: "g" }', "output_desc.placement: 2")
    )


def test_subgraphs_and_loops(tmp_path):
    loop = [
        format_op("m", "Merge", ["x", "next"]),
        format_op("next", "NextIteration", ["m"]),
        format_op("if", "If", ["m"], 'subgraph_name: "then"'),
    ]
    path = tmp_path / "g.txt"
    path.write_text(format_graph("net", CHAIN_OPS[0], *loop) + format_graph("then", *CHAIN_OPS))
    stage = open_files(path).finish().history[0]
    nodes = {node.name: node for node in stage.graph}
    assert (stage.node_count, len(nodes["if"].subgraphs["then"])) == (8, 4)
    assert nodes["m"].marks["edges not drawn"] == ("next:0",)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda data: data[:80] + b"\1" + data[81:], "is encrypted"),
        (lambda data: data[:5000], "is truncated"),
        (lambda data: b"PK" + data, "not an offline model"),
        (lambda data: data[:320] + bytes(range(255, 0, -1)) * 20 + data[5420:], "is damaged"),
    ],
)
def test_invalid_om_is_rejected(corrupt, expected_message, stagescope, tmp_path):
    (tmp_path / "m.om").write_bytes(corrupt(get_cann_path("om/a3c_pong_model.om").read_bytes()))
    result = stagescope("inspect", tmp_path / "m.om")
    assert (result.status, expected_message in result.err) == (2, True)


CORRUPTION_SAMPLES = [
    "om/dynamic_and_static_graph_without_unfold.om", "om/a3c_pong_model.om", "msprof/as-strided/op_summary.csv",
    f"{CNN_DUMP_DIRECTORY}/ge_proto_00037_Build.txt",
    f"{CNN_DUMP_DIRECTORY}/ge_onnx_00001_graph_0_BeforeSummaryHandle.pbtxt",
    "msprof/mlp-2026/msprof_20260601142439.json", "dumps/fusion-result/concatenated/fusion_result.json",
]  # fmt: skip


@pytest.mark.parametrize("name", CORRUPTION_SAMPLES)
def test_corrupted_file_opens_or_reports_one_error(name, stagescope, tmp_path):
    path = tmp_path / get_cann_path(name).name
    data = get_cann_path(name).read_bytes()
    for seed in range(12):
        path.unlink(missing_ok=True)
        path.write_bytes(corrupt_bytes(data, seed))
        result = stagescope("inspect", path)
        assert result.status == 0 or result.err.count("\n") == 1


def test_tasks_of_unemulated_engines_are_listed(tmp_path):
    decode = format_op(
        "decode", "DecodeJpeg", ["x"], "id: 1", format_attr("_ge_attr_op_kernel_lib_name", 's: "dvpp_ops_kernel"')
    )
    path = tmp_path / "g.txt"
    path.write_text(format_graph("net", CHAIN_OPS[0], decode))
    files = open_files(path)
    builder = StageGraphBuilder()
    dumped_graph = builder.build_graph(DumpReader().read(files.part.files[0]))
    ge_tasks = [GeTask(99, 0, 0, None), GeTask(29, 0, 0, None)]
    tasks = build_recorded_plan(dumped_graph, builder.records, ge_tasks, files.options.chip).plan.tasks
    assert [task.title for task in tasks] == ["decode", "FFTS+ task"]
    assert tasks[0].node.engine == DVPP


def test_ge_onnx_float_list_attribute_is_read(tmp_path):
    path = tmp_path / "ge_onnx_00001_graph_0_Build.pbtxt"
    scales = format_block("attribute", 'name: "scales"', "floats: 0.5", "floats: 2", "type: FLOATS")
    node = format_block("node", 'output: "resize:0"', 'name: "resize"', 'op_type: "ge:Upsample"', scales)
    path.write_text(format_block("graph", node, 'name: "net"'))
    (resize,) = open_files(path).finish().graph
    assert resize.attrs["scales"] == (0.5, 2.0)
