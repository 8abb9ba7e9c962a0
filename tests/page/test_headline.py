"""The words that the page and the `status` command share."""

from rpki_supervisor.service.cli.display import show_status
from rpki_supervisor.service.headline import headline_of
from rpki_supervisor.testing import wait_for_status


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
