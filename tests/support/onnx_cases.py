"""Run ONNX's node test cases through the compiler and the emulator, and classify the results.

After an intended change to the refused cases, regenerate the expected list and review its diff:

    python -m tests.support.onnx_cases
"""

import functools
import json
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx

import engine
from engine.errors import InputError, ModelError, OptionError
from tests.support.models import ORIGIN, ORT_REFUSALS, run_onnxruntime
from tests.support.paths import DATA_DIRECTORY

REFUSALS_PATH = DATA_DIRECTORY / "onnx_refusals.json"
# DeviceError is excluded: it means that an accepted model failed on the emulator.
REFUSAL_ERRORS = (ModelError, InputError, OptionError)
# The opset sweep is split by the first letter of the op type, so that its parts can run in parallel.
OP_INITIALS = ["AB", "CDEFGHIJKLMNOPQ", "RSTUVWXYZ"]
MIN_OPSET = 7

# onnxruntime disagrees with the expected outputs of this case; its outputs are the reference.
DISPUTED_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# These cases expect one particular random sample, which their models do not determine.
NONDETERMINISTIC_CASES = {
    f"test_bernoulli{variant}{suffix}" for variant in ("", "_double", "_seed") for suffix in ("", "_expanded")
}
# Cases in which onnxruntime deviates from the standard's expected outputs, or returns float8 as bytes.
ORT_DEVIATIONS = re.compile(
    r"qk_matmul_bias_.d_mask_causal$|mvn_zero_variance|averagepool_1d_dilations_same|scatter.*_mean|to_FLOAT8|training_"
)
# The expected outputs were computed in the narrow dtype; the device computes in float32 and rounds once.
NARROW_DTYPE_TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2}


@dataclass
class CaseResults:
    """Case names by outcome. `refusals` maps a name to the error's class and message."""

    passed: set = field(default_factory=set)
    mismatched: set = field(default_factory=set)
    refusals: dict = field(default_factory=dict)

    def record_case(self, name, is_correct, *arguments):
        """Record the outcome of `is_correct(*arguments)`. Any error other than a refusal propagates."""
        try:
            names = self.passed if is_correct(*arguments) else self.mismatched
        except REFUSAL_ERRORS as error:
            self.refusals[name] = f"{type(error).__name__}: {error}"
        except Exception as error:
            error.add_note(f"in case {name}")
            raise
        else:
            names.add(name)


@functools.cache
def load_node_cases():
    # Importing the module computes the expected outputs, which is slow and emits NumPy warnings.
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


def load_expected_refusals(section):
    return json.loads(REFUSALS_PATH.read_text(encoding="utf-8"))[section]


def to_array(value):
    return np.asarray(onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)


def build_case_feeds(case):
    inputs, _ = case.data_sets[0]
    return {info.name: to_array(value) for info, value in zip(case.model.graph.input, inputs, strict=True)}


def copy_with_opset(model, opset):
    return onnx.helper.make_model(model.graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)


def is_numeric(case):
    """Return whether all inputs and outputs of `case` are tensors of numbers or booleans."""
    types = [info.type.tensor_type.elem_type for info in (*case.model.graph.input, *case.model.graph.output)]
    return {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}.isdisjoint(types)


def are_outputs_close(actual_outputs, expected_outputs, rtol=1e-3, atol=1e-6):
    for actual, expected in zip(actual_outputs, map(to_array, expected_outputs), strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        min_tolerance = NARROW_DTYPE_TOLERANCES.get(expected.dtype.name, 1e-6)
        tolerances = {"rtol": max(rtol, min_tolerance), "atol": max(atol, min_tolerance)}
        if not np.allclose(actual.astype(float), expected.astype(float), equal_nan=True, **tolerances):
            return False
    return True


def _matches_standard(case):
    for inputs, expected in case.data_sets:
        actual = engine.onnx_backend.prepare(case.model).run(list(map(to_array, inputs)))
        if case.name == DISPUTED_CASE:
            expected = run_onnxruntime(copy_with_opset(case.model, 22), build_case_feeds(case)).values()
        if not are_outputs_close(actual, expected, case.rtol, case.atol):
            return False
    return True


def run_node_cases():
    """Compare every case with the standard's expected outputs."""
    results = CaseResults()
    for case in load_node_cases():
        results.record_case(case.name, _matches_standard, case)
    return results


def _matches_onnxruntime(model, feeds, expected):
    actual = engine.compile(model, soc_version="Ascend910B4", **ORIGIN).load().run(feeds)
    return are_outputs_close(actual.values(), expected.values(), atol=2e-3)


def run_opset_sweep(op_initials):
    """Compare the single-node cases whose op type starts with one of `op_initials` with onnxruntime, at each opset."""
    opsets_by_op = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        opsets_by_op[schema.name].add(max(schema.since_version, MIN_OPSET))
    results = CaseResults()
    for case in filter(is_numeric, load_node_cases()):
        node, *other_nodes = case.model.graph.node
        if other_nodes or node.domain or node.op_type[0] not in op_initials:
            continue
        if case.name in NONDETERMINISTIC_CASES or ORT_DEVIATIONS.search(case.name):
            continue
        for opset in sorted(opsets_by_op[node.op_type]):
            model, feeds = copy_with_opset(case.model, opset), build_case_feeds(case)
            try:
                expected = run_onnxruntime(model, feeds)
            except ORT_REFUSALS:
                continue  # there is no reference: the case is invalid at this opset, or onnxruntime has no kernel
            results.record_case(f"{case.name} at opset {opset}", _matches_onnxruntime, model, feeds, expected)
    return results


def write_expected_refusals():
    sections = {"node_cases": run_node_cases().refusals}
    for op_initials in OP_INITIALS:
        sections[f"opset_sweep_{op_initials}"] = run_opset_sweep(op_initials).refusals
    REFUSALS_PATH.write_text(json.dumps(sections, indent=2, sort_keys=True) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_expected_refusals()
