"""Decides which SSH public keys to believe: pinned ones, and those of known_hosts and authorized_keys files.

A key is believed only if it is listed, and never on first use. A revoked key is refused even if it is pinned.
A line that would restrict trust, and that cannot be read or honoured, refuses the whole file.
"""

import hashlib
import hmac
import os
import re
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from rpki_supervisor.config.schema.client import Ssh
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.failures import BadSetting, bad_file, read_setting

_KNOWN_HOSTS = ("ssh", "known_hosts")


class PublicKey(NamedTuple):
    """A public key by its fingerprint. `kind` is empty if only the fingerprint is known."""

    kind: str
    fingerprint: str

    @classmethod
    def of(cls, kind: str, blob: bytes) -> "PublicKey":
        return cls(kind, "SHA256:" + b64encode(hashlib.sha256(blob).digest()).decode().rstrip("="))


@dataclass
class TrustedKeys:
    """The keys that one server may show."""

    keys: list[PublicKey] = field(default_factory=list)
    revoked: set[str] = field(default_factory=set)

    def accepts(self, shown: PublicKey) -> bool:
        known = any(key.fingerprint == shown.fingerprint for key in self.keys)
        return known and shown.fingerprint not in self.revoked

    def kinds(self) -> set[str]:
        """The key types that are worth asking the server for."""
        return {key.kind for key in self.keys if self.accepts(key)}


def trusted_keys(ssh: Ssh, host: str, port: int) -> TrustedKeys:
    """The pins, and what known_hosts now says of this server. Raises `BadSetting` if that is no key."""
    trusted = TrustedKeys([_pin(text) for text in ssh.host_keys])
    if ssh.known_hosts is None:
        return trusted
    names = [host.lower()] if port == 22 else [f"[{host.lower()}]:{port}", host.lower()]
    # As with OpenSSH, an entry without a port serves only if there is none with it.
    found: dict[str, list[PublicKey]] = {name: [] for name in names}
    hint = ""
    for number, line in enumerate(read_setting(_KNOWN_HOSTS, ssh.known_hosts).splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        marker = words.pop(0).lower() if words[0].startswith("@") else ""
        key = _public_key(words[1:])
        if marker == "@revoked":
            if key is None:
                raise bad_file(
                    _KNOWN_HOSTS, ssh.known_hosts, f"has an unreadable revocation on line {number}"
                )
            trusted.revoked.add(key.fingerprint)
            continue
        for name in (name for name in names if words and _matches(words[0], name)):
            if key is not None and not marker:
                found[name].append(key)
            else:
                hint = (
                    f" (line {number}: {printable(marker) + ' is not supported' if marker else 'unreadable'})"
                )
    trusted.keys += next(filter(None, found.values()), [])
    if not trusted.keys:
        raise bad_file(_KNOWN_HOSTS, ssh.known_hosts, f"has no host key for {printable(names[0])}{hint}")
    return trusted


def authorized_keys(setting: tuple[str, ...], file: str | os.PathLike[str]) -> frozenset[PublicKey]:
    """The keys of a file in OpenSSH's authorized_keys format. Raises `BadSetting`.

    Options that forbid what we never offer are skipped. Any other, such as `from=`, is refused, because to
    ignore it would let in more than its author meant to.
    """
    keys = set()
    for number, line in enumerate(read_setting(setting, file).splitlines(), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        if re.fullmatch(r"(?i)((restrict|no-(pty|user-rc|\w+-forwarding))(,|$))+", words[0]):
            del words[0]
        if (key := _public_key(words)) is None:
            has_key = any(_public_key(words[start:]) for start in range(len(words)))
            fault = "has options that are not supported" if has_key else "has no OpenSSH public key"
            raise bad_file(setting, file, f"{fault} on line {number}")
        if not re.fullmatch(r"ssh-(ed25519|rsa)|ecdsa-sha2-nistp\d+", key.kind):
            raise bad_file(setting, file, f"has a key on line {number} that is not Ed25519, ECDSA or RSA")
        keys.add(key)
    if not keys:
        raise bad_file(setting, file, "holds no key")
    return frozenset(keys)


def _pin(text: str) -> PublicKey:
    words = text.split()
    if len(words) == 1 and words[0].startswith("SHA256:"):
        return PublicKey("", words[0].rstrip("="))
    # ssh-keyscan puts the host first.
    key = _public_key(words) or _public_key(words[1:])
    if key is None:
        raise BadSetting(("ssh", "host_keys"), "each must be an OpenSSH public key or a SHA256: fingerprint")
    return key


def _public_key(words: list[str]) -> PublicKey | None:
    try:
        kind, blob = words[0], b64decode(words[1], validate=True)
    except (IndexError, ValueError):
        return None
    return PublicKey.of(kind, blob) if blob[4:].startswith(kind.encode()) else None


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            salt, digest = map(b64decode, patterns[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    # Only * and ? are wildcards here; brackets stand for themselves.
    listed = patterns.lower().replace("[", "[[]").split(",")
    hits = [pattern for pattern in listed if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)
