"""Search, what-if, watches and the past in Chromium. The tests share one daemon, behind a proxy path."""

import json
import re
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect

from rpki_supervisor import Aspa, Vrp, load_config
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.testing import RtrCache, wait_for_status
from tests.page.reader import card, downloaded, headline, search, tab, verdicts
from tests.support.programs import need
from tests.support.running import A, B, C, all_healthy, caught_up, many

WIDE = Vrp("203.0.112.0/23", 24, 64505)
FILTERED = Vrp("172.16.0.0/16", 16, 64510)
HIJACK = Vrp(B.prefix, 24, 64511)
ASPAS = [Aspa(64496, (64500,)), Aspa(64501, range(65001, 65041))]
SLURM = {
    "slurmVersion": 1,
    "validationOutputFilters": {
        "prefixFilters": [{"asn": 64510, "comment": "<b>ours</b>"}],
        "bgpsecFilters": [],
    },
    "locallyAddedAssertions": {
        "prefixAssertions": [{"prefix": "192.0.2.0/25", "asn": 64499}],
        "bgpsecAssertions": [],
    },
}
CONFIG = """
slurm.files = ["slurm.json"]
[journal]
path = "journal.db"
[groups.main]
priority = 1
sources.alpha = {{ kind = "rtr", host = "127.0.0.1", port = {} }}
[groups.spare]
priority = 2
sources.bravo = {{ kind = "rtr", host = "127.0.0.1", port = {} }}
[service]
http = {{ listen = ["127.0.0.1:0"] }}
rtr = {{ listen = ["127.0.0.1:0"] }}
watch.customers = {{ routes = ["routes.txt"] }}
"""
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A daemon in whose past the ROA of `B` was replaced by that of another AS."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "slurm.json").write_text(json.dumps(SLURM))
    routes = [(vrp.prefix, vrp.asn) for vrp in (A, B, WIDE, *many(60))]
    (folder / "routes.txt").write_text("".join(f"{prefix} {asn}\n" for prefix, asn in routes))
    with ExitStack() as stack:
        alpha, bravo = (
            stack.enter_context(RtrCache([A, B, WIDE, FILTERED, *many(120)], aspas=ASPAS)) for _ in "ab"
        )
        (folder / "rpki.toml").write_text(CONFIG.format(alpha.port, bravo.port))
        daemon = stack.enter_context(Daemon(load_config(folder / "rpki.toml", env={})))
        all_healthy(sup := daemon.supervisor)
        sup.flush()
        alpha.update(add=[HIJACK, C], remove=[B])
        caught_up(sup, "alpha", alpha)
        wait_for_status(sup, lambda status: status.watches["customers"].counts.get("invalid"))
        sup.flush()
        url = stack.enter_context(proxy(f"http://{daemon.components.addresses['http'][0]}/", folder))
        yield SimpleNamespace(url=url, sup=sup)


