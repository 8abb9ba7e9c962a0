import shutil
import ssl
from datetime import UTC, datetime

import pytest

from rpki_supervisor.config.schema.client import Tls
from rpki_supervisor.model.errors import TransportError
from tests.support.connecting import assert_cancellable, failure_of, opened, source_at, syncs
from tests.support.secure import HOST, NAME, PASSWORD, Stall, echo, over_tls, refusing_port, serving


@pytest.mark.parametrize("name", [None, NAME, NAME.upper()])
def test_syncs_from_stayrtr(stayrtr, ca, name):
    assert syncs(source_at(stayrtr.tls_port, tls=Tls(ca_file=ca.file, server_name=name)))


def test_the_servers_own_certificate_can_be_the_one_trusted(stayrtr):
    assert syncs(source_at(stayrtr.tls_port, tls=Tls(ca_file=stayrtr.certificate.cert_file)))


def test_another_ca_is_refused_and_so_is_the_systems(stayrtr, other_ca):
    for tls in (Tls(ca_file=other_ca.file), Tls()):
        assert "not signed by a trusted CA" in failure_of(source_at(stayrtr.tls_port, tls=tls))


def test_an_own_ca_replaces_the_systems(stayrtr, ca, other_ca, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.file))
    assert syncs(source_at(stayrtr.tls_port, tls=Tls()))
    assert "trusted CA" in failure_of(source_at(stayrtr.tls_port, tls=Tls(ca_file=other_ca.file)))


def test_another_name_is_refused(stayrtr, ca):
    cause = failure_of(source_at(stayrtr.tls_port, tls=Tls(ca_file=ca.file, server_name="other.example")))
    assert "for another name" in cause and "other.example" in cause


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        ([NAME], {"not_after": datetime(2020, 1, 1, tzinfo=UTC)}, "has expired"),
        ([HOST], {"common_name": NAME}, "for another name"),
    ],
)
def test_an_unfit_certificate_is_refused(ca, names, options, cause):
    with serving(over_tls(ca.server_context(*names, **options), echo)) as port:
        assert cause in failure_of(source_at(port, tls=Tls(ca_file=ca.file, server_name=NAME)))


def test_a_client_certificate_with_an_encrypted_key_is_presented(ca):
    tls = Tls(ca_file=ca.file, key_password=PASSWORD, **vars(ca.issue(HOST, password=PASSWORD)))
    with (
        serving(over_tls(ca.server_context(HOST, clients=ca), echo)) as port,
        opened(source_at(port, tls=tls)) as stream,
    ):
        stream.write(b"?")
        assert stream.read() == b"?"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_missing_or_foreign_client_certificate_is_named(ca, other_ca, version):
    context = ca.server_context(HOST, clients=ca)
    context.maximum_version = version
    with serving(over_tls(context, echo)) as port:
        for files in ({}, vars(other_ca.issue(HOST))):
            assert "client certificate" in failure_of(source_at(port, tls=Tls(ca_file=ca.file, **files)))


def test_a_write_to_a_server_that_has_hung_up_does_not_hide_its_alert(ca):
    stall = Stall()

    def refuse(sock):
        try:
            over_tls(ca.server_context(HOST, clients=ca), echo)(sock)
        finally:
            stall.left.set()

    with serving(refuse) as port, opened(source_at(port, tls=Tls(ca_file=ca.file))) as stream:
        assert stall.left.wait(10)
        for _ in range(3):
            stream.write(b"?")
        with pytest.raises(TransportError, match="requires a client certificate"):
            stream.read()


def test_a_port_without_tls_is_named(ca):
    with serving(Stall(b"\x01\x0a\x00\x04\x00\x00\x00\x10" + bytes(8))) as port:
        assert "does not speak TLS" in failure_of(source_at(port, tls=Tls(ca_file=ca.file)))


def test_files_are_read_again_at_each_connect(stayrtr, ca, other_ca, tmp_path):
    source = source_at(stayrtr.tls_port, tls=Tls(ca_file=shutil.copy(other_ca.file, tmp_path)))
    assert "trusted CA" in failure_of(source)
    (tmp_path / "ca.pem").write_bytes(b"\xef\xbb\xbf" + ca.file.read_bytes().replace(b"\n", b"\r\n"))
    assert syncs(source)


def test_the_environment_cannot_have_session_keys_logged(stayrtr, ca, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLKEYLOGFILE", str(tmp_path / "keys"))
    assert syncs(source_at(stayrtr.tls_port, tls=Tls(ca_file=ca.file)))
    assert not (tmp_path / "keys").exists()


def test_a_provider_is_asked_at_each_connect(stayrtr, ca, other_ca):
    contexts = [ssl.create_default_context(cafile=authority.file) for authority in (other_ca, ca)]
    source = source_at(stayrtr.tls_port, tls=Tls(context_provider=contexts.pop))
    assert syncs(source)
    assert "trusted CA" in failure_of(source)


@pytest.mark.parametrize("mode", [ssl.CERT_NONE, ssl.CERT_REQUIRED])
def test_a_provided_context_that_does_not_verify_is_refused(stayrtr, ca, mode):
    context = ssl.create_default_context(cafile=ca.file)
    context.check_hostname, context.verify_mode = False, mode
    assert "does not verify" in failure_of(
        source_at(stayrtr.tls_port, tls=Tls(context_provider=lambda: context))
    )


def test_a_broken_provider_is_named_but_not_quoted():
    def broken():
        raise RuntimeError(PASSWORD)

    with refusing_port() as port:
        cause = failure_of(source_at(port, tls=Tls(context_provider=broken)))
        assert cause == "tls.context_provider failed: RuntimeError"
        assert "not str" in failure_of(source_at(port, tls=Tls(context_provider=lambda: PASSWORD)))


def test_the_handshake_has_a_deadline_and_can_be_cancelled(ca):
    stall, tls = Stall(), Tls(ca_file=ca.file)
    with serving(stall) as port:
        assert_cancellable(source_at(port, tls=tls), stall.reached)
        assert failure_of(source_at(port, tls=tls, connect_timeout=1)) == "TLS handshake failed: timed out"
