"""Start stagescope or a peer viewer on a model, and open it in Chromium."""

import compileall
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from playwright.sync_api import Page, sync_playwright

STAGESCOPE_PATH = Path(sys.executable).with_name("stagescope")
NETRON_GRAPH_SELECTOR = "body.default .node"
_IS_GRAPH_DRAWN = "performance.getEntriesByName('graph-drawn').length > 0"
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_WEBGL_FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]  # Model Explorer requires WebGL
_MODEL_EXPLORER_SCRIPT = """
import model_explorer.cmdline, model_explorer.server
model_explorer.server._check_new_version = lambda *_: {}
model_explorer.cmdline.main()
"""


class Launch(NamedTuple):
    command: list[str | Path]
    url_path: str
    graph_selector: str | None  # matches once the graph is drawn; None waits for stagescope's performance mark
    environment: Mapping[str, str] = {}


type Viewer = Callable[[Path, int], Launch]  # takes the model path and the port


@cache
def compile_bytecode() -> None:
    """Compile stagescope to bytecode, as pip does for the peers, even if PYTHONDONTWRITEBYTECODE is set."""
    for package in ("engine", "workbench"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)


def build_stagescope_launch(model_path: Path, port: int, query: Mapping[str, str] | None = None) -> Launch:
    """With `query`, the URL is the Stages page with those parameters. Otherwise it is the server's start page."""
    compile_bytecode()
    token = secrets.token_urlsafe()
    url_path = f"/?token={token}"
    if query is not None:
        url_path = "/stages?" + urlencode({"model": model_path, **query, "token": token})
    command = [STAGESCOPE_PATH, "view", model_path, "--no-browser", "--port", str(port)]
    return Launch(command, url_path, None, {"STAGESCOPE_TOKEN": token})


def build_netron_launch(peer_directory: Path, model_path: Path, port: int) -> Launch:
    command = [peer_directory / "netron", model_path, "--host", "127.0.0.1", "--port", str(port)]
    return Launch(command, "/", NETRON_GRAPH_SELECTOR)


def build_model_explorer_launch(peer_directory: Path, model_path: Path, port: int) -> Launch:
    flags = f"--host 127.0.0.1 --port {port} --no_open_in_browser --skip_health_check --extensions model_explorer_onnx"
    data = json.dumps({"models": [{"url": str(model_path), "adapterId": "onnx_adapter"}]})
    command = [peer_directory / "python", "-c", _MODEL_EXPLORER_SCRIPT, *flags.split()]
    return Launch(command, f"/?data={data}", "webgl-renderer canvas")


@contextmanager
def open_viewer(viewer: Viewer, model_path: Path, chromium_flags: Sequence[str] = ()) -> Iterator[tuple[Page, float]]:
    """Yield a page with the graph drawn, and the seconds since the server's start. Browser start-up is not timed."""
    port = find_free_port()
    launch = viewer(model_path, port)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[*_CHROMIUM_FLAGS, *chromium_flags]
        )
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(120_000)
        page.add_init_script("localStorage.consent = Date.now(); document.cookie = `consent=${Date.now()}`")
        environment = {**os.environ, **launch.environment}
        start_time = time.perf_counter()
        with subprocess.Popen(
            launch.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        ) as server:
            try:
                wait_until_listening(server, port)
                page.goto(f"http://127.0.0.1:{port}{launch.url_path}")
                if launch.graph_selector:
                    page.wait_for_selector(launch.graph_selector, state="attached")
                else:
                    page.wait_for_function(_IS_GRAPH_DRAWN)
                yield page, time.perf_counter() - start_time
            finally:
                server.terminate()


@contextmanager
def open_stagescope(model_path: Path, query: Mapping[str, str] | None = None) -> Iterator[tuple[Page, float]]:
    with open_viewer(lambda path, port: build_stagescope_launch(path, port, query), model_path) as page_and_seconds:
        yield page_and_seconds


def measure_first_graph_seconds(viewer: Viewer, model_path: Path) -> float:
    with open_viewer(viewer, model_path, _WEBGL_FLAGS) as (_, seconds):
        return seconds


def wait_until_compiled(page: Page) -> None:
    page.wait_for_selector("#stage-list li:last-child .done")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    """Return when `port` accepts connections, or when `server` has exited."""
    while server.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
