"""Formatting of the comparison between stagescope's compilation and GE's, for `inspect` and `diff`."""

from collections.abc import Mapping
from typing import Any

from engine.errors import format_list
from workbench.cli.output import format_table

_MAX_LISTED_NAMES = 5


def format_fidelity(topics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Format `topics`, the result of `compare_with_ge`."""
    rows = [(name, f"{topic['real']:,}", f"{topic['ours']:,}", f"{topic['same']:,}") for name, topic in topics.items()]
    lines = format_table([("", "GE", "stagescope", "identical"), *rows], right_aligned=(1, 2, 3))
    for name, topic in topics.items():
        for key, compiler in (("only_real", "GE"), ("only_ours", "stagescope")):
            if topic[key]:
                lines.append(f"{name}, only in {compiler}: {format_list(topic[key], _MAX_LISTED_NAMES)}")
    return lines
