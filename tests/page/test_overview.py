"""The overview in headless Chromium, against real caches."""

import json
import re
import socket
import threading
from datetime import UTC, datetime

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from rpki_supervisor import ConfigurationError, LiveConfig, Persistence
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.service.http import create_app
from rpki_supervisor.service.http.asgi_server import AsgiServer
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import wait_for_status
from tests.page.reader import card, downloaded, headline, refresh, search, tab, verdicts
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    caught_up,
    config,
    group,
    json_source,
    many,
    single,
    until,
    write_export,
)

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>&amp;"


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def cells(page, source):
    return page.locator(f"[data-source='{source}'] td")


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
    expect(page.locator("#answering")).to_have_text("The data is from alpha (10m old).")
    expect(page.locator("#agreement")).to_contain_text("2 VRPs in alpha, but not in bravo")
    page.locator("#plot").press("ArrowLeft")
    expect(page.locator("#plot-note")).to_contain_text("3 VRPs from group main")
    page.get_by_role("link", name="See all 3 records").click()
    expect(card(page, "Records").locator("tbody code")).to_have_text([str(B), str(C), "AS64496", "AS64500"])


def test_a_failover_shows_with_its_cause_and_the_answer_follows_it(pair, serve, visit):
    sup, first, _ = pair
    page = visit(serve(sup).url)
    search(page, f"{B.prefix} {B.asn}")
    expect(verdicts(page).locator(".state")).to_have_text("valid")
    first.stop()
    expect(verdicts(page).locator(".state")).to_have_text("not found")
    page.locator("#pulse").get_by_role("link", name="Failed over").click()

    expect(headline(page)).to_have_text("Failed over")
    expect(page.locator("#headline")).to_contain_text("Answering from group spare, in place of main")
    expect(page.locator("#concerns")).to_contain_text("alpha: the cache closed the connection")
    expect(cells(page, "alpha").nth(1)).to_have_text("degraded")
    expect(page.locator("#events li").first).to_contain_text("group spare is active")
    expect(page.locator("#plot")).to_contain_text("→ spare")
    expect(page.locator("#answering")).to_contain_text("The data is from bravo")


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
    expect(page.locator("#concerns")).to_contain_text("alpha: ")
    expect(figure(page, "VRPs")).to_have_text("\N{EN DASH}")
    expect(page.locator("#plot-note")).to_contain_text("shaded: no data")
    expect(search(page, str(A))).to_contain_text("Cannot answerNo usable VRPs")
    expect(verdicts(page)).to_have_count(0)


