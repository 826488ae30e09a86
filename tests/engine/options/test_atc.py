"""ATC's flags and files, users' chips and rules, and what-if experiments."""

import json
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.compiler.rule_registry import RULES, get_round_rules
from engine.errors import OptionError
from engine.examples import EXAMPLES
from engine.io.cann.fusion_result import count_rule_events
from engine.ir.tensor import NC1HWC0
from engine.options.atc_command import split_atc_command
from engine.options.flags import FLAGS
from engine.target.storage_formats import pack
from tests.support.cli_assertions import assert_refused
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.paths import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
ASCEND_910B4 = {"soc_version": "Ascend910B4"}
CHAIN_MODEL = parse_model(
    "g (float[16,16] x) => (float[] y) { a = Exp(x) m = MatMul(a, w) t = Tanh(m) p = Pow(t, two) y = Neg(p) }",
    w=generate_normal(16, 16) / 8, two=np.float32(2),
)  # fmt: skip
DTYPE_CODES = {"float16": "h", "float32": "f", "bfloat16": "b"}


@pytest.fixture(autouse=True)
def isolate_directory_and_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name, rule in RULES.items() if rule.source == "user"]:
        del RULES[name]


def get_dtype_codes(compilation):
    """Return `{node name: codes}`, with the `DTYPE_CODES` of each node's first input and first output."""
    nodes = (node for node in compilation.history["dtype_judge"].graph if node.inputs and node.outputs)
    return {
        node.name: DTYPE_CODES[node.get_input_desc(0).dtype.name] + DTYPE_CODES[node.outputs[0].dtype.name]
        for node in nodes
    }


def get_applied_rules(compilation):
    return {name for name, counts in count_rule_events(compilation.history).items() if counts.applied}


@pytest.mark.parametrize(
    ("mode", "v2", "expected"),
    [
        ("force_fp16", "fp16", "hh hh hh hh hh"),
        ("must_keep_origin_dtype", "origin", "ff ff ff ff ff"),
        ("allow_fp32_to_fp16", None, "ff hh ff ff ff"),
        ("force_fp32", None, "ff hf ff ff ff"),
        ("cube_fp16in_fp32out", "cube_fp16in_fp32out", "ff hf ff ff ff"),
        ("allow_mix_precision", None, "ff hh hh ff ff"),
        ("allow_mix_precision_fp16", "mixed_float16", "ff hh hh ff ff"),
        ("allow_mix_precision_bf16", "mixed_bfloat16", "ff bb bb ff ff"),
        ("allow_fp32_to_bf16", None, "ff ff ff ff ff"),
    ],
)
def test_precision_mode_dtypes(mode, v2, expected):
    inputs = {"x": generate_normal(16, 16)}
    tolerance = 0.02 if "b" in expected else 0.003
    equivalent_options = [{"precision_mode": mode}]
    if v2:
        equivalent_options.append({"precision_mode_v2": v2})
    for option in equivalent_options:
        compilation = engine.compile(CHAIN_MODEL, **ASCEND_910B4, **option)
        assert " ".join(get_dtype_codes(compilation).values()) == expected
        assert compute_max_error(compilation.load().check(inputs), run_onnxruntime(CHAIN_MODEL, inputs)) < tolerance


def test_mixlist_reclassifies_op_types():
    Path("m.json").write_text(
        '{"black-list": {"to-remove": ["Pow"], "to-add": ["Neg"]}, "White-List": {"to-add": ["Exp", "TANH"]}}'
    )
    compilation = engine.compile(
        CHAIN_MODEL, **ASCEND_910B4, precision_mode_v2="mixed_float16", modify_mixlist="m.json"
    )
    assert " ".join(get_dtype_codes(compilation).values()) == "hh hh hh hh ff"
    assert "Did you mean Tanh?" in compilation.assumptions[0]


