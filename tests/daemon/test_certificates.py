"""A listener's certificate that no client would accept is refused before it is put to use."""

from datetime import UTC, datetime

import pytest

from rpki_supervisor import AdminClient, ConfigurationError, LiveConfig
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.transports.certificates import certificate_expiry
from tests.support.cli import run
from tests.support.secure import Authority

TLS = '[service.rtr]\ntls_listen = ["127.0.0.1:0"]\ncert_file = "cert.pem"\n'


def year(number):
    return datetime(number, 1, 1, tzinfo=UTC)


def issue(folder, **dates):
    leaf = Authority(folder / "ca").ca.issue_cert("127.0.0.1", **dates)
    leaf.private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")


@pytest.mark.parametrize(
    ("dates", "fault"),
    [
        ({"not_after": year(2020)}, "expired on 2020-01-01"),
        ({"not_before": year(2999)}, "not valid until 2999"),
    ],
)
def test_check_plan_reload_and_start_refuse_a_certificate_outside_its_dates(file, dates, fault):
    file.write_text(file.read_text() + TLS)
    issue(file.parent, not_after=year(2900))
    assert certificate_expiry(file.parent / "cert.pem") == year(2900).timestamp()
    assert run("config", "check", "-c", file).status == 0
    with Daemon(LiveConfig(file)), AdminClient(f"ipc://{file.parent}/admin.sock") as admin:
        issue(file.parent, **dates)
        for attempt in admin.plan_reload, admin.reload:
            with pytest.raises(ConfigurationError, match=rf"service\.rtr\.cert_file: .*{fault}"):
                attempt()
    checked = run("config", "check", "-c", file)
    assert checked.status == 1 and fault in " ".join(checked.err.split())
    with pytest.raises(ConfigurationError, match=fault):
        Daemon(LiveConfig(file))
