"""The public `Supervisor`, for programs that use threads.

It keeps no data of its own. Queries read the state that the actors have published, and every other call goes
to them through the engine, so any thread may use it. `Client` offers the same for asyncio.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.model.clock import SYSTEM_CLOCK, Clock
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.concurrency.waiting import wait_for
from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.model.status import Status, Worker
from rpki_supervisor.state.config_changes import ApplyConfig, ConfigReceipt, PatchConfig

if TYPE_CHECKING:
    from rpki_supervisor.actors.engine import RtrServer
    from rpki_supervisor.config.live.live_config import LiveConfig
    from rpki_supervisor.model.text.typed_times import MomentLike
    from rpki_supervisor.readers.exports.formats import JsonReader
    from rpki_supervisor.remote.admin_server import AdminServer
    from rpki_supervisor.transports.custom import TransportFactory

    Transports = Mapping[str, TransportFactory] | None
    Readers = Mapping[str, JsonReader] | None


def withdrawn(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the change was not committed within {timeout:g} s, and is withdrawn")


class Supervisor(SupervisorBase, Closing):
    """Keeps RPKI data in sync, and answers from it. Make one with `start`; any thread may use it."""

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise TypeError("make a supervisor with Supervisor.start(config)")
        self._attach(engine)

    @classmethod
    def start(
        cls,
        config: ClientConfig,
        *,
        transports: "Transports" = None,
        readers: "Readers" = None,
        clock: Clock | None = None,
    ) -> Self:
        """Start the sources, without waiting for them: `wait_ready` does that.

        `transports` and `readers` bind your own objects to source ids. With `persistence` it blocks
        while it loads the stored data. Raises `ConfigurationError`, `ResourceLimitError` or, for a
        required store, `PersistenceError`, and then nothing is running.
        """
        return cls(Engine(config, transports, readers, clock or SYSTEM_CLOCK))

    def wait_ready(
        self,
        timeout: float | None = None,
        *,
        required: Iterable[str] | None = None,
        source: str | None = None,
    ) -> Status:
        """Block until the active group has the `required` classes of records; or until `source` has synced.

        The defaults are the config's `startup_timeout` and `required`. Raises `TimeoutError`, which says
        what each source is doing; they keep trying.
        """
        look = self.engine.readiness(required, source)
        timeout = self._startup_timeout() if timeout is None else timeout
        return self._ready(wait_for(look, self._publisher.listening, timeout), timeout, source)

    @overload
    def ask(
        self, message: ApplyConfig | PatchConfig, block: Literal[True] = True, timeout: float | None = None
    ) -> ConfigReceipt: ...
    @overload
    def ask(
        self, message: ApplyConfig | PatchConfig, block: Literal[False], timeout: float | None = None
    ) -> Future[ConfigReceipt]: ...
    def ask(
        self, message: ApplyConfig | PatchConfig, block: bool = True, timeout: float | None = None
    ) -> ConfigReceipt | Future[ConfigReceipt]:
        """Commit a change, whole or not at all, and give its receipt.

        Raises `ConfigurationConflictError` if the revision has moved on, `ConfigurationError` if the
        change is refused, `ResourceLimitError` if it breaks a limit or another change is being prepared,
        and `TimeoutError` after `timeout`. After each of these, nothing has changed.

        A `PatchConfig` needs files that a `LiveConfig` has attached, and cannot be withdrawn once it saves.
        With `block=False` it returns a future at once, and a refusal is also reported as by `tell`. If the
        future's `cancel()` succeeds, nothing is published.
        """
        if not block:
            return self.engine.tell(message)
        future = self.engine.submit(message, has_callbacks=False)
        try:
            return future.result(timeout)
        except TimeoutError:
            if future.cancel():
                raise withdrawn(timeout) from None
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def apply_config(
        self,
        config: ClientConfig,
        *,
        expected_revision: ConfigRevision,
        transports: "Transports" = None,
        readers: "Readers" = None,
        handover: float | None = None,
    ) -> ConfigReceipt:
        """`ask` with an `ApplyConfig` of these arguments. Blocks until the commit."""
        return self.ask(
            ApplyConfig(config, expected_revision, transports=transports, readers=readers, handover=handover)
        )

    def plan_config(
        self,
        config: ClientConfig,
        *,
        expected_revision: ConfigRevision | None = None,
        transports: "Transports" = None,
        readers: "Readers" = None,
        handover: float | None = None,
    ) -> ConfigReceipt:
        """The receipt that `apply_config` would give now, or the error that it would raise. Changes nothing.

        The receipt's `effect` counts the records that would come and go, and gives the verdicts that would
        change for each open `watch_routes`. Blocks while it works that out, and while it reads the key and
        certificate files of new sources.
        """
        revision = self.get_config().revision if expected_revision is None else expected_revision
        return self.engine.plan(
            ApplyConfig(config, revision, transports=transports, readers=readers, handover=handover)
        )

    def refresh(self, source: str | None = None) -> None:
        """Have one source, or all, query or poll now, also if waiting to retry.

        Does not block. An unknown id raises `InvalidInputError`.
        """
        self.engine.refresh(source)

    def accept(self, source: str) -> tuple[Incident, ...]:
        """Tell the guard that a source is right as it is, and return the incidents that this ends.

        Its held records are withdrawn, an update that was refused as a collapse is applied, and its group
        counts as level with the others. Blocks until that is published, which takes milliseconds. An unknown
        id raises `InvalidInputError`.
        """
        return self.engine.accept(source)

    def pin(self, as_of: "MomentLike | None" = None, duration: float | timedelta | str = 3600) -> Status:
        """Serve one fixed set for `duration` seconds: the present one, or from the journal that of `as_of`.

        Queries, routers and readers of the store all get that set, even past its deadline, while the sources
        go on syncing. A pin replaces the one before it. Blocks until it is published, and returns the status
        then. Raises `DataUnavailableError` if there is no such set, and then nothing has changed.
        """
        return self.engine.pin(as_of, duration)

    def unpin(self) -> Status:
        """End the pin, if there is one. Blocks until that is published, and returns the status then."""
        return self.engine.set_pin(None)

    def flush(self, timeout: float | None = None) -> ConfigRevision | None:
        """Block until the present state is in the store and the journal.

        Returns its revision, or None without a store.
        Raises `PersistenceError` if a write fails, or takes longer than `timeout`, by default the
        config's `flush_timeout` (it is then a `TimeoutError` too). Nothing is undone, and writing goes on.
        """
        return self.engine.flush(timeout)

    def serve_rtr(self, *listen: str, **fields: Any) -> "RtrServer":
        """Serve the effective set to routers, on addresses such as `"127.0.0.1:3324"`, until closed.

        `fields` are those of `[service.rtr]`, such as `allow`, `max_version` and `tls_listen`. Blocks while
        it encodes the first set. Raises `ConfigurationError`, or `TransportError` if it cannot listen.
        """
        from rpki_supervisor.config.schema.service import RtrService

        return self.engine.serve_rtr(RtrService(**{"listen": listen, **fields}))

    def serve_admin(self, *listen: str, live: "LiveConfig | None" = None, **fields: Any) -> "AdminServer":
        """Take requests from `AdminClient`s, on addresses such as `"ipc://admin.sock"`, until closed.

        `fields` are those of `[service.admin]`. `live` is attached, for `PatchConfig` and `reload`; with no
        address, its own `[service.admin]` is used. Blocks on the disk. Raises `ConfigurationError`, or
        `TransportError` if it cannot listen.
        """
        from rpki_supervisor.config.schema.service import AdminService
        from rpki_supervisor.remote.admin_server import AdminServer

        named = live.current.service.admin if live is not None and not (listen or fields) else None
        service = named or AdminService(**{"listen": listen, **fields})
        if live is not None:
            live.attach(self)
        return AdminServer.embedded(self.engine, service)

    def close(self) -> tuple[Worker, ...]:
        """Stop the sources and the actors, and cancel a change that is being prepared.

        Blocks for at most `cleanup_timeout`, and returns the threads that outlived it, such as a reader
        of yours that does not return. Snapshots that were handed out keep working. It may be called again.
        """
        return self.engine.close()
