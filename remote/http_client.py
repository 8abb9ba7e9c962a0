"""`RemoteClient`, which asks another process over HTTP for what a supervisor would answer.

Input is parsed here, so that bad input raises the same errors as it does in a supervisor. A batch that is too
large for one request is sent in parts, and all parts are answered from the same snapshot.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.config.schema.client import Tls
from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.model.clock import SYSTEM_CLOCK, Clock, monotonic
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.errors import DataUnavailableError, SnapshotGone
from rpki_supervisor.model.queries import Queries
from rpki_supervisor.model.records import record_classes
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.text.asns import AsnLike, OriginLike, parse_origin
from rpki_supervisor.model.text.columns import Column
from rpki_supervisor.model.text.prefixes import PrefixLike, format_prefix, parse_prefix
from rpki_supervisor.model.validate.aspa import PathExplanation, Role, parse_neighbor
from rpki_supervisor.model.validate.aspa_index import PathBatch
from rpki_supervisor.model.validate.explain import Explanation
from rpki_supervisor.model.validate.paths import AsPathLike, Paths, path_text
from rpki_supervisor.model.validate.routes import OnError, Routes, refuse_marked
from rpki_supervisor.model.validate.verdicts import ERROR_CODE, PathValidity, Validity, Verdicts
from rpki_supervisor.remote import http_wire as wire
from rpki_supervisor.remote.error_codec import BodyTooLarge, ServerUnavailable
from rpki_supervisor.remote.http_connection import ApiConnection
from rpki_supervisor.remote.http_watch import RemoteRouteWatch

_ROWS_A_REQUEST = 131_072
_BATCH_ATTEMPTS = 3
_LONGEST_POLL = 5.0
_RECONNECT_PAUSE = 0.2


class RemoteClient(Queries, Closing):
    """Asks a daemon, or a host that mounts the API, at `url`. It cannot change anything there.

    The queries take, give and raise what a `Supervisor`'s do, but each blocks for a request. A server that
    cannot be reached raises an error that is both `DataUnavailableError` and `TransportError`; one with too
    much under way, `ResourceLimitError`. Any thread may use it, and so may a forked child.

    `timeout` bounds each request, to the end of its reply. A reply past `max_reply_bytes` raises
    `ResourceLimitError`. `token` is the server's bearer token; if it is missing or wrong, calls raise
    `ConfigurationError`. `tls` says how to verify an https server, and `headers` go with every request.
    Making one opens no connection; a bad `url` raises `ConfigurationError`.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float = 30.0,
        max_reply_bytes: int = 2**30,
        token: str | Secret | None = None,
        tls: Tls | None = None,
        headers: Mapping[str, str] | None = None,
        clock: Clock | None = None,
    ) -> None:
        text = token.reveal() if isinstance(token, Secret) else token
        bearer = {} if text is None else {"authorization": f"Bearer {text.strip()}"}
        self._server = ApiConnection(url, timeout, tls, {**(headers or {}), **bearer}, max_reply_bytes)
        self._clock = clock or SYSTEM_CLOCK
        self._rows_a_request = _ROWS_A_REQUEST
        self._downloaded: dict[str | None, tuple[str | None, Snapshot]] = {}
        self._watches: WeakSet[RemoteRouteWatch] = WeakSet()
        self._closing = threading.Event()

    def validate(self, prefix: PrefixLike, origin: OriginLike) -> Validity:
        """As `Supervisor.validate`. Blocks for one request."""
        return Validity(self._server.json("api/v1/validate", _route(prefix, origin))["verdict"])

    def explain(self, prefix: PrefixLike, origin: OriginLike) -> Explanation:
        """As `Supervisor.explain`. Blocks for one request."""
        return Explanation.from_dict(self._server.json("api/v1/explain", _route(prefix, origin)))

    def validate_many(
        self, prefixes: Routes | Column, origins: Column | None = None, *, errors: OnError = "raise"
    ) -> Verdicts[Validity]:
        """Parsed here and sent as numbers. A large batch goes in parts, all answered from one snapshot."""
        routes = Routes.of(prefixes, origins, errors)
        codes = np.full(len(routes), ERROR_CODE, np.uint8)
        sound = np.ones(len(routes), np.bool_)
        sound[list(routes.errors)] = False
        sent = routes.take(sound) if routes.errors else routes
        name, codes[sound] = self._batch(
            "validate", len(sent), lambda at: wire.routes_to_bytes(sent.take(at))
        )
        return Verdicts(Validity, codes, name, routes.errors)

    def verify_path(
        self, path: AsPathLike, role: Role | str, neighbor: AsnLike | None = None
    ) -> PathValidity:
        """As `Supervisor.verify_path`. Blocks for one request."""
        return self.explain_path(path, role, neighbor).verdict

    def explain_path(
        self, path: AsPathLike, role: Role | str, neighbor: AsnLike | None = None
    ) -> PathExplanation:
        """As `Supervisor.explain_path`. Blocks for one request."""
        query = {"path": path_text(path), "role": Role.parse(role), "neighbor": parse_neighbor(neighbor)}
        return PathExplanation.from_dict(self._server.json("api/v1/explain-path", query))

    def verify_paths(
        self,
        paths: Paths | Column,
        role: Role | str | Column,
        neighbor: AsnLike | Column | None = None,
        *,
        errors: OnError = "raise",
    ) -> Verdicts[PathValidity]:
        """Parsed here and sent as numbers. A large batch goes in parts, all answered from one snapshot."""
        batch = PathBatch.read(paths, role, neighbor, errors)
        name, codes = self._batch("verify-paths", len(batch.paths), lambda at: wire.paths_to_bytes(batch, at))
        codes[list(batch.errors)] = ERROR_CODE
        return Verdicts(PathValidity, codes, name, batch.errors)

    def snapshot(self, source: str | None = None, *, snapshot_id: str | None = None) -> Snapshot:
        """Download the current snapshot, or that of one source, unless it is the one downloaded last.

        It then answers in this process, without the server, until its deadline by this machine's clock.
        `snapshot_id` asks for the one that gave an answer, and raises `SnapshotGone` if it is not retained.
        """
        etag, held = self._downloaded.get(source, (None, None))
        query = {"source": source, "snapshot": snapshot_id}
        response = self._server.request("api/v1/snapshot.bin", query, etag=etag)
        if held is None or response.status == 200:
            held = Snapshot.from_bytes(response.data, self._clock)
            self._downloaded[source] = response.headers.get("etag"), held
        return held

    def get_status(self) -> Status:
        """The server's status. Blocks for one request."""
        return Status.from_dict(self._server.json("api/v1/status"))

    def compare(self, *sources: str, limit: int = 100) -> dict[str, Any]:
        """Where the server's sources, or those named, disagree: the reply of `/api/v1/compare`."""
        query = {"sources": ",".join(sources) or None, "limit": limit}
        comparison: dict[str, Any] = self._server.json("api/v1/compare", query)
        return comparison

    def wait_ready(
        self,
        timeout: float | None = None,
        *,
        required: Iterable[str] | None = None,
        source: str | None = None,
    ) -> Status:
        """As `Supervisor.wait_ready`, and it waits for the server to come up too. The default is 30 s."""
        timeout = 30.0 if timeout is None else timeout
        deadline = monotonic() + timeout
        classes = None if required is None else ",".join(record_classes(required))
        while True:
            wait = min(max(deadline - monotonic(), 0), _LONGEST_POLL)
            try:
                query = {"required": classes, "source": source, "wait": wait}
                self._server.json("readyz", query, timeout=wait + min(self._server.timeout, 2))
                return self.get_status()
            except DataUnavailableError as error:
                if (left := deadline - monotonic()) <= 0:
                    raise TimeoutError(f"not ready after {timeout:g} s: {error}") from None
                if isinstance(error, ServerUnavailable):
                    self._closing.wait(min(left, _RECONNECT_PAUSE))

    def watch_routes(self, prefixes: Routes | Column, origins: Column | None = None) -> RemoteRouteWatch:
        """As `Supervisor.watch_routes`. The routes go in one request, at 26 bytes each."""
        routes = Routes.of(prefixes, origins)
        refuse_marked(routes.errors, "raise")
        silence = max(self._server.timeout, 2 * wire.HEARTBEAT_SECONDS)
        body = wire.routes_to_bytes(routes)
        watch = RemoteRouteWatch(self._server.stream("api/v1/watch", body, silence), routes)
        self._watches.add(watch)
        return watch

    def close(self) -> None:
        """End the watches and connections. Later calls raise `ClosedError`; snapshots keep working."""
        self._closing.set()
        for watch in list(self._watches):
            watch.close()
        self._server.close()
        self._downloaded.clear()

    def __repr__(self) -> str:
        return f"<RemoteClient {self._server.url}>"

    def _batch(
        self, kind: str, rows: int, encode: Callable[[slice], bytes]
    ) -> tuple[SnapshotId, NDArray[np.uint8]]:
        for _ in range(_BATCH_ATTEMPTS - 1):
            with suppress(SnapshotGone):
                return self._in_parts(f"api/v1/{kind}", rows, encode)
        return self._in_parts(f"api/v1/{kind}", rows, encode)

    def _in_parts(
        self, path: str, rows: int, encode: Callable[[slice], bytes]
    ) -> tuple[SnapshotId, NDArray[np.uint8]]:
        codes, start, token = np.empty(rows, np.uint8), 0, None
        while True:
            stop = min(start + self._rows_a_request, rows)
            if token is None and stop < rows:
                token = self._server.json("api/v1/snapshot")["snapshot_id"]
            try:
                answer = self._server.request(path, {"snapshot": token}, body=encode(slice(start, stop)))
            except BodyTooLarge:
                if stop - start <= 1:
                    raise
                self._rows_a_request = (stop - start) // 2
                continue
            except DataUnavailableError as error:
                if (
                    token
                    and not isinstance(error, ServerUnavailable)
                    and self.get_status().snapshot_id != token
                ):
                    raise SnapshotGone(str(error)) from None  # it expired part-way, and has a successor
                raise
            name, codes[start:stop] = wire.codes_from_bytes(answer.data, stop - start)
            if (start := stop) == rows:
                return name, codes


def _route(prefix: PrefixLike, origin: OriginLike) -> dict[str, object]:
    text, asn = format_prefix(*parse_prefix(prefix)), parse_origin(origin)
    return {"prefix": text, "origin": "none" if asn is None else asn}
