"""Matrix products."""

import math
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import UNKNOWN, Array, Shape, is_static
from engine.ops.registry import GeTypeChoice, MatrixWork, get_attr, op
from engine.ops.shapes import are_sizes_compatible, broadcast_shapes


def infer_matmul_shape(a: Shape, b: Shape, *_: object) -> Shape:
    if not a or not b:
        raise ValueError("a scalar is not a matrix")
    inner = b[-2] if len(b) > 1 else b[0]
    if not are_sizes_compatible(a[-1], inner):
        raise ValueError(f"the inner sizes {a[-1]} and {inner} differ")
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def count_matmul_work(node: Node, weight_slot: int = 1) -> MatrixWork:
    a, b = node.get_input_desc(0).origin_shape, node.get_input_desc(weight_slot).origin_shape
    batch = math.prod(broadcast_shapes(a[:-2], b[:-2]))
    return MatrixWork(batch, math.prod(a[-2:-1]), a[-1], b[-1] if len(b) > 1 else 1)


MATMUL_GE_TYPES = GeTypeChoice(
    ("MatMulV2", "BatchMatMulV2"), lambda node: len(node.outputs[0].origin_shape) > 2, "BatchMatMulV2"
)


@op("MatMul", "cube", infer_matmul_shape, ge=MATMUL_GE_TYPES, formats="breaks", matrix_work=count_matmul_work)
def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """ONNX has no `bias` here; MatMulBiasAddFusionPass adds it."""
    if a.ndim > 2 and b.ndim == 2:
        y = (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    else:
        y = a @ b
    if bias is not None:
        y += bias
    return np.asarray(y)


def infer_gemm_shape(a: Shape, b: Shape, c: Shape | None = None, *, transA: int, transB: int, **_: object) -> Shape:
    if not a or len(b) != 2:
        raise ValueError("the first operand must not be a scalar, and the second must be a matrix")
    if transA:
        a = (*a[:-2], *reversed(a[-2:]))
    if transB:
        b = b[::-1]
    return broadcast_shapes(infer_matmul_shape(a, b), c)


def _count_gemm_work(node: Node) -> MatrixWork:
    *rows, n = node.outputs[0].origin_shape
    return MatrixWork(1, math.prod(rows), node.get_input_desc(1).origin_shape[1 if get_attr(node, "transB") else 0], n)


@op(
    "Gemm",
    "cube",
    infer_gemm_shape,
    ge="MatMulV2",
    ge_attrs={"transA": "transpose_x1", "transB": "transpose_x2"},
    formats="breaks",
    matrix_work=_count_gemm_work,
)
def gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    if y.dtype.kind in "iu" and float(alpha).is_integer() and float(beta).is_integer():
        # A float factor would take the sums through float64, which is exact only up to 2**53.
        alpha, beta = (np.uint64(int(factor) % 2**64).astype(y.dtype) for factor in (alpha, beta))
    y = y if alpha == 1 else y * alpha
    return np.asarray(y if c is None or beta == 0 else y + beta * c)


def _infer_einsum_shape(*operands: Shape, equation: str) -> Shape:
    """Infer the shape by running einsum on broadcast scalars, with each distinct size mapped to a small one."""
    if not all(map(is_static, operands)):
        return (UNKNOWN,) * np.ndim(np.einsum(equation, *(np.zeros((1,) * len(shape)) for shape in operands)))
    sizes = sorted({size for shape in operands for size in shape} - {1})
    reduced_sizes = {1: 1} | {size: index + 2 for index, size in enumerate(sizes)}
    original_sizes = {reduced: size for size, reduced in reduced_sizes.items()}
    probes = [np.broadcast_to(np.False_, [reduced_sizes[size] for size in shape]) for shape in operands]
    return tuple(original_sizes[size] for size in np.einsum(equation, *probes, optimize=True).shape)


@op("Einsum", "other", _infer_einsum_shape, formats="breaks", passes=16)
def einsum(*operands: Array, equation: str) -> Any:
    return np.einsum(equation, *operands, optimize=True)
