import base64
import json
import os
import pickle

import pytest

from rpki_supervisor.model.errors import ConfigurationError
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.slurm import slurm_rules as slurm_module
from rpki_supervisor.model.slurm.slurm_rules import PrefixRule, Slurm
from rpki_supervisor.model.validate.explain import Explanation
from tests.support.snapshots import snapshot_of

SKI = b"\xfb\xff" * 10
SKI_TEXT = base64.urlsafe_b64encode(SKI).decode().rstrip("=")


def document(version=2, **arrays):
    kinds = ("prefix", "bgpsec", "aspa")[: version + 1]
    arrays = {kind + end: [] for kind in kinds for end in ("Filters", "Assertions")} | arrays
    return {
        "slurmVersion": version,
        "validationOutputFilters": {name: v for name, v in arrays.items() if name.endswith("Filters")},
        "locallyAddedAssertions": {name: v for name, v in arrays.items() if not name.endswith("Filters")},
    }


EVERY_RULE = document(
    prefixFilters=[
        {"prefix": "10.0.0.0/8", "comment": "café"},
        {"asn": 0},
        {"prefix": "2001:DB8::/32", "asn": 7},
    ],
    bgpsecFilters=[{"asn": 1}, {"SKI": SKI_TEXT, "asn": 2}],
    aspaFilters=[{"customerAsn": 1}, {"customerAsn": 2}],
    prefixAssertions=[
        {"prefix": "10.1.0.0/16", "asn": 1},
        {"prefix": "10.2.0.0/16", "asn": 0, "maxPrefixLength": 24},
    ],
    bgpsecAssertions=[{"asn": 1, "SKI": base64.b64encode(SKI).decode(), "routerPublicKey": "MAA"}],
    aspaAssertions=[{"customerAsn": 2, "providerAsns": [9]}, {"customerAsn": 3, "providerAsns": [8, 9]}],
)


