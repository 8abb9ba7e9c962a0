"""Many lines of text, cut into cells at once.

A Python step for each line would make a full table take seconds. So the separators are found with numpy,
and a cell is only a pair of offsets into the text until somebody needs what it says.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.readers.routes.route_rows import MAX_COLUMNS

BLANKS = b" "
"""As a separator: any run of spaces, tabs and `=>`."""
ANY = b" ,;|"
"""As a separator: any run of blanks, commas, semicolons and bars."""

_WIDEST = 64
_KEEP = (np.arange(_WIDEST) < np.arange(_WIDEST + 1)[:, None]).astype(np.uint8)
_PADDING = np.isin(np.arange(256), [*range(1, 10), *range(11, 33), *b"\"'"])
_NEWLINE, _SPACE = ord("\n"), ord(" ")


class Spans(NamedTuple):
    """One piece of each line. A piece that is absent is empty."""

    starts: Indices
    ends: Indices

    def take(self, rows: Indices | NDArray[np.bool_]) -> "Spans":
        return Spans(self.starts[rows], self.ends[rows])


class CellGrid:
    """The cells of `text`, which is whole lines, each ended by a line feed.

    `separator` is one character, BLANKS or ANY. It does not count between quotes or in an AS_SET's braces.
    """

    def __init__(self, text: bytes, separator: bytes) -> None:
        self.text = text
        self._bytes = np.frombuffer(text + bytes(_WIDEST), np.uint8)
        cuts = np.flatnonzero(self._separators(separator))
        last = np.flatnonzero(self._bytes[cuts] == _NEWLINE)
        line_ends = cuts[last]
        self.lines = Spans(_starts_after(line_ends), line_ends)
        if b'"' in text or b"{" in text:
            cuts = cuts.compress(~self._enclosed(cuts))
            last = np.flatnonzero(self._bytes[cuts] == _NEWLINE)
        cells = Spans(_starts_after(cuts), cuts)
        stops: Indices = last + 1
        if separator.startswith(BLANKS) and not (filled := cells.starts < cells.ends).all():
            cells, stops = cells.take(filled), np.cumsum(filled, dtype=np.intp)[last]
        # One spare cell, so that a block with none can be indexed too.
        self._cells = Spans(np.append(cells.starts, 0), np.append(cells.ends, 0))
        self._first = _starts_after(stops - 1)
        self.counts: Indices = stops - self._first

    def __len__(self) -> int:
        return len(self.counts)

    def column(self, index: int | Indices, *, to_line_end: bool = False) -> Spans:
        """Cell `index` of each line, without the blanks and quotes around it or a comment after it."""
        present = index < self.counts
        at = np.where(present, self._first + index, -1)
        starts = self._cells.starts[at]
        ends = np.where(present, self.lines.ends, 0) if to_line_end else self._cells.ends[at]
        if b"#" in self.text:
            ends = np.minimum(ends, self._hashes[np.searchsorted(self._hashes, starts)])
        return self._trimmed(Spans(starts, ends))

    def first_bytes(self, spans: Spans | None = None) -> NDArray[np.uint8]:
        """The first byte of each span, or 0 if it is empty. By default, of each line without its padding."""
        starts, ends = self._trimmed(self.lines) if spans is None else spans
        return np.asarray(self._bytes.take(starts) * (starts < ends))

    def last_words(self, spans: Spans) -> Spans:
        spaces = np.append(-1, np.flatnonzero(self._bytes == _SPACE))
        starts = spaces[np.searchsorted(spaces, spans.ends) - 1] + 1
        return Spans(np.maximum(starts, spans.starts), spans.ends)

    def array(self, spans: Spans) -> NDArray[np.bytes_]:
        """The texts, side by side. One that is too long for a prefix or an AS number comes out empty."""
        lengths = spans.ends - spans.starts
        lengths[lengths > _WIDEST] = 0
        width = int(lengths.max(initial=1))
        windows = np.ndarray(len(self.text) + 1, f"S{width}", self._bytes, strides=(1,))
        texts: NDArray[np.bytes_] = windows[spans.starts]
        matrix = texts.view(np.uint8).reshape(-1, width)
        matrix *= np.ascontiguousarray(_KEEP[:, :width]).take(lengths, axis=0)
        return texts

    def texts(self, spans: Spans) -> list[str]:
        pairs = zip(spans.starts.tolist(), spans.ends.tolist(), strict=True)
        return [self.text[start:end].decode() for start, end in pairs]

    def text_at(self, spans: Spans, row: int) -> str:
        return self.text[spans.starts[row] : spans.ends[row]].decode()

    def _separators(self, separator: bytes) -> NDArray[np.bool_]:
        data = self._bytes[: len(self.text)]
        if not separator.startswith(BLANKS):
            return np.asarray((data == _NEWLINE) | (data == ord(separator)))
        found = data <= _SPACE
        for other in separator[1:]:
            if other in self.text:
                found |= data == other
        if b"=" in self.text:
            arrows = np.flatnonzero((data[:-1] == ord("=")) & (data[1:] == ord(">")))
            found[arrows] = found[arrows + 1] = True
        return found

    def _enclosed(self, cuts: Indices) -> NDArray[np.bool_]:
        """Which cuts lie inside quotes or braces. An opening that its line never closes does not count."""
        edges = np.zeros(len(cuts) + 1, np.intp)
        for pair in (b'""', b"{}"):
            if pair[0] not in self.text:
                continue
            marks = np.flatnonzero((self._bytes == pair[0]) | (self._bytes == pair[1]))
            line = np.searchsorted(self.lines.ends, marks)
            even = (np.arange(len(marks)) - np.searchsorted(line, line)) % 2 == 0
            opens = np.flatnonzero(even[:-1] & (line[:-1] == line[1:]))
            np.add.at(edges, np.searchsorted(cuts, marks[opens]), 1)
            np.add.at(edges, np.searchsorted(cuts, marks[opens + 1]), -1)
        return np.cumsum(edges[:-1]) > 0

    def _trimmed(self, spans: Spans) -> Spans:
        starts, ends = spans
        # Two rounds take off a blank and a quote, which is all that most files have.
        for _ in range(3):
            filled = starts < ends
            left = _PADDING.take(self._bytes.take(starts)) & filled
            right = _PADDING.take(self._bytes.take(ends - 1)) & filled
            if not (left.any() or right.any()):
                return Spans(starts, ends)
            starts = starts + left
            ends = np.maximum(ends - right, starts)
        starts = np.minimum(self._solid[np.searchsorted(self._solid, starts)], ends)
        return Spans(starts, np.maximum(self._solid[np.searchsorted(self._solid, ends) - 1] + 1, starts))

    @cached_property
    def _solid(self) -> Indices:
        return np.append(-1, np.flatnonzero(~_PADDING[self._bytes]))

    @cached_property
    def _hashes(self) -> Indices:
        return np.append(np.flatnonzero(self._bytes == ord("#")), len(self.text))


def split_line(line: str, separator: bytes) -> list[str]:
    """The cells of one line, without the empty ones at its end."""
    if separator == BLANKS:
        line = line.partition("#")[0]
    cells = CellGrid(line.encode() + b"\n", separator)
    texts = [cells.text_at(cells.column(index), 0) for index in range(min(int(cells.counts[0]), MAX_COLUMNS))]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _starts_after(ends: Indices) -> Indices:
    return np.append(0, ends[:-1] + 1)
