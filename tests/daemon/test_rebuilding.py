import json
import socket
import ssl
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.request import ProxyHandler, build_opener

import pytest
import trustme

from rpki_supervisor import (
    AdminClient,
    AdminService,
    ClientConfig,
    ClosedError,
    ConfigurationError,
    LiveConfig,
    NotPairedError,
    NotRunningError,
    PatchConfig,
    PersistenceError,
    ResyncRequired,
    Supervisor,
    TransportError,
    Watcher,
    open_journal,
    pair,
)
from rpki_supervisor.service.daemon.components import Components
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.service.daemon.process import serve
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import wait_for_status
from tests.support.daemons import ADMIN, config_text, edit, free_port, records
from tests.support.running import A, B, apply, verdict

QUEUED = ("queued_for_reload", "daemon_reload_required")
KEYS = 'key_file = "daemon.key"\npaired_keys_file = "paired.toml"\n'


def table(name, *ports):
    return f"[service.{name}]\nlisten = {json.dumps([f'127.0.0.1:{port}' for port in ports])}\n"


def http_status(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/api/v1/status", timeout=20) as reply:
        return json.load(reply)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, file, cache):
    def start(*tables, top="", **options):
        file.write_text(config_text(cache, ADMIN, *tables, top=top))
        daemon = stack.enter_context(Daemon(LiveConfig(file, env={}, **options), **options))
        daemon.supervisor.wait_ready()
        return daemon, stack.enter_context(AdminClient(f"ipc://{file.parent}/admin.sock", timeout=30))

    return start


@pytest.fixture
def router(stack):
    def router(port):
        router = stack.enter_context(Supervisor.start(ClientConfig.of(f"rtr://127.0.0.1:{port}")))
        router.wait_ready()
        return router

    return router


def test_a_patch_queues_what_a_reload_then_applies(start, cache):
    daemon, admin = start()
    port, revision = free_port(), admin.get_config().revision
    changes = {"service.http.listen": [f"127.0.0.1:{port}"], "groups.main.sources.a.query_timeout": 5}
    receipt = admin.ask(PatchConfig(changes, revision))
    assert [change.path for change in receipt.queued] == [("service", "http")] and receipt.changed
    status = admin.get_status()
    assert status.pending_reload and records(status)["service.http"] == QUEUED
    assert admin.plan_reload().changes == receipt.queued and "http" not in daemon.components.addresses

    assert admin.reload().config_revision == revision.next()
    status = admin.get_status()
    assert not status.pending_reload and records(status)["service.http"] == ("applied_live", None)
    assert len(status.ledger.records) == 2 and cache.connections == 1
    assert [record["path"] for record in http_status(port)["ledger"]["records"]] == [["service", "http"]]
    assert not admin.reload().changed


def test_applying_a_config_leaves_the_listeners_alone(start):
    port = free_port()
    daemon, admin = start(table("http", port))
    addresses = daemon.components.addresses
    admin.apply_config(ClientConfig(), expected_revision=admin.get_config().revision)
    assert daemon.components.addresses == addresses and http_status(port)["sources"] == {}


def test_routers_stay_through_a_new_allow_list_and_through_reloads_that_fail(start, router, file, stack):
    port = free_port()
    _, admin = start(table("rtr", port))
    router(port)
    busy = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    (before,) = admin.get_status().routers
    text = file.read_text() + 'allow = ["127.0.0.0/8"]\n'
    file.write_text(text)
    assert admin.reload().changed
    changed = text.replace("= 30", "= 31")
    for broken, error in (
        (changed.replace(f':{port}"', f':{port}", "127.0.0.1:{busy}"'), TransportError),
        (changed + 'tls_listen = ["127.0.0.1:0"]\ncert_file = "missing.pem"', ConfigurationError),
        (changed + table("http", busy), TransportError),
    ):
        file.write_text(broken)
        with pytest.raises(error):
            admin.reload()
        status = admin.get_status()
        assert status.config_revision.revision == 1 and status.pending_reload
        assert records(status)["startup_timeout"] == ("rejected", error.code)
        assert [(each.port, each.connected_at) for each in status.routers] == [
            (before.port, before.connected_at)
        ]


