"""The inspector shows the output of the selected node, or names the node that holds it."""

import numpy as np
from playwright.sync_api import expect

from tests.support.models import generate_normal, parse_model, run_onnxruntime, save_model

GRAPH = """g (float[1,16,8,8] x) => (float[32,32] y) {
    conv = Conv(x, w) norm = BatchNormalization(conv, scale, shift, mean, variance)
    flat = Reshape(norm, shape) soft = Softmax(flat) transposed = Transpose(soft) restored = Transpose(transposed)
    y = Softmax(restored) }"""


def test_inspector_identifies_source_of_node_value(ui, tmp_path):
    parameters = {name: generate_normal(16, seed=seed) for seed, name in enumerate(("scale", "shift", "mean"))}
    model = parse_model(
        GRAPH, w=generate_normal(16, 16, 1, 1), shape=[32, 32], variance=np.ones(16, np.float32), **parameters
    )
    inputs = {"x": generate_normal(1, 16, 8, 8)}
    np.savez(tmp_path / "x.npz", **inputs)
    source = {"model": save_model(model, tmp_path / "m.onnx"), "inputs": tmp_path / "x.npz"}
    model.graph.output.add(name="norm")
    expected = run_onnxruntime(model, inputs)["norm"]
    ui.open_page("dumps", **source)
    ui.page.get_by_text("Run and dump").click()
    ui.page.locator(".dumped .ag-row").first.wait_for()

    ui.open_page("stages", **source)
    ui.select_node("conv")
    expect(ui.inspector).to_contain_text("The device does not compute this node's output as a separate tensor")
    ui.select_node("transposed")
    expect(ui.inspector.get_by_text("View its values")).to_have_count(0)
    ui.select_node("norm")
    expect(ui.inspector).to_contain_text("Its value is in output 0 of conv")
    downloaded = np.load(ui.download_file(ui.inspector.get_by_text("Download as .npy").click))
    np.testing.assert_allclose(downloaded, expected, atol=0.05)
    ui.inspector.get_by_text("View its values").click()
    viewed = np.load(ui.download_file(ui.page.locator(".viewer").get_by_text("Download as .npy").click))
    np.testing.assert_array_equal(viewed, downloaded)
