"""The Streams, Memory, Layout and Summary pages."""

import json

from playwright.sync_api import expect

import engine


def get_metric(ui, label):
    return ui.page.locator(".figures > div", has=ui.page.get_by_text(label, exact=True)).locator("strong")


def evaluate_chart(ui, expression):
    ui.page.wait_for_function("document.querySelector('.chart')?.chart")
    return ui.page.evaluate(f"(chart => {expression})(document.querySelector('.chart').chart)")


def submit_field(ui, name, text):
    ui.page.fill(f"[name={name}]", text)
    ui.page.keyboard.press("Enter")


def test_deleted_event_reports_race_and_fails_run(ui):
    page = ui.page
    ui.open_page("streams", "branchy_net")
    expect(get_metric(ui, "Hazards")).to_have_text("None")
    page.get_by_text("Delete", exact=True).nth(1).click()
    expect(page.locator(".verdict")).to_contain_text("Race: /mixed.0/l2/LpPool on stream 1 writes")
    page.get_by_text("Run it").click()
    expect(page.locator("[data-page=run] .verdict.bad")).to_contain_text("nothing orders the two")
    page.go_back()
    page.get_by_text("Undo the changes").click()
    expect(get_metric(ui, "Hazards")).to_have_text("None")


def test_stream_modes_labels_and_lanes(ui, tmp_path):
    page = ui.page
    ui.open_page("streams", "branchy_net")
    render_requests = []
    get_metric(ui, "Streams").wait_for()

    def record_render(request):
        if "page.children" in (request.post_data or ""):
            render_requests.append(request)

    page.on("request", record_render)
    page.select_option("[name=stream-mode]", "LoadBalance:4")
    expect(get_metric(ui, "Streams")).to_have_text("4")
    submit_field(ui, "user_stream_label", "nowhere")
    expect(page.locator("#toast")).to_contain_text("nowhere")
    expect(page.locator("[name=user_stream_label]")).to_have_value("nowhere")
    assert len(render_requests) == 1
    submit_field(ui, "user_stream_label", "*/pool/*=<b>")
    expect(get_metric(ui, "Streams")).not_to_have_text("4")
    assert "label <b>" in [role for _, role in evaluate_chart(ui, "chart.data.lanes")]
    assert 0 < evaluate_chart(ui, "chart.data.boxes.filter(box => box.critical).length / chart.data.boxes.length") < 1
    chip_path = tmp_path / "shallow.toml"
    chip_path.write_text('base = "Ascend310P3"\nstream_depth = 50\n')
    ui.open_page("streams", "branchy_net", soc_version=chip_path)
    assert evaluate_chart(ui, "chart.data.lanes[2]") == ["Stream 2", "continues 0"]
    page.get_by_role("button", name="Logical").click()
    page.wait_for_function("document.querySelector('.chart')?.chart?.data.lanes.length === 2")


def test_memory_peak_block_and_planners(ui):
    page = ui.page
    ui.open_page("memory", "branchy_net", enable_single_stream="true")
    expect(page.locator(".waste")).to_contain_text("Fragmentation")
    page.wait_for_function("document.querySelector('.chart')?.chart?.markerLabelRange")
    page.locator(".chart canvas").click(
        position={"x": evaluate_chart(ui, "chart.getAxes().toPixelX(chart.data.marker.at + 0.5)"), "y": 60}
    )
    expect(page.locator(".buffers h3")).to_contain_text(f"alive at kernel {evaluate_chart(ui, 'chart.data.marker.at')}")
    page.keyboard.down("Shift")
    page.mouse.wheel(0, -400)
    page.keyboard.up("Shift")
    page.wait_for_function("(c => c.maxY - c.minY < c.data.height / 2)(document.querySelector('.chart').chart)")
    page.locator(".buffers .ag-row[row-index='0'] .path").click()
    expect(ui.inspector).to_contain_text("Memory block")
    ui.inspector.get_by_text("Move it onto").click()
    expect(page.locator(".verdict")).to_contain_text("The plan is unsafe")
    page.get_by_text("Undo the changes").click()
    expect(page.locator(".verdict")).to_have_count(0)
    initial_size = get_metric(ui, "Feature memory").inner_text()
    page.get_by_text("Compare the planners").click()
    expect(page.locator(".planners canvas")).to_have_count(2)
    page.get_by_text("Use it").click()
    expect(get_metric(ui, "Feature memory")).not_to_have_text(initial_size)
    assert ui.query["memory_planner"] == "tight"


