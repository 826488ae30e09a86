"""The figures that pages and commands report: op types, both sides of a comparison, rules and dynamic shapes."""

from collections import Counter
from urllib.parse import urlencode

import numpy as np
import pytest

import engine
from engine.analysis.diff.comparison import compare_stages
from engine.analysis.history.rule_preview import get_enabling_changes
from engine.analysis.performance.figure_shapes import describe_figure_shapes
from engine.artifact import build_artifact
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.compiler.rule_registry import RULES
from engine.options.compile_options import Options
from engine.options.integers import parse_unsigned
from tests.support.models import ORIGIN, compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.ranked_models import build_ranked_model
from workbench.jobs.job_store import JobStore
from workbench.server.app import create_app


@pytest.fixture
def request_api(tmp_path):
    client = create_app(JobStore(), tmp_path).test_client()
    return lambda route, **query: client.get(f"/api/{route}", query_string=query).json


@pytest.mark.parametrize("options", [{}, {"input_shape": "x:-1,3,8,8;line:-1,3,8", "dynamic_batch_size": "1,2"}])
def test_imported_op_types_use_inferred_ranks(options):
    compilation = engine.compile(build_ranked_model(), **options)
    other = compilation.variant(soc_version="Ascend910B4")
    expected = {"image": "Conv2D", "signal": "Conv1D", "batched": "BatchMatMulV2", "y": "MatMulV2"}
    artifact = build_artifact(compilation)
    other_artifact = build_artifact(other)
    prepare = compare_stages(artifact, 0, artifact, 1)
    reverse = compare_stages(other_artifact, FINAL_STAGE_INDEX, artifact, 0)
    first_change = prepare.select_event(0)
    cross_compilation = compare_stages(artifact, 0, other_artifact, FINAL_STAGE_INDEX)
    for comparison, stage in (
        (prepare, prepare.before),
        (first_change, first_change.after),
        (cross_compilation, cross_compilation.before),
        (reverse, reverse.after),
    ):
        assert {
            node.name: comparison.get_display_type(node) for node in stage.graph if node.name in expected
        } == expected


def test_pruned_convolution_keeps_generic_type(stagescope, tmp_path):
    model = parse_model(
        "g (float[1,3,8,8] x) => (float[] y) { unused = Conv(x, w) y = Relu(x) }", w=generate_normal(4, 3, 3, 3)
    )
    path = save_model(model, tmp_path / "m.onnx")
    report = stagescope("diff", path, path, "--a=stage=import", "--b=stage=prepare", "--json").json
    assert {entry["name"]: entry["type"] for entry in report["removed"]}["unused"] == "Conv"


def test_unknown_rank_is_not_reported_as_1d():
    model = parse_model(
        "g (float[384] x, int64[N] s) => (float[] y) { r = Reshape(x, s) c = Conv(r, w) y = MatMul(c, m) }",
        w=generate_normal(4, 3, 3, 3),
        m=generate_normal(6, 5),
    )
    compilation = engine.compile(model, input_shape="s:-1", **ORIGIN)
    types = compilation.report()["op_types"]
    assert {name for name in types if "Conv" in name or "MatMul" in name} == {"Conv", "BatchMatMulV2"}
    inputs = {"x": generate_normal(384), "s": np.array([2, 3, 8, 8])}
    assert compute_max_error(compilation.load().run(inputs), run_onnxruntime(model, inputs)) < 1e-5


def count_box_styles(scene, side, keys):
    """Return the multiset of `keys` over the boxes that `side` shows."""
    hidden_status = {"left": "added", "right": "removed"}[side]
    styles = [item for item in scene["items"] if item.get("status") != hidden_status]
    if side == "left":
        styles = [item.get("was", item) for item in styles]
    return Counter(tuple(str(style.get(key) or "") for key in keys) for style in styles)