def test_listeners_move_grow_and_go(start, router, file, cache):
    first, second, web = free_port(), free_port(), free_port()
    daemon, admin = start(table("rtr", first), table("http", web))
    for ports in (first, second), (second,):
        file.write_text(config_text(cache, ADMIN, table("rtr", *ports)))
        admin.reload()
        assert verdict(router(second), A) == "valid"
    assert set(daemon.components.addresses) == {"rtr", "admin"}
    for port in first, web:
        socket.create_server(("127.0.0.1", port)).close()


def test_a_listener_that_had_moved_goes_back_when_a_later_one_fails(start, file, cache, stack, monkeypatch):
    monkeypatch.setattr(
        Components, "check", lambda self, service: None
    )  # as if the port were taken just after it
    web = free_port()
    daemon, admin = start(table("http", web))
    addresses = daemon.components.addresses
    busy = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    moved = ADMIN.replace("admin.sock", "other.sock")
    file.write_text(config_text(cache, moved, table("http", free_port()), table("rtr", busy)))
    with pytest.raises(TransportError, match="address already in use"):
        admin.reload()
    assert daemon.components.addresses == addresses and http_status(web)["ready"]
    assert not (file.parent / "other.sock").exists()


def test_the_admin_channel_answers_the_reload_that_moves_it(start, file):
    _, admin = start()
    edit(file, "admin.sock", "other.sock")
    assert admin.reload().changed
    with AdminClient(admin.address.replace("admin.sock", "other.sock")) as moved:
        assert moved.get_status().ready
    with AdminClient(admin.address) as old, pytest.raises(NotRunningError):
        old.get_status()


