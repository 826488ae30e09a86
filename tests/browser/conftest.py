"""Fixtures that provide a browser, workbench servers and page drivers."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser_driver import CHROMIUM_ARGS, Driver, run_server


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)


@pytest.fixture(scope="session")
def base_url():
    with run_server() as url:
        yield url


@pytest.fixture
def start_server():
    """Yield a server factory. Servers stop after the pages of `create_driver` close, so that no request fails."""
    with ExitStack() as servers:
        yield lambda *cli_args, **kwargs: servers.enter_context(run_server(*cli_args, **kwargs))


@pytest.fixture
def create_driver(browser, start_server):
    """Yield a factory of drivers, each in a new browser context. Teardown fails if a driver recorded an error."""
    drivers = []

    def create(base_url):
        context = browser.new_context(viewport={"width": 1500, "height": 950}, reduced_motion="reduce")
        drivers.append(Driver(context.new_page(), base_url))
        return drivers[-1]

    yield create
    for driver in drivers:
        driver.page.context.close()
        assert driver.errors == []


@pytest.fixture
def ui(create_driver, base_url):
    return create_driver(base_url)
