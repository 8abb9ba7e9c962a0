"""A configuration that follows its files, and passes each good version on to a supervisor.

A changed file reaches the supervisor by these calls: `Watcher.poll`, `LiveConfig.commit_if_changed`, which
waits until the file looks completely written, `LiveConfig._load`, which reads and validates it, and
`Target.commit`. A patch goes through `LiveConfig.commit_patch` instead, which also saves the files.

`current` moves only after the supervisor has committed. So after any failure the old config still runs,
and the next poll tries again. One lock keeps reloads and patches in order.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

from rpki_supervisor.config.files.build import SourceCheck
from rpki_supervisor.config.files.disk import Files
from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.files.edit import Edit, editing
from rpki_supervisor.config.files.loaded_config import Inputs, LoadedConfig
from rpki_supervisor.config.files.tree import Changes
from rpki_supervisor.config.live.half_written import Baseline
from rpki_supervisor.config.live.host_rules import Rule
from rpki_supervisor.config.schema.client import ClientConfig, Source
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.errors import ConfigurationConflictError, ConfigurationError, Problem
from rpki_supervisor.model.revision import ConfigRevision

log = logging.getLogger(__name__)


class RunningConfig(Protocol):
    @property
    def config(self) -> ClientConfig: ...

    @property
    def revision(self) -> ConfigRevision: ...


class Committed(NamedTuple):
    """A version that has become `current`, with the supervisor's `ConfigReceipt` if one is attached."""

    document: ConfigDocument
    receipt: Any


class Target(Protocol):
    """Where a `LiveConfig` commits its versions, and whom it tells how the files stand."""

    def running(self) -> RunningConfig: ...

    def commit(self, document: ConfigDocument, revision: ConfigRevision, handover: float | None) -> Any:
        """Make `document` take effect and return the receipt, or raise."""

    def reserve(self) -> AbstractContextManager[None]:
        """Keep every other writer out, so that the revision stands still while a patch is saved."""

    def plan_patch(self, document: ConfigDocument, handover: float | None, *, saves: bool) -> Any:
        """Raise if `document` would be refused, or return a plan. `saves` says that files will change."""

    def commit_patch(self, document: ConfigDocument, plan: Any) -> Any:
        """Carry out what `plan_patch` returned, under the same reservation, and return the receipt."""

    def fell_behind(self) -> None:
        """The files have changed, and are not loaded."""

    def refused(self, document: ConfigDocument | None, error: Exception) -> None:
        """The files could not be committed, or not even loaded."""

    def caught_up(self, *, loaded: bool) -> None:
        """The files are what `current` says, because they were `loaded` or because they have not changed."""


