"""The models in STAGESCOPE_REGRESSIONS, against the outputs that onnxruntime gave for them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

DIRECTORY = os.environ.get("STAGESCOPE_REGRESSIONS")
MODEL_PATHS = sorted(Path(DIRECTORY).glob("*.onnx")) if DIRECTORY else []
WRONG_PARTS = {"deviates_detector_scores": "Output y[:, 4:6, :] (from Div_3)", "deviates_topk_index_cast": "Output id "}

pytestmark = pytest.mark.skipif(not DIRECTORY, reason="STAGESCOPE_REGRESSIONS is not set")


@pytest.mark.parametrize("precision_mode", ["", "must_keep_origin_dtype"])
@pytest.mark.parametrize("model_path", MODEL_PATHS, ids=lambda path: path.stem)
def test_regression(model_path, precision_mode, stagescope, tmp_path):
    flags_path = model_path.with_suffix(".flags")
    flags = json.loads(flags_path.read_text()) if flags_path.exists() else []
    if precision_mode:
        flags.append(f"--precision_mode={precision_mode}")
    inputs_path, outputs_path = model_path.with_suffix(".inputs.npz"), tmp_path / "y.npz"
    result = stagescope("run", model_path, *flags, "--inputs", inputs_path, "--outputs", outputs_path)
    if model_path.stem in WRONG_PARTS and not precision_mode:
        assert result.status == 3
        assert WRONG_PARTS[model_path.stem] in result.out
        return
    assert (result.status, result.err) == (0, "")
    actual, expected = np.load(outputs_path), np.load(model_path.with_suffix(".expected.npz"))
    assert set(actual) == set(expected)
    for name, value in expected.items():
        tolerance = 0 if value.dtype.kind != "f" else 1e-5 if precision_mode else 4e-3
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, strict=True)
