"""The What if page: the open compilation beside one with other options."""

from urllib.parse import urlencode

from dash import html

from engine.analysis.performance.experiment import (
    SCRIPT,
    Metric,
    compute_metrics,
    count_kernel_types,
    export_atc_files,
    format_change,
)
from engine.analysis.performance.figure_shapes import describe_figure_shapes, get_figure_shapes
from engine.analysis.verdict import Run
from engine.compiler.compilation import Compilation
from engine.compiler.pipeline import FINAL_STAGE_INDEX, PIPELINE, STAGE_NAMES
from engine.compiler.rule_registry import RULES
from engine.errors import StagescopeError, format_count
from engine.io.cann.fusion_result import count_rule_events
from engine.options.compile_options import PIN_FORMATS
from engine.options.flags import FLAGS, merge_flag_changes
from workbench.jobs.experiments import Change, build_experiment_query, build_variant_source, parse_changes
from workbench.jobs.job import Job
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_download_link,
    render_heading,
    render_notice,
    render_route_button,
    render_select_field,
    render_text_field,
)

_SELECT_OPTIONS = {
    "soc_version": "Chip",
    "precision_mode": "Precision",
    "extra_rules": "Rules that GE lacks",
    "build_mode": "Build mode",
}
_PINS = ("float32", "float16", "bfloat16", *PIN_FORMATS)
_MAX_KERNELS = 14


def render_page(context: PageContext) -> Content:
    workspace, job, query = context.workspace, context.job, context.query
    changes = parse_changes(query)
    text = "Change a rule, a node or an option. Only the stages that it affects are compiled again."
    if changes:
        try:
            result = _render_result(job, workspace.get_job(build_variant_source(job, changes)))
        except StagescopeError as error:
            result = _render_failure(str(error))
    else:
        hint = "Pick a change above. A rule on the Passes page, or a selected node, also leads here."
        result = html.Div(render_notice("Nothing is changed yet", hint, *_render_suggestions(job)), className="card")
    return [render_heading("What if", text), _render_controls(job, changes), html.Div(result, className="results")]


def _render_suggestions(job: Job) -> list[Content]:
    options = job.compilation.options
    other_chip = "Ascend310P3" if options.soc_version == "Ascend910B4" else "Ascend910B4"
    suggestions = {
        other_chip: ("soc_version", other_chip),
        "Mixed precision": ("precision_mode", "allow_mix_precision"),
        "Tuning": ("build_mode", "tuning"),
    }
    return [
        render_route_button(label, "button", **build_experiment_query([change]))
        for label, change in suggestions.items()
        if options.get_flag_text(change[0]) != change[1]
    ]


def _render_controls(job: Job, changes: list[Change]) -> Content:
    options, changed_flags = job.compilation.options, merge_flag_changes(changes)
    fields = []
    for name, label in _SELECT_OPTIONS.items():
        selected = changed_flags.get(name) or options.get_flag_text(name)
        fields.append(
            render_select_field(
                name, label, list(dict.fromkeys([*FLAGS[name].choices, selected])), selected, FLAGS[name].help
            )
        )
    applied = [
        name for name, counts in count_rule_events(job.compilation.history).items() if name in RULES and counts.applied
    ]
    extra_fields = [
        render_select_field("rule_off", "Switch a rule off", ["…", *applied], "…"),
        html.Div(
            [
                render_text_field("pinned", "Pin a node", "", "its name"),
                render_select_field("pin", "To", _PINS, _PINS[0]),
                render_command_button("Pin", "pin"),
            ],
            className="joined",
            **build_data_attributes(submit="pin"),
        ),
        html.Div(
            [
                render_text_field("flag", "Any other option", "", "oo_level=O1"),
                render_command_button("Try", "try-flag"),
            ],
            className="joined",
            **build_data_attributes(submit="try-flag"),
        ),
    ]
    chips = [
        render_route_button(
            [f"{name}={value}", html.Span("×")],
            "chip",
            "Take this change back",
            **build_experiment_query(change for change in changes if change != (name, value)),
        )
        for name, value in changes
    ]
    rows = [
        html.Div(fields, className="row"),
        html.Div(extra_fields, className="row more"),
        html.Div(chips, className="chips") if chips else None,
    ]
    return html.Div(rows, className="experiment card", **build_data_attributes(widget="experiment"))


def _render_failure(message: str) -> Content:
    return html.Div(render_notice("This cannot be compiled", message, is_error=True), className="card")


def _render_progress(variant: Job, label: str) -> Content:
    children = [html.Div(className="spinner"), html.Span(label), render_command_button("Cancel", "cancel-variant")]
    return html.Div(
        children, className="waiting", **build_data_attributes(widget="variant", query=urlencode(variant.source))
    )


