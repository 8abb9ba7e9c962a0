"""A full sync over TLS, and over SSH through OpenSSH, against plain TCP. The servers share the machine."""

import time
from collections.abc import Callable, Iterator
from unittest.mock import patch

import trustme

from benchmarks.measure import PATIENCE, Probe, Row, if_installed
from benchmarks.processes import find
from benchmarks.replay import Replay
from benchmarks.workload import Workload, first_answer
from rpki_supervisor import ClientConfig, Group, RtrSource, Ssh, Supervisor, Tls
from rpki_supervisor.rtr.rtr_client import Action, RtrClient
from tests.support.secure import SshKey, openssh


def after_connecting(config: ClientConfig, probe: Probe) -> float:
    """Seconds from the first bytes of the response to the first answer."""
    received, arrivals = RtrClient.received, []

    def noting_the_time(client: RtrClient, data: bytes, now: float) -> list[Action]:
        arrivals.append(time.perf_counter())
        return received(client, data, now)

    with patch.object(RtrClient, "received", noting_the_time), Supervisor.start(config) as supervisor:
        supervisor.wait_ready(timeout=PATIENCE)
        probe.first_answer(supervisor)
        seconds = time.perf_counter() - arrivals[0]
        probe.check(supervisor)
    return seconds


def config_for(port: int, *, tls: Tls | None = None, ssh: Ssh | None = None) -> ClientConfig:
    source = RtrSource(id="cache", host="127.0.0.1", port=port, tls=tls, ssh=ssh)
    return ClientConfig(groups=(Group(id="main", priority=1, sources=(source,)),))


def over_tls(work: Workload) -> float:
    authority, ca_file, pem_file = trustme.CA(), work.folder / "ca.pem", work.folder / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_file)
    with Replay(work.vrps, pem_file) as cache:
        return work.fresh(first_answer, config_for(cache.port, tls=Tls(ca_file=ca_file)), work.probe)


def over_ssh(work: Workload, figure: Callable[[ClientConfig, Probe], float]) -> float:
    find("sshd")
    host, user = SshKey(work.folder / "host_key"), SshKey(work.folder / "user_key")
    with openssh(work.folder, [host], [user], cache_port=work.cache.port) as server:
        ssh = Ssh(username=server.user, key_file=user.file, host_keys=(host.line,))
        return work.fresh(figure, config_for(server.port, ssh=ssh), work.probe)


def run(work: Workload) -> Iterator[Row]:
    yield Row("full RTR sync over TLS", over_tls(work), "ours over TCP", work.full_sync)
    whole = if_installed(lambda: over_ssh(work, first_answer))
    yield Row(
        "full RTR sync over SSH, importing paramiko and logging in included",
        whole,
        "ours over TCP",
        work.full_sync,
    )
    secure = if_installed(lambda: over_ssh(work, after_connecting))
    plain = work.fresh(after_connecting, config_for(work.cache.port), work.probe)
    yield Row(
        "full RTR sync over SSH, from the response's first byte", secure, "ours over TCP", plain, within=2
    )