class Configurable(Protocol):
    """A `Supervisor`, a `Client` or the daemon."""

    def attach_files(self, live: "LiveConfig") -> Target: ...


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
        """Held through each reload and patch."""
        self._target: Target | None = None
        self._unapplied = False
        self._suspect: Files | None = None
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

    @property
    def has_files(self) -> bool:
        """Whether `current` rests on any file: a config, SLURM rules, a certificate or a secret."""
        return bool(self._loaded.files)

    def attach(self, supervisor: Configurable) -> Self:
        """From now on, commit each version to `supervisor`. If it runs another config, that is a change.

        Waits for a reload or a patch under way. Raises `ClosedError` if the supervisor is closed.
        """
        with self.lock:
            target = supervisor.attach_files(self)
            if target is not self._target:
                self._unapplied = target.running().config != self._current.client
                self._target = target
        return self

    def watch(self, supervisor: Configurable, **options: Any) -> "Watcher":
        """Attach, and poll on a thread until the `Watcher` is stopped. `options` are the watcher's."""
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
        return self.commit_reload(rules, handover, check).document

    def commit_reload(
        self, rules: Iterable[Rule], handover: float | None, check: Callable[[ConfigDocument], None] | None
    ) -> Committed:
        with self.lock:
            return self._load(replace(self._inputs(), env=dict(self._env)), Files(), rules, handover, check)

    def reload_if_changed(self, *, settle: float = 0.0, handover: float | None = None) -> bool:
        """As `reload`, for files alone, and only if they have changed and look completely written.

        That is: they stay the same for `settle` seconds, and one that was cut short in place was so at the
        previous call too.
        """
        return self.commit_if_changed(settle, handover) is not None

    def commit_if_changed(self, settle: float, handover: float | None) -> Committed | None:
        with self.lock:
            known, seen = self._loaded.files, self._loaded.files.again()
            suspect, self._suspect = self._suspect, None
            self._tell(seen != known or self._unapplied)
            if seen == known and not self._unapplied:
                return None
            if seen != suspect and self._baseline.is_cut_short(seen):
                self._suspect = seen
                return None
            self._suspect = suspect
            time.sleep(settle)
            if seen.again() != seen:
                return None
            settled = Files({path: seen[path] for path in self._loaded.inputs.paths})
            committed = self._load(self._inputs(), settled, (), handover)
            self._suspect = None
            return committed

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
        return self.commit_patch(changes, expected_revision, handover, on_save).document

    def commit_patch(
        self,
        changes: Changes,
        expected_revision: ConfigRevision | None,
        handover: float | None,
        on_save: Callable[[], None],
    ) -> Committed:
        if not self._loaded.inputs.paths:
            raise ConfigurationError("there are no config files to save a patch in", code="no_files")
        with self.lock, self._target.reserve() if self._target else nullcontext():
            target, revision = self._target, self._revision()
            if expected_revision is not None and expected_revision != revision:
                raise ConfigurationConflictError(
                    f"the config is at revision {revision}, not {expected_revision}"
                )
            with editing(self._inputs(), changes) as edit:
                edit.result.problems += self._half_written(edit)
                document = self._accepted(edit.result, ())
                plan = target and target.plan_patch(document, handover, saves=bool(edit.files))
                on_save()
                edit.save()
                try:
                    receipt = target and target.commit_patch(document, plan)
                except KeyboardInterrupt:
                    if self._revision() != revision:
                        edit.keep()
                        self._adopt(edit.result, document)
                    raise
                edit.keep()
                self._adopt(edit.result, document)
            return Committed(document, receipt)

    def _half_written(self, edit: Edit) -> list[Problem]:
        """The signs that `edit` rests on a file that was cut off, unless the edit itself repairs that."""
        baseline = self._baseline
        still_lost = set(baseline.lost_sources(edit.old)) & set(baseline.lost_sources(edit.result.layers))
        return [*baseline.unfinished(edit.old, edit.disk), *still_lost]

    def _revision(self) -> ConfigRevision | None:
        return None if self._target is None else self._target.running().revision

    def _tell(self, changed: bool) -> None:
        if self._target is not None:
            self._target.fell_behind() if changed else self._target.caught_up(loaded=False)

    def _inputs(self) -> Inputs:
        """The inputs of the next load.

        Only a part that is off already may stay off, so a broken edit never takes down a part that runs.
        """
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
    ) -> Committed:
        target, revision, document, receipt = self._target, self._revision(), None, None
        try:
            loaded = self._read(inputs, files)
            document = self._accepted(loaded, rules)
            if check is not None:
                check(document)
            if target is not None and revision is not None:
                receipt = target.commit(document, revision, handover)
        except Exception as error:
            if target is not None:
                target.refused(document, error)
            raise
        self._adopt(loaded, document)
        return Committed(document, receipt)

    def _accepted(self, loaded: LoadedConfig, rules: Iterable[Rule]) -> ConfigDocument:
        document = ConfigDocument.of(loaded)
        if problems := [problem for rule in (*self._rules, *rules) for problem in rule.problems(document)]:
            raise ConfigurationError.of(problems)
        return document

    def _adopt(self, loaded: LoadedConfig, document: ConfigDocument) -> None:
        self._baseline, self._current, self._unapplied = Baseline(loaded), document, False
        if self._target is not None:
            self._target.caught_up(loaded=True)


class Watcher:
    """Reloads a `LiveConfig` when its files change. Call `poll` every `interval` seconds, or `start` it.

    `on_change` gets each new document once it is current, and `on_commit` the `ConfigReceipt` of the attached
    supervisor. `on_error` gets each failure, also one of those callbacks; without it, failures are logged.
    Files must stay the same for `settle` seconds to be loaded. As a context manager, it stops at the end
    of the block.
    """

    def __init__(
        self,
        live: LiveConfig,
        *,
        interval: float = 2.0,
        settle: float = 0.2,
        handover: float | None = None,
        on_change: Callable[[ConfigDocument], object] | None = None,
        on_commit: Callable[[Any], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        if not (0 < interval < math.inf and 0 <= settle < math.inf):
            raise ConfigurationError("a watcher's interval should be above 0 seconds, and settle not below")
        self.live = live
        self.interval = interval
        self._settle = settle
        self._handover = handover
        self._on_change, self._on_commit = on_change, on_commit
        self._on_error = on_error or self._log
        self._logged: str | None = None
        self._stopped = threading.Event()
        self._polling = threading.RLock()
        self._thread: threading.Thread | None = None

    def poll(self) -> bool:
        """Look once. True if a change was loaded; one that failed is tried again. Blocks; raises nothing."""
        committed = None
        with self._polling:
            if self._stopped.is_set():
                return False
            try:
                committed = self.live.commit_if_changed(self._settle, self._handover)
                self._logged = None
                if committed and committed.receipt and self._on_commit:
                    self._on_commit(committed.receipt)
                if committed and self._on_change:
                    self._on_change(committed.document)
            except Exception as error:
                self._report(error)
        return committed is not None

    def start(self) -> Self:
        """Poll on a thread of its own, until `stop`."""
        if self._thread is None:
            self._thread = start_thread("config-watcher", self._run)
        return self

    def stop(self) -> None:
        """End it for good. Blocks until a poll under way has ended; may be called from a callback."""
        self._stopped.set()
        with self._polling:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(self.interval):
            self.poll()

    def _report(self, error: Exception) -> None:
        try:
            self._on_error(error)
        except Exception:
            log.exception("the watcher's on_error failed")

    def _log(self, error: Exception) -> None:
        # A broken file fails at every poll, and is worth one line.
        if str(error) != self._logged:
            self._logged = str(error)
            log.error("following the config files failed: %s", "; ".join(self._logged.splitlines()))
