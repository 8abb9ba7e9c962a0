import logging
import os
import pickle
import socket
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import (
    AdminClient,
    AdminService,
    ConfigurationError,
    InvalidInputError,
    NotPairedError,
    NotRunningError,
    PatchConfig,
    ResourceLimitError,
    RpkiError,
    TransportError,
    pair,
    unpair,
)
from rpki_supervisor.remote.admin_keys import ClientKeys
from rpki_supervisor.remote.admin_link import Link
from rpki_supervisor.remote.admin_wire import MAX_REQUEST_BYTES, pack_request, unpack_reply
from tests.support.daemons import free_port
from tests.support.running import B


@pytest.fixture
def keys(tmp_path):
    return {"key_file": tmp_path / "daemon.key", "paired_keys_file": tmp_path / "paired.toml"}


@pytest.fixture
def service(keys):
    return AdminService(listen=("tcp://127.0.0.1:0",), **keys)


@pytest.fixture
def address(sup, service, keys, tmp_path):
    pair(service, "ops", tmp_path / "ops.key")
    return sup.serve_admin(*service.listen, **keys).addresses[0]


def test_a_paired_client_is_admitted_and_named_in_the_log(address, service, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rpki_supervisor.remote")
    pair(service, "later", tmp_path / "later.key")
    with AdminClient(address, key_file=tmp_path / "later.key") as admin:
        assert admin.ask(PatchConfig({"startup_timeout": 5}, admin.get_config().revision)).changed
    assert "patch by later at 127.0.0.1: revision" in caplog.text
    for name in "daemon.key", "later.key", "paired.toml":
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_unpairing_ends_open_connections_and_waiting_subscribers_at_once(address, service, tmp_path, cache):
    with AdminClient(address, key_file=tmp_path / "ops.key") as admin, admin.events() as events:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(events.get, 10)
            revision = admin.get_config().revision
            unpair(service, "ops")
            cache.update(add=[B])
            assert isinstance(waiting.exception(20), NotPairedError)
        with pytest.raises(NotPairedError, match="no longer paired"):
            admin.ask(PatchConfig({"startup_timeout": 5}, revision))
    with AdminClient(address, key_file=tmp_path / "ops.key") as again, pytest.raises(NotPairedError):
        again.get_status()


def test_a_client_without_the_right_keys_is_refused(address, tmp_path):
    good = ClientKeys.read(tmp_path / "ops.key")
    public, secret = zmq.curve_keypair()
    for keys, error, text in (
        (replace(good, secret=secret), NotPairedError, "this key is not paired"),
        (replace(good, server=public), NotPairedError, "not the daemon that the key was made for"),
        (None, TransportError, "hung up"),
    ):
        link = Link(address, keys)
        with pytest.raises(error, match=text):
            link.call("get_status", 10)
        link.close()
    with pytest.raises(NotPairedError, match="needs the key file"):
        AdminClient(address)
    nobody = AdminClient(f"tcp://127.0.0.1:{free_port()}", key_file=tmp_path / "ops.key")
    with nobody, pytest.raises(NotRunningError, match="not running"):
        nobody.get_status()


@pytest.mark.parametrize("spoil", [Path.unlink, lambda p: p.write_text("ops = 1"), lambda p: p.chmod(0o666)])
def test_a_spoilt_list_of_keys_admits_nobody(sup, address, keys, tmp_path, spoil):
    with AdminClient(address, key_file=tmp_path / "ops.key") as admin:
        admin.get_status()
        spoil(keys["paired_keys_file"])
        with pytest.raises(NotPairedError):
            admin.get_status()
    with pytest.raises(ConfigurationError, match=r"paired\.toml"):
        sup.serve_admin("tcp://127.0.0.1:0", **keys)


def test_remote_access_is_never_anonymous(sup, keys, tmp_path):
    local = f"ipc://{tmp_path}/a.sock"
    with pytest.raises(ConfigurationError, match="only paired clients"):
        sup.serve_admin("tcp://127.0.0.1:0")
    with pytest.raises(ConfigurationError, match="only paired clients"):
        sup.serve_admin(local, allow_remote_admin=True)
    with pytest.raises(ConfigurationError, match="pair"):
        sup.serve_admin(local, allow_remote_admin=True, **keys)
    with pytest.raises(ConfigurationError, match="allow_remote_admin"):
        AdminService(listen=("tcp://192.0.2.1:8325",), **keys)


def test_pairing_overwrites_nothing(service, tmp_path):
    pair(service, "ops", tmp_path / "ops.key")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, output in ("ops", "new.key"), ("new", "ops.key"), ("a\nb", "new.key"):
        with pytest.raises(ConfigurationError):
            pair(service, name, tmp_path / output)
    with pytest.raises(ConfigurationError, match="the paired clients are: ops"):
        unpair(service, "new")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    (tmp_path / "ops.key").chmod(0o644)
    with pytest.raises(ConfigurationError, match="chmod 600"):
        AdminClient("tcp://127.0.0.1:1", key_file=tmp_path / "ops.key")


AS_ANOTHER_USER = """
import os, sys
import zmq.utils.monitor
from rpki_supervisor import AdminClient, NotPairedError
os.setgid(65534), os.setuid(65534)
try:
    with AdminClient(sys.argv[1]) as admin:
        admin.get_status()
except NotPairedError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="only root can become another user")
def test_another_local_user_is_refused_whatever_the_umask_and_the_mode(sup):
    def attempt():
        return subprocess.check_output([sys.executable, "-c", AS_ANOTHER_USER, f"ipc://{path}"], text=True)

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        path, umask = Path(folder, "admin.sock"), os.umask(0)
        try:
            server = sup.serve_admin(f"ipc://{path}")
        finally:
            os.umask(umask)
        with server:
            assert "only its owner" in attempt()
            path.chmod(0o666)
            assert "this user is not paired" in attempt()


def test_only_a_dead_socket_is_replaced(sup, admin, tmp_path):
    with pytest.raises(TransportError, match="another process is listening"):
        sup.serve_admin(admin.address)
    (tmp_path / "notes").write_text("keep")
    with pytest.raises(TransportError, match="no socket"):
        sup.serve_admin(f"ipc://{tmp_path}/new.sock", f"ipc://{tmp_path}/notes")
    with pytest.raises(TransportError, match="too long"):
        sup.serve_admin(f"ipc://{tmp_path}/{'x' * 120}")
    assert (tmp_path / "notes").read_text() == "keep" and not (tmp_path / "new.sock").exists()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "dead.sock"))
    with AdminClient(sup.serve_admin(f"ipc://{tmp_path}/dead.sock").addresses[0]) as second:
        assert second.get_status().ready and admin.get_status().ready


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_malformed_and_oversized_messages_leave_the_server_running(admin, tmp_path):
    good = pack_request("get_status", {})
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 20_000
        dealer.connect(admin.address)
        for frames, error in (
            ([], InvalidInputError),
            ([good, good], InvalidInputError),
            ([b""], InvalidInputError),
            ([good[:-1]], InvalidInputError),
            ([b"\x91" * 100_000], InvalidInputError),
            ([b"\xdd\xff\xff\xff\xff"], InvalidInputError),
            ([b"\xdd" + (10**6).to_bytes(4) + b"\x80" * 10**6], ResourceLimitError),
            ([pickle.dumps(Trap(str(tmp_path / "sprung")))], InvalidInputError),
            ([pack_request("close", {})], InvalidInputError),
            ([pack_request("apply", {"config": 7})], InvalidInputError),
        ):
            dealer.send_multipart([b"1", *frames])
            with pytest.raises(error):
                unpack_reply(dealer.recv_multipart()[1])
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            dealer.send_multipart([b"1", bytes(MAX_REQUEST_BYTES + 1)])
            assert monitor.poll(20_000)
            dealer.disable_monitor()
    with pytest.raises(ResourceLimitError, match="8 MiB"):
        admin.ask(PatchConfig({"startup_timeout": "x" * MAX_REQUEST_BYTES}, admin.get_config().revision))
    assert admin.get_status().config_revision.revision == 1 and not (tmp_path / "sprung").exists()


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 2**40)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
PATHS = "startup_timeout groups limits slurm.files required service.admin.listen groups.main.sources.a.ssh"


def test_junk_in_a_request_gets_an_error_that_names_it(admin):
    @given(
        st.sampled_from(PATHS.split()), JUNK, st.sampled_from(["handover", "revision", "config", "changes"])
    )
    def holds(path, junk, name):
        valid = {"revision": str(admin.get_config().revision), "changes": [[path.split("."), junk]]}
        valid["changes"].append([["schema_version"], 0])  # so that nothing is ever saved
        for operation, arguments in ("patch", valid), ("patch", valid | {name: junk}), ("plan", {name: junk}):
            with pytest.raises(RpkiError) as caught:
                admin._link.call(
                    operation, 20, **(arguments | {"changes": junk or 1} if name == "changes" else arguments)
                )
            assert type(caught.value) is not RpkiError

    holds()
