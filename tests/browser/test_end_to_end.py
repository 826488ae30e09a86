"""End-to-end flows from upload to timeline, and errors when opening a model."""

import json

import numpy as np
import onnx
from PIL import Image
from playwright.sync_api import expect

from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.examples import EXAMPLES
from tests.support.bad_models import write_bad_models
from tests.support.browser_driver import run_server
from tests.support.models import compute_max_error, generate_normal, parse_model, run_onnxruntime, save_model
from tests.support.unknown_op_models import DESCRIBED, WEIGHTS


def test_upload_compile_run_and_profile(ui, tmp_path):
    page = ui.page
    model = EXAMPLES["branchy_net"].build()
    inputs = {"image": generate_normal(1, 3, 48, 48)}
    expected = run_onnxruntime(model, inputs)
    onnx.save(model, tmp_path / "my net.onnx", save_as_external_data=True, location="weights.data")
    np.savez(tmp_path / "x.npz", **inputs)
    page.goto(ui.base_url)
    page.get_by_label("Chip").select_option(label="Ascend910B4")
    ui.upload_files("Drop an ONNX model here", tmp_path / "weights.data", tmp_path / "my net.onnx")
    ui.wait_for_stage("import")
    expect(page.locator("#model")).to_contain_text("my net.onnxAscend910B4")

    ui.select_node("/mixed.0/l2/LpPool")
    for name in STAGE_NAMES[1 : FINAL_STAGE_INDEX + 1]:
        ui.press_key("ArrowRight")
        ui.wait_for_stage(name)
    expect(ui.inspector).to_contain_text("AI CPU")

    def go_to_page(title):
        page.get_by_role("link", name=title, exact=True).click()
        expect(page.locator("#page h1")).to_have_text(title)
        expect(ui.inspector.locator(".name")).to_have_text("/mixed.0/l2/LpPool")

    go_to_page("Streams")
    expect(page.locator(".events .ag-row")).to_have_count(4)
    go_to_page("Memory")
    expect(page.locator(".buffers .ag-row.selected")).to_contain_text("l2/LpPool")
    page.wait_for_function("document.querySelector('.chart').chart?.selectedBoxes.length === 1")
    go_to_page("Run")
    ui.upload_files("Choose input files", tmp_path / "x.npz")
    expect(page.get_by_text("the inputs in x.npz")).to_be_visible()
    page.locator("#page").get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".verdict h2")).to_have_text("The outputs match the source model")
    outputs = dict(np.load(ui.download_file(page.get_by_text("Download the outputs").click)))
    assert compute_max_error(outputs, expected) < 0.002
    page.locator(".dumps .ag-row").get_by_text("trans_Cast_0").click()
    expect(ui.inspector.locator(".histogram .bars path").first).to_be_attached()
    dump = np.load(ui.download_file(ui.inspector.get_by_text("Download as .npy").click))
    np.testing.assert_array_equal(dump, inputs["image"].astype(np.float16))

    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".kernels .ag-row.selected")).to_contain_text("trans_Cast_0")
    expect(page.locator(".types .ag-row").first).to_contain_text("%")
    assert json.loads(ui.download_file(page.get_by_text("Download the trace").click).read_text())["traceEvents"]


def test_view_command_opens_import_stage_with_options(create_driver):
    with run_server("transformer_block", "--input_shape", "input_ids:1,24") as base_url:
        ui = create_driver(base_url)
        ui.page.goto(base_url)
        ui.wait_for_stage("import")
        ui.press_key("ArrowRight")
        ui.wait_for_stage("prepare")
        assert ui.evaluate_view("view.scene.items.find(i => i.title === 'attention_mask').label") == "1×24 i64"
    expect(ui.page.locator("#problem")).to_contain_text("The server does not answer")


def test_chart_selection_zoom_and_reload(ui):
    ui.open_page("timeline", "branchy_net")
    canvas = ui.page.locator(".chart canvas")
    canvas.wait_for()
    x, y, width, height = ui.page.evaluate(
        "(c => c.getAxes().getBoxRect(c.data.boxes.find(box => box.y[0] > 1)))(document.querySelector('.chart').chart)"
    )
    canvas.click(position={"x": x + width / 2, "y": y + height / 2})
    expect(ui.inspector.locator("h2")).to_have_text("LpPool")
    ui.page.mouse.wheel(0, -400)
    ui.page.wait_for_url("**span=**")
    ui.page.reload()
    canvas.wait_for()
    visible_end = ui.page.evaluate("document.querySelector('.chart').chart.to")
    assert abs(visible_end - float(ui.query["span"].split("_")[1])) < 0.01


