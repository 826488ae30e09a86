"""The local web server. Flask serves the shell and the graphs; Dash, mounted at /dash/, starts when first asked."""

import errno
import html
import json
import logging
import mimetypes
import os
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from engine.errors import ModelError, OptionError
from engine.io.cann.discovery import find_parts, is_cann_path
from engine.io.output_files import create_temporary_directory
from workbench.jobs.job import load_engine
from workbench.jobs.job_store import JobStore, parse_job_source
from workbench.server.auth import Access, Guard
from workbench.site_map import PAGES, VIEW_KEYS

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

    import flask
    from werkzeug.serving import BaseWSGIServer

DEFAULT_PORT = 8050
_PACKAGE_DIRECTORY = Path(__file__).parent
_WHEEL_ASSETS = _PACKAGE_DIRECTORY.parent / "assets"
ASSETS = _WHEEL_ASSETS if _WHEEL_ASSETS.is_dir() else _PACKAGE_DIRECTORY.parents[1] / "assets"
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def serve(
    paths: Sequence[str], flags: Mapping[str, str], port: int | None, access: Access, *, open_browser: bool
) -> int:
    """Serve the workbench for `paths` until the process is interrupted."""
    sys.setswitchinterval(0.001)  # the page's requests must not queue behind the compiler

    with create_temporary_directory() as private_directory:

        def announce(bound_port: int) -> None:
            url = access.get_login_url(bound_port)
            print(f"stagescope is at {url} (Ctrl+C stops it)", flush=True)
            if open_browser:
                redirect_uri = _write_redirect_file(private_directory, url).as_uri()
                threading.Thread(target=webbrowser.open, args=[redirect_uri], daemon=True).start()

        with open_server(paths, flags, port, access, announce) as server:
            server.serve_forever()
    return 0


def _write_redirect_file(directory: Path, url: str) -> Path:
    """Write a page that redirects to `url`, whose token other users could read on the browser's command line."""
    path, link = directory / "open.html", html.escape(url)
    path.touch(mode=0o600)
    page = f'<!doctype html><meta http-equiv="refresh" content="0;url={link}"><a href="{link}">Open stagescope</a>'
    path.write_text(page, encoding="utf-8")
    return path


@contextmanager
def open_server(
    paths: Sequence[str], flags: Mapping[str, str], port: int | None, access: Access, announce: Callable[[int], None]
) -> Iterator[BaseWSGIServer]:
    """Yield a server that requires `access.token`. `announce` receives the port as soon as it accepts connections."""
    for path in paths:
        if Path(path).suffix and not os.path.exists(path) and not os.path.exists(f"{path}.stagescope"):
            raise ModelError(f"There is no file {path}.")
    # Listening first lets the browser connect while the libraries load.
    listener = _listen(access.host, port)
    sources = [{"model": str(Path(path).absolute()) if os.path.exists(path) else path, **flags} for path in paths]
    op_lists = [
        source["model"]
        for source in sources
        if source["model"].lower().endswith(".json") and not is_cann_path(source["model"])
    ]
    sources = [source for source in sources if source["model"] not in op_lists]
    sources, attachments = _sort_sources(sources)
    workspace = JobStore()
    workspace.recent.update(dict.fromkeys(tuple(parse_job_source(source).items()) for source in sources))
    if sources:
        workspace.get_job(sources[0])
    announce(listener.getsockname()[1])

    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with listener, create_temporary_directory() as upload_directory:
        start = f"stages?{urlencode(sources[0] | attachments)}" if sources else f"home?{urlencode(flags)}".rstrip("?")
        if op_lists and not sources:
            start = "op?" + urlencode({"op": json.dumps({"file": op_lists[0], **flags})})
        app = Guard(create_app(workspace, upload_directory, start), access, PAGES)
        yield make_server(access.host, 0, app, threaded=True, fd=listener.fileno())


def _sort_sources(sources: list[dict[str, str]]) -> tuple[list[dict[str, str]], dict[str, str]]:
    """Return `sources` with graphs first, and the URL keys that attach a profile and a tensor dump to the first."""
    kinds = [find_parts(Path(s["model"]))[0].kind if is_cann_path(s["model"]) else "om" for s in sources]
    ranked = sorted(zip(kinds, sources, strict=True), key=lambda pair: pair[0] not in ("om", "dumps"))
    attachments: dict[str, str] = {}
    for kind, source in reversed(ranked[1:]):
        if kind == "profile":
            attachments["against"] = urlencode(parse_job_source(source))
        elif kind == "tensor_dumps":
            attachments["device"] = source["model"]
    return [source for _, source in ranked], attachments


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRNOTAVAIL:
            raise OptionError(f"{host} is not an address of this machine.") from error
        if port is None:
            return _listen(host, 0)
        problem = "is in use" if isinstance(error, OSError) and error.errno == errno.EADDRINUSE else "cannot be used"
        raise OptionError(f"Port {port} {problem}. Give another with --port.") from error


def create_app(workspace: JobStore, upload_directory: Path, start: str = "home") -> flask.Flask:
    """Create the routes, without authentication: `server_for` wraps them in a Guard."""
    import flask
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    from workbench.server.routes import api, debugging, downloads

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which no browser runs
    app = flask.Flask(__name__, static_folder=ASSETS, static_url_path="/assets")
    app.config.update(WORKSPACE=workspace, UPLOADS=upload_directory)
    for routes in (api, debugging, downloads):
        app.register_blueprint(routes.blueprint)
    modules = (path.relative_to(ASSETS).as_posix() for path in sorted(ASSETS.rglob("*.js")))
    shell = (_PACKAGE_DIRECTORY / "shell.html").read_text(encoding="utf-8")
    shell = shell.replace("<!--modules-->", "".join(f'<link rel="modulepreload" href="assets/{m}">' for m in modules))
    pages = {
        name: {
            "title": page.title,
            "view": page.view,
            "shows": page.requires,
            "key": page.key,
            "reads": page.reads,
            "follows_run": page.follows_run,
        }
        for name, page in PAGES.items()
    }
    shell = shell.replace("<!--view keys-->", json.dumps(VIEW_KEYS)).replace("<!--pages-->", json.dumps(pages))
    app.add_url_rule("/", "start", lambda: flask.redirect(start))
    for page in PAGES:
        app.add_url_rule(f"/{page}", page, lambda: (shell, {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}))
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/dash": _LazyDash(workspace)})  # type: ignore[method-assign]
    return app


class _LazyDash:
    def __init__(self, workspace: JobStore) -> None:
        self._workspace = workspace
        self._app: WSGIApplication | None = None
        self._lock = threading.Lock()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        with self._lock:
            if self._app is None:
                load_engine()
                from workbench.pages.dash_app import create_dash

                self._app = create_dash(self._workspace).server
        return self._app(environ, start_response)
