"""Token login in a browser, and cookie isolation from a page on another port."""

import threading

from playwright.sync_api import expect
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from tests.support.browser_driver import TOKEN
from workbench.server.app import _write_redirect_file


def test_redirect_file_logs_in(ui, tmp_path):
    ui.page.context.clear_cookies()
    assert ui.page.goto(f"{ui.base_url}/home").status == 403
    expect(ui.page.locator("body")).to_contain_text("?token=")
    redirect_uri = _write_redirect_file(tmp_path, f"{ui.base_url}/stages?model=residual_cnn&token={TOKEN}").as_uri()
    ui.page.goto(redirect_uri, wait_until="commit")
    ui.page.wait_for_url(f"{ui.base_url}/stages*")
    ui.wait_for_stage("import")
    assert TOKEN not in ui.page.evaluate("location.href + document.cookie")
    ui.errors.remove(redirect_uri)


def test_page_on_another_port_can_only_link(ui):
    html = f'<iframe src="{ui.base_url}/home"></iframe><a href="{ui.base_url}/stages?model=residual_cnn">link</a>'
    other_server = make_server("127.0.0.1", 0, Response(html, mimetype="text/html"), threaded=True)
    threading.Thread(target=other_server.serve_forever, daemon=True).start()
    page = ui.page.context.new_page()
    page.goto(f"http://127.0.0.1:{other_server.port}/")
    assert page.frames[1].locator("#top").count() == 0
    url = f"{ui.base_url}/api/compile?model=residual_cnn"
    with page.expect_response(url) as event:
        page.evaluate("url => void fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})", url)
    assert event.value.status == 403
    page.get_by_text("link").click()
    expect(page.locator("#model")).to_contain_text("residual_cnn")
    other_server.shutdown()