@pytest.mark.parametrize("color_mode", ["time", "stream", "memory", "dtype", "format", "engine"])
@pytest.mark.parametrize("view", [{"flat": 1}, {}])
@pytest.mark.parametrize("model", ["branchy_net", "transformer_block"])
def test_side_by_side_matches_standalone_scenes(request_api, model, color_mode, view):
    sources = {
        "left": {"model": model, "oo_level": "O1", "multi_stream_parallel_mode": "LoadBalance:4"},
        "right": {"model": model, "soc_version": "Ascend910B4"},
    }
    view = {"stage": STAGE_NAMES[FINAL_STAGE_INDEX], "colour": color_mode, **view}
    comparison_scene = request_api("scene", **sources["right"], **view, vs=urlencode(sources["left"]), mode="side")
    has_shared_scale = color_mode in ("time", "memory")
    keys = ("title", "name", "badge") if has_shared_scale else ("title", "name", "badge", "colour", "mix")
    for index, (side, source) in enumerate(sources.items()):
        standalone_scene = request_api("scene", **source, **view, mode="result")
        assert count_box_styles(comparison_scene, side, keys) == count_box_styles(standalone_scene, "right", keys)
        if not has_shared_scale:
            legend = [[*entry[:2], entry[2 + index]] for entry in comparison_scene["legend"] if entry[2 + index]]
            assert legend == standalone_scene["legend"]
    assert count_box_styles(comparison_scene, "left", keys) != count_box_styles(comparison_scene, "right", keys)


def test_disabled_rule_reports_matches(request_api):
    model = engine.compile("residual_cnn").imported_graph
    count = sum(node.op == "BatchNormalization" for node in model)
    rule = "ConvBatchnormFusionPass"
    summary, *matches = request_api("reasons/rows", model="residual_cnn", optimization_switch=f"{rule}:off", rule=rule)
    assert summary["reason"] == (
        f"This rule is off. If it were on, it would match {count} times: {count} applied and 0 refused."
    )
    assert [row["outcome"] for row in matches] == ["would apply"] * count


@pytest.mark.parametrize(
    "flags", [{}, {"oo_level": "O1"}, {"optimization_switch": ";".join(f"{name}:off" for name in RULES)}]
)
def test_every_disabled_rule_can_be_previewed(flags):
    options = Options.parse(flags)
    rules = [rule for rule in RULES.values() if rule.get_disabling_option(options)]
    assert rules
    for rule in rules:
        enabled_options = options.with_changes(get_enabling_changes(rule, options))
        assert not rule.get_disabling_option(enabled_options), rule.name


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0x100", 256), ("0XfF", 255), (" 1,024 ", 1024), ("1 024", 1024), ("0x1_0000", 65536), ("010", 10)]
    + [(text, None) for text in ("1,5", "10 20", "1.5", "1e3", "-1", "0x", "0x10,16", "2x8", "1;2", "4k")],
)
def test_byte_offset_is_parsed_or_rejected(request_api, text, expected):
    assert parse_unsigned(text) == expected
    layout = request_api("layout", model="residual_cnn", dims="0x200x256", format="ND", byte=text)
    if expected is None:
        assert layout["error"].startswith(f"The byte cannot be {text!r}")
    else:
        assert layout["dims"] == "512,256"
        assert layout["element"] == list(divmod(expected // (layout["bits"] // 8), 256))


def test_hexadecimal_element_is_one_index(request_api):
    query = {"model": "residual_cnn", "dims": "20x40", "format": "ND"}
    assert request_api("layout", **query, element="0x10, 3")["element"] == [16, 3]
    assert "There is no element [16]" in request_api("layout", **query, element="0x10")["error"]


def test_dynamic_model_has_no_planned_feature_memory(stagescope):
    arguments = "compile", "transformer_block", "--input_shape=input_ids:1,4~64"
    report = stagescope(*arguments, "--json").json
    sizes = {key: value for key, value in report["summary"].items() if key.endswith(("memory_size", "lower_bound"))}
    assert [key for key, value in sizes.items() if value is not None] == ["const_memory_size", "variable_memory_size"]
    assert report["input_shapes"] == {"input_ids": [1, -1], "attention_mask": [1, -1]}
    assert stagescope(*arguments).status == 0


def test_geared_model_time_matches_reported_shape():
    compilation = engine.compile("residual_cnn", input_shape="image:-1,3,64,64", dynamic_batch_size="4,1,2")
    report = compilation.report()
    assert report["input_shapes"] == {"image": [2, 3, 64, 64]}
    assert "the last gear: image [2,3,64,64]" in describe_figure_shapes(compilation)
    trace = compilation.load().execute({"image": generate_normal(2, 3, 64, 64)}).trace
    assert trace.end_us == pytest.approx(report["summary"]["modelled_us"])
