"""A name from any stage selects the kernels that do its work, in dumps and in breakpoints."""

import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import engine
from engine.analysis.execution.dumping import run_with_dump
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.analysis.history.kernel_names import KernelNames
from engine.analysis.history.successors import TensorSuccessors
from engine.compiler.pipeline import FINAL_STAGE_INDEX
from engine.compiler.rule_registry import RULES
from engine.debugger import Debugger
from engine.errors import DeviceError, OptionError
from engine.examples import EXAMPLES
from engine.io.cann.acl_json import DumpSettings
from engine.io.tensors.files import DumpDirectory
from engine.ir.graph import CONST, DATA, GEAR_SUFFIX, NET_OUTPUT
from engine.ir.marks import VARIABLE
from tests.support.models import CHIPS, ORIGIN, generate_normal, generate_random_model, parse_model, run_onnxruntime
from tests.support.paths import DATA_DIRECTORY
from tests.support.pretrained_models import FIT_FLOAT16, compile_for_feeds, load_pretrained

GRAPH_PATHS = sorted(Path(os.environ.get("STAGESCOPE_GRAPHS", "unset")).glob("*.onnx"))
SAVED_DIRECTORIES = (DATA_DIRECTORY, Path(os.environ.get("STAGESCOPE_SAVED", "unset")))
SAVED_PATHS = [path for directory in SAVED_DIRECTORIES for path in sorted(directory.glob("*.stagescope"))]
# onnxruntime cannot reproduce collectives, random numbers, AIPP or Ascend's own ops.
NO_REFERENCE = ("parallel_mlp_rank0", "parallel_mlp_rank1", "noisy_layer", "camera_cnn", "cached_attention")
# Rounding stays far below this, and an unrelated tensor has a relative error near 1 or above.
TOLERANCE = 0.1


def get_kernels(compilation):
    kernels = (node for plan in compilation.plan.iter_plans() for node in plan.kernels)
    return {node.id: node for node in kernels if not node.bodies}


def find_live_ids(graph):
    live_ids = {graph.output.id}
    for node in reversed(list(graph)):
        if node.id in live_ids:
            live_ids.update(node.get_predecessors(), *map(find_live_ids, node.bodies.values()))
    return live_ids


def assert_every_name_resolves(compilation):
    names = KernelNames(compilation)
    kernels = get_kernels(compilation)
    final = compilation.history[FINAL_STAGE_INDEX]
    replaced_names = {node.name for node in compilation.history[0].all_nodes.values() if node.id not in final.all_nodes}
    for kernel in kernels.values():
        # A kernel that has the name of a decomposed source node may also select that node's other kernels.
        sibling_ids = {
            kernel_id
            for kernel_id in names.resolve_kernels(kernel.name)
            if kernel.name in replaced_names and kernel.name in names.get_source_names(kernels[kernel_id])
        }
        assert names.resolve_kernels(kernel.name) == {kernel.id} | sibling_ids, kernel.name
        for member in kernel.members:
            assert kernel.id in names.resolve_kernels(member.name), member.name
    stages = compilation.history.stages[: FINAL_STAGE_INDEX + 1]
    for name in {node.name for stage in stages for node in stage.all_nodes.values()}:
        if names.find_members(name):
            assert names.resolve_kernels(name) <= kernels.keys(), name
        else:
            with pytest.raises(OptionError, match="has no task on the device: "):
                names.resolve_kernels(name)
    live_ids = find_live_ids(compilation.history[0].graph)
    for source in compilation.history[0].all_nodes.values():
        survivor = final.all_nodes.get(source.id)
        if source.op in (CONST, DATA, NET_OUTPUT) or source.id not in live_ids:
            assert not names.find_members(source.name), source.name
        elif survivor and not survivor.bodies:
            assert names.find_members(source.name) == ([source.id] if final.get_kernel_id(source.id) in kernels else [])
        elif source.op in ("Conv", "BatchNormalization", "MatMul", "Gemm", "Relu", "Softmax"):
            assert names.find_members(source.name), source.name


def run_reference(model, feeds):
    """Return onnxruntime's value for each (node name, output index) of the root graph."""
    tensor_names = {(node.name, index): name for node in model.graph.node for index, name in enumerate(node.output)}
    output_names = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(tensor_names.values()) - output_names)
    values = run_onnxruntime(model, feeds)
    return {key: values[name] for key, name in tensor_names.items()}


def build_initial_variables(compilation):
    variables = (node for node in compilation.history["prepare"].graph.inputs if VARIABLE in node.marks)
    return {node.name: np.zeros(node.outputs[0].origin_shape, node.outputs[0].dtype) for node in variables}


