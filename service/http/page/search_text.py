"""Works out what was typed or pasted into a box of the page: an AS, a prefix, a ROA, a route or a path.

The text comes from tickets, routers and the page itself, so the punctuation around its parts is ignored.
The parts are left to the parsers that every other query uses. Wherever the text is taken to mean something
other than what it says, `notes` tells the reader so.
"""

import re
from dataclasses import dataclass, replace

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix, split_prefix
from rpki_supervisor.model.validate.paths import parse_path

MOST_CHARACTERS = 2000

_WORD = re.compile(r"[{(\[][^{}()\[\]]*[})\]]|[^\s,;|\"'`\u200b\ufeff]+")
_BRACKETED = re.compile(r"[(\[]([^{}()\[\]]*)[)\]]")
_AS_LABEL = re.compile(r"\bASN?[\s:]*(?=[0-9])", re.IGNORECASE)
_LOOKS_LIKE_PREFIX = re.compile(r"[:/]|\..*\.")
_MAX_LENGTH = re.compile(r"(.+/[0-9]+)-/?([0-9]{1,3})")
_ORIGIN_CODES = ("i", "e", "?")
"""What a router prints after an AS path."""


@dataclass(frozen=True, slots=True)
class SearchText:
    """What a line of text was taken to mean. It has a prefix, AS numbers, or both."""

    prefix: str | None = None
    max_length: int | None = None
    is_address: bool = False
    """The prefix was written without a length."""
    hops: tuple[str, ...] = ()
    """The AS numbers as a path, in which a set keeps its members."""
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return " ".join(self.hops)

    @property
    def is_path(self) -> bool:
        return len(self.hops) > 1 or (self.prefix is None and not self.path.isdecimal())

    @property
    def origin(self) -> int | None:
        """The last AS, or `None` if there is none or the path ends in a set."""
        return parse_path(self.path).origin


def read_search(text: str) -> SearchText:
    """Work out what `text` means. Raises `InvalidInputError`, in words for the person who typed it."""
    if len(text) > MOST_CHARACTERS:
        raise InvalidInputError(f"the text is over {MOST_CHARACTERS:,} characters long")
    tidy = re.sub(r" ?([/-]) ?", r"\1", _AS_LABEL.sub("AS", " ".join(text.split()).rstrip(".")))
    tidy = tidy.replace("AS_SET", "{0}")  # the page's own word for an origin that is a set
    # Brackets around AS numbers belong to a path. Around a prefix they are only punctuation.
    tidy = _BRACKETED.sub(lambda found: found[1] if _LOOKS_LIKE_PREFIX.search(found[1]) else found[0], tidy)
    words = _WORD.findall(tidy)
    places = [at for at, word in enumerate(words) if _LOOKS_LIKE_PREFIX.search(word)]
    if len(places) > 1:
        raise InvalidInputError(f"give one prefix at a time: {shown(words[places[1]])} is a second one")
    if not words:
        raise InvalidInputError("give an AS, a prefix, an address, a route or an AS path")
    if not places:
        return SearchText(hops=_hops(words))
    before, prefix, after = words[: places[0]], words[places[0]], words[places[0] + 1 :]
    if len(before) == 1 and after and after[0].isdecimal():  # a row of a CSV export: AS, prefix, max length
        prefix, after = f"{prefix}-{after[0]}", []
    elif before and after:
        raise InvalidInputError("write the AS numbers after the prefix, as in 192.0.2.0/24 AS64496")
    return replace(_prefix(prefix), hops=_hops(before + after))


def _prefix(word: str) -> SearchText:
    found = _MAX_LENGTH.fullmatch(word)
    written, max_length = (found[1], int(found[2])) if found else (word, None)
    parsed = parse_prefix(written)
    prefix, notes = format_prefix(*parsed), []
    if parsed != split_prefix(written):
        notes.append(f"{written} has bits set past its length, so it was read as {prefix}.")
    return SearchText(prefix, max_length, "/" not in written, notes=tuple(notes))


def _hops(words: list[str]) -> tuple[str, ...]:
    if len(words) > 1 and words[-1] in _ORIGIN_CODES:
        words = words[:-1]
    for word in words:
        if word[0] not in "{([" and not re.fullmatch(r"(AS)?[0-9.]+", word):
            raise InvalidInputError(f"{shown(word)} is not an AS number, a prefix or an address")
    hops = tuple(word if word[0] in "{([" else str(parse_asn(word)) for word in words)
    parse_path(" ".join(hops))
    return hops
