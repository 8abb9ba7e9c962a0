"""The HTTP listener over TLS, and the metrics that tell an operator about certificates and reloads."""

import socket
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib import metadata

import pytest
import urllib3

from rpki_supervisor import (
    ConfigurationError,
    HttpService,
    LiveConfig,
    RemoteClient,
    Tls,
    TransportError,
    Watcher,
)
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.service.http import asgi_server
from tests.support.cli import run
from tests.support.daemons import edit
from tests.support.http import samples
from tests.support.running import A, verdict
from tests.support.secure import Authority

HTTPS = '[service.http]\nlisten = ["127.0.0.1:0"]\ncert_file = "cert.pem"\ntoken = { file = "token" }\n'


def issue(folder, year):
    """Put a certificate of a new authority in place, and return the file of that authority."""
    authority = Authority(folder / str(year))
    leaf = authority.ca.issue_cert("127.0.0.1", not_after=datetime(year, 1, 1, tzinfo=UTC))
    leaf.private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")
    return authority.file


class Https:
    def __init__(self, file, stack):
        file.write_text(file.read_text() + HTTPS)
        (file.parent / "token").write_text("s3cret\n")
        self.first_ca, self._stack = issue(file.parent, 2100), stack
        self.daemon = stack.enter_context(Daemon(LiveConfig(file, env={})))
        self.daemon.supervisor.wait_ready()

    @property
    def address(self):
        return self.daemon.components.addresses["http"][0]

    def client(self, ca, token="s3cret"):
        remote = RemoteClient(f"https://{self.address}", token=token, tls=Tls(ca_file=ca), timeout=5)
        return self._stack.enter_context(remote)

    def metrics(self, ca):
        with urllib3.PoolManager(ca_certs=str(ca), headers={"authorization": "Bearer s3cret"}) as pool:
            return samples(pool.request("GET", f"https://{self.address}/metrics").data)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_renewed_certificate_serves_later_clients_and_a_bad_one_is_refused(file, stack):
    def expiry(ca):
        found = https.metrics(ca)
        year = datetime.fromtimestamp(found["certificate_expiry_timestamp_seconds", "http"], UTC).year
        return year, found["reload_pending",], found["reload_refused",]

    https = Https(file, stack)
    watch = https.client(https.first_ca).watch_routes([A.prefix], [A.asn])
    assert watch.get(10).has_data and expiry(https.first_ca) == (2100, 0, 0)
    ca = issue(file.parent, 2200)
    assert expiry(https.first_ca) == (2100, 1, 0)
    assert [change.path for change in https.daemon.reload().changes] == [("service", "http", "cert_file")]
    assert verdict(https.client(ca), A) == "valid" and expiry(ca) == (2200, 0, 0)
    with pytest.raises(TransportError, match="certificate"):
        https.client(https.first_ca).get_status()

    issue(file.parent, 2020)
    with pytest.raises(ConfigurationError, match=r"service\.http\.cert_file: .*expired"):
        https.daemon.reload()
    assert expiry(ca) == (2200, 1, 1) and run("config", "check", "-c", file).status == 1
    ca = issue(file.parent, 2300)
    assert Watcher(https.daemon.live, settle=0).poll() and expiry(ca) == (2300, 0, 0)
    with pytest.raises(TimeoutError):  # and not ResyncRequired: its connection has lasted
        watch.get(0)


def test_a_changed_token_ends_the_old_one_at_the_reload(file, stack):
    https = Https(file, stack)
    (file.parent / "token").write_text("other")
    assert "other" not in repr(https.daemon.reload())
    assert verdict(https.client(https.first_ca, "other"), A) == "valid"
    with pytest.raises(ConfigurationError, match="bearer token"):
        https.client(https.first_ca).get_status()


@pytest.mark.parametrize("bound", ["HANDSHAKE_SECONDS", "MAX_CONNECTIONS"])
def test_a_stalled_handshake_delays_nobody_and_is_dropped(file, stack, monkeypatch, caplog, bound):
    monkeypatch.setattr(asgi_server, bound, 2)
    https = Https(file, stack)
    address = "127.0.0.1", int(https.address.rpartition(":")[2])
    stalled = [stack.enter_context(socket.create_connection(address, 8)) for _ in range(4)]
    stalled[-1].sendall(b"\x16\x03\x01")
    assert verdict(https.client(https.first_ca), A) == "valid"
    assert stalled[0].recv(1) == b""
    with pytest.raises(TransportError), RemoteClient(f"http://{https.address}") as plain:
        plain.get_status()
    stack.enter_context(socket.create_connection(address, 8))
    https.daemon.close()
    assert [record.message for record in caplog.records if record.name in ("asyncio", "uvicorn.error")] == []


def test_metrics_name_the_release_a_refused_edit_and_a_client_certificate(file, stack):
    https = Https(file, stack)
    assert https.metrics(https.first_ca)["build_info", metadata.version("rpki-supervisor")] == 1
    edit(file, "priority = 1", "priority = 'x'")
    with pytest.raises(ConfigurationError):
        https.daemon.reload()
    assert https.metrics(https.first_ca)["reload_refused",] == 1
    edit(file, "priority = 'x'", "priority = 1")
    assert https.metrics(https.first_ca)["reload_refused",] == 0
    edit(file, "port =", 'tls = { cert_file = "cert.pem" }\nport =')
    https.daemon.reload()
    expiry = https.metrics(https.first_ca)["source_certificate_expiry_timestamp_seconds", "a"]
    assert expiry == datetime(2100, 1, 1, tzinfo=UTC).timestamp()


def test_a_key_needs_its_certificate():
    with pytest.raises(ConfigurationError, match="cert_file: is required with key_file"):
        HttpService(listen=("127.0.0.1:0",), key_file="key.pem")
