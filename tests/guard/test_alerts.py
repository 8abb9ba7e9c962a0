"""The beginning and the end of each kind of incident reach the webhook of a watch."""

from tests.support.running import caught_up, single
from tests.support.stores import table
from tests.support.validators import FULL, HOUR, LASTING, roa, serve, settled, with_spare
from tests.watches.conftest import mine, quick_polls, receiver, watching

__all__ = ["mine", "quick_polls", "receiver", "watching"]


def began(alert):
    return [(i["kind"], i["group"], i["source"], i["count"], i["expected"]) for i in alert["incidents"]]


def test_a_collapse(start, cache, watching, receiver):
    main = cache(FULL)
    sup = settled(start(single(main.source("a"))))
    with watching(sup):
        serve(sup, "a", main, table(3))
        alert = receiver.next()
        assert (began(alert), alert["level"]) == ([("collapse", "main", "a", 3, 50_000)], "warning")
        assert "Source a has collapsed" in alert["text"] and "rpki-supervisor accept a" in alert["text"]
        serve(sup, "a", main, table(4))  # this is no news
        serve(sup, "a", main, FULL)
        alert = receiver.next()
    assert (began(alert), alert["ended_incidents"]) == ([], [{"kind": "collapse", "id": "a"}])
    assert "The collapse of source a is over." in alert["text"]


def test_a_frozen_source(start, cache, clock, watching, receiver):
    main, spare = cache(FULL, **LASTING), cache(FULL, **LASTING)
    sup = settled(start(with_spare(main, spare)))
    with watching(sup):
        for number in range(3):
            clock.advance(1800)
            spare.update(add=[roa(number)])
            caught_up(sup, "b", spare)
        clock.advance(1800)
        alert = receiver.next()
        assert began(alert) == [("frozen", "main", "a", 50_000, 50_003)]
        assert (alert["group"], alert["previous_group"], alert["level"]) == ("spare", "main", "warning")
        assert "Source a is frozen" in alert["text"] and "Restart the validator" in alert["text"]
        main.update(add=[roa(0)])
        alert = receiver.next()
    assert (began(alert), alert["ended_incidents"]) == ([], [{"kind": "frozen", "id": "a"}])


def test_a_short_group_that_does_not_answer(start, cache, clock, watching, receiver):
    main, spare = cache(FULL, **LASTING), cache(FULL, **LASTING)
    sup = settled(start(with_spare(main, spare)))
    with watching(sup):
        for lost in (400, 800, 1200):
            clock.advance(HOUR + 1)
            serve(sup, "b", spare, FULL.page(lost, len(FULL)))
        alert = receiver.next()
        assert (began(alert), alert["level"]) == ([("short", "spare", None, 48_800, 50_000)], "warning")
        assert "Group spare is short" in alert["text"] and "partial = true" in alert["text"]
        serve(sup, "b", spare, FULL)
        alert = receiver.next()
    assert (began(alert), alert["ended_incidents"]) == ([], [{"kind": "short", "id": "spare"}])
