"""The Accuracy page."""

import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.accuracy_models import (
    WRONG_RULE,
    build_faulty_model,
    build_ill_conditioned_model,
    build_twice_scaled_model,
)
from tests.support.browser_driver import Driver
from tests.support.models import save_model
from tests.support.pretrained_models import load_pretrained


def click_run(page):
    page.locator("#page").get_by_role("button", name="Run", exact=True).click()


def test_overflow_is_located_and_fixed(ui, tmp_path):
    page = ui.page
    ui.open_page("accuracy", save_model(build_faulty_model("overflow"), tmp_path / "m.onnx"))
    click_run(page)
    expect(page.locator(".verdict")).to_contain_text("The first culprit is square (Mul)")
    page.wait_for_function("document.querySelector('.chart')?.chart?.data.marker.label.endsWith('square')")
    page.get_by_text("Select the culprit").click()
    expect(ui.inspector).to_contain_text("float16 overflow in")
    expect(page.locator(".errors .selected")).to_contain_text("culprit")
    assert "culprit.onnx" in zipfile.ZipFile(ui.download_file(page.get_by_text("Cut it out").click)).namelist()
    page.fill("[name=tolerance]", "much")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("The tolerance cannot be much")
    page.get_by_text("Find the cause and a fix").click()
    assert "square" in ui.download_file(page.get_by_text("Download keep_dtype.cfg").click).read_text().split()
    page.get_by_text("Use it").click()
    page.get_by_text("Not run yet").wait_for()
    click_run(page)
    expect(page.locator(".verdict.good")).to_contain_text("The outputs match")


def test_faulty_rule_links_to_its_rewrite(ui, tmp_path, start_server):
    plugin = tmp_path / "rule.py"
    plugin.write_text(WRONG_RULE)
    base_url = start_server("--plugin", plugin)
    plugin_ui = Driver(ui.page.context.new_page(), base_url)
    plugin_ui.open_page("accuracy", save_model(build_twice_scaled_model(), tmp_path / "m.onnx"))
    click_run(plugin_ui.page)
    plugin_ui.page.get_by_text("Find the cause and a fix").click()
    plugin_ui.page.get_by_text("Show the rewrite").click()
    plugin_ui.wait_for_stage("graph_fusion")
    expect(plugin_ui.page.locator("body")).to_contain_text("second scales the weights.")
    assert plugin_ui.errors == []


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("smollm2", "first culprit is node_pow"),
        ("minilm_int8", "No precision choice will help"),
        ("bert_base", "match"),
    ],
)
def test_pretrained_model_verdict(name, expected_text, ui):
    path, page = load_pretrained(name)[0], ui.page
    ui.open_page("accuracy", path, inputs=path.with_suffix(".inputs.npz"))
    click_run(page)
    expect(page.locator(".verdict")).to_contain_text(expected_text, timeout=90_000)
    expect(page.locator(".errors .ag-row").nth(3)).to_be_visible()
    if name == "smollm2":
        page.get_by_text("Find the cause and a fix").click()
        expect(page.locator(".verdict.good")).to_contain_text("A fix, verified", timeout=90_000)


def test_chaotic_model_has_no_suggested_fix(ui, tmp_path):
    ui.open_page("accuracy", save_model(build_ill_conditioned_model(), tmp_path / "m.onnx"))
    click_run(ui.page)
    expect(ui.page.locator(".verdict")).to_contain_text("No precision choice will help")
    expect(ui.page.get_by_text("Find the cause and a fix")).to_have_count(0)
