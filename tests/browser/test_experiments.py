"""The Passes and What if pages, pasted atc commands, and saved compilations."""

import json
import zipfile

from playwright.sync_api import expect

from engine.examples import EXAMPLES
from tests.support.models import save_model
from tests.support.paths import ROOT


def get_metric_cells(ui, label):
    return ui.page.locator(".versus tr", has_text=label).first.locator("td")


def test_rule_links_to_reasons_nodes_and_experiment(ui):
    page = ui.page
    ui.open_page("passes")
    expect(page.locator('[data-rule="ConvBatchnormFusionPass"] small')).to_have_text(["8", "8", "0"])
    counts = json.loads(ui.download_file(page.get_by_text("fusion_result.json").click).read_text())
    assert counts["session_and_graph_id_0_0"]["graph_fusion"]["PadConv2dFusionPass"]["effect_times"] == "1"
    page.get_by_role("button", name="PadConv2dFusionPass").click()
    expect(page.locator(".ag-row", has_text="applied")).to_have_count(1)
    page.get_by_text("In graph").click()
    ui.wait_for_stage("graph_fusion")
    expect(ui.inspector).to_contain_text("only adds zeros around the image")
    page.go_back()
    page.get_by_role("button", name="What if it is off?").click()
    expect(page.get_by_text("Compiled again from Graph fusion")).to_be_visible()
    expect(get_metric_cells(ui, "Kernels").nth(3)).to_have_text("+1")
    page.get_by_text("Measure the error").click()
    expect(get_metric_cells(ui, "Relative error").nth(2)).to_contain_text("0.000")
    with zipfile.ZipFile(ui.download_file(page.get_by_role("link", name="Download", exact=True).click)) as archive:
        assert b"--optimization_switch=PadConv2dFusionPass:off" in archive.read("atc.sh")
    page.get_by_text("Compare the graphs").click()
    ui.wait_for_stage("task_generation")
    expect(page.locator("#changes")).to_contain_text("Added")


def test_pins_from_inspector_and_form(ui):
    page = ui.page
    ui.open_page(stage="format_judge")
    ui.select_node("/stem/Relu")
    ui.inspector.get_by_text("it ran in ND?").click()
    expect(get_metric_cells(ui, "TransData").nth(3)).to_have_text("+2")
    page.get_by_label("Pin a node").fill("/stem/Conv")
    ui.press_key("Enter")
    expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("cannot run in float32")
    page.get_by_label("Chip").select_option("Ascend910B4")
    expect(page.get_by_text("# customize_dtypes.cfg")).to_contain_text("/stem/Conv::InputDtype:float32,float32")
    page.get_by_role("button", name="pin_dtype=").click()
    expect(page.locator(".experiment .chip")).to_have_count(2)
    page.get_by_label("Any other option").fill("--frobnicate=1")
    ui.press_key("Enter")
    expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("Unknown option frobnicate")


def test_atc_command_compile_save_and_reopen(ui, tmp_path):
    page = ui.page
    model = save_model(EXAMPLES["residual_cnn"].build(), tmp_path / "net.onnx")
    page.goto(f"{ui.base_url}/home")
    page.get_by_label("Or paste an atc command").press_sequentially("$ atc --framework=3 ", delay=1)
    page.get_by_role("button", name="Compile", exact=True).click()
    expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("reads only ONNX")
    command = f"atc --model='{model}' \\\n --framework=5 --output={tmp_path}/out --soc_version=Ascend910A --log=info"
    page.get_by_label("Or paste an atc command").fill(command)
    page.get_by_role("button", name="Compile", exact=True).click()
    ui.wait_for_stage("import")
    expect(ui.inspector).to_contain_text("--log has no effect")
    ui.press_key("3")
    saved_path = tmp_path / "sent.stagescope"
    ui.download_file(page.get_by_text("Save the compilation").click).rename(saved_path)
    model.unlink()
    assert list(tmp_path.iterdir()) == [saved_path]
    page.goto(f"{ui.base_url}/home")
    ui.upload_files("Drop an ONNX model here", saved_path)
    ui.wait_for_stage("import")
    expect(page.locator("#model")).to_contain_text("Ascend910A")
    page.get_by_role("link", name="What if").click()
    page.get_by_label("Chip").select_option("Ascend310P3")
    expect(get_metric_cells(ui, "Modelled time").nth(3)).to_contain_text("+")


def test_plugin_and_non_ge_rules_are_labeled(create_driver, start_server):
    base_url = start_server("decoder_block", "--plugin", ROOT / "examples/custom_rules.py")
    ui = create_driver(base_url)
    ui.open_page("passes", "decoder_block")
    expect(ui.page.locator('[data-rule="FoldScaleIntoMatMul"]')).to_have_text("FoldScaleIntoMatMulplugin110")
    ui.page.locator('[data-rule="RmsNormFusion"]', has_text="not in GE").click()
    ui.page.get_by_role("button", name="What if it is on?").click()
    expect(get_metric_cells(ui, "RmsNorm")).to_have_text(["RmsNorm", "0", "2", "+2"])


def test_charts_render_all_task_kinds(ui):
    for model, options in (
        ("vector_mix", {"precision_mode_v2": "origin"}),
        ("upsampler", {"soc_version": "Ascend310B1"}),
    ):
        for name in ("streams", "memory", "timeline"):
            ui.open_page(name, model, **options)
            ui.page.wait_for_function("document.querySelector('.chart')?.chart?.data.boxes.length > 5")
        expect(ui.page.locator(".kernels .ag-row").first).to_contain_text("µs")
