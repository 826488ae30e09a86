"""Counts and times that are assembled in the browser."""

from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.models import save_model
from tests.support.ranked_models import build_ranked_model

# Records each text that the canvas code paints for one side.
GET_PAINTED_TEXTS_JS = """async side => {
    const { paintScene } = await import(new URL("graph/paint.js", document.querySelector("[src*='main.js']").src));
    const [context, texts, { scene }] = [new OffscreenCanvas(1, 1).getContext("2d"), [], graph.view];
    context.fillText = (text) => texts.push(text);
    paintScene(context, scene, { x: 0, y: 0, w: scene.width, h: scene.height }, 1, side);
    return texts.filter((text) => / (ops?|µs|ms)\\b/.test(text)).sort();
}"""


def test_before_side_paints_its_times_and_op_counts(ui):
    view = {"model": "transformer_block", "stage": "task_generation", "colour": "time"}
    ui.open_page(**view, oo_level="O1", mode="result")
    folded_keys = ui.evaluate_view("view.scene.frames.map(frame => frame.key).join('.')")
    ui.open_page(**view, oo_level="O1", mode="result", fold=folded_keys)
    expected = ui.page.evaluate(GET_PAINTED_TEXTS_JS, None)
    assert any(" ops" in text for text in expected)
    ui.open_page(**view, vs=urlencode({"model": "transformer_block", "oo_level": "O1"}), mode="side", fold=folded_keys)
    assert ui.page.evaluate(GET_PAINTED_TEXTS_JS, "before") == expected
    assert ui.page.evaluate(GET_PAINTED_TEXTS_JS, "after") != expected


def test_prepare_op_counts_include_ranks_and_gears(ui, tmp_path):
    path = save_model(build_ranked_model(), tmp_path / "m.onnx")
    rows = ui.inspector.locator(".op-types tr")
    ui.open_page(model=path, stage="prepare")
    expect(rows.filter(has_text="Conv")).to_have_text(["Conv2D+12", "Conv1D-10"])
    expect(rows.filter(has_text="MatMul")).to_have_text(["BatchMatMulV21", "MatMulV21"])
    ui.open_page(model=path, stage="prepare", input_shape="x:-1,3,8,8;line:-1,3,8", dynamic_batch_size="1,2")
    expect(rows.filter(has_text="Conv")).to_have_text(["Conv2D+34", "Conv1D-10"])


def test_disabled_rule_shows_match_count(ui):
    ui.open_page("passes", optimization_switch="ConvBatchnormFusionPass:off")
    ui.page.get_by_role("button", name="ConvBatchnormFusionPass", exact=True).click()
    expect(ui.page.locator(".pass-detail")).to_contain_text("This rule is off. If it were on, it would match 8 times")
    expect(ui.page.locator(".ag-overlay-loading-center")).to_have_count(0)


def test_dynamic_model_pages_show_last_run_shape(ui):
    query = {"model": "transformer_block", "input_shape": "input_ids:1,4~64", "shapes": "input_ids:1,9"}
    feature_memory = ui.page.locator("tr").filter(has=ui.page.get_by_text("feature_memory_size", exact=True))
    ui.open_page("summary", **query)
    expect(feature_memory).to_contain_text("not planned")
    ui.press_key("r")
    ui.page.locator(".verdict.good").wait_for()
    for page in ("memory", "timeline", "streams", "summary"):
        ui.run_command(page)
        expect(ui.page.locator(f".page[data-page={page}] .shape-note")).to_contain_text(
            "last run, with input_ids [1,9]"
        )
    expect(feature_memory).to_contain_text("in the last run")


def test_what_if_compares_same_gear(ui):
    query = {"input_shape": "image:-1,3,64,64", "dynamic_batch_size": "1,8"}
    ui.open_page("run", **query, shapes="image:1,3,64,64")
    ui.press_key("r")
    ui.page.locator(".verdict.good").wait_for()
    ui.open_page("whatif", **query, **{"try": "memory_planner=tight"})
    expect(ui.page.locator(".results")).to_contain_text("Times are for the last gear: image [8,3,64,64]")
    expect(ui.page.locator("tr").filter(has_text="Modelled time")).to_contain_text("same")
