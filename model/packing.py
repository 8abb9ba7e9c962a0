"""How our values cross to another process or to disk, and come back checked.

Every value goes the same way: first to a *plain* value, which holds only lists, dicts, text, numbers and
bytes, and from there to JSON, or with `pack` to labelled and versioned msgpack.

`to_plain` and `from_plain` convert a dataclass by its annotations, so it needs no code of its own. A type
that holds numpy columns has methods of the same two names, which copy each column as one run of bytes.

What is read may come from anyone. It can name no code to run, and a wrong shape raises `InvalidInputError`.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.text.printable import printable

FORMAT_VERSION = 1

T = TypeVar("T")


def to_plain(value: object) -> Any:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=_encode)


def to_dict(value: object) -> dict[str, Any]:
    """A dataclass as a reader of its JSON would see it: `to_plain`, with a list for every tuple."""
    import msgspec

    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encode), type=dict)


def from_plain(plain: object, kind: type[T]) -> T:
    """Raises `InvalidInputError` if `plain` does not have the shape of a `kind`."""
    import msgspec

    try:
        return msgspec.convert(plain, kind, dec_hook=_decode)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"not a {kind.__name__}: {error}") from None


def _encode(value: object) -> str:
    if isinstance(value, SnapshotId):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no plain form")


def _decode(kind: type, value: Any) -> SnapshotId:
    if kind is SnapshotId:
        return SnapshotId.parse(value)
    raise TypeError(f"a {kind.__name__} has no plain form")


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
