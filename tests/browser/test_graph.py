"""The graph canvas: folds, the camera, the keyboard, search, colours and exports."""

import xml.etree.ElementTree as ET

import numpy as np
import pygraphviz
import pytest
from playwright.sync_api import expect

from benchmarks.shapes import build_shaped_model
from engine.examples import EXAMPLES
from tests.support.models import parse_model, save_model

SELECTED = "view.highlights.selected"


def build_kind_expression(title):
    return f"view.scene.items.find(i => i.title === '{title}')?.kind"


def test_layer_folding_and_flat_view(ui):
    ui.open_page()
    block = "view.scene.items.find(i => i.title === 'stem')"
    center = ui.get_screen_position(block, "item.w / 2")
    ui.click_box("stem", dx=15)
    ui.wait_for_view(f"{build_kind_expression('stem')} === 'closed'")
    assert ui.get_screen_position(block, "item.w / 2") == pytest.approx(center, abs=1)
    ui.click_box("stem", count=2)
    ui.wait_for_view(f"{build_kind_expression('stem')} === 'open'")
    ui.press_key("l", until="view.scene.items.every(i => i.kind === 'op' || i.kind === 'io')")


def test_keyboard_graph_traversal(ui):
    ui.open_page(model="branchy_net")
    ui.select_node("/mixed.0/pool/MaxPool")
    ui.select_node("/stem/Relu")
    ui.press_key("ArrowUp", until=f"{SELECTED}.title === 'BatchNormalization'")
    ui.press_key("ArrowDown", until=f"{SELECTED}.title === 'Relu'")
    ui.press_key("ArrowDown", until=f"{SELECTED}.title !== 'Relu'")
    visited_keys = set()
    for _ in range(5):
        key = ui.evaluate_view(f"{SELECTED}.key")
        visited_keys.add(key)
        ui.press_key("Shift+ArrowRight", until=f"{SELECTED}.key !== '{key}'")
    assert len(visited_keys) == 5
    ui.press_key("Backspace", until=f"{SELECTED}.kind === 'closed'")
    expect(ui.inspector).to_contain_text("parameters")
    ui.press_key("Enter", until=f"{SELECTED}.kind === 'open'")
    ui.press_key("Escape", until=f"!{SELECTED}")


def test_camera_controls_and_permalink(ui):
    ui.open_page(stage="graph_fusion")
    page = ui.page
    initial_camera = ui.evaluate_view("view.camera")
    page.mouse.move(500, 600)
    page.mouse.down()
    page.mouse.move(500, 400)
    page.mouse.up()
    assert ui.evaluate_view("view.camera.y") == pytest.approx(initial_camera["y"] + 200 / initial_camera["zoom"])
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    ui.wait_for_view(f"view.camera.zoom > {initial_camera['zoom']}")
    page.locator("#minimap").click(position={"x": 50, "y": 200})
    assert ui.evaluate_view("view.camera.y / view.scene.height") > 0.85
    ui.select_node("/block.1/Add")
    ui.press_key("f", until="view.area.h > view.scene.height")
    ui.press_key("z", until=f"view.camera.zoom > 1 && Math.abs(view.camera.y - {SELECTED}.y) < 40")
    ui.press_key("c", until="view.scene.colouring === 'class'")
    ui.press_key("d", until="view.scene.sides")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    ui.press_key("y")
    expect(page.locator("#toast")).to_contain_text("Copied")
    expected_position = ui.get_screen_position(SELECTED)
    link = page.evaluate("navigator.clipboard.readText()")
    page.goto("about:blank")
    page.goto(link)
    ui.wait_for_stage("graph_fusion")
    assert ui.get_screen_position(SELECTED) == pytest.approx(expected_position, abs=2)


@pytest.mark.parametrize(
    ("search_text", "expected_count"),
    [("block.1/relu", 2), ("op:maxpool", 1), ("attr:strides=[2,2]", 3), ("format:fractal_z", 8), ("dtype:float32", 2)],
)
def test_search_by_field(ui, search_text, expected_count):
    ui.open_page(stage="trans_node_merging", mode="result")
    ui.press_key("/")
    ui.page.keyboard.type(search_text)
    expect(ui.page.locator("#palette footer")).to_contain_text(f"{expected_count} matching")
    expect(ui.page.locator("#palette li")).to_have_count(expected_count)


