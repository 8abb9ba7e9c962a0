import os
import random
import sqlite3
import sys
import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from rpki_supervisor import Persistence, PersistenceError, SharedSnapshotClient, Supervisor
from rpki_supervisor.store.head import HEAD
from rpki_supervisor.store.sqlite import SqliteBackend
from tests.support.running import A, apply, single, verdict
from tests.support.stores import child, loaded, output_of, sql, table

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, limits and users")
both_modes = pytest.mark.parametrize("mode", ["best_effort", "required"])

PRELUDE = """
import os, sys
from rpki_supervisor import *
from rpki_supervisor.testing import *
from tests.support.running import *
from tests.support.stores import *
path = sys.argv[1]
"""


def in_mode(path, mode, *sources):
    return single(*sources, persistence=Persistence(path, mode=mode), cleanup_timeout=20)


def refused(start, cfg, why):
    """The start fails, or goes on without the store, as the mode says."""
    if cfg.persistence.mode == "required":
        with pytest.raises(PersistenceError, match=why):
            start(cfg)
        return None
    sup = start(cfg)
    assert why in sup.get_status().store_error and sup.get_status().persisted_revision is None
    with pytest.raises(PersistenceError, match=why):
        sup.flush()
    return sup


def set_aside(path):
    return sorted(path.parent.glob("*.damaged-*"))


@both_modes
def test_a_second_writer_is_kept_out_until_the_first_has_closed(start, cache, path, mode, follow, tmp_path):
    first = loaded(start(in_mode(path, mode, cache([A]).source())))
    store_id = first.get_config().revision.store_id
    (tmp_path / "link.db").symlink_to(path)
    second = refused(start, in_mode(tmp_path / "link.db", mode), "another supervisor is writing")
    assert verdict(follow(), A) == "valid" and not set_aside(path)
    first.close()
    if second is not None:
        assert second.flush() == follow().get_status().config_revision
        second.close()
    assert start(in_mode(path, mode)).get_config().revision.store_id == store_id


def test_a_forked_child_does_not_keep_a_dead_writers_lock(start, path):
    code = """
sup = Supervisor.start(single(persistence=Persistence(path)))
sup.flush()
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)
"""
    with child(PRELUDE + code, path) as writer:
        assert writer.stdout.readline() == "forked\n"
        refused(start, in_mode(path, "required"), "another supervisor is writing")
        writer.kill()
        writer.wait()
        assert start(in_mode(path, "required")).flush().revision == 1


def _flip_a_bit(content):
    at = (
        content.index(table(1, first=1500).blocks[0].data) + 8
    )  # in an AS number, so the table stays well-formed
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@both_modes
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"not a database" * 100,
        lambda content: content[: len(content) // 2],
        lambda content: content[:4096] + bytes(len(content) - 4096),
        lambda content: content.replace(b"CREATE TABLE", b"CR\xffATE TABLE"),
        lambda content: content.replace(b"rtr://", b"RTR://"),
        lambda content: content.replace(b"head", b"heap"),
        _flip_a_bit,
    ],
)
def test_a_damaged_store_is_set_aside(start, cache, path, mode, damage):
    server = cache(table(3000))
    loaded(start(in_mode(path, mode, server.source()))).close()
    server.stop()
    damaged = damage(path.read_bytes())
    for count in (1, 2):
        path.write_bytes(damaged)
        with start(in_mode(path, mode, server.source())) as sup:
            status = sup.get_status()
            assert not status.ready and status.store_error is None and sup.flush()
            assert any(f"set aside as {path}.damaged-{count}" in notice.text for notice in status.notices)
    assert [file.read_bytes() for file in set_aside(path)] == [damaged, damaged]


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_bytes(b"overwritten" * 100)])
def test_a_store_that_is_lost_while_running_is_written_anew(start, cache, stored, path, follow, mishap):
    sup = loaded(start(stored(cache([A]).source())))
    mishap(path)
    sup.flush()
    assert verdict(follow(), A) == "valid"


def _newer_head(path):
    body = (3).to_bytes(4) + b"anything"
    SqliteBackend(path).write({HEAD: zlib.crc32(body).to_bytes(4) + body}, ())


@both_modes
@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 3"), "has format 3"),
        (_newer_head, "has format 3"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "another program's"),
    ],
)
def test_a_newer_or_foreign_store_is_refused_and_left_as_it_is(start, path, mode, edit, why, follow):
    start(in_mode(path, mode)).close()
    edit(path)
    content = path.read_bytes()
    if sup := refused(start, in_mode(path, mode), why):
        sup.close()
    assert why in follow().get_status().store_error
    assert path.read_bytes() == content and not set_aside(path)


@both_modes
def test_a_missing_folder_is_named(start, tmp_path, mode):
    refused(start, in_mode(tmp_path / "absent" / "state.db", mode), "its folder does not exist")


def test_a_lock_is_not_damage(start, stored, path):
    sup = start(stored())
    sup.flush()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(PersistenceError, match="locked"):
            sup.flush()
    assert apply(sup, startup_timeout=5).config_revision == sup.flush() and not set_aside(path)


