"""The one line and the exit status that Nagios, Icinga and their kin expect of a plug-in."""

from collections.abc import Mapping

from rpki_supervisor.model.text.printable import printable

OK, WARNING, CRITICAL, UNKNOWN = range(4)

_NAMES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")


def line(state: int, text: str, figures: Mapping[str, int] | None = None) -> str:
    """Format the plug-in's line. Bars in `text` are replaced, because a bar starts the performance data."""
    shown = printable(" ".join(text.split()), 2000).replace("|", "/")
    data = " ".join(f"{name}={value}" for name, value in (figures or {}).items())
    return f"RPKI {_NAMES[state]} - {shown}{' | ' + data if data else ''}\n"
