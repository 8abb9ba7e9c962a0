"""Sources from one line of text each, as `ClientConfig.of` and `--source` take them.

A location may hold a credential, and in a malformed one there is no telling where. Errors therefore name a
location by its number and never repeat it.
"""

import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from rpki_supervisor.config.schema.section import Form, settings_of, unknown_name
from rpki_supervisor.config.schema.sources import JsonSource, RtrSource, Source, Ssh, Tls
from rpki_supervisor.config.schema.typed_text import from_text
from rpki_supervisor.model.errors import ConfigurationError, Problem, refusal
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.urls import is_url

_TRANSPORTS: dict[str, type[Tls | Ssh] | None] = {"rtr": None, "rtr+tls": Tls, "rtr+ssh": Ssh}
_EXPECTED = "should be rtr://, rtr+tls://, rtr+ssh://, http://, https:// or the path of a file"


def sources_at(locations: Iterable[str | os.PathLike[str] | Source]) -> list[Source]:
    """A source for each location, with an id made from that location. Raises `ConfigurationError`."""
    given = list(locations)
    taken = {location.id for location in given if isinstance(location, Source)}
    sources: list[Source] = []
    problems: list[Problem] = []
    for number, location in enumerate(given, start=1):
        try:
            sources.append(location if isinstance(location, Source) else _named(_parse(location), taken))
        except ConfigurationError as error:
            # By number, since there is no telling where the password is in a malformed URL.
            problems += [problem._replace(origin=f"source {number}") for problem in error.problems]
    if problems:
        raise ConfigurationError.of(problems)
    return sources


def _parse(location: str | os.PathLike[str]) -> Source:
    if not isinstance(location, str | os.PathLike):
        raise refusal((), _EXPECTED)
    text = os.fspath(location)
    scheme = text.partition("://")[0].lower()
    if not is_url(text) or scheme in ("http", "https"):
        if isinstance(location, str) and re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):[0-9]{1,5}", text):
            raise refusal((), f"write rtr://{text} for a cache, or ./{text} for a file")
        return JsonSource(id="new", location=text)
    if scheme not in _TRANSPORTS:
        raise refusal((), _EXPECTED)
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        pass
    else:
        return _rtr_source(url, port)
    raise refusal(
        (), "should have a valid host and port; an IPv6 address goes in brackets, as in rtr://[::1]:323"
    )


def _rtr_source(url: SplitResult, port: int | None) -> RtrSource:
    transport = _TRANSPORTS[url.scheme]
    if url.path not in ("", "/") or url.fragment:
        raise refusal((), "an RTR URL has no path or fragment")
    if url.username is not None and transport is not Ssh:
        raise refusal((), "only rtr+ssh:// takes a user or a password")
    own, inner = _parameters(url.query, transport)
    login = {"username": url.username, "password": url.password}
    inner |= {name: unquote(value) for name, value in login.items() if value}
    if transport is Ssh and not inner.keys() & {"known_hosts", "host_keys"}:
        raise refusal(
            ("known_hosts",), "the host is always verified: add ?known_hosts=FILE or ?host_keys=SHA256:..."
        )
    if transport:
        own[transport.__name__.lower()] = transport(**inner)
    return RtrSource(id="new", host=(url.hostname or "").replace("%25", "%"), port=port, **own)


def _parameters(query: str, transport: type | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that `query` sets: those of the source, and those of its TLS or SSH."""
    owners = {
        name: cls
        for cls in filter(None, (RtrSource, transport))
        for name, declared in settings_of(cls).items()
        if declared.form in (Form.VALUE, Form.FILE, Form.SECRET) and name not in ("host", "port")
    }
    own: dict[str, Any] = {}
    inner: dict[str, Any] = {}
    # Not parse_qsl: it would turn the "+" of a fingerprint into a space.
    for parameter in filter(None, query.split("&")):
        name, equals, text = parameter.partition("=")
        if not equals:
            raise refusal((), "each query parameter should be name=value")
        if name not in owners:
            raise refusal((printable(name, 40),), unknown_name(name, owners))
        fields = own if owners[name] is RtrSource else inner
        value = from_text(owners[name], name, unquote(text))
        if name in fields and not isinstance(value, list):
            raise refusal((name,), "is given twice")
        fields[name] = fields.get(name, []) + value if isinstance(value, list) else value
    return own, inner


def _named(source: Source, taken: set[str]) -> Source:
    """`source` with its id. A number is added only if the same endpoint has been listed before."""
    unique = stem = _id_of(source)
    number = 1
    while unique in taken:
        number += 1
        unique = f"{stem}-{number}"
    taken.add(unique)
    return replace(source, id=unique)


def _id_of(source: Source) -> str:
    """The host or the file's name, and a checksum of the endpoint if that alone could mean several.

    The id must not depend on the other locations, or removing one would rename, and so restart, another.
    The endpoint holds no credential, so the checksum gives none away, and a new token keeps the id.
    """
    if isinstance(source, RtrSource):
        host, port = source.host, source.effective_port
        name = whole = ("ip6" if host.startswith(":") else "") + host + ("" if port == 323 else f"-{port}")
    elif source.is_url:
        name, whole = urlsplit(source.endpoint).hostname or "", source.endpoint
    else:
        name, whole = PurePath(source.location).name, PurePath(source.location).as_posix()
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-_.")[:52] or "source"
    return stem if stem == whole else f"{stem}-{zlib.crc32(whole.encode(errors='replace')) >> 8:06x}"
