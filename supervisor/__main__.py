"""`python -m rpki_supervisor` is the `rpki-supervisor` command."""

import sys

from rpki_supervisor.service.cli import main

if __name__ == "__main__":
    sys.exit(main())
