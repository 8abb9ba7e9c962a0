"""AS paths, between bars: one at a time against a column of them, in origins and in verdicts."""

from rpki_supervisor import Aspa, InvalidInputError
from rpki_supervisor.model.text.asns import BAD_ASN, NO_ORIGIN
from rpki_supervisor.model.validate.paths import Paths, parse_path
from tests.fuzz import naive
from tests.support.snapshots import snapshot_of

SNAPSHOT = snapshot_of([Aspa(1, [2, 3]), Aspa(2, [4]), Aspa(4, [0]), Aspa(5, [4, 1]), Aspa(2**32 - 1, [1])])
WORDS = [b"{1,2}", b"(3 4)", b"[5]", b"AS", b" 4294967295", b" 4294967296", b" 4289999999", b" 0", b"|"]


def seeds():
    yield b"4 2 1|5 4 2 2 1|1 4294967295|7 8 9"
    yield b"3 1 {6,7}|(64512 64513) 2 1|AS2, AS1||[1] 0"


def check(data):
    rows = data.decode(errors="replace").split("|")[:6]
    column = Paths.parse(rows, errors="mark")
    verdicts = {role: SNAPSHOT.verify_paths(column, role, errors="mark") for role in ("customer", "provider")}
    for row, text in enumerate(rows):
        words = text.translate(dict.fromkeys(b"{}()[],", " ")).split()
        try:
            path = parse_path(text)
        except InvalidInputError:
            assert row in column.errors and column.origin_codes[row] == BAD_ASN
            assert all(batch[row] is None for batch in verdicts.values())
            continue
        assert None not in map(naive.asn, words)
        assert path.origin is None or path.origin == naive.asn(words[-1])
        assert column.origin_codes[row] == (NO_ORIGIN if path.origin is None else path.origin)
        for role, batch in verdicts.items():
            assert batch[row] is SNAPSHOT.verify_path(text, role)
