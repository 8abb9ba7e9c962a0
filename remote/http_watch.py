"""The client's end of a route watch over HTTP.

A thread reads the stream into a short queue. While the queue is full it stops reading, so that the server's
limits apply to a slow reader. However the stream ends, the reader is told with `ResyncRequired`.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgpack
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError

from rpki_supervisor.model.concurrency.following import QueuedEvents
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.concurrency.waiting import Listeners
from rpki_supervisor.model.errors import ClosedError, ResyncRequired
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.watch import RouteEvent
from rpki_supervisor.remote.error_codec import error_from_dict
from rpki_supervisor.remote.http_wire import event_from_plain


class RemoteRouteWatch(QueuedEvents[RouteEvent]):
    """As `RouteWatch`, in threads and in asyncio. It is for one reader at a time, and holds a connection.

    A loop ends when this object or its client is closed. If the connection is lost, the server stops or
    the reader falls too far behind, it raises `ResyncRequired`: watch again.
    """

    def __init__(self, response: BaseHTTPResponse, routes: Routes) -> None:
        self._response, self._routes = response, routes
        self._events: deque[RouteEvent | ResyncRequired] = deque()
        self._arrivals = Listeners()
        self._room = threading.Semaphore(16)
        """Events that are not taken back up to the server, whose limits then apply."""
        self._closed = False
        self._reader = start_thread("remote-watch", self._read)

    def _listening(self, listener: Callable[[], None]) -> AbstractContextManager[None]:
        return self._arrivals.listening(listener)

    def _poll(self) -> RouteEvent | None:
        if self._closed:
            raise ClosedError("the subscription is closed")
        if not self._events:
            return None
        if isinstance(found := self._events[0], ResyncRequired):
            raise found.with_traceback(None)
        self._events.popleft()
        self._room.release()
        return found

    def _put(self, message: RouteEvent | ResyncRequired) -> None:
        self._events.append(message)
        self._arrivals.notify()

    def close(self) -> None:
        """Drop the connection, and wake the reader. Any thread may call it."""
        self._closed = True
        self._room.release()
        with suppress(OSError, ValueError, RuntimeError):  # it has ended already
            self._response.shutdown()
        self._reader.join()

    def _read(self) -> None:
        why = "the connection was lost"
        try:
            why = self._forward() or why
        except (HTTPError, OSError):
            pass
        except (ValueError, msgpack.UnpackException):
            why = "the server sent something that is no event"
        finally:
            self._response.close()
            self._response.release_conn()
            self._put(ResyncRequired(f"the watch has ended: {why}"))

    def _forward(self) -> str | None:
        """Queue the events until the stream ends. Returns the server's reason for the end, if it gave one."""
        messages = msgpack.Unpacker(max_buffer_size=2**31 - 1)
        while data := self._response.read1(2**20):
            messages.feed(data)
            for message in messages:
                if (error := error_from_dict(message)) is not None:
                    return str(error)
                if message is not None:
                    self._room.acquire()
                    if self._closed:
                        return None
                    self._put(event_from_plain(message, self._routes))
        return None