def test_a_new_daemon_key_takes_over_the_same_port(start, file, tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    for name in "daemon", "next":
        files = {"key_file": tmp_path / f"{name}.key", "paired_keys_file": tmp_path / "paired.toml"}
        pair(AdminService(listen=(address,), **files), name, tmp_path / f"for-{name}.key")
    _, local = start()
    edit(file, '.sock"]\n', f'.sock", "{address}"]\n{KEYS}')
    local.reload()
    edit(file, "daemon.key", "next.key")
    with AdminClient(address, key_file=tmp_path / "for-daemon.key") as old:
        assert old.reload().changed
        assert old._link._sockets[1].poll(10_000), "the old listener should hang up"
        with pytest.raises(NotPairedError):
            old.get_status()
    with AdminClient(address, key_file=tmp_path / "for-next.key") as new:
        assert new.get_status().ready


def test_a_restart_only_field_rebuilds_the_supervisor_under_its_listeners(start, router, cache):
    port, web = free_port(), free_port()
    _, admin = start(table("rtr", port), table("http", web))
    downstream, before = router(port), admin.get_config().revision
    receipt = admin.ask(PatchConfig({"clock_tolerance": 1, "startup_timeout": 31}, before))
    config = admin.get_config().config
    assert (config.clock_tolerance, config.startup_timeout, len(receipt.queued)) == (300, 31, 1)
    assert records(admin.get_status())["clock_tolerance"] == QUEUED
    with admin.events() as events:
        receipt = admin.reload()
        with pytest.raises(ResyncRequired):
            events.get(10)
    status = admin.get_status()
    assert status.config_revision == receipt.config_revision and status.config_revision.epoch != before.epoch
    assert status.ready and not (status.ledger.records or status.pending_reload or status.differs_from_files)
    assert admin.get_config().config.clock_tolerance == 1
    assert http_status(web)["config_revision"]["epoch"] == status.config_revision.epoch
    cache.update(add=[B])
    (source,) = wait_for_status(downstream, lambda s: s.counts.get("vrps") == 2).sources.values()
    assert source.errors == 0
    assert len(admin.get_status().routers) == 1


def test_a_rebuilt_supervisor_takes_over_the_store_and_the_routers(start, file, cache, router):
    port = free_port()
    daemon, admin = start(table("rtr", port), '[persistence]\npath = "state.db"\nmode = "required"\n')
    router(port)
    (connected,) = admin.get_status().routers
    before = admin.get_config().revision
    cache.stop()
    edit(file, "= 30", "= 30\nclock_tolerance = 1")
    after = admin.reload().config_revision
    assert after.store_id == before.store_id and after.epoch != before.epoch
    assert verdict(admin.snapshot(), A) == "valid" and daemon.supervisor.flush() == after
    assert [(each.port, each.serial) for each in admin.get_status().routers] == [
        (connected.port, connected.serial)
    ]


def test_the_old_supervisor_stays_if_the_new_cannot_start(start, file, cache):
    daemon, admin = start()
    old = daemon.supervisor
    edit(file, "= 30", '= 30\npersistence = { path = "rpki.toml/state.db", mode = "required" }')
    with pytest.raises(PersistenceError):
        admin.reload()
    assert daemon.supervisor is old and verdict(old, A) == "valid" and cache.connections == 1
    assert apply(old, startup_timeout=1).changed


def test_a_store_that_does_not_work_is_not_made_required(start, file):
    (file.parent / "state.db").mkdir()
    daemon, admin = start('[persistence]\npath = "state.db"\n')
    old = daemon.supervisor
    file.write_text(file.read_text() + 'mode = "required"\n')
    with pytest.raises(PersistenceError):
        admin.reload()
    assert daemon.supervisor is old and old.get_status().ready


def test_the_old_config_runs_again_if_its_successor_fails_on_the_same_store(start, file, router, monkeypatch):
    port, real = free_port(), Supervisor.start
    daemon, admin = start(table("rtr", port), '[persistence]\npath = "state.db"\n')

    def failing(config):
        if config.clock_tolerance == 1:
            raise PersistenceError("the disk is gone")
        return real(config)

    monkeypatch.setattr(daemon.components, "_new_supervisor", failing)
    edit(file, "= 30", "= 30\nclock_tolerance = 1")
    with pytest.raises(PersistenceError):
        admin.reload()
    assert admin.get_config().config.clock_tolerance == 300 and admin.get_status().pending_reload
    assert daemon.supervisor.flush() == admin.get_config().revision
    assert verdict(router(port), A) == "valid"


def test_the_process_ends_with_the_cause_when_its_supervisor_dies(file):
    def doomed():
        daemon = Daemon(LiveConfig(file, env={}))
        threading.Timer(0.2, daemon.components.engine._died, ["view builder", MemoryError()]).start()
        return daemon

    with pytest.raises(ClosedError, match="view builder failed: MemoryError"):
        serve(doomed, watch_interval=None, handover=None)
    assert not (file.parent / "admin.sock").exists()


def test_a_listener_with_a_bad_security_setting_stops_the_start_or_is_left_off(start, file, router):
    port = free_port()
    bad = table("rtr", port) + 'tls_listen = ["127.0.0.1:0"]\ncert_file = "missing.pem"\n'
    with pytest.raises(ConfigurationError, match="cert_file"):
        start(bad)
    assert not (file.parent / "admin.sock").exists()
    daemon, admin = start(bad, allow_degraded=True)
    edit(file, "= 30", "= 31")
    assert admin.reload().changed and "rtr" not in daemon.components.addresses
    (off,) = admin.get_status().left_off
    assert off.path == ("service", "rtr") and "cert_file" in off.problems[0]
    edit(file, bad, table("rtr", port))
    admin.reload()
    assert admin.get_status().left_off == () and verdict(router(port), A) == "valid"


def test_requests_are_answered_while_the_store_changes_hands(start, file, monkeypatch):
    web, real, answers = free_port(), Supervisor.start, []
    daemon, admin = start(table("http", web), '[persistence]\npath = "state.db"\nmode = "required"\n')

    def asking_first(config):
        with AdminClient(admin.address) as other:
            answers.extend([verdict(other.snapshot(), A), http_status(web)["ready"]])
        return real(config)

    monkeypatch.setattr(daemon.components, "_new_supervisor", asking_first)
    edit(file, "= 30", "= 30\nclock_tolerance = 1")
    assert admin.reload().changed and answers == ["valid", True]


def test_http_status_notices_an_edit_that_nothing_watches(start, file):
    web = free_port()
    daemon, _ = start(table("http", web))
    edit(file, "= 30", "= 31")
    assert http_status(web)["pending_reload"] and daemon.supervisor.get_config().config.startup_timeout == 30
    edit(file, "= 31", "= 30")
    assert not http_status(web)["pending_reload"]


def test_a_certificate_renewed_in_place_serves_later_routers(start, router, file):
    def renew():
        ca = trustme.CA()
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        return ca

    def greet(ca):
        ca.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        with socket.create_connection(("127.0.0.1", secure), 20) as plain:
            context.wrap_socket(plain, server_hostname="127.0.0.1").close()

    pem, port, secure = file.parent / "cert.pem", free_port(), free_port()
    renew()
    daemon, admin = start(table("rtr", port) + f'tls_listen = ["127.0.0.1:{secure}"]\ncert_file = "cert.pem"')
    router(port)
    (before,) = admin.get_status().routers
    ca = renew()
    receipt = admin.reload()
    greet(ca)
    assert [change.path for change in receipt.changes] == [("service", "rtr", "cert_file")]
    assert not admin.get_status().pending_reload and not admin.reload().changed

    pem.write_text("half of it")
    with pytest.raises(ConfigurationError, match="cert_file"):
        admin.reload()
    greet(ca)
    ca = renew()
    assert Watcher(daemon.live, settle=0).poll()
    greet(ca)
    assert before.port in [each.port for each in admin.get_status().routers]


def test_a_refused_edit_restarts_no_listener(start, file, cache, stack):
    web, port = free_port(), free_port()
    _, admin = start(table("http", web), table("rtr", port))
    busy = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    browser = stack.enter_context(closing(HTTPConnection("127.0.0.1", web, timeout=20)))
    browser.connect()
    changed = config_text(cache, ADMIN, table("http", web) + "normal_lag = 5", table("rtr", port))
    for broken, error, attempts in (
        (changed.replace(f':{port}"', f':{busy}"'), TransportError, [admin.reload, admin.plan_reload]),
        (changed + 'tls_listen = ["127.0.0.1:0"]\ncert_file = "no.pem"', ConfigurationError, [admin.reload]),
        (
            changed + '[persistence]\npath = "rpki.toml/db"\nmode = "required"',
            PersistenceError,
            [admin.reload],
        ),
    ):
        file.write_text(broken)
        for attempt in attempts:
            with pytest.raises(error):
                attempt()
            browser.request("GET", "/readyz")
            assert json.load(browser.getresponse())["ready"]


def test_a_rebuild_keeps_the_pin_and_hands_over_the_journal(start, file, cache):
    daemon, admin = start('[journal]\npath = "journal.db"\n')
    until = admin.pin().pinned_until
    cache.set(vrps=[B])
    file.write_text("clock_tolerance = 7\n" + file.read_text())
    before = daemon.supervisor
    admin.reload()
    assert daemon.supervisor is not before and verdict(daemon.supervisor, A) == "valid"
    assert admin.get_status().pinned_until == pytest.approx(until, abs=1)
    daemon.supervisor.flush()
    journal = open_journal(file.with_name("journal.db"))
    assert [part.ending for part in journal.coverage()] == ["stopped", "open"]
    assert set(journal.snapshot().vrps) == set(daemon.supervisor.snapshot().vrps)


def test_routers_are_admitted_before_the_api_can_say_that_the_daemon_is_ready(start, monkeypatch):
    rtr_port, admitted, start_http = free_port(), [], HttpServer.__init__

    def probe_first(*arguments):
        with socket.socket() as router:
            admitted.append(router.connect_ex(("127.0.0.1", rtr_port)) == 0)
        start_http(*arguments)

    monkeypatch.setattr(HttpServer, "__init__", probe_first)
    start(table("http", 0), table("rtr", rtr_port))
    assert admitted == [True]
