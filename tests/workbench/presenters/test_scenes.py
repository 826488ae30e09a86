"""Scenes for the graph canvas: folding, overlap-free layout and exports."""

import itertools

import pygraphviz
import pytest

from benchmarks.shapes import SHAPES, build_shaped_model
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.io.onnx.scopes import parse_scope
from tests.support.models import generate_random_model, parse_model, save_model
from workbench.jobs.job_store import JobStore
from workbench.server.app import create_app


@pytest.fixture
def client(tmp_path):
    return create_app(JobStore(), tmp_path).test_client()


@pytest.fixture
def request_api(client):
    def send_request(route, model, **query):
        response = client.get(f"/api/{route}", query_string={"model": str(model), **query})
        assert response.status_code == 200, response.text
        return response.json or response.text

    return send_request


def assert_valid_layout(scene):
    items = {item["key"]: item for item in scene["items"]}
    for first, second in itertools.combinations(items.values(), 2):
        is_disjoint = any(
            first[axis] + first[size] <= second[axis] or second[axis] + second[size] <= first[axis]
            for axis, size in ("xw", "yh")
        )
        assert is_disjoint or first.get("parent") != second.get("parent"), (first, second)
    for item in items.values():
        parent = items.get(item.get("parent"), {"x": 0, "y": 0, "w": scene["width"], "h": scene["height"]})
        assert all(0 <= item[axis] - parent[axis] <= parent[size] - item[size] for axis, size in ("xw", "yh"))
    boxes = [item for item in items.values() if item["kind"] != "open"]
    for edge in scene["edges"]:
        if "points" not in edge:
            continue
        source = scene["items"][edge["from"]]
        target = scene["items"][edge["to"]]
        points = list(zip(edge["points"][::2], edge["points"][1::2], strict=True))
        for (x, y), box, expected_y in (
            (points[0], source, source["y"] + source["h"]),
            (points[-1], target, target["y"]),
        ):
            assert box["x"] < x < box["x"] + box["w"] and abs(y - expected_y) <= 1
        for (x0, y0), (x1, y1) in itertools.pairwise(points):
            assert y0 <= y1
            left, right = sorted((x0, x1))
            crossed_boxes = [
                box
                for box in boxes
                if box["y"] + 1 < y1
                and y0 + 1 < box["y"] + box["h"]
                and box["x"] < right
                and left < box["x"] + box["w"]
            ]
            assert not crossed_boxes


@pytest.mark.parametrize("seed", range(12))
def test_layout_has_no_overlaps_or_edge_crossings(request_api, tmp_path, seed):
    model, inputs = generate_random_model(seed)
    path = save_model(model, tmp_path / "m.onnx")
    dynamic_shape = "x:-1,{},{},{}".format(*inputs["x"].shape[1:])
    views = itertools.cycle([{}, {"mode": "side"}, {"flat": 1}, {"base": "import"}])
    if seed % 4:
        stages = STAGE_NAMES[: FINAL_STAGE_INDEX + 1]
        options = {}
    else:
        stages = STAGE_NAMES
        options = {"input_shape": dynamic_shape}
    for stage, view in zip(stages, views, strict=False):
        assert_valid_layout(request_api("scene", path, stage=stage, **view, **options))


@pytest.mark.parametrize("shape", SHAPES)
def test_extreme_topologies_keep_all_nodes_and_edges(request_api, tmp_path, shape):
    model = build_shaped_model(shape, 400)
    path = save_model(model, tmp_path / "m.onnx")
    flat = request_api("scene", path, flat=1)
    folded = request_api("scene", path)
    assert len(flat["items"]) == len(model.graph.node) + 2
    assert len(flat["edges"]) == sum(len(set(node.input)) for node in model.graph.node) + 1
    assert len(folded["items"]) >= 6
    assert_valid_layout(flat)
    assert_valid_layout(folded)


def test_repeated_blocks_are_detected_without_names(request_api, tmp_path):
    scene = request_api("scene", save_model(build_shaped_model("residual", 200), tmp_path / "m.onnx"))
    assert sum("alike" in item.get("name", "") for item in scene["items"]) >= 38


@pytest.mark.parametrize(
    ("name", "scopes", "expected"),
    [
        ("/net/layer.0/attention/MatMul", None, ("net", "layer.0", "attention")),
        ("resnet/block1/unit_1/Conv2D", None, ("resnet", "block1", "unit_1")),
        ("node_mul_3", "['', 'net', 'net.layers.1', 'net.layers.1.mlp', 'mul_3']", ("net", "layers.1", "mlp")),
        ("node_add", "['', 'add']", ()),
    ],
)
def test_exporter_scopes_are_parsed(name, scopes, expected):
    assert parse_scope(name, {"pkg.torch.onnx.name_scopes": scopes} if scopes else {}) == expected


def test_replayed_changes_reproduce_stage(request_api):
    stage_scene = request_api("scene", "residual_cnn", stage="trans_node_insertion")
    steps = [
        request_api("scene", "residual_cnn", stage="trans_node_insertion", replay=1, change=index)
        for index in range(stage_scene["counts"]["added"])
    ]
    assert all(step["counts"] == {"added": 1} for step in steps)
    assert {item["key"] for item in steps[-1]["items"]} == {item["key"] for item in stage_scene["items"]}


def test_dot_export_escapes_names(request_api, tmp_path):
    model = parse_model("g (float[2] x) => (float[2] y) { a = Relu(x) y = Neg(a) }")
    model.graph.node[0].name = '<b>"]; evil [\\N &lt; \\'
    graph = pygraphviz.AGraph(string=request_api("graph.dot", save_model(model, tmp_path / "m.onnx")))
    assert (len(graph), graph.number_of_edges()) == (4, 3)
    assert "&lt;b&gt;&quot;]; evil [\\N &amp;lt; \\<" in graph.draw(format="svg", prog="dot").decode()


def test_modified_file_is_reloaded(request_api, tmp_path):
    for text in ("y = Relu(x)", "a = Neg(x) y = Abs(a)"):
        path = save_model(parse_model(f"g (float[2] x) => (float[2] y) {{ {text} }}"), tmp_path / "m.onnx")
        assert len(request_api("scene", path)["items"]) == 2 + text.count("=")


def test_upload_rejects_path_traversal(client, tmp_path):
    for query in ({"name": "../up.onnx"}, {"name": "m.onnx", "batch": ".."}):
        assert client.put("/api/upload", query_string=query, data=b"x").status_code == 422
    assert not list(tmp_path.iterdir())
