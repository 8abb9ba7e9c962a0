"""Headless Chromium for the tests of the page, and the means to open a page in it."""

import pytest
from playwright.sync_api import expect, sync_playwright

from rpki_supervisor import Aspa
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.service.http.server import HttpServer
from tests.supervisor.conftest import cache, clock, stack, start
from tests.support.programs import need
from tests.support.running import A, B, all_healthy, config, group

__all__ = ["cache", "clock", "stack", "start"]

NO_BACKGROUND_TRAFFIC = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """It ends with each module, because Playwright keeps an event loop running on this thread until then."""
    executable = need("chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=NO_BACKGROUND_TRAFFIC)
        yield browser
        browser.close()


@pytest.fixture
def serve(stack):
    return lambda sup, port=0: stack.enter_context(
        HttpServer(sup, HttpService(listen=(f"127.0.0.1:{port}",)))
    )


@pytest.fixture
def visit(browser, stack):
    """Opens a page. It must log no error, and ask for nothing outside its own URL."""
    pages, errors, strays = [], [], []

    def visit(url, view="", *, failing_requests=False, **options):
        def logged(message):
            if not (failing_requests and message.text.startswith("Failed to load resource")):
                errors.append(message.text)

        pages.append(page := browser.new_page(**options))
        page.on("console", logged)
        page.on("pageerror", errors.append)
        page.on("request", lambda sent: sent.url.startswith(url) or strays.append(sent.url))
        page.goto(url + view)
        expect(page.locator("#pulse")).not_to_be_empty()
        return page

    yield visit
    for page in pages:
        page.context.close()
    assert (errors, strays) == ([], [])


@pytest.fixture
def pair(cache, start):
    """A supervisor with a preferred and a spare cache, in sync."""
    first, second = cache([A, B], aspas=[Aspa(64496, (64500,))]), cache([A])
    sup = start(config(group("main", 1, first.source("alpha")), group("spare", 2, second.source("bravo"))))
    all_healthy(sup)
    return sup, first, second
