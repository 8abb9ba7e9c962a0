import gzip
import json
import random
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, Vrp
from rpki_supervisor.model.validate.aspa import Hop, PathExplanation, Role
from rpki_supervisor.model.validate.paths import Paths, parse_path
from tests.support.pieces import cut_into_pieces
from tests.support.snapshots import snapshot_of

# From "ASPA-based AS path verification examples" by Kotikalapudi Sriram, Oliver Borchert and Maria Matejka
# (August 2025). Each letter is an AS.
PROVIDERS = {"A": "CD", "B": "E", "C": "F", "D": "FG", "L": "K", "R": "Q", "S": "R"} | dict.fromkeys(
    "GHKPQ", ""
)
EXAMPLES = {
    ("customer", "valid"): "FCA EB",
    ("customer", "unknown"): "DFCA DEB",
    ("customer", "invalid"): "DCA ADEB ADGEB ACF ACFG JH QP",
    ("provider", "valid"): "EGDA DGEB FCA EA ECA QP RQP",
    ("provider", "unknown"): "EGFCA EDCA CFDG",
    ("provider", "invalid"): "EGDCA CDGEB KJH",
}


def asns(letters):
    return list(map(ord, letters))


@pytest.fixture(scope="module")
def snapshot():
    aspas = [Aspa(ord(customer), asns(providers)) for customer, providers in PROVIDERS.items()]
    return snapshot_of([*aspas, Vrp("192.0.2.0/24", 24, 65)])


@pytest.mark.parametrize(("role", "verdict"), EXAMPLES)
def test_the_published_examples(snapshot, role, verdict):
    paths = [asns(letters) for letters in EXAMPLES[role, verdict].split()]
    assert {snapshot.verify_path(path, role=role, neighbor=path[0]).value for path in paths} == {verdict}
    assert set(snapshot.verify_paths(paths, role=role).labels()) == {verdict}


def naive(providers, path, role, neighbor):
    """Valid if some way to draw the ramps has every hop attested; unknown if some way has none denied."""
    if not path or 0 in path or (role != "route-server" and neighbor not in (None, path[0])):
        return "invalid"
    path = [asn for asn, _ in groupby(path)]
    ups = [(path[k + 1], path[k]) for k in range(len(path) - 1)]
    downs = [hop[::-1] for hop in ups]
    ways = [ups, *(downs[:k] + ups[k + 1 :] for k in range(len(ups)) if role == "provider")]
    if any(all(provider in providers.get(customer, ()) for customer, provider in way) for way in ways):
        return "valid"
    if any(
        all(provider in providers.get(customer, [provider]) for customer, provider in way) for way in ways
    ):
        return "unknown"
    return "invalid"


@pytest.mark.parametrize("seed", range(12))
def test_batch_and_scalar_agree_with_a_naive_version(seed, monkeypatch):
    cut_into_pieces(monkeypatch, 33, contended=False)
    rng = random.Random(seed)
    pool = [rng.randrange(1, 2**32) for _ in range(5 + 8 * (seed % 4))] + [2**32 - 1]
    providers = {asn: rng.sample(pool, rng.randrange(len(pool))) for asn in pool if rng.random() < seed / 12}
    snapshot = snapshot_of([Aspa(customer, listed) for customer, listed in providers.items()])
    paths = [rng.choices([*pool * 9, 0], k=rng.randrange(8)) for _ in range(400)]
    roles = rng.choices([*Role, *["provider"] * (seed % 3 * 3)], k=len(paths))
    neighbors = [rng.choice([None, pool[0], *path[:1] * 5]) for path in paths]
    rows = list(zip(paths, roles, neighbors, strict=True))
    expected = [naive(providers, *row) for row in rows]
    assert snapshot.verify_paths(paths, roles, neighbors).labels() == expected
    assert [snapshot.verify_path(*row).value for row in rows] == expected
    assert snapshot.verify_paths(paths, "peer").labels() == [naive(providers, p, "peer", None) for p in paths]


def test_an_explanation_names_the_offending_hops(snapshot):
    a, c, d, e, g = asns("ACDEG")
    leak = snapshot.explain_path([e, g, d, c, c, a], role="provider")
    assert leak.hops == (Hop(c, d, "up", (70,)), Hop(g, d, "down", (0,)))
    assert "AS67 does not list AS68 as a provider" in leak.reason
    unsure = snapshot.explain_path(asns("DEB"), role="peer", neighbor=d)
    assert (unsure.hops, unsure.reason) == ((Hop(e, d, "up", None),), "AS69 has no ASPA")
    for why in leak, unsure:
        assert PathExplanation.from_dict(json.loads(json.dumps(why.to_dict()))) == why


@pytest.mark.parametrize(
    ("path", "role", "reason"),
    [
        ("9", "customer", "the path has only one AS, so no ASPA is needed"),
        ("8 9", "provider", "a provider may pass on a route from any of its neighbors, so no ASPA is needed"),
        ("3 2 1", "peer", "AS1 lists AS2 as a provider; AS2 lists AS3 as a provider"),
        (
            "4 5 2 1",
            "provider",
            "AS1 lists AS2 as a provider; AS4 lists AS5 as a provider;"
            " the hop from AS2 to AS5 is the top of the path, and needs no ASPA",
        ),
    ],
)
def test_a_valid_path_names_the_aspas_that_it_rests_on(path, role, reason):
    found = snapshot_of([Aspa(1, [2]), Aspa(2, [3]), Aspa(4, [5])]).explain_path(path, role)
    assert (found.verdict, found.reason) == ("valid", reason)