def test_search_expands_folded_layer(ui, tmp_path):
    ui.open_page(model=save_model(build_shaped_model("densenet", 400), tmp_path / "m.onnx"))
    ui.select_node("/block.2/layer.30/Tanh")
    ui.wait_for_view(f"{SELECTED}?.title === 'Tanh' && Math.abs(view.camera.y - {SELECTED}.y) < view.area.h / 2")


def test_isolate_neighborhood(ui):
    ui.open_page()
    ui.select_node("/block.0/Relu")
    ui.press_key("i", until="view.scene.boxes.length === 5")
    ui.press_key("[", until="view.scene.boxes.length === 3")
    ui.page.get_by_text("Whole graph").click()
    ui.wait_for_view("view.scene.boxes.length > 25")


def test_enter_fused_kernel_and_branch(ui, tmp_path):
    ui.open_page(stage="task_generation")
    ui.select_node("/stem/Conv+Relu")
    ui.press_key(
        "Enter", until="view.scene.boxes.filter(i => i.kind === 'op').map(i => i.title).join() === 'Conv2D,Relu'"
    )
    ui.press_key("Backspace", until=f"!view.scene.trail.length && {SELECTED}.title === 'Conv2D+Relu'")
    text = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Relu(x) }, else_branch = e () => (float[2] b) { b = Neg(x) }> }"""
    ui.open_page(model=save_model(parse_model(text), tmp_path / "m.onnx"))
    ui.click_box("If", dy=65)
    ui.wait_for_view(f"{build_kind_expression('Neg')} === 'op'")
    expect(ui.page.locator("#trail")).to_contain_text("else_branch")


def test_weight_loads_on_row_click(ui):
    ui.open_page()
    ui.click_box("Conv", dy=48)
    tensor = next(
        initializer
        for initializer in EXAMPLES["residual_cnn"].build().graph.initializer
        if initializer.name == "/stem/Conv.1"
    )
    weight = np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims)
    expect(ui.inspector).to_contain_text(f"{weight.min():.5g} to {weight.max():.5g}")
    expect(ui.inspector.locator(".histogram .bars path").first).to_be_attached()
    np.testing.assert_array_equal(np.load(ui.download_file(ui.inspector.get_by_text("Download as .npy").click)), weight)


def test_color_modes_have_legend_and_badges(ui):
    ui.open_page(model="branchy_net", stage="task_generation", flat="1")
    legend_texts = {
        "class": "Conversion",
        "engine": "AI CPU",
        "format": "NC1HWC0",
        "dtype": "float16",
        "stream": "stream 1",
        "time": "µs",
        "memory": "KiB",
        "error": "run the model",
    }
    for color_mode, legend_text in legend_texts.items():
        ui.page.locator("#colour").select_option(color_mode)
        expect(ui.page.locator("#legend")).to_contain_text(legend_text)
        if color_mode not in ("class", "error"):
            assert ui.evaluate_view(f"view.scene.boxes.some(i => i.badge?.includes('{legend_text}'))")


def test_theme_persists_and_help_lists_keys(ui):
    ui.open_page()
    canvas_data_url = ui.page.evaluate("graph.toDataURL()")
    ui.run_command("light and dark")
    ui.page.wait_for_function("picture => graph.toDataURL() !== picture", arg=canvas_data_url)
    ui.open_page()
    expect(ui.page.locator("html")).to_have_attribute("data-theme", "dark")
    ui.press_key("?")
    expect(ui.page.locator("#help")).to_contain_text("Go to a producer")


def test_exports_contain_whole_graph(ui):
    ui.open_page(stage="graph_fusion")
    svg, png, dot = (ui.download_file(lambda kind=kind: ui.run_command(f"as {kind}")) for kind in ("SVG", "PNG", "DOT"))
    texts = [text.text for text in ET.parse(svg).iter("{http://www.w3.org/2000/svg}text")]
    assert (texts.count("Conv2D"), texts.count("BatchNorm")) == (8, 8)
    assert png.read_bytes()[1:4] == b"PNG"
    assert int.from_bytes(png.read_bytes()[20:24]) == 2 * ui.evaluate_view("view.scene.height")
    assert len(pygraphviz.AGraph(str(dot))) == ui.evaluate_view("view.scene.boxes.length")
