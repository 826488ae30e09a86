"""Control flow, gears, dynamic shapes and single ops in the browser."""

import json

from playwright.sync_api import expect

from tests.support.models import INFINITE_LOOP_MODEL, parse_model, save_model
from tests.support.single_ops import SOFTMAX


def get_chart_titles(ui):
    ui.page.locator(".chart canvas").wait_for()
    return ui.page.evaluate("document.querySelector('.chart').chart.data.boxes.map(box => box.title)")


def test_loop_body_view_and_timeline(ui):
    ui.open_page(model="refining_loop", stage="trans_node_insertion")
    ui.search_graph("op:transdata")
    ui.wait_for_view("view.scene.trail.length === 2 && view.highlights.selected.status === 'added'")
    ui.press_key("7")
    assert get_chart_titles(ui).count("LayerNorm") <= 1
    ui.press_key("r")
    ui.page.locator(".verdict.good").wait_for()
    ui.press_key("7")
    assert get_chart_titles(ui).count("LayerNorm") > 1


def test_infinite_loop_can_be_cancelled(ui, tmp_path):
    ui.open_page("run", save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "m.onnx"))
    ui.press_key("r")
    ui.page.get_by_text("Running the tasks").wait_for()
    ui.page.get_by_role("button", name="Cancel").click()
    expect(ui.page.get_by_text("The run was cancelled.")).to_be_visible()


def test_gear_configuration_and_selection(ui):
    page = ui.page
    page.goto(f"{ui.base_url}/home")
    page.get_by_label("Input shapes").fill("image:-1,3,64,64")
    page.get_by_text("Gears and more options").click()
    page.get_by_label("dynamic_batch_size").fill("3, 5")
    page.get_by_text("Residual CNN").click()
    ui.wait_for_stage("import")
    ui.press_key("6")
    page.get_by_label("Gear").select_option("image:3,3,64,64")
    page.get_by_text("Run with these").click()
    expect(page.locator(".outputs")).to_contain_text("float32 [3,10]")


def test_execute_graph_stages_and_allocator_history(ui):
    page = ui.page
    ui.open_page(model="candidate_filter", stage="constant_motion")
    expect(page.locator("#stage-list li")).to_have_count(21)
    ui.press_key("ArrowRight")
    ui.wait_for_stage("copy_flow_launch_fuse")
    ui.press_key("n")
    expect(ui.inspector).to_contain_text("can be embedded in the arguments")
    ui.wait_for_view(
        "view.highlights.selected?.outgoing.some(edge => edge.target.incoming.some(input => input.control))"
    )
    ui.press_key("5")
    page.get_by_text("Run the model first").wait_for()
    ui.press_key("6")
    for shapes, expected_text in (("candidates:600,32", "outside the range"), ("candidates:7,32", "The outputs match")):
        page.get_by_label("Input shapes").fill(shapes)
        page.keyboard.press("Enter")
        expect(page.locator("#page")).to_contain_text(expected_text)
    page.get_by_role("link", name="Memory").click()
    expect(page.locator(".buffers")).to_contain_text("[7,32]")
    ui.press_key("7")
    expect(page.locator("#page h1")).to_have_text("Timeline")
    assert {"InferShape", "CopyFlowLaunch", "memcpy H2D", "NonZero"} <= set(get_chart_titles(ui))


def test_single_op_page(ui, tmp_path):
    page = ui.page
    op_panel = ui.page.locator(".op")
    page.goto(f"{ui.base_url}/op")
    expect(op_panel).to_contain_text("float16 Conv2D reads NC1HWC0 and FRACTAL_Z")
    page.get_by_label("Op").first.select_option("Sqrt")
    expect(op_panel.locator("section h2")).to_have_text(["Sqrt AI Core"])
    page.get_by_label("Input x0").select_option("float64")
    expect(op_panel.locator("section h2")).to_have_text(["Sqrt AI CPU"])
    page.get_by_label("Origin shape").first.fill("2~9,4")
    for cache_status in ("built", "cached"):
        page.get_by_text("Run the op").click()
        expect(op_panel.locator(".figures")).to_contain_text("dynamic")
        expect(op_panel.locator(".figures")).to_contain_text(f"On this stream{cache_status}")
    page.get_by_label("Origin shape").first.fill("2x4")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text('Input 0 cannot be "2x4"')
    expect(page.get_by_label("Origin shape").first).to_have_value("2x4")
    (tmp_path / "ops.json").write_text(json.dumps([SOFTMAX]))
    ui.upload_files("Open ATC's --singleop JSON", tmp_path / "ops.json")
    expect(op_panel.locator("section h2")).to_have_text(["SoftmaxV2 AI Core"])
