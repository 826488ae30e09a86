"""Coordinate assignment: the x position of vertices that already have rows.

Graphviz takes minutes on a whole transformer. So the graph is split into sections at each row that has one vertex, and
Graphviz lays out each distinct section, of which there are few. A section that is too large for Graphviz is laid out
by the barycenter heuristic, in linear time.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

_VERTEX_GAP_PX = 20
_MAX_GRAPHVIZ_SECTION_SIZE = 500  # vertices plus edges
_GRAPHVIZ_BUDGET = 9000  # vertices plus edges, over all distinct sections of one layout
_MAX_MULTI_SWEEP_VERTICES = 20_000  # a larger section gets one barycenter sweep
_POINTS_PER_INCH = 72
# Indexed by the number of an edge's endpoints that are lanes. Long edges and chains of nodes should be straight.
_EDGE_WEIGHTS = (4, 1, 8)
_graphviz_lock = threading.Lock()


class _Section(NamedTuple):
    """Consecutive rows, with vertices numbered row by row. A vertex of width 0 is a lane: part of a long edge."""

    row_sizes: tuple[int, ...]
    widths: tuple[float, ...]
    edges: tuple[tuple[int, int], ...]

    @property
    def rows(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.row_sizes, initial=0))))


class CoordinateAssigner:
    """Assigns x positions. Use one instance per layout, because it tracks that layout's Graphviz budget."""

    def __init__(self) -> None:
        self._section_xs: dict[_Section, Sequence[float]] = {}
        self._remaining_budget = _GRAPHVIZ_BUDGET

    def compute_xs(self, rows: list[list[int]], widths: list[float], successors: list[list[int]]) -> list[float]:
        """Return the x of each vertex. `successors` are in the next row. A vertex alone in its row is at 0."""
        xs = [0.0] * len(widths)
        for section_rows in _split_rows(rows):
            indices = {vertex: index for index, vertex in enumerate(itertools.chain(*section_rows))}
            edges = {
                (indices[tail], indices[head]) for row in section_rows[:-1] for tail in row for head in successors[tail]
            }
            section_widths = tuple(widths[vertex] for vertex in indices)
            section = _Section(tuple(map(len, section_rows)), section_widths, tuple(sorted(edges)))
            section_xs = self._lay_out_section(section)
            boundary_rows = (section_rows[0], section_rows[-1])
            anchor_xs = [section_xs[indices[row[0]]] for row in boundary_rows if len(row) == 1] or section_xs
            center_x = sum(anchor_xs) / len(anchor_xs)
            for row in section_rows:
                if len(row) > 1:
                    for vertex in row:
                        xs[vertex] = section_xs[indices[vertex]] - center_x
        return xs

    def _lay_out_section(self, section: _Section) -> Sequence[float]:
        if section not in self._section_xs:
            size = len(section.widths) + len(section.edges)
            if size <= min(_MAX_GRAPHVIZ_SECTION_SIZE, self._remaining_budget):
                self._remaining_budget -= size
                self._section_xs[section] = _lay_out_with_graphviz(section)
            else:
                self._section_xs[section] = _lay_out_by_barycenters(section)
        return self._section_xs[section]


def remove_overlaps(target_xs: list[float], widths: list[float]) -> Iterator[float]:
    """Return the positions nearest to `target_xs` that keep their order and do not overlap.

    This is weighted isotonic regression by pooling adjacent violators. Lanes have a higher weight, so they move least.
    """
    distances = ((left + right) / 2 + _VERTEX_GAP_PX for left, right in itertools.pairwise(widths))
    offsets = list(itertools.accumulate(distances, initial=0.0))
    blocks: list[tuple[float, float, int]] = []  # weighted sum, weight, vertex count
    for target_x, offset, width in zip(target_xs, offsets, widths, strict=True):
        weight = 1.0 if width else 8.0
        weighted_sum = (target_x - offset) * weight
        vertex_count = 1
        while blocks and blocks[-1][0] / blocks[-1][1] > weighted_sum / weight:
            previous_sum, previous_weight, previous_count = blocks.pop()
            weighted_sum += previous_sum
            weight += previous_weight
            vertex_count += previous_count
        blocks.append((weighted_sum, weight, vertex_count))
    shifts = (weighted_sum / weight for weighted_sum, weight, vertex_count in blocks for _ in range(vertex_count))
    return (shift + offset for shift, offset in zip(shifts, offsets, strict=True))


def _split_rows(rows: list[list[int]]) -> Iterator[list[list[int]]]:
    """Yield each run of rows that have several vertices, with the single-vertex row before and after it."""
    for has_several, run in itertools.groupby(range(len(rows)), lambda index: len(rows[index]) > 1):
        if has_several:
            indices = list(run)
            yield rows[max(indices[0] - 1, 0) : indices[-1] + 2]


@lru_cache(maxsize=2048)
def _lay_out_with_graphviz(section: _Section) -> list[float]:
    import pygraphviz

    widths = section.widths

    def get_weight(tail: int, head: int) -> int:
        return _EDGE_WEIGHTS[(widths[tail], widths[head]).count(0)]

    statements = [
        f"splines=none; nodesep={_VERTEX_GAP_PX / _POINTS_PER_INCH}; nslimit=8",
        'node[shape=box,label="",fixedsize=true]',
        *(f"{vertex}[width={width / _POINTS_PER_INCH + 0.01:.3f}]" for vertex, width in enumerate(widths)),
        *(f"{{rank=same;{';'.join(map(str, row))}}}" for row in section.rows),
        *(f"{tail}->{head}[weight={get_weight(tail, head)}]" for tail, head in section.edges),
        # Without this chain, Graphviz would merge rows that no edge connects.
        "->".join(str(row[0]) for row in section.rows) + "[weight=0]",
    ]
    with _graphviz_lock:
        output = pygraphviz.AGraph(string="digraph{" + ";".join(statements) + "}").draw(format="plain", prog="dot")
    records = map(bytes.split, output.splitlines())
    xs_inches = {int(fields[1]): float(fields[2]) for fields in records if fields[0] == b"node"}
    return [xs_inches[vertex] * _POINTS_PER_INCH for vertex in range(len(widths))]


def _lay_out_by_barycenters(section: _Section) -> list[float]:
    widths = section.widths
    rows = section.rows
    predecessors: list[list[int]] = [[] for _ in widths]
    successors: list[list[int]] = [[] for _ in widths]
    for tail, head in section.edges:
        predecessors[head].append(tail)
        successors[tail].append(head)
    xs = [0.0] * len(widths)
    sweeps = [(predecessors, rows)]
    if len(widths) <= _MAX_MULTI_SWEEP_VERTICES:
        sweeps += [(successors, rows[::-1]), (predecessors, rows)]
    for adjacency, sweep_rows in sweeps:
        for row in sweep_rows:
            barycenters = {}
            for vertex in row:
                if neighbors := adjacency[vertex]:
                    barycenters[vertex] = sum([xs[neighbor] for neighbor in neighbors]) / len(neighbors)
                else:
                    barycenters[vertex] = xs[vertex]
            order = sorted(row, key=lambda vertex: (barycenters[vertex], xs[vertex]))
            row_xs = remove_overlaps([barycenters[vertex] for vertex in order], [widths[vertex] for vertex in order])
            for vertex, x in zip(order, row_xs, strict=True):
                xs[vertex] = x
    return xs
