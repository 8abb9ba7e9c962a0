"""A file for the parsers that read only files."""

import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def file_of(data, name):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        yield path
