"""A whole HTTP reply, read within one deadline and one size however the server paces it."""

import io
from collections.abc import Mapping
from typing import NamedTuple

from urllib3 import BaseHTTPResponse, HTTPConnectionPool

from rpki_supervisor.model.errors import ResourceLimitError
from rpki_supervisor.readers.compression import check_ratio
from rpki_supervisor.transports.http import TimedResponse

_READ_SIZE = 1 << 20


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


def read_reply(response: BaseHTTPResponse, max_bytes: int) -> Reply:
    """Raises `ResourceLimitError`, or urllib3's errors. The connection is then not used again."""
    body = io.BytesIO()
    try:
        while body.tell() + (response.length_remaining or 0) <= max_bytes:
            if not (piece := response.read(_READ_SIZE)):
                return Reply(response.status, response.headers, body.getvalue())
            body.write(piece)
            if "content-encoding" in response.headers:
                check_ratio(response.tell(), body.tell())
        raise ResourceLimitError(f"the reply is larger than max_reply_bytes ({max_bytes:,})")
    except BaseException:
        response.close()
        raise
    finally:
        response.release_conn()


def with_deadlines(pool: HTTPConnectionPool) -> HTTPConnectionPool:
    """Make the pool's read timeout bound a whole reply."""
    pool.ConnectionCls = type("Connection", (pool.ConnectionCls,), {"response_class": TimedResponse})
    return pool
