"""The Executor page, and AIPP on the Run page."""

import json

from PIL import Image
from playwright.sync_api import expect


def test_argument_table_shows_patched_addresses(ui):
    ui.open_page("executor")
    expect(ui.page.get_by_text("Not executed yet")).to_be_visible()
    ui.submit_executor_form(requests="none")
    expect(ui.page.get_by_text("requests cannot be none")).to_be_visible()
    ui.submit_executor_form(requests="5", buffers="fresh")
    expect(ui.page.get_by_text("All 5 answers match")).to_be_visible()
    rows = ui.page.locator(".arguments .ag-row")
    expect(rows.filter(has_text="INPUT image")).to_contain_text("1 to 5")
    ui.page.locator(".arguments").scroll_into_view_if_needed()
    ui.page.get_by_role("gridcell", name="INPUT image").click()
    expect(ui.inspector.locator(".name")).to_contain_text("Cast")
    expect(ui.page.get_by_text("DoTaskSink")).to_be_visible()
    ui.submit_executor_form(timeout_us="100")
    expect(ui.page.get_by_role("alert")).to_contain_text("timed out after 100.0 µs. Stream 0 is running")


def test_ranks_share_one_timeline(ui):
    ui.open_page("executor", "parallel_mlp_rank0")
    ui.submit_executor_form()
    expect(ui.page.get_by_text("All 16 answers match")).to_be_visible()
    lanes = ui.page.wait_for_function("document.querySelector('.chart').chart?.data.lanes").json_value()
    assert [rank for name, rank in lanes if name.startswith("Follows")] == ["Rank 0"] * 2 + ["Rank 1"] * 2
    trace = ui.download_file(ui.page.get_by_text("Download the trace").click)
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {0, 1}


def test_variable_and_concurrent_model(ui):
    ui.open_page("executor", "running_average")
    ui.submit_executor_form(others="residual_cnn", priorities="0,7", requests="3")
    expect(ui.page.get_by_text("Throughput of residual_cnn")).to_be_visible()
    expect(ui.page.locator("tr", has_text="float32 [1,16,32,32]")).to_contain_text("state")


def test_aipp_step_previews(ui, tmp_path):
    Image.new("RGB", (50, 40), "red").save(tmp_path / "red.png")
    ui.open_page("run", "camera_cnn", inputs=str(tmp_path / "red.png"))
    ui.page.locator("#page").get_by_role("button", name="Run", exact=True).click()
    expect(ui.page.locator(".steps figcaption")).to_contain_text(
        ["as it arrives", "Crop", "Colour", "Normalise", "Pad"]
    )
    expect(ui.inspector.get_by_text("resized from 50×40 to 96×80")).to_be_visible()
