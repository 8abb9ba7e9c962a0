import json

from rpki_supervisor import AdminClient, AdminService, ClientConfig, Persistence, Supervisor, pair
from rpki_supervisor.testing import wait_for_status
from tests.support.running import A, B, apply, verdict


def export(path, *vrps):
    rows = [{"prefix": str(vrp.prefix), "maxLength": vrp.max_length, "asn": vrp.asn} for vrp in vrps]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"roas": rows}))


def test_a_source_keeps_its_file_when_the_host_changes_directory(tmp_path, monkeypatch):
    own, stranger = tmp_path / "one/vrps.json", tmp_path / "two/vrps.json"
    export(own, A)
    export(stranger, B)
    monkeypatch.chdir(own.parent)
    config = ClientConfig(ClientConfig.of("vrps.json").groups, persistence=Persistence("state.db"))
    with Supervisor.start(config) as sup:
        sup.wait_ready()
        before = sup.snapshot().vrps
        monkeypatch.chdir(stranger.parent)
        apply(sup, startup_timeout=5)
        export(own, A, B)
        sup.refresh()
        wait_for_status(sup, lambda _: list(sup.snapshot().vrps) != list(before))
        assert verdict(sup, A) == verdict(sup, B) == "valid"
        assert sup.get_config().config.groups == config.groups
        sup.flush()
    own.unlink()
    monkeypatch.chdir(own.parent)
    with Supervisor.start(config) as sup:
        assert verdict(sup, A) == "valid"


def test_the_admin_channel_keeps_its_keys_when_the_host_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address, files = "tcp://127.0.0.1:0", {"key_file": "daemon.key", "paired_keys_file": "paired.toml"}
    pair(AdminService(listen=(address,), **files), "ops", "ops.key")
    with Supervisor.start(ClientConfig()) as sup:
        server = sup.serve_admin(address, **files)
        monkeypatch.chdir(tmp_path.parent)
        with AdminClient(server.addresses[0], key_file=tmp_path / "ops.key") as admin:
            assert admin.get_config().config == ClientConfig()
