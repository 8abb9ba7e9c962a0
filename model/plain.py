"""Our dataclasses as JSON values and back, for what crosses to another process."""

from typing import Any, TypeVar

import msgspec

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.revision import SnapshotId

T = TypeVar("T")


def _encode(value: object) -> str:
    if isinstance(value, SnapshotId):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no plain form")


def _decode(kind: type, value: Any) -> SnapshotId:
    if kind is SnapshotId:
        return SnapshotId.parse(value)
    raise TypeError(f"a {kind.__name__} has no plain form")


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_encode)


def from_plain(plain: object, kind: type[T]) -> T:
    """Raises `InvalidInputError` if `plain` does not have the shape of a `kind`."""
    try:
        return msgspec.convert(plain, kind, dec_hook=_decode)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"not a {kind.__name__}: {error}") from None
