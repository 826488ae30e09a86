"""Stepping through stages and changes, and comparing any two graphs."""

import pytest
from playwright.sync_api import expect

from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.examples import EXAMPLES
from tests.support.models import save_model

SELECTED = "view.highlights.selected"


def test_camera_follows_replaced_and_fused_node(ui):
    ui.open_page()
    ui.select_node("/block.1/BatchNormalization")
    ui.press_key("z")
    initial_position = ui.get_screen_position(SELECTED, "item.w / 2")
    titles = []
    for name in STAGE_NAMES[1 : FINAL_STAGE_INDEX + 1]:
        ui.press_key("ArrowRight")
        ui.wait_for_stage(name)
        assert ui.get_screen_position(SELECTED, "item.w / 2") == pytest.approx(initial_position, abs=1), name
        titles.append(ui.evaluate_view(f"{SELECTED}.title"))
    assert list(dict.fromkeys(titles)) == ["BatchNorm", "Conv2D", "Conv2D+Relu"]
    for name in reversed(STAGE_NAMES[:FINAL_STAGE_INDEX]):
        ui.press_key("ArrowLeft")
        ui.wait_for_stage(name)
    assert ui.evaluate_view(f"{SELECTED}.title") == "BatchNormalization"


def test_changes_are_grouped_stepped_and_replayed(ui):
    ui.open_page(stage="graph_fusion")
    stepper = ui.page.locator("#stepper")
    expect(ui.page.locator("#changes .rule").first).to_have_text("ConvBatchnormFusionPass8")
    ui.press_key("n")
    ui.press_key("n")
    expect(stepper).to_contain_text("2 of 9")
    expect(ui.inspector).to_contain_text("folds into the filter and bias of /block.0/Conv")
    ui.press_key("s", until="view.scene.counts.removed === 1")
    assert ui.evaluate_view("view.scene.boxes.filter(i => i.title === 'BatchNorm').length") == 7
    ui.press_key("p", until="view.scene.boxes.filter(i => i.title === 'BatchNorm').length === 8")
    ui.page.locator("#changes").get_by_text("PadConv2dFusionPass").click()
    expect(stepper).to_contain_text("only adds zeros")
    expect(ui.inspector.locator(".field-change").first).to_contain_text("pads[0, 0, 0, 0][1, 1, 1, 1]")


def test_stage_diff_display_modes(ui):
    ui.open_page(stage="trans_node_merging")
    assert ui.evaluate_view("view.scene.counts.removed") > 20
    ui.page.locator("#base").select_option("base:import")
    ui.wait_for_view("view.scene.counts.removed === 9 && view.scene.counts.added === 6")
    ui.page.get_by_role("button", name="Side by side").click()
    expect(ui.page.locator("#sides")).to_have_text("ImportTrans-node merging")
    ui.select_node("/block.0/Conv")
    assert ui.evaluate_view(f"[{SELECTED}.was.badge, {SELECTED}.badge]") == ["ND", "NC1HWC0"]
    ui.press_key("Backspace", until=f"{SELECTED}.kind === 'closed'")
    assert ui.evaluate_view(f"{SELECTED}.counts") == {"changed": 5, "removed": 2}
    ui.page.get_by_role("button", name="Result").click()
    ui.wait_for_view("!view.scene.counts.removed")


def test_inspector_shows_reasons_and_lineage(ui):
    ui.open_page(model="transformer_block", stage="task_generation")
    ui.search_graph("op:transdata")
    expect(ui.inspector).to_contain_text("TransData inserted because")
    ui.open_page(model="transformer_block", stage="ub_fusion")
    ui.page.locator("#changes .rule").filter(has_text="declined").first.click()
    expect(ui.inspector.locator("section").filter(has_text="Why not")).to_contain_text("is not fused")
    ui.select_node("/norm.0/LayerNorm")
    ui.inspector.locator(".relatives").get_by_role("button", name="Pow").click()
    ui.wait_for_view(
        f"view.scene.stage === 'graph_fusion' && {SELECTED}.title === 'Pow' && {SELECTED}.status === 'removed'"
    )
    expect(ui.inspector.locator(".relatives")).to_contain_text("Replaced byAddLayerNorm")


def test_file_diff_matches_cli_output(create_driver, stagescope, tmp_path, start_server):
    model = EXAMPLES["residual_cnn"].build()
    old_path = save_model(model, tmp_path / "old.onnx")
    node = next(node for node in model.graph.node if node.name == "/block.1/Relu")
    node.op_type, node.name = "Sigmoid", "/block.1/Sigmoid"
    new_path = save_model(model, tmp_path / "new.onnx")
    cli_reasons = [change["reason"] for change in stagescope("diff", old_path, new_path, "--json").json["changes"]]
    base_url = start_server(new_path, old_path)
    ui = create_driver(base_url)
    ui.page.goto(base_url)
    ui.page.locator("#base").select_option(label="old.onnx")
    ui.wait_for_view("view.scene.counts.added === 1 && view.scene.counts.removed === 1")
    assert len(cli_reasons) == 3
    for reason in cli_reasons:
        ui.press_key("n")
        expect(ui.page.locator("#stepper p")).to_have_text(reason)
        expect(ui.inspector.locator(".name")).to_have_text(reason.split()[0].rstrip(":"))