def is_close(actual, expected):
    if actual.size != expected.size:
        return False
    # Attention masks hold the lowest float32, which float16 saturates.
    actual, expected = (np.clip(array.astype(float).ravel(), -6e4, 6e4) for array in (actual, expected))
    return np.linalg.norm(actual - expected) <= TOLERANCE * np.linalg.norm(expected)


def assert_names_select_reference_values(compilation, model, feeds):
    """Compare the outputs of the kernels that each source name selects with onnxruntime's value for that node."""
    reference_feeds = {**build_initial_variables(compilation), **feeds}
    expected = run_reference(model, {info.name: reference_feeds[info.name] for info in model.graph.input})
    values = {}

    def record(node, output, value):
        values[node.get_port(output)] = value.copy()

    compilation.load().execute(feeds, record, member_dump=record)
    names = KernelNames(compilation)
    tensors = TensorSuccessors(compilation.history)
    final = compilation.history[FINAL_STAGE_INDEX]
    source_graph = compilation.history[0].graph
    kernels = get_kernels(compilation)
    matched_names = set()
    sources = [node for node in source_graph if (node.name, 0) in expected and not node.bodies]
    for source in sources:
        for output in range(len(source.outputs)):
            for port in values.keys() & tensors.find_tensors(source.get_port(output), 0):
                assert is_close(values[port], expected[source.name, output]), source.name
    # A node without an output of its own must be in a kernel that computes one of its consumers' outputs.
    kernel_ids = {node.id: set(map(final.get_kernel_id, names.find_members(node.name))) for node in source_graph}
    for source in reversed([node for node in sources if kernel_ids[node.id]]):
        selected = [
            node for kernel_id in kernel_ids[source.id] for node in (kernels[kernel_id], *kernels[kernel_id].members)
        ]
        outputs = [values.get(node.get_port(index)) for node in selected for index in range(len(node.outputs))]
        consumers = [node for node in sources if source.id in node.get_predecessors()]
        has_output = any(
            is_output_of(source, value, expected[source.name, 0]) for value in outputs if value is not None
        )
        is_absorbed = any(
            node.name in matched_names and kernel_ids[node.id] & kernel_ids[source.id] for node in consumers
        )
        assert has_output or is_absorbed, source.name
        matched_names.add(source.name)
    assert matched_names


def is_output_of(source, value, reference):
    """Return whether `value` is `reference`, in one of the representations that the compiler may choose."""
    if reference.dtype == np.uint8 and value.dtype == np.int8:  # the cube takes signed operands
        value = value.astype(int) + 128
    candidates = [value]
    if value.ndim == reference.ndim == 4:  # merged sibling convolutions concatenate their channels
        candidates += (value[:, start : start + reference.shape[1]] for start in range(0, value.shape[1], 16))
    if source.op == "Transpose" and value.ndim > 1:  # a fused attention takes its keys untransposed
        candidates.append(value.swapaxes(-1, -2))
    return any(is_close(candidate, reference) for candidate in candidates)


def dump_tensors(compilation, feeds, tmp_path, **settings):
    """Return the dump's index, with each tensor in a `value` column."""
    output_directory = Path(tempfile.mkdtemp(dir=tmp_path))
    run_with_dump(compilation, feeds, DumpSettings(**settings), DumpDirectory(output_directory))
    index = pd.read_csv(output_directory / "index.csv")
    return index.assign(value=[np.load(output_directory / file) for file in index.file])


def assert_example_names(example, compilation):
    assert_every_name_resolves(compilation)
    if example not in NO_REFERENCE:
        model = EXAMPLES[example].build()
        for graph_input in model.graph.input:
            graph_input.type.tensor_type.ClearField("shape")
        assert_names_select_reference_values(compilation, model, generate_inputs(compilation.history["prepare"].graph))


@pytest.mark.parametrize(("example", "chip"), list(itertools.product(EXAMPLES, CHIPS)))
def test_example_names_resolve(example, chip):
    assert_example_names(example, engine.compile(example, soc_version=chip))


@pytest.mark.parametrize("path", SAVED_PATHS, ids=lambda path: path.name)
def test_saved_compilation_names_resolve(path):
    assert_example_names(path.name.partition(".")[0], engine.compile(path))


@pytest.mark.parametrize("seed", range(12))
def test_random_graph_names_resolve(seed):
    model, feeds = generate_random_model(seed)
    compilation = engine.compile(model)
    assert_every_name_resolves(compilation)
    assert_names_select_reference_values(compilation, model, feeds)


