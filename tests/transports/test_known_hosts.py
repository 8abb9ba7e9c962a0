import pytest

from rpki_supervisor.config.schema.client import Ssh
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.ssh.known_hosts import trusted_keys


@pytest.fixture
def trusted(tmp_path, keys):
    def read(text, port=22):
        file = tmp_path / "known_hosts"
        file.write_bytes(text.format(key=keys.host.line, other=keys.stranger.line).encode())
        found = trusted_keys(Ssh(known_hosts=file, password="x"), "cache.example", port)
        return [key.fingerprint for key in found.keys if found.accepts(key)]

    return read


@pytest.mark.parametrize(
    ("text", "port"),
    [
        ("cache.example {key}", 22),
        ("\ufeff# Caches\r\n\r\n  Cache.Example \t {key}  a comment\r\n", 22),
        ("a.example,cache.example,192.0.2.1 {key}", 22),
        ("*.exampl?,!b.example {key}", 22),
        ("[cache.example]:2222 {key}\ncache.example {other}", 2222),
        ("[*.example]:2222 {key}", 2222),
        ("cache.example {key}\n[cache.example]:2200 {other}", 2222),
        (
            "junk\n|1|x {other}\n@\n@cert-authority * {other}\ncache.example ssh-rsa !\ncache.example {key}",
            22,
        ),
        ("@revoked elsewhere {other}\ncache.example {other}\ncache.example {key}", 22),
    ],
)
def test_finds_the_one_key_of_the_host(trusted, keys, text, port):
    assert trusted(text, port) == [keys.host.fingerprint]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no host key for cache.example"),
        ("#cache.example {key}", "has no host key"),
        ("[cache.example]:2222 {key}", "has no host key"),
        ("*.example,!cache.example {key}", "has no host key"),
        ("[c]ache.example {key}", "has no host key"),
        ("\n@cert-authority *.example {key}", "line 2: @cert-authority is not supported"),
        ("cache.example ssh-ed25519 AAAA", "line 1: unreadable"),
        ("cache.example {key}\n@revoked {key}", "unreadable revocation on line 2"),
    ],
)
def test_says_why_there_is_none(trusted, text, cause):
    with pytest.raises(TransportError, match=cause):
        trusted(text)
