"""The one serialised form: a msgpack array of a label, a format version and a body of plain values."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.printable import printable

FORMAT_VERSION = 1

T = TypeVar("T")


def pack(kind: str, body: object) -> bytes:
    import msgpack

    packed: bytes = msgpack.packb([f"rpki-supervisor {kind}", FORMAT_VERSION, body])
    return packed


def unpack(kind: str, data: bytes, *, most_tables: int | None = None, **options: Any) -> Any:
    """The body that `pack` was given. Its shape is not checked: read it under `checking`.

    Past `most_tables` tables and lists it raises `ResourceLimitError`. `options` go to msgpack.
    """
    import msgpack

    if most_tables is not None:
        count = itertools.count(1)

        def counted(table: object) -> object:
            if next(count) > most_tables:
                raise ResourceLimitError(f"the {kind} may hold up to {most_tables:,} tables and lists")
            return table

        options |= {"object_hook": counted, "list_hook": counted}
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