@pytest.mark.parametrize("model_name", [*FIT_FLOAT16, "smollm2", "minilm_int8"])
def test_pretrained_model_names_resolve(model_name):
    path, feeds = load_pretrained(model_name)
    compilation = compile_for_feeds(path, feeds, **({} if model_name in FIT_FLOAT16 else ORIGIN))
    assert_every_name_resolves(compilation)
    assert_names_select_reference_values(compilation, onnx.load(path), feeds)


@pytest.mark.parametrize("path", GRAPH_PATHS, ids=lambda path: path.name)
def test_weightless_graph_names_resolve(path):
    assert_every_name_resolves(engine.compile(path))


@pytest.fixture(scope="module")
def residual_cnn():
    compilation = engine.compile("residual_cnn")
    feeds = generate_inputs(compilation.history["prepare"].graph)
    return compilation, feeds, run_reference(EXAMPLES["residual_cnn"].build(), feeds)


def test_kernel_name_selects_dump_and_breakpoint(residual_cnn, tmp_path):
    compilation, feeds, _ = residual_cnn
    with Debugger(compilation, feeds) as debugger:
        for kernel in compilation.plan.kernels:
            assert set(dump_tensors(compilation, feeds, tmp_path, layers=(kernel.name,)).node) == {kernel.name}
            assert debugger.resume([kernel.name]).task.node.id == kernel.id


def test_dump_index_lists_source_outputs(residual_cnn, tmp_path):
    compilation, feeds, expected = residual_cnn
    for name in ("/stem/Conv", "/stem/BatchNormalization"):
        index = dump_tensors(compilation, feeds, tmp_path, layers=(name,))
        assert list(index.source_output) == ["/stem/BatchNormalization:0", "/stem/Relu:0"]
        assert is_close(index.value[0], expected["/stem/BatchNormalization", 0])
        assert is_close(index.value[1], expected["/stem/Relu", 0])


def test_blacklist_accepts_folded_node(residual_cnn, tmp_path):
    compilation, feeds, _ = residual_cnn
    index = dump_tensors(compilation, feeds, tmp_path, exclusions=(("/stem/BatchNormalization", ""),))
    assert {kernel.name for kernel in compilation.plan.kernels} - set(index.node) == {"/stem/Conv+Relu"}


@pytest.mark.parametrize(("gear_index", "batch_size"), [(0, 1), (1, 2), (2, 4)])
def test_source_name_selects_active_gear(gear_index, batch_size, tmp_path):
    compilation = engine.compile("geared_cnn")
    feeds = {"image": generate_normal(batch_size, 3, 64, 64)}
    kernel_name = f"/stem/Conv{GEAR_SUFFIX}{gear_index}+Relu"
    with Debugger(compilation, feeds) as debugger:
        assert debugger.resume(["/stem/Relu"]).task.node.name == kernel_name
    index = dump_tensors(compilation, feeds, tmp_path, ranges=(("/stem/Conv", "/stem/Relu"),))
    assert list(index.node) == [kernel_name]
    index = dump_tensors(compilation, feeds, tmp_path, layers=("/stem/Conv",), watchers=("/stem/Relu",))
    assert [name for name in index.node if "_To_" in name] == [f"{kernel_name}_To_{kernel_name}"]


BRANCHES = """g (float[4,16] x, bool c) => (float[4,16] y) {
    before = Exp(x)
    choice = If(%s) <
        then_branch = t () => (float[4,16] taken) { inner = Softmax(before) taken = LogSoftmax(inner) },
        else_branch = e () => (float[4,16] untaken) { untaken = Tanh(before) }>
    y = Softmax<axis = 0>(choice) }"""


def test_control_flow_node_selects_body_kernels(tmp_path):
    compilation = engine.compile(parse_model(BRANCHES % "c"), **ORIGIN)
    feeds = {"x": generate_normal(4, 16), "c": np.array(True)}
    index = dump_tensors(compilation, feeds, tmp_path, layers=("choice",))
    assert list(index.type) == ["SoftmaxV2", "LogSoftmaxV2"]
    index = dump_tensors(compilation, feeds, tmp_path, ranges=(("before", "y"),))
    assert list(index.type) == ["Exp", "SoftmaxV2", "LogSoftmaxV2", "SoftmaxV2"]


def test_range_follows_branch_task_order():
    model = parse_model(BRANCHES % "c")
    model.graph.node[1].attribute.reverse()  # else_branch first, as onnx.helper sorts them
    compilation = engine.compile(model, **ORIGIN)
    kernels = [task.node for task in compilation.plan.tasks if task.kind == "kernel"]
    names = KernelNames(compilation)
    for begin, end in itertools.pairwise(kernels):
        assert names.resolve_range(begin.name, end.name) == {begin.id, end.id}


