"""Everything that the user docs of release 865448a show still works: Python names, commands, flags, JSON and links.

The Python snippets are strings, so that a rename tool cannot change them together with the code that they protect.
"""

import json
import shlex
import subprocess
import sys
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import numpy as np
import pytest

from engine.options.flags import canonicalize_flags
from tests.support.browser_driver import TOKEN, run_server
from tests.support.cann_files import format_graph, format_op
from tests.support.models import generate_normal, parse_model, save_model
from tests.support.paths import ROOT
from tests.support.tensor_dump_files import write_dump_file
from workbench.cli.arguments import parse_arguments

MODEL_TEXT = """g (float[1,3,8,8] x) => (float[1,4,6,6] y) {
    conv1 = Conv(x, w) norm = BatchNormalization(conv1, k, k, k, k) relu = Relu(norm) y = Softmax(relu) }"""
PROFILE_HEADER = (
    "Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),"
    "Input Shapes,Input Data Types,Input Formats,Output Shapes\n"
)


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(parse_model(MODEL_TEXT, w=generate_normal(4, 3, 3, 3), k=np.ones(4, np.float32)), "model.onnx")
    np.savez("x.npz", x=generate_normal(1, 3, 8, 8))
    for name, scale in (("before.csv", 1), ("after.csv", 2)):
        rows = [
            f'r{n},Relu,AI_CORE,{1000 * n},{scale * n},"8,{64 * n}",FLOAT16,ND,"8,{64 * n}"\n' for n in range(1, 21)
        ]
        (tmp_path / name).write_text(PROFILE_HEADER + "".join(rows))
    for directory in ("graph_dumps", "tensor_dumps"):
        (tmp_path / directory).mkdir()
    (tmp_path / "graph_dumps/ge_proto_00001_Build.txt").write_text(format_planned_graph())
    write_dump_file(tmp_path / "tensor_dumps", "relu", np.ones((2, 2), np.float16), 2, (2, 2), 2)
    rule_counts = {"graph_fusion": {"ConvBatchnormFusionPass": {"match_times": "2", "effect_times": "1"}}}
    (tmp_path / "fusion_result.json").write_text(json.dumps({"session_and_graph_id_0_0": rule_counts}))


def format_planned_graph():
    """Return a graph dump with streams and memory offsets."""
    ops = [format_op("x", "Data", (), "output_i: 0")]
    for index, (name, source) in enumerate((("a", "x"), ("b", "a"), ("c", "b"))):
        offsets = (f"input_i: {512 * index}", f"output_i: {512 * (index + 1)}")
        ops.append(format_op(name, "Relu", [source], "stream_id: 0", *offsets))
    return format_graph("g", *ops)


# Python

