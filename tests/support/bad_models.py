"""Files that cannot be compiled, each with what its one message must say."""

from engine.examples import EXAMPLES
from tests.support.models import parse_model

UNSUPPORTED = "g (float[2,2] x) => (float[2,2] y) { a = acme.Frobnicate(x) b = Relu(a) y = acme.Blend(b) }"


def write_bad_models(directory):
    original = EXAMPLES["residual_cnn"].build().SerializeToString()
    files = {
        "truncated.onnx": (original[: len(original) // 2], ["truncated.onnx is truncated"]),
        "notes.onnx": (b"name,value\nalpha,1\n", ["notes.onnx is not an ONNX model"]),
        "empty.onnx": (b"", ["empty.onnx is empty"]),
        "custom.onnx": (parse_model(UNSUPPORTED).SerializeToString(), ["acme::Frobnicate (a)", "acme::Blend (y)"]),
    }
    for name, (content, _) in files.items():
        (directory / name).write_bytes(content)
    return {directory / name: phrases for name, (_, phrases) in files.items()}
