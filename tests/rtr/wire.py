"""RTR as the tests write and read it, sharing no code with the product, and a client on a socket."""

import ipaddress
import socket
import struct

from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.rtr.rtr_client import ClientOptions, Close, Failed, RtrClient, Send, Synced

A = Vrp("192.0.2.0/24", 24, 64496)
B = Vrp("198.51.100.0/24", 28, 64497)
C = Vrp("2001:db8::/32", 48, 64497)
D = Vrp("2001:db8::1/128", 128, 2**32 - 1)
KEY = RouterKey(bytes(range(20)), 64496, bytes(range(91)))
ASPA = Aspa(64496, (64497, 64498))
SESSION = 0x2166


def pdu(version, kind, field=0, body=b""):
    return struct.pack("!BBHI", version, kind, field, 8 + len(body)) + body


def u32(*numbers):
    return struct.pack(f"!{len(numbers)}I", *numbers)


def record(item, version=2, flags=1):
    if isinstance(item, RouterKey):
        return pdu(version, 9, flags << 8, item.ski + u32(item.asn) + item.key)
    if isinstance(item, Aspa):
        return pdu(version, 11, flags << 8, u32(item.customer, *(item.providers if flags & 1 else ())))
    network = item.network
    start = bytes([flags, network.prefixlen, item.max_length, 0])
    return pdu(version, network.version, 0, start + network.network_address.packed + u32(item.asn))


def withdrawal(item, version=2):
    return record(item, version, flags=0)


def end(version=2, serial=1, session=SESSION, timers=(3600, 600, 7200)):
    return pdu(version, 7, session, u32(serial, *(timers if version else ())))


def response(*items, version=2, serial=1, session=SESSION, timers=(3600, 600, 7200)):
    """Records are announced; bytes go in as they are."""
    payload = b"".join(item if isinstance(item, bytes) else record(item, version) for item in items)
    return pdu(version, 3, session) + payload + end(version, serial, session, timers)


def notify(serial, version=2, session=SESSION):
    return pdu(version, 0, session, u32(serial))


def error(code, version=2, text=b"", culprit=b""):
    return pdu(version, 10, code, u32(len(culprit)) + culprit + u32(len(text)) + text)


def reset_query(version=2):
    return pdu(version, 2)


def serial_query(serial, version=2, session=SESSION):
    return pdu(version, 1, session, u32(serial))


def split(data):
    while data:
        size = int.from_bytes(data[4:8])
        yield data[:size]
        data = data[size:]


def many(count, start=0):
    """Distinct VRPs, every fifth of them IPv6."""
    return [
        Vrp(f"{ipaddress.IPv6Address((0x2001 << 112) + (n << 80))}/48", 48, n)
        if n % 5 == 0
        else Vrp(f"{ipaddress.IPv4Address((11 << 24) + (n << 8))}/24", 24, n)
        for n in range(start, start + count)
    ]


def opened(min_version=0, max_version=2, **options):
    client = RtrClient(ClientOptions(**options), min_version=min_version, max_version=max_version)
    assert client.connected(0) == [Send(reset_query(max_version))]
    return client


def synced(*items, version=2, **options):
    client = opened(max_version=version, **options)
    (done,) = client.received(response(*items, version=version), 0)
    assert isinstance(done, Synced)
    return client


def refusal(actions):
    """The code that was reported to the cache, and whether its data is flushed."""
    report, failed, close = actions
    assert (report.data[1], type(failed), close) == (10, Failed, Close(False))
    return int.from_bytes(report.data[2:4]), failed.flush


class Router:
    """A raw connection to a cache."""

    def __init__(self, port, host="127.0.0.1", *, tls=None, small_buffer=False):
        self.sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        if small_buffer:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.sock.settimeout(20)
        self.sock.connect((host, port))
        if tls:
            self.sock = tls.wrap_socket(self.sock, server_hostname="localhost")
        self._file = self.sock.makefile("rb")

    def read(self, size=None):
        """One PDU, or `size` bytes. Nothing once the cache has closed."""
        try:
            if size is not None:
                return self._file.read(size)
            header = self._file.read(8)
            return header and header + self._file.read(int.from_bytes(header[4:8]) - 8)
        except ConnectionResetError:
            return b""

    def ask(self, query):
        self.sock.sendall(query)
        pdus = [self.read()]
        while pdus[-1] and pdus[-1][1] not in (7, 8, 10):
            pdus.append(self.read())
        return b"".join(pdus)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.sock.close()


class Follower:
    """Our client, driven over a real socket."""

    def __init__(self, port, *, max_version=2, **options):
        self.client = RtrClient(ClientOptions(**options), max_version=max_version)
        self.port = port
        self.sock = None
        self.actions = []

    def next(self):
        """The next `Synced` or `Failed`."""
        while True:
            while self.actions:
                match self.actions.pop(0):
                    case Send(data):
                        self.sock.sendall(data)
                    case Close():
                        self.__exit__()
                    case outcome:
                        return outcome
            if self.sock is None:
                self.sock = socket.create_connection(("127.0.0.1", self.port), 60)
                self.actions = self.client.connected(0)
                continue
            try:
                data = self.sock.recv(1 << 20)
            except ConnectionResetError:
                data = b""
            self.actions = self.client.received(data, 0) if data else self.client.disconnected(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.sock:
            self.sock.close()
        self.sock = None
