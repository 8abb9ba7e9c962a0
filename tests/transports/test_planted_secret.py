"""A credential appears in nothing that a supervisor shows, whether its source works or fails."""

import json
import logging
import traceback
from base64 import b64encode
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import PrivateFormat

from rpki_supervisor import JsonSource, RpkiError, Ssh, SshCredentials, Supervisor, Tls, TransportError
from rpki_supervisor.testing import wait_for_status
from tests.support.connecting import config_of, source_at
from tests.support.secure import HOST, PASSWORD, over_tls, refusing_port, serving, write_key

FORMS = (PASSWORD, b64encode(f"user:{PASSWORD}".encode()).decode())
EXPORT = json.dumps({"roas": [{"prefix": "192.0.2.0/24", "maxLength": 24, "asn": 64496}]})


def leak(*_):
    raise RuntimeError(f"could not use {PASSWORD}")


def leak_on_purpose(source, timeout):
    raise TransportError(f"could not use {source.ssh.password.reveal()}")


def answering(reply):
    """An HTTP server's reply, in which ECHO stands for the whole request, credentials and all."""

    def handle(peer):
        request = b""
        while b"\r\n\r\n" not in request and (data := peer.recv(4096)):
            request += data
        peer.sendall(reply.encode().replace(b"ECHO", b" ".join(request.split())))

    return handle


def web_sources(port, scheme="http", secret=PASSWORD, **fields):
    place = f"{HOST}:{port}/vrps.json"
    return [
        JsonSource(id="a", location=f"{scheme}://user:{secret}@{place}", **fields),
        JsonSource(id="a", location=f"{scheme}://{place}?token={secret}", **fields),
        JsonSource(id="a", location=f"{scheme}://{place}", headers={"X-Key": f"Bearer {secret}"}, **fields),
    ]


def assert_keeps_secret(sources, caplog, *, works, transports=None):
    caplog.set_level(logging.DEBUG)
    config = config_of(*(replace(source, id=f"s{n}") for n, source in enumerate(sources)))
    shown = [config]

    def attempt(call, *args, **options):
        try:
            shown.append(call(*args, **options))
        except (RpkiError, TimeoutError) as error:
            while error is not None:
                shown.extend([error, *traceback.format_exception(error)])
                error = error.__context__

    def settled(status):
        return all(source.usable or source.last_error for source in status.sources.values())

    with Supervisor.start(config_of()) as supervisor, supervisor.subscribe() as events:
        revision = supervisor.get_config().revision
        shown.append(supervisor.plan_config(config, transports=transports))
        shown.append(supervisor.apply_config(config, expected_revision=revision, transports=transports))
        status = wait_for_status(supervisor, settled)
        assert {id: source.usable for id, source in status.sources.items()} == dict.fromkeys(
            config.sources, works
        )
        attempt(supervisor.wait_ready, timeout=0.01)
        attempt(supervisor.explain, "192.0.2.0/24", 64496)
        attempt(supervisor.apply_config, config, expected_revision=revision)
        shown += [supervisor, supervisor.get_config(), supervisor.snapshot, status, status.to_dict()]
        shown.append(supervisor.apply_config(config_of(), expected_revision=status.config_revision))
        shown.append(events.get(timeout=10))
        while not isinstance(shown[-1], str | Exception):
            attempt(events.get, timeout=0)
    assert caplog.records
    for text in [caplog.text, *(f"{item} {item!r}" for item in shown)]:
        assert not any(form in text for form in FORMS), text


@pytest.fixture
def locked_key(keys, tmp_path):
    return write_key(tmp_path / "key", keys.user.key, PrivateFormat.OpenSSH, PASSWORD)


def test_working_sources(stayrtr, ca, keys, locked_key, caplog):
    ssh = Ssh(host_keys=(keys.host.line,), password=PASSWORD)
    tls = Tls(ca_file=ca.file, key_password=PASSWORD, **vars(ca.issue(HOST, password=PASSWORD)))
    reply = answering(f"HTTP/1.1 200 OK\r\nContent-Length: {len(EXPORT)}\r\n\r\n{EXPORT}")
    with serving(over_tls(ca.server_context(HOST, clients=ca), reply)) as port:
        logins = [
            ssh,
            replace(ssh, password=None, key_file=locked_key, key_password=PASSWORD),
            replace(ssh, password=None, credential_provider=lambda: SshCredentials(password=PASSWORD)),
        ]
        sources = [source_at(stayrtr.ssh_port, ssh=login) for login in logins]
        sources += [source_at(stayrtr.tls_port, tls=tls), *web_sources(port, "https", tls=tls)]
        assert_keeps_secret(sources, caplog, works=True)


def test_failing_logins_providers_and_factories(stayrtr, keys, locked_key, caplog):
    ssh = Ssh(host_keys=(keys.host.line,), password=PASSWORD + "x")
    provided = [leak, lambda: SshCredentials(private_key=locked_key.read_text(), key_password=PASSWORD + "x")]
    sources = [source_at(stayrtr.ssh_port, ssh=ssh)] * 3
    sources += [source_at(stayrtr.ssh_port, ssh=replace(ssh, credential_provider=call)) for call in provided]
    sources += [source_at(stayrtr.tls_port, tls=Tls(context_provider=leak))]
    sources += web_sources(stayrtr.tls_port, "https", tls=Tls(context_provider=leak))
    transports = {"s0": SimpleNamespace(connect=leak), "s1": SimpleNamespace(connect=leak_on_purpose)}
    assert_keeps_secret(sources, caplog, works=False, transports=transports)


def test_web_servers_that_fail_or_repeat_the_request(caplog):
    replies = [
        "HTTP/1.1 401 ECHO\r\n\r\nECHO",
        "HTTP/1.1 200 OK\r\n\r\nECHO",
        "HTTP/1.1 200 OK\r\nECHO\r\nContent-Length: 999\r\n\r\n",
        "ECHO\r\n",
    ]
    with ExitStack() as stack:
        ports = [stack.enter_context(serving(answering(reply))) for reply in replies]
        ports.append(stack.enter_context(refusing_port()))
        assert_keeps_secret([source for port in ports for source in web_sources(port)], caplog, works=False)


@pytest.mark.parametrize("rest", ["", "-too-long-to-be-quoted-whole" * 20])
def test_a_skipped_record_that_repeats_the_credential(caplog, rest):
    rows = [{"prefix": f"10.0.{n}.0/24", "maxLength": 24, "asn": 1} for n in range(200)]
    body = json.dumps({"roas": [*rows, {"prefix": PASSWORD + rest, "maxLength": 24, "asn": 1}]})
    with serving(answering(f"HTTP/1.1 200 OK\r\n\r\n{body}")) as port:
        assert_keeps_secret(web_sources(port, secret=PASSWORD + rest), caplog, works=True)
