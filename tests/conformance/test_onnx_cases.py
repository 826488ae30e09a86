"""ONNX's node test cases through the whole pipeline. Each passes, or is listed in tests/data/onnx_refusals.json."""

import pytest
from onnx.reference import ReferenceEvaluator

from engine import op_table
from tests.support.models import run_onnxruntime
from tests.support.onnx_cases import (
    NONDETERMINISTIC_CASES,
    OP_INITIALS,
    are_outputs_close,
    build_case_feeds,
    copy_with_opset,
    is_numeric,
    load_expected_refusals,
    load_node_cases,
    run_node_cases,
    run_opset_sweep,
)
from tests.support.paths import ROOT

UPDATE_HINT = "If this change is intended, run: python -m tests.support.onnx_cases"


def test_node_cases_pass_or_are_expected_refusals():
    results = run_node_cases()
    assert results.mismatched <= NONDETERMINISTIC_CASES
    assert results.refusals == load_expected_refusals("node_cases"), UPDATE_HINT
    numeric_names = {case.name for case in load_node_cases() if is_numeric(case)}
    assert len(results.passed & numeric_names) >= 0.95 * len(numeric_names)


@pytest.mark.parametrize("name", sorted(NONDETERMINISTIC_CASES))
def test_other_runtimes_fail_nondeterministic_case(name):
    (case,) = (case for case in load_node_cases() if case.name == name)
    feeds = build_case_feeds(case)
    _, expected = case.data_sets[0]
    reference_runs = [ReferenceEvaluator(case.model).run(None, feeds) for _ in range(5)]
    onnxruntime_runs = [run_onnxruntime(copy_with_opset(case.model, 21), feeds).values() for _ in range(5)]
    for runs in (reference_runs, onnxruntime_runs):
        assert not all(are_outputs_close(outputs, expected) for outputs in runs)


@pytest.mark.parametrize("op_initials", OP_INITIALS)
def test_ops_match_onnxruntime_at_every_opset(op_initials):
    results = run_opset_sweep(op_initials)
    assert results.mismatched == set()
    assert results.refusals == load_expected_refusals(f"opset_sweep_{op_initials}"), UPDATE_HINT
    assert len(results.passed) > 300


def test_documented_op_table_is_current():
    assert (ROOT / "docs/ops.md").read_text(encoding="utf-8") == "\n".join(op_table.iter_lines()) + "\n"
