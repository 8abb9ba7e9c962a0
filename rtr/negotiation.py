"""Choosing the query that opens the next connection to a cache.

A round of attempts first resumes the session that is held, and then tries a full load in each version, from
the highest down. A round never steps up and ends with a sync or a failure, so quick reconnects cannot loop.
"""

from rpki_supervisor.model.session import Session

RECHECK_AFTER = 60
"""Seconds from a sync in a doubtful version until the highest is asked for again, once."""


class Negotiation:
    def __init__(self, lowest: int, highest: int) -> None:
        self.versions = range(lowest, highest + 1)
        self.notes: tuple[str, ...] = ()
        """Why the version in use is not the highest, if the operator should know."""
        self._next: int | None = None
        self._guessed = self._held_guessed = self._rechecking = False
        self._held_notes: tuple[str, ...] = ()

    def opening(self, held: Session | None) -> tuple[int, bool]:
        """The version to open with, and whether to resume `held`."""
        if self._next is not None:
            return self._next, False
        # A silent close looks just like a restart. Staying with such a guess would lose ASPAs for good.
        if held is not None and held.version in self.versions and not self._held_guessed:
            self._guessed, self.notes = False, self._held_notes
            return held.version, True
        self.load_in_full()
        return self.versions[-1], False

    def in_doubt(self, version: int, resuming: bool) -> bool:
        """Whether a cache that is asked in `version` may well speak a higher one.

        A connection can last for months, and a session longer, so neither may hold on to such a version.
        """
        return version < self.versions[-1] and (resuming or self._guessed) and not self._rechecking

    def recheck(self) -> None:
        """Start from the highest version, and believe what this round finds."""
        self.load_in_full()
        self._rechecking = True

    def load_in_full(self) -> None:
        """Go on with the highest version. A cache that forgot our session may have been upgraded."""
        self._next, self._guessed, self.notes = self.versions[-1], False, ()

    def step_down(self, refused: int, *, hint: int | None = None, note: str | None = None) -> bool:
        """Go on below `refused`, at the version that the cache hints at. False if none is left."""
        if refused <= self.versions[0]:
            return False
        # Some caches hint at 0 whatever they speak, so our lowest is worth a try even above the hint.
        self._next = refused - 1 if hint is None else max(min(hint, refused - 1), self.versions[0])
        self._guessed |= hint is None
        self.notes += () if note is None else (note,)
        return True

    def end_round(self) -> None:
        self._next, self._rechecking = None, False

    def synced(self) -> None:
        self._held_guessed, self._held_notes = self._guessed, self.notes
        self.end_round()