SNIPPET_SETUP = """
import numpy as np
import engine

x = np.load("x.npz")["x"]
compilation = engine.compile("model.onnx", precision_mode="force_fp16")
expected = compilation.load().run({"x": x})["y"]
"""
SNIPPETS = {}
SNIPPETS["compilation"] = """
import onnx

assert compilation.report()["stages"]
assert engine.compile(onnx.load("model.onnx")).report()["op_types"] == compilation.report()["op_types"]
reasons = {event.rule: event.reason for event in compilation.history["graph_fusion"].events}
assert "conv1" in reasons["ConvBatchnormFusionPass"]
variant = compilation.variant(soc_version="Ascend910B4")
variant.save("out/net")
assert engine.compile("out/net").report()["soc_version"] == "Ascend910B4"
assert compilation.stream_graph().startswith("digraph")
summary = compilation.graph_summary()
assert summary.refreshable_feature_memory_size >= 512
assert summary.stream_allocation_summary
for name in GE_SUMMARY_KEYS:
    getattr(summary, name)
"""
SNIPPETS["model"] = """
import threading
import pytest

model = compilation.load()
for outputs in (model.check({"x": x}), model.interleaved({"x": x}, seed=1), model.run({"x": x}, threading.Event())):
    np.testing.assert_array_equal(outputs["y"], expected)
assert model.execute({"x": x}).trace
with pytest.raises(engine.StagescopeError):
    model.run({"unknown": x})
cancel = threading.Event()
cancel.set()
with pytest.raises(engine.StagescopeError):
    model.run({"x": x}, cancel=cancel)

dynamic_model = engine.compile("model.onnx", input_shape="x:1~4,3,8,8").load()
assert dynamic_model.run({"x": x})["y"].shape == expected.shape
dynamic_model.unload()
"""
SNIPPETS["verdict"] = """
import engine.analysis.verdict

assert engine.analysis.verdict.run_with_verdict(compilation, {"x": x}).report()["relative_error"] < 0.01
"""
SNIPPETS["onnx_backend"] = """
import onnx

proto = onnx.load("model.onnx")
assert engine.onnx_backend.supports_device("CPU")
np.testing.assert_allclose(engine.onnx_backend.prepare(proto).run([x])[0], expected, atol=0.01)
np.testing.assert_allclose(engine.onnx_backend.run_model(proto, [x])[0], expected, atol=0.01)
"""
SNIPPETS["debugger"] = """
with engine.debugger.Debugger(compilation, {"x": x}) as debugger:
    stop = debugger.resume(nodes=["conv1"])
    assert "conv1" in stop.reason
    assert stop.task
    assert all(value.label and value.operand and value.value.size for value in stop.values)
    assert len(debugger.read("feature:0x0", 64)) == 64
    assert debugger.writer_of("feature:0x0")
    assert debugger.go_to(1)
    assert debugger.step()
    while debugger.resume(nodes=["conv1"], overflow=True, address="feature:0x0") is not None:
        pass
    np.testing.assert_array_equal(debugger.outputs["y"], expected)
"""
SNIPPETS["single_op"] = """
stream = engine.single_op.Stream(soc_version="Ascend910B4")
values = x.reshape(-1, 16).astype(np.float16)
for was_cached in (False, True):
    call = stream.run({"op": "Relu", "input_desc": [{"shape": [-1, 16], "type": "float16"}]}, [values])
    np.testing.assert_array_equal(call.outputs[0], np.maximum(values, 0))
    assert call.was_cached == was_cached
    assert list(call.launches())
"""
SNIPPETS["buffers"] = """
compilation = engine.compile("model.onnx", feature_base_refreshable=1)
model = compilation.load()
x_buffer, y_buffer = model.buffer("x", x), model.buffer("y")
for _ in range(2):
    model.run({"x": x_buffer}, outputs={"y": y_buffer})
np.testing.assert_array_equal(y_buffer.read(), expected)
assert model.refresh.patched == []

summary = compilation.graph_summary()
model = compilation.load()
model.set_feature_memory(model.device.malloc(summary.fixed_feature_memory_size), is_fixed=True)
model.set_feature_memory(model.device.malloc(summary.feature_memory_size))
model.freeze("x", model.buffer("x", x))
np.testing.assert_array_equal(model.run({})["y"], expected)
"""
SNIPPETS["requests"] = """
from engine.runtime import Device, submit, synchronize

device = Device()
for mode in ("sync", "async", "queue"):
    model = compilation.load(device=device)
    assert 0 <= model.priority <= 7
    model.priority = 7
    requests = [submit(model, {"x": x}, mode) for _ in range(2)]
    assert synchronize(requests, timeout_ms=50)
    for request in requests:
        np.testing.assert_array_equal(request.outputs["y"], expected)
        assert request.latency_us > 0
assert compilation.load(device=Device(1)).run({"x": x})
"""
SNIPPETS["variables"] = """
model = engine.compile("model.onnx", variables="x").load()
model.run({"x": x})
np.testing.assert_allclose(model.device.variables["x"].read(), x, rtol=1e-3, atol=1e-4)
"""
SNIPPETS["dynamic_aipp"] = """
from pathlib import Path

Path("aipp.cfg").write_text("aipp_op { aipp_mode: dynamic max_src_image_size: 999 }")
compilation = engine.compile("model.onnx", insert_op_conf="aipp.cfg")
feeds = compilation.aipp_feeds(
    np.ones((1, 10, 10, 3), np.uint8), crop=True, crop_size_w=8, crop_size_h=8,
    input_format="RGB888_U8", src_image_size_w=10, src_image_size_h=10,
)
assert len(feeds) == 2
assert compilation.load().run(feeds)["y"].shape == expected.shape
"""
SNIPPETS["cann_files"] = """
files = engine.cann.open_files("graph_dumps").finish()
assert len(files.history) == 1
assert files.plan
assert files.trace
assert files.report()["kind"] == "dumps"
"""
# These change process-wide registries or start a server, so they run in a subprocess.
ISOLATED_SNIPPET = """
import onnx.parser
from engine.plugin import New, Pat, Refusal, const, custom_op, fusion_rule, stream_pass

def compile_text(text):
    return engine.compile(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17, "acme" : 1]> {text}'))

@custom_op("acme::Blend")
def blend(a, b, *, alpha=0.5):
    engine.plugin.kernel_print("blending", a.shape)
    return alpha * a + (1 - alpha) * b

@custom_op("acme::Positives", shape=lambda x: [(-1,), ()], dtype=[np.float32, np.int64])
def positives(x):
    return x[x > 0], np.count_nonzero(x > 0)

custom_op("acme::InPlace", in_place=True)(lambda a: a + 1)
custom_op("acme::Continuous", continuous=["inputs", "outputs"])(lambda a, b: a + b)
custom_op("acme::Fixed", fixed_address=True)(lambda a: a * 2)
values = np.float32([-4, 8])
outputs = compile_text('''g (float[2] x) => (float[?] y, int64 n) {
    a = acme.InPlace(x) b = acme.Fixed(x) c = acme.Continuous(a, b) d = acme.Blend<alpha=0.25>(c, x)
    y, n = acme.Positives(d) }''').load().run({"x": values})
assert (outputs["y"].tolist(), outputs["n"]) == ([12.25], 1)

pattern = Pat("Mul", "mul", Pat("MatMul", "matmul", "x", const("w"), shared=True), const("scale"))

@fusion_rule("FoldScale", pattern, priority=6000)
def fold_scale(m):
    if m.value("scale").ndim or len(m["matmul"].inputs) > 2:
        raise Refusal(f"the scale of {m['mul'].name} is not a scalar, or there is a bias")
    assert m.desc("x").origin_shape == (1, 2)
    product = New("MatMul", "x", m.value("w") * m.value("scale"))
    m.replace(New("LeakyRelu", product, alpha=1.0), "The weights are scaled once.")

kernel_names = []

@stream_pass
def assign_streams(kernels, streams):
    kernel_names.extend(kernel.name for kernel in kernels)
    return {kernels[-1].name: max(streams.values()) + 1}

compilation = compile_text('''g (float[1,2] x) => (float[1,2] y)
    <float[2,2] w = {1, 0, 0, 1}, float scalar = {3}, float[2] vector = {1, 2}> {
    a = MatMul(x, w) b = Mul(a, scalar) c = MatMul(b, w) y = Mul(c, vector) }''')
(rule,) = [rule for rule in compilation.report()["rules"] if rule["name"] == "FoldScale"]
assert (rule["applied"], rule["refused"]) == (1, 1)
assert compilation.load().run({"x": values[None]})["y"].tolist() == [[-12, 48]]
assert kernel_names

import workbench.notebook

view = workbench.notebook.show("model.onnx", soc_version="Ascend910B4", port=0)
assert "<iframe" in view._repr_html_()
"""


