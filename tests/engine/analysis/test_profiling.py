"""The fitted cost model, advice, and the op_summary."""

import json

import numpy as np
import pandas as pd
import pytest

import engine
from engine.analysis.memory.usage import compute_live_bytes
from engine.analysis.performance.advice import find_advice
from engine.analysis.performance.tracks import build_memory_track, build_unit_tracks
from engine.emulator.timing.task_cost import compute_timing
from engine.io.cann.kernel_times import read_kernel_times
from engine.target.chip import read_bundled_calibration
from engine.target.fitted_cost import parse_calibration, predict_time_us
from tests.support.cann_files import get_cann_path
from tests.support.models import ORIGIN, generate_normal, parse_model


def write_linear_profile(path, op_type, sizes, overhead_us=7.0, bytes_per_us=2e5):
    """Write a profile in which each duration is `overhead_us + size_bytes / bytes_per_us`, and return the durations."""
    rows = [
        (op_type, f'"{n},1024"', "FLOAT16", "ND", f'"{n},1024"', overhead_us + n * 4096 / bytes_per_us) for n in sizes
    ]
    column_names = [
        "OP Type",
        "Input Shapes",
        "Input Data Types",
        "Input Formats",
        "Output Shapes",
        "Task Duration(us)",
    ]
    table = pd.DataFrame(rows, columns=column_names)
    table.to_csv(path, index=False)
    return table["Task Duration(us)"]


