"""Nothing that clients or the reader of the log do may stop the daemon, and a dead one is not healthy."""

import fcntl
import logging
import os
import resource
import signal
import socket
import sys
import time
from contextlib import ExitStack

import pytest
import urllib3

from rpki_supervisor import AdminClient, ClientConfig, Supervisor
from rpki_supervisor.service.daemon import log
from rpki_supervisor.transports.descriptors import ConnectionTable
from tests.support.cli import run, write_export
from tests.support.daemons import ADMIN, Served, config_text, free_port, status_when
from tests.support.running import A, B, verdict

WITH_FILE_LIMIT = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_NOFILE, (%d, %d))
runpy.run_module("rpki_supervisor", run_name="__main__")
"""
SLOW_UPLOAD = b"POST /api/v1/validate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n"


def router_gets(port, vrp):
    with Supervisor.start(ClientConfig.of(f"rtr://127.0.0.1:{port}")) as router:
        router.wait_ready(30)
        return verdict(router, vrp) == "valid"


def test_a_log_that_nobody_reads_stops_neither_routers_nor_the_shutdown(tmp_path, cache):
    rtr, http, (unread, stderr) = free_port(), free_port(), os.pipe()
    os.write(stderr, bytes(fcntl.fcntl(stderr, fcntl.F_GETPIPE_SZ)))
    words = "-s", cache.url, "--rtr", f"127.0.0.1:{rtr}", "--http", f"127.0.0.1:{http}"
    with open(unread, "rb"), open(stderr, "wb"), Served(tmp_path, *words, stderr=stderr) as served:
        for _ in range(2):  # uvicorn logs each of these by itself
            with socket.create_connection(("127.0.0.1", http), 20) as peer:
                peer.sendall(b"nonsense\r\n\r\n")
                assert peer.recv(12) == b"HTTP/1.1 400"
        assert router_gets(rtr, A)
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(20) == 0


def test_lines_that_do_not_fit_in_the_queue_are_counted(monkeypatch):
    monkeypatch.setattr(log, "MAX_QUEUED_BYTES", 1000)
    ends = os.pipe()
    with open(ends[0], "rb") as reading:
        with open(ends[1], "wb"):
            size = os.write(ends[1], bytes(fcntl.fcntl(ends[1], fcntl.F_GETPIPE_SZ)))
            writer = log.BackgroundWriter(ends[1])
            for number in range(5000):
                writer.write(f"{number}\n")
            assert not writer.finish(0)
            reading.read(size)
            assert writer.finish(20)
        lines = reading.read().decode().splitlines()
    lost = [int(line.split()[5].replace(",", "")) for line in lines if "fell behind" in line]
    assert lines[0] == "0" and lost and len(lines) - len(lost) + sum(lost) == 5000


def test_a_repeated_line_is_cut_short_and_hides_no_other(caplog):
    now = [0]
    repeats, logger = log.RepeatFilter(lambda: now[0]), logging.getLogger("rpki_supervisor.test")
    caplog.handler.addFilter(repeats)
    try:
        for number in range(1020):
            logger.warning("router 2001:db8::%x port %d refused", number, number)
        logger.warning("source a1 failed")
        repeats.summarise()
        assert len(caplog.messages) == 21 and caplog.messages[-1] == "source a1 failed"
        now[0] = 60
        repeats.summarise()
        logger.warning("router 2001:db8::1 port 1 refused")
    finally:
        caplog.handler.removeFilter(repeats)
    assert caplog.messages[21:] == [
        "1,000 more lines like this one were left out: router 2001:db8::3fb port 1019 refused",
        "router 2001:db8::1 port 1 refused",
    ]


def test_idle_clients_of_every_kind_lock_nobody_out(tmp_path):
    rtr, http, admin, export = free_port(), free_port(), free_port(), write_export(tmp_path / "v.json", A)
    file = tmp_path / "rpki.toml"
    file.write_text(f"""
        groups.main.priority = 1
        groups.main.sources.a = {{ kind = "json", location = "v.json", poll_interval = 0.1 }}
        persistence.path = "state.db"
        service.http.listen = ["127.0.0.1:{http}"]
        service.rtr.listen = ["127.0.0.1:{rtr}"]
        [service.admin]
        listen = ["ipc://admin.sock", "tcp://127.0.0.1:{admin}"]
        key_file = "daemon.key"
        paired_keys_file = "paired.toml"
    """)
    assert run("pair", "ops", "-c", file, "-o", tmp_path / "ops.key").status == 0
    command = [sys.executable, "-c", WITH_FILE_LIMIT % (256, 256)]
    with ExitStack() as stack, Served(tmp_path, "-c", file, command=command) as served:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        status_when(served.admin, lambda status: status.ready)
        early = stack.enter_context(Supervisor.start(ClientConfig.of(f"rtr://127.0.0.1:{rtr}")))
        early.wait_ready(30)
        for _ in range(300):
            for port, sent in (http, b""), (http, SLOW_UPLOAD), (rtr, b""), (admin, b""):
                stack.enter_context(socket.create_connection(("127.0.0.1", port), 20)).sendall(sent)
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(tmp_path / "admin.sock"))

        deadline = time.monotonic() + 20
        while len(os.listdir(f"/proc/{served.process.pid}/fd")) > 230:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        write_export(export, A, B)
        with AdminClient(f"tcp://127.0.0.1:{admin}", key_file=tmp_path / "ops.key") as operator:
            status_when(operator, lambda status: status.counts["vrps"] == 2 and not status.store_error)
        assert run("reload", "-c", file).status == 0
        with urllib3.PoolManager(retries=False, timeout=20) as pool:
            assert pool.request("GET", f"http://127.0.0.1:{http}/healthz").status == 200
        assert router_gets(rtr, B)
        assert [source.errors for source in early.get_status().sources.values()] == [0]
    assert "allows only 128 routers" in served.log and served.log.count("\n") < 300


def test_the_daemon_raises_its_soft_limit_on_open_files(tmp_path, file):
    command = [sys.executable, "-c", WITH_FILE_LIMIT % (256, 1000)]
    with Served(tmp_path, "-c", file, command=command) as served:
        assert resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE) == (1000, 1000)


def test_the_oldest_of_the_larger_group_of_connections_makes_way():
    table = ConnectionTable(3)
    for name in "watch", "idle 1", "idle 2", "idle 3":
        table.note(name, busy=name == "watch")
    assert list(table.evict()) == ["idle 1"]
    for name in "idle 2", "idle 3", "newcomer":
        table.note(name, busy=name != "newcomer")
    assert list(table.evict()) == ["watch"] and set(table) == {"idle 2", "idle 3", "newcomer"}


@pytest.mark.parametrize("table", [ADMIN, "[service.http]", "[service.rtr]"], ids=["admin", "http", "rtr"])
def test_monitoring_commands_fail_while_the_daemon_is_dead(tmp_path, file, cache, table):
    def nagios(*words):
        return run("check", "-", "--nagios", "-c", file, *words, stdin=f"{A.prefix} {A.asn}")

    listen = "" if table == ADMIN else f'listen = ["127.0.0.1:{free_port()}"]'
    file.write_text(config_text(cache, table, listen))
    with Served(tmp_path, "-c", file):
        assert nagios().status == run("status", "-c", file).status == 0
    assert nagios().status == 3 and nagios().out.startswith("RPKI UNKNOWN - the daemon is not running")
    for dead in run("status", "-c", file), run("status", "-c", file, "--json"):
        assert (dead.status, dead.out) == (1, "") and "not running" in dead.err and "--direct" in dead.err
    assert nagios("--direct").status == 0 and run("status", "-c", file, "--direct", "--json").json["healthy"]
