"""Rows reordered by a near tie in TopK or NMS are tolerated and reported; any other difference is an error."""

import numpy as np
import pytest

import engine
from engine.analysis.accuracy.reference import Reference
from engine.analysis.execution.serving import serve_workload
from engine.analysis.verdict import run_with_verdict
from engine.options.workload import Workload
from tests.support.models import ORIGIN, generate_normal, parse_model, run_onnxruntime

TOP_K = "values, rows = TopK(scores, k)  y = Gather(table, rows)"
NMS = """g (float[1,200,4] boxes, float[1,2,200] logits) => (int64[?,3] rows) {
    scores = Sigmoid(logits)  rows = NonMaxSuppression(boxes, scores, limit, overlap, floor) }"""


def build_top_k(body=TOP_K, size="4000"):
    text = f"g (float[{size}] x) => (float[100,4] y) {{ scores = Tanh(x)  {body} }}"
    return parse_model(text, k=[100], table=generate_normal(4000, 4), zero=np.float32(0))


def build_nms(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 300, (1, 200, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(40, 90, corners.shape)], -1).astype(np.float32)
    model = parse_model(NMS, limit=[60], overlap=np.float32([0.5]), floor=np.float32([0.3]))
    return model, {"boxes": boxes, "logits": 2 * generate_normal(1, 2, 200, seed=seed)}


def compare_selection(model, feeds, outputs, selected):
    source = engine.compile(model, **ORIGIN).history[0].graph
    (node,) = (node for node in source if node.op in ("TopK", "NonMaxSuppression"))
    reference = Reference(source, [feeds[data.name] for data in source.inputs], lambda: None)
    return reference.compare(dict(enumerate(outputs)), {node.id: [selected]}, 0.01)


IN_BRANCH = """top = ReduceMax<keepdims=0>(scores)  positive = Greater(top, zero)
    y = If(positive) <then_branch = a () => (float[100,4] p) { u, i = TopK(scores, k)  p = Gather(table, i) },
                      else_branch = b () => (float[100,4] q) { v, j = TopK(x, k)  q = Gather(table, j) }>"""


@pytest.mark.parametrize(
    ("body", "size", "options"),
    [(TOP_K, "4000", {}), (TOP_K, "n", {"input_shape": "x:-1"}), (IN_BRANCH, "4000", {}),
     (TOP_K, "n", {"input_shape": "x:-1", "dynamic_batch_size": "2000,4000"})],
    ids=["static", "dynamic", "branch", "gears"],
)  # fmt: skip
def test_float16_top_k_ties_match_and_are_reported(body, size, options):
    model = build_top_k(body, size)
    feeds = {"x": generate_normal(4000) / 2}
    compilation = engine.compile(model, **options)
    run = run_with_verdict(compilation, feeds)
    unequal_row_count = np.count_nonzero(
        ~np.isclose(run.outputs["y"], run_onnxruntime(model, feeds)["y"], 0.01).all(-1)
    )
    (tie,) = run.report()["near_ties"]
    assert tie["moved"] + tie["replaced"] == unequal_row_count > 2
    assert (run.deviates, run.headline) == (False, "The outputs match the source model, apart from near ties")
    serving = serve_workload([compilation], Workload.parse({"requests": "2"}), feeds)
    assert not serving.deviates
    assert "swap places after a near tie" in serving.report()["verdict"]


def test_wrong_value_is_detected_among_swapped_rows():
    body = "values, rows = TopK(scores, k)  picked = Gather(table, rows)  big = Mul(picked, huge)  y = Div(big, huge)"
    model = build_top_k(body)
    model.graph.initializer.extend(parse_model("g () => () {}", huge=np.float32(6e4)).graph.initializer)
    run = run_with_verdict(engine.compile(model), {"x": generate_normal(4000) / 2}, compare_tensors=True)
    assert run.deviates
    assert (run.accuracy.noise_error, run.accuracy.culprit.tensor.node.name) == (0, "big")


def test_scores_indistinguishable_in_float16_are_not_near_ties():
    model = parse_model("g (float[4000] x) => (int64[100] rows) { s = Abs(x)  values, rows = TopK(s, k) }", k=[100])
    assert run_with_verdict(engine.compile(model), {"x": 2000 + generate_normal(4000)}).deviates


@pytest.mark.parametrize("fault", ["reversed", "duplicate", "outsider", "out of range"])
def test_wrong_top_k_is_not_a_near_tie(fault):
    model = parse_model("g (float[50] x) => (int64[10] rows) { values, rows = TopK(x, k) }", k=[10])
    feeds = {"x": np.linspace(1, 2, 50, dtype=np.float32)}
    rows = run_onnxruntime(model, feeds)["rows"]
    if fault == "reversed":
        rows = rows[::-1]
    else:
        rows[-1] = {"duplicate": rows[-2], "outsider": 0, "out of range": 50}[fault]
    comparison = compare_selection(model, feeds, [rows], rows)
    assert (comparison.error > 0.01, comparison.near_ties) == (True, ())


def test_nms_with_perturbed_inputs_differs_only_by_near_ties():
    tie_count = 0
    for seed in range(12):
        model, feeds = build_nms(seed)
        perturbed = {name: x * (1 + 1e-3 * generate_normal(*x.shape, seed=seed + 50)) for name, x in feeds.items()}
        rows = run_onnxruntime(model, perturbed)["rows"]
        comparison = compare_selection(model, feeds, [rows], rows)
        assert comparison.error <= 0.01
        tie_count += len(comparison.near_ties)
        assert not run_with_verdict(engine.compile(model), feeds).deviates
    assert tie_count > 3


@pytest.mark.parametrize("fault", ["best dropped", "rotated", "overlap", "floor"])
def test_wrong_nms_is_not_a_near_tie(fault):
    model, feeds = build_nms(0)
    rows = run_onnxruntime(model, feeds)["rows"]
    if fault == "best dropped":
        rows = rows[1:]
    elif fault == "rotated":
        rows[:50] = np.roll(rows[:50], 1, 0)
    else:
        limits = {"overlap": np.float32([0.5]), "floor": np.float32([0.3]), fault: np.float32([0.8])}
        rows = run_onnxruntime(parse_model(NMS, limit=[60], **limits), feeds)["rows"]
    comparison = compare_selection(model, feeds, [rows], rows)
    assert (comparison.error > 0.01, comparison.near_ties) == (True, ())
