"""Compiler invariants, checked on seeded random models."""

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import CHIPS, ORIGIN, compute_max_error, generate_random_model, run_onnxruntime

SEEDS = range(40)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", SEEDS)
def test_checked_run_matches_onnxruntime(seed, chip):
    model, feeds = generate_random_model(seed)
    expected = run_onnxruntime(model, feeds)
    planner = ["ge", "tight"][seed % 2]
    origin_precision = engine.compile(model, soc_version=chip, memory_planner=planner, **ORIGIN)
    assert compute_max_error(origin_precision.load().check(feeds), expected) < 1e-5
    # float16 keeps 11 bits; a wrong layout or offset is off by about 1.
    assert compute_max_error(engine.compile(model, soc_version=chip).load().check(feeds), expected) < 0.01


@pytest.mark.parametrize("seed", SEEDS)
def test_events_explain_every_stage(seed):
    assert_events_explain_every_stage(
        engine.compile(generate_random_model(seed)[0], soc_version=CHIPS[seed % 2]).history
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_verdict_error_matches_onnxruntime_error(seed):
    model, feeds = generate_random_model(seed)
    run = run_with_verdict(engine.compile(model), feeds, compare_tensors=True)
    assert run.relative_error == pytest.approx(compute_max_error(run.outputs, run_onnxruntime(model, feeds)), abs=1e-5)
    assert 0 < max(run.accuracy.by_port.values()) < 0.02


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_memory_planners_are_ordered_by_size_and_preserve_outputs(seed):
    model, feeds = generate_random_model(seed)
    settings = [{"memory_planner": "tight"}, {}, {"disable_reuse_memory": 1}]
    compilations = [engine.compile(model, **options) for options in settings]
    sizes = [
        compilations[0].plan.lower_bound_bytes,
        *(compilation.plan.sizes["feature"] for compilation in compilations),
    ]
    assert sizes == sorted(sizes)
    expected, *other_outputs = (
        compilation.load().run(feeds)
        for compilation in [*compilations, engine.compile(model, enable_single_stream=True)]
    )
    for outputs in other_outputs:
        np.testing.assert_equal(outputs, expected)


def test_random_models_cover_multiple_streams_and_heavy_formats():
    compilations = [engine.compile(generate_random_model(seed)[0]) for seed in SEEDS]
    formats = {
        desc.storage_format for compilation in compilations for node in compilation.graph for desc in node.outputs
    }
    assert formats >= {"NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"}
    assert sum(compilation.plan.stream_count > 1 for compilation in compilations) >= 5
