"""What our SSH client and our SSH server share: the algorithms that we allow, and paramiko's log."""

import logging

import paramiko

from rpki_supervisor.model.text.printable import printable

log = logging.getLogger(__name__)

SUBSYSTEM = "rpki-rtr"
_PARAMIKO_LOG = f"{__name__}.paramiko"


def _demote(record: logging.LogRecord) -> bool:
    """paramiko logs a traceback as errors for each failure, which we report once anyway."""
    log.debug("paramiko: %s", printable(record.getMessage()))
    return False


logging.getLogger(_PARAMIKO_LOG).addFilter(_demote)


def set_up(transport: paramiko.Transport) -> None:
    """Before a connection starts, rule out CBC, MD5 and SHA-1, and send its log to ours."""
    transport.name = "rpki-ssh"
    transport.set_log_channel(_PARAMIKO_LOG)
    transport.disabled_algorithms = {"pubkeys": ["ssh-rsa"]}
    options = transport.get_security_options()
    ciphers = [name for name in options.ciphers if not name.endswith("-cbc")]
    options.ciphers = sorted(ciphers, key=lambda name: "gcm" not in name)
    options.digests = [name for name in options.digests if "sha2" in name]
    options.kex = [name for name in options.kex if not name.endswith("sha1")]
    options.key_types = [name for name in options.key_types if name not in ("ssh-rsa", "ssh-dss")]
