"""The Passes page: how often each rule matched, was applied and was refused, and where."""

from collections.abc import Mapping

from dash import html

from engine.analysis.history.rule_switches import get_rule_switch
from engine.compiler.rule_registry import RULES
from engine.io.cann.fusion_result import RuleCounts
from workbench.jobs.experiments import build_experiment_query, parse_changes
from workbench.jobs.job import Job
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_download_link,
    render_grid,
    render_heading,
    render_metric_cards,
    render_notice,
    render_route_button,
)

_SOURCE_LABELS = {"extra": "not in GE", "user": "plugin", "ours": "before ATC"}


def render_page(context: PageContext) -> Content:
    job, query = context.job, context.query
    artifact, options = job.artifact, job.artifact.options
    counts_by_rule, steps = artifact.count_rule_matches(), artifact.stage_table.steps
    if not counts_by_rule:
        return render_notice(
            "No passes to show",
            "No rule matched, or the file does not say. GE counts its fusions in fusion_result.json.",
        )
    unmatched_names = [name for name in RULES if name not in counts_by_rule and artifact.executable]
    disabled_names = [name for name in unmatched_names if RULES[name].get_disabling_option(options)]
    fusions = [
        rule_counts
        for name, rule_counts in counts_by_rule.items()
        if rule_counts.section or (name in RULES and RULES[name].section)
    ]
    groups: dict[str, list[str]] = {}
    for name, rule_counts in counts_by_rule.items():
        groups.setdefault(rule_counts.section or steps[next(iter(rule_counts.stages))].title, []).append(name)
    groups |= {
        "Off": disabled_names,
        "Nothing matched": [name for name in unmatched_names if name not in disabled_names],
    }
    rows: list[Content] = [
        html.Div([html.Span("Rule"), *map(html.Small, ("Matched", "Applied", "Refused"))], className="pass head")
    ]
    for title, names in groups.items():
        if names:
            rows += [html.H3(title), *(_render_rule_row(name, counts_by_rule.get(name)) for name in names)]
    download_links = [
        render_download_link("fusion_result.json", "fusion_result.json", job.source),
        render_download_link("Save the compilation", "compilation.stagescope", job.source),
    ]
    default_rule = next(
        (name for name in counts_by_rule if name in RULES and RULES[name].section), next(iter(counts_by_rule))
    )
    text = "Every rule of the compiler: what it did to this model, what it declined, and why."
    counts = render_metric_cards(
        (
            "Rules that acted",
            f"{len(counts_by_rule):,}",
            f"{len(unmatched_names) - len(disabled_names)} more matched nothing",
        ),
        ("Fusions applied", f"{sum(rule_counts.applied for rule_counts in fusions):,}", "graph and UB fusion"),
        ("Fusions refused", f"{sum(rule_counts.refused for rule_counts in fusions):,}", "each has its reason"),
        ("Rules that are off", f"{len(disabled_names):,}", "by default, or by an option"),
    )
    return [
        *(
            _render_ge_summary(counts_by_rule, fusions)
            if artifact.fusion_statistics
            else [render_heading("Passes", text, *download_links), counts]
        ),
        html.Div(
            [
                html.Div(rows, className="passes card", **build_data_attributes(widget="rules", first=default_rule)),
                html.Div(
                    [
                        *(_render_rule_details(job, query, name) for name in (*counts_by_rule, *unmatched_names)),
                        render_grid(job, "reasons", "", "It matched nothing."),
                    ],
                    className="pass-detail card",
                ),
            ],
            className="beside",
        ),
    ]


def _render_ge_summary(counts_by_rule: Mapping[str, RuleCounts], fusions: list[RuleCounts]) -> list[Content]:
    inferred = [rule_counts for rule_counts in counts_by_rule.values() if not rule_counts.section]
    counts = render_metric_cards(
        ("Fusion rules", f"{len(fusions):,}", "in fusion_result.json"),
        ("Applied", f"{sum(rule_counts.applied for rule_counts in fusions):,}", "over all graphs"),
        (
            "Matched, but not applied",
            f"{sum(rule_counts.refused for rule_counts in fusions):,}",
            "GE records no reasons",
        ),
        ("Inferred changes", f"{sum(rule_counts.applied for rule_counts in inferred):,}", "between the dumps"),
    )
    return [render_heading("Passes", "What GE counted in fusion_result.json, and what its dumps show."), counts]


def _render_source_tag(name: str) -> Content:
    label = name in RULES and _SOURCE_LABELS.get(RULES[name].source)
    return html.Span(label, className="tag") if label else None


def _render_rule_row(name: str, rule_counts: RuleCounts | None) -> Content:
    counts = zip(
        (rule_counts.matched, rule_counts.applied, rule_counts.refused) if rule_counts else (),
        ("", "added", "removed"),
        strict=False,
    )
    cells = [html.Small(f"{count:,}", className=class_name if count else "none") for count, class_name in counts]
    button = render_route_button(
        [html.Span([name, _render_source_tag(name)]), *cells], "pass" if rule_counts else "pass idle", name, rule=name
    )
    return html.Div(button, **build_data_attributes(rule=name))


def _render_rule_details(job: Job, query: Mapping[str, str], name: str) -> Content:
    rule = RULES.get(name)
    if not job.artifact.executable:
        children = [html.H2(name), html.P(f"Our rule of this name: {rule.summary}" if rule else "")]
        return html.Header(html.Div(children), **build_data_attributes(about=name))
    action = None
    facts = []
    if rule:
        switch = get_rule_switch(rule, job.artifact.options)
        changes = [*parse_changes(query), *switch.toggle_changes.items()]
        action = render_route_button(
            f"What if it is {'off' if switch.is_enabled else 'on'}?", "button", **build_experiment_query(changes)
        )
        if rule.round:
            facts.append(f"priority {rule.priority}")
        if rule.is_essential:
            facts.append("essential")
        if not switch.is_enabled:
            facts.append(switch.disabled_reason)
    summary = rule.summary if rule else "A step that every compilation needs, so it has no switch."
    children = [html.H2([name, _render_source_tag(name)]), html.P(summary), html.Small(" · ".join(facts))]
    return html.Header([html.Div(children), action], **build_data_attributes(about=name))
