"""Serves the HTTP API on listeners of its own, from one thread.

It may run inside another program, so it installs no signal handlers. The sockets are opened before the
constructor returns, so an address that is in use is an error there, and nothing is left open after it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.config.files.disk import FileContent
from rpki_supervisor.config.schema.service import HttpService, split_address
from rpki_supervisor.config.schema.values import join_address
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.service.http import create_app, require_extra
from rpki_supervisor.transports.tcp import listen_on

if TYPE_CHECKING:
    from ssl import SSLContext

_CLOSE_SECONDS = 5.0


class HttpServer(Closing):
    """Serves the API from when it is made until `close`. It installs no signal handlers.

    `supervisor` is as for `create_app`. Raises `ConfigurationError` without the extra `http` or if the
    certificate cannot be used, and `TransportError` if it cannot listen on one of the addresses. It then
    holds nothing.
    """

    def __init__(
        self, supervisor: SupervisorBase | Callable[[], SupervisorBase], service: HttpService
    ) -> None:
        require_extra("fastapi", "prometheus_client", "uvicorn")
        from rpki_supervisor.service.http.access import LOCAL_NAME
        from rpki_supervisor.service.http.asgi_server import AsgiServer
        from rpki_supervisor.service.http.shortcut import Shortcut

        self._service = service
        self._files, tls = self._read_files(), self._tls_context()
        bound = [address.rpartition(":")[0].lower() for address in service.listen]
        self.app = create_app(
            supervisor,
            max_body_bytes=service.max_body_bytes,
            normal_lag=service.normal_lag,
            hosts=(*service.hosts, *(name for name in bound if not LOCAL_NAME.fullmatch(name))),
            token=service.token,
        )
        with ExitStack() as undo:
            undo.callback(self.app.state.recorder.close)
            sockets = [undo.enter_context(listen_on(*split_address(text))) for text in service.listen]
            self.addresses: tuple[tuple[str, int], ...] = tuple(s.getsockname()[:2] for s in sockets)
            """The host and port of each listener, with the port that the system chose for port 0."""
            scheme = "https" if tls else "http"
            self.urls = tuple(f"{scheme}://{join_address(*address)}" for address in self.addresses)
            self._server = AsgiServer(
                self.app, sockets, tls=tls, shortcut=Shortcut(self.app, self.app.state.api.access)
            )
            self._thread = start_thread("http", self._server.run)
            undo.pop_all()

    @property
    def url(self) -> str:
        """The URL of the first listener, such as `http://127.0.0.1:8323`."""
        return self.urls[0]

    @property
    def running(self) -> bool:
        """False once it has been closed, or has failed."""
        return self._thread.is_alive()

    def renewed(self) -> list[str]:
        """The settings whose files have changed since they were read. Blocks on the disk."""
        return [name for name, now in self._read_files().items() if now != self._files[name]]

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Load a changed certificate, or raise `ConfigurationError`. It applies after the block."""
        files = self._read_files()
        tls = self._server.tls if files == self._files else self._tls_context()
        yield
        self._server.tls, self._files = tls, files

    def _read_files(self) -> dict[str, FileContent]:
        return {name: FileContent.of(path) for name, path in self._service.files.items()}

    def _tls_context(self) -> "SSLContext | None":
        if self._service.cert_file is None:
            return None
        from rpki_supervisor.transports.certificates import server_context

        return server_context(("service", "http"), self._service.cert_file, self._service.key_file)

    def close(self) -> None:
        """Stop listening and drop every connection. Blocks until the ports are free; may be called again."""
        self._server.stop()
        self._thread.join(_CLOSE_SECONDS)
        self.app.state.recorder.close()
