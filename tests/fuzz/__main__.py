"""Fuzz parsers, one after another: `python -m tests.fuzz [NAME ...] [--seconds 120]`."""

import argparse
import hashlib
import importlib
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.fuzz import HARNESSES

NAMES = (*HARNESSES, "http_api")
LONGEST_INPUT = 8192
SECONDS_PER_INPUT = 20
MEGABYTES = 2048


def fuzz(name, seconds, folder):
    """Never returns. A failed check is saved and the run goes on; a hang or a blow-up ends it."""
    import atheris

    with atheris.instrument_imports(include=["rpki_supervisor"]):
        harness = importlib.import_module(f"tests.fuzz.{name}")
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(harness.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    (words := folder / "words").write_text(
        "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in harness.WORDS)
    )

    def attempt(data):
        try:
            harness.check(data)
        except Exception as error:
            keep(folder, data, error)

    options = {
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT,
        "timeout": SECONDS_PER_INPUT,
        "rss_limit_mb": MEGABYTES,
        "dict": words,
        "artifact_prefix": folder / "finding-",
    }
    atheris.Setup([name, str(corpus), *(f"-{key}={value}" for key, value in options.items())], attempt)
    atheris.Fuzz()


def keep(folder, data, error):
    """Of the inputs that fail in one place, the shortest."""
    place = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)][-4:]
    path = folder / f"finding-{hashlib.sha256(repr((type(error), place)).encode()).hexdigest()[:8]}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(f"{data!r}\n{''.join(traceback.format_exception(error))}")


def run(name, seconds, folder):
    """In a process of its own, since libFuzzer ends the one that it runs in. True if nothing was found."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("finding-*"):
        if not old.suffix:  # to be tried again
            (folder / "corpus" / old.name).write_bytes(old.read_bytes())
        old.unlink()
    command = [sys.executable, "-m", "tests.fuzz", name, "--seconds", str(seconds), "--child", str(folder)]
    with (log := folder / "log").open("w") as output:
        status = subprocess.call(command, stdout=output, stderr=output)
    findings = [path for path in folder.glob("finding-*") if not path.suffix]
    last = log.read_text(errors="replace").strip().rpartition("\n")[2].strip("= ")
    print(f"{name}: {last}; {len(findings)} findings in {folder}", flush=True)
    return not status and not findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=120, help="for each")
    parser.add_argument("--folder", type=Path, help="keeps corpus and findings between runs")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"there is no harness {', '.join(unknown)}")
    if given.child and given.names == ["http_api"]:
        return importlib.import_module("tests.fuzz.http_api").fuzz(given.seconds, given.child)
    if given.child:
        fuzz(given.names[0], given.seconds, given.child)
    folder = given.folder or Path(tempfile.mkdtemp(prefix="rpki-fuzz-"))
    clean = [run(name, given.seconds, folder.absolute() / name) for name in given.names or NAMES]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
