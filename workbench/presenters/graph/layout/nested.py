"""Top-to-bottom layout of nested boxes, and routing of the links between them. All lengths are in pixels.

Each container (a box with children) is laid out separately, innermost first. A link that spans rows gets a lane (a
dummy vertex) in each of them, which all links of its net share. A link that would need too many lanes is not routed
and is drawn as a labeled stub, which bounds the work for any graph topology.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from workbench.presenters.graph.layout.placement import CoordinateAssigner, remove_overlaps
from workbench.presenters.graph.layout.ranks import assign_rows

type _Point = tuple[float, float]
type _RowExtent = tuple[float, float]  # top y, bottom y

_ROW_GAP = 40
_HEADER_HEIGHT = 18
_PADDING = 18
_MAX_EXTRA_ROW_GAP = 90
_MAX_INPUT_SPACING = 16
_INPUT_MARGIN = 12
_MAX_ROW_SPAN = 64
_MAX_LANES_PER_ROW = 20
_MAX_DEGREE = 64  # routed links of one net, or into one box
_EXTRA_LANE_BUDGET = 6000  # per container, in addition to two lanes for each child


@dataclass(eq=False, slots=True)
class Box:
    parent: Box | None
    width: float = 0.0
    height: float = 0.0
    x: float = 0.0  # of the top left corner; relative to `parent` until the layout is complete
    y: float = 0.0
    axis_x: float = 0.0  # of the vertical alignment axis, relative to the left side
    bottom_gap: float = 0.0  # from the bottom of the box to the bottom of its row
    depth: int = 0
    children: list[Box] = field(default_factory=list)
    entry_xs: dict[Hashable, float] = field(default_factory=dict)  # by net: where it crosses the top side
    exit_xs: dict[Hashable, float] = field(default_factory=dict)  # by net: where it crosses the bottom side

    def add_child(self, width: float, height: float) -> Box:
        child = Box(self, width, height, axis_x=width / 2, depth=self.depth + 1)
        self.children.append(child)
        return child


@dataclass(eq=False, slots=True)
class Link:
    source: Box
    target: Box
    net: Hashable  # links with equal `net` have the same source and share lanes
    points: list[int] | None = field(default_factory=list)  # x0, y0, x1, y1, ...; None if the link is not routed


@dataclass(eq=False, slots=True)
class _Segment:
    """The part of a link inside one container."""

    link: Link
    container: Box
    tail: Box | None  # None if the segment starts at the top of `container`
    head: Box | None  # None if it ends at the bottom
    start_row: int = 0  # it needs lanes in the rows strictly between `start_row` and `start_row + row_span`
    row_span: int = 0
    points: list[_Point] = field(default_factory=list)


def compute_layout(root: Box, links: list[Link]) -> None:
    """Set the position of each box under `root`, the size of each container, and the `points` of each link."""
    segments_by_container: defaultdict[Box, list[_Segment]] = defaultdict(list)
    routes = [_split_link(link) for link in links]
    for route in routes:
        for segment in route:
            segments_by_container[segment.container].append(segment)
    containers = [root]
    for container in containers:  # breadth-first: the list grows during iteration
        containers += (child for child in container.children if child.children)
    assigner = CoordinateAssigner()
    for container in reversed(containers):
        _ContainerLayout(container, segments_by_container[container]).arrange(assigner)
    for container in containers:
        for child in container.children:
            child.x += container.x
            child.y += container.y
    for link, route in zip(links, routes, strict=True):
        if link.points is not None:
            link.points = _join_segments(route)


def _split_link(link: Link) -> list[_Segment]:
    """Return one segment for each container that `link` passes through, from source to target."""
    tail, head = link.source, link.target
    outgoing, incoming = [], []
    while tail.parent is not head.parent:
        assert tail.parent and head.parent
        if tail.depth >= head.depth:
            outgoing.append(_Segment(link, tail.parent, tail, None))
            tail = tail.parent
        else:
            incoming.append(_Segment(link, head.parent, None, head))
            head = head.parent
    assert tail.parent
    return [*outgoing, _Segment(link, tail.parent, tail, head), *incoming[::-1]]


def _join_segments(route: list[_Segment]) -> list[int]:
    """Return the flattened scene coordinates of `route`, without the interior points of vertical lines."""
    coordinates: list[int] = []
    for segment in route:
        left, top = segment.container.x, segment.container.y
        for x, y in segment.points:
            scene_x = round(left + x)
            if len(coordinates) > 2 and coordinates[-4] == coordinates[-2] == scene_x:
                coordinates[-1] = round(top + y)
            else:
                coordinates += scene_x, round(top + y)
    return coordinates


class _ContainerLayout:
    """The layout of one container's children and lanes.

    Vertices are the children, numbered from 0, followed by the lanes. The first and last rows have only the lanes of
    links that enter or leave the container.
    """

    def __init__(self, container: Box, segments: list[_Segment]) -> None:
        children = container.children
        self._container = container
        self._vertices = vertices = {child: index for index, child in enumerate(children)}
        edges = dict.fromkeys(
            (vertices[segment.tail], vertices[segment.head]) for segment in segments if segment.tail and segment.head
        )
        self._child_rows = [row + 1 for row in assign_rows(len(children), edges)]
        self._rows: list[list[int]] = [[] for _ in range(max(self._child_rows, default=0) + 2)]
        for vertex, row in enumerate(self._child_rows):
            self._rows[row].append(vertex)
        self._widths = [2 * max(child.axis_x, child.width - child.axis_x) for child in children]
        self._successors: list[list[int]] = [[] for _ in children]
        self._lanes_by_net: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._degrees: dict[Hashable, int] = {}  # by net, and by target box
        self._lane_counts = [0] * len(self._rows)
        self._routed_segments: list[_Segment] = []

        candidates = [segment for segment in segments if segment.link.points is not None]
        rows_by_child = dict(zip(children, self._child_rows, strict=True))
        for segment in candidates:
            segment.start_row = rows_by_child[segment.tail] if segment.tail else -1
            end_row = rows_by_child[segment.head] if segment.head else len(self._rows)
            segment.row_span = end_row - segment.start_row
        for segment in sorted(candidates, key=attrgetter("row_span")):
            if 0 < segment.row_span <= _MAX_ROW_SPAN and self._try_allocate_lanes(segment):
                self._routed_segments.append(segment)
            else:
                segment.link.points = None

    def arrange(self, assigner: CoordinateAssigner) -> None:
        """Set the container's size, its children's relative positions, and the points of the routed segments."""
        container = self._container
        xs = assigner.compute_xs([row for row in self._rows if row], self._widths, self._successors)
        self._align_with_entries(xs)
        boundary_xs = xs[len(self._vertices) :]
        for child, vertex in self._vertices.items():
            left = xs[vertex] - child.axis_x
            boundary_xs += left, left + child.width
        container.axis_x = _PADDING - min(boundary_xs, default=0.0)
        container.width = container.axis_x + max(boundary_xs, default=0.0) + _PADDING
        xs = [x + container.axis_x for x in xs]
        row_extents = self._compute_row_extents(xs)
        container.height = row_extents[-1][1]
        for child, vertex in self._vertices.items():
            top, bottom = row_extents[self._child_rows[vertex]]
            child.x = xs[vertex] - child.axis_x
            child.y = top
            child.bottom_gap = bottom - top - child.height
        self._route_segments(xs, row_extents)

    def _try_allocate_lanes(self, segment: _Segment) -> bool:
        """Extend the lanes of the segment's net to its head. Return False if that would exceed a limit."""
        link = segment.link
        lanes = self._lanes_by_net[link.net]
        missing_rows = range(segment.start_row + 1 + len(lanes), segment.start_row + segment.row_span)
        if missing_rows and self._exceeds_lane_limits(missing_rows):
            return False
        out_degree = self._degrees.get(link.net, 0)
        in_degree = self._degrees.get(link.target, 0)
        if out_degree >= _MAX_DEGREE or in_degree >= _MAX_DEGREE:
            return False
        self._degrees[link.net] = out_degree + 1
        self._degrees[link.target] = in_degree + 1
        previous_vertex = None
        if lanes:
            previous_vertex = lanes[-1]
        elif segment.tail:
            previous_vertex = self._vertices[segment.tail]
        for row in missing_rows:
            lane = len(self._widths)
            self._widths.append(0)
            self._successors.append([])
            self._rows[row].append(lane)
            self._lane_counts[row] += 1
            lanes.append(lane)
            if previous_vertex is not None:
                self._successors[previous_vertex].append(lane)
            previous_vertex = lane
        if segment.head:
            self._successors[self._get_vertex_above_head(segment)].append(self._vertices[segment.head])
        return True

    def _exceeds_lane_limits(self, rows: range) -> bool:
        is_over_budget = len(self._widths) + len(rows) > 3 * len(self._vertices) + _EXTRA_LANE_BUDGET
        return is_over_budget or max(self._lane_counts[rows.start : rows.stop]) >= _MAX_LANES_PER_ROW

    def _get_vertex_above_head(self, segment: _Segment) -> int:
        if segment.tail and segment.row_span == 1:
            return self._vertices[segment.tail]
        return self._lanes_by_net[segment.link.net][segment.row_span - 2]

    def _align_with_entries(self, xs: list[float]) -> None:
        """Move the vertices of rows without incoming edges above the entry points of the containers that they feed.

        Coordinate assignment cannot do this, because it treats a container as a single point.
        """
        target_xs: dict[int, float] = {}
        for segment in self._routed_segments:
            if segment.head and segment.head.children:
                left = xs[self._vertices[segment.head]] - segment.head.axis_x
                target_xs[self._get_vertex_above_head(segment)] = left + segment.head.entry_xs[segment.link.net]
        if not target_xs:
            return
        edge_heads = {head for heads in self._successors for head in heads}
        for row in self._rows:
            if edge_heads.isdisjoint(row) and not target_xs.keys().isdisjoint(row):
                order = sorted(row, key=lambda vertex: target_xs.get(vertex, xs[vertex]))
                row_targets = [target_xs.get(vertex, xs[vertex]) for vertex in order]
                row_xs = remove_overlaps(row_targets, [self._widths[vertex] for vertex in order])
                for vertex, x in zip(order, row_xs, strict=True):
                    xs[vertex] = x

    def _compute_row_extents(self, xs: list[float]) -> list[_RowExtent]:
        """Return the top and bottom of each row. The gap below a row grows with the horizontal length of its edges."""
        children = self._container.children
        successors = self._successors
        extents = []
        y = 0.0
        for index, row in enumerate(self._rows):
            height = max([children[vertex].height for vertex in row if vertex < len(children)], default=0)
            extents.append((y, y + height))
            max_dx = max([abs(xs[vertex] - xs[head]) for vertex in row for head in successors[vertex]], default=0)
            if index == 0:
                gap = _ROW_GAP / 2 + _HEADER_HEIGHT
            elif index == len(self._rows) - 2:
                gap = _ROW_GAP * 0.6
            else:
                gap = _ROW_GAP
            y += height + gap + min(max_dx / 12, _MAX_EXTRA_ROW_GAP)
        return extents

    def _route_segments(self, xs: list[float], row_extents: list[_RowExtent]) -> None:
        """Set the points of all routed segments. Those that end at one leaf box are spaced along its top side."""
        segments_by_leaf: defaultdict[Box, list[_Segment]] = defaultdict(list)
        for segment in self._routed_segments:
            self._route_through_lanes(segment, xs, row_extents)
            head = segment.head
            if head and head.children:
                segment.points.append((head.x + head.entry_xs[segment.link.net], head.y))
            elif head:
                segments_by_leaf[head].append(segment)
        for leaf, segments in segments_by_leaf.items():
            spacing = min(_MAX_INPUT_SPACING, (leaf.width - 2 * _INPUT_MARGIN) / len(segments))
            segments.sort(key=lambda segment: segment.points[-1][0])
            for index, segment in enumerate(segments):
                segment.points.append((leaf.x + leaf.axis_x + (index - (len(segments) - 1) / 2) * spacing, leaf.y))

    def _route_through_lanes(self, segment: _Segment, xs: list[float], row_extents: list[_RowExtent]) -> None:
        """Append the points of `segment`, except that on its head, and record where it crosses the container."""
        start_row = segment.start_row
        net = segment.link.net
        points = segment.points
        if tail := segment.tail:
            x = tail.x + tail.exit_xs.get(net, tail.axis_x)
            points += (x, tail.y + tail.height), (x, row_extents[start_row][1])
        lane_rows = range(start_row + 1, start_row + segment.row_span)
        for row, lane in zip(lane_rows, self._lanes_by_net[net], strict=False):
            points += (xs[lane], row_extents[row][0]), (xs[lane], row_extents[row][1])
        if not segment.tail:
            self._container.entry_xs[net] = points[0][0]
        if not segment.head:
            self._container.exit_xs[net] = points[-1][0]
