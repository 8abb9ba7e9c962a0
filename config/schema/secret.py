"""Credentials that refuse to print, and the means to keep them out of text.

No status, log line, error or `repr` may hold a credential. A password is wrapped in `Secret` as soon as it
enters a config. A URL stays plain text, so it goes through `redact_url` wherever it is shown.
"""

import re
from collections.abc import Iterator, Mapping

from rpki_supervisor.model.text.urls import is_mistyped_url, is_url

MASK = "********"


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
