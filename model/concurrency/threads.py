"""The one place where threads are made.

Each thread has a name that begins with `rpki-`, so that a host can tell ours from its own. Each is a daemon,
so that an object that was never closed does not keep Python from exiting. Python cannot kill a thread, so
whoever starts one keeps it, and joins it when closing. A supervisor keeps its threads in `Workers`.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor


def start_thread(name: str, work: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Raises `RuntimeError` if the system has no thread to give."""
    thread = threading.Thread(target=work, args=arguments, name=f"rpki-{name}", daemon=True)
    thread.start()
    return thread


def start_timer(name: str, seconds: float, action: Callable[[], object]) -> threading.Timer:
    """Call `action` after `seconds` of real time, unless the timer is cancelled first."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
    timer.name, timer.daemon = f"rpki-{name}", True
    timer.start()
    return timer


def serial_executor(name: str) -> "Executor":
    """Runs short jobs in order, on one thread. That one is no daemon, so the caller must shut it down."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, f"rpki-{name}")
