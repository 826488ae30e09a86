"""CopyFlowLaunchFuse: the rewrite, edge by edge, and the budget at run time."""

import numpy as np
import pytest

import engine
from engine.compiler.lowering.copy_flow import fuse_copies_into_launches
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Node, Port
from engine.ir.tensor import UNKNOWN_TENSOR
from engine.options.compile_options import Options
from tests.support.dynamic_models import generate_candidate_feeds
from tests.support.models import ORIGIN, generate_normal, parse_model, run_onnxruntime

SOURCES = ["stream", "allocator", "data", "size", "shape", "dtype"]


def build_fused_graph(*extra_rows, copy_control_inputs=(), b_type="LaunchKernelWithFlag", b_control_inputs=()):
    """Fuse a copy that two launches share, and return the nodes, input names and control input names by node name.

    Each row is `(name, op, input_names, control_input_names)`.
    """
    rows = [
        *((name, "Source", [], []) for name in [*SOURCES, "binary", "other", "early"]),
        ("TilingA", "CacheableTiling", [], []),
        ("TilingB", "CacheableTiling", [], []),
        ("Copy", "CopyH2D", SOURCES, copy_control_inputs),
        ("A", "LaunchKernelWithHandle", ["stream", "binary", "TilingA", "other", "Copy"], []),
        ("B", b_type, ["stream", "binary", "TilingB", "Copy", "other", "Copy"], b_control_inputs),
        ("Free", "FreeMemory", ["Copy"], ["A", "B", "early"]),
        *extra_rows,
    ]
    ids = {row[0]: index for index, row in enumerate(rows)}
    nodes = [
        Node(
            ids[name],
            name,
            op,
            tuple(Port(ids[source], 0) for source in inputs),
            (UNKNOWN_TENSOR,),
            {"compute_node_index": ids[name]},
            control_inputs=tuple(ids[source] for source in control_inputs),
        )
        for name, op, inputs, control_inputs in rows
    ]
    editor = Editor(Graph.from_nodes("g", nodes))
    fuse_copies_into_launches(editor, Options.parse({}))
    graph = editor.commit()[0]
    inputs = {node.name: [graph.nodes[port.node].name for port in node.inputs] for node in graph}
    control_inputs = {node.name: {graph.nodes[node_id].name for node_id in node.control_inputs} for node in graph}
    return {node.name: node for node in graph}, inputs, control_inputs


def test_shared_copy_is_split_per_launch():
    nodes, inputs, control_inputs = build_fused_graph()
    assert not {"Copy", "Free"} & nodes.keys()
    for launch, index_lists in (("A", ((1,),)), ("B", ((0, 2),))):
        name = f"CopyFlowLaunch_To_{launch}"
        assert inputs[name] == [f"Const_{name}_Num", f"Const_{name}_Index", f"Tiling{launch}", *SOURCES]
        assert (nodes[f"Const_{name}_Num"].weight.load(), nodes[f"Const_{name}_Index"].attrs["lists"]) == (
            1,
            index_lists,
        )
        assert [slot - 3 for slot, source in enumerate(inputs[launch]) if source == name] == list(index_lists[0])
        assert nodes[name].attrs["compute_node_index"] == nodes[launch].attrs["compute_node_index"]
        assert (inputs[f"FreeMemory_{name}0"], control_inputs[f"FreeMemory_{name}0"]) == ([name], {launch, "early"})


def test_control_edges_are_inherited_except_to_own_launches():
    extra_rows = (
        ("late", "Other", [], ["Copy"]),
        ("last", "Other", [], ["Free"]),
        ("dfx", "TilingAppendDfxInfo", ["TilingA"], []),
    )
    _, _, control_inputs = build_fused_graph(*extra_rows, copy_control_inputs=["early"], b_control_inputs=["Copy"])
    copy_names = {"CopyFlowLaunch_To_A", "CopyFlowLaunch_To_B"}
    assert (control_inputs["CopyFlowLaunch_To_A"], control_inputs["CopyFlowLaunch_To_B"]) == (
        {"early", "dfx"},
        {"early"},
    )
    assert control_inputs["B"] == set()
    assert control_inputs["late"] >= copy_names | {"early"}
    assert control_inputs["last"] >= {f"FreeMemory_{name}0" for name in copy_names} | {"A", "B"}


def test_copy_with_non_launch_consumer_is_not_fused():
    nodes, inputs, _ = build_fused_graph(b_type="AicpuLaunchCCKernel")
    assert inputs["A"][-1] == "Copy"
    assert not any(node.op == "CopyFlowLaunch" for node in nodes.values())


@pytest.mark.parametrize(
    ("sizes", "expected_spaces"), [((25, 10, 6), "args feature args"), ((33, 32, 1), "feature args feature")]
)
def test_inputs_over_128_byte_budget_do_not_consume_it(sizes, expected_spaces):
    model = parse_model("g (float[n] a, float[m] b, float[k] c) => (float[?] y) { y = Concat<axis=0>(a, b, c) }")
    feeds = {name: generate_normal(size, seed=size) for name, size in zip("abc", sizes, strict=True)}
    execution = engine.compile(model, input_shape="a:-1;b:-1;c:-1", **ORIGIN).load().execute(feeds)
    (launch,) = (slot.task for slot in execution.trace.slots if slot.task.kind == "kernel")
    assert [operand.space for operand in launch.reads] == expected_spaces.split()
    np.testing.assert_equal(execution.outputs, run_onnxruntime(model, feeds))


def test_copy_fusion_preserves_outputs_and_reduces_copies():
    fused_run, unfused_run = (
        engine.compile("candidate_filter", enable_copy_flow_launch_fuse=is_enabled)
        .load()
        .execute(generate_candidate_feeds(40))
        for is_enabled in (True, False)
    )
    np.testing.assert_equal(fused_run.outputs, unfused_run.outputs)
    copy_counts = [
        sum(slot.task.copy == "H2D" for slot in execution.trace.slots) for execution in (fused_run, unfused_run)
    ]
    assert copy_counts[0] < copy_counts[1]
    assert fused_run.trace.end_us < unfused_run.trace.end_us
    assert fused_run.trace.counts["allocation"] == fused_run.trace.counts["free"] < unfused_run.trace.counts["free"]
