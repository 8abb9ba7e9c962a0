"""Waiting until a look at shared state finds something, in a thread or in asyncio, without polling.

A waiter starts to listen before it first looks, and looks again after each wake-up, so it misses no change.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar

from rpki_supervisor.model.clock import monotonic

T = TypeVar("T")

Listening = Callable[[Callable[[], None]], AbstractContextManager[None]]
"""Calls its argument whenever the state may have changed, for as long as its block lasts."""


class Listeners:
    """Shared state that wakes those who wait for it. Call `notify` after each change."""

    def __init__(self) -> None:
        self._listeners_lock = threading.Lock()
        self._listeners: tuple[Callable[[], None], ...] = ()

    def notify(self) -> None:
        for listener in self._listeners:
            listener()

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` at each change during the block. It runs on an actor, so it only wakes someone."""
        with self._listeners_lock:
            self._listeners += (listener,)
        try:
            yield
        finally:
            with self._listeners_lock:
                self._listeners = tuple(other for other in self._listeners if other is not listener)


def wait_for(look: Callable[[], T | None], listening: Listening, timeout: float | None) -> T | None:
    """What `look` found; None after `timeout` seconds of real time."""
    changed = threading.Event()
    deadline = None if timeout is None else monotonic() + timeout
    with listening(changed.set):
        while (found := look()) is None:
            left = None if deadline is None else min(deadline - monotonic(), threading.TIMEOUT_MAX)
            if left is not None and left <= 0:
                return None
            changed.wait(left)
            changed.clear()
        return found


async def await_for(look: Callable[[], T | None], listening: Listening, timeout: float | None) -> T | None:
    """As `wait_for`, without blocking the loop."""
    import asyncio

    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop was closed with the waiter still in it
            loop.call_soon_threadsafe(changed.set)

    with listening(wake), suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while (found := look()) is None:
                await changed.wait()
                changed.clear()
            return found
    return None


def backoff(failures: int, longest: float) -> float:
    """About a second after the first failure, doubling up to `longest`. Jitter keeps a fleet out of step."""
    return min(2.0 ** min(failures - 1, 30), longest) * random.uniform(0.75, 1.0)
