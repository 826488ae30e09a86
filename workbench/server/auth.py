"""Authentication. The server reads any file that its user can, so every request needs the token."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from engine.errors import OptionError

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

    from werkzeug import Request, Response

LOOPBACK = "127.0.0.1"
_COOKIE_LIFETIME = timedelta(days=30)
_MISSING_TOKEN = (
    "stagescope requires its token. Open the address that `stagescope view` printed, which ends in ?token=TOKEN. "
    "A script can add token=TOKEN to each query, or send the header Authorization: Bearer TOKEN."
)
_CROSS_ORIGIN = (
    "stagescope accepts its cookie only from its own pages. "
    "A proxy without TLS must forward the Host header with its port, or set X-Forwarded-Host."
)
# SameSite does not separate the ports of one host, so a page on another port could embed these responses.
_ISOLATION_HEADERS = (
    ("Content-Security-Policy", "frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
)


class Access(NamedTuple):
    token: str
    host: str = LOOPBACK
    prefix: str = ""  # of the path, where a proxy passes it on

    @staticmethod
    def parse(host: str, prefix: str, token: str) -> Access:
        try:
            address = ipaddress.IPv4Address(LOOPBACK if host == "localhost" else host)
        except ValueError as error:
            raise OptionError(f"--host cannot be {host}. Give an IPv4 address, such as 0.0.0.0 for all.") from error
        if not re.fullmatch(r"[\w./~-]*", prefix, re.ASCII):
            raise OptionError(f"--prefix cannot be {prefix}. Give a path, such as /tools/stagescope.")
        return Access(token, str(address), "".join(f"/{part}" for part in prefix.split("/") if part))

    @property
    def cookie_name(self) -> str:
        """Distinct for each token, because servers on different ports of one host share the browser's cookies."""
        return f"stagescope-{hashlib.sha256(self.token.encode()).hexdigest()[:8]}"

    def get_login_url(self, port: int) -> str:
        return f"{self._get_base_url(port)}/?token={self.token}"

    def get_frame_url(self, port: int) -> str:
        """A cross-site frame gets no cookies, so the token is a path segment, which relative links inherit."""
        return f"{self._get_base_url(port)}/{self.token}/"

    def _get_base_url(self, port: int) -> str:
        return f"http://{LOOPBACK if self.host == '0.0.0.0' else self.host}:{port}{self.prefix}"


class Guard:
    """WSGI middleware that accepts the token in the query, the Authorization header, the path, or a cookie.

    A browser attaches the cookie to requests that other pages make, so with the cookie alone they can only link to one
    of `pages`. Any Host is accepted: after DNS rebinding a page has neither the token nor the cookie.
    """

    def __init__(self, app: WSGIApplication, access: Access, pages: Collection[str]) -> None:
        self._app, self._access = app, access
        self._page_paths = {"/", *(f"/{page}" for page in pages)}

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        from werkzeug import Request

        return self._handle_request(Request(environ, populate_request=False, shallow=True))(environ, start_response)

    def _handle_request(self, request: Request) -> WSGIApplication:
        from werkzeug import Response
        from werkzeug.exceptions import Forbidden
        from werkzeug.utils import redirect

        environ, root = request.environ, self._access.prefix
        if not f"{environ['PATH_INFO']}/".startswith(f"{root}/"):
            return Forbidden(_MISSING_TOKEN)
        first_segment = environ["PATH_INFO"].removeprefix(root)[1:].partition("/")[0]
        if has_path_token := self._contains_token([first_segment]):
            root += f"/{first_segment}"
        path = environ["PATH_INFO"].removeprefix(root)
        is_page = request.method in ("GET", "HEAD") and (path or "/") in self._page_paths
        has_query_token = self._contains_token(request.args.getlist("token"))
        has_header_token = self._contains_token([request.authorization.token or ""] if request.authorization else [])
        if not (has_path_token or has_query_token or has_header_token):
            if not self._contains_token(request.cookies.getlist(self._access.cookie_name)):
                return Forbidden(_MISSING_TOKEN)
            if not is_page and _is_cross_origin(request):
                return Forbidden(_CROSS_ORIGIN)

        # Redirects are relative, because a proxy may have removed a prefix.
        query = environ.get("QUERY_STRING", "")
        if not path:
            return redirect(_append_query(f"./{root.rpartition('/')[2]}/", query))
        query = "&".join(field for field in query.split("&") if field.partition("=")[0] != "token")
        if is_page and "token" in request.args and "text/html" in request.headers.get("Accept", ""):
            response = redirect(_append_query(f".{path}", query))  # removes the token from the address bar
        else:
            environ.update(SCRIPT_NAME=root, PATH_INFO=path, QUERY_STRING=query)
            response = Response.from_app(self._app, environ)
            if has_query_token and response.location:  # the client may have no cookie jar
                response.location = _append_query(response.location, f"token={self._access.token}")
        if is_page and has_query_token:
            self._set_cookie(request, response)
        if not has_path_token:
            response.headers.extend(_ISOLATION_HEADERS)
        return response

    def _contains_token(self, candidates: Iterable[str]) -> bool:
        return any(text.isascii() and secrets.compare_digest(text, self._access.token) for text in candidates)

    def _set_cookie(self, request: Request, response: Response) -> None:
        # Without Path, the scope is the page's directory in the browser's URL, which excludes a proxy's other apps.
        response.set_cookie(
            self._access.cookie_name,
            self._access.token,
            max_age=_COOKIE_LIFETIME,
            path=None,
            secure=request.headers.get("X-Forwarded-Proto") == "https",
            httponly=True,
            samesite="Lax",
        )


def _is_cross_origin(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site only to loopback and HTTPS. It takes precedence because a proxy may change Host.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    own_hosts = {host for name in ("Host", "X-Forwarded-Host") if (host := request.headers.get(name))}
    return request.origin is not None and urlsplit(request.origin).netloc not in own_hosts


def _append_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url
