"""The AS paths of an MRT dump, decoded into columns (RFC 4271, RFC 5065 and RFC 6793).

A path stays in the dump's own bytes as a run of segments. Its origin costs one read. Its members and its
text are worked out only if somebody asks for them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.model.text.asns import NO_ORIGIN
from rpki_supervisor.model.text.column_format import decimal, joined
from rpki_supervisor.model.validate.paths import Paths
from rpki_supervisor.readers.routes.mrt_buffer import Buffer, ranges, walk

AS_SET, AS_SEQUENCE, CONFED_SEQUENCE, CONFED_SET = 1, 2, 3, 4

# By the type of a segment: what stands before, between and after its members, as `bgpdump` writes them.
_OPENS, _BETWEEN, _CLOSES = (np.frombuffer(marks, np.uint8) for marks in (b"\0{\0([", b"\0,  ,", b"\0}\0)]"))


class Segments(NamedTuple):
    """The segments of many paths, in order. No segment is empty, but a path may have none."""

    owners: Indices
    """The path that each segment is in."""
    types: Indices
    counts: Indices
    starts: Indices
    """Where the first member of each stands in the buffer."""
    widths: Indices
    """The bytes in each of its AS numbers."""

    def take(self, rows: Indices | NDArray[np.bool_]) -> "Segments":
        return Segments(*(column[rows] for column in self))

    def hops(self) -> Indices:
        """What each segment adds to the length of its path."""
        return np.where(self.types == AS_SEQUENCE, self.counts, self.types == AS_SET)


def read_segments(buffer: Buffer, starts: Indices, ends: Indices, width: int) -> tuple[Segments, Indices]:
    """The segments of the paths from `starts` to `ends`, and the paths that are malformed."""
    owners, at, broken = walk(starts, ends, lambda at: buffer.u8(at + 1) * width + 2)
    types, counts = buffer.u8(at), buffer.u8(at + 1)
    segments = Segments(owners, types, counts, at + 2, np.full(len(at), width))
    known = (types >= AS_SET) & (types <= CONFED_SET)
    if not (known.all() and counts.all()):
        broken, segments = np.append(broken, owners[~known]), segments.take(known & (counts > 0))
    return segments, broken


def merged(*parts: Segments) -> Segments:
    """The segments of all `parts`. Within one path, those of an earlier part come first."""
    every = Segments(*map(np.concatenate, zip(*parts, strict=True)))
    return every.take(every.owners.argsort(kind="stable"))


def with_as4_paths(old: Segments, new: Segments, paths: int) -> Segments:
    """The true paths, from the AS_PATH and the AS4_PATH of a speaker with 2-byte AS numbers.

    The AS4_PATH replaces as many hops at the end as it has. If it has more than the AS_PATH, it is ignored.
    """
    new = new.take(new.types <= AS_SEQUENCE)
    hops = old.hops()
    old_lengths = np.bincount(old.owners, hops, paths).astype(np.intp)
    new_lengths = np.bincount(new.owners, new.hops(), paths).astype(np.intp)
    usable = new_lengths <= old_lengths
    hops_before = hops.cumsum() - hops - (old_lengths.cumsum() - old_lengths)[old.owners]
    left = (old_lengths - new_lengths * usable)[old.owners] - hops_before
    old = old._replace(counts=np.where(old.types == AS_SEQUENCE, np.minimum(old.counts, left), old.counts))
    return merged(old.take(left >= np.minimum(hops, 1)), new.take(usable[new.owners]))


class MrtPaths:
    """The path of each route of a batch. Several routes may share one path, as those of an update do."""

    def __init__(
        self, buffer: Buffer, segments: Segments, path_of_route: Indices, homes: NDArray[np.int64]
    ) -> None:
        """`homes` has the origin of each route whose path names none, since it never left its AS."""
        self._buffer, self._segments = buffer, segments
        counts = np.bincount(segments.owners, minlength=path_of_route.max(initial=0) + 1)
        self._counts: Indices = counts.take(path_of_route)
        self._stops: Indices = counts.cumsum().take(path_of_route)
        self.origins = homes
        if len(segments.owners):
            _, types, members, starts, widths = segments
            ends = np.where(types == AS_SET, NO_ORIGIN, buffer.asns(starts + (members - 1) * widths, widths))
            last = self._stops - 1
            self.origins = np.where(
                (self._counts > 0) & (types.take(last) <= AS_SEQUENCE), ends.take(last), homes
            )

    def texts(self, rows: Indices) -> list[str]:
        segments = self._of(rows)
        segment, step, asns = self._members(segments)
        types, owners = segments.types[segment], segments.owners[segment]
        is_last = step == segments.counts[segment] - 1
        after = np.where(is_last, np.uint8(ord(" ")), _BETWEEN[types])
        after[np.flatnonzero(np.diff(owners, append=-1))] = ord("\n")
        opens, closes = _OPENS[types] * (step == 0), _CLOSES[types] * is_last
        texts = np.full(len(rows), "", object)
        if len(asns):
            text = joined(len(asns), [opens[:, None], decimal(asns), closes[:, None], after[:, None]])
            texts[self._counts[rows] > 0] = text.decode().splitlines()
        return list(texts)

    def as_sets(self) -> dict[int, str]:
        """The text of each origin that is an AS_SET, by route."""
        rows = np.flatnonzero(self.origins == NO_ORIGIN)
        texts = self.texts(rows) if len(rows) else []
        return {row: text.rpartition(" ")[2] for row, text in zip(rows.tolist(), texts, strict=True)}

    def parse(self) -> Paths:
        """The same as `Paths.parse` of the texts, without making them."""
        routes = len(self.origins)
        segments = self._of(np.arange(routes))
        is_sequence = segments.types == AS_SEQUENCE
        # A confederation segment may only come before the first AS_SEQUENCE.
        late = np.flatnonzero(
            is_sequence[:-1] & ~is_sequence[1:] & (segments.owners[:-1] == segments.owners[1:])
        )
        sequences = segments.take(is_sequence)
        segment, _, asns = self._members(sequences)
        owners = sequences.owners.take(segment)
        flawed = np.ones(routes, bool)
        flawed[sequences.owners] = False
        flawed[segments.owners[late]] = flawed[segments.owners[segments.types == AS_SET]] = True
        flawed[owners[asns == 0]] = True
        kept = ~flawed.take(owners)
        kept[1:] &= (asns[1:] != asns[:-1]) | (owners[1:] != owners[:-1])
        lengths = np.bincount(owners[kept], minlength=routes)
        members = np.insert(asns[kept].astype(np.uint32), lengths.cumsum()[flawed], 0)
        return Paths(members, np.append(0, (lengths + flawed).cumsum()), self.origins, {})

    def _of(self, rows: Indices) -> Segments:
        """The segments of the routes at `rows`, owned by their places in `rows`."""
        counts = self._counts.take(rows)
        owners, steps = ranges(counts)
        first = self._stops.take(rows) - counts
        return self._segments.take(first.take(owners) + steps)._replace(owners=owners)

    def _members(self, segments: Segments) -> tuple[Indices, Indices, NDArray[np.int64]]:
        """For each member of `segments`: its segment, its place there, and its AS number."""
        segment, step = ranges(segments.counts)
        widths = segments.widths.take(segment)
        return segment, step, self._buffer.asns(segments.starts.take(segment) + step * widths, widths)
