"""What an operator sees of the daemon's routers, and can change without disturbing them."""

import pytest

from rpki_supervisor import AdminClient, ConfigurationError, LiveConfig, RtrSource, Ssh, Supervisor
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.service.http import metrics_collector
from tests.rtr.wire import Router, reset_query
from tests.support.cli import run
from tests.support.daemons import edit, free_port, status_when
from tests.support.running import B, C, single
from tests.support.secure import HOST, PASSWORD, SshKey


def test_the_status_and_the_metrics_say_how_far_behind_a_router_is(file, cache):
    port = free_port()
    file.write_text(file.read_text() + f'[service.rtr]\nlisten = ["{HOST}:{port}"]\n')
    with (
        Daemon(LiveConfig(file)) as daemon,
        AdminClient(f"ipc://{file.parent}/admin.sock") as admin,
        Router(port) as router,
    ):

        def lag():
            metrics = {metric.name: metric for metric in metrics_collector(daemon.supervisor).collect()}
            (sample,) = metrics["rpki_supervisor_router_lag_seconds"].samples
            assert sample.labels == {"router": HOST}
            return sample.value

        def row():
            address = f"{HOST}:{router.sock.getsockname()[1]}"
            (line,) = [line for line in run("status", "-c", file).out.splitlines() if address in line]
            return line

        router.ask(reset_query(1))
        status_when(admin, lambda status: status.routers[0].changes_behind == 0)
        assert "RTR v1" in row() and "current" in row() and lag() == 0
        cache.update(add=[B, C])
        status_when(admin, lambda status: status.routers[0].lag > 0)
        assert "2 changes, for" in row() and lag() > 0


def test_ssh_is_set_up_in_the_file_and_its_password_changes_with_a_reload(file):
    port, host = free_port(), SshKey(file.parent / "host_key")
    table = (
        f'[service.rtr]\nssh_listen = ["{HOST}:{port}"]\nhost_key_file = "host_key"\nssh_password = "first"\n'
    )
    file.write_text(file.read_text() + table)

    def router(password):
        ssh = Ssh(username="rpki", password=password, host_keys=(host.line,))
        return Supervisor.start(single(RtrSource(id="a", host=HOST, port=port, ssh=ssh)))

    with Daemon(LiveConfig(file)) as daemon, router("first") as first:
        first.wait_ready(20)
        assert run("config", "set", "-c", file, "service.rtr.ssh_password", PASSWORD).status == 0
        receipt = daemon.reload()
        with router(PASSWORD) as second:
            second.wait_ready(20)
        assert first.get_status().sources["a"].errors == 0
        assert PASSWORD not in file.read_text() + run("config", "show", "-c", file).out + repr(receipt)

        edit(file, '"host_key"', '"rpki.toml"')
        assert "is not a private key" in " ".join(run("config", "check", "-c", file).err.split())
        with pytest.raises(ConfigurationError, match="host_key_file"):
            daemon.reload()
        assert first.get_status().sources["a"].errors == 0