def test_layout_maps_elements_and_bytes(ui):
    result_panel = ui.page.locator(".answer")
    ui.open_page("layout", "branchy_net")
    expect(ui.page.locator(".layout header")).to_contain_text("NC1HWC0 [1,1,48,48,16]")
    submit_field(ui, "element", "0, 2, 1, 5")
    expect(result_panel).to_contain_text(f"[0,0,1,5,2], which is byte {((48 + 5) * 16 + 2) * 2:,}, at feature offset")
    submit_field(ui, "byte", "34")
    expect(result_panel).to_contain_text("Element [0,1,0,1]")
    submit_field(ui, "byte", "6")
    expect(result_panel).to_contain_text("Padding")
    submit_field(ui, "element", "0,3,0,0")
    expect(result_panel).to_contain_text("There is no element")
    submit_field(ui, "dims", "20x40")
    expect(result_panel).to_contain_text("Element [0,0]")
    ui.page.select_option("[name=format]", "FRACTAL_NZ")
    submit_field(ui, "element", "17,33")
    expect(result_panel).to_contain_text("stored at [2,1,1,1]")
    ui.page.locator(".tensors").get_by_text("/stem/Conv_filter").click()
    expect(result_panel).to_contain_text("at weight offset")


def test_summary_fields_and_downloads(ui):
    compilation = engine.compile("branchy_net")
    ui.open_page("summary", "branchy_net")
    expect(ui.page.locator("#page")).to_contain_text("Streams of branchy_net")
    displayed_fields = set(ui.page.locator(".fields code").all_inner_texts())
    assert vars(compilation.graph_summary()).keys() - displayed_fields == {
        "external_weight_paths",
        "stream_allocation_summary",
    }
    assert json.loads(ui.download_file(ui.page.get_by_text("JSON").click).read_text()) == compilation.summary()
    assert ui.download_file(ui.page.get_by_text("as DOT").click).read_text() == compilation.stream_graph()


def test_timeline_keys_search_range_and_advice(ui):
    page = ui.page
    ui.open_page("timeline", "branchy_net")
    full_span = evaluate_chart(ui, "chart.to - chart.from")
    for key in "wwd":
        ui.press_key(key)
    assert evaluate_chart(ui, "chart.from") > 0
    assert evaluate_chart(ui, "chart.to - chart.from") < full_span / 2
    ui.press_key("f")
    assert evaluate_chart(ui, "chart.to - chart.from") == full_span
    box = page.locator(".chart canvas").bounding_box()
    page.keyboard.down("Shift")
    page.mouse.move(box["x"] + 300, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 40, steps=3)
    page.mouse.up()
    page.keyboard.up("Shift")
    expect(page.locator(".chart output")).to_contain_text("slices take")
    page.get_by_label("Find kernels").fill("maxpool")
    expect(page.locator(".chart output")).to_contain_text("3 slices take")
    ui.press_key("Enter")
    expect(ui.inspector).to_contain_text("/mixed.0/pool/MaxPool")
    assert "OP Type" in ui.download_file(page.get_by_text("op_summary").click).read_text()
    page.get_by_role("button", name="Roofline").click()
    expect(page.locator(".roofline .point").nth(5)).to_be_visible()
    page.get_by_text("Get advice").click()
    expect(page.locator(".advice")).to_contain_text("on the AI CPU")
    page.get_by_text("Try it").first.click()
    expect(page.locator(".versus").first).to_contain_text("Modelled time")
