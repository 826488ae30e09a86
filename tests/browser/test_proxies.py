"""The workbench under a URL prefix, behind a proxy, and in an iframe."""

import threading

from playwright.sync_api import expect
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from tests.support.browser_driver import TOKEN
from workbench.notebook import show


def check_main_pages(ui):
    ui.page.context.clear_cookies()
    ui.page.goto(f"{ui.base_url}/?token={TOKEN}")
    ui.wait_for_stage("import")
    assert "token" not in ui.query
    ui.press_key("r")
    expect(ui.page.get_by_text("The outputs match the source model")).to_be_visible()
    expect(ui.page.get_by_role("gridcell").first).to_be_visible()
    assert ui.download_file(ui.page.get_by_text("Download the outputs").click).stat().st_size
    ui.open_page("timeline", roofline="1")
    expect(ui.page.locator(".js-plotly-plot")).to_be_visible()


def test_url_prefix_with_token(create_driver, start_server):
    base_url = start_server("residual_cnn", "--prefix", "/tools/scope")
    assert base_url.endswith("/tools/scope")
    check_main_pages(create_driver(base_url))


def test_hostname_without_secure_context(create_driver, start_server):
    base_url = start_server("residual_cnn")
    ui = create_driver(base_url.replace("127.0.0.1", "box.test"))
    check_main_pages(ui)
    ui.press_key("y")
    expect(ui.page.locator("#toast")).to_contain_text("Copy the link from the address bar")


def test_proxy_that_strips_prefix(create_driver, start_server):
    base_url = start_server("residual_cnn")
    app = ProxyMiddleware(Response(status=502), {"/proxy/": {"target": base_url, "remove_prefix": True}}, timeout=30)
    proxy = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    ui = create_driver(f"http://127.0.0.1:{proxy.port}/proxy")
    check_main_pages(ui)
    assert [cookie["path"] for cookie in ui.page.context.cookies()] == ["/proxy"]
    ui.page.close()
    proxy.shutdown()


def test_notebook_iframe(create_driver, tmp_path):
    view = show("residual_cnn", soc_version="Ascend910B4")
    ui = create_driver(view.address)
    (tmp_path / "notebook.html").write_text(view._repr_html_())
    notebook_uri = (tmp_path / "notebook.html").as_uri()
    ui.page.goto(notebook_uri)
    frame = ui.page.frame_locator("iframe")
    expect(frame.locator("#model")).to_contain_text("Ascend910B4")
    frame.locator("#run").click()
    expect(frame.get_by_text("The outputs match the source model")).to_be_visible()
    ui.errors.remove(notebook_uri)
    ui.page.close()
    view.close()
