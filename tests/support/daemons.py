"""Config files for a cache, and the daemon as a real process."""

import os
import socket
import subprocess
import time

from rpki_supervisor import AdminClient
from tests.support.cli import COMMAND

ADMIN = '[service.admin]\nlisten = ["ipc://admin.sock"]\n'
PORT = "groups.main.sources.a.port"
SOURCE = ("groups", "main", "sources", "a")


def config_text(cache, *tables, top=""):
    source = f'[groups.main.sources.a]\nkind = "rtr"\nhost = "127.0.0.1"\nport = {cache.port}\n'
    return "\n".join([f"startup_timeout = 30\n{top}", "[groups.main]\npriority = 1\n", source, *tables])


def edit(file, old, new):
    text = file.read_text()
    assert str(old) in text
    file.write_text(text.replace(str(old), str(new)))


def free_port():
    """A port that is left in TIME_WAIT. The daemon can bind it, but the system gives it to nobody else."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def records(status):
    """The ledger as (state, reason) by dotted path."""
    return {".".join(record.path): (record.state, record.reason) for record in status.ledger.records}


def status_when(admin, predicate):
    """Another process's status can only be polled."""
    deadline = time.monotonic() + 30
    while not predicate(status := admin.get_status()):
        assert time.monotonic() < deadline, status
        time.sleep(0.01)
    return status


class Served:
    """`serve` in `folder`, started once it has told the service manager that it is ready."""

    def __init__(self, folder, *words, command=COMMAND, stderr=None):
        self._log = folder / "daemon.log"
        self.manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        (folder / "notify").unlink(missing_ok=True)
        self.manager.bind(str(folder / "notify"))
        self.manager.settimeout(60)
        self.admin = AdminClient(f"ipc://{folder}/admin.sock")
        with open(self._log, "wb") as log:
            env = os.environ | {"NOTIFY_SOCKET": str(folder / "notify")}
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, words)], cwd=folder, env=env, stderr=stderr or log
            )

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            assert self.manager.recv(100) == b"READY=1"
        except BaseException as error:
            error.add_note(self.log)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.process.kill()
        self.process.wait()
        self.manager.close()