def test_calibration_recovers_linear_cost_model(stagescope, tmp_path):
    write_linear_profile(tmp_path / "a.csv", "Relu", np.geomspace(1, 30_000, 60).astype(int))
    expected_us = write_linear_profile(tmp_path / "b.csv", "Sigmoid", [77, 777, 7777])
    arguments = "calibrate", tmp_path / "a.csv", "--soc_version=Ascend910B4", "--json"
    assert stagescope(*arguments).json["p90_relative_error"] < 0.1
    report = stagescope(*arguments, "--test", tmp_path / "b.csv", "--output", tmp_path / "fit.json").json
    np.testing.assert_allclose(report["predicted_us"], expected_us, rtol=0.25)
    model = parse_model("g (float16[5000,1024] x) => (float16[5000,1024] y) { y = Relu(x) }")
    options = {"calibration": tmp_path / "fit.json", "buffer_optimize": "off_optimize"}
    assert engine.compile(model, soc_version="Ascend910B4", **options).trace.end_us == pytest.approx(109.4, rel=0.1)
    with pytest.raises(engine.StagescopeError, match="fitted to Ascend910B4, and not to Ascend310P3"):
        engine.compile(model, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read"),
        ("Name,Type,Duration(us)\nx,Add,3\n", "no column Input Shapes"),
        ("Type,Input Shapes,Duration(us)\nAdd,4,fast\n", "row 1: 'fast' is not a time"),
        ("Type,Input Shapes,Duration(us)\nAdd,4x4,1\n", "not a list of shapes"),
        ("Type,Input Shapes,Duration(us)\nhcom_allReduce,4,1\n", "no AI Core kernel"),
    ],
)
def test_invalid_kernel_table_is_rejected(text, message, stagescope, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    assert message in stagescope("calibrate", tmp_path / "p.csv").err


@pytest.mark.parametrize("separator", ",;\t")
def test_spreadsheet_csv_variants_are_parsed(separator, tmp_path):
    write_linear_profile(tmp_path / "clean.csv", "Relu", [3, 300])
    table = pd.read_csv(tmp_path / "clean.csv").rename(columns=str.upper)
    table.loc[2] = ["Total", "", "", "", "", 99]
    table.to_csv(tmp_path / "saved.csv", sep=separator, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    clean, resaved = (read_kernel_times(tmp_path / f"{name}.csv", "chip") for name in ("clean", "saved"))
    assert [row for row in resaved if row.is_measured] == clean


def test_unfused_kernel_time_matches_fitted_time(stagescope, tmp_path):
    """The error that `calibrate` reports thus applies to the emulator, and its op_summary parses like msprof's."""
    arguments = "--soc_version=Ascend910B1", "--buffer_optimize=off_optimize", "--profile", tmp_path / "ops.csv"
    stagescope("run", "transformer_block", *arguments, "--enable_single_stream=true")
    rows = [
        row
        for row in read_kernel_times(tmp_path / "ops.csv", "Ascend910B1")
        if row.kernel.op_type in ("TransData", "Transpose")
    ]
    constants = parse_calibration(read_bundled_calibration(), "shipped", "Ascend910B1")
    assert rows
    np.testing.assert_allclose(
        [predict_time_us(row.kernel, constants) for row in rows], [row.duration_us for row in rows], rtol=0.1
    )


def test_bundled_calibration_predicts_measured_kernel_times():
    """Recompute the median error on the calibrated chips. The rows include those that the constants were fitted to."""
    calibration_text = read_bundled_calibration()
    rows = read_kernel_times(get_cann_path("kernel-times.csv"), "")
    relative_errors = []
    for chip in json.loads(calibration_text)["chips"]:
        constants = parse_calibration(calibration_text, "shipped", chip)
        chip_rows = [row for row in rows if row.is_measured and row.kernel.chip == chip]
        relative_errors.extend(abs(predict_time_us(row.kernel, constants) / row.duration_us - 1) for row in chip_rows)
    assert len(relative_errors) >= 350
    assert np.median(relative_errors) < 0.17


@pytest.mark.parametrize(("name", "options"), [("branchy_net", {}), ("decoder_block", ORIGIN)])
def test_advice_savings_match_recompilation(name, options):
    compilation = engine.compile(name, **options)
    advice = find_advice(compilation, compilation.trace)
    savings_us = [suggestion.saved_us for suggestion in advice]
    assert savings_us == sorted(savings_us, reverse=True)
    assert savings_us[1] > 0
    for suggestion in advice:
        if not suggestion.changes:
            continue
        changed = engine.compile(name, **{**options, **dict(suggestion.changes)})
        assert compilation.trace.end_us - changed.trace.end_us == pytest.approx(suggestion.saved_us)


def test_advice_reports_causes(stagescope):
    assert "2 LpPool nodes on the AI CPU" in stagescope("run", "branchy_net", "--advice").out
    assert "advice" in stagescope("run", "candidate_filter", "--advice", "--json").json


def test_dynamic_model_advice_reports_savings():
    model = parse_model("g (float[1,n,64] ids) => (float[1,n,64] y) { a = Tanh(ids) b = Softmax(a) y = Mul(a, b) }")
    feeds = {"ids": generate_normal(1, 4096, 64)}
    compilation = engine.compile(model, input_shape="ids:1,-1,64", **ORIGIN)
    before = compilation.load().execute(feeds).trace
    best = find_advice(compilation, before, feeds=feeds)[0]
    after = compilation.variant(**dict(best.changes)).load().execute(feeds).trace
    assert before.end_us - after.end_us == best.saved_us > 0


def test_diff_reports_time_per_op(stagescope):
    report = stagescope("diff", "residual_cnn", "residual_cnn", "--b", "oo_level=O1", "--json").json
    totals = [engine.compile("residual_cnn", oo_level=mode).trace.end_us for mode in ("O3", "O1")]
    assert [sum(row[side] for row in report["times"]) for side in ("before_us", "after_us")] == pytest.approx(totals)
    assert any(not row["before"] and row["after"] == "Relu" for row in report["times"])


def test_memory_and_unit_tracks_match_trace():
    compilation = engine.compile("residual_cnn")
    trace = compilation.trace
    chip = compilation.options.chip
    assert build_memory_track(trace).values.max() == max(compute_live_bytes(trace))
    branchy = engine.compile("branchy_net", multi_stream_parallel_mode="LoadBalance:4")
    reserved_us = sum(
        reservation.busy_us
        for reservation in compute_timing(branchy.plan.tasks, chip).reservations
        if reservation and reservation.unit == "AI Core"
    )
    times, utilization = build_unit_tracks(branchy.trace, chip)["AI Core"]
    assert np.diff(times) @ utilization[:-1] == pytest.approx(reserved_us, rel=1e-3)
