"""Serving a supervisor's effective set to routers."""

import ipaddress
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.actors.waiting import wait_for
from rpki_supervisor.config.files.disk import Content
from rpki_supervisor.config.schema.service import RtrService, split_address
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import RouterInfo, Status
from rpki_supervisor.transports.routers.listener import ListenAddress, ListenerOptions, RtrListener

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)


class RtrServer:
    """Follows the supervisor until either is closed. Routers keep their sessions through every change."""

    def __init__(self, engine: Engine, service: RtrService) -> None:
        engine.publisher.read()
        self.service = service
        self._closing = threading.Lock()
        self._tls_files = _tls_files(service)
        self._listener = RtrListener(_endpoints(service), _options(service), clock=engine.context.clock)
        try:
            self.join(engine)
        except BaseException:
            self._listener.close()
            raise

    def join(self, engine: Engine) -> None:
        """Follow `engine`: at the start, or after `leave`. Routers get the difference as a delta."""
        self._publish(engine.current().snapshot)
        self._engine, self._left = engine, threading.Event()
        self._thread = engine.context.workers.spawn("rtr server", partial(self._follow, engine, self._left))
        engine.annotations.append(self._annotate)
        engine.own(self.close)

    def leave(self) -> None:
        """Outlive the supervisor, to `join` its successor. The last set is served until its deadline."""
        if not self._left.is_set():
            self._left.set()
            self._engine.annotations.remove(self._annotate)
            self._engine.disown(self.close)
            self._engine.publisher.notify()
            patience = self._engine.publisher.last.world.config.cleanup_timeout / 2
            self._thread.join(patience if self._closing.locked() else None)

    @property
    def addresses(self) -> tuple[tuple[str, int], ...]:
        """The host and port of each address as bound: those of `listen`, then those of `tls_listen`."""
        return self._listener.addresses

    @property
    def routers(self) -> tuple[RouterInfo, ...]:
        """Those connected now, oldest first."""
        return self._listener.routers()

    def retune(self, service: RtrService) -> bool:
        """Take a new `allow` and `max_connections`, for later connections. False if more differs."""
        if (
            replace(service, allow=self.service.allow, max_connections=self.service.max_connections)
            != self.service
        ):
            return False
        self.service, self._listener.options = service, _options(service)
        return True

    def renewed(self) -> list[str]:
        """The settings whose files have changed since they were read. Blocks on the disk."""
        return [name for name, now in _tls_files(self.service).items() if now != self._tls_files[name]]

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Load changed certificates, or raise `ConfigurationError`. Routers get them after the block."""
        files = _tls_files(self.service)
        context = None if files == self._tls_files else _server_context(self.service)
        yield
        if context is not None:
            self._listener.renew_tls(context)
            self._tls_files = files

    def close(self) -> None:
        """Stop listening and hang up; routers keep what they have. Blocks briefly; may be called again."""
        if self._closing.acquire(blocking=False):
            self._listener.close()
            self.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _annotate(self, status: Status) -> Status:
        return replace(status, routers=status.routers + self.routers)

    def _publish(self, snapshot: Snapshot) -> None:
        self._served = snapshot
        self._listener.publish(snapshot.view.records, snapshot.deadline)

    def _follow(self, engine: Engine, left: threading.Event) -> None:
        """Only the newest snapshot matters, so there is no queue to overflow."""
        publisher = engine.publisher

        def over() -> bool:
            return publisher.closed is not None or left.is_set() or self._closing.locked()

        def news() -> bool | None:
            return over() or publisher.last.snapshot is not self._served or None

        try:
            while wait_for(news, publisher.listening, None) and not over():
                self._publish(publisher.last.snapshot)
        except Exception:
            log.exception("the RTR server can no longer follow the data")
        if not left.is_set():
            # Routers should turn to another cache, not be renewed from data that nobody keeps up.
            self._listener.close()


def _options(service: RtrService) -> ListenerOptions:
    allow = None if service.allow is None else tuple(map(ipaddress.ip_network, service.allow))
    return ListenerOptions(
        max_version=service.max_version, allow=allow, max_connections=service.max_connections
    )


def _tls_files(service: RtrService) -> dict[str, Content]:
    return {name: Content.of(path) for name, path in service.files.items()}


def _endpoints(service: RtrService) -> list[ListenAddress]:
    tls = _server_context(service) if service.tls_listen else None
    return [
        *(ListenAddress(*split_address(address)) for address in service.listen),
        *(ListenAddress(*split_address(address), tls) for address in service.tls_listen),
    ]


def _server_context(service: RtrService) -> "SSLContext":
    from rpki_supervisor.transports.certificates import server_context  # only TLS pays for importing ssl

    assert service.cert_file is not None
    return server_context(("service", "rtr"), service.cert_file, service.key_file, service.client_ca_file)
