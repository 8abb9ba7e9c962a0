"""Outside text and failures, made fit for a log line, a status or an error."""

import traceback

from rpki_supervisor.model.errors import RpkiError


def printable(text: str, limit: int = 300) -> str:
    """One line of at most about `limit` characters, with control characters spelt out."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def describe_failure(error: BaseException) -> str:
    """Our own errors say all; of another, a bug, the place is what helps."""
    if isinstance(error, RpkiError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__} in {frames[-1].name}: {error}" if frames else repr(error)
