"""A model whose ops require inputs of specific ranks."""

from tests.support.models import generate_normal, parse_model

RANKED_OPS = """g (float[N,3,8,8] x, float[N,3,8] line) => (float[] y, float[] z) {
    image = Conv(x, w2) batched = MatMul(image, m) flat = Flatten(batched) y = MatMul(flat, n)
    signal = Conv(line, w1) z = Relu(signal) }"""


def build_ranked_model():
    return parse_model(
        RANKED_OPS,
        w2=generate_normal(4, 3, 3, 3),
        w1=generate_normal(4, 3, 3),
        m=generate_normal(6, 5),
        n=generate_normal(120, 2),
    )
