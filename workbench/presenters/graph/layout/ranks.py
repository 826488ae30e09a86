"""Rank assignment: the row of each vertex of a directed graph."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable

_MIN_ROW_CAPACITY = 24


def assign_rows(vertex_count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """Return the row of each vertex.

    Edges point downward, except those that close a cycle. A source is directly above its first successor.
    """
    order, predecessors, successors = _sort_topologically(vertex_count, edges)
    rows = [0] * vertex_count
    for vertex in order:
        rows[vertex] = max([rows[tail] + 1 for tail in predecessors[vertex]], default=0)
    for vertex in reversed(order):
        if successors[vertex]:
            rows[vertex] = min([rows[head] for head in successors[vertex]]) - 1
    # A full row overflows into the next, so that a wide fan-out becomes a block instead of one long line.
    row_capacity = max(_MIN_ROW_CAPACITY, math.isqrt(vertex_count))
    row_sizes: Counter[int] = Counter()
    overflow_rows: dict[int, int] = {}
    for vertex in order:
        preferred_row = row = max([rows[tail] + 1 for tail in predecessors[vertex]], default=rows[vertex])
        while row in overflow_rows:
            row = overflow_rows[row]
        if row != preferred_row:
            overflow_rows[preferred_row] = row  # path compression
        rows[vertex] = row
        row_sizes[row] += 1
        if row_sizes[row] == row_capacity:
            overflow_rows[row] = row + 1
    compact_rows = {row: index for index, row in enumerate(sorted(row_sizes))}
    return [compact_rows[row] for row in rows]


def _sort_topologically(
    vertex_count: int, edges: Iterable[tuple[int, int]]
) -> tuple[list[int], list[list[int]], list[list[int]]]:
    """Return `(order, predecessors, successors)`, preferring low vertex numbers.

    Closing a layer can create cycles. Their back edges are omitted from the adjacency lists.
    """
    successors: list[list[int]] = [[] for _ in range(vertex_count)]
    in_degrees = [0] * vertex_count
    for tail, head in edges:
        successors[tail].append(head)
        in_degrees[head] += 1
    ready = [vertex for vertex in range(vertex_count) if not in_degrees[vertex]]
    order: list[int] = []
    predecessors: list[list[int]] = [[] for _ in range(vertex_count)]
    is_visited = [False] * vertex_count
    unvisited = (vertex for vertex in range(vertex_count) if not is_visited[vertex])
    while len(order) < vertex_count:
        vertex = heapq.heappop(ready) if ready else next(unvisited)
        is_visited[vertex] = True
        order.append(vertex)
        successors[vertex] = [head for head in successors[vertex] if not is_visited[head]]
        for head in successors[vertex]:
            predecessors[head].append(vertex)
            in_degrees[head] -= 1
            if not in_degrees[head]:
                heapq.heappush(ready, head)
    return order, predecessors, successors
