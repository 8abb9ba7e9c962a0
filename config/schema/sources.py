"""The settings of a source: where it is, and how it is trusted.

A field with `Effect.REPLACE` decides whose data the source holds. Changing it drops that data, and stored
data is used after a restart only if all such fields are the same. No setting turns off the verification of a
server.
"""

import base64
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal
from urllib.parse import unquote, unquote_plus, urlsplit

from rpki_supervisor.config.schema import values as v
from rpki_supervisor.config.schema.secret import MASK, Headers, Secret, redact_url
from rpki_supervisor.config.schema.section import Effect, Form, Section, Setting, section, setting
from rpki_supervisor.model.errors import Problem
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.text.urls import is_url

if TYPE_CHECKING:
    from ssl import SSLContext
else:
    SSLContext = Any

_BY_VERSION = (RecordClass.VRPS, RecordClass.ROUTER_KEYS, RecordClass.ASPAS)
_ID = "Names the source in status, logs and bindings. Unique across all groups."
_ALLOW_EMPTY = "Take an empty set as data, and an update that withdraws most VRPs as no fault of the source."
_SUPPLEMENT = (
    "The source only adds records to its group, and cannot make the group usable. Unset, it is true for a"
    " hand-kept file, which is one without `max_age`, beside a source that is not hand-kept."
)
_TRUST_PROFILE = (
    "Your name for the trust that an injected transport or provider gives. Stored data of such a source is"
    " used after a restart only under the same name; change it to load anew."
)


@dataclass(frozen=True, kw_only=True)
class SshCredentials:
    """What a credential provider returns. `private_key` is the text of a key file."""

    username: str | None = None
    password: Secret | str | None = field(default=None, repr=False)
    private_key: Secret | str | None = field(default=None, repr=False)
    key_password: Secret | str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("password", "private_key", "key_password"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, Secret(value))


@section
class Tls(Section):
    """TLS to a source. The server's certificate and name are always verified."""

    ca_file: v.File | None = setting(
        Effect.REPLACE,
        "PEM file of the CAs to trust, in place of the system's.",
        default=None,
        form=Form.FILE,
        kw_only=False,
    )
    server_name: v.Host | None = setting(
        Effect.REPLACE,
        "The name that the certificate must have, if it is not the host.",
        default=None,
        kw_only=False,
    )
    cert_file: v.File | None = setting(
        Effect.REPLACE, "PEM file of our client certificate.", default=None, form=Form.FILE, kw_only=False
    )
    key_file: v.File | None = setting(
        Effect.REPLACE,
        "PEM file of its key, if that is not in `cert_file`.",
        default=None,
        form=Form.FILE,
        kw_only=False,
    )
    key_password: v.Credential | None = setting(
        Effect.REPLACE, "The password of that key.", default=None, form=Form.SECRET
    )
    context_provider: Annotated[Callable[[], SSLContext], v.CALLABLE] | None = setting(
        Effect.REPLACE,
        "Returns the `ssl.SSLContext` for each connection, in place of the files.",
        default=None,
        form=Form.INJECTED,
        kw_only=False,
    )

    def _problems(self) -> Iterator[Problem]:
        for name in ("ca_file", "cert_file", "key_file", "key_password"):
            if getattr(self, name) is None:
                continue
            if self.context_provider is not None:
                yield Problem((name,), "has no effect beside context_provider, which makes the whole context")
            elif name.startswith("key_") and self.cert_file is None:
                yield Problem((name,), "needs cert_file")


@section
class Ssh(Section):
    """SSH to a cache. Its host key is always verified; no agent and nothing in `~/.ssh` is used unasked."""

    username: v.Text = setting(Effect.REPLACE, "The user to log in as.", default="rpki", kw_only=False)
    key_file: v.File | None = setting(
        Effect.REPLACE, "Our private key.", default=None, form=Form.FILE, kw_only=False
    )
    key_password: v.Credential | None = setting(
        Effect.REPLACE, "The password of that key.", default=None, form=Form.SECRET
    )
    password: v.Credential | None = setting(
        Effect.REPLACE, "The user's password.", default=None, form=Form.SECRET, kw_only=False
    )
    known_hosts: v.File | None = setting(
        Effect.REPLACE,
        "An OpenSSH known_hosts file that lists the cache.",
        default=None,
        form=Form.FILE,
        kw_only=False,
    )
    host_keys: tuple[v.HostKey, ...] = setting(
        Effect.REPLACE,
        "The cache's keys, as OpenSSH public key lines or `SHA256:` fingerprints.",
        default=(),
        kw_only=False,
    )
    credential_provider: Annotated[Callable[[], SshCredentials], v.CALLABLE] | None = setting(
        Effect.REPLACE,
        "Returns the `SshCredentials` for each connection.",
        default=None,
        form=Form.INJECTED,
        kw_only=False,
    )

    def _problems(self) -> Iterator[Problem]:
        if self.known_hosts is None and not self.host_keys:
            yield Problem(
                ("known_hosts",), "is required unless host_keys is set: the host is always verified"
            )
        if self.key_password and self.key_file is None:
            yield Problem(("key_password",), "needs key_file")


