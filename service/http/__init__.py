"""The read-only HTTP API and its metrics. They need the extra `http`, and import it when first used."""

from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.config.schema.service import MAX_BODY_BYTES, NORMAL_LAG
from rpki_supervisor.model.errors import ConfigurationError

if TYPE_CHECKING:
    from fastapi import FastAPI
    from prometheus_client.registry import Collector

    from rpki_supervisor._supervisor_base import SupervisorBase


def require_extra(*modules: str) -> None:
    """Raise `ConfigurationError`, saying what to install, unless `modules` can be imported."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ConfigurationError(
            f"the HTTP API and metrics need {' and '.join(missing)}: pip install 'rpki-supervisor[http]'",
            code="missing_dependency",
        )


def create_app(
    supervisor: "SupervisorBase | Callable[[], SupervisorBase]",
    *,
    max_body_bytes: int = MAX_BODY_BYTES,
    normal_lag: float = NORMAL_LAG,
    hosts: Iterable[str] | None = None,
    token: str | Secret | None = None,
) -> "FastAPI":
    """The API as an ASGI application for asyncio, which a host may mount under any path.

    `supervisor` is a `Supervisor`, a `Client` (which may be opened later), or a function that gives the
    one to answer from. The application neither starts nor closes it, and needs no lifespan.
    `normal_lag` is as for `metrics_collector`. `hosts` and `token` are as in `HttpService`, except that
    without `hosts` the application leaves it to the host to check the `Host` header.
    Raises `ConfigurationError` without the extra `http`.
    """
    require_extra("fastapi", "prometheus_client")
    from rpki_supervisor.service.http.access import AccessPolicy
    from rpki_supervisor.service.http.api_state import ApiState
    from rpki_supervisor.service.http.fastapi_app import build_app

    metrics = metrics_collector(supervisor, normal_lag=normal_lag)
    access = AccessPolicy(hosts, Secret(token) if isinstance(token, str) else token)
    return build_app(ApiState(_getter(supervisor), max_body_bytes, metrics, access))


def metrics_collector(
    supervisor: "SupervisorBase | Callable[[], SupervisorBase]",
    *,
    normal_lag: float = NORMAL_LAG,
    labels: Mapping[str, str] | None = None,
) -> "Collector":
    """The metrics, for a host's own registry: `REGISTRY.register(metrics_collector(supervisor))`.

    A record counts as disputed once the sources have differed on it for `normal_lag` seconds. `labels` go on
    every sample. A closed supervisor is `up 0`. Raises `ConfigurationError` without the extra `http`.
    """
    require_extra("prometheus_client")
    from rpki_supervisor.service.http.metrics import SupervisorCollector

    return SupervisorCollector(_getter(supervisor), normal_lag, labels or {})


def _getter(supervisor: "SupervisorBase | Callable[[], SupervisorBase]") -> "Callable[[], SupervisorBase]":
    return supervisor if callable(supervisor) else lambda: supervisor
