"""A model with unsupported ops and declared output shapes."""

import numpy as np

from tests.support.models import generate_normal

DESCRIBED = """g (float[n,16] x) => (float[1,16] y) <float[n,16] b> {
    a = MatMul(x, w) b = acme.Blend<alpha=0.25>(a, x) c = ReduceMean<axes=[0]>(b) y = Pad<mode="mirror">(c, none) }"""

WEIGHTS = {"w": generate_normal(16, 16) / 4, "none": np.zeros(4, np.int64)}
