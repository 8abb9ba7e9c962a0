"""Certificates, SSH keys, and servers that use them, all on loopback."""

import getpass
import os
import shlex
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import paramiko
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.peers import Process, StayRtr
from tests.support.programs import free_port, need

HOST = "127.0.0.1"
NAME = "cache.example"
PASSWORD = "planted-secret-5f3a"
VRPS = [("192.0.2.0/24", 24, 64496), ("2001:db8::/32", 48, 64497)]


def write_key(path, key, format=serialization.PrivateFormat.PKCS8, password=None):
    encryption = serialization.NoEncryption()
    if password and format is serialization.PrivateFormat.OpenSSH:
        encryption = format.encryption_builder().kdf_rounds(1).build(password.encode())
    elif password:
        encryption = serialization.BestAvailableEncryption(password.encode())
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, format, encryption))
    path.chmod(0o600)
    return path


class Authority:
    """A CA whose own certificate is in `file`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.ca, self.file = folder, trustme.CA(), folder / "ca.pem"
        self.ca.cert_pem.write_to_path(self.file)

    def issue(self, *names, password=None, **options):
        leaf = self.ca.issue_cert(*names, **options)
        stem = self.folder / os.urandom(4).hex()
        leaf.cert_chain_pems[0].write_to_path(stem.with_suffix(".pem"))
        key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
        key_file = write_key(stem.with_suffix(".key"), key, password=password)
        return SimpleNamespace(cert_file=stem.with_suffix(".pem"), key_file=key_file)

    def server_context(self, *names, clients=None, **options):
        """For a server with these names. With `clients`, it demands a certificate of that authority."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(*names, **options).configure_cert(context)
        if clients:
            context.verify_mode = ssl.CERT_REQUIRED
            clients.ca.configure_trust(context)
        return context


class SshKey:
    """A new key in `file`, with its public `line` and `fingerprint`."""

    def __init__(self, file, kind="ed25519"):
        self.key = {
            "ed25519": ed25519.Ed25519PrivateKey.generate,
            "ecdsa": lambda: ec.generate_private_key(ec.SECP256R1()),
            "rsa": lambda: rsa.generate_private_key(65537, 2048),
        }[kind]()
        self.file = write_key(file, self.key, serialization.PrivateFormat.OpenSSH)
        public = self.key.public_key()
        self.line = public.public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        ).decode()
        self.fingerprint = paramiko.PKey.from_path(file).fingerprint


def secure_stayrtr(folder, export, certificate, host_key, user_keys):
    """StayRTR with `tls_port` and `ssh_port`. User `rpki` gets in with `PASSWORD` or one of the keys."""
    tls_port, ssh_port = free_port(), free_port()
    authorized = folder / f"authorized-{ssh_port}"
    authorized.write_text("".join(f"{key.line}\n" for key in user_keys))
    server = StayRtr(
        export,
        *(
            "-tls.bind",
            f"{HOST}:{tls_port}",
            "-tls.cert",
            certificate.cert_file,
            "-tls.key",
            certificate.key_file,
        ),
        *("-ssh.bind", f"{HOST}:{ssh_port}", "-ssh.key", host_key.file),
        *("-ssh.method.password", "-ssh.auth.password", PASSWORD),
        *("-ssh.method.key", "-ssh.auth.key.file", authorized),
    )
    server.tls_port, server.ssh_port = tls_port, ssh_port
    return server


_RELAY = """
import os, select, socket, sys
cache = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
while True:
    asked = 0 in select.select([0, cache], [], [])[0]
    data = os.read(0, 65536) if asked else cache.recv(65536)
    if not data:
        break
    cache.sendall(data) if asked else os.write(1, data)
"""