@pytest.mark.parametrize("name", SNIPPETS)
def test_python_snippet_runs(name):
    code = compile(SNIPPET_SETUP + SNIPPETS[name], f"<snippet {name}>", "exec")
    exec(code, {"GE_SUMMARY_KEYS": GE_SUMMARY_KEYS.split()})


def test_plugin_and_notebook_snippets_run():
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SNIPPET_SETUP}{ISOLATED_SNIPPET}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_op_table_module_prints_the_table():
    table = subprocess.check_output([sys.executable, "-m", "engine.op_table"], cwd=ROOT, encoding="utf-8")
    assert "\n| Conv | Conv1D" in table


# Commands and flags

COMMAND_LINES = [
    "view a b --port 1 --host 127.0.0.1 --prefix /p --no-browser",
    "compile m --output p --stream_graph s.dot --export_compile_stat 1 --json",
    "compile --singleop ops.json --json",
    "run m --inputs a --inputs x=b --outputs y.npz --profile t.json --dump d --dump_format cann --acl_json a.json"
    " --steps 2 --advice --aipp_steps d --tolerance 0.1 --image_mean 0 --image_std 1 --json",
    "run m --run_shape x:1,2",
    "run --singleop ops.json --json",
    "execute m other --requests 2 --execution queue --profile t.json --buffers same --feature_memory moved --rate 4000"
    " --priorities 0,7 --abort_us 200 --inputs a --json",
    "accuracy m --inputs a --tolerance 0.1 --fix k.cfg --cut d --device_dump d --json",
    "calibrate a.csv b.csv --test c.csv --output f.json --json",
    "whatif m --try a=1 --try b=2 --inputs a --export d --json",
    "diff a b --stage prepare --a stage=prepare --b part=p --json",
    "inspect p --part label --recompile --json",
    *(
        f"{command} atc --model=net.onnx --framework=5 --mode=0 --output=out/net --log=error"
        for command in ("compile", "run", "view", "whatif --try a=1")
    ),
]
# The values of each option are separated by spaces.
OPTION_VALUES = {
    "soc_version": "Ascend310P3 Ascend310B1 Ascend910A Ascend910B1 Ascend910B4 my_chip.toml",
    "aicore_num": "8 8|16",
    "virtual_type": "0 1",
    "input_shape": "image:1,3,224,224;ids:1~8,-1",
    "input_shape_range": "ids:[1~8,-1]",
    "dynamic_batch_size": "1,2,4",
    "dynamic_image_size": "224,224;448,448",
    "dynamic_dims": "1,32;4,128",
    "shape_generalized_build_mode": "shape_precise shape_generalized",
    "static_model_ops_lower_limit": "4 -1",
    "input_format": "NCHW NCDHW ND",
    "input_fp16_nodes": "a;b",
    "is_input_adjust_hw_layout": "true,false",
    "insert_op_conf": "aipp.cfg",
    "out_nodes": "node:0;other:1",
    "output_type": "FP16 FP32 DOUBLE node:0:FP16",
    "is_output_adjust_hw_layout": "true,false",
    "precision_mode": "force_fp16 must_keep_origin_dtype allow_fp32_to_fp16 force_fp32 cube_fp16in_fp32out"
    " allow_mix_precision allow_mix_precision_fp16 allow_mix_precision_bf16 allow_fp32_to_bf16",
    "precision_mode_v2": "fp16 origin cube_fp16in_fp32out mixed_float16 mixed_bfloat16",
    "modify_mixlist": "mixlist.json",
    "keep_dtype": "keep_dtype.cfg",
    "customize_dtypes": "customize_dtypes.cfg",
    "is_weight_clip": "1 0",
    "optimization_switch": "RuleA:off;RuleB:on",
    "fusion_switch_file": "fusion_switch.cfg",
    "oo_level": "O3 O1",
    "oo_constant_folding": "true false",
    "topo_sorting_mode": "0 1 2 3",
    "enable_compress_weight": "false true",
    "sparsity": "0 1",
    "buffer_optimize": "l2_optimize l1_optimize off_optimize",
    "atomic_clean_policy": "0 1",
    "enable_single_stream": "false true",
    "multi_stream_parallel_mode": "cv LoadBalance:1 MainStream:64 WeightedLoadBalance:2",
    "disable_reuse_memory": "0 1",
    "external_weight": "0 1 2",
    "user_stream_label": "conv9=a;/left/*=b",
    "stream_label_file": "labels.txt",
    "stream_label": "conv9=a",
    "enable_inner_parallel": "false true",
    "parallel_group": "/left/*=a",
    "stream_max_parallel_num": "AIcoreEngine:2,DNN_VM_AICPU:2",
    "event": "event notify",
    "memory_planner": "ge tight",
    "memory_optimization_policy": "none MemoryPriority",
    "enable_inplace": "false true",
    "op_no_reuse_mem": "conv1,Softmax",
    "input_reuse_mem_indexes": "0,1",
    "output_reuse_mem_indexes": "0,1",
    "feature_base_refreshable": "0 1",
    "drop_events": "0,3",
    "move_blocks": "conv1=4096",
    "tiling_schedule_optimize": "0 1",
    "variables": "h=h_next;table",
    "input_fusion_size": "131072",
    "host_input_indexes": "1,2",
    "extra_rules": "false true",
    "pin_dtype": "conv1:float32",
    "pin_format": "relu:ND",
    "enable_aclnn": "false true",
    "superkernel_plus": "false true",
    "weight_prefetch": "relu1=conv5,conv6 relu1=all",
    "build_mode": "normal tuning baseline",
    "build_step": "all before_ub_match after_builder after_builder_sub",
    "calibration": "fit.json",
    "tuning_bank": "bank.json",
    "precompiled": "node=part.stagescope",
    "enable_copy_flow_launch_fuse": "true false",
}


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_command_accepts_its_flags_and_every_compile_option(command_line):
    options = {name: values.split()[0] for name, values in OPTION_VALUES.items()}
    arguments = [*command_line.split(), "--plugin", "p.py", *(f"--{name}={value}" for name, value in options.items())]
    _, flags = parse_arguments(arguments)
    assert options.items() <= flags.items()


