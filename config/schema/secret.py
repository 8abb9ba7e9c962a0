"""Credentials that refuse to print, and the means to keep them out of text."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_plus, urlsplit

if TYPE_CHECKING:
    from rpki_supervisor.config.schema.client import Source

MASK = "********"

_MISTYPED_URL = r"""(?xi)
    (?! \.{1,2}[/\\] | /(?!/) | [a-z]:[/\\] | \\\\ )  # what starts like this is plainly a path
    (?: .* (?: :// | \? )                              # a scheme after a quote or a space; a query
      | \W* (?: https? | rtr (?:\+\w+)? ) (?: : | ;?// )  # https:/host, rtr:host, https//host
      | [^/]* : .* @                                   # user:password@host
      | /* [^/]* @ [^/]* [/:]                          # token@host/path
      | \W* (?! [\d-]+ (?:T\d+)? : ) [^/:]* (?: :[\w:.%]*\] )? : \d+ /  # host:8323/path, but no time of day
    )
"""


class Secret:
    """A credential. It prints as a mask, and only `reveal` gives its text."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError("a secret is made from text")
        self._text = text

    def reveal(self) -> str:
        """The credential itself."""
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return MASK

    def __repr__(self) -> str:
        return f"Secret({MASK})"


class Headers(Mapping[str, Secret]):
    """HTTP request headers, frozen. Any of them may be a credential, so all are secrets."""

    def __init__(self, headers: Mapping[str, Secret] | None = None) -> None:
        self._headers = dict(headers or {})

    def __getitem__(self, name: str) -> Secret:
        return self._headers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)

    def __hash__(self) -> int:
        return hash(frozenset(self._headers.items()))

    def __repr__(self) -> str:
        return repr(self._headers)


def is_url(location: str) -> bool:
    return re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def is_mistyped_url(location: str) -> bool:
    """Whether `location` is no URL, but was more likely meant as one than as the name of a file.

    File names are shown in logs, status and metrics. Such text may hold a credential, so it is not taken
    for one. A file that really has such a name is written with `./` in front.
    """
    return not is_url(location) and re.match(_MISTYPED_URL, location[:4096]) is not None


def redact_url(url: str) -> str:
    """`url` without user, password, query and fragment. A file's path comes back as it is. Never raises."""
    if not is_url(url):
        return MASK if is_mistyped_url(url) else url
    scheme, _, rest = url.partition("://")
    rest, *tail = re.split(r"[?#]", rest, maxsplit=1)
    if "/" not in rest and "@" not in rest and "@" in "".join(tail):
        # This may be a password with a bare "?" or "#" in it, which is cut off here.
        rest = rest.partition(":")[0]
    return f"{scheme}://{rest.rpartition('@')[2]}"


def secrets_of(source: "Source") -> tuple[str, ...]:
    """Every credential of `source`, in each form in which it may turn up in text, longest first."""
    held = [source.tls.key_password] if source.tls else []
    found: set[str] = set()
    if source.kind == "json":
        held += source.headers.values()
        # A server may quote the token without the "Bearer" before it.
        found.update(value.reveal().partition(" ")[2] for value in source.headers.values())
        found.update(_url_secrets(source.location))
    elif source.ssh:
        held += [source.ssh.password, source.ssh.key_password]
    found.update(secret.reveal() for secret in held if secret)
    return tuple(sorted(found - {""}, key=lambda text: (-len(text), text)))


def scrubbed(text: str, source: "Source") -> str:
    """`text` with a mask in place of each credential of `source`."""
    for secret in secrets_of(source):
        text = text.replace(secret, MASK)
    # A quotation that was cut short may end in the greater part of one.
    *cut, last = text.split("...")
    return "...".join([*(_without_start(part, secrets_of(source)) for part in cut), last])


def _without_start(text: str, secrets: tuple[str, ...]) -> str:
    lengths = range(min(len(text), max(map(len, secrets), default=0)), 3, -1)
    found = next((n for n in lengths if any(secret.startswith(text[-n:]) for secret in secrets)), 0)
    return text[:-found] + MASK if found else text


def _url_secrets(location: str) -> Iterator[str]:
    if not is_url(location):
        return
    url = urlsplit(location)
    if url.username is not None:
        credential = url.password or url.username
        pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
        yield from (credential, unquote(credential), base64.b64encode(pair.encode()).decode())
    yield url.query
    for parameter in url.query.split("&"):
        value = parameter.split("=", 1)[-1]
        # Scrubbing a value such as the "1" of "?v=1" would garble every message.
        if len(value) >= 4:
            yield from (value, unquote_plus(value))
