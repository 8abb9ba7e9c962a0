"""A malformed prefix or AS number is an error on every way in, and never read as something near it."""

import http.client
import io
import json
from contextlib import closing
from itertools import chain
from urllib.parse import quote, urlencode

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from rpki_supervisor import (
    Aspa,
    ConfigurationError,
    InvalidInputError,
    RemoteClient,
    RouterKey,
    Routes,
    Slurm,
    Supervisor,
    Vrp,
    load_snapshot,
)
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.readers.routes.route_file import read_routes
from rpki_supervisor.service.http.server import HttpServer
from tests.support.cli import run
from tests.support.running import all_healthy, json_source, single

KINDS = ("prefix", "bgpsec", "aspa")
PREFIX, ASN = "10.0.0.0/8", 1
BAD_PREFIXES = ["1.2.3/24", "010.0.0.0/8", "10.0.0.256/8", "10.0.0.0/33", "10.0.0.0/-8", "2001:db8:::/32"]
BAD_ASNS = [2**32, 2**32 + 1, 2**64 + 1, -1, -2, 1.05, "4294967297", "AS4294967297", "-1", "1.0"]

COLUMNS = {
    "list": list,
    "numpy": np.array,
    "numpy objects": lambda values: np.array(values, object),
    "numpy bytes": lambda values: np.array([str(value).encode() for value in values]),
    "pandas": pd.Series,
    "pandas nullable": lambda values: pd.Series(values).convert_dtypes(),
    "pandas categories": lambda values: pd.Series(values, dtype="category"),
    "Polars": pl.Series,
    "Arrow": pa.array,
    "Arrow dictionary": lambda values: pa.chunked_array([pa.array(values).dictionary_encode()]),
}


class Ways:
    """Each method yields calls that take in a route, an AS number or a prefix."""

    def __init__(self, folder, export, server, remote):
        self.folder, self.export, self.server, self.remote = folder, export, server, remote
        self.snapshot = load_snapshot(export)

    def of_route(self, prefix, asn):
        for answerer in self.snapshot, self.remote:
            yield answerer.validate, prefix, asn
            yield answerer.explain, prefix, asn
            yield answerer.validate_many, [prefix], [asn]
        for rows in 3, 300:
            for make in COLUMNS.values():
                if (origins := column(make, ASN, asn, rows)) is not None:
                    yield Routes.parse, column(make, PREFIX, prefix, rows), origins
                    yield self.snapshot.validate_many, column(make, PREFIX, prefix, rows), origins
        yield Vrp, prefix, 32, asn
        yield from self._in_files(prefix, asn)
        yield self.cli, "validate", "--", prefix, asn
        yield self.cli, "check", self.file(f"{prefix} {asn}\n")
        yield self.cli, "check", self.file(f"{PREFIX} {ASN}\n"), f"--add-roa={prefix} {asn}"
        yield from self._over_http(prefix, asn)

    def _in_files(self, prefix, asn):
        roas = [{"prefix": prefix, "maxLength": 32, "asn": asn}]
        yield load_snapshot, self.file(json.dumps({"roas": roas}))
        yield load_snapshot, self.file(json.dumps({"roas": roas * 300}))
        for rows in 1, 300:
            yield load_snapshot, self.file("ASN,IP Prefix,Max Length\n" + f"{asn},{prefix},32\n" * rows)
        yield self.slurm, {"prefixFilters": [{"prefix": prefix, "asn": asn}]}, {}
        yield self.slurm, {}, {"prefixAssertions": [{"prefix": prefix, "asn": asn}]}
        for form in "{} {}", "{},{}", "{}|7|7 {}", "{}|7|8 {}", "BGP4MP|1|A|192.0.2.1|7|{}|7 {}|IGP|":
            good, bad = (form.format(*route) + "\n" for route in ((PREFIX, ASN), (prefix, asn)))
            for text in bad, bad + good, good * 300 + bad:
                yield route_list, text

    def _over_http(self, prefix, asn):
        routes = {"prefixes": [prefix], "origins": [asn]}
        yield self.http, "/api/v1/validate?" + urlencode({"prefix": prefix, "origin": asn})
        yield self.http, "/api/v1/vrps?" + urlencode({"prefix": prefix, "asn": asn})
        yield self.http, f"/api/v1/validity/{asn}/{quote(prefix)}"
        yield self.http, "/api/v1/validate", routes
        yield self.http, "/api/v1/what-if", routes
        yield self.http, "/validity", {"routes": [{"prefix": prefix, "asn": asn}]}
        added = [{"prefix": prefix, "asn": asn}]
        yield self.http, "/api/v1/what-if", {"prefixes": [], "origins": [], "add": added}

    def of_asn(self, asn):
        for answerer in self.snapshot, self.remote:
            for path in [7, asn], [asn, 7], [7, {asn}], f"7 {asn}", f"7 {{{asn}}}":
                yield answerer.verify_path, path, "customer"
                yield answerer.verify_paths, ["7 8"] * 300 + [path], "customer"
            yield answerer.verify_path, "7 8", "customer", asn
        for make in COLUMNS.values():
            if (asns := column(make, ASN, asn, 300)) is not None:
                yield self.snapshot.verify_paths, ["7 8"] * 300, "customer", asns
                yield self.snapshot.verify_path, asns, "customer"
                yield Routes.from_arrays, [0] * 300, [8] * 300, asns
        yield self.snapshot.vrps.for_asn, asn
        yield Aspa, asn, [7]
        yield Aspa, 7, [asn]
        yield RouterKey, bytes(20), asn, b"key"
        yield load_snapshot, self.file(json.dumps({"aspas": [{"customer": 7, "providers": [asn]}]}))
        yield self.slurm, {}, {"aspaAssertions": [{"customerAsn": 7, "providerAsns": [asn]}]}
        yield self.cli, "verify-path", f"7 {asn}", "--role=customer"
        yield self.cli, "check", self.file(f"{PREFIX}|7|7 8\n{PREFIX}|7|7 {asn} 8\n"), "--role=customer"
        yield self.cli, "check", self.file(f"{PREFIX}|7|7 8\n{PREFIX}|{asn}|7 8\n"), "--role=customer"
        yield self.http, "/api/v1/verify-path?" + urlencode({"path": f"7 {asn}", "role": "customer"})
        yield self.http, "/api/v1/verify-paths", {"paths": [[7, asn]], "role": "customer"}

    def file(self, text):
        (path := self.folder / "input").write_text(text)
        return path

    def slurm(self, filters, assertions):
        sections = {
            "validationOutputFilters": {f"{kind}Filters": [] for kind in KINDS} | filters,
            "locallyAddedAssertions": {f"{kind}Assertions": [] for kind in KINDS} | assertions,
        }
        Slurm.load(self.file(json.dumps({"slurmVersion": 2, **sections})))

    def cli(self, command, *words):
        result = run(command, "--source", self.export, *words)
        if result.status:
            assert "Traceback" not in result.err
            raise InvalidInputError(result.err)

    def http(self, target, body=None):
        with closing(http.client.HTTPConnection(*self.server.addresses[0], timeout=20)) as connection:
            connection.request("POST" if body else "GET", target, body and json.dumps(body))
            with connection.getresponse() as response:
                answer = json.load(response)
        if response.status != 200:
            assert answer["error"] == "invalid_input"
            raise InvalidInputError(answer["message"])


