"""The tree of layers that a graph folds into, and the choice of those that are initially open."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.io.onnx.scopes import Scope
from engine.ir.graph import CONST, Graph

_MIN_LAYER_OPS = 4  # fewer ops are easier to read without a box around them
_MAX_SMALL_LAYER_OPS = 6
_MAX_FULLY_OPEN_OPS = 80  # in a graph up to this size, all layers are initially open
_MIN_INITIAL_BOXES = 6
_MAX_INITIAL_BOXES = 48
_LARGE_LAYER_FRACTION = 0.12  # of the graph's ops
_DOMINANT_LAYER_FRACTION = 0.7
_MIN_SERIES_LENGTH = 5  # siblings whose labels differ only in numbers; none of them is more informative than the rest


@dataclass(eq=False)
class Layer:
    scope: Scope
    label: str
    direct_op_count: int = 0  # ops that are in no child layer
    op_counts: Counter[str] = field(default_factory=Counter)  # by op type, including child layers
    children: list[Layer] = field(default_factory=list)
    repeat_count: int = 1  # siblings with equal `op_counts`, including this layer
    is_in_series: bool = False
    starts_open: bool = False
    key: str = ""

    @property
    def op_count(self) -> int:
        return self.op_counts.total()

    @property
    def open_box_count(self) -> int:
        """The number of boxes directly inside this layer when it is open."""
        return self.direct_op_count + len(self.children)


class LayerTree:
    """The layers of a graph, derived from the scopes of its nodes."""

    def __init__(self, graph: Graph) -> None:
        root = _build_scope_tree(graph)
        _simplify_tree(root)
        _open_initial_layers(root)
        self._by_scope = {layer.scope: layer for layer in _iter_descendants(root)}
        self.by_key = {layer.key: layer for layer in self._by_scope.values()}
        self._enclosing_layers: dict[Scope, tuple[Layer, ...]] = {}

    def get_enclosing_layers(self, scope: Scope) -> tuple[Layer, ...]:
        """Return the layers that contain a node with `scope`, outermost first."""
        if scope not in self._enclosing_layers:
            prefixes = (scope[: depth + 1] for depth in range(len(scope)))
            layers = tuple(self._by_scope[prefix] for prefix in prefixes if prefix in self._by_scope)
            self._enclosing_layers[scope] = layers
        return self._enclosing_layers[scope]


def _build_scope_tree(graph: Graph) -> Layer:
    root = Layer((), "")
    layers = {root.scope: root}
    for (scope, op), count in Counter((node.scope, node.op) for node in graph if node.op != CONST).items():
        for depth in range(len(scope) + 1):
            prefix = scope[:depth]
            if prefix not in layers:
                layers[prefix] = Layer(prefix, prefix[-1])
                layers[prefix[:-1]].children.append(layers[prefix])
            layers[prefix].op_counts[op] += count
        layers[scope].direct_op_count += count
    return root


def _iter_descendants(layer: Layer) -> Iterator[Layer]:
    for child in layer.children:
        yield child
        yield from _iter_descendants(child)


def _simplify_tree(layer: Layer) -> None:
    """Inline the small descendants of `layer`, and merge each that only wraps one child with that child."""
    layer.direct_op_count += sum(child.op_count for child in layer.children if child.op_count < _MIN_LAYER_OPS)
    layer.children = [child for child in layer.children if child.op_count >= _MIN_LAYER_OPS]
    for index, child in enumerate(layer.children):
        _simplify_tree(child)
        if not child.direct_op_count and len(child.children) == 1:
            grandchild = layer.children[index] = child.children[0]
            grandchild.label = f"{child.label}/{grandchild.label}"
    _annotate_siblings(layer.children)


def _annotate_siblings(siblings: list[Layer]) -> None:
    """Set the key, the series flag and the repeat count of each of `siblings`."""
    series_names = [re.sub(r"\d+", "", layer.label) for layer in siblings]
    series_lengths = Counter(series_names)
    groups: defaultdict[frozenset[tuple[str, int]], list[Layer]] = defaultdict(list)
    for layer, series_name in zip(siblings, series_names, strict=True):
        layer.key = "g" + hashlib.blake2s(repr(layer.scope).encode(), digest_size=5).hexdigest()
        layer.is_in_series = series_lengths[series_name] >= _MIN_SERIES_LENGTH
        groups[frozenset(layer.op_counts.items())].append(layer)
    for group in groups.values():
        for layer in group:
            layer.repeat_count = len(group)


def _open_initial_layers(root: Layer) -> None:
    """Set `starts_open`, largest layer first, aiming for at most `_MAX_INITIAL_BOXES` visible boxes."""
    total_op_count = root.op_count
    if total_op_count <= _MAX_FULLY_OPEN_OPS:
        for layer in _iter_descendants(root):
            layer.starts_open = True
        return
    box_count = root.open_box_count
    candidates = list(root.children)
    skipped_layers = []
    while candidates and box_count < _MAX_INITIAL_BOXES:
        layer = max(candidates, key=lambda candidate: candidate.op_count)
        candidates.remove(layer)
        fraction = layer.op_count / total_op_count
        new_box_count = box_count + layer.open_box_count - 1
        is_unique = layer.repeat_count == 1 and not layer.is_in_series
        is_informative = fraction >= _LARGE_LAYER_FRACTION and is_unique and new_box_count <= _MAX_INITIAL_BOXES
        if box_count < _MIN_INITIAL_BOXES or fraction > _DOMINANT_LAYER_FRACTION or is_informative:
            layer.starts_open = True
            box_count = new_box_count
            candidates += layer.children
        else:
            skipped_layers.append(layer)
    # Also open small unique layers, and one representative of the largest group of repeated layers.
    repeated_layers = (layer for layer in skipped_layers if layer.repeat_count > 1)
    representative = max(repeated_layers, key=lambda layer: layer.repeat_count * layer.op_count, default=None)
    for layer in skipped_layers:
        is_small_and_unique = layer.op_count <= _MAX_SMALL_LAYER_OPS and layer.repeat_count == 1
        if (layer is representative or is_small_and_unique) and box_count + layer.open_box_count <= _MAX_INITIAL_BOXES:
            layer.starts_open = True
            box_count += layer.open_box_count - 1
