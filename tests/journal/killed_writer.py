"""For each line on standard input, forks a writer of a journal and kills it at a random moment.

It answers with the last step that the writer had reported as written. Forking spares each the imports.
"""

import itertools
import os
import random
import signal
import sys
import time

from rpki_supervisor.store.journal import journal_writer as writer
from tests.support.journals import DAY, T0, Recording
from tests.support.running import many

VRPS = many(600)


def records_of(step):
    """Mostly small changes, and now and then one that is large enough for a checkpoint."""
    return VRPS[step % 7 : 600 - step % 11] if step % 5 else VRPS[:100]


def write(path, first, report):
    writer.LEAST_REPLAY = 2000
    with Recording(path) as recording:
        os.write(report, b"%9d" % -1)
        for step in itertools.count(first):
            (recording.publish if step > first else recording.start)(T0 + step, records_of(step))
            os.write(report, b"%9d" % step)
            recording.writer.trim(DAY, 400_000)


if __name__ == "__main__":
    for line in sys.stdin:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                write(sys.argv[1], int(line), writing)
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading, "rb") as reports:
            first = reports.read(9)
            time.sleep(random.uniform(0, 0.08))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            print(int((first + reports.read())[-9:]), flush=True)
