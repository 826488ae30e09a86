"""Compare a compilation with onnxruntime, and read its rules' reasons."""

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from tests.support.models import ORIGIN, compute_max_error, run_onnxruntime


def compile_and_verify(model, **options):
    compilation = engine.compile(model, **ORIGIN, **options)
    feeds = generate_inputs(compilation.history["prepare"].graph)
    assert compute_max_error(compilation.load().check(feeds), run_onnxruntime(model, feeds)) < 1e-5
    return compilation


def join_reasons(compilation, stage, kind="rewrite"):
    return " ".join(event.reason for event in compilation.history[stage].events if event.kind == kind)