def test_keep_dtype_and_customize_dtypes_files():
    Path("keep").write_bytes(b"\xef\xbb\xbf a \r\n\r\n# note\r\noptype::Pow  # too\r\nt")
    Path("custom").write_text(
        "OpType::Tanh:InputDtype:float32\nt::InputDtype:fp16, "
        "OutputDtype:FLOAT16\nm::InputDtype:float16,float16,OutputDtype:float32\n"
    )
    assert " ".join(get_dtype_codes(engine.compile(CHAIN_MODEL, keep_dtype="keep")).values()) == "ff hh ff ff hh"
    assert (
        " ".join(get_dtype_codes(engine.compile(CHAIN_MODEL, keep_dtype="keep", customize_dtypes="custom")).values())
        == "ff hf hh ff hh"
    )


def test_fusion_preserves_keep_dtype_but_not_pin_dtype():
    Path("keep").write_text("/norm.0/Pow\n")
    compilation = engine.compile("transformer_block", keep_dtype="keep", pin_dtype="/norm.1/Pow:float32")
    assert [node.outputs[0].dtype.name for node in compilation.graph if node.op == "AddLayerNorm"] == [
        "float32",
        "float16",
    ]
    assert "Setting /norm.1/Pow has no effect" in compilation.assumptions[-1]


def test_switch_precedence_matches_atc():
    file_option = {"fusion_switch_file": EXAMPLES_DIRECTORY / "fusion_switch.cfg"}
    fusions = {"PadConv2dFusionPass", "ConvBatchnormFusionPass", "BatchNormBnInferFusionPass"}
    assert get_applied_rules(engine.compile("residual_cnn", **file_option)) & fusions == fusions - {
        "ConvBatchnormFusionPass"
    }
    switch = "ConvBatchnormFusionPass:on;PadConv2dFusionPass:off"
    assert get_applied_rules(engine.compile("residual_cnn", **file_option, optimization_switch=switch)) & fusions == {
        "ConvBatchnormFusionPass"
    }
    assert get_applied_rules(engine.compile("residual_cnn", oo_level="O1")) & {*fusions, "HeavyFormatPropagation"} == {
        "BatchNormBnInferFusionPass"
    }
    Path("lines").write_text("ALL:on\nPadConv2dFusionPass : OFF\nConstToAttrPass:off\nSomeOtherPass:off\n")
    compilation = engine.compile("decoder_block", fusion_switch_file="lines")
    assert "RmsNormFusion" not in get_applied_rules(compilation)
    assert "SomeOtherPass" in compilation.assumptions[0]
    assert "ConstToAttrPass" in compilation.assumptions[1]
    order = [rule.name for rule in get_round_rules("main")]
    assert order.index("PadConv2dFusionPass") < order.index("AConv2dMulFusion") < order.index("SameInputConv2dPass")


@pytest.mark.parametrize(
    "shapes",
    [{}, {"input_shape": "image:-1,3,64,64", "dynamic_batch_size": "1,2"}, {"input_shape": "image:1~4,3,64,64"}],
)
def test_input_and_output_dtype_and_format_options(shapes):
    options = {"input_fp16_nodes": "image", "is_input_adjust_hw_layout": "true", "output_type": "FP16"}
    compilation = engine.compile("residual_cnn", **options, **shapes)
    x = generate_normal(1, 3, 64, 64)
    expected = run_onnxruntime(EXAMPLES["residual_cnn"].build(), {"image": x})["logits"].astype(np.float16)
    assert "Cast" not in compilation.report()["op_types"]
    assert compute_max_error(compilation.load().check({"image": x.astype(np.float16)}), {"logits": expected}) < 0.003
    assert not run_with_verdict(compilation).deviates


def test_input_file_in_storage_layout(stagescope):
    arguments = ["run", "residual_cnn", "--input_fp16_nodes=image", "--is_input_adjust_hw_layout=true", "--json"]
    compilation = engine.compile("residual_cnn", input_fp16_nodes="image", is_input_adjust_hw_layout="true")
    desc = compilation.graph.inputs[0].outputs[0]
    x = generate_normal(1, 3, 64, 64)
    pack(x.astype(np.float16), desc).tofile("x.bin")
    assert (desc.storage_format, stagescope(*arguments, "--inputs=x.bin", "--outputs=y.npz").status) == (NC1HWC0, 0)
    assert (
        compute_max_error(dict(np.load("y.npz")), run_onnxruntime(EXAMPLES["residual_cnn"].build(), {"image": x}))
        < 0.003
    )


