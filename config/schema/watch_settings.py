"""The settings of one watch of the daemon: what to keep an eye on, and whom to tell."""

from collections.abc import Iterator
from typing import Annotated, Any

from rpki_supervisor.config.schema import values as v
from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.config.schema.section import Effect, Form, Section, section, setting
from rpki_supervisor.model.errors import InvalidInputError, Problem


def _prefix(value: Any) -> str:
    from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix

    try:
        return format_prefix(*parse_prefix(v.text(value).strip(), strict=True))
    except InvalidInputError:
        raise ValueError("should be a prefix with no host bits, such as 192.0.2.0/24") from None


def _asn(value: Any) -> int:
    from rpki_supervisor.model.text.asns import parse_asn

    # TOML reads the asdot number 1.10 as the float 1.1, which would be another AS.
    if not isinstance(value, float):
        try:
            return parse_asn(value)
        except InvalidInputError:
            pass
    raise ValueError('should be an AS number, such as 64496 or "AS64496"')


Prefix = Annotated[str, v.Check(_prefix)]
Asn = Annotated[int | str, v.Check(_asn, type=["integer", "string"])]
"""It is always an `int` once it is in a section."""


@section
class WatchService(Section):
    """Routes, prefixes and AS numbers about which the daemon warns you."""

    id: v.Id = setting(Effect.WATCH, "The name of the watch.", form=Form.ID)
    routes: tuple[v.File, ...] = setting(
        Effect.WATCH,
        "Route files, in any format that `check` reads. A file is read again when it changes.",
        default=(),
        form=Form.FILE,
    )
    local_asn: Asn | None = setting(
        Effect.WATCH,
        "The origin of the routes that a router made itself, if its dump names none.",
        default=None,
    )
    columns: tuple[v.Text, ...] | None = setting(
        Effect.WATCH, "The names of the files' columns in order, as for `check --columns`.", default=None
    )
    prefixes: tuple[Prefix, ...] = setting(
        Effect.WATCH, "Report each VRP that comes or goes for, inside or around these prefixes.", default=()
    )
    asns: tuple[Asn, ...] = setting(
        Effect.WATCH, "Report each VRP that comes or goes for these AS numbers.", default=()
    )
    webhook: v.Credential | None = setting(
        Effect.WATCH, "The URL to which each alert is posted as JSON.", default=None, form=Form.SECRET
    )
    request_timeout: v.Seconds = setting(
        Effect.WATCH, "How long one call of the webhook may take.", default=10.0
    )
    ca_file: v.File | None = setting(
        Effect.WATCH,
        "PEM file of the CAs to trust for the webhook, in place of the system's.",
        default=None,
        form=Form.FILE,
    )
    proxy: v.Proxy | None = setting(
        Effect.WATCH, "An HTTP proxy through which to call the webhook.", default=None, form=Form.LOCATION
    )

    def _problems(self) -> Iterator[Problem]:
        if not (self.routes or self.prefixes or self.asns or self.webhook):
            yield Problem((), "should name routes, prefixes, asns or a webhook")
        if self.webhook is not None and not _is_web_address(self.webhook):
            yield Problem(("webhook",), "should be an http:// or https:// URL with a valid host and port")
        for name in ("ca_file", "proxy") if self.webhook is None else ():
            if getattr(self, name) is not None:
                yield Problem((name,), "has no effect without webhook")


def _is_web_address(secret: Secret) -> bool:
    try:
        return v.location(secret.reveal()).lower().startswith(("http://", "https://"))
    except ValueError:
        return False