@section
class RtrSource(Section):
    """A cache that speaks RTR, over TCP, TLS or SSH."""

    kind: ClassVar[Literal["rtr"]] = "rtr"

    id: v.Id = setting(Effect.ADD, _ID, form=Form.ID, kw_only=False)
    host: v.Host = setting(Effect.REPLACE, "The cache's name or IP address.", kw_only=False)
    port: v.Port | None = setting(
        Effect.REPLACE,
        "Its port. Unset is 323, or 324 with TLS, or 22 with SSH.",
        default=None,
        kw_only=False,
    )
    tls: Annotated[Tls, v.instance_of(Tls)] | None = setting(
        Effect.REPLACE, "Connect over TLS.", default=None, form=Form.SECTION
    )
    ssh: Annotated[Ssh, v.instance_of(Ssh)] | None = setting(
        Effect.REPLACE, "Connect over SSH.", default=None, form=Form.SECTION
    )
    min_version: v.Version = setting(Effect.REPLACE, "The lowest RTR version to accept.", default=0)
    max_version: v.Version = setting(
        Effect.REPLACE, "The RTR version to ask for. Router keys need 1, ASPAs 2.", default=2
    )
    connect_timeout: v.Seconds = setting(
        Effect.RETUNE, "Seconds for a connection, its handshake included.", default=10.0
    )
    query_timeout: v.Seconds = setting(
        Effect.RETUNE, "Seconds that a response may go without progress.", default=60.0
    )
    check_order: v.Flag = setting(
        Effect.RETUNE, "Refuse a version 2 response whose records are out of order.", default=False
    )
    allow_empty: v.Flag = setting(Effect.FRESHNESS, _ALLOW_EMPTY, default=False)
    supplement: v.Flag | None = setting(Effect.REGROUP, _SUPPLEMENT, default=None)
    trust_profile_id: v.Text | None = setting(Effect.REPLACE, _TRUST_PROFILE, default=None)

    @property
    def effective_port(self) -> int:
        """`port`, or else the transport's default."""
        return self.port or (324 if self.tls else 22 if self.ssh else 323)

    @property
    def endpoint(self) -> str:
        """Where the source is, safe to show."""
        scheme = "rtr+tls" if self.tls else "rtr+ssh" if self.ssh else "rtr"
        return f"{scheme}://{v.join_address(self.host, self.effective_port)}"

    @property
    def capabilities(self) -> frozenset[RecordClass]:
        """What the source could supply at best."""
        return frozenset(_BY_VERSION[: self.max_version + 1])

    def _comparable(self, declared: Setting) -> Hashable:
        return self.effective_port if declared.name == "port" else super()._comparable(declared)

    def _problems(self) -> Iterator[Problem]:
        if self.tls and self.ssh:
            yield Problem(("ssh",), "cannot be combined with tls; choose one")
        if self.min_version > self.max_version:
            yield Problem(("min_version",), "should not be above max_version")


