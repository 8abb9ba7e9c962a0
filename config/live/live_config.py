"""A configuration that follows its files, and passes each good version on to a supervisor."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, Self

from rpki_supervisor.config.files.build import SourceCheck
from rpki_supervisor.config.files.disk import Files
from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.files.edit import Edit, editing
from rpki_supervisor.config.files.half_written import Baseline
from rpki_supervisor.config.files.loaded_config import Inputs, LoadedConfig
from rpki_supervisor.config.files.tree import Changes
from rpki_supervisor.config.live.rules import Rule
from rpki_supervisor.config.schema.client import ClientConfig, Source
from rpki_supervisor.model.errors import ConfigurationConflictError, ConfigurationError, Problem
from rpki_supervisor.model.revision import ConfigRevision

if TYPE_CHECKING:
    from rpki_supervisor.config.live.watcher import Watcher


class RunningConfig(Protocol):
    @property
    def config(self) -> ClientConfig: ...

    @property
    def revision(self) -> ConfigRevision: ...


Stage = Callable[[ConfigDocument, float | None, bool], Callable[[], Any]]
"""Checks a version, a handover and whether files will be written, or raises. Returns what commits it."""


class Target(Protocol):
    """Where a `LiveConfig` commits its versions, and whom it tells how the files stand."""

    def running(self) -> RunningConfig: ...

    def commit(self, document: ConfigDocument, revision: ConfigRevision, handover: float | None) -> Any:
        """Make `document` take effect, or raise."""

    def reserve(self) -> AbstractContextManager[Stage]:
        """Keep every other writer out, so that the revision stands still."""

    def fell_behind(self) -> None:
        """The files have changed, and are not loaded."""

    def refused(self, document: ConfigDocument | None, error: Exception) -> None:
        """The files could not be committed, or not even loaded."""

    def caught_up(self, *, loaded: bool) -> None:
        """The files are what `current` says, because they were `loaded` or because they have not changed."""


class Configurable(Protocol):
    """A `Supervisor`, a `Client` or the daemon."""

    def _attach_files(self, live: "LiveConfig") -> Target: ...


class LiveConfig:
    """The last good configuration of some files. Safe to use from any thread.

    The arguments are those of `load_config`, which it does at once; `rules` hold for every version.
    """

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        assignments: Iterable[str] = (),
        overrides: Changes | None = None,
        allow_degraded: bool = False,
        check: SourceCheck | None = None,
        rules: Iterable[Rule] = (),
    ) -> None:
        self._env = os.environ if env is None else env
        self._check = check
        self._rules = tuple(rules)
        self.lock = threading.RLock()
        """Held through each reload and patch. Hold it too, to read the `receipt` of your own call."""
        self._target: Target | None = None
        self._unapplied = False
        self._suspect: Files | None = None
        self.receipt: Any = None
        """What the supervisor answered to the last commit."""
        inputs = Inputs.of(
            *paths,
            env=env,
            assignments=assignments,
            overrides=overrides,
            allow_degraded=allow_degraded,
            check=check,
        )
        self._baseline = Baseline(LoadedConfig(inputs))
        self._current = self._accepted(self._loaded, ())

    @property
    def _loaded(self) -> LoadedConfig:
        return self._baseline.loaded

    @property
    def current(self) -> ConfigDocument:
        """The last version that was loaded and committed. Does not block."""
        return self._current

    def attach(self, supervisor: Configurable) -> Self:
        """From now on, commit each version to `supervisor`. If it runs another config, that is a change.

        Waits for a reload or a patch under way. Raises `ClosedError` if the supervisor is closed.
        """
        with self.lock:
            target = supervisor._attach_files(self)
            if target is not self._target:
                self._unapplied = target.running().config != self._current.client
                self._target = target
        return self

    def watch(self, supervisor: Configurable, **options: Any) -> "Watcher":
        """Attach, and poll on a thread until the `Watcher` is stopped. `options` are the watcher's."""
        from rpki_supervisor.config.live.watcher import Watcher

        return Watcher(self.attach(supervisor), **options).start()

    def changed(self) -> bool:
        """Whether the bytes of any file that `current` rests on differ now. Blocks on the disk."""
        files = self._loaded.files
        changed = self._unapplied or files.again() != files
        # A reload under way has the last word, and is not waited for.
        if self.lock.acquire(blocking=False):
            try:
                if files is self._loaded.files:
                    self._tell(changed)
            finally:
                self.lock.release()
        return changed

    def preview(self) -> ConfigDocument:
        """What `reload` would commit. Blocks on the disk, changes nothing; raises `ConfigurationError`."""
        with self.lock:
            return self._accepted(self._read(replace(self._inputs(), env=dict(self._env)), Files()), ())

    def reload(
        self,
        *,
        rules: Iterable[Rule] = (),
        handover: float | None = None,
        check: Callable[[ConfigDocument], None] | None = None,
    ) -> ConfigDocument:
        """Read all layers again, validate, commit to the supervisor, and only then move `current`.

        `check` may refuse the valid document by raising. Blocks. Raises `ConfigurationError` or what the
        supervisor raises; then nothing has changed.
        """
        with self.lock:
            self._load(replace(self._inputs(), env=dict(self._env)), Files(), rules, handover, check)
            return self._current

    def reload_if_changed(self, *, settle: float = 0.0, handover: float | None = None) -> bool:
        """As `reload`, for files alone, and only if they have changed and look completely written.

        That is: they stay the same for `settle` seconds, and one that was cut short in place was so at the
        previous call too.
        """
        with self.lock:
            known, seen = self._loaded.files, self._loaded.files.again()
            suspect, self._suspect = self._suspect, None
            self._tell(seen != known or self._unapplied)
            if seen == known and not self._unapplied:
                return False
            if seen != suspect and self._baseline.is_cut_short(seen):
                self._suspect = seen
                return False
            self._suspect = suspect
            time.sleep(settle)
            if seen.again() != seen:
                return False
            settled = Files({path: seen[path] for path in self._loaded.inputs.paths})
            self._load(self._inputs(), settled, (), handover)
            self._suspect = None
            return True

    def patch(
        self,
        changes: Changes,
        *,
        expected_revision: ConfigRevision | None = None,
        handover: float | None = None,
        on_save: Callable[[], None] = lambda: None,
    ) -> ConfigDocument:
        """Reserve the supervisor's revision, check `changes`, save them, and commit what the files then give.

        Blocks. If it raises, the files are as they were, unless it was interrupted after the commit. Raises
        `ConfigurationConflictError` if `expected_revision` is not the supervisor's. `on_save` is the last
        chance to raise before anything is written.
        """
        with self.lock, self._target.reserve() if self._target else nullcontext(None) as stage:
            revision = self._revision()
            if expected_revision is not None and expected_revision != revision:
                raise ConfigurationConflictError(
                    f"the config is at revision {revision}, not {expected_revision}"
                )
            with editing(self._inputs(), changes) as edit:
                edit.result.problems += self._half_written(edit)
                document = self._accepted(edit.result, ())
                publish = stage(document, handover, bool(edit.files)) if stage else lambda: None
                on_save()
                edit.save()
                try:
                    self.receipt = publish()
                except KeyboardInterrupt:
                    if self._revision() != revision:
                        edit.keep()
                        self._adopt(edit.result, document)
                    raise
                edit.keep()
                self._adopt(edit.result, document)
            return document

    def _half_written(self, edit: Edit) -> list[Problem]:
        """A patch may remove the last source or repair a file, but not pass one that was cut off."""
        baseline = self._baseline
        still_lost = set(baseline.lost_sources(edit.old)) & set(baseline.lost_sources(edit.result.layers))
        return [*baseline.unfinished(edit.old, edit.disk), *still_lost]

    def _revision(self) -> ConfigRevision | None:
        return None if self._target is None else self._target.running().revision

    def _tell(self, changed: bool) -> None:
        if self._target is not None:
            self._target.fell_behind() if changed else self._target.caught_up(loaded=False)

    def _inputs(self) -> Inputs:
        """Only what is off already may stay off: a broken edit never takes down a part that runs."""
        off = {part.path for part in self._current.disabled}
        unchecked = self._current.client.sources

        def check(source: Source) -> Iterable[Problem]:
            return self._check(source) if self._check and source != unchecked.get(source.id) else ()

        return replace(self._loaded.inputs, may_disable=off.__contains__, check=check)

    def _read(self, inputs: Inputs, files: Files) -> LoadedConfig:
        loaded = LoadedConfig(inputs, files)
        loaded.problems += self._baseline.unfinished(loaded.layers, loaded.files)
        loaded.problems += self._baseline.lost_sources(loaded.layers)
        return loaded

    def _load(
        self,
        inputs: Inputs,
        files: Files,
        rules: Iterable[Rule],
        handover: float | None,
        check: Callable[[ConfigDocument], None] | None = None,
    ) -> None:
        target, revision, document = self._target, self._revision(), None
        try:
            loaded = self._read(inputs, files)
            document = self._accepted(loaded, rules)
            if check is not None:
                check(document)
            if target is not None and revision is not None:
                self.receipt = target.commit(document, revision, handover)
        except Exception as error:
            if target is not None:
                target.refused(document, error)
            raise
        self._adopt(loaded, document)

    def _accepted(self, loaded: LoadedConfig, rules: Iterable[Rule]) -> ConfigDocument:
        document = ConfigDocument.of(loaded)
        if problems := [problem for rule in (*self._rules, *rules) for problem in rule.problems(document)]:
            raise ConfigurationError.of(problems)
        return document

    def _adopt(self, loaded: LoadedConfig, document: ConfigDocument) -> None:
        self._baseline, self._current, self._unapplied = Baseline(loaded), document, False
        if self._target is not None:
            self._target.caught_up(loaded=True)
