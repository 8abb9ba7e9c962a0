"""The page in headless Chromium, against real caches."""

import json
import re
import socket
import threading

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from rpki_supervisor import Aspa, ConfigurationError, LiveConfig, Persistence, Slurm
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.service.http import create_app
from rpki_supervisor.service.http.asgi_server import AsgiServer
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import wait_for_status
from tests.support.programs import need
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    caught_up,
    config,
    group,
    json_source,
    single,
    until,
    write_export,
)

NO_BACKGROUND_TRAFFIC = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>&amp;"


@pytest.fixture(scope="module")
def browser():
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

    def visit(url, *, failing_requests=False, **options):
        def logged(message):
            if not (failing_requests and message.text.startswith("Failed to load resource")):
                errors.append(message.text)

        pages.append(page := browser.new_page(**options))
        page.on("console", logged)
        page.on("pageerror", errors.append)
        page.on("request", lambda sent: sent.url.startswith(url) or strays.append(sent.url))
        page.goto(url)
        expect(page.locator("#pulse")).to_contain_text("live")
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


def refresh(page):
    """As when the reader comes back to the tab, which saves waiting for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def headline(page):
    return page.locator("#headline h2")


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def cells(page, source):
    return page.locator(f"[data-source='{source}'] td")


def check(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    page.keyboard.press("Enter")
    return page.locator("#answer")


def test_a_healthy_daemon_shows_its_figures_its_past_and_its_disagreements(pair, serve, visit, clock):
    sup, first, _ = pair
    server = serve(sup)
    first.update(add=[C])
    caught_up(sup, "alpha", first)
    clock.advance(600)
    page = visit(server.url)

    expect(headline(page)).to_have_text("Healthy")
    expect(page).to_have_title("Healthy · rpki-supervisor")
    expect(figure(page, "VRPs")).to_have_text("3")
    expect(cells(page, "alpha")).to_have_text(
        [f"alpha{first.url}", "healthy", "3", "1", "0", "10m", "1h 50m"]
    )
    expect(page.locator("#plot rect.added")).to_have_count(1)
    expect(page.locator("#plot-note")).to_contain_text("+1 \N{MINUS SIGN}0 VRPs")
    page.check("#with-changes")
    expect(page.locator("#events")).to_contain_text(f"+ {C}")
    page.get_by_text("2 VRPs in alpha, but not in bravo").click()
    expect(page.locator("#agreement details[open] code")).to_have_text([str(B), str(C)])
    page.locator("#plot").press("ArrowLeft")
    expect(page.locator("#plot-note")).to_contain_text("3 VRPs from group main")


def test_a_failover_shows_with_its_cause_and_the_answer_follows_it(pair, serve, visit):
    sup, first, _ = pair
    page = visit(serve(sup).url)
    answer = check(page, prefix=B.prefix, origin=str(B.asn))
    expect(answer.locator(".state")).to_have_text("valid")
    first.stop()

    expect(headline(page)).to_have_text("Failed over")
    expect(page.locator("#headline")).to_contain_text("Answering from group spare, in place of main")
    expect(page.locator("#reasons")).to_contain_text("alpha: the cache closed the connection")
    expect(cells(page, "alpha").nth(1)).to_have_text("degraded")
    expect(page.locator("#events li").first).to_contain_text("group spare is active")
    expect(page.locator("#plot")).to_contain_text("→ spare")
    expect(answer.locator(".state")).to_have_text("not found")


def test_without_data_it_says_why_and_gives_no_verdict(cache, start, serve, visit, clock):
    only = cache([A])
    sup = start(single(only.source("alpha")))
    all_healthy(sup)
    page = visit(serve(sup).url, failing_requests=True)
    only.stop()
    until(sup, "alpha", state="degraded")
    refresh(page)
    expect(headline(page)).to_have_text("Degraded")

    clock.advance(7200)
    refresh(page)
    expect(headline(page)).to_have_text("No data")
    expect(page.locator("#reasons")).to_contain_text("alpha: ")
    expect(figure(page, "VRPs")).to_have_text("\N{EN DASH}")
    expect(page.locator("#plot-note")).to_contain_text("shaded: no data")
    expect(check(page, prefix=A.prefix, origin="64496").locator(".state")).to_have_text("no verdict")


def test_old_figures_are_marked_while_the_daemon_is_gone(pair, serve, visit):
    server = serve(pair[0])
    page = visit(server.url, failing_requests=True)
    server.close()
    refresh(page)
    expect(headline(page)).to_have_text("No answer from the daemon")
    expect(page).to_have_title(re.compile("^No answer"))
    expect(page.locator("#pulse")).to_contain_text("last answer")
    expect(figure(page, "VRPs")).to_have_css("text-decoration-line", "line-through")
    expect(page.locator("#sources-card")).to_have_css("filter", "grayscale(1)")

    serve(pair[0], server.addresses[0][1])
    refresh(page)
    expect(headline(page)).to_have_text("Healthy")
    expect(page.locator("#sources-card")).to_have_css("filter", "none")

    pair[0].close()
    refresh(page)
    expect(page.locator("#headline")).to_contain_text(re.compile("No answer.*closed"))


def test_figures_are_old_after_a_sleep_though_no_request_has_failed(pair, serve, visit):
    server, frozen, thaw = serve(pair[0]), threading.Event(), threading.Event()
    page = visit(server.url)

    @server.app.get("/freeze")
    async def freeze():
        frozen.set()
        thaw.wait(30)

    with socket.create_connection(server.addresses[0]) as connection:
        connection.sendall(b"GET /freeze HTTP/1.1\r\nHost: test\r\n\r\n")
        assert frozen.wait(10)
        page.evaluate("() => { const now = Date.now; Date.now = () => now() + 3600e3; }")
        refresh(page)
        said = page.locator("#health").inner_text()
        thaw.set()
    assert "No answer from the daemon" in said
    assert "1h 00m ago" in said
    expect(headline(page)).to_have_text("Healthy")


def test_markup_from_outside_is_shown_as_text(cache, start, serve, visit):
    hostile = cache([A])
    hostile.reply_with_error(1, MARKUP)
    sup = start(config(group("main", 1, hostile.source("alpha")), group("spare", 2, cache([A]).source("b"))))
    until(sup, "alpha", state="failed")
    until(sup, "b", state="healthy")
    page = visit(serve(sup).url, failing_requests=True)
    page.get_by_role("button", name="alpha").click()

    for place in ("#reasons", "#sources .clamp", "#sources .facts", "#events"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(check(page, prefix="<b>bold</b>", origin="1")).to_contain_text("<b>bold</b>")
    assert page.locator("img").count() == page.locator("b:text-is('bold')").count() == 0
    assert page.title() != "run"


def test_the_box_explains_routes_what_ifs_and_paths(cache, start, serve, visit, tmp_path):
    slurm = {
        "slurmVersion": 1,
        "validationOutputFilters": {"prefixFilters": [], "bgpsecFilters": []},
        "locallyAddedAssertions": {
            "prefixAssertions": [{"prefix": "192.0.2.0/25", "asn": 64499}],
            "bgpsecAssertions": [],
        },
    }
    (tmp_path / "slurm.json").write_text(json.dumps(slurm))
    source = cache([A], aspas=[Aspa(64496, (64500,))]).source("alpha")
    sup = start(single(source, slurm=Slurm.load(tmp_path / "slurm.json")))
    all_healthy(sup)
    page = visit(serve(sup).url, failing_requests=True)

    answer = check(page, prefix=" 192.0.2.0/25 ", origin="as64496")
    expect(answer.locator(".verdict .state")).to_have_text("invalid")
    expect(answer.locator("tbody tr", has_text="alpha")).to_contain_text("/24exceeded")
    expect(answer.locator("tbody tr", has_text="local assertion")).to_contain_text("AS64499another AS")

    page.get_by_text("What if").click()
    expect(check(page, roa_prefix="")).to_contain_text("With the ROA 192.0.2.0/25 AS64496, it would be valid")
    expect(check(page, roa_prefix=A.prefix)).to_contain_text("its verdict would not change")
    expect(check(page, roa_length="25")).to_contain_text("192.0.2.0/24-25 AS64496, it would be valid")
    expect(check(page, roa_length="long")).to_contain_text("must be a number")
    page.select_option("[name=action]", "remove")
    expect(check(page, prefix=A.prefix, roa_length="")).to_contain_text("it would be not found")
    expect(check(page, prefix="192.0.2.0/33").locator(".state").first).to_have_text("no verdict")

    page.get_by_label("AS path").check()
    expect(check(page, path="64500 64496").locator(".state")).to_have_text("valid")
    expect(check(page, path="64501 64496").locator(".state")).to_have_text("invalid")
    expect(answer).to_contain_text("AS64496 has the providers AS64500")


def test_a_refresh_keeps_focus_selection_and_what_was_typed(pair, serve, visit):
    sup, _, second = pair
    page = visit(serve(sup).url)
    page.fill("[name=prefix]", "192.0")
    button = page.get_by_role("button", name="bravo")
    button.press("Enter")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#events li div'))")
    selected = page.evaluate("getSelection().toString()")
    second.stop()
    until(sup, "bravo", state="degraded")
    refresh(page)

    expect(headline(page)).to_have_text("Healthy, with warnings")
    expect(page.locator("#events li").first).to_contain_text("bravo is not healthy")
    expect(button).to_be_focused()
    expect(button).to_have_attribute("aria-expanded", "true")
    expect(page.locator("[name=prefix]")).to_have_value("192.0")
    assert page.evaluate("getSelection().toString()") == selected != ""


def test_two_hundred_sources_fit_a_narrow_window_and_can_be_filtered(start, serve, visit, tmp_path, clock):
    good = write_export(tmp_path / "vrps.json", [A], generated=clock.wall())
    sources = [json_source(f"validator-{n}", tmp_path / "gone" if n == 150 else good) for n in range(200)]
    sup = start(config(*(group(str(9 - n), n, *sources[n * 50 : n * 50 + 50]) for n in range(4))))
    wait_for_status(sup, lambda s: all(x.state != "not-loaded" for x in s.sources.values()), 60)
    page = visit(serve(sup).url, viewport={"width": 360, "height": 700}, color_scheme="dark")

    expect(page.locator("#sources-note")).to_have_text("199 of 200 healthy")
    expect(page.locator("#sources .group b")).to_have_text(["9", "8", "7", "6"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for box in (page.locator("#sources"), page.get_by_role("button", name="validator-199")):
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    page.get_by_label("Problems only").check()
    expect(page.locator("#sources button")).to_have_text(["validator-150"])
    page.get_by_label("Problems only").uncheck()
    page.get_by_label("Filter sources").fill("Validator-19")
    expect(page.locator("#sources button")).to_have_count(11)


def test_routers_and_a_failing_store_are_shown(cache, start, serve, visit, stack, tmp_path):
    (tmp_path / "file").touch()
    sup = start(single(cache([A]).source(), persistence=Persistence(path=tmp_path / "file" / "state.db")))
    all_healthy(sup)
    listener = stack.enter_context(sup.serve_rtr("127.0.0.1:0"))
    router = stack.enter_context(socket.create_connection(listener.addresses[0]))
    router.sendall(bytes([1, 2, 0, 0, 0, 0, 0, 8]))  # Reset Query
    assert router.recv(8)
    page = visit(serve(sup).url)

    expect(page.locator("#routers")).to_contain_text(f"127.0.0.1:{router.getsockname()[1]}RTR version 1")
    expect(headline(page)).to_have_text("Healthy, with warnings")
    expect(page.locator("#reasons")).to_contain_text(f"Store: {sup.get_status().store_error}")


def test_a_saved_change_that_needs_a_reload_is_shown(cache, start, serve, visit, tmp_path):
    file = tmp_path / "rpki.toml"
    source = f'[groups.main.sources.a]\nkind = "rtr"\nhost = "127.0.0.1"\nport = {cache([A]).port}\n'
    file.write_text(f"[groups.main]\npriority = 1\n{source}")
    live = LiveConfig(file)
    sup = start(live.current.client)
    live.attach(sup)
    all_healthy(sup)
    page = visit(serve(sup).url)
    expect(page.locator("#facts")).to_contain_text("revision 1, as in the files")

    file.write_text(file.read_text() + '[service.rtr]\nlisten = ["127.0.0.1:0"]\n')
    live.reload()
    refresh(page)
    expect(page.locator("#reasons")).to_have_text("Config: the files have changes that are not in effect")
    expect(page.locator("#facts")).to_contain_text("Needs a reloadservice.rtr")


def test_it_works_under_a_path_of_a_host(pair, visit, stack):
    host = FastAPI()
    host.mount("/tools/rpki", create_app(pair[0]))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/tools/rpki"
    serving = AsgiServer(host, [listener])
    threading.Thread(target=serving.run).start()
    stack.callback(serving.stop)

    page = visit(url)
    expect(check(page, prefix=A.prefix, origin="64496").locator(".state")).to_have_text("valid")
    policy = page.request.get(url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_what_a_degraded_start_left_off_and_a_rejected_change_are_shown(cache, start, serve, visit, tmp_path):
    file = tmp_path / "rpki.toml"
    source = f'kind = "rtr"\nhost = "127.0.0.1"\nport = {cache([A]).port}\n'
    sound = f"[groups.main]\npriority = 1\n[groups.main.sources.a]\n{source}"
    file.write_text(f"{sound}[groups.main.sources.b]\n{source}tls = {{ ca_fiel = 'ca.pem' }}\n")
    live = LiveConfig(file, allow_degraded=True)
    sup = start(live.current.client)
    live.attach(sup)
    all_healthy(sup)
    page = visit(serve(sup).url)
    expect(headline(page)).to_have_text("Healthy, with warnings")
    expect(page.locator("#reasons")).to_have_text(
        re.compile(r"groups\.main\.sources\.b is left off: .*ca_fiel")
    )
    expect(page.locator("#facts")).to_contain_text(re.compile(r"Left offgroups\.main\.sources\.b: .*ca_fiel"))

    for text, named in (
        (f"{sound}tls = {{ ca_file = 'absent.pem' }}\n", "groups.main.sources.a.tls"),
        ("[groups", "a change in the files"),
    ):
        file.write_text(text)
        with pytest.raises(ConfigurationError):
            live.reload()
        refresh(page)
        expect(page.locator("#facts")).to_contain_text(f"Rejected{named}")


def test_the_page_asks_for_the_token_and_keeps_it_for_the_tab(pair, stack, browser):
    server = stack.enter_context(HttpServer(pair[0], HttpService(listen=("127.0.0.1:0",), token="s3cret")))
    with browser.new_page() as page:
        page.goto(server.url)
        expect(page.locator("#health")).to_contain_text("it needs its token")
        for token, shown in ("other", "the token is wrong"), ("s3cret", "Healthy"):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            expect(page.locator("#health")).to_contain_text(shown)
        page.reload()
        expect(page.locator("#pulse")).to_contain_text("live")
        expect(page.locator("#token-form")).to_be_hidden()
        page.locator("#route-form [name=prefix]").fill(A.prefix)
        page.locator("#route-form [name=origin]").fill(str(A.asn))
        page.get_by_role("button", name="Validate").click()
        expect(page.locator("#answer")).to_contain_text(A.prefix)
        assert "s3cret" not in page.url
