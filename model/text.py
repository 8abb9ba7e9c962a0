"""Outside text, made fit for a log line, a status or an error."""


def printable(text: str, limit: int = 300) -> str:
    """One line of at most about `limit` characters, with control characters spelt out."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[:limit])
    return shown + "..." if len(text) > limit else shown