@pytest.mark.parametrize("out_nodes", ["first:0;t:0", "a;t"])
def test_out_nodes_replace_outputs(out_nodes):
    model = parse_model("g (float[8] x) => (float[] y) { a = Mul(x, x) t = Sqrt(a) y = acme.Unknown(t) }")
    x = generate_normal(8) * 9
    model.graph.node[0].name = "first"
    output_type = "first:0:INT32;t:0:DOUBLE" if ":" in out_nodes else None
    run = run_with_verdict(engine.compile(model, out_nodes=out_nodes, output_type=output_type, **ORIGIN), {"x": x})
    assert (list(run.outputs), run.deviates) == (out_nodes.split(";"), False)
    expected_outputs = [(x * x).astype("i4"), np.abs(x, dtype="f8")] if output_type else [x * x, abs(x)]
    for actual, expected in zip(run.outputs.values(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("is_quoted", [False, True])
def test_pasted_atc_command(stagescope, is_quoted):
    save_model(EXAMPLES["residual_cnn"].build(), Path("net.onnx"))
    command = "atc --model=net.onnx --framework 5 --output=out/net --soc_version=Ascend310B1 --log=error --mode=0"
    command += " --input_format=NCHW --input_shape=image:2,3,64,64 --json=x.json --export_compile_stat=1"
    pasted = command.replace(" --log", " \\\n  --log").replace("image:2,3,64,64", "“image:2,3,64,64”")
    arguments = [pasted] if is_quoted else command.split()
    report = stagescope("compile", *arguments, "--json").json
    assert (report["soc_version"], report["written"]) == (
        "Ascend310B1",
        [str(Path("out/net.stagescope")), "fusion_result.json"],
    )
    assert [note.split()[0] for note in report["assumptions"]] == ["--json", "--log"]
    counts = json.loads(Path("fusion_result.json").read_text())["session_and_graph_id_0_0"]
    assert counts["graph_fusion"]["ConvBatchnormFusionPass"] == {"effect_times": "8", "match_times": "8"}
    assert counts["ub_fusion"]["TbeConvFixPipeFusionPass"]["repository_hit_times"] == "0"
    assert stagescope("run", "out/net", "--json").json["inputs"] == {"image": [2, 3, 64, 64]}
    assert stagescope("run", *command.split()).status == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--framework=3", "reads only ONNX"),
        ("--mode=1", "only mode 0"),
        ("--precision_mode=force_fp16 --precision_mode_v2=fp16", "not both"),
        ("--precision_mode_v2=mixed_bfloat16", "which Ascend310P3 lacks"),
        ("--precision_mode_v2=cube_hif8", "Ascend 950"),
        ("--input_format=NHWC", "and not NHWC"),
        ("--input_format=NCHW --input_shape=image:-1,3,64,64 --dynamic_dims=1;2", "needs input_format=ND"),
        ("--soc_version=Ascend310B1 --input_shape=image:1~2,3,64,64", "takes no ranges"),
        ("--enable_single_stream=true --multi_stream_parallel_mode=cv", "cannot go with"),
        (f"--modify_mixlist={EXAMPLES_DIRECTORY}/mixlist.json", "needs a mixed precision mode"),
        (f"--keep_dtype={EXAMPLES_DIRECTORY}/keep_dtype.cfg", "names /norm.0/Pow, but the model has no such node"),
        ("--keep_dtype=nothing.cfg", "Cannot open nothing.cfg"),
        (f"--fusion_switch_file={EXAMPLES_DIRECTORY}/keep_dtype.cfg", "line 1"),
        (f"--customize_dtypes={EXAMPLES_DIRECTORY}/keep_dtype.cfg", "is not of the form"),
        (f"--tuning_bank={EXAMPLES_DIRECTORY}/mixlist.json --build_mode=tuning", "is not a tuning bank"),
        ("--optimization_switch=PadConv2dFusionPass", "cannot read"),
        ("--out_nodes=/stem/Relux:0", "Did you mean /stem/Relu:0?"),
        ("--out_nodes=/stem/Relu:0;logits", "not both"),
        ("--output_type=/stem/Relu:0:FP16", "out_nodes must list"),
        ("--output_type=FP12", "names the dtype"),
        ("--input_fp16_nodes=img", "the model's inputs are image"),
        ("--input_fp16_nodes=image --is_input_adjust_hw_layout=true,false", "one value for each"),
        ("--is_output_adjust_hw_layout=true", "cannot be NC1HWC0"),
        ("--aicore_num=9", "has 8|8"),
        ("--pin_dtype=/stem/Conv:float32", "runs Conv2D in float16, float16 into float32"),
        ("--pin_format=/stem/Conv:ND", "cannot be pinned"),
        ("--build_step=after_builder", "needs build_mode=tuning"),
    ],
)
def test_invalid_options_report_one_error(stagescope, arguments, expected_message):
    assert_refused(stagescope("compile", "residual_cnn", *arguments.split(), "--output=m"), expected_message)
    assert not list(Path().iterdir())


