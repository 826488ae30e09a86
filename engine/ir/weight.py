"""Constant values that are read or computed lazily, on first use."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from engine.ir.tensor import Array, DType, Shape

SMALL_ELEMENTS = 1024


@dataclass(slots=True, init=False, repr=False, eq=False, match_args=False)
class Weight:
    """A value in origin layout: `compute` applied to the values of `sources`.

    Only small values are cached, so a model's folded weights are never held in memory twice.
    """

    dtype: DType
    shape: Shape
    sources: tuple[Weight, ...]
    missing_file: str  # the name of a missing file that the value depends on, or ""
    is_clamped: bool  # the value is its only source, clamped to the range of `dtype`
    supports_row_access: (
        bool  # rows load without the rest: the value is memory-mapped, or converts a memory-mapped weight
    )
    map_raw_bytes: Callable[[], Array] | None  # memory-maps the bytes, if they are stored in a file
    _compute: Callable[..., Array]
    _value: Array | None
    _derived: dict[Hashable, Weight]

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        compute: Callable[..., Array],
        *sources: Weight,
        is_clamped: bool = False,
        missing_file: str = "",
        supports_row_access: bool = False,
        map_raw_bytes: Callable[[], Array] | None = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.sources = sources
        self.missing_file = missing_file or next((source.missing_file for source in sources if source.missing_file), "")
        self.is_clamped = is_clamped
        self.supports_row_access = supports_row_access and all(source.supports_row_access for source in sources)
        self.map_raw_bytes = map_raw_bytes
        self._compute = compute
        self._value = None
        self._derived = {}

    @staticmethod
    def from_array(value: Array) -> Weight:
        return Weight(value.dtype, value.shape, lambda: value)

    def deduplicate(self, operation_key: Hashable) -> Weight:
        """Return an earlier weight with equal sources and the same `operation_key` for `compute`, or else `self`.

        Gears are compiled separately, and this lets them share one copy of each weight.
        """
        largest_source = max(self.sources, key=lambda source: math.prod(source.shape))

        def get_source_key(source: Weight) -> Hashable:
            if source is not largest_source and source.is_cheap and source.dtype.kind == "i":
                return source.get_equality_key()
            return id(source)

        key = (operation_key, self.dtype, self.shape, *map(get_source_key, self.sources))
        return largest_source._derived.setdefault(key, self)

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= SMALL_ELEMENTS

    @property
    def is_cheap(self) -> bool:
        """Whether loading it reads only small values."""
        return all(weight.is_small for weight in self._sort_dependencies())

    def get_equality_key(self) -> Hashable:
        """Return a key that is equal for weights known to be equal. Large weights are not loaded to compare them."""
        return (self.dtype, self.shape, self.load().tobytes()) if self.is_small and not self.missing_file else self

    def load_rows(self, indices: Array) -> Array:
        return self._compute(self.sources[0].load_rows(indices)) if self.sources else self.load()[indices]

    def load(self) -> Array:
        if self._value is not None:
            return self._value
        order = self._sort_dependencies()
        use_counts = Counter(source for weight in order if weight._value is None for source in weight.sources)
        values: dict[Weight, Array] = {}
        for weight in order:
            if weight._value is not None:
                values[weight] = weight._value
                continue
            values[weight] = np.asarray(weight._compute(*(values[source] for source in weight.sources)))
            for source in weight.sources:
                use_counts[source] -= 1
                if not use_counts[source]:
                    del values[source]
            if weight.is_small:
                weight._value = values[weight] = values[weight].copy()
        return values[self]

    def _sort_dependencies(self) -> list[Weight]:
        """Return the dependencies in topological order, iteratively: folded chains exceed the recursion limit."""
        visited: dict[Weight, None] = {}
        stack = [self]
        while stack:
            weight = stack[-1]
            sources = weight.sources if weight._value is None else ()
            unvisited = [source for source in sources if source not in visited]
            if unvisited:
                stack += unvisited
            else:
                visited[stack.pop()] = None
        return list(visited)
