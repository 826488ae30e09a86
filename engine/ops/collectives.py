"""HCCL collective ops. A kernel receives one tensor per rank, in rank order, and the `rank` that it computes for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from engine.ir.graph import Graph, Node, NodeId
from engine.ir.tensor import Array, Shape
from engine.ops.registry import OPS, op
from engine.ops.shapes import infer_same_shape

_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
MAX_FOLLOW_STREAMS = 8


def _find_unsupported_variant(node: Node) -> str | None:
    rank_size, stream_count, root_rank = (
        node.attrs.get(name, 0) for name in ("rank_size", "used_stream_num", "root_rank")
    )
    if not (
        type(rank_size) is type(stream_count) is type(root_rank) is int
        and 0 <= root_rank < rank_size <= 64
        and 0 <= stream_count <= MAX_FOLLOW_STREAMS
    ):
        return f"a rank_size outside 1 to 64, a root_rank outside that, or a used_stream_num over {MAX_FOLLOW_STREAMS}"
    if len(node.inputs) != 1 or "rank" in node.attrs:
        return "several inputs, or a rank"
    return None if node.attrs.get("reduction", "sum") in _REDUCTIONS else f"the reduction {node.attrs['reduction']}"


_collective_op = partial(
    op,
    kind="other",
    folds=False,
    formats="breaks",
    fixed_address=True,
    is_collective=True,
    unsupported=_find_unsupported_variant,
)


def _stack_ranks(parts: Sequence[Array], rank_size: int) -> Array:
    if len(parts) != rank_size:
        raise ValueError(
            f"it joins {rank_size} devices, and this run has {len(parts)}. "
            "The Executor page and `stagescope execute` run all ranks"
        )
    if len({(part.shape, part.dtype) for part in parts}) > 1:
        raise ValueError("the ranks pass tensors of different shapes or dtypes")
    return np.stack(parts)


def _infer_reduce_scatter_shape(x: Shape, *_: Shape, rank_size: int, **__: object) -> Shape:
    if x[0] > 0 and x[0] % rank_size:
        raise ValueError(f"the row count {x[0]} is not divisible by rank_size {rank_size}")
    return (x[0] // rank_size, *x[1:])


@_collective_op("hccl::AllReduce", shape=infer_same_shape, ge="HcomAllReduce")
def all_reduce(*parts: Array, rank_size: int, reduction: str = "sum", used_stream_num: int = 1, rank: int = 0) -> Array:
    return np.asarray(_REDUCTIONS[reduction].reduce(_stack_ranks(parts, rank_size)))


@_collective_op(
    "hccl::AllGather", shape=lambda x, *_, rank_size, **__: (max(x[0] * rank_size, -1), *x[1:]), ge="HcomAllGather"
)
def all_gather(*parts: Array, rank_size: int, used_stream_num: int = 1, rank: int = 0) -> Array:
    return np.concatenate(_stack_ranks(parts, rank_size))


@_collective_op("hccl::ReduceScatter", shape=_infer_reduce_scatter_shape, ge="HcomReduceScatter")
def reduce_scatter(
    *parts: Array, rank_size: int, reduction: str = "sum", used_stream_num: int = 1, rank: int = 0
) -> Array:
    return np.split(all_reduce(*parts, rank_size=rank_size, reduction=reduction), rank_size)[rank]


@_collective_op("hccl::Broadcast", shape=infer_same_shape, ge="HcomBroadcast")
def broadcast(*parts: Array, rank_size: int, root_rank: int = 0, used_stream_num: int = 1, rank: int = 0) -> Array:
    return np.asarray(_stack_ranks(parts, rank_size)[root_rank])


def is_collective(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].is_collective


def bind_to_rank(node: Node, rank: int, rank_count: int) -> Node:
    """Return `node` as it runs on `rank`, with one input descriptor for each of `rank_count` ranks."""
    return replace(node, attrs={**node.attrs, "rank": rank}, input_descs=node.input_descs * rank_count)


def match_collectives(graphs: Sequence[Graph]) -> list[dict[NodeId, Hashable]]:
    """Return, for each rank, a key for each collective. Nodes match across ranks by name, or else by order."""
    nodes_by_rank = [[node for node in graph.iter_all_nodes() if is_collective(node)] for graph in graphs]
    names_by_rank = [{node.name for node in nodes} for nodes in nodes_by_rank]
    if set.intersection(*names_by_rank):
        return [{node.id: (node.op, node.name) for node in nodes} for nodes in nodes_by_rank]
    return [{node.id: (node.op, index) for index, node in enumerate(nodes)} for nodes in nodes_by_rank]
