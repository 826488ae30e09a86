"""State that must survive an action, and state that must not reach the next model."""

import re
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from engine.examples import EXAMPLES
from tests.support.accuracy_models import build_faulty_model
from tests.support.browser_driver import Driver
from tests.support.models import INFINITE_LOOP_MODEL, parse_model, save_model
from workbench.jobs.job_store import MAX_JOBS

MATCH_HEADLINE = "The outputs match the source model"
UNSAFE_OPTIONS = {"soc_version": "Ascend910B4", "multi_stream_parallel_mode": "LoadBalance:4", "drop_events": "4"}


def save_negation_model(path):
    return save_model(parse_model("g (float[1,3,1,1] x) => (float[1,3,1,1] y) { y = Neg(x) }"), path)


def click_button(ui, name):
    ui.page.locator("#page").get_by_role("button", name=name, exact=True).click()


def go_to_page(ui, title):
    ui.page.get_by_role("button", name=re.compile("^Search")).click()
    ui.page.keyboard.type(f"Go to {title}")
    ui.press_key("Enter")
    expect(ui.page.locator("#page h1")).to_have_text(title)


def download_output(ui):
    return np.load(ui.download_file(ui.page.get_by_text("Download the outputs").click))["y"].ravel()


def drop_file(ui, path):
    ui.page.evaluate(
        """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [path.name, list(path.read_bytes())],
    )


@pytest.mark.parametrize("route", ["example", "path", "upload", "drop", "palette"])
def test_options_of_one_model_do_not_reach_the_next(route, ui, tmp_path):
    page = ui.page
    path = save_negation_model(tmp_path / "next.onnx")
    is_from_home = route in ("example", "path", "upload")
    ui.open_page("home" if is_from_home else "stages", "branchy_net", image_mean="0.5", **UNSAFE_OPTIONS)
    if is_from_home:
        page.locator("[name=oo_level]").select_option("O1")
    if route == "example":
        page.get_by_text(EXAMPLES["residual_cnn"].title).click()
    elif route == "path":
        page.get_by_label("Or its path").fill(str(path))
        ui.press_key("Enter")
    elif route == "upload":
        ui.upload_files("Drop an ONNX model here", path)
    elif route == "drop":
        drop_file(ui, path)
    else:
        with page.expect_file_chooser() as chooser:
            ui.run_command("Open a model file")
        chooser.value.set_files(path)
    expect(page.locator("#toast")).to_contain_text("drop_events")
    options = ui.query
    assert options.pop("model").endswith("residual_cnn" if route == "example" else "next.onnx")
    assert options == {"soc_version": "Ascend910B4"} | ({"oo_level": "O1"} if is_from_home else {})


@pytest.mark.parametrize("method", ["form", "atc command"])
def test_change_of_chip_keeps_the_input_files(method, ui, tmp_path):
    Image.new("RGB", (1, 1), (255, 0, 51)).save(tmp_path / "photo.png")
    settings = {"inputs": str(tmp_path / "photo.png"), "image_std": "0.5", "tolerance": "0.02"}
    model = str(save_negation_model(tmp_path / "m.onnx"))
    ui.open_page("home", model, precision_mode_v2="origin", **settings)
    if method == "form":
        ui.page.locator("[name=soc_version]").select_option(label="Ascend910B4")
    else:
        ui.page.fill("[name=atc]", "atc --model=m.onnx --soc_version=Ascend910B4 --precision_mode_v2=origin")
    click_button(ui, "Compile")
    ui.wait_for_stage("import")
    assert ui.query == {
        "model": model,
        "soc_version": "Ascend910B4",
        "precision_mode": "must_keep_origin_dtype",
        **settings,
    }
    ui.press_key("r")
    np.testing.assert_allclose(download_output(ui), [-2, 0, -0.4], atol=1e-6)

    ui.page.locator("#model").click()
    expect(ui.page.locator("[name=atc]")).to_have_value("")
    ui.page.get_by_label("Input files").fill("")
    click_button(ui, "Compile")
    ui.page.wait_for_url(lambda url: "inputs=" not in url)


def test_run_applies_a_typed_image_mean(ui, tmp_path):
    Image.new("RGB", (1, 1), (255, 0, 51)).save(tmp_path / "photo.png")
    ui.open_page("run", save_negation_model(tmp_path / "m.onnx"), inputs=tmp_path / "photo.png")
    ui.page.get_by_label("Image mean").fill("half")
    click_button(ui, "Run")
    expect(ui.page.locator("#toast")).to_contain_text("The image mean and std are numbers")
    ui.page.get_by_label("Image mean").fill("0.5")
    click_button(ui, "Run")
    np.testing.assert_allclose(download_output(ui), [-0.5, 0.5, 0.3], atol=1e-3)
    expect(ui.page.get_by_label("Image mean")).to_have_value("0.5")


def test_typed_values_survive_a_run_but_not_a_change_of_model(ui, tmp_path):
    ui.open_page("debug", save_negation_model(tmp_path / "m.onnx"))
    ui.page.fill("[name=break-nodes]", "y")
    ui.page.select_option("[name=break-overflow]", "no")
    ui.page.locator("#run").click()
    ui.page.get_by_text(MATCH_HEADLINE).wait_for()
    go_to_page(ui, "Debug")
    expect(ui.page.locator("[name=break-overflow]")).to_have_value("no")
    ui.page.locator("[name=break-nodes]").press("End")
    ui.page.keyboard.type("; z")
    expect(ui.page.locator("[name=break-nodes]")).to_have_value("y; z")

    drop_file(ui, save_negation_model(tmp_path / "next.onnx"))
    ui.wait_for_stage("import")
    go_to_page(ui, "Debug")
    expect(ui.page.locator("[name=break-nodes]")).to_have_value("")


def test_mistyped_layer_name_keeps_the_previous_dump(ui, tmp_path):
    page = ui.page
    ui.open_page("dumps", save_negation_model(tmp_path / "m.onnx"))
    click_button(ui, "Run and dump")
    expected_names = zipfile.ZipFile(ui.download_file(page.get_by_text("Download all").click)).namelist()
    page.fill("[name=layers]", "missing")
    click_button(ui, "Run and dump")
    expect(page.get_by_role("alert")).to_contain_text("missing")
    expect(page.get_by_text("The previous result is shown below.")).to_be_visible()
    expect(page.locator(".dumped .ag-row")).to_have_count(len(expected_names) - 1)
    assert zipfile.ZipFile(ui.download_file(page.get_by_text("Download all").click)).namelist() == expected_names


def test_keep_dtype_download_survives_a_dump_and_applying_the_fix(ui, tmp_path):
    page = ui.page
    link = ui.page.get_by_text("Download keep_dtype.cfg")
    ui.open_page("accuracy", save_model(build_faulty_model("overflow"), tmp_path / "m.onnx"))
    click_button(ui, "Run")
    click_button(ui, "Find the cause and a fix")
    expected_text = ui.download_file(link.click).read_text()
    go_to_page(ui, "Dumps")
    click_button(ui, "Run and dump")
    page.get_by_text("Download all").wait_for()
    go_to_page(ui, "Accuracy")
    click_button(ui, "Use it")
    page.get_by_text("Not run yet").wait_for()
    assert ui.download_file(link.click).read_text() == expected_text
    click_button(ui, "Run")
    page.get_by_text(MATCH_HEADLINE).wait_for()
    assert ui.download_file(link.click).read_text() == expected_text


def test_each_page_shows_only_the_errors_of_its_own_tasks(ui, tmp_path):
    page = ui.page
    alert = ui.page.locator("#page").get_by_role("alert")
    ui.open_page("accuracy", save_negation_model(tmp_path / "m.onnx"))
    click_button(ui, "Run")
    page.get_by_text(MATCH_HEADLINE).wait_for()
    go_to_page(ui, "Executor")
    ui.submit_executor_form(requests="2")
    page.get_by_text("All 2 answers match").wait_for()
    ui.submit_executor_form(others="missing.onnx")
    expect(alert).to_contain_text("missing.onnx")
    expect(page.get_by_text("All 2 answers match")).to_be_visible()
    for title in ("Dumps", "Timeline", "Run", "Accuracy"):
        go_to_page(ui, title)
        expect(alert).to_have_count(0)
        expect(page.get_by_text(MATCH_HEADLINE)).to_have_count(int(title in ("Run", "Accuracy")))

    page.fill("[name=device]", str(tmp_path / "no_dump"))
    click_button(ui, "Compare")
    expect(alert).to_contain_text("no_dump")
    go_to_page(ui, "Run")
    expect(alert).to_have_count(0)
    expect(page.get_by_text(MATCH_HEADLINE)).to_be_visible()


def test_opening_more_models_does_not_cancel_a_watched_run(ui, tmp_path):
    other_tab = Driver(ui.page.context.new_page(), ui.base_url)
    ui.open_page("run", save_model(parse_model(INFINITE_LOOP_MODEL), tmp_path / "m.onnx"))
    click_button(ui, "Run")
    ui.page.get_by_text("Running the tasks").wait_for()
    other_tab.open_page("home", "")
    paths = [str(save_negation_model(tmp_path / f"{index}.onnx")) for index in range(MAX_JOBS + 1)]
    statuses = other_tab.page.evaluate(
        """paths => Promise.all(paths.map(async (model) =>
            (await fetch(`api/compile?${new URLSearchParams({ model })}`, { method: "POST" })).status))""",
        paths,
    )
    assert statuses == [200] * len(paths)
    click_button(ui, "Cancel")
    expect(ui.page.get_by_text("The run was cancelled.")).to_be_visible()