def test_removed_branch_has_no_kernel():
    compilation = engine.compile(parse_model(BRANCHES % "always", always=True), **ORIGIN)
    names = KernelNames(compilation)
    kernels = get_kernels(compilation)
    assert {kernels[kernel_id].op for kernel_id in names.resolve_kernels("choice")} == {"Softmax", "LogSoftmax"}
    (untaken,) = (node for node in compilation.history[0].all_nodes.values() if node.op == "Tanh")
    with pytest.raises(OptionError, match="subgraph that was removed"):
        names.resolve_kernels(untaken.name)


@pytest.fixture(scope="module")
def rewritten_graph():
    model = parse_model(
        """g (float[16,16] x) => (float[256] y) {
            a = Softmax(x) duplicate = Softmax(x) dead = Exp(a) same = Identity(a)
            transposed = Transpose(same) restored = Transpose(transposed)
            folded = Transpose(w) product = MatMul(restored, folded)
            size = Size(x) scale = Cast<to = 1>(size) scaled = Div(duplicate, scale)
            sum = Add(product, scaled) y = Reshape(sum, shape) }""",
        w=generate_normal(16, 16), shape=[256],
    )  # fmt: skip
    return engine.compile(model, **ORIGIN)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x", "it is a graph input"),
        ("w", "it is a constant"),
        ("dead", "removed it"),
        ("same", "IdentityPass removed it.*with a kernel: a[.]"),
        ("transposed", "TransOpSymmetryEliminationPass removed it"),
        ("restored", "TransOpSymmetryEliminationPass removed it"),
        ("scale", "folded into a constant"),
        ("y", "view of its input.*with a kernel: sum[.]"),
    ],
)
def test_node_without_kernel_is_rejected(name, message, rewritten_graph):
    with Debugger(rewritten_graph) as debugger, pytest.raises(OptionError, match=f"^{name} has no task.*{message}"):
        debugger.resume([name])


@pytest.mark.parametrize(("name", "expected_name"), [("folded", "product"), ("duplicate", "a")])
def test_removed_node_selects_replacement_kernel(name, expected_name, rewritten_graph):
    with Debugger(rewritten_graph) as debugger:
        assert debugger.resume([name]).task.node.members[0].name == expected_name


@pytest.mark.parametrize(
    ("signature", "body", "weight_shape"),
    [
        ("(uint8[4,32] x) => (uint8[4,32] y)", "y = QLinearMatMul(x, s, z, w, s, wz, s, z)", (32, 32)),
        ("(uint8[1,32,4,4] x) => (uint8[1,32,4,4] y)", "y = QLinearConv(x, s, z, w, s, wz, s, z)", (32, 32, 1, 1)),
        (
            "(uint8[4,32] x) => (float[4,32] y)",
            "a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, wz) y = Gemm(a, b)",
            (32, 32),
        ),
    ],
    ids=["QLinearMatMul", "QLinearConv", "Gemm"],
)
def test_unfused_quantized_node_dumps_output(signature, body, weight_shape, tmp_path):
    model = parse_model(
        f"g {signature} {{ {body} }}",
        s=np.float32(0.125),
        z=np.uint8(0),
        wz=np.int8(0),
        w=np.ones(weight_shape, np.int8),
    )
    ub_rules = [name for name, rule in RULES.items() if rule.round == "ub"]
    compilation = engine.compile(model, optimization_switch=";".join(f"{name}:off" for name in ub_rules))
    assert "y" in {kernel.name for kernel in compilation.plan.kernels}
    feeds = {"x": np.full(compilation.imported_graph.inputs[0].outputs[0].origin_shape, 3, np.uint8)}
    index = dump_tensors(compilation, feeds, tmp_path, layers=("y",))
    assert "y" in set(index.node)
    assert is_close(index.value[list(index.source_output).index("y:0")], run_onnxruntime(model, feeds)["y"])


def test_exception_dump_lists_all_source_nodes(tmp_path):
    model = parse_model(
        "g (int64[3] ids) => (float[3,8] y) { a = Gather(w, ids) b = Gather(w, ids) y = Add(a, b) }",
        w=generate_normal(4, 8),
    )
    with pytest.raises(DeviceError, match="index 99"):
        run_with_dump(engine.compile(model), {"ids": np.int64([1, 99, 2])}, DumpSettings(), DumpDirectory(tmp_path))
    assert json.loads((tmp_path / "exception.json").read_text())["source_nodes"] == ["a", "b"]