def test_compile_options_accept_their_values():
    for name, values in OPTION_VALUES.items():
        for value in values.split():
            canonicalize_flags({name: value})


# JSON. Each schema maps a path to the keys of the object there. `*` in a path selects every item of a list or object.

GE_SUMMARY_KEYS = (
    "is_static const_memory_size feature_memory_size refreshable_feature_memory_size fixed_feature_memory_size"
    " all_feature_memory_type_size feature_memory_base_refreshable stream_num event_num output_shapes output_dtypes"
    " io_indexes_with_same_addr external_weight_paths stream_allocation_summary"
)
COMPILE_KEYS = "stages op_types summary tasks assumptions unsupported rules hazards gears execute_graph"
RUN_KEYS = "verdict relative_error overflows modelled_us inputs outputs assumptions printed counts"
ERROR_KEYS = "median_relative_error p90_relative_error"
TIME_KEYS = "name before after before_us after_us change_us"
SINGLE_OPS_PATH = shlex.quote(str(ROOT / "examples/single_ops.json"))
JSON_SCHEMAS = {
    "compile model.onnx --output out/net": {
        "": f"{COMPILE_KEYS} written",
        "stages.*": "name ge_name nodes changes",
        "rules.*": "name matched applied refused",
        "tasks.*": "stream kind node reads writes",
        "summary": f"{GE_SUMMARY_KEYS} feature_memory_lower_bound io_memory_size variable_memory_size label_num"
        " notify_num kernel_num launch_num modelled_us",
    },
    "compile branchy_net --drop_events=1": {"hazards.*": "kind text tasks"},
    "run model.onnx --inputs x.npz": {"": RUN_KEYS},
    "run model.onnx --advice --optimization_switch=ConvBatchnormFusionPass:off": {"advice.*": "text changes saved_us"},
    "execute model.onnx --requests 2": {
        "": "verdict relative_error models",
        "models.*": "model rank loading requests_per_second latency_us requests",
        "models.*.latency_us": "p50 p99",
        "models.*.requests.*": "start_us end_us latency_us relative_error refresh patched",
    },
    "accuracy model.onnx --fix keep.cfg": {
        "": f"{RUN_KEYS} first_bad_node cause rewrite nodes kept fixed_relative_error fixed_modelled_us",
        "nodes.*": "name relative_error inherited_error added_error cosine max_absolute_error max_relative_error"
        " non_finite overflows remark",
    },
    "calibrate before.csv --test after.csv": {"": f"{ERROR_KEYS} chips predicted_us", "chips.*": ERROR_KEYS},
    f"compile --singleop {SINGLE_OPS_PATH}": {"ops.*": f"op kernels {COMPILE_KEYS}"},
    f"run --singleop {SINGLE_OPS_PATH}": {
        "ops.*": f"op kernels was_cached launches {RUN_KEYS}",
        "ops.*.launches.*": "tiling cost arguments",
    },
    "inspect graph_dumps": {
        "": "kind parts stages edges streams op_types hazards memory",
        "stages.*": "name nodes changes also",
        "memory": "real ge tight lower_bound",
    },
    "inspect before.csv": {"": "kind parts rows total_us op_types pipes advice"},
    "inspect tensor_dumps": {"": "kind parts", "tensors.*": "node dtype format shape"},
    "inspect fusion_result.json": {"": "kind parts rules"},
    "whatif model.onnx --try extra_rules=true": {"": "before after first_stage kernels atc"},
    "diff model.onnx model.onnx --a stage=prepare --b stage=graph_fusion": {
        "": "identical matched added removed changed rewired changes",
        "added.*": "name type fields",
        "removed.*": "name type fields",
        "changed.*": "name type fields",
        "rewired.*": "name type fields",
        "changes.*": "kind rule reason",
    },
    "diff model.onnx model.onnx --b soc_version=Ascend910B4": {"times.*": TIME_KEYS},
    "diff before.csv after.csv": {"": "identical", "times.*": TIME_KEYS},
}


