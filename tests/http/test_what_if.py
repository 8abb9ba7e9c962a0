"""The API, the page and `check` read the ROAs of a what-if in the same way."""

from rpki_supervisor import Vrp
from tests.support.cli import run
from tests.support.running import A, caught_up, write_export

WIDE = Vrp("203.0.112.0/23", 24, 64505)


def test_a_roa_is_removed_without_its_max_length_everywhere(api, sup, upstream, tmp_path):
    upstream.update(add=[WIDE])
    caught_up(sup, next(iter(sup.get_status().sources)), upstream)
    body = {
        "prefixes": [WIDE.prefix],
        "origins": [WIDE.asn],
        "remove": [{"prefix": WIDE.prefix, "asn": 64505}],
    }
    [change] = api.post("/api/v1/what-if", body).json()["changes"]
    assert (change["before"], change["after"]) == ("valid", "not-found")

    roa = f"{WIDE.prefix} AS64505"
    assert api.json("/page/what-if", remove=roa)["removed"] == [str(WIDE)]
    (routes := tmp_path / "routes.txt").write_text(roa)
    write_export(export := tmp_path / "vrps.json", [A, WIDE])
    said = run("check", routes, "--source", export, "--remove-roa", roa, "--format", "csv").out
    assert "valid,not-found" in said

    upstream.update(add=[exact := Vrp(WIDE.prefix, 23, WIDE.asn)])
    caught_up(sup, next(iter(sup.get_status().sources)), upstream)
    assert api.json("/page/what-if", remove=roa)["removed"] == [str(exact)]


def test_a_wrong_roa_is_refused_in_the_same_plain_words(api):
    add = [{"prefix": "10.0.0.0/8", "asn": 1}, {"prefix": "10.0.0.0/8", "asn": 1, "max_length": 7}]
    replies = (
        api.post("/api/v1/what-if", {"prefixes": [], "origins": [], "add": add}),
        api.post("/api/v1/watches/what-if", {"add": add}),
        api.get("/page/what-if", add="10.0.0.0/8 AS1\n10.0.0.0/8-7 AS1"),
    )
    assert {reply.json()["message"] for reply in replies} == {
        "the max length of 10.0.0.0/8 must be from 8 to 32, not 7 (number 2 of the 2 ROAs to add)"
    }
