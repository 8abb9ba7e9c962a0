"""Config, SLURM, route lists and stored snapshots past a limit are refused soon and in bounded memory."""

import bz2
import gzip
import lzma

import pytest

from rpki_supervisor import ConfigurationError, InvalidInputError, Slurm, Snapshot, load_config
from tests.limits.capped import capped
from tests.support.cli import run
from tests.support.running import A, write_export

MIB = 1 << 20


def refuse(load, path, content, cause):
    path.write_text(content)
    with pytest.raises(ConfigurationError, match=cause) as caught:
        load(path)
    assert len(str(caught.value)) < 20_000


@capped(megabytes=400, seconds=20)
def test_config_files(tmp_path):
    for content, cause in (
        ("#" * 5 * MIB, "larger than the limit"),
        ("a = " + "[" * MIB, "nested too deeply"),
        ("a = " + "{a = " * (MIB // 2), "nested too deeply"),
        ("a" + ".a" * MIB + " = 1", "nested too deeply"),
        ("[a" + ' . "a"' * (MIB // 2) + "]", "nested too deeply"),
        ("schema_version = " + "9" * MIB, "not valid TOML"),
    ):
        refuse(load_config, tmp_path / "rpki.toml", content, cause)


@capped(megabytes=500, seconds=20)
def test_slurm_files(tmp_path):
    filters = '{"slurmVersion": 1, "validationOutputFilters": {"prefixFilters": [%s0]}}'
    for content, cause in (
        (" " * 65 * MIB, "larger than the limit"),
        ("[" * 20 * MIB, "nested too deeply"),
        (filters % ("0," * 5 * MIB), "must be a JSON object"),
    ):
        refuse(Slurm.load, tmp_path / "slurm.json", content, cause)


@capped(megabytes=400, seconds=20)
def test_route_lists_that_are_compression_bombs(tmp_path):
    export = write_export(tmp_path / "vrps.json", [A])
    for compress in (gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=1)):
        for filling, cause in (b"a", "longer than the limit"), (b"\n", "without a route"):
            result = run("check", "-", "--source", export, stdin=compress(filling * 4 * MIB) * 2048)
            assert result.status == 1 and cause in result.err, result


@capped(megabytes=400, seconds=10)
def test_serialised_snapshots_that_nest_or_claim_too_much():
    claim = b"\xdd" + MIB.to_bytes(4)
    for data in (b"\x91" * MIB, b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", claim * (MIB // 4)):
        with pytest.raises(InvalidInputError):
            Snapshot.from_bytes(data)
