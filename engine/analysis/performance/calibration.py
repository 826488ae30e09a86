"""Fit the constants of `engine.target.fitted_cost` to measured kernels, and measure the fit's error."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.io.cann.kernel_times import KernelTimeRow
from engine.ir.tensor import Array
from engine.target.fitted_cost import (
    Constants,
    ProfiledKernel,
    compute_base_terms,
    compute_kernel_features,
    predict_time_us,
)

# The prior standard deviation of a term's logarithm, by trait kind. Chosen by cross-validation within fitted rows.
_PRIOR_DEVIATIONS = {
    "all": 3.0,
    "family": 2.0,
    "chip": 0.3,
    "class": 0.3,
    "type": 0.4,
    "kin": 0.4,
    "own": 0.2,
    "fact": 0.25,
}
_SHORT_KERNEL_US = 20
_NOISE = 0.12
_LOG_BIAS = 0.03  # a prediction that is too high by some factor has a larger relative error than one too low


def fit_constants(rows: Sequence[KernelTimeRow]) -> Constants:
    """Return the maximum a posteriori constants, assuming heavy-tailed errors in log time."""
    from scipy import optimize, sparse

    samples: defaultdict[ProfiledKernel, list[float]] = defaultdict(list)
    for row in rows:
        samples[row.kernel].append(row.duration_us)
    column: dict[str, int] = {}
    cells = [
        (strength * _PRIOR_DEVIATIONS[trait.partition(":")[0]], index, column.setdefault(trait, len(column)))
        for index, kernel in enumerate(samples)
        for trait, strength in compute_kernel_features(kernel).items()
    ]
    strengths, *coordinates = zip(*cells, strict=True)
    traits = sparse.csr_array((strengths, tuple(coordinates)))
    bases = np.log(np.maximum([compute_base_terms(kernel) for kernel in samples], 1e-12))
    measured = np.log([np.median(times) for times in samples.values()])
    # A trait that only long kernels have says nothing of overhead.
    is_free = np.ones((len(column), 3))
    is_free[:, 0] = abs(traits).T @ (measured < np.log(_SHORT_KERNEL_US)) > 0

    def compute_loss(parameters: Array, sharpness: float) -> tuple[float, Array]:
        logs = bases + traits @ (parameters.reshape(-1, 3) * is_free)
        longer = np.logaddexp(sharpness * logs[:, 1], sharpness * logs[:, 2]) / sharpness
        total = np.logaddexp(logs[:, 0], longer)
        shares = np.exp(logs - longer[:, None], where=[False, True, True], out=np.zeros_like(logs)) ** sharpness
        shares *= np.exp(longer - total)[:, None]
        shares[:, 0] = np.exp(logs[:, 0] - total)
        error = (total - measured + _LOG_BIAS) / _NOISE
        cost = np.hypot(1, error)
        gradient = traits.T @ (shares * (error / cost / _NOISE)[:, None])
        return float(cost.sum() + parameters @ parameters / 2), (gradient * is_free).ravel() + parameters

    parameters = np.zeros(3 * len(column))
    for sharpness in (2, 20):  # a soft maximum first, so that neither term is left without a slope
        parameters = optimize.minimize(
            compute_loss, parameters, (sharpness,), "L-BFGS-B", jac=True, options={"maxiter": 600}
        ).x
    coefficients = parameters.reshape(-1, 3)
    scaled = {
        trait: (coefficients[index] * _PRIOR_DEVIATIONS[trait.partition(":")[0]]).round(3) + 0.0
        for trait, index in column.items()
    }
    return {trait: values.tolist() for trait, values in scaled.items() if np.abs(values).max() >= 0.004}


def is_held_out(row: KernelTimeRow) -> bool:
    """Return whether `row` is in the test set, which has all rows of half of the shapes."""
    return bool(zlib.crc32(f"{row.kernel.op_type}|{row.shapes}".encode()) % 2)


def compute_fit_errors(rows: Sequence[KernelTimeRow], constants: Constants) -> dict[str, Any]:
    errors = [abs(predict_time_us(row.kernel, constants) / row.duration_us - 1) for row in rows]
    median, p90 = np.percentile(errors, (50, 90)).tolist() if errors else (None, None)
    return {"tested_rows": len(errors), "median_relative_error": median, "p90_relative_error": p90}


def calibrate(
    rows: Sequence[KernelTimeRow], test: Sequence[KernelTimeRow] | None = None
) -> tuple[Constants, dict[str, Any]]:
    """Return constants fitted to all `rows`, and a report. Without `test`, errors are from a held-out second fit."""
    rows = [row for row in rows if row.is_measured]
    constants = tested_constants = fit_constants(rows)
    if test is None:
        training = [row for row in rows if not is_held_out(row)]
        test_rows = list(filter(is_held_out, rows))
        tested_constants, test_rows = (fit_constants(training), test_rows) if training else (constants, [])
    else:
        fitted_kernels = {row.kernel for row in rows}
        test_rows = [row for row in test if row.is_measured and row.kernel not in fitted_kernels]
    chips = sorted({row.kernel.chip for row in (*rows, *test_rows)})
    by_chip = {
        chip: compute_fit_errors([row for row in test_rows if row.kernel.chip == chip], tested_constants)
        for chip in chips
    }
    report = {"fitted_rows": len(rows), **compute_fit_errors(test_rows, tested_constants), "chips": by_chip}
    if test is not None:
        report["predicted_us"] = [predict_time_us(row.kernel, constants) for row in test]
    return constants, report
