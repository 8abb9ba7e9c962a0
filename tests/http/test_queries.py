import json
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import Routes, Snapshot, SnapshotId, Vrp
from rpki_supervisor.model.packing import pack, unpack
from rpki_supervisor.model.validate.aspa_index import PathBatch
from rpki_supervisor.remote import http_wire as wire
from rpki_supervisor.service.http import schemas
from tests.support.http import refusal
from tests.support.running import A, B, all_healthy, apply, caught_up, config, group, many, single

ROUTES = {"prefixes": [A.prefix, B.prefix, "10.0.0.0/8"], "origins": [A.asn, None, "AS1"]}
BINARY = {"content-type": wire.BINARY}
GETS = [
    "/api/v1/validate?prefix=192.0.2.0/24&origin=1",
    "/api/v1/explain?prefix=192.0.2.0/24&origin=1",
    "/api/v1/verify-path?path=1+2&role=peer",
    "/api/v1/explain-path?path=1+2&role=peer",
    "/api/v1/validity/AS1/192.0.2.0/24",
    "/validity?asn=1&prefix=192.0.2.0/24",
    *(
        f"/api/v1/{name}"
        for name in ("vrps", "aspas", "router-keys", "snapshot", "export.json", "export.csv")
    ),
    "/readyz",
]
POSTS = {
    "/api/v1/validate": ROUTES,
    "/api/v1/verify-paths": {"paths": ["1 2"], "role": "peer"},
    "/api/v1/what-if": ROUTES,
    "/validity": {"routes": []},
}


def shaped(response, shape):
    """The reply, once it is known to have just the members that OpenAPI gives it."""
    assert response.status == 200, response.data
    plain = response.json()
    msgspec.json.decode(response.data, type=shape, dec_hook=lambda _, text: SnapshotId.parse(text))
    assert set(plain) == set(shape.__struct_fields__)
    return plain


def test_one_route_or_path_is_answered_with_the_snapshot(api, sup):
    name = sup.snapshot().snapshot_id
    answer = shaped(api.get("/api/v1/validate", prefix=A.prefix, origin="AS64496"), schemas.RouteVerdict)
    assert answer == {"verdict": "valid", "snapshot_id": name}
    explained = shaped(api.get("/api/v1/explain", prefix=A.prefix, origin="None"), schemas.RouteExplanation)
    assert explained == sup.explain(A.prefix, None).to_dict()
    path = shaped(api.get("/api/v1/verify-path", path="64499 64496", role="peer"), schemas.PathVerdict)
    assert path == {"verdict": "invalid", "snapshot_id": name}


def test_batches_are_columns_in_and_codes_out(api):
    answer = shaped(api.post("/api/v1/validate", ROUTES), schemas.BatchVerdicts)
    assert (answer["codes"], answer["counts"]) == ([0, 2, 1], {"valid": 1, "not-found": 1, "invalid": 1})
    assert api.post("/api/v1/validate", b"\xef\xbb\xbf" + json.dumps(ROUTES).encode()).json() == answer
    paths = {"paths": ["64497 64496", [64499, 64496], [1, [2, 3]], "5 6"], "role": "customer"}
    assert shaped(api.post("/api/v1/verify-paths", paths), schemas.BatchVerdicts)["codes"] == [0, 2, 2, 1]


def test_a_bad_row_is_named_or_marked(api):
    batch = {"prefixes": [A.prefix, "nonsense", A.prefix], "origins": [A.asn, 1, True]}
    refused = api.post("/api/v1/validate", batch)
    assert (*refusal(refused), refused.json()["row"]) == (400, "invalid_input", 1)
    marked = api.post("/api/v1/validate", batch | {"errors": "mark"}).json()
    assert marked["codes"] == [0, 255, 255] and "nonsense" in marked["errors"]["1"]


def test_what_if_lists_the_routes_that_would_change_and_changes_nothing(api):
    edits = {"add": [{"prefix": "10.0.0.0/8", "asn": 2}], "remove": [{"prefix": A.prefix, "asn": "AS64496"}]}
    changes = shaped(api.post("/api/v1/what-if", ROUTES | edits), schemas.Changes)["changes"]
    assert [(c["row"], c["before"], c["after"]) for c in changes] == [
        (0, "valid", "not-found"),
        (2, "not-found", "invalid"),
    ]
    assert changes[1]["added"][0]["asn"] == 2
    assert api.post("/api/v1/validate", ROUTES).json()["codes"] == [0, 2, 1]


def test_a_long_what_if_is_streamed_whole(api):
    routes = {"prefixes": [vrp.prefix for vrp in many(6000)], "origins": [1] * 6000}
    answer = api.post("/api/v1/what-if", routes | {"add": [{"prefix": "10.0.0.0/8", "asn": 0}]}).json()
    assert [change["row"] for change in answer["changes"]] == list(range(6000))


