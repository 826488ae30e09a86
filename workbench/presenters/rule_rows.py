"""Build the rows that explain where a rule was applied or refused, and why."""

from collections.abc import Iterator

from engine.analysis.history.rule_preview import preview_rule
from engine.artifact import FusionStatistics
from engine.compiler.rewrite.rules import Rule
from engine.errors import StagescopeError, format_count
from engine.ir.events import Event
from engine.ir.graph import Node
from engine.ir.history import History, Stage
from workbench.jobs.job import Job
from workbench.presenters.rows import Row


def iter_rule_event_rows(history: History, rule_name: str) -> Iterator[Row]:
    """Yield a row for each event of `rule_name`. `change` is the index of the event in its stage."""
    for stage_index, stage in enumerate(history):
        previous_stage = history[max(stage_index - 1, 0)]
        for event_index, event in enumerate(stage.events):
            if event.rule != rule_name:
                continue
            node = _find_event_node(event, stage, previous_stage)
            yield {
                "stage": stage.name,
                "change": event_index,
                "node": str(node.id) if node else "",
                "outcome": "refused" if event.kind == "refusal" else "applied",
                "name": node.name if node else "",
                "reason": event.reason,
            }


def _find_event_node(event: Event, stage: Stage, previous_stage: Stage) -> Node | None:
    """Return the first node of `event` that exists after or before its stage."""
    for node_id in (*event.nodes, *(replacement_id for _, replacement_id in event.merged)):
        if node := stage.all_nodes.get(node_id) or previous_stage.all_nodes.get(node_id):
            return node
    return None


def iter_fusion_count_rows(statistics: FusionStatistics, rule_name: str) -> Iterator[Row]:
    """Yield a row for each graph in which GE's fusion_result.json counts `rule_name`."""
    for count in statistics.counts:
        if count.rule == rule_name:
            reason = (
                f"In graph {count.graph}, GE applied it to {count.applied:,} of {count.matched:,} matches. "
                "It records no reasons."
            )
            yield {"outcome": "applied" if count.applied == count.matched else "refused", "reason": reason, "node": ""}


def build_rule_preview_rows(job: Job, rule: Rule) -> list[Row]:
    """Return a summary row for `rule`, which is off, and a row for each match that it would have."""
    try:
        events = preview_rule(job.compilation, rule)
    except StagescopeError as error:
        return [{"outcome": "off", "reason": f"This rule is off. With it on, the compilation fails: {error}"}]
    summary = "This rule is off. If it were on, it would have no matches."
    if events:
        refused_count = sum(event.kind == "refusal" for event in events)
        summary = (
            f"This rule is off. If it were on, it would match {format_count(len(events), 'time')}: "
            f"{len(events) - refused_count:,} applied and {refused_count:,} refused."
        )
    rows = [
        {"outcome": "would refuse" if event.kind == "refusal" else "would apply", "reason": event.reason}
        for event in sorted(events, key=lambda event: event.kind != "refusal")
    ]
    return [{"outcome": "off", "reason": summary}, *rows]
