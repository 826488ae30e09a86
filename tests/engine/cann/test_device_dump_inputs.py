"""A device dump of different inputs is detected, and no node is reported as the cause."""

import numpy as np
import pytest

from tests.support.models import generate_normal, parse_model, save_model


@pytest.fixture
def compare_dump(stagescope, tmp_path):
    """Dump a run, and return a function that compares that dump with the source model on the input of `seed`."""
    text = "g (float[16,64] x) => (float[16,64] y) { a = MatMul(x, w)  b = Softmax(a)  y = MatMul(b, w) }"
    model_path = save_model(parse_model(text, w=generate_normal(64, 64) / 8), tmp_path / "m.onnx")
    for seed in (0, 1):
        np.savez(tmp_path / f"x{seed}.npz", x=generate_normal(16, 64, seed=seed))
    dump_directory = tmp_path / "dump"
    stagescope("run", model_path, "--inputs", tmp_path / "x0.npz", "--dump", dump_directory, "--dump_format=cann")

    def compare(seed, removed_patterns=()):
        for pattern in removed_patterns:
            for path in list(dump_directory.rglob(pattern)):
                path.unlink()
        inputs_path = tmp_path / f"x{seed}.npz"
        return stagescope("accuracy", model_path, "--device_dump", dump_directory, "--inputs", inputs_path, "--json")

    return compare


def test_dump_with_different_inputs_is_rejected(compare_dump):
    assert compare_dump(0).status == 0
    result = compare_dump(1)
    assert result.status == 2
    assert "was dumped from other inputs: its x differs" in result.err


def test_dump_without_inputs_reports_no_culprit(compare_dump):
    assert compare_dump(0, ["Data.*", "Cast.*", "TransData.*"]).status == 0
    result = compare_dump(1)
    assert (result.status, result.json["cause"], result.json["first_bad_node"]) == (3, "inputs", None)
    assert "The dump may be from other inputs" in result.json["verdict"]
