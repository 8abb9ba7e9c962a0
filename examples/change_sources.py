"""Admin code that swaps a source with `ApplyConfig`, and copes with another admin who was quicker.

Run it as it is: it starts two caches of its own on loopback.
"""

from collections.abc import Callable
from dataclasses import replace

from rpki_supervisor import (
    ApplyConfig,
    ClientConfig,
    ConfigReceipt,
    ConfigurationConflictError,
    Group,
    RtrSource,
    Supervisor,
    Vrp,
)
from rpki_supervisor.testing import RtrCache


def change(sup: Supervisor, edit: Callable[[ClientConfig], ClientConfig], tries: int = 5) -> ConfigReceipt:
    """Apply `edit` to whatever the config is by then, so that nobody else's change is overwritten."""
    while True:
        config, revision = sup.get_config()
        try:
            # During the handover, a replaced source's last data answers until its successor has synced.
            return sup.ask(ApplyConfig(edit(config), expected_revision=revision, handover=30))
        except ConfigurationConflictError as conflict:
            print("conflict:", conflict)
            if (tries := tries - 1) == 0:
                raise


def with_source(config: ClientConfig, new: RtrSource) -> ClientConfig:
    """`config`, with `new` in place of the source that has its id."""
    groups = [
        replace(group, sources=tuple(new if old.id == new.id else old for old in group.sources))
        for group in config.groups
    ]
    return replace(config, groups=tuple(groups))


def main() -> None:
    with RtrCache([Vrp("192.0.2.0/24", 24, 64496)]) as old, RtrCache([Vrp("192.0.2.0/24", 24, 64511)]) as new:
        config = ClientConfig(groups=(Group(id="main", priority=1, sources=(old.source("cache"),)),))
        with Supervisor.start(config) as sup:
            first = sup.wait_ready().config_revision
            print("before:", sup.validate("192.0.2.0/24", 64511).value)

            def edit(config: ClientConfig) -> ClientConfig:
                if sup.get_config().revision == first:  # play the other admin, once
                    sup.apply_config(replace(config, startup_timeout=10), expected_revision=first)
                return with_source(config, new.source("cache"))

            receipt = change(sup, edit)
            print("revision", receipt.config_revision.revision, "restarted", *receipt.restarted_source_ids)
            sup.wait_ready(source="cache")
            print("after:", sup.validate("192.0.2.0/24", 64511).value)


if __name__ == "__main__":
    main()
