"""Telling a URL, even a mistyped one, from the name of a file."""

import os
import re

from rpki_supervisor.model.errors import RpkiError

_MISTYPED_URL = r"""(?xi)
    (?! \.{1,2}[/\\] | /(?!/) | [a-z]:[/\\] | \\\\ )  # what starts like this is plainly a path
    (?: .* (?: :// | \? )                              # a scheme after a quote or a space; a query
      | \W* (?: https? | rtr (?:\+\w+)? ) (?: : | ;?// )  # https:/host, rtr:host, https//host
      | [^/]* : .* @                                   # user:password@host
      | /* [^/]* @ [^/]* [/:]                          # token@host/path
      | \W* (?! [\d-]+ (?:T\d+)? : ) [^/:]* (?: :[\w:.%]*\] )? : \d+ /  # host:8323/path, but no time of day
    )
"""


def is_url(location: str) -> bool:
    return re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def is_mistyped_url(location: str) -> bool:
    """Whether `location` is no URL, but was more likely meant as one than as the name of a file.

    File names are shown in logs, status and metrics. Such text may hold a credential, so it is not taken
    for one. A file that really has such a name is written with `./` in front.
    """
    return not is_url(location) and re.match(_MISTYPED_URL, location[:4096]) is not None


def refuse_url(path: str | os.PathLike[str], what: str, error: type[RpkiError]) -> None:
    """Raise `error` if `path` names no file and looks like a URL. "No such file" would repeat its secret."""
    name = os.fspath(path)
    if (is_url(name) or is_mistyped_url(name)) and not os.path.lexists(name):
        raise error(f"{what} should be the path of a file, not a URL")
