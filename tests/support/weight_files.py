"""Save a model whose external weight file is present or missing."""

import onnx

from tests.support.models import generate_normal, parse_model


def save_external_data_model(directory, *, has_weights):
    model = parse_model("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(generate_normal(64, 64), "w"))
    directory.mkdir()
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="m.data")
    if not has_weights:
        (directory / "m.data").unlink()
    return directory / "m.onnx"