@contextmanager
def proxy(upstream, folder):
    """Tinyproxy as a reverse proxy, which serves `upstream` under a path that the daemon is never told."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "proxy.conf").write_text(
        f"Listen 127.0.0.1\nPort {port}\nLogLevel Info\nReverseOnly Yes\n"
        f'ReversePath "/noc/rpki/" "{upstream}"\n'
    )
    with (folder / "proxy.log").open("w") as log:
        process = subprocess.Popen(
            [need("tinyproxy"), "-d", "-c", folder / "proxy.conf"], stdout=log, stderr=log
        )
    try:
        while "Accepting connections" not in (folder / "proxy.log").read_text():
            assert process.poll() is None
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}/noc/rpki/"
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def page(site, visit):
    return visit(site.url, failing_requests=True)


def test_a_route_is_explained_however_it_is_pasted(page):
    view = search(page, " 192.0.2.0/25, AS 64496, ")
    expect(verdicts(page)).to_have_text("invalid192.0.2.0/25 AS64496")
    expect(view.locator("tbody tr", has_text="alpha")).to_contain_text("up to /24AS64496is too long")
    expect(view.locator("tbody tr", has_text="local assertion")).to_contain_text("AS64499has another origin")

    search(page, str(WIDE))
    expect(verdicts(page)).to_have_text("valid203.0.112.0/23 AS64505")
    search(page, "192.0.2.0/33 AS64496")
    expect(view).to_contain_text("the length must be 0 to 32")
    expect(verdicts(page)).to_have_count(0)

    search(page, "192.0.2.200 AS64496")
    expect(view).to_contain_text("it was read as 192.0.2.200/32")
    expect(view.locator(".offers li")).to_have_text("192.0.2.0/24 AS64496valid")
    view.locator(".offers a").click()
    expect(verdicts(page)).to_have_text("valid192.0.2.0/24 AS64496")


def test_a_slurm_filter_is_named_once_with_its_comment_as_text(page):
    verdict = search(page, f"{FILTERED.prefix} {FILTERED.asn}").locator(".verdict")
    expect(verdict).to_contain_text("was removed by")
    assert verdict.inner_text().count("<b>ours</b>") == 1


def test_a_result_is_paged_and_can_be_sent_reloaded_and_gone_back_to(site, page, visit):
    search(page, "AS65000")
    listed = card(page, "ROAs of AS65000")
    listed.get_by_role("link", name="Next").click()
    expect(listed).to_contain_text("51 to 100 of 120")
    expect(listed.locator("tbody tr").first).to_contain_text("10.0.50.0/24")
    assert [row["prefix"] for row in downloaded(page, listed)] == [vrp.prefix for vrp in many(120)]

    sent = visit(site.url, page.url.removeprefix(site.url))
    expect(card(sent, "ROAs of AS65000")).to_contain_text("51 to 100 of 120")
    search(page, "10.0.0.0/22")
    expect(card(page, "ROAs inside 10.0.0.0/22").locator("tbody tr")).to_have_count(4)
    page.reload()
    expect(card(page, "ROAs that cover 10.0.0.0/22")).to_contain_text("No ROA covers it")
    page.go_back()
    expect(listed).to_contain_text("51 to 100 of 120")
    expect(page.locator("#search input")).to_have_value("AS65000")


def test_paths_and_whole_lists_of_providers(page):
    view = search(page, "64500 64496")
    expect(view.locator(".verdict")).to_contain_text(
        "validpath 64500 64496AS64496 lists AS64500 as a provider"
    )
    search(page, "64502 64496")
    expect(verdicts(page)).to_have_text("invalidpath 64502 64496")
    expect(card(page, "ASPAs of the ASes")).to_contain_text("AS64496 has the provider AS64500")
    page.get_by_label("Received from").select_option("provider")
    expect(view.locator(".verdict")).to_contain_text("so no ASPA is needed")
    search(page, "54874 {970,945}")
    expect(verdicts(page)).to_have_text("invalidpath 54874 {970,945}")

    search(page, "AS65040")
    customers = card(page, "ASPAs that list AS65040")
    expect(customers.locator("tbody a")).to_have_count(41)
    assert downloaded(page, customers)[0]["providers"].split() == [f"AS{n}" for n in ASPAS[1].providers]


def test_a_what_if_needs_no_route_and_shows_its_effect_on_the_watches(page):
    def suppose(add="", remove="", routes=""):
        for name, text in ("add", add), ("remove", remove), ("routes", routes):
            page.fill(f"[name={name}]", text)
        page.get_by_role("button", name="Show the effect").click()

    view, watch = tab(page, "What if"), card(page, "Effect on watch customers")
    suppose(remove="203.0.112.0/23 AS64505")
    expect(view).to_contain_text(f"Without {WIDE}.")
    expect(watch.locator("tbody")).to_contain_text("valid becomes not foundNo VRP covers the prefix.")
    suppose(add="10.0.0.0/8 AS1", remove="\n".join(map(str, many(55))))
    expect(watch).to_contain_text("55 of its 63 routes would change: 55 valid to invalid.")
    watch.get_by_role("link", name="Next").click()
    expect(watch.locator("tbody tr")).to_have_count(5)

    route, yours = "192.0.2.0/25 AS64496", card(page, "Effect on your routes")
    suppose(add=str(A), routes=route)
    expect(yours).to_contain_text(re.compile("is there already.*stays invalid"))
    suppose(add="192.0.2.0/24-25 AS64496", routes=route)
    expect(yours).to_contain_text("invalid becomes validMatched by 192.0.2.0/24-25 AS64496.")
    for add, remove, said in (
        ("192.0.2.0/24-long AS1", "", "leave out the '-long'"),
        ("192.0.2.0/24", "", "'192.0.2.0/24' is not a ROA: give a prefix and one AS"),
        ("", "192.0.2.0/24-25 AS64496", f"with that max length, only {A}"),
    ):
        suppose(add, remove)
        expect(view.get_by_role("alert")).to_contain_text(said)

    search(page, f"{A.prefix} {A.asn}")
    card(page, "ROAs that cover").get_by_role("link", name="What if removed?").click()
    expect(yours).to_contain_text("valid becomes not found")
    expect(page.locator("[name=remove]")).to_have_value(str(A))


def test_an_invalid_route_leads_to_its_cause_and_to_the_moment_before(page):
    page.locator("#concerns li", has_text="1 of its 63 routes is invalid").get_by_role("link").click()
    invalid = card(page, "Invalid routes of customers")
    expect(invalid.locator("tbody tr")).to_have_text(f"{B.prefix} AS64497No covering VRP authorises AS64497.")
    invalid.locator("tbody a").click()

    periods = page.locator(".periods li")
    expect(periods.first).to_contain_text(f"New data from alpha+ {HIJACK}\N{MINUS SIGN} {B}")
    expect(page.locator(".timeline rect[data-tone=bad]")).to_have_count(1)
    expect(page.locator(".timeline rect[data-tone=good]")).to_have_count(1)
    periods.nth(1).get_by_role("link").click()
    expect(page.locator("#banner")).to_contain_text(re.compile(r"As of \d+ \w+ \d{4} .* not the present"))
    expect(page).to_have_title(re.compile("As of"))
    expect(verdicts(page).locator(".state")).to_have_text("valid")

    expect(tab(page, "Watches")).to_contain_text("No route is invalid")
    expect(tab(page, "Differences")).to_contain_text("not what each source had")
    expect(tab(page, "Past").locator(".figures")).to_contain_text("VRPs124")
    page.get_by_role("link", name="Back to now").click()
    expect(page.locator("#figures")).to_contain_text("VRPs125")
    expect(page.locator("#banner")).to_be_hidden()


def test_a_typed_moment_is_fixed_in_the_address_or_refused_with_the_nearest(page):
    view = tab(page, "Past")
    view.get_by_role("textbox").fill("2001-01-01 03:12")
    page.keyboard.press("Enter")
    expect(view).to_contain_text(re.compile("does not cover 2001-01-01T03:12:00Z.*the nearest moment"))
    expect(page.locator("#banner")).to_be_hidden()
    view.get_by_role("textbox").fill("now")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#past\?at=\d{4}-\d\d-\d\dT[\d:.]+Z$"))
    expect(card(page, "The changes that led up to it")).to_contain_text(f"+ {HIJACK}")


def test_a_moment_that_the_journal_does_not_have_yet_is_shown_once_it_does(site, page):
    too_early = {"error": "data_unavailable", "message": "the journal has nothing later yet"}
    page.route("**/page/moment?*", lambda request: request.fulfill(status=503, json=too_early))
    page.goto(f"{site.url}#past?at=now")
    expect(page.locator("#view")).to_contain_text("nothing later yet")
    page.unroute("**/page/moment?*")
    expect(page.locator("#banner")).to_contain_text("not the present")


def test_the_api_reference_describes_every_request(site, page):
    page.get_by_role("link", name="API reference").click()
    paths = page.request.get(site.url + "openapi.json").json()["paths"]
    titles = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    expect(page.locator("#validate")).to_contain_text("An AS number, or none for an AS_SET.")
    assert titles <= set(page.locator("h2").all_inner_texts())
    targets = page.eval_on_selector_all("a[href^='#']", "links => links.map((link) => link.hash.slice(1))")
    assert set(targets) <= set(page.eval_on_selector_all("[id]", "all => all.map((part) => part.id)"))
    page.get_by_role("link", name="Status page").click()
    expect(headline(page)).to_have_text("Healthy")


@pytest.mark.parametrize("looks", [{}, {**PHONE, "color_scheme": "dark"}], ids=["wide-light", "phone-dark"])
def test_every_view_passes_the_accessibility_checker_and_fits(site, visit, looks):
    page = visit(site.url, **looks)
    for view, last_to_come in (
        ("#overview", "#agreement li"),
        (f"#search?q={B.prefix}+64500+64497", ".timeline"),
        ("#search?q=AS65040", "tbody"),
        ("#differences", "tbody"),
        ("#watches", "tbody"),
        (f"#what-if?remove={A}", "tbody"),
        ("#past?at=now", ".periods"),
        ("docs", "tbody"),
    ):
        page.goto(site.url + view)
        page.locator(f"{last_to_come}:visible").first.wait_for()
        if not page.evaluate("Boolean(window.axe)"):
            page.evaluate(AXE_SCRIPT)
        found = page.evaluate("axe.run({ resultTypes: ['violations'], preload: false })")["violations"]
        assert [(rule["id"], rule["nodes"][0]["html"]) for rule in found] == [], view
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
        if looks:
            assert page.evaluate(TOO_SMALL_TO_TOUCH) == [], view
            assert max(page.evaluate(BANNER_HEIGHTS), default=0) < PHONE["viewport"]["height"] / 4, view


TOO_SMALL_TO_TOUCH = """[...document.querySelectorAll("a, button, input, select, textarea, summary")]
    .map((control) => (control.type === "checkbox" ? control.closest("label") : control))
    .filter((control) => control.checkVisibility())
    .filter((control) => Math.min(control.offsetWidth, control.offsetHeight) < 44)
    .map((control) => control.outerHTML)"""
BANNER_HEIGHTS = "[...document.querySelectorAll('#banner, #health')].map((part) => part.offsetHeight)"


def test_a_pin_is_in_the_headline_with_the_command_that_ends_it(site, page):
    site.sup.pin(duration=600)
    try:
        expect(headline(page)).to_have_text("Pinned")
        expect(page.locator("#concerns li").first).to_contain_text(re.compile(r"Pin: .*\d+m left"))
        expect(page.locator("#concerns .command")).to_have_text("rpki-supervisor unpin")
    finally:
        site.sup.unpin()