@contextmanager
def openssh(folder, host_keys, user_keys, *, cache_port=None, forward_to=None):
    """OpenSSH for the current `user` on `port`. Its `rpki-rtr` subsystem, if any, relays to `cache_port`."""
    program, port = need("sshd"), free_port()
    if os.geteuid() == 0:
        # Run by root, sshd wants the empty folder that its service would have made.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    folder = folder / f"sshd-{port}"
    folder.mkdir()
    (folder / "authorized").write_text("".join(f"{key.line}\n" for key in user_keys))
    (folder / "relay.py").write_text(_RELAY)
    lines = [f"ListenAddress {HOST}:{port}", f"AuthorizedKeysFile {folder / 'authorized'}", "PidFile none"]
    lines += ["StrictModes no", "UsePAM no", "PermitUserRC no", "AuthenticationMethods publickey"]
    lines += [f"PermitOpen {HOST}:{forward_to}" if forward_to else "DisableForwarding yes"]
    lines += [f"HostKey {key.file}" for key in host_keys]
    if cache_port:
        relay = [sys.executable, "-IS", str(folder / "relay.py"), str(cache_port)]
        lines.append(f"Subsystem rpki-rtr {shlex.join(relay)}")
    (folder / "config").write_text("\n".join(lines) + "\n")
    command = [program, "-f", str(folder / "config")]
    # Newer releases shut out an address that fails to log in a few times; older ones lack the option.
    lenient = [*command, "-o", "PerSourcePenalties=no"]
    known = subprocess.run([*lenient, "-t"], capture_output=True).returncode == 0
    with Process(*(lenient if known else command), "-D", "-e") as server:
        server.wait_for("Server listening")
        server.port, server.user = port, getpass.getuser()
        yield server


@contextmanager
def serving(handle):
    """Call `handle(socket)` on a thread for each connection to the port that this yields."""
    done, threads, accepted = threading.Event(), [], []

    def run(sock):
        with sock, suppress(OSError, EOFError):
            handle(sock)

    def accept():
        while (sock := listener.accept()[0]) and not done.is_set():
            threads.append(threading.Thread(target=run, args=(sock,), daemon=True))
            accepted.append(sock)
            threads[-1].start()
        sock.close()

    with socket.create_server((HOST, 0)) as listener:
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield listener.getsockname()[1]
        finally:
            done.set()
            with socket.create_connection(listener.getsockname()):
                acceptor.join(10)
            for sock in accepted:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join(10)


def over_tls(context, handle):
    """For `serving`: shake hands, then `handle`."""

    def secured(sock):
        with context.wrap_socket(sock, server_side=True) as stream:
            handle(stream)

    return secured


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


class Stall:
    """For `serving`: sends `greeting`, and nothing more. `reached` is set once the client has spoken."""

    def __init__(self, greeting=b""):
        self.greeting, self.reached, self.left = greeting, threading.Event(), threading.Event()

    def __call__(self, sock):
        try:
            sock.sendall(self.greeting)
            while sock.recv(1 << 16):
                self.reached.set()
        finally:
            self.left.set()


@contextmanager
def unanswered_port():
    """A port whose queue is full, so that connecting to it neither succeeds nor fails."""
    with socket.create_server((HOST, 0), backlog=0) as listener:
        fillers = [socket.socket() for _ in range(4)]
        try:
            for filler in fillers:
                filler.setblocking(False)
                filler.connect_ex(listener.getsockname())
            yield listener.getsockname()[1]
        finally:
            for filler in fillers:
                filler.close()


@contextmanager
def refusing_port():
    """A port that is ours, and that nothing listens on."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


class ScriptedSsh(paramiko.ServerInterface):
    """An SSH server that takes `PASSWORD`, and can stop answering at one step, which no real one does."""

    def __init__(self, host_key, *, stall_at=None, handle=echo, key_first=False):
        self.host_key = paramiko.PKey.from_path(host_key.file)
        self.stall_at, self.handle, self.key_first = stall_at, handle, key_first
        self.reached, self.released, self.steps = threading.Event(), threading.Event(), []

    def _step(self, name):
        self.steps.append(name)
        if name == self.stall_at:
            self.reached.set()
            self.released.wait(30)

    def get_allowed_auths(self, username):
        return "publickey,password"

    def check_auth_publickey(self, username, key):
        self._step("key")
        return paramiko.AUTH_PARTIALLY_SUCCESSFUL if self.key_first else paramiko.AUTH_FAILED

    def check_auth_password(self, username, password):
        self._step("authentication")
        good = password == PASSWORD and (not self.key_first or "key" in self.steps)
        return paramiko.AUTH_SUCCESSFUL if good else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        self._step("session")
        return paramiko.OPEN_SUCCEEDED

    def check_channel_subsystem_request(self, channel, name):
        self._step("subsystem")
        return name == "rpki-rtr"

    def _serve(self, sock):
        transport = paramiko.Transport(sock)
        transport.add_server_key(self.host_key)
        transport.start_server(threading.Event(), self)
        channel = None
        while channel is None and transport.is_alive():
            channel = transport.accept(0.02)
        try:
            if channel is not None:
                self.handle(channel)
        finally:
            transport.close()
            transport.join(10)
            transport.packetizer.complete_handshake()

    @contextmanager
    def listening(self):
        with serving(self._serve) as port:
            try:
                yield port
            finally:
                self.released.set()
