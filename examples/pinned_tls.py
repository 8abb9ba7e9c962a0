"""RTR over TLS to a cache that is trusted by its certificate's fingerprint, with no CA.

openssl x509 -in cache.pem -noout -fingerprint -sha256
python examples/pinned_tls.py HOST PORT FINGERPRINT
"""

import hashlib
import socket
import ssl
import sys
from dataclasses import dataclass

from rpki_supervisor import ClientConfig, Group, RtrSource, Supervisor, TransportError


@dataclass
class PinnedTls:
    fingerprint: bytes

    def connect(self, source: RtrSource, timeout: float) -> ssl.SSLSocket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The pin takes their place.
        with socket.create_connection((source.host, source.effective_port), timeout) as plain:
            stream = context.wrap_socket(plain, server_hostname=source.host)
        shown = hashlib.sha256(stream.getpeercert(binary_form=True) or b"").digest()
        if shown != self.fingerprint:
            stream.close()
            raise TransportError(f"the certificate is not the pinned one: it is {shown.hex(':')}")
        return stream


def main(host: str, port: str, fingerprint: str) -> None:
    pin = bytes.fromhex(fingerprint.rpartition("=")[2].replace(":", ""))
    source = RtrSource(id="cache", host=host, port=int(port), trust_profile_id=pin.hex())
    config = ClientConfig(groups=(Group(id="main", priority=1, sources=(source,)),))
    with Supervisor.start(config, transports={"cache": PinnedTls(pin)}) as supervisor:
        supervisor.wait_ready(timeout=30)
        print(len(supervisor.snapshot().vrps), "VRPs")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
