"""Converts values that arrive as text, from a URL's query, the environment or a command line.

The type of the setting decides how the text is read, and never the look of the text. Text that does not
convert is passed on as it is, so that the schema refuses it with its usual message.
"""

import json
import re
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_FLAGS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


@cache
def annotations_of(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def bare(annotation: Any) -> Any:
    """The type without its checks and its `| None`."""
    if get_origin(annotation) is Annotated:
        return bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return bare(next(choice for choice in get_args(annotation) if choice is not NoneType))
    return annotation


def takes_keywords(cls: type, name: str) -> bool:
    """Whether the field takes words from a fixed set, whose letter case therefore means nothing."""
    return get_origin(bare(annotations_of(cls)[name])) in (Literal, frozenset)


def from_text(cls: type, name: str, text: str) -> Any:
    """`text` as the type of that field, so that a password of digits stays text and a port does not.

    What does not convert comes back as it is, for the schema to refuse.
    """
    expected = bare(annotations_of(cls)[name])
    if get_origin(expected) in (tuple, frozenset):
        return list_from_text(text)
    word = text.strip().lower()
    if expected is bool:
        return _FLAGS.get(word, text)
    if expected in (int, float) and re.fullmatch(r"-?[0-9]{1,20}", word):
        return int(word)
    if expected is float and re.fullmatch(r"-?[0-9]*\.[0-9]+", word):
        return float(word)
    return text


def list_from_text(text: str) -> Any:
    """Items between commas, or a list in brackets with its items in double quotes."""
    if re.match(r'\s*\[\s*["\]]', text):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    return [item.strip() for item in text.split(",") if item.strip()]
