"""The Dash app: it renders the current page and the inspector from the route that the shell hands it."""

import importlib
from collections.abc import Mapping
from typing import Any

from dash import Dash, Input, Output, dcc, html

from engine.errors import StagescopeError
from workbench.jobs.job_store import JobStore
from workbench.pages.components import Content, PageContext, build_data_attributes, render_command_button, render_notice
from workbench.pages.inspector.panel import render_inspector
from workbench.site_map import PAGES

_PAGE_MODULES = {
    name: importlib.import_module(f"workbench.pages.{page.view}") for name, page in PAGES.items() if page.view
}


def create_dash(workspace: JobStore) -> Dash:
    app = Dash(
        __name__,
        requests_pathname_prefix="/DASH-PATH/",  # dash.js fills it in
        routes_pathname_prefix="/",
        include_assets_files=False,
        update_title="",
        add_log_handler=False,
        index_string="{%app_entry%}{%config%}{%scripts%}{%renderer%}",
    )
    stores = [dcc.Store(id="page-route"), dcc.Store(id="inspector-route")]
    app.layout = html.Div([*stores, html.Main(id="page"), html.Aside(id="inspector")], id="dash-root")

    @app.callback(Output("page", "children"), Input("page-route", "data"))
    def update_page(route: Mapping[str, Any] | None) -> Content:
        try:
            content = route and _render_page_content(route["page"], PageContext(workspace, route["query"]))
        except StagescopeError:
            return None
        return content and html.Div(
            content, className="page", key=str(route), **build_data_attributes(page=route and route["page"])
        )

    @app.callback(Output("inspector", "children"), Input("inspector-route", "data"))
    def update_inspector(route: Mapping[str, Any] | None) -> Content:
        if not route or not PAGES[route["page"]].requires or not route["query"].get("model"):
            return None
        try:
            return render_inspector(workspace, route["page"], route["query"])
        except StagescopeError:
            return None  # the shell shows the error

    return app


def _render_page_content(name: str, context: PageContext) -> Content:
    if name not in _PAGE_MODULES:
        return None
    required_part = PAGES[name].requires
    # Until the job is compiled, the shell shows its progress or its error.
    if required_part and not (context.job.is_compiled and required_part in context.job.artifact.contents):
        return None
    if required_part in ("plan", "trace"):
        trace = context.job.trace
        if not context.job.artifact.executable and not (trace and (name != "memory" or trace.buffers)):
            text = (
                "GE assigns streams and offsets in its last stages, and only to static graphs. This file has none yet."
            )
            return render_notice("There is no plan in this file", text)
        if trace is None:
            text = "This model's shapes are known only at run time, and so are its launches, its memory and its time."
            return render_notice("Run the model first", text, render_command_button("Run", "run", "button primary"))
    return _PAGE_MODULES[name].render_page(context)
