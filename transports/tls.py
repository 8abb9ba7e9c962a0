"""TLS connections to caches and web servers. Importing this module imports `ssl`.

The server's chain and name are always verified, even with a context that the user provides. Certificate files
are read for each connection, so that a renewal needs no config change. Errors name the setting to look at.
"""

import socket
import ssl
import threading

from rpki_supervisor.config.schema.client import Tls
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancel
from rpki_supervisor.transports.failures import BadSetting, bad_file, call_user, describe, read_setting
from rpki_supervisor.transports.stream import READ_SIZE, WRITE_TIMEOUT, SocketStream
from rpki_supervisor.transports.tcp import wait_until_ready


def client_context(tls: Tls | None) -> ssl.SSLContext:
    """A context that verifies chain and name: the provider's, or one made from the files as they are now.

    Raises `TransportError`. Blocks for as long as the provider does.
    """
    if tls is not None and tls.context_provider is not None:
        return _verifying(call_user("tls.context_provider", tls.context_provider))
    # Not create_default_context: it obeys SSLKEYLOGFILE, and its flags change between Python releases.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    if tls is None or tls.ca_file is None:
        context.load_default_certs()
    if tls is not None:
        load_ca(context, tls)
        load_identity(context, tls)
    return context


def _verifying(context: object) -> ssl.SSLContext:
    path = ("tls", "context_provider")
    if not isinstance(context, ssl.SSLContext):
        raise BadSetting(path, f"must return an ssl.SSLContext, not {type(context).__name__}")
    if context.verify_mode != ssl.CERT_REQUIRED or not context.check_hostname:
        raise BadSetting(
            path, "the context does not verify the server: it needs CERT_REQUIRED and check_hostname"
        )
    return context


def load_ca(context: ssl.SSLContext, tls: Tls) -> None:
    """Trust the certificates of `ca_file`, if there is one. Raises `BadSetting`."""
    if tls.ca_file is not None:
        _load_certificates(context, "ca_file", str(tls.ca_file))


def _load_certificates(context: ssl.SSLContext, field: str, file: str) -> None:
    read_setting(("tls", field), file)
    try:
        context.load_verify_locations(file)
    except OSError:
        raise bad_file(("tls", field), file, "holds no readable certificate in PEM format") from None


def load_identity(context: ssl.SSLContext, tls: Tls) -> None:
    """Present the certificate of `cert_file`, if there is one. Raises `BadSetting`."""
    if tls.cert_file is None:
        return
    # OpenSSL reports every fault of either file as "PEM lib", so the certificate is tried alone first.
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "cert_file", str(tls.cert_file))
    path, file = ("tls", "key_file" if tls.key_file else "cert_file"), tls.key_file or tls.cert_file
    encrypted = "ENCRYPTED" in read_setting(path, file)
    try:
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.cert_file, file, tls.key_password.reveal() if tls.key_password else "")
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", None) or ""
        if reason.endswith(("MISMATCH", "NO_CERTIFICATE_ASSIGNED")):
            why = "is not the key of the certificate in tls.cert_file"
        elif reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            why = f"is refused as weak: {describe(error)}"
        elif encrypted:
            why = f"is encrypted, and tls.key_password is {'wrong' if tls.key_password else 'not set'}"
        else:
            why = "holds no readable private key in PEM format"
        raise bad_file(path, file, why) from None


def start_tls(
    sock: socket.socket, context: ssl.SSLContext, server_name: str, deadline: float, cancel: Cancel
) -> ssl.SSLSocket:
    """Shake hands by `deadline`, and return a non-blocking socket. Closes `sock` on failure."""
    try:
        sock.setblocking(False)
        # Certificates hold names without the root's dot.
        name = server_name.removesuffix(".")
        sock = secured = context.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
        _shake_hands(secured, deadline, cancel)
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError | ValueError):
            raise TransportError(f"TLS handshake failed: {describe(error)}") from None
        raise
    return secured


def _shake_hands(sock: ssl.SSLSocket, deadline: float, cancel: Cancel) -> None:
    while True:
        try:
            return sock.do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
            write = isinstance(want, ssl.SSLWantWriteError)
        if not wait_until_ready([sock], write=write, deadline=deadline, cancel=cancel):
            raise TimeoutError


class TlsStream(SocketStream):
    """A stream over an `SSLSocket`, which it owns."""

    def __init__(self, sock: ssl.SSLSocket, write_timeout: float = WRITE_TIMEOUT) -> None:
        super().__init__(sock, write_timeout)
        # OpenSSL allows one thread in a connection at a time. No call under this lock blocks.
        self._openssl = threading.Lock()
        self._failure: OSError | None = None

    def _receive(self) -> bytes | None:
        # One call yields one record at most, so gather all that have arrived.
        records: list[bytes] = []
        size = 0
        with self._openssl:
            try:
                while not self._failure and size < READ_SIZE and (record := self._sock.recv(1 << 14)):
                    records.append(record)
                    size += len(record)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                return b"".join(records) or None
            except OSError as error:
                self._failure = error
        if self._failure and not records:
            raise self._failure
        return b"".join(records)

    def _send(self, data: memoryview) -> int:
        with self._openssl:
            try:
                return self._sock.send(data)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                return 0
            except ssl.SSLError as error:
                if self._failure or isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
                    raise BrokenPipeError from None
                raise
