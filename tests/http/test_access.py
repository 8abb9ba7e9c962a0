"""Who may use the API: names, origins and the bearer token."""

import pytest

from rpki_supervisor import ClientConfig, ConfigurationError, HttpService, Validity
from tests.support.http import refusal
from tests.support.running import A, single

TOKEN = "planted-t0ken"
ONE_ROUTE = f"/api/v1/validate?prefix={A.prefix}&origin={A.asn}"
WATCH = {"prefixes": [A.prefix], "origins": [A.asn]}
PATHS = ONE_ROUTE, "/api/v1/status", "/metrics", "/api/v1/export.json"


def statuses(api, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return {api.get(path, headers=named).status for path in PATHS}


def test_only_local_and_listed_names_are_answered(sup, serve):
    api, listed = serve(sup), serve(sup, hosts=("RPKI.example.net",))
    for name in "localhost", "LOCALHOST.:1", "a.localhost", "127.0.0.1:80", "[::1]:8323", "192.0.2.1", "rpki":
        assert statuses(api, host=name) == {200}
    for name in "rpki.example.net", "localhost.example.net:8323", "127.0.0.1.example.net", "[::1].example":
        assert statuses(api, host=name) == {403}
    assert "service.http.hosts" in api.get("/", headers={"host": "rpki.example.net"}).json()["message"]
    assert statuses(listed, host="rpki.example.NET.:443") == statuses(listed, host="localhost") == {200}
    assert statuses(listed, host="example.net") == {403}
    assert statuses(serve(sup, hosts=("*",)), host="example.net") == {200}


@pytest.mark.parametrize("hosts", [(), ("*",)])
def test_a_page_of_another_site_gets_no_watch_and_no_answer(sup, serve, hosts):
    api = serve(sup, hosts=hosts)
    for origin in "https://example.net", "null", "http://127.0.0.1:1", "http://localhost":
        assert refusal(api.post("/api/v1/watch", WATCH, headers={"origin": origin})) == (403, "forbidden")
        assert statuses(api, origin=origin) == {403}
    assert statuses(api, sec_fetch_site="cross-site", sec_fetch_dest="image") == {403}
    assert statuses(api, sec_fetch_site="cross-site", sec_fetch_dest="document") == {200}


def test_our_own_page_is_answered_also_behind_a_proxy(sup, serve):
    api, public = serve(sup), "https://rpki.example.net"
    assert statuses(api, origin=api.url) == {200}
    assert statuses(api, origin=public, sec_fetch_site="same-origin") == {200}
    assert statuses(serve(sup, hosts=("rpki.example.net",)), origin=public) == {200}


def test_with_a_token_only_probes_and_the_files_of_the_page_are_open(sup, serve):
    api = serve(sup, token=TOKEN)
    assert statuses(api, authorization=f"Bearer {TOKEN}") == {200}
    assert statuses(api) == statuses(api, authorization=f"Basic {TOKEN}") == {401}
    assert statuses(api, authorization=f"Bearer {TOKEN}x") == statuses(api, authorization="Bearer") == {401}
    for path in "/healthz", "/readyz", "/", "/docs", "/page/main.js", "/page/page.css":
        assert api.get(path).status == 200
    for path in (
        "/page/history",
        "/page/status",
        "/page/search.csv",
        "/openapi.json",
        "/readyz?source=a",
        "/validity",
        "/no/such/path",
    ):
        refused = api.get(path)
        assert (*refusal(refused), refused.headers["www-authenticate"]) == (401, "unauthorized", "Bearer")


def test_readiness_names_no_source_without_the_token(start, serve, tmp_path):
    api = serve(start(ClientConfig.of(str(tmp_path / "private.json"))), token=TOKEN)
    anonymous, known = api.get("/readyz"), api.get("/readyz", headers={"authorization": f"Bearer {TOKEN}"})
    assert anonymous.status == known.status == 503
    assert b"private" in known.data and b"private" not in anonymous.data


def test_the_remote_client_sends_the_token_and_says_when_it_is_wrong(start, upstream, serve, connect):
    url = serve(start(single(upstream.source("a"))), token=TOKEN).url
    remote = connect(url, token=TOKEN + "\n")
    remote.wait_ready(10)
    assert remote.validate(A.prefix, A.asn) is Validity.VALID and TOKEN not in repr(remote)
    with remote.watch_routes([A.prefix], [A.asn]) as watch:
        assert watch.get(10).has_data
    with pytest.raises(ConfigurationError, match="needs a token"):
        connect(url).wait_ready(10)
    with pytest.raises(ConfigurationError, match=r"not the one in service\.http\.token"):
        connect(url, token="other").validate(A.prefix, A.asn)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"token": f"{TOKEN} x"}, "token: should be printable ASCII"),
        ({"hosts": ("https://rpki.example.net",)}, "without scheme or port"),
    ],
)
def test_a_bad_setting_is_named_and_the_token_is_never_shown(fields, text):
    with pytest.raises(ConfigurationError, match=text) as refused:
        HttpService(listen=("127.0.0.1:0",), **fields)
    assert TOKEN not in str(refused.value) + repr(HttpService(listen=("127.0.0.1:0",), token=TOKEN))