def select_objects(report, path):
    objects = [report]
    for key in filter(None, path.split(".")):
        if key == "*":
            objects = [item for parent in objects for item in list_items(parent)]
        else:
            objects = [parent[key] for parent in objects]
    return objects


def list_items(container):
    return list(container.values()) if isinstance(container, dict) else container


def assert_schema(report, schema):
    for path, keys in schema.items():
        objects = select_objects(report, path)
        assert objects, f"{path} is empty, so its keys are untested"
        for json_object in objects:
            assert set(keys.split()) - set(json_object) == set(), path


@pytest.mark.parametrize("command_line", JSON_SCHEMAS, ids=lambda line: line.replace(SINGLE_OPS_PATH, "ops.json"))
def test_json_has_the_documented_keys(command_line, stagescope):
    result = stagescope(*shlex.split(command_line), "--json")
    assert result.status == 0, result.err
    assert_schema(result.json, JSON_SCHEMAS[command_line])


def test_json_lists_unsupported_ops(stagescope):
    save_model(parse_model("g (float[2] x) => (float[2] y) { y = acme.Unknown(x) }"), "unknown.onnx")
    result = stagescope("compile", "unknown.onnx", "--json")
    assert result.status == 2
    assert_schema(result.json, {"unsupported.*": "op nodes next_step"})


