"""Users' own ops and fusion rules. examples/custom_ops.py and examples/custom_rules.py show both."""

import functools
import inspect
import operator
import runpy
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from engine.compiler.rewrite.node_builder import New
from engine.compiler.rewrite.patterns import Match, Pat, Refusal, const, rule
from engine.compiler.rewrite.rules import USER_PRIORITY, Rule
from engine.compiler.rule_registry import RULES, register_rule
from engine.compiler.schedule.streams.assignment import STREAM_PASSES
from engine.errors import OptionError, StagescopeError, format_unknown_name
from engine.ir.graph import CONST, Node
from engine.ir.tensor import UNKNOWN_RANK, Array, TensorDesc, is_static
from engine.ir.weight import Weight
from engine.ops.numerics import widen_float
from engine.ops.printing import kernel_print
from engine.ops.registry import OPS, Kernel, Op
from engine.ops.shapes import infer_same_shape

__all__ = ["New", "Pat", "Refusal", "const", "custom_op", "fusion_rule", "kernel_print", "load", "stream_pass"]


def custom_op(
    name: str,
    *,
    shape: Callable[..., Any] | None = None,
    dtype: DTypeLike | list[DTypeLike] | None = None,
    in_place: bool = False,
    continuous: Sequence[str] = (),
    fixed_address: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel for `domain::OpType`. It takes the inputs by position and the attributes by keyword.

    `shape` is called likewise with the inputs' shapes, and gives -1 for a size that only the data tells. Without it,
    the kernel is tried on ones. The outputs have `dtype`, or else the first input's. The rest is for memory planning.
    """
    if not isinstance(name, str):
        raise OptionError('custom_op needs the name of the op, as in @custom_op("acme::Blend").')
    if name in OPS and OPS[name].source != "user":
        raise OptionError(f"stagescope has {name} already, and a plugin cannot replace it.")

    def register(function: Kernel) -> Kernel:
        kernel = _wrap_user_function(function)

        def infer_outputs(
            node: Node, inputs: Sequence[TensorDesc | None], get_value: Callable[[int], Array | None]
        ) -> Any:
            input_shapes = [desc and desc.origin_shape for desc in inputs]
            count = len(node.outputs)
            first_dtype = next((desc.origin_dtype for desc in inputs if desc), np.dtype(np.float32))
            default_dtype = first_dtype if dtype is None else dtype
            types = dtype if isinstance(dtype, list) else [default_dtype] * count
            if shape and UNKNOWN_RANK not in input_shapes:
                inferred = _wrap_user_function(shape, returns_raw_result=True)(
                    *input_shapes, **{**OPS[name].defaults, **node.attrs}
                )
                shapes = inferred if isinstance(inferred, list) and not all(map(np.isscalar, inferred)) else [inferred]
            elif all(is_static(item or ()) for item in input_shapes):
                trial_results = kernel(
                    *(_build_trial_input(desc, get_value(slot)) for slot, desc in enumerate(inputs)), **node.attrs
                )
                shapes = [result.shape for result in trial_results]
                types = (
                    types
                    if dtype is not None
                    else [_infer_stored_dtype(first_dtype, result) for result in trial_results]
                )
            else:
                shapes = [UNKNOWN_RANK] * count
            if min(len(shapes), len(types)) < count:
                raise ValueError(f"it has {count} outputs, but the plugin gives {min(len(shapes), len(types))}")
            return tuple(
                TensorDesc.from_origin(np.dtype(types[index]), tuple(map(int, shapes[index]))) for index in range(count)
            )

        sides = tuple(side for side in ("inputs", "outputs") if side in continuous)
        OPS[name] = Op(
            name,
            kernel,
            "other",
            infer_same_shape,
            describe=infer_outputs,
            shape_from_data=True,
            formats="breaks",
            passes=8,
            source="user",
            in_place=in_place,
            continuous=sides,
            fixed_address=fixed_address,
        )
        return function

    return register


def fusion_rule(name: str, *patterns: Pat, priority: int = USER_PRIORITY) -> Callable[[Callable[[Match], None]], Rule]:
    """Declare a graph fusion. The function gets each match, and calls `replace` on it or raises Refusal."""
    if not isinstance(name, str) or not patterns or not all(isinstance(item, Pat) for item in patterns):
        raise OptionError('fusion_rule needs a name and a pattern, as in @fusion_rule("Mine", Pat("Relu", "y", "x")).')
    if name in RULES and RULES[name].source != "user":
        raise OptionError(f"stagescope has a rule {name} already, and a plugin cannot replace it.")
    pending = list(patterns)
    while pending:
        pattern = pending.pop()
        pending += (item for item in pattern.inputs if isinstance(item, Pat))
        if unknown_ops := [op for op in pattern.ops if op not in OPS and op != CONST and "::" not in op]:
            raise OptionError(f"{format_unknown_name('op', unknown_ops[0], OPS)} Patterns use ONNX's names")

    def register(function: Callable[[Match], None]) -> Rule:
        def guarded(match: Match) -> None:
            try:
                function(match)
            except Refusal, StagescopeError:
                raise
            except Exception as error:
                raise OptionError(
                    f"The rule {name} failed in {_format_error_location(error, inspect.getfile(function))}."
                ) from error

        summary = (inspect.getdoc(function) or "A rule from a plugin.").partition("\n")[0]
        return register_rule(rule(name, summary, *patterns, priority=priority, source="user")(guarded))

    return register


def stream_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function(kernels, streams)`, which returns the streams to change, by kernel name, for each graph."""
    guarded = _wrap_user_function(function, returns_raw_result=True)

    def run_pass(kernels: list[Node], streams: dict[str, int]) -> dict[str, int]:
        try:
            return {name: operator.index(stream) for name, stream in dict(guarded(kernels, streams)).items()}
        except (ValueError, TypeError) as error:
            raise OptionError(f"The stream pass {function.__name__} failed: {error}.") from error

    STREAM_PASSES[function.__name__] = run_pass
    return function


def _build_trial_input(desc: TensorDesc | None, value: Array | None) -> Array | None:
    if desc is None:
        return None
    return widen_float(np.ones(desc.origin_shape, desc.origin_dtype) if value is None else value)


def _infer_stored_dtype(first_dtype: np.dtype[Any], result: Array) -> np.dtype[Any]:
    """Return the stored dtype of `result`. Kernels compute in at least float32, so a float uses `first_dtype`."""
    if result.dtype.kind != "f":
        return result.dtype
    is_float = widen_float(np.zeros(0, first_dtype)).dtype.kind == "f"
    return first_dtype if is_float else np.dtype(np.float32)


def _wrap_user_function(function: Callable[..., Any], *, returns_raw_result: bool = False) -> Callable[..., Any]:
    """Wrap `function` so that it gets copies of its operands (device memory), and its errors name their line."""

    def copy_operand(value: Any) -> Any:
        value = value.load() if isinstance(value, Weight) else value
        return value.copy() if isinstance(value, np.ndarray) else value

    @functools.wraps(function)
    def call_function(*inputs: Any, **attrs: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                result = function(
                    *map(copy_operand, inputs), **{key: copy_operand(value) for key, value in attrs.items()}
                )
        except StagescopeError:
            raise
        except Exception as error:
            raise ValueError(_format_error_location(error, inspect.getfile(function))) from error
        if result is None:
            raise ValueError(f"{function.__name__} returns nothing")
        if returns_raw_result:
            return result
        results = result if isinstance(result, list | tuple) else [result]
        return list(map(np.asarray, results))

    return call_function


def _format_error_location(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    location = Path(file).name
    if lines:
        location += f", line {lines[-1]}"
    return f"{location}: {type(error).__name__}: {error}".rstrip(".")


def load(path: Path) -> None:
    """Run a plugin file, with all the rights of the user."""
    if not path.is_file():
        raise OptionError(f"There is no plugin file {path}.")
    try:
        runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise OptionError(f"The plugin failed in {_format_error_location(error, str(path))}.") from error
