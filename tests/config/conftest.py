import os

import pytest

TEXT = """\
# The config of the lab.
schema_version = 1

# Our own validators.
[groups.main]
priority = 1  # first choice

# Rack 1.
[groups.main.sources.a]
kind = "rtr"
host = "127.0.0.1"
# Not the usual port.
port = 3323  # since the move

# Rack 2.
[groups.main.sources.b]
kind = "rtr"
host = "127.0.0.2"
# max_version = 1

# The last resort.
[groups.spare]
priority = 2

# Copied every hour.
[groups.spare.sources.c]
kind = "json"
location = "vrps.json"
"""


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith("RPKI_SUPERVISOR_"):
            monkeypatch.delenv(name)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "lab.toml"
    path.write_text(TEXT)
    return path


@pytest.fixture
def all_text():
    """All that an error and those chained to it could ever show."""

    def gather(error):
        return (
            "" if error is None else f"{error!r}{vars(error)}" + gather(error.__cause__ or error.__context__)
        )

    return gather