def test_old_figures_are_marked_while_the_daemon_is_gone(pair, serve, visit):
    server = serve(pair[0])
    page = visit(server.url, failing_requests=True)
    server.close()
    refresh(page)
    expect(headline(page)).to_have_text("No answer from the daemon")
    expect(page).to_have_title(re.compile("^No answer"))
    expect(page.locator("#pulse")).to_contain_text("last answer")
    expect(page.locator("#banner")).to_contain_text("Not current")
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
        said = page.locator("#health").inner_text() + page.locator("#banner").inner_text()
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

    for place in ("#concerns", "#sources .clamp", "#sources .facts", "#events"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(search(page, "<b>bold</b>")).to_contain_text("<b>bold</b>")
    assert page.locator("img").count() == page.locator("b:text-is('bold')").count() == 0
    assert page.title() != "run"


def test_a_refresh_keeps_focus_selection_and_what_was_typed(pair, serve, visit):
    sup, _, second = pair
    page = visit(serve(sup).url)
    page.fill("#search input", "192.0")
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
    expect(page.locator("#search input")).to_have_value("192.0")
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


def test_routers_and_a_failing_store_are_shown(cache, start, serve, visit, stack, tmp_path, clock):
    (tmp_path / "file").touch()
    source = cache([A])
    sup = start(single(source.source(), persistence=Persistence(path=tmp_path / "file" / "state.db")))
    all_healthy(sup)
    listener = stack.enter_context(sup.serve_rtr("127.0.0.1:0"))
    router = stack.enter_context(socket.create_connection(listener.addresses[0]))
    router.sendall(bytes([1, 2, 0, 0, 0, 0, 0, 8]))  # Reset Query
    assert router.recv(8)
    page = visit(serve(sup).url)

    expect(page.locator("#routers")).to_contain_text(
        f"127.0.0.1:{router.getsockname()[1]}RTR version 1current"
    )
    source.update(add=[B, C])
    caught_up(sup, "cache", source)
    clock.advance(300)
    refresh(page)
    expect(page.locator("#routers")).to_contain_text(re.compile(r"\d+[sm] behind lacks 2 changes"))
    expect(headline(page)).to_have_text("Healthy, with warnings")
    expect(page.locator("#concerns")).to_contain_text(f"Store: {sup.get_status().store_error}")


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
    expect(page.locator("#concerns")).to_contain_text("Config: the files have changes that are not in effect")
    expect(page.locator("#concerns .command")).to_have_text("rpki-supervisor plan")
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
    search(page, str(A))
    expect(verdicts(page).locator(".state")).to_have_text("valid")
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
    expect(page.locator("#concerns")).to_have_text(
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
        expect(page.locator("#health")).to_contain_text("The daemon needs its token")
        expect(headline(page)).to_have_text("Sign in")
        for token, shown in ("other", "The token is wrong"), ("s3cret", "Healthy"):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            expect(page.locator("#health")).to_contain_text(shown)
        page.reload()
        expect(page.locator("#pulse")).to_contain_text("live")
        expect(page.locator("#token-form")).to_be_hidden()
        search(page, A.prefix)
        assert [row["prefix"] for row in downloaded(page, card(page, "ROAs that cover"))] == [A.prefix]
        assert "s3cret" not in page.url


def test_a_comparison_is_never_that_of_another_process(cache, start, stack, visit):
    first, second = cache([A, B]), cache([A, B])
    settings = config(group("main", 1, first.source("alpha")), group("spare", 2, second.source("bravo")))
    running = [start(settings)]
    all_healthy(running[0])
    server = stack.enter_context(HttpServer(lambda: running[-1], HttpService(listen=("127.0.0.1:0",))))
    page = visit(server.url, failing_requests=True)
    expect(page.locator("#agreement")).to_contain_text("2 sources are in agreement on every record")

    # The new process has the same counts of records and of updates as the old one had.
    running[0].close()
    second.update(add=[C], remove=[B])
    all_healthy(successor := start(settings))
    running.append(successor)
    refresh(page)
    expect(page.locator("#agreement")).to_contain_text("1 VRP in bravo, but not in alpha")


def test_a_stalled_comparison_is_marked_and_then_replaced_at_once(cache, start, serve, visit, clock):
    first, second = cache([A]), cache([A])
    sup = start(config(group("main", 1, first.source("alpha")), group("spare", 2, second.source("bravo"))))
    all_healthy(sup)
    page, stalled = visit(serve(sup).url), []
    view = tab(page, "Differences")
    expect(view).to_contain_text("are in agreement")
    clock.advance(300)
    refresh(page)
    expect(view).to_contain_text("alpha 5m, bravo 5m")

    page.route("**/page/differences", lambda route: stalled.append(route), times=1)
    second.update(add=[B])
    caught_up(sup, "bravo", second)
    refresh(page)
    expect(view).to_contain_text(re.compile("Out of date.*were in agreement"))
    page.evaluate(
        "() => { const now = performance.now.bind(performance); performance.now = () => now() + 12e3; }"
    )
    stalled[0].continue_()
    expect(view).to_contain_text("1 VRP in bravo")
    second.update(add=[C])
    expect(view).to_contain_text("2 VRPs in bravo")
    expect(view).not_to_contain_text("Out of date")


def test_a_loss_comes_first_with_its_hold_its_command_and_its_trust_anchor(
    start, serve, visit, tmp_path, clock
):
    def export(name, count):
        roas = [
            {"prefix": vrp.prefix, "maxLength": 24, "asn": vrp.asn, "ta": "north" if n < 1500 else "=south"}
            for n, vrp in enumerate(many(count))
        ]
        (tmp_path / name).write_text(json.dumps({"metadata": {"generated": int(clock.wall())}, "roas": roas}))
        return json_source(name, tmp_path / name)

    sup = start(config(group("main", 1, export("alpha", 2000)), group("spare", 2, export("bravo", 2000))))
    all_healthy(sup)
    clock.advance(10)
    export("alpha", 1500)
    sup.refresh("alpha")
    until(sup, "alpha", held=500)
    page = visit(serve(sup).url)

    concern = page.locator("#concerns li").first
    expect(concern).to_contain_text(re.compile("Loss, on hold: .*=south 500.*left"))
    expect(concern.locator(".command")).to_have_text("rpki-supervisor accept alpha")
    expect(page.locator("#anchors tr")).to_have_text(["Source=southnorth", "alpha01,500", "bravo5001,500"])
    expect(page.locator("#anchors .state")).to_have_text("0")

    concern.get_by_role("link", name="See what alpha lacks").click()
    expect(card(page, "Who has what")).to_contain_text("500 VRPs in bravo, but not in alpha")
    rows = downloaded(page, card(page, "Records"))
    assert [row["prefix"] for row in rows] == [vrp.prefix for vrp in many(2000)[1500:]]
    assert {(row["trust_anchor"], row["held_by"], row["missing_from"]) for row in rows} == {
        ("'=south", "bravo", "alpha")
    }
    page.get_by_role("link", name="Last").click()
    expect(card(page, "Records")).to_contain_text("451 to 500 of 500")
    page.get_by_label("Only this AS or prefix").fill("10.7.0.0/23,")
    page.get_by_role("button", name="Filter").click()
    expect(card(page, "Records").locator("tbody code")).to_have_text(
        ["10.7.0.0/24-24 AS65000", "10.7.1.0/24-24 AS65000"]
    )

    clock.advance(3600)
    tab(page, "Overview")
    expect(page.locator("#concerns")).to_contain_text("Short group: Group main is short")


def test_an_old_date_has_its_year(start, serve, visit, tmp_path, clock):
    """The export is four years old to the day, so without its year it would pass for one of today."""
    now = datetime.fromtimestamp(clock.wall(), UTC)
    then = now.replace(year=now.year - 4)
    path = write_export(tmp_path / "vrps.json", [A], generated=then.timestamp())
    sup = start(single(json_source("alpha", path, max_age=3e8)))
    until(sup, "alpha", state="degraded")
    page = visit(serve(sup).url)
    page.get_by_role("button", name="alpha").click()
    expect(page.locator("#sources .facts")).to_contain_text(f" {then:%Y %H:%M:%S}")


def test_backticks_in_an_error_do_not_make_a_command_to_copy(pair, serve, visit):
    sup, first, _ = pair
    page = visit(serve(sup).url)
    first.reply_with_error(1, "to mend this, run `rpki-supervisor accept alpha; reboot`")
    sup.refresh("alpha")
    expect(page.locator("#events")).to_contain_text("`rpki-supervisor accept alpha; reboot`")
    expect(page.locator(".command")).to_have_count(0)
