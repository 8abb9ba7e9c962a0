"""The API on listeners of its own, served from one thread."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.config.schema.service import HttpService, split_address
from rpki_supervisor.config.schema.values import join_address
from rpki_supervisor.service.http import create_app, require_extra
from rpki_supervisor.transports.tcp import listen_on

_CLOSE_SECONDS = 5.0


class HttpServer:
    """Serves the API from when it is made until `close`. It installs no signal handlers.

    `supervisor` is as for `create_app`. Raises `ConfigurationError` without the extra `http`, and
    `TransportError` if it cannot listen on one of the addresses; then it holds nothing.
    """

    def __init__(
        self, supervisor: SupervisorBase | Callable[[], SupervisorBase], service: HttpService
    ) -> None:
        require_extra("fastapi", "prometheus_client", "uvicorn")
        from rpki_supervisor.service.http.access import LOCAL_NAME
        from rpki_supervisor.service.http.serving import Serving
        from rpki_supervisor.service.http.shortcut import Shortcut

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
            self.urls = tuple(f"http://{join_address(*address)}" for address in self.addresses)
            self._serving = Serving(
                self.app, sockets, shortcut=Shortcut(self.app, self.app.state.backend.access)
            )
            self._thread = threading.Thread(target=self._serving.run, name="rpki-http", daemon=True)
            self._thread.start()
            undo.pop_all()

    @property
    def url(self) -> str:
        """That of the first listener, such as `http://127.0.0.1:8323`."""
        return self.urls[0]

    def close(self) -> None:
        """Stop listening and drop every connection. Blocks until the ports are free; may be called again."""
        self._serving.stop()
        self._thread.join(_CLOSE_SECONDS)
        self.app.state.recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
