"""Journals made without a supervisor: from archives, or by telling the writer what was published."""

import csv

from rpki_supervisor import Dataset, Delta, JournalEntry, JournalReason, Reason, SnapshotId
from rpki_supervisor.store.journal.entries import QueuedEntry
from rpki_supervisor.store.journal.journal_writer import JournalWriter

T0 = 1_767_225_600  # 2026-01-01T00:00:00Z
HOUR, DAY = 3600, 86_400


class Recording:
    """Stands in for a supervisor's recorder. Each call is one transaction."""

    def __init__(self, path):
        self.path, self.writer, self.records, self.serial = path, JournalWriter(path), Dataset(), 0
        self.writer.open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.writer.close()

    def update(self, time, records, reason=Reason.DATA_CHANGED, sources=("a",)):
        """The update that publishes `records`; `None` is no data."""
        after = Dataset() if records is None else Dataset.of(records)
        before = Dataset() if reason is JournalReason.STARTED else self.records
        self.records, self.serial = after, self.serial + 1
        entry = JournalEntry(
            time=time,
            reason=reason,
            counts=after.counts(),
            sources=sources if isinstance(reason, Reason) else (),
            group=None if records is None else "main",
            snapshot_id=SnapshotId(f"store-epoch-1.{self.serial}"),
            serial=self.serial,
            delta=before.only(after.capabilities).diff(after) if records is not None else Delta(),
        )
        return QueuedEntry(entry, after.capabilities - before.capabilities)

    def publish(self, time, records, reason=Reason.DATA_CHANGED, **fields):
        self.writer.record([self.update(time, records, reason, **fields)], time)

    def start(self, time, records=None):
        self.publish(time, records, JournalReason.STARTED)

    def stop(self, time):
        self.publish(time, list(self.records) if self.records.capabilities else None, JournalReason.STOPPED)


def write_csv(path, vrps, not_before=None):
    """In the layout of the RIPE NCC's archive, which states no time. `not_before` is text, by VRP."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["URI", "ASN", "IP Prefix", "Max Length", "Not Before", "Not After"])
        for vrp in vrps:
            start = (not_before or {}).get(vrp, "2010-01-01 00:00:00")
            rows.writerow(
                ["rsync://x/y.roa", f"AS{vrp.asn}", vrp.prefix, vrp.max_length, start, "2099-01-01 00:00:00"]
            )
    return path


def records_at(journal, moment):
    return set(journal.snapshot(moment).view.records)


def verdicts(timeline):
    return [(period.start - T0, period.to_dict()["verdict"]) for period in timeline]
