"""Small sets of records, and short ways to configure and steer a running supervisor."""

import json
import os
import threading
from dataclasses import replace

from rpki_supervisor import ClientConfig, Group, JsonSource, Payload, Vrp
from rpki_supervisor.testing import wait_for_status

A = Vrp("192.0.2.0/24", 24, 64496)
B = Vrp("198.51.100.0/24", 24, 64497)
C = Vrp("2001:db8::/32", 48, 64498)


def many(count):
    return [Vrp(f"10.{n >> 8}.{n & 255}.0/24", 24, 65000) for n in range(count)]


def verdict(answerer, vrp):
    """The verdict on the route that `vrp` authorises."""
    return answerer.validate(vrp.prefix, vrp.asn).value


def group(id, priority, *sources, **fields):
    return Group(id=id, priority=priority, sources=sources, **fields)


def config(*groups, **fields):
    return ClientConfig(groups=groups, **fields)


def single(*sources, **fields):
    return config(group("main", 1, *sources), **fields)


def apply(sup, new=None, *, transports=None, readers=None, handover=None, **fields):
    """Commit `new`, or the current config with other `fields`."""
    current, revision = sup.get_config()
    new = replace(current if new is None else new, **fields)
    return sup.apply_config(
        new, expected_revision=revision, transports=transports, readers=readers, handover=handover
    )


def until(sup, source_id, **wanted):
    """Wait until a source's status has these values, and return it."""

    def reached(status):
        return all(getattr(status.sources[source_id], name) == value for name, value in wanted.items())

    return wait_for_status(sup, reached).sources[source_id]


def all_healthy(sup):
    return wait_for_status(sup, lambda s: all(x.healthy and x.activity == "idle" for x in s.sources.values()))


def caught_up(sup, source_id, cache):
    return until(sup, source_id, serial=cache.serial, session=cache.session_id, activity="idle")


def write_export(path, vrps, generated=None, modified=None):
    roas = [
        {"prefix": v.prefix, "maxLength": v.max_length, "asn": v.asn}
        | ({"expires": v.expires} if v.expires else {})
        for v in vrps
    ]
    metadata = {} if generated is None else {"metadata": {"generated": int(generated)}}
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({**metadata, "roas": roas}))
    if modified is not None:
        os.utime(draft, (modified, modified))
    draft.replace(path)
    return path


def json_source(id, path, vrps=None, **fields):
    if vrps is not None:
        write_export(path, vrps)
    return JsonSource(id=id, location=path, **fields)


def poll(sup, source_id):
    """Have a JSON source poll a changed or failing document, and wait for the outcome."""
    before = sup.get_status().sources[source_id]
    sup.refresh(source_id)

    def done(status):
        now = status.sources[source_id]
        return now.updates + now.errors > before.updates + before.errors and now.activity != "fetching"

    return wait_for_status(sup, done).sources[source_id]


class GatedReader:
    """A reader that returns `vrps` once it is let through."""

    def __init__(self, vrps=(A,)):
        self.vrps, self.entered, self.proceed = vrps, threading.Semaphore(0), threading.Event()

    def read(self, data):
        self.entered.release()
        assert self.proceed.wait(60)
        return Payload(vrps=self.vrps)


class Detour:
    """Holds back the messages to the supervisor actor that `wanted` picks, until `deliver`."""

    def __init__(self, sup, wanted):
        context = sup.engine.context
        self._send, self._wanted = context.report, wanted
        self.held, self._changed = [], threading.Condition()
        context.report = self._report

    def _report(self, message):
        with self._changed:
            if self._wanted(message):
                self.held.append(message)
                self._changed.notify_all()
                return
        self._send(message)

    def wait_for(self, kind):
        with self._changed:
            assert self._changed.wait_for(lambda: any(isinstance(m, kind) for m in self.held), 10), kind

    def deliver(self, *, and_hold_more=False):
        """Send what was held, and return it."""
        with self._changed:
            held, self.held = self.held, []
            if not and_hold_more:
                self._wanted = lambda message: False
            for message in held:
                self._send(message)
        return held
