"""`multi_stream_parallel_mode`: overlapping vector kernels with cube kernels, or balancing paths over streams."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from engine.ir.graph import NodeId

Dependencies = Mapping[NodeId, list[NodeId]]
_WINDOW_LEVELS = 6  # the load of a stream is measured over this many levels from the start of a path
_MAX_CANDIDATES = 6


def iter_cube_independent_kernels(dependencies: Dependencies, cube_ids: Collection[NodeId]) -> Iterator[NodeId]:
    """Yield the kernels that are not on a path from the preceding cube kernel to the next one."""
    cubes: list[NodeId] = []
    segments: list[list[NodeId]] = [[]]  # the other kernels, split at each cube kernel
    for kernel in dependencies:
        if kernel in cube_ids:
            cubes.append(kernel)
            segments.append([])
        else:
            segments[-1].append(kernel)
    yield from segments[0]
    for index, segment in enumerate(segments[1:]):
        descendants = {cubes[index]}
        for kernel in segment:
            if not descendants.isdisjoint(dependencies[kernel]):
                descendants.add(kernel)
        ancestors = set(dependencies[cubes[index + 1]] if index + 1 < len(cubes) else segment)
        for kernel in reversed(segment):
            if kernel in ancestors:
                ancestors.update(dependencies[kernel])
        yield from (kernel for kernel in segment if kernel not in descendants or kernel not in ancestors)


def bypass_kernels(dependencies: Dependencies, excluded: Collection[NodeId]) -> dict[NodeId, list[NodeId]]:
    """Return `dependencies` without the `excluded` kernels, with transitive edges in their place."""
    resolved: dict[NodeId, list[NodeId]] = {}
    for kernel, producers in dependencies.items():
        sources = []
        for producer in producers:
            if producer in excluded:
                sources += resolved[producer]
            else:
                sources.append(producer)
        resolved[kernel] = list(dict.fromkeys(sources))
    return {kernel: producers for kernel, producers in resolved.items() if kernel not in excluded}


def _find_minimum_path_cover(dependencies: Dependencies) -> list[list[NodeId]]:
    """Cover the kernels with the fewest disjoint paths, by bipartite matching. `~kernel` is its consumer vertex."""
    import networkx as nx

    edges = ((producer, ~kernel) for kernel, producers in dependencies.items() for producer in producers)
    graph: nx.Graph[int] = nx.Graph(edges)
    matching = nx.bipartite.hopcroft_karp_matching(graph, [kernel for kernel in dependencies if kernel in graph])
    paths = [[kernel] for kernel in dependencies if ~kernel not in matching]
    for path in paths:
        while path[-1] in matching:
            path.append(~matching[path[-1]])
    return paths


class PathBalancer:
    """Assigns each whole path to the candidate stream with the lowest score."""

    def __init__(self, dependencies: Dependencies, max_streams: int, *, has_main_stream: bool) -> None:
        self._dependencies = dependencies
        self._max_streams = max_streams
        self._has_main_stream = has_main_stream
        self._levels: dict[NodeId, int] = {}  # the length of the longest path to each kernel
        self._neighbors: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
        for kernel, producers in dependencies.items():
            self._levels[kernel] = max((self._levels[producer] + 1 for producer in producers), default=0)
            for producer in producers:
                self._neighbors[producer].append(kernel)
                self._neighbors[kernel].append(producer)
        self._level_widths = Counter(self._levels.values())
        self._level_loads: list[Counter[int]] = [Counter()]  # for each stream, its kernel count by level
        self._total_loads = [0]
        self._streams: dict[NodeId, int] = {}

    def assign_paths(self) -> Iterator[tuple[list[NodeId], int, str]]:
        """Yield `(path, stream, reason)` for each path. Streams are numbered from 0."""
        paths = _find_minimum_path_cover(self._dependencies)
        for path in sorted(paths, key=lambda path: (self._levels[path[0]], -len(path))):
            if self._has_main_stream and self._level_widths[self._levels[path[0]]] == 1:
                stream = 0
                reason = "no other kernel can run in parallel with its first kernel"
            else:
                scores = self._score_candidates(path)
                stream = min(scores, key=scores.__getitem__)
                reason = f"it scores {scores.pop(stream):.3g} there"
                if scores:
                    reason += f", and {min(scores.values()):.3g} at best elsewhere"
            if stream == len(self._level_loads):
                self._level_loads.append(Counter())
                self._total_loads.append(0)
            self._level_loads[stream].update(self._levels[kernel] for kernel in path)
            self._total_loads[stream] += len(path)
            self._streams.update(dict.fromkeys(path, stream))
            yield path, stream, reason

    def _score_candidates(self, path: Sequence[NodeId]) -> dict[int, float]:
        stream_count = len(self._level_loads)  # also the id of a new stream
        first_level = self._levels[path[0]]
        window = range(first_level, first_level + _WINDOW_LEVELS)
        path_levels = [self._levels[kernel] for kernel in path[:_WINDOW_LEVELS] if self._levels[kernel] in window]
        neighbors = (neighbor for kernel in path for neighbor in self._neighbors[kernel])
        edge_counts = Counter(self._streams[neighbor] for neighbor in neighbors if neighbor in self._streams)
        # The last entry of each list is for a new stream.
        window_loads = [*(sum(loads[level] for level in window) for loads in self._level_loads), 0]
        conflicts = [*(sum(loads[level] for level in path_levels) for loads in self._level_loads), 0]
        total_loads = [*self._total_loads, 0]
        if self._has_main_stream:
            candidates = [0]
            ranked_streams = sorted(range(stream_count), key=conflicts.__getitem__)
        else:
            candidates = []
            ranked_streams = sorted(range(stream_count), key=lambda stream: (window_loads[stream], total_loads[stream]))
        candidates += (stream for stream, _ in edge_counts.most_common())
        candidates += ranked_streams[:3]
        if stream_count < self._max_streams:
            candidates.append(stream_count)
        serial_count = sum(self._level_widths[self._levels[kernel]] == 1 for kernel in path)

        def compute_score(stream: int) -> float:
            cross_stream_edges = edge_counts.total() - edge_counts[stream]
            base_score = 3 * cross_stream_edges + (2 if stream == stream_count else 0)
            if self._has_main_stream:
                return base_score + 4 * conflicts[stream] - (4 * serial_count if stream == 0 else 0)
            new_loads = window_loads[: max(stream_count, stream + 1)]
            new_loads[stream] += len(path_levels)
            variance = statistics.fmean(load * load for load in new_loads) - statistics.fmean(new_loads) ** 2
            return base_score + 4 * (max(new_loads) + variance) + total_loads[stream] + len(path)

        return {stream: compute_score(stream) for stream in list(dict.fromkeys(candidates))[:_MAX_CANDIDATES]}
