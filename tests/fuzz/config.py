"""Config files: refused, or read as `tomllib` reads them, and saved to a file that gives the same config."""

import re
import tomllib

from rpki_supervisor import ConfigurationError, load_config
from tests.fuzz.scratch import file_of

WORDS = [
    *(b"[limits]\n", b"[slurm]\n", b"[persistence]\n", b"[service.rtr]\n", b".tls]\n", b".ssh]\n", b"[["),
    *(b"true", b"inf", b"nan", b"-1", b"1e400", b"9" * 20, b"[]", b"{}", b'""', b"1979-05-27", b"\\u0000"),
    *(b'{env="A"}', b'{file="a"}', b'{encrypted="a"}', b"\r\n", b"\xef\xbb\xbf", b"https://", b"[::1]"),
]
START = b"schema_version=1\n[groups.g]\npriority=1\n[groups.g.sources.a]\n"
# A config names other files, and the fuzzer is to read none outside its own folder.
LEAVES_FOLDER = re.compile(rb"""["'\s][/~]|\.\.|\\[uUx]0*(?:2[eEfF]|7[eE])""")


def seeds():
    yield START + b'kind="rtr"\nhost="127.0.0.1"\nport=3323\nquery_timeout=1.5\ntls={ca_file="ca.pem"}\n'
    yield START + b'kind="rtr"\nhost="a.example"\nssh={password={env="A"},known_hosts="hosts"}\n'
    yield START + b'kind="json"\nlocation="https://a.example/v.json"\nheaders={a={env="A"}}\nmax_age=60\n'
    yield (
        b'schema_version=1\nrequired=["vrps"]\ngroups={}\nlimits.max_records=5\npersistence.path="s.db"\n'
        b'[service]\nhttp.listen=["127.0.0.1:1"]\nadmin.listen=["ipc://a"]\n'
        b'rtr={listen=["[::1]:2"],allow=["10.0.0.0/8"]}\n'
    )


def check(data):
    if LEAVES_FOLDER.search(data):
        return
    with file_of(data, "rpki.toml") as path:
        try:
            document = load_config(path, env={"A": "hidden"})
        except ConfigurationError as error:
            assert "hidden" not in str(error) or b"hidden" in data
            return
        plain = tomllib.loads(data.decode("utf-8-sig"))
        for group in document.client.groups:
            written = plain["groups"][group.id]
            assert group.priority == float(written["priority"])
            assert {source.id for source in group.sources} == set(written.get("sources", ()))
        saved = document.save(path.with_name("copy.toml"))
        assert (saved.client, saved.service) == (document.client, document.service)
