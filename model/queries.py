"""The queries of a snapshot, for everything that has a current one."""

from abc import ABC, abstractmethod

from rpki_supervisor.model.asns import AsnLike, OriginLike
from rpki_supervisor.model.aspa import PathExplanation, Role
from rpki_supervisor.model.columns import Column
from rpki_supervisor.model.explain import Explanation
from rpki_supervisor.model.paths import PathLike, Paths
from rpki_supervisor.model.prefixes import PrefixLike
from rpki_supervisor.model.routes import OnError, Routes
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.verdicts import PathValidity, Validity, Verdicts


class Queries(ABC):
    """Each query answers from the snapshot that is current when it begins, and waits for nothing.

    Without usable data it raises `DataUnavailableError`; for malformed input, `InvalidInputError`.
    """

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The current snapshot. Keep it to ask several questions of the same data."""

    def validate(self, prefix: PrefixLike, origin: OriginLike) -> Validity:
        """The origin validation state of one route. See `Snapshot.validate`."""
        return self.snapshot().validate(prefix, origin)

    def explain(self, prefix: PrefixLike, origin: OriginLike) -> Explanation:
        """A route's verdict with its reason and the covering VRPs. See `Snapshot.explain`."""
        return self.snapshot().explain(prefix, origin)

    def validate_many(
        self, prefixes: Routes | Column, origins: Column | None = None, *, errors: OnError = "raise"
    ) -> Verdicts[Validity]:
        """The verdicts of many routes. See `Snapshot.validate_many`."""
        return self.snapshot().validate_many(prefixes, origins, errors=errors)

    def verify_path(self, path: PathLike, role: Role | str, neighbor: AsnLike | None = None) -> PathValidity:
        """The ASPA verification state of one AS path. See `Snapshot.verify_path`."""
        return self.snapshot().verify_path(path, role, neighbor)

    def explain_path(
        self, path: PathLike, role: Role | str, neighbor: AsnLike | None = None
    ) -> PathExplanation:
        """A path's verdict with the offending hops. See `Snapshot.explain_path`."""
        return self.snapshot().explain_path(path, role, neighbor)

    def verify_paths(
        self,
        paths: Paths | Column,
        role: Role | str | Column,
        neighbor: AsnLike | Column | None = None,
        *,
        errors: OnError = "raise",
    ) -> Verdicts[PathValidity]:
        """The verdicts of many AS paths. See `Snapshot.verify_paths`."""
        return self.snapshot().verify_paths(paths, role, neighbor, errors=errors)
