"""The daemon's supervisor and listeners, and how they are replaced while it runs.

Starting a component can fail, for example because its port is taken. The daemon must then go on as it was.

- A new component is started before the old one is stopped, unless both need the same port or store.
- If any step fails, the earlier steps are undone. A listener that cannot be brought back shows in the status.
- The RTR server changes last, and outlives a change of supervisor, so that routers keep their sessions.
"""

import logging
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rpki_supervisor import Supervisor
from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.service import (
    AdminService,
    HttpService,
    RtrService,
    ServiceConfig,
    split_address,
)
from rpki_supervisor.config.schema.values import join_address
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.errors import (
    ClosedError,
    ConfigurationError,
    PersistenceError,
    RpkiError,
    TransportError,
)
from rpki_supervisor.model.ledger import DEFAULT_RECORD_LIMIT, LeftOff
from rpki_supervisor.model.status import Status
from rpki_supervisor.service.watches.watches import Watches
from rpki_supervisor.transports.check import check_listeners
from rpki_supervisor.transports.tcp import listen_on

if TYPE_CHECKING:
    from rpki_supervisor.remote.admin_server import AdminServer

log = logging.getLogger(__name__)

_WARM_UP_SECONDS = 45.0
"""The longest that an old supervisor goes on answering while its successor loads. An admin waits 60 s."""
_DRAIN_SECONDS = 0.2
"""How long the old supervisor stays open for requests that picked it just before the switch."""


class _Listener(NamedTuple):
    service: HttpService | RtrService
    server: Any


