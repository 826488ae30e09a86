"""Models of one expression, and the ways in which the compiler can evaluate them."""

import numpy as np
import onnx

import engine
from tests.support.models import ORIGIN, build_value_info, parse_model


def build_model(expression, inputs, opset=21, constant_names=(), output_names=("y",)):
    """Return `(model, feeds)` for `expression`, whose result is `output_names`. ONNX infers the output types."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    feeds = {name: value for name, value in arrays.items() if name not in constant_names}
    constants = {name: value for name, value in arrays.items() if name in constant_names}
    model = parse_model(f"g () => () {{ {', '.join(output_names)} = {expression} }}", opset, **constants)
    model.ir_version = 10
    model.graph.input.extend(build_value_info(name, value) for name, value in feeds.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    return model, feeds


def run_model(model, feeds, **options):
    return engine.compile(model, **options).load().run(feeds)


def iter_pipeline_outputs(expression, inputs, opset=21, output_names=("y",)):
    """Yield `(label, outputs)` in default precision, in origin precision with constant operands, and folded."""
    names = list(inputs)
    variants = {
        "default": ((), {}),
        "origin": (names[1:], {**ORIGIN, "soc_version": "Ascend910B4"}),
        "folded": (names, {}),
    }
    for label, (constant_names, options) in variants.items():
        yield label, run_model(*build_model(expression, inputs, opset, constant_names, output_names), **options)
