"""Makes outside text and failures fit for a log line, a status or an error.

Text from a cache, a file or a client may hold line breaks or terminal codes, and may be of any length. It
passes through `printable` before it is shown, so that it cannot pose as a line of our own.
"""

import traceback

from rpki_supervisor.model.errors import RpkiError


def printable(text: str, limit: int = 300) -> str:
    """One line of at most about `limit` characters, with control characters spelt out."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def describe_failure(error: BaseException) -> str:
    """The message of one of our errors. Any other is probably a bug, so its type and place are named too."""
    if isinstance(error, RpkiError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__} in {frames[-1].name}: {error}" if frames else repr(error)


def describe_disk_failure(error: BaseException) -> str:
    """As `describe_failure`, but an error of the system is expected, and is given in the system's words."""
    return error.strerror if isinstance(error, OSError) and error.strerror else describe_failure(error)
