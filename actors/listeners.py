"""Those who want to be woken when something changes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Listeners:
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
