"""RTR over SSH to a cache that can only be reached through a jump host.

python examples/ssh_jump_host.py JUMP_HOST JUMP_PORT CACHE_HOST CACHE_PORT USER KEY_FILE KNOWN_HOSTS
"""

import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import paramiko

from rpki_supervisor import ClientConfig, Group, RtrSource, Supervisor


@dataclass
class ThroughJumpHost:
    jump_host: tuple[str, int]
    user: str
    key_file: str
    known_hosts: str

    def connect(self, source: RtrSource, timeout: float) -> paramiko.Channel:
        cache = (source.host, source.effective_port)
        with ExitStack() as on_failure:
            jump = self.log_in(self.jump_host, None, timeout, on_failure)
            # Some of paramiko's calls take no timeout. Closing the first hop ends them all.
            watchdog = threading.Timer(timeout, jump.close)
            watchdog.start()
            try:
                tunnel = jump.open_channel("direct-tcpip", cache, ("127.0.0.1", 0))
                channel = self.log_in(cache, tunnel, timeout, on_failure).open_session()
                channel.invoke_subsystem("rpki-rtr")
            finally:
                watchdog.cancel()
            on_failure.pop_all()
        return channel  # The supervisor closes it, and both SSH connections with it.

    def log_in(
        self, address: tuple[str, int], via: paramiko.Channel | None, timeout: float, on_failure: ExitStack
    ) -> paramiko.Transport:
        client = on_failure.enter_context(paramiko.SSHClient())
        client.load_system_host_keys(self.known_hosts)
        client.connect(
            *address,
            username=self.user,
            key_filename=self.key_file,
            sock=via,
            timeout=timeout,
            auth_timeout=timeout,
            allow_agent=False,
            look_for_keys=False,
        )
        transport = client.get_transport()
        assert transport is not None
        return transport


def main(jump: str, jump_port: str, host: str, port: str, user: str, key_file: str, known_hosts: str) -> None:
    factory = ThroughJumpHost((jump, int(jump_port)), user, key_file, known_hosts)
    source = RtrSource(id="cache", host=host, port=int(port))
    config = ClientConfig(groups=(Group(id="main", priority=1, sources=(source,)),))
    with Supervisor.start(config, transports={"cache": factory}) as supervisor:
        supervisor.wait_ready(timeout=30)
        print(len(supervisor.snapshot().vrps), "VRPs")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 8 else sys.exit(__doc__)