class Components:
    """The running components. Any thread may read `supervisor` and `engine`; the rest needs the lock."""

    def __init__(
        self, config: ClientConfig, config_file: Path | None = None, clock: Clock | None = None
    ) -> None:
        """Start the supervisor, with no listeners and no watches yet."""
        self.watches = Watches(config_file)
        self._listeners: dict[str, _Listener] = {}
        self._admin: AdminServer | None = None
        self._off: dict[str, LeftOff] = {}
        self._expiries: dict[str, float] = {}
        self._record_limit = DEFAULT_RECORD_LIMIT
        self.on_new_engine: Callable[[Engine], None] = lambda engine: None
        self._new_supervisor = partial(Supervisor.start, clock=clock)
        self._adopt(self._new_supervisor(config))

    @property
    def engine(self) -> Engine:
        return self.supervisor.engine

    @property
    def addresses(self) -> dict[str, tuple[str, ...]]:
        """What each listener is bound to."""
        bound = {
            name: tuple(join_address(*address) for address in server.addresses)
            for name, (_, server) in self._listeners.items()
        }
        return bound | ({"admin": self._admin.addresses} if self._admin and self._admin.addresses else {})

    def require_running(self) -> None:
        """Raise `ClosedError` if the HTTP server, the admin channel or the watches have ended by themselves.

        The process then exits, so that it can be restarted. The RTR server starts again by itself.
        """
        http = self._listeners.get("http")
        for name, server in (
            ("HTTP server", http and http.server),
            ("admin channel", self._admin),
            ("checking of the watches", self.watches),
        ):
            if server is not None and not server.running:
                raise ClosedError(f"the {name} has failed; the log above has the cause")

    def renewed(self) -> list[tuple[str, str]]:
        """Each listener and setting whose file has changed since the listener read it."""
        return [(name, file) for name, each in self._listeners.items() for file in each.server.renewed()]

    def check(self, service: ServiceConfig) -> None:
        """Raise what starting the listeners would, without touching those that run.

        A watcher tries a refused edit at every poll, and each undone restart would cost connections.
        """
        if problems := [problem for problem in check_listeners(service) if problem.path[1] not in self._off]:
            raise ConfigurationError.of(problems)
        held = {port for _, server in self._listeners.values() for _, port in server.addresses}
        with ExitStack() as probes:
            for name, wanted in ("http", service.http), ("rtr", service.rtr):
                if wanted is None or name in self._off:
                    continue
                for host, port in _addresses(wanted):
                    if port not in held:
                        probes.enter_context(listen_on(host, port))

    @contextmanager
    def listening_by(self, service: ServiceConfig, *, allow_degraded: bool = False) -> Iterator[None]:
        """Change the listeners, and change them back if one cannot start or the block raises."""
        off: dict[str, LeftOff] = {}

        @contextmanager
        def degradable(name: str) -> Iterator[None]:
            try:
                yield
            except ConfigurationError as error:
                if not (allow_degraded or name in self._off):
                    raise
                off[name] = LeftOff(("service", name), tuple(str(error).splitlines()))

        with ExitStack() as undo:
            with degradable("admin"):
                undo.enter_context(self._admin_by(service.admin))
            # A running RTR server comes last, so that no other listener's failure costs routers their
            # sessions. A new one comes first, so that /readyz never says yes while routers are refused.
            listeners = ("http", service.http), ("rtr", service.rtr)
            for name, wanted in listeners if "rtr" in self._listeners else reversed(listeners):
                with degradable(name):
                    undo.enter_context(self._listener_by(name, wanted))
            expiries = _certificate_expiries(service, off)
            yield
        self._off, self._expiries = off, expiries
        self.watches.configure(service.watch)
        self._record_limit = service.admin.record_limit if service.admin else DEFAULT_RECORD_LIMIT
        self.engine.ledger.set_limit(self._record_limit)

    @contextmanager
    def _admin_by(self, service: AdminService | None) -> Iterator[None]:
        if self._admin is not None:
            with self._admin.changing_to(service):
                yield
        elif service is None:
            yield
        else:
            from rpki_supervisor.remote.admin_server import AdminServer

            with ExitStack() as undo:
                server = undo.enter_context(AdminServer(lambda: self.engine, None))
                with server.changing_to(service):
                    yield
                self._admin = server
                undo.pop_all()

    @contextmanager
    def _listener_by(self, name: str, service: HttpService | RtrService | None) -> Iterator[None]:
        before = self._listeners[name].service if name in self._listeners else None
        try:
            self._set(name, service)
            with nullcontext() if service is None else self._listeners[name].server.renewing():
                yield
        except BaseException:
            self._restore(name, before)
            raise

    def _set(self, name: str, service: HttpService | RtrService | None) -> None:
        old = self._listeners.get(name)
        if service is None:
            self._stop(name)
        elif old is None:
            self._listeners[name] = self._start(service)
        elif old.service == service or (isinstance(service, RtrService) and old.server.retune(service)):
            self._listeners[name] = _Listener(service, old.server)
        else:
            try:
                new = self._start(service)
            except TransportError:
                # The old one has to make way. `check` has found that nothing else is in the way.
                self._stop(name)
                new = self._start(service)
            self._stop(name)
            self._listeners[name] = new

    def _restore(self, name: str, service: HttpService | RtrService | None) -> None:
        try:
            self._set(name, service)
        except RpkiError as error:
            log.error("the %s listener is off, because it cannot start again: %s", name, error)
            self._stop(name)
            self._off = {**self._off, name: LeftOff(("service", name), (str(error),))}

    def _start(self, service: HttpService | RtrService) -> _Listener:
        if isinstance(service, RtrService):
            return _Listener(service, self.engine.serve_rtr(service))
        from rpki_supervisor.service.http.server import HttpServer

        return _Listener(service, HttpServer(lambda: self.supervisor, service))

    def _stop(self, name: str) -> None:
        if name in self._listeners:
            self._listeners.pop(name).server.close()

    def rebuild(self, config: ClientConfig, service: ServiceConfig) -> None:
        """Go on with a new supervisor, and with these listeners. If it raises, the old config runs."""
        running = self.supervisor.get_config().config
        if not _share_store(running, config):
            with ExitStack() as undo:
                new = undo.enter_context(self._new_supervisor(config))
                with self.listening_by(service):
                    undo.pop_all()
            self._switch_to(new)
            return
        problem = self.supervisor.get_status().store_error
        if problem and config.persistence and config.persistence.mode == "required":
            raise PersistenceError(problem)
        with self.listening_by(service):
            # A store has one writer. The successor starts from what the old one leaves in it.
            _flush(self.supervisor)
            self.engine.release_store()
            try:
                new = self._new_supervisor(config)
            except RpkiError:
                self._switch_to(self._new_supervisor(running))
                raise
        self._switch_to(new)

    def _switch_to(self, new: Supervisor) -> None:
        old, rtr = self.supervisor, self._listeners.get("rtr")
        if (pin := old.engine.current().state.pin) is not None:
            new.engine.set_pin(pin)
        if old.get_status().ready:
            with suppress(TimeoutError):
                new.wait_ready(min(new.get_config().config.startup_timeout, _WARM_UP_SECONDS))
        if rtr is not None:
            rtr.server.leave()
        # A journal has one writer, which is the supervisor whose records go out.
        old.engine.recorder.release_journal()
        self._adopt(new)
        if rtr is not None:
            rtr.server.join(self.engine)
        self.engine.recorder.heartbeat()
        time.sleep(_DRAIN_SECONDS)
        _close(old)

    def _adopt(self, supervisor: Supervisor) -> None:
        engine = supervisor.engine
        engine.ledger.set_limit(self._record_limit)
        engine.annotations.append(self._annotate)
        self.watches.join(engine)
        self.on_new_engine(engine)
        self.supervisor = supervisor

    def _annotate(self, status: Status) -> Status:
        return replace(
            status, left_off=(*status.left_off, *self._off.values()), certificate_expiry=self._expiries
        )

    def close(self) -> None:
        if self._admin is not None:
            self._admin.close()
        for name in list(self._listeners):
            self._stop(name)
        self.watches.close()
        _close(self.supervisor)


def _certificate_expiries(service: ServiceConfig, off: Container[str]) -> dict[str, float]:
    """Call this when the listeners have just loaded their files, which may change again later."""
    expiries = {}
    for name, wanted in ("http", service.http), ("rtr", service.rtr):
        if wanted is not None and wanted.cert_file is not None and name not in off:
            from rpki_supervisor.transports.certificates import certificate_expiry

            expiries[name] = certificate_expiry(wanted.cert_file)
    return expiries


def _flush(supervisor: Supervisor) -> None:
    try:
        if supervisor.engine.publisher.closed is None:
            supervisor.flush()
    except PersistenceError as error:
        log.warning("%s", error)


def _close(supervisor: Supervisor) -> None:
    """Flush and then close, because closing alone may not wait long enough for a slow disk."""
    with supervisor:
        _flush(supervisor)


def _addresses(service: HttpService | RtrService) -> list[tuple[str, int]]:
    secure = (*service.tls_listen, *service.ssh_listen) if isinstance(service, RtrService) else ()
    return [split_address(address) for address in (*service.listen, *secure)]


def _share_store(one: ClientConfig, other: ClientConfig) -> bool:
    if one.persistence is None or other.persistence is None:
        return False
    return Path(one.persistence.path).resolve() == Path(other.persistence.path).resolve()
