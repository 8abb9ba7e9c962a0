"""Fingerprints a source, so that a restart can tell whether stored data came from the same one.

Data must not outlast the trust under which it was fetched. The fingerprint therefore covers the settings that
identify the source, and the content of its CA or host-key file. It must not give a credential away, so with
one it is a salted, slow hash. A source whose sameness cannot be known has no fingerprint, and never starts
from stored data.
"""

import hashlib
import json
import os
import secrets
from pathlib import Path

from rpki_supervisor.config.schema.client import Source
from rpki_supervisor.config.schema.diff import identity_of
from rpki_supervisor.config.schema.secret import Secret


def trust_of(source: Source) -> str | None:
    """A digest of the source's CA or host-key file, as it is now. None if that cannot be read."""
    ssh = source.ssh if source.kind == "rtr" else None
    file = ssh.known_hosts if ssh else source.tls.ca_file if source.tls else None
    try:
        return "" if file is None else hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return None


def fingerprint(source: Source, bound: bool, trust: str | None, like: str | None = None) -> str | None:
    """Equal to the earlier fingerprint `like` if identity and trust are. None if nobody could tell.

    `bound` says that a transport or reader is injected. With a credential, it takes a tenth of a second.
    """
    if trust is None or _lacks_profile(source, bound):
        return None
    values = identity_of(source)
    if source.kind == "json" and not source.is_url:
        values["location"] = os.path.abspath(source.location)
    text = json.dumps([values, bound, trust], sort_keys=True, default=_plain).encode()
    hides = source.kind == "json" and (source.endpoint != source.location or "@" in (source.proxy or ""))
    if not hides and not any(isinstance(value, Secret) for value in values.values()):
        return f"sha256:{hashlib.sha256(text).hexdigest()}"
    # All the rest can be guessed, so a quick hash would let anyone who can read the store try passwords.
    salt = like.split(":")[1] if like and like.startswith("scrypt:") else secrets.token_hex(16)
    digest = hashlib.scrypt(text, salt=salt.encode(), n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    return f"scrypt:{salt}:{digest.hex()}"


def _lacks_profile(source: Source, bound: bool) -> bool:
    injected = source.tls is not None and source.tls.context_provider is not None
    if source.kind == "rtr":
        injected = (
            injected or bound or (source.ssh is not None and source.ssh.credential_provider is not None)
        )
    elif bound and source.reader_profile_id is None:
        return True
    return injected and source.trust_profile_id is None


def _plain(value: Secret | os.PathLike[str]) -> str:
    return value.reveal() if isinstance(value, Secret) else os.path.abspath(value)
