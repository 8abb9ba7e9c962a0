"""Opens the stream to an RTR cache, over the transport that the source asks for.

All transports fail in the same way here: with a `TransportError` that leaves nothing open and is chained to
no other exception, since one from a library could hold a credential. The TLS and SSH libraries are imported
only for a source that uses them.
"""

from rpki_supervisor.config.schema.client import RtrSource
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancel, Cancelled
from rpki_supervisor.transports.custom import TransportFactory, adopt
from rpki_supervisor.transports.failures import call_user, describe
from rpki_supervisor.transports.stream import SocketStream, Stream
from rpki_supervisor.transports.tcp import open_tcp


def connect(
    source: RtrSource, factory: TransportFactory | None, cancel: Cancel, *, timeout: float | None = None
) -> Stream:
    """Connect within `timeout` seconds of real time, by default the source's `connect_timeout`. Blocks.

    Raises `TransportError` (`Cancelled` after `cancel`), chained to nothing and with nothing left open.
    A name look-up, a provider and a factory cannot be interrupted: the deadline and `cancel` take effect
    when they return. `cancel` has no hold on the stream that is returned; abort that.
    """
    timeout = source.connect_timeout if timeout is None else timeout
    try:
        cancel.check()
        if timeout <= 0:
            raise TransportError("timed out before it could connect")
        # The caller's own timer ends at `timeout` too. Ending just before it lets the error name the step.
        deadline = monotonic() + timeout - min(0.25, timeout / 4)
        return (
            _built_in(source, deadline, cancel)
            if factory is None
            else _custom(source, factory, timeout, cancel)
        )
    except TransportError as error:
        cause = str(error)
    except OSError as error:
        cause = f"cannot connect: {describe(error)}"
    # Raised out here, so that a library's exception and what it holds are not reachable from ours.
    raise Cancelled("cancelled") if cancel.cancelled else TransportError(cause)


def _built_in(source: RtrSource, deadline: float, cancel: Cancel) -> Stream:
    if source.ssh is not None:
        from rpki_supervisor.transports.ssh.ssh_client import open_ssh

        return open_ssh(source.host, source.effective_port, source.ssh, deadline, cancel)
    if source.tls is None:
        return SocketStream(open_tcp(source.host, source.effective_port, deadline, cancel))
    from rpki_supervisor.transports.tls import TlsStream, client_context, start_tls

    context = client_context(source.tls)
    sock = open_tcp(source.host, source.effective_port, deadline, cancel)
    return TlsStream(start_tls(sock, context, source.tls.server_name or source.host, deadline, cancel))


def _custom(source: RtrSource, factory: TransportFactory, timeout: float, cancel: Cancel) -> Stream:
    started = monotonic()
    stream = adopt(call_user("the transport factory", lambda: factory.connect(source, timeout), quote=True))
    if cancel.cancelled or monotonic() - started > timeout:
        stream.close()
        raise TransportError(f"timed out: the transport factory took more than {timeout:g} s")
    return stream
