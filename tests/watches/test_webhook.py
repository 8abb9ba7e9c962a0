"""Delivery: order, retries, bounds, and what the text may do in a chat."""

import json
import queue
import ssl
from contextlib import ExitStack
from dataclasses import replace

import pytest
import trustme

from rpki_supervisor import Vrp, WatchService
from rpki_supervisor.service.watches import webhook
from rpki_supervisor.service.watches.alerts import Alert
from rpki_supervisor.service.watches.webhook import MAX_ATTEMPTS, Webhook
from rpki_supervisor.testing import wait_for_status
from tests.support.daemons import free_port
from tests.support.running import A, B, single
from tests.support.webhooks import SECRET_PATH, Receiver, steps


@pytest.fixture
def sender(clock, receiver):
    """Start a webhook with the numbers as its alerts. `finish()` waits for the end of its next call."""
    with ExitStack() as undo:

        def sender(*numbers, **fields):
            calls = queue.Queue()
            service = WatchService(**{"id": "mine", "webhook": receiver.hook} | fields)
            hook = Webhook(service, [b"%d" % n for n in numbers], clock, lambda: calls.put(None))
            undo.callback(hook.close, 0)
            hook.finish = lambda: calls.get(timeout=20) or hook.status()
            return hook

        yield sender


def test_retries_keep_the_order_and_honour_retry_after(sender, receiver, clock):
    receiver.replies = [(429, {"Retry_After": 120}), (503, {})]
    hook = sender(1, 2)
    assert (receiver.next(), hook.finish().error) == (1, "the server answered HTTP 429 Too Many Requests")
    clock.advance(119)
    with pytest.raises(queue.Empty):
        receiver.calls.get(timeout=0.1)
    clock.advance(1)
    hook.finish()
    clock.advance(2)
    assert [receiver.next() for _ in range(3)] == [1, 1, 2]
    hook.finish()
    assert hook.finish().delivered == 2
    request = receiver.requests[0]
    assert (request.path, request.headers["content-type"]) == (SECRET_PATH, "application/json")


def test_retry_after_holds_although_the_watch_was_edited_during_the_call(sender, receiver, monkeypatch):
    def edited_meanwhile(service, *rest):
        hook.retune(replace(service, asns=[64496]))
        call(service, *rest)

    hook, call, receiver.replies = sender(), webhook.call_webhook, [(429, {"Retry_After": 120})]
    monkeypatch.setattr(webhook, "call_webhook", edited_meanwhile)
    hook.put(b"1")
    assert (receiver.next(), hook.finish().error) == (1, "the server answered HTTP 429 Too Many Requests")
    with pytest.raises(queue.Empty):
        receiver.calls.get(timeout=0.1)


def test_a_dead_receiver_costs_bounded_tries_and_the_loss_is_counted(sender, clock, caplog):
    hook = sender(1, webhook=f"http://user:s3cr3t@127.0.0.1:{free_port()}{SECRET_PATH}?key=s3cr3t")
    for _ in range(MAX_ATTEMPTS - 1):
        assert hook.finish().queued == 1
        clock.advance(600)
    status = hook.finish()
    assert (status.queued, status.undelivered) == (0, 1)
    assert "was not delivered" in caplog.text
    assert "s3cr3t" not in caplog.text + repr(status)


@pytest.mark.parametrize("status", [302, 404])
def test_a_refusal_or_a_redirect_is_not_tried_again(sender, receiver, status):
    receiver.replies = [(status, {"Location": "/elsewhere"})]
    hook = sender(1, 2)
    hook.finish()
    assert (hook.finish().undelivered, receiver.next(), receiver.next()) == (1, 1, 2)
    assert {request.path for request in receiver.requests} == {SECRET_PATH}


def test_a_full_queue_gives_up_the_oldest_and_a_new_url_gets_the_rest(sender, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "MAX_QUEUED", 3)
    hook = sender(1, webhook=f"http://127.0.0.1:{free_port()}/")
    hook.finish()
    for body in b"2", b"3", b"4", b"5":
        hook.put(body)
    hook.retune(WatchService(id="mine", webhook=receiver.hook))
    assert [receiver.next() for _ in range(3)] == [1, 4, 5]
    assert hook.status().undelivered == 2


def test_https_is_verified(sender, tmp_path):
    ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Receiver(context) as secure:
        assert "certificate" in sender(1, webhook=secure.hook).finish().error
        assert sender(2, webhook=secure.hook, ca_file=tmp_path / "ca.pem").finish().delivered == 1
        assert secure.next() == 2


def test_a_stalled_receiver_delays_nothing_and_its_alerts_outlast_a_restart(
    start, cache, watching, receiver, monkeypatch
):
    monkeypatch.setattr("rpki_supervisor.service.watches.watches._CLOSE_SECONDS", 0)
    upstream = cache([A, B])
    sup = start(single(upstream.source("a")))
    receiver.replies = [(None, {})]
    with watching(sup, request_timeout=600):
        upstream.set(vrps=[Vrp(A.prefix, 24, 1), B])
        stalled = receiver.next()
        upstream.set(vrps=[A, B])
        status = wait_for_status(sup, lambda s: s.watches["mine"].alerts == 2).watches["mine"]
        assert (status.counts["valid"], status.webhook.queued) == (2, 2)
    with watching(sup):
        assert receiver.next() == stalled
        good_news = receiver.next()
    assert (steps(good_news), good_news["level"]) == ([(A.prefix, A.asn, "invalid", "valid")], "info")


def test_outside_text_stays_text_and_the_code_block_stays_whole():
    hostile = "```\n<!channel> @all <https://example.net|a link> &lt;"
    body = json.loads(Alert("a_b_c", "news", (hostile, *["x" * 5000] * 9), True, {"raw": hostile}).to_json())
    head, fence, *details, last = body["text"].splitlines()
    assert (head, fence, last) == ("RPKI watch `a_b_c`: news.", "```", "```")
    assert not set("".join(details)) & set("`<>&@")
    assert "channel" in details[0]
    assert len(body["text"]) < 4000
    assert body["raw"] == hostile
