"""Loading our SSH credentials, and logging in to a cache with them.

Credentials come only from the source's settings or its provider, never from an agent or `~/.ssh`. No error
text holds one.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from rpki_supervisor.config.schema.client import Ssh, SshCredentials
from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.failures import BadSetting, bad_file, call_user, read_setting

_KEY_FILE = ("ssh", "key_file")
_PROVIDER = ("ssh", "credential_provider")


@dataclass(frozen=True, repr=False)
class Login:
    """The credentials for one connection."""

    username: str
    key: paramiko.PKey | None
    password: Secret | None


class NoSecondTry(TransportError):
    """The server hung up before it had judged both key and password.

    paramiko asks for the authentication service again before each method, which Go's server does not allow.
    """


def gather_login(ssh: Ssh) -> Login:
    """Ask the provider, and take what it leaves out from the settings. Raises `TransportError`."""
    given: object = SshCredentials()
    if ssh.credential_provider is not None:
        given = call_user("ssh.credential_provider", ssh.credential_provider)
    if not isinstance(given, SshCredentials):
        raise BadSetting(_PROVIDER, f"must return SshCredentials, not {type(given).__name__}")
    key_password = _secret(given.key_password) or ssh.key_password
    text = _secret(given.private_key)
    key = private_key(text.reveal(), key_password) if text else _key_from_file(ssh, key_password)
    if isinstance(key, str):
        raise BadSetting(_PROVIDER, f"its private_key {key}")
    login = Login(given.username or ssh.username, key, _secret(given.password) or ssh.password)
    if login.key is None and login.password is None:
        raise BadSetting(("ssh",), "there is neither a key nor a password to log in with")
    return login


def _secret(value: object) -> Secret | None:
    if value is None or isinstance(value, Secret):
        return value
    raise BadSetting(_PROVIDER, f"passwords and keys must be text, not {type(value).__name__}")


def check_key_file(ssh: Ssh) -> None:
    """Raise `BadSetting` unless `key_file`, if there is one, can be used."""
    if ssh.key_file is not None and ssh.credential_provider is not None:
        # The key's password may come from the provider, which cannot be asked yet.
        read_setting(_KEY_FILE, ssh.key_file)
    else:
        _key_from_file(ssh, ssh.key_password)


def _key_from_file(ssh: Ssh, password: Secret | None) -> paramiko.PKey | None:
    if ssh.key_file is None:
        return None
    key = private_key(read_setting(_KEY_FILE, ssh.key_file), password)
    if isinstance(key, str):
        raise bad_file(_KEY_FILE, ssh.key_file, key)
    return key


def private_key(
    text: str, password: Secret | None, if_encrypted: str = "is encrypted, and ssh.key_password is not set"
) -> paramiko.PKey | str:
    """The key, or what is wrong with it. paramiko's own readers refuse PKCS#8, and do not say why."""
    openssh = "BEGIN OPENSSH PRIVATE KEY" in text
    load = serialization.load_ssh_private_key if openssh else serialization.load_pem_private_key
    try:
        return _for_paramiko(load(text.encode(), None))
    except (ValueError, UnsupportedAlgorithm):
        return "is not a private key in OpenSSH or PEM format"
    except TypeError:
        if password is None:
            return if_encrypted
    try:
        return _for_paramiko(load(text.encode(), password.reveal().encode()))
    except UnsupportedAlgorithm:
        return "is encrypted with a cipher that is not supported"
    except (TypeError, ValueError):
        return "is encrypted, and ssh.key_password is wrong"


def _for_paramiko(key: object) -> paramiko.PKey | str:
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in (
        "secp256r1",
        "secp384r1",
        "secp521r1",
    ):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):
        text = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        return paramiko.Ed25519Key(file_obj=io.StringIO(text.decode()))
    return "is not an Ed25519, ECDSA or RSA key"


def log_in(transport: paramiko.Transport, login: Login) -> None:
    """Offer the key, then the password; a server may want both. Raises `TransportError` if it refuses."""
    methods: dict[str, Callable[[], object]] = {}
    if login.key is not None:
        methods["key"] = partial(transport.auth_publickey, login.username, login.key)
    if (password := login.password) is not None:
        methods["password"] = lambda: transport.auth_password(login.username, password.reveal())
    causes = []
    for what, offer in methods.items():
        try:
            offer()
            causes.append(f"the {what} alone is not enough")
        except paramiko.BadAuthenticationType as error:
            causes.append(f"the server takes no {what}, only {printable(', '.join(error.allowed_types))}")
        except paramiko.AuthenticationException:
            causes.append(f"the server {'refused' if transport.is_active() else 'hung up on'} the {what}")
        if transport.is_authenticated():
            return
        if not transport.is_active():
            break
    kind = NoSecondTry if len(methods) > 1 and not transport.is_active() else TransportError
    raise kind(f"SSH authentication failed for user {printable(login.username)}: {'; '.join(causes)}")
