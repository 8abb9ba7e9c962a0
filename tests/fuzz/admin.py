"""Admin requests, as raw bytes or as JSON to be packed: each gets a result or one of our own errors."""

import json
import re
from contextlib import contextmanager, suppress
from functools import cache

from rpki_supervisor import ClientConfig, ConfigurationError, RpkiError, Supervisor
from rpki_supervisor.model.packing import pack
from rpki_supervisor.remote.admin_requests import Requests
from rpki_supervisor.remote.admin_wire import unpack_reply
from rpki_supervisor.state.config_changes import ApplyConfig

WORDS = [
    *(b"null", b"true", b"[]", b"{}", b"-1", b"1e999", b"NaN", b'"<unchanged>"', b"\\u0000", b"9" * 19),
    *(b'"tls":{},', b'"ssh":{},', b'"limits":{},', b'"persistence":{},', b'"handover":1,', b'"source":"a",'),
]
# A config names files, and the fuzzer is to read none outside its own folder.
LEAVES_FOLDER = re.compile(rb"[^\w:/]/|:/\w|~|\.\.|\\u00[27]")


class Planning(Requests):
    """Commits nothing, since a made-up config names hosts that are not ours to connect to."""

    def _commit(self, change):
        if isinstance(change, ApplyConfig):
            return self._engine().plan(change)
        raise ConfigurationError("there is no file to patch")


@cache
def supervisor():
    return Supervisor.start(ClientConfig())


@contextmanager
def running():
    with supervisor():
        yield
    supervisor.cache_clear()


def seeds():
    sources = {
        "a": {"kind": "rtr", "host": "127.0.0.1", "port": 1, "query_timeout": 1.5},
        "b": {"kind": "json", "location": "https://a.example/v", "headers": {"a": "b"}, "max_age": 60},
    }
    config = {"groups": {"g": {"priority": 1, "sources": sources}}, "required": ["vrps"]}
    for request in (
        ["plan", {"config": config, "handover": 1.0}],
        ["apply", {"config": {"groups": {}, "limits": {"max_records": 5}}, "revision": "NOW"}],
        ["plan", {"config": {"groups": {}, "slurm": {"files": [], "rules": {"slurmVersion": 1}}}}],
        ["patch", {"changes": [[["limits", "max_parses"], 4]], "revision": "NOW"}],
        ["next_event", {"feed": "a", "wait": 0.0}],
        *([name, {}] for name in ("get_config", "get_status", "snapshot", "subscribe", "reload")),
    ):
        yield json.dumps(request, separators=(",", ":")).encode()
        yield pack("admin request", request)


def check(data):
    if LEAVES_FOLDER.search(data):
        return
    revision = str(supervisor().get_config().revision)
    with suppress(ValueError, OverflowError, RecursionError):
        data = pack("admin request", json.loads(data.replace(b"NOW", revision.encode())))
    requests = Planning(lambda: supervisor().engine)
    reply, _ = requests.answer(data, "a test")
    requests.drop_subscribers()
    try:
        unpack_reply(reply)
    except RpkiError as error:
        assert type(error) is not RpkiError, error  # the answer to an exception that nobody expected
