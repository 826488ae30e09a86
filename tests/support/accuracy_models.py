"""Models with known float16 precision faults, and an incorrect fusion rule."""

import numpy as np

from tests.support.models import generate_normal, parse_model

HEAD = "g (float[16,64] x) => (float[16,64] y) { a = MatMul(x, w)\n b = Tanh(a)\n"

TAIL = "\n u = MatMul(t, w)\n v = Tanh(u)\n y = Softmax(v) }"

FAULTS = {
    "overflow": ("big = Mul(b, k400)\n square = Mul(big, big)\n mean = ReduceMean<axes=[1]>(square)\n"
                 "root = Sqrt(mean)\n t = Div(big, root)", {"square"}, 5),
    "underflow": ("small = Div(b, k400)\n tiny = Div(small, k400)\n tinier = Div(tiny, k400)\n"
                  "back = Mul(tinier, k400)\n more = Mul(back, k400)\n t = Mul(more, k400)", {"tinier"}, 4),
    "cancellation": ("up = Add(b, k400)\n soft = Abs(up)\n t = Sub(soft, k400)", {"up"}, 3),
    "weight": ("scaled = Mul(b, huge)\n less = Div(scaled, k400)\n t = Div(less, k400)", {"scaled"}, 3),
}  # fmt: skip

WRONG_RULE = """
from engine.plugin import New, Pat, const, fusion_rule

@fusion_rule("FoldScaleWrongly", Pat("Mul", "mul", Pat("MatMul", "matmul", "x", const("w")), const("scale")))
def fold(m):
    m.replace(New("MatMul", "x", m.value("w") * abs(m.value("scale"))), f"{m['mul'].name} scales the weights.")
"""


def build_named_model(text, **weights):
    constants = {"w": generate_normal(64, 64, seed=1) / 4, "k400": np.float32(400), "huge": np.float32(1e5), **weights}
    model = parse_model(text, **{name: np.asarray(value) for name, value in constants.items()})
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def build_faulty_model(kind):
    return build_named_model(HEAD + FAULTS[kind][0] + TAIL)


def build_twice_scaled_model():
    return build_named_model(
        """g (float[16,64] x) => (float[16,64] y) { a = MatMul(x, w)\n first = Mul(a, plus)\n b = Tanh(first)
           c = MatMul(b, w)\n second = Mul(c, minus)\n y = Sigmoid(second) }""",
        plus=np.float32(0.5), minus=np.float32(-0.5),
    )  # fmt: skip


def build_ill_conditioned_model():
    steps = "".join(f"m{i} = Mul(s{i}, k400)\n s{i + 1} = Sin(m{i})\n" for i in range(4))
    return build_named_model(HEAD + "s0 = Identity(b)\n" + steps + "t = Identity(s4)" + TAIL)