def test_chip_file_changes_cores_and_kernels():
    custom = engine.compile("branchy_net", soc_version=EXAMPLES_DIRECTORY / "my_chip.toml")
    base = engine.compile("branchy_net")
    assert (custom.report()["soc_version"], custom.plan.stream_count, base.plan.stream_count) == ("my_chip", 1, 2)
    inputs = {"image": generate_normal(1, 3, 48, 48)}
    assert (
        compute_max_error(custom.load().check(inputs), run_onnxruntime(EXAMPLES["branchy_net"].build(), inputs)) < 0.003
    )
    assert base.variant(aicore_num="1").trace.end_us > base.trace.end_us


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("cube_core = 2", "Did you mean cube_cores?"),
        ("cube_cores = 0", "from 1 up"),
        ("features = ['warp']", "a list of"),
        ("cube_cores = ", "not valid TOML"),
        ("[[ops]]\ntypes = ['Relu']", "has no 'dtypes'"),
        ("[[ops]]\ntypes = ['Rellu']\ndtypes = ['float16']", "Did you mean Relu?"),
        ("[[ops]]\ntypes = ['Relu']\ndtypes = ['float17']", "float17"),
    ],
)
def test_invalid_chip_file_reports_one_error(stagescope, text, expected_message):
    Path("chip.toml").write_text(f'base = "Ascend910A"\n{text}\n')
    assert_refused(stagescope("compile", "residual_cnn", "--soc_version=chip.toml"), expected_message)


def test_plugin_rule_is_registered_and_applied():
    engine.plugin.load(EXAMPLES_DIRECTORY / "custom_rules.py")
    compilation = engine.compile("decoder_block", **ORIGIN)
    inputs = {"hidden": generate_normal(1, 96, 512)}
    assert {"name": "FoldScaleIntoMatMul", "matched": 1, "applied": 1, "refused": 0} in compilation.report()["rules"]
    assert (
        compute_max_error(compilation.load().check(inputs), run_onnxruntime(EXAMPLES["decoder_block"].build(), inputs))
        < 1e-5
    )
    assert "FoldScaleIntoMatMul" not in get_applied_rules(
        compilation.variant(optimization_switch="FoldScaleIntoMatMul:off")
    )


