"""The OpenAPI document. FastAPI finds the parameters; the bodies come from our own classes."""

from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import FastAPI

from rpki_supervisor.service.http.replies import JSON
from rpki_supervisor.service.http.shapes import Error

_REF = "#/components/schemas/{name}"
_shapes: list[type] = []


def documented(
    reply: type | None = None, *, body: type | None = None, media: Iterable[str] = (JSON,)
) -> dict[str, Any]:
    """The arguments of a route's decorator that describe its reply and its request."""
    answer = _content(media, reply)
    extra: dict[str, Any] = {"responses": {"200": {"description": "The answer.", "content": answer}}}
    if body is not None:
        extra["requestBody"] = {"required": True, "content": _content([JSON], body)}
    return {"openapi_extra": extra}


def error_responses() -> dict[int | str, dict[str, Any]]:
    """Naming 4XX also keeps FastAPI from promising a 422 that is never sent."""
    meanings = {
        "4XX": "400 bad input, 401 the bearer token is missing or wrong, 403 the host or origin is not"
        " admitted, 410 the snapshot is gone, 413 the body is too large, 429 too much is under way.",
        "503": "There is no usable data. This is never the same as `not-found`.",
    }
    return {
        code: {"description": text, "content": _content([JSON], Error)} for code, text in meanings.items()
    }


def _content(media: Iterable[str], shape: type | None) -> dict[str, Any]:
    if shape is None:
        return {kind: {} for kind in media}
    _shapes.append(shape)
    return {kind: {"schema": {"$ref": _REF.format(name=shape.__name__)}} for kind in media}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "components" not in document:
            _, schemas = msgspec.json.schema_components(
                _shapes, ref_template=_REF, schema_hook=lambda _: {"type": "string"}
            )
            document["components"] = {"schemas": schemas}
        return document
