"""Matching of stream label patterns to kernels."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from engine.ir.graph import GEAR_SUFFIX, Node, NodeId
from engine.options.compile_options import Options


@cache
def compile_name_pattern(text: str) -> re.Pattern[str]:
    """Compile a node name pattern in which only * is special. It also matches the per-gear copies of a node."""
    return re.compile(".*".join(map(re.escape, text.split("*"))) + rf"({GEAR_SUFFIX}\d+)?", re.DOTALL)


def match_labels(kernels: Iterable[Node], labels_by_pattern: Mapping[str, str]) -> dict[NodeId, str]:
    """Map each kernel to the label of the last pattern that matches its name or the name of one of its members."""
    labels: dict[NodeId, str] = {}
    if not labels_by_pattern:
        return labels
    for kernel in kernels:
        for pattern, label in labels_by_pattern.items():
            if any(compile_name_pattern(pattern).fullmatch(node.name) for node in (kernel, *kernel.members)):
                labels[kernel.id] = label
    return labels


def resolve_stream_labels(kernels: list[Node], options: Options) -> tuple[dict[NodeId, str], dict[NodeId, str]]:
    """Return `(effective_labels, user_labels)`. User labels override GE's, unless enable_inner_parallel joins them."""
    user_labels = match_labels(kernels, options.labels["user_stream_label"])
    inner_labels = match_labels(kernels, options.labels["stream_label"])
    labels = inner_labels | user_labels
    for kernel, user_label in user_labels.items():
        if kernel in inner_labels and options.enable_inner_parallel:
            labels[kernel] = f"{user_label}_{inner_labels[kernel]}"
    return labels, user_labels
