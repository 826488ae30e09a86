"""The Home page: a model by upload or path, its options, and the bundled examples."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlencode

from dash import dcc, html

from engine.errors import OptionError
from engine.examples import EXAMPLES
from engine.options.flags import FLAGS, is_chip_file
from workbench.jobs.job_store import JobStore, parse_job_source
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_select_field,
    render_text_field,
)

_MAIN_OPTIONS = {"soc_version": "Chip", "precision_mode": "Precision"}
_ADVANCED_OPTIONS = [
    name for name in FLAGS if name not in (*_MAIN_OPTIONS, "input_shape", "input_shape_range", "precision_mode_v2")
]
_EXAMPLE_ATC_COMMAND = "atc --model=net.onnx --framework=5 --output=net --soc_version=Ascend910B4"
_MAX_RECENT_JOBS = 8


def render_page(context: PageContext) -> Content:
    workspace, query = context.workspace, context.query
    # The form has a field for only one spelling of each option. Invalid options are shown as they are, to be corrected.
    with suppress(OptionError):
        query = parse_job_source(query)
    introduction = (
        "Step through an Ascend compilation of your ONNX model, read why each change was made, and run the result."
    )
    return html.Div(
        [
            html.Div([html.H1("See what the compiler does to your model"), html.P(introduction)], className="pitch"),
            html.Div(
                [_render_form(query), html.Div([_render_examples(), _render_recent_jobs(workspace)])],
                className="columns",
            ),
        ],
        className="home",
    )


def _render_form(query: Mapping[str, str]) -> Content:
    dropzone_label = [
        html.Strong("Drop an ONNX model here, or choose one"),
        html.Small("With its external weights. CANN's graph dumps, .om files, profiles and tensor dumps open too."),
    ]
    advanced_fields = [_render_option(name, query) for name in _ADVANCED_OPTIONS]
    has_advanced_options = not query.keys().isdisjoint(_ADVANCED_OPTIONS)
    command_line = dcc.Textarea(
        id="field-atc", name="atc", placeholder=_EXAMPLE_ATC_COMMAND, spellCheck=False, value=""
    )
    fields = [
        render_command_button(dropzone_label, "upload-model", "dropzone"),
        _render_text_option("model", "Or its path on this machine", query, "/models/resnet50.onnx"),
        _render_input_files_field(query.get("inputs", "")),
        html.Div(
            [_render_select_option(name, label, query) for name, label in _MAIN_OPTIONS.items()], className="pair"
        ),
        _render_text_option("input_shape", "Input shapes: sizes, ranges or -1", query, "image:1,3,224,224;ids:1~8,-1"),
        html.Details(
            [html.Summary("Gears and more options"), html.Div(advanced_fields, className="pair")],
            open=has_advanced_options,
        ),
        html.Label(
            [html.Span("Or paste an atc command, which replaces these options"), command_line], className="field"
        ),
        html.P(className="form-error", role="alert"),
        render_command_button("Compile", "open-model", "button primary"),
    ]
    return html.Div(fields, className="form card", **build_data_attributes(submit="open-model"))


def _render_input_files_field(paths: str) -> Content:
    """Input files outlive a change of options, so the form must be able to remove those that no longer fit."""
    if not paths:
        return None
    field = dcc.Textarea(id="field-inputs", name="inputs", spellCheck=False, value=paths)
    return html.Label([html.Span("Input files, one on each line"), field], className="field")


def _render_option(name: str, query: Mapping[str, str]) -> Content:
    if FLAGS[name].choices:
        return _render_select_option(name, name, query)
    return _render_text_option(name, name, query)


def _render_text_option(name: str, label: str, query: Mapping[str, str], example: str = "") -> Content:
    flag = FLAGS.get(name)
    if flag and not example:
        example = "the path of a file" if flag.is_file else "".join(re.findall('"(.*?)"', flag.help)[:1])
    return render_text_field(name, label, query.get(name, ""), example, flag.help if flag else "")


def _render_select_option(name: str, label: str, query: Mapping[str, str]) -> Content:
    flag, selected = FLAGS[name], query.get(name, "")
    choices = list(flag.choices)
    if is_chip_file(selected):
        choices.append(selected)
    return render_select_field(name, label, choices, selected, f"--{name}: {flag.help}")


def _render_examples() -> Content:
    cards = [
        html.Button(
            [html.Strong(example.title), html.Span(example.description)],
            className="example card",
            **build_data_attributes(example=name),
        )
        for name, example in EXAMPLES.items()
        if example.is_listed
    ]
    return html.Section([html.H3("Or start with an example"), html.Div(cards, className="examples")])


def _render_recent_jobs(workspace: JobStore) -> Content:
    links = [
        html.A(
            workspace.format_label(dict(key)),
            href=f"stages?{urlencode(key)}",
            title=dict(key)["model"],
            **build_data_attributes(route=""),
        )
        for key in list(workspace.recent)[::-1][:_MAX_RECENT_JOBS]
    ]
    return html.Section([html.H3("Opened lately"), *links], className="recent") if links else None
