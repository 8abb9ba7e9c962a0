"""A full sync over TLS, and over SSH through OpenSSH, against plain TCP. The servers share the machine."""

from collections.abc import Iterator

import trustme

from benchmarks.measure import Row, if_installed
from benchmarks.processes import find
from benchmarks.replay import Replay
from benchmarks.workload import Workload, first_answer
from rpki_supervisor import ClientConfig, Group, RtrSource, Ssh, Tls
from tests.support.secure import SshKey, openssh


def sync_seconds(work: Workload, port: int, *, tls: Tls | None = None, ssh: Ssh | None = None) -> float:
    source = RtrSource(id="cache", host="127.0.0.1", port=port, tls=tls, ssh=ssh)
    config = ClientConfig(groups=(Group(id="main", priority=1, sources=(source,)),))
    return work.fresh(first_answer, config, work.probe)


def over_tls(work: Workload) -> float:
    authority, ca_file, pem_file = trustme.CA(), work.folder / "ca.pem", work.folder / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_file)
    with Replay(work.vrps, pem_file) as cache:
        return sync_seconds(work, cache.port, tls=Tls(ca_file=ca_file))


def over_ssh(work: Workload) -> float:
    find("sshd")
    host, user = SshKey(work.folder / "host_key"), SshKey(work.folder / "user_key")
    with openssh(work.folder, [host], [user], cache_port=work.cache.port) as server:
        ssh = Ssh(username=server.user, key_file=user.file, host_keys=(host.line,))
        return sync_seconds(work, server.port, ssh=ssh)


def run(work: Workload) -> Iterator[Row]:
    yield Row("full RTR sync over TLS", over_tls(work), "ours over TCP", work.full_sync)
    yield Row("full RTR sync over SSH", if_installed(lambda: over_ssh(work)), "ours over TCP", work.full_sync)