def route_list(text):
    return read_routes(io.BytesIO(text.encode()))


def column(make, good, last, rows):
    """None if that kind of column cannot hold the value."""
    try:
        return make([type(last)(good)] * (rows - 1) + [last])
    except (OverflowError, TypeError):
        return None


def sorted_out(*ways):
    """The calls that took their input, and those that refused it."""
    taken, refused = [], []
    for call, *arguments in chain(*ways):
        try:
            call(*arguments)
            taken.append((call, arguments))
        except (InvalidInputError, ConfigurationError) as error:
            refused.append((call, error))
    return taken, refused


@pytest.fixture
def ways(tmp_path):
    export = tmp_path / "export.json"
    aspas = [{"customer": 7, "providers": [8]}]
    export.write_text(json.dumps({"roas": [{"prefix": PREFIX, "maxLength": 8, "asn": ASN}], "aspas": aspas}))
    with (
        Supervisor.start(single(json_source("a", export))) as sup,
        HttpServer(sup, HttpService(listen=("127.0.0.1:0",))) as server,
        RemoteClient(server.url) as remote,
    ):
        all_healthy(sup)
        yield Ways(tmp_path, export, server, remote)


def test_every_way_takes_a_good_route(ways):
    _, refused = sorted_out(ways.of_route(PREFIX, ASN), ways.of_asn(ASN))
    assert refused == []


def test_no_way_takes_a_malformed_prefix(ways):
    taken, _ = sorted_out(*(ways.of_route(prefix, ASN) for prefix in BAD_PREFIXES))
    assert taken == []


def test_no_way_takes_a_malformed_as_number(ways):
    taken, _ = sorted_out(*(ways.of_route(PREFIX, asn) for asn in BAD_ASNS), *map(ways.of_asn, BAD_ASNS))
    assert taken == []
