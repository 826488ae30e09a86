"""Start a workbench server and drive its pages with Playwright."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from playwright.sync_api import expect

from tests.support.paths import ROOT
from workbench.server.auth import Access
from workbench.server.token_store import generate_token

TOKEN = generate_token()
CHROMIUM_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP box.test 127.0.0.1",
]
expect.set_options(timeout=20_000)


@contextmanager
def run_server(*cli_args, command=(sys.executable, ROOT / "app.py"), cwd=None):
    """Yield the base URL of a server that requires TOKEN. `Driver` sets the matching cookie."""
    arguments = [*command, *cli_args, "--port", "0", "--no-browser"]
    environment = os.environ | {"STAGESCOPE_TOKEN": TOKEN}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=cwd, env=environment) as server:
        try:
            yield re.search(r"http://[^\s?]+", server.stdout.readline())[0].rstrip("/")
        finally:
            server.terminate()


class Driver:
    """A browser tab. `errors` collects script errors, requests outside `base_url` and 5xx responses."""

    def __init__(self, page, base_url):
        self.page = page
        self.base_url = base_url
        self.errors = []
        self.inspector = page.locator("#inspector")
        page.context.add_cookies([{"name": Access(TOKEN).cookie_name, "value": TOKEN, "url": f"{base_url}/"}])
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", self._record_external_request)
        page.on("response", self._record_server_error)

    def _record_external_request(self, request):
        if self.base_url not in request.url and not request.url.startswith("data:"):
            self.errors.append(request.url)

    def _record_server_error(self, response):
        if response.status >= 500:
            self.errors.append(f"{response.status} {response.url}")

    def open_page(self, page="stages", model="residual_cnn", **query):
        self.page.goto(f"{self.base_url}/{page}?{urlencode({'model': model, **query})}")
        if page == "stages":
            self.wait_for_stage(query.get("stage", "import"))

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.page.evaluate("location.href")).query))

    def wait_for_stage(self, name):
        self.page.wait_for_function(f"performance.getEntriesByName('graph-drawn').at(-1)?.detail === '{name}'")

    def evaluate_view(self, expression):
        """Evaluate the JavaScript `expression` with `view` bound to the state of the graph canvas."""
        return self.page.evaluate(f"(view => {expression})(graph.view)")

    def wait_for_view(self, expression):
        self.page.wait_for_function(f"(view => view.scene && ({expression}))(graph.view)")

    def press_key(self, key, until=None):
        self.page.keyboard.press(key)
        if until:
            self.wait_for_view(until)

    def get_screen_position(self, item, dx=60, dy=12):
        """Return the screen coordinates of offset (`dx`, `dy`) in the box that the JavaScript `item` evaluates to."""
        return self.evaluate_view(f"""{{
            const [item, area, zoom, frame] = [{item}, view.area, view.camera.zoom, graph.getBoundingClientRect()];
            return [frame.x + (item.x + {dx} - area.x) * zoom, frame.y + (item.y + {dy} - area.y) * zoom];
        }}""")

    def click_box(self, title, dx=60, dy=12, count=1):
        self.page.mouse.click(
            *self.get_screen_position(f"view.scene.items.find(i => i.title === '{title}')", dx, dy), click_count=count
        )

    def search_graph(self, search_text):
        self.press_key("/")
        self.page.keyboard.type(search_text)
        self.page.locator("#palette li").first.wait_for()
        self.press_key("Enter")

    def select_node(self, name):
        self.search_graph(name)
        expect(self.inspector.locator(".name")).to_have_text(name)

    def run_command(self, title):
        self.press_key("Control+k")
        self.page.keyboard.type(title)
        self.press_key("Enter")

    def download_file(self, trigger):
        with self.page.expect_download() as event:
            trigger()
        return Path(event.value.path())

    def upload_files(self, button_text, *paths):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_text(button_text).click()
        chooser.value.set_files(paths)

    def submit_executor_form(self, **fields):
        """Set `fields` on the Executor page and click Execute."""
        for name, value in fields.items():
            field = self.page.locator(f"[name={name}]")
            if field.evaluate("node => node.tagName") == "SELECT":
                field.select_option(value)
            else:
                field.fill(value)
        self.page.get_by_role("button", name="Execute", exact=True).click()
