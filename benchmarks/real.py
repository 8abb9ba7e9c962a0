"""A folder of public data: `global/*.json.bz2` from rpki-client, and `routes/prefix_origin.txt.gz`."""

import bz2
import gzip
import json
import re
import time
from datetime import datetime
from pathlib import Path

from benchmarks.table import Table


def exports(folder: Path) -> list[Path]:
    """The archived exports, oldest first."""
    return sorted(folder.glob("global/*.json.bz2"))


def as_if_fresh(archive: Path, copy: Path) -> Path:
    """Unpack an export with its times moved: generated now, and no record expires within a day."""
    text = bz2.decompress(archive.read_bytes()).decode()
    built = re.search(r'"buildtime": "(.+?)"', text)
    if built is None:
        raise ValueError(f"{archive} states no buildtime")
    shift = int(time.time() - datetime.fromisoformat(built[1]).timestamp()) + 86_400
    text = text.replace(built[1], time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), 1)
    copy.write_text(re.sub(r'"expires": (\d+)', lambda found: f'"expires": {int(found[1]) + shift}', text))
    return copy


def vrps(export: Path) -> Table:
    return Table.of(
        (roa["prefix"], roa["maxLength"], roa["asn"]) for roa in json.loads(export.read_text())["roas"]
    )


def routes(folder: Path) -> Table:
    """Shuffled, and without those that end in an AS_SET, which RTRlib cannot be asked about."""
    with gzip.open(folder / "routes/prefix_origin.txt.gz", "rt") as lines:
        rows = (line.split() for line in lines if "{" not in line)
        return Table.of((prefix, 0, int(origin)) for prefix, origin in rows).shuffled()
