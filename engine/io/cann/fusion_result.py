"""Counting the matches and applications of each rule, and reading and writing them as GE's `fusion_result.json`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.compiler.rewrite.rules import GRAPH_FUSION_SECTION, UB_FUSION_SECTION
from engine.compiler.rule_registry import RULES
from engine.errors import InputError
from engine.io.text import decode_text
from engine.ir.history import History

SECTIONS = {"graph_fusion": "Graph fusion", "ub_fusion": "UB fusion"}
_SECTION_KEYS = {GRAPH_FUSION_SECTION: "graph_fusion", UB_FUSION_SECTION: "ub_fusion"}
_GRAPH_ID_KEY = "session_and_graph_id"
_NON_WHITESPACE = re.compile(r"\S")


@dataclass
class RuleCounts:
    applied: int = 0
    refused: int = 0
    bank_hits: int = 0
    stages: dict[int, None] = field(default_factory=dict)  # an ordered set of stage indices
    section: str = ""  # the section label, if the counts come from a fusion_result.json

    @property
    def matched(self) -> int:
        return self.applied + self.refused


class FusionCount(NamedTuple):
    graph: str
    section: str  # "graph_fusion" or "ub_fusion"
    rule: str
    matched: int
    applied: int


def read_fusion_result(data: bytes | memoryview, name: str) -> list[FusionCount]:
    """Parse the file `name`. It has an object per graph: alone, concatenated, in a list, or keyed by graph id."""
    text = decode_text(data, name)
    try:
        return [count for document in _parse_documents(text) if document for count in _iter_counts(document)]
    except (ValueError, RecursionError, OverflowError) as error:
        raise InputError(f"{name} is truncated, or is not a fusion_result.json: {error}.") from error
    except (AttributeError, TypeError) as error:
        raise InputError(f"{name} is not a fusion_result.json: its rules need match_times and effect_times.") from error


def _parse_documents(text: str) -> list[Any]:
    """Parse concatenated JSON values, and flatten those that are lists."""
    documents = []
    position = 0
    while match := _NON_WHITESPACE.search(text, position):
        document, position = json.JSONDecoder().raw_decode(text, match.start())
        documents += document if isinstance(document, list) else [document]
    if not position:
        raise ValueError("it is empty")
    return documents


def _iter_counts(document: dict[str, Any]) -> Iterator[FusionCount]:
    prefix = f"{_GRAPH_ID_KEY}_"
    graphs = {key.removeprefix(prefix): value for key, value in document.items() if key.startswith(prefix)}
    if not graphs:
        graph_id = document.get(_GRAPH_ID_KEY) or f"{document.get('sessionId', 0)}_{document.get('graphId', 0)}"
        graphs = {str(graph_id): document}
    for graph, sections in graphs.items():
        for section in SECTIONS:
            rules = (sections or {}).get(section) or {}
            for rule, counts in rules.items():
                match_count = int(counts.get("match_times", 0))
                yield FusionCount(graph, section, rule, match_count, int(counts.get("effect_times", 0)))


def sum_fusion_counts(counts: Iterable[FusionCount]) -> dict[str, RuleCounts]:
    """Sum `counts` over all graphs, by rule name."""
    counts_by_rule: dict[str, RuleCounts] = {}
    for count in sorted(counts, key=lambda count: (count.section, -count.applied, -count.matched, count.rule)):
        tally = counts_by_rule.setdefault(count.rule, RuleCounts(section=SECTIONS[count.section]))
        tally.applied += count.applied
        tally.refused += count.matched - count.applied
    return counts_by_rule


def count_rule_events(history: History) -> dict[str, RuleCounts]:
    """Count the events of `history` by rule name, in the order of each rule's first event."""
    counts_by_rule: dict[str, RuleCounts] = {}
    for index, stage in enumerate(history):
        for event in stage.events:
            tally = counts_by_rule.get(event.rule) or counts_by_rule.setdefault(event.rule, RuleCounts())
            tally.stages[index] = None
            if event.kind == "refusal":
                tally.refused += 1
                if "the tuning bank" in event.reason:
                    tally.bank_hits += 1
            else:
                tally.applied += 1
    return counts_by_rule


def format_fusion_result(history: History) -> str:
    """Return the text of GE's `fusion_result.json` for `history`."""
    sections: dict[str, dict[str, Any]] = {}
    for name, tally in count_rule_events(history).items():
        if name not in RULES or RULES[name].section not in _SECTION_KEYS:
            continue
        section = _SECTION_KEYS[RULES[name].section]
        counts = {"effect_times": str(tally.applied), "match_times": str(tally.matched)}
        if section == "ub_fusion":
            counts["repository_hit_times"] = str(tally.bank_hits)
        sections.setdefault(section, {})[name] = counts
    return json.dumps({"session_and_graph_id_0_0": sections}, sort_keys=True, indent=4) + "\n"