@pytest.mark.parametrize(
    ("arguments", "keys_by_kind"),
    [
        ("branchy_net", {"event_record": "event", "event_wait": "event"}),
        ("branchy_net --event=notify", {"notify_record": "notify", "notify_wait": "notify"}),
        ("refining_loop", {"label_set": "labels", "label_goto": "labels", "stream_switch": "labels"}),
    ],
)
def test_json_tasks_have_the_keys_of_their_kind(arguments, keys_by_kind, stagescope):
    tasks = stagescope("compile", *arguments.split(), "--json").json["tasks"]
    for kind, key in keys_by_kind.items():
        assert_schema([task for task in tasks if task["kind"] == kind], {"*": key})


# Links. The docs promise that a copied URL keeps working, so these are all pages and query keys of the release.

PAGE_NAMES = "home stages passes streams memory run timeline whatif accuracy dumps debug executor layout summary op"
QUERY_KEYS = (
    "page stage base vs mode change replay colour fold flat inside around hops node cam span q output seen shapes rule"
    " at dims format element byte tolerance tensor stored slice address lanes both roofline against try device op"
)


def test_page_links_are_served(tmp_path):
    source = {"model": tmp_path / "model.onnx", "soc_version": "Ascend910B4"}
    all_keys = dict.fromkeys(QUERY_KEYS.split(), "1")
    with run_server() as base_url:

        def fetch(path, query):
            url = f"{base_url}/{path}?{urlencode(source | query)}"
            with urlopen(Request(url, headers={"Authorization": f"Bearer {TOKEN}"}), timeout=30) as response:
                return response.read().decode()

        for page_name in PAGE_NAMES.split():
            assert "<html" in fetch(page_name, all_keys)
        # A key that the server does not know is taken for a compile option, and is rejected.
        assert json.loads(fetch("api/status", all_keys))["token"] == json.loads(fetch("api/status", {}))["token"]
        with pytest.raises(HTTPError):
            fetch("api/status", {"unknown_key": "1"})
        scenes = [json.loads(fetch("api/scene", {"stage": stage, "flat": "1"})) for stage in ("import", "graph_fusion")]
        assert scenes[0] != scenes[1]
