"""Running the command line, in this process or as a real one."""

import io
import json
import logging
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from rpki_supervisor.service.cli import main

COMMAND = [sys.executable, "-m", "rpki_supervisor"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def run(*words, stdin=""):
    given = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    logger = logging.getLogger("rpki_supervisor")
    level = logger.level
    with (
        patch("sys.stdin", given),
        patch.object(logger, "handlers", []),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            status = main([str(word) for word in words])
        finally:
            logger.setLevel(level)
    out.flush()
    return Result(status, out.buffer.getvalue().decode(), err.getvalue())


def write_export(path, *vrps, age=0, generated=None):
    """An export in rpki-client's shape, made `age` seconds ago or at the time `generated`."""
    made = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(generated or time.time() - age))
    roas = [
        {"prefix": v.prefix, "maxLength": v.max_length, "asn": v.asn, "ta": v.ta or "test"}
        | ({"expires": v.expires} if v.expires else {})
        for v in vrps
    ]
    path.write_text(json.dumps({"metadata": {"buildtime": made}, "roas": roas}))
    return path
