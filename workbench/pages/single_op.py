"""The Single op page: pick an op and its tensors, and see its kernels, tiling, arguments, result and cost."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dash import html

from engine.artifact import build_artifact
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.emulator.timing.trace import format_duration
from engine.errors import OptionError, StagescopeError, format_count, format_error
from engine.io.cann.ge_ops import TRANSLATIONS
from engine.io.cann.single_op_json import FORMATS, read_specs
from engine.ir.tensor import DTYPE_CODES
from engine.options.flags import FLAGS, canonicalize_flags
from engine.options.shapes import parse_static_shapes
from engine.single_op import Call, Stream, describe_kernel_choices
from workbench.jobs.job_store import JobStore
from workbench.pages import components as parts
from workbench.pages.components import (
    Content,
    PageContext,
    build_data_attributes,
    render_command_button,
    render_select_field,
    render_text_field,
)
from workbench.pages.run import render_outputs_table
from workbench.presenters import single_op_form as op_form
from workbench.presenters.charts import build_timeline_chart

_OPTIONS = {"soc_version": "Chip", "precision_mode": "Precision"}
_STREAMS = ("0", "1")
_stream_lock = threading.Lock()


def render_page(context: PageContext) -> Content:
    workspace, state = context.workspace, context.query.get("op", "")
    form, entries = op_form.build_preset_form("Conv2D"), []
    try:
        url_values = _parse_state(state)
        entries = (
            [op_form.format_op_form(spec) for spec in read_specs(Path(url_values["file"]))]
            if url_values.get("file")
            else []
        )
        if "shape0" in url_values:
            default_values = {}
        elif "type" in url_values:
            default_values = op_form.build_preset_form(url_values["type"])
        else:
            default_values = entries[0] if entries else form
        form = {**default_values, **url_values}
        result = _render_result(*_run_op(workspace, form))
    except (StagescopeError, MemoryError) as error:
        result = [
            html.Div(parts.render_notice("The op cannot run", format_error(error), is_error=True), className="card")
        ]
    shared_values = {key: form[key] for key in ("file", "stream", *_OPTIONS) if key in form}
    chips = [
        parts.render_route_button(entry["type"], "chip", op=json.dumps({**entry, **shared_values})) for entry in entries
    ]
    text = "One op, built for a stream and launched on it, on seeded inputs."
    return [
        parts.render_heading("Single op", text, render_command_button("Open ATC's --singleop JSON", "upload-ops")),
        html.Div([html.H3(Path(form["file"]).name), *chips], className="chips") if chips else None,
        html.Div([_render_form(form), html.Div(result)], className="op"),
    ]


def _parse_state(state: str) -> op_form.Form:
    try:
        return {key: str(value) for key, value in json.loads(state or "{}").items()}
    except (ValueError, AttributeError) as error:
        raise OptionError("This link is damaged: its op is not a JSON object.") from error


def _run_op(workspace: JobStore, form: Mapping[str, str]) -> tuple[Call, int]:
    options = canonicalize_flags({name: form.get(name) for name in _OPTIONS})
    with _stream_lock:
        key = (form.get("stream") == _STREAMS[1], *options.items())
        stream = workspace.op_streams.setdefault(key, Stream(**options))
        return stream.run(op_form.parse_op_form(form), shapes=parse_static_shapes(form.get("run_shapes", ""))), len(
            stream
        )


def _render_form(form: Mapping[str, str]) -> Content:
    def choice(name: str, label: str, choices: Any) -> Content:
        return render_select_field(name, label, choices, form.get(name, ""))

    def text(name: str, label: str, example: str) -> Content:
        return render_text_field(name, label, form.get(name, ""), example)

    dtypes = ["float16", *(name for name in DTYPE_CODES if name != "float16")]
    inputs = [
        [
            choice(f"dtype{slot}", f"Input x{slot}", dtypes),
            choice(f"format{slot}", "Format", FORMATS),
            text(f"shape{slot}", "Origin shape", "none"),
        ]
        for slot in range(op_form.count_input_rows(form))
    ]
    fields = [
        choice("type", "Op", sorted({*TRANSLATIONS, form.get("type", "Conv2D")})),
        *(html.Div(row, className="triple") for row in inputs),
        html.Code("A shape is sizes (8,16), ranges (1~8,-1), [] or a constant (=[1,0])."),
        text("attrs", "Attributes, as GE names them", '{"axes": [1]}'),
        html.Div(
            [choice("output_format", "Output format", FORMATS), text("run_shapes", "Sizes for ranges", "x0:4,16")],
            className="pair",
        ),
        html.Div([choice(name, label, FLAGS[name].choices) for name, label in _OPTIONS.items()], className="pair"),
        choice("stream", "Stream", _STREAMS),
        render_command_button("Run the op", "run-op", "button primary"),
    ]
    return html.Div(fields, className="op-form card", **build_data_attributes(widget="op-form", submit="run-op"))


def _render_result(call: Call, cached_op_count: int) -> list[Content]:
    run, launches = call.run, list(call.launches())
    is_dynamic, counts = run.compilation.plan.is_dynamic, run.trace.counts
    tiling_text = (
        f"tiling: {counts['tiling hit']} cached, {counts['tiling miss']} new" if is_dynamic else "tiled when built"
    )
    choices = {choice["node"]: choice for choice in describe_kernel_choices(run.compilation)}
    return [
        parts.render_metric_cards(
            (
                "Modelled time",
                format_duration(run.trace.end_us),
                format_count(len(launches), "kernel") + ", with the host's work",
            ),
            ("Shapes", "dynamic" if is_dynamic else "static", tiling_text),
            (
                "On this stream",
                "cached" if call.was_cached else "built",
                f"it holds {format_count(cached_op_count, 'op')}",
            ),
            ("Relative error", f"{run.relative_error:.2g}", "against plain evaluation"),
        ),
        parts.render_chart("timeline", content=build_timeline_chart(build_artifact(run.compilation), run.trace)),
        render_outputs_table(run),
        *(_render_launch(launch, choices[launch["node"]]) for launch in launches),
    ]


def _render_launch(launch: dict[str, Any], choice: dict[str, Any]) -> Content:
    cost, tiling = launch["cost"], launch["tiling"]
    lines = [
        f"Cost: {format_duration(cost['total_us'])}, bound by {cost['bound']}. "
        f"Launch {format_duration(cost['launch_us'])}, compute {format_duration(cost['compute_us'])}, "
        f"memory {format_duration(cost['memory_us'])} for {format_bytes(cost['moved_bytes'])}."
    ]
    if tiling:
        tile = "×".join(map(str, tiling["tile"]))
        tile_text = f"{format_count(tiling['tiles'], tiling['unit'] + ' tile')} of {tile}"
        lines.insert(0, f"Tiling: block dim {tiling['block_dim']}; {tile_text}.")
    rows = [
        (str(slot), argument["holds"], argument["tensor"], f"{argument['space']} + {argument['offset']:,}")
        for slot, argument in enumerate(launch["arguments"])
    ]
    return html.Section(
        [
            html.H2([launch["type"], " ", html.Span(choice["engine"], className="tag")]),
            html.Div([html.P(reason) for reason in choice["reasons"]], className="reason"),
            html.Div([html.P(line) for line in lines]),
            parts.render_plain_table(("Argument", "Holds", "Tensor", "Address"), rows),
        ],
        className="card",
    )
