"""Set up `.venv`, then run the linters and the tests. Arguments go to pytest.

With `--setup` it stops once `.venv` is ready for an editor and for the type checkers.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")


def run(tool, *arguments):
    print("+", tool, *arguments, flush=True)
    if status := subprocess.call([TOOLS / tool, *arguments], cwd=ROOT):
        sys.exit(status)


if __name__ == "__main__":
    if not TOOLS.exists():
        venv.create(TOOLS.parent, with_pip=True)
    # mypy sees the folders as one package only through a strict install, which links each file.
    run("pip", "install", "--quiet", "--editable", ".[test]", "--config-settings", "editable_mode=strict")
    if sys.argv[1:] == ["--setup"]:
        sys.exit()
    run("ruff", "check")
    run("ruff", "format", "--check")
    run("mypy")
    run("lint-imports")
    run("pytest", *(sys.argv[1:] or ["-q", "-n", "auto", "--maxprocesses", "4"]))
