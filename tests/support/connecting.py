"""Using a transport directly, as a source's worker does."""

import struct
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rpki_supervisor.config.schema.client import ClientConfig, Group, RtrSource
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancel, Cancelled
from rpki_supervisor.transports.connect import connect
from tests.support.secure import HOST, PASSWORD

RESET_QUERY = struct.pack("!BBHI", 1, 2, 0, 8)


def source_at(port, host=HOST, **fields):
    return RtrSource(id="a", host=host, port=port, **fields)


def config_of(*sources):
    return ClientConfig(groups=(Group(id="main", priority=1, sources=sources),))


def opened(source, factory=None):
    return closing(connect(source, factory, Cancel()))


def read_exactly(stream, size):
    data = bytearray()
    while len(data) < size:
        more = stream.read()
        assert more, "the stream ended early"
        data += more
    return bytes(data)


def syncs(source, factory=None):
    """Whether a Reset Query gets a Cache Response, the two `VRPS` and an End of Data."""
    with opened(source, factory) as stream:
        stream.write(RESET_QUERY)
        answer = read_exactly(stream, 8 + 20 + 32 + 24)
    return (answer[1], answer[-23]) == (3, 7)


def failure_of(source, factory=None):
    """The text of the error that using `source` gives, which must not lead to the planted secret."""
    with pytest.raises(TransportError) as caught:
        syncs(source, factory)
    error = caught.value
    while error is not None:
        assert PASSWORD not in repr(error) + "".join(traceback.format_exception(error))
        error = error.__context__
    return str(caught.value)


def assert_cancellable(source, reached):
    """Cancelling ends a connect, long before its deadline, once the event `reached` is set."""
    cancel = Cancel()
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(connect, source, None, cancel, timeout=30)
        assert reached.wait(10)
        cancel.cancel()
        assert isinstance(connecting.exception(1), Cancelled)