def test_a_full_disk_is_not_damage(path):
    code = """
import resource
room = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
with RtrCache([A]) as cache:
    cfg = single(cache.source(), persistence=Persistence(path, mode="required"), cleanup_timeout=20)
    room(0)
    try:
        Supervisor.start(cfg)
    except PersistenceError as error:
        print("refused")
    room(100_000)
    with loaded(Supervisor.start(cfg)) as sup:
        cache.set(vrps=table(50_000))
        caught_up(sup, "cache", cache)
        try:
            sup.flush()
        except PersistenceError as error:
            print("be written" in str(error), bool(sup.get_status().store_error), len(sup.snapshot().vrps))
        with SharedSnapshotClient(path) as reader:
            print(len(reader.snapshot().vrps))
            room(resource.RLIM_INFINITY)
            sup.flush()
            reader.refresh()
            print(len(reader.snapshot().vrps), sup.get_status().store_error)
    cache.stop()
    room(0)
    with Supervisor.start(cfg) as sup:
        print(len(sup.snapshot().vrps))
"""
    assert output_of(PRELUDE + code, path) == ["refused", "True True 50000", "1", "50000 None", "50000"]
    assert not set_aside(path)


HALF_WRITTEN = """
import sqlite3
db = sqlite3.connect(path, isolation_level=None)
db.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE parts SET value = zeroblob(200000)")
os._exit(0)
"""
AS_ANOTHER_USER = """
import tempfile
with RtrCache([A]) as cache, tempfile.TemporaryDirectory() as own:  # all is imported while it can be read
    loaded(Supervisor.start(single(cache.source(), persistence=Persistence(own + "/x")))).close()
    SharedSnapshotClient(own + "/x").close()
if os.getuid() == 0:
    os.setgid(65534), os.setuid(65534)
with SharedSnapshotClient(path) as reader:
    print(reader.wait_ready(10).counts["vrps"])
with Supervisor.start(single(persistence=Persistence(path))) as sup:
    print(sup.get_status().store_error.rpartition(": ")[2])
try:
    Supervisor.start(single(persistence=Persistence(path, mode="required")))
except PersistenceError:
    print("refused")
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_read_only_folder_stops_a_writer_and_no_reader(cache, killed):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.db"
        loaded(Supervisor.start(in_mode(path, "required", cache(table(3000)).source()))).close()
        if killed:
            output_of("import os, sys; path = sys.argv[1]" + HALF_WRITTEN, path)
            assert os.path.exists(f"{path}-journal")
        files = {file: file.read_bytes() for file in Path(folder).iterdir()}
        for file in files:
            file.chmod(0o444)
        os.chmod(folder, 0o555)
        lines = output_of(PRELUDE + AS_ANOTHER_USER, path)
        assert lines == ["3000", "its folder is read-only for this user", "refused"]
        assert {file: file.read_bytes() for file in Path(folder).iterdir()} == files


# The serial says which records belong to it. Every tenth is a whole new base.
WRITER = """
import itertools
from dataclasses import replace
from rpki_supervisor.actors.outputs.store_content import Identities, content_of
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.session import Session
from rpki_supervisor.model.clock import SYSTEM_CLOCK
from rpki_supervisor.store.sqlite import SqliteBackend
from rpki_supervisor.store.moments import Moment
from rpki_supervisor.store.writer import StoreWriter

with Supervisor.start(single(RtrSource(id="cache", host="127.0.0.1", port=int(sys.argv[2])))) as sup:
    sup.wait_ready()
    published = sup.engine.publisher.last
state = published.state.sources["cache"]
for line in sys.stdin:
    if pid := os.fork():
        os.waitpid(pid, 0)
        print("dead", flush=True)
        continue
    writer = StoreWriter(SqliteBackend(path), "kills", print)
    writer.open(lambda stored: stored.sources)
    for serial in itertools.count(int(line)):
        records = Dataset(table(250_000, asn=serial // 10 + 1, first=serial % 10))
        data = replace(state.data, records=records, session=Session(0, 1, serial))
        changed = published.state.with_source("cache", replace(state, data=data))
        writer.write(content_of(replace(published, state=changed), Identities(), {}), Moment.of(SYSTEM_CLOCK))
        if serial == int(line):
            print(os.getpid(), flush=True)
"""


@pytest.mark.timeout(1200)
def test_the_store_opens_whole_after_a_kill_at_any_moment(cache, path):
    """RPKI_TEST_KILLS sets the number of kills."""
    server, chance, serial, mid_write = cache([A]), random.Random(1), 0, 0

    def whole(answerer):
        status = answerer.wait_ready(10)
        found = status.sources["cache"].serial
        assert answerer.snapshot().vrps == table(250_000, asn=found // 10 + 1, first=found % 10)
        return found

    with child(PRELUDE + WRITER, path, server.port) as forker:
        for _ in range(int(os.environ.get("RPKI_TEST_KILLS", 4))):
            print(serial := serial + chance.randrange(1, 10), file=forker.stdin, flush=True)
            pid = int(forker.stdout.readline())
            server.stop()
            time.sleep(chance.uniform(0, 0.1))  # the random moment
            if chance.random() < 0.7:  # most of the time is not spent in a transaction
                while not os.path.exists(f"{path}-journal"):
                    pass
                time.sleep(chance.uniform(0, 0.003))
            os.kill(pid, 9)
            assert forker.stdout.readline() == "dead\n"
            mid_write += os.path.exists(f"{path}-journal")
            with SharedSnapshotClient(path) as reader:
                read = whole(reader)
            with Supervisor.start(in_mode(path, "required", server.source())) as sup:
                assert whole(sup) == read >= serial
            assert sql(path, "PRAGMA integrity_check") == [("ok",)] and not set_aside(path)
    print(f"{mid_write} of the kills left a journal")