def test_no_as_is_blamed_when_the_data_has_no_aspas_at_all():
    found = snapshot_of([Vrp("192.0.2.0/24", 24, 1)]).explain_path("2 1", "customer")
    assert (found.verdict, found.reason) == (
        "unknown",
        "the data has no ASPAs at all, so no hop can be checked",
    )


@pytest.mark.parametrize(
    ("path", "origin", "verdict"),
    [
        ("AS 70 as 67 AS 65", 65, "valid"),
        ("AS70  as67\t67, 65\r\n", 65, "valid"),
        ("(65001 65002) [65003,65004] 67 65", 65, "valid"),
        (np.array([67, 65]), 65, "valid"),
        ("67 {65}", None, "invalid"),
        ("67 { 1 2 } 65", 65, "invalid"),
        ([67, {1, 2}], None, "invalid"),
        (["67", "{1,2}"], None, "invalid"),
        ("67 (65001) 65", 65, "invalid"),
        ("(65001)", 9, "invalid"),
        ("", 9, "invalid"),
        ("0 71", 71, "invalid"),
    ],
)
def test_segments_decide_origin_and_verdict(snapshot, path, origin, verdict):
    paths = Paths.parse([path], local_asn=9)
    assert parse_path(path, 9).origin == origin
    np.testing.assert_equal(paths.origins, [np.nan if origin is None else origin])
    assert (
        [snapshot.verify_path(path, "peer").value]
        == snapshot.verify_paths(paths, "peer").labels()
        == [verdict]
    )


@pytest.mark.parametrize(
    "bad",
    [
        "1 4294967296",
        "1 -2",
        "1.65536",
        "1 {2",
        "1 2}",
        "{}",
        "{1 {2}}",
        "(1]",
        "1 x",
        "٣",
        None,
        5,
        {1},
        [True],
        b"1",
    ],
)
def test_a_malformed_path_is_an_error_or_a_marked_row(snapshot, bad):
    with pytest.raises(InvalidInputError, match="is not an AS path"):
        snapshot.verify_path(bad, "peer")
    with pytest.raises(InvalidInputError, match="row 1") as caught:
        snapshot.verify_paths(["65", bad], "peer")
    assert caught.value.row == 1
    paths = Paths.parse(["65", bad], errors="mark")
    assert snapshot.verify_paths(paths, "peer", errors="mark").labels() == ["valid", "error"]
    assert snapshot.validate_many(["192.0.2.0/24"] * 2, paths.origins, errors="mark").labels() == [
        "valid",
        "error",
    ]


def test_bad_roles_and_neighbors_are_named(snapshot):
    result = snapshot.verify_paths(
        ["65"] * 4, ["Route_Server", "boss", "peer", "peer"], [1, 65, "{1}", None], errors="mark"
    )
    assert result.labels() == ["valid", "error", "error", "valid"]
    assert "'boss' is not a role" in result.errors[1]
    assert "neighbor" in result.errors[2]
    with pytest.raises(InvalidInputError, match="not a role"):
        snapshot.verify_paths(["65"], "boss", errors="mark")
    with pytest.raises(InvalidInputError, match="2 paths but 1 values of neighbor"):
        snapshot.verify_paths(["65", "65"], "peer", [65])


@pytest.mark.parametrize(
    ("library", "column"), [("pandas", "Series"), ("polars", "Series"), ("pyarrow", "array")]
)
def test_columns_of_data_frames(snapshot, library, column):
    make = getattr(pytest.importorskip(library), column)
    for paths in ["67 65"] * 3, [[67, 65]] * 3:
        result = snapshot.verify_paths(make(paths), make(["peer"] * 3), make([67, None, 1]))
        assert result.labels() == ["valid", "valid", "invalid"]


def assert_parsers_agree(texts):
    paths = Paths.parse(texts, errors="mark")
    assert len(paths) == len(texts)
    for row, text in enumerate(texts):
        try:
            path = parse_path(text)
        except InvalidInputError as error:
            assert paths.errors[row] == str(error)
        else:
            assert row not in paths.errors
            held = tuple(paths.asns[paths.offsets[row] : paths.offsets[row + 1]].tolist())
            assert held == ((0,) if path.flaw else path.asns)
            assert paths.origin_codes[row] == (-1 if path.origin is None else path.origin)


tokens = st.sampled_from(
    ["1", "1", "2", "0", "01", "4289999999", "4294967295", "4294967296", "{1,2}", "(3)", "", "\n"]
)


@given(st.lists(st.lists(tokens, max_size=4).map(" ".join) | st.text("019 {},-", max_size=6), max_size=8))
def test_the_batch_parser_agrees_with_the_scalar_one(texts):
    assert_parsers_agree(texts)


def test_the_parsers_agree_on_real_paths(real_data):
    with gzip.open(real_data / "routes/announcements_20260222.txt.gz", "rt") as lines:
        texts = sorted({line.rstrip().split("|")[2] for line in lines})
    assert not Paths.parse(texts).errors
    assert_parsers_agree(texts)


def test_paths_as_lists_are_read_as_their_text_is():
    rng = random.Random(4)
    members = [2, 3, 3, np.int64(4), 2**32 - 1] * 4 + [0, 1, True, -1, 2**32, 2.05, None, "AS5", {6, 7}]
    lists = [rng.choices(members, k=rng.randrange(5)) for _ in range(1000)]
    rows = [*(rng.choice([list, tuple])(path) for path in lists), np.array([3, 3, 2]), "2 3"]
    texts = [*(" ".join(map(str, path)) for path in lists), "3 3 2", "2 3"]
    ours, theirs = (Paths.parse(column, errors="mark", local_asn=9) for column in (rows, texts))
    for name in "asns", "offsets", "origin_codes":
        assert getattr(ours, name).tolist() == getattr(theirs, name).tolist()
    assert ours.errors.keys() == theirs.errors.keys()
