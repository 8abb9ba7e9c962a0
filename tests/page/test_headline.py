"""The words that the page and the `status` command share."""

from rpki_supervisor.service.cli.display import show_status
from rpki_supervisor.service.headline import headline_of
from rpki_supervisor.testing import wait_for_status
from tests.support.running import all_healthy, caught_up, many, single


def test_the_status_command_says_what_the_page_says(pair, clock, capsys):
    sup, first, second = pair

    def check(title, rest):
        status = sup.get_status()
        show_status(status)
        assert headline_of(status).title == title
        assert capsys.readouterr().out.startswith(f"{title.lower()}: {rest}")

    check("Healthy", "2 VRPs, 1 ASPA from group main")
    first.stop()
    wait_for_status(sup, lambda status: status.active_group == "spare")
    check("Failed over", "1 VRP from group spare\n  group main is not healthy")
    second.stop()
    wait_for_status(sup, lambda status: not status.healthy)
    check("Degraded", "")
    clock.advance(7200)
    check("No data", "queries are refused")


def test_a_frozen_source_is_listed_once_with_its_command(cache, start, clock):
    stuck, moving = (cache(many(5000), expire=86_400) for _ in range(2))
    sup = start(single(stuck.source("stuck"), moving.source("moving")))
    all_healthy(sup)
    for step in range(1, 7):
        clock.advance(1800)
        moving.update(add=many(5000 + 50 * step)[-50:])
        caught_up(sup, "moving", moving)
    found = headline_of(wait_for_status(sup, lambda status: status.incidents))
    [concern] = found.concerns
    assert (found.title, concern.subject, concern.source) == (
        "Healthy, with warnings",
        "Frozen source",
        "stuck",
    )
    assert "`rpki-supervisor accept stuck`" in concern.action