def test_routinators_requests_get_routinators_replies(api, sup, upstream, clock):
    upstream.set(vrps=[A, Vrp("192.0.0.0/16", 16, 64497), Vrp("10.0.0.0/8", 8, 0)])
    caught_up(sup, "a", upstream)
    reply = api.json("/api/v1/validity/AS64497/192.0.2.0/24")
    clock.advance(100)
    assert reply == api.json("/validity", asn="64497", prefix="192.0.2.9/24")
    assert reply == api.json("/api/v1/validity/64497/192.0.2.0%2F24")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", reply.pop("generatedTime"))
    validity = {
        "state": "invalid",
        "reason": "as",
        "description": reply["validated_route"]["validity"]["description"],
        "VRPs": {
            "matched": [],
            "unmatched_as": [{"asn": "AS64496", "prefix": "192.0.2.0/24", "max_length": "24"}],
            "unmatched_length": [{"asn": "AS64497", "prefix": "192.0.0.0/16", "max_length": "16"}],
        },
    }
    route = {"origin_asn": "AS64497", "prefix": "192.0.2.0/24"}
    assert reply == {"validated_route": {"route": route, "validity": validity}}

    asked = [("AS64496", A.prefix), (1, "192.0.2.0/25"), (1, "2001:db8::/32"), (0, "10.0.0.0/8")]
    batch = api.post(
        "/validity", {"routes": [{"asn": asn, "prefix": prefix} for asn, prefix in asked]}
    ).json()
    assert set(batch) == {"validated_routes", "generatedTime"}
    found = [(r["validity"]["state"], r["validity"].get("reason")) for r in batch["validated_routes"]]
    assert found == [("valid", None), ("invalid", "length"), ("not-found", None), ("invalid", "as")]


def test_without_data_every_question_gets_503_but_the_server_is_live(api, sup):
    assert {api.get(path).status for path in GETS} | {api.post(*p).status for p in POSTS.items()} == {200}
    apply(sup, groups=())
    for response in [*map(api.get, GETS), *(api.post(*post) for post in POSTS.items())]:
        assert refusal(response) == (503, "data_unavailable")
    assert api.json("/healthz") and not api.json("/api/v1/status")["ready"]
    sup.close()
    for path in (*GETS, "/healthz", "/api/v1/status"):
        assert refusal(api.get(path)) == (503, "closed")


def test_bad_input_gets_400_with_the_cause(api):
    for path, cause in {
        "/api/v1/validate?prefix=192.0.2.0/24": "origin: field required",
        "/api/v1/validate?prefix=192.0.2.0/24&origin=": "is not an",
        "/api/v1/validate?prefix=192.0.2.0/24&origin=1&origin=2": "more than once",
        "/api/v1/validate?prefix=%ff%00&origin=1": "not an IP prefix",
        "/api/v1/validate?prefix=192.0.2.0/24&origin=1&snapshot_id=x": "no parameter 'snapshot_id'",
        "/api/v1/verify-path?path=1&role=boss": "not a role",
        "/api/v1/vrps?snapshot=x": "not a snapshot id",
        "/api/v1/vrps?source=x": "no source 'x'",
        "/api/v1/vrps?limit=0": "parameter limit",
        "/api/v1/vrps?offset=5": "needs `snapshot`",
        "/api/v1/export.xml": "parameter format",
        "/api/v1/validity/ASx/192.0.2.0/24": "ASx",
        "/validity?asn=1&prefix=192.0.2.0/24&more=1": "no parameter 'more'",
        "/readyz?required=roas": "the classes are",
        "/readyz?wait=nan": "parameter wait",
    }.items():
        response = api.get(path)
        assert response.status == 400 and cause in response.json()["message"], (path, response.data)
    for path, body, cause in [
        ("/api/v1/validate", b"", "truncated"),
        ("/api/v1/validate", b'{"prefixes":["\xff"],"origins":[1]}', "utf-8"),
        ("/api/v1/validate", {"prefixes": [], "asns": []}, "unknown field `asns`"),
        ("/api/v1/validate", {"prefixes": [A.prefix], "origins": []}, "1 prefixes but 0 origins"),
        ("/validity", b'{"x":' + b"[" * 1_000_000, "nested too deeply"),
        ("/validity", {"routes": [{"asn": -1, "prefix": A.prefix}]}, "row 0"),
        ("/api/v1/what-if", ROUTES | {"add": [{"prefix": "10.0.0.1/8", "asn": 1}]}, "10.0.0.1/8"),
        (
            "/api/v1/what-if",
            ROUTES | {"remove": [{"prefix": "10.0.0.0/8", "asn": 1}]},
            "there is no roa for 10.0.0.0/8 and as1",
        ),
        ("/api/v1/watch", {"prefixes": ["x"], "origins": [1]}, "row 0"),
    ]:
        response = api.post(path, body)
        assert response.status == 400 and cause in response.json()["message"].lower(), (path, response.data)


