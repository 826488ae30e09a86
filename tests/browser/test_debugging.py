"""The Dumps and Debug pages, and their marks on the timeline."""

import json
import zipfile
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect

from tests.support.accuracy_models import build_faulty_model, build_named_model
from tests.support.models import save_model


def wait_for_heat_map(ui, expression):
    ui.page.wait_for_function(f"(data => data && ({expression}))(document.querySelector('.viewer')?.heatMap?.data)")


def test_layer_dump_in_origin_and_storage_layouts(ui, tmp_path):
    page = ui.page
    ui.open_page("dumps", "branchy_net")
    page.fill("[name=layers]", "/stem/Cnv")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean /stem/Conv?")
    page.fill("[name=layers]", "/stem/Conv")
    page.fill("[name=steps]", "0|2")
    page.get_by_text("Run and dump").click()
    expect(page.locator(".dumped .ag-row")).to_have_count(4)
    page.locator(".dumped .ag-row").first.click()
    wait_for_heat_map(ui, "data.shape.join() === '1,32,24,24'")
    page.get_by_label("axis 1").fill("7")
    wait_for_heat_map(ui, "data.index[1] === 7")
    origin = np.load(ui.download_file(page.locator(".viewer").get_by_text("Download as .npy").click))
    assert page.evaluate("document.querySelector('.viewer').heatMap.values[25]") == origin[0, 7, 1, 1]
    page.get_by_label("Slice").fill("0, 99")
    page.keyboard.press("Enter")
    expect(page.locator(".viewer .problem")).to_contain_text("is not a valid slice of [1,32,24,24]")
    page.locator(".viewer").get_by_text("NC1HWC0").click()
    wait_for_heat_map(ui, "data.shape.join() === '1,2,24,24,16'")
    stored = np.load(ui.download_file(page.locator(".viewer").get_by_text("Download as .npy").click))
    assert np.array_equal(stored[0, 1, :, :, 3], origin[0, 19])
    assert len(zipfile.ZipFile(ui.download_file(page.get_by_text("Download all").click)).namelist()) == 5

    acl_config = {
        "dump": {"dump_data": "stats", "dump_list": [{"opname_range": [{"begin": "/stem/Conv", "end": "/stem/Relu"}]}]}
    }
    (tmp_path / "acl.json").write_text(json.dumps(acl_config))
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Use an acl.json").click()
    chooser.value.set_files(tmp_path / "acl.json")
    expect(page.locator("[name=ranges]")).to_have_value("/stem/Conv => /stem/Relu")
    expect(page.locator(".dumped .ag-row")).to_have_count(1)
    page.get_by_role("link", name="Timeline").click()
    page.wait_for_function("document.querySelector('.chart')?.chart?.data.marks.map(m => m.kind).join() === 'dump'")


def test_failed_task_dumps_its_inputs(ui, tmp_path):
    model = build_named_model("g (int64[3] ids) => (float[3,64] rows) { rows = Gather(w, ids) }")
    np.savez(tmp_path / "x.npz", ids=[1, 99, 2])
    ui.open_page("dumps", save_model(model, tmp_path / "m.onnx"), inputs=tmp_path / "x.npz")
    ui.page.get_by_text("Run and dump").click()
    expect(ui.page.get_by_role("alert")).to_contain_text("rows failed: index 99")
    ui.page.locator(".dumped .ag-row", has_text="input 1").click()
    wait_for_heat_map(ui, "data.statistics.maximum === 99")


def test_overflow_node_and_address_breakpoints(ui, tmp_path):
    page = ui.page
    status_panel = ui.page.locator(".stand")
    ui.open_page("debug", save_model(build_faulty_model("overflow"), tmp_path / "m.onnx"))
    expect(status_panel).to_contain_text("Before the first task")
    ui.press_key("n")
    expect(status_panel).to_contain_text("Task 1:")
    ui.press_key("c")
    expect(status_panel).to_contain_text("In square")
    expect(page.locator(".bytes small")).to_contain_text("Last written by task")
    status_panel.get_by_text("input 0").click()
    wait_for_heat_map(ui, "data.name.endsWith('input 0')")
    ui.press_key("c")
    expect(status_panel).to_contain_text("The run has ended")
    page.get_by_role("button", name="Restart").click()
    page.fill("[name=break-nodes]", "a")
    page.keyboard.press("Enter")
    expect(status_panel).to_contain_text("The breakpoint on a.")
    task_number = int(status_panel.locator("h2").inner_text().split()[1].strip(":"))
    page.get_by_role("button", name="Back").click()
    expect(status_panel).to_contain_text(f"Task {task_number - 1}:")
    page.get_by_role("button", name="Restart").click()
    page.fill("[name=break-address]", "0x10")
    page.keyboard.press("Enter")
    expect(status_panel).to_contain_text("The task wrote feature:0x10.")


def test_timeline_phases_tracks_marks_and_comparison(ui, tmp_path):
    page = ui.page
    model = save_model(build_faulty_model("overflow"), tmp_path / "m.onnx")
    ui.open_page("timeline", model, oo_level="O1")
    page.locator(".chart canvas").wait_for()
    ui.open_page("run", model)
    page.locator("#run").click()
    page.locator(".verdict").wait_for()
    page.get_by_role("link", name="Timeline").click()
    page.wait_for_function("document.querySelector('.chart')?.chart?.data.marks[0]?.text.includes('square')")
    data = page.evaluate("document.querySelector('.chart').chart.data")
    assert {"InitMdlMem", "DoTaskSink", "CopyMdlData", "MdlExecute"} <= {box["title"] for box in data["boxes"]}
    assert [track["title"] for track in data["tracks"]] == ["Feature memory", "AI Core"]
    page.locator(".chips .chip", has_text="m.onnx · oo_level=O1").last.click()
    expect(page.locator(".against .ag-row").first).to_contain_text("µs")
    assert ui.query["against"] == urlencode({"model": model, "oo_level": "O1"})