@pytest.fixture
def load(tmp_path):
    def load(*contents):
        paths = [tmp_path / f"{name}.json" for name in "abc"[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return Slurm.load(*paths)

    return load


def test_every_form_of_filter_applies_and_then_the_assertions(load):
    gone = [
        Vrp("10.0.0.0/8", 8, 5),
        Vrp("10.9.0.0/16", 32, 5),
        Vrp("192.0.2.0/24", 24, 0),
        Vrp("2001:db8::/48", 48, 7),
    ]
    gone += [RouterKey(bytes(20), 1, b"k"), RouterKey(SKI, 2, b"k"), Aspa(1, [5]), Aspa(2, [5]), Aspa(3, [0])]
    kept = [
        Vrp("10.0.0.0/7", 32, 5),
        Vrp("2001:db8::/48", 48, 8),
        RouterKey(SKI, 3, b"k"),
        RouterKey(bytes(20), 2, b"k"),
    ]
    local = [
        Vrp("10.1.0.0/16", 16, 1),
        Vrp("10.2.0.0/16", 24, 0),
        RouterKey(SKI, 1, b"0\0"),
        Aspa(2, [9]),
        Aspa(3, [8, 9]),
    ]
    assert set(snapshot_of(gone + kept, slurm=load(EVERY_RULE)).view.records) == {*kept, *local}


def test_an_assertion_does_not_expire_with_an_equal_record():
    snapshot = snapshot_of([Vrp("10.0.0.0/8", 8, 1, "arin", 100)], slurm=Slurm([Vrp("10.0.0.0/8", 8, 1)]))
    [item] = snapshot.explain("10.0.0.0/8", 1).covering
    assert (item.local, item.sources, item.vrp.expires) == (True, ("a",), None)


def test_rules_are_a_value(load, tmp_path):
    slurm = load(EVERY_RULE)
    assert slurm.paths == pickle.loads(pickle.dumps(slurm)).paths == (tmp_path / "a.json",)
    assert {slurm, Slurm.from_document(slurm.to_document()), Slurm.load(*slurm.paths * 2)} == {slurm}
    one, two = {"asn": 1}, {"asn": 2}
    assert load(document(prefixFilters=[one, two])) == load(document(1, prefixFilters=[two, one, one]))
    assert load(document(prefixFilters=[one])) != load(document(bgpsecFilters=[one]))
    assert (
        len(
            load(document(prefixFilters=[one], bgpsecFilters=[one])).to_document()["validationOutputFilters"][
                "bgpsecFilters"
            ]
        )
        == 1
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(load, encoding):
    text = json.dumps(EVERY_RULE, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert load(text.encode(encoding)) == load(EVERY_RULE)


@pytest.mark.parametrize(
    ("array", "entry", "said"),
    [
        (
            "prefixAssertions",
            {"prefix": "10.0.0.1/8", "asn": 1},
            "[0].prefix: '10.0.0.1/8' has bits set past",
        ),
        (
            "prefixAssertions",
            {"prefix": "10.0.0.0/8", "asn": 1, "maxPrefixLength": 7},
            "[0].maxPrefixLength: the max",
        ),
        (
            "prefixAssertions",
            {"prefix": "10.0.0.0/8", "asn": 1, "maxLength": 9},
            "did you mean maxPrefixLength?",
        ),
        ("prefixAssertions", {"prefix": "10.0.0.0/8"}, "[0].asn: is missing"),
        ("prefixFilters", {"prefix": None, "asn": 1}, "[0].prefix: must be a string, not null"),
        ("prefixFilters", {"prefix": "10.0.0.0"}, "it has no length"),
        ("prefixFilters", {"asn": "AS1"}, '[0].asn: must be a whole JSON number, not "AS1"'),
        ("prefixFilters", {"asn": True}, "not true"),
        ("prefixFilters", {"asn": 2**32}, "is not an AS number"),
        ("prefixFilters", {"ASN": 1}, "[0].ASN: unknown member"),
        ("prefixFilters", {"comment": "all"}, "[0]: needs prefix or asn"),
        ("prefixFilters", [], "[0]: must be a JSON object"),
        ("bgpsecFilters", {"SKI": "Zm9v"}, "[0].SKI: must be 20 bytes"),
        ("bgpsecFilters", {"SKI": "<ski>"}, "is not base64"),
        (
            "aspaAssertions",
            {"customerAsn": 1, "providerAsns": [3, 2]},
            "[0].providerAsns: must be in ascending",
        ),
        ("aspaAssertions", {"customerAsn": 1, "providerAsns": [1, 2]}, "among its own providers"),
        ("aspaAssertions", {"customerAsn": 1, "providerAsns": [0, 2]}, "must stand alone"),
        ("aspaAssertions", {"customerAsn": 1, "providerAsns": []}, "[0] says that there is no provider"),
    ],
)
def test_a_bad_entry_is_refused_by_file_entry_and_member(load, array, entry, said):
    with pytest.raises(ConfigurationError) as caught:
        load(document(), document(**{array: [entry]}))
    [problem] = caught.value.problems
    assert (problem.origin[-6:], problem.path[1]) == ("b.json", f"{array}[0]")
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not a SLURM file.*line 1"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"slurmVersion": 1, "slurmVersion": 1}', "'slurmVersion' is written twice"),
        ([], "must be a JSON object"),
        (document() | {"slurmVersion": 3}, "must be the number 1 or 2"),
        (document() | {"validationOutputFilters": {"prefixFilters": []}}, "bgpsecFilters: is missing"),
        (document(aspaFilters=[{"customerAsn": 1, "customerAsid": 2}]), "customerAsid: .*give only one"),
        (document(1, aspaFilters=[]), "aspaFilters: needs slurmVersion 2"),
        (document(prefixFilters={}), "prefixFilters: must be an array"),
        (document(prefixFilters=[{"asn": -n} for n in range(1, 51)]), "and 30 more problems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_document_is_refused(load, content, said):
    with pytest.raises(ConfigurationError, match=said):
        load(content)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "rules")
    with pytest.raises(ConfigurationError, match=r"rules: .*it is a pipe"):
        Slurm.load(tmp_path / "rules")


def test_a_missing_or_huge_file_is_refused(load, tmp_path, monkeypatch):
    with pytest.raises(ConfigurationError, match=r"absent\.json: cannot read"):
        Slurm.load(tmp_path / "absent.json")
    with pytest.raises(ConfigurationError, match=r"call Slurm\.load"):
        Slurm("local.json")
    monkeypatch.setattr(slurm_module, "MAX_FILE_BYTES", 10)
    with pytest.raises(ConfigurationError, match="larger than the limit"):
        load(document())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            {"prefixFilters": [{"prefix": "10.0.0.0/8"}, {"prefix": "10.1.0.0/16"}]},
            {"prefixAssertions": [{"prefix": "10.255.255.255/32", "asn": 1}]},
        ),
        (
            {"bgpsecFilters": [{"asn": 1}]},
            {"bgpsecAssertions": [{"asn": 1, "SKI": SKI_TEXT, "routerPublicKey": "MAA"}]},
        ),
        (
            {"aspaFilters": [{"customerAsn": 1}]},
            {"aspaAssertions": [{"customerAsn": 1, "providerAsns": [2]}]},
        ),
    ],
)
def test_rules_may_overlap_in_a_file_but_not_between_files(load, first, second):
    load(document(**first, **second))
    with pytest.raises(
        ConfigurationError, match=r"b\.json: .*Assertions\[0\]: .* overlaps .*a\.json .*Filters\[0\]"
    ):
        load(document(**first), document(**second))


def test_files_that_lie_apart_are_united(load):
    first = {"prefixFilters": [{"prefix": "0.0.0.0/1"}, {"asn": 1}], "bgpsecFilters": [{"asn": 1}]}
    second = {
        "prefixFilters": [{"prefix": "128.0.0.0/1"}, {"prefix": "::/0"}, {"asn": 1}],
        "aspaFilters": [{"customerAsn": 1}],
    }
    both = first | second | {"prefixFilters": first["prefixFilters"] + second["prefixFilters"]}
    assert load(document(1, **first), document(**second)) == load(document(**both))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("dn42.json", r"prefixAssertions\[0\]\.source: unknown member"),
        ("fixture_routinator_full.json", r"bgpsecFilters\[1\]\.SKI: must be 20 bytes"),
        ("fixture_stayrtr.json", r"bgpsecFilters\[1\]\.SKI: must be 20 bytes"),
    ],
)
def test_real_files_that_depart_from_the_rfc_are_refused_for_that(real_data, name, said):
    with pytest.raises(ConfigurationError, match=said):
        Slurm.load(real_data / "slurm" / name)


