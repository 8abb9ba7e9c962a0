"""Polling for changed config files."""

import logging
import math
import threading
from collections.abc import Callable
from typing import Self

from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.live.live_config import LiveConfig
from rpki_supervisor.model.errors import ConfigurationError

log = logging.getLogger(__name__)


class Watcher:
    """Reloads a `LiveConfig` when its files change. Call `poll` every `interval` seconds, or `start` it.

    `on_change` gets each new document once it is current. `on_error` gets each failure, one of `on_change`
    too; without it, failures are logged. Files must stay the same for `settle` seconds to be loaded.
    As a context manager, it stops at the end of the block.
    """

    def __init__(
        self,
        live: LiveConfig,
        *,
        interval: float = 2.0,
        settle: float = 0.2,
        handover: float | None = None,
        on_change: Callable[[ConfigDocument], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        if not (0 < interval < math.inf and 0 <= settle < math.inf):
            raise ConfigurationError("a watcher's interval should be above 0 seconds, and settle not below")
        self.live = live
        self.interval = interval
        self._settle = settle
        self._handover = handover
        self._on_change = on_change
        self._on_error = on_error or self._log
        self._logged: str | None = None
        self._stopped = threading.Event()
        self._polling = threading.RLock()
        self._thread: threading.Thread | None = None

    def poll(self) -> bool:
        """Look once. True if a change was loaded; one that failed is tried again. Blocks; raises nothing."""
        loaded = False
        with self._polling:
            if self._stopped.is_set():
                return False
            try:
                loaded = self.live.reload_if_changed(settle=self._settle, handover=self._handover)
                self._logged = None
                if loaded and self._on_change:
                    self._on_change(self.live.current)
            except Exception as error:
                self._report(error)
        return loaded

    def start(self) -> Self:
        """Poll on a thread of its own, until `stop`."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rpki-config-watcher", daemon=True)
            self._thread.start()
        return self

    def stop(self) -> None:
        """End it for good. Blocks until a poll under way has ended; may be called from a callback."""
        self._stopped.set()
        with self._polling:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(self.interval):
            self.poll()

    def _report(self, error: Exception) -> None:
        try:
            self._on_error(error)
        except Exception:
            log.exception("the watcher's on_error failed")

    def _log(self, error: Exception) -> None:
        # A broken file fails at every poll, and is worth one line.
        if str(error) != self._logged:
            self._logged = str(error)
            log.error("following the config files failed: %s", "; ".join(self._logged.splitlines()))
