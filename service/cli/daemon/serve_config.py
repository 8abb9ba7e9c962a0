"""The config that the options of `serve` describe.

Every option becomes an assignment in the command line's layer. So a daemon that is started with `--source`
is checked, and reloads its SLURM files and certificates, in the same way as one with a config file.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import tomlkit

from rpki_supervisor import AdminService, ClientConfig, HttpService, LiveConfig, RtrService, ServiceConfig
from rpki_supervisor.config.files.layers import CONFIG_VARIABLE
from rpki_supervisor.config.files.saving import edits_since
from rpki_supervisor.config.files.tree import format_path
from rpki_supervisor.config.schema.section import settings_of, unknown_name
from rpki_supervisor.model.errors import ConfigurationError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.service.cli.daemon.find_daemon import has_config
from rpki_supervisor.service.cli.options import UsageError
from rpki_supervisor.transports.check import check_source

_SERVICES = {"http": HttpService, "rtr": RtrService, "admin": AdminService}


def config_to_serve(
    configs: list[Path],
    sources: list[str],
    listen: dict[str, list[str]],
    slurm: list[Path],
    overrides: list[str],
    allow_degraded: bool,
) -> LiveConfig:
    """Load the config. `listen` holds the addresses of each listener that an option names."""
    listeners = [f"service.{name}.listen={json.dumps(given)}" for name, given in listen.items()]
    if sources:
        if configs or allow_degraded:
            raise UsageError("--config and --allow-degraded do not go with --source")
        if not overrides:
            _check_addresses(listen)
        return _from_sources(sources, slurm, [*overrides, *listeners])
    if not has_config(configs):
        raise UsageError("nothing to serve from: give --config, or --source (such as rtr://localhost:3323)")
    if slurm:
        raise UsageError("--slurm goes with --source; in a config, list the files in slurm.files")
    assignments = [*overrides, *listeners]
    return LiveConfig(*configs, assignments=assignments, allow_degraded=allow_degraded, check=check_source)


def _check_addresses(listen: dict[str, list[str]]) -> None:
    """Report a bad address under the name of its option."""
    for name, addresses in listen.items():
        try:
            _SERVICES[name](listen=tuple(addresses))
        except ConfigurationError as error:
            raise UsageError(f"--{name}: {error}") from None


def _from_sources(locations: list[str], slurm: list[Path], overrides: list[str]) -> LiveConfig:
    config, groups = ClientConfig.of(*locations), tomlkit.inline_table()
    groups.update(edits_since(None, config, ServiceConfig())["groups",])
    assignments = [f"groups={groups.as_string()}"]
    if slurm:
        assignments.append(f"slurm.files={tomlkit.item(list(map(str, slurm))).as_string()}")
    assignments += [each for override in overrides for each in _for_each_source(override, config)]
    env = {name: value for name, value in os.environ.items() if name.upper() != CONFIG_VARIABLE}
    live = LiveConfig(env=env, assignments=assignments, check=check_source)
    if live.current.service == ServiceConfig():
        raise UsageError("nobody could ask this daemon: give --http, --rtr or --admin")
    return live


def _for_each_source(assignment: str, config: ClientConfig) -> Iterator[str]:
    """Spell out `sources.NAME=VALUE`, which stands for that setting of every source that has it."""
    if (setting := assignment.removeprefix("sources.")) == assignment:
        yield assignment
        return
    name = setting.partition("=")[0].partition(".")[0].strip()
    known = {name for source in config.sources.values() for name in settings_of(type(source))}
    if name not in known:
        raise UsageError(f"--set sources.{printable(name, 80)}: {unknown_name(name, sorted(known))}")
    for group in config.groups:
        for source in group.sources:
            if name in settings_of(type(source)):
                yield f"{format_path(('groups', group.id, 'sources', source.id))}.{setting}"