def _render_result(job: Job, variant: Job) -> Content:
    if variant.is_cancelled:
        restart_button = html.Button(
            "Start again",
            className="button",
            **build_data_attributes(command="restart-variant", query=urlencode(variant.source)),
        )
        return html.Div(render_notice("The changed model was cancelled", "", restart_button), className="card")
    if variant.error:
        return _render_failure(variant.error)
    if not variant.is_compiled:
        return html.Div(_render_progress(variant, "Compiling the changed model"), className="card")
    is_running = bool(job.progress or variant.progress)
    before, after = job.compilation, variant.compilation
    runs = _get_comparable_runs(job, variant)
    pairs = list(zip(compute_metrics(before, runs[0]), compute_metrics(after, runs[1]), strict=True))
    reused_stage_count = min(after.result.reused_stage_count, FINAL_STAGE_INDEX)
    reused_stages = format_count(reused_stage_count, "stage")
    title = f"Compiled again from {PIPELINE[reused_stage_count].title}, after {reused_stages} that stayed"
    variant_query = urlencode(variant.source)
    graph = urlencode({"vs": urlencode(job.source), "stage": STAGE_NAMES[FINAL_STAGE_INDEX]})
    actions = [
        html.Button(
            "Measure the error",
            className="button primary",
            **build_data_attributes(command="run-both", query=variant_query),
        )
        if not is_running and not all(runs)
        else None,
        html.A(
            "Compare the graphs",
            href=f"stages?{variant_query}&{graph}",
            className="button",
            **build_data_attributes(route=""),
        ),
        html.A("Open it", href=f"passes?{variant_query}", className="button", **build_data_attributes(route="")),
    ]
    notes = [note for note in after.assumptions if note not in before.assumptions]
    outcome = [
        html.Header(
            [html.H2(title if reused_stage_count else "Compiled afresh"), html.Div(actions, className="actions")]
        ),
        *(html.P(note, className="note") for note in (*_describe_shapes(before, after, runs), *notes)),
        *(html.P(error, className="problem", role="alert") for error in (job.run_error, variant.run_error) if error),
        _render_progress(variant, "Running both on the emulator") if is_running else None,
        _render_comparison_table("", [_render_metric_row(*pair) for pair in pairs]),
    ]
    return [
        html.Div(outcome, className="outcome card"),
        html.Div([_render_kernel_changes(job, variant), _render_atc_export(variant)], className="halves"),
    ]


def _get_comparable_runs(job: Job, variant: Job) -> tuple[Run | None, Run | None]:
    """Return both last runs, or neither if a run's choice of input shapes would be reported as the change's effect."""
    runs = job.run, variant.run
    compilations = job.compilation, variant.compilation
    planned = [get_figure_shapes(compilation) for compilation in compilations]
    actual = [
        get_figure_shapes(compilation, run.feeds if run else None)
        for compilation, run in zip(compilations, runs, strict=True)
    ]
    have_figures = job.trace and variant.trace
    return (None, None) if have_figures and planned[0] == planned[1] and actual[0] != actual[1] else runs


def _describe_shapes(before: Compilation, after: Compilation, runs: tuple[Run | None, Run | None]) -> list[str]:
    texts = [
        describe_figure_shapes(compilation, run.feeds if run else None)
        for compilation, run in zip((before, after), runs, strict=True)
    ]
    if texts[0] == texts[1]:
        return [texts[0]] if texts[0] else []
    return [f"{title}: {text}" for title, text in zip(("As it is", "Changed"), texts, strict=True) if text]


def _render_metric_row(before: Metric, after: Metric) -> Content:
    change = format_change(before, after)
    maximum = max(before.value or 0, after.value or 0) or 1
    if change in ("", "same"):
        class_name = ""
    elif (after.value or 0) < (before.value or 0):
        class_name = "added"
    else:
        class_name = "removed"
    bars = [
        html.I(style={"width": f"{(metric.value or 0) / maximum:.1%}"}, className=kind)
        for metric, kind in ((before, ""), (after, class_name))
    ]
    cells = [html.Td(before.label), html.Td(before.text), html.Td(after.text), html.Td(change, className=class_name)]
    return html.Tr([*cells, html.Td(bars, className="bars")])


def _render_comparison_table(first: str, rows: list[Content]) -> Content:
    head = html.Thead(html.Tr([html.Th(text) for text in (first, "As it is", "Changed", "Difference")]))
    return html.Table([head, html.Tbody(rows)], className="plain versus")


def _render_kernel_changes(job: Job, variant: Job) -> Content:
    counts_before, counts_after = count_kernel_types(job.compilation), count_kernel_types(variant.compilation)
    names = sorted(
        (name for name in counts_before | counts_after if counts_before[name] != counts_after[name]),
        key=lambda name: -abs(counts_after[name] - counts_before[name]),
    )
    rows = [
        html.Tr(
            [
                html.Td(cell)
                for cell in (
                    name,
                    counts_before[name],
                    counts_after[name],
                    f"{counts_after[name] - counts_before[name]:+,}",
                )
            ]
        )
        for name in names[:_MAX_KERNELS]
    ]
    note = ""
    if len(names) > _MAX_KERNELS:
        note = f"and {len(names) - _MAX_KERNELS:,} more"
    elif not names:
        note = "The kernels are of the same kinds."
    parts = [
        html.Header(html.H2("Kernels that differ")),
        _render_comparison_table("Kernel", rows) if rows else None,
        html.P(note, className="note") if note else None,
    ]
    return html.Div(parts, className="outcome card")


def _render_atc_export(variant: Job) -> Content:
    files = export_atc_files(variant.compilation)
    texts = [html.Pre(text if name == SCRIPT else f"# {name}\n{text[:2000]}") for name, text in files.items()]
    head = html.Header(
        [html.H2("The same with ATC"), render_download_link("Download", "experiment.zip", variant.source)]
    )
    return html.Div([head, *texts], className="outcome card")
