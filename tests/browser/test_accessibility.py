"""Accessibility: keyboard navigation, small viewports and WCAG rules."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from workbench.site_map import PAGES

AXE_OPTIONS = {"runOnly": ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"], "resultTypes": ["violations"]}
OVERFLOWING_JS = """[...document.querySelectorAll("#top, #toolbar, #page, #inspector")]
    .filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.id)"""
# Every clickable element must be focusable.
UNFOCUSABLE_JS = """[...document.querySelectorAll("[data-go], [data-command], [data-example], [data-widget=recompile]")]
    .filter((node) => node.tabIndex < 0 && !node.querySelector("button")).map((node) => node.outerHTML)"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_pages_meet_wcag_and_fit_1280_by_720(ui, theme):
    ui.page.set_viewport_size({"width": 1280, "height": 720})
    ui.page.emulate_media(color_scheme=theme)
    ui.open_page("stages", "branchy_net", stage="format_judge", **{"try": "precision_mode=allow_mix_precision"})
    ui.press_key("n")
    ui.press_key("r")
    ui.page.get_by_text("The outputs match").wait_for()
    failures = []
    for name, page in PAGES.items():
        ui.run_command(f"Go to {page.title}")
        ui.page.wait_for_selector(f".page[data-page={name}]" if page.view else "#stepper", state="attached")
        expect(ui.page.locator(".spinner:visible")).to_have_count(0)
        violations = Axe().run(ui.page, options=AXE_OPTIONS).response["violations"]
        for violation in violations:
            failures += [(name, violation["id"], node["html"], node["failureSummary"]) for node in violation["nodes"]]
        for script in (OVERFLOWING_JS, UNFOCUSABLE_JS):
            failures += [(name, element) for element in ui.page.evaluate(script)]
    assert failures == []


def focus_with_tab(ui, text):
    for _ in range(120):
        ui.press_key("Tab")
        if ui.page.evaluate(
            "text => (e => e.name === text || e.innerText.startsWith(text))(document.activeElement)", text
        ):
            return
    pytest.fail(f"120 Tab presses did not focus {text!r}")


def test_keyboard_only_navigation(ui):
    ui.page.goto(f"{ui.base_url}/home")
    ui.page.get_by_text("Branchy network").wait_for()
    focus_with_tab(ui, "Branchy network")
    ui.press_key("Enter")
    ui.wait_for_stage("import")
    ui.press_key("4")
    ui.page.wait_for_function("document.querySelector('.chart')?.chart")
    for key, kind in (("n", "Cast"), ("n", "TransData"), ("p", "Cast")):
        ui.press_key(key)
        expect(ui.inspector.locator("h2").first).to_contain_text(kind)
    ui.press_key("w")
    ui.page.wait_for_function("location.search.includes('span=')")
    ui.page.get_by_text("Delete", exact=True).first.wait_for()
    focus_with_tab(ui, "Delete")
    for key in ("ArrowDown", "Enter"):
        ui.press_key(key)
    expect(ui.page.locator(".verdict")).to_contain_text("Race")
    focus_with_tab(ui, "Undo the changes")
    ui.press_key("Enter")
    expect(ui.page.locator(".verdict")).to_be_hidden()


def test_control_keeps_focus_after_rerender(ui):
    ui.open_page("whatif")
    ui.page.locator("[name=soc_version]").focus()
    ui.press_key("ArrowDown")
    expect(ui.page.get_by_text("Compare the graphs")).to_be_visible()
    expect(ui.page.locator("[name=soc_version]")).to_be_focused()
    ui.press_key("Escape")
    ui.press_key("2")
    ui.wait_for_stage("import")
