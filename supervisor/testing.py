"""For your tests and ours: a real, scriptable RTR cache, a manual clock, and waiting without sleep."""

from collections.abc import Callable

from rpki_supervisor._cache import RtrCache
from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.model.clock import ManualClock
from rpki_supervisor.model.concurrency.waiting import wait_for
from rpki_supervisor.model.status import Status

__all__ = ["ManualClock", "RtrCache", "wait_for_status"]


def wait_for_status(
    supervisor: SupervisorBase, predicate: Callable[[Status], object], timeout: float = 10
) -> Status:
    """Block until the status of a `Supervisor` or `Client` satisfies `predicate`, and return that status.

    It looks again whenever something is published, so a state that lasts an instant can be missed.
    Raises `TimeoutError` after `timeout` seconds of real time.
    """

    def look() -> Status | None:
        status = supervisor.get_status()
        return status if predicate(status) else None

    found = wait_for(look, supervisor.engine.publisher.listening, timeout)
    if found is None:
        raise TimeoutError(f"not reached within {timeout:g} s: {supervisor.get_status().describe_sources()}")
    return found
