"""The workbench inside a Jupyter notebook.

from workbench.notebook import show

show("model.onnx", soc_version="Ascend910B4")
"""

import atexit
import os
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from html import escape

from engine.options.flags import canonicalize_flags
from workbench.server.app import open_server
from workbench.server.auth import Access
from workbench.server.token_store import generate_token


@dataclass(frozen=True)
class View:
    address: str
    height: int
    _resources: ExitStack

    def _repr_html_(self) -> str:
        frame = f'src="{escape(self.address)}" width="100%" height="{self.height:d}" allow="clipboard-write"'
        return f'<iframe {frame} style="border: 0"></iframe>'

    def close(self) -> None:
        self._resources.close()


def show(*paths: str | os.PathLike[str], height: int = 720, port: int = 0, **options: object) -> View:
    """Serve `paths` as `stagescope view` does, until `View.close` is called or the kernel exits."""
    # The frame's URL is saved with the notebook, so it must not contain the user's stored token.
    access = Access(generate_token())
    resources = ExitStack()
    bound_ports: list[int] = []
    sources = [os.fspath(path) for path in paths]
    server = resources.enter_context(
        open_server(sources, canonicalize_flags(options), port, access, bound_ports.append)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    resources.callback(server.shutdown)
    atexit.register(resources.close)
    return View(access.get_frame_url(bound_ports[0]), height, resources)