def test_a_real_file_of_routinators_loads(real_data):
    slurm = Slurm.load(real_data / "slurm/fixture_rpki-rs_v2.json")
    assert slurm.assertions.counts() == {"vrps": 2, "router_keys": 1, "aspas": 1}


def test_version_2_is_taken_as_routinator_takes_it(load):
    assert load(document(1, prefixFilters=[{"asn": 1}]) | {"slurmVersion": 2}) == load(
        document(prefixFilters=[{"asn": 1}])
    )

    def rules(name):
        return document(aspaFilters=[{name: 1}], aspaAssertions=[{name: 2, "providerAsns": [3]}])

    assert load(rules("customerAsid")) == load(rules("customerAsn"))


def test_a_problem_of_many_entries_is_told_once_and_hides_no_other(load):
    entries = [{"prefix": "10.0.0.0/8", "asn": n, "source": "registry"} for n in range(2000)]
    entries[1500]["prefix"], entries[1999]["maxPrefixLength"] = None, 7
    with pytest.raises(ConfigurationError) as caught:
        load(document(prefixAssertions=entries))
    shared, *others = caught.value.problems
    assert shared.path[1:] == ("prefixAssertions[0]", "source")
    assert shared.message.endswith("prefixAssertions[3] and 1,996 more)")
    assert [problem.path[1] for problem in others] == ["prefixAssertions[1500]", "prefixAssertions[1999]"]


EXPLAINED = document(
    prefixFilters=[
        {"prefix": "10.0.0.0/8", "comment": "ticket 7\x1b[2J\ud800"},
        {"prefix": "10.1.0.0/16", "asn": 0},
        {"asn": 2, "comment": "hijacker"},
    ],
    bgpsecFilters=[{"asn": 2, "comment": "another kind of rule"}],
    prefixAssertions=[
        {"prefix": "10.2.0.0/16", "asn": 9, "comment": "lab"},
        {"prefix": "11.0.0.0/8", "asn": 9},
    ],
)
TICKET = PrefixRule("filter", "10.0.0.0/8", None, r"ticket 7\x1b[2J\ud800")


@pytest.mark.parametrize(
    "carry", [lambda snapshot: snapshot, lambda snapshot: pickle.loads(pickle.dumps(snapshot))]
)
def test_an_explanation_names_the_rules_that_removed_or_added_a_vrp(load, carry):
    vrps = [
        Vrp("10.1.0.0/16", 24, 0),
        Vrp("10.1.0.0/16", 24, 1),
        Vrp("10.2.0.0/16", 16, 2),
        Vrp("::/0", 9, 2),
    ]
    snapshot = carry(snapshot_of([*vrps, Vrp("10.2.0.0/16", 16, 9)], slurm=load(EXPLAINED)))
    gone = snapshot.explain("10.1.1.0/24", 1)
    assert [(item.vrp, item.sources, item.rules) for item in gone.filtered] == [
        (vrps[0], ("a",), (PrefixRule("filter", "10.1.0.0/16", 0, None), TICKET)),
        (vrps[1], ("a",), (TICKET,)),
    ]
    assert gone.reason == f"no VRP covers the prefix; 10.1.0.0/16-24 AS1 was removed by {TICKET}"
    replaced = snapshot.explain("10.2.0.0/16", 9)
    assert replaced.reason == 'matched by 10.2.0.0/16-16 AS9, a local assertion ("lab")'
    assert replaced.covering[0].rules == (PrefixRule("assertion", "10.2.0.0/16", 9, "lab"),)
    assert [item.vrp for item in replaced.filtered] == [vrps[2]]
    assert Explanation.from_dict(json.loads(json.dumps(replaced.to_dict()))) == replaced
    assert snapshot.explain("::/8", 2).reason.endswith('removed by the SLURM filter for AS2 ("hijacker")')
    assert snapshot.explain("11.0.0.0/8", 1).reason.endswith(
        "added by the SLURM assertion for 11.0.0.0/8 AS9"
    )
    assert snapshot.explain("10.3.0.0/16", 1).reason == "no VRP covers the prefix"


def test_comments_are_written_back_and_count_in_equality(load):
    written = load(EXPLAINED).to_document()["validationOutputFilters"]
    assert {"asn": 2, "comment": "hijacker"} in written["prefixFilters"]
    assert written["bgpsecFilters"] == [{"asn": 2}]
    assert load(document(prefixFilters=[{"asn": 2, "comment": "a"}])) != load(
        document(prefixFilters=[{"asn": 2}])
    )
    long = load(document(prefixFilters=[{"asn": 2, "comment": "line\n" * 100}]))
    assert Slurm.from_document(long.to_document()) == long
