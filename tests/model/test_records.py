import ipaddress
import pickle

import numpy as np
import pytest

from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.validate.verdicts import PathValidity, Validity, Verdicts


def test_a_vrp_is_the_same_however_it_is_spelt_and_whoever_issued_it():
    vrp = Vrp("2001:0DB8:0::/32", 48, "AS64496", ta="ripe", expires=5)
    assert {vrp} == {Vrp(ipaddress.ip_network("2001:db8::/32"), np.uint8(48), 64496)}
    assert (vrp.prefix, vrp.length, vrp.network.version) == ("2001:db8::/32", 32, 6)
    assert pickle.loads(pickle.dumps(vrp)).ta == "ripe"


def test_vrps_sort_by_number_and_not_by_text():
    texts = ["9.0.0.0/8", "10.0.0.0/8", "10.0.0.0/16", "::/0"]
    assert [vrp.prefix for vrp in sorted(Vrp(text, 24, 1) for text in reversed(texts))] == texts


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Vrp("192.0.2.1/24", 24, 1), "did you mean 192.0.2.0/24"),
        (lambda: Vrp("192.0.2.0/24", 23, 1), "from 24 to 32"),
        (lambda: Vrp("192.0.2.0/24", 33, 1), "from 24 to 32"),
        (lambda: Vrp("192.0.2.0/24", 24.5, 1), "max length"),
        (lambda: Vrp("0.0.0.0/0", True, 1), "max length"),
        (lambda: Vrp("192.0.2.0/24", 24, 2**32), "AS number"),
        (lambda: Vrp("192.0.2.0/24", 24, 1, expires=float("nan")), "expires"),
        (lambda: Vrp("192.0.2.0/24", 24, 1, ta=5), "trust anchor"),
        (lambda: RouterKey(bytes(19), 1, b"k"), "key identifier"),
        (lambda: RouterKey("zz" * 20, 1, b"k"), "key identifier"),
        (lambda: RouterKey(bytes(20), 1, "text"), "public key"),
        (lambda: Aspa(1, "23"), "providers"),
        (lambda: Aspa(1, [None]), "AS number"),
    ],
)
def test_a_malformed_record_is_refused_with_its_cause(make, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make()


def test_a_key_identifier_may_be_hex():
    assert RouterKey("AB" * 20, 1, b"k") == RouterKey(b"\xab" * 20, "AS1", b"k", expires=9)


def test_providers_are_sorted_and_as0_stands_only_alone():
    assert Aspa(1, [3, 0, 2, 3]).providers == (2, 3)
    assert Aspa(1, [0]).providers == (0,)


@pytest.mark.parametrize("verdict", [*Validity, *PathValidity])
def test_a_verdict_is_neither_true_nor_false(verdict):
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(verdict)
    assert pickle.loads(pickle.dumps(verdict)) is verdict


def test_a_batch_reads_as_verdicts_labels_and_counts():
    batch = Verdicts(Validity, np.array([0, 1, 255, 2, 2], np.uint8), "id", {2: "why"})
    assert list(batch) == [Validity.VALID, Validity.NOT_FOUND, None, Validity.INVALID, Validity.INVALID]
    assert batch[-1] is Validity.INVALID and batch[2] is None
    assert batch.labels() == ["valid", "not-found", "error", "invalid", "invalid"]
    assert batch.counts() == {"valid": 1, "not-found": 1, "invalid": 2, "error": 1}
    assert batch.counts()[Validity.INVALID] == 2
    assert batch[1:].errors == {1: "why"}
    assert list(pickle.loads(pickle.dumps(batch))) == list(batch)
    assert Verdicts(PathValidity, batch.codes[:2], "id").labels() == ["valid", "unknown"]


def test_a_batch_gives_reasons_only_where_it_knows_them():
    batch = Verdicts(Validity, np.array([0, 1, 255, 3, 4], np.uint8), "id", {2: "why"})
    assert batch.codes.tolist() == [0, 1, 255, 2, 2]
    assert (
        batch.reasons() == pickle.loads(pickle.dumps(batch)).reasons() == [None, None, None, "as", "length"]
    )
    with pytest.raises(DataUnavailableError, match="without their reasons"):
        Verdicts(Validity, batch.codes, "id").reasons()
    with pytest.raises(TypeError, match="explain_path"):
        Verdicts(PathValidity, batch.codes, "id").reasons()
