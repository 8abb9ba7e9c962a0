"""The read-only HTTP API and its metrics. They need the extra `http`, and import it when first used."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rpki_supervisor.model.errors import ConfigurationError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from rpki_supervisor._face import Face


def require_extra(*modules: str) -> None:
    """Raise `ConfigurationError`, saying what to install, unless `modules` can be imported."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ConfigurationError(
            f"the HTTP API and metrics need {' and '.join(missing)}: pip install 'rpki-supervisor[http]'",
            code="missing_dependency",
        )


def create_app(supervisor: "Face | Callable[[], Face]", *, max_body_bytes: int = 64 * 2**20) -> "FastAPI":
    """The API as an ASGI application for asyncio, which a host may mount under any path.

    `supervisor` is a `Supervisor`, a `Client` (which may be opened later), or a function that gives the
    one to answer from. The application neither starts nor closes it, and needs no lifespan.
    Raises `ConfigurationError` without the extra `http`.
    """
    require_extra("fastapi", "prometheus_client")
    from rpki_supervisor.service.http.app import build_app

    return build_app(supervisor, max_body_bytes)