def test_invalid_file_shows_error_and_keeps_form(ui, tmp_path):
    page = ui.page
    for path, expected_messages in write_bad_models(tmp_path).items():
        page.goto(f"{ui.base_url}/home")
        page.get_by_label("Or its path").fill(f' "{path}" ')
        page.keyboard.press("Enter")
        for message in expected_messages:
            expect(page.get_by_role("alert").filter(visible=True)).to_contain_text(message)
        if path.name == "custom.onnx":
            assert ui.evaluate_view("view.scene.boxes.length") == 5  # the imported graph is still displayed
        else:
            expect(page.get_by_label("Or its path")).to_have_value(f' "{path}" ')
            page.goto(f"{ui.base_url}/memory?model={path}")
            expect(page.get_by_role("alert").filter(visible=True)).to_contain_text(expected_messages[0])


def test_invalid_option_shows_error(ui):
    page = ui.page
    alert = ui.page.get_by_role("alert").filter(visible=True)
    page.goto(f"{ui.base_url}/stages?model=residual_cnn&soc_versoin=Ascend910B4")
    expect(alert).to_contain_text("Unknown option soc_versoin. Did you mean soc_version?")
    page.goto(f"{ui.base_url}/stages?model=residual_cnn&soc_version=Ascend9")
    expect(alert).to_contain_text("Use Ascend310P3, Ascend310B1,")
    page.get_by_text("Change the model or its options").click()
    page.get_by_label("Input shapes").fill("image=1")
    page.get_by_role("button", name="Compile", exact=True).click()
    expect(alert).to_contain_text('cannot read "image=1"')


def test_page_without_model_links_to_examples(ui):
    ui.page.goto(f"{ui.base_url}/streams")
    ui.page.get_by_role("button", name="Open a model").click()
    ui.page.get_by_text("Residual CNN").click()
    ui.wait_for_stage("import")
    ui.page.go_back()
    expect(ui.page.get_by_text("Residual CNN")).to_be_visible()


def test_overflow_selects_node_and_colors_graph(ui, tmp_path):
    text = "g (float[8] x) => (float[8] y) { big = Mul(x, k) square = Mul(big, big) y = Sqrt(square) }"
    ui.open_page("run", save_model(parse_model(text, k=np.float32(1000)), tmp_path / "m.onnx"))
    ui.press_key("r")
    ui.page.get_by_text("Select the first overflow").click()
    expect(ui.inspector).to_contain_text("float16 overflow in")
    ui.page.get_by_text("See the error on the graph").click()
    ui.wait_for_view("view.highlights.selected?.colour === 'heat4'")


def test_node_names_are_html_escaped(ui, tmp_path):
    name = '<img src="x" onerror="window.ran=1">'
    model = parse_model("g (float[2] x) => (float[2] y) { y = Softmax(x) }")
    model.graph.node[0].name = name
    ui.open_page(model=save_model(model, tmp_path / "m.onnx"), stage="dtype_judge")
    ui.select_node(name)
    ui.press_key("7")
    expect(ui.page.locator(".kernels .ag-row.selected")).to_contain_text(name)
    assert ui.page.locator('img[src="x"]').count() == 0


def test_unknown_op_is_marked_and_compilation_continues(ui, tmp_path):
    ui.open_page(model=save_model(parse_model(DESCRIBED, **WEIGHTS), tmp_path / "m.onnx"), stage="task_generation")
    expect(ui.page.get_by_role("alert").filter(visible=True)).to_contain_text("acme::Blend (b)")
    ui.select_node("b")
    expect(ui.inspector).to_contain_text("--plugin")


def test_image_input_is_resized_and_normalized(ui, tmp_path):
    Image.new("RGB", (9, 9), (255, 0, 51)).save(tmp_path / "photo.PNG")
    ui.open_page(
        "run", save_model(parse_model("g (float[1,3,1,1] x) => (float[1,3,1,1] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    )
    ui.upload_files("Choose input files", tmp_path / "photo.PNG")
    expect(ui.page.locator("#page").get_by_text("resized from 9×9 to 1×1")).to_be_visible()
    ui.page.get_by_label("Image std").fill("0.5")
    ui.press_key("Enter")
    expect(ui.page.locator("#page").get_by_text("and normalised")).to_be_visible()
    ui.page.locator("#page").get_by_role("button", name="Run", exact=True).click()
    outputs = np.load(ui.download_file(ui.page.get_by_text("Download the outputs").click))
    np.testing.assert_allclose(outputs["y"].ravel(), [-2, 0, -0.4], atol=1e-3)
