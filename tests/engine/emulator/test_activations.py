"""Activation lookup tables give the same output bits and overflow reports as direct computation."""

import numpy as np
import pytest

import engine
from engine.emulator.activation_tables import ActivationTables
from tests.support.models import CHIPS, compute_max_error, generate_normal, parse_model, run_onnxruntime

BODIES = {
    "gelu": "a = Div(x, k) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, k)",
    "swish": "a = Sigmoid(x) y = Mul(x, a)",
    "cubic": "a = Pow(x, three) b = Add(a, x) y = Tanh(b)",
    "logarithm": "a = Exp(x) b = Sub(a, one) c = Log(b) y = Mul(c, k)",
    "masked": "a = Less(x, k) b = Tanh(x) y = Where(a, b, one)",
}
CONSTANTS = {"k": np.float32(1.4), "one": np.float32([1]), "three": np.float32(3)}


def build_model(body):
    """The transposes keep the model's casts out of the activation's kernel."""
    nodes = f"x = Transpose(given) {body} out = Transpose(y)"
    return parse_model(f"g (float[4, 90, 100] given) => (float[4, 90, 100] out) {{ {nodes} }}", **CONSTANTS)


@pytest.fixture
def lookup_results(monkeypatch):
    """Return a list that receives the result of each table lookup."""
    results = []
    look_up_results = ActivationTables.look_up_results

    def record_lookup(*args):
        result = look_up_results(*args)
        results.append(result)
        return result

    monkeypatch.setattr(ActivationTables, "look_up_results", record_lookup)
    return results


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", BODIES)
def test_lookup_table_matches_computed_activation(name, chip, lookup_results):
    model = engine.compile(build_model(BODIES[name]), soc_version=chip).load()
    positive = np.abs(generate_normal(4, 90, 100)) + 0.1
    non_finite = np.where(positive > 3, np.float32([np.nan, np.inf, -np.inf, -0.0] * 25), positive)
    for x in (positive, generate_normal(4, 90, 100), 30 * generate_normal(4, 90, 100), 1e-6 * positive, non_finite):
        looked_up, computed = (
            model.execute({"given": x}, member_dump=member_dump) for member_dump in (None, lambda *_: None)
        )
        assert looked_up.outputs["out"].tobytes() == computed.outputs["out"].tobytes()
        assert [(overflow.node.name, overflow.text) for overflow in looked_up.overflows] == [
            (overflow.node.name, overflow.text) for overflow in computed.overflows
        ]
    lookup_results.clear()
    assert (
        compute_max_error(
            model.run({"given": positive}), run_onnxruntime(build_model(BODIES[name]), {"given": positive})
        )
        < 0.003
    )
    assert any(lookup_results)


def test_scalar_input_is_not_treated_as_constant():
    source = parse_model("g (float16[200, 200] x, float16 s) => (float16[200, 200] y) { a = Mul(x, s) y = Tanh(a) }")
    model = engine.compile(source).load()
    for scale in (0.5, -2):
        feeds = {"x": generate_normal(200, 200).astype(np.float16), "s": np.array(scale, np.float16)}
        assert compute_max_error(model.run(feeds), run_onnxruntime(source, feeds)) < 0.003