@section
class JsonSource(Section):
    """A validator's export, read again and again from a file or a URL."""

    kind: ClassVar[Literal["json"]] = "json"

    id: v.Id = setting(Effect.ADD, _ID, form=Form.ID, kw_only=False)
    location: v.Location = setting(
        Effect.REPLACE,
        "A path or an http(s) URL. JSON or CSV; plain, gz, bz2 or xz.",
        form=Form.LOCATION,
        kw_only=False,
    )
    format: Literal["auto", "json", "csv", "custom"] = setting(
        Effect.REPLACE, "`auto` goes by content; `custom` needs a reader bound to the source.", default="auto"
    )
    poll_interval: v.Seconds = setting(Effect.RETUNE, "Seconds between reads.", default=60.0)
    request_timeout: v.Seconds = setting(Effect.RETUNE, "Seconds for one whole read.", default=120.0)
    max_age: v.Seconds | None = setting(
        Effect.FRESHNESS, "Seconds from its generation until a document expires.", default=86400.0
    )
    stale_after: v.Seconds | None = setting(
        Effect.FRESHNESS, "Seconds from its generation until a document is not healthy.", default=7200.0
    )
    ignore_expiry: v.Flag = setting(
        Effect.FRESHNESS, "Let neither the document nor its records expire, as for an archive.", default=False
    )
    allow_empty: v.Flag = setting(Effect.FRESHNESS, _ALLOW_EMPTY, default=False)
    supplement: v.Flag | None = setting(Effect.REGROUP, _SUPPLEMENT, default=None)
    tls: Annotated[Tls, v.instance_of(Tls)] | None = setting(
        Effect.REPLACE, "Settings for an https URL.", default=None, form=Form.SECTION
    )
    headers: v.HeaderMap = setting(
        Effect.REPLACE,
        "HTTP request headers, such as `Authorization`. Each value is a secret.",
        default_factory=Headers,
        form=Form.HEADERS,
    )
    proxy: v.Proxy | None = setting(
        Effect.REPLACE,
        "An HTTP proxy to fetch through: `http://host:port` or `http://user:password@host:port`.",
        default=None,
        form=Form.LOCATION,
    )
    reader_profile_id: v.Text | None = setting(
        Effect.REPLACE,
        "Your name for an injected reader. Stored data is used after a restart only under the same name.",
        default=None,
    )
    trust_profile_id: v.Text | None = setting(Effect.REPLACE, _TRUST_PROFILE, default=None)

    @property
    def is_url(self) -> bool:
        """False if `location` is the path of a file."""
        return is_url(self.location)

    @property
    def endpoint(self) -> str:
        """Where the source is, safe to show: no password, no query."""
        return redact_url(self.location)

    @property
    def capabilities(self) -> frozenset[RecordClass]:
        """What the source could supply at best."""
        return frozenset({RecordClass.VRPS} if self.format == "csv" else RecordClass)

    def _problems(self) -> Iterator[Problem]:
        if self.tls and not self.location.lower().startswith("https://"):
            yield Problem(("tls",), "has no effect unless location is an https:// URL")
        if self.headers and not self.is_url:
            yield Problem(("headers",), "have no effect unless location is a URL")
        if self.proxy and not self.is_url:
            yield Problem(("proxy",), "has no effect unless location is a URL")


Source = RtrSource | JsonSource


def secrets_of(source: Source) -> tuple[str, ...]:
    """Every credential of `source`, in each form in which it may turn up in text, longest first."""
    held = [source.tls.key_password] if source.tls else []
    found: set[str] = set()
    if source.kind == "json":
        held += source.headers.values()
        # A server may quote the token without the "Bearer" before it.
        found.update(value.reveal().partition(" ")[2] for value in source.headers.values())
        found.update(_url_secrets(source.location), _url_secrets(source.proxy or ""))
    elif source.ssh:
        held += [source.ssh.password, source.ssh.key_password]
    found.update(secret.reveal() for secret in held if secret)
    return tuple(sorted(found - {""}, key=lambda text: (-len(text), text)))


def scrubbed(text: str, source: Source) -> str:
    """`text` with a mask in place of each credential of `source`."""
    for secret in secrets_of(source):
        text = text.replace(secret, MASK)
    # A quotation that was cut short may end in the greater part of one.
    *cut, last = text.split("...")
    return "...".join([*(_without_start(part, secrets_of(source)) for part in cut), last])


def _without_start(text: str, secrets: tuple[str, ...]) -> str:
    lengths = range(min(len(text), max(map(len, secrets), default=0)), 3, -1)
    found = next((n for n in lengths if any(secret.startswith(text[-n:]) for secret in secrets)), 0)
    return text[:-found] + MASK if found else text


def _url_secrets(location: str) -> Iterator[str]:
    if not is_url(location):
        return
    url = urlsplit(location)
    if url.username is not None:
        credential = url.password or url.username
        pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
        yield from (credential, unquote(credential), base64.b64encode(pair.encode()).decode())
    yield url.query
    for parameter in url.query.split("&"):
        value = parameter.split("=", 1)[-1]
        # Scrubbing a value such as the "1" of "?v=1" would garble every message.
        if len(value) >= 4:
            yield from (value, unquote_plus(value))
