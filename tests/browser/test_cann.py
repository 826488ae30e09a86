"""CANN graph dumps, .om files, profiles and tensor dumps in the browser."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.cann_files import EXPECTED, get_cann_path

CNN_DUMP_DIRECTORY = "dumps/cnn-compile-2020"


def open_file(ui, path):
    ui.page.goto(f"{ui.base_url}/stages?model={path}")


def go_to_page(ui, title):
    ui.page.get_by_role("link", name=title, exact=True).click()
    expect(ui.page.locator("#page h1")).to_have_text(title)


@pytest.mark.parametrize(
    "name", [name for name in EXPECTED if not name.startswith(CNN_DUMP_DIRECTORY) or "00035" in name]
)
def test_cann_file_opens(name, ui):
    open_file(ui, get_cann_path(name))
    if "nodes" in EXPECTED[name]:
        ui.wait_for_view("view.scene.boxes.length > 0")
    elif "pass_entries" in EXPECTED[name]:
        expect(ui.page.locator("#page")).to_contain_text(
            "Fusion rules" if EXPECTED[name]["pass_entries"] else "No rule matched"
        )
    else:
        expect(ui.page.locator(".figures")).to_contain_text("Measured time")
        ui.page.wait_for_function("document.querySelector('.chart')?.chart?.data.boxes.length > 10")


def test_zipped_graph_dumps_populate_pages(ui, tmp_path):
    page = ui.page
    page.goto(ui.base_url)
    ui.upload_files(
        "Drop an ONNX model here", shutil.make_archive(tmp_path / "dumps", "zip", get_cann_path(CNN_DUMP_DIRECTORY))
    )
    ui.wait_for_stage("BeforeSummaryHandle")
    ui.select_node("relu1_3")
    page.locator("[data-stage=mergedComputeGraph] button").click()
    ui.wait_for_stage("mergedComputeGraph")
    expect(ui.inspector).to_contain_text("Inferred: conv1_3relu1_3 does the work of conv1_3 and relu1_3.")
    go_to_page(ui, "Streams")
    expect(page.locator(".figures")).to_contain_text("HazardsNone")
    go_to_page(ui, "Memory")
    expect(page.locator(".buffers .selected")).to_contain_text("conv1_3relu1_3")
    page.get_by_text("Compare the planners").click()
    expect(page.locator(".planners canvas")).to_have_count(4)
    go_to_page(ui, "Passes")
    page.get_by_role("link", name="Run", exact=True).click()
    expect(page.locator("#notice")).to_contain_text("has nothing for this page")
    page.goto(f"{ui.base_url}/stages?model={get_cann_path(CNN_DUMP_DIRECTORY)}")
    page.get_by_text("Compile this graph with stagescope").click()
    ui.wait_for_stage("import")


def test_om_with_profile(create_driver, tmp_path, start_server):
    rows = (
        "Op Name,OP Type,Task Start Time(us),Task "
        "Duration(us)\nrecognition/d_h1/Conv2D,Conv2D,5,777\ngeneration/Relu,Relu,800,3\n"
    )
    (tmp_path / "op_summary.csv").write_text(rows)
    base_url = start_server(tmp_path / "op_summary.csv", get_cann_path("om/autoencoder.om"))
    ui = create_driver(base_url)
    ui.page.goto(base_url)
    ui.wait_for_view("view.scene.note?.startsWith('measured') && view.scene.items.some(i => i.badge === '777.0 µs')")
    ui.select_node("recognition/d_h1/Conv2D")
    expect(ui.inspector).to_contain_text("measured777.0 µs")
    go_to_page(ui, "Timeline")
    expect(ui.page.locator(".against .ag-row").first).to_contain_text("777.0 µs")
    expect(ui.page.locator(".chart canvas")).to_have_count(2)
    ui.page.get_by_role("button", name="More").click()
    go_to_page(ui, "Summary")
    expect(ui.page.locator("pre.command")).to_contain_text("--framework=3")


def test_directory_with_multiple_graphs(ui):
    open_file(ui, get_cann_path("dumps/unet-training"))
    ui.wait_for_view("view.scene.boxes.length > 3")
    ui.page.get_by_label("Part").select_option("mergedGraph_4")
    ui.wait_for_view("view.scene.boxes.length === 1")


def test_tensor_dumps_with_and_without_model(ui, stagescope, tmp_path):
    page = ui.page
    stagescope("run", "residual_cnn", "--dump", tmp_path / "d", "--dump_format", "cann")
    open_file(ui, tmp_path / "d")
    page.locator(".dumped .ag-row", has_text="/stem/Conv").click()
    page.locator(".viewer").get_by_text("NC1HWC0").click()
    page.wait_for_function("document.querySelector('.viewer').heatMap.data.shape.length === 5")
    ui.open_page("accuracy")
    page.fill("[name=device]", str(tmp_path / "d"))
    page.keyboard.press("Enter")
    expect(page.locator(".verdict")).to_contain_text("These are a device's numbers")
    expect(page.locator(".device")).to_contain_text("Vs. emulator")
