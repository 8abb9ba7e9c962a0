"""gzip, bzip2 and xz, recognised by their first bytes and unpacked within a limit."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Final, Protocol

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError

MAX_LAYERS: Final = 2
"""A web server may compress a file that is compressed already."""

MAX_RATIO: Final = 500
RATIO_APPLIES_FROM: Final = 32 << 20
"""Exports shrink about 20 times. The ratio stops a bomb long before a generous size limit would."""

_MAGIC: Final = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9])|(?P<xz>\xfd7zXZ\x00)")
_PADDING: Final = re.compile(rb"\x00*")
_INPUT_STEP: Final = 256 << 10
_OUTPUT_STEP: Final = 4 << 20
_XZ_MEMORY: Final = 256 << 20


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def decompress(data: bytes, *, max_bytes: int, check: Callable[[], None] = lambda: None) -> bytes:
    """The content of `data`, which is returned as it is if not compressed. `check` may raise to cancel.

    Raises `InvalidInputError` for a damaged or truncated stream, and `ResourceLimitError` past a limit.
    """
    plausible = max(RATIO_APPLIES_FROM, MAX_RATIO * len(data))
    layers = 0
    while magic := _MAGIC.match(data):
        layers += 1
        if layers > MAX_LAYERS:
            raise InvalidInputError(f"the document is compressed more than {MAX_LAYERS} times over")
        content = io.BytesIO()
        for piece in _unpack(data, str(magic.lastgroup)):
            check()
            content.write(piece)
            _check_size(content.tell(), max_bytes)
            if content.tell() > plausible:
                raise ResourceLimitError(f"the document unpacks to over {MAX_RATIO} times its size")
        data = content.getvalue()
    _check_size(len(data), max_bytes)
    return data


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ResourceLimitError(f"unpacked, the document is larger than max_document_bytes ({max_bytes:,})")


def _unpack(data: bytes, kind: str) -> Iterator[bytes]:
    """Every stream in `data`. `bz2.open` and `lzma.open` would take a damaged second one for the end."""
    position = 0
    while position < len(data):
        stream, damage = _start(kind)
        piece, step = b"", 1024
        while not stream.eof:
            if len(piece) == _OUTPUT_STEP:
                packed = getattr(stream, "unconsumed_tail", b"")  # only zlib hands its input back
            elif packed := data[position : position + step]:
                position += len(packed)
                step = min(4 * step, _INPUT_STEP)
            else:
                raise InvalidInputError(f"the {kind} stream is truncated")
            try:
                piece = stream.decompress(packed, _OUTPUT_STEP)
            except damage as error:
                raise InvalidInputError(f"the {kind} stream is damaged: {error}") from None
            yield piece
        position -= len(stream.unused_data)
        if padding := _PADDING.match(data, position):
            position = padding.end()


def _start(kind: str) -> tuple[_Decompressor, type[Exception]]:
    if kind == "gzip":
        return zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY), lzma.LZMAError
