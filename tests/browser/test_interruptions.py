"""Multiple tabs, history navigation, cancellation, job eviction and deleted files."""

import re
import signal
import subprocess
import sys

from playwright.sync_api import expect

from tests.support.browser_driver import TOKEN, Driver
from tests.support.models import INFINITE_LOOP_MODEL, parse_model, save_model
from tests.support.paths import ROOT
from workbench.jobs.job_store import MAX_JOBS

MATCH_HEADLINE = "The outputs match the source model"
# A server whose compilation stages block while the file sys.argv[1] exists.
SLOW_SERVER = """
import os, sys, time
from engine.compiler import pass_manager
from workbench.cli.main import main

def run_when_unblocked(*args, original=pass_manager._run_step):
    while os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    return original(*args)

pass_manager._run_step = run_when_unblocked
main(["view", *sys.argv[2:]])
"""


def save_unary_model(op, path):
    return save_model(parse_model(f"g (float[2,8] x) => (float[2,8] y) {{ y = {op}(x) }}"), path)


def open_tab(ui):
    return Driver(ui.page.context.new_page(), ui.base_url)


def set_hidden(ui, is_hidden):
    """Override `document.hidden`, which is always false in a headless browser."""
    ui.page.evaluate(
        """value => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        is_hidden,
    )


def test_tabs_share_run_and_keep_separate_views(ui, tmp_path):
    model = save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "m.onnx")
    other_tab = open_tab(ui)
    ui.open_page("run", model)
    other_tab.open_page("stages", model, stage="ub_fusion")
    ui.press_key("r")
    expect(other_tab.page.locator("#run")).to_contain_text("%")
    assert other_tab.query["stage"] == "ub_fusion"
    other_tab.press_key("r")
    expect(other_tab.page.locator("#toast")).to_contain_text("m.onnx is still running")
    other_tab.page.get_by_role("button", name="Cancel").click()
    expect(ui.page.get_by_text("The run was cancelled.")).to_be_visible()


def test_hidden_tabs_disconnect_and_resynchronize(ui, tmp_path):
    model = save_unary_model("Tanh", tmp_path / "m.onnx")
    tabs = [ui, *(open_tab(ui) for _ in range(6))]
    for tab in tabs:
        tab.open_page("run", model)
        tab.page.get_by_text("seeded, plausible inputs").wait_for()
        set_hidden(tab, tab is not tabs[-1])
    tabs[-1].press_key("r")
    tabs[-1].page.get_by_text(MATCH_HEADLINE).wait_for()
    expect(ui.page.get_by_text(MATCH_HEADLINE)).to_be_hidden()
    set_hidden(ui, False)
    ui.page.get_by_text(MATCH_HEADLINE).wait_for()


def test_reload_back_and_forward(ui, tmp_path):
    ui.open_page("stages", save_unary_model("Tanh", tmp_path / "m.onnx"))
    ui.press_key("ArrowRight")
    ui.wait_for_stage("prepare")
    ui.press_key("r")
    ui.page.get_by_text(MATCH_HEADLINE).wait_for()
    ui.page.reload()
    ui.page.get_by_text(MATCH_HEADLINE).wait_for()
    for navigate, stage in ((ui.page.go_back, "prepare"), (ui.page.go_back, "import"), (ui.page.go_forward, "prepare")):
        navigate()
        ui.wait_for_stage(stage)
    ui.page.go_forward()
    expect(ui.page.get_by_text(MATCH_HEADLINE)).to_be_visible()


def test_evicted_run_can_be_rerun(ui, tmp_path):
    ui.open_page("accuracy", save_unary_model("Tanh", tmp_path / "m.onnx"))
    ui.press_key("r")
    ui.page.get_by_role("gridcell").first.click()
    ui.page.wait_for_url(re.compile("node="))
    link = ui.page.url
    ui.page.goto(f"{ui.base_url}/home")
    for index in range(MAX_JOBS):
        ui.page.request.get(
            f"{ui.base_url}/api/scene", params={"model": str(save_unary_model("Neg", tmp_path / f"{index}.onnx"))}
        )
    ui.page.goto(link)
    expect(ui.inspector).to_contain_text("Tanh")
    expect(ui.page.get_by_text(MATCH_HEADLINE)).to_be_hidden()
    ui.page.locator("#page .button.primary").click()
    expect(ui.page.get_by_text(MATCH_HEADLINE)).to_be_visible()


def test_model_file_modified_deleted_and_restored(ui, tmp_path):
    path = save_unary_model("Tanh", tmp_path / "m.onnx")
    ui.open_page("stages", path)
    ui.page.wait_for_selector("#stage-list li:last-child .done")
    save_unary_model("Softsign", path)
    ui.wait_for_view("view.scene.items.some(item => item.title === 'Softsign')")
    path.unlink()
    expect(ui.page.locator("body")).to_contain_text("No such file")
    save_unary_model("Relu", path)
    ui.wait_for_view("view.scene.items.some(item => item.title === 'Relu')")


def test_compilations_can_be_cancelled_and_restarted(create_driver, tmp_path, start_server):
    block_file = tmp_path / "hold"

    def start_and_cancel(start):
        block_file.touch()
        start()
        with ui.page.expect_response(re.compile("api/cancel")):
            ui.page.get_by_role("button", name="Cancel").click()
        ui.page.wait_for_timeout(300)  # What if cancels two jobs
        block_file.unlink()

    base_url = start_server(command=(sys.executable, "-c", SLOW_SERVER, block_file), cwd=ROOT)
    ui = create_driver(base_url)
    start_and_cancel(lambda: ui.open_page("streams", "branchy_net"))
    expect(ui.page.get_by_text("branchy_net was cancelled")).to_be_visible()
    ui.page.get_by_role("button", name="Start again").click()

    mode_select = ui.page.locator("#page select")
    mode_select.wait_for()
    start_and_cancel(lambda: mode_select.select_option(label="cv"))
    expect(ui.page.locator("#toast")).to_contain_text("cancelled")
    assert list(ui.query) == ["model"]
    mode_select.select_option(label="cv")
    ui.page.wait_for_url(re.compile("stream[a-z_]*="))

    ui.run_command("Go to What if")
    chip_button = ui.page.get_by_role("button", name="Ascend910B4")
    chip_button.wait_for()
    start_and_cancel(chip_button.click)
    ui.page.get_by_role("button", name="Start again").click()
    expect(ui.page.get_by_text("Compare the graphs")).to_be_visible()


def test_sigint_during_run_stops_server(create_driver, tmp_path, monkeypatch):
    temp_directory = tmp_path / "scratch"
    temp_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temp_directory))
    monkeypatch.setenv("STAGESCOPE_TOKEN", TOKEN)
    script = "import signal, sys; signal.signal(2, signal.default_int_handler); from workbench.cli.main import main; "
    arguments = [sys.executable, "-c", script + "sys.exit(main())", "view", "--port", "0", "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            ui = create_driver(re.search(r"http://[^/]+", server.stdout.readline())[0])
            ui.open_page("run", save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "m.onnx"))
            ui.press_key("r")
            ui.page.get_by_text("Running the tasks").wait_for()
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stderr.read(), server.wait(), list(temp_directory.iterdir())) == ("", 0, [])
    expect(ui.page.get_by_text("Is stagescope still running?")).to_be_visible()