@pytest.mark.parametrize(
    ("pattern", "body", "expected_message"),
    [
        ("Pat('Sigmoid', 'y', 'x')", "m.replace(New('Flatten', 'x'), 'Why not.')", "would give float32 ND [1,132096]"),
        ("Pat('Sigmoid', 'y', 'x')", "m.replace(New('Sigmod', 'x'), 'Why not.')", "Did you mean Sigmoid?"),
        ("Pat('Sigmoid', 'y', 'x')", "m.value('x')", "is not a constant"),
        ("Pat('Sigmoid', 'y', 'x')", "m['z']", "The rule Mine failed in rules.py, line 4: KeyError"),
        ("Pat('Conv2D', 'y', 'x')", "pass", "Patterns use ONNX's names"),
    ],
)
def test_faulty_plugin_rule_is_reported(pattern, body, expected_message):
    Path("rules.py").write_text(
        f"from engine.plugin import *\n@fusion_rule('Mine', {pattern})\ndef f(m):\n    {body}\n"
    )
    try:
        engine.plugin.load(Path("rules.py"))
        events = engine.compile("decoder_block").history["graph_fusion"].events
        messages = [event.reason for event in events if (event.rule, event.kind) == ("Mine", "refusal")]
    except OptionError as error:
        messages = [str(error)]
    assert expected_message in messages[0]


@pytest.mark.parametrize(
    ("change", "expected_stage"),
    [
        ({"optimization_switch": "PadConv2dFusionPass:off"}, "graph_fusion"),
        ({"optimization_switch": "AutomaticUbFusion:off"}, "ub_fusion"),
        ({"precision_mode_v2": "origin"}, "implementation_judge"),
        ({"soc_version": "Ascend910A"}, "implementation_judge"),
        ({"pin_format": "/stem/Relu:ND"}, "format_judge"),
        ({"memory_planner": "tight"}, "stream_assignment"),
        ({"input_shape": "image:2,3,32,32"}, "prepare"),
        ({"out_nodes": "/stem/Relu:0"}, "import"),
    ],
)
def test_variant_starts_at_first_affected_stage(change, expected_stage):
    base = engine.compile("residual_cnn")
    variant = base.variant(**change)
    assert (
        next(new.name for old, new in zip(base.history, variant.history, strict=True) if old is not new)
        == expected_stage
    )
    assert variant.report() == engine.compile("residual_cnn", **change).report()
    assert base.report() == engine.compile("residual_cnn").report()


def test_exported_experiment_is_reproducible(stagescope, monkeypatch):
    model = save_model(EXAMPLES["decoder_block"].build(), Path("my net.onnx"))
    changes = ["pin_dtype=/mlp/Sigmoid:float32", "pin_dtype=/mlp/down/MatMul:fp32", "soc_version=Ascend910B1"]
    changes += ["optimization_switch=TbeReduceElemwiseFusionPass:off"]
    arguments = [
        "whatif",
        model,
        f"--keep_dtype={EXAMPLES_DIRECTORY}/keep_dtype.cfg",
        *(f"--try={change}" for change in changes),
    ]
    report = stagescope(*arguments, "--export=out", "--json").json
    assert report["after"]["kernel_num"] != report["before"]["kernel_num"] and report["after"]["relative_error"] < 0.01
    assert "#" not in report["atc"] and "pin_dtype" not in report["atc"]
    assert_refused(stagescope(*arguments, "--try=sparsity=1", "--export=out"), "already exists with different content")
    monkeypatch.chdir("out")
    reproduced = stagescope("run", Path("atc.sh").read_text(), "--json").json
    assert (reproduced["modelled_us"], reproduced["relative_error"]) == (
        report["after"]["modelled_us"],
        report["after"]["relative_error"],
    )


def test_docs_list_every_option():
    page = (EXAMPLES_DIRECTORY.parent / "docs/options.md").read_text(encoding="utf-8")
    assert [name for name in FLAGS if f"`{name}`" not in page] == []


def test_pasted_command_preserves_windows_paths():
    command = 'atc --model=C:\\nets\\m.onnx \\\n --keep_dtype="D:\\My Files\\keep.cfg" --input_shape=x:1\\;y:2'
    assert split_atc_command(command) == [
        "--model=C:/nets/m.onnx",
        "--keep_dtype=D:/My Files/keep.cfg",
        "--input_shape=x:1;y:2",
    ]