def test_no_body_gets_a_500(api):
    cells = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
    cells |= st.sampled_from([A.prefix, "peer", "1 2", 2**64, 10**400])
    values = st.recursive(cells, lambda inner: st.lists(inner, max_size=2), max_leaves=4)
    one = st.lists(values, min_size=1, max_size=1)
    roas = st.lists(st.fixed_dictionaries({"prefix": cells, "asn": cells}, optional={"max_length": cells}))
    routes = {"prefixes": one, "origins": one}

    bodies = st.tuples(
        st.fixed_dictionaries(routes, optional={"errors": st.just("mark")}),
        st.fixed_dictionaries({"paths": one, "role": values}, optional={"neighbor": values}),
        st.fixed_dictionaries(routes | {"add": roas}),
        st.fixed_dictionaries({"routes": roas}),
    )

    @given(bodies)
    def check(bodies):
        for path, body in zip(POSTS, bodies, strict=True):
            assert api.post(path, body).status in (200, 400)

    check()


@pytest.mark.parametrize("kind", ["routes", "paths"])
def test_a_damaged_binary_batch_is_refused(api, kind):
    if kind == "routes":
        path, good = "/api/v1/validate", wire.routes_to_bytes(Routes.parse(*ROUTES.values()))
    else:
        batch = PathBatch.read(["1 2", "3"], "peer", None, "raise")
        path, good = "/api/v1/verify-paths", wire.paths_to_bytes(batch, slice(0, 2))
    assert api.post(path, good, headers=BINARY).status == 200
    columns = unpack(kind, good)
    for at, column in enumerate(columns):
        for damaged in (b"", column[:-1], column * 2, None):
            body = pack(kind, [*columns[:at], damaged, *columns[at + 1 :]])
            assert api.post(path, body, headers=BINARY).status == 400
    for at in range(len(good)):
        flipped = good[:at] + bytes([good[at] ^ 0x90]) + good[at + 1 :]
        assert api.post(path, flipped, headers=BINARY).status in (200, 400)


def test_sources_can_be_asked_alone_and_compared(start, cache, serve, connect):
    sources = cache([A, B]).source("a"), cache([A]).source("b"), cache([A]).source("c")
    sup = start(single(*sources))
    all_healthy(sup)
    api = serve(sup)
    asked = {"prefix": B.prefix, "origin": B.asn}
    assert [api.json("/api/v1/validate", **asked, source=s)["verdict"] for s in "ab"] == [
        "valid",
        "not-found",
    ]
    found = shaped(api.get("/api/v1/compare"), schemas.SourceComparison)
    [part] = found["disagreements"]
    assert (part["holders"], part["missing"], part["records"][0]["prefix"]) == (["a"], ["b", "c"], B.prefix)
    assert (found["agreed"]["vrps"], found["sources"]["b"]["age"]) == (1, 0)
    assert connect(api.url).compare("b", "c")["disagreements"] == []
    assert refusal(api.get("/api/v1/compare", sources="a")) == (503, "data_unavailable")


def test_a_watch_is_a_line_of_json_for_each_event(api, sup, upstream, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.01)
    with api.post("/api/v1/watch", ROUTES, preload_content=False) as response:
        lines = iter(response)
        events = map(json.loads, filter(bytes.strip, lines))
        first = next(events)
        assert set(first) == set(schemas.WatchEvent.__struct_fields__)
        assert [change["after"] for change in first["changes"]] == ["valid", "invalid", "not-found"]
        assert next(lines) == b"\n"
        upstream.update(remove=[A])
        [change] = next(events)["changes"]
        assert (change["row"], change["after"], change["removed"][0]["asn"]) == (0, "not-found", A.asn)
        sup.close()
        assert [event["error"] for event in events] == ["closed"]


def test_openapi_describes_every_request_and_refers_to_nothing_outside(api):
    text = api.get("/openapi.json").data.decode()
    document = json.loads(text)
    assert "://" not in text and '"422"' not in text
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) == set(document["components"]["schemas"])
    assert all("requestBody" in document["paths"][path]["post"] for path in POSTS)
    posts = {path for path, methods in document["paths"].items() if set(methods) != {"get"}}
    assert posts == {*POSTS, "/api/v1/watch", "/api/v1/watches/what-if"}
    assert refusal(api.get("/redoc")) == (404, "not_found")
    assert refusal(api.post("/api/v1/status", {})) == (405, "method_not_allowed")


def test_a_request_whose_snapshot_expires_under_it_is_answered_by_the_successor(
    start, cache, serve, clock, monkeypatch
):
    main, spare = cache([A], refresh=300, expire=600), cache([B])
    sup = start(config(group("main", 1, main.source("a")), group("spare", 2, spare.source("b"))))
    all_healthy(sup)
    api, validate = serve(sup), Snapshot.validate

    def late(snapshot, *route):
        if snapshot.group == "main":
            main.stop(), clock.advance(600)
        return validate(snapshot, *route)

    monkeypatch.setattr(Snapshot, "validate", late)
    assert api.json("/api/v1/validate", prefix=B.prefix, origin=B.asn)["verdict"] == "valid"
