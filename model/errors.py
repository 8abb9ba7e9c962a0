"""The errors that the package raises, and safe ways to log a failure.

Every error class here is an `RpkiError` with a `code`, which stays the same between releases so that programs
can rely on it. The text is for people, and must hold no credential. Logging goes through handlers that the
host program wrote, so nothing that they raise is let through to an actor.
"""

import logging
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


class RpkiError(Exception):
    """The base of all our errors. `code` is stable, for programs; the text is for people."""

    code: str = "error"


class Problem(NamedTuple):
    """One thing that is wrong with a configuration, and where."""

    path: tuple[str, ...]
    message: str
    origin: str | None = None
    """The file or other layer that the value came from."""

    def __str__(self) -> str:
        # An id with a dot is quoted, as it has to be in a file and in `config set`.
        path = ".".join(
            f'"{name}"' if index and "." in name else name for index, name in enumerate(self.path)
        )
        return ": ".join(part for part in (self.origin, path, self.message) if part)


class ConfigurationError(RpkiError):
    """A configuration was refused, and nothing of it was applied."""

    code = "invalid_configuration"

    def __init__(self, message: str, *, code: str | None = None, problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = tuple(problems)
        if code is not None:
            self.code = code

    @classmethod
    def of(cls, problems: Iterable[Problem], *, code: str | None = None) -> "ConfigurationError":
        """One error that lists all of `problems`, a line each."""
        listed = tuple(problems)
        return cls("\n".join(map(str, listed)), code=code, problems=listed)


class ConfigurationConflictError(ConfigurationError):
    """Someone else committed first. Read the config again, and decide again."""

    code = "configuration_conflict"


class ResourceLimitError(RpkiError):
    """A limit was reached. The text names it."""

    code = "resource_limit"


class DataUnavailableError(RpkiError):
    """There is no usable data to answer from. This is never the same as "not found"."""

    code = "data_unavailable"


class InvalidInputError(RpkiError, ValueError):
    """A prefix, AS number, path or document is malformed. `row` is its index in a batch."""

    code = "invalid_input"

    def __init__(self, message: str, *, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class TransportError(RpkiError):
    """A source could not be reached or read. The text names the cause and holds no credential."""

    code = "transport_failed"


class NotRunningError(TransportError):
    """Nothing listens on the admin channel. The request was not sent."""

    code = "not_running"


class NotPairedError(TransportError):
    """The admin channel does not admit this key, or this user."""

    code = "not_paired"


class PersistenceError(RpkiError):
    """The store could not be opened or written. What is in memory is not affected."""

    code = "persistence_failed"


class ResyncRequired(RpkiError):
    """A subscription has lost events and has ended. Subscribe again, and start from its snapshot."""

    code = "resync_required"


class SnapshotGone(RpkiError):
    """The snapshot that a token names is no longer retained. Start again from the current one."""

    code = "snapshot_gone"


class ClosedError(RpkiError):
    """The object was closed, has died, or belongs to another process."""

    code = "closed"


def refusal(path: tuple[str, ...], message: str, origin: str | None = None) -> ConfigurationError:
    """The error for a single problem of a configuration."""
    return ConfigurationError.of([Problem(path, message, origin)])


def log_traceback(logger: logging.Logger, what: str, error: BaseException) -> None:
    """Log at DEBUG level where `what`, a piece of the user's own code, has raised `error`.

    The error's text and the lines of source are left out, because either may hold a credential. The name
    that a typo got wrong is shown.
    """
    if logger.isEnabledFor(logging.DEBUG):
        places = "".join(
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_tb(error.__traceback__)
        )
        name = error.name if isinstance(error, NameError | AttributeError | ImportError) else None
        last = type(error).__name__ + (f": {name}" if name else "")
        log_safely(
            logger, logging.DEBUG, f"{what} failed\nTraceback (most recent call last):\n{places}{last}"
        )


def log_safely(logger: logging.Logger, level: int, text: str) -> None:
    """The host's filters and handlers are its own code, and nothing that they raise may stop an actor."""
    with suppress(BaseException):
        logger.log(level, "%s", text)
