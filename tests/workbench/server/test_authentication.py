"""The server requires its token on every route, and stores it privately."""

import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPCookieProcessor, build_opener, url2pathname, urlopen

import pytest
from werkzeug.test import Client

from tests.support.paths import ROOT
from workbench.jobs.job_store import JobStore
from workbench.server.app import create_app
from workbench.server.auth import Access, Guard
from workbench.server.token_store import get_token
from workbench.site_map import PAGES

TOKEN = "0123456789abcdef"
ROUTES = ["/home", "/api/status?model=residual_cnn", "/dash/", "/assets/main.js"]
BROWSER_HEADERS = {"Accept": "text/html,*/*"}


def create_client(directory, prefix="", **options):
    access = Access.parse("127.0.0.1", prefix, TOKEN)
    return Client(Guard(create_app(JobStore(), directory), access, PAGES), **options)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def start_server(*arguments):
    command = [sys.executable, ROOT / "app.py", "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            [url] = re.findall(r"http://\S+", server.stdout.readline())
            yield url, server
        finally:
            server.terminate()


@pytest.fixture
def token_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "stagescope/token"


@pytest.mark.parametrize("invalid_token", ["", TOKEN[:-1], f"{TOKEN}0", "é"])
def test_every_route_rejects_an_invalid_token(invalid_token, tmp_path):
    client = create_client(tmp_path, use_cookies=False)
    headers = {"Authorization": f"Bearer {invalid_token}", "Cookie": f"{Access(TOKEN).cookie_name}={invalid_token}"}
    paths = [rule.rule for rule in create_app(JobStore(), tmp_path).url_map.iter_rules()]
    for path in [*paths, "/dash/", "/dash/_dash-layout", "/assets/main.js", f"/{invalid_token}/home"]:
        for method in ("GET", "POST", "PUT", "OPTIONS"):
            response = client.open(path, method=method, headers=headers, query_string={"token": invalid_token})
            assert (response.status_code, "?token=" in response.text) == (403, True), path
            assert TOKEN not in f"{response.headers}{response.text}"


@pytest.mark.parametrize("prefix", ["", "/tools/s"])
@pytest.mark.parametrize("route", ROUTES)
def test_token_in_query_header_or_path(route, prefix, tmp_path):
    client = create_client(tmp_path, prefix, use_cookies=False)
    separator = "&" if "?" in route else "?"
    responses = [
        client.get(f"{prefix}{route}{separator}token={TOKEN}"),
        client.get(prefix + route, headers={"Authorization": f"Bearer {TOKEN}", "Host": "box.example"}),
        client.get(prefix + route, headers={"Authorization": f"token {TOKEN}"}),
        client.get(f"{prefix}/{TOKEN}{route}"),
    ]
    assert [response.status_code for response in responses] == [200] * 4
    assert not any("token" in (response.json["error"] or "") for response in responses if response.is_json)
    assert client.get(prefix + route).status_code == 403


def test_browser_exchanges_the_token_for_a_cookie(tmp_path):
    client = create_client(tmp_path)
    response = client.get(f"/stages?model=a%26b&token={TOKEN}&stage=import", headers=BROWSER_HEADERS)
    assert response.location == "./stages?model=a%26b&stage=import"
    cookie = client.get_cookie(Access(TOKEN).cookie_name)
    assert (cookie.http_only, cookie.same_site) == (True, "Lax")
    for route in ROUTES:
        response = client.get(route)
        assert response.status_code == 200
        assert "frame-ancestors 'none'" in response.headers.getlist("Content-Security-Policy")


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://localhost:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "http://proxy.example", "X-Forwarded-Host": "proxy.example"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_cookie_authenticates_other_origins_only_for_links(headers, expected_status, tmp_path):
    client = create_client(tmp_path)
    client.get(f"/?token={TOKEN}")
    assert [client.get(route, headers=headers).status_code for route in ROUTES] == [200, *[expected_status] * 3]
    assert client.put("/api/upload?name=x.npy", headers=headers).status_code == expected_status


def test_concurrent_servers_store_one_private_token(token_path):
    barrier = Barrier(8)

    def get_token_concurrently(_):
        barrier.wait()
        return get_token()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(get_token_concurrently, range(8))) == {token_path.read_text().strip()}
    assert (get_mode(token_path), get_mode(token_path.parent)) == (0o600, 0o700)
    assert list(token_path.parent.iterdir()) == [token_path]


@pytest.mark.parametrize(("content", "mode"), [(TOKEN, 0o644), ("", 0o600)])
def test_exposed_or_empty_token_file_is_not_used(content, mode, token_path, capsys):
    get_token()
    token_path.write_text(content)
    token_path.chmod(mode)
    assert len(get_token()) == 32
    assert str(token_path) in capsys.readouterr().err


def test_environment_overrides_the_stored_token(token_path, monkeypatch, stagescope):
    monkeypatch.setenv("STAGESCOPE_TOKEN", TOKEN)
    assert (get_token(), token_path.exists()) == (TOKEN, False)
    monkeypatch.setenv("STAGESCOPE_TOKEN", "short")
    assert "at least 16" in stagescope("view", "--no-browser").err


def test_printed_url_and_cookie_are_valid_after_a_restart(token_path):
    opener = build_opener(HTTPCookieProcessor())
    with start_server("--no-browser") as (url, _):
        assert urlopen(url).status == opener.open(url).status == 200
    with start_server("--no-browser") as (restarted_url, _):
        base_url, token = restarted_url.split("?token=")
        assert token == url.split("?token=")[1] == token_path.read_text().strip()
        assert opener.open(f"{base_url}home").status == 200
        with pytest.raises(HTTPError, match="403"):
            urlopen(f"{base_url}home")


@pytest.mark.skipif(os.name != "posix", reason="needs echo and file modes")
def test_browser_command_line_has_no_token(monkeypatch):
    monkeypatch.setenv("BROWSER", "echo")
    with start_server() as (url, server):
        browser_argument = server.stdout.readline().strip()
        assert url.split("?token=")[1] not in browser_argument
        redirect_path = Path(url2pathname(urlsplit(browser_argument).path))
        assert url in redirect_path.read_text()
        assert (get_mode(redirect_path), get_mode(redirect_path.parent)) == (0o600, 0o700)
        assert urlopen(url).status == 200
    assert not redirect_path.parent.exists()
