"""The one serialised form: a msgpack array of a label, a format version and a body of plain values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text import printable

FORMAT_VERSION = 1

T = TypeVar("T")


def pack(kind: str, body: object) -> bytes:
    import msgpack

    packed: bytes = msgpack.packb([f"rpki-supervisor {kind}", FORMAT_VERSION, body])
    return packed


def unpack(kind: str, data: bytes, **options: Any) -> Any:
    """The body that `pack` was given. Its shape is not checked: read it under `checking`."""
    import msgpack

    with checking(kind):
        label, version, body = expect(msgpack.unpackb(data, **options), list)
        if label != f"rpki-supervisor {kind}":
            raise ValueError("it is labelled as something else")
    if expect(version, int) != FORMAT_VERSION:
        raise InvalidInputError(f"this {kind} has format {version}; this release reads {FORMAT_VERSION}")
    return body


@contextmanager
def checking(kind: str) -> Iterator[None]:
    """Report a body of the wrong shape as `InvalidInputError`."""
    try:
        yield
    except InvalidInputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise InvalidInputError(f"not a well-formed {kind}: {printable(repr(error))}") from error


def expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise InvalidInputError(f"damaged data: expected {kind.__name__}, found {type(value).__name__}")
    return value
