"""Rules that a program sets for its config files, beyond those of the schema.

A rule is the user's own code, and is asked about every new version of the config. One that raises counts as
broken, so that a faulty rule lets nothing through. Only the type of its exception is shown, since the text
could hold a credential.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rpki_supervisor.config.files.build import AGES
from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.files.tree import field_at, parse_path
from rpki_supervisor.config.schema.section import KeyPath
from rpki_supervisor.config.schema.typed_text import annotations_of, bare
from rpki_supervisor.model.errors import Problem, log_traceback, refusal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """A demand of your own. A config for which `holds` is not true is refused, with `message` at `path`."""

    message: str
    holds: Callable[[ConfigDocument], object]
    path: str = ""

    @staticmethod
    def in_range(path: str, minimum: float = -math.inf, maximum: float = math.inf) -> "Rule":
        """The rule that the number at a dotted `path` is from `minimum` to `maximum`, both included.

        A `*` stands for every group or source, as in `groups.*.sources.*.poll_interval`. Defaults are
        checked too, and an age of `"never"` is above every maximum. A setting that is not there passes.
        Raises `ConfigurationError` if `path` is not that of a number.
        """
        names = parse_path(".".join('"*"' if name == "*" else name for name in path.split(".")))
        found = field_at(names)
        if found is None or bare(annotations_of(found.owner)[found.declared.name]) not in (int, float):
            raise refusal(names, "is not a setting that holds a number")
        if not minimum <= maximum:
            raise refusal(names, "the minimum of a range should not be above its maximum")
        bounds = {"at least": minimum, "at most": maximum}
        said = " and ".join(f"{word} {bound:,.15g}" for word, bound in bounds.items() if math.isfinite(bound))
        return Rule(f"should be {said}", _Range(names, minimum, maximum), path)

    def problems(self, document: ConfigDocument) -> list[Problem]:
        """What this rule finds wrong with `document`. A rule that raises does not hold."""
        if isinstance(self.holds, _Range):
            return [Problem(path, self.message) for path in self.holds.outside(document)]
        try:
            if self.holds(document):
                return []
            message = self.message
        except Exception as error:
            log_traceback(log, "a rule", error)
            message = f"{self.message} (the rule raised {type(error).__name__})"
        return [Problem(parse_path(self.path) if self.path else (), message)]


@dataclass(frozen=True)
class _Range:
    pattern: KeyPath
    minimum: float
    maximum: float

    def __call__(self, document: ConfigDocument) -> bool:
        return not self.outside(document)

    def outside(self, document: ConfigDocument) -> list[KeyPath]:
        """The paths of the numbers that are not in the range."""
        numbers = _numbers(document if self.pattern[0] == "service" else document.client, self.pattern, ())
        return [path for path, number in numbers if not self.minimum <= number <= self.maximum]


def _numbers(part: Any, pattern: KeyPath, path: KeyPath) -> Iterator[tuple[KeyPath, float]]:
    """The numbers that `pattern` names under `part`, which is at `path`, each with its own path."""
    name, rest = pattern[0], pattern[1:]
    if isinstance(part, tuple):
        for member in part:
            if name in ("*", member.id):
                yield from _numbers(member, rest, (*path, member.id))
    elif hasattr(part, name):
        value = getattr(part, "effective_port" if name == "port" else name)
        if rest:
            yield from _numbers(value, rest, (*path, name))
        elif value is not None or name in AGES:
            yield (*path, name), math.inf if value is None else value
